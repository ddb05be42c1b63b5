"""Mail for later: `at` and `cron`."""

import itertools
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from support.cast import member
from support.mailbox_kit import Delivered, outcome, serve
from support.shop import Shop, said

from toolnexus import Answer, ConfigError, ToolContext, define_tool, pending
from toolnexus._conversations._mailbox._timing import first_cron_time
from toolnexus.agents import InboxFull, open_conversations
from toolnexus.stores import _mail
from toolnexus.testing import ScriptedModel, tool_call

OSLO = ZoneInfo("Europe/Oslo")


async def test_timers_fire_in_the_order_of_their_times_and_none_early(any_store):
    async with serve(Shop(), any_store) as chats:
        soon = datetime.now(UTC) + timedelta(seconds=0.4)
        last = await chats.submit("k", "last", at=soon + timedelta(seconds=0.05))
        for text in "first", "second":
            await chats.submit("k", text, at=soon)
        await outcome(chats, "k", last)
        assert datetime.now(UTC) > soon and said(await chats.history("k")) == ["first", "second", "last"]


async def test_a_timer_fires_after_a_restart(store, skip_ahead):
    async with serve(Shop(), store) as chats:
        id = await chats.submit("k", "did it come?", at=timedelta(days=3))
    skip_ahead(days=3)
    async with serve(Shop(), store) as chats:
        assert (await outcome(chats, "k", id)).text == "re: did it come?"


async def test_the_same_id_replaces_a_timer_that_waits_or_was_cancelled(any_store):
    async with serve(Shop(), any_store) as chats:
        await chats.submit("k", "old", at=timedelta(days=1), message_id="t")
        await chats.submit("k", "new", at=timedelta(days=2), message_id="t")
        [entry] = await chats.scheduled()
        assert entry.text == "new" and entry.due == pytest.approx(time.time() + 2 * 86400, abs=60)
        assert await chats.cancel("k", "t") and await chats.scheduled() == []
        await chats.submit("k", "again", at=timedelta(0), message_id="t")
        assert (await outcome(chats, "k", "t")).text == "re: again"


async def test_a_schedule_fires_again_and_again_until_it_is_cancelled(any_store, skip_ahead):
    delivered = Delivered()
    async with serve(Shop(), any_store, on_result=delivered) as chats:
        await chats.submit("k", "sum up", cron="0 8 * * *", timezone="Europe/Oslo", message_id="digest")
        times = []
        for count in 1, 2:
            [entry] = await chats.scheduled()
            times.append(datetime.fromtimestamp(entry.due, UTC))
            skip_ahead(seconds=entry.due - time.time())
            fired = await delivered.first(count)
        assert [id for id, _ in fired] == [f"digest@{at:%Y-%m-%dT%H:%M:%S}Z" for at in times]
        assert [at.astimezone(OSLO).hour for at in times] == [8, 8]
        assert await chats.cancel("k", "digest") and await chats.scheduled() == []


async def test_after_downtime_a_schedule_fires_once_although_each_replica_submits_it_again(store, other, skip_ahead):
    shop, delivered = Shop(), Delivered()
    async with serve(shop, store) as chats:
        id = await chats.submit("k", "sum up", cron="0 8 * * *")
    skip_ahead(days=10)
    async with serve(shop, store, work=False) as chats:
        assert await chats.submit("k", "sum up", cron="0 8 * * *") == id
    async with serve(shop, store, on_result=delivered) as a, serve(shop, other, on_result=delivered) as b:
        await b.submit("k", "sum up", cron="0 8 * * *")
        await outcome(a, "k", await a.submit("k", "marker"))
        assert said(await a.history("k")) == ["sum up", "marker"]
        assert [0 < each.due - time.time() <= 86400 for each in await a.scheduled()] == [True]


