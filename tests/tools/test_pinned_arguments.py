import dataclasses
import itertools
import json
import math
import re
import threading
from typing import Annotated, Any, NamedTuple

import attrs
import msgspec
import pydantic
import pytest

from toolnexus import LLM, Tool, define_tool
from toolnexus._values._errors import InvalidArguments
from toolnexus.agents import agent

Doubled = Annotated[int, pydantic.AfterValidator(lambda n: n * 2)]


def taking(hint, *default):
    def take(value): ...

    take.__annotations__, take.__defaults__ = {"value": hint}, default
    return define_tool(take)._arguments


def approve(arguments, args):
    """What an approver sees, as a store gives it back."""
    return json.loads(json.dumps(arguments.pinned(args), allow_nan=False))


def model(**fields):
    return pydantic.create_model("Credit", **fields)


CLASSES = {
    "pydantic": lambda make: model(amount=(int, pydantic.Field(default_factory=make))),
    "excluded": lambda make: model(amount=(int, pydantic.Field(default_factory=make, exclude=True))),
    "renamed": lambda make: model(amount=(int, pydantic.Field(default_factory=make, serialization_alias="sum"))),
    "dataclass": lambda make: dataclasses.make_dataclass(
        "Credit", [("amount", int, dataclasses.field(default_factory=make))]
    ),
    "attrs": lambda make: attrs.make_class("Credit", {"amount": attrs.field(factory=make, type=int)}),
    "struct": lambda make: msgspec.defstruct("Credit", [("amount", int, make())], omit_defaults=True),
}


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("given", [{"a": [{}, {"amount": 7}]}, '{"a": ["{}", {"amount": 7}]}'])
def test_a_nested_default_runs_as_it_was_shown(kind, given):
    make = itertools.count(5).__next__
    old, new = (taking(dict[str, list[CLASSES[kind](lambda: make())]]) for _ in range(2))
    args = {"value": given}
    pinned = approve(old, args)
    first, second = (credit["amount"] for credit in pinned["value"]["a"])
    assert (first in (5, 6, 7), second) == (True, 7)
    for prepared in new.prepare_pinned(args, pinned), new.prepare(pinned):
        assert [credit.amount for credit in prepared["value"]["a"]] == [first, 7]
    assert new.pinned(pinned) == pinned


@pytest.mark.parametrize(
    ("hint", "old", "new"), [(int, 5, 500), (int | None, None, 5), (Any, True, 1), (set[int], {1}, {2})]
)
def test_a_parameters_default_runs_as_it_was_shown(hint, old, new):
    pinned = approve(taking(hint, old), {})
    value = taking(hint, new).prepare_pinned({}, pinned)["value"]
    assert value == old and type(value) is type(old)


def test_a_default_of_none_is_taken_back_whatever_the_hint():
    arguments = taking(int, None)
    assert arguments.prepare(approve(arguments, {})) == {"value": None}


def test_a_default_of_a_named_tuple_runs_as_it_was_shown():
    def release(default):
        class Span(NamedTuple):
            start: int
            stop: int = default

        return taking(Span)

    args = {"value": [1]}
    assert release(9).prepare_pinned(args, approve(release(2), args)) == {"value": (1, 2)}


def test_the_values_that_were_prepared_are_the_ones_described():
    arguments = taking(CLASSES["dataclass"](itertools.count().__next__))
    prepared = arguments.prepare({"value": {}})
    assert arguments.pinned({"value": {}}, prepared) == {"value": {"amount": prepared["value"].amount}}


def test_a_validator_is_applied_once_beside_a_changed_default():
    old, new = (taking(model(count=(Doubled, ...), fee=(int, fee))) for fee in (1, 99))
    args = {"value": {"count": 2}}
    pinned = approve(old, args)
    assert pinned == {"value": {"count": 4, "fee": 1}}
    assert new.prepare_pinned(args, pinned)["value"].model_dump() == {"count": 4, "fee": 1}


