"""What A2A and the console have accepted gets done, whatever becomes of the client or the server."""

import types
from datetime import timedelta

import pytest
import trio
from support.console_kit import act, file, watching
from support.web_kit import PATIENCE, answer_of, state_of

from toolnexus import ProviderError
from toolnexus._conversations._mailbox import _worker
from toolnexus.agents import Allowance, Budget, agent, open_conversations
from toolnexus.integrations.web import Caller
from toolnexus.stores import SqliteStore


class Results:
    """An `on_result` that a test can wait for."""

    def __init__(self):
        self._sender, self._receiver = trio.open_memory_channel(10)

    async def __call__(self, key, message_id, result):
        await self._sender.send(result)

    async def take(self, count):
        return [await self._receiver.receive() for _ in range(count)]


async def leave_two_tasks(serve, model, **options):
    """One is cut short by a shutdown, and the other waits behind it."""
    async with serve(shutdown_ms=0, **options) as ann:
        running = await ann.task("wait", contextId="c", wait=False)
        await model.waiting.wait()
        queued = await ann.task("refund 5", contextId="c", wait=False)
    model.release.set()
    return running, queued


async def test_a_queued_task_runs_after_a_restart_with_no_request(serve, model):
    results = Results()
    running, queued = await leave_two_tasks(serve, model)
    async with serve(on_result=results) as ann:
        assert {result.status for result in await results.take(2)} == {"done", "pending"}
        assert answer_of(await ann.a2a("GetTask", id=running["id"])) == "You said wait"
        assert state_of(await ann.a2a("GetTask", id=queued["id"])) == "INPUT_REQUIRED"
    assert model.heard() == ["wait", "refund 5"]


async def test_another_replica_sees_a_queued_task_and_cancels_it(serve, model):
    async with serve() as here, serve() as there:
        await here.task("wait", contextId="c", wait=False)
        await model.waiting.wait()
        queued = await here.task("never", contextId="c", wait=False)
        assert state_of(await there.a2a("GetTask", id=queued["id"])) == "SUBMITTED"
        assert state_of(await there.a2a("CancelTask", id=queued["id"])) == "CANCELED" and not model.cancelled.is_set()
        model.release.set()
        await here.task("after", contextId="c")
        assert state_of(await here.a2a("GetTask", id=queued["id"])) == "CANCELED"
    assert model.heard() == ["wait", "after"]


async def test_after_a_restart_work_that_had_deps_waits_for_its_caller(serve, model):
    options = {"authenticate": lambda request: Caller("ann", deps="Ann")}
    _, queued = await leave_two_tasks(serve, model, **options)
    asked = trio.Event()

    async def setup(key):
        asked.set()

    async with serve(setup=setup, **options) as ann:
        await asked.wait()
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert len(model.requests) == 1
        await ann.task("hello", contextId="c")
        assert "refunded 5 for Ann" in answer_of(await ann.task("yes", taskId=queued["id"]))


async def test_the_hosts_setup_gives_deps_when_no_caller_has_come(serve, model):
    results, options = Results(), {"authenticate": lambda request: Caller("ann", deps="Ann")}
    await leave_two_tasks(serve, model, **options)
    async with serve(setup=lambda key: {"deps": key}, on_result=results, **options):
        assert {result.status for result in await results.take(2)} == {"done", "pending"}


async def test_a_callers_allowance_binds_a_task_that_runs_after_a_restart(serve, model):
    results, caller = Results(), Caller("ann", allowances=[Allowance("ann", max_tokens=100_000)])
    await leave_two_tasks(serve, model, authenticate=lambda request: caller)
    async with serve(on_result=results) as ann:
        await results.take(2)
        assert (await ann.store.spent("ann")).tokens >= 15 + 1


async def test_the_message_budget_binds_a_timer(serve):
    results = Results()
    async with serve(on_result=results, message_budget=Budget(max_tokens=1)) as ann:
        await submit_from_a_script(ann, "ops/digest", "delegate hello", at=timedelta(0))
        assert (await results.take(1))[0].limit == "maxTokens"


async def test_a_failed_task_stays_failed(serve):
    replies = iter([ProviderError("down", status=500)])

    def model(request):
        if error := next(replies, None):
            raise error
        return {"content": "fine"}

    async with serve(llm=None, in_process=model) as ann:
        failed = await ann.task("hello", contextId="a", messageId="same")
        assert state_of(failed) == "FAILED"
        assert await ann.task("hello", contextId="a", messageId="same") == failed
        async with watching(ann) as page:
            await act(ann, "retry")
            await page.until("done", chat="fine")
        assert state_of(await ann.a2a("GetTask", id=failed["id"])) == "FAILED"


async def test_an_edit_of_the_wrong_type_is_refused_and_the_task_still_waits(serve):
    async with serve() as ann:
        task = await ann.task("refund 5")
        wrong = await ann.task({"data": {"approved": True, "editedArgs": {"amount": "lots"}}}, taskId=task["id"])
        assert wrong == -32602 or state_of(wrong) == "INPUT_REQUIRED"
        assert answer_of(await ann.task("yes", taskId=task["id"])).endswith("refunded 5")


async def test_a_store_with_no_mailbox_still_serves_tasks(serve, model, tmp_path):
    async with SqliteStore(tmp_path / "own.db") as store, serve(store=types.SimpleNamespace(open=store.open)) as ann:
        running = await ann.task("wait", contextId="c", wait=False)
        await model.waiting.wait()
        assert state_of(await ann.a2a("CancelTask", id=running["id"])) == "CANCELED"
        first, again = [await ann.task("hello", contextId="c", messageId="same") for _ in range(2)]
    assert first == again and answer_of(first) == "You said hello" and len(model.requests) == 2


