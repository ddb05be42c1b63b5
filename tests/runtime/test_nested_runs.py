"""A run inside a tool, a hook, a guardrail or a `verify` counts against that one's agent."""

import asyncio
import functools
import queue
import threading
from decimal import Decimal

import pytest
import trio
from support.cast import hang, member, results, task, till

from toolnexus import create_in_process_client, create_toolkit, define_tool
from toolnexus.agents import AgentRuntime, Allowance, Budget, Completion, Verdict
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

DOLLAR = {"prompt_tokens": 900, "completion_tokens": 100, "cost": 1}
FREE = {"total_tokens": 1, "cost": 0}


class Office:
    """A lead whose tool runs a clerk. The clerk pays nine times, at a dollar for each model call."""

    def __init__(self, how="run", **options):
        self.pay, self.paid = till()
        self.model = ScriptedModel([*[tool_call("pay", amount=1)] * 9, "paid"], usage=DOLLAR)
        self.how, self.options = how, options

    async def clerk(self):
        clerk = member("clerk", self.pay)
        if self.how == "client":
            client = create_in_process_client(generate=self.model)
            return await client.run("go", await create_toolkit(extra_tools=[self.pay]), **self.options)
        if self.how == "stream":
            async with clerk.stream("go", in_process=self.model, **self.options) as events:
                async for _ in events:
                    pass
            return events.result
        return await clerk.run("go", in_process=self.model, **self.options)

    def tool(self):
        async def work() -> str:
            return (await self.clerk()).status

        def in_thread() -> str:
            return trio.run(work) if self.how == "sync on trio" else asyncio.run(work())

        return define_tool(in_thread if self.how.startswith("sync") else work, name="work")

    async def run(self, **options):
        model = ScriptedModel([tool_call("work"), "ok"], usage=FREE)
        return await member("lead", self.tool()).run("go", in_process=model, **options)


@pytest.fixture(params=["run", "stream", "client", "sync on trio", "sync on asyncio"])
def how(request):
    return request.param


@pytest.fixture(params=["trio", "asyncio"])
def run(request):
    def on_loop(office, **options):
        main = functools.partial(office.run, **options)
        return trio.run(main) if request.param == "trio" else asyncio.run(main())

    return on_loop


def test_its_spend_is_in_the_callers_result(run, how):
    result = run(Office(how))
    assert (result.status, result.cost_usd, result.total_tokens, result.own_tokens) == ("done", 10, 10_002, 2)


def test_the_callers_cap_stops_it(run, how):
    result = run(office := Office(how), budget=Budget(max_cost_usd=2))
    assert (result.limit, result.cost_usd, len(office.model.requests)) == ("maxCost", 2, 2)


def test_the_callers_guardrail_denies_its_calls_on_the_callers_loop(run, how):
    threads = set()

    async def no_paying(call):
        threads.add(threading.current_thread())
        return "no" if call["name"] == "pay" else None

    assert run(office := Office(how), guardrails=[no_paying]).status == "done"
    assert (office.paid, threads) == ([], {threading.current_thread()})


def test_a_detached_run_is_on_its_own(run, how):
    guardrails = [lambda call: "no" if call["name"] == "pay" else None]
    result = run(office := Office(how, detached=True), budget=Budget(max_cost_usd=2), guardrails=guardrails)
    assert (result.status, result.cost_usd, len(office.paid)) == ("done", 0, 9)


async def test_its_tool_calls_count(how):
    result = await (office := Office(how)).run(budget=Budget(max_tool_calls=4))
    assert (result.limit, len(office.paid)) == ("maxToolCalls", 3)


@pytest.mark.parametrize("how", ["run", "sync on trio"])
async def test_it_draws_on_the_callers_stored_allowance(how, tmp_path):
    store = SqliteStore(tmp_path / "runs.db")
    result = await Office(how).run(store=store, allowances=[Allowance("acme", max_cost_usd=3)])
    assert (result.limit, (await store.spent("acme")).cost_usd) == ("allowance", 3)


@pytest.mark.parametrize("stored", [False, True])
async def test_an_allowance_that_both_are_given_is_charged_once(stored, tmp_path):
    def options():
        store = SqliteStore(tmp_path / "runs.db") if stored else None
        return {"store": store, "allowances": [Allowance("acme", max_cost_usd=10.5)]}

    assert (await Office(**options()).run(**options())).status == "done"


