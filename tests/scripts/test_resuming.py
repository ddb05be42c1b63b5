import contextlib
import json
import random

import pytest
import trio
from support.script_kit import Author, lead, user_of, workers
from support.workflow_kit import DyingStore, payments, reader

from toolnexus import Answer
from toolnexus.agents import Budget, agent, open_conversations
from toolnexus.stores import StoreError
from toolnexus.testing import tool_call


async def killed_after(writes, boss, model, **options):
    """The result of a run that is killed, and then run again."""
    store = DyingStore()
    store.writes_left, options = writes, {"store": store, "run_id": "r", "in_process": model, **options}
    with contextlib.suppress(StoreError):
        await boss.run("go", **options)
    was_killed = store.writes_left == 0
    store.restart()
    return await boss.run("go", **options), was_killed


async def test_a_call_waits_for_approval_with_no_process_while_the_others_go_on(store):
    pay, paid = payments(approval=True)
    code = "async def both():\n    return await reader(await reader('a'))\n"
    code += "await asyncio.gather(pay(amount=5), user('7'), both())"
    boss, options = lead(pay, team=[reader, user_of(pay)]), {"store": store, "run_id": "r"}
    result = await boss.run("go", in_process=(model := Author(code)), **options)
    assert (result.status, model.prompts, workers()) == ("pending", ["a", "reader(a)"], [])
    assert [each.path[2:] for each in result.requests] == [["script.1"], ["script.1", "user.1"]]
    assert [each.agent for each in result.requests] == ["lead", "user"]
    result = await boss.resume(Answer(result.requests[1].id, True), in_process=model, **options)
    assert (result.status, paid) == ("pending", [7])
    result = await boss.resume(Answer(result.pending.id, True), in_process=model, **options)
    assert json.loads(result.text) == ["2", "used 1", "reader(reader(a))"]
    assert (paid, len(model.prompts)) == ([7, 5], 2)


async def test_more_calls_can_wait_than_can_run_at_once():
    pay, paid = payments(approval=True)
    model = Author("len(await asyncio.gather(*[user(str(n)) for n in range(100)]))")
    result = await lead(team=[user_of(pay)]).run("go", in_process=model)
    assert len(result.requests) == 100
    result = await result.runtime.resume(*(Answer(each.id, True) for each in result.requests))
    assert (result.text, sorted(paid)) == ("100", list(range(100)))


async def test_the_leads_wait_for_answers_and_a_no_raises():
    pay, paid = payments(approval=True)
    boss = lead(pay, wait_for=lambda request: Answer(request.id, request.args["amount"] == 1, reason="too much"))
    result = await boss.run("go", in_process=Author("await pay(amount=1)\nawait pay(amount=2)"))
    assert "pay failed: declined: too much" in result.text and paid == [1]


async def test_a_script_that_fails_withdraws_its_requests():
    pay, _ = payments(approval=True)
    model = Author("await asyncio.gather(pay(amount=1), user('2'), reader('a'))", fails="a", delays={"a": 0.05})
    result = await lead(pay, team=[reader, user_of(pay)]).run("go", in_process=model, store=DyingStore())
    assert (result.status, result.requests) == ("done", []) and "reader failed" in result.text


async def test_a_conversation_answers_a_scripts_request_after_a_restart(store):
    pay, paid = payments(approval=True)
    model = Author("await reader('a') + await pay(amount=1)")
    async with open_conversations(lead(pay), store=store, in_process=model) as chats:
        request = (await chats.send("k", "go")).pending
    async with open_conversations(lead(pay), store=store, in_process=model) as chats:
        assert (await chats.resume("k", Answer(request.id, True))).text == "reader(a)1"
    assert (paid, model.prompts) == ([1], ["a"])


@pytest.mark.parametrize("count", [8, 150])
async def test_a_replay_has_the_same_order_clock_and_random_numbers(count):
    code = f"""
import random, time
order = []
async def one(n):
    order.append(await reader(str(n)))
    order.append(random.random())
async def two(n):
    await asyncio.gather(one(n), asyncio.sleep(0))
    order.append(n)
await asyncio.gather(*[two(n) for n in range({count})])
text = str(order) + str(time.time())
await writer(text)
await pay(amount=1)
await writer(text + '!')
'ended'"""
    delays = {str(n): random.Random(n).random() / 20 for n in range(count)}
    boss, model = lead(payments(approval=True)[0]), Author(code, delays=delays)
    options = {"store": DyingStore(), "run_id": "r", "in_process": model}
    request = (await boss.run("go", **options)).pending
    assert (await boss.resume(Answer(request.id, True), **options)).text == "ended"
    assert len(model.prompts) == count + 2 and model.prompts[-1] == model.prompts[-2] + "!"


