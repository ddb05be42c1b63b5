import asyncio
import base64
import contextlib
import dataclasses
import functools
import json
import socket
import subprocess
import sys
from decimal import Decimal

import pytest
import trio
from support.cast import echo
from support.temporal_kit import servers_fixture, until  # noqa: F401
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from toolnexus import (
    Answer,
    ConfigError,
    Document,
    Image,
    ProviderError,
    ToolContext,
    ToolnexusError,
    UnknownRequest,
    define_tool,
)
from toolnexus.agents import AgentRuntime, Allowance, Budget, TokenUsage, agent
from toolnexus.integrations.temporal import _workflows, open_cluster
from toolnexus.integrations.temporal._map import plan_for
from toolnexus.integrations.temporal._payloads import BatchReport, Progress
from toolnexus.integrations.temporal._workflows import MapWorkflow, RunWorkflow
from toolnexus.stores import PostgresStore, SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

pytestmark = pytest.mark.slow

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes([0, 0, 0, 9] * 2) + bytes(100)
WORKFLOWS = [RunWorkflow, MapWorkflow]


class Desk:
    """The tools' deps: what they did, and a gate that `hold` waits at."""

    def __init__(self):
        self.done, self.holding, self.gate = [], 0, trio.Event()

    async def holds(self, count):
        return self.holding == count


@define_tool
async def stamp(ctx: ToolContext) -> str:
    """Stamp the form."""
    ctx.deps.done.append(ctx.call_id)
    return "stamped"


@define_tool(approval=True)
async def pay(ctx: ToolContext) -> str:
    """Pay."""
    ctx.deps.done.append("paid")
    return "paid"


@define_tool
async def hold(ctx: ToolContext) -> str:
    """Wait at the gate."""
    ctx.deps.holding += 1
    try:
        await ctx.deps.gate.wait()
    finally:
        ctx.deps.holding -= 1
    return "let through"


clerk = agent("clerk", does="works", model="clerk", uses={"tools": [stamp, pay, hold]})
STAMP, PAY, HOLD = tool_call("stamp"), tool_call("pay"), tool_call("hold")


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def store(servers):
    async with PostgresStore(servers.store_url) as store:
        yield store


@pytest.fixture
async def cluster(servers, store):
    with trio.fail_after(180):
        async with open_cluster(servers.address, store=store, task_queue=servers.task_queue) as cluster:
            yield cluster


@pytest.fixture
def working(servers, store, desk):
    @contextlib.asynccontextmanager
    async def working(script, who=clerk, *, workers=1, **options):
        model = ScriptedModel(script)
        options = {"in_process": model, "deps": desk, "grace_ms": 0, **options}

        async def work(task_status):
            async with open_cluster(servers.address, store=store, task_queue=servers.task_queue) as cluster:
                await cluster.serve(who, task_status=task_status, **options)

        async with trio.open_nursery() as nursery:
            for _ in range(workers):
                await nursery.start(work)
            yield model
            nursery.cancel_scope.cancel()

    return working


async def collect(job):
    async with job as results:
        items = [item async for item in results]
    assert len({item.index for item in items}) == len(items)
    return {item.index: item.result for item in items}, results.limit


async def replay(histories):
    """Raises if the workflows' code would not do the same again."""
    for history in histories:
        await trio.to_thread.run_sync(
            lambda history=history: asyncio.run(Replayer(workflows=WORKFLOWS).replay_workflow(history))
        )


async def test_a_run_happens_once_on_a_worker_and_gives_a_typed_result(cluster, working):
    @dataclasses.dataclass
    class Sum:
        value: int

    calls = []
    adder = agent(
        "adder",
        does="adds",
        output=Sum,
        on_spawn=lambda _: calls.append("spawn"),
        on_close=lambda *_: calls.append("close"),
    )
    await cluster.start(adder, "1 + 2", run_id="sum")
    assert calls == []
    async with working([tool_call("final_result", value=3)], adder) as model:
        results = [await cluster.result(adder, "sum"), await cluster.run(adder, "1 + 2", run_id="sum")]
    assert [(result.status, result.output, result.total_tokens) for result in results] == [("done", Sum(3), 15)] * 2
    assert (len(model.requests), calls) == (1, ["spawn", "close"])
    with pytest.raises(ConfigError, match="another agent or prompt"):
        await cluster.start(adder, "2 + 2", run_id="sum")