async def test_a_stored_caller_remembers_what_it_spent(tmp_path):
    options = {"store": SqliteStore(tmp_path / "runs.db"), "run_id": "r", "budget": Budget(max_cost_usd=50)}
    await Office().run(**options)
    again = await Office().run(**options)
    assert (again.cost_usd, again.estimated_tokens) == (10, 0)


async def test_on_budget_of_the_caller_is_asked(how):
    result = await Office(how).run(budget=Budget(max_cost_usd=2), on_budget=lambda _: Budget(max_cost_usd=3))
    assert (result.status, result.cost_usd) == ("done", 10)


async def test_a_cap_reaches_through_two_levels():
    office = Office()

    @define_tool
    async def ask() -> str:
        return (await office.run()).status

    model = ScriptedModel([tool_call("ask"), "ok"], usage=FREE)
    result = await member("boss", ask).run("go", in_process=model, budget=Budget(max_cost_usd=2))
    assert (result.limit, result.cost_usd, len(office.model.requests)) == ("maxCost", 2, 2)


class Crowd:
    """A tool that starts fifty runs at once. Each takes a second and a cent."""

    calls = 0

    async def model(self, request):
        self.calls += 1
        await trio.sleep(1)
        return {"content": "ok", "usage": {"prompt_tokens": 10, "completion_tokens": 990, "cost": 0.01}}

    async def run(self, budget):
        @define_tool
        async def crowd() -> str:
            async with trio.open_nursery() as nursery:
                for _ in range(50):
                    nursery.start_soon(functools.partial(member("a").run, "go", in_process=self.model))
            return "ok"

        model = ScriptedModel([tool_call("crowd"), "ok"], usage=FREE)
        return await member("lead", crowd).run("go", in_process=model, budget=budget)


async def test_runs_in_parallel_share_the_callers_cap(autojump_clock):
    result = await (crowd := Crowd()).run(Budget(max_cost_usd=0.2))
    assert (result.limit, result.cost_usd, crowd.calls) == ("maxCost", Decimal("0.2"), 20)


async def test_runs_in_parallel_keep_to_the_callers_max_concurrent(autojump_clock):
    await Crowd().run(Budget(max_concurrent=10))
    assert trio.current_time() == 5


async def test_each_run_is_a_child_for_max_children(autojump_clock):
    await (crowd := Crowd()).run(Budget(max_children=3))
    assert crowd.calls <= 3


async def test_max_depth_ends_a_tool_that_runs_its_own_agent():
    model, seen = ScriptedModel([tool_call("again"), "ok"]), []

    @define_tool
    async def again() -> str:
        seen.append(result := await looper.run("go", in_process=model))
        return result.text

    looper = member("looper", again)
    await looper.run("go", in_process=model, budget=Budget(max_depth=3))
    assert len(seen) == 2 and "maxDepth" in results(seen[0].messages)[0]


async def test_a_run_in_an_abandoned_thread_stops_at_its_next_step():
    may_answer, ended, (pay, paid) = threading.Event(), queue.SimpleQueue(), till()
    token, scope = trio.lowlevel.current_trio_token(), trio.CancelScope()

    def model(request):
        token.run_sync_soon(scope.cancel)
        may_answer.wait(20)
        return {"tool_calls": [tool_call("pay", amount=1)]}

    @define_tool
    def work() -> None:
        ended.put(trio.run(functools.partial(member("clerk", pay).run, "go", in_process=model)))

    with scope:
        await member("lead", work).run("go", in_process=ScriptedModel([tool_call("work"), hang]))
    may_answer.set()
    result = await trio.to_thread.run_sync(ended.get, True, 20)
    assert (result.status, paid) == ("error", []) and "detached=True" in result.text


async def test_a_task_that_a_tool_left_behind_is_not_inside_it(nursery):
    office, go_on, done = Office(), trio.Event(), trio.Event()

    async def later():
        await go_on.wait()
        await office.clerk()
        done.set()

    @define_tool
    async def start() -> None:
        nursery.start_soon(later)

    await member("lead", start).run("go", in_process=ScriptedModel([tool_call("start"), "ok"]))
    go_on.set()
    await done.wait()
    assert len(office.paid) == 9


class Checked(Office):
    """A lead whose callback runs the clerk, the first time that it is called."""

    def __init__(self, callback, **options):
        super().__init__(**options)
        self.callback = callback

    async def run(self, **options):
        async def callback(event):
            if not self.model.requests:
                await self.clerk()
            return Verdict(True) if self.callback == "verify" else None

        fields = {
            "guardrail": {"guardrails": [callback]},
            "verify": {"completion": Completion(verify=callback, max_attempts=1)},
        }.get(self.callback, {"hooks": {self.callback: callback}})
        model = ScriptedModel([tool_call("look"), "ok"], usage=FREE)
        lead = member("lead", define_tool(lambda: "seen", name="look"), **fields)
        return await lead.run("go", in_process=model, **options)


