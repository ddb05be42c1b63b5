"""The caller's side of a map: write the prompts to the store, start the workflow, and read the results back."""

import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any, Generic, Self, TypeVar

import attrs
import trio

from ... import ConfigError, ToolnexusError
from ...agents import Agent, Budget, MapItem
from ...stores import RunView, Spend, StoreError
from ._allowance import not_in_allowance
from ._items import Tries, all_tries, tries_under
from ._link import POLL_SECONDS, SLOWEST_POLL, Link, first_error, is_running
from ._new_runs import record_item
from ._payloads import Plan, Progress, item_id
from ._prompts import Prompt, as_prompt
from ._runs import ReadableStore, result_of, spent
from ._workflows import MapWorkflow

OutputT = TypeVar("OutputT")
Prompts = Iterable[Prompt] | AsyncIterable[Prompt]

MAX_CONCURRENCY = 1000  # Temporal allows a workflow 2,000 pending children
WRITERS = 64  # prompts that are written at once share a commit
READ_AT_ONCE = 50


class JobResults(Generic[OutputT]):
    """An async iterator over a job's items, in the order that they finish.

    After the last item, `limit` names the cap that left some items undone, if any.
    """

    limit: str | None = None

    def __init__(self, link: Link, store: ReadableStore, agent: Agent[Any], plan: Plan, begun: int) -> None:
        self._link, self._store, self._job, self._keep_stale = link, store, plan.job, plan.keep_stale
        self._registry, self._name = agent.registry(), agent.name
        self._recipe: str | None = None  # as the workers report it
        self._begun = begun  # no item from here on was worked on by an earlier start of the job
        self._ready: deque[int] = deque()
        self._items: deque[MapItem[OutputT]] = deque()
        self._unfinished: set[int] = set()
        self._next = 0
        self._last_seen: tuple[str, int] | None = None  # the workflow's execution, and the length of its history
        self._pause = POLL_SECONDS
        self._over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> MapItem[OutputT]:
        """Return the next item. Raises `ToolnexusError` if the workflow fails, or somebody else cancels it."""
        await trio.lowlevel.checkpoint()
        while not self._items:
            if self._ready:
                await self._read_some()
            elif self._over:
                raise StopAsyncIteration
            else:
                await trio.sleep(self._pause)
                began = trio.current_time()
                await self._look()
                # Workers that are slow to answer are busy, and each question costs them CPU.
                self._pause = min(max(POLL_SECONDS, 4 * (trio.current_time() - began)), SLOWEST_POLL)
        return self._items.popleft()

    async def _read_some(self) -> None:
        indexes, definition = itertools.islice(self._ready, READ_AT_ONCE), self._registry[self._name]
        for view in await self._store.read_many([item_id(self._job, index) for index in indexes]):
            index = self._ready.popleft()
            tries = tries_under(view, self._recipe, definition, keep_stale=self._keep_stale)
            if tries is None and not self.limit and (others := all_tries(view)):
                # Every item was reached, so its worker has another recipe than the last to report, as in a deploy.
                tries = Tries(others[-1:], stale=True)
            if tries and tries.was_reached():
                result = result_of(self._store, self._registry, view.run_id, tries.handles, self.limit)
                prompt, last = as_prompt(view.root.children[0].content), tries.last
                self._items.append(
                    MapItem(index, prompt, result, handle_id=last.id, recipe=last.recipe, stale=tries.stale)
                )

    async def _look(self) -> None:
        link, workflow_id = self._link, self._link.workflow_id("map", self._job)
        execution = await link.describe(workflow_id)
        if execution is None or not is_running(execution):
            progress = await link.result(workflow_id, Progress)
            self._take(progress, max(progress.next, self._begun), set())
            self.limit, self._over = progress.limit, True
        elif (seen := (execution.run_id, execution.history_length)) != self._last_seen:
            # Only a worker can answer a query, and there may be none just now.
            with contextlib.suppress(ToolnexusError), trio.move_on_after(5):
                progress = await link.call(link.client.get_workflow_handle(workflow_id).query(MapWorkflow.progress))
                self._take(progress, progress.next, progress.unfinished())
                self._last_seen = seen

    def _take(self, progress: Progress, upto: int, unfinished: set[int]) -> None:
        self._recipe = progress.recipe
        unreported = self._unfinished.union(range(self._next, upto))
        self._unfinished = {index for index in unreported if index in unfinished or index >= upto}
        self._ready += sorted(unreported - self._unfinished)
        self._next = max(self._next, upto)


