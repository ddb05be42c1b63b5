import sys

import pytest
import trio
import trio.testing
from support.cast import member, yes
from support.shop import ReleasedStore, Shop, said

from toolnexus import ConfigError
from toolnexus.agents import Budget, ConversationBusy, HandleStateError, open_conversations
from toolnexus.stores import RunLocked, SqliteStore, StoreError, open_store


def serve(shop, store, **options):
    return open_conversations(shop.clerk, in_process=shop.model, store=store, **options)


async def test_replicas_take_turns_and_see_what_the_other_added(where):
    shop = Shop()
    prompts = [f"{number} " + "x" * 300 for number in range(40)]  # enough for several snapshots
    async with open_store(where) as one, open_store(where) as two, serve(shop, one) as a, serve(shop, two) as b:
        request = (await a.send("k", "ask pay 5")).pending
        for number, prompt in enumerate(prompts):
            await (a if number % 3 else b).send("k", prompt)
        async with serve(shop, one) as newcomer:
            await newcomer.resume("k", yes(request))
        await a.send("k", "last")
        assert shop.requests[-1]["messages"] == (await b.history("k"))[:-1]
        assert said(shop.requests[-1]["messages"])[1:41] == prompts and shop.paid == [5]


async def test_a_key_that_another_replica_holds(where):
    shop, statuses = Shop(), []

    async def hang():
        statuses.append((await a.send("k", "hang")).status)

    async with (
        open_store(where) as one,
        open_store(where) as two,
        serve(shop, one) as a,
        serve(shop, two, lock_wait_ms=50) as impatient,
        serve(shop, two) as b,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hang)
            await shop.hanging.wait()
            with pytest.raises(RunLocked):
                await impatient.send("k", "not stored")
            with pytest.raises(ConversationBusy):
                await b.send("k", "not stored", if_busy="reject")
            assert (await b.send("k", "stop", if_busy="interrupt")).text == "re: stop"
        assert statuses == ["interrupted"] and said(await a.history("k")) == ["stop"]
        await b.delete("k")
        await a.send("k", "anew")
        assert said(shop.requests[-1]["messages"]) == ["anew"]


async def test_todays_soul_and_budget_apply_to_an_old_conversation(store):
    old, new = Shop(soul="Old.", budget=Budget(max_tokens=15)), Shop(soul="New.")
    async with serve(old, store) as chats:
        await chats.send("k", "one")
        assert (await chats.send("k", "two")).limit == "maxTokens"
    async with serve(new, store) as chats:
        assert (await chats.send("k", "three")).status == "done"
    assert said(new.requests[-1]["messages"], "system") == ["New."]


async def test_a_run_that_is_no_conversation_is_left_alone(store):
    shop = Shop()
    await member("a").run("hello", in_process=shop.model, store=store, run_id="r")
    async with serve(shop, store) as chats:
        with pytest.raises(ConfigError, match="no conversation"):
            await chats.send("r", "hello")


async def test_a_store_of_the_hosts_own_holds_conversations_too():
    shop, store = Shop(), ReleasedStore()
    async with serve(shop, store) as chats:
        request = (await chats.send("k", "pay 5", message_id="1")).pending
        await chats.send("k", "hello", message_id="2")
    async with serve(shop, store) as chats:
        assert (await chats.send("k", "hello", message_id="2")).text == "re: hello"
        await chats.resume("k", yes(request))
        assert said(await chats.history("k"))[:2] == ["pay 5", "hello"] and shop.paid == [5]


DIES = """
import os, sys, trio
from toolnexus.agents import agent, open_conversations
from toolnexus.stores import open_store

async def main():
    async with open_store(sys.argv[1]) as store:
        async with open_conversations(agent("clerk", does="x"), store=store, in_process=lambda _: os._exit(9)) as chats:
            result = await chats.send("k", "fatal", message_id="m")
    print(result.status, result.text)

trio.run(main)
"""


async def die(where):
    return await trio.run_process([sys.executable, "-c", DIES, where], check=False, capture_stdout=True)


