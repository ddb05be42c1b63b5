"""The messages of a label, by their status."""

import pytest
from support.cast import yes
from support.mailbox_kit import outcome, serve
from support.shop import Shop

from toolnexus import ConfigError


async def listed(chats, **filters):
    return [(each.message_id, each.status) for each in (await chats.submitted("jobs", **filters)).messages]


async def test_a_message_is_listed_as_it_stands(any_store):
    async with serve(shop := Shop(), any_store) as chats:
        asking = await outcome(chats, "a", await chats.submit("a", "pay 5", message_id="asks", label="jobs"))
        await outcome(chats, "a", await chats.submit("a", "no label"))
        await chats.submit("b", "hang", message_id="hangs", label="jobs")
        await shop.hanging.wait()
        for id in "waits", "goes":
            await chats.submit("b", id, message_id=id, label="jobs")
        await chats.cancel("b", "goes")
        expected = [("goes", "interrupted"), ("waits", "queued"), ("hangs", "running"), ("asks", "pending")]
        assert await listed(chats) == expected
        await chats.resume("a", yes(asking.requests[0]))
        assert await listed(chats) == [("asks", "done"), *expected[:3]]
        assert await listed(chats, key="b", status=["queued", "done"]) == [("waits", "queued")]
        await chats.delete("b")
        assert await listed(chats) == [("asks", "done")]


async def test_the_next_page_is_the_same_on_another_replica(store, other):
    async with serve(Shop(), store, work=False) as here, serve(Shop(), other, work=False) as there:
        for id in "12345":
            await here.submit(f"k{id}", "hello", message_id=id, label="jobs")
        first = await here.submitted("jobs", limit=3)
        second = await there.submitted("jobs", limit=2, after=first.after)
        assert [each.message_id for each in first.messages + second.messages] == list("54321")
        assert (first.total, second.total, second.after) == (5, 5, None)
        assert (await there.submitted("jobs", since=first.messages[1].changed)).total == 2


@pytest.mark.parametrize("bad", [{"status": "asleep"}, {"after": "1"}, {"since": "monday"}, {"limit": -1}])
async def test_a_bad_filter_is_refused(bad):
    async with serve(Shop()) as chats:
        with pytest.raises(ConfigError):
            await chats.submitted("jobs", **bad)
