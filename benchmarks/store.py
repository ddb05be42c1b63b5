"""What a store costs: `python benchmarks/store.py [POSTGRES_URL] [--peers]`.

The model answers at once and in process, so the baseline is the runtime alone, the least that a store could be
compared with. CPU is this process's, threads included, and the best of several rounds. A server's is not counted.
`--peers` adds stored runs one after another, beside other libraries, which it installs as `run.py` does.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time
import uuid

import trio
from run import ENV, HERE, SUBJECTS, interpreter

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, agent
from toolnexus.stores import open_store

AGENTS = 200
TOOL_CALLS = 3
PEERS = {
    "openai-agents": SUBJECTS["openai-agents"][2],
    "langgraph": [*SUBJECTS["langgraph"][2], "langgraph-checkpoint-sqlite==3.2.0"],
}


@define_tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def model(request):
    usage = {"prompt_tokens": 50, "completion_tokens": 10}
    if sum(message["role"] == "tool" for message in request["messages"]) < TOOL_CALLS:
        return {"tool_calls": [{"name": "add", "arguments": '{"a": 1, "b": 2}'}], "usage": usage}
    return {"content": "The sum is 3.", "usage": usage}


worker = agent("worker", does="adds", uses={"tools": [add]})
OPTIONS = {"registry": worker.registry(), "in_process": model, "max_concurrent_turns": AGENTS}


async def one_run(store, run_id, agents=AGENTS):
    async with AgentRuntime(**OPTIONS, store=store, run_id=run_id) as rt:
        results = await rt.wait_all([rt.wake(rt.spawn(rt.root, "worker"), "Add.") for _ in range(agents)])
    assert all(result.status == "done" for result in results)


async def separate_runs(store, run_id):
    async def run(n):
        assert (await worker.run("Add.", in_process=model, store=store, run_id=f"{run_id}.{n}")).status == "done"

    async with trio.open_nursery() as nursery:
        for n in range(AGENTS):
            nursery.start_soon(run, n)


async def restore(store, run_id):
    async with AgentRuntime(**OPTIONS, store=store, run_id=run_id) as rt:
        assert rt.get("root/worker.1").last_result.status == "done"


async def cpu(work, *args):
    start = time.process_time()
    await work(*args)
    return time.process_time() - start


async def measure(store, prefix):
    for work, label in (one_run, f"{AGENTS} agents in one run"), (separate_runs, f"{AGENTS} separate runs at once"):
        rounds = [[await cpu(work, each, f"{prefix}{label}{n}") for each in (None, store)] for n in range(7)]
        bare, stored = map(min, zip(*rounds, strict=True))
        print(f"  {label}: {stored / bare:.2f}x the CPU without a store ({stored * 1e3:.0f} / {bare * 1e3:.0f} ms)")

    smallest = None
    for agents in 50, 500, 5000:
        await one_run(store, run_id := f"{prefix}{agents}", agents)
        async with contextlib.aclosing(await store.open(run_id)) as journal:
            records = len(await journal.read())
        each = min([await cpu(restore, store, run_id) for _ in range(3)]) / records
        smallest = smallest or each
        print(f"  restoring {records:,} records: {each / smallest:.2f}x the CPU per record ({each * 1e6:.1f} µs)")


def beside_peers(keys, messages_each, ours=("toolnexus",)):
    """Each sample is a new process, and the subjects take turns."""
    samples = {name: [] for name in (*ours, "floor", *PEERS)}
    for _ in range(15):
        for name, found in samples.items():
            command = [interpreter(PEERS.get(name)), "stored.py", name, str(keys), str(messages_each)]
            found.append(float(subprocess.check_output(command, cwd=HERE, env=ENV)))
    medians = {name: statistics.median(found) for name, found in samples.items()}
    for name, median in medians.items():
        print(f"  {name}: {median / medians['toolnexus']:.2f}x the CPU of toolnexus ({median * 1e3:.2f} ms)")


async def main(urls):
    with tempfile.TemporaryDirectory() as folder:
        for where in f"{folder}/runs.db", *urls:
            prefix = f"benchmark-{uuid.uuid4()}-"
            async with open_store(where) as store:
                print(type(store).__name__)
                await measure(store, prefix)
                await store.prune(prefix=prefix)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="*")
    parser.add_argument("--peers", action="store_true")
    arguments = parser.parse_args()
    trio.run(main, arguments.urls)
    if arguments.peers:
        print("Stored runs one after another, each with one tool call")
        beside_peers(100, 1, ours=("toolnexus", "toolnexus, not kept open"))
