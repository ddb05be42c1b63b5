"""A worker's batches: runs their items, reports progress to each job, and returns the items that are delayed."""

import collections
import contextlib
import dataclasses

import attrs
import trio

from ... import ToolnexusError
from ._allowance import allowance_of, spent_cap
from ._link import Link, is_running
from ._payloads import Batch, BatchReport, item_id
from ._trees import Trees

REPORT_SECONDS = 1
# A batch ends after the time of ten usual items, within these seconds, so that a new worker gets work too.
BATCH_ITEMS, SHORTEST_BATCH, LONGEST_BATCH = 10, 10, 60
# An item that takes this long, and several times the usual, gives the rest of its batch to others.
SLOW_SECONDS, SLOW_FACTOR = 2, 4


@attrs.define(eq=False)
class _Running:
    report: BatchReport
    began: float
    item_began: float
    told: tuple[int, int] | None = None  # the `next` and `stop` that its job has heard
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)


class Batches:
    draining = False  # the worker is stopping, and starts no more items

    def __init__(self, link: Link, trees: Trees) -> None:
        self._link, self._trees = link, trees
        self._by_job: dict[str, set[_Running]] = collections.defaultdict(set)
        self._usual_seconds: float | None = None  # for an item: a moving average

    async def run(self, batch: Batch, report: BatchReport) -> BatchReport:
        """Run the items from `report.next` on, and keep `report` up to date."""
        now = trio.current_time()
        running = _Running(report, now, now, (batch.start, batch.stop))
        self._by_job[batch.job_workflow].add(running)
        try:
            with running.scope:
                await self._run_items(batch, running)
        finally:
            self._by_job[batch.job_workflow].remove(running)
            if not self._by_job[batch.job_workflow]:
                del self._by_job[batch.job_workflow]
        return report

    async def _run_items(self, batch: Batch, running: _Running) -> None:
        store, report, allowance = self._trees.store, running.report, allowance_of(batch)
        has_started = False

        async def may_start() -> bool:
            """Whether an item may start.

            Without this check, an approved item would run its tool under a used-up cap.
            """
            nonlocal has_started
            has_started = has_started or not await spent_cap(store, allowance)
            return has_started

        while report.next < report.stop and not self.draining:
            running.item_began = trio.current_time()
            view = await self._trees.read(item_id(batch.plan.job, report.next))
            report.recipe = self._trees.recipe_of(view)
            if not await self._trees.advance_item(view, batch.plan, allowance, may_start):
                report.limit = await spent_cap(store, allowance) or "allowance"
                return
            report.next += 1
            took = trio.current_time() - running.item_began
            self._usual_seconds = took if self._usual_seconds is None else 0.9 * self._usual_seconds + 0.1 * took

    async def keep_jobs_informed(self) -> None:
        """Report progress until cancelled. One signal covers all of a job's batches here, and is resent if lost."""
        while True:
            await trio.sleep(REPORT_SECONDS)
            for job, batches in list(self._by_job.items()):
                with contextlib.suppress(ToolnexusError):
                    if await self._is_over(job):
                        for running in batches:
                            running.scope.cancel()
                    else:
                        await self._inform(job, batches)

    async def _is_over(self, job: str) -> bool:
        """Ask whether the job has ended. A cancellation would arrive only with a heartbeat, and a termination never."""
        execution = await self._link.describe(job)
        was_cancelled = execution is not None and execution.raw_description.workflow_extended_info.cancel_requested
        return was_cancelled or not is_running(execution)

    async def _inform(self, job: str, batches: set[_Running]) -> None:
        now, usual = trio.current_time(), self._usual_seconds or 0
        batch_seconds = min(max(SHORTEST_BATCH, BATCH_ITEMS * usual), LONGEST_BATCH)
        slow = max(SLOW_SECONDS, SLOW_FACTOR * usual) if usual else batch_seconds
        news = {}
        for running in batches:
            report = running.report
            if now - running.began > batch_seconds or now - running.item_began > slow:
                report.stop = min(report.stop, report.next + 1)
            if running.told != (report.next, report.stop):
                news[running] = report.next, report.stop
        if news:
            reports = [dataclasses.replace(running.report, limit=None) for running in news]
            await self._link.call(self._link.client.get_workflow_handle(job).signal("batches_moved", reports))
            for running, place in news.items():
                running.told = place
