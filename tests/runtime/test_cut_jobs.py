"""A job that is left with items under way, and is then started again in the same process."""

import pytest
import trio
from promises.flaky_store import FlakyStore
from support.clerk_kit import clerk, nap, runtime, stored
from trio.testing import wait_all_tasks_blocked

from toolnexus import Answer
from toolnexus.agents import Budget, HandleStateError, SpawnError, agent
from toolnexus.testing import tool_call


async def test_a_job_carries_on_an_item_that_it_cut_in_the_same_process(autojump_clock):
    async with stored(FlakyStore(), tool_call("nap")) as rt:
        async with rt.map("clerk", ["a"], job="job"):
            await wait_all_tasks_blocked()
        async with rt.map("clerk", ["a"], job="job") as results:
            assert [item.result.status async for item in results] == ["done"]


async def test_an_item_that_is_interrupted_while_its_job_is_cut_stays_stopped(autojump_clock):
    async def on_metric(metric):
        if metric["event"] == "run":
            rt.interrupt(rt.get(metric["handle_id"]))

    async with runtime(tool_call("nap"), store=FlakyStore(), on_metric=on_metric) as rt:
        async with rt.map(clerk(), ["a"], job="job"):
            await wait_all_tasks_blocked()
        assert [(view.state, view.status) for view in rt.list()] == [("idle", "interrupted"), ("closed", "interrupted")]


async def test_a_job_does_not_start_again_while_the_runtime_is_left(autojump_clock):
    store = FlakyStore()

    async def slow_end(metric):
        if metric["event"] == "run" and metric["agent"] == "other":
            with pytest.raises(SpawnError, match="closing"):
                async with rt.map("clerk", ["a"], job="job"):
                    pass
            refused.append(True)

    refused = []
    async with stored(store, tool_call("nap")) as rt:
        async with rt.map("clerk", ["a"], job="job"):
            await wait_all_tasks_blocked()
        other = agent("other", does="naps", uses={"tools": [nap]}, model="clerk", on_metric=slow_end)
        rt.wake(rt.spawn(rt.root, other), "go")
        await wait_all_tasks_blocked()
    assert refused


async def test_a_job_refuses_a_new_budget_that_a_running_item_would_ignore(autojump_clock):
    async with stored(FlakyStore(), tool_call("pay")) as rt:
        async with rt.map("clerk", ["a"], job="job") as results:
            rt.answer(Answer((await anext(results)).result.pending.id, True))
        with pytest.raises(HandleStateError, match="changing the budget"):
            async with rt.map("clerk", ["a", "b"], job="job", budget=Budget(max_tokens=1)):
                pass


async def test_a_job_says_that_an_answered_item_was_left_and_not_that_it_waits(autojump_clock):
    async def run_the_job():
        async with rt.map("clerk", ["a"], job="job") as results:
            seen.extend([item.result async for item in results])

    seen = []
    async with trio.open_nursery() as nursery, stored(FlakyStore(), tool_call("pay")) as rt:
        await run_the_job()
        rt.answer(Answer(seen[0].pending.id, True))
        nursery.start_soon(run_the_job)
        await wait_all_tasks_blocked()
    assert [result.status for result in seen] == ["pending", "interrupted"]
    assert "work is kept" in seen[1].text
