"""`ProviderError.reason`, from each provider's words."""

import httpx
import pytest
from support.model_wires import SSE, Script, failing, llm, sse, streamed

from toolnexus import ProviderError
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, open_endpoint

SUBJECT = agent("subject", does="answers")
SAID = {
    "too_long": [
        (400, "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens."),
        (400, "Your input exceeds the context window of this model."),
        (400, "Input tokens exceed the configured limit of 272000 tokens."),
        (400, "prompt is too long: 210000 tokens > 200000 maximum"),
        (400, "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000"),
        (400, "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."),
        (400, "Input is too long for requested model."),
        (400, "This model's maximum prompt length is 131072 but the request contains 140000 tokens."),
        (400, "Please reduce the length of the messages or completion."),
        (400, "too many tokens: total number of tokens in the prompt cannot exceed 4081"),
        (400, "The decoder prompt (length 5000) is longer than the maximum model length of 4096."),
        (400, "Your request exceeded model token limit: 131072"),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097."),
        (500, "the request exceeds the available context size, try increasing it"),
        (413, "Payload Too Large"),
        (429, "Request too large for m in organization o on tokens per min (TPM): Limit 30000, Requested 45000."),
        (400, "max_tokens must be at least 1, got -512."),
        (400, "Invalid 'messages': array too long. Expected an array with maximum length 2048."),
    ],
    "quota": [
        (402, "Pay up"),
        (400, "Your credit balance is too low"),
        (429, "Error code: 429 - {'code': 'insufficient_quota'}"),
    ],
    "api_key": [(401, "no"), (400, "API key not valid."), (403, "Your key does not have permission")],
    "model": [(404, "model: claude-sonet"), (400, "Invalid model: m"), (404, "The model `m` does not exist")],
    "address": [(404, "Not Found"), (404, "File Not Found"), (405, "Method Not Allowed")],
    None: [
        (400, "max_tokens: 9000 > 8192, which is the maximum allowed number of output tokens"),
        (429, "Too many tokens, please wait before trying again."),
        (429, "Rate limit reached for m on tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."),
        (403, "Your input was flagged for violence"),
        (404, "No endpoints found that support image input"),
        (400, "The model could not fetch the image: 404 Not Found"),
        (529, "Overloaded"),
        (503, "Too many tokens in flight"),
        (403, "Token quota exceeded: too many tokens this month"),
        (403, "Content violates usage guidelines. API key ID: 1, Failed check: SAFETY_CHECK_TYPE_BIO"),
    ],
}


@pytest.mark.parametrize(("reason", "status", "said"), [(reason, *case) for reason in SAID for case in SAID[reason]])
async def test_the_reason_is_read_from_a_reply_and_from_a_functions_error(reason, status, said, autojump_clock):
    for options in (
        {"llm": llm(retries=0), "transport": Script(failing(status, said))},
        {"in_process": ScriptedModel([ProviderError(said, status=status)])},
    ):
        assert (await SUBJECT.run("go", **options)).error.reason == reason


async def test_a_prompt_that_is_too_long_can_be_told_inside_a_stream():
    failed = {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded", "message": "No."}}}
    script = Script(httpx.Response(200, headers=SSE, content=sse(failed)))
    result, _ = await streamed(SUBJECT, llm=llm("openai-responses"), transport=script)
    assert result.error.reason == "too_long"


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (failing(402), httpx.ConnectError("no"), "quota"),
        (failing(402), failing(500), None),
        (failing(500), failing(413), "too_long"),
        (httpx.ConnectError("no"), failing(401), "unreachable"),
    ],
)
async def test_the_reason_when_a_fallback_fails_too(first, second, reason):
    settings = llm(retries=0, fallback=[{"model": "other", "retries": 0}])
    assert (await SUBJECT.run("go", llm=settings, transport=Script(first, second))).error.reason == reason


@pytest.mark.parametrize("reason", ["too_long", "quota", "api_key", "model", "address"])
async def test_a_scripted_reason_survives_http(reason):
    async with open_endpoint(ScriptedModel([ProviderError("no", reason=reason)])) as endpoint:
        assert (await SUBJECT.run("go", llm=endpoint.llm)).error.reason == reason