@pytest.mark.parametrize("alias", [{"alias": "Fee"}, {"validation_alias": pydantic.AliasChoices("Fee", "cost")}])
def test_a_field_is_shown_under_the_name_that_sets_it(alias):
    old, new = (taking(model(fee=(int, pydantic.Field(fee, **alias)))) for fee in (1, 99))
    pinned = approve(old, {"value": {}})
    assert pinned == {"value": {"Fee": 1}}
    assert new.prepare_pinned({"value": {}}, pinned)["value"].fee == 1


def test_a_field_that_was_not_given_stays_unset():
    arguments, args = taking(model(name=(str | None, None), city=(str | None, None))), {"value": {"city": "Oslo"}}
    assert arguments.prepare_pinned(args, approve(arguments, args))["value"].model_fields_set == {"city"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (lambda a: 0, lambda a, notify=True: 0, "notify is new"),
        (lambda a, dry_run=True: 0, lambda a: 0, "dry_run is gone"),
        (lambda a: 0, lambda a, b: 0, "missing required argument 'b'"),
    ],
)
def test_a_call_is_refused_when_the_parameters_have_changed(old, new, message):
    old, new = (define_tool(fn, name="t")._arguments for fn in (old, new))
    with pytest.raises(InvalidArguments, match=f"approved .*{message}"):
        new.prepare_pinned({"a": 1}, approve(old, {"a": 1}))


def test_a_call_is_refused_when_a_new_validator_would_change_it():
    with pytest.raises(InvalidArguments, match="value would not be 3"):
        taking(Doubled).prepare_pinned({"value": 3}, approve(taking(int), {"value": 3}))


@pytest.mark.parametrize(
    "default", [pydantic.SecretStr("hunter2"), LLM(api_key="hunter2"), threading.Lock(), math.inf], ids=type
)
def test_a_default_with_a_secret_or_no_json_form_stays_out_and_still_runs(default):
    assert approve(taking(Any, default), {}) == taking(Any, default).prepare_pinned({}, {}) == {}
    fields = [("key", Any, dataclasses.field(default_factory=lambda: default)), ("port", int, 1)]
    arguments = taking(dataclasses.make_dataclass("Account", fields))
    pinned = approve(arguments, {"value": {}})
    assert pinned == {"value": {"port": 1}}
    assert arguments.prepare_pinned({"value": {}}, pinned)["value"].key is default


def test_a_secret_is_shown_only_if_the_model_gave_it():
    login = model(key=(pydantic.SecretStr, pydantic.SecretStr("hunter2")), port=(int, 1))
    assert approve(taking(login), {"value": {"key": "mine"}}) == {"value": {"key": "mine", "port": 1}}
    assert approve(taking(login), {"value": {}}) == {"value": {"port": 1}}
    for default in [login()], {"a": [login().key]}, {login().key}, pydantic.RootModel(login().key):
        assert "hunter2" not in json.dumps(approve(taking(Any, default), {}))


def test_a_parameter_that_a_given_schema_does_not_offer_stays_out():
    schema = {"type": "object", "properties": {"size": {"type": "integer"}}}
    tool = define_tool(lambda size=1, token="hunter2": 0, name="t", input_schema=schema)
    assert approve(tool._arguments, {}) == {"size": 1}


def test_a_set_is_shown_in_one_order():
    assert approve(taking(set[str]), {"value": list("hgfedcba")}) == {"value": list("abcdefgh")}


def test_a_value_that_a_converter_makes_opaque_is_shown_as_it_was_given():
    search = attrs.make_class("Search", {"pattern": attrs.field(type=str, converter=re.compile)})
    assert approve(taking(search), {"value": {"pattern": "a+"}}) == {"value": {"pattern": "a+"}}


def test_tools_with_plain_json_arguments_are_pinned_too():
    def release(kind):
        return Tool("t", "", {"properties": {"ids": {"type": kind}}}, "test", print)._arguments

    args = {"ids": "[1]"}
    assert release("array").prepare_pinned(args, approve(release("array"), args)) == {"ids": [1]}
    with pytest.raises(InvalidArguments, match="ids would not be"):
        release("array").prepare_pinned(args, approve(release("string"), args))
    helper, args = agent("helper", does="helps").as_tool()._arguments, {"prompt": "Go."}
    assert helper.prepare_pinned(args, approve(helper, args)) == args
