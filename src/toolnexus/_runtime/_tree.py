"""The live tree: the recorded state of `_base/_state.py`, plus what holds for this process only."""

import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import Context, ContextVar, Token
from typing import TYPE_CHECKING, Any, Literal

import attrs
import trio

from .._base._records import Record
from .._base._state import AgentState, Call, Outcome, RunState, State
from .._turn._definition import AgentDef, Callback
from .._turn._seat import Setup
from ..models._resolve import Models
from ._announce import apply_and_announce
from ._clock import WallClock
from ._events import Event
from ._ledger import Price, TokenPool
from ._listener import Events
from ._mailbox import Command
from ._options import Options
from ._result import TaskResult, make_result

if TYPE_CHECKING:
    from ._handle import Handle
    from ._journal import Writer
    from ._runtime import AgentRuntime


class Job:
    """One wake, or one resumption of a parked turn, from the verb to its one result."""

    scope: trio.CancelScope  # from the time that it is next in line
    begun = False
    granted: trio.Event | None = None  # while it waits for a slot
    result: TaskResult[Any] | None = None
    ended: trio.Event | None = None  # if anybody waits
    outer: "Job | None" = None  # the job from whose code this one was called
    playing = False

    def __init__(self, node: "Node", context: Context | None = None) -> None:
        self.node = node
        self.context = context
        self.order = next(node.run.counter)

    def __lt__(self, other: "Job") -> bool:
        return self.order < other.order

    def enter(self) -> "Token[Job | None]":
        """The code from here to `leave` is this job's."""
        self.playing, self.outer = True, current_job.get() if self.node.kind != "spawned" else None
        return current_job.set(self)

    def leave(self, token: "Token[Job | None]") -> None:
        self.playing, self.outer = False, None
        current_job.reset(token)

    def resolve(self, result: TaskResult[Any]) -> None:
        self.result, self.context = result, None
        if self.ended is not None:
            self.ended.set()

    async def wait(self) -> TaskResult[Any]:
        while self.result is None:
            if self.ended is None:
                self.ended = trio.Event()
            await self.ended.wait()
        if writer := self.node.run.writer:  # a verb can end a wake at once, before that is written down
            await writer.flush(report=False)
        return self.result


# The job whose code is running. It tells the verbs when they are used from inside a turn.
current_job: ContextVar[Job | None] = ContextVar("current_job", default=None)


def jobs_around_here() -> Iterator[Job]:
    job = current_job.get()
    while job and job.playing:
        yield job
        job = job.outer


