import asyncio
import contextlib
from datetime import timedelta

import pytest
import trio
from support.workflow_kit import DyingStore, Model, payments, writer

from toolnexus import Answer
from toolnexus.agents import AgentRuntime, Flow, InboxItem, StepFailed, agent, open_conversations, workflow
from toolnexus.stores import StoreError, open_store
from toolnexus.testing import ScriptedModel, tool_call

SOON = timedelta(milliseconds=50)


async def test_a_question_is_answered_from_another_process(store):
    @workflow
    async def job(flow: Flow) -> int:
        return (await flow.ask("How many?", data={"most": 3})).data

    request = (await job.run(store=store, run_id="r")).pending
    assert (request.kind, request.prompt, request.data) == ("question", "How many?", {"most": 3})
    assert [each.request.id for each in await store.pending()] == [request.id]
    assert (await job.resume(Answer(request.id, True, 2), store=store, run_id="r")).output == 2


async def test_a_question_expires(store):
    @workflow
    async def job(flow: Flow) -> str:
        answer = await flow.ask("Well?", timeout=SOON)
        return f"{answer.ok} {answer.reason}"

    await job.run(store=store, run_id="r")
    await trio.sleep(SOON.total_seconds())
    assert (await job.run(store=store, run_id="r")).output == "False expired"


@pytest.mark.parametrize("shield", [False, True])
async def test_parking_runs_no_step_from_a_finally_or_an_except(shield):
    pay, paid = payments()

    @workflow
    async def job(flow: Flow) -> None:
        try:
            await flow.ask("Well?")
        except BaseException:
            with trio.CancelScope(shield=shield):
                await flow.call(pay, 1)
            raise
        finally:
            await flow.call(pay, 2)

    result = await job.run()
    assert (result.status, paid) == ("pending", [])
    assert ((await result.runtime.resume(Answer(result.pending.id, True))).status, paid) == ("done", [2])


async def test_a_workflow_parks_only_when_its_other_branches_have_ended(autojump_clock):
    pay, paid = payments()

    @workflow
    async def job(flow: Flow) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.ask, "Well?")
            await trio.sleep(30)
            await flow.call(pay, 1)

    assert ((await job.run()).status, paid) == ("pending", [1])


async def test_the_loser_of_a_race_withdraws_its_request():
    @workflow
    async def job(flow: Flow) -> None:
        async def ask(who):
            await flow.ask(who)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, "ann")
            nursery.start_soon(ask, "bob")
        await flow.ask("next")

    result = await job.run()
    result = await result.runtime.resume(Answer(result.requests[0].id, True))
    assert [request.prompt for request in result.requests] == ["next"]


async def test_a_question_that_a_deploy_has_removed_is_withdrawn():
    pay, _ = payments(approval=True)
    asks = [True, False]

    @workflow
    async def job(flow: Flow) -> None:
        async with trio.open_nursery() as nursery:
            if asks.pop(0):
                nursery.start_soon(flow.ask, "old")
            await flow.call(pay, 1)
            await flow.call(pay, 2)

    result = await job.run()
    result = await result.runtime.resume(*(Answer(each.id, True) for each in result.requests if each.tool == "pay"))
    assert [request.args for request in result.requests] == [{"amount": 2}]


async def test_an_answered_step_runs_while_another_works():
    pay, paid = payments(approval=True)
    clerk = agent("clerk", does="Pays.", uses={"tools": [pay]})

    async def wait_for_payment() -> None:
        await done.wait()

    @workflow
    async def job(flow: Flow) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(flow.call, wait_for_payment)
            await flow.run(clerk, "pay")
            done.set()

    done = trio.Event()
    async with AgentRuntime(in_process=ScriptedModel([tool_call("pay", amount=1), "paid"])) as rt:
        ticket = rt.wake(rt.spawn(rt.root, job), "")
        await trio.testing.wait_all_tasks_blocked()
        rt.answer(Answer(rt.pending()[0].id, True))
        assert ((await rt.wait(ticket)).status, paid) == ("done", [1])


@workflow
async def collect(flow: Flow, first: str) -> list[str]:
    said = [first]
    while (item := await flow.receive()).text != "over":
        said.append(f"{item.from_}: {item.text}")
    return said


async def test_a_parked_workflow_holds_no_task_and_takes_mail():
    async with AgentRuntime() as rt:
        handle = rt.spawn(rt.root, collect)
        await trio.testing.wait_all_tasks_blocked()
        tasks = trio.lowlevel.current_statistics().tasks_living
        result = await rt.wait(rt.wake(handle, "a"))
        await trio.testing.wait_all_tasks_blocked()
        assert (result.status, result.requests, rt.pending()) == ("pending", [], [])
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        rt.post(handle, "b")
        assert (await rt.wait(handle)).status == "pending"
        assert (await rt.wait(rt.wake(handle, "over"))).output == ["a", "host: b"]