@pytest.mark.parametrize("day", [datetime(2027, 3, 27, 12, tzinfo=OSLO), datetime(2027, 10, 30, 12, tzinfo=OSLO)])
@pytest.mark.parametrize("late", [0, 45 * 60], ids=["on time", "in the repeated hour"])
def test_a_daily_time_fires_once_on_the_days_that_clocks_change(day, late):
    def following(after, _):
        return first_cron_time("30 2 * * *", "Europe/Oslo", after + late)

    _, *times = itertools.accumulate(range(3), following, initial=day.timestamp())
    days = [datetime.fromtimestamp(due, OSLO).date() for due in times]
    assert days == [day.date() + timedelta(days=number) for number in (1, 2, 3)]


async def test_scheduled_lists_a_prefix_soonest_first_in_pages(any_store):
    async with serve(Shop(), any_store) as chats:
        at = datetime.now(UTC) + timedelta(days=1)
        for id, key in enumerate(["acme/1", "acme/1", "other", "acme/2"]):
            await chats.submit(key, "hi", message_id=str(id), at=at - timedelta(hours=id // 2))
        page = await chats.scheduled(prefix="acme/", limit=2)
        await chats.cancel("acme/1", "0")
        page += await chats.scheduled(prefix="acme/", limit=2, after=page[-1])
    assert [each.message_id for each in page] == ["3", "0", "1"]


async def test_a_key_has_room_for_so_many_scheduled_messages(any_store, monkeypatch):
    monkeypatch.setattr(_mail, "MAX_SCHEDULED", 2)
    async with serve(Shop(), any_store) as chats:
        for id in "122":
            await chats.submit("k", "hi", message_id=id, cron="0 8 * * *")
        with pytest.raises(InboxFull, match="2 scheduled messages"):
            await chats.submit("k", "hi", at=timedelta(days=1))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"at": datetime(2030, 1, 1)}, "with a time zone"),
        ({"at": 60}, "timedelta"),
        ({"at": timedelta.max}, "9999"),
        ({"cron": "daily"}, "is not valid"),
        ({"cron": "0 8 30 2 *"}, "is not valid"),
        ({"cron": 8}, "string"),
        ({"cron": "0 8 * * *", "timezone": "Oslo"}, "unknown timezone"),
        ({"cron": "0 8 * * *", "timezone": "../x"}, "unknown timezone"),
        ({"cron": "0 8 * * *", "timezone": "\ud800"}, "unknown timezone"),
        ({"cron": "0 8 * * *", "message_id": "x" * 1001}, "at most 1000"),
        ({"timezone": "Europe/Oslo"}, "is for cron"),
        ({"message": Answer("id", True), "cron": "0 8 * * *"}, "answered once"),
        ({"message": None}, "prompt must be"),
        ({"message_id": ""}, "message_id"),
    ],
)
async def test_a_mistake_is_refused_by_name(options, problem):
    async with serve(Shop()) as chats:
        with pytest.raises(ConfigError, match=problem):
            await chats.submit("k", **{"message": "hi", **options})
        assert await chats.scheduled() == []


def expiring_clerk():
    """Its tool asks for an approval that expires in an hour."""

    @define_tool
    async def pay(ctx: ToolContext) -> str:
        return pending(expires_at=time.time() + 3600)

    return member("clerk", pay), ScriptedModel([tool_call("pay"), "Nobody approved it.", "Hello again."])


async def test_a_request_that_expires_sets_its_turn_going_with_no_caller(any_store, skip_ahead):
    (clerk, model), delivered = expiring_clerk(), Delivered()
    async with open_conversations(clerk, in_process=model, store=any_store, on_result=delivered) as chats:
        assert (await chats.send("k", "pay", message_id="m7")).status == "pending"
        assert await chats.scheduled() == []
        skip_ahead(minutes=61)
        [(id, result)] = await delivered.first(1)
        assert id.startswith("m7@") and result.text == (await chats.result("k", "m7")).text == "Nobody approved it."


