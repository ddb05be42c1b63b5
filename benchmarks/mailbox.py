"""What the mailbox costs: `python benchmarks/mailbox.py [timers] [backlog] [latency]`, by default all three.

The model answers at once and in process. The store is a new SQLite file, or with `--postgres URL` a new schema in that
database. CPU is this process's, threads included. `--scale 0.01` makes everything a hundred times smaller.
"""

import argparse
import contextlib
import gc
import random
import statistics
import tempfile
import time
import uuid
from datetime import UTC, datetime, timedelta

import trio

from toolnexus.agents import agent, open_conversations
from toolnexus.stores import _mail, open_store

AT_ONCE = 64
clerk = agent("clerk", does="answers")


async def model(request):
    return {"content": "It is on its way.", "usage": {"prompt_tokens": 50, "completion_tokens": 10}}


@contextlib.asynccontextmanager
async def new_store(postgres):
    with contextlib.ExitStack() as stack:
        where = f"{stack.enter_context(tempfile.TemporaryDirectory())}/chats.db"
        if postgres:
            import psycopg

            db, schema = stack.enter_context(psycopg.connect(postgres, autocommit=True)), f"b{uuid.uuid4().hex}"
            db.execute(f"CREATE SCHEMA {schema}")
            stack.callback(db.execute, f"DROP SCHEMA {schema} CASCADE")
            where = f"{postgres}{'&' if '?' in postgres else '?'}options=-csearch_path%3D{schema}"
        async with open_store(where) as store:
            yield store


async def for_each(items, call):
    async def work():
        for item in remaining:
            await call(item)

    remaining = iter(items)
    async with trio.open_nursery() as nursery:
        for _ in range(AT_ONCE):
            nursery.start_soon(work)


async def add_timers(store, count):
    """Write the rows directly, which is many times quicker than a million calls."""

    def add(first, db):
        for number in range(first, min(first + 10_000, count)):
            body, due = _mail.Body(prompt="Did it come?", is_message=True), time.time() + random.uniform(1e5, 1e7)
            _mail.put(_mail.Mail(f"customer/{number}", "follow-up", "clerk", "timer", due, False, body), db)

    async with open_conversations(clerk, store=store, work=False):
        for first in range(0, count, 10_000):
            await store._mail_table().write("any", lambda db, first=first: add(first, db))


async def timers(options):
    few, many = 1000, max(int(1_000_000 * options.scale), 1000)
    idle, submit = ([], []), ([], [])
    async with new_store(options.postgres) as small, new_store(options.postgres) as large:
        await add_timers(small, few)
        await add_timers(large, many)
        for round in range(5):
            for place, store in enumerate([small, large]):
                async with open_conversations(clerk, in_process=model, store=store) as chats:
                    await trio.sleep(0.5)
                    start = time.process_time()
                    await trio.sleep(4)
                    idle[place].append((time.process_time() - start) / 4)
                    start = time.process_time()
                    for number in range(100):
                        await chats.submit(f"new/{round}/{number}", "Later.", at=timedelta(days=30))
                    submit[place].append((time.process_time() - start) / 100)
    for name, used, unit, factor in ("Idle CPU", idle, "% of a core", 100), ("A submit", submit, " ms", 1000):
        low, high = (statistics.median(each) * factor for each in used)
        print(f"{name} with {many:,} timers: {high / low:.2f}x that with {few:,} ({high:.2f}{unit} / {low:.2f}{unit})")


def resident_mb():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024


async def backlog(options):
    count = max(int(10_000 * options.scale), 500)
    answered, memory, waits = 0, [], {"send": [], "submit": []}

    async def counting(request):
        nonlocal answered
        answered += request["messages"][-1]["content"] == "Due."
        if answered % (count // 10) == 0:
            memory.append(resident_mb())
        return await model(request)

    async def sent():
        async with (
            new_store(options.postgres) as store,
            open_conversations(clerk, in_process=model, store=store) as chats,
        ):
            gc.collect()
            start = time.process_time()
            await for_each(range(count), lambda number: chats.send(f"key/{number}", "Due.", message_id="1"))
            return time.process_time() - start

    async def submitted(meanwhile):
        nonlocal answered
        answered = 0
        memory.clear()
        async with new_store(options.postgres) as store:
            async with open_conversations(clerk, store=store, work=False) as front:
                await for_each(range(count), lambda number: front.submit(f"key/{number}", "Due.", message_id="1"))
            gc.collect()
            start = time.process_time()
            async with open_conversations(clerk, in_process=counting, store=store) as chats:
                while answered < count:
                    await meanwhile(chats)
            return time.process_time() - start

    async def nothing(chats):
        await trio.sleep(0.02)

    async def other_keys(chats):
        await trio.sleep(0.1)
        start = time.monotonic()
        await chats.send(uuid.uuid4().hex, "Hello.")
        waits["send"].append(time.monotonic() - start)
        start = time.monotonic()
        async with chats.attach(key := uuid.uuid4().hex, await chats.submit(key, "Hello.")) as events:
            _ = [event async for event in events]
        waits["submit"].append(time.monotonic() - start)

    pairs = [(await submitted(nothing), await sent()) for _ in range(3)]
    ratio = statistics.median(mail / send for mail, send in pairs)
    times = " / ".join(f"{statistics.median(each) / count * 1000:.2f}" for each in zip(*pairs, strict=True))
    print(f"{count:,} messages due at once: {ratio:.2f}x the CPU of the same send calls ({times} ms each)")
    print(
        f"  Memory at the end: {memory[-1] / memory[1]:.2f}x that after a fifth ({memory[-1]:.0f} / {memory[1]:.0f} MB)"
    )
    await submitted(other_keys)
    for name, each in waits.items():
        print(
            f"  Meanwhile a {name} to another key takes {statistics.median(each):.2f} s, and at most {max(each):.2f} s"
        )


async def latency(options):
    """One replica sets the timers, and another has to find them."""
    count, late = max(int(1000 * options.scale), 50), []

    async def noting(request):
        late.append(time.time() - float(request["messages"][-1]["content"]))
        return await model(request)

    async with (
        new_store(options.postgres) as store,
        open_conversations(clerk, store=store, work=False) as front,
        open_conversations(clerk, in_process=noting, store=store),
    ):
        for number in range(count):
            at = datetime.now(UTC) + timedelta(seconds=random.uniform(0, 2))
            await front.submit(f"key/{number}", str(at.timestamp()), at=at)
            await trio.sleep(0.02)
        while len(late) < count:  # noqa: ASYNC110
            await trio.sleep(0.1)
    median, worst = statistics.median(late), statistics.quantiles(late, n=100, method="inclusive")[98]
    print(f"A timer reaches the model {median * 1000:.0f} ms late, and {worst * 1000:.0f} ms at the 99th percentile")


if __name__ == "__main__":
    parts = {"timers": timers, "backlog": backlog, "latency": latency}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--postgres", metavar="URL")
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    for name in options.parts or parts:
        trio.run(parts[name], options)
