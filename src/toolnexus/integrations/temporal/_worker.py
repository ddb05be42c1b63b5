"""A worker: Temporal hands it activities on the asyncio loop, and it runs each in a trio task."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TypeVar

import trio
from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from ... import ConfigError
from ..._util._asyncio import TrioHost
from ...stores import StoreError
from ._batches import Batches
from ._link import Link, first_error
from ._payloads import Assignment, Batch, BatchReport, Report
from ._trees import Trees
from ._workflows import HEARTBEAT_TIMEOUT, BatchWorkflow, MapWorkflow, RunWorkflow

T = TypeVar("T")

HEARTBEAT_SECONDS = 1  # a run's cancel reaches a worker as the reply to one
BATCH_HEARTBEAT_SECONDS = 3  # `Batches` asks about a cancel itself, once for all batches of a job
_logger = logging.getLogger("toolnexus.temporal")


async def serve(link: Link, trees: Trees, concurrency: int, grace_ms: float, started: Callable[[], None]) -> None:
    """Work until cancelled, then give the running trees their grace."""
    running_trees = trio.CancelScope(shield=True)  # they outlast a cancel of the worker, by their grace
    batches = Batches(link, trees)
    host: TrioHost

    async def host_trees() -> None:
        nonlocal host
        with running_trees:
            async with trio.open_nursery() as tasks:
                host = TrioHost(tasks)
                nursery.start_soon(work)
                await batches.keep_jobs_informed()

    async def on_trio(
        work: Callable[[], Awaitable[T]],
        heartbeat: Callable[[], None] = activity.heartbeat,
        seconds: float = HEARTBEAT_SECONDS,
    ) -> T:
        heartbeats = asyncio.create_task(_keep_calling(heartbeat, seconds))
        try:
            return await host.run(work)
        except StoreError as error:
            _logger.warning("%s; trying again", error)
            raise ApplicationError(str(error)) from None
        except ConfigError as error:
            raise ApplicationError(str(error), type="ConfigError", non_retryable=True) from None
        finally:
            heartbeats.cancel()

    @activity.defn(name="toolnexus.advance")
    async def advance(assignment: Assignment) -> Report:
        return await on_trio(functools.partial(trees.advance, assignment))

    @activity.defn(name="toolnexus.batch")
    async def run_batch(batch: Batch) -> BatchReport:
        # After a failure, the last heartbeat says how far the attempt before this one came.
        report = BatchReport(batch.key, *(activity.info().heartbeat_details or (batch.start, batch.stop)))

        def heartbeat() -> None:
            activity.heartbeat(report.next, report.stop)

        try:
            return await on_trio(functools.partial(batches.run, batch, report), heartbeat, BATCH_HEARTBEAT_SECONDS)
        except BaseException:
            heartbeat()
            raise

    async def new_worker() -> Worker:
        return Worker(
            link.client,
            task_queue=link.task_queue,
            workflows=[RunWorkflow, MapWorkflow, BatchWorkflow],
            activities=[advance, run_batch],
            max_concurrent_activities=concurrency,
            graceful_shutdown_timeout=timedelta(milliseconds=grace_ms),
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),  # how long a dead worker holds up a workflow
            disable_eager_activity_execution=True,  # or the worker that has the workflow would take its items first
        )

    async def work() -> None:
        with patience:
            await link.call(worker.run())
        nursery.cancel_scope.cancel()

    worker = await link.call(new_worker())
    patience = trio.CancelScope(shield=True)
    with first_error():
        async with trio.open_nursery() as nursery:
            try:
                nursery.start_soon(host_trees)  # only the `finally` below can stop it
                started()
                await trio.sleep_forever()
            finally:
                batches.draining = True
                # A worker that cannot reach the server would try for ever to report its last activities.
                patience.relative_deadline = grace_ms / 1000 + HEARTBEAT_TIMEOUT.total_seconds()
                try:
                    with trio.move_on_at(patience.deadline, shield=True):
                        await link.call(worker.shutdown())
                finally:
                    running_trees.cancel()


async def _keep_calling(heartbeat: Callable[[], None], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        heartbeat()
