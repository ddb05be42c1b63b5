"""Does cost grow faster than the work? Three workloads, each at a tenth of its size and at its full size."""

import gc
import json
import statistics
import time

import httpx
import trio

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, Budget, agent

WIDE = 100_000
USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
LLM = {"base_url": "http://127.0.0.1:1/v1", "model": "m"}  # only ever given to a mock transport


@define_tool
async def lookup(key: str) -> str:
    """Look up a key."""
    return f"value of {key}"


async def long_transcript(turns):
    """Each request holds the whole transcript, so the work is the bytes sent."""
    sizes = []

    def reply(request):
        sizes.append(len(request.content))
        message = {"role": "assistant", "content": "done"}
        if len(sizes) < turns:
            function = {"name": "lookup", "arguments": json.dumps({"key": "k" * 100})}
            message = {"role": "assistant", "tool_calls": [{"id": f"c{len(sizes)}", "function": function}]}
        return httpx.Response(200, json={"choices": [{"message": message}], "usage": USAGE})

    worker = agent("worker", does="works", uses={"tools": [lookup]}, budget=Budget(max_turns=turns))
    async with httpx.AsyncClient(transport=httpx.MockTransport(reply)) as http:
        result = await worker.run("go", llm=LLM, transport=http)
    assert (result.status, result.turns) == ("done", turns), result
    return sum(sizes)


async def capped_fan_out(children):
    """The cap leaves room for few reservations, so nearly all children wait in the ledger."""

    async def generate(request):
        await trio.lowlevel.checkpoint()
        if request["model"] == "worker" or request["messages"][-1]["role"] == "tool":
            return {"content": "done", "usage": USAGE}
        call = {"name": "task", "arguments": {"agent": "worker", "prompt": "go"}}
        return {"tool_calls": [call] * children, "usage": USAGE}

    budget = Budget(max_concurrent=WIDE, max_tokens=15 * (children + 3))
    boss = agent("boss", does="delegates", team=[agent("worker", does="works", model="worker")], budget=budget)
    result = await boss.run("go", in_process=generate, max_concurrent_turns=WIDE)
    assert (result.status, result.total_tokens) == ("done", 15 * (children + 2)), result
    return children


async def streams(count):
    chunk = b'data: {"choices": [{"delta": {"content": "word "}}]}\n\n'

    async def body():
        for _ in range(50):
            await trio.lowlevel.checkpoint()
            yield chunk
        yield b"data: [DONE]\n\n"

    def reply(request):
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, content=body())

    heard = done = 0
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(reply)) as http,
        AgentRuntime(llm=LLM, transport=http, max_concurrent_turns=WIDE) as rt,
        rt.events() as events,
    ):
        for _ in range(count):
            rt.wake(rt.spawn(rt.root, agent("talker", does="talks")), "go")
        async for event in events:
            heard += len(event.delta) if event.type == "text" else 0
            done += event.type == "done"
            if done == count:
                break
    assert heard == count * 50 * len("word ")
    return count


def cost(workload, size):
    samples = []
    for _ in range(5):
        gc.collect()
        start = time.process_time()
        work = trio.run(workload, size)
        samples.append(time.process_time() - start)
    return statistics.median(samples), work


if __name__ == "__main__":
    print("| Workload | CPU s, a tenth | CPU s, full | CPU grew | The work grew |\n|---|---|---|---|---|")
    for title, workload, size in [
        ("500 turns (work: bytes sent)", long_transcript, 500),
        ("10,000 children under a token cap", capped_fan_out, 10_000),
        ("1,000 streams with a listener", streams, 1000),
    ]:
        (small, little), (full, much) = cost(workload, size // 10), cost(workload, size)
        print(f"| {title} | {small:.3f} | {full:.3f} | {full / small:.1f}x | {much / little:.1f}x |")