@pytest.mark.parametrize(("id", "asked"), [("m", ["fatal"]), ("other", ["fatal", "new"])])
async def test_a_killed_turn_is_carried_on_by_its_own_id_and_ended_by_any_other(tmp_path, id, asked):
    shop, where = Shop(), str(tmp_path / "runs.db")
    assert (await die(where)).returncode == 9
    async with open_store(where) as store, serve(shop, store) as chats:
        await chats.send("k", asked[-1], message_id=id)
        assert said(await chats.history("k")) == asked
        assert (await chats.send("k", "fatal", message_id="m")).status == ("done" if id == "m" else "interrupted")


async def test_a_repeat_carries_on_the_cut_turn_that_took_up_its_deferred_call(store):
    shop = Shop()

    async def hang(request):
        shop.hanging.set()
        await trio.sleep_forever()

    async with serve(shop, store) as chats:
        request = (await chats.send("k", "pay 5", message_id="1")).pending
        await chats.send("k", "hello", message_id="2")
    async with trio.open_nursery() as nursery:
        with trio.CancelScope() as replica:
            async with open_conversations(shop.clerk, in_process=hang, store=store) as chats:
                nursery.start_soon(chats.resume, "k", yes(request))
                await shop.hanging.wait()
                replica.cancel()
    async with serve(shop, store) as chats:
        carried_on = await chats.send("k", "pay 5", message_id="1")
        assert carried_on.status == "done" and "paid" in carried_on.text and shop.paid == [5]
        assert (await chats.result("k", "1")).text == carried_on.text
        assert (await chats.result("k", "2")).text == "re: hello"


async def test_a_resume_of_two_turns_keeps_the_second_if_the_replica_closes_between_them(store):
    shop, replica, results = Shop(), trio.CancelScope(), []

    async def close_as_the_turn_ends(metric):
        if metric["event"] == "run":
            replica.cancel()
            await trio.testing.wait_all_tasks_blocked()

    async def resume(chats):
        results.append(await chats.resume("k", yes(deferred), yes(current)))

    async with serve(shop, store) as chats:
        deferred = (await chats.send("k", "pay 5")).pending
        current = (await chats.send("k", "pay 6")).pending
    async with trio.open_nursery() as nursery:
        with replica:
            async with serve(shop, store, on_metric=close_as_the_turn_ends) as chats:
                nursery.start_soon(resume, chats)
                await trio.sleep_forever()
    assert results[0].status == "interrupted" and "the work is kept" in results[0].text and shop.paid == [6]
    async with serve(shop, store) as chats:
        assert (await chats.resume("k")).status == "done" and shop.paid == [6, 5]


async def test_a_turn_that_has_killed_its_process_five_times_ends_with_an_error(tmp_path):
    where = str(tmp_path / "runs.db")
    assert [(await die(where)).returncode for _ in range(5)] == [9] * 5
    assert (await die(where)).stdout.startswith(b"error the process has died 5 times")


async def test_a_repeat_on_another_replica_waits_and_stops_nothing(tmp_path):
    shop, store = Shop(), SqliteStore(tmp_path / "db")

    async def repeat():
        with pytest.raises(RunLocked):
            await b.send("k", "hang", message_id="m", if_busy="interrupt")

    async with serve(shop, store) as a, serve(shop, store, lock_wait_ms=0) as b, a.stream("k", "hang", message_id="m"):
        await shop.hanging.wait()
        await repeat()
        assert (await b.inspect("k")).state == (await a.inspect("k")).state == "running"


async def test_an_interrupt_that_meets_a_shutdown_raises_one_plain_error(tmp_path, monkeypatch):
    shop, asked, closing = Shop(), trio.Event(), trio.Event()

    async def ask_slowly(self, key):
        asked.set()
        with trio.CancelScope(shield=True):  # as a write that has begun is
            await closing.wait()
        raise StoreError("the store has gone")

    async def interrupt(chats):
        with pytest.raises(HandleStateError, match="are closed"):
            await chats.interrupt("k")

    monkeypatch.setattr(SqliteStore, "_ask_to_stop", ask_slowly)
    async with open_store(str(tmp_path / "runs.db")) as store, serve(shop, store) as a, trio.open_nursery() as nursery:
        nursery.start_soon(a.send, "k", "hang")
        await shop.hanging.wait()
        async with serve(shop, store) as b:
            nursery.start_soon(interrupt, b)
            await asked.wait()
        closing.set()
        shop.go_on.set()
