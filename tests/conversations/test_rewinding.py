"""Rewinds and forks."""

import asyncio

import pytest
from stores.format_2.shop import PHOTO
from stores.kit import sql
from support.cast import member, yes
from support.shop import ReleasedStore, Shop, assert_valid, cancelled_after, said, serve, shown

from toolnexus import ConfigError, UnknownRequest
from toolnexus.agents import Budget, HandleStateError, open_conversations, workflow
from toolnexus.stores import open_store

both_depths = pytest.mark.parametrize("ask", ["", "ask "], ids=["own call", "child's call"])


async def send_all(chats, *prompts, key="k"):
    """Each prompt is its own id."""
    return [await chats.send(key, prompt, message_id=prompt) for prompt in prompts]


def keep_the_last_three(event):
    return {"messages": [event["messages"][0], *event["messages"][1:][-3:]]}


async def test_a_rewound_message_can_be_sent_again_as_it_was_or_edited(options):
    shop = Shop(soul="Be kind.")
    async with serve(shop, options) as chats:
        await send_all(chats, "a", "b", "c")
        await chats.rewind("k", before="b")
        assert (await shown(chats), said(await chats.history("k"))) == (["a", "re: a"], ["a"])
        assert [await chats.result("k", id) for id in "bc"] == [None, None]
        assert (await chats.resume("k")).text == "re: a"

        await chats.send("k", "b", message_id="b")
        assert shop.requests[3]["messages"] == shop.requests[1]["messages"]
        assert (await chats.send("k", "edited", message_id="c")).text == "re: edited"
        assert [result.text for result in await send_all(chats, "a", "b")] == ["re: a", "re: b"]
        assert len(shop.requests) == 5


async def test_a_rewind_can_follow_a_rewind_back_to_the_start(options):
    async with serve(Shop(soul="Be kind."), options) as chats:
        await send_all(chats, "a", "b", "c")
        await chats.rewind("k", before="c")
        await send_all(chats, "d", "e")
        await chats.rewind("k", before="e")
        assert said(await chats.history("k")) == ["a", "b", "d"]
        with pytest.raises(ConfigError, match="no message with the id 'c'"):
            await chats.rewind("k", before="c")
        await chats.rewind("k", before="a")
        assert await shown(chats) == []
        assert [each["content"] for each in (await chats.send("k", "z")).messages] == ["Be kind.", "z", "re: z"]


async def test_the_model_gets_the_transcript_that_it_had_then_whatever_was_compacted_since(options):
    shop = Shop(soul="Be kind.", hooks={"before_llm": keep_the_last_three})
    async with serve(shop, options) as chats:
        await send_all(chats, *"abcdef")
        await chats.fork("k", "copy")
        for key in "k", "copy":
            for at, id in reversed(list(enumerate("abcdef"))):
                await chats.rewind(key, before=id)
                await send_all(chats, id, key=key)
                assert shop.requests[-1]["messages"] == shop.requests[at]["messages"]


async def test_after_a_deploy_a_rewind_and_a_fork_have_the_new_soul(options):
    async with serve(Shop(soul="Old."), options) as chats:
        await send_all(chats, "a", "b")
        await chats.reload(Shop(soul="New.").clerk)
        await send_all(chats, "c")
        await chats.fork("k", "copy", before="b")
        await chats.rewind("k", before="b")
        for key in "k", "copy":
            result = await chats.send(key, "z")
            assert [each["content"] for each in result.messages] == ["New.", "a", "re: a", "z", "re: z"]
            assert await chats.history(key) == result.messages


async def test_neither_a_rewind_nor_a_fork_is_a_way_round_a_cap(options):
    async with serve(Shop(), options | {"budget": Budget(max_tokens=30)}) as chats:
        await send_all(chats, "a", "b")
        await chats.fork("k", "copy", before="b")
        await chats.rewind("k", before="a")
        for key in "k", "copy":
            result = await chats.send(key, "more")
            assert (result.limit, result.total_tokens, float(result.cost_usd)) == ("maxTokens", 30, 0.02)


@both_depths
async def test_a_rewind_withdraws_the_later_requests_and_leaves_the_earlier_open(options, ask):
    shop = Shop()
    async with serve(shop, options) as chats:
        results = await send_all(chats, f"{ask}pay 1", f"{ask}pay 2", f"{ask}pay 3")
        kept, *withdrawn = [result.pending for result in results]
        await chats.rewind("k", before=f"{ask}pay 2")
        assert [each.request.id for each in await chats.pending()] == [kept.id]
        for request in withdrawn:
            with pytest.raises(UnknownRequest):
                await chats.resume("k", yes(request))
        assert "paid 1" in (await chats.resume("k", yes(kept))).text
        assert (shop.paid, await chats.pending()) == ([1], [])
        assert_valid(await chats.history("k"))


