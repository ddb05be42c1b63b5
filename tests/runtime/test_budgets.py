"""Budgets hold in flight and under fan-out, and every stop names its limit."""

import pytest
import trio
from support.cast import echo, hang, member, nap, results, roles, runtime, slow, task, till, yes

from toolnexus import ConfigError, define_tool
from toolnexus.agents import Budget, SpawnError
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

LOOP = [tool_call("nap", seconds=0)] * 99
A = member("a", nap)


def costs(tokens, **reply):
    return {"usage": {"total_tokens": tokens}, **reply}


@pytest.mark.parametrize("field", [{"max_tokens": -1}, {"max_turns": 1.5}, {"max_concurrent": 0}, {"max_depth": True}])
def test_a_cap_that_makes_no_sense_is_refused(field):
    with pytest.raises(ConfigError, match=next(iter(field))):
        Budget(**field)


async def test_max_turns_is_twenty_by_default_and_the_last_replys_tools_still_run():
    async with runtime(A, LOOP) as rt:
        result = await rt.wait(rt.wake(h := rt.spawn(rt.root, "a"), "go"))
        assert (result.status, result.limit, result.turns) == ("incomplete", "maxTurns", 20)
        assert results(h.messages) == ["slept 0"] * 20
        assert (await rt.wait(rt.wake(h))).turns == 40


async def test_the_tighter_of_two_budgets_wins_and_a_runtimes_max_turns_caps_each_agent():
    async with runtime(member("a", nap, budget=Budget(max_turns=40)), LOOP, budget=Budget(max_turns=30)) as rt:
        assert [(await rt.run("a", "", budget=b)).turns for b in (None, Budget(max_turns=2))] == [30, 2]


@pytest.mark.parametrize("cost", [40, 900, 5000])
async def test_two_hundred_children_overshoot_a_token_cap_by_one_call_at_most(cost, autojump_clock):
    cap = 50 * cost + 7
    model = ScriptedModel({"boss": [[task("w")] * 200], "w": [slow(1, costs(cost, content="ok"))]})
    boss = member("boss", team=[member("w")], budget=Budget(max_tokens=cap, max_concurrent=200))
    result = await boss.run("go", in_process=model, max_concurrent_turns=200)
    assert (result.status, result.limit, result.estimated_tokens) == ("incomplete", "maxTokens", 0)
    assert cap <= result.total_tokens == 15 + cost * (len(model.requests) - 1) <= cap + cost


async def test_calls_under_a_far_cap_run_together_from_the_first(autojump_clock):
    model = ScriptedModel({"boss": [[task("w")] * 20, "ok"], "w": [slow(1, "ok")]})
    await member("boss", team=[member("w")], budget=Budget(max_tokens=10**6)).run("go", in_process=model)
    assert trio.current_time() == 1


async def test_runs_that_share_no_cap_do_not_wait_for_each_others_first_reply(autojump_clock):
    async with runtime(A, [slow(1, "ok")]) as rt:
        await rt.wait_all([rt.wake(rt.spawn(rt.root, "a", budget=Budget(max_tokens=9999)), "go") for _ in range(3)])
    assert trio.current_time() == 1


async def test_a_final_answer_that_spends_the_budget_is_done_and_the_next_wake_keeps_its_prompt():
    model = ScriptedModel(["first", echo])
    async with runtime(A, model) as rt:
        h = rt.spawn(rt.root, "a", budget=Budget(max_tokens=10))
        assert (await rt.wait(rt.wake(h, "one"))).status == "done"
        stopped = await rt.wait(rt.wake(h, "two"))
        assert (stopped.status, stopped.limit, stopped.text, len(model.requests)) == ("incomplete", "maxTokens", "", 1)
        rt.extend(h, Budget(max_tokens=100, max_tool_calls=1))
        assert rt.inspect(h).budget == Budget(max_tokens=110)
        assert (await rt.wait(rt.wake(h))).text == "two"


