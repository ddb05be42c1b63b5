"""What a submitted message takes along in place of a caller: its allowances, and its need for deps."""

from datetime import timedelta

import trio
from support.mailbox_kit import outcome, serve
from support.shop import Shop

from toolnexus.agents import Allowance


async def test_stored_allowances_bind_the_turn_although_setup_gives_others(any_store):
    roomy, spent = Allowance("all", max_tokens=10**9), Allowance("acme", max_tokens=0)
    async with serve(Shop(), any_store, setup=lambda key: {"allowances": [roomy]}) as chats:
        result = await outcome(chats, "k", await chats.submit("k", "Hello.", allowances=[spent]))
        assert (result.status, result.limit) == ("incomplete", "allowance")
        assert (await outcome(chats, "k", await chats.submit("k", "Hello."))).status == "done"


async def test_with_no_store_the_allowance_that_was_given_shows_the_spend():
    allowance = Allowance("acme", max_tokens=10**6)
    async with serve(Shop()) as chats:
        await outcome(chats, "k", await chats.submit("k", "Hello.", allowances=[allowance]))
    assert allowance.tokens == 15


async def test_a_message_that_needs_deps_waits_until_setup_gives_them(any_store):
    shop, answers, asked_twice = Shop(), [None, {}, {"deps": "ada"}], trio.Event()

    async def setup(key):
        assert not shop.requests
        if len(answers) == 1:
            asked_twice.set()
        return answers.pop(0)

    async with serve(shop, any_store, setup=setup) as chats:
        result = await outcome(chats, "k", await chats.submit("k", "Hello.", needs_deps=True))
    assert result.status == "done" and asked_twice.is_set()


async def test_an_exact_key_lists_nothing_of_a_longer_key(any_store):
    async with serve(Shop(), any_store) as chats:
        for key in "ann/1", "ann/10":
            await chats.send(key, "pay 5")
            await chats.submit(key, "Later.", at=timedelta(days=1))
        assert [each.run_id for each in await chats.pending(key="ann/1")] == ["ann/1"]
        assert [each.key for each in await chats.scheduled(key="ann/1")] == ["ann/1"]
        assert await chats.pending(key="ann/") == await chats.scheduled(key="ann/") == []
