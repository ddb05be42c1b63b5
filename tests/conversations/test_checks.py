import asyncio
import hashlib

import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support.cast import yes
from support.desk import CARD, Desk, no_cards, redact
from support.shop import assert_valid, said, shown

from toolnexus import ConfigError
from toolnexus._journal._state import digest_of
from toolnexus.agents import InboxItem, open_conversations
from toolnexus.integrations.otel import Tracing
from toolnexus.stores import open_store


def serve(desk, options, **more):
    return open_conversations(desk.triage, **{"in_process": desk.model, **options, **more})


def all_bytes(where, folder):
    """SQLite's files as they are on the disk, or every row of PostgreSQL's tables."""
    if not where.startswith("postgres"):
        return b"".join(path.read_bytes() for path in folder.glob("runs.db*") if path.is_file())
    import psycopg

    with psycopg.connect(where) as db:
        tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()").fetchall()
        return repr([db.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables]).encode()


async def result_of(chats, key, id):
    async with chats.attach(key, id) as events:
        seen = [event async for event in events]
    return events.result, seen


def raises(event):
    if CARD in event["text"]:
        raise ValueError(f"found {CARD}")


@pytest.mark.parametrize("check", [redact, no_cards, raises])
async def test_what_a_check_removed_is_in_no_request_event_span_log_or_byte_of_the_store(
    where, tmp_path, check, caplog
):
    desk, seen, exporter, provider = (
        Desk(on_input=[check], on_output=[check]),
        [],
        InMemorySpanExporter(),
        TracerProvider(),
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracing, text = Tracing(tracer_provider=provider), f"my card is {CARD}"

    async def model(request):
        reply = await desk.model(request)
        return {"content": text} if request["messages"][-1]["content"] == "tell me" else reply

    async def stream(prompt, id):
        async with chats.stream("k", prompt, message_id=id) as events:
            seen.extend([event async for event in events] + events.result.messages)

    options = {"in_process": model, "on_metric": tracing, "hooks": tracing.content_hooks}
    async with open_store(where) as store, serve(desk, options, store=store) as chats:
        for id, prompt in enumerate([text, "tell me", "to billing", text, "tell me", "x" * 5000]):
            await stream(prompt, str(id))
        for message in text, InboxItem(text, from_="user"):
            seen += (await result_of(chats, "k", await chats.submit("k", message)))[1]
        await chats.submit("k", text, cron="0 8 * * *")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream, "hang", "last")
            await desk.hanging.wait()
            assert await chats.steer("k", text) == (check is redact)
            desk.go_on.set()
        await chats.fork("k", "copy")
        seen += [await chats.dialogue("k"), await chats.history("k"), await store.runs()]
        stored = await trio.to_thread.run_sync(all_bytes, where, tmp_path)
    spans = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert "tell me" in spans and b"tell me" in stored and "tell me" in str(seen)
    assert CARD not in f"{desk.requests} {seen} {spans} {caplog.text}"
    for trace in CARD, digest_of(text), hashlib.sha256(text.encode()).hexdigest()[:32]:
        assert trace.encode() not in stored


async def test_a_refused_message_changes_nothing_and_its_id_stays_free(options):
    desk = Desk(on_input=[no_cards])
    async with serve(desk, options) as chats:
        [request] = (await chats.send("k", "pay 1")).requests
        result = await chats.send("k", CARD, message_id="m", if_pending="decline")
        assert (result.status, result.limit, result.text) == ("incomplete", "blocked", "no card numbers")
        assert (await chats.resume("k", yes(request))).text == "triage: paid 1"
        assert (await chats.send("k", "hello", message_id="m")).text == "triage: hello"


async def test_the_conversation_goes_on_after_a_refused_answer(options):
    desk = Desk(on_output=[no_cards])
    async with serve(desk, options) as chats:
        for _ in range(2):
            assert (await chats.send("k", CARD, message_id="m")).limit == "blocked"
        assert (await chats.send("k", "hello")).text == "triage: hello"
        assert (await shown(chats), len(desk.requests)) == ([CARD, "hello", "triage: hello"], 2)
        assert_valid(await chats.history("k"))


async def test_a_submitted_message_is_checked_once_with_the_deps_of_setup_and_a_refusal_is_delivered(options):
    seen, delivered, done = [], [], trio.Event()

    async def deliver(key, id, result):
        delivered.append((result.limit, result.text))
        if len(delivered) == 2:
            done.set()

    desk = Desk(on_input=[lambda event: seen.append((event["run_id"], event["deps"])), no_cards])
    async with serve(desk, options, setup=lambda key: {"deps": key.upper()}, on_result=deliver) as chats:
        id = await chats.submit("k", CARD)
        await chats.submit("k", "hello")
        await done.wait()
        assert (await chats.result("k", id)).limit == "blocked"
    assert (set(delivered), seen) == ({("blocked", "no card numbers"), (None, "triage: hello")}, [("k", "K")] * 2)


async def test_another_agents_checks_apply_while_it_has_the_conversation_also_to_mail_that_waited(options):
    desk = Desk(billing={"on_input": [redact]})
    async with serve(desk, options) as chats:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chats.send, "k", "hang")
            await desk.hanging.wait()
            await chats.submit("k", "to billing")
            waiting = await chats.submit("k", CARD)
            desk.go_on.set()
        assert (await result_of(chats, "k", waiting))[0].text == "billing: [card]"
        assert (await chats.send("other", CARD, message_id="m")).text == f"triage: {CARD}"
        await chats.handoff("other", "billing")
        assert (await chats.send("other", CARD, message_id="m")).text == f"triage: {CARD}"


async def test_append_checks_what_the_user_says(options):
    async with serve(
        Desk(), options, on_input=[lambda event: "rude" if "!" in event["text"] else redact(event)]
    ) as chats:
        await chats.append("k", CARD, role="user")
        with pytest.raises(ConfigError, match="refused the text: rude"):
            await chats.append("k", "no!", role="user")
        await chats.append("k", "Done!", role="assistant")
        assert await shown(chats) == ["[card]", "Done!"]


async def test_an_interrupt_ends_a_message_that_is_being_checked(options):
    checking, go_on, results = trio.Event(), trio.Event(), []

    async def check(event):
        checking.set()
        await go_on.wait()

    async def send():
        results.append(await chats.send("k", "hello"))

    desk = Desk(on_input=[check])
    async with serve(desk, options) as chats, trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await checking.wait()
        nursery.start_soon(chats.interrupt, "k")
        await trio.testing.wait_all_tasks_blocked()
        go_on.set()
    assert (results[0].status, said(results[0].messages), desk.requests) == ("interrupted", [], [])


def test_checks_souls_and_handoffs_work_on_asyncio(where):
    async def check(event):
        await asyncio.sleep(0)
        return redact(event)

    async def soul(deps):
        await asyncio.sleep(0)
        return f"You work for {deps}."

    async def main():
        desk = Desk(on_input=[check], on_output=[check])
        desk.billing.soul = soul
        async with open_store(where) as store, serve(desk, {"store": store}, deps="Acme") as chats:
            await chats.handoff("k", "billing")
            result, _ = await result_of(chats, "k", await chats.submit("k", CARD))
            assert (result.text, result.messages[0]["content"]) == ("billing: [card]", "You work for Acme.")
            assert (await chats.send("k", "to legal")).agent == "legal"

    asyncio.run(main())
