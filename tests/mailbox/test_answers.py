"""Several submitted answers, to one request or to one turn."""

from datetime import timedelta

import pytest
from support.cast import member, yes
from support.mailbox_kit import outcome, serve
from support.shop import Shop

from toolnexus import Answer, UnknownRequest
from toolnexus.agents import open_conversations


async def test_an_answer_replaces_one_that_was_set_for_later(any_store):
    async with serve(shop := Shop(), any_store) as chats:
        request = (await chats.send("k", "pay 5")).pending
        await chats.submit("k", Answer(request.id, False, reason="nobody answered"), at=timedelta(days=1))
        assert (await outcome(chats, "k", await chats.submit("k", yes(request)))).status == "done"
        assert len(shop.paid) == 1 and await chats.scheduled() == []


async def test_a_request_can_be_answered_after_an_answer_has_failed(any_store):
    async with serve(shop := Shop(), any_store) as chats:
        request = (await chats.send("k", "pay 5")).pending
        wrong = await outcome(chats, "k", await chats.submit("k", Answer(request.id, True, args={"amount": "a lot"})))
        assert wrong.status == "error" and "amount" in wrong.text
        assert (await outcome(chats, "k", await chats.submit("k", yes(request)))).status == "done"
        assert len(shop.paid) == 1


async def test_a_request_can_be_answered_after_an_answer_was_cancelled(any_store):
    async with serve(shop := Shop(), any_store, work=False) as chats:
        request = (await chats.send("k", "pay 5")).pending
        assert await chats.cancel("k", await chats.submit("k", yes(request)))
        await chats.submit("k", yes(request))
        assert (await chats.resume("k")).status == "done" and len(shop.paid) == 1


async def test_the_first_of_two_answers_is_not_reported_as_interrupted_once_the_second_has_run(any_store):
    async with serve(Shop(), any_store) as chats:
        ids = []
        for request in (await chats.send("k", "pay 5 6")).requests:
            ids.append(await chats.submit("k", yes(request)))
            await outcome(chats, "k", ids[-1])  # or else the second may join the first one's turn
        assert (await outcome(chats, "k", ids[1])).status == "done"
        for first in await outcome(chats, "k", ids[0]), await chats.result("k", ids[0]):
            assert (first.status, first.requests) == ("pending", [])


async def test_another_agent_of_the_store_neither_lists_a_request_nor_takes_its_answer(store):
    shop, porter = Shop(), member("porter")
    async with serve(shop, store) as chats, open_conversations(porter, store=store, in_process=shop.model) as others:
        request = (await chats.send("k", "ask pay 5")).pending
        assert await others.pending() == await others.pending(key="k") == []
        assert [each.request.id for each in await chats.pending()] == [request.id]
        with pytest.raises(UnknownRequest, match="a run of 'clerk', not of 'porter'"):
            await others.submit("k", yes(request))
        assert (await outcome(chats, "k", await chats.submit("k", yes(request)))).status == "done"
        assert len(shop.paid) == 1
