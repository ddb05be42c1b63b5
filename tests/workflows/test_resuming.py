import contextlib
import itertools
import time
from datetime import timedelta

import pytest
import trio
from support.workflow_kit import USAGE, DyingStore, Model, payments, reader, writer

from toolnexus import Answer, ConfigError, define_tool
from toolnexus.agents import AgentRuntime, Budget, Flow, StepFailed, WorkflowChanged, agent, workflow
from toolnexus.stores import StoreError
from toolnexus.testing import ScriptedModel, tool_call


def steps(*prompts, then=None):
    """One version of a workflow. A prompt that starts with "r" is the reader's."""

    @workflow
    async def job(flow: Flow) -> list[str]:
        texts = [(await flow.run(reader if prompt[0] == "r" else writer, prompt)).text for prompt in prompts]
        if then:
            raise then
        return texts

    return job


async def until_killed(flow, store, *args, **options):
    with contextlib.suppress(StoreError):
        assert (await flow.run(*args, store=store, run_id="r", **options)).status == "error"
    store.restart()


async def test_a_pipeline_killed_at_any_write_pays_only_for_what_was_in_flight():
    @workflow
    async def report(flow: Flow, topic: str) -> str:
        async def research(flow, question):
            return (await flow.run(writer, (await flow.run(reader, question)).text)).text

        plan = await flow.run(writer, topic)
        found = await flow.map(research, [f"{plan.text} {n}" for n in range(4)], concurrency=2)
        return (await flow.run(writer, " ".join(found))).text

    whole = await report.run("t", store=(store := DyingStore()), in_process=Model())
    for writes in range(store.writes - 3):
        store, model = DyingStore(), Model()
        store.writes_left = writes
        await until_killed(report, store, "t", in_process=model)
        result = await report.run("t", store=store, run_id="r", in_process=model)
        assert (result.text, result.total_tokens) == (whole.text, whole.total_tokens)
        assert len(model.prompts) <= 10 + 2


async def test_a_deploy_may_add_remove_and_reorder_steps(store):
    options = {"store": store, "run_id": "r", "in_process": (model := Model())}
    await steps("w1", "w2", "r1", then=ValueError()).run(**options)
    pay, paid = payments()

    @workflow
    async def job(flow: Flow) -> list[str]:
        await flow.call(pay, 1)
        return [(await flow.run(writer, prompt)).text for prompt in ("w2", "w1", "w3")]

    assert (await job.run(**options)).output == ["writer(w2)", "writer(w1)", "writer(w3)"]
    assert (model.prompts, paid) == (["w1", "w2", "r1", "w3"], [1])


async def test_changed_input_ends_the_run_and_the_old_code_goes_on(store):
    options = {"store": store, "run_id": "r", "in_process": (model := Model())}
    await steps("r1", "w old", then=ValueError()).run(**options)
    result = await steps("r1", "w new").run(**options)
    assert result.status == "error" and isinstance(result.error, WorkflowChanged)
    assert "w old" in result.text and "w new" in result.text
    assert (await steps("r1", "w old").run(**options)).status == "done"
    assert model.prompts == ["r1", "w old"]


async def test_an_approval_is_not_spent_on_changed_arguments(store):
    pay, paid = payments(approval=True)
    amounts = iter([5, 6, 5])

    @workflow
    async def job(flow: Flow) -> int:
        return await flow.call(pay, next(amounts))

    options = {"store": store, "run_id": "r"}
    result = await job.resume(Answer((await job.run(**options)).pending.id, True), **options)
    assert isinstance(result.error, WorkflowChanged) and not paid
    assert ((await job.run(**options)).status, paid) == ("done", [5])


async def test_a_heartbeat_does_not_hide_a_change_for_ever(autojump_clock):
    prompts = iter(["a", "b"])

    @workflow
    async def job(flow: Flow) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 1e9)
            await flow.run(writer, next(prompts))
            raise ValueError

    options = {"store": DyingStore(), "run_id": "r", "in_process": Model()}
    await job.run(**options)
    assert isinstance((await job.run(**options)).error, WorkflowChanged)


