"""Agents, and the runtime in which they are actors."""

from .._base._budget import Budget
from .._base._errors import HandleStateError, InboxFull, ListenerLagged, SpawnError
from .._base._inbox import InboxItem
from .._runtime._calling import Stream
from .._runtime._events import (
    DoneEvent,
    Event,
    PendingEvent,
    RetryEvent,
    SpawnedEvent,
    StateEvent,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    UsageEvent,
)
from .._runtime._handle import Handle, HandleView, Ticket
from .._runtime._map import MapItem, MapResults
from .._runtime._options import RunOptions
from .._runtime._result import TaskResult
from .._runtime._runtime import AgentRuntime
from .._turn._definition import AgentDef, Attempt, Completion, Verdict
from ..models import LLM
from ._agent import Agent, agent

__all__ = [
    "LLM",
    "Agent",
    "AgentDef",
    "AgentRuntime",
    "Attempt",
    "Budget",
    "Completion",
    "DoneEvent",
    "Event",
    "Handle",
    "HandleStateError",
    "HandleView",
    "InboxFull",
    "InboxItem",
    "ListenerLagged",
    "MapItem",
    "MapResults",
    "PendingEvent",
    "RetryEvent",
    "RunOptions",
    "SpawnError",
    "SpawnedEvent",
    "StateEvent",
    "Stream",
    "TaskResult",
    "TextEvent",
    "Ticket",
    "ToolCallEvent",
    "ToolResultEvent",
    "UsageEvent",
    "Verdict",
    "agent",
]
