"""Declared limits and the back-off after a 429, which all runs share; and keys that come from a function."""

import itertools
import threading
import time
import traceback

import httpx
import pytest
import trio
from support.model_wires import STYLES, Script, failing, llm, streamed, whole

from toolnexus import ConfigError
from toolnexus.agents import AgentRuntime, agent
from toolnexus.models import LLM

SUBJECT = agent("subject", does="answers")
OK = whole("openai", "ok")


class Timed(httpx.AsyncClient):
    """Notes when each request comes, and bills it `tokens`."""

    def __init__(self, tokens=15, latency=0.0, clock=trio.current_time):
        super().__init__(transport=httpx.MockTransport(self.serve))
        self.tokens, self.latency, self.clock, self.times = tokens, latency, clock, []

    async def serve(self, request):
        self.times.append(self.clock())
        await trio.sleep(self.latency)
        return httpx.Response(200, json=OK | {"usage": {"total_tokens": self.tokens}})


async def separate_runs(settings, client, prompt="go"):
    async def run(each):
        assert (await SUBJECT.run(prompt, llm=each, transport=client)).text == "ok"

    async with trio.open_nursery() as nursery:
        for each in settings:
            nursery.start_soon(run, each)


async def test_separate_runs_share_requests_per_minute_and_each_model_has_its_own(autojump_clock):
    client = Timed(latency=5)
    await separate_runs([llm(model=model, requests_per_minute=30) for model in "aaab"], client)
    assert client.times == [0, 0, 2, 4]


async def test_a_run_that_sets_no_limit_keeps_to_anothers_for_a_minute(autojump_clock):
    client = Timed()
    await separate_runs([llm(requests_per_minute=30)], client)
    await separate_runs([llm()] * 2, client)
    await trio.sleep_until(100)
    await separate_runs([llm()] * 2, client)
    assert client.times == [0, 2, 4, 100, 100]


async def test_calls_that_waited_for_a_slot_do_not_leave_together(autojump_clock):
    class SlowThenQuick(Timed):
        async def serve(self, request):
            self.latency = max(0, 20 - trio.current_time())
            return await super().serve(request)

    client = SlowThenQuick()
    async with AgentRuntime(llm=llm(requests_per_minute=60), transport=client, max_concurrent_turns=2) as rt:
        for ticket in [rt.wake(rt.spawn(rt.root, SUBJECT), "go") for _ in range(8)]:
            await rt.wait(ticket)
    assert min(b - a for a, b in itertools.pairwise(client.times)) >= 1 and client.times[-1] <= 27


@pytest.mark.parametrize("fields", [{}, {"max_output_tokens": 1000}])
async def test_no_minute_has_more_than_tokens_per_minute_and_little_is_left_unused(fields, autojump_clock):
    client = Timed(tokens=1000, latency=1)
    await separate_runs([llm(tokens_per_minute=10_500, **fields)] * 40, client)
    assert all(b - a > 59.999 for a, b in zip(client.times, client.times[10:], strict=False))
    assert client.times[-1] < 200


async def test_a_request_above_tokens_per_minute_goes_alone(autojump_clock):
    client = Timed(tokens=500)
    await separate_runs([llm(tokens_per_minute=100)] * 3, client, "word " * 400)
    assert client.times == pytest.approx([0, 60, 120], abs=0.2)


async def test_a_cancelled_wait_gives_up_its_place(autojump_clock):
    client, settings = Timed(), llm(requests_per_minute=6, tokens_per_minute=10_000)
    with trio.move_on_after(1):
        await separate_runs([settings] * 20, client)
    await separate_runs([settings], client)
    assert client.times == [0, 10]


def test_threads_with_loops_of_their_own_share_a_limit():
    client, settings = Timed(clock=time.perf_counter), llm(model="shared by threads", requests_per_minute=1200)
    threads = [threading.Thread(target=trio.run, args=(separate_runs, [settings] * 3, client)) for _ in range(3)]
    started = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(client.times) == 9 and max(client.times) - started >= 8 * 0.05


async def test_a_429_holds_back_other_runs_of_that_model(autojump_clock):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(separate_runs, [llm()], Script(failing(429, retry_after="30"), OK))
        await trio.sleep(1)
        await separate_runs([llm(), llm(model="other")], client := Timed())
    assert client.times == [1, 30]


@pytest.mark.parametrize("name", ["requests_per_minute", "tokens_per_minute"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), True, "60"])
def test_a_limit_must_be_a_number_above_0(name, value):
    with pytest.raises(ConfigError, match=name):
        LLM(**{name: value})


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_key_function_is_asked_for_each_attempt_and_a_401_is_tried_again_once(style, is_async):
    keys = (f"token-{n}\n" for n in itertools.count())

    async def later():
        return next(keys)

    script = Script(failing(401), whole(style, "ok"), failing(401))
    settings = llm(style, api_key=later if is_async else lambda: next(keys), retry_base_ms=0)
    assert [(await SUBJECT.run("go", llm=settings, transport=script)).status for _ in range(2)] == ["done", "error"]
    name, prefix = ("x-api-key", "") if style == "anthropic" else ("authorization", "Bearer ")
    assert [request.headers[name] for request in script.requests[:4]] == [f"{prefix}token-{n}" for n in range(4)]
    assert len(script.requests) == 4 + (style == "anthropic")  # which also tries a bearer token


async def test_a_key_from_a_function_is_in_no_error():
    settings = llm(api_key=lambda: "sk-hunter2", retry_base_ms=0)
    result, seen = await streamed(SUBJECT, llm=settings, transport=Script(failing(401, "sk-hunter2 is wrong")))
    assert "[redacted]" in result.text
    assert "hunter" not in "".join([*traceback.format_exception(result.error), repr(seen)])


@pytest.mark.parametrize(
    ("get_key", "named"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "must be a string"), (trio.sleep_forever, "no key in")],
)
async def test_a_key_function_that_fails_is_named_and_frees_its_slot(get_key, named):
    script = Script(OK)
    broken = agent(
        "broken",
        does="fails",
        model=LLM(**llm(api_key=get_key, retries=0, timeout_ms=50 if named == "no key in" else None)),
    )
    async with AgentRuntime(llm=llm(), transport=script, max_concurrent_turns=1) as rt:
        result = await rt.run(broken, "go")
        assert named in result.text and "`api_key` function" in result.text and not script.requests
        assert (await rt.run(SUBJECT, "go")).text == "ok"
