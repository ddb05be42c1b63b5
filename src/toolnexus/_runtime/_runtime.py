"""The runtime's face: the verbs. Each checks, takes effect at once, and leaves the work to an actor."""

import builtins
import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Self, Unpack

import msgspec
import trio

from .._base._budget import Budget, check_budget
from .._base._callbacks import logger, one_shot
from .._base._errors import ConfigError, HandleStateError, InboxFull, SpawnError
from .._base._inbox import InboxItem
from .._base._records import Posted
from .._base._results import Answer, Request, for_host
from .._base._state import Outcome
from .._turn._definition import AgentDef
from . import _supervisor
from ._actor import finish_close, open_mailbox
from ._admission import (
    AgentLike,
    can_be_answered,
    check_deps,
    definition_of,
    file_answers,
    in_on_spawn,
    job_to_await,
    node_of,
    open_agent,
    open_node,
)
from ._calling import Stream, call, check_prompt, listen, open_stream, stop_listening
from ._handle import Handle, HandleView, Ticket, handle_of, view_of
from ._ledger import DEFAULT_CONCURRENT
from ._lifetime import actors_running
from ._listener import Events
from ._mailbox import Dismiss, Interrupt
from ._map import MapResults, Prompts, open_map
from ._options import Options, RunOptions, check_count, check_options
from ._result import OutputT, TaskResult
from ._scheduling import add_wake, dispatch, stir
from ._spawning import attach_caps, bind, resolve_model, spawn
from ._states import move
from ._stopping import INTERRUPTED, begin_close, keeps_work, stop
from ._tree import Node, Tree, jobs_around_here


