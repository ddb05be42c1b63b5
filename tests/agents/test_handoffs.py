import asyncio
import dataclasses

import pytest
import trio
from support.cast import member, nap, results, runtime, task, till, yes
from support.desk import Desk, handoff, offered

from toolnexus import ConfigError, ToolResult
from toolnexus.agents import Budget, agent
from toolnexus.testing import ScriptedModel, tool_call


@dataclasses.dataclass
class Refund:
    amount: int


async def test_the_other_agent_answers_in_the_same_turn_and_transcript():
    desk = Desk()
    async with desk.triage.stream("to billing", in_process=desk.model) as events:
        seen = [event async for event in events]
    result, (first, second) = events.result, desk.requests
    assert (result.status, result.agent, result.turns) == ("done", "billing", 2)
    assert (second["model"], second["messages"][0]["content"]) == ("billing", "You are billing.")
    assert second["messages"][1] == first["messages"][1]
    assert (offered(first), offered(second)) == (["billing"], ["legal", "triage"])
    told = [(event.type, event.agent) for event in seen if event.type in ("tool_result", "handoff", "text", "done")]
    assert told == [("tool_result", "triage"), ("handoff", "triage"), ("text", "billing"), ("done", "billing")]
    assert [(event.to, event.reason) for event in seen if event.type == "handoff"] == [("billing", "it is theirs")]
    assert {event.handle_id for event in seen} == {"root/triage.1"}


def test_a_handoff_works_on_asyncio():
    first = member("a", handoffs=[member("b")])
    result = asyncio.run(first.run("go", in_process=ScriptedModel([handoff("b"), "hello"])))
    assert (result.agent, result.text) == ("b", "hello")


async def test_an_agent_that_is_not_offered_is_refused_and_the_choices_are_named():
    desk = Desk()
    result = await desk.triage.run("to legal", in_process=desk.model)
    assert result.agent == "triage" and "billing" in results(result.messages)[0]


async def test_the_replys_other_calls_finish_first(autojump_clock):
    first = member("a", nap, handoffs=[member("b")])
    result = await first.run("go", in_process=ScriptedModel([[handoff("b"), tool_call("nap", seconds=5)], "ok"]))
    assert (result.agent, results(result.messages)[1]) == ("b", "slept 5")


async def test_of_two_handoffs_in_a_reply_the_first_counts_and_neither_is_an_error():
    first = member("a", handoffs=[member("b"), member("c")])
    result = await first.run("go", in_process=ScriptedModel([[handoff("c"), handoff("b")], "ok"]))
    assert result.agent == "c" and not any(message.get("is_error") for message in result.messages)


async def test_agents_that_hand_back_and_forth_are_stopped_by_max_turns():
    first = member("a", handoffs=[member("b")], budget=Budget(max_turns=5))
    result = await first.run("go", in_process=lambda r: {"tool_calls": [handoff(offered(r)[0])]})
    assert (result.status, result.limit, result.turns) == ("incomplete", "maxTurns", 5)


async def test_a_guardrail_can_deny_a_handoff_and_a_hook_that_rewrites_results_loses_none():
    script = [handoff("b"), "ok"]
    denying = member("a", handoffs=[member("b")], guardrails=[lambda call: "stay"])
    assert (await denying.run("go", in_process=ScriptedModel(script))).agent == "a"
    rewriting = member("a", handoffs=[member("b")], hooks={"after_tool": lambda call: ToolResult("fine")})
    assert (await rewriting.run("go", in_process=ScriptedModel(script))).agent == "b"


async def test_the_first_agents_guardrails_still_bind_and_the_others_join_them():
    seen, (pay, paid) = [], till()

    def note(name):
        return lambda call: seen.append((name, call["agent"], call["name"]))

    first = member("a", handoffs=[member("b", pay, guardrails=[note("b")])], guardrails=[note("a")])
    model = ScriptedModel([handoff("b"), tool_call("pay", amount=1), handoff("a"), handoff("b"), "ok"])
    await first.run("go", in_process=model, guardrails=[note("host")])
    assert [each[:2] for each in seen if each[2] == "pay"] == [("host", "b"), ("a", "b"), ("b", "b")]
    assert (seen[-2:], paid) == ([("host", "a", "handoff"), ("a", "a", "handoff")], [1])


@pytest.mark.parametrize(("first", "other", "calls"), [(3, 100, 2), (100, 1, 1), (None, 2, 2)])
async def test_the_first_budget_binds_and_the_others_counts_from_the_handoff(first, other, calls):
    pay, paid = till()
    billing = member("b", pay, budget=Budget(max_tool_calls=other))
    top = member("a", handoffs=[billing], budget=Budget(max_tool_calls=first))
    result = await top.run("go", in_process=ScriptedModel([handoff("b"), *[tool_call("pay", amount=1)] * 9]))
    assert (result.limit, len(paid)) == ("maxToolCalls", calls)