async def test_a_branch_that_is_slow_to_ask_for_its_step_is_no_change(autojump_clock):
    delays = {"a": 0, "b": 10}

    async def branch(flow, prompt):
        await trio.sleep(delays[prompt])
        await flow.run(writer, prompt)
        if len(model.prompts) == 1:
            raise ValueError

    @workflow
    async def job(flow: Flow) -> None:
        async with trio.open_nursery() as nursery:
            for prompt in delays:
                nursery.start_soon(branch, flow, prompt)

    options = {"store": DyingStore(), "run_id": "r", "in_process": (model := Model())}
    await job.run(**options)
    delays.update(a=10, b=0)
    model.prompts.append("again")
    assert (await job.run(**options)).status == "done"
    assert model.prompts == ["a", "again", "b"]


@pytest.mark.parametrize(("ok", "status", "runs"), [(True, "done", 2), (False, "error", 1)])
async def test_a_cut_call_asks_before_it_runs_again(ok, status, runs):
    store, ran = DyingStore(), []

    async def send(to: str) -> int:
        ran.append(to)
        if len(ran) == 1:
            store.die()
        return 1

    @workflow
    async def job(flow: Flow) -> int:
        return await flow.call(send, "ann")

    await until_killed(job, store)
    request = (await job.run(store=store, run_id="r")).pending
    assert (request.kind, request.tool, request.args) == ("unknown_outcome", "send", {"to": "ann"})
    assert (await job.resume(Answer(request.id, ok), store=store, run_id="r")).status == status
    assert len(ran) == runs
    if not ok:
        assert (await job.run(store=store, run_id="r")).pending.kind == "unknown_outcome"


async def test_a_cut_idempotent_call_runs_again_under_the_same_id():
    store, ids = DyingStore(), []

    @define_tool(idempotent=True)
    async def send(ctx) -> int:
        """Sends."""
        ids.append(ctx.call_id)
        if len(ids) == 1:
            store.die()
        return 1

    @workflow
    async def job(flow: Flow) -> int:
        return await flow.call(send)

    await until_killed(job, store)
    assert (await job.run(store=store, run_id="r")).output == 1
    assert ids == ids[:1] * 2


async def test_only_the_failures_that_ended_a_run_are_tried_again(store):
    @workflow
    async def job(flow: Flow) -> list[str]:
        with contextlib.suppress(StepFailed):
            await flow.run(writer, "caught")
            return []
        return [each.text for each in await flow.map(reader, ["a", "b", "c"], concurrency=1)]

    options = {"store": store, "run_id": "r"}
    assert (await job.run(**options, in_process=Model(fails=["caught", "a", "c"]))).status == "error"
    result = await job.run(**options, in_process=(model := Model()))
    assert (result.output, model.prompts) == (["reader(a)", "reader(b)", "reader(c)"], ["a", "c"])


async def test_a_failed_child_goes_on_from_its_last_reply(store):
    pay, paid = payments()
    clerk = agent("clerk", does="Pays.", uses={"tools": [pay]})

    @workflow
    async def inner(flow: Flow) -> str:
        await flow.call(pay, 1)
        return (await flow.run(clerk, "pay")).text

    @workflow
    async def job(flow: Flow) -> str:
        return (await flow.run(inner, "")).output

    options = {"store": store, "run_id": "r", "keep_closed": 0}
    for last, status in (RuntimeError("down"), "error"), ("paid", "done"):
        result = await job.run(**options, in_process=ScriptedModel([tool_call("pay", amount=2), last]))
        assert result.status == status
    assert (result.output, paid) == ("paid", [1, 2])
    assert (await job.run(**options)).output == "paid"


async def test_the_input_that_made_a_step_fail_may_be_put_right(store):
    options = {"store": store, "run_id": "r", "in_process": Model(fails=["w bad"])}
    await steps("w bad").run(**options)
    assert (await steps("w good").run(**options)).status == "done"


async def test_the_siblings_of_a_failure_go_on_in_the_next_run(autojump_clock):
    @workflow
    async def job(flow: Flow) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.run, writer, "slow")
            nursery.start_soon(flow.run, writer, "bad")

    options = {"store": DyingStore(), "run_id": "r"}
    await job.run(**options, in_process=Model(fails=["bad"], delays={"slow": 200, "bad": 100}))
    assert (await job.run(**options, in_process=Model())).status == "done"
    assert trio.current_time() < 101