@pytest.mark.slow
async def test_a_script_killed_at_any_write_pays_only_for_what_was_in_flight():
    code = (
        "async def one(n):\n    return await writer(await reader(n))\nfound = await asyncio.gather(*map(one, 'ab'))\n"
    )
    code += "print(found)\nawait pay(amount=len(found))"
    for writes in range(99):
        pay, paid = payments()
        boss = lead(pay, budget=Budget(max_concurrent=1), wait_for=lambda request: Answer(request.id, not paid))  # noqa: B023
        result, was_killed = await killed_after(writes, boss, model := Author(code))
        assert "['writer(reader(a))', 'writer(reader(b))']" in result.text
        assert (result.total_tokens, paid) == (15 * 6, [2]) and len(model.prompts) <= 4 + 2
        if not was_killed:
            break
    assert 8 < writes < 98


async def test_after_a_failure_answers_come_again_free_and_tools_run_again():
    pay, paid = payments()
    start = "await pay(amount=1)\nfound = [await reader(n) for n in 'aab']\n"
    model = Author(
        start + "found[9]", "1", start + "found + [await reader('a'), await writer('b')]", "await reader('b')"
    )
    result = await lead(pay).run("go", in_process=model, keep_closed=0)
    first, _, second, _ = (each["content"] for each in result.messages if each["role"] == "tool")
    assert "IndexError" in first and "for the same prompts: 3" in first
    assert json.loads(second) == ["reader(a)", "reader(a)", "reader(b)", "reader(a)", "writer(b)"]
    assert (model.prompts, paid) == (list("aab" + "ab" + "b"), [1, 1])


async def test_answers_are_not_kept_for_a_later_turn():
    model = Author("await reader('a')\n1 / int('0')")
    model.lead._script *= 2
    async with open_conversations(lead(), in_process=model) as chats:
        await chats.send("k", "go")
        await chats.send("k", "again")
    assert model.prompts == ["a", "a"]


@pytest.mark.slow
async def test_a_failed_scripts_answers_outlast_a_kill_at_any_write():
    start = "found = [await reader(n) for n in 'abc']\n"
    for writes in range(99):
        result, was_killed = await killed_after(writes, lead(), model := Author(start + "found[9]", start + "found[2]"))
        assert (result.text, result.total_tokens) == ("reader(c)", 15 * 6) and len(model.prompts) <= 3 + 1
        if not was_killed:
            break
    assert 8 < writes < 98


@pytest.mark.slow
async def test_time_that_a_script_waits_for_a_person_is_not_the_leads():
    async def slowly(request):
        await trio.sleep(1.5)
        return Answer(request.id, True)

    boss = lead(payments(approval=True)[0], wait_for=slowly, budget=Budget(max_wall_ms=1400))
    assert (await boss.run("go", in_process=Author("await pay(amount=1)"))).text == "1"


async def test_a_script_that_is_cancelled_with_its_run_goes_on_from_the_store(store):
    model = Author("[await reader('a'), await reader('b')]", delays={"b": 99})
    options = {"store": store, "run_id": "r", "in_process": model}
    async with lead().stream("go", **options) as events:
        async for event in events:
            if (event.type, event.handle_id) == ("state", "root/lead.1/script.1/reader.2"):
                break
    model.delays = {}
    assert json.loads((await lead().run("go", **options)).text) == ["reader(a)", "reader(b)"]
    assert model.prompts.count("a") == 1


async def test_a_turn_that_goes_on_under_a_larger_cap_keeps_its_scripts_answers():
    code = "[await reader(n) for n in 'abc'][2]"
    async with open_conversations(lead(), in_process=(model := Author(code, code))) as chats:
        assert (await chats.send("k", "go", message_id="m", budget=Budget(max_tool_calls=3))).limit == "maxToolCalls"
        assert (await chats.send("k", "go", message_id="m", budget=Budget(max_tool_calls=9))).text == "reader(c)"
    assert model.prompts == list("abc")


async def test_a_scripts_request_can_be_deferred_past_the_next_message():
    pay, paid = payments(approval=True)
    model = Author("await reader('a') + await pay(amount=1)")
    model.lead._script.insert(1, "Meanwhile.")
    async with open_conversations(lead(pay), in_process=model, store=DyingStore()) as chats:
        request = (await chats.send("k", "go")).pending
        assert (await chats.send("k", "hello", if_pending="defer")).text == "Meanwhile."
        assert "reader(a)1" in (await chats.resume("k", Answer(request.id, True))).text
    assert (paid, model.prompts) == ([1], ["a"])


async def test_after_a_handoff_a_script_has_the_tools_of_its_own_author(store):
    pay, paid = payments(approval=True)
    model = Author(tool_call("handoff", agent="lead"), "await pay(amount=1) + await reader('a')")
    front, options = agent("front", does="Greets.", model="lead", handoffs=[lead(pay)]), {"store": store, "run_id": "r"}
    request = (await front.run("go", in_process=model, **options)).pending
    assert request.agent == "lead"
    assert (await front.resume(Answer(request.id, True), in_process=model, **options)).text == "1reader(a)"
    assert paid == [1]
