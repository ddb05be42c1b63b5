"""A fan-out against endpoints that answer 429: at random, or under a true limit."""

import math
import random

import httpx
import pytest
import trio
from support.model_wires import Script, answer, failing, llm, whole

from toolnexus.agents import AgentRuntime, agent
from toolnexus.models import _backoff


@pytest.fixture(autouse=True)
def seeded_jitter(monkeypatch):
    monkeypatch.setattr(_backoff, "_jitter", random.Random(0))


# Each limiter is asked at a time, and gives 0 or the seconds until it has room.


def bucket(rate, burst):
    tokens, last = burst, 0

    def wait(now):
        nonlocal tokens, last
        tokens, last = min(burst, tokens + rate * (now - last)), now
        if tokens < 1 - 1e-9:
            return (1 - tokens) / rate
        tokens -= 1
        return 0

    return wait


def window(rate, seconds, sliding):
    times, room = [], round(rate * seconds)

    def wait(now):
        if len(times) >= room:
            opens = times[-room] + seconds if sliding else (math.floor(times[-room] / seconds) + 1) * seconds
            if opens > now + 1e-9:
                return opens - now
        times.append(now)
        return 0

    return wait


def stray(share, seed):
    """Refuses at random whatever the rate, as a provider that is short of capacity does."""
    dice = random.Random(seed)
    return lambda now: float(dice.random() < share)


LIMITERS = {
    "bucket": lambda rate: bucket(rate, rate),
    "small bucket": lambda rate: bucket(rate, max(2, rate / 10)),
    "sliding second": lambda rate: window(rate, 1, sliding=True),
    "fixed second": lambda rate: window(rate, 1, sliding=False),
}
BY_THE_MINUTE = {
    "minute bucket": lambda rate: bucket(rate, 60 * rate),
    "sliding minute": lambda rate: window(rate, 60, sliding=True),
    "fixed minute": lambda rate: window(rate, 60, sliding=False),
}


async def fan_out(limiter, items, concurrency, retry_after, latency=0.2):
    """Runs every item to `done`, and gives the share of requests that were refused."""
    statuses = []

    async def serve(request):
        wait = limiter(trio.current_time())
        statuses.append(429 if wait else 200)
        await trio.sleep(latency)
        if wait:
            return failing(429, **({"retry_after": str(math.ceil(wait))} if retry_after else {}))
        return httpx.Response(200, json=whole("openai", "ok"))

    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(serve)) as client,
        AgentRuntime(llm=llm(), transport=client, max_concurrent_turns=concurrency) as rt,
        rt.map(agent("worker", does="works"), ["go"] * items, concurrency=concurrency) as results,
    ):
        async for _ in results:
            pass
    assert statuses.count(200) == items
    return statuses.count(429) / len(statuses)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(("seed", "retry_after"), [(1, True), slow(2, False), slow(3, True)])
async def test_stray_refusals_do_not_slow_a_fan_out(seed, retry_after, autojump_clock):
    await fan_out(stray(0.1, seed), 1000, 200, retry_after)
    assert trio.current_time() < 30


@pytest.mark.parametrize("kind", LIMITERS)
@pytest.mark.parametrize(("rate", "retry_after"), [(10, True), slow(30, False)])
async def test_a_fan_out_runs_close_to_a_true_limit(kind, rate, retry_after, autojump_clock):
    refused = await fan_out(LIMITERS[kind](rate), 25 * rate, 2 * rate, retry_after, latency=0.05)
    assert 25 / trio.current_time() >= 0.85 and 0 < refused < 0.25


@pytest.mark.parametrize("kind", BY_THE_MINUTE)
@pytest.mark.parametrize("retry_after", [True, slow(False)])
async def test_a_fan_out_loses_no_item_to_a_limit_by_the_minute(kind, retry_after, autojump_clock):
    await fan_out(BY_THE_MINUTE[kind](1), 180, 50, retry_after)
    assert (180 - 60) / trio.current_time() >= 0.85  # the first minute's worth is there from the start


async def test_a_call_that_is_always_refused_gives_up_while_the_others_are_served(autojump_clock):
    script = Script(lambda payload: failing(429) if "huge" in str(payload) else answer("openai", payload, "ok"))
    worker = agent("worker", does="works")
    async with AgentRuntime(llm=llm(), transport=script) as rt:
        await rt.run(worker, "small")
        huge = rt.wake(rt.spawn(rt.root, worker), "huge")
        for _ in range(60):
            await trio.sleep(0.5)
            assert (await rt.run(worker, "small")).text == "ok"
        assert (await rt.wait(huge)).error.status == 429
    assert len(script.requests) == 61 + 1 + 2 + 8
