"""What workflows cost: `python benchmarks/workflows.py [steps] [replay] [map] [parked]`, by default all four.

`steps` installs DBOS as `run.py` installs its peers. Each store is a new SQLite file with its default durability. CPU
is the process's, threads included. `--scale 0.01` makes everything a hundred times smaller.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio
from run import HERE, interpreter

from toolnexus import Answer
from toolnexus.agents import AgentRuntime, Flow, agent, open_conversations, workflow
from toolnexus.stores import SqliteStore

SAMPLES = 5
DBOS = ["dbos==3.9.0"]
worker = agent("worker", does="answers")


async def model(request):
    return {"content": "ok", "usage": {"prompt_tokens": 50, "completion_tokens": 10}}


async def double(n: int) -> int:
    return 2 * n


@workflow
async def in_turn(flow: Flow, n: int) -> int:
    return sum([await flow.call(double, each) for each in range(n)])


@workflow
async def at_once(flow: Flow, n: int) -> int:
    return sum(await flow.map(lambda flow, each: flow.call(double, each), range(n), concurrency=n))


async def cpu(work):
    gc.collect()
    began = time.process_time()
    await work
    return time.process_time() - began


async def steps(folder, args):
    n, ours, theirs = int(1000 * args.scale), [], []
    for sample in range(SAMPLES):
        async with SqliteStore(f"{folder}/steps{sample}.db") as store:
            await in_turn.run(10, store=store)
            ours.append({each.name: await cpu(each.run(n, store=store)) / n for each in (in_turn, at_once)})
        peer = [interpreter(DBOS), HERE / "peer_dbos.py", str(n)]
        theirs.append(json.loads((await trio.run_process(peer, capture_stdout=True)).stdout))
    for name in ours[0]:
        own, peer = (statistics.median(each[name] for each in samples) * 1e6 for samples in (ours, theirs))
        print(f"a step, {name.replace('_', ' ')}: {own:.0f} µs, DBOS {peer:.0f} µs, {peer / own:.1f}x as much")


async def replay(folder, args):
    @workflow
    async def long(flow: Flow, n: int) -> bool:
        await flow.map(lambda flow, each: flow.call(double, each), range(n // 2), concurrency=200)
        for each in range(0, n // 2, 500):
            await flow.map(lambda flow, each: flow.call(double, -each), range(each, each + 500), concurrency=500)
        return (await flow.ask("Done?")).ok

    async def watch_the_loop():
        nonlocal stall
        while True:
            began = time.perf_counter()
            await trio.sleep(0.005)
            stall = max(stall, time.perf_counter() - began)

    for n in int(10_000 * args.scale), int(100_000 * args.scale):
        async with SqliteStore(f"{folder}/replay{n}.db") as store:
            answer, stall = Answer((await long.run(n, store=store, run_id="r")).pending.id, True), 0
            gc.collect()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch_the_loop)
                began = time.process_time()
                assert (await long.resume(answer, store=store, run_id="r")).output
                took = time.process_time() - began
                nursery.cancel_scope.cancel()
        print(f"replaying {n:,} steps: {took / n * 1e6:.0f} µs each, longest stall {stall:.3f} s")


async def maps(folder, args):
    prompts = [str(n) for n in range(int(10_000 * args.scale))]

    @workflow
    async def fan_out(flow: Flow) -> int:
        return len(await flow.map(worker, prompts))

    async def by_flow(**options):
        assert (await fan_out.run(in_process=model, **options)).output == len(prompts)

    async def by_runtime(**options):
        async with AgentRuntime(in_process=model, **options) as rt, rt.map(worker, prompts) as items:
            assert len([item async for item in items]) == len(prompts)

    async with SqliteStore(f"{folder}/maps.db") as store:
        for label, options in ("no store", {}), ("SQLite", {"store": store}):
            ratios = [await cpu(by_flow(**options)) / await cpu(by_runtime(**options)) for _ in range(SAMPLES)]
            print(f"flow.map over {len(prompts):,} agents, {label}: {statistics.median(ratios):.2f}x rt.map")


async def parked(folder, args):
    @workflow
    async def waits(flow: Flow) -> None:
        await flow.ask("Well?")

    async def park(keys):
        for key in keys:
            assert (await chats.send(str(key), "go")).status == "pending"

    async with SqliteStore(f"{folder}/parked.db") as store, open_conversations(waits, store=store) as chats:
        done = 0
        for n in int(10_000 * args.scale), int(100_000 * args.scale):
            keys, done = iter(range(done, n)), n
            async with trio.open_nursery() as nursery:
                for _ in range(64):
                    nursery.start_soon(park, keys)
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            tasks = trio.lowlevel.current_statistics().tasks_living
            print(f"{n:,} parked workflows: {tasks} tasks in the process, {pages * 4096 >> 20} MiB resident")


def main():
    parts = {"steps": steps, "replay": replay, "map": maps, "parked": parked}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scale", type=float, default=1)
    args = parser.parse_args()
    if len(args.parts) != 1:  # each in a process of its own, so that none inherits another's heap
        for part in args.parts or parts:
            subprocess.run([sys.executable, __file__, part, "--scale", str(args.scale)], check=True)
        return
    with tempfile.TemporaryDirectory() as folder:
        trio.run(parts[args.parts[0]], folder, args)


if __name__ == "__main__":
    main()
