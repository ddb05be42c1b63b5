"""Following a message: on the replica that runs it, and on any other."""

import pytest
import trio
import trio.lowlevel
from support.cast import member, task, yes
from support.mailbox_kit import follow, outcome, serve
from support.shop import Shop

from toolnexus import ConfigError, define_tool
from toolnexus._conversations._mailbox import _feed
from toolnexus.agents import Budget, HandleStateError, open_conversations
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


@define_tool
async def look(what: str) -> str:
    await trio.lowlevel.checkpoint()
    return what


LEAD = member("lead", look, team=[member("reader", look)])
SCRIPT = {
    "lead": [
        {"content": "Let me see about that.", "tool_calls": [task("reader", "a"), task("reader", "b")]},
        tool_call("look", what="last"),
        "Here is what they found.",
    ],
    "reader": [{"content": "I will look it up.", "tool_calls": [tool_call("look", what="it")]}, "It is as you said."],
}


def essence(events):
    """What every replica has of the events, by handle and with each reply's text in one piece."""
    by_handle = {}
    for event in events:
        seen = by_handle.setdefault((event.handle_id, event.type == "usage"), [])  # it comes before or after its text
        if event.type == "text":
            seen.append(("text", (seen.pop()[1] if seen and seen[-1][0] == "text" else "") + event.delta))
        elif event.type in ("tool_call", "tool_result", "usage", "pending"):
            seen.append((event.type, event))
        elif event.type == "done":
            seen.append(("done", event.result.text))
    return by_handle


def texts_of(events):
    return {handle: [each for each in seen if each[0] == "text"] for handle, seen in essence(events).items()}


async def test_the_events_are_those_of_a_stream(any_store):
    async with open_conversations(LEAD, in_process=ScriptedModel({"lead": ["Hello."]}), store=any_store) as chats:
        async with chats.stream("sent", "hi") as stream:
            streamed = [event async for event in stream]
        attached, _ = await follow(chats, "k", await chats.submit("k", "hi"))
    assert attached[:-1] == streamed[:-1] and attached[-1].result.text == "Hello."
    assert all(event.cursor for event in attached) and not any(event.cursor for event in streamed)


async def test_a_listener_that_leaves_after_each_event_loses_and_repeats_none(any_store):
    async with (
        open_endpoint(ScriptedModel(SCRIPT), chunk_delay_ms=1) as endpoint,
        open_conversations(LEAD, llm=endpoint.llm, store=any_store) as chats,
    ):
        id, events = await chats.submit("k", "go"), []
        while not (events and events[-1].type == "done" and events[-1].agent == "lead"):
            async with chats.attach("k", id, after=events[-1].cursor if events else None) as stream:
                events.append(await anext(stream))
        whole, result = await follow(chats, "k", id)
        assert events == whole and sum(event.type == "text" for event in events) > 20
        assert await follow(chats, "k", id, events[-1].cursor) == ([], result)


async def test_every_cursor_works_on_another_replica(db):
    async with (
        open_endpoint(ScriptedModel(SCRIPT)) as endpoint,
        open_conversations(LEAD, llm=endpoint.llm, store=db) as a,
        open_conversations(LEAD, llm=endpoint.llm, store=db, work=False) as b,
    ):
        await a.send("before", "go")
        id = await a.submit("k", "go")
        live, result = await follow(a, "k", id)
        stored, stored_result = await follow(b, "k", id)
        assert essence(stored) == essence(live) and stored_result == result
        for events in live, stored:
            for place, event in enumerate(events, 1):
                for chats in a, b:
                    rest, _ = await follow(chats, "k", id, event.cursor)
                    assert essence(events[:place] + rest) == essence(live)


async def test_another_replica_follows_a_turn_as_it_runs_and_sees_no_other_message(store, other):
    shop = Shop()
    async with serve(shop, store) as a, serve(shop, other, work=False) as b:
        await a.send("k", "earlier")
        async with b.attach("k", await b.submit("k", "ask hang")) as events:
            await b.submit("k", "later")
            seen = []
            async for event in events:
                seen.append(event)
                if event.type == "tool_call":
                    shop.go_on.set()
    assert [event.delta for event in seen if event.type == "text"] == ["re: hang", "re: re: hang"]


