"""What a conversation has accepted is not lost to a cancel or a crash."""

import time
from functools import partial

import pytest
import trio
from support.cast import member, yes
from support.shop import ReleasedStore, Shop, assert_valid, cancelled_after, said, serve

from toolnexus import Answer, UnknownRequest, builtin_tools, pending
from toolnexus._turn import _approval
from toolnexus.agents import Allowance, Budget, HandleStateError, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

both_depths = pytest.mark.parametrize("ask", ["", "ask "], ids=["own call", "child's call"])


class Gate:
    """A guardrail that, once it is shut, holds up the next call before that starts."""

    def __init__(self):
        self.is_shut, self.reached = False, trio.Event()

    async def __call__(self, call):
        if self.is_shut and call["name"] == "pay":
            self.is_shut = False
            self.reached.set()
            await trio.sleep_forever()

    def holding(self, call):
        self.is_shut = True
        return cancelled_after(self.reached, call)


@both_depths
@pytest.mark.parametrize("is_deferred", [False, True])
async def test_a_yes_is_carried_out_after_its_resume_was_cancelled(options, ask, is_deferred):
    shop = Shop(guardrails=[gate := Gate()])
    async with serve(shop, options) as chats:
        request = (await chats.send("k", f"{ask}pay 5")).pending
        if is_deferred:
            await chats.send("k", "anybody?")
        async with gate.holding(partial(chats.resume, "k", yes(request))):
            assert shop.paid == []
        assert (await chats.send("k", "hello")).text == "re: hello"
        assert shop.paid == [5] and "paid 5" in str(shop.requests[-1])
        assert_valid(await chats.history("k"))


@both_depths
async def test_a_yes_is_carried_out_after_a_crash(ask):
    shop, store = Shop(guardrails=[gate := Gate()]), ReleasedStore()
    async with serve(shop, {"store": store}) as chats:
        request = (await chats.send("k", f"{ask}pay 5")).pending
        async with gate.holding(partial(chats.resume, "k", yes(request))):
            await chats.extend("k", Budget(max_turns=1))  # any write stores the yes
            left = store.after_a_crash()
    async with serve(shop, {"store": left}) as chats:
        assert (await chats.send("k", "hello")).text == "re: hello"
        assert (shop.paid, await chats.pending()) == ([5], [])


@both_depths
async def test_an_interrupt_names_the_approval_that_it_withdraws(options, ask):
    shop = Shop(guardrails=[gate := Gate()])
    async with serve(shop, options) as chats:
        request = (await chats.send("k", f"{ask}pay 5", message_id="1")).pending
        async with gate.holding(partial(chats.resume, "k", yes(request))):
            pass
        await chats.interrupt("k")
        result = await chats.result("k", "1")
        assert result.status == "interrupted" and "withdrawn the approval of pay" in result.text
        await chats.send("k", "hello")
        assert shop.paid == []


async def test_only_the_very_same_answer_carries_a_cut_resume_on(options):
    shop = Shop(guardrails=[gate := Gate()])
    async with serve(shop, options) as chats:
        request = (await chats.send("k", "pay 5")).pending
        async with gate.holding(partial(chats.resume, "k", yes(request))):
            pass
        for other in Answer(request.id, False), Answer(request.id, True, args={"amount": 6}):
            with pytest.raises(UnknownRequest):
                await chats.resume("k", other)
        assert shop.paid == []
        assert (await chats.resume("k", yes(request))).status == "done" and shop.paid == [5]


@pytest.mark.parametrize("then", ["message", "interrupt"])
async def test_a_cut_turn_keeps_its_message(then):
    shop, store = Shop(), ReleasedStore()
    async with serve(shop, {"store": store}) as chats, cancelled_after(shop.hanging, partial(chats.send, "k", "hang")):
        left = store.after_a_crash()
    async with serve(shop, {"store": left}) as chats:
        if then == "interrupt":
            await chats.interrupt("k")
        await chats.send("k", "hello")
        assert said(await chats.history("k")) == ["hang", "hello"]