async def test_a_spent_subtree_stops_and_the_rest_of_the_tree_goes_on(autojump_clock):
    script = {"a": [tool_call("nap", seconds=9), "ok"], "big": [slow(1, costs(9000, content="all of it"))]}
    async with runtime(A, script) as rt:
        capped = rt.spawn(rt.root, "a", budget=Budget(max_tokens=9000))
        handles = [capped, rt.spawn(capped, member("big")), rt.spawn(rt.root, "a")]
        stopped, spender, other = await rt.wait_all([rt.wake(h, "go") for h in handles])
        assert (stopped.limit, spender.status, other.status, capped.state) == ("maxTokens", "done", "done", "idle")
        assert roles(capped.messages) == ["user", "assistant", "tool"]


async def test_a_childs_own_cap_gives_its_caller_the_limit_and_the_last_text():
    step = {"content": "so far", "tool_calls": [tool_call("nap", seconds=0)]}
    boss = member("boss", team=[member("a", nap, budget=Budget(max_tokens=20))])
    result = await boss.run("go", in_process=ScriptedModel({"boss": [task("a"), echo], "a": [step, step]}))
    assert (result.status, result.text) == ("done", "[incomplete] stopped at the limit maxTokens. so far")


async def test_a_reply_with_no_usage_is_charged_an_estimate():
    model = ScriptedModel([{"usage": None, "content": "x" * 400, "tool_calls": LOOP[:1]}] * 9)
    result = await A.run("go", in_process=model, budget=Budget(max_tokens=300))
    assert (result.limit, result.total_tokens, result.turns) == ("maxTokens", 0, 2) and result.estimated_tokens >= 300


async def test_the_tool_call_cap_is_exact_and_admitted_calls_finish(autojump_clock):
    async with runtime(A, [[tool_call("nap", seconds=n) for n in range(1, 6)]]) as rt:
        result = await rt.wait(rt.wake(h := rt.spawn(rt.root, "a", budget=Budget(max_tool_calls=3)), "go"))
    assert (result.status, result.limit) == ("incomplete", "maxToolCalls")
    assert [text[:7] for text in results(h.messages)] == ["slept 1", "slept 2", "slept 3", "not run", "not run"]


async def test_the_tool_call_cap_counts_a_whole_fan_out_with_its_delegations():
    pay, paid = till()
    model = ScriptedModel({"boss": [[task("w")] * 10], "w": [[tool_call("pay", amount=1)] * 2] * 9})
    result = await member("boss", team=[member("w", pay)]).run("go", in_process=model, budget=Budget(max_tool_calls=35))
    assert (result.limit, len(paid)) == ("maxToolCalls", 25)


@pytest.mark.parametrize("step", [hang, tool_call("nap", seconds=99), task("w")])
async def test_time_stops_a_hung_model_tool_or_child(step, autojump_clock):
    top = member("a", nap, team=[member("w")], budget=Budget(max_wall_ms=1500))
    result = await top.run("go", in_process=ScriptedModel({"a": [step], "w": [hang]}))
    assert (result.status, result.limit, trio.current_time()) == ("incomplete", "maxWallMs", 1.5)


@pytest.mark.parametrize("inline", [True, False])
async def test_the_clock_stands_still_while_idle_or_awaiting_an_answer(inline, autojump_clock):
    async def person(request):
        await trio.sleep(100)
        return yes(request)

    boss = member("boss", team=[member("w", till(approval=True)[0])], budget=Budget(max_wall_ms=3000))
    script = {"boss": [task("w"), "ok", hang], "w": [slow(1, tool_call("pay", amount=1)), slow(1, "ok")]}
    async with runtime(boss, script, wait_for=person if inline else None) as rt:
        result = await rt.wait(rt.wake(h := rt.spawn(rt.root, "boss"), "go"))
        assert (result if inline else await rt.resume(await person(result.pending))).status == "done"
        await trio.sleep(100)
        assert ((await rt.wait(rt.wake(h, "more"))).limit, trio.current_time()) == ("maxWallMs", 203)


