"""One conversation in one replica: its queue of callers, and its tree while it is loaded."""

import contextlib
import math
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec
import trio

from .._actor import _messages as m
from .._definitions._definition import FINAL_RESULT, AgentDef, Callback
from .._definitions._options import NO_OPTIONS, Options, for_subtree
from .._journal._old_formats import kind_of
from .._journal._records import Claimed
from .._journal._state import AgentState
from .._runtime._lifetime import open_run, plant, shut, write_to
from .._runtime._scheduling import wait_closed
from .._runtime._spawning import spawn
from .._runtime._supervisor import extend
from .._runtime._tree import Cell, ModelPool, Tree
from .._runtime._writer import Writer
from .._util._tasks import uninterrupted
from .._values._allowance import check_allowances, check_store_keeps_allowances
from .._values._budget import NO_BUDGET, Budget, check_budget
from .._values._errors import ConfigError, refuse_unknown
from .._values._results import Answer
from ..models._llm import as_llm
from ..tools import Tool
from ._log import Log
from ._storage import Storage, new_root, wake_of


class Shared(msgspec.Struct):
    """What all the conversations of one `open_conversations` have in common."""

    face: Any  # the `Conversations`
    definition: AgentDef
    registry: dict[str, AgentDef]
    options: Options
    budget: Budget  # for the whole life of each
    pool: ModelPool
    setup: Callback | None = None
    on_result: Callback | None = None
    work: bool = True  # whether this replica runs submitted messages

    def check_call(self, options: Mapping[str, Any], known: Collection[str]) -> Mapping[str, Any]:
        """The options that are set."""
        if not options:
            return options
        given = {name: value for name, value in options.items() if value is not None}
        refuse_unknown("option", options, known)
        check_budget(given.get("budget"))
        if "allowances" in given and check_allowances(given["allowances"]):
            check_store_keeps_allowances(self.options.store)
        tools = given.get("tools", ())
        if not (isinstance(tools, Sequence) and all(isinstance(tool, Tool) for tool in tools)):
            raise ConfigError(f"tools must be a list of Tool objects, not {tools!r:.80}")
        for agent in self.definition.family().values() if tools else ():
            for tool in tools:
                if tool.name in agent.tools or tool.name == FINAL_RESULT:
                    raise ConfigError(f"the agent {agent.name!r} has a tool {tool.name!r} already")
        if "llm" in given:
            given["llm"] = as_llm(given["llm"])
        return given


class Resumer:
    """A result's `runtime`, so that `result.runtime.resume(answer)` works as it does for any other run.

    It passes on the deps, allowances, tools and llm of the call that gave the result.
    """

    def __init__(self, face: Any, key: str, given: Mapping[str, Any] = NO_OPTIONS) -> None:
        self._face, self.run_id, self._given = face, key, given

    async def resume(self, *answers: Answer) -> Any:
        return await self._face.resume(self.run_id, *answers, **self._given)