class AgentRuntime:
    """A tree of agents. Use it as `async with AgentRuntime(registry=..., **options) as rt`.

    Nothing runs outside the block. Leaving it closes every handle, after `shutdown_ms` of grace if the body ended
    without an exception; only parked chains stay, dormant. With a store it closes nothing, and stops every task.
    """

    _block: AbstractAsyncContextManager[None] | None = None
    _resuming: trio.Lock | None = None

    def __init__(self, *, registry: Mapping[str, AgentDef] | None = None, **options: Unpack[RunOptions]) -> None:
        registry = {} if registry is None else registry
        if not isinstance(registry, Mapping) or not all(isinstance(entry, AgentDef) for entry in registry.values()):
            raise ConfigError("registry must come from Agent.registry()")
        self._plant(dict(registry), Options(**check_options(options)))

    @classmethod
    def _for_one_call(cls, registry: dict[str, AgentDef], options: Options) -> Tree:
        return cls.__new__(cls)._plant(registry, options)

    def _plant(self, registry: dict[str, AgentDef], options: Options) -> Tree:
        tree = self._tree = Tree(self, registry, options)
        attach_caps(tree.root)
        bind(tree.root, None)
        return tree

    def __repr__(self) -> str:
        return f"<AgentRuntime {self.run_id}>"

    async def __aenter__(self) -> Self:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError("AgentRuntime needs trio: start the program with trio.run. Agent.run works on asyncio")
        if self._block:
            raise HandleStateError("this runtime is open already")
        earlier = None
        if self._tree.options.store and self._tree.root.spawned:  # another process may have moved the run on
            earlier = self._tree
            self._plant(earlier.registry, msgspec.structs.replace(earlier.options, run_id=earlier.run_id))
        self._block = actors_running(self._tree, earlier)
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
        return handle_of(self._tree.root)

    @property
    def run_id(self) -> str:
        return self._tree.run_id

    def spawn(
        self, parent: Handle, agent: str | AgentLike[Any], *, budget: Budget | None = None, deps: Any = None
    ) -> Handle:
        """Start an idle actor under `parent`. Raises `SpawnError`."""
        above = open_node(self._tree, parent)
        if above.kind not in ("root", "spawned"):
            raise SpawnError(f"{above.id} belongs to a call, so nothing can be spawned under it")
        check_deps(above)
        given = check_options({"budget": budget, "deps": deps})
        node = spawn(above, definition_of(self._tree, agent), "spawned", given)
        open_mailbox(node)
        return handle_of(node)

    def post(self, handle: Handle, item: InboxItem | str, *, steer: bool = False) -> None:
        """Leave mail for the next wake or, with `steer`, for a running turn's next model call. Raises `InboxFull`."""
        node = open_agent(self._tree, handle)
        item = item if isinstance(item, InboxItem) else InboxItem(text=item)
        # An agent that belongs to a call has no next wake, and `on_spawn` comes before the first model call.
        steer = bool(steer) or node.kind != "spawned" or in_on_spawn(node)
        merges = item.channel == "timer" and any(old == item for old, _ in node.inbox)
        if len(node.inbox) >= node.options.inbox_cap and not merges:
            raise InboxFull(f"{node.id} has {len(node.inbox)} unread items: wake it, or raise inbox_cap")
        node.record(Posted(item, steer))

    def wake(self, handle: Handle, prompt: str | None = None) -> Ticket:
        """Start a turn, or queue it. With no prompt the agent reads its inbox, or carries on where it stopped."""
        node = open_agent(self._tree, handle)
        prompt = None if prompt is None else check_prompt(prompt)
        if node.kind != "spawned":
            raise HandleStateError(f"{node.id} belongs to a call, and cannot be woken")
        if node.state == "suspended":
            raise HandleStateError(f"{node.id} is suspended: answer its requests, or interrupt it")
        check_deps(node)
        if (node.job or node.turn) and len(node.waiting) >= node.options.inbox_cap:
            raise InboxFull(f"{node.id} has {len(node.waiting)} wakes waiting: wait for one, or raise inbox_cap")
        job = add_wake(node, prompt, contextvars.copy_context())
        dispatch(node)
        if node.state == "idle":  # behind a turn that is unwinding
            move(node, "queued")
        return Ticket(job)

    async def wait(self, what: Ticket | Handle, timeout_ms: float | None = None) -> TaskResult[Any]:
        """The result of a wake, or of a handle's latest. A timeout or a cancel leaves the agent running."""
        seconds = float("inf") if timeout_ms is None else check_count("timeout_ms", timeout_ms, 0) / 1000
        job = job_to_await(self._tree, what)
        with trio.move_on_after(seconds):
            await job.wait()
        await trio.lowlevel.checkpoint()
        turn = job.node.turn if job.begun or job is job.node.held else None
        return job.result or job.node.make_result(Outcome("timeout", turn.text if turn else ""))

    async def wait_all(self, handles: Iterable[Ticket | Handle]) -> builtins.list[TaskResult[Any]]:
        """The results, in the order given."""
        jobs = [job_to_await(self._tree, what) for what in handles]
        await trio.lowlevel.checkpoint()
        return [await job.wait() for job in jobs]

    async def wait_any(self, handles: Iterable[Ticket | Handle]) -> tuple[Handle, TaskResult[Any]]:
        """The first to have a result. The others go on."""
        from trio_util import wait_any

        jobs = [job_to_await(self._tree, what) for what in handles]
        if not jobs:
            raise ConfigError("wait_any needs at least one handle")
        await trio.lowlevel.checkpoint()
        if not any(job.result for job in jobs):
            await wait_any(*(job.wait for job in jobs))
        first = next(job for job in jobs if job.result)
        return handle_of(first.node), await first.wait()

    def interrupt(self, handle: Handle) -> None:
        """End the turn, with its queued wakes, open requests and delegated children. The handle can be woken again."""
        node = open_node(self._tree, handle)
        if node.kind == "map":
            if node.chore:
                node.chore.cancel()
            for item in handle.children:
                self.interrupt(item)
        if node.closed or not (node.turn or node.wakes):
            return
        if keeps_work(node) and not node.job:
            raise HandleStateError(f"the runtime is being left, and keeps the work of {node.id} as it is")
        closed: builtins.list[Node] = []
        stop(node, INTERRUPTED, closed)
        if node.state != "closed":
            move(node, "idle")
        elif node.kind == "delegated":
            stir(node)
        if closed:
            actor = node.actor()
            actor.owed = [*actor.owed, *closed]
            actor.send(Interrupt())

    async def close(self, handle: Handle, *, force: bool = False) -> None:
        """Close the subtree, leaves first. Running turns get `shutdown_ms` to end, or with `force` no time.

        Cancelling this call does not undo the close. From inside the subtree it does not wait.
        """
        node = node_of(handle)
        if node.state != "closed" or (node.run.thread and node.run is self._tree):
            open_node(self._tree, handle)
            begin_close(node, "close", 0 if force else node.options.shutdown_ms)
            try:
                if any(node in job.node.lineage() for job in jobs_around_here()):
                    return
                await finish_close(node)
            finally:
                if node.state != "closed" and node.actor() is not node:
                    node.actor().send(Dismiss(node))
        await _flush(node.run)

    async def run(
        self, agent: str | AgentLike[OutputT], prompt: str, *, budget: Budget | None = None, deps: Any = None
    ) -> TaskResult[OutputT]:
        """Spawn, wake, wait and close. Cancelling the caller cancels this run and no other."""
        return await self._run(agent, prompt, budget, deps, None)

    def stream(
        self, agent: str | AgentLike[OutputT], prompt: str, *, budget: Budget | None = None, deps: Any = None
    ) -> AbstractAsyncContextManager[Stream[OutputT]]:
        """`run`, with its events. Leaving the block early cancels it."""
        return open_stream(functools.partial(self._run, agent, prompt, budget, deps))

    def map(
        self,
        agent: str | AgentLike[OutputT],
        prompts: Prompts,
        *,
        concurrency: int = DEFAULT_CONCURRENT,
        budget: Budget | None = None,
        retries: int = 0,
        job: str | None = None,
    ) -> AbstractAsyncContextManager[MapResults[OutputT]]:
        """Run the agent on each prompt, under one budget. Leaving the block cancels the items that still run."""
        open_node(self._tree, self.root)
        return open_map(
            self._tree, definition_of(self._tree, agent), prompts, concurrency, check_budget(budget), retries, job
        )

    @contextlib.asynccontextmanager
    async def events(self, handle: Handle | None = None) -> AsyncIterator[Events]:
        """The events of a subtree, or of everything, from now on."""
        node, events = open_node(self._tree, handle or self.root), Events()
        listen(node, events)
        try:
            yield events
        finally:
            stop_listening(node, events)

    def list(self) -> builtins.list[HandleView]:
        """Every handle but the root, parents first."""
        return [view_of(node) for node in self._tree.root.subtree() if node.parent]

    def inspect(self, handle: Handle) -> HandleView:
        return view_of(node_of(handle))

    def get(self, handle_id: str) -> Handle:
        """The handle with this id. Raises `KeyError` if there is none, or if it has been forgotten."""
        if handle_id not in self._tree.agents:
            raise KeyError(f"run {self.run_id!r} has no handle {handle_id!r}")
        return handle_of(self._tree.agents[handle_id])

    def extend(self, handle: Handle, budget: Budget) -> None:
        """Add the budget's set fields to the handle's caps."""
        _supervisor.extend(open_node(self._tree, handle), check_budget(budget))

    def pending(self) -> builtins.list[Request]:
        """The open requests that no `wait_for` has, oldest first."""
        calls = [call for node, call in self._tree.requests.values() if can_be_answered(node, call)]
        return [for_host(call.request) for call in calls if call.request]

    def answer(self, answer: Answer) -> Handle:
        """File an answer, and return the topmost parked handle, which goes on. Raises `UnknownRequest`."""
        return handle_of(file_answers(self._tree, [answer])[0])

    @one_shot
    async def resume(self, *answers: Answer) -> TaskResult[Any]:
        """Answer, then wait for the next result of the first answer's topmost handle. One bad answer files none.

        A runtime that has been left is opened again for the length of this call.
        """
        if self._block and not (self._resuming and self._resuming.locked()):
            return await file_answers(self._tree, answers)[0].current_or_last().wait()
        self._resuming = self._resuming or trio.Lock()
        async with self._resuming, self:
            return await self._resume(answers)

    def recover(self) -> builtins.list[Handle]:
        """Carry on the turns and wakes that the last process left, and return their handles.

        The items of a named job are left to its `map`, and a handle that lacks its deps to a later call.
        """
        recovered = []
        for node in open_node(self._tree, self.root).subtree():
            if node.kind == "delegated" or node.job or node.resumable or not node.next_up:
                continue
            if node.lacks_deps:
                logger.warning("%s is not recovered, since it had deps: call set_deps, then recover again", node.id)
                continue
            dispatch(node)
            recovered.append(handle_of(node))
        return recovered

    def set_deps(self, handle: Handle, deps: Any) -> None:
        """Give a handle its deps, which no store holds. Its children without deps of their own inherit them."""
        top = open_node(self._tree, handle)
        top.deps, top.lacks_deps = deps, False
        for node in top.subtree():
            if node is not top and node.parent and not node.has_deps:
                node.deps, node.lacks_deps = node.parent.deps, node.parent.lacks_deps

    async def flush(self) -> None:
        """Return once the verbs so far are durable. Raises `StoreError`. With no store there is nothing to wait for."""
        await _flush(self._tree)

    async def _run(
        self,
        agent: str | AgentLike[Any],
        prompt: str,
        budget: Budget | None,
        deps: Any,
        attach: Callable[[Node], None] | None,
    ) -> TaskResult[Any]:
        await trio.lowlevel.checkpoint()
        root = open_node(self._tree, self.root)
        prompt, definition = check_prompt(prompt), definition_of(self._tree, agent)
        resolve_model(root, definition)
        node = spawn(root, definition, "called", check_options({"budget": budget, "deps": deps}))
        add_wake(node, prompt)
        if attach:
            attach(node)
        return await call(node)

    async def _resume(self, answers: Iterable[Answer]) -> TaskResult[Any]:
        """For a runtime that is left afterwards: all that the answers set going gets to finish."""
        return (await self.wait_all([Ticket(top.current_or_last()) for top in file_answers(self._tree, answers)]))[0]


async def _flush(tree: Tree) -> None:
    await trio.lowlevel.checkpoint()
    if tree.writer:
        await tree.writer.flush()