@attrs.define(eq=False, repr=False)
class Node(AgentState):
    """One handle."""

    if TYPE_CHECKING:
        run: "Tree"

    state: State = "idle"
    handle: "Handle | None" = None

    # Inherited. `setup` is None for the root, for maps, and for a restored agent that nothing has needed yet.
    options: Options = attrs.field(init=False)
    setup: Setup | None = None
    last_setup: Setup | None = None  # its latest child's, which the like children of a fan-out share
    guardrails: tuple[Callback, ...] = ()
    answerer: Callback | None = None  # the nearest agent's own `wait_for`
    deps: Any = None
    lacks_deps: bool = False

    # Wakes.
    waiting: Sequence[Job] = ()  # one for each of `wakes`
    held: Job | None = None  # for a turn that has begun and is neither running nor parked
    job: Job | None = None  # next in line, or running
    context: Context | None = None  # the turn's, kept while it is parked
    result: TaskResult[Any] | None = None
    retries: int = 0
    resumable: bool = False  # with a store, a cancel from its caller leaves it to be carried on

    # Its children's slots.
    running: int = 0
    queue: list[Job] | None = None

    # The handles, from the root down to itself, that have a cap of each kind.
    token_caps: tuple[TokenPool, ...] = ()
    call_caps: tuple["Node", ...] = ()
    clocks: tuple[WallClock, ...] = ()
    strands: int = 0  # its share of what keeps those clocks running
    negotiation: trio.Event | None = None  # while its `on_budget` is being asked
    declined: frozenset[str] = frozenset()  # the limits to which that said no
    stopped_by: str | None = None
    cut_by: str | None = None  # the limit that ended a map's reading, which more budget does not undo

    # Its task.
    mailbox: trio.MemorySendChannel[Command] | None = None
    commands: trio.MemoryReceiveChannel[Command] = attrs.field(init=False)
    attended: bool = False  # a task is in charge of it, or is about to be
    released: trio.Event | None = None
    greeting: trio.Event | None = None  # while its actor runs `on_spawn`
    greeting_error: Exception | None = None
    chore: trio.CancelScope | None = None  # around that `on_spawn`, or around a map's reading
    closing: Literal["close", "leave"] | None = None  # by the verb, or because the runtime is being left
    parted: trio.Event | None = None  # from its close until its `on_close` has ended
    parting: bool = False  # that has begun
    owed: Sequence["Node"] = ()  # closed agents whose `on_close` its actor has yet to run
    listeners: Sequence[Events] = ()

    @property
    def next_up(self) -> Job | None:
        """The job that it would run next. A turn that it has goes before any wake, and a parked one holds them up."""
        return self.held if self.turn else self.waiting[0] if self.waiting else None

    @property
    def mid_turn(self) -> bool:
        """Whether a task is inside its turn, so that only a cancel can end that."""
        return bool(self.job and self.job.begun and not (self.held or self.parked))

    def record(self, record: Record) -> None:
        tree = self.run
        if tree.journal:
            tree.journal.add(self.id, record)
        if tree.listeners:
            apply_and_announce(self, record)
        else:
            record.apply(self)

    def emit(self, event: Event) -> None:
        node: Node | None = self
        while node:
            for listener in node.listeners:
                listener._put(event)
            node = node.parent

    def busy(self, change: int) -> None:
        """Count strands of its turn's work in or out. A turn that is only unwinding is no longer under way."""
        if self.clocks and self.job and self.turn and not self.turn.stop:
            self.strands += change
            for clock in self.clocks:
                clock.busy(change)

    def send(self, command: Command) -> None:
        if self.mailbox:
            self.mailbox.send_nowait(command)

    def lineage(self) -> Iterator["Node"]:
        """Itself, its parent, and so on to the root."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def top(self) -> "Node":
        """Where its chain of delegation starts."""
        return next(node for node in self.lineage() if node.kind != "delegated")

    def actor(self) -> "Node":
        """The nearest handle, from itself up, that has a mailbox."""
        return next(node for node in self.lineage() if node.kind in ("root", "spawned"))

    def call_id(self, call: Call) -> str:
        return f"{self.run.run_id}:{self.id}:{call.number}"

    def make_result(self, outcome: Outcome, error: BaseException | None = None) -> TaskResult[Any]:
        return make_result(self.run, self, self.setup.definition if self.setup else None, outcome, error)

    def last_result(self) -> TaskResult[Any] | None:
        if self.result is None and self.outcome and not self.job:  # restored
            self.result = self.make_result(self.outcome)
        return self.result

    def current_or_last(self) -> Job:
        """The job of the turn that it has, or else one that holds its last result."""
        job = self.held or self.job or Job(self)
        if job is not self.held and job is not self.job:
            job.result = self.last_result()
        return job

    def release(self) -> None:
        self.attended = False
        if self.released is not None:
            self.released.set()
            self.released = None
        self.run.forget_closed()

    async def wait_released(self) -> None:
        while self.attended:
            if self.released is None:
                self.released = trio.Event()
            await self.released.wait()


class Tree(RunState):
    """One runtime's handles, and what they share."""

    agents: dict[str, Node]
    requests: dict[str, tuple[Node, Call]]
    journal: "Writer | None" = None  # while the run is ours
    writer: "Writer | None" = None  # the same, kept afterwards for callers who still ask whether a write went through
    flush_asked = False
    listeners = 0
    thread: int | None = None  # set while the runtime is open

    def __init__(self, runtime: "AgentRuntime", registry: dict[str, AgentDef], options: Options) -> None:
        super().__init__()
        self.runtime = runtime
        self.registry = registry
        self.options = options
        self.run_id = options.run_id or os.urandom(12).hex()
        self.counter = itertools.count()
        self.models = Models()
        self.free_slots = options.max_concurrent_turns  # for model calls
        self.slot_queue = trio.lowlevel.ParkingLot()
        self.prices: dict[str, Price] = {}
        self.retired: deque[Node] = deque()
        self.root = Node(self, None, "root", "root", "root")
        self.root.budget = options.budget

    def forget_closed(self) -> None:
        """Forget the oldest beyond `keep_closed`. One whose code still runs stays, so that a close can wait for it."""
        while len(self.retired) > self.options.keep_closed:
            if self.retired[0].attended or self.retired[0].parted is not None:
                return
            oldest = self.retired.popleft()
            del self.agents[oldest.id]
            if oldest.parent:
                del oldest.parent.children[oldest.id]
