"""830db01 wrote the stores in `format_2/`. If one no longer reads, users' stores do not: never remake them.

`format_2/write.py` shows how each run came to be as it is.
"""

import contextlib
import gzip
import json
import shutil
from decimal import Decimal
from pathlib import Path

import pytest
from stores.format_2.shop import ITEMS, Shop, described
from support.shop import assert_valid

from toolnexus import Answer
from toolnexus.agents import AgentRuntime, Budget, open_conversations
from toolnexus.stores import Spend, open_store

FROZEN = Path(__file__).with_name("format_2")
EXPECTED = json.loads((FROZEN / "expected.json").read_text())
CLERK = "root/clerk.1"


@pytest.fixture
async def store(where):
    if "://" in where:
        import psycopg

        dump = gzip.decompress((FROZEN / "store.sql.gz").read_bytes()).decode()
        lines = (line for line in dump.splitlines() if not line.startswith(("\\", "SELECT")))
        with psycopg.connect(where) as db:
            db.execute("\n".join(lines).replace("public.", ""))  # into the test's own schema
    else:
        shutil.copy(FROZEN / "store.sqlite", where)
    async with contextlib.aclosing(open_store(where)) as store:
        yield store


@pytest.fixture
def shop():
    return Shop()


def conversations(shop, store):
    return open_conversations(shop.clerk, store=store, **shop.options)


def stored_history(run_id):
    return EXPECTED[run_id]["handles"][CLERK]["history"]


async def answer(store, run_id, ok=True):
    [request] = [each.request for each in await store.pending() if each.run_id == run_id]
    return Answer(request.id, ok)


async def check_that_it_goes_on(chats, store, key):
    """Nothing is left open, the old transcript is as it was, and another message is answered."""
    assert (await chats.send(key, "say more")).text == "Done: say more"
    assert (await chats.history(key))[: len(stored_history(key))] == stored_history(key)
    assert (await store.read(key)).status == "done"


async def test_every_run_shows_what_it_showed_then_before_and_after_a_write(store):
    for _ in range(2):
        runs = await store.read_many([info.run_id for info in await store.runs()])
        assert {run.run_id: described(run) for run in runs} == EXPECTED
        await (await store.open("new")).aclose()


async def test_every_open_request_is_listed(store):
    listed = [[each.run_id, each.request.kind, each.request.tool, each.request.args] for each in await store.pending()]
    handles = [(run_id, handle) for run_id, run in EXPECTED.items() for handle in run["handles"].values()]
    assert listed == [[run_id, *request] for run_id, handle in handles for request in handle["requests"]]


async def test_every_conversation_has_its_history(store, shop):
    async with conversations(shop, store) as chats:
        for key in (key for key in EXPECTED if key.startswith("chat/")):
            assert await chats.history(key) == stored_history(key), key


async def test_the_model_is_sent_the_transcript_that_it_last_saw(store, shop):
    async with conversations(shop, store) as chats:
        for key in "chat/long", "chat/compacted", "chat/settled":
            clerk = EXPECTED[key]["handles"][CLERK]
            seen = clerk["history"] if clerk["messages"] == "the history" else clerk["messages"]
            result = await chats.send(key, "say more")
            assert result.messages[:-2] == seen, key
            assert [result.total_tokens, result.cost_usd] == [clerk["spend"][2] + 10, clerk["spend"][3] + 0.25]
            await check_that_it_goes_on(chats, store, key)
    assert shop.effects == []


async def test_the_model_is_sent_the_old_media(store, shop):
    async with conversations(shop, store) as chats:
        await check_that_it_goes_on(chats, store, "chat/media")
    assert json.dumps(shop.asked).count("data:image/gif;base64,") == 3


