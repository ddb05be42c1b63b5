"""What a script over many agents costs, beside `rt.map` and pydantic-ai-harness: `python benchmarks/scripts.py`.

CPU is the process's, with its threads and its interpreter's process. A script needs a cap on tokens, so `rt.map` has
the same. Subjects take turns, and each figure is the median of three. The peer gets an environment as in run.py.
"""

import gc
import json
import os
import statistics
import subprocess
from pathlib import Path

import trio
from run import interpreter

from toolnexus.agents import AgentRuntime, Budget, agent
from toolnexus.testing import tool_call

SAMPLES = 3
PEER = ["pydantic-ai-harness[dynamic-workflow]==0.81.0"]
PEER_AGENTS = 490  # more can meet Monty's default limit of 1,000 suspensions, which the peer offers no way to raise
BUDGET = Budget(max_tokens=10**9)
USAGE = {"prompt_tokens": 50, "completion_tokens": 10}

worker = agent("worker", does="answers")
lead = agent("lead", does="leads", model="lead", team=[worker], scripts=True)
sizes = {}


async def model(request):
    if request["model"] != "lead":
        return {"content": "A paragraph. " * 50, "usage": USAGE}
    last = request["messages"][-1]
    if last["role"] == "tool":
        sizes["context"] = len(json.dumps([request["messages"][1:], request["tools"][-1]]))
        return {"content": last["content"], "usage": USAGE}
    code = f"import asyncio\nlen(await asyncio.gather(*[worker(str(n)) for n in range({last['content']})]))"
    return {"tool_calls": [{"id": "call", **tool_call("run_script", code=code)}], "usage": USAGE}


async def by_script(count):
    assert (await lead.run(str(count), in_process=model, budget=BUDGET)).text == str(count)


async def by_map(count, budget=BUDGET):
    async with AgentRuntime(in_process=model, budget=budget) as rt, rt.map(worker, map(str, range(count))) as items:
        assert len([item async for item in items if item.result.status == "done"]) == count


def cpu(work, count):
    """That of this process, and that of its children."""
    gc.collect()
    began = os.times()
    trio.run(work, count)
    now = os.times()
    return sum(now[:2]) - sum(began[:2]), sum(now[2:4]) - sum(began[2:4])


def main():
    cpu(by_script, 10), cpu(by_map, 10)
    pairs = [(cpu(by_script, 10_000), sum(cpu(by_map, 10_000))) for _ in range(SAMPLES)]
    whole = statistics.median(sum(script) / mapped for script, mapped in pairs)
    own = statistics.median(script[0] / mapped for script, mapped in pairs)
    print(f"10,000 agents: {whole:.2f}x the CPU of rt.map, or {own:.2f}x without the interpreter's process")
    uncapped = statistics.median(sum(cpu(lambda count: by_map(count, None), 10_000)) for _ in range(SAMPLES))
    print(f"and {statistics.median(sum(script) for script, _ in pairs) / uncapped:.2f}x that of an rt.map with no cap")
    print(f"the tool, the script and its result add {sizes['context']:,} characters to the lead's context")

    command = [interpreter(PEER), Path(__file__).parent / "compare/peer_harness.py", str(PEER_AGENTS)]
    pairs = [(sum(cpu(by_script, PEER_AGENTS)), float(subprocess.check_output(command))) for _ in range(SAMPLES)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{PEER_AGENTS} agents: {ours:.2f} s of CPU, and DynamicWorkflow {theirs:.2f} s, {theirs / ours:.1f}x as much"
    )


if __name__ == "__main__":
    main()
