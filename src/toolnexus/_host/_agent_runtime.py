"""`AgentRuntime` and its verbs. Each verb checks its arguments and sends a message, which takes effect at once."""

import builtins
import contextvars
import functools
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Self, Unpack

import attrs
import msgspec
import trio

from .._actor import _messages as m
from .._actor._machine import CLOSED, STARTING
from .._bodies.map._items import KeyFunction, Prompts
from .._bodies.map._map import interrupt_map, open_map, open_recall
from .._bodies.map._reader import MapArguments, MapResults
from .._budgets._ledger import DEFAULT_CONCURRENT
from .._definitions._definition import AgentDef
from .._definitions._history import History, check_history
from .._definitions._options import Options, RunOptions, check_count, check_options
from .._definitions._result import OutputT, TaskResult
from .._journal._state import Outcome, RunKind, is_for_host
from .._runtime import _supervisor
from .._runtime._calling import Stream, call, listen, open_stream, stop_listening
from .._runtime._expiry import decline_expired
from .._runtime._handle import Handle, HandleView, Ticket, handle_of, view_of
from .._runtime._inputs import checks_of, input_checks, or_raise
from .._runtime._lifetime import plant, running
from .._runtime._listener import Events
from .._runtime._nesting import enclosing_call, for_runtime_in
from .._runtime._runner import start_on_spawn
from .._runtime._scheduling import HandleScope, open_nursery, result_of, wait_closed
from .._runtime._spawning import check_model, spawn
from .._runtime._tree import Cell, ModelPool, Tree
from .._runtime._verbs import (
    AgentLike,
    cell_of,
    check_deps,
    check_is_open_agent,
    definition_of,
    file_answers,
    open_cell,
    ticket_for,
)
from .._turn._approval import is_expired
from .._util._callbacks import logger
from .._util._either_loop import callable_from_asyncio
from .._util._tasks import ki_protected, protected_context
from .._values._allowance import Allowance, check_allowances, check_store_keeps_allowances
from .._values._budget import Budget, check_budget
from .._values._errors import ConfigError, HandleStateError, SpawnError
from .._values._inbox import InboxItem
from .._values._media import Prompt, to_content
from .._values._results import Answer, Request, for_host


