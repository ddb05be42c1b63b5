"""What the stores keep and show of a conversation."""

import os
import typing
from decimal import Decimal

import attrs
import pytest
import trio
from stores.kit import sql
from support.cast import member
from support.shop import Shop, said

from toolnexus import Answer, ToolResult, define_tool, stores
from toolnexus.agents import Budget, open_conversations
from toolnexus.stores import SqliteStore, StoreError


def keep_the_last_three(event):
    return {"messages": event["messages"][-3:]}


def serve(shop, store, **options):
    return open_conversations(shop.clerk, in_process=shop.model, store=store, max_loaded=0, **options)


async def test_a_view_has_the_cost_the_whole_history_and_deferred_requests(store):
    shop = Shop(hooks={"before_llm": keep_the_last_three})
    async with serve(shop, store) as chats:
        for prompt in "pay 5", "ask pay 6", "one", "two":
            await chats.send("k", prompt)
        history = await chats.history("k")
    run = await store.read("k")
    clerk, teller = run.handles
    assert (run.title, run.status, run.root.cost_usd) == ("pay 5", "pending", Decimal("0.05"))
    assert [[request.args for request in each.requests] for each in (clerk, teller)] == [
        [{"amount": 5}],
        [{"amount": 6}],
    ]
    assert list(clerk.history) == history and said(history) == ["pay 5", "ask pay 6", "one", "two"]
    turns = [span for span in clerk.spans if span.tool is None]
    assert [(span.tokens_before, span.cost_usd_before) for span in turns[:3]] == [
        (n * 15, n / Decimal(100)) for n in (0, 1, 3)
    ]
    assert len(clerk.messages) < len(clerk.history) and teller.history == teller.messages


async def test_any_text_is_a_key_and_a_message_id(store):
    keys = ["\0", "%", "_", "a\0b", "\ud800", "\\ud800", "😀" * 1024, "\udfff" * 1024]
    async with serve(shop := Shop(), store) as chats:
        for _ in range(2):
            assert [(await chats.send(key, ascii(key), message_id=key)).text for key in keys] == [
                f"re: {key!a}" for key in keys
            ]
    assert [info.run_id for info in await store.runs()] == keys and len(shop.requests) == len(keys)


async def test_values_that_json_cannot_hold_cost_no_message_and_no_snapshot(store, where):
    @define_tool(approval=True)
    def pay(amount: int, note: str = "") -> ToolResult:
        """Pay."""
        return ToolResult("paid \udc80", metadata={"n": 10**5000, "f": object()})

    def model(request):
        usage = {"prompt_tokens": 10**30, "completion_tokens": 1, "cost": 0.5}
        if request["messages"][-1]["content"] == "pay":
            return {"tool_calls": [{"name": "pay", "arguments": {"amount": 1}}], "usage": usage}
        return {"content": "\ud800" + "x" * 5000, "usage": usage}

    huge = Budget(max_tokens=10**5000, max_cost_usd=99.5)
    async with open_conversations(member("clerk", pay), in_process=model, store=store) as chats:
        asked = (await chats.send("k", "pay", budget=huge, message_id="1")).pending
        assert (await chats.send("k", "\udfff", budget=huge, message_id="2")).status == "done"
        assert sql(where, "SELECT count(*) FROM toolnexus_snapshots") == [(1,)]
    async with open_conversations(member("clerk", pay), in_process=model, store=store) as chats:
        assert (await chats.send("k", "\udfff", message_id="2")).text.startswith("\\ud800x")
        edited = Answer(asked.id, True, data=object(), args={"amount": 10**400, "note": "\0"})
        assert (await chats.resume("k", edited)).status == "done"
        assert said(await chats.history("k"))[1] == "\\udfff"


async def test_a_snapshot_that_is_damaged_only_costs_time(store, where):
    async with serve(shop := Shop(), store) as chats:
        for number in range(3):
            await chats.send("k", f"{number}" * 5000)
        sql(where, "UPDATE toolnexus_snapshots SET body = ?", b"[]")
        await chats.send("k", "last")
        assert shop.requests[-1]["messages"] == (await chats.history("k"))[:-1]


async def test_a_loaded_conversation_follows_a_file_that_was_put_back_from_a_backup(tmp_path):
    shop, path = Shop(), tmp_path / "runs.db"
    async with open_conversations(shop.clerk, in_process=shop.model, store=SqliteStore(path)) as chats:
        await chats.send("k", "one")
        sql(path, "VACUUM INTO ?", str(backup := tmp_path / "backup.db"))
        await chats.send("k", "two")
        os.replace(backup, path)
        await chats.send("k", "three")
    assert said(shop.requests[-1]["messages"]) == ["one", "three"]


async def test_a_loaded_conversation_outlives_a_lock_file_that_was_deleted_between_messages(tmp_path):
    shop, path = Shop(), tmp_path / "runs.db"
    async with open_conversations(shop.clerk, in_process=shop.model, store=SqliteStore(path)) as chats:
        await chats.send("k", "one")
        os.unlink(f"{path}-lock")
        assert (await chats.send("k", "two")).status == "done"
    assert said(shop.requests[-1]["messages"]) == ["one", "two"]


async def test_a_loaded_conversation_is_refused_once_a_newer_release_has_migrated_its_store(tmp_path):
    shop, path = Shop(), tmp_path / "runs.db"
    async with open_conversations(shop.clerk, in_process=shop.model, store=SqliteStore(path)) as chats:
        await chats.send("k", "one")
        sql(path, "PRAGMA user_version = 99")
        with pytest.raises(StoreError, match="99"):
            await chats.send("k", "two")
    assert len(shop.requests) == 1


async def test_a_caller_that_only_repeats_a_message_lets_other_tasks_run(store):
    async def cancel():
        nursery.cancel_scope.cancel()

    shop = Shop()
    async with open_conversations(shop.clerk, in_process=shop.model, store=store) as chats:
        await chats.send("k", "one", message_id="1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel)
            for _ in range(10):
                await chats.send("k", "one", message_id="1")
            pytest.fail("no repeat was a checkpoint")
        assert (await chats.send("k", "two")).status == "done" and len(shop.requests) == 2


@pytest.mark.parametrize("name", stores.__all__)
def test_the_annotations_of_a_public_class_resolve(name):
    public = getattr(stores, name)
    methods = [getattr(public, each) for each in dir(public) if each == "__init__" or not each.startswith("_")]
    for each in public, *(method for method in methods if hasattr(method, "__annotations__")):
        typing.get_type_hints(each)
    if attrs.has(public):
        hints = typing.get_type_hints(public)
        assert hints.keys() == attrs.fields_dict(public).keys()
