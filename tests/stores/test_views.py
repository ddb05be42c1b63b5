"""Reading a run without its code."""

import attrs
import pytest
import trio
from stores.kit import model
from stores.three_levels import team

from toolnexus import Answer, define_tool
from toolnexus.agents import AgentRuntime, Budget, agent


async def park(store):
    boss, generate = team(lambda *_: None)
    return await boss.run("go", in_process=generate, store=store, run_id="a")


def spans(handle):
    return sorted((span.tool or "", span.status or "") for span in handle.spans)


async def test_a_parked_tree_and_then_the_finished_one(store):
    result = await park(store)
    run = await store.read("a")
    boss, manager, clerk = run.handles
    assert (run.run_id, run.status, run.owned, run.root.total_tokens) == ("a", "pending", False, 30)
    assert (run.root.children, boss.children, manager.children) == ((boss,), (manager,), (clerk,))
    assert [(h.agent, h.kind, h.state, h.prompt, h.own_tokens, h.total_tokens) for h in run.handles] == [
        ("boss", "called", "suspended", "go", 10, 30),
        ("manager", "delegated", "suspended", "handle it", 10, 20),
        ("clerk", "delegated", "suspended", "pay Bob", 10, 10),
    ]
    assert (boss.requests, clerk.requests) == ((), (result.pending,))
    assert spans(clerk) == [("", "pending"), ("log", "done"), ("mail", "done")]
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        clerk.text = "changed"

    await result.runtime.resume(Answer(result.pending.id, True))
    run = await store.read("a")
    boss, _, clerk = run.handles
    assert (run.status, boss.state, boss.status) == ("done", "closed", "done")
    assert (boss.text, boss.turns) == ("boss finished", 3)
    roles = [message["role"] for message in clerk.messages]
    assert roles == ["system", "user", "assistant", "tool", "tool", "tool", "assistant"]
    assert spans(clerk) == [("", "done"), ("", "pending"), ("log", "done"), ("mail", "done"), ("pay", "done")]
    asked, *_, resumed, pay = clerk.spans
    assert asked.start <= asked.end <= resumed.start <= pay.start <= pay.end <= resumed.end <= run.updated + 0.001


async def test_work_under_way_has_no_end_and_an_interrupted_call_is_unknown(store):
    entered = trio.Event()

    @define_tool
    async def hang() -> str:
        """Never end."""
        entered.set()
        await trio.sleep_forever()

    clerk = agent("clerk", does="hangs", soul="clerk", uses={"tools": [hang]})
    async with AgentRuntime(in_process=model(clerk=[[("hang", {})]]), store=store, run_id="a") as rt:
        rt.wake(handle := rt.spawn(rt.root, clerk), "go")
        await entered.wait()
        run = await store.read("a")
        [stored] = run.handles
        assert (run.status, run.owned, stored.state, stored.status) == ("running", True, "running", None)
        assert [span.end for span in stored.spans] == [None, None]
        rt.interrupt(handle)
        await rt.wait(handle)
    [stored] = (await store.read("a")).handles
    assert (stored.state, spans(stored)) == ("idle", [("", "interrupted"), ("hang", "unknown")])


async def test_a_map_shows_its_job_its_items_and_their_limits(store):
    clerk = agent("clerk", does="loops", soul="clerk", budget=Budget(max_turns=1))
    async with (
        AgentRuntime(in_process=lambda _: {"tool_calls": [{"name": "nothing"}]}, store=store, run_id="a") as rt,
        rt.map(clerk, ["x", "y"], job="letters") as results,
    ):
        assert len([item async for item in results]) == 2
    job, *items = (await store.read("a")).handles
    assert (job.kind, job.key, job.total_tokens) == ("map", "letters", 0)
    assert job.estimated_tokens == sum(item.estimated_tokens for item in items) > 0
    assert [(item.key, item.prompt, item.limit) for item in items] == [(0, "x", "maxTurns"), (1, "y", "maxTurns")]
