from decimal import Decimal

import pytest
import trio
from support.cast import living_tasks, member, roles
from support.shop import Shop, said

from toolnexus import Answer, ConfigError, compactor, define_tool, pending
from toolnexus.agents import Budget, ConversationBusy, HandleStateError, open_conversations
from toolnexus.testing import ScriptedModel, tool_call


def serve(shop, options):
    return open_conversations(shop.clerk, in_process=shop.model, **options)


async def test_each_key_has_a_history_of_its_own(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        for key, prompt in ("a", "one"), ("b", "other"), ("a", "two"):
            result = await chats.send(key, prompt)
        assert (result.status, result.text, result.run_id) == ("done", "re: two", "a")
        assert [each["content"] for each in await chats.history("a")] == ["one", "re: one", "two", "re: two"]
        assert shop.requests[-1]["messages"] == (await chats.history("a"))[:-1]
        assert said(await chats.history("b")) == ["other"]
        assert await chats.history("never seen") == []


async def test_an_idle_conversation_has_no_task(options):
    async with serve(Shop(), options) as chats:
        await chats.send("first", "hello")
        before = living_tasks()
        for key in range(20):
            await chats.send(str(key), "hello")
        assert living_tasks() == before


async def test_messages_for_a_busy_key_run_in_arrival_order(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chats.send, "k", "hang")
            await shop.hanging.wait()
            for number in range(5):
                nursery.start_soon(chats.send, "k", str(number))
                await trio.sleep(0.001)
            with pytest.raises(ConversationBusy):
                await chats.send("k", "refused", if_busy="reject")
            shop.go_on.set()
        assert said(await chats.history("k")) == ["hang", "0", "1", "2", "3", "4"]


@pytest.mark.parametrize("how", ["message", "verb", "cancel", "leave the stream"])
async def test_a_stopped_turn_does_not_run_again(options, how):
    shop, statuses = Shop(), []

    async def send():
        if how == "leave the stream":
            async with chats.stream("k", "hang"):
                await shop.hanging.wait()
        else:
            statuses.append((await chats.send("k", "hang")).status)

    async with serve(shop, options) as chats:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            await shop.hanging.wait()
            if how == "message":
                await chats.send("k", "stop that", if_busy="interrupt")
            elif how == "verb":
                await chats.interrupt("k")
            elif how == "cancel":
                nursery.cancel_scope.cancel()
        assert statuses == (["interrupted"] if how in ("message", "verb") else [])
        assert (await chats.send("k", "next")).text == "re: next"
    assert sum(request["messages"][-1]["content"] == "hang" for request in shop.requests) == 1


async def test_the_same_message_id_gives_the_same_result_and_no_second_turn(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        first = await chats.send("k", "one", message_id="m\0\ud800")
        await chats.send("k", "two", message_id="m2")
        again = await chats.send("k", "one", message_id="m\0\ud800")
        assert (again.text, again.total_tokens, again.cost_usd) == (first.text, 15, Decimal("0.01"))
        async with chats.stream("k", "two", message_id="m2") as events:
            assert [event.type async for event in events] == ["done"]
        assert events.result.text == "re: two"
    assert len(shop.requests) == 2


async def test_a_repeat_that_comes_while_the_message_runs_waits_for_its_result(options):
    shop, texts = Shop(), []

    async def send(if_busy):
        texts.append((await chats.send("k", "hang", message_id="m", if_busy=if_busy)).text)

    async with serve(shop, options) as chats, trio.open_nursery() as nursery:
        nursery.start_soon(send, "queue")
        await shop.hanging.wait()
        nursery.start_soon(send, "interrupt")
        await trio.sleep(0.01)
        shop.go_on.set()
    assert (texts, len(shop.requests)) == (["re: hang"] * 2, 1)


async def test_a_budget_binds_one_message_and_deps_one_call(options):
    @define_tool
    def who(ctx) -> str:
        return str(ctx.deps)

    def model(request):
        last = request["messages"][-1]
        reply = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": [tool_call("who")]}
        return reply | {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}}

    async with open_conversations(member("a", who), in_process=model, deps="default", **options) as chats:
        assert (await chats.send("k", "go", deps="ann", budget=Budget(max_tokens=31))).text == "ann"
        assert (await chats.send("k", "go", budget=Budget(max_tokens=31))).text == "default"
        assert (await chats.send("k", "go", budget=Budget(max_tokens=10))).limit == "maxTokens"
        assert (await chats.send("k", "go", budget=Budget(max_turns=1))).limit == "maxTurns"
        assert (await chats.send("k", "go")).status == "done"


async def test_history_has_what_the_compactor_hid_from_the_model(options):
    shop = Shop(hooks={"before_llm": compactor(max_tokens=200)})
    prompts = [f"message {number} " + "x" * 100 for number in range(60)]
    async with serve(shop, options) as chats:
        for prompt in prompts:
            await chats.send("k", prompt)
        assert said(await chats.history("k")) == prompts
    assert len(shop.requests[-1]["messages"]) < 12


async def test_steering_reaches_the_running_turn_before_it_answers(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        assert not await chats.steer("k", "too early")
        async with chats.stream("k", "hang") as events:
            await shop.hanging.wait()
            assert await chats.steer("k", "in French")
            shop.go_on.set()
            async for _ in events:
                pass
        assert "in French" in events.result.text


async def test_delete_stops_the_turn_and_forgets_everything(options):
    shop, closed = Shop(on_close=lambda handle, reason: closed.append(reason)), []
    async with serve(shop, options) as chats:
        await chats.delete("nothing")
        await chats.send("k", "pay 1", message_id="m")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chats.send, "k", "hang")
            await shop.hanging.wait()
            await chats.delete("k")
        assert (await chats.history("k"), await chats.pending(), closed) == ([], [], ["closed"])
        assert (await chats.send("k", "anew", message_id="m")).text == "re: anew"
        assert roles(await chats.history("k")) == ["user", "assistant"]


@pytest.mark.parametrize("key", ["x" * 1024, "a/b%_\\", "nul\0", "lone \ud800", "日本語", " "], ids=range(6))
async def test_any_text_is_a_key(store, key):
    shop = Shop()
    async with serve(shop, {"store": store, "max_loaded": 0}) as chats:
        await chats.send(key, "pay 1")
        await chats.send("another", "pay 2")
        assert said(await chats.history(key)) == ["pay 1"]
        assert [each.run_id for each in await chats.pending(prefix=key)] == [key]


@pytest.mark.parametrize("key", ["", "x" * 1025, 42, None, b"k"], ids=range(5))
async def test_anything_else_is_no_key(key):
    async with serve(Shop(), {}) as chats:
        for call in chats.history, chats.delete, chats.interrupt, lambda key: chats.send(key, "hello"):
            with pytest.raises(ConfigError, match="1 to 1,024 characters"):
                await call(key)


async def test_mistakes_are_named():
    async with serve(Shop(), {}) as chats:
        with pytest.raises(ConfigError, match="if_busy"):
            await chats.send("k", "hello", if_busy="wait")
        with pytest.raises(ConfigError, match="if_pending"):
            await chats.send("k", "hello", if_pending="ignore")
    with pytest.raises(HandleStateError, match="closed"):
        await chats.send("k", "hello")
    with pytest.raises(ConfigError, match="run_id"):
        serve(Shop(), {"run_id": "r"})


async def test_a_tool_that_writes_to_its_own_conversation_is_refused_and_does_not_hang():
    @define_tool
    async def again() -> str:
        return (await chats.send("k", "more")).text

    model = ScriptedModel([tool_call("again"), lambda request: request["messages"][-1]["content"]])
    async with open_conversations(member("a", again), in_process=model) as chats:
        assert "would never be free" in (await chats.send("k", "go")).text


async def test_all_conversations_share_one_limit_on_model_calls(autojump_clock):
    async def model(request):
        await trio.sleep(1)
        return {"content": "ok"}

    async with open_conversations(member("a"), in_process=model, max_concurrent_turns=2) as chats:
        async with trio.open_nursery() as nursery:
            for key in "abcdef":
                nursery.start_soon(chats.send, key, "go")
        assert trio.current_time() == 3


async def test_history_and_messages_let_a_host_keep_the_transcript_itself():
    model, a = ScriptedModel(["one", "two"]), member("a", soul="Be brief.")
    first = await a.run("1", in_process=model)
    second = await a.run("2", history=first.messages, in_process=model)
    assert [message["content"] for message in second.messages] == ["Be brief.", "1", "one", "2", "two"]
    assert len(first.messages) == 3
    with pytest.raises(ConfigError, match="history"):
        await a.run("3", history=[{"content": "no role"}], in_process=model)


async def test_a_lifetime_budget_is_kept_and_can_be_extended(options):
    shop = Shop()
    async with serve(shop, options | {"budget": Budget(max_tokens=30)}) as chats:
        assert await chats.inspect("k") is None
        await chats.send("k", "one", budget=Budget(max_tokens=1000))
        await chats.send("k", "two")
        assert (await chats.send("k", "three")).limit == "maxTokens"
        await chats.extend("k", Budget(max_tokens=40))
        await chats.send("k", "four", budget=Budget(max_turns=3))
        assert (await chats.send("k", None)).status == "done"
        view = await chats.inspect("k")
        assert (view.tokens, view.budget) == (60, Budget(max_tokens=70))


async def test_result_looks_a_message_up_and_runs_nothing(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        request = (await chats.send("k", "pay 5", message_id="1")).pending
        async with chats.stream("k", "hang", message_id="2"):
            await shop.hanging.wait()
            assert (await chats.result("k", "1")).pending.id == request.id
            with pytest.raises(ConversationBusy):
                await chats.result("k", "2")
        await chats.resume("k", Answer(request.id, True))
        assert [(await chats.result("k", id)).status for id in "12"] == ["done", "interrupted"]
        assert await chats.result("k", "3") is await chats.result("other", "1") is None
        assert (await chats.resume("k")).text == (await chats.result("k", "1")).text


async def test_a_call_can_bring_tools_of_its_own(options):
    @define_tool
    def confirm(ctx) -> str:
        return ctx.answer.data if ctx.answer else pending(kind="client_tool")

    model = ScriptedModel([tool_call("confirm"), lambda request: request["messages"][-1]["content"], "bye"])
    async with open_conversations(member("a"), in_process=model, **options) as chats:
        async with chats.stream("k", "go", tools=[confirm]) as events:
            [call] = [event async for event in events if event.type == "tool_call"]
        assert events.result.pending.call_id == call.call_id
        answer = Answer(events.result.pending.id, True, data="clicked")
        assert (await chats.resume("k", answer, tools=[confirm])).text == "clicked"
        await chats.send("k", "thanks")
        assert not model.requests[-1].get("tools")


async def test_compact_runs_the_hook_and_no_model(options):
    def forget(event):
        return {"messages": event["messages"][-2:]} if event.get("force") else None

    shop = Shop(hooks={"before_llm": forget})
    async with serve(shop, options) as chats:
        for prompt in "one", "two":
            await chats.send("k", prompt)
        assert (await chats.compact("k")).status == "done"
        await chats.send("k", "three")
        assert said(shop.requests[-1]["messages"]) == ["two", "three"] and len(shop.requests) == 3
        assert said(await chats.history("k")) == ["one", "two", "three"]


async def test_reload_gives_a_loaded_conversation_new_code(options):
    shop, deployed = Shop(soul="Old."), Shop(soul="New.")
    async with serve(shop, options) as chats:
        request = (await chats.send("k", "ask pay 5")).pending
        await chats.reload(deployed.clerk)
        await chats.resume("k", Answer(request.id, True))
        assert (shop.paid, deployed.paid, said(shop.requests[-1]["messages"], "system")) == ([], [5], ["New."])


@pytest.mark.parametrize("if_busy", ["interrupt", "reject"])
async def test_the_repeat_of_a_finished_message_disturbs_no_other(options, if_busy):
    shop = Shop()
    async with serve(shop, options) as chats:
        await chats.send("k", "one", message_id="1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(chats.send, "k", "hang")
            await shop.hanging.wait()
            with trio.move_on_after(0.1):
                await chats.send("k", "one", message_id="1", if_busy=if_busy)
            shop.go_on.set()
        assert (await chats.send("k", "one", message_id="1", if_busy=if_busy)).text == "re: one"
        assert said(await chats.history("k"), "assistant") == ["re: one", "re: hang"]


async def test_call_ids_do_not_repeat_after_a_delete(options):
    async with serve(Shop(), options) as chats:
        first = (await chats.send("k", "ask pay 1")).pending
        await chats.delete("k")
        assert (await chats.send("k", "ask pay 1")).pending.call_id != first.call_id


async def test_a_mistyped_option_of_send_is_answered_with_the_real_ones():
    async with serve(Shop(), {}) as chats:
        with pytest.raises(ConfigError, match="message_id"):
            await chats.send("k", "Hello.", mesage_id="1")
        with pytest.raises(ConfigError) as refused:
            await chats.send("k", "Hello.", xyz=1)
    assert all(name in str(refused.value) for name in ("message_id", "if_busy", "if_pending", "deps", "allowances"))
