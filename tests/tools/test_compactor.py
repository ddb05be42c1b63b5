import asyncio
import json
import random

import pytest
import trio

from toolnexus import ConfigError, ProviderError, ToolResult, compactor, define_tool
from toolnexus._values._inbox import render
from toolnexus.agents import Budget, InboxItem, agent, open_conversations
from toolnexus.testing import open_endpoint

SYSTEM = {"role": "system", "content": "Be brief."}
TASK = {"role": "user", "content": "The task."}


def step(name, *results):
    calls = [{"id": f"{name}.{n}", "function": {"name": "t", "arguments": "{}"}} for n in range(len(results))]
    answers = [{"role": "tool", "tool_call_id": c["id"], "content": r} for c, r in zip(calls, results, strict=True)]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *answers]


@pytest.mark.parametrize("summarize", [None, lambda messages: "long " * 5000])
@pytest.mark.parametrize("seed", range(5))
async def test_any_conversation_stays_small_and_valid(seed, summarize):
    pick, hook = random.Random(seed), compactor(max_tokens=1000, summarize=summarize)
    messages, latest = [SYSTEM, TASK], TASK
    for n in range(100):
        if pick.random() < 0.3:
            latest = {"role": "user", "content": f"request {n}"}
            messages += [{"role": "assistant", "content": "done"}, latest]
        else:
            messages += step(n, *(pick.choice('x"é') * pick.choice([5, 300, 9000]) for _ in range(pick.randint(1, 3))))
        newest = messages[-1].get("tool_call_id")
        messages = (await hook({"messages": messages}) or {"messages": messages})["messages"]
        assert len(json.dumps(messages, ensure_ascii=False).encode()) <= 4000
        assert messages[0] is SYSTEM and messages[1] is TASK and latest in messages
        assert messages[-1].get("tool_call_id") == newest
        calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        assert calls == [message["tool_call_id"] for message in messages if message["role"] == "tool"]
        assert sum("were removed" in str(message["content"]) for message in messages) <= 1


async def test_a_short_transcript_is_left_alone():
    assert await compactor(max_tokens=100)({"messages": [SYSTEM, TASK]}) is None


async def test_the_oldest_steps_are_summarized_and_what_the_user_said_outlasts_them():
    second, remark = {"role": "user", "content": "Another task."}, {"role": "user", "content": "Hurry."}
    steps = [message for n in range(20) for message in step(n, "x" * 200)]
    given = []

    async def summarize(messages):
        given.extend(messages)
        return "Twenty steps."

    result = await compactor(max_tokens=1000, summarize=summarize)({"messages": [SYSTEM, TASK, second, *steps, remark]})
    *start, note = result["messages"][:4]
    assert start == [SYSTEM, TASK, second] and note["content"].endswith("Twenty steps.")
    assert given + result["messages"][4:] == [*steps, remark]


async def test_a_huge_result_loses_its_middle_and_its_siblings_nothing():
    messages = [SYSTEM, TASK, *step(1, "start" + "x" * 100_000 + "end", "small")]
    *_, large, small = (await compactor(max_tokens=500)({"messages": messages}))["messages"]
    assert small is messages[-1]
    assert large["content"].startswith("start") and large["content"].endswith("end") and "[cut" in large["content"]


async def test_the_task_stays_whole_even_over_the_limit():
    assert await compactor(max_tokens=1)({"messages": [SYSTEM, TASK]}) == {"messages": [SYSTEM, TASK]}
    with pytest.raises(ConfigError, match="max_tokens"):
        compactor(max_tokens=0)


async def test_an_agent_with_the_hook_never_sends_more_than_the_limit():
    sent = []

    async def model(request):
        sent.append(request["messages"])
        return {"tool_calls": [{"name": "page", "arguments": {}}]} if len(sent) < 15 else {"content": "read"}

    page = define_tool(lambda: "x" * 900, name="page")
    hooks = {"before_llm": compactor(max_tokens=1000)}
    reader = agent("reader", does="reads", soul=SYSTEM["content"], uses={"tools": [page]}, hooks=hooks)
    assert (await reader.run(TASK["content"], in_process=model)).text == "read"
    assert all(messages[:2] == [SYSTEM, TASK] and len(json.dumps(messages)) <= 4000 for messages in sent)


