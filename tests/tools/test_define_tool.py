import asyncio
import dataclasses
import datetime
import enum
import functools
import inspect
import json
import threading
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict

import attrs
import jsonschema
import msgspec
import pydantic
import pytest
import trio

import toolnexus.testing
from toolnexus import LLM, ConfigError, Tool, ToolContext, ToolResult, create_toolkit, define_tool
from toolnexus._values._errors import InvalidArguments
from toolnexus.tools._arguments import copy_object
from toolnexus.tools._output import OutputType


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    y: float = 0.0


@attrs.define
class Shape:
    corners: list[Point]
    sides: int = attrs.field(default=3, validator=attrs.validators.ge(3))


class Filter(TypedDict):
    field: str
    limit: NotRequired[int]


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"


class Login(pydantic.BaseModel, strict=True):
    user_name: str = pydantic.Field(alias="userName")
    password: pydantic.SecretStr
    since: datetime.date


class Thread(pydantic.BaseModel):
    replies: "list[Thread]" = []


@dataclasses.dataclass
class Forum:
    top: Thread
    folder: Path | None = None


class Level(enum.Enum):
    HALF = 0.5
    FULL = 1
    AUTO = "auto"


@dataclasses.dataclass
class Order:
    to: Point | Filter | None
    parts: "list[Order]" = dataclasses.field(default_factory=list)


class Quoted(TypedDict):
    to: "NotRequired[Point | Filter]"


@dataclasses.dataclass
class Priced:
    """With a price."""

    count: Annotated[int, "How many."] = 1
    price: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.price = 7 * self.count


@attrs.define
class Code:
    text: str = attrs.field(converter=str.upper)


def taking(hint):
    seen = []

    def take(value):
        seen.append(value)

    take.__annotations__ = {"value": hint}
    return define_tool(take), seen


LOGIN = {"userName": "a", "password": "b", "since": "2024-01-02"}
FITS = [
    (int, 3, 3),
    (float, 3, 3.0),
    (str | None, "null", "null"),
    (str | float, "nan", "nan"),
    (int | None, None, None),
    (Colour, "red", Colour.RED),
    (Literal["a", "b"], "b", "b"),
    (Path, "a/b", Path("a/b")),
    (str | Path, "a", "a"),
    (tuple[int, str], [1, "a"], (1, "a")),
    (tuple[int, ...], [1, 2], (1, 2)),
    (set[int], [1], {1}),
    (dict[int, Point], {"1": {"x": 2}}, {1: Point(2)}),
    (datetime.date, "2024-01-02", datetime.date(2024, 1, 2)),
    (Shape, {"corners": [{"x": 1}]}, Shape([Point(1)])),
    (Filter, {"field": "a"}, {"field": "a"}),
    (Tree, {"children": [{"children": []}]}, Tree([Tree([])])),
    (list[Point | Tree], [{"children": []}, {"x": 1}], [Tree([]), Point(1)]),
    (Login | None, LOGIN, Login.model_validate_json(json.dumps(LOGIN))),
    (Forum, {"top": {"replies": [{}]}, "folder": "a"}, Forum(Thread(replies=[Thread()]), Path("a"))),
    (Annotated[int, pydantic.Field(ge=1)], 1, 1),
    (object, {"a": [1]}, {"a": [1]}),
    (Iterable[Point], [{"x": 1}], [Point(1)]),
    (Level, 0.5, Level.HALF),
    (Literal[0.5, 1.0] | None, 1, 1.0),
    (Literal[Colour.RED], "red", Colour.RED),
    (Order, {"to": None, "parts": [{"to": {"field": "a"}}]}, Order(None, [Order({"field": "a"})])),
    (list[Quoted], [{}, {"to": {"x": 1}}], [{}, {"to": Point(1)}]),
    (dict[str, Code], {"a": {"text": "b"}}, {"a": Code("B")}),
]


@pytest.mark.parametrize(("hint", "given", "expected"), FITS)
async def test_an_argument_that_fits_the_schema_arrives_as_its_type(hint, given, expected):
    tool, seen = taking(hint)
    jsonschema.validate({"value": given}, tool.input_schema)
    assert await tool.execute({"value": given}) == ToolResult("null")
    assert seen == [expected] and type(seen[0]) is type(expected)


@pytest.mark.parametrize(("hint", "given", "expected"), FITS)
def test_what_a_guardrail_sees_is_json_and_converts_to_what_runs(hint, given, expected):
    arguments = taking(hint)[0]._arguments
    plain = copy_object(arguments.prepare({"value": given}))
    assert json.loads(json.dumps(plain)) == plain
    assert arguments.prepare(plain) == {"value": expected}


