"""One small example for each window in which a promise is easy to break."""

import contextlib

import pytest
import trio
from promises.flaky_store import FlakyStore
from trio.testing import wait_all_tasks_blocked

from toolnexus import Answer, ToolContext, UnknownRequest, define_tool
from toolnexus.agents import AgentRuntime, Budget, HandleStateError, SpawnError, agent
from toolnexus.stores import StoreError
from toolnexus.testing import ScriptedModel, tool_call


@define_tool(approval=True)
async def pay():
    await trio.sleep(1)
    return "paid"


@define_tool(idempotent=True)
async def nap():
    await trio.sleep(1)
    return "rested"


def clerk(**options):
    return agent("clerk", does="pays", uses={"tools": [pay, nap]}, model="clerk", **options)


def runtime(*steps, **options):
    """Its clerk takes these steps, and its boss delegates to the clerk."""
    boss = [tool_call("task", agent="clerk", prompt="go"), "finished"]
    return AgentRuntime(in_process=ScriptedModel({"clerk": [*steps, "ok"], "boss": boss}), **options)


def stored(store, *steps):
    return runtime(*steps, registry=clerk().registry(), store=store, run_id="run")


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


async def test_an_idempotent_tool_is_not_entered_again_after_an_interrupt(autojump_clock):
    entries = []

    @define_tool(idempotent=True)
    async def relay(ctx: ToolContext):
        entries.append(ctx.call_id)
        return await clerk().as_tool().execute({"prompt": "go"}, ctx)

    model = ScriptedModel({"boss": [tool_call("relay")], "clerk": [tool_call("pay")]})
    async with AgentRuntime(in_process=model) as rt:
        handle = rt.spawn(rt.root, agent("boss", does="relays", uses={"tools": [relay]}, model="boss"))
        result = await rt.wait(rt.wake(handle, "go"))
        rt.answer(Answer(result.pending.id, True))
        rt.interrupt(handle)
        assert (await rt.wait(handle)).status == "interrupted"
    assert len(entries) == 1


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


async def test_a_stored_run_gives_its_recorded_result_with_keep_closed_at_zero(autojump_clock):
    model = ScriptedModel(["ok"])
    options = {"in_process": model, "store": FlakyStore(), "run_id": "run", "keep_closed": 0}
    assert [(await clerk().run("go", **options)).text for _ in range(2)] == ["ok", "ok"]
    assert len(model.requests) == 1


async def test_a_delegated_agents_on_spawn_cannot_wait_for_its_caller(autojump_clock):
    async def on_spawn(handle):
        with contextlib.suppress(HandleStateError):
            await rt.wait(handle.parent)

    async with runtime() as rt:
        boss = rt.spawn(rt.root, agent("boss", does="leads", team=[clerk(on_spawn=on_spawn)], model="boss"))
        assert (await rt.wait(rt.wake(boss, "go"), timeout_ms=1000)).status == "done"


async def test_calls_that_wait_for_tokens_stay_within_what_on_budget_adds(autojump_clock):
    billed, grants = [], [Budget(max_tokens=1000)]

    async def model(request):
        await trio.sleep(1)
        billed.append(1000)
        return {"content": "ok", "usage": {"total_tokens": 1000}}

    async with (
        AgentRuntime(in_process=model, on_budget=lambda event: grants.pop() if grants else None) as rt,
        rt.map(clerk(), ["go"] * 20, budget=Budget(max_tokens=2000)) as results,
    ):
        async for _ in results:
            pass
    assert results.limit == "maxTokens"
    assert sum(billed) == 3000
    assert rt.inspect(rt.root).estimated_tokens == 0  # no call was begun, and then cut off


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