async def test_the_current_task_stays_when_remarks_follow_it():
    task, remark = {"role": "user", "content": "y" * 1500}, {"role": "user", "content": "Hurry."}
    messages = [SYSTEM, TASK, task, remark, *(message for n in range(20) for message in step(n, "x" * 200))]
    kept = (await compactor(max_tokens=1000)({"messages": messages, "prompt": task["content"]}))["messages"]
    assert kept[:4] == messages[:4] and len(json.dumps(kept)) <= 4000


@pytest.mark.parametrize(
    ("character", "fits"), [("a", 4000), ("ж", 2000), ("在", 1000), ("🙂", 500), ("\ud800", 1000)], ids=ascii
)
async def test_a_character_counts_by_its_script(character, fits):
    hook = compactor(max_tokens=1000)
    assert await hook({"messages": [{"role": "user", "content": character * (fits - 40)}]}) is None
    assert await hook({"messages": [{"role": "user", "content": character * fits}]}) is not None


def typed_answer(name, text):
    call, result = step(name, "received")
    call["tool_calls"][0]["function"] = {"name": "final_result", "arguments": json.dumps({"value": text})}
    return [call, result]


ENDINGS = {
    "an answer": lambda n, text: [{"role": "assistant", "content": text}],
    "a typed answer": lambda n, text: typed_answer(f"end{n}", text),
    "an interrupt": lambda n, text: step(f"end{n}", text),
    "a remark": lambda n, text: [{"role": "user", "content": "Hurry."}, {"role": "assistant", "content": text}],
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("length", [10, 600, 3000])
async def test_an_old_request_stays_only_with_its_outcome(ending, length):
    hook, messages = compactor(max_tokens=1000), [SYSTEM]
    for n in range(15):
        prompt = f"Cancel order {n}."
        for new in [{"role": "user", "content": prompt}], step(n, "x" * 700):
            messages += new
            messages = (await hook({"messages": messages, "prompt": prompt}) or {"messages": messages})["messages"]
            text = json.dumps(messages)
            assert len(text) <= 4000 and prompt in text
            assert [old for old in range(n) if f"Cancel order {old}." in text and f"Gone: {old}." not in text] == []
        messages += ENDINGS[ending](n, f"Gone: {n}." + "y" * length)
    assert "Cancel order 0." in text or (ending == "a typed answer" and length > 10)


async def test_the_first_answer_stays_whole_if_there_is_room():
    answer, follow_up = {"role": "assistant", "content": "y" * 1500}, {"role": "user", "content": "Why?"}
    messages = [SYSTEM, TASK, *step(1, "x" * 9000), answer, follow_up]
    assert (await compactor(max_tokens=1000)({"messages": messages}))["messages"][-2:] == [answer, follow_up]


def model_with_window(chars, script=lambda request: {"content": "ok"}):
    """An endpoint's model that refuses a long prompt as OpenAI does. `sent` has the requests that it took."""

    async def model(request):
        if len(json.dumps(request["messages"])) > chars:
            raise ProviderError("This model's maximum context length is 8192 tokens.", status=400)
        model.sent.append(request["messages"])
        if "summarize" in request["messages"][0]["content"]:
            return {"content": "THE SUMMARY", "usage": {"total_tokens": 1000}}
        return {"usage": {"total_tokens": 1}, **script(request)}

    model.sent = []
    return model


HUGE = "start " + 'a "b" ' * 300_000 + "end"
HUGE_CALL = {"id": "c", "type": "function", "function": {"name": "t", "arguments": json.dumps({"text": HUGE})}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}, "tokens": 1000}
TOO_LONG = {
    "results of tasks": [TASK, {"role": "user", "content": render([InboxItem(text=HUGE)])}],
    "first prompt": [{"role": "user", "content": HUGE}, {"role": "assistant", "content": "ok"}, TASK],
    "answer": [TASK, {"role": "assistant", "content": HUGE, "native": {"text": HUGE}}, TASK],
    "result": [TASK, *step(1, HUGE, "small")],
    "arguments": [TASK, {"role": "assistant", "tool_calls": [HUGE_CALL]}, {**step(1, "ok")[1], "tool_call_id": "c"}],
    "pictures": [TASK, *step(1, [{"type": "text", "text": HUGE}, *[PICTURE] * 9])],
    "many steps": [TASK, *(message for n in range(2000) for message in step(n, "x" * 300))],
}


