"""A message that takes the place of another, and steering text that comes twice."""

import pytest
import trio
from support.mailbox_kit import outcome, serve
from support.shop import Shop, shown

from toolnexus import ConfigError


def no_secrets(event):
    return "no secrets" if "secret" in event["text"] else None


async def send_all(chats, *texts):
    for text in texts:
        await chats.send("k", text, message_id=text)


async def test_a_message_replaces_another_once(any_store):
    async with serve(shop := Shop(), any_store) as chats:
        await send_all(chats, "one", "two", "three")
        for _ in range(2):
            await chats.send("k", "edited", message_id="4", replaces="two")
        assert await shown(chats) == ["one", "re: one", "edited", "re: edited"] and len(shop.requests) == 4


async def test_each_attempt_regenerates_once(any_store):
    async with serve(shop := Shop(), any_store) as chats:
        await chats.send("k", "one", message_id="1", attempt_id="a")
        for attempt in "abab":
            await chats.send("k", "one", message_id="1", attempt_id=attempt, replaces="1")
        assert await shown(chats) == ["one", "re: one"] and len(shop.requests) == 2


async def test_a_refused_message_replaces_nothing(any_store):
    async with serve(Shop(on_input=[no_secrets]), any_store) as chats:
        await send_all(chats, "one")
        assert (await chats.send("k", "a secret", replaces="one")).limit == "blocked"
        with pytest.raises(ConfigError, match="no message with the id 'nope'"):
            await chats.send("k", "two", replaces="nope")
        with pytest.raises(ConfigError, match="needs a prompt"):
            await chats.send("k", None, replaces="one")
        assert await shown(chats) == ["one", "re: one"]


async def test_steering_text_with_an_id_counts_once(any_store):
    async with serve(shop := Shop(), any_store) as chats:
        id = await chats.submit("k", "hang")
        await shop.hanging.wait()
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(lambda: chats.steer("k", "also", message_id="s"))
        assert await chats.steer("k", "also", message_id="s")
        shop.go_on.set()
        await outcome(chats, "k", id)
        await chats.send("k", "also", message_id="s")
        await outcome(chats, "k", await chats.submit("k", "also", message_id="s"))
        assert (await shown(chats)).count("also") == 1


async def test_a_submitted_edit_is_carried_out_by_the_next_replica(store, other):
    async with serve(Shop(), store, work=False) as chats:
        await send_all(chats, "one", "two")
        await chats.submit("k", "edited", message_id="3", replaces="two")
        with pytest.raises(ConfigError, match="no message with the id 'nope'"):
            await chats.submit("k", "edited", replaces="nope")
        assert "two" in await shown(chats)
    async with serve(Shop(), other) as chats:
        await outcome(chats, "k", "3")
        await chats.submit("k", "edited", message_id="3", replaces="two")
        assert await shown(chats) == ["one", "re: one", "edited", "re: edited"]


async def test_a_message_that_is_still_queued_can_be_edited(any_store):
    async with serve(shop := Shop(), any_store) as chats:
        await chats.submit("k", "hang")
        await shop.hanging.wait()
        edit = await chats.submit("k", "edited", replaces=await chats.submit("k", "tpyo"))
        shop.go_on.set()
        await outcome(chats, "k", edit)
        assert await shown(chats) == ["hang", "re: hang", "edited", "re: edited"]


async def test_a_submitted_message_that_was_refused_can_be_edited(any_store):
    async with serve(Shop(on_input=[no_secrets]), any_store) as chats:
        await send_all(chats, "one")
        refused = await chats.submit("k", "a secret")
        assert (await outcome(chats, "k", refused)).limit == "blocked"
        await outcome(chats, "k", await chats.submit("k", "edited", replaces=refused))
        assert await shown(chats) == ["one", "re: one", "edited", "re: edited"]
