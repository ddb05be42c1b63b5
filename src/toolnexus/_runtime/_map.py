"""Fan-out: one agent over many prompts, read lazily, under one budget."""

import contextlib
import contextvars
import warnings
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator, Sized
from typing import Any, Generic, Self

import attrs
import trio

from .._base._budget import Budget, tighter
from .._base._errors import ConfigError, HandleStateError, SpawnError
from .._base._state import AgentState, RunState
from .._base._tasks import plain_nursery
from .._turn._definition import AgentDef
from ._calling import check_prompt
from ._farewell import stop_for_good
from ._ledger import cap
from ._options import check_count
from ._playing import attend
from ._result import OutputT, TaskResult, make_result
from ._scheduling import add_wake, schedule
from ._spawning import replace_budget, resolve_model, spawn, spawn_map
from ._stopping import INTERRUPTED, LEFT, retire
from ._supervisor import limit_reached
from ._tree import Job, Node, Tree

Prompts = Iterable[str] | AsyncIterable[str]


@attrs.frozen
class MapItem(Generic[OutputT]):
    """One prompt's result. `index` is the prompt's place in the input, from 0."""

    index: int
    prompt: str
    result: TaskResult[OutputT]


class MapResults(Generic[OutputT]):
    """The items of a map, as they finish. `limit` names the budget limit that ended it, if one did."""

    limit: str | None = None

    def __init__(self, finished: trio.MemoryReceiveChannel[MapItem[OutputT]]) -> None:
        self._finished = finished
        self._error: Exception | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> MapItem[OutputT]:
        """An error in reading the prompts is raised here, after the items that had started."""
        with contextlib.suppress(trio.EndOfChannel):
            return await self._finished.receive()
        raise self._error or StopAsyncIteration


@contextlib.asynccontextmanager
async def open_map(
    tree: Tree, definition: AgentDef, prompts: Prompts, concurrency: int, budget: Budget, retries: int, job: str | None
) -> AsyncIterator[MapResults[Any]]:
    check_count("concurrency", concurrency, 1)
    check_count("retries", retries, 0)
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable | AsyncIterable):
        raise ConfigError(f"prompts must be an iterable of strings, not {type(prompts).__name__}")
    if job is not None and not (isinstance(job, str) and tree.journal):
        raise ConfigError("job must be a string, and needs a store to be kept in: give the runtime one")
    resolve_model(tree.root, definition)
    if concurrency > (most := tree.options.max_concurrent_turns):
        warnings.warn(f"concurrency is {concurrency}, but max_concurrent_turns allows {most} model calls", stacklevel=3)

    node = _find_or_spawn(tree, tighter(budget, Budget(max_concurrent=concurrency)), job)
    node.chore, node.cut_by = trio.CancelScope(), None
    send, receive = trio.open_memory_channel[MapItem[Any]](0)
    feeder = _Feeder(node, definition, retries, send, MapResults(receive))
    try:
        if node.spawned:
            await feeder.recall()
        async with plain_nursery() as nursery:
            nursery.start_soon(feeder.feed, prompts, name=node.id)
            yield feeder.results
            nursery.cancel_scope.cancel()
    finally:
        node.chore = None
        if not (node.open_children or node.running or node.resumable or node.closing == "leave"):
            retire(node, [], "closed")


def _find_or_spawn(tree: Tree, budget: Budget, job: str | None) -> Node:
    maps = (node for node in tree.root.children.values() if node.kind == "map" and node.key == job and not node.closed)
    node = next(maps, None) if job is not None else None
    if node is None:
        node = spawn_map(tree.root, budget, job)
        node.resumable = job is not None
    elif node.chore:
        raise HandleStateError(f"the job {job!r} is running already")
    elif node.closing:
        raise SpawnError(f"{node.id}, which has the job {job!r}, is closing")
    elif any(item.job for item in node.subtree()):  # an item that was answered holds on to the caps that it has
        if budget != node.budget:
            raise HandleStateError(f"an item of the job {job!r} is running: wait for it before changing the budget")
    else:
        replace_budget(node, budget)
    return node