@pytest.mark.parametrize("case", TOO_LONG)
async def test_each_refusal_cuts_harder_until_anything_fits(case):
    hook, messages, sizes = compactor(max_tokens=10_000_000, summarize=lambda old: "long " * 50_000), [SYSTEM], []
    messages += TOO_LONG[case]
    for refusals in range(1, 5):
        messages = (await hook({"messages": messages, "too_long": refusals}))["messages"]
        sizes.append(len(json.dumps(messages).replace("A" * 400_000, "A" * 4000)))
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
        assert [call["id"] for call in calls] == [each["tool_call_id"] for each in messages if each["role"] == "tool"]
        assert messages[0] is SYSTEM
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] < 6500


@pytest.mark.parametrize(
    "said",
    [
        [HUGE],
        [[{"type": "text", "text": "Compare."}, *[PICTURE] * 9]],
        ["Add.", render([InboxItem(text=HUGE, trusted=True)])],
    ],
    ids=["text", "pictures", "a remark"],
)
@pytest.mark.parametrize("is_known", [True, False], ids=["as sent", "changed by a hook"])
async def test_the_prompt_that_is_being_answered_is_never_cut(said, is_known):
    messages = [SYSTEM, *HISTORY, *({"role": "user", "content": each} for each in said)]
    for refusals in range(1, 5):
        event = {"messages": messages, "too_long": refusals, "prompt": said[0] if is_known else "Other."}
        messages = (await compactor()(event))["messages"]
        assert messages[-1]["content"] == said[-1]


async def test_a_prompt_over_the_limit_leaves_room_for_results():
    messages = [SYSTEM, {"role": "user", "content": "y" * 9000}, *step(1, "x" * 500)]
    assert (await compactor(max_tokens=1000)({"messages": messages}))["messages"] == messages


async def test_a_large_first_message_does_not_stay_for_ever():
    messages = [SYSTEM, {"role": "user", "content": "y" * 9000}, {"role": "assistant", "content": "ok"}, TASK]
    assert len(json.dumps((await compactor(max_tokens=1000)({"messages": messages}))["messages"])) < 4000


async def test_a_summary_function_that_raises_drops_nothing():
    messages = [SYSTEM, *HISTORY, TASK]
    hook = compactor(max_tokens=1000, summarize=lambda old: 1 / 0)
    assert (await hook({"messages": messages}))["messages"] == messages


async def test_a_refusal_costs_old_steps_before_the_users_words():
    task = {"role": "user", "content": "y" * 6000}
    messages = [SYSTEM, TASK, *(message for n in range(10) for message in step(n, "x" * 400)), task]
    assert (await compactor()({"messages": messages, "too_long": 1}))["messages"][-1] is task


async def test_a_conversation_goes_on_past_a_window_that_the_compactor_was_not_told_of():
    model = model_with_window(8000)
    talker = agent("a", does="talks", soul="Be brief.", hooks={"before_llm": compactor(summarize=True)})
    async with open_endpoint(model) as endpoint, open_conversations(talker, llm=endpoint.llm) as chats:
        for n in range(30):
            prompt = HUGE if n == 20 else f"Message {n}. " + "word " * 150
            assert (await chats.send("k", prompt)).status == ("error" if n == 20 else "done")
            assert n == 20 or model.sent[-1][-1]["content"] == prompt
    assert "THE SUMMARY" in json.dumps(model.sent[-1])