@ki_protected
class AgentRuntime:
    """The owner of a tree of handles. Use it as `async with AgentRuntime(registry=..., **options) as rt`.

    Nothing runs outside the block. Leaving the block closes every handle except those with parked turns. Running turns
    get `shutdown_ms` to finish, or no time after an exception. With a store, leaving stops every task but closes no
    handle, so that the run can be continued later.
    """

    _block: AbstractAsyncContextManager[None] | None = None
    _resuming: trio.Lock | None = None
    _finished_tree: Tree | None = None

    def __init__(
        self, *, registry: Mapping[str, AgentDef] | None = None, detached: bool = False, **options: Unpack[RunOptions]
    ) -> None:
        registry = {} if registry is None else registry
        if not isinstance(registry, Mapping) or not all(isinstance(entry, AgentDef) for entry in registry.values()):
            raise ConfigError("registry must come from Agent.registry()")
        checked, outer = check_options(options), None if detached else enclosing_call()
        self._plant(dict(registry), Options(**(for_runtime_in(outer, checked) if outer else checked)), "runtime")
        self._tree.pool.outer_call = outer

    @classmethod
    def _for_one_call(cls, registry: dict[str, AgentDef], options: Options) -> Self:
        runtime = cls.__new__(cls)
        runtime._plant(registry, options, "call")
        return runtime

    def _plant(self, registry: dict[str, AgentDef], options: Options, kind: RunKind) -> None:
        run_id, pool = options.run_id or os.urandom(12).hex(), ModelPool(options.max_concurrent_turns)
        self._tree = plant(self, registry, options, kind, run_id, pool)

    def _put_away(self) -> None:
        """Retire a runtime whose one call has ended. Its root is closed lazily, as few hosts use the runtime again."""
        tree = self._finished_tree = vars(self).pop("_tree")
        if not tree.is_shared:  # then only results lead here, and `__del__` runs as soon as the last is dropped
            tree.runtime = None
            for cell in tree.closed:
                if cell.result and not cell.result.error:  # `last_result` can make it again
                    cell.result = None

    @functools.cached_property
    def _tree(self) -> Tree:
        tree = self._finished_tree
        assert tree is not None
        tree.runtime, tree.is_shared = self, True
        tree.root.send(m.Close(inherited=True))
        return tree

    def __del__(self) -> None:
        """Free a finished run now. Left to the garbage collector, its cycles would add 5% to a short run."""
        if (tree := self._finished_tree) and not tree.is_shared:
            tree.dismantle()

    def __repr__(self) -> str:
        return f"<AgentRuntime {self.run_id}>"

    async def __aenter__(self) -> Self:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError("AgentRuntime needs trio: start the program with trio.run. Agent.run works on asyncio")
        if self._block:
            raise HandleStateError("this runtime is open already")
        earlier = None
        if self._tree.options.store and self._tree.root.agent.spawned:  # another process may have moved the run on
            earlier = self._tree
            self._plant(earlier.registry, msgspec.structs.replace(earlier.options, run_id=earlier.run_id), "runtime")
            self._tree.pool.outer_call = earlier.pool.outer_call
        self._block = running(self._tree, earlier)
        try:
            await self._block.__aenter__()
        except BaseException:
            self._block, self._tree = None, earlier or self._tree
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._block is not None
        try:
            await self._block.__aexit__(kind, error, traceback)
        finally:
            self._block = None

    @property
    def root(self) -> Handle:
        """The handle at the top of the tree. It takes no turns; spawn agents under it."""
        return handle_of(self._tree.root)

    @property
    def run_id(self) -> str:
        """The name of this run: the option `run_id`, or else a random id."""
        return self._tree.run_id

    def spawn(
        self, parent: Handle, agent: str | AgentLike[Any], *, budget: Budget | None = None, deps: Any = None
    ) -> Handle:
        """Create an idle handle for `agent`, as a child of `parent`.

        Raises `SpawnError` if a budget forbids another child, or if `parent` belongs to a call.
        """
        above = open_cell(self._tree, parent)
        if not above.actor.owner.is_host:
            raise SpawnError(f"{above.agent.id} belongs to a call, so nothing can be spawned under it")
        check_deps(above)
        cell = spawn(
            above, definition_of(self._tree, agent), "spawned", check_options({"budget": budget, "deps": deps})
        )
        open_nursery(cell)
        start_on_spawn(cell)
        return handle_of(cell)

    def post(self, handle: Handle, item: InboxItem | str, *, steer: bool = False) -> None:
        """Put an item in the handle's inbox, for its next turn. Raises `InboxFull` if there is no room.

        With `steer`, a running turn reads the item before its next model call. Text that steers, or is from "user",
        passes `on_input`, and a refusal raises `ConfigError`.
        """
        cell = open_cell(self._tree, handle)
        check_is_open_agent(cell)
        from_on_spawn = cell.actor.phase == STARTING and cell in HandleScope.cells()  # it is for the first model call
        item = item if isinstance(item, InboxItem) else InboxItem(text=item)
        if (steer or item.from_ == "user") and (checks := checks_of(cell)):
            item = attrs.evolve(item, text=or_raise(checks.run_now(item.text, "post")))
        cell.send(m.Post(item, bool(steer) or from_on_spawn))

    def wake(self, handle: Handle, prompt: Prompt | None = None) -> Ticket:
        """Start a turn, or queue it behind earlier turns, and return a ticket for `wait`.

        With no prompt, the agent reads its inbox or continues where it stopped. A workflow that waits receives the
        prompt as an inbox item, and the ticket is for its next result.
        """
        cell = open_cell(self._tree, handle)
        as_content = cell.definition.to_content if cell.definition and not cell.agent.parked else to_content
        wake = m.Wake(None if prompt is None else as_content(prompt), context=contextvars.copy_context())
        wake.arrival = next(self._tree.arrivals)
        check_is_open_agent(cell)
        if not cell.actor.owner.is_host:
            raise HandleStateError(f"{cell.agent.id} belongs to a call, and cannot be woken")
        check_deps(cell)
        if wake.prompt is not None and (checks := checks_of(cell)):
            if isinstance(checked := checks.run_now(wake.prompt, "wake"), Outcome):
                cell.result = cell.make_result(checked)
                return Ticket(cell, m.Wake(result=cell.result))
            wake.prompt = checked
        decline_expired(cell)
        if cell.agent.plan and cell.agent.parked and isinstance(wake.prompt, str):
            cell.send(m.Post(InboxItem(from_="user", text=wake.prompt, trusted=True), steer=False))
            return ticket_for(self._tree, handle, current=True)
        cell.send(wake)
        return Ticket(cell, wake)

    async def wait(self, what: Ticket | Handle, timeout_ms: float | None = None) -> TaskResult[Any]:
        """Wait for the result of a ticket's wake, or of a handle's latest wake.

        After `timeout_ms`, the result has the status `timeout`. A timeout or a cancellation leaves the agent running.
        """
        seconds = float("inf") if timeout_ms is None else check_count("timeout_ms", timeout_ms, 0) / 1000
        ticket = ticket_for(self._tree, what)
        cell, wake = ticket._cell, ticket._wake
        with trio.move_on_after(seconds):
            await _result(ticket)
        await trio.lowlevel.checkpoint()
        turn = cell.agent.turn if wake is cell.actor.wake else None
        return wake.result or cell.make_result(Outcome("timeout", turn.answer.text if turn else ""))

    async def wait_all(self, handles: Iterable[Ticket | Handle]) -> builtins.list[TaskResult[Any]]:
        """Wait for all of the handles or tickets, and return their results in the order given."""
        tickets = [ticket_for(self._tree, what) for what in handles]
        await trio.lowlevel.checkpoint()
        return [await _result(ticket) for ticket in tickets]

    async def wait_any(self, handles: Iterable[Ticket | Handle]) -> tuple[Handle, TaskResult[Any]]:
        """Wait until any of the handles or tickets has a result, and return its handle and result.

        The other agents keep running.
        """
        from trio_util import wait_any

        tickets = [ticket_for(self._tree, what) for what in handles]
        if not tickets:
            raise ConfigError("wait_any needs at least one handle")
        await trio.lowlevel.checkpoint()
        if not any(ticket._wake.result for ticket in tickets):
            await wait_any(*(functools.partial(_result, ticket) for ticket in tickets))
        first = next(ticket for ticket in tickets if ticket._wake.result)
        return handle_of(first._cell), await _result(first)

    def interrupt(self, handle: Handle) -> None:
        """End the handle's turn, its queued wakes, its open requests and its delegated children.

        The handle can be woken again.
        """
        cell = open_cell(self._tree, handle)
        interrupt_map(cell) if cell.agent.kind == "map" else cell.send(m.Interrupt())

    async def close(self, handle: Handle, *, force: bool = False) -> None:
        """Close the handle and its subtree, children first, and wait until they have closed.

        Running turns get `shutdown_ms` to finish, or no time with `force`. Cancelling this call does not undo the
        close. If called from inside the subtree, this method returns without waiting.
        """
        cell = cell_of(handle)
        if cell.actor.phase != CLOSED:
            open_cell(self._tree, handle).send(m.Close(0 if force else cell.options.shutdown_ms))
        if any(cell in inside.lineage() for inside in HandleScope.cells()):
            return
        await wait_closed(cell)
        await _flush(cell.tree)

    async def run(
        self,
        agent: str | AgentLike[OutputT],
        prompt: Prompt,
        *,
        budget: Budget | None = None,
        deps: Any = None,
        allowances: Sequence[Allowance] | None = None,
        history: History | None = None,
    ) -> TaskResult[OutputT]:
        """Run an agent on one prompt under the root, close its handle, and return the result.

        Cancelling the caller cancels only this agent's work.
        """
        return await self._run(agent, prompt, {"budget": budget, "deps": deps, "allowances": allowances}, history, None)

    def stream(
        self,
        agent: str | AgentLike[OutputT],
        prompt: Prompt,
        *,
        budget: Budget | None = None,
        deps: Any = None,
        allowances: Sequence[Allowance] | None = None,
        history: History | None = None,
    ) -> AbstractAsyncContextManager[Stream[OutputT]]:
        """Like `run`, but as an `async with` block that yields a `Stream`.

        Leaving the block early cancels the agent.
        """
        given = {"budget": budget, "deps": deps, "allowances": allowances}
        return open_stream(functools.partial(self._run, agent, prompt, given, history))

    def map(
        self,
        agent: str | AgentLike[OutputT],
        prompts: Prompts,
        *,
        concurrency: int = DEFAULT_CONCURRENT,
        budget: Budget | None = None,
        retries: int = 0,
        job: str | None = None,
        key: KeyFunction | None = None,
        keep_stale: bool = False,
        again: Callable[[Any], object] | None = None,
        partial: bool = False,
        allowances: Sequence[Allowance] | None = None,
    ) -> AbstractAsyncContextManager[MapResults[OutputT]]:
        """Run the agent on each prompt, under one budget. The `async with` block yields a `MapResults`.

        Leaving the block cancels the items that are still running. `key(prompt)` gives each prompt a name, by which a
        repeated `job` recognises the item at any position in the input. A job asks again where the agent's recipe has
        changed, unless `keep_stale` is set, and wherever `again(prompt)` is true. `partial` says that these are
        only some of the job's prompts, so that `prune` keeps it as unfinished.
        """
        open_cell(self._tree, self.root)
        if shared := check_allowances(allowances or ()):
            check_store_keeps_allowances(self._tree.options.store)
        definition = definition_of(self._tree, agent)
        asked = MapArguments(definition, prompts, job, key, keep_stale, again, retries, partial)
        return open_map(self._tree, asked, concurrency, check_budget(budget), shared)

    def recall(
        self,
        agent: str | AgentLike[OutputT],
        prompts: Prompts,
        *,
        job: str,
        key: KeyFunction | None = None,
        keep_stale: bool = False,
    ) -> AbstractAsyncContextManager[MapResults[OutputT]]:
        """Like `map`, but yield only the answers that the job has already, in order. It runs and changes nothing."""
        open_cell(self._tree, self.root)
        return open_recall(self._tree, MapArguments(definition_of(self._tree, agent), prompts, job, key, keep_stale))

    @protected_context
    async def events(self, handle: Handle | None = None) -> AsyncIterator[Events]:
        """Listen to the events of a handle's subtree, by default of the whole tree, from now on.

        The `async with` block yields an async iterator of events.
        """
        cell, events = open_cell(self._tree, handle or self.root), Events()
        listen(cell, events)
        try:
            yield events
        finally:
            stop_listening(cell, events)

    def list(self) -> builtins.list[HandleView]:
        """Return a snapshot of every handle except the root, with parents before their children."""
        return [view_of(cell) for cell in self._tree.root.subtree()[1:]]

    def inspect(self, handle: Handle) -> HandleView:
        """Return a snapshot of the handle's state, spend and caps."""
        return view_of(cell_of(handle))

    def get(self, handle_id: str) -> Handle:
        """Return the handle with this id. Raises `KeyError` for an unknown id, or a closed handle that was dropped."""
        if handle_id not in self._tree.cells:
            raise KeyError(f"run {self.run_id!r} has no handle {handle_id!r}")
        return handle_of(self._tree.cells[handle_id])

    def extend(self, handle: Handle, budget: Budget) -> None:
        """Raise the handle's caps by the amounts in `budget`. A field with no cap stays uncapped."""
        _supervisor.extend(open_cell(self._tree, handle), check_budget(budget))

    def pending(self) -> builtins.list[Request]:
        """Return the open requests, oldest first, except those that have expired or that a `wait_for` is answering."""
        cells, requests = self._tree.cells, self._tree.root.agent.run.requests
        offered = (asking.request for asking in requests.values() if cells[asking.agent.id].actor.offers(asking))
        return [for_host(request) for request in offered if is_for_host(request) and not is_expired(request)]

    def answer(self, answer: Answer) -> Handle:
        """Answer a request, so that the parked work continues. Return the top handle of the parked delegation chain.

        Raises `UnknownRequest` if the request is not open.
        """
        return file_answers(self._tree, [answer])[0]

    @callable_from_asyncio
    @ki_protected
    async def resume(self, *answers: Answer) -> TaskResult[Any]:
        """Answer requests, and wait for the next result of the top handle in the first answer's delegation chain.

        If any answer is invalid, none is recorded. If the `async with` block has ended, the runtime is opened again for
        the duration of this call.
        """
        if self._block and not (self._resuming and self._resuming.locked()):
            return await _result(ticket_for(self._tree, file_answers(self._tree, answers)[0], current=True))
        self._resuming = self._resuming or trio.Lock()
        async with self._resuming, self:
            return await self._resume(answers)

    def recover(self) -> builtins.list[Handle]:
        """Continue the turns and wakes that an earlier process left unfinished, and return their handles.

        The items of a named job are skipped: call `map` again for those. A handle that has lost its deps is skipped
        too: call `set_deps`, and then `recover` again.
        """
        recovered = []
        for cell in open_cell(self._tree, self.root).subtree():
            actor = cell.actor
            if actor.owner.is_turn or actor.owner.keeps_work or not (actor.paused and cell.agent.is_agent):
                continue
            decline_expired(cell)
            if not (actor.next_wake or actor.activity):
                continue
            if cell.lacks_deps:
                logger.warning("%s is not recovered, since it had deps: call set_deps, then recover", cell.agent.id)
                continue
            if actor.paused:
                cell.send(m.Resume())
            recovered.append(handle_of(cell))
        return recovered

    def set_deps(self, handle: Handle, deps: Any) -> None:
        """Set a handle's deps, which a store does not save. Descendants without deps of their own inherit them."""
        top, *below = open_cell(self._tree, handle).subtree()
        top.deps, top.lacks_deps = deps, False
        for cell in below:
            if cell.parent and not cell.agent.spawn.has_deps:
                cell.deps, cell.lacks_deps = cell.parent.deps, cell.parent.lacks_deps

    async def flush(self) -> None:
        """Wait until the effects of all verbs so far are saved. Raises `StoreError` if a write fails.

        Without a store, there is nothing to wait for.
        """
        await _flush(self._tree)

    async def _run(
        self,
        agent: str | AgentLike[Any],
        prompt: Prompt,
        given: Mapping[str, Any],
        history: History | None,
        attach: Callable[[Cell], None] | None,
    ) -> TaskResult[Any]:
        await trio.lowlevel.checkpoint()
        root = open_cell(self._tree, self.root)
        definition = definition_of(self._tree, agent)
        content = definition.to_content(prompt)
        check_model(root, definition)
        earlier = None if history is None else check_history(history, bool(definition.soul or definition.soul_for))
        options = check_options(given)
        checks = input_checks(root.options.on_input, definition, self.run_id, options.get("deps", root.deps))
        checked = await checks.run(content) if checks else content
        cell = spawn(root, definition, "called", options, history=earlier)
        if attach:
            attach(cell)
        return await call(cell, checked if isinstance(checked, Outcome) else m.Wake(checked))

    async def _resume(self, answers: Iterable[Answer]) -> TaskResult[Any]:
        """Resume in a runtime that exits afterwards. All the work that the answers start gets to finish."""
        tops = file_answers(self._tree, answers)
        return (await self.wait_all([ticket_for(self._tree, top, current=True) for top in tops]))[0]


@ki_protected
async def _result(ticket: Ticket) -> TaskResult[Any]:
    return await result_of(ticket._cell.tree, ticket._wake)


async def _flush(tree: Tree) -> None:
    await trio.lowlevel.checkpoint()
    if tree.writer:
        await tree.writer.flush()
