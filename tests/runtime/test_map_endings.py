"""A map closes after its items and callbacks, and says what stopped it."""

import trio
from promises.flaky_store import FlakyStore
from support.clerk_kit import clerk, runtime, stored
from trio.testing import wait_all_tasks_blocked

from toolnexus import Answer
from toolnexus.agents import Budget
from toolnexus.testing import tool_call


async def test_a_close_that_does_not_wait_still_closes_a_map_with_a_parked_item(autojump_clock):
    async with runtime(tool_call("pay")) as rt:
        async with rt.map(clerk(), ["a", "b"]) as results:
            first, _ = [item.result.pending async for item in results]
        [handle] = rt.root.children
        rt.answer(Answer(first.id, True))
        with trio.move_on_after(0.5):
            await rt.close(handle)
        await trio.sleep(10)
        assert [view.state for view in rt.list()] == ["closed"] * 3


async def test_a_map_closes_after_an_item_whose_end_is_still_being_reported(autojump_clock):
    async def slow_for_the_first(metric):
        await trio.sleep(5 if metric["event"] == "run" and metric["handle_id"].endswith(".1") else 0)

    async with runtime(tool_call("pay"), on_metric=slow_for_the_first) as rt:
        async with rt.map(clerk(), ["a", "b"]) as results:
            for request in [item.result.pending async for item in results]:
                rt.answer(Answer(request.id, True))
        await trio.sleep(2)
        assert [view.state for view in rt.list()] == ["idle", "running", "closed"]


async def test_a_map_names_its_limit_though_more_budget_comes_after_the_stop(autojump_clock):
    def extend_the_map(handle, reason):
        rt.extend(handle.parent, Budget(max_tokens=1000))

    async with runtime() as rt:
        async with rt.map(clerk(on_close=extend_the_map), ["go"] * 5, concurrency=2, budget=Budget(max_tokens=1)) as m:
            assert len([item async for item in m]) < 5
        assert m.limit == "maxTokens"


async def test_a_restart_closes_a_nameless_map_with_nothing_to_carry_on(autojump_clock):
    async def read_forever():
        async with rt.map("clerk", prompts()) as results:
            async for _ in results:
                pass

    async def prompts():
        yield "a"
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery, stored(store := FlakyStore()) as rt:
        nursery.start_soon(read_forever)
        await wait_all_tasks_blocked()
    async with stored(store) as rt:
        assert [view.state for view in rt.list()] == ["closed", "closed"]


async def test_closing_a_map_waits_for_the_on_budget_that_it_asked(autojump_clock):
    async def on_budget(event):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
            said.append("unwound")

    said = []
    async with runtime(on_budget=on_budget) as rt, rt.map(clerk(), ["a"], budget=Budget(max_tokens=0)):
        await wait_all_tasks_blocked()
        await rt.close(rt.root.children[0])
        assert said == ["unwound"]


async def test_on_budget_can_close_the_map_that_asked(autojump_clock):
    async def on_budget(event):
        await rt.close(rt.get(event["handle_id"]))

    async with runtime(on_budget=on_budget) as rt, rt.map(clerk(), ["a"], budget=Budget(max_tokens=0)) as results:
        assert [item async for item in results] == []
        await wait_all_tasks_blocked()
        assert [view.state for view in rt.list()] == ["closed"]
