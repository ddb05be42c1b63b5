"""A workflow in a conversation parks while it waits, and the mailbox wakes it with no caller."""

from datetime import timedelta

import pytest
from support.mailbox_kit import Delivered, outcome

from toolnexus import Answer
from toolnexus.agents import Flow, InboxItem, open_conversations, workflow

DAY = timedelta(days=1)


@workflow
async def follow_up(flow: Flow, order: str) -> str:
    """Waits in each of the three ways."""
    await flow.sleep(DAY)
    reply = await flow.receive(timeout=DAY)
    answer = await flow.ask("Refund it?", timeout=DAY)
    return f"{order}: {reply and reply.text}, {answer.ok or answer.reason}, {flow.deps}"


async def test_a_sleep_and_both_timeouts_fire_with_no_caller(any_store, skip_ahead):
    delivered = Delivered()
    async with open_conversations(
        follow_up, store=any_store, on_result=delivered, setup=lambda key: {"deps": key}
    ) as chats:
        id = await chats.submit("k", "17")
        for count in 1, 2, 3:
            assert (await delivered.first(count))[-1][1].status == "pending"
            skip_ahead(days=1, minutes=1)
        _, result = (await delivered.first(4))[-1]
        assert result.output == (await outcome(chats, "k", id)).output == "17: None, expired, k"


async def test_each_wait_ends_on_a_new_replica(store, skip_ahead):
    async def on_a_new_replica(*message):
        async with open_conversations(follow_up, store=store, on_result=(delivered := Delivered())) as chats:
            if message:
                await chats.submit("k", *message)
            return (await delivered.first(1))[0][1]

    assert (await on_a_new_replica("17")).status == "pending"
    skip_ahead(days=1, minutes=1)
    assert await store.prune(older_than_ms=0) == 0
    assert (await on_a_new_replica()).status == "pending"
    request = (await on_a_new_replica(InboxItem("It broke."))).pending
    assert (await on_a_new_replica(Answer(request.id, True))).output == "17: It broke., True, None"


@pytest.mark.parametrize("verb", ["interrupt", "delete", "rewind"])
async def test_a_workflow_that_was_ended_is_not_woken(any_store, skip_ahead, verb):
    delivered = Delivered()
    async with open_conversations(follow_up, store=any_store, on_result=delivered) as chats:
        await chats.send("k", "17", message_id="1")
        await getattr(chats, verb)("k", **{"before": "1"} if verb == "rewind" else {})
        skip_ahead(days=2)
        await chats.submit("other", "18", at=timedelta(seconds=0.1))
        await delivered.first(1)
    assert [key for key, *_ in delivered.all] == ["other"]
