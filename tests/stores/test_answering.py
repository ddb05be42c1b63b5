"""`Agent.resume` answers a request of any stored run, by the rules of the run's kind."""

import time

import pytest
import trio
from support.cast import member, till, yes

from toolnexus import Answer, ConfigError, ToolContext, UnknownRequest, define_tool, pending
from toolnexus._conversations._storage import new_root
from toolnexus._journal._codec import replay_all
from toolnexus._journal._old_formats import kind_of
from toolnexus.agents import AgentRuntime, Allowance, Budget, Flow, HandleStateError, open_conversations, workflow
from toolnexus.stores import RunLocked, SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

PAY = tool_call("pay", amount=1)


@pytest.fixture
async def store(tmp_path):
    async with SqliteStore(tmp_path / "runs.db") as store:
        yield store


def stored(store, *steps):
    return {"store": store, "run_id": "k", "in_process": ScriptedModel([*steps, "ok"])}


def chats_of(clerk, options, work=False):
    return open_conversations(clerk, store=options["store"], in_process=options["in_process"], work=work)


async def by_run(clerk, options):
    return await clerk.run("go", **options)


async def by_runtime_call(clerk, options):
    async with AgentRuntime(registry=clerk.registry(), **options) as rt:
        return await rt.run(clerk, "go")


async def by_handle(clerk, options):
    async with AgentRuntime(registry=clerk.registry(), **options) as rt:
        return await rt.wait(rt.wake(rt.spawn(rt.root, clerk), "go"))


async def by_job(clerk, options):
    async with AgentRuntime(registry=clerk.registry(), **options) as rt, rt.map(clerk, ["go"], job="j") as results:
        return (await anext(results)).result


async def by_message(clerk, options, **given):
    async with chats_of(clerk, options) as chats:
        return await chats.send("k", "go", message_id="m", **given)


KINDS = {
    by_run: "call",
    by_runtime_call: "runtime",
    by_handle: "runtime",
    by_job: "runtime",
    by_message: "conversation",
}


async def replayed(store):
    await replay_all("k", root := new_root(), await store._records("k"))
    return root


@pytest.mark.parametrize("start", KINDS)
async def test_a_run_records_its_kind(store, start):
    await start(member("clerk"), stored(store))
    assert (await replayed(store)).run.kind == KINDS[start]


@pytest.mark.parametrize("start", [by_run, by_handle, by_job, by_message])
async def test_the_kind_of_a_run_that_recorded_none_is_worked_out(store, start):
    await start(member("clerk"), stored(store))
    root = await replayed(store)
    root.run.kind = None
    assert kind_of(root) == KINDS[start]


async def test_a_message_makes_a_conversation_of_a_runtimes_only_agent(store):
    await by_handle(clerk := member("clerk"), options := stored(store, "first"))
    await by_message(clerk, options)
    assert (await replayed(store)).run.kind == "conversation"


@pytest.mark.parametrize("start", KINDS)
async def test_an_answer_runs_its_call_once(store, start):
    pay, paid = till(approval=True)
    clerk, options = member("clerk", pay), stored(store, PAY, PAY)
    first = await start(clerk, options)
    second = await clerk.resume(yes(first.pending), **options)
    with pytest.raises(UnknownRequest):
        await clerk.resume(yes(first.pending), **options)
    assert paid == [1]
    assert (await second.runtime.resume(yes(second.pending))).text == "ok"
    assert paid == [1, 1]


@pytest.mark.parametrize("start", KINDS)
async def test_an_answer_can_be_streamed(store, start):
    clerk, options = member("clerk", till(approval=True)[0]), stored(store, PAY)
    async with clerk.stream_resume(yes((await start(clerk, options)).pending), **options) as events:
        types = [event.type async for event in events]
    assert (types.count("tool_result"), types.count("done"), types[-1], events.result.text) == (1, 1, "done", "ok")


@pytest.mark.parametrize("start", KINDS)
async def test_a_streamed_answer_that_is_refused_causes_no_event(store, start):
    clerk, options, seen = member("clerk", till(approval=True)[0]), stored(store, PAY), []
    request = (await start(clerk, options)).pending
    for answer, error in (Answer("other", True), UnknownRequest), (Answer(request.id, True, args={}), ConfigError):
        with pytest.raises(error):
            async with clerk.stream_resume(answer, **options) as events:
                seen.append(await anext(events))
    assert seen == []


@pytest.mark.parametrize("start", KINDS)
async def test_the_budget_of_an_answer_tightens_the_agents_caps(store, start):
    clerk, options = member("clerk", till(approval=True)[0]), stored(store, PAY)
    result = await clerk.resume(yes((await start(clerk, options)).pending), budget=Budget(max_turns=1), **options)
    assert result.limit == "maxTurns"