class Conversation:
    tree: Tree | None = None
    _held: Tree | None = None  # between `take` and `release`, also if it is not whole or has been deleted
    callers = 0  # that hold `line` or wait for it. With none, it may leave memory
    interrupts = 0
    was_interrupted = False  # the caller that holds `line`, while it waited
    last_held = -math.inf  # when this replica last had the key's lock
    running: Cell | None = None  # the agent, while a caller runs its turn
    steered: tuple[str, ...] = ()  # the ids of that turn's steering text
    _due: float | None = None  # with no store: that of its wake in the mailbox

    def __init__(self, shared: Shared, key: str) -> None:
        self.shared, self.key = shared, key
        self.line = trio.Lock()  # first come, first served
        self.calls: list[str | None] = []  # those that run a turn or wait to, with a message's id
        self.storage = Storage(shared.options.store, key) if shared.options.store else None

    @property
    def writer(self) -> Writer | None:
        """Its journal, while this replica has the key's lock."""
        return self._held.journal if self._held else None

    async def take(self, message_id: str | None, wait_ms: float, stop_owner: bool) -> None:
        """Take the key's lock, and bring the tree up to date. `release` must follow, also if this raises."""
        storage, tree = self.storage, self.tree
        current = tree if tree and tree.registry is self.shared.registry else None
        if storage is None:
            self._held = tree = current or self._plant(tree.root.agent if tree else _root_in_memory())
            if not current:
                await uninterrupted(open_run, tree)  # memory has the only copy
        else:
            self.tree = None  # until it is whole again
            taken = await storage.take(message_id, wait_ms, stop_owner=stop_owner)
            assert storage.root is not None
            if current and current.root.agent is storage.root and not taken.records:
                self._held = tree = current
                write_to(tree, storage)
            else:
                self._held = tree = self._plant(storage.root)
                await open_run(tree, taken)
            storage.doubt_wake(storage.root.run)
        self.tree = tree

    async def release(self) -> None:
        """Make what was recorded durable, and give up the key's lock, even if cancelled."""
        held, writer, storage, self._held = self._held, self.writer, self.storage, None
        if writer:
            self.last_held = trio.current_time()
        elif self.tree and storage is None and (due := self.tree.root.agent.run.due) != self._due:
            self._due = due
            self.shared.face._set_wake(self.key, wake_of(self.tree.root.agent))
        try:
            if held and (writer or held.open_work):
                await shut(held)
        finally:
            if storage:
                if held:
                    held.writer = None
                if self.tree is None or (writer and writer.failed):  # what is in memory is not what the store holds
                    self.tree = storage.root = None
                await storage.aclose()

    def _plant(self, root: AgentState) -> Tree:
        shared = self.shared
        runtime = Resumer(shared.face, self.key)
        tree = plant(runtime, shared.registry, shared.options, "conversation", self.key, shared.pool, root)
        tree.thread = threading.get_ident()
        tree.root.actor.settings.children_compact = True
        return tree

    def agent(self) -> Cell | None:
        """The conversation's agent, or `None` before the first message."""
        assert self.tree is not None
        root = self.tree.root.agent
        if not root.spawned:
            return None
        agent = next(iter(root.children.values()), None)
        if agent is None or root.spawned > 1 or agent.closed or not self.tree.cells[agent.id].actor.owner.is_host:
            raise ConfigError(f"the store has a run {self.key!r}, and it is no conversation: use another key")
        return self.tree.cells[agent.id]

    def was_cut_in_other_than(self, message_id: str | None) -> bool:
        """Whether a crash or a shutdown has left a turn unfinished, and it is not this message's."""
        cell = self.agent()
        if not (cell and cell.actor.next_wake) or self.was_interrupted:
            return False
        return message_id is None or message_id != cell.agent.origin.message_id

    def check_model(self, given: Mapping[str, Any]) -> None:
        """A missing model raises `ConfigError`, as it is the host's mistake."""
        if (shared := self.shared).definition.body:
            return
        options = for_subtree(shared.options, {"llm": given["llm"]}) if "llm" in given else shared.options
        shared.pool.models.resolve(
            shared.definition.model, llm=options.llm, in_process=options.in_process, transport=options.transport
        )

    def agent_or_new(self) -> Cell:
        """The agent, spawned if need be."""
        assert self.tree is not None
        definition, budget = self.shared.definition, self.shared.budget
        cell = self.agent() or spawn(self.tree.root, definition, "spawned", nonce=f":{os.urandom(6).hex()}")
        if self.storage and kind_of(self.tree.root.agent) != "conversation":  # a runtime's only agent is taken over
            self.tree.root.record(Claimed("conversation"))
        if budget is not NO_BUDGET and budget != cell.agent.budgets.given:
            extend(cell, budget, replace=True)
        return cell

    @contextlib.contextmanager
    def turn(self, cell: Cell, given: Mapping[str, Any]) -> Iterator[None]:
        """Apply one call's options to the agent, for the duration of that call."""
        shared, settings = self.shared, cell.actor.settings
        self.running, cell.deps, cell.lacks_deps = cell, given.get("deps", shared.options.deps), False
        definition, own = shared.definition, {"llm": given["llm"]} if "llm" in given else NO_OPTIONS
        if tools := {tool.name: tool for tool in given.get("tools", ())}:
            definition = attrs.evolve(definition, tools=definition.tools | tools, call_tools=tools)
        if tools or own:
            cell.send(m.Become(cell.tree.root.actor.settings.for_child(definition, own).as_acting(cell.agent)))
        try:
            yield
        finally:
            self.running, cell.deps, cell.allowances, cell.result = None, None, (), None
            self.steered = ()
            if tools or own:
                cell.send(m.Become(settings.as_acting(cell.agent)))

    async def delete(self) -> None:
        tree, storage = self.tree, self.storage
        assert tree is not None
        cell = self.agent()
        try:
            if storage and tree.journal:  # first, so that a cancel while it waits for a lock leaves all as it was
                await tree.journal.delete(storage.journal.delete)
            if cell:
                cell.send(m.Close())
                await uninterrupted(wait_closed, cell)
        finally:
            self.tree = None


def _root_in_memory() -> AgentState:
    """With no journal to replay later, it keeps its history and its log as it goes."""
    root = new_root(with_history=True)
    root.run.log = Log()
    return root
