"""The messages that an actor receives, and the effects that it returns. `_machine.py` explains how they work."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Any

from msgspec import Struct

from .._definitions._settings import Settings
from .._journal._records import Answered, Detached, Record, Spawned
from .._journal._records._plans import ChildReopened
from .._journal._state import AgentState, Call, Outcome, State
from .._journal._state_parts import Content, Origin
from .._values._inbox import InboxItem

INTERRUPTED = Outcome("interrupted")
CLOSED = Outcome("closed")
CANCELLED = Outcome("interrupted", error="Cancelled")  # by its caller, who may come back for it
DETACHED = Outcome("pending")
KEPT = Outcome("interrupted", "the runtime was left; the work is kept, and can be carried on")


# The verbs. An actor refuses one by raising, before it has changed anything.


class Spawn(Struct):
    record: Spawned


class Reopen(Struct):
    """Count a closed child as open again."""

    record: ChildReopened


class Wake(Struct, eq=False):
    """Take a turn. The message then stands for that turn until it has its one result, as a future would.

    An actor makes its own `Wake` for a turn that it continues. The fields after `body` are the runner's.
    """

    prompt: Content | None = None
    retries: int = 0  # how often to wake the agent again if its turn ends in an error
    origin: Origin | None = None
    body: str | None = None  # the name of what to run in place of the agent's own body
    run: Callable[[], Awaitable[Outcome]] | None = None  # that body, if it comes from the caller
    mail: InboxItem | None = None  # what the prompt was made from, for a turn that is under way to receive
    context: Context | None = None  # the waker's contextvars
    arrival: int = 0  # its place in the line for a slot
    error: Exception | None = None
    awaited: bool = False  # the host has a ticket for it
    result: Any = None
    resolved: Any = None  # an event, once somebody waits


class Post(Struct):
    item: InboxItem
    steer: bool


class Interrupt(Struct):
    """End the turn and the waiting wakes."""

    outcome: Outcome = INTERRUPTED


class Close(Struct):
    """Close the subtree. Running turns get `grace_ms` to finish, and after that end with `outcome`."""

    grace_ms: float = 0
    outcome: Outcome = CLOSED
    inherited: bool = False  # the parent sends it on, and so has recorded the cause


class Answer(Struct):
    record: Answered


class Detach(Struct):
    """End your turn, so that the next wake can run. The steps that it waits for stay open, for a later turn."""

    record: Detached


class Become(Struct):
    """Go on with these settings."""

    settings: Settings


class Recover(Struct):
    """You were just restored: finish any stop or close that had begun, and hold other work until `Resume`."""

    waiting: Sequence[Wake] = ()  # the waiting wakes, if this process still has them


class Resume(Struct):
    """Continue your paused work, or with `reopen` your latest turn, which ended without an answer.

    A step that is entered again brings its child's `settings`.
    """

    retries: int = 0
    settings: Settings | None = None
    reopen: bool = False


class Unload(Struct):
    """The runtime is being left. With `keep` all work is kept for later; without, only parked turns are."""

    grace_ms: float
    keep: bool
    reason: str  # for `on_close`


class CallerLeft(Struct):
    """The task that runs your turns was cancelled. With `keep`, your work is to be kept whoever owns you."""

    keep: bool = False


# What tasks and other actors report.


class SlotGranted(Struct):
    wake: Wake


class SlotPending(Struct):
    """The parent's `max_concurrent` has no room yet."""


class SlotRefused(Struct):
    """No turn can run here now, so hold the work."""


class AwaitingAnswer(Struct):
    """Whether a call of the running turn waits for a `wait_for`."""

    waiting: bool


class TurnEnded(Struct):
    """The turn loop has returned `outcome`, or with `None` was cancelled."""

    outcome: Outcome | None
    partial: str = ""  # the text of a reply that was streaming
    reports: bool = False  # its task has a metric to send or a write to wait for, and then sends `TurnReported`
    keep: bool = False  # as in `CallerLeft`


class TurnReported(Struct):
    failure: Outcome | None = None  # the write failed


class Unblocked(Struct):
    """The child that this call is parked on has been answered, or has closed."""

    call: Call


class ChildClosed(Struct):
    child: AgentState
    finalised: bool  # if not, a second message follows once its `on_close` has ended


class CallbackStarted(Struct):
    """A task runs `on_spawn`."""


class CallbackDone(Struct):
    """That task has ended, or `on_close` has."""


class LimitReached(Struct):
    """A cap on you or an ancestor has run out.

    `own` says that your own turn reached the cap, so it stops even if it has an answer or admitted calls.
    """

    limit: str
    own: bool = False
    text: str = ""


Message = (
    (Spawn | Reopen | Wake | Post | Interrupt | Close | Answer | Detach | Become | Recover | Resume | Unload)
    | CallerLeft
    | (SlotGranted | SlotPending | SlotRefused | AwaitingAnswer | TurnEnded | TurnReported | Unblocked)
    | (ChildClosed | CallbackStarted | CallbackDone | LimitReached)
)


# Effects: what an actor asks of the runner. A record among them has been applied, and is to be written down.


class Send(Struct):
    to: AgentState
    message: Message


class RequestSlot(Struct):
    wake: Wake


class ReleaseSlot(Struct):
    pass


class StartTurn(Struct):
    wake: Wake


class CancelTurn(Struct):
    after_ms: float = 0


class CancelCallback(Struct):
    after_ms: float = 0


class Resolve(Struct):
    """Give a wake its result. A parked turn that is stopped has an outcome and no wake."""

    wake: Wake | None
    outcome: Outcome


class StateChanged(Struct):
    old: State
    new: State


class CallsCut(Struct):
    """The end of the turn has given these calls their results."""

    calls: Sequence[Call]


class RunOnClose(Struct):
    pass


class Finalised(Struct):
    """The actor will do nothing more."""


Effect = (Record | Send | RequestSlot | ReleaseSlot | StartTurn | CancelTurn | CancelCallback) | (
    Resolve | StateChanged | CallsCut | RunOnClose | Finalised
)