async def test_a_parked_tree_holds_no_worker_and_an_answer_wakes_it(servers, cluster, working, desk):
    boss = agent("boss", does="leads", model="boss", team=[clerk])
    script = {"boss": [tool_call("task", agent="clerk", prompt="Pay."), echo], "clerk": [[PAY, PAY], echo]}
    async with working(script, boss, concurrency=1) as model:
        # The worker's one place is free for the second run.
        parked, _ = [await cluster.run(boss, "Go.", run_id=name) for name in "ab"]
        assert [request.tool for request in parked.requests] == ["pay", "pay"]
        first, second = (Answer(request.id, True) for request in parked.requests)
        await cluster.answer(boss, first, run_id="a")
        assert (await cluster.result(boss, "a")).requests == parked.requests[1:]
        with pytest.raises(UnknownRequest):
            await cluster.answer(boss, first, run_id="a")
        await cluster.answer(boss, second, run_id="a")
        assert (await cluster.result(boss, "a")).text == "paid"
        assert await cluster.cancel("b")
    assert (desk.done, len(model.requests)) == (["paid"] * 2, 6)
    await replay([*await servers.histories("run/a"), *await servers.histories("run/b")])


async def test_cancelling_the_caller_stops_the_tree_first_and_the_same_id_carries_it_on(cluster, working, desk):
    async with working([STAMP, HOLD, echo]):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(functools.partial(cluster.run, clerk, "Go.", run_id="r"))
            await until(lambda: desk.holds(1))
            nursery.cancel_scope.cancel()
        assert desk.holding == 0
        with pytest.raises(ToolnexusError, match="was cancelled"):
            await cluster.result(clerk, "r")
        assert "unknown" in (await cluster.run(clerk, "Go.", run_id="r")).text
    assert len(desk.done) == 1


async def test_cancelling_a_job_stops_its_trees_on_every_worker(servers, cluster, working, desk):
    async with working([HOLD], workers=2, concurrency=3) as model:
        async with cluster.map(clerk, ["Go."] * 20, job="left", concurrency=6):
            await until(lambda: desk.holds(6))
            with pytest.raises(ConfigError, match="running with other"):
                await collect(cluster.map(clerk, ["Go."] * 20, job="left", concurrency=7))
        assert (desk.holding, len(model.requests)) == (0, 6)

        async with cluster.map(clerk, ["Go."] * 2, job="cancelled") as results:
            await until(lambda: desk.holds(2))
            assert await cluster.cancel("cancelled")
            assert desk.holding == 0
            with pytest.raises(ToolnexusError, match="was cancelled"):
                await anext(results)
    assert (await servers.describe("map/left")).status.name == "CANCELED"
    await replay(await servers.histories("map/left"))


async def test_a_second_caller_joins_a_running_job_and_gets_every_item(cluster, working, desk):
    async def prompts():
        for n in range(3):
            yield f"Form {n}"

    async with (
        working([HOLD, echo]) as model,
        cluster.map(clerk, prompts(), job="j") as first,
        cluster.map(clerk, prompts(), job="j") as second,
    ):
        desk.gate.set()
        for results in first, second:
            assert sorted([item.prompt async for item in results]) == ["Form 0", "Form 1", "Form 2"]
    assert len(model.requests) == 6


async def test_a_budget_holds_across_workers_and_a_larger_one_carries_the_job_on(servers, cluster, working, desk):
    def job(max_tokens):
        return cluster.map(clerk, ["Go."] * 12, job="j", concurrency=4, budget=Budget(max_tokens=max_tokens))

    async with working([STAMP, STAMP, STAMP, echo], workers=2, concurrency=2) as model:
        results, limit = await collect(job(310))
        spent = 15 * len(model.requests)
        assert limit == "maxTokens" and 310 <= spent < 310 + 15
        assert sum(result.total_tokens for result in results.values()) == spent
        assert {(r.status, r.limit) for r in results.values()} - {("done", None)} == {("incomplete", "maxTokens")}
        await replay(await servers.histories("map/j"))

        again, limit = await collect(job(310))
        assert (again, limit, 15 * len(model.requests)) == (results, "maxTokens", spent)

        results, limit = await collect(job(12 * 60))
    # A budget that is just enough is enough: the stop lost nothing, and repeated nothing.
    assert ([result.text for result in results.values()], limit) == (["stamped"] * 12, None)
    assert len(model.requests) == 48 and len(desk.done) == len(set(desk.done)) == 36


