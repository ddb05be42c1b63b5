"""Temporal's SDK needs asyncio, and agents need trio. So an asyncio loop runs in a thread, as long as a block."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import trio

T = TypeVar("T")


@contextlib.asynccontextmanager
async def open_loop() -> AsyncIterator[asyncio.AbstractEventLoop]:
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop.wait())

    thread = threading.Thread(target=run, name="toolnexus-temporal", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(thread.join)


async def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on the loop. A cancel is passed on to it, and does not wait for it."""
    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    future = asyncio.run_coroutine_threadsafe(work, loop)
    future.add_done_callback(lambda _: token.run_sync_soon(done.set))
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()


@contextlib.contextmanager
def first_error() -> Iterator[None]:
    """Around a nursery whose tasks all fail for the same reasons: the first of them speaks for all."""
    try:
        yield
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


class Guest:
    """A trio function that an asyncio task starts in a nursery. Only `cancel` stops it, not the nursery's scope."""

    def __init__(self, token: trio.lowlevel.TrioToken, nursery: trio.Nursery, work: Callable[[], Any]) -> None:
        self._token, self._scope = token, trio.CancelScope(shield=True)
        self._loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[Any] = self._loop.create_future()  # `None` if it was cancelled
        token.run_sync_soon(self._start, nursery, work)

    def cancel(self) -> None:
        self._token.run_sync_soon(self._scope.cancel)

    def _start(self, nursery: trio.Nursery, work: Callable[[], Any]) -> None:
        try:
            nursery.start_soon(self._run, work)
        except RuntimeError as error:  # the nursery has closed; raising here would end all of trio
            self._loop.call_soon_threadsafe(self.outcome.set_exception, error)

    async def _run(self, work: Callable[[], Any]) -> None:
        value = None
        try:
            with self._scope:
                value = await work()
        except Exception as error:
            self._loop.call_soon_threadsafe(self.outcome.set_exception, error)
        else:
            self._loop.call_soon_threadsafe(self.outcome.set_result, value)