@pytest.mark.parametrize(("hint", "given", "expected"), FITS)
def test_an_output_type_gives_back_what_it_accepted(hint, given, expected):
    output = OutputType(hint)
    args = {"value": given} if output.schema.get("required") == ["value"] else given
    jsonschema.validate(args, output.schema)
    assert output.value(output.accept(args)) == expected


def test_an_output_validator_is_applied_once():
    output = OutputType(Annotated[int, pydantic.AfterValidator(lambda n: n * 2)])
    assert output.value(output.accept({"value": 2})) == 4


def test_a_bad_output_says_what_to_fix():
    with pytest.raises(InvalidArguments, match=r"value\[0\].x: Expected `int`"):
        OutputType(list[Point]).accept({"value": [{"x": "a"}]})
    with pytest.raises(InvalidArguments, match="'value'"):
        OutputType(int).accept({})
    for bad in (threading.Thread, 5, "Point"):
        with pytest.raises(ConfigError, match="output must be"):
            OutputType(bad)


@pytest.mark.parametrize(
    ("hint", "given", "message"),
    [
        (int, "many", "value: Expected `int`, got `str`"),
        (int, True, "got `bool`"),
        (int, float("nan"), "got `float`"),
        (int, 1.5, "got `float`"),
        (str, 1, "Expected `str`"),
        (float, "NaN", "finite"),
        (list[float | None], [float("inf")], "value[0]: Expected a finite"),
        (Colour, "blue", "'blue'"),
        (Shape, {"corners": [{"x": 1, "z": 2}]}, "value.corners[0]: unknown field 'z'"),
        (Shape, {"corners": [{}]}, "value.corners[0]: Object missing required field `x`"),
        (Shape, {"corners": [], "sides": 2}, "'sides' must be >= 3"),
        (Login, {**LOGIN, "since": "then"}, "since: Input should be a valid date"),
        (Point | Tree, {}, "none of the alternatives"),
        (Annotated[int, pydantic.Field(ge=1)], 0, "greater than or equal to 1"),
        (pydantic.PositiveInt, 0, "greater than 0"),
        (pydantic.create_model("Pay", amount=(float, ...)), {"amount": "nan"}, "Out of range float"),
        (msgspec.defstruct("Pay", [("amount", float)]), {"amount": "nan"}, "value.amount: Expected a finite"),
        (NamedTuple("Pay", [("amount", float)]), ["inf"], "value[0]: Expected a finite"),
        (attrs.make_class("Pay", {"_to": attrs.field(default="us")}), {"_to": "me"}, "private attribute '_to'"),
        (Path, 1, "value: "),
        (Level, True, 'one of [0.5,1,"auto"]'),
        (Point, [1], "value: Expected `object`, got `array`"),
        (list[Shape], [{"corners": [{"x": 1}, {"x": "a"}]}], "value[0].corners[1].x: Expected `int`"),
        (Priced, {"price": 0}, "unknown field 'price'"),
    ],
)
async def test_a_misfit_is_explained_and_the_function_does_not_run(hint, given, message):
    tool, seen = taking(hint)
    result = await tool.execute({"value": given})
    assert result.is_error and message in result.output
    assert seen == []


async def test_every_problem_of_a_call_is_named_at_once():
    tool = define_tool(lambda a, b=1: a, name="t")
    assert (await tool.execute({"c": 1})).output == (
        "invalid arguments for t: missing required argument 'a'; unknown argument 'c' (it takes a, b)"
    )
    assert "JSON object" in (await tool.execute([1])).output


def test_the_schema_comes_from_hints_and_the_docstring():
    @define_tool
    def search(query: str, ctx, page: Annotated[int, "From 1."] = 1, near: "Point | None" = None) -> "Missing":  # noqa: F821
        """Search the index.

        Args:
            query: What to look for.
        """

    assert (search.name, search.description) == ("search", "Search the index.")
    properties = search.input_schema["properties"]
    assert list(properties) == ["query", "page", "near"] and search.input_schema["required"] == ["query"]
    assert properties["query"] == {"type": "string", "description": "What to look for."}
    assert properties["page"] == {"type": "integer", "description": "From 1.", "default": 1}
    assert "$ref" not in json.dumps(properties)


def test_a_default_that_holds_a_secret_is_in_no_schema():
    secret, login = (
        pydantic.SecretStr("hunter2"),
        Login.model_validate_json(json.dumps({**LOGIN, "password": "hunter2"})),
    )
    Account = dataclasses.make_dataclass("Account", [("key", pydantic.SecretStr, secret), ("port", int, 8443)])

    def connect(account: Account, token: pydantic.SecretStr = secret, as_user: Login = login): ...

    schema = json.dumps(define_tool(connect).input_schema)
    assert "hunter2" not in schema and schema.count('"default"') == schema.count('"default": 8443') == 1


