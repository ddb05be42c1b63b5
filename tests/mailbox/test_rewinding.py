"""Submitted messages, when their conversation is rewound, forked or appended to."""

from datetime import timedelta

import pytest
import trio
from support.mailbox_kit import Delivered, follow, outcome, serve
from support.shop import Shop, shown

from toolnexus import ConfigError
from toolnexus.agents import TextEvent


async def streamed(chats, id):
    events, result = await follow(chats, "k", id)
    return "".join(event.delta for event in events if isinstance(event, TextEvent)), result.text


async def test_a_rewound_id_can_be_submitted_again(any_store):
    shop, delivered = Shop(), Delivered()
    async with serve(shop, any_store, on_result=delivered) as chats:
        for text in "first", "first", "edited":
            assert await streamed(chats, await chats.submit("k", text, message_id="må")) == (f"re: {text}",) * 2
            await chats.rewind("k", before="må")
            assert await chats.result("k", "må") is None
            with pytest.raises(ConfigError, match="no message"):
                await follow(chats, "k", "må")
        assert [result.text for _, result in await delivered.first(3)] == ["re: first", "re: first", "re: edited"]
    assert len(shop.requests) == 3


async def test_no_replica_gives_the_events_of_the_rewound_message(store, other):
    shop = Shop()
    async with serve(shop, store) as one, serve(shop, other, work=False) as two:
        await outcome(one, "k", await two.submit("k", "first", message_id="m"))
        await two.rewind("k", before="m")
        await two.send("k", "edited", message_id="m")
        assert await streamed(one, "m") == await streamed(two, "m") == ("re: edited",) * 2


async def test_a_slow_delivery_of_the_rewound_result_does_not_stand_for_the_new_one(any_store):
    delivered, tries, old_may_end = Delivered(), [], trio.Event()

    async def deliver(key, id, result):
        tries.append(result.text)
        if result.text == "re: first":
            await old_may_end.wait()
        elif tries.count(result.text) == 1:
            old_may_end.set()
            await trio.testing.wait_all_tasks_blocked()
            raise ConnectionError
        await delivered(key, id, result)

    async with serve(Shop(), any_store, on_result=deliver) as chats:
        await outcome(chats, "k", await chats.submit("k", "first", message_id="m"))
        await chats.rewind("k", before="m")
        await chats.submit("k", "edited", message_id="m")
        assert [result.text for _, result in await delivered.first(2)] == ["re: first", "re: edited"]


async def test_scheduled_mail_stays_with_the_original(any_store):
    async with serve(Shop(), any_store) as chats:
        await chats.send("k", "hello", message_id="1")
        await chats.submit("k", "later", message_id="2", at=timedelta(days=1))
        await chats.fork("k", "copy")
        await chats.rewind("k", before="1")
        assert [(each.key, each.message_id) for each in await chats.scheduled()] == [("k", "2")]


async def cut_short(shop, store):
    with trio.CancelScope() as replica:
        async with serve(shop, store) as chats:
            await chats.submit("k", "hang", message_id="m")
            await shop.hanging.wait()
            replica.cancel()
            await trio.sleep_forever()
    shop.go_on.set()


async def test_an_append_comes_after_the_submitted_turn_that_a_dead_replica_left(store):
    await cut_short(shop := Shop(), store)
    async with serve(shop, store, work=False) as chats:
        await chats.append("k", "Sam here.", role="assistant")
        assert await shown(chats) == ["hang", "re: hang", "Sam here."]


async def test_nobody_carries_on_a_turn_that_has_been_rewound(store):
    await cut_short(shop := Shop(), store)
    async with serve(shop, store, work=False) as chats:
        await chats.rewind("k", before="m")
    async with serve(shop, store) as chats:
        await outcome(chats, "k", await chats.submit("k", "next"))
        assert await shown(chats) == ["next", "re: next"]
