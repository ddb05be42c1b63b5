"""Blocking work that many tasks bring, done in one thread, a batch at a time.

A trip to a thread costs more CPU than the SQL of a commit, and `trio.to_thread` makes one trip for each task. Here the
first task starts a batch at once, and whatever others bring meanwhile makes up the next one.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import trio

from .._util._tasks import ki_protected

Item = TypeVar("Item")
T = TypeVar("T")

Outcome = tuple[Any, Exception | None]  # a result or an error, for work in which one item can fail alone

_Work = Callable[[list[Any]], Sequence[Any]]


class _Call:
    __slots__ = "error", "item", "result", "task"

    def __init__(self, item: object) -> None:
        self.item, self.task = item, trio.lowlevel.current_task()
        self.result: Any = None
        self.error: BaseException | None = None


# For each function that is at work, the calls that wait for its next batch.
_waiting: trio.lowlevel.RunVar[dict[_Work, list[_Call]] | None] = trio.lowlevel.RunVar("toolnexus store batches")


@ki_protected
async def in_batch(work: Callable[[list[Item]], Sequence[T]], item: Item) -> T:
    """`work` gives one result for each item. What it raises is raised for each.

    This cannot be interrupted: a cancel or a Ctrl-C takes effect at the caller's next checkpoint.
    """
    waiting, call = _waiting.get(None), _Call(item)
    if waiting is None:
        _waiting.set(waiting := {})
    if work in waiting:
        waiting[work].append(call)
    else:
        _start(waiting, work, [call])
    await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
    if call.error is not None:
        raise call.error
    result: T = call.result
    return result


def _start(waiting: dict[_Work, list[_Call]], work: _Work, calls: list[_Call]) -> None:
    token, waiting[work] = trio.lowlevel.current_trio_token(), []

    def run() -> None:
        for call, result in zip(calls, work([call.item for call in calls]), strict=True):
            call.result = result

    def deliver(outcome: Any) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(finish, getattr(outcome, "error", None))

    def finish(error: BaseException | None) -> None:
        for call in calls:
            call.error = error
            trio.lowlevel.reschedule(call.task)
        if later := waiting.pop(work):
            _start(waiting, work, later)

    try:
        trio.lowlevel.start_thread_soon(run, deliver)
    except RuntimeError as error:  # the process can have no more threads
        token.run_sync_soon(finish, error)
