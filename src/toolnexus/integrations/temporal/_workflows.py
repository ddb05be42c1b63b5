"""The two workflows, and all that goes through Temporal: names and numbers, never a prompt or a result.

Temporal replays this code against the histories of running workflows, so a change to what it starts, or in which
order, needs `workflow.patched`.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
SURVEY_SIZE = 100
FIRST_RECHECK, LAST_RECHECK = 10, 3600  # seconds


@dataclass
class Assignment:
    """Carry a run on. `caps` bind its root, and it pauses where it reaches their `max_tokens`."""

    run_id: str
    caps: dict[str, int] = field(default_factory=dict)
    retries: int = 0


@dataclass
class Report:
    status: str  # a result's, or "paused"
    spent: int  # tokens over the run's life, estimates included


@dataclass
class Plan:
    job: str
    count: int
    concurrency: int
    retries: int
    caps: dict[str, int]  # `max_tokens` is shared, and the others bind each item


@dataclass
class Progress:
    """Every item before `next` has a result, except those in `unsettled`. So its size follows the concurrency."""

    plan: Plan
    spent: int
    next: int = 0
    unsettled: list[int] = field(default_factory=list)


def item_id(job: str, index: int) -> str:
    return f"{job}/{index}"


async def _activity(name: str, argument: object, returns: Any) -> Any:
    return await workflow.execute_activity(
        name,
        argument,
        result_type=returns,
        start_to_close_timeout=timedelta(days=365),  # how long a tree may take is for its budget to say
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )


def _stop_if_cancelled() -> None:
    """An activity that ends just as it is cancelled returns as usual, and takes the workflow's cancel with it."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


@workflow.defn(name="toolnexus.run", sandboxed=False)
class RunWorkflow:
    """One run, to its end. While it is parked there is no activity."""

    _woken = False

    @workflow.run
    async def run(self, run_id: str, recheck: int = FIRST_RECHECK) -> str:
        while True:
            self._woken = False
            report: Report = await _activity("toolnexus.advance", Assignment(run_id), Report)
            if report.status != "pending" and not self._woken:
                return report.status
            _stop_if_cancelled()
            # An answer can reach the store with no signal after it, so look again now and then.
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._woken, timeout=recheck)
            recheck = FIRST_RECHECK if self._woken else min(2 * recheck, LAST_RECHECK)
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(args=[run_id, recheck])

    @workflow.signal
    def wake(self) -> None:
        self._woken = True


@workflow.defn(name="toolnexus.map", sandboxed=False)
class MapWorkflow:
    """The items of a job, each with a share of the tokens that are left.

    Shares never add up to more than is left. An item that uses up its share pauses, and queues for another. A parked
    item gives its share back and is forgotten, until `wake` names it.
    """

    @workflow.init
    def __init__(self, progress: Progress) -> None:
        self._plan, self._spent, self._next = progress.plan, progress.spent, progress.next
        self._to_survey = progress.unsettled
        self._waiting: dict[int, int] = {}  # what each has spent so far
        self._running: dict[int, asyncio.Task[None]] = {}
        self._shared_out = 0
        self._failure: Exception | None = None

    @workflow.run
    async def run(self, progress: Progress) -> Progress:
        try:
            await self._feed()
            await workflow.wait_condition(lambda: not self._running or self._failure is not None)
        finally:
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)
        if self._failure:
            raise self._failure
        if self._can_start() or self._due():
            workflow.continue_as_new(self.progress(), memo={"plan": self._plan})
        return self.progress()

    @workflow.signal
    def wake(self, index: int) -> None:
        if index < self._next:  # a later one has its survey still to come
            self._to_survey.append(index)

    @workflow.query
    def progress(self) -> Progress:
        unsettled = sorted({*self._to_survey, *self._waiting, *self._running})
        return Progress(self._plan, self._spent, self._next, unsettled)

    async def _feed(self) -> None:
        """Start items, until there is nothing more to start or the history is long enough."""
        while True:
            await workflow.wait_condition(
                lambda: bool(not self._running or self._failure or self._can_start() or self._due())
            )
            if self._failure or workflow.info().is_continue_as_new_suggested():
                return
            if self._can_start():
                self._start(min(self._waiting))
            elif self._due():
                await self._survey()
            else:
                return

    def _free(self) -> float:
        return self._plan.caps.get("max_tokens", float("inf")) - self._spent - self._shared_out

    def _can_start(self) -> bool:
        return bool(self._waiting) and len(self._running) < self._plan.concurrency and self._free() > 0

    def _due(self) -> list[int]:
        """The items to look up next."""
        if woken := [index for index in self._to_survey if index not in self._running]:
            return woken[:SURVEY_SIZE]
        return [] if self._waiting else list(range(self._next, min(self._next + SURVEY_SIZE, self._plan.count)))

    async def _survey(self) -> None:
        """Learn which items have work to do, and what they spent before."""
        indexes = self._due()
        self._to_survey += [index for index in indexes if index >= self._next]
        self._next = max(self._next, indexes[-1] + 1)
        run_ids = [item_id(self._plan.job, index) for index in indexes]
        for index, spent in zip(indexes, await _activity("toolnexus.survey", run_ids, list[int | None]), strict=True):
            self._to_survey.remove(index)  # one entry only: a wake that came meanwhile needs another look
            if spent is not None:
                self._waiting.setdefault(index, spent)
        _stop_if_cancelled()

    def _start(self, index: int) -> None:
        plan, share = self._plan, 0
        items = len(self._waiting) + len(self._running) + plan.count - self._next
        before, caps = self._waiting.pop(index), dict(plan.caps)
        if "max_tokens" in caps:
            # Half is kept back for those that need more, and they double theirs, so that few pause often.
            even = (caps["max_tokens"] - self._spent) // (2 * min(items, plan.concurrency))
            share = int(min(max(even, before, 1), self._free()))
            caps["max_tokens"] = before + share
        self._shared_out += share
        assignment = Assignment(item_id(plan.job, index), caps, plan.retries)
        self._running[index] = asyncio.create_task(self._run_item(index, assignment, before, share))

    async def _run_item(self, index: int, assignment: Assignment, before: int, share: int) -> None:
        try:
            report: Report = await _activity("toolnexus.advance", assignment, Report)
        except Exception as error:
            self._failure = self._failure or error
            return
        self._spent += report.spent - before
        self._shared_out -= share
        del self._running[index]
        if report.status == "paused":
            self._waiting[index] = report.spent
