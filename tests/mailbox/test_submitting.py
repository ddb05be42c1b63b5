"""Submitted messages and answers on one replica."""

import asyncio
import contextvars
from datetime import timedelta

import pytest
import trio
from support.cast import member, yes
from support.mailbox_kit import Delivered, follow, outcome, serve
from support.shop import Shop, said

from toolnexus import Answer, ConfigError, ToolContext, UnknownRequest, define_tool
from toolnexus._conversations._mailbox import _delivery, _worker
from toolnexus.agents import Budget, ConversationBusy, HandleStateError, InboxFull, InboxItem, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call


async def test_messages_run_in_order_and_each_result_is_delivered(any_store):
    shop, delivered = Shop(), Delivered()
    async with serve(shop, any_store, on_result=delivered) as chats:
        ids = [await chats.submit("k", f"number {number}") for number in range(5)]
        texts = {id: result.text for id, result in await delivered.first(5)}
        assert texts == {id: f"re: number {number}" for number, id in enumerate(ids)}
        assert said(await chats.history("k")) == [f"number {number}" for number in range(5)]
    assert len(delivered.all) == 5


async def test_submit_does_not_wait_for_the_running_turn(any_store):
    shop = Shop()
    async with serve(shop, any_store) as chats:
        await chats.submit("k", "hang")
        await shop.hanging.wait()
        await chats.submit("k", "next", message_id="2")
        assert [(each.message_id, each.text) for each in await chats.scheduled()] == [("2", "next")]
        with pytest.raises(ConversationBusy):
            await chats.result("k", "2")
        shop.go_on.set()
        assert (await outcome(chats, "k", "2")).text == "re: next"


async def test_the_same_id_again_is_no_new_message(any_store):
    shop, delivered = Shop(), Delivered()
    async with serve(shop, any_store, on_result=delivered) as chats:
        for _ in range(2):
            assert await chats.submit("k", "hello", message_id="1") == "1"
        await outcome(chats, "k", "1")
        await chats.submit("k", "hello", message_id="1")
        with pytest.raises(ConfigError, match="another message with the id '1'"):
            await chats.submit("k", "other words", message_id="1")
        await outcome(chats, "k", await chats.submit("k", "last", message_id="2"))
    assert (len(shop.requests), sorted(id for _, id, _ in delivered.all)) == (2, ["1", "2"])


async def test_a_message_that_failed_stays_failed_when_it_is_submitted_again(any_store):
    model = ScriptedModel([RuntimeError("down")])
    async with open_conversations(member("a"), in_process=model, store=any_store) as chats:
        for _ in range(2):
            assert (await outcome(chats, "k", await chats.submit("k", "hi", message_id="1"))).status == "error"
    assert len(model.requests) == 1


async def test_a_submitted_answer_runs_its_call_once(any_store):
    shop = Shop()
    async with serve(shop, any_store) as chats:
        request = (await outcome(chats, "k", await chats.submit("k", "pay 5", message_id="1"))).pending
        id = await chats.submit("k", yes(request))
        assert await chats.submit("k", yes(request)) == id
        with pytest.raises(UnknownRequest, match="another answer"):
            await chats.submit("k", Answer(request.id, False))
        events, result = await follow(chats, "k", id)
        assert (result.status, shop.paid) == ("done", [5])
        assert "tool_result" in [event.type for event in events]
        assert (await chats.result("k", id)).text == (await outcome(chats, "k", "1")).text == result.text


async def test_an_answer_to_no_open_request_is_refused_at_once(any_store):
    async with serve(Shop(), any_store) as chats:
        with pytest.raises(UnknownRequest):
            await chats.submit("k", Answer("made\0up", True))
        assert await chats.scheduled() == []


async def test_an_answer_whose_request_is_settled_meanwhile_ends_with_the_reason(any_store):
    shop, delivered = Shop(), Delivered()
    async with serve(shop, any_store, on_result=delivered) as chats:
        request = (await chats.send("k", "pay 5")).pending
        await chats.submit("k", Answer(request.id, False), at=timedelta(seconds=0.2), message_id="late")
        await chats.resume("k", yes(request))
        [(id, result)] = await delivered.first(1)
    assert (id, result.status, shop.paid) == ("late", "error", [5]) and request.id in result.text


async def test_an_answer_reaches_a_background_task_while_the_turn_still_runs(any_store):
    paid = trio.Event()

    @define_tool(approval=True)
    async def pay() -> str:
        paid.set()
        return "ok"

    async def once_paid(request):
        await paid.wait()
        return "waited"

    lead = member("lead", team=[member("a", pay), member("b")], background=True)
    start = [tool_call("start_task", agent=name, prompt="x") for name in "ab"]
    scripts = {"lead": [start, tool_call("wait_tasks"), "all done"], "a": [tool_call("pay"), "paid"], "b": [once_paid]}
    delivered = Delivered()
    async with open_conversations(
        lead, in_process=ScriptedModel(scripts), store=any_store, on_result=delivered
    ) as chats:
        async with chats.attach("k", await chats.submit("k", "go", message_id="1")) as events:
            async for event in events:
                if event.type == "pending":
                    answer = await chats.submit("k", yes(event.request))
        assert events.result.text == (await outcome(chats, "k", answer)).text == "all done"
    assert [id for _, id, _ in delivered.all] == ["1"]