@pytest.mark.parametrize("start", [by_run, by_handle, by_message])
async def test_a_workflow_is_answered_like_any_agent(store, start):
    @workflow
    async def clerk(flow: Flow, text: str) -> str:
        """Asks."""
        return (await flow.ask("Which?")).data

    request = (await start(clerk, options := stored(store))).pending
    with pytest.raises(UnknownRequest):
        async with clerk.stream_resume(Answer("other", True), **options) as events:
            pytest.fail(f"a refused answer caused {await anext(events)}")
    async with clerk.stream_resume(Answer(request.id, True, "teal"), **options) as events:
        assert [event async for event in events][-1].result.text == "teal"


async def test_an_answer_waits_for_a_conversation_that_is_busy(store, monkeypatch):
    async def take_then_free(*args):
        try:
            return await take(*args)
        finally:
            await other_owner.aclose()

    clerk, options = member("clerk", till(approval=True)[0]), stored(store, PAY)
    request = (await by_message(clerk, options)).pending
    take, other_owner = store._take, await store.open("k")
    monkeypatch.setattr(store, "_take", take_then_free)
    assert (await clerk.resume(yes(request), **options)).text == "ok"


async def test_an_answer_does_not_wait_for_another_kind_of_run(store):
    clerk, options = member("clerk", till(approval=True)[0]), stored(store, PAY)
    request = (await by_handle(clerk, options)).pending
    async with AgentRuntime(registry=clerk.registry(), **options):
        with pytest.raises(RunLocked), trio.fail_after(20):
            await clerk.resume(yes(request), **options)


async def test_an_answer_gives_a_message_its_result(store):
    clerk, options = member("clerk", till(approval=True)[0]), stored(store, PAY)
    await clerk.resume(yes((await by_message(clerk, options)).pending), **options)
    async with chats_of(clerk, options) as chats:
        assert (await chats.result("k", "m")).text == "ok"


async def test_an_answer_needs_the_deps_that_its_message_had(store):
    @define_tool(approval=True)
    async def whose(ctx: ToolContext) -> str:
        seen.append(ctx.deps)
        return "noted"

    clerk, options, seen = member("clerk", whose), stored(store, tool_call("whose")), []
    request = (await by_message(clerk, options, deps="ann")).pending
    with pytest.raises(HandleStateError, match="pass deps= again"):
        await clerk.resume(yes(request), **options)
    await clerk.resume(yes(request), deps="ann", **options)
    assert seen == ["ann"]


async def test_an_answer_draws_on_the_allowances_of_its_message(store):
    clerk, options = member("clerk", till(approval=True)[0]), stored(store, PAY)
    first = await by_message(clerk, options, allowances=[Allowance("ann", max_tokens=10**6)])
    last = await clerk.resume(yes(first.pending), **options)
    assert (await store.spent("ann")).tokens == last.total_tokens > first.total_tokens


async def test_a_request_that_follows_an_answer_expires_with_no_caller(store):
    @define_tool
    async def offer():
        return pending(expires_at=time.time() + 0.5)

    def end(request):
        ended.set()
        return "over"

    clerk, ended = member("clerk", till(approval=True)[0], offer), trio.Event()
    options = stored(store, PAY, tool_call("offer"), end)
    await clerk.resume(yes((await by_message(clerk, options)).pending), **options)
    async with chats_of(clerk, options, work=True):
        with trio.fail_after(20):
            await ended.wait()


async def test_an_answer_from_inside_a_tool_counts_against_the_tools_agent(store):
    @define_tool
    async def approve() -> str:
        return (await clerk.resume(yes(request), **options)).text

    clerk = member("clerk", till(approval=True)[0])
    options = stored(store, PAY, {"content": "paid", "usage": {"total_tokens": 1000}})
    request = (await by_message(clerk, options)).pending
    result = await member("boss", approve).run("go", in_process=ScriptedModel([tool_call("approve"), "ok"]))
    assert result.total_tokens - result.own_tokens == 1000


async def test_a_run_refuses_the_key_of_a_conversation(store):
    await by_message(clerk := member("clerk"), options := stored(store))
    with pytest.raises(ConfigError, match="'k' is a conversation"):
        await clerk.run("go", **options)


@pytest.mark.parametrize("by_a_replica", [False, True])
async def test_the_allowance_of_all_conversations_counts_each_call_once_whoever_answers(store, by_a_replica):
    pay = define_tool(lambda: "paid", name="pay", description="Pays.", approval=True)
    clerk = member("clerk", pay)
    options = {"store": store, "in_process": ScriptedModel([tool_call("pay"), "Paid."])}
    async with open_conversations(clerk, allowances=[Allowance("all", max_tokens=10**6)], **options) as chats:
        yes = Answer((await chats.send("k", "go")).pending.id, True)
        await (chats.resume("k", yes) if by_a_replica else clerk.resume(yes, run_id="k", **options))
    assert (await store.spent("all")).tokens == 30
