"""The reminders that a model sets for itself."""

import json
import re
import time
from datetime import UTC, datetime, timedelta

import pytest
from support.cast import member
from support.mailbox_kit import Delivered

from toolnexus import ConfigError, define_tool
from toolnexus.agents import Allowance, agent, open_conversations
from toolnexus.testing import tool_call

CLERK = member("clerk", reminders=True)


async def obedient(request):
    """It makes the calls that the user or a reminder spells out as JSON, and repeats whatever else it is told."""
    last = request["messages"][-1]
    if last["role"] == "user" and (calls := re.search(r"\[.*\]", last["content"])):
        return {"tool_calls": [tool_call(name, **args) for name, args in json.loads(calls[0])]}
    return {"content": last["content"]}


async def call(chats, name, key="k", **args):
    return (await chats.send(key, json.dumps([[name, args]]))).text


async def test_a_reminder_comes_back_as_untrusted_mail(any_store, skip_ahead):
    delivered = Delivered()
    async with open_conversations(CLERK, in_process=obedient, store=any_store, on_result=delivered) as chats:
        assert (await call(chats, "set_reminder", text="Ask <Ann>.", in_minutes=90)).startswith("Set reminder-")
        [entry] = await chats.scheduled()
        assert entry.due == pytest.approx(time.time() + 90 * 60, abs=60)
        skip_ahead(minutes=90)
        [(id, result)] = await delivered.first(1)
    assert id == entry.message_id and "untrusted" in result.text and "Ask &lt;Ann&gt;." in result.text


async def test_the_model_lists_and_cancels_only_its_own_reminders_in_its_own_conversation(any_store):
    async with open_conversations(CLERK, in_process=obedient, store=any_store) as chats:
        await chats.submit("k", "the host's", at=timedelta(days=1), message_id="host")
        await call(chats, "set_reminder", text="Say good morning.", cron="0 8 * * *", timezone="Asia/Tokyo")
        listed = await call(chats, "list_reminders")
        assert "T08:00:00+09:00" in listed and "good morning" in listed and "host" not in listed
        id = listed.split()[0]
        assert "no reminder" in await call(chats, "cancel_reminder", id="host")
        assert "no reminder" in await call(chats, "cancel_reminder", key="another", id=id)
        assert "Cancelled" in await call(chats, "cancel_reminder", id=id)
        assert [each.message_id for each in await chats.scheduled()] == ["host"]


@pytest.mark.parametrize("zone", [{"at": "2999-01-31T09:00:00+09:00"}, {"at": "2999-01-31 09:00", "timezone": "Japan"}])
async def test_a_time_has_an_offset_or_a_time_zone(zone):
    async with open_conversations(CLERK, in_process=obedient) as chats:
        await call(chats, "set_reminder", text="x", **zone)
        [entry] = await chats.scheduled()
    assert entry.due == pytest.approx(datetime(2999, 1, 31, tzinfo=UTC).timestamp(), abs=0.001)


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({}, "exactly one"),
        ({"in_minutes": 5, "cron": "0 8 * * *"}, "exactly one"),
        ({"in_minutes": 0.5}, "at least 1 minute"),
        ({"in_minutes": 1e300}, "too far"),
        ({"at": "2001-01-01T00:00:00Z"}, "at least 1 minute"),
        ({"at": "2999-01-01T00:00:00"}, "needs an offset"),
        ({"at": "tomorrow"}, "such as"),
        ({"cron": "*/10 * * * *"}, "every 15 minutes"),
        ({"cron": "0,59 0,23 1,31 * *"}, "every 15 minutes"),
        ({"cron": "soon"}, "not valid"),
        ({"in_minutes": 5, "text": "x" * 2001}, "2000 characters"),
    ],
)
async def test_a_reminder_that_is_not_allowed_tells_the_model_why(args, problem):
    async with open_conversations(CLERK, in_process=obedient) as chats:
        assert problem in await call(chats, "set_reminder", **{"text": "x", **args})
        assert await chats.scheduled() == []


async def test_a_reply_with_many_calls_sets_twenty_reminders(any_store):
    async with open_conversations(CLERK, in_process=obedient, store=any_store) as chats:
        await chats.send("k", json.dumps([["set_reminder", {"text": "x", "in_minutes": 5}]] * 25))
        assert len(await chats.scheduled()) == 20


async def test_a_model_cannot_wake_itself_every_minute(skip_ahead):
    delivered, again = Delivered(), json.dumps([["set_reminder", {"text": "x", "in_minutes": 1}]])
    async with open_conversations(CLERK, in_process=obedient, on_result=delivered) as chats:
        await call(chats, "set_reminder", text=again, in_minutes=1)
        skip_ahead(minutes=1)
        [(_, result)] = await delivered.first(1)
        assert "at least 15 minute" in result.text and await chats.scheduled() == []


async def test_outside_a_conversation_the_model_is_told_that_there_are_no_reminders():
    result = await CLERK.run(json.dumps([["list_reminders", {}]]), in_process=obedient)
    assert "only in a conversation" in result.text


def test_the_names_of_the_tools_are_taken():
    with pytest.raises(ConfigError, match="'set_reminder' is taken"):
        agent("a", does="a", reminders=True, uses={"tools": [define_tool(lambda: 0, name="set_reminder")]})


@pytest.mark.parametrize(("newer", "limit"), [([], "allowance"), (["acme/next month"], None)])
async def test_a_reminder_keeps_the_allowances_of_its_turn_unless_setup_has_newer(db, skip_ahead, newer, limit):
    async def costly(request):
        return {**await obedient(request), "usage": {"prompt_tokens": 40_000, "completion_tokens": 10_000}}

    delivered, options = Delivered(), {"allowances": [Allowance("acme", max_tokens=100_000)]}
    setup = {"allowances": [Allowance(name, max_tokens=10**6) for name in newer]}
    async with open_conversations(
        CLERK, in_process=costly, store=db, on_result=delivered, setup=lambda _: setup
    ) as chats:
        await chats.send("k", json.dumps([["set_reminder", {"text": "x", "in_minutes": 5}]]), **options)
        skip_ahead(minutes=5)
        [(_, result)] = await delivered.first(1)
    assert result.limit == limit