async def test_another_replica_follows_an_answer(store, other):
    shop = Shop()
    async with serve(shop, store) as a, serve(shop, other, work=False) as b:
        events, result = await follow(b, "k", await b.submit("k", "pay 5"))
        assert [event.request for event in events if event.type == "pending"] == result.requests
        id = await b.submit("k", yes(result.pending))
        await outcome(b, "k", await b.submit("k", "later"))
        events, result = await follow(b, "k", id)
        assert [event.type for event in events] == ["tool_result", "usage", "text", "done"]
        assert essence(events) == essence((await follow(a, "k", id))[0])


async def test_text_that_a_crash_cut_is_taken_back_before_the_new_reply(db):
    async with (
        open_endpoint(ScriptedModel(["One way to say it."]), chunk_delay_ms=60_000) as endpoint,
        open_conversations(member("a"), llm=endpoint.llm, store=db, shutdown_ms=0) as chats,
        chats.attach("k", await chats.submit("k", "go", message_id="1")) as events,
    ):
        while (cut := await anext(events)).type != "text":
            pass
    async with open_conversations(member("a"), in_process=ScriptedModel(["Another way."]), store=db) as chats:
        rest, _ = await follow(chats, "k", "1", cut.cursor)
    shown = [getattr(event, "delta", "discard") for event in rest if event.type in ("text", "retry")]
    assert (cut.delta, shown) == ("One ", ["discard", "Another way."])


async def test_a_listener_that_falls_far_behind_goes_on_from_the_journal(db, monkeypatch):
    async with (
        open_endpoint(ScriptedModel(SCRIPT)) as endpoint,
        open_conversations(LEAD, llm=endpoint.llm, store=db) as chats,
    ):
        whole, _ = await follow(chats, "whole", await chats.submit("whole", "go"))
        monkeypatch.setattr(_feed, "MAX_WAITING", 10)
        async with chats.attach("k", await chats.submit("k", "go", message_id="1")) as events:
            seen = [await anext(events)]
            await outcome(chats, "k", "1")
            seen += [event async for event in events]
    assert texts_of(seen) == texts_of(whole)


async def test_a_read_that_times_out_loses_nothing(any_store):
    async with open_conversations(LEAD, in_process=ScriptedModel(SCRIPT), store=any_store) as chats:
        seen, patience = [], 0.0
        async with chats.attach("k", await chats.submit("k", "go", message_id="1")) as events:
            while not (seen and seen[-1].type == "done" and seen[-1].agent == "lead"):
                patience += 0.0001
                with trio.move_on_after(patience):
                    seen.append(await anext(events))
                    patience = 0.0
        assert seen == (await follow(chats, "k", "1"))[0]


async def test_a_sent_message_can_be_attached_to(db):
    async with serve(Shop(), db) as chats:
        await chats.send("k", "hello", message_id="1")
        events, result = await follow(chats, "k", "1")
    assert ([event.type for event in events], result.text) == (["usage", "text", "done"], "re: hello")


@pytest.mark.parametrize(
    ("id", "after", "problem"),
    [("unknown", None, "no message"), ("daily", None, "is a schedule"), ("1", "?", "cursor"), ("1", 5, "cursor")],
)
async def test_what_cannot_be_followed_is_refused(id, after, problem):
    async with serve(Shop()) as chats:
        await chats.submit("k", "hello", message_id="1")
        await chats.submit("k", "hello", message_id="daily", cron="0 8 * * *")
        with pytest.raises(ConfigError, match=problem):
            await follow(chats, "k", id, after)


async def test_a_listener_is_told_when_its_replica_closes(db):
    shop = Shop()

    async def listen(task_status):
        async with chats.attach("k", id) as events:
            task_status.started()
            with pytest.raises(HandleStateError, match="attach again"):
                _ = [event async for event in events]

    async with trio.open_nursery() as nursery, serve(shop, db, shutdown_ms=0) as chats:
        id = await chats.submit("k", "hang")
        await nursery.start(listen)
        await shop.hanging.wait()


async def test_a_listener_gets_the_result_of_a_message_that_was_sent_again_under_a_higher_cap(any_store):
    async with serve(Shop(), any_store, budget=Budget(max_tokens=15)) as chats:
        await chats.send("k", "one")
        assert (await outcome(chats, "k", await chats.submit("k", "two", message_id="2"))).limit == "maxTokens"
        await chats.extend("k", Budget(max_tokens=1000))
        await chats.send("k", "two", message_id="2")
        events, result = await follow(chats, "k", "2")
        assert (result.status, result.text) == ("done", "re: two")
        assert [event.delta for event in events if event.type == "text"] == (["re: two"] if any_store else [])
