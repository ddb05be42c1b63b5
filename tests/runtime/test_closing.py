"""A close, and leaving the runtime, wait for all that they end, and let nothing start meanwhile."""

import contextlib

import pytest
import trio
from promises.flaky_store import FlakyStore
from support.clerk_kit import clerk, runtime, stored
from trio.testing import wait_all_tasks_blocked

from toolnexus import Answer, UnknownRequest
from toolnexus.agents import HandleStateError
from toolnexus.testing import tool_call


async def test_leaving_waits_for_the_on_close_of_a_handle_beyond_keep_closed(autojump_clock):
    said = []

    async def on_close(handle, reason):
        await trio.sleep(1)
        said.append(reason)

    async with trio.open_nursery() as nursery:
        async with runtime(keep_closed=0) as rt:
            nursery.start_soon(rt.run, clerk(on_close=on_close), "go")
            await wait_all_tasks_blocked()
        assert said == ["closed"]
        assert rt.list() == []


async def test_a_close_waits_for_an_on_close_that_another_task_runs(autojump_clock):
    said = []

    async def on_close(handle, reason):
        await trio.sleep(1)
        said.append(reason)

    async with runtime(tool_call("pay")) as rt:
        async with rt.map(clerk(on_close=on_close), ["a", "b"]) as results:
            assert [item.result.status async for item in results] == ["pending"] * 2
        [handle] = rt.root.children
        rt.interrupt(handle.children[0])
        rt.interrupt(handle.children[1])
        await rt.close(handle)
        assert said == ["interrupted"] * 2


async def test_pending_omits_the_requests_of_a_handle_that_is_closing(autojump_clock):
    async with runtime([tool_call("pay"), tool_call("nap")]) as rt, trio.open_nursery() as nursery:
        rt.wake(handle := rt.spawn(rt.root, clerk()), "go")
        await wait_all_tasks_blocked()
        [request] = rt.pending()
        nursery.start_soon(rt.close, handle)
        await wait_all_tasks_blocked()
        assert rt.pending() == []
        with pytest.raises(UnknownRequest):
            rt.answer(Answer(request.id, True))


async def test_a_parked_handle_stays_as_it_is_while_the_runtime_is_left(autojump_clock):
    refused = []

    async def on_close(handle, reason):
        await trio.sleep(1)
        for verb, argument in (rt.interrupt, parked), (rt.answer, Answer(request.id, True)):
            with pytest.raises(HandleStateError, match="being left"):
                verb(argument)
            refused.append(verb)

    async with runtime(tool_call("pay")) as rt:
        request = (await rt.wait(rt.wake(parked := rt.spawn(rt.root, clerk()), "go"))).pending
        rt.spawn(rt.root, clerk(on_close=on_close))
    assert len(refused) == 2
    assert (await rt.resume(Answer(request.id, True))).status == "done"


@pytest.mark.parametrize("name", ["spawned", "called"])
async def test_leaving_waits_for_a_close_that_begins_at_any_moment_of_it(autojump_clock, name):
    async def on_close(handle, reason):
        await trio.sleep(1)
        said.append("on_close")

    async def close_after(passes):
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        with contextlib.suppress(HandleStateError):
            await rt.close(rt.root.children[0])
            said.append("closed")

    outcomes = set()
    for passes in list(range(20)) * 5:
        said = []
        async with trio.open_nursery() as nursery:
            async with stored(FlakyStore(), tool_call("pay")) as rt:
                if name == "spawned":
                    rt.spawn(rt.root, clerk(on_close=on_close))
                else:
                    await rt.run(clerk(on_close=on_close), "go")
                await wait_all_tasks_blocked()
                nursery.start_soon(close_after, passes)
            said.append("left")
        outcomes.add(("closed" in said, tuple(each for each in said if each != "closed")))
    assert outcomes == {(True, ("on_close", "left")), (False, ("left",))}
