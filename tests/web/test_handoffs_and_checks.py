"""How a handoff and a check's refusal reach the console and the protocols."""

import pytest
from support.console_kit import act, watching
from support.web_kit import reader, state_of

from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.parametrize("options", [{}, {"store": None}], ids=["stored", "in-memory"])

billing = agent("billing", does="bills", uses=reader.uses)
triage = agent("triage", does="sorts", handoffs=[billing])
HAND_OVER = tool_call("handoff", agent="billing", reason="It is about <money>.")


def no_cards(event):
    return "No card numbers." if "4111" in event["text"] else None


async def test_the_console_says_who_has_taken_over(serve, options):
    model = ScriptedModel([HAND_OVER, {"content": "Let me see.", "tool_calls": [tool_call("refund", amount=5)]}])
    async with serve(triage, llm=None, in_process=model, **options) as ann, watching(ann) as page:
        await act(ann, "send", text="my bill")
        await page.until("waiting", requests="triage.1 as billing wants to run refund")
        async with watching(ann) as reloaded:
            for each in page, reloaded:
                assert "Handed over to billing: It is about <money>.\nbillingLet me see." in each["chat"].text
                assert "triage.1 as billing" in each["tree"].text


async def test_ag_ui_tells_of_a_handoff_and_the_next_agent_sees_the_page(serve, options):
    model = ScriptedModel([HAND_OVER, "Paid."])
    async with serve(triage, llm=None, in_process=model, **options) as ann:
        events = await ann.run("t", "my bill", context=[{"description": "page", "value": "INVOICE 7"}])
    assert [event["value"]["to"] for event in events if event.get("name") == "handoff"] == ["billing"]
    assert "INVOICE 7" in str(model.requests[-1])


async def test_a_refused_message_stays_with_the_page(serve, options, model):
    async with serve(on_input=[no_cards], **options) as ann, watching(ann) as page:
        for _ in range(2):
            assert "No card numbers." in await act(ann, "send", text="4111", message_id="m", expect=422)
        await act(ann, "send", text="wait")
        await model.waiting.wait()
        await act(ann, "send", text="and 4111")
        model.release.set()
        await page.until(lambda: page.event["problem"].endswith("not sent. A check refused it: No card numbers."))
    assert "4111" not in page.received


async def test_a_refused_reply_is_told_in_words_by_every_protocol(serve, options):
    leaky = {"llm": None, "in_process": lambda request: {"content": "4111"}, "on_output": [no_cards]}
    async with serve(**leaky, **options) as ann, watching(ann) as page:
        await act(ann, "send", text="hello")
        await page.until("incomplete", chat="Blocked. A check refused it: No card numbers.")
        ending, task = (await ann.run("t", "hello"))[-1], await ann.task("hello")
    assert (ending["code"], ending["message"]) == ("blocked", "A check refused it: No card numbers.")
    assert state_of(task) == "FAILED" and "No card numbers." in str(task["status"]) and "artifacts" not in task


async def test_the_list_has_the_words_that_a_check_has_left(serve, options):
    async with serve(on_input=[lambda event: {"text": event["text"].replace("4111", "[card]")}], **options) as ann:
        await ann.task("my card is 4111")
        assert [each["title"] for each in (await ann.get("/console/conversations")).json()] == ["my card is [card]"]
