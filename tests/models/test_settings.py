"""`LLM`, the environment, and a function or a transport in place of a provider."""

import asyncio
import inspect
import subprocess
import sys
import threading
import typing

import httpx
import pytest
import trio
from support.model_wires import Script, deltas, failing, llm, streamed, whole

from toolnexus import ConfigError, ProviderError
from toolnexus.agents import agent
from toolnexus.models import LLM
from toolnexus.models._llm import as_llm

SUBJECT = agent("subject", does="answers")
OPENAI, ANTHROPIC = "https://api.openai.com/v1/chat/completions", "https://api.anthropic.com/v1/messages"
KEYS = {"OPENAI_API_KEY": "o-key", "ANTHROPIC_API_KEY": "a-key"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"modle": "m"}, "'modle': did you mean 'model'"),
        ({"style": "gemini"}, "style 'gemini'"),
        ({"base_url": "localhost:11434"}, "base_url"),
        ({"base_url": "http://user:hunter2@host:port"}, "base_url"),
        ({"api_key": "hunter2\nx"}, "api_key"),
        ({"headers": {"x": "hunter2\r\nx: y"}}, "headers"),
        ({"retries": -1}, "retries"),
        ({"retries": True}, "retries"),
        ({"timeout_ms": 0}, "timeout_ms"),
        ({"max_output_tokens": 1.5}, "max_output_tokens"),
        ({"request_params": {"stream": True}}, "stream"),
        ({"request_params": {"x": object()}}, "request_params"),
        ({"request_params": {"tools": "search"}}, "tools"),
        ({"fallback": [{"key": "x"}]}, "'key'"),
    ],
)
def test_a_bad_setting_is_named(settings, named):
    with pytest.raises(ConfigError, match=named) as caught:
        as_llm(settings)
    assert "hunter2" not in str(caught.value)


def test_no_secret_is_in_the_repr():
    secrets = {"api_key": "hunter2", "headers": {"x": "hunter2"}, "base_url": "http://u:hunter2@h/v1?key=hunter2"}
    assert "hunter2" not in repr(LLM(**secrets, fallback=[secrets]))


@pytest.mark.parametrize(
    ("environment", "settings", "url", "key"),
    [
        ({"OPENAI_API_KEY": "o-key\n"}, None, OPENAI, "Bearer o-key"),
        ({"ANTHROPIC_API_KEY": "a-key"}, None, ANTHROPIC, "a-key"),
        (KEYS, {"model": "claude-x"}, ANTHROPIC, "a-key"),
        (KEYS, {"model": "gpt-5"}, OPENAI, "Bearer o-key"),
        ({"ANTHROPIC_API_KEY": "a-key"}, {"model": "gpt-5"}, OPENAI, None),
        (KEYS, {"style": "openai-responses"}, "https://api.openai.com/v1/responses", "Bearer o-key"),
        (KEYS | {"OPENAI_BASE_URL": "http://h/v1/"}, None, "http://h/v1/chat/completions", "Bearer o-key"),
        (KEYS | {"ANTHROPIC_BASE_URL": "http://h/"}, None, "http://h/v1/messages", "a-key"),
        (KEYS | {"ANTHROPIC_BASE_URL": "http://h"}, {"base_url": "http://h/v1"}, "http://h/v1/messages", "a-key"),
        (KEYS, {"base_url": "https://api.anthropic.com/v1/"}, ANTHROPIC, "a-key"),
        (KEYS, {"base_url": OPENAI}, OPENAI, "Bearer o-key"),
        (KEYS, {"base_url": "http://h/v1?v=1"}, "http://h/v1/chat/completions?v=1", None),
        (KEYS, {"base_url": "http://h", "style": "anthropic"}, "http://h/v1/messages", None),
        (KEYS, {"base_url": "http://api.openai.com/v1"}, "http://api.openai.com/v1/chat/completions", None),
        (KEYS, {"base_url": "https://api.openai.com.test"}, "https://api.openai.com.test/chat/completions", None),
        (KEYS, {"api_key": "sk-ant-1"}, ANTHROPIC, "sk-ant-1"),
        ({"TOOLNEXUS_MODEL": "claude-x"}, {"api_key": "sk-proj-1"}, OPENAI, "Bearer sk-proj-1"),
        (KEYS, {"api_key": "o-key", "model": "claude-x"}, OPENAI, "Bearer o-key"),
        (dict.fromkeys(KEYS, "both"), {"api_key": "both", "model": "claude-x"}, ANTHROPIC, "both"),
        ({}, {"base_url": "http://a:b@h/v1"}, "http://h/v1/chat/completions", "Basic YTpi"),
        ({}, {"api_key": "k", "headers": {"Authorization": "Mine"}}, OPENAI, "Mine"),
    ],
)
async def test_where_a_request_goes_and_with_which_key(monkeypatch, environment, settings, url, key):
    for name, value in {"TOOLNEXUS_MODEL": "m", **environment}.items():
        monkeypatch.setenv(name, value)
    script = Script(failing(400))
    await SUBJECT.run("go", llm=settings, transport=script)
    [request] = script.requests
    anthropic = url.endswith("/messages")
    assert (request.url, request.headers.get("x-api-key" if anthropic else "authorization")) == (url, key)
    assert ("anthropic-version" in request.headers) is anthropic