async def test_max_children_and_max_depth_refuse_a_spawn():
    async with runtime(A, []) as rt:
        parent = rt.spawn(rt.root, "a", budget=Budget(max_children=1))
        last = rt.spawn(parent, "a")
        for _ in range(3):
            last = rt.spawn(last, "a")
        shallow = rt.spawn(rt.spawn(rt.root, "a", budget=Budget(max_depth=2)), "a", budget=Budget(max_depth=9))
        for full, limit in (parent, "maxChildren"), (last, "maxDepth"), (shallow, "maxDepth"):
            with pytest.raises(SpawnError) as caught:
                rt.spawn(full, "a")
            assert caught.value.limit == limit


async def test_an_agent_that_delegates_to_itself_stops_at_five_levels():
    a = member("a")
    a.team.append(a)
    result = await a.run("go", in_process=ScriptedModel([task("a"), echo]))
    assert "maxDepth" in result.text and result.total_tokens == 5 * 30


async def test_thirty_two_children_run_at_once_by_default(autojump_clock):
    model = ScriptedModel({"boss": [[task("w")] * 65, "ok"], "w": [slow(1, "ok")]})
    await member("boss", team=[member("w")]).run("go", in_process=model)
    assert trio.current_time() == 3


@pytest.mark.parametrize(
    ("field", "size", "limit"),
    [
        ("max_tokens", 30, "maxTokens"),
        ("max_turns", 2, "maxTurns"),
        ("max_tool_calls", 2, "maxToolCalls"),
        ("max_wall_ms", 2500, "maxWallMs"),
    ],
)
async def test_on_budget_adds_while_the_subtree_waits_or_stops_it(field, size, limit, autojump_clock):
    asked, more = [], Budget(**{field: size})

    async def on_budget(event):
        asked.append(event)
        await trio.sleep(60)
        return more if len(asked) == 1 else None

    model = ScriptedModel([tool_call("nap", seconds=1)] * 99)
    result = await A.run("go", in_process=model, budget=more, on_budget=on_budget)
    assert result.limit == limit
    assert asked == [
        {"limit": limit, "handle_id": "root/a.1", "agent": "a", "spent": n, "cap": n} for n in (size, 2 * size)
    ]


async def test_a_budget_given_when_a_stored_run_goes_on_binds_that_agent(tmp_path):
    boss = member("boss", till(approval=True)[0], team=[A])
    script = {"boss": [tool_call("pay", amount=1), task("a"), "never"], "a": [*LOOP[:3], "ok"]}
    options = {"in_process": ScriptedModel(script), "store": SqliteStore(tmp_path / "runs.db"), "run_id": "r"}
    parked = await boss.run("go", **options)
    await boss.run("go", budget=Budget(max_tokens=9999), **options)
    result = await boss.resume(yes(parked.pending), budget=Budget(max_turns=2), **options)
    assert (result.limit, result.total_tokens) == ("maxTurns", 6 * 15)
    assert result.runtime.list()[0].budget == Budget(max_turns=2, max_tokens=9999)


async def test_the_clock_stops_at_an_interrupt_and_not_once_the_turn_has_unwound(autojump_clock):
    @define_tool
    async def stubborn() -> str:
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
        return ""

    async with runtime(member("a", stubborn), [tool_call("stubborn"), hang]) as rt:
        rt.wake(h := rt.spawn(rt.root, "a", budget=Budget(max_wall_ms=3000)), "go")
        await trio.sleep(1)
        rt.interrupt(h)
        assert ((await rt.wait(rt.wake(h, "again"))).limit, trio.current_time()) == ("maxWallMs", 12)


async def test_calls_that_wait_for_tokens_stay_within_what_on_budget_adds(autojump_clock):
    billed, grants = [], [Budget(max_tokens=1000)]

    async def model(request):
        await trio.sleep(1)
        billed.append(1000)
        return {"content": "ok", "usage": {"total_tokens": 1000}}

    async with (
        runtime(A, model, on_budget=lambda event: grants.pop() if grants else None) as rt,
        rt.map("a", ["go"] * 20, budget=Budget(max_tokens=2000)) as items,
    ):
        async for _ in items:
            pass
    assert items.limit == "maxTokens"
    assert sum(billed) == 3000
    assert rt.inspect(rt.root).estimated_tokens == 0  # no call was begun, and then cut off