async def test_a_medium_counts_by_its_pixels_and_goes_only_if_it_cannot_fit():
    messages = [SYSTEM, TASK, *step(1, [{"type": "text", "text": "Two shots."}, PICTURE, PICTURE])]
    assert await compactor(max_tokens=2200)({"messages": messages}) is None
    text, kept, gone = (await compactor(max_tokens=1500)({"messages": messages}))["messages"][-1]["content"]
    assert (text["text"], kept, gone["text"]) == ("Two shots.", PICTURE, "[image removed to save space]")


async def test_force_compacts_a_transcript_that_fits():
    hook = compactor(summarize=lambda old: f"{len(old)} messages")
    messages = [SYSTEM, TASK, *(message for n in range(40) for message in step(n, "x" * 200))]
    assert await hook({"messages": messages}) is None
    short = (await hook({"messages": messages, "force": True}))["messages"]
    assert short[:2] + short[3:] == messages[:2] + messages[-2:] and short[2]["content"].endswith("78 messages")
    _, note, task = (await hook({"messages": [SYSTEM, *HISTORY[:2], TASK], "force": True}))["messages"]
    assert note["content"].endswith("2 messages") and task is TASK
    failing = compactor(summarize=lambda old: ToolResult("down", True))
    assert await failing({"messages": messages, "force": True}) is None
    assert await hook({"messages": [SYSTEM, TASK], "force": True}) is None


SCRIBE = agent("scribe", does="summarizes", soul="You summarize.")
HISTORY = [{"role": role, "content": f"{n} " + "x" * 300} for n in range(20) for role in ("user", "assistant")]


async def by_function(messages, ctx):
    return await SCRIBE.as_tool().execute({"prompt": f"{len(messages)} messages"}, ctx)


def talker_with(summarize):
    return agent("a", does="talks", soul="Talk.", hooks={"before_llm": compactor(max_tokens=2000, summarize=summarize)})


@pytest.mark.parametrize(("summarize", "child"), [(True, "summary"), (SCRIBE, "scribe"), (by_function, "scribe")])
async def test_a_summary_is_in_the_agents_tree_and_budget(summarize, child):
    model = model_with_window(100_000)
    async with talker_with(summarize).stream("Next.", history=HISTORY, in_process=model) as events:
        spawned = [event.agent async for event in events if event.type == "spawned" and event.agent != "a"]
    assert spawned == [child] and (events.result.own_tokens, events.result.total_tokens) == (1, 1001)
    assert "THE SUMMARY" in json.dumps(model.sent[1])
    result = await talker_with(summarize).run("Next.", history=HISTORY, in_process=model, budget=Budget(max_tokens=900))
    assert (result.status, result.limit) == ("incomplete", "maxTokens")


@pytest.mark.parametrize("summarize", [True, SCRIBE, by_function])
def test_a_summary_joins_the_tree_under_asyncio_also_from_the_hosts_own_hook(summarize):
    hook = compactor(summarize=summarize)

    async def forced(event):
        return await hook({**event, "force": True})

    talker = agent("a", does="talks", soul="Talk.", hooks={"before_llm": forced})
    result = asyncio.run(talker.run("Next.", history=HISTORY, in_process=model_with_window(100_000)))
    assert (result.text, result.total_tokens) == ("ok", 1001)


async def test_a_cancel_reaches_the_summary(autojump_clock):
    ended = []

    async def model(request):
        try:
            await trio.sleep_forever()
        finally:
            ended.append(request["messages"][-1]["content"])

    with trio.move_on_after(5):
        await talker_with(True).run("Next.", history=HISTORY, in_process=model)
    assert len(ended) == 1 and ended[0].startswith("<transcript>")


async def test_a_summary_that_fails_after_a_refusal_keeps_the_one_before():
    first = await talker_with(True).run("Next.", history=HISTORY, in_process=model_with_window(100_000))

    async def model(request):
        if "summarize" in request["messages"][0]["content"]:
            raise ProviderError("down", status=400)
        return await model_with_window(12_000)(request)

    second = await talker_with(True).run("More.", history=first.messages + HISTORY, in_process=model)
    assert second.text == "ok" and "THE SUMMARY" in json.dumps(second.messages)