CALLBACKS = ["before_llm", "after_llm", "before_tool", "after_tool", "guardrail", "verify"]


@pytest.mark.parametrize("callback", CALLBACKS)
def test_the_callers_cap_stops_a_run_in_a_callback(run, callback):
    result = run(office := Checked(callback), budget=Budget(max_cost_usd=2))
    assert (result.cost_usd, len(office.model.requests)) == (2, 2)


@pytest.mark.parametrize("callback", CALLBACKS)
async def test_a_run_in_a_callback_is_no_child_for_the_caps_on_children(callback):
    result = await Checked(callback).run(budget=Budget(max_depth=1))
    assert (result.status, result.cost_usd) == ("done", 10)


async def test_a_detached_run_in_a_callback_is_on_its_own():
    result = await Checked("guardrail", detached=True).run(budget=Budget(max_cost_usd=2))
    assert (result.status, result.cost_usd) == ("done", 0)


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_a_guardrails_own_run_is_checked_by_the_other_guardrails_only(in_a_child):
    (pay, paid), judged = till(), []
    model = ScriptedModel(
        {
            "lead": [task("clerk"), "ok"],
            "clerk": [tool_call("pay", amount=1), "ok"],
            "judge": [[tool_call("pay", amount=2), tool_call("pay", amount=900)], "fine"],
        }
    )

    async def ask_the_judge(call):
        if call["name"] == "pay":
            judged.append(call["args"]["amount"])
            await member("judge", pay).run("Is it fine?", in_process=model)

    def small_amounts(call):
        return "too much" if call["args"].get("amount", 0) > 100 else None

    clerk = member("clerk", pay)
    top = member("lead", team=[clerk]) if in_a_child else clerk
    await top.run("go", in_process=model, guardrails=[ask_the_judge, small_amounts])
    assert (judged, paid) == ([1], [2, 1])


async def test_a_run_in_on_budget_does_not_wait_under_the_cap_that_it_decides_on(autojump_clock):
    async def on_budget(event):
        await member("accountant").run("May it go on?", in_process=ScriptedModel(["yes"], usage=FREE))
        return Budget(max_cost_usd=5)

    pay, _ = till()
    model = ScriptedModel({"lead": [task("clerk"), "ok"], "clerk": [tool_call("pay", amount=1), "ok"]}, usage=DOLLAR)
    lead = member("lead", team=[member("clerk", pay)])
    with trio.fail_after(60):
        result = await lead.run("go", in_process=model, budget=Budget(max_cost_usd=2), on_budget=on_budget)
    assert result.status == "done"


@pytest.mark.parametrize(("detached", "calls", "tokens"), [(False, 2, 3000), (True, 10, 2000)])
async def test_a_runtime_that_a_tool_makes_spends_its_callers_budget(detached, calls, tokens):
    asked, usage = [], {"prompt_tokens": 990, "completion_tokens": 10}

    def inner(request):
        asked.append(request)
        return {"content": "ok", "usage": usage}

    def outer(request):
        reply = {"content": "ok"} if len(request["messages"]) > 1 else {"tool_calls": [tool_call("fan_out")]}
        return reply | {"usage": usage}

    @define_tool
    async def fan_out() -> None:
        runtime = AgentRuntime(in_process=inner, detached=detached)
        async with runtime as rt, rt.map(member("reader"), ["go"] * 10, concurrency=1) as items:
            assert [item async for item in items]

    result = await member("lead", fan_out).run("go", in_process=outer, budget=Budget(max_tokens=3000))
    assert (len(asked), result.total_tokens) == (calls, tokens)


async def test_a_runtime_that_a_tool_makes_obeys_its_callers_guardrails():
    paid = []
    clerk = member("clerk", define_tool(lambda: paid.append(1), name="pay"))

    @define_tool
    async def delegate() -> str:
        async with AgentRuntime(in_process=ScriptedModel([tool_call("pay"), "could not"])) as rt:
            return (await rt.run(clerk, "pay")).text

    model, guardrails = ScriptedModel([tool_call("delegate"), "ok"]), [lambda e: "no" if e["name"] == "pay" else None]
    result = await member("lead", delegate).run("go", in_process=model, guardrails=guardrails)
    assert (paid, result.messages[-2]["content"]) == ([], "could not")
