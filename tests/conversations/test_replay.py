"""`testing.replay`: a saved history becomes a test."""

import asyncio
import json

import pytest
import trio
from stores.format_2.shop import PHOTO
from support.cast import member, task, till, yes
from support.shop import Shop, said, serve

from toolnexus import ConfigError, ToolnexusError, define_tool, pending
from toolnexus.agents import Completion, InboxItem, Verdict, open_conversations, workflow
from toolnexus.testing import ScriptedModel, replay, tool_call


async def saved(agent, script, *prompts):
    """The history and the results of a conversation."""
    async with open_conversations(agent, in_process=ScriptedModel(script)) as chats:
        results = [await chats.send("k", prompt) for prompt in prompts]
        return json.loads(json.dumps(await chats.history("k"))), results


def outcomes(results):
    return [(result.status, result.text) for result in results]


async def test_with_no_model_the_recorded_replies_answer_and_no_tool_runs():
    pay, paid = till()
    clerk = member("clerk", pay, team=[member("teller", pay)], soul="Old.")
    script = {"clerk": ["Hi.", [tool_call("pay", amount=1), task("teller")], "Paid."], "teller": ["Told."]}
    history, results = await saved(clerk, script, ["hello", PHOTO], "pay me")
    clerk.soul = "New."
    again = await replay(clerk, history)
    assert (outcomes(again), paid) == (outcomes(results), [1])
    assert again[-1].messages == [{"role": "system", "content": "New."}, *history[1:]]


async def test_todays_model_gets_the_recorded_results_whatever_the_order_and_spelling_of_its_calls():
    stock = iter([3, 2, 9])

    @define_tool
    def count(item: str, shelf: int) -> str:
        return f"{next(stock)} {item}"

    def call(item):
        return tool_call("count", item=item, shelf=1)

    clerk = member("clerk", count)
    history, _ = await saved(clerk, [call("a"), call("a"), call("b"), "Bad."], "how many?")
    model = ScriptedModel([tool_call("count", shelf=1, item="b"), call("a"), call("a"), "Good."])
    [result] = await replay(clerk, history, in_process=model)
    assert (result.text, said(result.messages, "tool")) == ("Good.", ["9 b", "3 a", "2 a"])


async def test_a_call_with_no_record_raises_and_is_named():
    pay, paid = till()
    clerk = member("clerk", pay)
    history, _ = await saved(clerk, [tool_call("pay", amount=1), "Paid."], "pay me")
    with pytest.raises(ToolnexusError, match=r"no result for the call pay\(.*100"):
        await replay(clerk, history, in_process=ScriptedModel([tool_call("pay", amount=100), "Paid."]))
    assert paid == [1]


async def test_a_failure_and_media_come_back_as_they_were():
    @define_tool
    def photo(broken: bool) -> list:
        if broken:
            raise ValueError("no film")
        return ["The parcel:", PHOTO]

    clerk = member("clerk", photo)
    history, _ = await saved(clerk, [[tool_call("photo", broken=each) for each in (True, False)], "Seen."], "look")
    assert (await replay(clerk, history))[0].messages == history


async def test_a_guardrail_of_today_applies():
    pay, _ = till()
    history, _ = await saved(member("clerk", pay), [tool_call("pay", amount=1), "Paid."], "pay me")
    [denied] = await replay(member("clerk", pay), history, guardrails=[lambda call: "too much"])
    [asked] = await replay(member("clerk", pay), history, guardrails=[lambda call: pending(prompt="sure?")])
    assert "too much" in said(denied.messages, "tool")[0] and asked.messages == history


async def test_approvals_mail_and_a_persons_words_are_played_in_their_places():
    shop = Shop()
    async with serve(shop, {}) as chats:
        await chats.resume("k", yes((await chats.send("k", "pay 1")).pending))
        deferred = await chats.send("k", "pay 2")
        await chats.send("k", "hello?")
        await chats.resume("k", yes(deferred.pending))
        await chats.append("k", "Sam here.", role="assistant")
        await chats.send("k", InboxItem(text="Parcel 9 is late."))
        await chats.send("k", "pay 3")
        history = await chats.history("k")
    results = await replay(shop.clerk, history)
    assert [result.status for result in results] == ["done", "pending", "done", "pending"]
    assert (results[-1].messages, shop.paid) == (history, [1, 2])


async def test_our_own_feedback_is_not_sent_as_the_users():
    gate = Completion(lambda attempt: Verdict(attempt.output == 4, "count again"))
    clerk = member("clerk", output=int, completion=gate)
    script = ["four", tool_call("final_result", value=5), tool_call("final_result", value=4)]
    async with open_conversations(clerk, in_process=ScriptedModel(script)) as chats:
        await chats.send("k", "2 + 2")
        await chats.append("k", "Sam agrees.", role="assistant")
        history = await chats.history("k")
    [result] = await replay(clerk, history)
    assert (result.output, result.messages) == (4, history[:-1])


async def test_a_message_with_no_recorded_reply_ends_with_an_error():
    history = [{"role": "user", "content": text} for text in ("one", "two")] + [{"role": "assistant", "content": "ok"}]
    first, second = await replay(member("clerk"), history)
    assert (first.status, "no further reply" in first.text, second.text) == ("error", True, "ok")


async def test_background_tasks_do_not_run():
    lead = member("lead", team=[member("reader")], background=True)

    async def read(request):
        await trio.testing.wait_all_tasks_blocked()
        return "Read."

    script = {"lead": [tool_call("start_task", agent="reader", prompt="read"), "Started.", "Done."], "reader": [read]}
    history, results = await saved(lead, script, "go")
    assert outcomes(await replay(lead, history)) == outcomes(results) == [("done", "Done.")]


@pytest.mark.parametrize("history", ["text", {"history": None}, [{"content": "no role"}]])
async def test_what_is_no_history_is_refused(history):
    with pytest.raises(ConfigError, match="history must be"):
        await replay(member("clerk"), history)


async def test_a_workflow_is_refused_since_its_real_tools_would_run():
    pay, paid = till()

    @workflow
    async def job(flow):
        await flow.call(pay, amount=1)

    with pytest.raises(ConfigError, match="is a workflow"):
        await replay(job, [{"role": "user", "content": "go"}])
    assert paid == []


def test_it_works_under_asyncio():
    pay, paid = till()
    history, _ = asyncio.run(saved(member("clerk", pay), [tool_call("pay", amount=1), "Paid."], "pay me"))
    assert (outcomes(asyncio.run(replay(member("clerk", pay), history))), paid) == ([("done", "Paid.")], [1])
