"""The workflows: one for a run, one for a job, and one for each batch of a job's items.

A job that runs n items at once has n batches under way. A batch is a range of items that one worker runs one after
another, so that they share the cost of going through Temporal. Each batch is a child workflow around one activity.
An activity of the job's own would end with the job's history, at continue-as-new. A child goes on, however long its
item takes, and reports by a signal to whichever execution the job has by then.

Temporal replays this code against the histories of running workflows, so a change to what it starts, or in which
order, needs `workflow.patched`.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from ._payloads import Assignment, Batch, BatchReport, Progress, Report

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
SOONEST_RECHECK, FIRST_RECHECK, LAST_RECHECK = 1, 10, 3600  # seconds
FIRST_PING = 60  # seconds
MAX_BATCH = 100  # items
MAX_STARTS = 50  # batches in one workflow task
MAX_HISTORY = 1000  # events. A worker that takes a job over has to replay them all


async def _run_activity(name: str, argument: object, returns: Any) -> Any:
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
    """Raise if the workflow was cancelled. An activity that ends just as it is cancelled swallows the cancellation."""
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
            report: Report = await _run_activity("toolnexus.advance", Assignment(run_id), Report)
            if report.status != "pending" and not self._woken:
                return report.status
            _stop_if_cancelled()
            # An answer can reach the store with no signal after it, so look again now and then.
            pause = recheck if report.expires_in is None else min(recheck, max(report.expires_in, SOONEST_RECHECK))
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._woken, timeout=pause)
            recheck = FIRST_RECHECK if self._woken else min(2 * recheck, LAST_RECHECK)
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(args=[run_id, recheck])

    @workflow.signal
    def wake(self) -> None:
        self._woken = True


@workflow.defn(name="toolnexus.batch", sandboxed=False)
class BatchWorkflow:
    """One batch. However it ends, the job hears of it."""

    @workflow.run
    async def run(self, batch: Batch) -> None:
        try:
            report: BatchReport = await _run_activity("toolnexus.batch", batch, BatchReport)
        except (ActivityError, asyncio.CancelledError) as error:
            cause = error.__cause__
            report = BatchReport(batch.key, batch.start, batch.stop, error="a batch was cancelled")
            if isinstance(cause, ApplicationError):
                report.error, report.error_type = cause.message, cause.type
        await _in_spite_of_a_cancel(self._tell(batch.job_workflow, report))

    @workflow.signal
    def ping(self) -> None:
        """A signal that does nothing. Sending it fails once the workflow has ended."""

    async def _tell(self, job_workflow: str, report: BatchReport) -> None:
        with contextlib.suppress(FailureError):  # somebody has terminated the job
            await workflow.get_external_workflow_handle(job_workflow).signal("batch_ended", report)


async def _in_spite_of_a_cancel(work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(task)


@workflow.defn(name="toolnexus.job", sandboxed=False)
class MapWorkflow:
    """Hands out a job's items, lowest first. A parked item is forgotten, until `wake` names it."""

    @workflow.init
    def __init__(self, progress: Progress) -> None:
        self._state = progress
        self._failure: BaseException | None = None

    @workflow.run
    async def run(self, progress: Progress) -> Progress:
        state, feeding = self._state, asyncio.create_task(self._feed())
        watching = asyncio.create_task(self._watch_for_terminated_batches())
        try:
            await asyncio.shield(feeding)
        except asyncio.CancelledError as error:
            self._failure = error
        watching.cancel()
        if self._failure:
            await _in_spite_of_a_cancel(self._cancel_batches(feeding))
            raise self._failure
        if state.batches or self._can_start():
            workflow.continue_as_new(state, memo={"plan": state.plan})
        return state

    @workflow.signal
    def wake(self, index: int) -> None:
        if index < self._state.next:  # a later one has its batch still to come
            self._put_back(index, index + 1)

    @workflow.signal
    def go_over_again(self) -> None:
        """Hand out the finished items once more. A worker passes over those that have an answer under its recipe."""
        state, start = self._state, 0
        for first, stop in [*sorted(state.batches.values()), [state.next, state.next]]:
            self._put_back(start, first)
            start = max(start, stop)
        state.unchecked = list(state.batches)  # an earlier worker may have finished items that it has yet to report

    @workflow.signal
    def batches_moved(self, reports: list[BatchReport]) -> None:
        """A worker says how far its batches have come, and gives back the items that they will not get to."""
        for report in reports:
            self._state.recipe = report.recipe or self._state.recipe
            if known := self._state.batches.get(report.key):
                start, stop = known
                next = min(max(start, report.next), stop)
                new_stop = max(min(stop, report.stop), next)
                self._state.batches[report.key] = [next, new_stop]
                self._put_back(new_stop, stop)
                if report.key in self._state.unchecked:
                    self._put_back(start, next)

    @workflow.signal
    def batch_ended(self, report: BatchReport) -> None:
        if report.key in self._state.batches:
            self.batches_moved([report])
            self._put_back(*self._state.batches.pop(report.key))
            self._state.limit = self._state.limit or report.limit
            if report.error is not None:
                self._failure = self._failure or ApplicationError(report.error, type=report.error_type)

    @workflow.query
    def progress(self) -> Progress:
        return self._state

    async def _feed(self) -> None:
        """Start batches, until the job is over or the history is long enough."""

        def must_stop() -> bool:
            info = workflow.info()
            is_long = info.is_continue_as_new_suggested() or info.get_current_history_length() > MAX_HISTORY
            return is_long or self._failure is not None or not (self._state.batches or self._can_start())

        while True:
            await workflow.wait_condition(lambda: must_stop() or self._can_start())
            if must_stop():
                return
            batches: list[Batch] = []
            while self._can_start() and len(batches) < MAX_STARTS:
                batches.append(self._next_batch())
            await asyncio.gather(*map(self._start, batches))

    def _can_start(self) -> bool:
        state = self._state
        has_work = bool(state.waiting) or state.next < state.plan.count
        return has_work and not state.limit and len(state.batches) < state.plan.concurrency

    def _next_batch(self) -> Batch:
        """Near the end of a job the batches get smaller, so that all have work and all end together."""
        state, plan = self._state, self._state.plan
        unassigned = plan.count - state.next + sum(stop - start for start, stop in state.waiting)
        assigned = sum(stop - start for start, stop in state.batches.values())
        even_share = min(
            (unassigned + assigned) / plan.concurrency, unassigned / (plan.concurrency - len(state.batches))
        )
        size = min(math.ceil(even_share), MAX_BATCH)
        if state.waiting:
            start, end = state.waiting.pop(0)
            stop = min(start + size, end)
            self._put_back(stop, end)
        else:
            start = state.next
            stop = state.next = start + size
        key = f"{start}-{workflow.random().getrandbits(32):08x}"
        state.batches[key] = [start, stop]
        return Batch(workflow.info().workflow_id, key, start, stop, plan, state.spent, state.spent_usd)

    def _put_back(self, start: int, stop: int) -> None:
        """Add a range to those that wait, which stay sorted, with neighbours joined."""
        if start >= stop:
            return
        joined: list[list[int]] = []
        for first, end in sorted([*self._state.waiting, [start, stop]]):
            if joined and first <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], end)
            else:
                joined.append([first, end])
        self._state.waiting = joined

    def _batch_id(self, key: str) -> str:
        return f"{workflow.info().workflow_id}/{key}"

    async def _start(self, batch: Batch) -> None:
        await workflow.start_child_workflow(
            BatchWorkflow.run,
            batch,
            id=self._batch_id(batch.key),
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )

    async def _watch_for_terminated_batches(self) -> None:
        """A batch that somebody has terminated cannot say so. When the job stands still, ask whether they all exist."""

        async def ping(key: str) -> None:
            try:
                await workflow.get_external_workflow_handle(self._batch_id(key)).signal(BatchWorkflow.ping)
            except FailureError:
                if left := self._state.batches.pop(key, None):
                    self._put_back(*left)

        pause = FIRST_PING
        while True:
            before = dict(self._state.batches)
            await asyncio.sleep(pause)
            if self._state.batches == before:
                await asyncio.gather(*map(ping, list(before)[:MAX_STARTS]))
            pause = min(2 * pause, LAST_RECHECK) if self._state.batches == before else FIRST_PING

    async def _cancel_batches(self, feeding: asyncio.Task[None]) -> None:
        async def cancel(key: str) -> None:
            try:
                await workflow.get_external_workflow_handle(self._batch_id(key)).cancel()
            except FailureError:  # it has ended
                self._state.batches.pop(key, None)

        await feeding
        await asyncio.gather(*map(cancel, list(self._state.batches)))
        await workflow.wait_condition(lambda: not self._state.batches)