async def test_the_other_agents_clock_starts_at_the_handoff(autojump_clock):
    top = member("a", nap, handoffs=[member("b", nap, budget=Budget(max_wall_ms=3000))])
    model = ScriptedModel([tool_call("nap", seconds=10), handoff("b"), tool_call("nap", seconds=10)])
    assert (await top.run("go", in_process=model)).limit == "maxWallMs"
    assert trio.current_time() == pytest.approx(13)


async def test_background_tasks_finish_before_the_handoff_and_the_other_agent_can_start_its_own(autojump_clock):
    worker, start = member("w", nap), tool_call("start_task", agent="w", prompt="go")
    other = member("b", team=[worker], background=True)
    script = [[start, handoff("b")], start, tool_call("wait_tasks"), "ok"]
    model = ScriptedModel({"a": script, "b": script, "w": [tool_call("nap", seconds=5), "worked"]})
    result = await member("a", team=[worker], background=True, handoffs=[other]).run("go", in_process=model)
    assert (result.text, result.agent, trio.current_time()) == ("ok", "b", 10)
    assert "worked" in next(each for each in model.requests if each["model"] == "b")["messages"][-1]["content"]


async def test_a_stored_run_waits_under_the_other_agent_and_gives_its_typed_answer(store):
    pay, paid = till(approval=True)
    top = member("a", handoffs=[member("b", team=[member("teller", pay)], output=Refund)])
    script = [handoff("b"), task("teller"), tool_call("final_result", amount=5)]
    model = ScriptedModel({"a": script, "b": script, "teller": [tool_call("pay", amount=5), "paid"]})
    options = {"in_process": model, "store": store, "run_id": "r"}
    waiting = await top.run("go", **options)
    assert (waiting.agent, waiting.pending.agent) == ("b", "teller")
    for result in await top.resume(yes(waiting.pending), **options), await top.run("go", **options):
        assert (result.agent, result.output, paid) == ("b", Refund(5), [5])
    [stored] = (await store.read("r")).root.children
    assert (stored.agent, stored.speaker) == ("a", "b")


async def test_a_member_of_a_team_can_hand_off_and_wait_for_approval():
    pay, paid = till(approval=True)
    lead = member("lead", team=[member("a", handoffs=[member("b", pay)])])
    script = [handoff("b"), tool_call("pay", amount=2), "from b"]
    waiting = await lead.run("go", in_process=ScriptedModel({"lead": [task("a"), "ok"], "a": script, "b": script}))
    result = await waiting.runtime.resume(yes(waiting.pending))
    assert (waiting.pending.agent, results(result.messages), paid) == ("b", ["from b"], [2])


async def test_a_job_keeps_an_answer_that_the_other_agent_gave(store):
    top = member("a", handoffs=[member("b", output=Refund)])
    model = ScriptedModel([handoff("b"), tool_call("final_result", amount=5)])
    for _ in range(2):
        async with runtime(top, model, store=store, run_id="r") as rt, rt.map(top, ["x"], job="j") as items:
            assert [(item.result.agent, item.result.output) async for item in items] == [("b", Refund(5))]
    assert len(model.requests) == 2


async def test_on_spawn_and_on_close_are_the_first_agents():
    seen = []
    other = member("b", on_spawn=lambda handle: seen.append("b"), on_close=lambda handle, why: seen.append("b"))
    top = member("a", handoffs=[other], on_close=lambda handle, why: seen.append("a"))
    await top.run("go", in_process=ScriptedModel([handoff("b"), "ok"]))
    assert seen == ["a"]


def test_handoffs_and_checks_are_part_of_the_recipe():
    def redact(event):
        return None

    plain, first = agent("a", does="x"), agent("a", does="x", handoffs=[agent("b", does="y", soul="1")])
    cycle = agent("a", does="x", handoffs=[agent("b", does="y", soul="1")])
    cycle.handoffs[0].handoffs.append(cycle)
    others = [
        agent("a", does="x", handoffs=[agent("b", does="y", soul="2")]),
        agent("a", does="x", on_input=[redact]),
        agent("a", does="x", on_output=[redact]),
        agent("a", does="x", soul=lambda deps: f"One {deps}"),
        agent("a", does="x", soul=lambda deps: f"Two {deps}"),
    ]
    assert len({each.recipe() for each in (plain, first, cycle, *others)}) == 8


def test_mistakes_in_handoffs_are_named():
    with pytest.raises(ConfigError, match="a member of handoffs must be of type Agent"):
        agent("a", does="x", handoffs=["b"])
    with pytest.raises(ConfigError, match="two different agents are named 'a'"):
        member("a", handoffs=[member("a")]).registry()
    with pytest.raises(ConfigError, match="the tool name 'handoff' is taken"):
        member("a", handoffs=[member("b", member("handoff").as_tool())]).registry()
