"""Rules of particular endpoints: chat templates, Gemini, Claude on Azure, and Ollama."""

import json

import httpx
import pytest
import trio
from support.model_wires import Script, answer, failing, llm, streamed, whole

from toolnexus import Document, ProviderError
from toolnexus.agents import agent, open_conversations
from toolnexus.models._wire._alternation import alternating

SUBJECT = agent("subject", does="answers")
OK = whole("openai", "ok")


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (429, "Per-minute limit: too many tokens processed."),
        (429, "Input tokens exceed your plan."),
        (400, "ThrottlingException: Too many tokens per day."),
    ],
)
async def test_a_limit_on_the_rate_of_tokens_is_no_full_context(status, words):
    def raises(_):
        raise ProviderError(words, status=status)

    over_http = await SUBJECT.run("go", llm=llm(retries=0), transport=Script(failing(status, words)))
    in_process = await SUBJECT.run("go", in_process=raises)
    assert (over_http.error.reason, in_process.error.reason) == (None, None)


@pytest.mark.parametrize(("model", "status"), [("gemma-3-27b", None), ("local", 400), ("local", 500)])
@pytest.mark.parametrize(
    "words",
    [
        "Conversation roles must alternate user/assistant/user/assistant/...",
        "user or tool message(s) should alternate with assistant message(s).",
    ],
)
async def test_a_template_that_wants_alternating_roles_gets_both_messages_after_a_failed_turn(model, status, words):
    def template(payload):
        if [message["role"] for message in payload["messages"]][-2:] == ["user", "user"]:
            return failing(status, words)
        return answer("openai", payload, "ok")

    script = Script(failing(503), template)
    async with open_conversations(SUBJECT, llm=llm(model=model, retries=0), transport=script) as chats:
        statuses = [(await chats.send("one", text)).status for text in ("First.", "Second.")]
    assert statuses == ["error", "done"]
    assert script.payloads[-1]["messages"][-1]["content"] == "First.\n\nSecond."


def test_any_order_of_roles_is_made_to_alternate():
    roles = ["system", "system", "assistant", "assistant", "system", "user"]
    messages = alternating([{"role": role, "content": str(at)} for at, role in enumerate(roles)])
    assert [(message["role"], message["content"]) for message in messages] == [
        ("system", "0\n\n1"),
        ("user", "Continue."),
        ("assistant", "2"),
        ("user", "Continue."),
        ("assistant", "3"),
        ("user", "4\n\n5"),
    ]


async def test_geminis_wait_is_read_from_the_body(autojump_clock):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37.5s"}]
    refusal = httpx.Response(429, json=[{"error": {"code": 429, "message": "Slow down.", "details": details}}])
    result = await SUBJECT.run("go", llm=llm(), transport=Script(refusal, OK))
    assert (result.status, trio.current_time()) == ("done", pytest.approx(37.5, abs=1))


@pytest.mark.parametrize(
    ("url", "replies"),
    [
        ("https://generativelanguage.googleapis.com/v1beta/openai", [OK]),
        ("http://gateway.test/v1", [failing(400, "Invalid content part type: file"), OK]),
    ],
)
async def test_gemini_gets_a_pdf_as_an_image_url(url, replies):
    script = Script(*replies)
    await SUBJECT.run(["Read.", Document(b"%PDF-1.4", "application/pdf")], llm=llm(base_url=url), transport=script)
    assert script.payloads[-1]["messages"][-1]["content"][1]["image_url"]["url"].startswith("data:application/pdf")


async def test_claude_on_azure_gets_a_token_providers_token_as_a_bearer_token():
    script = Script(whole("anthropic", "ok"))
    azure = llm("anthropic", base_url="https://acme.services.ai.azure.com/anthropic", api_key=lambda: "a-token")
    await SUBJECT.run("go", llm=azure, transport=script)
    [request] = script.requests
    assert (request.headers["authorization"], request.headers.get("x-api-key")) == ("Bearer a-token", None)


async def test_the_other_header_is_tried_once_and_remembered():
    script = Script(failing(401), whole("anthropic", "ok"))
    gateway = llm("anthropic", api_key=lambda: "a-token", retries=0)
    async with open_conversations(SUBJECT, llm=gateway, transport=script) as chats:
        assert [(await chats.send("one", "go")).status for _ in range(2)] == ["done", "done"]
    assert ["authorization" in request.headers for request in script.requests] == [False, True, True]


def counted(tokens, **more):
    return Script(OK | {"usage": {"prompt_tokens": tokens, "completion_tokens": 5}} | more)


@pytest.mark.parametrize(
    ("words", "tokens", "fingerprint"),
    [(9000, 4096, None), (9000, 31, "fp_ollama"), (3500, 4096, "fp_ollama"), (9000, 2050, "fp_ollama")],
)
async def test_a_prompt_that_ollama_cut_is_an_error_that_names_the_setting(words, tokens, fingerprint):
    script = counted(tokens, system_fingerprint=fingerprint)
    result = await SUBJECT.run("plums, " * words, llm=llm(), transport=script)
    assert (result.status, result.error.reason, result.total_tokens) == ("error", "too_long", tokens + 5)
    assert "OLLAMA_CONTEXT_LENGTH" in result.text


@pytest.mark.parametrize(("prompt", "tokens"), [("plums " * 9000, 9010), ("-" * 80_000, 1300)], ids=["words", "rules"])
async def test_a_long_prompt_that_ollama_read_whole_is_answered(prompt, tokens):
    result = await SUBJECT.run(prompt, llm=llm(), transport=counted(tokens, system_fingerprint="fp_ollama"))
    assert result.status == "done"


async def test_a_streamed_answer_to_a_cut_prompt_stays_out_of_the_transcript():
    verbose = agent("verbose", does="answers", soul="plums " * 9000)
    script = Script(lambda payload: answer("openai", payload, "a guess"))
    result, _ = await streamed(verbose, llm=llm(base_url="http://localhost:11434/v1"), transport=script)
    assert (result.status, result.messages[-1]["role"]) == ("error", "user")


@pytest.mark.parametrize("style", ["anthropic", "openai"])
async def test_arguments_that_come_as_an_object_keep_their_digits(style):
    written = '{"amounts": [19.90, 12345678901234567.89], "to": "é"}'
    body = json.dumps(whole(style, calls=[("c1", "pay", 0)]))
    body = body.replace('"input": 0', f'"input": {written}').replace('"arguments": "0"', f'"arguments": {written}')
    script = Script(httpx.Response(200, content=body), whole(style, "ok"))
    result = await SUBJECT.run("go", llm=llm(style), transport=script)
    assert result.messages[-3]["tool_calls"][0]["function"]["arguments"] == written
