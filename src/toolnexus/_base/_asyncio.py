"""The bridge for asyncio programs: calls hop to one trio thread, and async callbacks hop back."""

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from ._callbacks import callers_loop

T = TypeVar("T")

_starting = threading.Lock()


@functools.cache
def _trio_thread(pid: int) -> tuple[trio.lowlevel.TrioToken, trio.Nursery]:
    """Start the thread. It is cached by process, because a fork has none of its parent's threads."""
    ready: queue.SimpleQueue[tuple[trio.lowlevel.TrioToken, trio.Nursery]] = queue.SimpleQueue()

    async def serve() -> None:
        async with trio.open_nursery() as nursery:
            ready.put((trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()

    threading.Thread(target=trio.run, args=(serve,), name="toolnexus-trio", daemon=True).start()
    return ready.get()


async def run_on_trio(fn: Callable[[], Awaitable[T]]) -> T:
    """Await `fn` on the trio thread. Cancelling this task cancels it, and waits until it has unwound."""
    loop = asyncio.get_running_loop()
    with _starting:
        token, nursery = _trio_thread(os.getpid())
    scope, done = trio.CancelScope(), asyncio.Event()
    values: list[T] = []
    errors: list[BaseException] = []

    async def job() -> None:
        callers_loop.set(functools.partial(_run_on_asyncio, loop))
        try:
            with scope:
                values.append(await fn())
        except BaseException as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
            loop.call_soon_threadsafe(done.set)

    context = contextvars.copy_context()
    token.run_sync_soon(lambda: context.run(nursery.start_soon, job))
    cancelled = None
    while not done.is_set():
        try:
            await done.wait()
        except asyncio.CancelledError as error:
            cancelled = error
            token.run_sync_soon(scope.cancel)
    if cancelled or errors:
        raise cancelled or errors[0]
    return values[0]


async def _run_on_asyncio(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[Any]) -> Any:
    """Await on the caller's loop. A trio cancel cancels it there, and waits until it has unwound."""
    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    futures: list[asyncio.Future[Any]] = []

    def start() -> None:
        futures.append(asyncio.ensure_future(awaitable))
        futures[0].add_done_callback(lambda _: token.run_sync_soon(done.set))

    loop.call_soon_threadsafe(start)
    try:
        await done.wait()
    except trio.Cancelled:
        loop.call_soon_threadsafe(lambda: futures[0].cancel())
        with trio.CancelScope(shield=True):
            await done.wait()
        if futures[0].cancelled() or futures[0].exception():
            raise
    if futures[0].cancelled():
        raise RuntimeError("the callback's asyncio task was cancelled")
    return futures[0].result()
