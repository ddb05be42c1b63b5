"""What one conversation may hold up, and what it may cost to keep or to read."""

import pytest
import trio
import trio.testing
from support.shop import Shop, said, serve

from toolnexus.agents import InboxFull
from toolnexus.stores import SqliteStore


async def send_for(results, chats, prompt):
    results[prompt] = (await chats.send("k", prompt)).status


async def test_an_interrupt_leaves_the_messages_queued_on_another_replica(tmp_path):
    shop, options, results = Shop(), {"store": SqliteStore(tmp_path / "db")}, {}
    async with serve(shop, options) as busy, serve(shop, options) as other, trio.open_nursery() as nursery:
        nursery.start_soon(send_for, results, busy, "hang")
        await shop.hanging.wait()
        nursery.start_soon(send_for, results, busy, "next")
        await trio.testing.wait_all_tasks_blocked()
        await other.interrupt("k")
    assert results == {"hang": "interrupted", "next": "done"}


async def test_more_than_inbox_cap_queued_messages_are_refused(options):
    shop, results = Shop(), {}
    async with serve(shop, options | {"inbox_cap": 2}) as chats:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_for, results, chats, "hang")
            await shop.hanging.wait()
            for prompt in "one", "two":
                nursery.start_soon(send_for, results, chats, prompt)
                await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(InboxFull, match="inbox_cap"):
                await chats.send("k", "three")
            shop.go_on.set()
        assert said(await chats.history("k")) == ["hang", "one", "two"]


@pytest.mark.parametrize(("length", "loaded"), [(10, 4), (100_000, 1)])
async def test_large_conversations_take_the_room_of_many_under_max_loaded(tmp_path, length, loaded):
    async with serve(Shop(), {"store": SqliteStore(tmp_path / "db"), "max_loaded": 4}) as chats:
        for key in "abcd":
            await chats.send(key, "x" * length)
        assert len(chats._directory.idle) == loaded


async def test_result_does_not_read_the_whole_conversation(store, monkeypatch):
    async with serve(Shop(), {"store": store}) as chats:
        for number in range(12):
            await chats.send("k", f"{number} " + "x" * 500, message_id=str(number))
    monkeypatch.setattr(store, "_records", None)
    assert not any(b'"0 x' in record for record in (await store._peek("k")).records)
    async with serve(Shop(), {"store": store}) as chats:
        assert (await chats.result("k", "0")).text.startswith("re: 0 x")