async def test_messages_to_a_waiting_workflow_arrive_at_receive(store):
    for id, message in enumerate(["a", "b", "b", InboxItem("c", from_="carrier"), "over"]):
        async with open_conversations(collect, store=store) as chats:
            result = await chats.send("k", message, message_id=str(id - (id == 2)))
            assert await chats.pending() == []
            assert result.status == ("done" if message == "over" else "pending")
            said = [line["content"] for line in await chats.dialogue("k")]
    assert result.output == ["a", "user: b", "carrier: c"]
    assert said == ["a", "b", "over", result.text]


async def test_a_message_does_not_disturb_a_question():
    @workflow
    async def job(flow: Flow) -> str:
        await flow.ask("Well?")
        return (await flow.receive()).text

    async with open_conversations(job) as chats:
        request = (await chats.send("k", "go")).pending
        assert (await chats.send("k", "any news?")).pending == request
        assert (await chats.resume("k", Answer(request.id, True))).output == "any news?"


async def test_receive_times_out_where_no_mail_can_come():
    @workflow
    async def job(flow: Flow) -> bool:
        return await flow.receive(timeout=SOON) is None

    assert (await job.run()).output is True


@pytest.mark.parametrize("wait", [lambda flow: flow.sleep(SOON * 4), lambda flow: flow.receive(timeout=SOON * 4)])
@pytest.mark.parametrize("is_nested", [False, True])
async def test_the_mailbox_wakes_a_parked_workflow_after_a_restart(store, wait, is_nested):
    @workflow
    async def inner(flow: Flow) -> str:
        await wait(flow)
        return "awake"

    @workflow
    async def outer(flow: Flow) -> str:
        return (await flow.run(inner, "")).text

    job = outer if is_nested else inner
    async with open_conversations(job, store=store, work=False) as chats:
        result = await chats.send("k", "go", message_id="m")
        assert (result.status, result.requests) == ("pending", [])
        assert (await chats.result("k", "m")).status == "pending"
    send, results = trio.open_memory_channel(1)

    async def deliver(key, message_id, result):
        await send.send(result.text)

    async with open_conversations(job, store=store, on_result=deliver):
        assert await results.receive() == "awake"


async def test_a_failed_workflow_goes_on_when_its_message_is_repeated(store):
    @workflow
    async def job(flow: Flow) -> str:
        await flow.run(writer, "a")
        return (await flow.run(writer, "b")).text

    async with open_conversations(job, store=store, in_process=(model := Model(fails=["b"]))) as chats:
        assert (await chats.send("k", "go", message_id="m")).status == "error"
        model.fails.clear()
        assert (await chats.send("k", "go", message_id="m")).output == "writer(b)"
    assert model.prompts == ["a", "b", "b"]


async def test_a_caller_who_hangs_up_does_not_end_a_workflow(store):
    @workflow
    async def job(flow: Flow, first: str) -> str:
        item = await flow.receive()
        scope.cancel()
        await flow.run(writer, "a")
        return first + item.text + (await flow.receive()).text

    async with open_conversations(job, store=store, in_process=Model(), work=False) as chats:
        await chats.send("k", "a")
        with trio.CancelScope() as scope:
            await chats.send("k", "b")
        assert (await chats.send("k", "c")).output == "abc"


def test_gather_races_and_parking_on_asyncio(where):
    pay, paid = payments()
    orders = []

    @workflow
    async def job(flow: Flow) -> list[str]:
        async def branch(n):
            tasks = [asyncio.create_task(flow.run(writer, f"{side}{n}")) for side in "ab"]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            done = await asyncio.gather(*tasks, return_exceptions=True)
            order.append(next(each.text for each in done if not isinstance(each, BaseException)))

        async def late():
            await asyncio.sleep(0.05)
            await flow.call(pay, 1)

        orders.append(order := [])
        await asyncio.gather(*map(branch, range(4)))
        try:
            await asyncio.gather(flow.ask(" ".join(order)), late())
        finally:
            await flow.map(lambda flow, amount: flow.call(pay, amount), [2])
        return order

    async def model(request):
        prompt = request["messages"][-1]["content"]
        await asyncio.sleep(0 if prompt in ("a0", "b1", "a2", "b3") else 60)
        return {"content": prompt}

    async def main():
        async with open_store(where) as store:
            options = {"store": store, "run_id": "r", "in_process": model}
            result = await job.run(**options)
            assert (result.status, paid) == ("pending", [1])
            return await job.resume(Answer(result.pending.id, True), **options)

    assert sorted(asyncio.run(main()).output) == ["a0", "a2", "b1", "b3"]
    assert (orders[0], paid) == (orders[1], [1, 2])


def test_a_gather_killed_at_any_write_goes_on_under_asyncio():
    @workflow
    async def job(flow: Flow) -> str:
        async def branch(n):
            with contextlib.suppress(StepFailed):
                await flow.run(writer, "bad")
            return (await flow.run(writer, str(n))).text

        return " ".join(await asyncio.gather(*map(branch, range(3))))

    async def main():
        for writes in range(12):
            options = {"store": (store := DyingStore()), "run_id": "r", "in_process": Model(fails=["bad"])}
            store.writes_left = writes
            with contextlib.suppress(StoreError):
                await job.run(**options)
            store.restart()
            result = await job.run(**options)
            assert (result.text, result.total_tokens) == ("writer(0) writer(1) writer(2)", 45)

    asyncio.run(main())
