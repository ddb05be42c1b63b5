"""An agent's team and tools as the functions of its scripts: their names, signatures and values."""

import builtins
import json
import keyword
from collections.abc import Collection, Iterable
from typing import Any

import attrs

from ..._definitions._definition import AgentDef
from ...tools import Tool

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_LOOSE_TYPES = _TYPES | {"array": "Sequence[Any]", "object": "Mapping[str, Any]"}
_BUILT_IN = vars(builtins).keys() - {"copyright", "credits", "exit", "help", "license", "quit"}  # which `site` adds
# Monty has these, and its type checker does not know them.
_UNCHECKED = "filter format getattr hasattr issubclass map setattr ImportError ModuleNotFoundError UnicodeDecodeError"
_IMPORTS = "import asyncio as asyncio", "from collections.abc import Mapping, Sequence", "from typing import Any"
_MAX_NESTING = 8  # of a shape that is shown. A schema may refer to itself


@attrs.frozen
class Function:
    """Calling it calls `tool`. For a member of the team, that is `task`."""

    name: str
    tool: Tool
    member: AgentDef | None = None

    def signature(self, *, shows_shape: bool) -> str:
        """The type checker gets no shape, since it would refuse a script that adds a key to an answer."""
        if self.member is None:
            return f"async def {self.name}({', '.join(_parameters(self.tool.input_schema))}) -> str"
        output: Any = self.member.output
        returns = "Any" if output else "str"
        if output and shows_shape:
            returns = _shape(
                output.schema["properties"]["value"] if output.is_wrapped else output.schema, output.schema
            )
        return f"async def {self.name}(prompt: str) -> {returns}"

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The tool's arguments. Raises `TypeError` for a call that the type checker could not judge."""
        if self.member is None:
            if args:
                raise TypeError(f"{self.name}() takes only keyword arguments")
            return kwargs
        given = (*args, *kwargs.values())
        if len(given) != 1 or kwargs.keys() - {"prompt"} or not isinstance(given[0], str):
            raise TypeError(f"{self.name}() takes one argument, the prompt, which must be a str")
        return {"agent": self.member.name, "prompt": given[0]}

    def value(self, text: str) -> Any:
        try:
            return json.loads(text) if self.member and self.member.output else text
        except ValueError:  # a hook has replaced the answer, or an agent with no output type took over
            return text


def functions_of(agent: AgentDef, tools: Collection[str]) -> dict[str, Function]:
    """By their names in a script. `tools` names those of the agent's tools that it may use."""
    functions: dict[str, Function] = {}
    members = agent.team.values() if "task" in tools else ()
    own = (tool for name, tool in agent.tools.items() if name in tools and tool._in_scripts)
    wanted = [(each.name, agent.tools["task"], each) for each in members] + [(each.name, each, None) for each in own]
    for given, tool, member in wanted:
        name = "call_" * (not given[0].isalpha()) + given.replace("-", "_")
        while name in functions or name == "asyncio" or keyword.iskeyword(name) or name in _BUILT_IN:
            name += "_"
        functions[name] = Function(name, tool, member)
    return functions


def stubs(functions: Iterable[Function]) -> str:
    lines = (f"{each.signature(shows_shape=False)}: ..." for each in functions)
    return "\n".join([*_IMPORTS, *(f"{name}: Any" for name in _UNCHECKED.split()), *lines])


def _parameters(schema: dict[str, Any]) -> list[str]:
    properties, required = schema.get("properties") or {}, schema.get("required") or ()
    named = [
        f"{name}: {_loose_type(each)}{'' if name in required else ' = ...'}"
        for name, each in properties.items()
        if name.isidentifier() and not keyword.iskeyword(name)
    ]
    is_open = schema.get("additionalProperties", not properties) or len(named) < len(properties)
    return ["*"] * bool(named) + named + ["**others: Any"] * bool(is_open)


def _loose_type(schema: Any) -> str:
    """The call itself is checked against the whole schema."""
    kind = schema.get("type") if isinstance(schema, dict) else None
    return " | ".join(_LOOSE_TYPES.get(str(each), "Any") for each in (kind if isinstance(kind, list) else [kind]))


def _shape(schema: Any, root: dict[str, Any], depth: int = 0) -> str:
    """Such as `{"name": str, "tags": list[str]}`."""
    if not isinstance(schema, dict) or depth > _MAX_NESTING:
        return "Any"
    if "$ref" in schema:
        return _shape(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]), root, depth + 1)
    if "enum" in schema:
        return " | ".join(map(repr, schema["enum"]))
    kind = schema.get("type")
    choices = [schema | {"type": each} for each in kind] if isinstance(kind, list) else None
    if choices := choices or schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_shape(each, root, depth + 1) for each in choices)
    if kind == "array":
        return f"list[{_shape(schema.get('items'), root, depth + 1)}]"
    if properties := schema.get("properties"):
        return "{" + ", ".join(f"{name!r}: {_shape(each, root, depth + 1)}" for name, each in properties.items()) + "}"
    return "dict" if kind == "object" else _TYPES.get(str(kind), "Any")
