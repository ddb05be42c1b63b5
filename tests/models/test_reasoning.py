"""The thinking that a provider shows reaches listeners as `reasoning` events, once, and never as the answer."""

import httpx
import pytest
from support.model_wires import SSE, Script, block, chunk, deltas, events, llm, sse, streamed, whole

from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, open_endpoint

SUBJECT = agent("subject", does="answers")
PIECES = ["Let me ", "think."]
RESPONSES = "openai-responses"


def thoughts(seen):
    return [event.delta for event in seen if event.type == "reasoning"]


@pytest.mark.parametrize(
    ("style", "opening"),
    [
        ("openai", [chunk(reasoning_content=piece) for piece in PIECES]),
        ("openai", [chunk(reasoning=p, reasoning_details=[{"type": "reasoning.text", "text": p}]) for p in PIECES]),
        ("openai", [chunk(reasoning_details=[{"type": "reasoning.summary", "summary": p}]) for p in PIECES]),
        ("openai", [chunk(content=[{"type": "thinking", "thinking": [{"type": "text", "text": p}]}]) for p in PIECES]),
        ("anthropic", block(9, {"type": "thinking"}, *({"type": "thinking_delta", "thinking": p} for p in PIECES))),
        (RESPONSES, [{"type": "response.reasoning_summary_text.delta", "delta": piece} for piece in PIECES]),
        (RESPONSES, [{"type": "response.reasoning_text.delta", "delta": piece} for piece in PIECES]),
    ],
)
async def test_streamed_reasoning_comes_piece_by_piece(style, opening):
    script = Script(httpx.Response(200, headers=SSE, content=sse(*opening, *events(style, "ok"))))
    result, seen = await streamed(SUBJECT, llm=llm(style), transport=script)
    assert (thoughts(seen), deltas(seen), result.text) == (PIECES, ["ok"], "ok")


@pytest.mark.parametrize("style", ["openai", "anthropic", RESPONSES])
async def test_the_reasoning_of_a_whole_reply_comes_before_its_text(style):
    reply = whole(style, "ok")
    if style == "openai":
        reply["choices"][0]["message"]["reasoning"] = "Hm."
    elif style == "anthropic":
        reply["content"][:0] = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}]
    else:
        reply["output"][:0] = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}]
    _, seen = await streamed(SUBJECT, llm=llm(style), transport=Script(reply))
    assert [(e.type, e.delta) for e in seen if hasattr(e, "delta")] == [("reasoning", "Hm."), ("text", "ok")]


async def test_a_scripted_model_reasons_in_process_and_over_http():
    model = ScriptedModel([{"reasoning": "".join(PIECES), "content": "ok"}])
    assert thoughts((await streamed(SUBJECT, in_process=model))[1]) == ["Let me think."]
    async with open_endpoint(model) as endpoint:
        assert thoughts((await streamed(SUBJECT, llm=endpoint.llm))[1]) == ["Let ", "me ", "think."]
