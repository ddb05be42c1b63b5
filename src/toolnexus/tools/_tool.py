"""`Tool`: the common form of everything that a model can call."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from .._util._callbacks import invoke, logger
from .._util._either_loop import callable_from_asyncio
from .._values._errors import ConfigError, InvalidArguments, describe
from .._values._json import to_json
from .._values._media import Document, Image, Part, kind_of
from .._values._model import ToolSpec
from .._values._results import ToolResult
from .._values._text import check_name
from .._values._tool_context import ToolContext
from ._arguments import Arguments, SchemaArguments
from ._schemas import for_providers
from ._secrets import mask

_MEDIA = (Image, Document)


class CutOff(ToolResult):
    """What a cancelled tool returns, in place of raising, so that the transcript gets what it had so far.

    The cancel is not lost: the turn's next checkpoint raises it again, and so does `Tool.execute`.
    """

    __slots__ = ()


class Tool:
    """Something that a model can call: a function, an MCP tool or an agent.

    `execute(args, ctx)` receives arguments that have been validated against `input_schema`. If it is sync, it runs in a
    thread. With `approval`, an agent asks a person before each call. An `idempotent` tool may be called again after a
    restart, or after a child that it delegated to has parked. After `timeout_ms`, the call is cancelled and gets an
    error result.
    """

    _delegates = False  # it does nothing but run an agent, so it can be entered again
    _team: Any = None  # the agents among which such a tool chooses, by name
    _in_scripts = True  # a script has it as a function
    _takes_context = True  # if not, none is made for its calls

    def __init__(
        self,
        name: str,
        description: str,
        input_schema: dict[str, Any],
        source: str,
        execute: Callable[..., Any],
        *,
        approval: bool = False,
        idempotent: bool = False,
        timeout_ms: float | None = None,
    ) -> None:
        self.name = check_name("tool", name)
        if not isinstance(input_schema, dict):
            raise ConfigError(f"tool {name!r}: input_schema must be a JSON Schema, as a dict")
        if not isinstance(description, str):
            raise ConfigError(f"tool {name!r}: description must be a string")
        if not callable(execute):
            raise ConfigError(f"tool {name!r}: execute must be a function")
        if timeout_ms is not None and not (isinstance(timeout_ms, int | float) and timeout_ms > 0):
            raise ConfigError(f"tool {name!r}: timeout_ms must be a positive number, not {timeout_ms!r}")
        self.description = description
        self.input_schema = input_schema
        self.source = source
        self.approval = approval
        self.idempotent = idempotent
        self.timeout_ms = timeout_ms
        self._function = execute
        self._arguments: Arguments = SchemaArguments(input_schema)

    def __repr__(self) -> str:
        return f"<Tool {self.name} from {self.source}>"

    @callable_from_asyncio
    async def execute(self, args: dict[str, Any], ctx: ToolContext | None = None) -> ToolResult:
        """Run the tool directly, without asking for approval. Invalid arguments and exceptions give an error result."""
        import trio

        await trio.lowlevel.checkpoint()
        try:
            prepared = self._arguments.prepare(args)
        except InvalidArguments as error:
            return invalid(self.name, error)
        result = await self._run(prepared, ctx or ToolContext())
        if isinstance(result, CutOff):
            await trio.lowlevel.checkpoint_if_cancelled()
        return result

    def _spec(self) -> ToolSpec:
        """Only for encoding: the schema in it is JSON already."""
        parameters = _offered(msgspec.json.encode(self.input_schema))
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def _start(self, prepared: dict[str, Any], ctx: ToolContext) -> Any:
        """Call the function, and return what to await."""
        return invoke(self._function, prepared, ctx, blocking=True)

    async def _run(self, prepared: dict[str, Any], ctx: ToolContext) -> ToolResult:
        try:
            if self.timeout_ms is None:
                return _as_result(await self._start(prepared, ctx))
            import trio

            with trio.move_on_after(self.timeout_ms / 1000):
                return _as_result(await self._start(prepared, ctx))
            return ToolResult(f"{self.name} timed out after {self.timeout_ms:g} ms", True)
        except Exception as error:
            logger.warning("tool %s raised", self.name, exc_info=True)
            return raised(error, describe(error))


@functools.lru_cache(maxsize=1024)
def _offered(schema: bytes) -> msgspec.Raw:
    """The schema as providers get it. It is cached by the schema's JSON, so an edited schema is adjusted again."""
    return msgspec.Raw(msgspec.json.encode(for_providers(msgspec.json.decode(schema))))


def raised(error: Exception, message: str) -> ToolResult:
    """The result of a call that raised. Libraries put addresses and headers in their messages, so it is masked."""
    return ToolResult(mask(message), True, {"exception": type(error).__name__})


def invalid(name: str, error: InvalidArguments) -> ToolResult:
    """Masked, since the message may be that of a validator's exception."""
    return ToolResult(f"invalid arguments for {name}: {mask(str(error))}", True)


def _as_result(value: object) -> ToolResult:
    if isinstance(value, str):
        return ToolResult(value)
    if isinstance(value, ToolResult):
        if isinstance(value.output, str):
            return value
        shown = _as_result(value.output)  # at run time it may be any value that a tool could return
        return ToolResult(shown.output, value.is_error, value.metadata, media=(shown.media or []) + (value.media or []))
    try:
        if isinstance(value, _MEDIA):
            value = [value]
        if isinstance(value, list | tuple) and any(isinstance(item, _MEDIA) for item in value):
            text, media = split_media(value)
            return ToolResult(text, media=media)
        return ToolResult(to_json(value))
    except (TypeError, ValueError) as error:
        raise TypeError(f"the tool ran, but its result cannot be shown: {error}") from error


def split_media(items: Iterable[object]) -> tuple[str, list[Part]]:
    """A result's text, and its images and PDFs. Items that are neither media nor strings become JSON.

    The model sees the text first. So where text follows a medium, a numbered mark in the text keeps its place.
    """
    parts = [
        item._part()
        if isinstance(item, _MEDIA)
        else {"type": "text", "text": item if isinstance(item, str) else to_json(item)}
        for item in items
    ]
    media = [part for part in parts if kind_of(part)]
    leading = parts[: len(parts) - len(media)]
    if leading and not any(map(kind_of, leading)):
        parts = leading
    numbers = (f" {number}" if len(media) > 1 else "" for number in itertools.count(1))
    lines = [f"[{kind_of(part)}{next(numbers)}]" if kind_of(part) else part["text"] for part in parts]
    return "\n".join(lines), media
