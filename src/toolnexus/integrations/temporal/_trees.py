"""Runs one stored tree on a worker. Doing so twice is safe, since the journal says where the run continues."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.exceptions import ApplicationError

from ... import ConfigError
from ...agents import AgentRuntime, Allowance, Budget, Handle, RunOptions, TaskResult
from ...stores import RunLocked, RunView, StoreError
from ._payloads import Assignment, Plan, Report
from ._prompts import as_prompt
from ._runs import ReadableStore, Registry, once_unlocked, top_of


class Trees:
    """Each tree gets a runtime of its own with the worker's `options`."""

    def __init__(self, store: ReadableStore, registry: Registry, options: RunOptions) -> None:
        self.store, self._registry, self._options = store, registry, options

    async def advance(self, assignment: Assignment) -> Report:
        """Continue a run until it ends or parks."""

        async def work(rt: AgentRuntime, top: Handle) -> str:
            result = await _continue_run(rt, top, 0)
            return result.status

        return Report(await self._in_runtime(assignment.run_id, {}, work))

    async def advance_item(
        self, run_id: str, plan: Plan, allowance: Allowance | None, may_start: Callable[[], Awaitable[bool]]
    ) -> bool:
        """Continue an item until it ends or parks. Return false if an allowance stops it, or `may_start` says no."""

        async def work(rt: AgentRuntime, top: Handle) -> bool:
            if top.state in ("closed", "suspended") and not _gave_no_valid_answer(top):
                return True
            if not await may_start():
                return False
            for _ in range(plan.retries + 1):
                if _gave_no_valid_answer(top):  # start afresh, since a model repeats what its transcript shows
                    first = (await self.store.read(run_id)).root.children[0]
                    top = rt.spawn(rt.root, first.agent)
                    rt.wake(top, as_prompt(first.content))
                result = await _continue_run(rt, top, plan.retries)
                if isinstance(result.error, ConfigError) and plan.max_cost_usd is not None:
                    raise result.error  # the model has no price, so no item can run
                if result.limit != "output":
                    break
            return result.limit != "allowance"

        caps = {name: cap for name, cap in plan.caps.items() if name != "max_tokens"}
        options: RunOptions = {"budget": Budget(**caps)}
        options["allowances"] = [*([allowance] if allowance else ()), *(self._options.get("allowances") or ())]
        return bool(await self._in_runtime(run_id, options, work))

    async def _in_runtime(
        self, run_id: str, options: RunOptions, work: Callable[[AgentRuntime, Handle], Awaitable[Any]]
    ) -> Any:
        """Call `work` with the run's top handle. A worker that was taken for dead may have the run a while longer."""
        return await once_unlocked(functools.partial(self._open, run_id, options, work), math.inf)

    async def _open(
        self, run_id: str, options: RunOptions, work: Callable[[AgentRuntime, Handle], Awaitable[Any]]
    ) -> Any:
        options = {**self._options, **options, "store": self.store, "run_id": run_id}
        async with contextlib.AsyncExitStack() as stack:
            try:
                rt = await stack.enter_async_context(AgentRuntime(registry=self._registry, **options))
                if not rt.root.children:
                    raise StoreError(f"the run {run_id!r} is empty")
            except RunLocked:
                raise
            except StoreError:
                await self._read(run_id)
                raise
            return await work(rt, rt.root.children[-1])

    async def _read(self, run_id: str) -> RunView:
        """Read the run. Where a retry cannot help, raise an error that ends the workflow."""
        try:
            view = await self.store.read(run_id)
        except StoreError as error:
            if error.__cause__:  # the driver's: the database may come back
                raise
            raise ApplicationError(f"{error}. Do all workers use the same store?", non_retryable=True) from None
        if (name := top_of(view).agent) not in self._registry:
            message = f"a worker does not have the agent {name!r}: give each team a task queue of its own"
            raise ApplicationError(message, non_retryable=True)
        return view


def _gave_no_valid_answer(top: Handle) -> bool:
    return top.state == "closed" and top.last_result is not None and top.last_result.limit == "output"


def _can_be_continued(result: TaskResult[Any] | None) -> bool:
    """Whether the run stays open, so that its next start continues from its transcript."""
    return result is not None and (result.status == "error" or result.limit == "allowance")


async def _continue_run(rt: AgentRuntime, top: Handle, retries: int) -> TaskResult[Any]:
    if not rt.recover() and top.state == "idle" and _can_be_continued(top.last_result):
        rt.wake(top)
    while True:
        result = await rt.wait(top)
        if isinstance(result.error, StoreError):
            raise result.error
        if result.status != "error" or not retries:
            break
        retries -= 1
        rt.wake(top)
    if result.status != "pending" and not _can_be_continued(result):
        await rt.close(top)
    return result
