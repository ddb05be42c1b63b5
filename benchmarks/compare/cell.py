"""Measure one cell in this process and print it as JSON: cell.py MODULE[:VARIANT] WORKLOAD N [PORT]

A subject module has `build(url, boss_model, worker_model, variant) -> (run_worker, run_boss)`,
two async `prompt -> final text` callables. `url` is None for an in-process model, which must
yield to the event loop once per call. The module sets `TRIO = True` to run on trio.
"""

import os

os.environ.update(  # before any peer is imported: nothing may leave loopback
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    AGNO_TELEMETRY="false",
    AUTOGEN_DISABLE_RUNTIME_TRACING="true",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    NO_PROXY="*",
    no_proxy="*",
)

import contextlib
import gc
import importlib
import itertools
import json
import resource
import signal
import socket
import sys
import threading
import time

import script

CAP_S = 60
STARTED = time.perf_counter()


class OnAsyncio:
    def __init__(self):
        self.asyncio = importlib.import_module("asyncio")
        self.sleep, self.Event = self.asyncio.sleep, self.asyncio.Event

    def run(self, main):
        self.asyncio.run(main())

    def tasks(self):
        return len(self.asyncio.all_tasks())

    async def cancel_when(self, ready, work):
        task = self.asyncio.create_task(work())
        await ready()
        assert not task.done(), task
        start = time.monotonic()
        task.cancel()
        with contextlib.suppress(self.asyncio.CancelledError):
            await task
        return start


class OnTrio:
    def __init__(self):
        self.trio = importlib.import_module("trio")
        self.sleep, self.Event, self.run = self.trio.sleep, self.trio.Event, self.trio.run

    def tasks(self):
        return self.trio.lowlevel.current_statistics().tasks_living

    async def cancel_when(self, ready, work):
        async with self.trio.open_nursery() as nursery:
            nursery.start_soon(work)
            await ready()
            start = time.monotonic()
            nursery.cancel_scope.cancel()
        return start


def stats():
    with socket.create_connection(("127.0.0.1", int(sys.argv[4])), timeout=10) as sock:
        sock.sendall(b"GET /stats HTTP/1.1\r\n\r\n")
        return json.loads(sock.makefile("rb").read().partition(b"\r\n\r\n")[2])


def memory_kib(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


@contextlib.contextmanager
def timed():
    gc.collect()
    signal.alarm(CAP_S)  # the default action ends this process; run.py reports the cap
    out, wall, cpu = {}, time.perf_counter(), time.process_time()
    yield out
    out.update(wall=time.perf_counter() - wall, cpu=time.process_time() - cpu)


async def fan_out(boss, n):
    answer = await boss(f"fan out {n}")
    assert answer == script.boss_answer(n), f"wrong answer: {answer!r:.200}"


async def w1(build, n, loop):
    worker, _ = build("boss", "worker")
    for i in range(20):
        await worker(f"job {i}")
    with timed() as t:
        for i in range(n):
            answer = await worker(f"job {i}")
            assert answer == script.worker_answer(i), f"wrong answer: {answer!r:.200}"
    return {"cpu_us": t["cpu"] / n * 1e6}


async def first(build, n, loop):
    """From before the subject's import to its first answer."""
    worker, _ = build("boss", "worker")
    assert await worker("job 0") == script.worker_answer(0)
    return {"wall_ms": (time.perf_counter() - STARTED) * 1e3}


async def w2(build, n, loop, meeting=None):
    _, boss = build("boss", "worker")
    await fan_out(boss, 2)
    script.meeting = meeting
    before = memory_kib("VmRSS")
    with timed() as t:
        await fan_out(boss, n)
    return {**t, "kib": (memory_kib("VmHWM") - before) / n}


async def held(build, n, loop):
    """As w2, but no child ends until all are alive."""
    everyone, arrivals = loop.Event(), itertools.count(1)

    async def meet():
        if next(arrivals) == n:
            everyone.set()
        await everyone.wait()

    return await w2(build, n, loop, meet)


async def w3(build, n, loop):
    _, boss = build("boss-200", "worker-200")
    await fan_out(boss, 1)
    before = stats()
    with timed() as t:
        await fan_out(boss, n)
    after = stats()
    return {
        **t,
        "conns": after["connections"] - before["connections"],
        "peak": after["peak_in_flight"],
        "extra_requests": after["requests"] - before["requests"] - (2 * n + 2),
        "mock_cpu": after["cpu"] - before["cpu"],
    }


async def w4(build, n, loop):
    _, boss = build("boss", "worker-30000")
    tasks, threads, seen = loop.tasks(), threading.active_count(), [0]

    async def blocked():  # all n, or as many as this subject will send: no change for 3 s
        while seen[-1] < n and len(seen) < 200 and not (seen[-1] and seen[-30:] == seen[-1:] * 30):
            await loop.sleep(0.1)
            seen.append(stats()["in_flight"])

    start = await loop.cancel_when(blocked, lambda: boss(f"fan out {n}"))
    returned = time.monotonic() - start
    await loop.sleep(2)
    after = stats()
    assert seen[-1], "no child reached the mock"
    return {
        "blocked": seen[-1],
        "return_ms": returned * 1e3,
        "closed_ms": float("inf") if after["in_flight"] else (after["last_disconnect"] - start) * 1e3,
        "in_flight": after["in_flight"],
        "open": after["open"],
        "tasks": loop.tasks() - tasks,
        "threads": threading.active_count() - threads,
    }


def main():
    signal.alarm(CAP_S)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    name, _, variant = sys.argv[1].partition(":")
    workload = {"w1": w1, "w2": w2, "w3": w3, "w4": w4, "held": held, "first": first}[sys.argv[2]]
    url = f"http://127.0.0.1:{int(sys.argv[4])}/v1" if workload in (w3, w4) else None
    module = importlib.import_module(name)
    loop = OnTrio() if getattr(module, "TRIO", False) else OnAsyncio()

    async def measure():
        result = await workload(lambda *models: module.build(url, *models, variant), int(sys.argv[3]), loop)
        print(json.dumps(result), flush=True)
        os._exit(0)  # do not wait for whatever the subject leaked

    loop.run(measure)


if __name__ == "__main__":
    main()
