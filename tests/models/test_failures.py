"""Errors that say what to do, retries, the shared pace, and fallback."""

import email.utils
import itertools
import json
import time
import traceback

import httpx
import pytest
import trio
from support.model_wires import (
    SSE,
    STYLES,
    Pieces,
    Script,
    answer,
    chunk,
    deltas,
    events,
    failing,
    llm,
    sse,
    streamed,
    whole,
)

from toolnexus import ProviderError
from toolnexus.agents import AgentRuntime, agent

SUBJECT = agent("subject", does="answers")
OK = whole("openai", "ok")
PAGE = "<html><style>p {color: red}</style><h1>Bad Gateway</h1></html>"


@pytest.mark.parametrize(
    ("response", "said", "advice"),
    [
        (failing(401, "Incorrect API key"), "Incorrect API key", "pass `api_key`"),
        (httpx.Response(400, json=[{"error": {"message": "API key not valid"}}]), "API key not valid", "`api_key`"),
        (failing(404, "The model `m` does not exist"), "does not exist", "model's name, 'm'"),
        (httpx.Response(429, json={"error": {"message": "Sorry", "code": "insufficient_quota"}}), "Sorry", "billing"),
        (failing(402, "Pay up"), "Pay up", "billing"),
        (httpx.Response(400, json={"message": "maximum context length is 8"}), "length is 8", "prompt is too long"),
        (httpx.Response(404, text="404 page not found"), "page not found", "ends in /v1"),
        (httpx.Response(200, html=PAGE), "HTML page: Bad Gateway", "ends in /v1"),
        (httpx.Response(200, text='{"choices": ['), "not valid JSON", ""),
        (httpx.Response(200, json={"ok": True}), "no choices", ""),
        (httpx.Response(307, headers={"location": "http://other.test/"}), "other.test", "base_url"),
        (failing(500, "Never\x1b[2J again", x_should_retry="false"), "Never\ufffd[2J again", ""),
        (failing(429, "Later", retry_after="121"), "wait of 121 s", ""),
    ],
)
async def test_an_error_that_no_retry_mends_says_what_to_do(response, said, advice):
    script = Script(response, follow_redirects=True)
    result = await SUBJECT.run("go", llm=llm(base_url="http://model.test"), transport=script)
    assert isinstance(result.error, ProviderError) and result.error.status == response.status_code
    assert said in result.text and advice in result.text
    assert len(script.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [failing(401, "sk-hunter2 or pw-hunter2? " * 500), httpx.ReadError("sent sk-hunter2"), KeyError("sk-hunter2")],
)
async def test_no_key_reaches_an_error_an_event_or_the_log(reply, caplog, autojump_clock):
    caplog.set_level("DEBUG", "toolnexus")
    settings = llm(api_key="sk-hunter2", headers={"x-gateway": "pw-hunter2"}, fallback=[{"model": "other"}])
    for fallback in (settings["fallback"], []):
        result, seen = await streamed(SUBJECT, llm=settings | {"fallback": fallback}, transport=Script(reply))
        assert "[redacted]" in result.text
        assert "hunter" not in "".join([*traceback.format_exception(result.error), repr(seen), caplog.text])


@pytest.mark.parametrize(
    "reply",
    [
        *map(failing, (408, 409, 429, 500, 529)),
        httpx.Response(502, html=PAGE),
        failing(400, x_should_retry="true"),
        httpx.RemoteProtocolError("Server disconnected"),
        httpx.ConnectTimeout(""),
    ],
)
async def test_what_may_pass_is_retried_with_growing_jittered_waits(reply, autojump_clock):
    times = []

    def serve(payload):
        times.append(trio.current_time())
        if isinstance(reply, Exception):
            raise reply
        return reply

    result = await SUBJECT.run("go", llm=llm(), transport=Script(serve))
    first, second = (b - a for a, b in itertools.pairwise(times))
    assert 0.375 <= first <= 0.625 and 0.75 <= second <= 1.25 and second != 2 * first
    assert (result.status, result.estimated_tokens) == ("error", 0)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry_after": "7.5"}, 7.5),
        ({"retry_after_ms": "250", "retry_after": "9"}, 0.25),
        ({"retry_after": "a date"}, pytest.approx(60, abs=5)),
        ({"retry_after": "soon"}, pytest.approx(0.5, abs=0.125)),
        ({"retry_after": "nan"}, pytest.approx(0.5, abs=0.125)),
    ],
)
async def test_retry_after_is_honoured_on_errors_only(status, headers, wait, autojump_clock):
    if headers["retry_after"] == "a date":
        headers = {"retry_after": email.utils.formatdate(time.time() + 60, usegmt=True)}
    script = Script(failing(status, **headers), httpx.Response(200, json=OK, headers={"retry-after": "99"}))
    assert (await SUBJECT.run("go", llm=llm(), transport=script)).text == "ok"
    assert trio.current_time() == wait