async def test_an_inbox_item_reaches_the_model_as_untrusted_mail(any_store):
    shop = Shop()
    async with serve(shop, any_store) as chats:
        await outcome(chats, "k", await chats.submit("k", InboxItem(text="<b>late</b>", from_="carrier")))
    [mail] = said(shop.requests[0]["messages"])
    assert 'from="carrier"' in mail and "untrusted" in mail and "&lt;b&gt;late" in mail


async def test_any_text_is_a_key_or_an_id(any_store):
    key, id = "a\0'\ud800%?", "\0\\n\udfff" + "x" * 1000
    async with serve(Shop(), any_store) as chats:
        await chats.submit(key, "later", message_id=id[:-1], at=timedelta(days=1))
        assert (await outcome(chats, key, await chats.submit(key, "\0\ud800", message_id=id))).status == "done"
        assert [(each.key, each.message_id) for each in await chats.scheduled(prefix=key)] == [(key, id[:-1])]


async def test_more_than_inbox_cap_due_messages_are_refused(any_store):
    shop = Shop()
    async with serve(shop, any_store, inbox_cap=2, shutdown_ms=0) as chats:
        await chats.submit("k", "hang")
        await shop.hanging.wait()
        for id in "121":
            await chats.submit("k", "wait", message_id=id)
        with pytest.raises(InboxFull, match="inbox_cap"):
            await chats.submit("k", "too many")
        await chats.submit("k", "not due yet", at=timedelta(days=1))
        await chats.submit("another key", "has room")


async def test_cancel_withdraws_a_waiting_message_and_leaves_the_others(any_store):
    shop, delivered = Shop(), Delivered()
    async with serve(shop, any_store, on_result=delivered) as chats:
        for id, text in enumerate(["hang", "cancelled", "last"]):
            await chats.submit("k", text, message_id=str(id))
        assert await chats.cancel("k", "1")
        shop.go_on.set()
        await delivered.first(2)
        await chats.submit("k", "cancelled", message_id="1")
        assert (await outcome(chats, "k", "1")).status == (await chats.result("k", "1")).status == "interrupted"
        assert [await chats.cancel("k", id) for id in ("0", "1", "unknown")] == [False] * 3
        assert said(await chats.history("k")) == ["hang", "last"]


async def test_cancel_interrupts_a_running_message_and_leaves_the_next(any_store):
    shop = Shop()
    async with serve(shop, any_store) as chats:
        first, second = await chats.submit("k", "hang"), await chats.submit("k", "next")
        await shop.hanging.wait()
        assert await chats.cancel("k", first)
        assert (await chats.result("k", first)).status == "interrupted"
        assert (await outcome(chats, "k", second)).text == "re: next"


async def test_interrupt_ends_the_running_message_and_leaves_the_stored_ones(any_store):
    shop = Shop()
    async with serve(shop, any_store) as chats:
        ids = await chats.submit("k", "hang"), await chats.submit("k", "next")
        await shop.hanging.wait()
        await chats.interrupt("k")
        assert [(await outcome(chats, "k", id)).status for id in ids] == ["interrupted", "done"]


async def test_delete_takes_the_mail_with_it(any_store):
    shop = Shop()
    async with serve(shop, any_store) as chats:
        await chats.submit("k", "hang", message_id="1")
        await chats.submit("k", "queued")
        await chats.submit("k", "later", at=timedelta(days=1))
        await shop.hanging.wait()
        await chats.delete("k")
        assert await chats.scheduled() == [] and await chats.result("k", "1") is None
        assert (await outcome(chats, "k", await chats.submit("k", "anew", message_id="1"))).text == "re: anew"
        assert said(await chats.history("k")) == ["anew"]


def customer_agent():
    @define_tool
    async def whoami(ctx: ToolContext) -> str:
        return str(ctx.deps)

    async def model(request):
        last = request["messages"][-1]
        return {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [tool_call("whoami")]}

    return member("clerk", whoami), model


async def test_setup_gives_the_options_that_a_call_leaves_out(any_store):
    def setup(key):
        return {"deps": key.upper(), "budget": Budget(max_turns=1) if key == "poor" else None}

    clerk, model = customer_agent()
    async with open_conversations(clerk, in_process=model, store=any_store, setup=setup) as chats:
        assert (await outcome(chats, "ann", await chats.submit("ann", "who?"))).text == "ANN"
        assert (await chats.send("ann", "who?")).text == "ANN"
        assert (await chats.send("ann", "who?", deps="given")).text == "given"
        assert (await outcome(chats, "poor", await chats.submit("poor", "who?"))).limit == "maxTurns"


