"""What a caller is told has been saved, or else the caller hears that the write failed."""

import contextlib

import pytest
import trio
from promises.flaky_store import FlakyStore
from support.clerk_kit import clerk, stored
from trio.testing import wait_all_tasks_blocked

from toolnexus.stores import StoreError
from toolnexus.testing import ScriptedModel, tool_call


async def test_a_wake_that_an_interrupt_dropped_is_durable_before_its_result_is_seen(autojump_clock):
    store = FlakyStore(lambda: 10)
    async with stored(store, tool_call("nap")) as rt:
        handle = rt.spawn(rt.root, "clerk")
        rt.wake(handle, "first")
        ticket = rt.wake(handle, "second")
        await wait_all_tasks_blocked()
        rt.interrupt(handle)
        assert (await rt.wait(ticket)).status == "interrupted"
        survivor = FlakyStore()
        survivor.records = list(store.records)
    async with stored(survivor) as rt:
        assert rt.recover() == []


async def test_a_stored_run_gives_its_recorded_result_with_keep_closed_at_zero(autojump_clock):
    model = ScriptedModel(["ok"])
    options = {"in_process": model, "store": FlakyStore(), "run_id": "run", "keep_closed": 0}
    assert [(await clerk().run("go", **options)).text for _ in range(2)] == ["ok", "ok"]
    assert len(model.requests) == 1


@pytest.mark.parametrize("verb", ["close", "flush"])
@pytest.mark.parametrize("passes", range(0, 40, 3))
async def test_a_verb_that_outlasts_the_runtime_still_says_that_its_write_failed(autojump_clock, verb, passes):
    async def late():
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        with pytest.raises(StoreError, match="disk is full"):
            await (rt.close(handle) if verb == "close" else rt.flush())

    async with trio.open_nursery() as nursery:
        with contextlib.suppress(StoreError):
            async with stored(store := FlakyStore()) as rt:
                handle = rt.spawn(rt.root, "clerk")
                await rt.flush()
                store.failing = "lost"
                with contextlib.suppress(StoreError):
                    await rt.close(handle)
                nursery.start_soon(late)