@pytest.mark.parametrize("style", STYLES)
async def test_a_cut_stream_is_retried_and_its_deltas_voided_and_charged(style, autojump_clock):
    cut = httpx.Response(200, headers=SSE, content=sse(*events(style, "hal")[: 3 if style == "anthropic" else 1]))
    script = Script(cut, lambda payload: answer(style, payload, "ok"))
    result, seen = await streamed(SUBJECT, llm=llm(style), transport=script)
    assert [event.type for event in seen if event.type in ("text", "retry")] == ["text", "retry", "text"]
    assert (result.text, result.total_tokens) == ("ok", 15) and result.estimated_tokens > 0


async def test_a_failed_attempt_is_charged_the_usage_that_it_told():
    body = {"error": {"message": "Token limit", "code": 400}, "usage": {"total_tokens": 53}}
    result = await SUBJECT.run("go", llm=llm(), transport=Script(body))
    assert (result.status, result.total_tokens, result.error.status) == ("error", 53, 400)


@pytest.mark.parametrize("style", STYLES)
async def test_a_stream_may_be_slow_but_not_stall(style, autojump_clock):
    pieces = [sse(event) for event in events(style, "slow but steady")]
    steady = Pieces(*itertools.chain.from_iterable((500, piece) for piece in pieces))
    for body, text in ((steady, "slow but steady"), (Pieces(*pieces[:3], 601, *pieces[3:]), "stalled for 600 s")):
        script = Script(httpx.Response(200, headers=SSE, stream=body))
        result, _ = await streamed(SUBJECT, llm=llm(style, retries=0), transport=script)
        assert text in result.text


async def test_a_stream_left_open_after_its_end_marker_is_not_waited_for(autojump_clock):
    body = Pieces(sse(*events("openai", "ok")), float("inf"))
    result, _ = await streamed(SUBJECT, llm=llm(), transport=Script(httpx.Response(200, headers=SSE, stream=body)))
    assert result.text == "ok" and trio.current_time() < 1


async def test_fallbacks_take_over_in_order(autojump_clock):
    script = Script(failing(503), failing(503), failing(402), lambda payload: answer("anthropic", payload, "rescued"))
    other = {"base_url": "http://other.test", "style": "anthropic", "model": "third"}
    settings = llm(api_key="k", retries=1, fallback=[{"model": "second"}, other])
    result, seen = await streamed(SUBJECT, llm=settings, transport=script)
    assert result.text == "".join(deltas(seen)) == "rescued"
    assert [payload["model"] for payload in script.payloads] == ["m", "m", "second", "third"]
    sent = [(request.url.host, "authorization" in request.headers) for request in script.requests]
    assert sent == [("model.test", True)] * 3 + [("other.test", False)]


async def test_a_fallback_does_not_wait_out_the_first_models_pause_and_both_errors_are_told(autojump_clock):
    script = Script(failing(429, "busy", retry_after="60"), failing(400, "unfit"))
    result = await SUBJECT.run("go", llm=llm(retries=0, fallback=[{"model": "second"}]), transport=script)
    assert "busy" in result.text and "unfit" in result.text and trio.current_time() == 0


