"""A workflow behind the console and the protocols."""

from datetime import timedelta

import pytest
import trio
from support.console_kit import act, watching
from support.web_kit import answer_of, reader, refund, state_of, text_of

from toolnexus import define_tool
from toolnexus.agents import Flow, workflow

with_and_without_a_store = pytest.mark.parametrize("options", [{}, {"store": None}], ids=["stored", "in-memory"])


@workflow
async def desk(flow: Flow, prompt: str) -> str:
    greeting = await flow.run(reader, prompt)
    colour = await flow.ask("Which colour?")
    paid = await flow.call(define_tool(refund, approval=True), amount=5)
    return f"{greeting.text}, {colour.data}, {paid}"


@workflow
async def listener(flow: Flow, prompt: str) -> str:
    if prompt == "nap":
        await flow.sleep(timedelta(seconds=0.3))
        return "rested"
    return f"heard {(await flow.receive()).text}"


@with_and_without_a_store
async def test_the_console_shows_the_steps_and_answers_them(serve, options):
    async with serve(desk, **options) as ann, watching(ann) as page:
        await act(ann, "send", text="hello")
        await page.until("waiting", requests="desk.1 asksWhich colour?", meters="Tool calls0")
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True, "text": "teal"}])
        await page.until("waiting", requests="wants to run refund")
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True}])
        await page.until("done", chat="You said hello, teal, refunded 5", meters="Tool calls1")
        async with watching(ann) as reloaded:
            assert page.steps() == reloaded.steps() == ["done", "done"]
            assert page.agents() == reloaded.agents() == {"desk.1": "done", "desk.1/reader.1": "done"}


async def test_a_text_that_a_workflow_returns_is_text_over_a2a_and_ag_ui(serve):
    @workflow
    async def echo(flow: Flow, prompt: str) -> str:
        return f"echo {prompt}"

    async with serve(echo) as ann:
        assert answer_of(await ann.task("a")) == text_of(await ann.run("t", "a")) == "echo a"


@with_and_without_a_store
async def test_a_workflow_that_waits_for_a_message_is_not_called_stopped(serve, options):
    async with serve(listener, **options) as ann, watching(ann) as page:
        await act(ann, "send", text="listen")
        await page.until("waiting")
        async with watching(ann) as reloaded:
            assert (reloaded.event["status"], reloaded.event["requests"]) == ("waiting", 0)
        await act(ann, "send", text="news")
        await page.until("done", chat="heard news")
        assert (await ann.run("t", "listen"))[-2]["name"] == "waiting"
        assert "has no answer yet" in (await ann.tool("listener", prompt="listen"))[0]


@with_and_without_a_store
async def test_the_task_of_a_resting_workflow_is_working_until_it_ends(serve, options):
    async with serve(listener, **options) as ann:
        task = await ann.task("nap")
        assert state_of(task) == "WORKING" and "a set time" in str(task["status"])
        while state_of(task := await ann.a2a("GetTask", id=task["id"])) == "WORKING":  # noqa: ASYNC110
            await trio.sleep(0.05)
        assert answer_of(task) == "rested"

        task = await ann.task("listen")
        assert state_of(await ann.a2a("CancelTask", id=task["id"])) == "CANCELED"

        first = await ann.task("listen", contextId="c")
        assert answer_of(await ann.task("news", contextId="c")) == "heard news"
        assert state_of(await ann.a2a("GetTask", id=first["id"])) == "COMPLETED"


@pytest.mark.parametrize(("word", "runs", "state"), [("no", 1, "FAILED"), ("yes", 2, "COMPLETED")])
async def test_a_call_of_unknown_outcome_runs_again_only_at_a_yes(serve, word, runs, state):
    calls, has_started = [], trio.Event()

    async def pay() -> str:
        calls.append(None)
        if not has_started.is_set():
            has_started.set()
            await trio.sleep_forever()
        return "paid"

    @workflow
    async def payer(flow: Flow) -> str:
        return await flow.call(pay)

    async with serve(payer, shutdown_ms=0) as ann:
        task = await ann.task("go", contextId="a", wait=False)
        await has_started.wait()
    async with serve(payer) as ann, watching(ann) as page:
        await page.until("waiting", requests="Run it againDo not run it")
        assert await ann.task("perhaps", taskId=task["id"]) == -32602
        assert (state_of(await ann.task(word, taskId=task["id"])), len(calls)) == (state, runs)


@pytest.mark.parametrize(("word", "answer"), [("No.", "kept"), ("yes", "published")])
async def test_a_no_to_a_workflows_question_is_not_ok(serve, word, answer):
    @workflow
    async def editor(flow: Flow) -> str:
        return "published" if (await flow.ask("Publish it?")).ok else "kept"

    async with serve(editor) as ann, watching(ann) as page:
        assert answer_of(await ann.task(word, taskId=(await ann.task("go"))["id"])) == answer
        [interrupt] = (await ann.run("t", "go"))[-1]["outcome"]["interrupts"]
        resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": word == "yes"}]
        assert text_of(await ann.run("t", resume=resume)) == answer
        await act(ann, "send", text="go")
        await page.until("waiting", requests="Publish it?")
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True, "text": word}])
        await page.until("done", chat=answer)
