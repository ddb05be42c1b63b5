"""Where a user's blocking functions run."""

import math
from collections.abc import Callable
from typing import Any

import trio

# Limits of our own, so that they cannot use up the host's threads. A person may take hours to answer, so the threads
# that wait for one are counted apart from those that work.
MAX_WORKING = 512
MAX_WAITING_FOR_PEOPLE = 4096

_Limiters = tuple[trio.Semaphore, trio.Semaphore, trio.CapacityLimiter]
_limiters: trio.lowlevel.RunVar[_Limiters | None] = trio.lowlevel.RunVar("toolnexus threads")


async def in_thread(fn: Callable[[], Any], waits_for_person: bool = False) -> Any:
    """Run `fn` in a thread. A cancellation abandons the thread and frees its slot, so hung threads starve nobody."""
    limiters = _limiters.get(None)
    if limiters is None:
        limiters = trio.Semaphore(MAX_WORKING), trio.Semaphore(MAX_WAITING_FOR_PEOPLE), trio.CapacityLimiter(math.inf)
        _limiters.set(limiters)
    working, waiting, unlimited = limiters
    async with waiting if waits_for_person else working:
        # Boxed, as trio refuses a thread that returns a coroutine.
        [result] = await trio.to_thread.run_sync(lambda: [fn()], abandon_on_cancel=True, limiter=unlimited)
    return result
