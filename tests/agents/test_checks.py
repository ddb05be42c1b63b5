import asyncio
import dataclasses
import json

import pytest
from support.cast import echo, member, results, runtime, task, till
from support.desk import CARD, handoff, no_cards, redact

from toolnexus import ConfigError, Image
from toolnexus.agents import Budget
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


@dataclasses.dataclass
class Note:
    text: str


def add(word):
    return lambda event: {"text": f"{event['text']} {word}"}


async def test_the_checks_of_the_runtime_and_the_agent_add_up_in_order():
    seen = []
    top = member("a", on_input=[add("2"), seen.append], on_output=[add("4")])
    options = {"on_input": [add("1")], "on_output": [add("3")], "deps": "shop", "run_id": "r"}
    assert (await top.run("0", in_process=ScriptedModel([echo]), **options)).text == "0 1 2 3 4"
    assert seen == [{"text": "0 1 2", "agent": "a", "run_id": "r", "deps": "shop"}]


@pytest.mark.parametrize("side", ["on_input", "on_output"])
@pytest.mark.parametrize(
    ("check", "reason"),
    [
        (no_cards, "no card numbers"),
        (lambda event: float(event["text"]), "ValueError: could not convert string to float: '[text]'"),
        (lambda event: {}[event["text"].split()[1]], "KeyError: '[text]'"),
        (lambda event: False, "not this bool"),
        (lambda event: {"text": None}, "not this dict"),
        (lambda event: {"txt": "x"}, "not this dict"),
    ],
)
async def test_a_string_an_exception_or_a_wrong_value_refuses(side, check, reason, caplog):
    model = ScriptedModel([echo])
    async with member("a", **{side: [check]}).stream(f"use {CARD}", in_process=model) as events:
        kinds = [event.type async for event in events]
    result = events.result
    assert (result.status, result.limit, kinds[-1]) == ("incomplete", "blocked", "done") and reason in result.text
    assert len(model.requests) == result.turns == (side == "on_output")
    assert "text" not in kinds and CARD not in caplog.text + result.text


async def test_a_refused_reply_runs_none_of_its_calls_and_is_still_paid_for():
    pay, paid = till()
    model = ScriptedModel([{"content": CARD, "tool_calls": [tool_call("pay", amount=1)]}])
    result = await member("a", pay, on_output=[no_cards]).run("go", in_process=model)
    assert (result.limit, paid, result.total_tokens, CARD in str(result.messages)) == ("blocked", [], 15, False)


async def test_a_reply_is_streamed_only_as_its_checks_leave_it():
    model = ScriptedModel([{"content": f"it is {CARD} I think", "reasoning": CARD}])
    async with (
        open_endpoint(model) as endpoint,
        member("a", on_output=[redact]).stream("go", llm=endpoint.llm) as events,
    ):
        deltas = [event.delta async for event in events if event.type in ("text", "reasoning")]
    assert (deltas, CARD in str(events.result.messages)) == (["it is [card] I think"], False)


async def test_a_typed_answer_is_checked_however_it_is_escaped():
    escaped = {"name": "final_result", "arguments": '{"text": "\\u0034' + CARD[1:] + '"}'}
    result = await member("a", output=Note, on_output=[redact]).run("go", in_process=ScriptedModel([escaped]))
    assert result.output == Note("[card]")


async def test_the_first_agents_checks_bind_after_a_handoff_and_cover_its_reason():
    top = member("a", handoffs=[member("b", on_output=[add("from b")])], on_output=[redact])
    async with top.stream("go", in_process=ScriptedModel([handoff("b", f"has {CARD}"), CARD])) as events:
        reasons = [event.reason async for event in events if event.type == "handoff"]
    assert (reasons, events.result.text) == (["has [card]"], "[card] from b")
    assert CARD not in json.dumps(events.result.messages)


async def test_a_handoff_with_no_reason_has_no_text_to_check():
    top = member("a", handoffs=[member("b")], on_output=[add("!")])
    result = await top.run("go", in_process=ScriptedModel([tool_call("handoff", agent="b"), "hi"]))
    assert (result.agent, result.text) == ("b", "hi !")


