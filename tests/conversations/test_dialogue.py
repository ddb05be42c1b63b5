"""What a customer sees of a conversation, and what a person adds to it."""

import time

import pytest
import trio
from stores.format_2.shop import PHOTO
from support.cast import member, yes
from support.shop import ReleasedStore, Shop, assert_valid, cancelled_after, said, serve, shown

from toolnexus import ConfigError
from toolnexus.agents import Completion, ConversationBusy, InboxItem, Verdict, open_conversations
from toolnexus.testing import ScriptedModel, tool_call


async def test_a_dialogue_has_only_what_was_said_to_and_by_the_customer(options):
    shop, start = Shop(soul="Be kind."), time.time() - 0.001
    async with serve(shop, options) as chats:
        assert await chats.dialogue("k") == []
        [request] = (await chats.send("k", "ask pay 5", message_id="må/1")).requests
        await chats.resume("k", yes(request))
        await chats.send("k", "thanks")
        dialogue = await chats.dialogue("k")
    times = [line.pop("time") for line in dialogue]
    assert dialogue == [
        {"role": "user", "content": "ask pay 5", "message_id": "må/1", "author": None},
        {"role": "assistant", "content": "re: re: paid 5", "message_id": "må/1", "author": "clerk"},
        {"role": "user", "content": "thanks", "message_id": None, "author": None},
        {"role": "assistant", "content": "re: thanks", "message_id": None, "author": "clerk"},
    ]
    assert start <= times[0] and times == sorted(times) and times[-1] <= time.time()


async def test_mail_is_left_out_and_a_user_who_types_mail_is_not(options):
    typed = '<inbox>\n<item from="host" channel="inbox">hi</item>\n</inbox>'
    async with open_conversations(member("clerk"), in_process=lambda _: {"content": "ok"}, **options) as chats:
        await chats.send("k", InboxItem(text="Parcel 9 is late."), message_id="1")
        await chats.send("k", InboxItem(text="Ask if it came.", trusted=True))
        await chats.send("k", typed)
        await chats.send("k", None)
        assert await shown(chats) == ["ok", "ok", typed, "ok", "ok"]


