"""Agents, and the runtime that runs them as actors."""

from typing import TYPE_CHECKING

from .._definitions._definition import AgentDef, Attempt, Completion, Verdict
from .._definitions._options import RunOptions
from .._definitions._result import TaskResult, TokenUsage
from .._util._lazy import lazy_names
from .._values._allowance import Allowance
from .._values._budget import Budget
from .._values._errors import (
    ConversationBusy,
    HandleStateError,
    InboxFull,
    ListenerLagged,
    SpawnError,
    StepFailed,
    WorkflowChanged,
)
from .._values._inbox import InboxItem
from ..models import LLM
from ._agent import Agent, agent

if TYPE_CHECKING:
    from .._bodies.map._items import MapItem
    from .._bodies.map._reader import MapResults
    from .._bodies.workflow._flow import Flow
    from .._conversations._conversations import Conversations, open_conversations
    from .._host._agent_runtime import AgentRuntime
    from .._runtime._calling import Stream
    from .._runtime._events import (
        DoneEvent,
        Event,
        HandoffEvent,
        PendingEvent,
        ProgressEvent,
        ReasoningEvent,
        RetryEvent,
        SpawnedEvent,
        StateEvent,
        TextEvent,
        ToolCallEvent,
        ToolResultEvent,
        UsageEvent,
    )
    from .._runtime._handle import Handle, HandleView, Ticket
    from ._workflow import Workflow, workflow
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            ".._bodies.workflow._flow": "Flow",
            ".._conversations._conversations": "Conversations open_conversations",
            ".._runtime._calling": "Stream",
            ".._runtime._events": "DoneEvent Event HandoffEvent PendingEvent ProgressEvent ReasoningEvent RetryEvent "
            "SpawnedEvent StateEvent TextEvent ToolCallEvent ToolResultEvent UsageEvent",
            ".._runtime._handle": "Handle HandleView Ticket",
            ".._bodies.map._reader": "MapResults",
            ".._bodies.map._items": "MapItem",
            ".._host._agent_runtime": "AgentRuntime",
            "._workflow": "Workflow workflow",
        },
    )

__all__ = [
    "LLM",
    "Agent",
    "AgentDef",
    "AgentRuntime",
    "Allowance",
    "Attempt",
    "Budget",
    "Completion",
    "ConversationBusy",
    "Conversations",
    "DoneEvent",
    "Event",
    "Flow",
    "Handle",
    "HandleStateError",
    "HandleView",
    "HandoffEvent",
    "InboxFull",
    "InboxItem",
    "ListenerLagged",
    "MapItem",
    "MapResults",
    "PendingEvent",
    "ProgressEvent",
    "ReasoningEvent",
    "RetryEvent",
    "RunOptions",
    "SpawnError",
    "SpawnedEvent",
    "StateEvent",
    "StepFailed",
    "Stream",
    "TaskResult",
    "TextEvent",
    "Ticket",
    "TokenUsage",
    "ToolCallEvent",
    "ToolResultEvent",
    "UsageEvent",
    "Verdict",
    "Workflow",
    "WorkflowChanged",
    "agent",
    "open_conversations",
    "workflow",
]
