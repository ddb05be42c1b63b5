"""Runs one stored tree on a worker. Doing so twice is safe, since the journal says where the run continues."""

import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from temporalio.exceptions import ApplicationError

from ... import ConfigError
from ...agents import AgentRuntime, Allowance, Budget, RunOptions, TaskResult
from ...stores import RunLocked, RunView, StoreError
from ...stores._waiting import once_unlocked
from ._items import tries_under
from ._payloads import Assignment, Plan, Report
from ._prompts import as_prompt
from ._runs import ReadableStore, Registry

T = TypeVar("T")


class Trees:
    """Each tree gets a runtime of its own with the worker's `options`."""

    def __init__(self, store: ReadableStore, registry: Registry, recipes: dict[str, str], options: RunOptions) -> None:
        self.store, self._registry, self._recipes, self._options = store, registry, recipes, options

    def recipe_of(self, item: RunView) -> str:
        return self._recipes[item.root.children[0].agent]

    async def advance(self, assignment: Assignment) -> Report:
        """Continue a run until it ends or parks."""
        result = await self._in_runtime(assignment.run_id, {}, _continue_run)
        times = [request.expires_at for request in result.requests if request.expires_at is not None]
        return Report(result.status, min(times) - time.time() if times else None)

    async def advance_item(
        self, view: RunView, plan: Plan, allowance: Allowance | None, may_start: Callable[[], Awaitable[bool]]
    ) -> bool:
        """Continue an item until it ends or parks. Return false if an allowance stops it, or `may_start` says no."""
        holder = view.root.children[0]
        tries = tries_under(view, self.recipe_of(view), self._registry[holder.agent], keep_stale=plan.keep_stale)
        if tries and tries.is_settled():
            return True
        if not await may_start():
            return False
        budget = Budget(**{name: cap for name, cap in plan.caps.items() if name != "max_tokens"})
        options: RunOptions = {"allowances": [*filter(None, [allowance]), *(self._options.get("allowances") or ())]}

        async def run_map(rt: AgentRuntime) -> str | None:
            for top in rt.root.children:
                if rt.inspect(top).agent == holder.agent:  # a try of format 2, under another soul
                    await rt.close(top)
            prompts = [as_prompt(holder.content)]
            async with rt.map(holder.agent, prompts, job="item", budget=budget, retries=plan.retries) as items:
                results = [item.result async for item in items]  # to the end, or `prune` would keep it as unfinished
            if not results:
                return items.limit
            error = results[0].error
            # In a job with a cap in dollars, a ConfigError says that the model has no price.
            if isinstance(error, StoreError) or (isinstance(error, ConfigError) and plan.max_cost_usd):
                raise error
            return results[0].limit

        if tries and tries.last.recipe is None and tries.last.state != "closed":  # an unfinished try of format 2
            limit = (await self._in_runtime(view.run_id, {**options, "budget": budget}, _continue_run)).limit
        else:
            limit = await self._in_runtime(view.run_id, options, run_map)
        return limit != "allowance"

    async def _in_runtime(self, run_id: str, options: RunOptions, work: Callable[[AgentRuntime], Awaitable[T]]) -> T:
        """A worker that was taken for dead may have the run a while longer."""
        return await once_unlocked(functools.partial(self._open, run_id, options, work), math.inf)

    async def _open(self, run_id: str, options: RunOptions, work: Callable[[AgentRuntime], Awaitable[T]]) -> T:
        options = {**self._options, **options, "store": self.store, "run_id": run_id}
        async with contextlib.AsyncExitStack() as stack:
            try:
                rt = await stack.enter_async_context(AgentRuntime(registry=self._registry, **options))
                if not rt.root.children:
                    raise StoreError(f"the run {run_id!r} is empty")
            except RunLocked:
                raise
            except StoreError:
                await self.read(run_id)
                raise
            return await work(rt)

    async def read(self, run_id: str) -> RunView:
        """Read the run. Where a retry cannot help, raise an error that ends the workflow."""
        try:
            view = await self.store.read(run_id)
        except StoreError as error:
            if error.__cause__:  # the driver's: the database may come back
                raise
            raise ApplicationError(f"{error}. Do all workers use the same store?", non_retryable=True) from None
        if (name := view.root.children[0].agent) not in self._registry:
            message = f"a worker does not have the agent {name!r}: give each team a task queue of its own"
            raise ApplicationError(message, non_retryable=True)
        return view


def _can_be_continued(result: TaskResult[Any] | None) -> bool:
    """Whether the run stays open, so that its next start continues from its transcript."""
    return result is not None and (result.status == "error" or result.limit == "allowance")


async def _continue_run(rt: AgentRuntime) -> TaskResult[Any]:
    top = rt.root.children[-1]
    if not rt.recover() and top.state == "idle" and _can_be_continued(top.last_result):
        rt.wake(top)
    result = await rt.wait(top)
    if isinstance(result.error, StoreError):
        raise result.error
    if result.status != "pending" and not _can_be_continued(result):
        await rt.close(top)
    return result
