"""What a listener is told. Every event has `type`, `handle_id` and `agent`."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs

from .._base._results import Request, ToolResult

if TYPE_CHECKING:
    from .._base._state import State
    from ._result import TaskResult


@attrs.frozen
class _Event:
    handle_id: str
    agent: str


@attrs.frozen
class SpawnedEvent(_Event):
    """A new handle. `call_id` names the tool call that delegated to it, if one did."""

    type: ClassVar[Literal["spawned"]] = "spawned"
    parent_id: str
    call_id: str | None


@attrs.frozen
class StateEvent(_Event):
    type: ClassVar[Literal["state"]] = "state"
    old: "State"
    new: "State"


@attrs.frozen
class TextEvent(_Event):
    """A piece of a reply, or all of one that was not streamed."""

    type: ClassVar[Literal["text"]] = "text"
    delta: str


@attrs.frozen
class ToolCallEvent(_Event):
    """The model asks for a tool. `id` is the call's in the transcript, `call_id` the one that the tool sees."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    name: str
    args: dict[str, Any]
    id: str
    call_id: str


@attrs.frozen
class ToolResultEvent(_Event):
    type: ClassVar[Literal["tool_result"]] = "tool_result"
    name: str
    result: ToolResult
    id: str
    call_id: str


@attrs.frozen
class PendingEvent(_Event):
    type: ClassVar[Literal["pending"]] = "pending"
    request: Request


@attrs.frozen
class UsageEvent(_Event):
    """What one attempt at a model call was charged."""

    type: ClassVar[Literal["usage"]] = "usage"
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    estimated_tokens: int


@attrs.frozen
class RetryEvent(_Event):
    """A model call failed and will be tried again. Its deltas so far are void."""

    type: ClassVar[Literal["retry"]] = "retry"
    error: Exception
    delay_ms: float


@attrs.frozen
class DoneEvent(_Event):
    """A wake has its result, whatever the status."""

    type: ClassVar[Literal["done"]] = "done"
    result: "TaskResult[Any]"


Event = (
    SpawnedEvent
    | StateEvent
    | TextEvent
    | ToolCallEvent
    | ToolResultEvent
    | PendingEvent
    | UsageEvent
    | RetryEvent
    | DoneEvent
)