@pytest.mark.parametrize(
    ("limit", "small", "large"),
    [
        ("maxTokens", Budget(max_tokens=400), Budget(max_tokens=10_000)),
        ("maxToolCalls", Budget(max_tool_calls=2), Budget(max_tool_calls=10)),
        ("maxChildren", Budget(max_children=2), Budget(max_children=10)),
    ],
)
async def test_a_run_that_a_cap_stopped_goes_on_under_a_larger_one(store, limit, small, large):
    pay, paid = payments()
    model = ScriptedModel(["ok"], usage={"prompt_tokens": 190, "completion_tokens": 10, "total_tokens": 200})

    @workflow
    async def job(flow: Flow) -> list[str]:
        statuses = []
        for n in range(4):
            statuses.append((await flow.run(writer, str(n), check=False)).status)
            await flow.call(pay, n)
        return statuses

    options = {"store": store, "run_id": "r", "in_process": model}
    for budget in small, None:
        result = await job.run(**options, budget=budget)
        assert (result.status, result.limit) == ("incomplete", limit)
    assert (await job.run(**options, budget=large)).output == ["done"] * 4
    assert (paid, len(model.requests)) == ([0, 1, 2, 3], 4)


async def test_no_call_starts_once_a_cap_or_an_interrupt_has_stopped_the_turn():
    pay, paid = payments()

    @workflow
    async def job(flow: Flow, how: str) -> None:
        await flow.run(writer, "x")
        if how == "interrupt":
            rt.interrupt(handle)
        await flow.call(pay, 1)

    for how in ["cap", "interrupt"] * 20:  # trio runs the tasks of a pass in either order
        async with AgentRuntime(in_process=Model()) as rt:
            handle = rt.spawn(rt.root, job, budget=Budget(max_tokens=15) if how == "cap" else None)
            assert (await rt.wait(rt.wake(handle, how))).is_error
    assert paid == []


async def test_a_childs_own_cap_is_its_failure():
    @workflow
    async def job(flow: Flow) -> str:
        return (await flow.run(clerk, "go", budget=Budget(max_tool_calls=0), check=False)).limit

    clerk = agent("clerk", does="Pays.", uses={"tools": [payments()[0]]})
    assert (await job.run(in_process=ScriptedModel([tool_call("pay", amount=1)]))).output == "maxToolCalls"


async def race(flow, *prompts):
    won = []

    async def run(prompt):
        won.append((await flow.run(writer, prompt)).text)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for prompt in prompts:
            nursery.start_soon(run, prompt)
    return won[0]


async def test_races_have_the_same_winners_in_the_same_order_on_replay(autojump_clock):
    orders = []

    @workflow
    async def job(flow: Flow) -> None:
        async def branch(n):
            order.append(await race(flow, f"a{n}", f"b{n}"))

        orders.append(order := [])
        async with trio.open_nursery() as nursery:
            for n in range(8):
                nursery.start_soon(branch, n)
        for _ in range(5):
            await flow.ask(" ".join(order))

    delays = {f"{side}{n}": (n * 7 + ord(side) * n) % 3 + 1 for side in "ab" for n in range(8)}
    result = await job.run(in_process=(model := Model(delays=delays)), store=DyingStore())
    while result.pending:
        result = await result.runtime.resume(Answer(result.pending.id, True))
    assert result.status == "done" and orders == orders[:1] * 6
    assert len(model.prompts) == 16


async def test_a_step_that_timed_out_is_not_run_on_replay(autojump_clock):
    @workflow
    async def job(flow: Flow) -> str:
        text = "late"
        with trio.move_on_after(5):
            text = (await flow.run(writer, "slow")).text
        await flow.ask(text)
        return text

    result = await job.run(in_process=(model := Model(delays={"slow": 60})))
    model.delays.clear()
    assert (await result.runtime.resume(Answer(result.pending.id, True))).output == "late"
    assert model.prompts == ["slow"]


async def test_a_semaphore_in_the_function_does_not_deadlock_a_replay():
    @workflow
    async def job(flow: Flow) -> int:
        async def branch(n):
            async with limit:
                texts.add((await flow.run(writer, str(n))).text)

        limit, texts = trio.Semaphore(2), set()
        async with trio.open_nursery() as nursery:
            for n in range(6):
                nursery.start_soon(branch, n)
        return len(texts)

    for writes, _ in itertools.product(range(1, 6), range(4)):
        store, model = DyingStore(), Model()
        store.writes_left = writes
        await until_killed(job, store, in_process=model)
        result = await job.run(store=store, run_id="r", in_process=model)
        assert (result.output, result.total_tokens) == (6, 6 * USAGE["total_tokens"])


