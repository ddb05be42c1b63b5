"""What one replica of a busy service costs: `python benchmarks/replica.py POSTGRES_URL [ACTIVE]`, on Linux.

ACTIVE conversations (default 1,000) have a message under way at every moment. A message is two model calls of 5 s on
average and one tool call. It goes to a conversation that has five earlier messages and is not in memory. The model is
in process, so HTTP is not counted. The server must be on this machine and have no other work, since its CPU and its
commits are counted whole.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import time
from mailbox import for_each, new_store
from pathlib import Path

import psycopg
import trio
from conversations import resident_mb

from toolnexus import define_tool
from toolnexus.agents import agent, open_conversations

EARLIER = 5
MODEL_SECONDS = 5
SECONDS = 15  # that are measured, after as many in which the load settles


@define_tool
async def track(order: str) -> str:
    """Find an order."""
    return f"Order {order} has left the warehouse. " * 10


clerk = agent("clerk", does="answers", uses={"tools": [track]})


def model(seconds):
    async def answer(request):
        await trio.sleep(random.uniform(0, 2 * seconds))
        usage = {"prompt_tokens": 500, "completion_tokens": 50}
        if request["messages"][-1]["role"] == "user":
            return {"tool_calls": [{"name": "track", "arguments": {"order": "4711"}}], "usage": usage}
        return {"content": "It is on its way, and should be with you by Friday. " * 8, "usage": usage}

    return answer


async def send(chats, key, message_id):
    assert (await chats.send(key, "Where is my order?", message_id=message_id)).status == "done"


async def submit(chats, key, message_id):
    await chats.submit(key, "Where is my order?", message_id=message_id)


def so_far(db):
    used = collections.Counter(replica=time.process_time())
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, fields = path.read_text().partition(" (")[2].rpartition(") ")
            if name == "postgres":  # with its children that have ended
                used["server"] += sum(map(int, fields.split()[11:15])) / os.sysconf("SC_CLK_TCK")
    sql = "SELECT txid_snapshot_xmax(txid_current_snapshot()), pg_database_size(current_database())"
    used["commits"], used["bytes"] = db.execute(sql).fetchone()
    return used


async def measure(store, db, call, keys, active):
    ended, done, idle = collections.defaultdict(trio.Event), 0, resident_mb()

    async def on_result(key, message_id, result):
        assert result.status == "done"
        ended[key].set()

    async def client():
        nonlocal done
        await trio.sleep(random.uniform(0, MODEL_SECONDS))
        for key in line:
            await call(chats, key, f"{call.__name__} {random.random()}")
            if call is submit:
                await ended[key].wait()
                del ended[key]
            done += 1
            if is_over:
                break

    line, is_over = itertools.cycle(keys), False
    options = {"in_process": model(MODEL_SECONDS), "max_concurrent_turns": active, "on_result": on_result}
    async with open_conversations(clerk, store=store, max_loaded=0, **options) as chats, trio.open_nursery() as clients:
        for _ in range(active):
            clients.start_soon(client)
        await trio.sleep(SECONDS)
        before, done = so_far(db), 0
        await trio.sleep(SECONDS)
        used, count, is_over = so_far(db) - before, done, True
        sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'replica'"
        print(
            f"{call.__name__}: {count / SECONDS:.0f} messages a second, {db.execute(sql).fetchone()[0]} connections, "
            f"{resident_mb() - idle:.0f} MiB more memory. For each message: {used['replica'] / count * 1e3:.1f} ms of "
            f"the replica's CPU, {used['server'] / count * 1e3:.1f} ms of the server's, "
            f"{used['commits'] / count:.1f} commits, {used['bytes'] / count / 1024:.1f} KiB"
        )


async def main(url, active):
    async def begin(key):
        for number in range(EARLIER):
            await send(chats, key, str(number))

    keys = [str(number) for number in range(3 * active)]
    with psycopg.connect(url, autocommit=True) as db:
        async with new_store(f"{url}{'&' if '?' in url else '?'}application_name=replica") as store:
            async with open_conversations(clerk, store=store, in_process=model(0), max_loaded=100) as chats:
                await for_each(keys, begin)
            for call in send, submit:
                await measure(store, db, call, keys, active)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("active", type=int, nargs="?", default=1000)
    arguments = parser.parse_args()
    trio.run(main, arguments.url, arguments.active)
