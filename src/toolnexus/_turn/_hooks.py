"""Calling the four hooks, and checking what they return."""

from collections.abc import Mapping
from typing import Any

import msgspec

from .._definitions._definition import Callback
from .._definitions._history import MessageShape, SpecShape
from .._journal._records import Rewrote
from .._journal._state import Call, Turn
from .._values._errors import ConfigError, refuse_unknown
from .._values._json import to_storable
from .._values._model import Message, Reply, ToolSpec
from .._values._results import Pending, ToolResult
from .._values._tool_context import compactors_run, hook_context
from ._context import TurnContext

# Every event holds copies, so that only what a hook returns has an effect.
copy = msgspec.to_builtins


def tool_event(context: TurnContext, turn: Turn, call: Call, args: dict[str, Any]) -> dict[str, Any]:
    return _event(context, turn.replies, name=call.name, args=copy(args), id=call.id)


class Changes(msgspec.Struct, frozen=True):
    """What `before_llm` wants for one call alone."""

    tools: list[ToolSpec] | None = None
    model: str | None = None
    context: str | None = None


NO_CHANGES = Changes()


async def before_llm(
    hook: Callback, context: TurnContext, turn: Turn, why: dict[str, Any], compactors: list[object]
) -> Changes:
    """Apply a new transcript, and return the hook's other changes. A compactor that it runs joins `compactors`."""
    old, tools = context.agent.transcript.messages, context.setup.definition.offer()[0]
    given = copy(old)
    event = _event(context, turn.replies + 1, messages=list(given), tools=copy(tools), model=context.model.name)
    event["prompt"] = context.agent.transcript.latest_prompt or context.agent.transcript.first_prompt
    event |= why
    tokens = hook_context.set(context.context_for_hook()), compactors_run.set(compactors)
    try:
        changes = _changes("before_llm", await context.call_back(hook, event), "messages", "tools", "model", "context")
    finally:
        hook_context.reset(tokens[0])
        compactors_run.reset(tokens[1])
    try:
        checked = msgspec.convert(changes, _NewRequest)
    except msgspec.ValidationError as error:
        raise ConfigError(f"before_llm returned something that cannot be sent: {error}") from None
    if checked.messages is not None and (new := list(changes["messages"])) != old:
        context.record(Rewrote(as_parts(old, given, new)))
    if checked.tools is None:
        return Changes(None, checked.model, checked.context)
    return Changes(
        [spec if spec in tools else _sendable(spec) for spec in changes["tools"]], checked.model, checked.context
    )


def rewrite(context: TurnContext, new: list[Message]) -> None:
    """Replace the transcript with one that is made of its own messages and of new ones."""
    if new != (old := context.agent.transcript.messages):
        context.record(Rewrote(as_parts(old, old, new)))


def _sendable(spec: ToolSpec) -> ToolSpec:
    from ..tools._schemas import for_providers

    function = spec["function"]
    if not isinstance(function.get("parameters"), dict):
        return spec
    return {**spec, "function": {**function, "parameters": for_providers(function["parameters"])}}


async def after_llm(hook: Callback, context: TurnContext, turn: Turn, reply: Reply) -> None:
    response = copy({**reply.message, "usage": reply.usage, "stop": reply.stop})
    returned = await context.call_back(hook, _event(context, turn.replies, response=response, model=reply.model))
    if returned is not None:
        raise ConfigError(
            f"after_llm must return None, not {type(returned).__name__}: "
            "it cannot change a reply, which is stored and streamed by then. To refuse the reply, raise an exception"
        )


async def before_tool(
    hook: Callback, context: TurnContext, turn: Turn, call: Call, args: dict[str, Any]
) -> tuple[dict[str, Any] | None, ToolResult | None]:
    """Return the arguments to use in place of the model's, and the result that skips or holds the tool."""
    changes = _changes(
        "before_tool", await context.call_back(hook, tool_event(context, turn, call, args)), "args", "result"
    )
    new = changes.get("args")
    if new is not None and not isinstance(new, Mapping):
        raise ConfigError(f"the args from before_tool must be a dict, not {type(new).__name__}")
    # Through JSON and back: a private copy, and the same one as a journal would give.
    return None if new is None else msgspec.json.decode(msgspec.json.encode(dict(new))), _result(changes)


async def after_tool(
    hook: Callback, context: TurnContext, turn: Turn, call: Call, args: dict[str, Any], result: ToolResult
) -> ToolResult:
    event = tool_event(context, turn, call, args) | {"result": result}
    new = _result(_changes("after_tool", await context.call_back(hook, event), "result"))
    if isinstance(new, Pending):
        raise ConfigError("after_tool cannot return pending(...), since the tool has run; ask in before_tool")
    return new or result


def _event(context: TurnContext, number: int, **fields: Any) -> dict[str, Any]:
    return {**fields, "turn": number, "deps": context.deps, **context.label()}


def _changes(hook: str, returned: object, *keys: str) -> dict[str, Any]:
    if returned is None:
        return {}
    if isinstance(returned, ToolResult) and "result" in keys:
        return {"result": returned}
    if not isinstance(returned, Mapping):
        raise ConfigError(f"{hook} must return None or a dict with {' or '.join(keys)}, not {type(returned).__name__}")
    refuse_unknown(f"key from {hook}", returned, keys)
    return dict(returned)


def _result(changes: dict[str, Any]) -> ToolResult | None:
    result = changes.get("result")
    if result is not None and not (isinstance(result, ToolResult) and isinstance(result.output, str)):
        raise ConfigError(f"a hook's result must be a ToolResult with text as its output, not {result!r:.80}")
    return result


def as_parts(old: list[Message], given: list[Message], new: list[Message]) -> list[tuple[int, int] | Message]:
    """The new transcript as slices of the old one and new messages, so that a journal holds each message once."""
    places = {id(message): at for at, message in enumerate(given)}
    parts: list[tuple[int, int] | Message] = []
    follows = 0
    for message in new:
        at = places.get(id(message), follows)
        if at >= len(old) or message != old[at]:
            parts.append(to_storable(message))
            follows = at + (at < len(old) and message["role"] == old[at]["role"])
            continue
        if parts and isinstance(last := parts[-1], tuple) and last[1] == at:
            parts[-1] = last[0], at + 1
        else:
            parts.append((at, at + 1))
        follows = at + 1
    return parts


class _NewRequest(msgspec.Struct):
    messages: list[MessageShape] | None = None
    tools: list[SpecShape] | None = None
    model: str | None = None
    context: str | None = None
