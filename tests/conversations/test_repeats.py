"""What a `message_id` does when it comes again."""

from functools import partial

import pytest
import trio
from support.cast import member, till
from support.shop import Shop, cancelled_after, said, serve

from toolnexus import ConfigError, ProviderError
from toolnexus.agents import Budget, open_conversations
from toolnexus.testing import ScriptedModel, tool_call


class Payer:
    """It pays once, and then answers. Its first try at that answer does what `trouble` does."""

    def __init__(self, trouble=None):
        self.pay, self.paid = till()
        self.trouble, self.answering = trouble, trio.Event()

    async def answer(self, request):
        if self.trouble and not self.answering.is_set():
            self.answering.set()
            await self.trouble()
        return "Paid."

    def serve(self, options):
        model = ScriptedModel([tool_call("pay", amount=5), self.answer])
        return open_conversations(member("clerk", self.pay), in_process=model, **options)

    async def assert_carries_on(self, chats, **options):
        assert (await chats.send("k", "Pay.", message_id="1", **options)).text == "Paid."
        assert (said(await chats.history("k")), self.paid) == (["Pay."], [5])


async def outage():
    raise ProviderError("overloaded", status=503)


async def test_a_repeat_carries_on_after_its_caller_was_cancelled(options):
    payer = Payer(trio.sleep_forever)
    async with payer.serve(options) as chats:
        async with cancelled_after(payer.answering, partial(chats.send, "k", "Pay.", message_id="1")):
            pass
        await payer.assert_carries_on(chats)


async def test_a_repeat_runs_a_message_that_was_cancelled_before_any_reply(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        async with cancelled_after(shop.hanging, partial(chats.send, "k", "hang", message_id="1")):
            pass
        shop.go_on.set()
        assert (await chats.send("k", "hang", message_id="1")).status == "done"
        assert said(await chats.history("k")) == ["hang"]


async def test_a_repeat_carries_on_after_the_provider_failed(options):
    payer = Payer(outage)
    async with payer.serve(options) as chats:
        assert (await chats.send("k", "Pay.", message_id="1")).status == "error"
        await payer.assert_carries_on(chats)


async def test_a_repeat_carries_on_only_once_the_cap_of_its_message_is_raised(options):
    payer = Payer()
    async with payer.serve(options) as chats:
        for budget in Budget(max_turns=1), Budget(max_turns=1), None:
            assert (await chats.send("k", "Pay.", message_id="1", budget=budget)).limit == "maxTurns"
        await payer.assert_carries_on(chats, budget=Budget(max_turns=2))


async def test_a_repeat_carries_on_once_the_cap_of_the_conversation_is_raised(options):
    payer = Payer()
    async with payer.serve(options | {"budget": Budget(max_tokens=15)}) as chats:
        assert (await chats.send("k", "Pay.", message_id="1")).limit == "maxTokens"
        await chats.extend("k", Budget(max_tokens=100_000))
        assert (await chats.send("k", "Pay.", message_id="1")).text == "Paid."
        assert said(await chats.history("k")) == ["Pay."]


@pytest.mark.parametrize("when", ["running", "cancelled"])
async def test_a_repeat_of_an_interrupted_message_stays_interrupted(options, when):
    payer = Payer(trio.sleep_forever)
    async with payer.serve(options) as chats:
        async with cancelled_after(payer.answering, partial(chats.send, "k", "Pay.", message_id="1")):
            if when == "running":
                await chats.interrupt("k")
        await chats.interrupt("k")
        assert (await chats.send("k", "Pay.", message_id="1")).status == "interrupted"
        assert said(await chats.history("k")) == ["Pay."]


async def test_a_repeat_does_not_carry_on_once_a_later_message_has_run(options):
    payer = Payer(outage)
    async with payer.serve(options) as chats:
        await chats.send("k", "Pay.", message_id="1")
        await chats.send("k", "Well?", message_id="2")
        assert (await chats.send("k", "Pay.", message_id="1")).status == "error"
        assert said(await chats.history("k")) == ["Pay.", "Well?"]


async def test_a_used_id_is_refused_for_other_text(options):
    async with serve(Shop(), options) as chats:
        await chats.send("k", "hello", message_id="1")
        with pytest.raises(ConfigError, match="another prompt"):
            await chats.send("k", "goodbye", message_id="1")
        assert said(await chats.history("k")) == ["hello"]
