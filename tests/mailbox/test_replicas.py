"""Submitted messages across replicas, shutdowns and deploys."""

import contextlib
import sqlite3
from datetime import timedelta

import pytest
import trio
from support.cast import member, yes
from support.mailbox_kit import Delivered, outcome, serve
from support.shop import Shop, said

from toolnexus._conversations._mailbox import _delivery, _worker
from toolnexus.agents import open_conversations
from toolnexus.testing import ScriptedModel


async def cut_short(store, *more, **options):
    """Leave the message "1" as a replica does that dies in its turn."""
    shop = Shop()
    async with serve(shop, store, shutdown_ms=0, **options) as chats:
        await chats.submit("k", "hang", message_id="1")
        await shop.hanging.wait()
        for text in more:
            await chats.submit("k", text, message_id=text)


def patient_shop():
    shop = Shop()
    shop.go_on.set()
    return shop


async def test_a_replica_that_does_not_work_leaves_its_mail_to_one_that_does(store, other):
    idle, working = Shop(), Shop()
    async with serve(idle, store, work=False) as front:
        id = await front.submit("k", "hello")
        async with serve(working, other):
            assert (await outcome(front, "k", id)).text == "re: hello"
    assert (len(idle.requests), len(working.requests)) == (0, 1)


async def test_mail_is_only_for_the_replicas_of_its_agent(db):
    async with serve(Shop(), db, work=False) as chats:
        await chats.submit("k", "hello")
    async with open_conversations(member("another"), in_process=ScriptedModel(["ok"]), store=db) as chats:
        await outcome(chats, "own", await chats.submit("own", "hello", at=timedelta(seconds=0.1)))
        assert await chats.scheduled() == []
    assert [(each.key, each.agent) for each in await db.scheduled()] == [("k", "clerk")]


async def test_messages_from_two_replicas_run_once_each_and_in_order(store, other):
    shop, texts = Shop(), [f"number {number}" for number in range(20)]
    async with serve(shop, store) as a, serve(shop, other) as b:
        ids = [await (a if number % 2 else b).submit("k", text) for number, text in enumerate(texts)]
        await outcome(a, "k", ids[-1])
        assert said(await b.history("k")) == texts and len(shop.requests) == 20


async def test_the_next_replica_carries_on_a_cut_turn_with_no_caller(store):
    await cut_short(store, "queued")
    delivered = Delivered()
    async with serve(patient_shop(), store, on_result=delivered) as chats:
        assert {id: result.text for id, result in await delivered.first(2)} == {"1": "re: hang", "queued": "re: queued"}
        assert said(await chats.history("k")) == ["hang", "queued"]


async def test_a_cancelled_block_keeps_its_turn_for_the_next_replica(db):
    shop = Shop()
    with trio.CancelScope() as scope:
        async with serve(shop, db) as chats:
            await chats.submit("k", "hang", message_id="1")
            await shop.hanging.wait()
            scope.cancel()
            await trio.sleep_forever()
    async with serve(patient_shop(), db) as chats:
        assert (await outcome(chats, "k", "1")).text == "re: hang"


async def test_a_send_after_a_crash_finishes_the_submitted_message_first(store):
    await cut_short(store)
    async with serve(patient_shop(), store, work=False) as chats:
        assert (await chats.send("k", "any news?")).text == "re: any news?"
        assert (await outcome(chats, "k", "1")).text == "re: hang"
        assert said(await chats.history("k"), "assistant") == ["re: hang", "re: any news?"]


async def test_an_approved_call_runs_after_the_replica_that_took_the_answer_has_gone(store):
    shop = Shop()
    async with serve(shop, store, work=False) as chats:
        id = await chats.submit("k", yes((await chats.send("k", "pay 5")).pending))
    async with serve(shop, store) as chats:
        assert ((await outcome(chats, "k", id)).status, shop.paid) == ("done", [5])


async def test_cancel_stops_a_turn_on_another_replica(store, other):
    shop = Shop()
    async with serve(shop, store) as a, serve(shop, other, work=False) as b:
        first, second = await b.submit("k", "hang"), await b.submit("k", "next")
        await shop.hanging.wait()
        assert await b.cancel("k", first)
        assert [(await outcome(a, "k", id)).status for id in (first, second)] == ["interrupted", "done"]


async def test_cancel_ends_a_cut_turn_that_no_replica_has_taken_up(store):
    await cut_short(store)
    shop = Shop()
    async with serve(shop, store, work=False) as chats:
        assert await chats.cancel("k", "1")
        assert (await chats.result("k", "1")).status == "interrupted" and not shop.requests


async def test_the_store_itself_cancels_with_no_agent(store):
    await cut_short(store, "queued", "kept")
    assert [await store.cancel("k", id) for id in ("1", "queued", "unknown")] == [True, True, False]
    async with serve(Shop(), store) as chats:
        statuses = [(await outcome(chats, "k", id)).status for id in ("1", "queued", "kept")]
    assert statuses == ["interrupted", "interrupted", "done"]


async def test_mail_from_a_replica_with_setup_waits_for_a_replica_with_setup(store):
    async with serve(Shop(), store, work=False, setup=lambda key: {"deps": key}) as chats:
        id = await chats.submit("k", "hello")
    async with serve(Shop(), store) as chats:
        await outcome(chats, "other", await chats.submit("other", "hello", at=timedelta(seconds=0.1)))
        assert [each.message_id for each in await chats.scheduled()] == [id]
        async with serve(Shop(), store, setup=lambda key: {"deps": key}):
            assert (await outcome(chats, "k", id)).status == "done"


