"""The live tree: a cell around each actor, with its mailbox, and what the cells of one runtime share."""

import functools
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

import trio
from msgspec import field

from .._actor._machine import Actor
from .._actor._messages import Message, Wake
from .._actor._owner import owner_of
from .._budgets._clock import Meter
from .._budgets._ledger import Slots
from .._budgets._limits import NO_LIMITS, Account, Limits
from .._definitions._definition import AgentDef
from .._definitions._options import Options
from .._definitions._result import TaskResult, make_result
from .._definitions._settings import Settings
from .._journal._records import AllowancesSet, Record
from .._journal._state import AgentState, Call, Outcome, RunKind, RunState
from .._journal._state_parts import Mutable
from .._util._tasks import ki_protected
from .._values._allowance import Allowance, Books, as_stored
from .._values._budget import NO_BUDGET
from .._values._quote import CostHistory
from ..models._resolve import Models
from ._events import Event, events_of
from ._listener import Events
from ._task_group import TaskGroup
from ._writer import Writer

if TYPE_CHECKING:
    from ._job_index import JobIndex

# The `OuterCall` that the current code runs inside: see `_nesting.py`.
outer_call: ContextVar[Any] = ContextVar("toolnexus tool call", default=None)


class Cell(Mutable):
    """One handle: its recorded state, its actor, its mailbox, and what the runner holds on the actor's behalf."""

    tree: "Tree"
    parent: "Cell | None"
    agent: AgentState
    actor: Actor
    deps: Any
    limits: Limits
    handle: Any = None  # the host's view of it
    lacks_deps: bool = False  # it had deps of its own before a restart
    listeners: tuple[Events, ...] = ()
    result: TaskResult[Any] | None = None

    # The supervisor's.
    allowances: tuple[Allowance, ...] = ()  # its own; those of its ancestors bind it too
    account: Account | None = None
    meter: Meter | None = None  # its turn's share of the wall clocks
    slots: Slots[tuple["Cell", Wake]] | None = None  # for its children

    # The runner's.
    task_group: TaskGroup | None = None  # its nursery, if the host owns it
    has_caller: bool = False  # it belongs to a call, and runs in the caller's task
    next_turn: Awaitable[None] | None = None  # for that task to await
    turn_scope: trio.CancelScope | None = None
    callback_scope: trio.CancelScope | None = None
    on_spawn_error: Exception | None = None
    context: Context | None = None  # its turn's contextvars, kept while that is parked
    changed: trio.Event | None = None  # set after its next message

    def send(self, message: Message) -> None:
        """Put a message in the mailbox. It has been handled when this returns, unless an actor is the sender."""
        if self.tree.mail is None:
            self.tree.deliver([(self, message)])
        else:
            self.tree.mail.append((self, message))

    def wake_to_await(self, *, current: bool = False) -> Wake | None:
        """The latest wake that has no result yet or, with `current`, that of the present turn."""
        actor = self.actor
        wake = actor.waiting[-1] if actor.waiting and not current else actor.wake
        if wake:
            wake.awaited = True
        return wake

    def record(self, record: Record) -> None:
        """Record a step of its turn. What changes its lifecycle is recorded by the actor."""
        tree, agent = self.tree, self.agent
        if tree.journal:
            tree.journal.add(agent.id, record)
        if not (tree.listeners or agent.run.log):
            return record.apply(agent)
        calls = agent.turn.calls if agent.turn else ()
        record.apply(agent)
        if log := agent.run.log:
            log.note(agent, record)
        for event in events_of(record, calls, agent, self.definition, tree.run_id) if tree.listeners else ():
            self.emit(event)

    def emit(self, event: Event) -> None:
        cell: Cell | None = self
        while cell:  # `lineage` would cost every streamed chunk a generator
            for listener in cell.listeners:
                listener._put(event)
            cell = cell.parent

    def draw_on(self, allowances: tuple[Allowance, ...]) -> None:
        self.allowances = allowances
        self.tree.has_allowances |= bool(allowances)

    def keep_drawing_on(self, allowances: tuple[Allowance, ...]) -> None:
        """Also after a restart, where a request may be answered by code that knows nothing of them."""
        self.draw_on(allowances)
        if self.tree.journal and (stored := [as_stored(each) for each in allowances]) != list(
            self.agent.budgets.allowances
        ):
            self.record(AllowancesSet(stored))

    def busy(self, change: int) -> None:
        if self.meter:
            self.meter.add(change)

    def notify(self) -> None:
        if self.changed is not None:
            self.changed.set()
            self.changed = None

    @property
    def definition(self) -> AgentDef | None:
        setup = self.actor.settings.setup
        return setup.definition if setup else None

    def definition_of(self, name: str) -> AgentDef | None:
        """Its definition as one of the agents that handoffs lead to, such as the one that made a call."""
        return (definition := self.definition) and definition.as_agent(name, self.agent.speaker)

    @property
    def principal(self) -> "Cell":
        return self.parent if self.agent.spawn.is_proxy and self.parent else self

    @property
    def options(self) -> Options:
        return self.actor.settings.options

    def lineage(self) -> Iterator["Cell"]:
        """Itself, its parent, and so on to the root."""
        cell: Cell | None = self
        while cell:
            yield cell
            cell = cell.parent

    def subtree(self) -> list["Cell"]:
        """Itself and all below it, parents first."""
        return [self.tree.cells.get(agent.id, self) for agent in self.agent.subtree()]

    def top(self) -> "Cell":
        """Where its chain of delegation starts."""
        return next(cell for cell in self.lineage() if not cell.actor.owner.is_turn)

    def call_id(self, call: Call) -> str:
        return call.unique_id(self.tree.run_id, self.agent)

    def make_result(self, outcome: Outcome, error: BaseException | None = None) -> TaskResult[Any]:
        return make_result(self.tree.runtime, self.tree.run_id, self.agent, self.definition, outcome, error)

    def last_result(self) -> TaskResult[Any] | None:
        if self.result is None and self.agent.outcome and not self.actor.activity:  # restored, or not needed so far
            self.result = self.make_result(self.agent.outcome)
        return self.result


