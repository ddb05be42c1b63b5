import contextlib
import decimal
import json
import sqlite3
from decimal import Decimal

import pytest
import trio
from support.cast import echo, member, runtime, task, till, yes

from toolnexus import ConfigError
from toolnexus.agents import AgentRuntime, Allowance, Budget, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

CENT = Decimal("0.01")


class Till:
    """A model that takes a second and a cent for each call. A lead hands out `children` tasks."""

    def __init__(self, children=0, cost=0.01, output=5):
        self.children, self.cost, self.output = children, cost, output
        self.calls = self.in_flight = self.most_at_once = 0

    async def model(self, request):
        self.calls += 1
        self.in_flight += 1
        self.most_at_once = max(self.most_at_once, self.in_flight)
        try:
            await trio.sleep(1)
        finally:
            self.in_flight -= 1
        usage = {"prompt_tokens": 10, "completion_tokens": self.output, "cost": self.cost}
        if request["model"] == "lead" and len(request["messages"]) == 1:
            return {"tool_calls": [task("reader")] * self.children, "usage": usage}
        return {"content": "ok", "usage": usage}


def team():
    return member("lead", team=[member("reader")], budget=Budget(max_concurrent=1000))


@pytest.mark.parametrize("cap", [0.005, 0.1, 2.505])
@pytest.mark.parametrize("output", [5, 990])
async def test_a_thousand_children_under_a_dollar_cap_overshoot_by_one_call_at_most(autojump_clock, cap, output):
    till = Till(1000, output=output)
    result = await team().run("go", in_process=till.model, budget=Budget(max_cost_usd=cap), max_concurrent_turns=1000)
    assert (result.status, result.limit, result.cost_usd) == ("incomplete", "maxCost", till.calls * CENT)
    assert Decimal(str(cap)) <= result.cost_usd < Decimal(str(cap)) + CENT
    assert till.most_at_once > 20 or cap < 1


async def test_sums_are_exact_whatever_the_hosts_decimal_context(autojump_clock):
    with decimal.localcontext(prec=2):
        result = await team().run("go", in_process=Till(29, 0.00101).model, budget=Budget(max_cost_usd=1))
    assert (result.status, result.cost_usd) == ("done", Decimal("0.03131"))
    assert (result.usage.input_tokens, result.usage.output_tokens) == (310, 155)


async def test_the_tighter_of_tokens_and_dollars_stops_the_run(autojump_clock):
    for budget, limit in [
        (Budget(max_tokens=45, max_cost_usd=1), "maxTokens"),
        (Budget(max_tokens=10_000, max_cost_usd=0.03), "maxCost"),
    ]:
        result = await team().run("go", in_process=Till(50).model, budget=budget)
        assert (result.limit, result.total_tokens, result.cost_usd) == (limit, 45, 3 * CENT)


async def test_on_budget_can_add_dollars(autojump_clock):
    asked = []

    def on_budget(event):
        asked.append((event["limit"], event["spent"], event["cap"]))
        return Budget(max_cost_usd=1)

    result = await team().run("go", in_process=Till(5).model, budget=Budget(max_cost_usd=0.02), on_budget=on_budget)
    assert (result.status, asked) == ("done", [("maxCost", 2 * CENT, 2 * CENT)])


async def test_one_call_with_no_price_leaves_the_cost_unknown():
    priced = {"tool_calls": [task("reader")], "usage": {"total_tokens": 1, "cost": 1}}
    model = ScriptedModel(
        {"lead": [priced, {"content": "ok", "usage": {"total_tokens": 1, "cost": 1}}], "reader": ["ok"]}
    )
    assert (await team().run("go", in_process=model)).cost_usd is None


async def test_a_dollar_cap_on_a_model_with_no_price_fails_at_its_first_call():
    model = ScriptedModel([tool_call("nothing"), "ok"])
    result = await member("a").run("go", in_process=model, budget=Budget(max_cost_usd=1))
    assert isinstance(result.error, ConfigError) and "no price" in result.text and len(model.requests) == 1


async def test_a_reply_that_tells_only_its_cost_still_counts_against_a_token_cap():
    def model(request):
        return {"tool_calls": [tool_call("nothing")], "usage": {"cost": 0.01}}

    result = await member("a").run("x" * 400, in_process=model, budget=Budget(max_tokens=150))
    assert (result.limit, result.cost_usd) == ("maxTokens", 2 * CENT)


@pytest.mark.parametrize("cap", [-1, float("nan"), float("inf"), "5", True])
def test_a_cap_that_is_no_amount_is_refused(cap):
    with pytest.raises(ConfigError, match=r"Budget\.max_cost_usd"):
        Budget(max_cost_usd=cap)
    with pytest.raises(ConfigError, match=r"Allowance\.max_cost_usd"):
        Allowance("a", max_cost_usd=cap)


