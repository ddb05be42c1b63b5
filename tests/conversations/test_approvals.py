import time

import pytest
import trio
from support.cast import member, yes
from support.shop import Shop, assert_valid, said, serve

from toolnexus import Answer, UnknownRequest, pending
from toolnexus.agents import Budget, ConversationBusy

both_depths = pytest.mark.parametrize("ask", ["", "ask "], ids=["own call", "child's call"])


@both_depths
async def test_the_customer_keeps_writing_while_a_refund_waits(options, ask):
    shop = Shop()
    async with serve(shop, options) as chats:
        [request] = (await chats.send("k", f"{ask}pay 5")).requests
        for prompt in "hello?", "anybody?":
            result = await chats.send("k", prompt)
            assert (result.status, result.text) == ("done", f"re: {prompt}")
        assert "still waits" in said(shop.requests[-1]["messages"], "tool")[0]
        assert [(each.run_id, each.request.id) for each in await chats.pending()] == [("k", request.id)]

        result = await chats.resume("k", yes(request))
        assert result.status == "done" and "paid 5" in result.text
        with pytest.raises(UnknownRequest):
            await chats.resume("k", yes(request))
        assert (shop.paid, await chats.pending()) == ([5], [])
        assert_valid(await chats.history("k"))


@both_depths
async def test_deferred_requests_are_answered_one_by_one_in_any_order(options, ask):
    shop = Shop()
    async with serve(shop, options) as chats:
        one, two = (await chats.send("k", f"{ask}pay 1 2")).requests
        [three] = (await chats.send("k", f"{ask}pay 3")).requests
        [four] = (await chats.send("k", f"{ask}pay 4")).requests
        await chats.resume("k", yes(two))
        await chats.resume("k", Answer(three.id, False, reason="too much"), yes(four))
        assert "too much" in str(await chats.history("k"))
        assert [each.request.id for each in await chats.pending()] == [one.id]
        assert (await chats.resume("k", Answer(one.id, True, args={"amount": 10}))).status == "done"
        assert (sorted(shop.paid), await chats.pending()) == ([2, 4, 10], [])
        assert_valid(await chats.history("k"))


@both_depths
async def test_decline_and_reject(options, ask):
    shop = Shop()
    async with serve(shop, options) as chats:
        await chats.send("k", f"{ask}pay 1")
        await chats.send("k", f"{ask}pay 2")
        with pytest.raises(ConversationBusy, match="2 open"):
            await chats.send("k", "never stored", if_pending="reject")
        assert (await chats.send("k", "forget it", if_pending="decline")).status == "done"
        history = await chats.history("k")
        assert (shop.paid, await chats.pending()) == ([], [])
        assert "never stored" not in str(history) and str(history).count("declined") >= 2
        assert_valid(history)


async def test_an_interrupt_withdraws_the_turns_requests_and_leaves_deferred_ones(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        [old] = (await chats.send("k", "pay 1")).requests
        await chats.send("k", "pay 2")
        await chats.interrupt("k")
        assert [each.request.id for each in await chats.pending()] == [old.id]


async def test_a_result_resumes_as_any_other_does(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        result = await chats.send("k", "pay 5")
        assert (await result.runtime.resume(yes(result.pending))).text == "re: paid 5"


async def test_an_answer_for_another_conversation_is_unknown(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        request = (await chats.send("ann/1", "pay 5")).pending
        await chats.send("bob/1", "pay 6")
        for key in "bob/1", "bob/2":
            with pytest.raises(UnknownRequest):
                await chats.resume(key, yes(request))
        assert [each.run_id for each in await chats.pending(prefix="ann/")] == ["ann/1"] and not shop.paid


async def test_an_interrupt_turns_away_an_answer_that_waits_and_its_request_stays_open(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        request = (await chats.send("k", "pay 5")).pending
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chats.send, "k", "hang")
            await shop.hanging.wait()
            nursery.start_soon(chats.resume, "k", yes(request))
            await trio.sleep(0.01)
            await chats.interrupt("k")
        assert (shop.paid, len(await chats.pending())) == ([], 1)


@both_depths
async def test_a_spent_budget_does_not_use_up_a_deferred_approval(options, ask):
    shop = Shop()
    async with serve(shop, options | {"budget": Budget(max_tokens=40)}) as chats:
        request = (await chats.send("k", f"{ask}pay 5")).pending
        while (await chats.send("k", "hello?")).status == "done":
            pass
        assert ((await chats.resume("k", yes(request))).limit, shop.paid) == ("maxTokens", [5])


async def test_one_resume_for_several_messages_is_the_result_of_each(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        requests = [(await chats.send("k", f"pay {id}", message_id=id)).pending for id in "12"]
        requests.append((await chats.send("k", "pay 3", budget=Budget(max_turns=1))).pending)
        result = await chats.resume("k", *map(yes, requests))
        assert sorted(shop.paid) == [1, 2, 3]
        assert [(await chats.result("k", id)).text for id in "12"] == [result.text] * 2


async def test_the_request_of_an_agent_that_has_left_the_team_can_be_declined(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        request = (await chats.send("k", "ask pay 5")).pending
        await chats.reload(member("clerk", team=[member("other")]))
        assert (await chats.resume("k", Answer(request.id, False))).status == "done"
        assert (await chats.pending(), shop.paid) == ([], [])


async def test_the_turn_that_a_deferred_call_starts_has_the_budget_of_the_resume(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        request = (await chats.send("k", "pay 5")).pending
        await chats.send("k", "hello?")
        assert (await chats.resume("k", yes(request), budget=Budget(max_tokens=0))).limit == "maxTokens"
        assert shop.paid == [5]


async def test_a_late_answer_to_a_request_that_was_declined_as_expired_gives_the_last_result():
    shop = Shop(guardrails=[lambda call: pending(prompt="Pay?", expires_at=time.time() + 0.5)])
    async with serve(shop, {}) as chats:
        one, other = (await chats.send("k", "pay 5 6")).requests
        await trio.sleep(0.55)
        first = await chats.resume("k", yes(one))
        late = await chats.resume("k", yes(other))
    assert first.status == "done" and "expired" in first.text and not shop.paid
    assert (late.status, late.text) == ("done", first.text)
