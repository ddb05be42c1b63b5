"""The one bridge between trio and asyncio. Each loop runs in its own thread, and a call hops to the other and back.

| From    | Call             | Runs the work                                                         |
|---------|------------------|-----------------------------------------------------------------------|
| asyncio | `run_on_trio`    | in a task of a `TrioHost`: the caller's, or one on a thread of ours   |
| trio    | `run_on_asyncio` | in a task of an asyncio loop: the caller's, or `open_asyncio_loop`'s  |

Both behave like a plain `await`. The work sees the caller's context variables, its value or exception comes back, and
a cancel reaches it and waits until it has unwound. The work is one task from start to end, so it may hold cancel
scopes and nurseries open while it hops back, to any depth.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import trio

from ._callbacks import callers_loop

T = TypeVar("T")

_starting = threading.Lock()


class TrioHost:
    """A nursery in which asyncio tasks of any thread can run trio functions. Make it in the nursery's own thread."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery, self._token = nursery, trio.lowlevel.current_trio_token()

    async def run(self, fn: Callable[[], Awaitable[T]]) -> T:
        """Await `fn` in the nursery. Raises `RuntimeError` if the nursery has closed, or is cancelled meanwhile."""
        loop, scope = asyncio.get_running_loop(), trio.CancelScope()
        values: list[T] = []
        errors: list[Exception] = []
        done = asyncio.Event()

        def report() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
                loop.call_soon_threadsafe(done.set)

        async def task() -> None:
            try:
                with scope:
                    values.append(await fn())
            except Exception as error:
                errors.append(error)
            finally:
                report()

        def start() -> None:
            try:
                self._nursery.start_soon(task)
            except RuntimeError:  # the nursery has closed; raising here would end all of trio
                report()

        self._token.run_sync_soon(contextvars.copy_context().run, start)
        cancelled = None
        while not done.is_set():
            try:
                await done.wait()
            except asyncio.CancelledError as error:
                cancelled = error
                with contextlib.suppress(trio.RunFinishedError):
                    self._token.run_sync_soon(scope.cancel)
        if cancelled or errors:
            raise cancelled or errors[0]
        if not values:
            raise RuntimeError("the trio side has stopped")
        return values[0]


@functools.cache
def _shared_host(pid: int) -> TrioHost:
    """Start the shared trio thread. It is cached by process id, because a fork has none of its parent's threads."""
    ready: queue.SimpleQueue[TrioHost] = queue.SimpleQueue()

    async def serve() -> None:
        async with trio.open_nursery() as nursery:
            ready.put(TrioHost(nursery))
            await trio.sleep_forever()

    threading.Thread(target=trio.run, args=(serve,), name="toolnexus-trio", daemon=True).start()
    return ready.get()


async def run_on_trio(fn: Callable[[], Awaitable[T]]) -> T:
    """Await `fn` on our trio thread, for an asyncio program. The program's async callbacks hop back to its loop."""
    loop = asyncio.get_running_loop()
    with _starting:
        host = _shared_host(os.getpid())

    async def call() -> tuple[T] | BaseException:
        callers_loop.set(functools.partial(run_on_asyncio, loop))
        try:
            return (await fn(),)
        except BaseException as error:  # even SystemExit is this caller's alone, and must not end the shared thread
            return error

    outcome = await host.run(call)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]


@contextlib.asynccontextmanager
async def held_on_trio(make: Callable[[], contextlib.AbstractAsyncContextManager[T]]) -> AsyncIterator[T]:
    """Hold a trio context manager open around an asyncio block. If either side fails, the other is cancelled."""
    loop, left = asyncio.get_running_loop(), trio.Event()
    entered: asyncio.Queue[tuple[T, trio.lowlevel.TrioToken]] = asyncio.Queue()

    async def hold() -> None:
        async with make() as value:
            loop.call_soon_threadsafe(entered.put_nowait, (value, trio.lowlevel.current_trio_token()))
            await left.wait()

    try:
        async with asyncio.TaskGroup() as group:
            holder = group.create_task(run_on_trio(hold))
            value, token = await entered.get()
            yield value
            token.run_sync_soon(left.set)
            await asyncio.wait([holder])
        return
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    raise first  # out here, so that the group does not become its context


async def run_on_asyncio(loop: asyncio.AbstractEventLoop, work: Awaitable[T], *, abandon_on_cancel: bool = False) -> T:
    """Await `work` on the loop. With `abandon_on_cancel`, a cancel is passed on to it and does not wait for it."""
    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    futures: list[asyncio.Future[T]] = []

    def report(future: asyncio.Future[T]) -> None:
        if not future.cancelled():
            future.exception()  # so that asyncio does not log that of abandoned work
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    def start() -> None:
        futures.append(asyncio.ensure_future(work))
        futures[0].add_done_callback(report)

    loop.call_soon_threadsafe(start)
    try:
        await done.wait()
    except BaseException as error:  # a cancel, or Ctrl-C
        loop.call_soon_threadsafe(lambda: futures[0].cancel())
        if abandon_on_cancel:
            raise
        with trio.CancelScope(shield=True):
            await done.wait()
        # Work that finished in spite of a cancel keeps its value: the caller's next checkpoint raises again.
        if not isinstance(error, trio.Cancelled) or futures[0].cancelled() or futures[0].exception():
            raise
    if futures[0].cancelled():
        raise RuntimeError("the callback's asyncio task was cancelled")
    return futures[0].result()


@contextlib.asynccontextmanager
async def open_asyncio_loop(name: str) -> AsyncIterator[asyncio.AbstractEventLoop]:
    """For a trio program: a loop in a thread of this name. Leaving the block cancels its tasks and waits for them."""
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop.wait())

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(thread.join)
