"""How a store's caller waits: for a lock that another has, and for work that must not be cut."""

import contextvars
import functools
import math
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from .._util._tasks import ki_protected
from .._values._errors import RunLocked

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 0.005, 0.1  # seconds between two tries
GRACE_SECONDS = 1.0


@ki_protected
async def once_unlocked(
    try_once: Callable[[], Awaitable[T]],
    patience: float,
    *,
    locked: tuple[type[Exception], ...] = (RunLocked,),
    sleep: Callable[[float], Awaitable[None]] = trio.sleep,
) -> T:
    """Call `try_once` until it raises none of `locked`. After `patience` seconds, let that error out.

    No lock has a queue, because a waiter in the database would keep a connection from all other work.
    """
    pause, deadline = FIRST_PAUSE, trio.current_time() + patience
    while True:
        try:
            return await try_once()
        except locked:
            if (left := deadline - trio.current_time()) <= 0:
                raise
        await sleep(min(pause * random.uniform(0.5, 1), left))
        pause = min(pause * 2, LONGEST_PAUSE)


@ki_protected
class PausesThatOutlastACancel:
    """For a write whose loss would end its run. Only a cancel that has waited for `GRACE_SECONDS` stops it."""

    _give_up_at = math.inf

    async def sleep(self, seconds: float) -> None:
        if trio.current_effective_deadline() <= (now := trio.current_time()):
            self._give_up_at = min(self._give_up_at, now + GRACE_SECONDS)
        if now >= self._give_up_at:
            await trio.lowlevel.checkpoint()
        await to_the_end(functools.partial(trio.sleep, seconds))


@ki_protected
async def to_the_end(work: Callable[[], Awaitable[T]]) -> T:
    """Await `work` in a task of its own. A cancel or a Ctrl-C takes effect at the caller's next checkpoint.

    A nursery would raise the Ctrl-C on its way out, and the caller would never learn that the work was done.
    """
    caller = trio.lowlevel.current_task()
    results: list[T] = []
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            with trio.CancelScope(shield=True):
                results.append(await work())
        except BaseException as error:
            errors.append(error)
        trio.lowlevel.reschedule(caller)

    trio.lowlevel.spawn_system_task(run, name=work, context=contextvars.copy_context())
    await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
    if errors:
        raise errors.pop()
    return results[0]
