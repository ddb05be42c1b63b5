"""A leading `<think>` block is reasoning, and no part of the answer."""

import pytest
from support.model_wires import STYLES, Script, answer, deltas, llm, streamed, whole

from toolnexus import define_tool
from toolnexus.agents import agent
from toolnexus.models._think import ThinkFilter, split_thought

SUBJECT = agent("subject", does="answers")
REPLIES = [
    ("<think>Is 1 < 2? </thin</think>\n\nYes. ", "Is 1 < 2? </thin", "Yes. "),
    ("\n <think></think>Yes", "", "Yes"),
    ("<think>never closed </th", "never closed </th", ""),
    ("  Write <think>a</think> first", "", "  Write <think>a</think> first"),
    ("<thinker> is a tag", "", "<thinker> is a tag"),
    (" <thi", "", " <thi"),
]


def thought(seen):
    return "".join(event.delta for event in seen if event.type == "reasoning")


@pytest.mark.parametrize(("text", "reasoning", "said"), REPLIES)
def test_a_reply_is_split_alike_wherever_its_pieces_end(text, reasoning, said):
    assert split_thought(text) == (reasoning, said)
    for size in range(1, len(text) + 1):
        thoughts, answers = [], []
        sorter = ThinkFilter(thoughts.append, answers.append)
        for at in range(0, len(text), size):
            sorter.add(text[at : at + size])
        sorter.end()
        assert ("".join(thoughts), "".join(answers)) == (reasoning, said)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("in_pieces", [True, False])
async def test_a_listener_gets_the_block_as_reasoning(style, in_pieces):
    script = Script(lambda _: answer(style, {"stream": in_pieces}, "<think>France.</think>\n\nParis"))
    result, seen = await streamed(SUBJECT, llm=llm(style), transport=script)
    assert (result.text, "".join(deltas(seen)), thought(seen)) == ("Paris", "Paris", "France.")


async def test_an_in_process_models_block_is_reasoning_too():
    result, seen = await streamed(SUBJECT, in_process=lambda _: {"content": "<think>France.</think> Paris"})
    assert (result.text, deltas(seen), thought(seen)) == ("Paris", ["Paris"], "France.")


async def test_the_block_before_a_tool_call_goes_back_with_the_result():
    @define_tool
    def look() -> str:
        """Look."""
        return "plums"

    script = Script(whole("openai", "<think>Look first.</think>", [("c1", "look", {})]), whole("openai", "Plums."))
    result = await agent("a", does="looks", uses={"tools": [look]}).run("go", llm=llm(), transport=script)
    assert result.messages[-3]["content"] is None
    assert script.payloads[1]["messages"][-2]["content"].startswith("<think>Look first.</think>")


@pytest.mark.parametrize("in_pieces", [True, False])
async def test_reasoning_whose_opening_tag_was_in_the_prompt_is_not_the_answer(in_pieces):
    script = Script(lambda _: answer("openai", {"stream": in_pieces}, "France.\n</think>\n\nParis"))
    result, _ = await streamed(SUBJECT, llm=llm(), transport=script)
    assert (result.text, result.messages[-1]["content"]) == ("Paris", "Paris")


async def test_an_in_process_models_reasoning_needs_no_opening_tag_either():
    result, seen = await streamed(SUBJECT, in_process=lambda _: {"content": "France.</think>\nParis"})
    assert (result.text, thought(seen)) == ("Paris", "France.")


@pytest.mark.parametrize(
    "text",
    ["End it with </think>\nand go on.", "Use `</think>`.", "So:\n```\n</think>\n```", "So:\n<think>\na\n</think>\nb"],
)
def test_an_answer_about_the_closing_tag_stays_whole(text):
    assert split_thought(text) == ("", text)