async def test_the_console_carries_on_after_a_restart_with_a_correction_and_a_queued_message(serve, model):
    async with serve(shutdown_ms=0) as ann:
        await act(ann, "send", text="wait")
        await model.waiting.wait()
        await act(ann, "send", text="in French")
        await act(ann, "send", text="see", files=[file("a.txt", b"notes")])
    async with serve() as ann, watching(ann) as page:
        await page.until("running", chat="in French", scheduled="Waits for its turn")
        model.release.set()
        await page.until("done", chat="You said see")
        assert page["scheduled"].text == ""
    assert [str(model.heard()).count(word) for word in ("wait", "in French", "notes")] == [1, 1, 1]


async def test_stop_keeps_a_message_that_came_before_a_restart(serve, model):
    async with serve(shutdown_ms=0) as ann:
        await act(ann, "send", text="wait")
        await model.waiting.wait()
    async with serve() as ann, watching(ann) as page:
        await page.until("running")
        assert (await ann.post("/console/stop", json={"conversation": "a"})).json()["unsent"] == []
        await page.until("interrupted", chat="wait")


async def test_a_message_that_is_sent_again_after_a_restart_runs_once(serve, model):
    for _ in range(2):
        async with serve() as ann, watching(ann) as page:
            for _ in range(2):
                await act(ann, "send", text="hello", message_id="m")
                await page.until("done")
            assert page["chat"].text.split("\n")[:3] == ["hello", "You said hello", ""]
    assert len(model.requests) == 1


async def test_steering_text_that_is_sent_again_after_a_restart_counts_once(serve, model):
    async with serve(shutdown_ms=0) as ann:
        await act(ann, "send", text="wait")
        await model.waiting.wait()
        await act(ann, "send", text="ALSO", message_id="s")
    async with serve() as ann, watching(ann) as page:
        await act(ann, "send", text="ALSO", message_id="s")
        model.release.set()
        await page.until("done")
        await ann.run("a", "last")
    assert str(model.heard()).count("ALSO") == 1


async def test_an_edit_that_could_not_start_is_shown_and_starts_at_its_callers_request(serve, model, monkeypatch):
    monkeypatch.setattr(_worker, "FIRST_PAUSE", 2 * PATIENCE)
    monkeypatch.setattr(_worker, "LONGEST_PAUSE", 2 * PATIENCE)
    options, setups = {"authenticate": lambda request: Caller("ann", deps="Ann")}, [{}]
    async with serve(setup=lambda key: setups.pop(), **options) as ann, watching(ann) as page:
        await act(ann, "send", text="one")
        await page.until("done")
        await act(ann, "redo", mark=page["chat"].values("data-mark")[0], text="edited")
        await page.until(chat="You said one", scheduled="edited")
    asked = trio.Event()

    async def setup(key):
        asked.set()

    async with serve(setup=setup, **options) as ann:
        await asked.wait()
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert [entry.text for entry in await ann.store.scheduled()] == ["edited"]
        async with watching(ann) as page:
            await page.until("done", chat="You said edited")
    assert model.heard() == ["edited"]


async def test_a_turn_that_no_request_began_tells_its_silence_and_lets_a_child_be_stopped(serve, model, monkeypatch):
    monkeypatch.setattr("toolnexus.integrations.web._console._feed.SILENCE_SECONDS", 0)
    monkeypatch.setattr("toolnexus.integrations.web._console._routes.STOP_SECONDS", 1)
    async with serve() as here:
        await submit_from_a_script(here, "ann/a", "delegate wait")
        await model.waiting.wait()
        async with serve() as there, watching(there) as page:
            await page.until(lambda: page.event["silence"].startswith("No step has finished for"))
            await act(there, "send", text="later")
            assert "another server" in await act(there, "stop", agent="root/clerk.1/reader.1", expect=409)
            await act(here, "stop", agent="root/clerk.1/reader.1")
            await page.until("done", chat="You said later")


async def submit_from_a_script(client, key, text, **when):
    async with open_conversations(agent("clerk", does=""), store=client.store, work=False) as chats:
        return await chats.submit(key, text, **when)


async def test_the_console_shows_what_is_scheduled_and_cancels_it(serve):
    async with serve() as ann, watching(ann) as page:
        timer = await submit_from_a_script(ann, "ann/a", "Ask <if> it came.", at=timedelta(days=3))
        await submit_from_a_script(ann, "ann/a", "Sum up.", cron="0 8 1 6 *", timezone="Europe/Oslo")
        await submit_from_a_script(ann, "ann/ab", "Another conversation's.", at=timedelta(days=1))
        await page.until(scheduled="Repeats: 0 8 1 6 * (Europe/Oslo)")
        assert "Ask <if> it came." in page["scheduled"].text and "Another" not in page["scheduled"].text
        assert {each["status"] for each in (await ann.get("/console/conversations")).json()} == {"scheduled"}
        await act(ann, "cancel", message_id=timer)
        await page.until(lambda: "came" not in page["scheduled"].text)
        assert "no longer waits" in await act(ann, "cancel", message_id=timer, expect=404)
        assert len(await ann.store.scheduled()) == 2


@pytest.mark.parametrize("options", [{}, {"store": None}], ids=["stored", "in-memory"])
async def test_stop_leaves_the_message_that_waits(serve, model, options):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="delegate wait")
        await model.waiting.wait()
        await act(ann, "send", text="see", files=[file("a.txt", b"notes")])
        await page.until(scheduled="Waits for its turn")
        await act(ann, "stop")
        await page.until("done", chat="You said see")
        assert page["chat"].text.count("You said see") == 1
