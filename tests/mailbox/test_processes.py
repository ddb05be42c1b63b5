"""Real workers on PostgreSQL, which are killed and frozen, and lose their server."""

import contextlib
import functools
import signal
import sys

import pytest
import trio
from support.cast import member
from support.shop import said

from toolnexus.agents import open_conversations
from toolnexus.stores import open_store

pytestmark = pytest.mark.slow

WORKER = """
import os, sys, trio
from toolnexus import define_tool
from toolnexus.agents import agent, open_conversations
from toolnexus.stores import open_store

log = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)

def note(what, text):
    os.write(log, f"{what} {text} {os.getpid()}\\n".encode())

@define_tool
async def pay(text: str) -> str:
    note("paid", text)
    return text

async def model(request):
    last = request["messages"][-1]
    note("asked", "-")
    await trio.sleep(0.1)
    if last["role"] == "user":
        return {"tool_calls": [{"name": "pay", "arguments": {"text": last["content"]}}]}
    return {"content": "done"}

async def on_result(key, id, result):
    note(result.status, id)

async def main():
    clerk = agent("clerk", does="pays", uses={"tools": [pay]})
    async with open_conversations(clerk, store=open_store(sys.argv[1]), in_process=model, on_result=on_result):
        await trio.sleep_forever()

trio.run(main)
"""
KEYS, EACH = [f"k{number}" for number in range(6)], 8


class Fleet:
    def __init__(self, url, log, chats, nursery):
        self.url, self.log, self.chats, self.nursery = url, log, chats, nursery
        self.workers = []

    async def start(self):
        command = [sys.executable, "-c", WORKER, self.url, self.log]
        self.workers.append(await self.nursery.start(functools.partial(trio.run_process, command, check=False)))
        return self.workers[-1]

    def noted(self, what):
        """The text and the process id of each such line."""
        lines = [line.split() for line in self.log.read_text().splitlines()]
        return [(text, int(pid)) for kind, text, pid in lines if kind == what]

    async def until(self, condition):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.02)

    async def at_work(self, worker):
        await self.until(lambda: sum(pid == worker.pid for _, pid in self.noted("asked")) > 8)

    async def check(self):
        ids = {f"{key}-{number}" for key in KEYS for number in range(EACH)}
        await self.until(lambda: ids <= {id for id, _ in self.noted("done")})
        paid = [text for text, _ in self.noted("paid")]
        assert len(paid) == len(set(paid)) and not self.noted("error") and not self.noted("interrupted")
        for key in KEYS:
            history = await self.chats.history(key)
            assert said(history) == [f"{key}-{number}" for number in range(EACH)]
            for text, result in zip(said(history), said(history, "tool"), strict=True):
                assert text in paid or "outcome unknown" in result


@contextlib.asynccontextmanager
async def fleet_with_mail(url, tmp_path):
    (log := tmp_path / "log").touch()
    with trio.fail_after(100):
        async with (
            open_store(url) as store,
            open_conversations(member("clerk"), store=store, work=False) as chats,
            trio.open_nursery() as nursery,
        ):
            for number in range(EACH):
                for key in KEYS:
                    await chats.submit(key, f"{key}-{number}", message_id=f"{key}-{number}")
            fleet = Fleet(url, log, chats, nursery)
            try:
                yield fleet
                await fleet.check()
            finally:
                for worker in fleet.workers:
                    worker.kill()


async def test_workers_that_are_killed_lose_nothing(new_postgres_url, tmp_path):
    async with fleet_with_mail(new_postgres_url(), tmp_path) as fleet:
        for _ in range(3):
            await fleet.at_work(worker := await fleet.start())
            worker.kill()
        await fleet.start()
        await fleet.start()


async def test_a_frozen_worker_holds_up_only_its_own_conversations(new_postgres_url, tmp_path):
    async with fleet_with_mail(new_postgres_url(), tmp_path) as fleet:
        await fleet.at_work(frozen := await fleet.start())
        frozen.send_signal(signal.SIGSTOP)
        await fleet.start()
        await fleet.chats.submit("free", "free-0", message_id="free-0")
        await fleet.until(lambda: "free-0" in dict(fleet.noted("done")))
        frozen.send_signal(signal.SIGCONT)


async def test_workers_go_on_after_the_server_has_crashed(new_postgres_url, tmp_path, server_down):
    async with fleet_with_mail(new_postgres_url(), tmp_path) as fleet:
        await fleet.start()
        await fleet.start()
        await fleet.until(lambda: len(fleet.noted("paid")) > len(KEYS))
        with server_down():
            await trio.sleep(1)