@pytest.mark.parametrize("caps", [{"max_cost_usd": 0.505}, {"max_tokens": 50_500}], ids=["dollars", "tokens"])
async def test_two_hundred_runs_share_an_allowance(autojump_clock, caps):
    till, tenant, results = Till(output=990), Allowance("acme", **caps), []

    async def run():
        results.append(await member("a").run("go", in_process=till.model, allowances=[tenant]))

    async with trio.open_nursery() as nursery:
        for _ in range(200):
            nursery.start_soon(run)
    assert (till.calls, tenant.cost_usd, tenant.tokens) == (51, 51 * CENT, 51_000)
    stopped = [result for result in results if result.status != "done"]
    assert len(stopped) == 149 and {(each.status, each.limit) for each in stopped} == {("incomplete", "allowance")}
    assert "acme" in stopped[0].text
    assert till.most_at_once > 3


async def test_a_fee_for_each_call_does_not_make_runs_under_an_allowance_take_turns(autojump_clock):
    till, tenant = Till(200), Allowance("acme", max_cost_usd=0.505)
    await team().run("go", in_process=till.model, allowances=[tenant])
    assert tenant.cost_usd == 51 * CENT and till.most_at_once > 3


async def test_a_cap_holds_if_what_looked_like_a_fee_is_the_price_of_tokens(autojump_clock):
    bills = []

    async def model(request):
        output = min(8000, request["max_output_tokens"]) if bills else 5
        bills.append(cost := (10 + 5 * output) * CENT / 35)
        await trio.sleep(1)
        return {"content": "ok", "usage": {"prompt_tokens": 10, "completion_tokens": output, "cost": cost}}

    cap = Budget(max_cost_usd=20)
    async with AgentRuntime(in_process=model, budget=cap) as rt, rt.map(member("a"), ["go"] * 100) as results:
        assert [each async for each in results]
    assert 15 < sum(bills) < 20.4


async def test_every_way_to_run_draws_on_an_allowance(autojump_clock):
    till, tenant, a = Till(2), Allowance("acme", max_cost_usd=1), member("a")
    async with AgentRuntime(registry=a.registry(), in_process=till.model, allowances=[tenant]) as rt:
        await rt.run(a, "go", allowances=[tenant])
    async with runtime(a, till.model) as rt:
        await rt.run(team(), "go", allowances=[tenant])
        async with rt.map(a, ["1", "2"], allowances=[tenant]) as items:
            assert len([item async for item in items]) == 2
        await rt.run(a, "free")
    async with open_conversations(a, in_process=till.model) as chats:
        await chats.send("k", "go", allowances=[tenant])
        await chats.send("k", "free")
    assert (tenant.cost_usd, till.calls) == (8 * CENT, 10)


async def test_a_spent_allowance_ends_a_map(autojump_clock):
    till, tenant, a = Till(), Allowance("acme", max_cost_usd=0.05), member("a")
    async with runtime(a, till.model) as rt, rt.map(a, map(str, range(10_000)), allowances=[tenant]) as items:
        statuses = [item.result.status async for item in items]
    assert statuses.count("done") == till.calls == 5 and len(statuses) < 100


async def test_a_cancelled_call_gives_its_reservation_back(autojump_clock):
    till, tenant = Till(), Allowance("acme", max_tokens=10_000)
    with trio.move_on_after(0.5):
        await member("a").run("go", in_process=till.model, allowances=[tenant])
    with trio.fail_after(2):
        assert (await member("a").run("go", in_process=till.model, allowances=[tenant])).status == "done"


@pytest.mark.parametrize("how", ["cap", "allowance"])
async def test_a_model_with_no_price_is_asked_once_in_a_whole_map(how):
    model, a = ScriptedModel(["ok"]), member("a")
    caps = {"budget": Budget(max_cost_usd=1)} if how == "cap" else {"allowances": [Allowance("t", max_cost_usd=1)]}
    async with runtime(a, model) as rt, rt.map(a, ["go"] * 50, **caps) as items:
        assert {type(item.result.error) async for item in items} == {ConfigError}
    assert len(model.requests) == 1


@pytest.mark.parametrize("given_to", ["the runtime", "the run"])
async def test_a_stored_run_stays_under_its_allowance_when_another_process_answers(tmp_path, given_to):
    usage = {"total_tokens": 1, "cost": 0.01}
    steps = [tool_call("pay", amount=1), *[tool_call("nothing")] * 10]
    a, store = member("a", till(approval=True)[0]), SqliteStore(tmp_path / "db")
    script, caps = (
        [{"tool_calls": [step], "usage": usage} for step in steps],
        {"allowances": [Allowance("é\ud800", max_cost_usd=0.03)]},
    )
    async with runtime(a, script, store=store, run_id="r", **(caps if given_to == "the runtime" else {})) as rt:
        request = (await rt.run(a, "go", **(caps if given_to == "the run" else {}))).pending
    async with runtime(a, script, store=store, run_id="r") as rt:
        assert (await rt.resume(yes(request))).limit == "allowance"
    assert (await store.spent("é\ud800")).cost_usd == 3 * CENT