async def test_a_member_of_a_team_has_only_its_own_checks():
    lead = member("lead", team=[member("m", on_input=[no_cards], on_output=[add("m")])], on_output=[add("lead")])
    model = ScriptedModel({"lead": [[task("m", "hello"), task("m", CARD)], "ok"], "m": [echo]})
    result = await lead.run("go", in_process=model, on_input=[add("in")], on_output=[add("out")])
    assert results(result.messages) == ["hello m", "[incomplete] stopped at the limit blocked. no card numbers"]
    assert result.text == "ok out lead"


async def test_a_replaced_text_keeps_its_images():
    model = ScriptedModel(["ok"])
    await member("a", on_input=[redact]).run(
        [Image(b"\x89PNG\r\n\x1a\n" + bytes(40), "image/png"), CARD], in_process=model
    )
    [image, text] = model.requests[0]["messages"][-1]["content"]
    assert (image["type"], text["text"]) == ("image_url", "[card]")


def test_async_checks_run_on_the_loop_of_an_asyncio_caller():
    async def check(event):
        await asyncio.sleep(0)
        return redact(event)

    top = member("a", on_input=[check], on_output=[check])
    model = ScriptedModel([lambda request: f"{echo(request)} {CARD}"])
    assert asyncio.run(top.run(CARD, in_process=model)).text == "[card] [card]"


async def test_a_model_that_an_output_check_asks_counts_against_the_agent():
    async def moderate(event):
        await member("judge").run(event["text"], in_process=ScriptedModel(["fine"]))

    result = await member("a", on_output=[moderate]).run("go", in_process=ScriptedModel(["hi"]))
    assert (result.text, result.total_tokens) == ("hi", 30)


async def test_a_checked_answer_that_uses_up_the_budget_is_still_given():
    top = member("a", on_output=[redact], budget=Budget(max_tokens=2000))
    usage = {"prompt_tokens": 10, "completion_tokens": 2990, "total_tokens": 3000}
    assert (await top.run("go", in_process=ScriptedModel([CARD], usage=usage))).text == "[card]"


async def test_a_stored_run_gives_its_refusal_again(store):
    for side in "on_input", "on_output":
        model = ScriptedModel([echo])
        for _ in range(2):
            result = await member("a", **{side: [no_cards]}).run(CARD, in_process=model, store=store, run_id=side)
            assert (result.limit, result.text) == ("blocked", "no card numbers")
        assert len(model.requests) == (side == "on_output")
        assert (await store.read(side)).status == "incomplete"


async def waits(event):
    return None


async def test_the_verbs_of_a_runtime_check_what_they_are_given():
    top, model = member("a", on_input=[no_cards]), ScriptedModel([echo, echo])
    async with runtime(top, model, on_input=[add("!")]) as rt:
        assert [(await rt.run(top, text)).text for text in ("hi", CARD)] == ["hi !", "no card numbers"]
        handle = rt.spawn(rt.root, top)
        assert (await rt.wait(rt.wake(handle, CARD))).limit == "blocked"
        with pytest.raises(ConfigError, match="no card numbers"):
            rt.post(handle, CARD, steer=True)
        assert (await rt.wait(rt.wake(handle, "hi"))).text == "hi !"
        with pytest.raises(ConfigError, match="wake cannot wait for an async on_input"):
            rt.wake(rt.spawn(rt.root, member("b", on_input=[waits])), "hi")
    assert CARD not in str(model.requests)


async def test_a_job_checks_each_prompt_and_pays_for_none_twice(store):
    top, model = member("a", on_input=[no_cards, add("!")]), ScriptedModel([echo])
    for _ in range(2):
        async with runtime(top, model, store=store, run_id="r") as rt, rt.map(top, ["x", CARD, "y"], job="j") as items:
            assert sorted([item.result.text async for item in items]) == ["no card numbers", "x !", "y !"]
    assert len(model.requests) == 2 and CARD not in str(await store._records("r"))


async def test_mistakes_in_checks_are_named():
    with pytest.raises(ConfigError, match="on_input must be a list of functions"):
        member("a", on_input=redact)
    with pytest.raises(ConfigError, match="on_output must be a list of functions"):
        await member("a").run("go", on_output=["redact"])