async def test_the_change_is_judged_only_once_a_long_map_has_begun():
    @workflow
    async def job(flow: Flow) -> None:
        async def only_the_last(flow, n):
            return n == 2500 and (await flow.run(writer, "mapped")).text

        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.map, only_the_last, range(2501))
            if model.prompts:
                await flow.run(writer, "added")
        await flow.ask("Well?")

    result = await job.run(in_process=(model := Model()))
    assert (await result.runtime.resume(Answer(result.pending.id, True))).status == "done"
    assert model.prompts == ["mapped", "added"]


async def test_reuse_pays_only_for_what_has_changed(store):
    pay, paid = payments()

    def version(last, checker=reader):
        @workflow
        async def inner(flow: Flow, topic: str) -> str:
            return (await flow.run(checker, topic)).text

        @workflow
        async def job(flow: Flow) -> str:
            found = [each.text for each in await flow.map(inner, ["a", "b"], concurrency=1)]
            await flow.call(pay, 1)
            return (await flow.run(writer, f"{last} {found[0]}")).text

        return job

    await version("one").run(store=store, run_id="1", in_process=Model())
    result = await version("two").run(store=store, run_id="2", reuse="1", in_process=(model := Model()))
    assert (model.prompts, result.total_tokens, paid) == (["two reader(a)"], 15, [1])
    stricter = agent("reader", does="Reads.", model="reader", soul="Be strict.")
    await version("two", stricter).run(store=store, run_id="3", reuse="2", in_process=(model := Model()))
    assert model.prompts == ["a", "b"]


async def test_a_yes_is_not_reused_for_other_work(store):
    def version(prompt):
        @workflow
        async def job(flow: Flow) -> bool:
            await flow.run(writer, prompt)
            return (await flow.ask("Publish it?")).ok

        return job

    options = {"store": store, "in_process": Model()}
    await version("a").run(**options, run_id="1", wait_for=lambda request: Answer(request.id, True))
    assert (await version("a").run(**options, reuse="1")).output is True
    assert (await version("b").run(**options, reuse="1")).status == "pending"


async def test_reuse_of_an_unknown_run_is_refused(store):
    with pytest.raises(ConfigError, match="not in the store"):
        await steps("w").run(store=store, reuse="typo", in_process=Model())
    with pytest.raises(ConfigError, match="needs the store"):
        await steps("w").run(reuse="1")


async def test_a_job_of_workflows_keeps_the_steps_of_a_failed_item(store):
    @workflow
    async def job(flow: Flow, n: int) -> str:
        await flow.run(reader, f"r{n}")
        return (await flow.run(writer, f"w{n}")).text

    async def run(model):
        async with (
            AgentRuntime(store=store, run_id="r", in_process=model, keep_closed=0) as rt,
            rt.map(job, range(3), job="j", concurrency=1) as results,
        ):
            return [item.result.output async for item in results]

    assert await run(Model(fails=["w1"])) == ["writer(w0)", None, "writer(w2)"]
    assert await run(model := Model()) == ["writer(w0)", "writer(w1)", "writer(w2)"]
    assert model.prompts == ["w1"]


async def test_a_maps_retries_go_on_from_the_step_that_failed():
    class Flaky(Model):
        async def __call__(self, request):
            self.fails = set() if "w" in self.prompts else {"w"}
            return await super().__call__(request)

    async with (
        AgentRuntime(in_process=(model := Flaky())) as rt,
        rt.map(steps("r", "w"), [""], retries=1) as results,
    ):
        assert [item.result.status async for item in results] == ["done"]
    assert model.prompts == ["r", "w", "w"]


def test_a_workflows_recipe_follows_its_texts_and_its_agents():
    def version(member):
        async def one(flow: Flow) -> None:
            await flow.run(member, "one")

        async def two(flow: Flow) -> None:
            await flow.run(member, "two")

        return [workflow(each, name="job").recipe() for each in (one, two)]

    assert version(writer) == version(writer)
    assert len({*version(writer), *version(reader)}) == 4


async def test_a_restart_waits_only_for_the_rest_of_a_sleep(monkeypatch, autojump_clock):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.sleep(timedelta(hours=3))

    store, now = DyingStore(), time.time()
    monkeypatch.setattr("time.time", lambda: now + trio.current_time())
    with trio.move_on_after(3600):
        await job.run(store=store, run_id="r")
    assert (await job.run(store=store, run_id="r")).status == "done"
    assert trio.current_time() == pytest.approx(3 * 3600, abs=1)
