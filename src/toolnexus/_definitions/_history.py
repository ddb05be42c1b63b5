"""Checks the `history` that the host passes to a run."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from .._values._errors import ConfigError
from .._values._model import Message

History = Iterable[Mapping[str, Any]]


class _Function(msgspec.Struct):
    name: str


class SpecShape(msgspec.Struct):
    function: _Function


class _CalledFunction(_Function):
    arguments: str


class _ToolCall(msgspec.Struct):
    id: str
    function: _CalledFunction


class MessageShape(msgspec.Struct):
    """As much of a message as the turn relies on."""

    role: str
    content: str | list[Any] | None = None
    tool_calls: list[_ToolCall] | None = None


def check_history(history: History, has_soul: bool = False) -> list[Message]:
    """A private copy, checked. An agent's soul takes the place of the system message that it starts with."""
    try:
        messages: list[Message] = msgspec.to_builtins(list(history))
        msgspec.convert(messages, list[MessageShape])
    except (TypeError, msgspec.ValidationError) as error:
        raise ConfigError(f"history must be a list of messages, such as an earlier result's: {error}") from None
    if messages and messages[-1].get("tool_calls"):
        raise ConfigError("history ends in tool calls that have no results: answer with result.runtime.resume")
    return messages[1:] if has_soul and messages and messages[0]["role"] == "system" else messages
