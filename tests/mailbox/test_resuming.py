"""On a replica that does not work, `resume` runs one conversation's due mail in the caller's task."""

import pytest
from support.mailbox_kit import outcome, serve
from support.shop import Shop, cancelled_after, said

from toolnexus.agents import Budget


async def test_resume_runs_the_next_due_message_of_its_key_and_no_other(any_store):
    async with serve(Shop(), any_store, work=False) as chats:
        first, *_ = [await chats.submit(key, text) for key, text in [("k", "one"), ("k", "two"), ("other", "three")]]
        async with chats.stream_resume("k") as events:
            assert [event.delta async for event in events if event.type == "text"] == ["re: one"]
        assert (await outcome(chats, "k", first)).text == events.result.text
        assert [each.text for each in await chats.scheduled()] == ["two", "three"]


async def test_resume_fires_a_schedule_that_is_due_under_its_own_options(any_store, skip_ahead):
    async with serve(Shop(), any_store, work=False) as chats:
        await chats.submit("k", "digest", cron="0 8 * * *")
        skip_ahead(days=3)
        assert (await chats.resume("k", budget=Budget(max_tokens=0))).status == "incomplete"
        assert [each.cron for each in await chats.scheduled()] == ["0 8 * * *"]


async def test_a_cancelled_resume_leaves_the_message_to_the_next(any_store):
    shop = Shop()
    async with serve(shop, any_store, work=False) as chats:
        await chats.submit("k", "hang")
        async with cancelled_after(shop.hanging, lambda: chats.resume("k")):
            pass
        shop.go_on.set()
        assert (await chats.resume("k")).text == "re: hang"
        assert said(await chats.history("k")) == ["hang"]


async def test_resume_raises_what_keeps_the_message_from_running(db):
    async with serve(Shop(), db, work=False, setup=lambda key: 1 / 0) as chats:
        await chats.submit("k", "hello")
        with pytest.raises(ZeroDivisionError):
            await chats.resume("k")