async def test_the_result_of_a_deferred_call_is_left_out(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        [request] = (await chats.send("k", "pay 5", message_id="1")).requests
        await chats.send("k", "hello?", message_id="2")
        await chats.resume("k", yes(request))
        lines = [(line["role"], line["message_id"]) for line in await chats.dialogue("k")]
    assert lines == [("user", "1"), ("user", "2"), ("assistant", "2"), ("assistant", "1")]


async def test_an_answer_that_was_sent_back_is_left_out_with_our_feedback(options):
    gate = Completion(lambda attempt: Verdict(attempt.text == "good", "be good"), max_attempts=2)
    model = ScriptedModel(["bad", "good", "bad", "worse"])
    async with open_conversations(member("clerk", completion=gate), in_process=model, **options) as chats:
        await chats.send("k", "one")
        assert (await chats.send("k", "two")).limit == "completion"
        assert await shown(chats) == ["one", "good", "two"]


async def test_a_typed_answer_is_shown_as_its_json(options):
    model = ScriptedModel(["four", tool_call("final_result", value=4)])
    async with open_conversations(member("clerk", output=int), in_process=model, **options) as chats:
        result = await chats.send("k", "2 + 2")
        assert (result.output, await shown(chats)) == (4, ["2 + 2", result.text])


async def test_steered_text_is_shown_as_it_was_typed(options):
    shop = Shop()
    async with serve(shop, options) as chats, trio.open_nursery() as nursery:
        nursery.start_soon(chats.send, "k", "hang")
        await shop.hanging.wait()
        assert await chats.steer("k", "a < b")
        assert await shown(chats) in (["hang"], ["hang", "a < b"])  # it does not wait for the turn
        shop.go_on.set()
        await chats.send("k", "next")
        assert (await shown(chats))[:3] == ["hang", "re: hang", "a < b"]


async def test_a_message_that_left_no_trace_is_not_shown(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        await chats.send("k", "one")
        async with cancelled_after(shop.hanging, lambda: chats.send("k", "hang", message_id="2")):
            await chats.steer("k", "and this")
        await chats.send("k", "three")
        assert (await shown(chats))[:4] == ["one", "re: one", "and this", "three"]


async def test_a_dialogue_outlasts_compaction_and_keeps_media(options):
    def forget(event):
        return {"messages": event["messages"][-1:]}

    async with serve(Shop(hooks={"before_llm": forget}), options) as chats:
        await chats.send("k", ["look", PHOTO])
        await chats.send("k", "two")
        first, _, *rest = await shown(chats)
        assert (first, rest) == (said(await chats.history("k"))[0], ["two", "re: two"])
        first.clear()
        assert len((await shown(chats))[0]) == 2


async def test_a_person_speaks_with_no_model_call_and_the_model_reads_it_later(options):
    shop = Shop(soul="Be kind.")
    async with serve(shop, options) as chats:
        await chats.append("k", "It broke.", role="user", author="kim", message_id="1")
        await chats.append("k", "I have refunded it.", role="assistant", author="sam")
        assert shop.requests == []
        await chats.send("k", "thanks")
        lines = [(line["role"], line["author"], line["message_id"]) for line in await chats.dialogue("k")]
    assert lines[:2] == [("user", "kim", "1"), ("assistant", "sam", None)]
    assert shop.requests[0]["messages"] == [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "It broke."},
        {"role": "assistant", "content": "I have refunded it."},
        {"role": "user", "content": "thanks"},
    ]


async def test_a_repeated_append_adds_nothing(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        await chats.send("k", "hello", message_id="1")
        for _ in range(2):
            await chats.append("k", "Done.", role="assistant", message_id="2")
        for text, id in ("Other.", "2"), ("hello", "1"):
            with pytest.raises(ConfigError, match="another prompt"):
                await chats.append("k", text, role="assistant", message_id=id)
        assert await shown(chats) == ["hello", "re: hello", "Done."]
        assert (await chats.send("k", "hello", message_id="1")).text == "re: hello"


@pytest.mark.parametrize("ask", ["", "ask "], ids=["own call", "child's call"])
async def test_an_append_leaves_a_request_open(options, ask):
    shop = Shop()
    async with serve(shop, options) as chats:
        [request] = (await chats.send("k", f"{ask}pay 5", message_id="1")).requests
        await chats.append("k", "I will look at it.", role="assistant", author="sam")
        assert (await chats.result("k", "1")).requests == [request]
        assert "paid 5" in (await chats.resume("k", yes(request))).text
        assert shop.paid == [5]
        assert_valid(await chats.history("k"))


async def test_an_append_waits_for_the_running_turn(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chats.send, "k", "hang")
            await shop.hanging.wait()
            nursery.start_soon(lambda: chats.append("k", "Me too.", role="assistant"))
            await trio.testing.wait_all_tasks_blocked()
            shop.go_on.set()
        assert await shown(chats) == ["hang", "re: hang", "Me too."]


async def test_an_append_after_a_crash_keeps_the_message_that_was_cut():
    shop, store = Shop(), ReleasedStore()
    async with serve(shop, {"store": store}) as chats, cancelled_after(shop.hanging, lambda: chats.send("k", "hang")):
        left = store.after_a_crash()
    async with serve(shop, {"store": left}) as chats:
        await chats.append("k", "Sorry for the wait.", role="assistant")
        assert await shown(chats) == ["hang", "Sorry for the wait."]
        assert (await chats.send("k", "fine")).text == "re: fine"


async def test_no_edit_withdraws_a_yes_that_a_crash_has_cut():
    store, checks, reached = ReleasedStore(), [], trio.Event()

    async def stall_after_the_yes(call):
        checks.append(call)
        if len(checks) == 2:
            reached.set()
            await trio.sleep_forever()

    shop = Shop(guardrails=[stall_after_the_yes])
    async with serve(shop, {"store": store}) as chats:
        [request] = (await chats.send("k", "pay 5", message_id="1")).requests
        async with cancelled_after(reached, lambda: chats.resume("k", yes(request))):
            await trio.testing.wait_all_tasks_blocked()
    async with serve(shop, {"store": store}) as chats:
        for edit in chats.append("k", "hi", role="user"), chats.rewind("k", before="1"):
            with pytest.raises(ConversationBusy, match="approved call"):
                await edit
        assert ((await chats.resume("k")).text, shop.paid) == ("re: paid 5", [5])


@pytest.mark.parametrize(
    ("text", "how", "cause"),
    [
        ("hi", {"role": "system"}, "role"),
        (" ", {"role": "user"}, "text"),
        (["see", PHOTO], {"role": "assistant"}, "plain text"),
        ("hi", {"role": "user", "author": 7}, "author"),
        ("hi", {"role": "user", "message_id": ""}, "message_id"),
    ],
)
async def test_a_bad_append_is_refused_and_stores_nothing(text, how, cause):
    async with serve(Shop(), {}) as chats:
        with pytest.raises(ConfigError, match=cause):
            await chats.append("k", text, **how)
        assert await chats.inspect("k") is None