async def test_a_repeated_message_returns_its_old_result(store, shop):
    async with conversations(shop, store) as chats:
        assert (await chats.send("chat/long", "look 2", message_id="m3")).text == "Done: found 2"
        assert (await chats.result("chat/long", "m14")).text == "Done: found 13"
        assert (await chats.result("chat/settled", "m1")).text == "Done: paid 1"
        assert "paid 5" in (await chats.result("chat/settled", "m7")).text  # it was deferred
        assert (await chats.result("chat/open", "m2")).status == "pending"
    assert shop.asked == []


async def test_an_old_conversation_has_a_dialogue_and_can_be_rewound(store, shop):
    async with conversations(shop, store) as chats:
        lines = [(line["message_id"], line["content"]) for line in await chats.dialogue("chat/long")]
        await chats.rewind("chat/long", before="m3")
        at = lines.index(("m3", "look 2"))
        assert [line["content"] for line in await chats.dialogue("chat/long")] == [text for _, text in lines[:at]]
        assert await chats.result("chat/long", "m14") is None
        assert (await chats.send("chat/long", "say edited", message_id="m3")).text == "Done: say edited"
    assert (lines[at + 1], shop.effects) == (("m3", "Done: found 2"), [])


async def test_every_old_conversation_can_be_forked_and_the_fork_rewound_to_each_message(store, shop):
    async with conversations(shop, store) as chats:
        for key in (key for key in EXPECTED if key.startswith("chat/")):
            await chats.fork(key, copy := f"copy/{key}")
            dialogue = await chats.dialogue(copy)
            assert dialogue == await chats.dialogue(key) != [] and "<inbox>" not in dialogue[0]["content"], key
            assert (await chats.history(copy))[: len(stored_history(key))] == stored_history(key), key
            for id in [line["message_id"] for line in dialogue if line["role"] == "user"][::-1][:3]:
                assert_valid((await chats.send(copy, "say more")).messages)
                if id is not None:
                    await chats.rewind(copy, before=id)
        assert (await chats.pending(prefix="copy/"), shop.effects) == ([], [])


OPEN = "open", "child-open", "deferred-open", "deferred-child-open", "background-open", "background-deferred-open"


@pytest.mark.parametrize("ok", [True, False])
async def test_an_open_request_of_a_conversation_takes_its_answer(store, shop, ok):
    async with conversations(shop, store) as chats:
        for key in (f"chat/{name}" for name in OPEN):
            shop.effects.clear()
            result = await chats.resume(key, await answer(store, key, ok))
            assert (result.status, "paid 40" in json.dumps(result.messages)) == ("done", ok), key
            await check_that_it_goes_on(chats, store, key)
            assert shop.effects == ["pay 40"] * ok, key


async def test_an_open_request_outlasts_a_new_message(store, shop):
    async with conversations(shop, store) as chats:
        for key in (f"chat/{name}" for name in OPEN):
            shop.effects.clear()
            assert (await chats.send(key, "say wait")).status == "done", key
            assert "paid 40" in (await chats.resume(key, await answer(store, key))).text, key
            assert shop.effects == ["pay 40"], key


CUT = {  # what the tools do when the turn is carried on, and what the result then says
    "chat/answered": (["pay 40"], "paid 40"),
    "chat/child-answered": (["pay 40"], "paid 40"),
    "chat/deferred-answered": (["pay 40"], "paid 40"),
    "chat/deferred-paid": ([], "paid 40"),
    "chat/deferred-child-answered": (["pay 40"], "paid 40"),
    "chat/background-answered": (["pay 40"], "paid 40"),
    "chat/background-deferred-answered": (["pay 40"], "paid 40"),
    "chat/background-cut": (["look 1"], "found 1"),
    "chat/cut-in-model": ([], "mailed 1"),
    "chat/cut-in-idempotent-tool": (["look 1"], "found 1"),
    "chat/cut-in-tool": ([], "unknown"),
    "chat/cut-in-child": (["look 1"], "found 1"),
}