def test_a_default_with_a_field_that_its_repr_hides_is_in_no_schema():
    Account = dataclasses.make_dataclass("Account", [("key", str, dataclasses.field(repr=False))])
    keyed, behind_a_login = LLM(api_key="hunter2"), LLM(base_url="http://a:hunter2@model.test")
    Point = dataclasses.make_dataclass("Point", ["x"])
    accounts, origin = {"main": [Point(Account("hunter2"))]}, Point(7)

    def ask(llm: LLM = keyed, spare=behind_a_login, logins=accounts, at=origin): ...

    schema = define_tool(ask).input_schema
    assert "hunter2" not in json.dumps(schema) and schema["properties"]["at"]["default"] == {"x": 7}


def test_a_private_attribute_is_not_offered_and_may_not_be_required():
    tool, _ = taking(attrs.make_class("Pay", {"amount": attrs.field(), "_to": attrs.field(default="us")}))
    assert list(tool.input_schema["properties"]["value"]["properties"]) == ["amount"]
    with pytest.raises(ConfigError, match="Pay has a private attribute with no default"):
        taking(attrs.make_class("Pay", ["_to"]))


async def test_a_quoted_hint_may_name_a_local_class():
    @dataclasses.dataclass
    class Local:
        n: int

    @define_tool(name="local")
    def use(value: "list[Local]"):
        return value[0].n

    assert (await use.execute({"value": [{"n": "4"}]})).output == "4"


async def test_a_quoted_hint_means_what_it_would_without_quotes():
    @dataclasses.dataclass
    class Point:
        name: str

    @dataclasses.dataclass
    class Route:
        stop: "Point"

    def inner():
        def go(start: "Point", route: "Route"):
            return start.name + route.stop.name

        return define_tool(go)

    assert (await inner().execute({"start": {"name": "a"}, "route": {"stop": {"name": "b"}}})).output == "ab"
    assert list(define_tool(at_module_level).input_schema["properties"]["point"]["properties"]) == ["x", "y"]


def at_module_level(point: "Point"): ...


async def test_a_field_that_the_class_sets_itself_is_not_offered():
    tool, seen = taking(Priced)
    schema = tool.input_schema["properties"]["value"]
    assert schema["properties"] == {"count": {"type": "integer", "description": "How many.", "default": 1}}
    assert schema["description"] == "With a price."
    await tool.execute({"value": {"count": 2}})
    assert seen[0].price == 14


@pytest.mark.parametrize("inner", [Priced, Code])
def test_a_class_is_refused_where_its_constructor_would_be_skipped(inner):
    with pytest.raises(ConfigError, match="converter or an init=False field"):
        taking(NamedTuple("Pair", [("items", list[inner])]))


async def test_methods_partials_objects_and_positional_parameters():
    class Greeter:
        """Greets."""

        async def __call__(self, name: str, /, end: str = "!"):
            return f"hello {name}{end}"

        def sign(self, text: str, key: str, **more: int):
            return [text, key, more]

    greeter = define_tool(Greeter())
    assert (greeter.name, greeter.description) == ("Greeter", "Greets.")
    assert (await greeter.execute({"name": "you"})).output == "hello you!"
    sign = define_tool(functools.partial(Greeter().sign, key="secret"))
    assert sign.name == "sign" and "secret" not in json.dumps(sign.input_schema)
    assert (await sign.execute({"text": "a", "n": "1"})).output == '["a","secret",{"n":1}]'
    assert "unknown argument 'key'" in (await sign.execute({"text": "a", "key": 1})).output


async def test_the_context_goes_by_annotation_or_by_a_bare_name_and_cannot_be_forged():
    def tool(ctx, other: "ToolContext | None" = None, **rest):
        return [ctx.deps, other.deps]

    def own(ctx: str):
        return ctx

    assert (await define_tool(tool).execute({}, ToolContext(deps=1))).output == "[1,1]"
    assert (await define_tool(tool).execute({"ctx": {}})).is_error
    assert (await define_tool(own).execute({"ctx": "mine"})).output == "mine"


async def test_a_given_schema_validates_and_the_hints_still_convert():
    def paint(colour: Colour, brush: threading.Thread = None):  # noqa: RUF013
        return colour.name

    schema = {"type": "object", "properties": {"colour": {"type": "string", "maxLength": 3}}}
    tool = define_tool(paint, input_schema=schema)
    assert tool.input_schema == schema
    assert (await tool.execute({"colour": "red", "brush": 1})).output == "RED"
    assert "colour: 'green' is too long" in (await tool.execute({"colour": "green"})).output