async def test_what_one_tenants_calls_cost_says_nothing_of_anothers(autojump_clock):
    await member("a").run("go", in_process=Till(cost=0.0001).model, allowances=[Allowance("cheap", max_cost_usd=1)])
    dear, tenant = Till(cost=0.5), Allowance("dear", max_cost_usd=1)
    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(lambda: member("a").run("go", in_process=dear.model, allowances=[tenant]))
    assert tenant.cost_usd == 1


async def test_a_childs_own_allowance_does_not_stop_its_parent():
    child = member("child").as_tool(allowances=[Allowance("small", max_tokens=0)])
    model = ScriptedModel({"lead": [tool_call("child", prompt="go"), echo]})
    result = await member("lead", child).run("go", in_process=model)
    assert result.status == "done" and "'small' is spent" in result.text


async def test_a_metric_with_a_cost_is_still_json(autojump_clock):
    lines = []
    await member("a").run("go", in_process=Till().model, on_metric=lambda metric: lines.append(json.dumps(metric)))
    assert [json.loads(line)["cost_usd"] for line in lines] == [0.01, 0.01]


async def test_allowances_of_one_name_are_one_without_a_store(autojump_clock):
    till, given = Till(), [Allowance("ann", max_cost_usd=0.03) for _ in range(10)]
    async with open_conversations(member("a"), in_process=till.model) as chats:
        for number, allowance in enumerate(given):
            await chats.send(str(number), "go", allowances=[allowance])
    assert (till.calls, {each.cost_usd for each in given}) == (3, {3 * CENT})


async def test_what_an_allowance_spent_elsewhere_counts_when_it_meets_its_namesake(autojump_clock):
    till, first, second = Till(), Allowance("ann", max_cost_usd=1), Allowance("ann", max_cost_usd=1)
    await member("a").run("go", in_process=till.model, allowances=[second])
    assert first.cost_usd == 0
    await member("a").run("go", in_process=till.model, allowances=[first, second])
    assert first.cost_usd == second.cost_usd == 2 * CENT


async def test_users_with_allowances_under_a_tenants_run_in_parallel(autojump_clock):
    till, tenant = Till(output=990), Allowance("acme", max_cost_usd=50)

    async def run(user):
        await member("a").run("go", in_process=till.model, allowances=[tenant, Allowance(user, max_cost_usd=10)])

    await run("first")
    async with trio.open_nursery() as nursery:
        for user in "abcdefghij":
            nursery.start_soon(run, user)
    assert till.most_at_once == 10


@pytest.mark.parametrize(("cap", "charged"), [(50, Decimal("0.076815")), (0.1, Decimal("0.05"))])
async def test_a_killed_call_of_unknown_price_is_charged_dollars(tmp_path, cap, charged):
    async def model(request):  # a copy of the store is what a kill now would leave
        with contextlib.closing(sqlite3.connect(tmp_path / "live.db")) as live:
            live.execute("VACUUM INTO ?", [str(tmp_path / "killed.db")])
        return {"content": "ok", "usage": {"total_tokens": 1, "cost": 0}}

    caps = {"budget": Budget(max_cost_usd=cap), "allowances": [Allowance("acme", max_cost_usd=cap)]}
    await member("a").run("go", in_process=model, store=SqliteStore(tmp_path / "live.db"), run_id="r", **caps)
    store, free = SqliteStore(tmp_path / "killed.db"), ScriptedModel(["ok"], usage={"total_tokens": 1, "cost": 0})
    assert (await member("a").run("go", in_process=free, store=store, run_id="r", **caps)).status == "done"
    assert (await store.read("r")).root.estimated_usd == pytest.approx(charged, rel=Decimal("0.01"))
    assert (await store.spent("acme")).cost_usd == pytest.approx(charged, rel=Decimal("0.01"))


async def test_a_stored_run_is_charged_for_a_call_in_flight_at_a_kill(tmp_path):
    async def model(request):  # a copy of the store is what a kill now would leave
        with contextlib.closing(sqlite3.connect(tmp_path / "live.db")) as live:
            live.execute("VACUUM INTO ?", [str(tmp_path / "killed.db")])
        return {"content": "ok", "usage": {"total_tokens": 1}}

    def run(name, model):
        store, budget = SqliteStore(tmp_path / name), Budget(max_tokens=9000)
        return member("a").run("x" * 8000, in_process=model, store=store, run_id="r", budget=budget)

    assert (await run("live.db", model)).estimated_tokens == 0
    for _ in range(2):  # the second time, it is only read
        result = await run("killed.db", ScriptedModel(["ok"]))
        assert (result.status, result.estimated_tokens // 1000) == ("done", 3)
