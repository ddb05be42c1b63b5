"""What `flow.call` runs: a tool or a plain function, whose value is kept whole and comes back as its type."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import trio

from ..._definitions._recipe import describe_tool
from ..._journal._state import digest_of
from ..._util._callbacks import is_async
from ..._values._errors import ConfigError
from ..._values._results import ToolResult
from ..._values._tool_context import ToolContext
from ...tools import Tool
from ...tools._define import FunctionTool
from ...tools._signature import innermost, resolver
from ...tools._tool import CutOff
from ._values import ValueType, evaluated, in_order, plain

IS_TEXT = "is_text"  # in a result's metadata: the output is a string, although it could be read as JSON


class Callee:
    """A tool or a function, examined once. Raises `ConfigError` if its arguments or its value could not be stored."""

    def __init__(self, target: Tool | Callable[..., Any], scope: Mapping[str, Any]) -> None:
        if not (isinstance(target, Tool) or callable(target)):
            hint = ": use flow.run" if hasattr(target, "registry") else ""
            hint = ": write flow.call(f, x), not flow.call(f(x))" if inspect.isawaitable(target) else hint
            raise ConfigError(f"flow.call takes a tool or a function, not {type(target).__name__}{hint}")
        self._takes_any = not isinstance(target, Tool) and _has_unnamed_parameters(target)
        self.tool = tool = target if isinstance(target, Tool) else _as_tool(target, scope, self._takes_any)
        self.recipe = digest_of(describe_tool(tool))
        self._positional: list[str] = []
        self._untyped: set[str] = set()
        self.returns: ValueType | None = None  # a tool that is no function gives text
        self._gives_result = False
        if isinstance(tool, FunctionTool):
            self._read_signature(tool, scope)
        self._for_any_call = _StepTool(self, {})

    def _read_signature(self, tool: FunctionTool, scope: Mapping[str, Any]) -> None:
        signature = inspect.signature(tool._function)
        own = [each for each in signature.parameters.values() if each.name not in tool._signature.contexts]
        self._positional = [each.name for each in own if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._untyped = {each.name for each in own if each.annotation is each.empty}
        what = f"the value of {tool.name}"
        annotation = evaluated(what, signature.return_annotation, tool._function, scope)
        self._gives_result = annotation is ToolResult
        # In `int | ToolResult`, the second is how the function fails or asks.
        kinds = [kind for kind in getattr(annotation, "__args__", ()) if kind is not ToolResult]
        if len(kinds) < len(getattr(annotation, "__args__", ())):
            annotation = functools.reduce(lambda a, b: a | b, kinds)
        if tool.source == "native" and not self._gives_result:
            self.returns = ValueType(what, annotation)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. Raises `ConfigError`."""
        if self._takes_any:
            return {"args": list(args), "kwargs": kwargs}
        name = self.tool.name
        if len(args) > len(self._positional):
            raise ConfigError(f"{name} takes {len(self._positional)} arguments by position, and was given {len(args)}")
        named = dict(zip(self._positional, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise ConfigError(f"{name} was given {twice.pop()!r} twice")
        return named | kwargs

    def stored(self, given: dict[str, Any]) -> dict[str, Any]:
        name = self.tool.name
        return {key: _finite(plain(f"the argument {key!r} of {name}", in_order(it))) for key, it in given.items()}

    def for_call(self, given: dict[str, Any], stored: dict[str, Any]) -> Tool:
        originals = {key: (stored[key], given[key]) for key in given if key in self._untyped or _has_marks(stored[key])}
        return _StepTool(self, originals) if originals else self._for_any_call

    def value(self, result: ToolResult) -> Any:
        """Raises `ConfigError` for a result that a hook or a deploy has left unfit for the annotation."""
        if self.returns is None:
            return result if self._gives_result else result.output
        return self.returns.load(result.output, IS_TEXT in (result.metadata or ()))


class _NotFinite(str):
    """NaN or an infinity, by its name, since a call's arguments are strict JSON."""


def _finite(value: Any) -> Any:
    if type(value) is float and not math.isfinite(value):
        return _NotFinite(value)
    if type(value) is dict:
        return {key: _finite(item) for key, item in value.items()}
    return list(map(_finite, value)) if type(value) is list else value


def _has_marks(value: Any) -> bool:
    inner = value.values() if type(value) is dict else value if type(value) is list else ()
    return type(value) is _NotFinite or any(map(_has_marks, inner))


def _has_unnamed_parameters(function: Callable[..., Any]) -> bool:
    try:
        return any(each.kind is each.VAR_POSITIONAL for each in inspect.signature(function).parameters.values())
    except ValueError:  # written in C, as `time.time` is
        return True


def _by_name(function: Callable[..., Any], scope: Mapping[str, Any]) -> Callable[..., Any]:
    """A tool's arguments have names, so these two hold all the others."""

    def call(args, kwargs):  # type: ignore[no-untyped-def]
        return function(*args, **kwargs)

    async def call_async(args, kwargs):  # type: ignore[no-untyped-def]
        return await function(*args, **kwargs)

    wrapper, target = call_async if is_async(function) else call, innermost(function)[0]
    if (hint := getattr(target, "__annotations__", {}).get("return")) is not None:
        wrapper.__annotations__["return"] = resolver(target, scope)(hint)
    return wrapper


def _as_tool(function: Callable[..., Any], scope: Mapping[str, Any], takes_any: bool) -> Tool:
    target = innermost(function)[0]
    name = getattr(target, "__name__", type(target).__name__).strip("<>")
    function = _by_name(function, scope) if takes_any else function
    return FunctionTool(function, source="native", name=name, description="", scope=scope)


class _StepTool(Tool):
    """One call of the callee. With no annotation to convert an argument by, the function gets the caller's object."""

    def __init__(self, callee: Callee, originals: dict[str, tuple[Any, Any]]) -> None:
        self.__dict__.update(vars(tool := callee.tool))
        self._delegates, self._takes_context = tool._delegates, tool._takes_context
        self._callee, self._originals = callee, originals

    async def _start(self, prepared: dict[str, Any], ctx: ToolContext) -> Any:
        unchanged = {key: given for key, (stored, given) in self._originals.items() if prepared.get(key) == stored}
        tool, returns = self._callee.tool, self._callee.returns
        value = await tool._start(prepared | unchanged, ctx)
        if isinstance(value, CutOff):  # what it had so far is no result
            await trio.lowlevel.checkpoint_if_cancelled()
        if returns is None or isinstance(value, ToolResult):
            return value
        try:
            text, is_text = returns.dump(value)
        except ConfigError as error:
            return ToolResult(f"{tool.name} ran, but {error}", True)
        return ToolResult(text, metadata={IS_TEXT: True} if is_text and returns.annotation is not str else None)
