"""Agents, and the runtime that runs them as actors."""

from typing import TYPE_CHECKING

from .._base._allowance import Allowance
from .._base._budget import Budget
from .._base._errors import (
    ConversationBusy,
    HandleStateError,
    InboxFull,
    ListenerLagged,
    SpawnError,
    StepFailed,
    WorkflowChanged,
)
from .._base._inbox import InboxItem
from .._base._lazy import lazy_names
from .._runtime._options import RunOptions
from .._runtime._result import TaskResult, TokenUsage
from .._turn._definition import AgentDef, Attempt, Completion, Verdict
from ..models import LLM
from ._agent import Agent, agent

if TYPE_CHECKING:
    from .._bodies.workflow._flow import Flow
    from .._conversations._face import Conversations, open_conversations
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
    from .._runtime._map import MapResults
    from .._runtime._map_items import MapItem
    from .._runtime._runtime import AgentRuntime
    from ._workflow import Workflow, workflow
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            ".._bodies.workflow._flow": "Flow",
            ".._conversations._face": "Conversations open_conversations",
            ".._runtime._calling": "Stream",
            ".._runtime._events": "DoneEvent Event HandoffEvent PendingEvent ProgressEvent ReasoningEvent RetryEvent "
            "SpawnedEvent StateEvent TextEvent ToolCallEvent ToolResultEvent UsageEvent",
            ".._runtime._handle": "Handle HandleView Ticket",
            ".._runtime._map": "MapResults",
            ".._runtime._map_items": "MapItem",
            ".._runtime._runtime": "AgentRuntime",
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