async def test_a_cut_turn_is_carried_on_with_only_the_work_that_was_left(store, shop):
    async with conversations(shop, store) as chats:
        for key, (effects, text) in CUT.items():
            shop.effects.clear()
            result = await chats.resume(key)
            assert (result.status, text in result.text) == ("done", True), (key, result.text)
            await check_that_it_goes_on(chats, store, key)
            assert shop.effects == effects, key


async def test_a_cut_turn_is_carried_on_by_its_repeated_message(store, shop):
    async with conversations(shop, store) as chats:
        assert (await chats.send("chat/cut-in-model", "mail 1", message_id="m2")).text == "Done: mailed 1"
        assert "paid 40" in (await chats.send("chat/deferred-answered", "pay 40", message_id="m1")).text
    assert (shop.effects, len(shop.asked)) == (["pay 40"], 2)


async def test_a_run_is_carried_on_with_only_the_work_that_was_left(store, shop):
    for run_id, effects, model_calls, text in [
        ("run/done", [], 0, "Done: Done: Done: mailed 1"),
        ("run/open", ["pay 40"], 2, "Done: Done: paid 40"),
        ("run/answered", ["pay 40"], 2, "Done: Done: paid 40"),
        ("run/background-open", ["pay 40"], 2, "Done: paid 40"),
        ("run/cut-in-child", [], 3, "Done: Done: Done: mailed 1"),
    ]:
        shop.effects, shop.asked = [], []
        options = {"store": store, "run_id": run_id, **shop.options}
        if (result := await shop.clerk.run(EXPECTED[run_id]["title"], **options)).pending:
            result = await shop.clerk.resume(Answer(result.pending.id, True), **options)
        assert (result.status, shop.effects, len(shop.asked)) == ("done", effects, model_calls), run_id
        assert text in result.text
        assert result.messages[: len(stored_history(run_id))] == stored_history(run_id)


async def test_allowances_keep_their_spend_and_a_run_remembers_its_own(store, shop):
    assert (await store.spent("acme"), await store.spent("small")) == (Spend(280, 7), Spend(10, Decimal("0.25")))
    await shop.clerk.resume(await answer(store, "run/allowance"), store=store, run_id="run/allowance", **shop.options)
    assert await store.spent("small") == Spend(20, Decimal("0.5"))


@pytest.mark.parametrize(("run_id", "key"), [("map/indexed", None), ("map/keyed", lambda prompt: prompt)])
async def test_a_half_done_map_asks_only_for_what_it_lacks(store, shop, run_id, key):
    async def run_the_job():
        options = {"registry": shop.clerk.registry(), "store": store, "run_id": run_id, **shop.options}
        async with AgentRuntime(**options) as rt:
            async with rt.map(shop.clerk, ITEMS, job="orders", key=key, budget=Budget(max_turns=9)) as results:
                found = {item.prompt: item.result async for item in results}
            for request in rt.pending():
                await rt.resume(Answer(request.id, True))
        return [found[prompt].text if found[prompt].status == "done" else found[prompt].status for prompt in ITEMS]

    texts = ["say a", "paid 11", "fail", "say b", "Done: paid 12", "found 13", "say c", "say d"]
    texts = [f"Done: {text}" for text in texts]
    assert await run_the_job() == ["pending" if "paid" in text else text for text in texts]
    assert await run_the_job() == texts
    assert (sorted(shop.effects), len(shop.asked)) == (["look 13", "pay 11", "pay 12"], 7)


async def test_a_runtime_has_its_mail_and_acts_on_its_stored_yes(store, shop):
    async with AgentRuntime(registry=shop.clerk.registry(), store=store, run_id="runtime", **shop.options) as rt:
        assert [(await rt.wait(handle)).text for handle in rt.recover()] == ["Done: paid 40"]
        assert "Parcel 9 is late." in (await rt.wait(rt.wake(rt.get(CLERK)))).text
        assert rt.inspect(rt.get("root/clerk.2")).state == "closed"
    assert shop.effects == ["pay 40"]