async def test_with_no_model_the_error_says_how_to_set_one():
    with pytest.raises(ConfigError, match="TOOLNEXUS_MODEL"):
        raise (await SUBJECT.run("go")).error


async def test_a_transport_needs_post():
    with httpx.Client() as blocking:
        for transport in (object(), blocking):
            with pytest.raises(ConfigError, match=r"post\(url"):
                await SUBJECT.run("go", llm=llm(), transport=transport)


class Post:
    def __init__(self, *replies):
        self.replies, self.seen = list(replies), []

    def post(self, url, headers, payload, timeout):
        self.seen.append((url, headers, payload, timeout, threading.current_thread()))
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        return reply


async def test_a_sync_post_runs_in_a_thread_and_is_never_asked_to_stream():
    post = Post(ConnectionResetError(), whole("openai", "hello"))
    result, seen = await streamed(SUBJECT, llm=llm(api_key="k", timeout_ms=9000, retry_base_ms=0), transport=post)
    url, headers, payload, timeout, thread = post.seen[1]
    assert (result.text, deltas(seen)) == ("hello", ["hello"])
    assert (url, headers["Authorization"], timeout) == ("http://model.test/v1/chat/completions", "Bearer k", 9)
    assert "stream" not in payload and thread is not threading.current_thread()


@pytest.mark.parametrize(
    ("reply", "said"), [(KeyError("script"), "KeyError: 'script'"), (None, "not a JSON object"), (object(), "decoded")]
)
async def test_a_post_that_fails_names_the_cause(reply, said):
    result = await SUBJECT.run("go", llm=llm(), transport=Post(reply))
    assert isinstance(result.error, ProviderError) and said in result.text


async def test_an_async_post_is_held_to_the_timeout(autojump_clock):
    class Slow:
        async def post(self, url, headers, payload, timeout):
            await trio.sleep_forever()

    result = await SUBJECT.run("go", llm=llm(timeout_ms=1000, retries=0), transport=Slow())
    assert "timed out" in result.text and trio.current_time() == 1


def test_under_asyncio_the_hosts_client_runs_on_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def serve(payload):
            await asyncio.sleep(0)
            return httpx.Response(200, json=whole("openai", str(asyncio.get_running_loop() is loop)))

        async with Script(serve) as script:
            result = await SUBJECT.run("go", llm=llm(), transport=script)
            assert not script.is_closed
        return result

    assert asyncio.run(main()).text == "True"


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("text", "got str"),
        ({"text": "hi"}, "'text'"),
        ({"content": 1}, "'content'"),
        ({"tool_calls": [{"arguments": {}}]}, "'name'"),
        ({"content": "", "usage": {"total_tokens": -1}}, "'usage'"),
    ],
)
async def test_a_malformed_in_process_reply_is_named(reply, said):
    result = await SUBJECT.run("go", in_process=lambda request: reply)
    assert isinstance(result.error, ProviderError) and said in result.text


async def test_an_in_process_error_is_the_results_and_not_retried():
    requests = []

    def generate(request):
        requests.append(request)
        raise ConnectionError("out of memory")

    result = await SUBJECT.run("go", in_process=generate)
    assert isinstance(result.error, ConnectionError) and "out of memory" in result.text
    assert len(requests) == 1


async def test_in_process_stands_in_for_an_agents_own_llm_and_sees_no_private_keys():
    requests = []

    async def generate(request):
        requests.append(request)
        calls = [{"name": "missing", "arguments": "{}"}] * (len(requests) == 1)
        return {"content": "ok", "tool_calls": calls, "usage": {"prompt_tokens": 2}}

    result = await agent("own", does="x", model=LLM(model="big")).run("go", in_process=generate)
    assert (result.total_tokens, requests[1]["model"]) == (4, "big")
    assert requests[1]["messages"][-1].keys() == {"role", "tool_call_id", "content"}


def test_an_in_process_run_imports_no_http():
    program = (
        "import sys, trio; from toolnexus.agents import agent;"
        "trio.run(lambda: agent('a', does='x').run('go', in_process=lambda _: {'content': 'ok'}));"
        "sys.exit('httpx' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_the_hints_of_llm_and_its_methods_resolve():
    assert typing.get_type_hints(LLM)["fallback"] == tuple[LLM, ...]
    hints = {name: typing.get_type_hints(method) for name, method in inspect.getmembers(LLM, inspect.isfunction)}
    assert hints["__init__"]["retries"] is int