class ModelPool(Mutable):
    """What the model calls of a runtime share. All conversations with one agent have one pool."""

    free_slots: int  # of `max_concurrent_turns`. A `trio.Semaphore` would cost each call a pass of the scheduler
    waiting: trio.lowlevel.ParkingLot | None = None  # whoever is woken here has been handed a slot
    models: Models = field(default_factory=Models)
    prices: dict[object, CostHistory] = {}  # by agent and model
    allowances: dict[str, Books] = {}  # by name, if no store keeps them
    outer_call: Any = None  # the `OuterCall` that pays for them, if the runtime is inside a tool

    async def take_slot(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.free_slots:
            self.free_slots -= 1
            return
        if self.waiting is None:
            self.waiting = trio.lowlevel.ParkingLot()
        await self.waiting.park()
        try:
            await trio.lowlevel.checkpoint_if_cancelled()  # it may have been stopped since it was given the slot
        except BaseException:
            self.release_slot()
            raise

    def release_slot(self) -> None:
        if self.waiting:
            self.waiting.unpark()
        else:
            self.free_slots += 1


class Expiry(Mutable):
    due: list[tuple[float, int, str]] = []  # a heap of times, arrivals and request ids
    timer: trio.CancelScope | None = None
    declined: dict[str, Cell] = {}  # the top of the chain, by request id


class Tree(Mutable):
    """One runtime's cells."""

    runtime: object
    registry: dict[str, AgentDef]
    options: Options
    effects: Mapping[type, Callable[[Cell, Any], None]]  # the runner: a function for each effect but the records
    kind: RunKind
    run_id: str
    pool: ModelPool
    restored: AgentState | None = None  # the recorded state of its root, if there is one already
    root: Cell = None  # type: ignore[assignment]
    cells: dict[str, Cell] = {}
    arrivals: Iterator[int] = field(default_factory=functools.partial(itertools.count, 1))  # numbers the wakes
    closed: deque[Cell] = field(default_factory=deque)  # the ones that it still remembers, oldest first
    expiry: Expiry = field(default_factory=Expiry)

    journal: Writer | None = None  # while the run is ours
    writer: Writer | None = None  # the same, kept afterwards for callers who still ask whether a write went through
    flush_asked: bool = False
    thread: int | None = None  # set while the runtime is open
    scope: trio.CancelScope | None = None  # around the runtime's block
    loading: bool = False
    has_allowances: bool = False
    is_shared: bool = False  # the host may hold a part of it, such as a handle
    listeners: int = 0
    open_work: int = 0  # turns and callbacks that have been started and have not ended
    mail: list[tuple[Cell, Message]] | None = None  # while messages are being handled
    index: "JobIndex | None" = None

    def __post_init__(self) -> None:
        options = self.options
        root = self.restored or AgentState(RunState(), None, "root", "root", "root")
        root.budget = options.budget
        self.root = self.add_cell(None, root, Settings(options, options.guardrails), options.deps)
        if options.allowances:
            self.root.draw_on(options.allowances)

    def add_cell(self, parent: Cell | None, agent: AgentState, settings: Settings, deps: Any) -> Cell:
        owner = owner_of(agent, self.kind, self.options.store is not None)
        limits = parent.limits if parent else NO_LIMITS
        settings = settings.as_acting(agent) if agent.speaker else settings
        cell = self.cells[agent.id] = Cell(self, parent, agent, Actor(agent, owner, settings), deps, limits)
        if agent.budget is not NO_BUDGET:
            cell.limits = limits.under(agent, cell.record)
        return cell

    @ki_protected
    def deliver(self, mail: list[tuple[Cell, Message]]) -> None:
        """Handle these messages, and all that they cause, in order.

        The mailboxes of a tree share this one queue. So a message is handled to its end, effects included, before any
        other, and nothing here waits: the whole tree is consistent again before any task runs.
        """
        effect: Any
        effects, self.mail = self.effects, mail
        try:
            for cell, message in mail:  # it grows as actors send
                for effect in cell.actor.receive(message):
                    if carry_out := effects.get(type(effect)):
                        carry_out(cell, effect)
                    # It is a record. No other process could go on with a turn whose body came from its caller.
                    elif self.journal and (cell.agent.is_agent or not effect.of_turn):
                        self.journal.add(cell.agent.id, effect)
                    elif log := cell.agent.run.log:
                        log.note(cell.agent, effect)
                if cell.changed is not None:
                    cell.notify()
        finally:
            self.mail = None

    def dismantle(self) -> None:
        """Break its reference cycles, once nobody can reach it."""
        self.root.agent.children.clear()
        self.root.agent.run.agents.clear()
        self.cells.clear()
        self.closed.clear()
        del self.root

    def remember(self, cell: Cell) -> None:
        """Keep a closed handle, and forget the oldest beyond `keep_closed`."""
        if not cell.agent.is_failed_item:
            self.closed.append(cell)
        while len(self.closed) > self.options.keep_closed:
            agent = (oldest := self.closed.popleft()).agent
            if self.cells.get(agent.id) is not oldest:  # it has been reopened
                continue
            del self.cells[agent.id], agent.run.agents[agent.id]
            if agent.parent:
                del agent.parent.children[agent.id]
            self.note_forgotten(agent)

    def note_forgotten(self, agent: AgentState) -> None:
        """A job may be asked for its items again."""
        if agent.parent and agent.parent.kind == "map" and agent.parent.spawn.key is not None:
            self.job_index().add(agent)

    def job_index(self) -> "JobIndex":
        if self.index is None:
            from ._job_index import JobIndex

            self.index = JobIndex()
        return self.index