@pytest.mark.parametrize("is_deferred", [False, True])
async def test_a_resumed_turn_keeps_the_allowances_of_its_message(tmp_path, is_deferred):
    shop, store = Shop(), SqliteStore(tmp_path / "db")
    async with serve(shop, {"store": store}) as chats:
        request = (await chats.send("k", "pay 5", allowances=[Allowance("acme", max_cost_usd=5)])).pending
        if is_deferred:
            await chats.send("k", "this one draws on nothing")
    async with serve(shop, {"store": store}) as chats:
        await chats.resume("k", yes(request))
    assert (await store.spent("acme")).tokens == 30


@pytest.mark.parametrize("is_deferred", [False, True])
async def test_a_turn_that_had_deps_is_not_resumed_without_them(options, is_deferred):
    shop = Shop()
    async with serve(shop, options) as chats:
        request = (await chats.send("k", "pay 5", deps="acme")).pending
        if is_deferred:
            await chats.send("k", "hello")
        with pytest.raises(HandleStateError, match="pass deps= again"):
            await chats.resume("k", yes(request))
        assert shop.paid == []
        assert (await chats.resume("k", yes(request), deps="acme")).status == "done" and shop.paid == [5]


async def test_steered_text_is_stored_when_steer_returns():
    shop, store = Shop(), ReleasedStore()
    async with serve(shop, {"store": store}) as chats, cancelled_after(shop.hanging, partial(chats.send, "k", "hang")):
        assert await chats.steer("k", "in blue")
        left = store.after_a_crash()
    async with serve(shop, {"store": left}) as chats:
        assert "in blue" in (await chats.send("k", "hello")).text


async def test_an_extension_is_stored_when_extend_returns():
    shop, store = Shop(budget=Budget(max_tool_calls=1)), ReleasedStore()
    async with serve(shop, {"store": store}) as chats, cancelled_after(shop.hanging, partial(chats.send, "k", "hang")):
        await chats.extend("k", Budget(max_tool_calls=1))
        left = store.after_a_crash()
    async with serve(shop, {"store": left}) as chats:
        assert len((await chats.send("k", "pay 1 2")).requests) == 2


async def test_steered_text_that_was_not_answered_comes_before_the_next_message(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        async with cancelled_after(shop.hanging, partial(chats.send, "k", "hang")):
            await chats.steer("k", "in blue")
        text = (await chats.send("k", "no, in red")).text
    assert text.index("in blue") < text.index("no, in red")


@pytest.mark.parametrize("is_deferred", [False, True])
async def test_resume_goes_on_past_a_request_that_has_expired(options, is_deferred, monkeypatch):
    shop = Shop(guardrails=[lambda call: pending(prompt="Pay?", expires_at=now + 60)])
    now = time.time()
    async with serve(shop, options) as chats:
        await chats.send("k", "pay 5")
        if is_deferred:
            await chats.send("k", "hello")
        monkeypatch.setattr(_approval, "wall_clock", lambda: now + 61)
        result = await chats.resume("k")
    assert result.status == "done" and "expired" in result.text and shop.paid == []


async def test_a_built_in_call_held_behind_a_parked_one_is_deferred_with_it(options, tmp_path):
    calls = [tool_call("write", path="note.txt", content="tides"), tool_call("read", path="note.txt")]
    model = ScriptedModel([calls, "Not yet.", lambda request: request["messages"][-1]["content"]])
    clerk = member("clerk", *builtin_tools(tmp_path, ["write", "read"]))
    async with open_conversations(clerk, in_process=model, **options) as chats:
        [request] = (await chats.send("k", "Write it, and read it back.")).requests
        await chats.send("k", "Done?")
        result = await chats.resume("k", yes(request))
    assert "tides" in result.text.partition('from="read"')[2]
