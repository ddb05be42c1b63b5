"""Every error of toolnexus.

ToolnexusError
├── ConfigError        the host passed something that cannot work
├── ProviderError      a model call failed
├── SpawnError         a child was refused
├── InboxFull          too many unread items, or too many waiting wakes
├── HandleStateError   a verb does not fit the handle's state
├── UnknownRequest     an answer to a request that is not open
├── ConversationBusy   a conversation has another turn or an open request, and the message would not wait
├── ListenerLagged     a listener fell too far behind its events
├── StepFailed         a step of a workflow has failed
├── WorkflowChanged    a workflow asks for a recorded step with another input
├── InvalidArguments   a tool's arguments do not fit; becomes an error result
└── StoreError         a journal cannot be read or written
    └── RunLocked      another owner has the run
"""

from collections.abc import Collection, Iterable
from typing import Any, Literal

Reason = Literal["api_key", "quota", "model", "address", "unreachable", "too_long"]


class ToolnexusError(Exception):
    """The base of every error that toolnexus raises."""


class ConfigError(ToolnexusError, ValueError, TypeError):
    """An option, a definition or an argument cannot work. The message names it."""


class ProviderError(ToolnexusError):
    """A model call failed. `status` is the HTTP status, if there was one, and `reason` is the cause, if known.

    The reason `"too_long"` concerns only this prompt. Any other reason means that other calls to the model will fail
    too.
    """

    def __init__(self, message: str, *, status: int | None = None, reason: Reason | None = None) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class SpawnError(ToolnexusError):
    """A child could not be spawned. If a budget was the cause, `limit` names the cap."""

    def __init__(self, message: str, *, limit: str | None = None) -> None:
        super().__init__(message)
        self.limit = limit


class InboxFull(ToolnexusError):
    """A handle already has `inbox_cap` unread items, or that many queued wakes."""


class HandleStateError(ToolnexusError):
    """The method cannot be used on the handle in its current state, or from the calling task."""


class UnknownRequest(ToolnexusError):
    """The answer's id is unknown, withdrawn or already answered."""


class ConversationBusy(ToolnexusError):
    """A conversation has another turn or an open request, and the message's options say not to wait."""


class ListenerLagged(ToolnexusError):
    """An event listener fell too far behind, and gets no further events."""


class StepFailed(ToolnexusError):
    """A step of a workflow has failed. `result` is the child's `TaskResult`, or the call's `ToolResult`."""

    def __init__(self, message: str, result: Any = None, _step: Any = None) -> None:
        super().__init__(message)
        self.result, self._step = result, _step


class WorkflowChanged(ToolnexusError):
    """A resumed workflow asks for a new step in place of a recorded one. The message shows both inputs."""


class InvalidArguments(ToolnexusError):
    """A tool's arguments are invalid. The message tells the model what to fix."""


class StoreError(ToolnexusError):
    """A store cannot be read or written. The data that it already holds is unchanged."""


class RunLocked(StoreError):
    """Another runtime, in this process or another, owns the run."""


def refuse_unknown(what: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise `ConfigError` for the first name that is not known, with the nearest one that is."""
    for name in given:
        if name not in known:
            import difflib

            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(sorted(known))}"
            raise ConfigError(f"unknown {what} {name!r}: {hint}")


def describe(error: BaseException) -> str:
    """Describe an exception in one line. The type's name is included unless the error is a `ToolnexusError`."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    if isinstance(error, ToolnexusError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