@both_depths
async def test_the_model_still_learns_what_came_of_an_earlier_call(options, ask):
    shop = Shop()
    async with serve(shop, options) as chats:
        asked, _ = await send_all(chats, f"{ask}pay 1", "b")
        await chats.resume("k", yes(asked.pending))
        await chats.fork("k", "copy", before="b")
        for _ in range(2):
            await chats.rewind("k", before="b")
            await send_all(chats, "b")
        await send_all(chats, "b", key="copy")
        for key in "k", "copy":
            assert "".join(said(await chats.history(key))).count("paid 1") == 1
        assert (shop.paid, await chats.pending()) == ([1], [])


@both_depths
async def test_a_fork_has_no_open_request(options, ask):
    shop = Shop()
    async with serve(shop, options) as chats:
        results = await send_all(chats, f"{ask}pay 1", f"{ask}pay 2")
        await chats.fork("k", "copy")
        assert [each.run_id for each in await chats.pending()] == ["k", "k"]
        assert (await chats.result("copy", f"{ask}pay 2")).status == "interrupted"
        with pytest.raises(UnknownRequest):
            await chats.resume("copy", yes(results[0].pending))
        assert (await chats.send("copy", "hello")).status == "done"
        assert_valid(history := await chats.history("copy"))
        assert (str(history[:-1]).count("belongs to the original"), shop.paid) == (2, [])
        await chats.resume("k", *(yes(result.pending) for result in results))
        assert sorted(shop.paid) == [1, 2]


async def test_a_fork_and_its_original_go_their_own_ways(options):
    shop = Shop(soul="Be kind.")
    async with serve(shop, options) as chats:
        await send_all(chats, "a", "b")
        await chats.append("k", "Sam here.", role="assistant", author="sam", message_id="s")
        await chats.fork("k", "all")
        await chats.fork("all", "part", before="b")
        assert await chats.dialogue("all") == await chats.dialogue("k")
        assert await chats.history("all") == await chats.history("k")
        await send_all(chats, "x", key="k")
        await chats.delete("k")
        await chats.rewind("all", before="s")
        await send_all(chats, "a", "y", key="all")
        await send_all(chats, "a", "b", key="part")
        assert await shown(chats, "all") == ["a", "re: a", "b", "re: b", "y", "re: y"]
        assert await shown(chats, "part") == ["a", "re: a", "b", "re: b"]
        assert len(shop.requests) == 5


async def test_a_fork_does_not_wait_for_the_running_turn(options):
    shop = Shop()
    async with serve(shop, options) as chats:
        await send_all(chats, "a")
        async with cancelled_after(shop.hanging, lambda: send_all(chats, "hang")):
            await chats.fork("k", "copy", before="a")
        assert (await chats.send("copy", "b")).messages == await chats.history("copy")
        assert await shown(chats, "copy") == ["b", "re: b"]


@workflow
async def survey(flow, first: str) -> str:
    second = await flow.receive()
    await flow.ask("Send it?")
    return first + second.text


async def test_a_workflow_is_rewound_to_its_start_and_not_to_its_middle(options):
    async with open_conversations(survey, **options) as chats:
        await send_all(chats, "a", "b")
        with pytest.raises(ConfigError, match="the message that started it"):
            await chats.rewind("k", before="b")
        await chats.fork("k", "copy")
        assert said(await chats.history("copy"), "tool") == []
        assert (await chats.result("copy", "b")).status == "interrupted"
        await chats.rewind("k", before="a")
        assert (await chats.pending(), await shown(chats)) == ([], [])
        for key, prompts in ("k", "ba"), ("copy", "cd"):
            _, asked = await send_all(chats, *prompts, key=key)
            assert (await chats.resume(key, yes(asked.pending))).text == prompts


async def test_an_append_leaves_a_waiting_workflow_as_it_was(options):
    async with open_conversations(survey, **options) as chats:
        await chats.send("k", "a", deps="acme")
        asked = await chats.send("k", "b", message_id="b", deps="acme")
        await chats.append("k", "Sam here.", role="assistant")
        with pytest.raises(HandleStateError, match="had deps"):
            await chats.resume("k", yes(asked.pending))
        await chats.resume("k", yes(asked.pending), deps="acme")
        assert ((await chats.result("k", "b")).text, await shown(chats)) == ("ab", ["a", "b", "Sam here.", "ab"])