async def test_a_cap_in_dollars_overshoots_by_one_call_and_results_keep_their_cost(store, cluster, working):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "cost": 0.01, "prompt_tokens_details": {"cached_tokens": 4}}

    def job(**caps):
        return cluster.map(clerk, ["Go."] * 30, job="j", concurrency=8, budget=Budget(**caps))

    async with working(
        [{"tool_calls": [STAMP], "usage": usage}, {"content": "ok", "usage": usage}], workers=2
    ) as model:
        results, limit = await collect(job(max_cost_usd=0.255, max_tokens=10_000))
        assert (limit, len(model.requests)) == ("maxCost", 26)
        assert {result.limit for result in results.values()} <= {None, "maxCost"}
        assert sum(result.cost_usd for result in results.values()) == Decimal("0.26")
        assert (await store.spent("job/j")).cost_usd == Decimal("0.26")

        results, limit = await collect(job())
    assert (limit, len(results), len(model.requests)) == (None, 30, 60)
    assert {(result.cost_usd, result.usage) for result in results.values()} == {
        (Decimal("0.02"), TokenUsage(20, 10, 8))
    }
    assert [message["role"] for message in results[0].messages][-3:] == ["assistant", "tool", "assistant"]


async def test_a_cap_counts_the_starts_that_had_none_but_not_deleted_runs(store, cluster, working):
    def job(count, max_tokens=None):
        return cluster.map(clerk, ["Go."] * count, job="j", concurrency=1, budget=Budget(max_tokens=max_tokens))

    async with working(["ok"]) as model:
        await collect(job(2))
        results, limit = await collect(job(9, 60))
        assert (sorted(results), limit, len(model.requests)) == ([0, 1, 2, 3], "maxTokens", 4)
        await store.prune(prefix="j/")
        results, limit = await collect(job(9, 60))
        assert (sorted(results), limit, len(model.requests)) == ([0, 1, 2, 3], "maxTokens", 8)


async def test_a_cap_in_dollars_with_no_price_fails_the_job(cluster, working):
    async with working(["ok"]) as model:
        with pytest.raises(ConfigError, match="has no price"):
            await collect(cluster.map(clerk, ["Go."] * 9, job="j", concurrency=1, budget=Budget(max_cost_usd=1)))
    assert len(model.requests) <= 1


async def test_a_workers_own_allowance_stops_the_job_under_its_own_name(cluster, working):
    async with working([STAMP, echo], allowances=[Allowance("acme", max_tokens=45)]):
        job = cluster.map(clerk, ["Go."] * 9, job="j", concurrency=1, budget=Budget(max_tokens=9000))
        results, limit = await collect(job)
    assert (limit, [result.limit for result in results.values()]) == ("allowance", [None, "allowance"])
    assert "acme" in results[1].text


async def test_prompts_may_have_media_and_any_text(cluster, working):
    image, document = Image(PNG, "image/png"), Document(b"%PDF-1.4\n", "application/pdf", name="a.pdf")
    prompts = [["Look.", image, document], 'A "quote", \\1, \0 and \udc80.', ["Two", "parts."], ""]
    async with working(["seen"]) as model:
        for _ in range(2):
            async with cluster.map(clerk, prompts, job="j", concurrency=1) as results:
                given_back = [item.prompt async for item in results]
        assert (await cluster.run(clerk, image)).text == "seen"
    assert given_back == [prompts[0], prompts[1].replace("\udc80", "\\udc80"), "Two\n\nparts.", ""]
    parts = model.requests[0]["messages"][-1]["content"]
    assert [part["type"] for part in parts] == ["text", "image_url", "file"] and len(model.requests) == 5
    assert parts[1]["image_url"]["url"].endswith(base64.b64encode(PNG).decode())
    with pytest.raises(ConfigError, match="another agent or prompt"):
        await collect(cluster.map(clerk, [["Look.", Image(PNG + b"!", "image/png"), document]], job="j"))