async def test_a_model_that_refuses_max_tokens_gets_the_newer_name():
    refusal = failing(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    script = Script(refusal, OK)
    assert (await SUBJECT.run("go", llm=llm(max_output_tokens=9, retries=0), transport=script)).text == "ok"
    assert script.payloads[1]["max_completion_tokens"] == 9 and "max_tokens" not in script.payloads[1]


@pytest.mark.parametrize(
    "error",
    [
        {"message": "Over the threshold.", "details": {"error_code": "enforced_spend_limit_reached"}},
        {"message": "This request would exceed your account's monthly spend limit."},
    ],
)
async def test_a_spent_monthly_cap_is_not_retried(error):
    body = {"type": "error", "error": {"type": "rate_limit_error", **error}}
    script = Script(httpx.Response(429, json=body, headers={"x-should-retry": "true"}))
    result = await SUBJECT.run("go", llm=llm("anthropic"), transport=script)
    assert "billing" in result.text and len(script.requests) == 1


@pytest.mark.parametrize("status", [400, 200])
async def test_a_call_that_the_model_garbled_is_retried(status, autojump_clock):
    garbled = httpx.Response(status, json={"error": {"message": "Unreadable.", "code": "tool_use_failed"}})
    assert (await SUBJECT.run("go", llm=llm(), transport=Script(garbled, OK))).text == "ok"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("drop", [b": ping\n\n", sse({"type": "ping"}), sse(chunk(content="")), b" "])
@pytest.mark.parametrize("after", [0, 3])
async def test_a_drip_that_adds_nothing_does_not_put_off_the_timeout(style, drop, after, autojump_clock):
    body = Pieces(sse(*events(style, "not all of it")[:after]), *[0.3, drop] * 99)
    script = Script(httpx.Response(200, headers=SSE, stream=body))
    result, _ = await streamed(SUBJECT, llm=llm(style, retries=0, timeout_ms=1000), transport=script)
    assert "timed out" in result.text and trio.current_time() == 1


async def test_pings_after_the_answer_do_not_put_off_the_timeout(autojump_clock):
    body = Pieces(sse(chunk("stop", content="ok")), *[0.3, sse(chunk("stop"))] * 99)
    script = Script(httpx.Response(200, headers=SSE, stream=body))
    result, _ = await streamed(SUBJECT, llm=llm(timeout_ms=1000), transport=script)
    assert (result.text, trio.current_time()) == ("ok", 1)


@pytest.mark.parametrize(("timeout_ms", "seconds"), [(1000, 1), (None, 10)])
async def test_a_refusal_with_a_dripping_body_is_still_that_refusal(timeout_ms, seconds, autojump_clock):
    script = Script(httpx.Response(401, stream=Pieces(b"Who are you?", *[0.3, b" "] * 99)))
    result, _ = await streamed(SUBJECT, llm=llm(timeout_ms=timeout_ms), transport=script)
    assert "HTTP 401: Who are you?" in result.text and trio.current_time() == seconds


async def test_a_crowd_soon_reaches_the_fallback_of_an_endpoint_that_admits_nobody(autojump_clock):
    script = Script(lambda payload: failing(429) if payload["model"] == "m" else answer("openai", payload, "ok"))
    async with AgentRuntime(registry=SUBJECT.registry(), llm=llm(fallback=[{"model": "b"}]), transport=script) as rt:
        tickets = [rt.wake(rt.spawn(rt.root, "subject"), "go") for _ in range(200)]
        assert {(await rt.wait(ticket)).status for ticket in tickets} == {"done"}
    assert len(script.requests) == 200 * 4 and trio.current_time() < 60


async def test_a_429_pauses_the_other_agents_and_an_interrupt_in_the_line_holds_nobody_up(autojump_clock):
    script = Script(failing(429, retry_after="30"), OK)
    async with AgentRuntime(registry=SUBJECT.registry(), llm=llm(), transport=script) as rt:
        first, second = rt.spawn(rt.root, "subject"), rt.spawn(rt.root, "subject")
        rt.wake(first, "go")
        await trio.sleep(1)
        rt.wake(second, "go")
        await trio.sleep(1)
        rt.interrupt(first)
        assert (await rt.wait(second)).text == "ok"
    assert (trio.current_time(), len(script.requests)) == (30, 2)


class Posts:
    def __init__(self, reply):
        self.reply, self.sent = reply, []

    def post(self, url, headers, payload, timeout):
        self.sent.append((httpx.URL(url).host, headers.get("Authorization") or headers.get("x-api-key")))
        return self.reply


@pytest.mark.parametrize("form", [dict, json.dumps, lambda body: json.dumps(body).encode()])
async def test_a_transports_reply_is_held_to_the_size_limit(form):
    transport = Posts(form({"choices": [{"message": {"content": "x" * 2**26}}]}))
    result = await SUBJECT.run("go", llm=llm(), transport=transport)
    assert (result.status, len(transport.sent)) == ("error", 1)
    assert "larger than the limit of 64 MiB" in result.text


@pytest.mark.parametrize(
    ("first", "fallback", "sent"),
    [
        ({}, {}, ("model.test", "Bearer two")),
        ({}, {"model": "other"}, ("model.test", "Bearer two")),
        ({"headers": {"Authorization": "Bearer one"}}, {}, ("model.test", "Bearer two")),
        ({"style": "anthropic"}, {"model": "claude-b"}, ("model.test", "two")),
        ({"model": "gpt-a"}, {"model": "gpt-b"}, ("model.test", "Bearer two")),
        ({}, {"model": "gpt-b"}, ("api.openai.com", "Bearer two")),
        ({"model": "gpt-a"}, {"model": "claude-b"}, ("api.anthropic.com", "two")),
    ],
)
async def test_a_fallback_with_its_own_key_stays_unless_it_is_another_vendors(first, fallback, sent):
    transport = Posts({"error": "no"})
    await SUBJECT.run(
        "go", llm=llm(api_key="one", fallback=[{"api_key": "two", **fallback}]) | first, transport=transport
    )
    assert transport.sent[1:] == [sent]
