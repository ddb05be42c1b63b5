import asyncio
import contextvars
import functools
import sys

import pytest
import trio

from toolnexus._util._asyncio import TrioHost, open_asyncio_loop, run_on_asyncio, run_on_trio

user = contextvars.ContextVar("user")


async def who():
    return user.get()


async def test_values_errors_and_context_cross_in_both_directions():
    async with open_asyncio_loop("test") as loop, trio.open_nursery() as nursery:
        host = TrioHost(nursery)
        with pytest.raises(LookupError):
            await run_on_asyncio(loop, host.run(who))
        user.set("bob")
        assert await run_on_asyncio(loop, host.run(who)) == "bob"


async def test_a_cancel_crosses_there_and_back_and_waits_for_the_unwinding():
    log = []

    async def stuck():
        try:
            scope.cancel()
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)
            log.append("unwound")

    async with open_asyncio_loop("test") as loop, trio.open_nursery() as nursery:
        with trio.CancelScope() as scope:
            await run_on_asyncio(loop, TrioHost(nursery).run(stuck))
        assert (scope.cancelled_caught, log) == (True, ["unwound"])


async def test_abandoned_work_is_cancelled_and_not_waited_for():
    cancelled, release, host_scope = trio.Event(), asyncio.Event(), trio.CancelScope()
    token = trio.lowlevel.current_trio_token()

    async def slow_to_stop():
        try:
            token.run_sync_soon(host_scope.cancel)
            await asyncio.Event().wait()
        finally:
            token.run_sync_soon(cancelled.set)
            await release.wait()

    async with open_asyncio_loop("test") as loop:
        with host_scope:
            await run_on_asyncio(loop, slow_to_stop(), abandon_on_cancel=True)
        await cancelled.wait()
        assert host_scope.cancelled_caught and not release.is_set()


async def test_a_host_that_stops_fails_its_calls():
    async def stop_the_host():
        nursery.cancel_scope.cancel()
        await trio.sleep_forever()

    async def call(fn):
        with pytest.raises(RuntimeError, match="has stopped"):
            await run_on_asyncio(loop, host.run(fn))

    async with open_asyncio_loop("test") as loop, trio.open_nursery() as callers:
        async with trio.open_nursery() as nursery:
            host = TrioHost(nursery)
            callers.start_soon(call, stop_the_host)
            await trio.sleep_forever()
        await call(who)


def test_an_exit_reaches_its_caller_and_leaves_the_shared_thread_running():
    async def leave():
        sys.exit(3)

    async def main():
        with pytest.raises(SystemExit):
            await run_on_trio(leave)
        assert await run_on_trio(functools.partial(trio.to_thread.run_sync, int, "7")) == 7

    asyncio.run(main())