async def test_an_item_with_no_valid_answer_is_tried_afresh(cluster, working):
    @dataclasses.dataclass
    class Sum:
        value: int

    adder, values = agent("adder", does="adds", output=Sum, max_invalid_outputs=1), iter(["a", "b", 3])
    async with working([lambda _: tool_call("final_result", value=next(values))], adder) as model:
        first, second = [(await collect(cluster.map(adder, ["1 + 2"], job="j", retries=1)))[0][0] for _ in range(2)]
    assert (first.limit, second.output, second.total_tokens) == ("output", Sum(3), 45)
    assert model.requests[0]["messages"] == model.requests[2]["messages"]


async def test_a_job_follows_the_recipe_that_its_agent_has_on_the_workers(cluster, working):
    async def run_job(model, count=2, **options):
        who = agent("clerk", does="works", model=model)
        async with working([model], who) as asked, cluster.map(clerk, ["Go."] * count, job="j", **options) as results:
            items = {item.index: (item.result.text, item.stale, item.result.total_tokens) async for item in results}
        return [items[index] for index in range(count)], len(asked.requests)

    assert await run_job("one") == ([("one", False, 15)] * 2, 2)
    assert await run_job("two") == ([("two", False, 15)] * 2, 2)
    assert await run_job("one") == ([("one", False, 15)] * 2, 0)
    assert await run_job("three", 3, keep_stale=True) == ([("two", True, 15)] * 2 + [("three", False, 15)], 1)


async def test_joining_a_job_after_a_deploy_asks_its_finished_items_under_the_new_recipe(cluster, working, desk):
    async with working([lambda request: PAY if "Pay." in str(request["messages"]) else "old"]):
        results, _ = await collect(cluster.map(clerk, ["Go.", "Pay."], job="j"))
    await cluster.answer(clerk, Answer(results[1].pending.id, True), run_id="j/1")  # with no worker, it stays running
    other = agent("clerk", does="works", soul="Be brief.", uses=clerk.uses)
    async with cluster.map(other, ["Go.", "Pay."], job="j") as items, working(["brief"], other):
        assert [(item.result.text, item.stale) async for item in items] == [("brief", False)] * 2


async def test_items_with_no_map_keep_their_work_unless_the_soul_differs(store, cluster, working, desk):
    """They have the shape that format 2 gave them: one is done, one waits for an approval, and one has not begun."""
    for index, reply in enumerate(["old", PAY, None]):
        options = {"in_process": ScriptedModel([reply or ""]), "store": store, "run_id": f"j/{index}"}
        async with AgentRuntime(registry=clerk.registry(), **options) as rt:
            rt.wake(top := rt.spawn(rt.root, "clerk"), "Go.")
            if reply and (await rt.wait(top)).status == "done":
                await rt.close(top)
    async with working(["new", echo]):
        results, _ = await collect(cluster.map(clerk, ["Go."] * 3, job="j"))
        assert [results[index].text for index in (0, 2)] == ["old", "new"]
        await cluster.answer(clerk, Answer(results[1].pending.id, True), run_id="j/1")
        assert (await cluster.result(clerk, "j/1")).text == "paid"
    other = agent("clerk", does="works", soul="Be brief.")
    async with working(["brief"], other):
        results, _ = await collect(cluster.map(other, ["Go."] * 3, job="j"))
    assert [result.text for result in results.values()] == ["brief"] * 3


def test_items_that_are_reported_only_after_a_caller_has_joined_are_checked_too():
    progress = Progress(plan_for("j", 1, 0, None, False), 0, next=5, batches={"old": [2, 5]})
    job = _workflows.MapWorkflow(progress)
    job.go_over_again()
    job.batch_ended(BatchReport("old", 5, 5))
    assert progress.unfinished() == {0, 1, 2, 3, 4}


async def test_an_item_that_is_answered_outside_the_cluster_stays_under_its_jobs_cap(store, cluster, working, desk):
    async with working([PAY, echo]) as model:
        results, _ = await collect(cluster.map(clerk, ["Go."], job="j", budget=Budget(max_tokens=15)))
    answer = Answer(results[0].pending.id, True)
    result = await clerk.resume(answer, store=store, run_id="j/0", in_process=model, deps=desk)
    assert (result.limit, len(model.requests)) == ("allowance", 1)


