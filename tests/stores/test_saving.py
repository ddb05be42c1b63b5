"""What a caller is told has been saved, or else the caller hears that the write failed."""

import contextlib
from types import SimpleNamespace

import pytest
import trio
from promises.flaky_store import FlakyStore
from support.clerk_kit import clerk, stored
from trio.testing import wait_all_tasks_blocked

from toolnexus._journal._records import Closing
from toolnexus._journal._state import RunState
from toolnexus._runtime._writer import Writer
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


async def test_a_write_is_made_although_the_task_that_was_woken_for_it_is_cancelled(autojump_clock):
    written, scope = [], trio.CancelScope()

    async def append(records, **_):
        await trio.sleep(1)
        written.extend(records)

    async def save():
        writer.add("root", Closing())
        await writer.flush()

    async def first():
        await save()
        scope.cancel()

    async def second():
        with scope:
            await save()

    writer = Writer(RunState(), SimpleNamespace(append=append))
    with trio.fail_after(10):
        async with trio.open_nursery() as nursery:
            for task in first, second, save:
                nursery.start_soon(task)
                await wait_all_tasks_blocked()
    assert scope.cancelled_caught
    assert len(written) == 3
