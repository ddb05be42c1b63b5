"""Whether memory, tasks and sockets stay flat: `python benchmarks/flat_memory.py [COUNT]`, on Linux.

Each figure is the peak during the last fifth of the work against the peak during the second fifth, by which time
caches and the list of closed handles are full. Flat is 1.00x.

The map's model is in process. The requests go over HTTP to an endpoint in this process, whose tasks and sockets count
too; every third is cancelled while the endpoint holds its call.
"""

import os
import sys
from pathlib import Path

import trio

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, Budget, agent
from toolnexus.testing import open_endpoint, tool_call

CONCURRENCY = 200
USAGE = {"prompt_tokens": 50, "completion_tokens": 10}


@define_tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    await trio.lowlevel.checkpoint()
    return a + b


worker = agent("worker", does="adds", uses={"tools": [add]})


class Gauge:
    def __init__(self, count):
        self.count, self.done, self.samples = count, 0, []

    def tick(self):
        self.done += 1
        if self.done % (self.count // 200) == 0:
            self.samples.append(
                {
                    "resident KiB": int(Path("/proc/self/statm").read_text().split()[1])
                    * os.sysconf("SC_PAGESIZE")
                    // 1024,
                    "Python's blocks": sys.getallocatedblocks(),
                    "tasks": trio.lowlevel.current_statistics().tasks_living,
                    "sockets and files": len(os.listdir("/proc/self/fd")),
                }
            )

    def report(self, title):
        assert self.done == self.count
        print(title)
        fifth = len(self.samples) // 5
        for name in self.samples[0]:
            values = [sample[name] for sample in self.samples]
            early, late = max(values[fifth : 2 * fifth]), max(values[-fifth:])
            print(f"  {name}: {late / early:.2f}x ({late:,} / {early:,})")


async def fan_out(count):
    async def model(request):
        if request["messages"][-1]["role"] == "tool":
            return {"content": "The sum is 3.", "usage": USAGE}
        return {"tool_calls": [tool_call("add", a=1, b=2)], "usage": USAGE}

    gauge, prompts = Gauge(count), (f"Add, for item {n}." for n in range(count))
    async with (
        AgentRuntime(in_process=model, max_concurrent_turns=CONCURRENCY) as rt,
        rt.map(worker, prompts, concurrency=CONCURRENCY, budget=Budget(max_tokens=10**12)) as results,
    ):
        async for item in results:
            assert item.result.status == "done"
            gauge.tick()
    gauge.report(f"{count:,} map items at concurrency {CONCURRENCY}")


async def requests(count):
    gauge, numbers, to_cancel = Gauge(count), iter(range(count)), {}

    async def model(request):
        if scope := to_cancel.pop(request["messages"][-1]["content"], None):
            scope.cancel()
            await trio.sleep_forever()
        return {"content": "Hello.", "usage": USAGE}

    async def client(rt):
        for n in numbers:
            with trio.CancelScope() as scope:
                if n % 3 == 0:
                    to_cancel[str(n)] = scope
                result = await rt.run(worker, str(n), deps=bytearray(1000))
                assert result.status == "done", result.text
            assert scope.cancelled_caught == (n % 3 == 0)
            gauge.tick()

    async with open_endpoint(model) as endpoint:
        async with AgentRuntime(llm=endpoint.llm) as rt, trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(client, rt)
        with trio.fail_after(10):
            await endpoint.wait_until_disconnected()
    gauge.report(f"{count:,} requests, 50 at a time, a third of them cancelled")


if __name__ == "__main__":
    count = max(int(sys.argv[1]), 200) if sys.argv[1:] else 100_000
    trio.run(fan_out, count)
    trio.run(requests, count)