def test_a_signature_that_no_model_could_fill_is_refused_at_definition():
    def opaque(thread: threading.Thread): ...
    def unknown(value: "Missing"): ...  # noqa: F821
    def star(*values): ...
    def method(self): ...
    def generator():
        yield

    for fn, message in [
        (opaque, "'opaque': parameter 'thread'"),
        (unknown, "Missing"),
        (star, r"\*args"),
        (method, "bound method"),
        (generator, "generator"),
        (lambda: 1, "name="),
        ("name", "takes a function"),
    ]:
        with pytest.raises(ConfigError, match=message):
            define_tool(fn)
    with pytest.raises(ConfigError, match="requires 'b'"):
        define_tool(lambda a: a, name="t", input_schema={"required": ["b"]})


async def test_returned_values_become_json():
    login = Login.model_validate_json(json.dumps(LOGIN))
    tool = define_tool(lambda: [Point(1), login, Path("a"), Colour.RED, {1}, range(2)], name="t")
    shown = {**LOGIN, "password": "**********"}
    assert json.loads((await tool.execute({})).output) == [{"x": 1, "y": 0}, shown, "a", "red", [1], [0, 1]]
    result = await define_tool(lambda: {None: "\udce9", True: Point(1)}, name="t").execute({})
    assert json.loads(result.output) == {"null": "\udce9", "true": {"x": 1, "y": 0}}
    result = await define_tool(lambda: object(), name="t").execute({})
    assert result.is_error and "the tool ran" in result.output


async def test_the_tool_cannot_change_the_callers_arguments():
    args = {"items": [[1]]}
    await define_tool(lambda items: items[0].append(2), name="t").execute(args)
    await Tool("t", "", {}, "test", lambda args, ctx: args["items"][0].append(2)).execute(args)
    assert args == {"items": [[1]]}


async def test_an_exception_or_a_timeout_is_an_error_result(autojump_clock, caplog):
    async def fail():
        raise KeyError("x")

    assert await define_tool(fail).execute({}) == ToolResult("KeyError: 'x'", True, {"exception": "KeyError"})
    assert "tool fail raised" in caplog.text
    result = await define_tool(trio.sleep_forever, timeout_ms=50).execute({})
    assert result == ToolResult("sleep_forever timed out after 50 ms", True)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"items": {"type": "string"}}}}, "a[0]: 1 is not of type 'string'"),
        ({"required": ["b"]}, "'b' is a required property"),
        ({"type": "dict"}, "input_schema is invalid at $.type"),
        ({"$ref": "elsewhere.json"}, "remote references are not fetched"),
    ],
)
async def test_a_raw_tool_is_checked_by_its_schema(schema, message):
    result = await Tool("t", "", schema, "test", lambda args, ctx: "ran").execute({"a": [1]})
    assert result.is_error and message in result.output


def test_a_toolkit_serves_asyncio_callers():
    @define_tool
    async def nap():
        await asyncio.sleep(0)
        return "rested"

    async def main():
        toolkit = await create_toolkit(extra_tools=[nap])
        assert toolkit.tools() == [nap] and toolkit.get("nap") is nap and toolkit.get("run") is None
        assert (await toolkit.execute("nap", {})).output == "rested"
        assert await toolkit.execute("run", {}) == ToolResult("unknown tool 'run'; the tools are: nap", True)
        await toolkit.close()

    asyncio.run(main())


async def test_a_toolkit_refuses_twins_and_bare_functions():
    with pytest.raises(ConfigError, match="two tools are named 't'"):
        await create_toolkit(extra_tools=[define_tool(lambda: 1, name="t"), define_tool(lambda: 2, name="t")])
    with pytest.raises(ConfigError, match="define_tool"):
        await create_toolkit(extra_tools=[len])
    with pytest.raises(ConfigError, match="extra_tools takes a list"):
        await create_toolkit(extra_tools=define_tool(lambda: 1, name="t"))


def test_the_hints_of_the_public_tool_and_testing_names_resolve():
    public = [getattr(toolnexus.testing, name) for name in toolnexus.testing.__all__]
    public += [Tool, define_tool, toolnexus.http_tool, toolnexus.builtin_tools, toolnexus.compactor]
    for value in public:
        typing.get_type_hints(value)
        methods = [member for _, member in inspect.getmembers(value, inspect.isfunction)]
        for function in methods if inspect.isclass(value) else [value]:
            assert "return" in typing.get_type_hints(function)