async def test_a_deferred_request_expires_under_the_id_of_the_message_that_made_it(any_store, skip_ahead):
    (clerk, model), delivered = expiring_clerk(), Delivered()
    async with open_conversations(clerk, in_process=model, store=any_store, on_result=delivered) as chats:
        await chats.send("k", "pay", message_id="m7")
        await chats.send("k", "any news?", message_id="m8")
        skip_ahead(minutes=61)
        [(id, result)] = await delivered.first(1)
        assert id.startswith("m7@") and result.text == (await chats.result("k", "m7")).text


async def test_a_request_that_was_answered_in_time_starts_no_turn_later(any_store, skip_ahead):
    (clerk, model), delivered = expiring_clerk(), Delivered()
    async with open_conversations(clerk, in_process=model, store=any_store, on_result=delivered) as chats:
        await chats.resume("k", Answer((await chats.send("k", "pay")).pending.id, False))
        await chats.submit("k", "later", at=timedelta(hours=2), message_id="later")
        skip_ahead(hours=3)
        await outcome(chats, "k", "later")
    assert [id for _, id, _ in delivered.all] == ["later"]


async def test_an_expiry_whose_turn_had_deps_waits_for_a_replica_that_has_them(store, skip_ahead, caplog):
    (clerk, model), delivered = expiring_clerk(), Delivered()
    options = {"in_process": model, "store": store, "on_result": delivered}
    async with open_conversations(clerk, setup=lambda key: {}, **options) as chats:
        await chats.send("k", "pay", deps="ann")
        skip_ahead(hours=2)
        await outcome(chats, "other", await chats.submit("other", "pay", at=timedelta(seconds=0.1)))
    assert "had deps" in caplog.text and len(delivered.all) == 1
    async with open_conversations(clerk, setup=lambda key: {"deps": "ann"}, **options):
        assert (await delivered.first(2))[1][1].text == "Nobody approved it."


async def test_prune_keeps_a_conversation_whose_expiry_no_replica_has_run_yet(store, skip_ahead):
    clerk, model = expiring_clerk()
    async with open_conversations(clerk, in_process=model, store=store) as chats:
        await chats.send("k", "pay")
    assert await store.prune(older_than_ms=0, unfinished=True) == 0
    skip_ahead(minutes=61)
    assert await store.prune(older_than_ms=0) == 0
    assert await store.prune(older_than_ms=0, unfinished=True) == 1


@pytest.mark.parametrize(("minutes", "told"), [(59, "paid"), (61, "expired")])
async def test_an_answer_is_judged_by_when_it_was_stored_and_not_by_when_it_runs(store, skip_ahead, minutes, told):
    @define_tool
    async def pay(ctx: ToolContext) -> str:
        return "paid" if ctx.answer else pending(expires_at=time.time() + 3600)

    clerk, model = member("clerk", pay), ScriptedModel([tool_call("pay"), "Over."])
    async with open_conversations(clerk, in_process=model, store=store, work=False) as chats:
        request = (await chats.send("k", "pay")).pending
        skip_ahead(minutes=minutes)
        id = await chats.submit("k", Answer(request.id, True))
    skip_ahead(hours=5)
    async with open_conversations(clerk, in_process=model, store=store) as chats:
        assert (await outcome(chats, "k", id)).text == "Over."
    assert told in model.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("verb", ["delete", "rewind"])
async def test_an_expiry_goes_with_the_turn_that_asked(any_store, skip_ahead, verb):
    (clerk, model), delivered = expiring_clerk(), Delivered()
    async with open_conversations(clerk, in_process=model, store=any_store, on_result=delivered) as chats:
        await chats.send("k", "pay", message_id="1")
        await getattr(chats, verb)("k", **{"before": "1"} if verb == "rewind" else {})
        skip_ahead(hours=2)
        await chats.submit("other", "pay", at=timedelta(seconds=0.1))
        await delivered.first(1)
    assert [key for key, *_ in delivered.all] == ["other"]