def plan_for(job: str, concurrency: int, retries: int, budget: Budget | None, keep_stale: bool) -> Plan:
    if not isinstance(budget, Budget | None):
        raise ConfigError(f"budget must be a Budget, not {type(budget).__name__}")
    caps = {name: value for name, value in attrs.asdict(budget or Budget()).items() if value is not None}
    concurrency, usd = min(concurrency, caps.pop("max_concurrent", concurrency)), caps.pop("max_cost_usd", None)
    if others := sorted(caps.keys() - {"max_tokens", "max_turns", "max_depth"}):
        raise ConfigError(f"{others[0]} cannot be shared between workers: set it in the agent's budget, for each item")
    return Plan(job, 0, concurrency, retries, caps, None if usd is None else str(usd.normalize()), bool(keep_stale))


@contextlib.asynccontextmanager
async def open_map(
    link: Link, store: ReadableStore, agent: Agent[Any], prompts: Prompts, plan: Plan
) -> AsyncIterator[JobResults[Any]]:
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable | AsyncIterable):
        raise ConfigError(f"prompts must be an iterable of strings, not {type(prompts).__name__}")
    workflow_id = link.workflow_id("map", plan.job)
    # Asked first: a spend that was added up while the job ran is no figure to start it from.
    running = await _join(link, workflow_id)
    earlier = await _record_all(store, agent, prompts, plan)
    if running and await link.call(running.memo_value("plan", None, type_hint=Plan)) != plan:
        raise ConfigError(f"the job {plan.job!r} is running with other prompts or settings: let it end, or cancel it")
    results = JobResults[Any](link, store, agent, plan, earlier.begun)
    try:
        if not running:
            outside = await not_in_allowance(store, plan.job, earlier.spend)
            await start(link, Progress(plan, outside.tokens, spent_usd=str(outside.cost_usd)))
        yield results
    finally:
        if not results._over:
            await link.cancel_on_the_way_out(workflow_id)


async def _join(link: Link, workflow_id: str) -> Any:
    """The job's execution, if it is running. Its finished items may be from workers that had another recipe."""
    if not is_running(latest := await link.describe(workflow_id)):
        return None
    try:
        await link.call(link.client.get_workflow_handle(workflow_id).signal(MapWorkflow.go_over_again))
    except ToolnexusError:
        if is_running(await link.describe(workflow_id)):
            raise
        return None
    return latest


async def start(link: Link, progress: Progress, *, wake: int | None = None) -> None:
    signal = {} if wake is None else {"start_signal": "wake", "start_signal_args": [wake]}
    workflow_id = link.workflow_id("map", progress.plan.job)
    await link.start(MapWorkflow.run, progress, workflow_id, memo={"plan": progress.plan}, **signal)


@attrs.define
class _Earlier:
    """What earlier starts of a job have done."""

    spend: Spend = attrs.Factory(Spend)
    begun: int = 0  # the index after the last item that they reached

    def add(self, index: int, view: RunView | None) -> None:
        if view and all_tries(view):
            more = spent(view)
            self.spend = Spend(self.spend.tokens + more.tokens, self.spend.cost_usd + more.cost_usd)
            self.begun = max(self.begun, index + 1)


async def _record_all(store: ReadableStore, agent: Agent[Any], prompts: Prompts, plan: Plan) -> _Earlier:
    """Store every prompt as a run, and count the prompts into the plan."""
    earlier, is_new, definition = _Earlier(), True, agent.registry()[agent.name]
    with contextlib.suppress(StoreError):  # any cause but a missing run is raised again below
        is_new = not await store.read(item_id(plan.job, 0))
    send, receive = trio.open_memory_channel[tuple[int, Prompt]](WRITERS)

    async def write() -> None:
        async for index, prompt in receive:
            earlier.add(
                index, await record_item(store, definition, item_id(plan.job, index), prompt, expect_new=is_new)
            )

    async def add(prompt: Prompt) -> None:
        await send.send((plan.count, prompt))
        plan.count += 1

    with first_error():
        async with trio.open_nursery() as nursery, send:
            for _ in range(WRITERS):
                nursery.start_soon(write)
            if isinstance(prompts, AsyncIterable):
                async for prompt in prompts:
                    await add(prompt)
            else:
                for prompt in prompts:
                    await add(prompt)
    return earlier
