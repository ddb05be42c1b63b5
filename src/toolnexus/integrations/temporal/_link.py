"""A connection to Temporal as trio sees it, with errors of ours in place of the SDK's.

The SDK needs asyncio, and agents need trio. So the SDK has a loop of its own, in a thread.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

import attrs
import trio
from temporalio import exceptions
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from ... import ConfigError, ToolnexusError
from ..._util._asyncio import run_on_asyncio

T = TypeVar("T")

POLL_SECONDS, SLOWEST_POLL = 0.2, 2.0
CANCEL_PATIENCE = 15  # seconds; longer than it takes Temporal to miss a dead worker
_logger = logging.getLogger("toolnexus.temporal")


@functools.cache
def sdk_runtime() -> Runtime:
    """An SDK runtime that logs through `logging`. The default prints to stdout, where a map's results may be going."""
    logs = LoggingConfig(LoggingConfig.default.filter, forwarding=LogForwardingConfig(_logger))
    return Runtime(telemetry=TelemetryConfig(logging=logs))


@attrs.frozen(repr=False)
class Link:
    loop: asyncio.AbstractEventLoop
    client: Client
    task_queue: str

    def workflow_id(self, kind: str, name: str) -> str:
        return f"{self.task_queue}/{kind}/{name}"

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Call the SDK. A cancellation does not wait for it, as it can retry for ever against a server that is gone."""
        try:
            return await run_on_asyncio(self.loop, work, abandon_on_cancel=True)
        except (RPCError, RuntimeError) as error:  # the SDK's core raises the second kind
            raise ToolnexusError(f"Temporal: {first_line(error)}") from error

    async def start(self, workflow: Callable[..., Any], argument: object, workflow_id: str, **more: Any) -> None:
        """Start the workflow unless it is running. A cancel waits for this, so that it finds what to cancel."""
        starting = self.client.start_workflow(
            workflow,
            argument,
            id=workflow_id,
            task_queue=self.task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            **more,
        )
        with trio.CancelScope(shield=True):
            await self.call(starting)

    async def describe(self, workflow_id: str) -> WorkflowExecutionDescription | None:
        """The latest execution, if Temporal knows of one."""

        async def describe() -> WorkflowExecutionDescription | None:
            try:
                return await self.client.get_workflow_handle(workflow_id).describe()
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
                return None

        return await self.call(describe())

    async def result(self, workflow_id: str, kind: type[T]) -> T:
        """Wait for the workflow's end. Raises `ToolnexusError` unless it completed."""
        try:
            result: T = await self.call(self.client.get_workflow_handle(workflow_id, result_type=kind).result())
        except WorkflowFailureError as error:
            cause = error.cause.cause if isinstance(error.cause, exceptions.ActivityError) else error.cause
            how = (
                "was cancelled"
                if isinstance(cause, exceptions.CancelledError)
                else f"failed: {getattr(cause, 'message', cause)}"
            )
            is_config = isinstance(cause, exceptions.ApplicationError) and cause.type == "ConfigError"
            raise (ConfigError if is_config else ToolnexusError)(
                f"the workflow {workflow_id!r} {how}. Start it again to continue it"
            ) from error
        return result

    async def cancel(self, workflow_id: str) -> bool:
        """Cancel the workflow and wait for its end. False if it was not running."""
        if not is_running(await self.describe(workflow_id)):
            return False
        await self.call(self.client.get_workflow_handle(workflow_id).cancel())
        while is_running(await self.describe(workflow_id)):  # noqa: ASYNC110
            await trio.sleep(POLL_SECONDS)
        return True

    async def cancel_on_the_way_out(self, workflow_id: str) -> None:
        """`cancel`, for a caller that is itself cancelled or failing."""
        problem = "no worker has confirmed it"
        with trio.move_on_after(CANCEL_PATIENCE, shield=True):
            try:
                await self.cancel(workflow_id)
                return
            except ToolnexusError as error:
                problem = str(error)
        _logger.warning("the workflow %r may outlive its cancel: %s", workflow_id, problem)


@contextlib.contextmanager
def first_error() -> Iterator[None]:
    """Raise only the first error of a nursery whose tasks all fail for the same reason."""
    try:
        yield
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


def first_line(error: Exception) -> str:
    """The first line of an error, since errors from the SDK's core can include a backtrace."""
    return str(error).partition("\n")[0]


def is_running(execution: WorkflowExecutionDescription | None) -> bool:
    going_on = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW
    return execution is not None and execution.status in going_on
