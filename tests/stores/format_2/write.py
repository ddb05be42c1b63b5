"""Wrote the frozen stores of format 2. It is kept to show what they hold: never write them again with newer code.

    git worktree add ../released 830db01
    PYTHONPATH=../released/src python tests/stores/format_2/write.py postgresql://URL-OF-AN-EMPTY-DATABASE

Each run is written by a process of its own, so that it can be killed for real.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import trio
from shop import ICON, ITEMS, PHOTO, POLICY, Shop, described

from toolnexus import Answer, compactor
from toolnexus.agents import AgentRuntime, Allowance, Budget, InboxItem, open_conversations
from toolnexus.stores import open_store

HERE = Path(__file__).parent
YES, NO, EDIT = object(), object(), object()  # answers to the oldest open request

# By key: the user's messages and answers, then the step at which the last of them is cut, if any.
CONVERSATIONS = {
    "chat/long": ([f"look {n}" for n in range(14)], None),
    "chat/compacted": ([f"say {n} {'blå ' * 20}" for n in range(8)], None),
    "chat/media": ([["Is this mine?", PHOTO, ICON, POLICY], "photo", "say thanks"], None),
    "chat/settled": (["pay 1", YES, "pay 2", NO, "pay 3", EDIT, "pay 5", "say later", YES, "start look 6"], None),
    "chat/open": (["say hello", "pay 40 and look 1"], None),
    "chat/answered": (["pay 40", YES], "check pay"),
    "chat/child-open": (["delegate pass pay 40"], None),
    "chat/child-answered": (["delegate pass pay 40", YES], "check pay"),
    "chat/deferred-open": (["pay 40", *(f"look {n}" for n in range(8))], None),
    "chat/deferred-answered": (["pay 40", "say later", YES], "check pay"),
    "chat/deferred-paid": (["pay 40", "say later", YES], "clerk reads"),
    "chat/deferred-child-open": (["delegate pay 40", *(f"look {n}" for n in range(8))], None),
    "chat/deferred-child-answered": (["delegate pay 40", "say later", YES], "check pay"),
    "chat/background-open": (["start pay 40 and start look 1"], None),
    "chat/background-answered": (["start pay 40", YES], "check pay"),
    "chat/background-deferred-open": (["start pay 40", "say later"], None),
    "chat/background-deferred-answered": (["start pay 40", "say later", YES], "check pay"),
    "chat/background-cut": (["start look 1"], "look 1"),
    "chat/cut-in-model": (["say hello", "mail 1"], "clerk reads mailed 1"),
    "chat/cut-in-idempotent-tool": (["say hello", "look 1"], "look 1"),
    "chat/cut-in-tool": (["say hello", "mail 1"], "mail 1"),
    "chat/cut-in-child": (["delegate pass look 1"], "look 1"),
}
RUNS = {
    "run/done": (["delegate pass mail 1"], None),
    "run/open": (["delegate pay 40"], None),
    "run/answered": (["delegate pay 40", YES], "check pay"),
    "run/background-open": (["start pay 40"], None),
    "run/cut-in-child": (["delegate pass mail 1"], "junior reads mailed 1"),
    "run/allowance": (["pay 40"], None),
}


class Killer:
    def __init__(self):
        self.step, self.reached = None, trio.Event()

    async def __call__(self, name):
        if self.step and name.startswith(self.step):
            self.reached.set()
            await trio.sleep(0.5)  # the other agents get as far as they can
            os.kill(os.getpid(), signal.SIGKILL)


async def answer(store, run_id, how):
    request = next(each.request for each in await store.pending() if each.run_id == run_id)
    return Answer(request.id, True, args={"amount": 4}) if how is EDIT else Answer(request.id, how is YES)


async def conversation(store, key):
    steps, kill_at = CONVERSATIONS[key]
    shop = Shop(killer := Killer())
    hooks = {"hooks": {"before_llm": compactor(max_tokens=300)}} if key == "chat/compacted" else {}
    allowances = [Allowance("acme", max_cost_usd=100)] if key == "chat/long" else []
    options = {"store": store, "shutdown_ms": 0, **shop.options, **hooks}

    async def talk(chats):
        for number, step in enumerate(steps, 1):
            killer.step = kill_at if number == len(steps) else None
            if step in (YES, NO, EDIT):
                await chats.resume(key, await answer(store, key, step))
            else:
                await chats.send(key, step, message_id=f"m{number}", allowances=allowances)
        killer.reached.set()

    # A conversation stores a yes with the start of its tool. Only a shutdown in between stores it alone.
    async with trio.open_nursery() as nursery, open_conversations(shop.clerk, **options) as chats:
        nursery.start_soon(talk, chats)
        if kill_at not in (None, "check pay"):
            await trio.sleep_forever()
        await killer.reached.wait()


async def run(store, run_id):
    (prompt, *answers), kill_at = RUNS[run_id]
    shop = Shop(killer := Killer())
    options = {"store": store, "run_id": run_id, **shop.options}
    if run_id == "run/allowance":
        options["allowances"] = [Allowance("small", max_cost_usd=5)]
    killer.step = None if answers else kill_at
    await shop.clerk.run(prompt, **options)
    killer.step = kill_at
    for how in answers:
        await shop.clerk.resume(await answer(store, run_id, how), **options)


async def job(store, run_id):
    """Killed with two items finished, two parked, one failed, one in a tool and two not begun."""
    shop = Shop(killer := Killer(), is_broken=True)
    killer.step = "look 13"
    key = {"key": lambda prompt: prompt} if run_id == "map/keyed" else {}
    async with (
        AgentRuntime(registry=shop.clerk.registry(), store=store, run_id=run_id, **shop.options) as rt,
        rt.map(shop.clerk, ITEMS, job="orders", concurrency=1, budget=Budget(max_turns=9), **key) as results,
    ):
        async for _ in results:
            pass


async def runtime(store, run_id):
    """One handle has unread mail, one was closed, and one has a yes that it has not acted on."""
    shop = Shop(killer := Killer())
    async with AgentRuntime(registry=shop.clerk.registry(), store=store, run_id=run_id, **shop.options) as rt:
        reader, closed, payer = (rt.spawn(rt.root, "clerk") for _ in range(3))
        for handle, prompt in (reader, "say hello"), (closed, "mail 1"), (payer, "pay 40"):
            result = await rt.wait(rt.wake(handle, prompt))
        rt.post(reader, InboxItem(text="Parcel 9 is late.", from_="carrier"))
        await rt.close(closed)
        killer.step = "check pay"
        rt.answer(Answer(result.pending.id, True))
        await rt.flush()
        await trio.sleep_forever()


WRITERS = {
    **dict.fromkeys(CONVERSATIONS, conversation),
    **dict.fromkeys(RUNS, run),
    "map/indexed": job,
    "map/keyed": job,
    "runtime": runtime,
}


async def write_one(where, run_id):
    async with open_store(where) as store:
        await WRITERS[run_id](store, run_id)


async def describe_all(where):
    async with open_store(where) as store:
        return {run_id: described(await store.read(run_id)) for run_id in WRITERS}


def main(url):
    path = Path(tempfile.mkdtemp(), "runs.db")
    for where in str(path), url:
        for run_id in WRITERS:
            writer = multiprocessing.get_context("fork").Process(target=trio.run, args=(write_one, where, run_id))
            writer.start()
            writer.join()
            assert writer.exitcode in (0, -signal.SIGKILL), run_id
    runs = trio.run(describe_all, str(path))
    assert runs == trio.run(describe_all, url)
    lines = (f"{json.dumps(id)}: {json.dumps(run)}" for id, run in runs.items())
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with (
        contextlib.closing(sqlite3.connect(path)) as db,
        contextlib.closing(sqlite3.connect(HERE / "store.sqlite")) as to,
    ):
        db.backup(to)
    subprocess.run(["pg_dump", "--inserts", "--no-owner", "--compress=9", "-f", HERE / "store.sql.gz", url], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