async def test_a_delivery_that_a_shutdown_cut_is_made_by_the_next_replica(store, monkeypatch):
    monkeypatch.setattr(_delivery, "LEASE", 0.1)
    cut, delivered = Delivered(), Delivered()

    async def hang(*args):
        await cut(*args)
        await trio.sleep_forever()

    async with serve(Shop(), store, on_result=hang, shutdown_ms=0) as chats:
        await chats.submit("k", "pay 5", message_id="1")
        [(_, first)] = await cut.first(1)
    async with serve(Shop(), store, on_result=delivered):
        assert await delivered.first(1) == [("1", first)]


async def test_a_redelivery_that_meets_a_closing_replica_is_left_to_the_next(store, monkeypatch, caplog):
    begun, delivered = trio.Event(), Delivered()

    async def read_once_closing(directory, *args, read=_delivery.read_message):
        begun.set()
        while directory.is_open:  # noqa: ASYNC110
            await trio.sleep(0.01)
        return await read(directory, *args)

    async with serve(Shop(), store, on_result=delivered, work=False) as front, serve(Shop(), store):
        await outcome(front, "k", await front.submit("k", "hello", message_id="1"))
    with monkeypatch.context() as patch:
        patch.setattr(_delivery, "read_message", read_once_closing)
        async with serve(Shop(), store, on_result=delivered):
            await begun.wait()
    async with serve(Shop(), store, on_result=delivered):
        assert [id for id, _ in await delivered.first(1)] == ["1"]
    assert not caplog.records


async def test_a_replica_with_no_on_result_leaves_the_delivery_to_one_that_has_it(db):
    delivered = Delivered()
    async with serve(Shop(), db, on_result=delivered, work=False) as front, serve(Shop(), db):
        await outcome(front, "k", await front.submit("k", "hello", message_id="1"))
    async with serve(Shop(), db, on_result=delivered):
        assert [(id, result.text) for id, result in await delivered.first(1)] == [("1", "re: hello")]


async def test_a_long_queue_does_not_starve_a_caller_on_another_replica(store, other, monkeypatch):
    monkeypatch.setattr(_worker, "LONGEST_HOLD", 0.05)
    busy = trio.Event()

    async def model(request):
        busy.set()
        await trio.sleep(0.06)
        return {"content": "ok"}

    options = {"in_process": model, "shutdown_ms": 0}
    async with open_conversations(member("a"), store=other, work=False, **options) as b:
        for _ in range(30):
            await b.submit("k", "queued")
        async with open_conversations(member("a"), store=store, **options):
            await busy.wait()
            await b.send("k", "a caller")
            assert await b.scheduled()


async def test_a_backlog_runs_a_few_at_a_time_and_lets_fresh_mail_go_first(db, monkeypatch):
    monkeypatch.setattr(_worker, "PAGE", 16)
    order, delivered, peak = [], Delivered(), 0

    async def model(request):
        nonlocal peak
        order.append(request["messages"][-1]["content"])
        peak = max(peak, len(chats._directory.busy.keys() - order))  # not those that wait for a slow last commit
        await trio.sleep(0.01)
        return {"content": "ok"}

    options = {"in_process": model, "store": db, "max_concurrent_turns": 8}
    async with open_conversations(member("a"), work=False, **options) as front:
        async with trio.open_nursery() as nursery:
            for number in range(200):
                nursery.start_soon(front.submit, f"k{number}", f"k{number}")
        async with open_conversations(member("a"), on_result=delivered, **options) as chats:
            await delivered.first(20)
            await front.submit("fresh", "fresh")
            await delivered.first(201)
    assert len(order) == 201 and order.index("fresh") < 150 and peak < 60


async def test_prune_keeps_a_conversation_that_has_mail(store):
    async with serve(Shop(), store) as chats:
        for key in "waits", "over":
            await outcome(chats, key, await chats.submit(key, "hello"))
        await chats.submit("waits", "later", at=timedelta(days=3))
    assert await store.prune(older_than_ms=0) == 1
    assert [run.run_id for run in await store.runs()] == ["waits"]


@pytest.mark.parametrize("state", ["waiting", "cut"])
async def test_damaged_mail_ends_with_an_error_and_holds_up_no_other(db, tmp_path, state):
    await cut_short(db, "2", "3")
    id = "2" if state == "waiting" else "1"
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as raw, raw:
        raw.execute("UPDATE toolnexus_mail SET body = x'7b' WHERE message_id = ?", (id.encode(),))
    async with serve(patient_shop(), db) as chats:
        assert (await outcome(chats, "k", "3")).status == "done"
        assert "damaged" in (await outcome(chats, "k", id)).text


async def test_interrupt_ends_the_turn_on_another_replica_and_not_what_is_queued_there(store, other):
    shop, sent = Shop(), []

    async def send():
        sent.append((await working.send("k", "from a caller")).status)

    async with serve(shop, store) as working, serve(Shop(), other, work=False) as front, trio.open_nursery() as nursery:
        ids = [await front.submit("k", text) for text in ("hang", "second", "third")]
        await shop.hanging.wait()
        nursery.start_soon(send)
        await front.interrupt("k")
        assert [(await outcome(front, "k", id)).status for id in ids] == ["interrupted", "done", "done"]
    assert sent == ["done"]
