"""`define_tool`: makes a tool from a function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack, overload

from .._util._callbacks import invoke
from .._values._errors import ConfigError
from .._values._tool_context import ToolContext
from ._signature import Signature, innermost
from ._tool import Tool


class FunctionTool(Tool):
    """Passes the arguments to its function by name."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        source: str,
        name: str | None = None,
        description: str | None = None,
        input_schema: dict[str, Any] | None = None,
        scope: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"define_tool takes a function, not {fn!r}; a name is given as name=")
        target, _ = innermost(fn)
        if name is None:
            name = getattr(target, "__name__", type(target).__name__)
        if name == "<lambda>":
            raise ConfigError("a lambda has no name: pass name= to define_tool")
        summary, notes = _read_docstring(target)
        if description is None:
            description = summary or name
        super().__init__(name, description, {} if input_schema is None else input_schema, source, fn, **options)
        try:
            self._arguments = self._signature = Signature(fn, input_schema, notes, scope or {})
        except ConfigError as error:
            raise ConfigError(f"tool {name!r}: {error}") from error.__cause__
        self.input_schema, self._takes_context = self._signature.schema, bool(self._signature.contexts)

    def _start(self, prepared: dict[str, Any], ctx: ToolContext) -> Any:
        signature = self._signature
        if signature.contexts:
            prepared = prepared | dict.fromkeys(signature.contexts, ctx)
        if not signature.positional:
            return invoke(self._function, kwargs=prepared, blocking=True)
        named = signature.positional | prepared
        return invoke(self._function, *[named.pop(name) for name in signature.positional], kwargs=named, blocking=True)


def _read_docstring(target: Any) -> tuple[str, dict[str, str]]:
    """The description, and what is said of each parameter."""
    call = None if inspect.isroutine(target) or inspect.isclass(target) else target.__call__.__doc__
    text = inspect.cleandoc(call or target.__doc__ or "")
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {param.arg_name: param.description for param in parsed.params if param.description}
    return ((parsed.description or "").strip(), notes) if notes else (text, {})


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    input_schema: dict[str, Any] | None
    approval: bool
    idempotent: bool
    timeout_ms: float | None


@overload
def define_tool(fn: Callable[..., Any], **options: Unpack[_Options]) -> Tool: ...


@overload
def define_tool(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Tool]: ...


def define_tool(
    fn: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    input_schema: dict[str, Any] | None = None,
    approval: bool = False,
    idempotent: bool = False,
    timeout_ms: float | None = None,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool from a function. It also works as a decorator, with or without arguments.

    The schema comes from the type hints and the docstring, unless `input_schema` is given. Arguments are validated and
    converted before the function runs. A sync function runs in a thread, which keeps running after a cancellation.
    Raises `ConfigError` if the function has a parameter that a model could not fill.

    Arguments that a partial has bound are hidden from the model. An unknown field of an object is an error, except that
    pydantic models and msgspec structs follow their own settings. A dataclass or attrs class is built by its
    constructor, so the model cannot set an `init=False` field. JSON inside a string is decoded wherever the hint wants
    an object or an array and allows no string.

    These hints are refused: plain classes, callables, iterators, and dataclasses with an `InitVar`. Inside a generic
    class, a `NamedTuple`, a msgspec struct or a `type` alias, so are a union of classes, `Iterable`, an enum or literal
    of floats or mixed values, and a class with a converter or an `init=False` field. A quoted hint may name a local
    class only while the function that defines that class is running.
    """
    here = inspect.currentframe()
    caller = here.f_back if here else None
    del here  # a frame that holds itself waits for the garbage collector
    define = functools.partial(
        FunctionTool,
        source="native",
        name=name,
        description=description,
        input_schema=input_schema,
        scope=caller.f_locals if caller and caller.f_locals is not caller.f_globals else None,
        approval=approval,
        idempotent=idempotent,
        timeout_ms=timeout_ms,
    )
    return define if fn is None else define(fn)
