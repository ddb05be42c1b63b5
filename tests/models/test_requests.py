"""Every request fits the official packages' types, and the rules that providers add to them."""

import json
import random
import re

import httpx
import pytest
import trio
from support.model_wires import SSE, STYLES, Pieces, Script, answer, events, llm, sse, whole
from support.official_types import OFFICIAL, check, fits

from toolnexus import Answer, define_tool
from toolnexus.agents import AgentRuntime, agent
from toolnexus.models import LLM
from toolnexus.models._wire import CODECS
from toolnexus.models._wire._json import encode
from toolnexus.models._wire._transcript import Ask


def request(style, messages=({"role": "user", "content": "go"},), provider="here", model="m", **more):
    return json.loads(encode(CODECS[style].request(Ask(provider=provider, model=model, messages=messages, **more))))


@pytest.mark.parametrize("style", STYLES)
def test_the_check_can_fail(style):
    payload = request(style)
    (payload.get("messages") or payload["input"])[0]["native"] = {}
    assert not fits(payload, OFFICIAL[style])


@pytest.mark.parametrize("style", STYLES)
def test_any_transcript_makes_a_valid_request(style):
    rng = random.Random(1)
    texts = ["", " \n", "hello", "\udc80", None, [{"type": "text", "text": "part"}]]
    ids = ["a", "b", "", "functions.f:0", "x" * 90]
    arguments = ["", "{}", '{"x": 1}', '{"x": ', "[1]", "null", '{"x": NaN}', '{"x": "\\ud800"}', "[" * 5000, {"x": 1}]

    def call():
        function = {"name": rng.choice(["f", "", "a b.é", "n" * 99]), "arguments": rng.choice(arguments)}
        return {"id": rng.choice(ids), "type": "function", "function": function}

    def message():
        role = rng.choice(["system", "user", "assistant", "assistant", "tool", "tool"])
        made = {"role": role, "content": rng.choice(texts)}
        if role == "assistant":
            made["tool_calls"] = [call() for _ in range(rng.randrange(3))]
            made["native"] = {"provider": "elsewhere", "fields": {"reasoning": "r"}, "blocks": [{"type": "x"}]}
        elif role == "tool":
            made |= {"tool_call_id": rng.choice(ids), "is_error": True}
        return made

    for _ in range(300):
        messages = [message() for _ in range(rng.randrange(8))]
        before = repr(messages)
        check(style, request(style, messages, stream=rng.random() < 0.5, max_output_tokens=rng.choice([None, 9])))
        assert repr(messages) == before


def test_mistral_gets_ids_of_nine_letters_and_digits():
    call = {"id": "toolu_01", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_01", "content": "r"},
    ]
    _, asked, result = request("openai", messages, model="mistral-small-latest")["messages"]
    assert re.fullmatch("[a-z0-9]{9}", result["tool_call_id"])
    assert (asked["tool_calls"][0]["id"], result["content"]) == (result["tool_call_id"], "r")


@pytest.mark.parametrize(
    ("style", "provider", "model", "field"),
    [
        ("openai", "https://api.openai.com/v1/chat/completions", "gpt-4o", "max_completion_tokens"),
        ("openai", "http://gateway/v1/chat/completions", "o3", "max_completion_tokens"),
        ("openai", "https://openrouter.ai/api/v1/chat/completions", "openai/o3", "max_tokens"),
        ("openai", "http://localhost:11434/v1/chat/completions", "gpt-oss:20b", "max_tokens"),
        ("anthropic", "here", "m", "max_tokens"),
        ("openai-responses", "here", "m", "max_output_tokens"),
    ],
)
def test_the_output_cap_has_the_name_that_the_provider_takes(style, provider, model, field):
    payload = request(style, provider=provider, model=model, max_output_tokens=77)
    assert {key: value for key, value in payload.items() if key.startswith("max_")} == {field: 77}


def test_request_params_add_replace_and_remove():
    tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
    params = {"temperature": 0, "tools": [{"type": "web_search"}], "thinking": {"budget_tokens": 10_000}}
    payload = request("anthropic", tools=[tool], params=params)
    assert payload["tools"] == [{"name": "f", "input_schema": {"type": "object"}}, {"type": "web_search"}]
    assert payload["temperature"] == 0 and payload["max_tokens"] > 10_000
    assert request("openai", stream=True)["stream_options"] == {"include_usage": True}
    bare = request("openai", stream=True, params={"stream_options": None, "tool_choice": "auto"})
    assert bare.keys() == {"model", "messages", "stream"}


def pay(amount: int, note: str | None = None) -> str:
    """Pay somebody."""
    return "paid"


@pytest.mark.parametrize("style", STYLES)
async def test_after_a_denied_call_and_a_parked_approval(style):
    script = Script(
        whole(style, "Paying.", [("a", "pay", {"amount": 1}), ("b", "pay", {"amount": 9})]), whole(style, "ok")
    )
    clerk = agent(
        "clerk",
        does="pays",
        soul="Be exact.",
        uses={"tools": [define_tool(pay, approval=True)]},
        guardrails=[lambda event: "too much" if event["args"]["amount"] > 5 else None],
    )
    parked = await clerk.run("go", llm=llm(style), transport=script)
    result = await parked.runtime.resume(Answer(parked.pending.id, True))
    assert (result.status, len(script.payloads)) == ("done", 2)
    assert re.search("paid.*denied: too much", json.dumps(script.payloads[1]))
    for payload in script.payloads:
        check(style, payload)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("during", ["text", "tool_call"])
async def test_after_an_interrupt(style, during):
    async def hang() -> str:
        await trio.sleep_forever()

    stream = events(style, "One moment", [("a", "hang", {})])
    body = Pieces(sse(*stream[:3]), float("inf")) if during == "text" else Pieces(sse(*stream))
    script = Script(httpx.Response(200, headers=SSE, stream=body), lambda payload: answer(style, payload, "ok"))
    subject = agent("subject", does="waits", uses={"tools": [define_tool(hang)]})
    async with AgentRuntime(registry=subject.registry(), llm=llm(style), transport=script) as rt, rt.events() as seen:
        handle = rt.spawn(rt.root, "subject")
        rt.wake(handle, "go")
        async for event in seen:
            if event.type == during:
                break
        rt.interrupt(handle)
        assert (await rt.wait(rt.wake(handle, "stop that"))).text == "ok"
    assert "stop that" in json.dumps(script.payloads[1])
    check(style, script.payloads[1])


async def test_one_tree_mixes_providers():
    def serve(payload):
        if payload["model"] == "helper":
            return answer("anthropic", payload, "found")
        if payload["messages"][-1]["role"] == "tool":
            return answer("openai", payload, payload["messages"][-1]["content"])
        return answer("openai", payload, calls=[("a", "task", {"agent": "helper", "prompt": "look"})])

    own = LLM(base_url="http://other.test", style="anthropic", model="helper")
    boss = agent("boss", does="leads", team=[agent("helper", does="helps", model=own)])
    script = Script(serve)
    result = await boss.run("go", llm=llm(api_key="the-boss-key"), transport=script)
    assert (result.text, result.total_tokens) == ("found", 45)
    assert script.requests[1].url == "http://other.test/v1/messages"
    assert "the-boss-key" not in str(script.requests[1].headers.raw)
