"""A three-level run with parallel tools and an approval, killed at each of its steps in turn.

`python three_levels.py STORE STRIDE` prints one line of JSON per kill. Each life of a run is a fork of this process,
which saves the imports; this process itself never touches the store.
"""

import gc
import itertools
import json
import os
import signal
import sys
import traceback

import trio

from toolnexus import Answer, define_tool
from toolnexus.agents import agent
from toolnexus.stores import StoreError, open_store

SCRIPTS = {
    "boss": [[("task", {"agent": "manager", "prompt": "handle it"}), ("announce", {})], [("archive", {})]],
    "manager": [[("clerk", {"prompt": "pay Bob"}), ("look_up", {})]],
    "clerk": [[("mail", {}), ("pay", {"amount": 10}), ("log", {})]],
}


def team(note):
    def tool(name, **options):
        async def run(amount: int = 0) -> str:
            note("enter", name)
            await trio.lowlevel.checkpoint()
            note("effect", name, amount)
            return f"{name} done"

        return define_tool(run, name=name, description=name, **options)

    def member(name, *tools, **options):
        return agent(name, does=name, soul=name, uses={"tools": tools}, **options)

    async def generate(request):
        messages = request["messages"]
        name, step = messages[0]["content"], sum(message["role"] == "assistant" for message in messages)
        note("model", name, step, [message["content"] for message in messages if message["role"] == "tool"])
        reply = {"content": f"{name} finished", "usage": {"prompt_tokens": 7, "completion_tokens": 3}}
        if step < len(SCRIPTS[name]):
            reply["tool_calls"] = [{"name": tool, "arguments": arguments} for tool, arguments in SCRIPTS[name][step]]
        return reply

    clerk = member("clerk", tool("mail"), tool("pay", approval=True), tool("log"))
    manager = member("manager", clerk.as_tool(), tool("look_up", idempotent=True))
    return member("boss", tool("announce"), tool("archive"), team=[manager]), generate


class Watched:
    """A store whose every commit is a step, on both of its sides."""

    def __init__(self, store, note):
        self.store, self.note = store, note

    async def open(self, run_id):
        journal = await self.store.open(run_id)
        append = journal.append

        async def watched(records, **rest):
            self.note("commit")
            await append(records, **rest)
            self.note("committed")

        journal.append = watched
        return journal


async def snapshot(store, run_id):
    try:
        handles = (await store.read(run_id)).handles
    except StoreError as error:
        if "no run" not in str(error):
            raise
        handles = ()
    return {
        "ids": [handle.id for handle in handles],
        "turns": {handle.agent: handle.turns for handle in handles},
        "calls": {span.tool: span.status for handle in handles for span in handle.spans if span.tool},
        "results": {h.agent: [m["content"] for m in h.messages if m["role"] == "tool"] for h in handles},
    }


async def live(where, run_id, kill_at, log):
    steps = itertools.count()

    def note(*event):
        print(json.dumps(event), file=log, flush=True)
        if kill_at is not None and (next(steps) == kill_at or event[0] == "result"):
            os.kill(os.getpid(), signal.SIGKILL)

    async with open_store(where) as store:
        if kill_at is None:
            note("before", await snapshot(store, run_id))
        boss, generate = team(note)
        options = {"in_process": generate, "store": Watched(store, note), "run_id": run_id}
        result = await boss.run("go", **options)
        if result.status == "pending":
            note("approve", result.pending.id)
            result = await boss.resume(Answer(result.pending.id, True), **options)
        note("result", result.status, result.text, result.total_tokens)
        if kill_at is None:
            note("after", await snapshot(store, run_id))


def life(*arguments):
    """What a new process noted, and its exit code."""
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            trio.run(live, *arguments, os.fdopen(write, "w"))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(write)
    with os.fdopen(read) as log:
        return [json.loads(line) for line in log], os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main(where, stride):
    open_store(where)
    boss, generate = team(lambda *_: None)
    trio.run(lambda: boss.run("go", in_process=generate))  # these two import what each life would
    gc.freeze()
    for step in itertools.count(0, int(stride)):
        first, killed = life(where, str(step), step)
        second, finished = life(where, str(step), None)
        assert (killed, finished) == (-signal.SIGKILL, 0)
        print(json.dumps([first, second]), flush=True)
        if first[-1][0] == "result":
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
