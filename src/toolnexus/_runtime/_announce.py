"""The events that a record stands for."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .._base._messages import Usage
from .._base._records import Asked, Ended, Finished, Record, Replied, Spent
from .._base._results import for_host
from .._base._state import Call
from .._turn._arguments import shown
from .._turn._definition import FINAL_RESULT
from ._events import Event, PendingEvent, ToolCallEvent, ToolResultEvent, UsageEvent

if TYPE_CHECKING:
    from ._tree import Node


def apply_and_announce(node: "Node", record: Record) -> None:
    calls = node.turn.calls if node.turn else ()
    match record:
        case Finished():
            calls = [calls[record.call]]
        case Ended():
            calls = [call for call in calls if call.result is None]
    record.apply(node)
    for event in _events(node, record, calls):
        node.emit(event)


def _events(node: "Node", record: Record, finished: Sequence[Call]) -> Iterator[Event]:
    who = node.id, node.name
    match record:
        case Spent():
            usage = record.usage or Usage()
            yield UsageEvent(*who, usage.prompt_tokens, usage.completion_tokens, usage.total_tokens, record.estimated)
        case Replied() if node.turn:
            for call in _tool_calls(node, node.turn.calls):
                yield ToolCallEvent(*who, call.name, shown(call), call.id, node.call_id(call))
        case Finished() | Ended():
            for call in _tool_calls(node, finished):
                assert call.result is not None
                yield ToolResultEvent(*who, call.name, call.result, call.id, node.call_id(call))
        case Asked():
            yield PendingEvent(*who, for_host(record.request))


def _tool_calls(node: "Node", calls: Sequence[Call]) -> Sequence[Call]:
    if node.setup and node.setup.definition.output:
        return [call for call in calls if call.name != FINAL_RESULT]
    return calls
