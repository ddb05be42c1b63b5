"""The events that a listener receives. Every event has `type`, `handle_id` and `agent`."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, ClassVar, Literal

import attrs

from .._definitions._definition import FINAL_RESULT, AgentDef
from .._definitions._result import TaskResult
from .._journal._records import Asked, Finished, NestedWork, Record, Replied, Spent
from .._journal._records._handoffs import HandedOff
from .._journal._records._plans import GivenUp, Planned, Retried
from .._journal._state import AgentState, Call, PlannedCall, State, is_for_host
from .._turn._arguments import shown
from .._turn._context import usage_details
from .._values._model import Usage
from .._values._results import Request, ToolResult, for_host


class _Placed:
    __slots__ = ("_cursor",)  # not a field, which every event would pay for

    @property
    def cursor(self) -> str | None:
        """For an event from `Conversations.attach`: pass this as `after` to get the events that follow it."""
        return getattr(self, "_cursor", None)


@attrs.frozen
class _Event(_Placed):
    handle_id: str
    agent: str


@attrs.frozen
class SpawnedEvent(_Event):
    """A handle was created. If a tool call delegated to the handle, `call_id` names that call."""

    type: ClassVar[Literal["spawned"]] = "spawned"
    parent_id: str
    call_id: str | None


@attrs.frozen
class StateEvent(_Event):
    """A handle's state changed from `old` to `new`."""

    type: ClassVar[Literal["state"]] = "state"
    old: State
    new: State


@attrs.frozen
class TextEvent(_Event):
    """A piece of the model's reply, or the whole reply if it was not streamed."""

    type: ClassVar[Literal["text"]] = "text"
    delta: str


@attrs.frozen
class ReasoningEvent(_Event):
    """A piece of the model's reasoning, if the provider shows it."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    delta: str


@attrs.frozen
class ToolCallEvent(_Event):
    """The model asks for a tool call. `id` is the call's id in the transcript, and `call_id` is `ctx.call_id`."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    name: str
    args: dict[str, Any]
    id: str
    call_id: str


@attrs.frozen
class ProgressEvent(_Event):
    """What a running tool has passed to `ctx.progress`, such as a command's latest output."""

    type: ClassVar[Literal["progress"]] = "progress"
    name: str
    delta: str
    id: str
    call_id: str


@attrs.frozen
class ToolResultEvent(_Event):
    """A tool call has its result. `id` and `call_id` are the same as in the call's `ToolCallEvent`."""

    type: ClassVar[Literal["tool_result"]] = "tool_result"
    name: str
    result: ToolResult
    id: str
    call_id: str


@attrs.frozen
class PendingEvent(_Event):
    """A tool call has opened a request, and waits for the answer."""

    type: ClassVar[Literal["pending"]] = "pending"
    request: Request


@attrs.frozen
class HandoffEvent(_Event):
    """`agent` has handed the handle over to the agent `to`, which its later events name."""

    type: ClassVar[Literal["handoff"]] = "handoff"
    to: str
    reason: str


@attrs.frozen
class UsageEvent(_Event):
    """The tokens and cost charged for one attempt at a model call."""

    type: ClassVar[Literal["usage"]] = "usage"
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    estimated_tokens: int
    cache_read_tokens: int = attrs.field(default=0, kw_only=True)
    cache_write_tokens: int = attrs.field(default=0, kw_only=True)
    reasoning_tokens: int = attrs.field(default=0, kw_only=True)
    cost_usd: Decimal | None = attrs.field(default=None, kw_only=True)
    estimated_usd: Decimal = attrs.field(default=Decimal(0), kw_only=True)


@attrs.frozen
class RetryEvent(_Event):
    """A model call failed, and will be tried again after `delay_ms`. Discard the text that it has streamed so far."""

    type: ClassVar[Literal["retry"]] = "retry"
    error: Exception
    delay_ms: float


@attrs.frozen
class DoneEvent(_Event):
    """A wake has its result. The result can have any status, not only `done`."""

    type: ClassVar[Literal["done"]] = "done"
    result: TaskResult[Any]


Event = (
    SpawnedEvent
    | StateEvent
    | TextEvent
    | ReasoningEvent
    | ToolCallEvent
    | ProgressEvent
    | ToolResultEvent
    | PendingEvent
    | HandoffEvent
    | UsageEvent
    | RetryEvent
    | DoneEvent
)


def events_of(
    record: Record, calls: Sequence[Call], agent: AgentState, definition: AgentDef | None, run_id: str
) -> Iterator[Event]:
    """The events that a record stands for, once it is applied. `calls` were the turn's before that."""
    who = agent.id, agent.speaker_name
    match record:
        case Spent() | NestedWork() if type(record) is Spent or record.usage or record.estimated:
            usage = record.usage or Usage()
            yield UsageEvent(
                *who,
                usage.prompt_tokens,
                usage.completion_tokens,
                usage.total_tokens,
                record.estimated,
                estimated_usd=record.estimated_usd,
                **usage_details(usage),
            )
        case Replied() if agent.turn:
            for call in _tool_calls(agent.turn.calls, definition):
                yield ToolCallEvent(*who, call.name, shown(call), call.id, call.unique_id(run_id, agent))
        case Planned() | Retried() if agent.plan:
            step = agent.plan.steps[record.step if isinstance(record, Retried) else -1]
            for call in _tool_calls([step], definition):
                yield ToolCallEvent(*who, call.name, shown(call), call.id, call.unique_id(run_id, agent))
        case GivenUp():
            yield from result_events([calls[record.step]], agent, definition, run_id)
        case Finished():
            yield from result_events([calls[record.call]], agent, definition, run_id)
        case HandedOff() if record.by != record.to:
            yield HandoffEvent(agent.id, record.by, record.to, record.reason)
        case Asked() if is_for_host(record.request):
            yield PendingEvent(agent.id, calls[record.call].agent or agent.name, for_host(record.request))


def result_events(
    finished: Sequence[Call], agent: AgentState, definition: AgentDef | None, run_id: str
) -> Iterator[Event]:
    for call in _tool_calls(finished, definition):
        assert call.result is not None
        by = call.agent or agent.name
        yield ToolResultEvent(agent.id, by, call.name, call.result, call.id, call.unique_id(run_id, agent))


def _tool_calls(calls: Sequence[Call], definition: AgentDef | None) -> Sequence[Call]:
    """Of a plan's steps, a child has its own events, and reading the clock is not worth any."""
    if calls and isinstance(calls[0], PlannedCall):
        return [call for call in calls if isinstance(call, PlannedCall) and call.kind not in ("run", "now")]
    return [
        call
        for call in calls
        if call.name != FINAL_RESULT or not (definition and definition.as_agent(call.agent).output)
    ]
