"""Prompt caching, against a mock that bills by Anthropic's rules."""

import hashlib
import json

import httpx
import pytest
import trio
from support.model_wires import SSE, STYLES, Pieces, Script, answer, events, failing, llm, sse, whole
from support.official_types import check

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, agent

PRICE = {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75}


@define_tool
async def look(page: int = 0) -> str:
    """Read a page."""
    return f"Page {page}. " + "word " * 100


READER = agent("reader", does="reads", soul="Be exact. " * 4000, uses={"tools": [look]})  # 10,000 tokens


class Claude(httpx.AsyncClient):
    """The prefix runs tools, system, messages. A mark writes it up to there, if that is 1,024 tokens or more, and
    looks back 20 blocks for an entry to read. An entry can be read once the reply that wrote it has begun."""

    def __init__(self, steps=0, calls_per_step=1):
        super().__init__(transport=httpx.MockTransport(self.serve))
        self.steps, self.calls_per_step = steps, calls_per_step
        self.entries, self.bills, self.times = set(), [], []

    async def serve(self, request):
        payload = json.loads(request.content)
        system = payload["system"]
        blocks = [*payload["tools"], *([{"type": "text", "text": system}] if isinstance(system, str) else system)]
        blocks += [block for message in payload["messages"] for block in message["content"]]
        marks = [at for at, block in enumerate(blocks) if block.pop("cache_control", None)]
        assert len(marks) <= 4
        prefixes, digest, tokens = [], hashlib.sha256(), 0
        for block in blocks:
            digest.update(text := json.dumps(block).encode())
            prefixes.append((tokens := tokens + len(text) // 4, digest.digest()))
        in_sight = [prefix for at in marks for prefix in prefixes[max(0, at - 19) : at + 1]]
        read = max((size for size, key in in_sight if key in self.entries), default=0)
        cached = [prefixes[at] for at in marks if prefixes[at][0] >= 1024]
        written = max(0, cached[-1][0] - read) if cached else 0
        usage = {"input_tokens": tokens - read - written, "output_tokens": 50}
        usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        self.bills.append((read, written))
        self.times.append(trio.current_time())
        await trio.sleep(1)
        self.entries.update(key for _, key in cached)
        step = len(payload["messages"]) // 2
        calls = [(f"c{step}_{n}", "look", {"page": step}) for n in range(self.calls_per_step * (step < self.steps))]
        if payload.get("stream"):
            stream = events("anthropic", "ok", calls)
            return httpx.Response(200, headers=SSE, stream=Pieces(sse(stream[0]), 60, sse(*stream[1:])))
        return httpx.Response(200, json=whole("anthropic", "ok", calls) | {"usage": usage})


async def test_a_tool_loop_of_20_steps_costs_under_a_third(autojump_clock):
    costs = {}
    for cache in True, False:
        claude = Claude(steps=19)
        result = await READER.run("go", llm=llm("anthropic", price=PRICE, cache=cache), transport=claude)
        assert (result.text, len(claude.bills)) == ("ok", 20)
        assert result.usage.cache_read_tokens == sum(read for read, _ in claude.bills)
        costs[cache] = result.cost_usd
    assert costs[False] >= 3 * costs[True] and set(claude.bills) == {(0, 0)}


@pytest.mark.parametrize("calls_per_step", [1, 9, 10, 11, 30])
async def test_each_step_reads_all_that_the_one_before_sent(calls_per_step, autojump_clock):
    claude = Claude(4, calls_per_step)
    await READER.run("go", llm=llm("anthropic"), transport=claude)
    assert [read for read, _ in claude.bills[1:]] == [sum(bill) for bill in claude.bills[:-1]]


@pytest.mark.parametrize("listening", [False, True])
async def test_in_a_fan_out_one_sibling_writes_and_the_rest_then_read_together(listening, autojump_clock):
    claude = Claude()
    async with AgentRuntime(llm=llm("anthropic"), transport=claude) as rt:
        tickets = [rt.wake(rt.spawn(rt.root, READER), f"item {n}") for n in range(5)]
        if listening:  # so replies are streamed, and the siblings need not wait for the end of the first
            async with rt.events():
                await rt.wait(tickets[-1])
        assert [(await rt.wait(ticket)).text for ticket in tickets] == ["ok"] * 5
    assert claude.times == [0, 1, 1, 1, 1]
    assert [read > 10_000 for read, _ in claude.bills] == [False, True, True, True, True]


async def test_if_the_writer_is_interrupted_another_sibling_takes_over(autojump_clock):
    claude = Claude()
    async with AgentRuntime(llm=llm("anthropic"), transport=claude) as rt:
        rt.wake(writer := rt.spawn(rt.root, READER), "first")
        await trio.sleep(0.25)
        tickets = [rt.wake(rt.spawn(rt.root, READER), "go") for _ in range(3)]
        await trio.sleep(0.25)
        rt.interrupt(writer)
        assert [(await rt.wait(ticket)).text for ticket in tickets] == ["ok"] * 3
    assert claude.times == [0, 0.5, 1.5, 1.5]


@pytest.mark.parametrize(
    ("soul", "cache"), [("Too short to cache.", True), ("Be exact. " * 4000, False)], ids=["short", "off"]
)
async def test_siblings_do_not_wait_if_there_is_nothing_to_cache(soul, cache, autojump_clock):
    claude, reader = Claude(), agent("reader", does="reads", soul=soul, uses={"tools": [look]})
    async with AgentRuntime(llm=llm("anthropic", cache=cache), transport=claude) as rt:
        for ticket in [rt.wake(rt.spawn(rt.root, reader), "go") for _ in range(3)]:
            await rt.wait(ticket)
    assert claude.times == [0, 0, 0]


def marks(script):
    return [request.content.count(b"cache_control") for request in script.requests]


@pytest.mark.parametrize("style", STYLES)
async def test_marks_go_to_anthropic_only_and_fit_its_types(style):
    script = Script(whole(style, calls=[("a", "look", {})]), whole(style, "ok"))
    await READER.run("go", llm=llm(style), transport=script)
    assert marks(script) == [3 * (style == "anthropic")] * 2
    for payload in script.payloads:
        check(style, payload)


@pytest.mark.parametrize(("model", "count"), [("anthropic/claude-sonnet-5", 2), ("openai/gpt-5", 0)])
async def test_claude_gets_marks_through_openrouter(model, count):
    script = Script(whole("openai", "ok"))
    await READER.run("go", llm=llm(base_url="https://openrouter.ai/api/v1", model=model, price=PRICE), transport=script)
    assert marks(script) == [count]


async def test_a_lone_question_has_no_marks_and_a_second_one_has():
    script = Script(whole("anthropic", "ok"))
    async with AgentRuntime(llm=llm("anthropic"), transport=script) as rt:
        handle = rt.spawn(rt.root, agent("talker", does="talks", soul="Be brief."))
        for _ in range(2):
            await rt.wait(rt.wake(handle, "go"))
    assert marks(script) == [0, 2]


async def test_a_mark_of_the_users_own_is_the_only_one():
    script = Script(whole("anthropic", "ok"))
    params = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    await READER.run("go", llm=llm("anthropic", request_params=params), transport=script)
    assert marks(script) == [1]


@pytest.mark.parametrize(
    "refusal",
    [
        (400, "system.0.cache_control: Extra inputs are not permitted"),
        (400, "You invoked an unsupported model or your request did not allow prompt caching."),
        (422, "body.system: Input should be a valid string"),
    ],
)
async def test_an_endpoint_that_refuses_marks_is_asked_again_without_and_gets_no_more(refusal):
    script = Script(lambda sent: failing(*refusal) if "cache_control" in str(sent) else answer("anthropic", sent, "ok"))
    async with AgentRuntime(llm=llm("anthropic", retries=0), transport=script) as rt:
        assert [(await rt.run(READER, "go")).text for _ in range(2)] == ["ok"] * 2
    assert marks(script) == [3, 0, 0]