async def test_a_mistake_changes_nothing(options):
    async with serve(Shop(), options) as chats:
        [asked] = await send_all(chats, "pay 1")
        await chats.send("used", "hi")
        for call, cause in [
            (chats.rewind("k", before="nope"), "no message with the id 'nope'"),
            (chats.rewind("new", before="pay 1"), "no message with the id"),
            (chats.rewind("k", before=None), "before must be"),
            (chats.fork("k", "new", before="nope"), "no message with the id 'nope'"),
            (chats.fork("nobody", "new"), "no conversation 'nobody'"),
            (chats.fork("k", "used"), "'used' already"),
            (chats.fork("k", "k"), "'k' already"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                await call
        assert (await chats.inspect("new"), await shown(chats, "used")) == (None, ["hi", "re: hi"])
        assert (await chats.resume("k", yes(asked.pending))).text == "re: paid 1"


async def test_a_turn_that_a_crash_has_cut_is_rewound_on_a_store_of_the_users_own():
    shop, store = Shop(), ReleasedStore()
    async with serve(shop, {"store": store}) as chats:
        await send_all(chats, "a")
        async with cancelled_after(shop.hanging, lambda: send_all(chats, "hang")):
            left = store.after_a_crash()
    async with serve(shop, {"store": left}) as chats:
        await chats.fork("k", "copy")
        await chats.rewind("k", before="hang")
    async with serve(shop, {"store": left}) as chats:
        await chats.send("k", "edited", message_id="hang")
        assert await shown(chats) == ["a", "re: a", "edited", "re: edited"]
        assert await shown(chats, "copy") == ["a", "re: a", "hang"]


async def test_a_replica_sees_the_rewind_of_another(where):
    shop = Shop()
    async with (
        open_store(where) as store,
        open_store(where) as other,
        serve(shop, {"store": store}) as one,
        serve(shop, {"store": other}) as two,
    ):
        await send_all(one, "a", "b", "pay 1")
        await two.rewind("k", before="b")
        assert ([run.status for run in await store.runs()], await store.pending()) == (["done"], [])
        assert said((await one.send("k", "edited", message_id="b")).messages) == ["a", "edited"]
        await two.fork("k", "copy")
        assert (await one.send("copy", "edited", message_id="b")).text == "re: edited"
        assert [(run.status, run.title) for run in await store.runs(titles=True)] == [("done", "a")] * 2
        assert list((await store.read("copy")).handles[0].history) == await one.history("k")


async def test_regenerating_does_not_store_the_transcript_again():
    store = ReleasedStore()
    async with serve(Shop(soul="Be kind."), {"store": store}) as chats:
        await chats.send("k", "a long story")
        await send_all(chats, "b")
        before = len(store.runs["k"])
        await chats.rewind("k", before="b")
    assert b"a long story" not in b"".join(store.runs["k"][before:]).replace(b"re: a long story", b"")


@pytest.mark.parametrize("deleted", ["k", "copy"])
async def test_a_fork_shares_its_media_and_deleting_one_leaves_the_other_whole(where, deleted):
    await fork_and_delete(where, 20, deleted)


@pytest.mark.slow
async def test_the_fork_of_5000_turns_outlives_its_original(tmp_path):
    await fork_and_delete(str(tmp_path / "runs.db"), 5000, "k")


async def fork_and_delete(where, turns, deleted):
    clerk, model = member("clerk", hooks={"before_llm": keep_the_last_three}), lambda _: {"content": "ok"}
    async with open_store(where) as store, open_conversations(clerk, store=store, in_process=model) as chats:
        await chats.send("k", ["look", PHOTO], message_id="photo")
        await send_all(chats, *map(str, range(turns)))
        history, [kept] = await chats.history("k"), {"k", "copy"} - {deleted}
        await chats.fork("k", "copy")
        assert sql(where, "SELECT count(*) FROM toolnexus_media") == [(1,)]
        await chats.delete(deleted)
        assert (await chats.history(kept), len(await chats.dialogue(kept))) == (history, 2 * turns + 2)
        await chats.delete(kept)
        assert sql(where, "SELECT count(*) FROM toolnexus_media") == [(0,)]


def test_every_edit_works_under_asyncio(tmp_path):
    async def main(options):
        async with open_conversations(member("clerk"), in_process=lambda _: {"content": "ok"}, **options) as chats:
            await send_all(chats, "a", "b")
            await chats.append("k", "Sam here.", role="assistant")
            await chats.fork("k", "copy")
            await chats.rewind("k", before="b")
            return await shown(chats), await shown(chats, "copy")

    async def stored():
        async with open_store(str(tmp_path / "runs.db")) as store:
            return await main({"store": store})

    assert asyncio.run(main({})) == asyncio.run(stored()) == (["a", "ok"], ["a", "ok", "b", "ok", "Sam here."])
