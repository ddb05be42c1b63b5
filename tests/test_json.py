"""What a model is shown of a tool's result."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import types
from pathlib import Path
from typing import Any

import attrs
import msgspec
import pydantic
import pytest

from toolnexus import LLM, define_tool
from toolnexus._values._json import to_plain, to_storable

SECRETIVE = LLM(model="m", api_key="hunter2", base_url="http://a:hunter2@model.test", headers={"x": "hunter2"})


@dataclasses.dataclass(frozen=True)
class Login:
    user: str = "bob"
    key: str = dataclasses.field(default="hunter2", repr=False)


class Account(pydantic.BaseModel):
    user: str = pydantic.Field("bob", serialization_alias="userName")
    key: str = pydantic.Field("hunter2", repr=False)

    @pydantic.computed_field(repr=False)
    def header(self) -> str:
        return f"Bearer {self.key}"


class Model(pydantic.BaseModel, extra="allow"):
    content: Any = None


class Struct(msgspec.Struct, frozen=True, tag=True, rename="camel", omit_defaults=True):
    the_content: object = None
    day: datetime.date = datetime.date(2020, 1, 2)
    tags: set[str] = set()
    missing: object = msgspec.UNSET


@attrs.frozen
class Box:
    content: object
    _private: int = 1


Colour = enum.StrEnum("Colour", {"RED": "red"})

HOLDERS = {
    "bare": lambda value: value,
    "containers": lambda value: {"a": [(value,)]},
    "deque": lambda value: collections.deque([value]),
    "mapping": lambda value: types.MappingProxyType({"a": value}),
    "attrs": Box,
    "struct": Struct,
    "enum": lambda value: enum.Enum("Choice", {"A": value}).A,
    "fallback": lambda value: [LLM(fallback=[SECRETIVE]), value],
}
PYDANTIC_HOLDERS = {
    "field": lambda value: Model(content={"a": [1, value]}),
    "extra": lambda value: Model(more=value),
    "root": lambda value: pydantic.RootModel[Any]([value]),
}


async def shown(value):
    return (await define_tool(lambda: value, name="t").execute({})).output


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize(("value", "public"), [(SECRETIVE, '"m"'), (Login(), '"bob"'), (Account(), '"bob"')])
async def test_a_field_that_a_repr_hides_reaches_neither_model_nor_store(hold, value, public):
    text = await shown(hold(value))
    assert public in text and "hunter2" not in text + json.dumps(to_storable(hold(value)))


@pytest.mark.parametrize("hold", PYDANTIC_HOLDERS.values(), ids=PYDANTIC_HOLDERS)
async def test_it_is_hidden_inside_a_pydantic_model_too(hold):
    assert '{"user":"bob"}' in await shown(hold(Login()))
    assert '{"userName":"bob"}' in await shown(hold(Account()))
    for value in SECRETIVE, frozenset({Login()}), collections.deque([Login()]):
        assert "hunter2" not in await shown(hold(value))


@pytest.mark.parametrize(
    "value",
    [
        Struct(),
        Struct([Struct(1)], datetime.date(2021, 1, 1), {"a"}, 2),
        Box({datetime.date(2020, 1, 2): decimal.Decimal("1.10"), 1: b"hi", Colour.RED: (Colour.RED,), 1.5: None}),
        [float("nan"), 2**70, "é\0"],
    ],
)
async def test_everything_else_is_shown_as_msgspec_writes_it(value):
    assert await shown(value) == msgspec.json.encode(value).decode()


async def test_what_msgspec_cannot_write_is_shown_too():
    value = {None: Path("\udc80"), True: range(2), "key": pydantic.SecretStr("hunter2")}
    assert json.loads(await shown(value)) == {"null": "\udc80", "true": [0, 1], "key": "**********"}


def test_arguments_keep_their_hidden_fields():
    assert to_plain([Login()]) == [{"user": "bob", "key": "hunter2"}]
