"""What workers cost and give: `python benchmarks/workers.py TEMPORAL_HOST:PORT POSTGRES_URL [ITEMS]`.

An item is two model calls, answered at once and in process, and one tool call. So the light items show the overhead
alone. The heavy ones compute for 50 ms in their tool, which is the kind of work that more cores can help with.

CPU is that of the caller and the workers, without their start-up. The two servers' is not counted, but on one machine
they take cores from the workers.
"""

import contextlib
import functools
import signal
import subprocess
import sys
import time
import uuid

import trio

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, agent
from toolnexus.integrations.temporal import open_cluster
from toolnexus.stores import PostgresStore
from toolnexus.testing import tool_call

CONCURRENCY = 40
USAGE = {"prompt_tokens": 50, "completion_tokens": 10}


@define_tool
async def compute(ms: int) -> str:
    """Keep a core busy."""
    until = time.thread_time() + ms / 1000
    while time.thread_time() < until:
        pass
    return "computed"


async def model(request):
    last = request["messages"][-1]
    if last["role"] == "tool":
        return {"content": "Done.", "usage": USAGE}
    return {"tool_calls": [tool_call("compute", ms=int(last["content"]))], "usage": USAGE}


worker = agent("worker", does="computes", uses={"tools": [compute]})


async def be_a_worker(address, url, task_queue):
    """Print a line when ready, and after SIGTERM the seconds of CPU since then."""
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with (
            PostgresStore(url) as store,
            open_cluster(address, store=store, task_queue=task_queue) as cluster,
            trio.open_nursery() as nursery,
        ):
            await nursery.start(functools.partial(cluster.serve, worker, in_process=model))
            print("ready", flush=True)
            start = time.process_time()
            await anext(signals)
            print(time.process_time() - start, flush=True)
            nursery.cancel_scope.cancel()


async def drain(job):
    """Seconds on the clock, and of this process's CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    async with job as results:
        async for item in results:
            assert item.result.status == "done", item.result.text
    return time.perf_counter() - wall, time.process_time() - cpu


async def locally(prompts, store=None, run_id=None):
    async with AgentRuntime(in_process=model, store=store, run_id=run_id) as rt:
        return await drain(rt.map(worker, prompts, concurrency=CONCURRENCY))


async def on_workers(prompts, store, name, count, address, url):
    async with contextlib.AsyncExitStack() as stack:
        processes = []
        for _ in range(count):
            command = [sys.executable, __file__, "--worker", address, url, name]
            processes.append(process := await trio.lowlevel.open_process(command, stdout=subprocess.PIPE))
            stack.push_async_callback(process.wait)
            stack.callback(process.terminate)
            assert await process.stdout.receive_some(), "a worker did not start"
        async with open_cluster(address, store=store, task_queue=name) as cluster:
            wall, cpu = await drain(cluster.map(worker, prompts, job=name, concurrency=CONCURRENCY))
        for process in processes:
            process.terminate()
            cpu += float(b"".join([chunk async for chunk in process.stdout]).split()[-1])
    return wall, cpu


async def main(address, url, items="500"):
    prefix, items = f"benchmark-{uuid.uuid4()}-", int(items)
    async with PostgresStore(url) as store:
        for label, ms in ("light", 0), ("heavy", 50):
            prompts, name = [str(ms)] * items, prefix + label
            rows = {
                "local map": await locally(prompts),
                "local map with PostgreSQL": await locally(prompts, store, name),
                "one worker": await on_workers(prompts, store, f"{name}1", 1, address, url),
                "two workers": await on_workers(prompts, store, f"{name}2", 2, address, url),
            }
            print(f"{items} {label} items, against a local map")
            local_wall, local_cpu = rows["local map"]
            for row, (wall, cpu) in rows.items():
                print(
                    f"  {row}: {local_wall / wall:.3f}x the items a second ({items / wall:,.1f}), "
                    f"{cpu / local_cpu:.2f}x the CPU an item ({cpu / items * 1000:.2f} ms)"
                )
            print(f"  two workers against one: {rows['one worker'][0] / rows['two workers'][0]:.2f}x")
        for info in await store.runs():
            if info.run_id.startswith(prefix):
                await store.delete(info.run_id)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--worker", *arguments]:
            trio.run(be_a_worker, *arguments)
        case [_, _] | [_, _, _] as arguments:
            trio.run(main, *arguments)
        case _:
            sys.exit(__doc__)