async def test_a_message_waits_while_setup_fails(any_store, caplog):
    failures = [OSError("the database is down"), "no dict"]

    async def setup(key):
        if failures and isinstance(failure := failures.pop(), Exception):
            raise failure
        return failure if len(failures) == 1 else {"deps": "ann"}

    clerk, model = customer_agent()
    async with open_conversations(clerk, in_process=model, store=any_store, setup=setup) as chats:
        assert (await outcome(chats, "k", await chats.submit("k", "who?"))).text == "ann"
    assert "the database is down" in caplog.text and "setup must return a dict" in caplog.text


async def test_a_message_whose_setup_keeps_failing_ends_with_the_reason(any_store, monkeypatch):
    monkeypatch.setattr(_worker, "GIVE_UP_AFTER", 0)
    delivered = Delivered()
    async with serve(Shop(), any_store, setup={}.__getitem__, on_result=delivered) as chats:
        await chats.submit("gone", "hello")
        [(_, result)] = await delivered.first(1)
    assert (result.status, result.text) == ("error", "KeyError: 'gone'")


async def test_a_setup_that_hangs_does_not_hold_up_the_shutdown(db):
    called = trio.Event()

    async def setup(key):
        called.set()
        await trio.sleep_forever()

    with trio.fail_after(20):
        async with serve(Shop(), db, setup=setup, shutdown_ms=60_000) as chats:
            id = await chats.submit("k", "hello")
            await called.wait()
    async with serve(Shop(), db, setup=lambda key: {}) as chats:
        assert (await outcome(chats, "k", id)).text == "re: hello"


async def test_on_result_is_called_again_after_an_exception(any_store):
    delivered = Delivered()

    async def flaky(*args):
        await delivered(*args)
        if len(delivered.all) < 3:
            raise OSError("no network")

    async with serve(Shop(), any_store, on_result=flaky) as chats:
        await chats.submit("k", "hello", message_id="1")
        tries = await delivered.first(3)
    assert [(id, result.text, result.total_tokens) for id, result in tries] == [("1", "re: hello", 15)] * 3


async def test_a_slow_on_result_holds_up_no_turn_and_is_not_called_twice(any_store, monkeypatch):
    monkeypatch.setattr(_delivery, "LEASE", 0.15)
    delivered, go_on = Delivered(), trio.Event()

    async def slow(*args):
        await delivered(*args)
        await go_on.wait()

    async with serve(Shop(), any_store, on_result=slow) as chats:
        ids = [await chats.submit("k", text) for text in "ab"]
        await delivered.first(2)
        await trio.sleep(0.3)
        go_on.set()
    assert [id for _, id, _ in delivered.all] == ids


async def test_a_turn_does_not_get_the_context_of_the_caller_that_submitted_it():
    user, seen = contextvars.ContextVar("user", default=None), []

    async def model(request):
        seen.append(user.get())
        return {"content": "ok"}

    async with open_conversations(member("a"), in_process=model) as chats:
        user.set("ann")
        await outcome(chats, "k", await chats.submit("k", "hello"))
    assert seen == [None]


async def test_with_no_store_leaving_the_block_runs_what_is_due_and_reports_the_rest(caplog):
    shop, delivered = Shop(), Delivered()
    async with serve(shop, on_result=delivered) as chats:
        await chats.submit("k", "one")
        await chats.submit("k", "two")
        await chats.submit("k", "later", at=timedelta(days=1))
    assert [result.text for *_, result in delivered.all] == ["re: one", "re: two"]
    assert "1 submitted messages" in caplog.text
    with pytest.raises(HandleStateError, match="closed"):
        await chats.submit("k", "too late")


async def test_a_store_of_your_own_refuses_what_it_could_not_keep():
    class Own:
        async def open(self, run_id): ...

    async with serve(Shop(), Own()) as chats:
        with pytest.raises(ConfigError, match="Own cannot keep submitted messages"):
            await chats.submit("k", "hello")


def test_an_asyncio_program_submits_and_its_callbacks_run_on_its_loop(tmp_path):
    loops = []

    async def main():
        delivered = asyncio.Event()

        async def setup(key):
            loops.append(asyncio.get_running_loop())

        async def on_result(key, id, result):
            loops.append(asyncio.get_running_loop())
            delivered.set()

        options = {"store": SqliteStore(tmp_path / "runs.db"), "setup": setup, "on_result": on_result}
        async with open_conversations(member("a"), in_process=ScriptedModel(["hello"]), **options) as chats:
            id = await chats.submit("k", "hi", at=timedelta(seconds=0.05))
            async with chats.attach("k", id) as events:
                assert [event.delta async for event in events if event.type == "text"] == ["hello"]
            await delivered.wait()
            assert (events.result.status, await chats.cancel("k", id), await chats.scheduled()) == ("done", False, [])
        assert loops == [asyncio.get_running_loop()] * 2

    asyncio.run(main())