async def test_a_hung_item_holds_up_neither_its_batch_nor_continue_as_new(servers, cluster, working, desk, monkeypatch):
    monkeypatch.setattr(_workflows, "MAX_BATCH", 3)
    script = [lambda request: HOLD if echo(request) == "hang" else "ok", echo]
    async with working(script), cluster.map(clerk, ["hang"] + ["Go."] * 149, job="j", concurrency=8) as results:
        assert {(await anext(results)).index for _ in range(149)} == set(range(1, 150))
        histories = await servers.histories("map/j")
        assert len(histories) > 1 and desk.holding == 1
        desk.gate.set()
        assert [(item.index, item.result.text) async for item in results] == [(0, "let through")]
    await replay(histories)


async def test_terminating_a_jobs_workflow_stops_its_trees(servers, cluster, working, desk):
    async with working([HOLD]), cluster.map(clerk, ["Go."], job="j"):
        await until(lambda: desk.holds(1))
        await servers.ask(lambda client: client.get_workflow_handle(f"{servers.task_queue}/map/j").terminate())
        await until(lambda: desk.holds(0))


async def test_the_items_of_a_terminated_batch_are_handed_out_again(servers, cluster, working, desk, monkeypatch):
    monkeypatch.setattr(_workflows, "FIRST_PING", 1)
    async with working([HOLD, echo]), cluster.map(clerk, ["Go."], job="j") as results:
        await until(lambda: desk.holds(1))
        [batch] = (await servers.describe("map/j")).raw_description.pending_children
        await servers.ask(lambda client: client.get_workflow_handle(batch.workflow_id).terminate())
        assert ["unknown" in item.result.text async for item in results] == [True]
    await replay(await servers.histories("map/j"))


async def test_items_go_in_batches_and_share_connections(servers, cluster, working):
    async with open_endpoint(ScriptedModel(["ok"])) as endpoint:
        async with working([], in_process=None, llm=endpoint.llm):
            results, _ = await collect(cluster.map(clerk, ["Go."] * 40, job="j", concurrency=2))
        await endpoint.wait_until_disconnected()
    events = [event for history in await servers.histories("map/j") for event in history.events]
    batches = sum(event.HasField("child_workflow_execution_started_event_attributes") for event in events)
    assert [result.text for result in results.values()] == ["ok"] * 40
    assert endpoint.connections <= 2 <= batches < 20


async def test_the_workflows_of_the_last_release_replay():
    recorded = json.loads(await trio.Path(__file__).with_name("released_workflows.json").read_text())
    await replay([WorkflowHistory.from_json(name, history) for name, history in recorded.items()])


async def test_a_parked_item_goes_on_under_its_jobs_budget(cluster, working, desk):
    async with working([PAY, echo]):
        results, _ = await collect(cluster.map(clerk, ["Go."] * 2, job="j", budget=Budget(max_tokens=45)))
        for parked, status in zip(results.values(), ("done", "incomplete"), strict=True):
            await cluster.answer(clerk, Answer(parked.pending.id, True), run_id=parked.run_id)
            assert (await cluster.result(clerk, parked.run_id)).status == status
    assert desk.done == ["paid"]


async def test_an_item_is_woken_while_its_job_still_runs(cluster, working, desk):
    script = [lambda request: tool_call(echo(request)), echo]
    async with working(script), cluster.map(clerk, ["hold", "pay"], job="j") as results:
        parked = (await anext(results)).result
        await cluster.answer(clerk, Answer(parked.pending.id, True), run_id="j/1")
        assert (await cluster.result(clerk, "j/1")).text == "paid"
        desk.gate.set()
        assert [(item.index, item.result.text) async for item in results] == [(0, "let through")]


