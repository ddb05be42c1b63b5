"""Endpoints that refuse the form of a request, and are asked again in another."""

import copy
import json

import httpx
import pytest
from support.model_wires import Script, answer, failing, llm, streamed, whole

from toolnexus import create_client, define_tool
from toolnexus.agents import AgentRuntime, agent

OK = whole("openai", "ok")
CALL = [("call_0001", "look", {})]
HISTORY = [
    {"role": "user", "content": "go"},
    whole("openai", calls=CALL)["choices"][0]["message"],
    {"role": "tool", "tool_call_id": "call_0001", "content": "seen"},
]
USE_RESPONSES = "Function tools are not supported. To use them, use /v1/responses or set reasoning_effort to 'none'."


@define_tool
async def look() -> str:
    """Look."""
    return "seen"


WORKER = agent("worker", does="looks", uses={"tools": [look]})


async def test_stale_thinking_is_refused_once_and_later_thinking_goes_back():
    def claude(payload):
        signatures = [b["signature"] for m in payload["messages"] for b in m["content"] if b["type"] == "thinking"]
        system, step = payload["system"][0]["text"], len(payload["messages"]) // 2
        if set(signatures) - {system}:
            return failing(400, "messages.1.content.0: Invalid `signature` in `thinking` block.")
        reply = whole("anthropic", str(len(signatures)), [(f"c{step}", "look", {})] * (step < 3))
        reply["content"].insert(0, {"type": "thinking", "thinking": "", "signature": system})
        return httpx.Response(200, json=reply)

    def before_llm(event):
        rest = [message for message in event["messages"] if message["role"] != "system"]
        return {"messages": [{"role": "system", "content": "new" if len(rest) > 1 else "old"}, *rest]}

    script = Script(claude)
    worker = agent("worker", does="looks", uses={"tools": [look]}, hooks={"before_llm": before_llm})
    result = await worker.run("go", llm=llm("anthropic", retries=0), transport=script)
    assert (result.text, len(script.requests)) == ("2", 5)


async def test_tools_move_to_the_responses_api_with_their_parameters_and_stay_there():
    script = Script(failing(400, USE_RESPONSES), lambda payload: answer("openai-responses", payload, "ok"))
    settings = llm(retries=0, request_params={"reasoning_effort": "high", "max_completion_tokens": 9})
    async with AgentRuntime(llm=settings, transport=script) as rt:
        assert [(await rt.run(WORKER, "go")).text for _ in range(2)] == ["ok"] * 2
    assert [request.url.path for request in script.requests] == ["/v1/chat/completions", *["/v1/responses"] * 2]
    wanted = {"reasoning": {"effort": "high"}, "max_output_tokens": 9, "store": False}
    assert wanted.items() <= script.payloads[-1].items() and "reasoning_effort" not in script.payloads[-1]


async def test_a_gateway_without_the_responses_api_gets_tools_without_reasoning():
    script = Script(failing(400, USE_RESPONSES), failing(404), OK)
    result, _ = await streamed(WORKER, llm=llm(retries=0), transport=script)
    assert (result.text, script.payloads[-1]["reasoning_effort"]) == ("ok", "none")


@pytest.mark.parametrize(
    ("model", "refusal", "field", "sent"),
    [
        ("deepseek-v4-pro", None, "reasoning_content", [True]),
        ("m", "The `reasoning_content` in the thinking mode must be passed back.", "reasoning_content", [False, True]),
        ("deepseek-r1-distill", "property 'reasoning_content' is unsupported", "reasoning_content", [True, False]),
        ("google/gemini-3.8-flash", None, "skip_thought_signature", [True]),
        ("m", "Function call is missing a thought_signature.", "skip_thought_signature", [False, True]),
        ("m", "Tool call id was call_0001 but must be a-z, A-Z, 0-9, with a length of 9.", "call_0001", [True, False]),
    ],
)
async def test_another_models_calls_are_sent_as_the_name_or_the_refusal_suggests(model, refusal, field, sent):
    script = Script(*[failing(400, refusal)] * bool(refusal), OK)
    client = create_client(**llm(model=model, retries=0), transport=script)
    assert (await client.run("And?", history=copy.deepcopy(HISTORY))).text == "ok"
    assert [field in json.dumps(payload) for payload in script.payloads] == sent


async def test_a_refusal_that_no_change_answers_is_reported():
    script = Script(failing(400, "Invalid `signature` in `thinking` block. A call is missing a thought_signature."))
    result = await WORKER.run("go", llm=llm(), transport=script)
    assert (result.status, len(script.requests)) == ("error", 1)


async def test_a_container_and_its_caller_go_back_until_the_container_expires():
    first = whole("anthropic", calls=CALL) | {"container": {"id": "box"}}
    first["content"][0]["caller"] = caller = {"type": "code_execution_20260120", "tool_id": "s"}
    script = Script(first, failing(400, "The container has expired."), whole("anthropic", "ok"))
    assert (await WORKER.run("go", llm=llm("anthropic"), transport=script)).text == "ok"
    assert [payload.get("container") for payload in script.payloads] == [None, "box", None]
    assert script.payloads[1]["messages"][1]["content"][0]["caller"] == caller
