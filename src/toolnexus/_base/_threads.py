"""Where a user's blocking functions run."""

from collections.abc import Callable
from typing import Any

import trio

# A limiter of our own, so that they cannot use up the host's threads.
MAX_THREADS = 512
_limiter: trio.lowlevel.RunVar[trio.CapacityLimiter | None] = trio.lowlevel.RunVar("toolnexus threads")


async def in_thread(fn: Callable[[], Any]) -> Any:
    """A cancel abandons the thread."""
    limiter = _limiter.get(None)
    if limiter is None:
        _limiter.set(limiter := trio.CapacityLimiter(MAX_THREADS))
    # Boxed, as trio refuses a thread that returns a coroutine.
    [result] = await trio.to_thread.run_sync(lambda: [fn()], abandon_on_cancel=True, limiter=limiter)
    return result