class _Feeder:
    """Starts an item whenever the host has taken one, so that memory follows the concurrency."""

    def __init__(
        self,
        node: Node,
        definition: AgentDef,
        retries: int,
        send: trio.MemorySendChannel[MapItem[Any]],
        results: MapResults[Any],
    ) -> None:
        self.node = node
        self.definition = definition
        self.retries = retries
        self.send = send
        self.results = results
        self.room = trio.Semaphore(cap(node, "max_concurrent"))
        self.earlier: dict[object, AgentState] = {}

    async def recall(self) -> None:
        """Read the job's earlier items from the journal, since the live tree forgets closed ones."""
        from ..stores._codec import replay

        tree = self.node.run
        assert tree.journal is not None
        root = AgentState(RunState(), None, "root", "root", "root")
        live = dict(self.node.children)  # one may close, and be forgotten, while the journal is read
        for _ in replay(tree.run_id, root, await tree.journal.read()):
            pass
        for item in root.children[self.node.id].children.values():
            self.earlier[item.key] = live.get(item.id, item)

    async def feed(self, prompts: Prompts) -> None:
        reading = self.node.chore
        assert reading is not None
        source = aiter(prompts) if isinstance(prompts, AsyncIterable) else iter(prompts)
        with self.send:
            async with plain_nursery() as nursery:
                try:
                    with reading:
                        await self._read(source, len(prompts) if isinstance(prompts, Sized) else None, nursery)
                except Exception as error:
                    self.results._error = error
                finally:
                    if isinstance(source, AsyncGenerator):
                        with trio.move_on_after(self.node.options.shutdown_ms / 1000, shield=True):
                            await source.aclose()
                if reading.cancelled_caught:
                    self.results.limit = self.node.cut_by

    async def _read(self, source: Iterator[str] | AsyncIterator[str], count: int | None, nursery: trio.Nursery) -> None:
        index = 0
        while index != count:  # where the end is known, a budget that just sufficed is no limit
            await self.room.acquire()
            await trio.lowlevel.checkpoint_if_cancelled()
            earlier = self.earlier.pop(index, None)
            if earlier is None and (limit := await self._limit()):
                self.results.limit = limit
                return
            try:
                prompt = check_prompt(await anext(source) if isinstance(source, AsyncIterator) else next(source))
            except (StopIteration, StopAsyncIteration):
                return
            if earlier and (earlier.name, earlier.prompt) != (self.definition.name, prompt):
                if isinstance(earlier, Node) and not earlier.closed:
                    await stop_for_good(earlier, INTERRUPTED)
                earlier = None
            try:
                item, job = self._start(index, prompt, earlier)
            except SpawnError as error:
                self.results.limit = error.limit
                return
            nursery.start_soon(self._run_item, index, prompt, item, job, name=item.id)
            index += 1

    async def _limit(self) -> str | None:
        node = self.node
        if any(owner.out_of_calls for owner in node.call_caps):
            return "maxToolCalls"
        if node.budget.max_children is not None and node.spawned >= cap(node, "max_children"):
            return "maxChildren"
        node.attended = True  # so that a close waits for `on_budget` to unwind
        try:
            return await limit_reached(node, busy=False)
        finally:
            node.release()

    def _start(self, index: int, prompt: str, earlier: AgentState | None) -> tuple[AgentState, Job | None]:
        """The item for this prompt, and its job unless it has a result already or another task runs it."""
        if isinstance(earlier, Node) and not earlier.closed:
            item = earlier
            if item.attended or not item.next_up:
                return item, None
        elif earlier and not self._worth_another_try(earlier):
            return earlier, None
        else:
            # An item that failed, or that the shared budget stopped, carries on from its transcript.
            asked = earlier and any(message["role"] == "user" for message in earlier.messages)
            history, known = (list(earlier.messages), prompt) if earlier and asked else (None, None)
            item = spawn(self.node, self.definition, "called", key=index, history=history, prompt=known)
            add_wake(item, None if history else prompt)
        item.retries, item.resumable = self.retries, self.node.resumable
        return item, schedule(item, contextvars.copy_context())

    async def _run_item(self, index: int, prompt: str, item: AgentState, job: Job | None) -> None:
        result = None
        if job:
            result = (await attend(job.node, job)).result
        elif isinstance(item, Node):
            await item.wait_released()
            if item.next_up:  # its outcome is that of an earlier go
                result = item.make_result(LEFT)
        if result is None:
            result = make_result(self.node.run, item, self.definition, item.outcome or INTERRUPTED)
        if result.limit and result.limit == self.node.cut_by:
            self.results.limit = result.limit
        await self.send.send(MapItem(index, prompt, result))
        self.room.release()

    def _worth_another_try(self, item: AgentState) -> bool:
        assert item.outcome is not None
        match item.outcome.limit:
            case "maxTokens":
                own, spent = cap(item, "max_tokens"), item.total_tokens + item.estimated_tokens
                return own is None or spent < own
            case "maxWallMs":
                own = cap(item, "max_wall_ms")
                return own is None or item.wall_ms < own - 1
            case "maxToolCalls":
                return not item.out_of_calls
        return item.outcome.status in ("error", "interrupted", "closed")