async def test_a_failing_item_is_retried_from_its_transcript_and_stalls_no_other(cluster, working, desk):
    failures = {"once": 1, "thrice": 3, "never": 0}

    def flaky(request):
        prompt = next(message["content"] for message in request["messages"] if message["role"] == "user")
        failures[prompt] -= 1
        return ProviderError("down") if failures[prompt] >= 0 else prompt

    async with working([STAMP, flaky]):
        for texts in ["once", "down", "never"], ["once", "thrice", "never"]:
            results, _ = await collect(cluster.map(clerk, ["once", "thrice", "never"], job="j", retries=1))
            assert [results[index].text for index in range(3)] == texts
    assert len(desk.done) == 3


async def test_a_worker_that_is_stopped_gives_its_trees_their_grace(cluster, working, desk):
    async def open_the_gate():
        await trio.sleep(0.5)  # by now the worker is stopping
        desk.gate.set()

    await cluster.start(clerk, "Go.", run_id="r")
    async with trio.open_nursery() as nursery, working([HOLD, echo], grace_ms=20_000):
        await until(lambda: desk.holds(1))
        nursery.start_soon(open_the_gate)
    assert (await cluster.result(clerk, "r")).text == "let through"


async def test_a_worker_that_loses_the_store_tries_again_and_repeats_no_tool(servers, cluster, working, desk, caplog):
    async with working([STAMP, HOLD, echo]):
        await cluster.start(clerk, "Go.", run_id="r")
        await until(lambda: desk.holds(1))
        servers.hang_up_the_store()
        desk.gate.set()
        result = await cluster.result(clerk, "r")
    assert (result.status, len(desk.done)) == ("done", 1) and "unknown" in result.text
    assert "trying again" in caplog.text


async def test_a_worker_of_another_team_fails_the_work_and_says_why(cluster, working):
    async with working([], agent("other", does="something else")):
        with pytest.raises(ToolnexusError, match="does not have the agent 'clerk'"):
            await cluster.run(clerk, "Go.")
        with pytest.raises(ToolnexusError, match="does not have the agent 'clerk'"):
            await collect(cluster.map(clerk, ["Go."], job="j"))


async def test_what_cannot_work_is_refused_by_name(cluster, store):
    with pytest.raises(ConfigError, match="max_tool_calls cannot be shared"):
        cluster.map(clerk, ["Go."], job="j", budget=Budget(max_tool_calls=5))
    with pytest.raises(ConfigError, match="concurrency"):
        cluster.map(clerk, ["Go."], job="j", concurrency=1001)
    with pytest.raises(ConfigError, match="a prompt must be a string"):
        await collect(cluster.map(clerk, ["Go.", 7], job="j"))
    await cluster.start(clerk, "Go.", run_id="j/0")
    with pytest.raises(ConfigError, match="another agent or prompt"):
        await collect(cluster.map(clerk, ["Stop."], job="j"))
    with pytest.raises(ConfigError, match="unknown option 'hook'"):
        await cluster.serve(clerk, hook={})
    async with AgentRuntime(store=store, run_id="local", in_process=ScriptedModel([PAY])) as rt:
        parked = await rt.run(clerk, "Go.")
    with pytest.raises(ConfigError, match="no workflow"):
        await cluster.answer(clerk, Answer(parked.pending.id, True), run_id="local")
    assert len(await store.pending()) == 1


async def test_a_server_that_is_not_there_is_named(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ToolnexusError, match=f"cannot reach Temporal at {address}"):
            async with open_cluster(address, store=SqliteStore(tmp_path / "runs.db")):
                pass


def test_the_core_and_the_command_line_import_neither_temporal_nor_psycopg():
    code = "import sys, toolnexus.agents, toolnexus.cli._map, toolnexus.cli._answer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "toolnexus.cli._temporal" in modules and not {"temporalio", "psycopg"} & set(modules)


async def test_a_worker_follows_handoffs_and_checks_answers_but_no_prompt_can_be_checked(cluster, working):
    first = agent(
        "first", does="greets", model="clerk", handoffs=[clerk], on_output=[lambda event: {"text": "checked"}]
    )
    async with working([tool_call("handoff", agent="clerk"), STAMP, "stamped"], first):
        result = await cluster.run(first, "go")
    assert (result.agent, result.text) == ("clerk", "checked")
    with pytest.raises(ConfigError, match="on_input cannot apply"):
        await cluster.start(agent("a", does="x", on_input=[lambda event: None]), "go")
