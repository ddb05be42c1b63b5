"""A script whose process gets SIGKILL, and is started again."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the kit finds workers in /proc")]

# Each start answers any open request. It kills itself in the model call whose prompt is its last argument.
PROGRAM = """
import asyncio, os, signal, sys
import trio
from support.script_kit import Author, lead
from toolnexus import Answer, define_tool
from toolnexus.agents import open_conversations
from toolnexus.stores import SqliteStore

loop, kind, fatal = sys.argv[1:]
CODE = '''
import random
amount = random.randint(1, 10**9)
first = await reader(str(amount))
second, paid = await asyncio.gather(reader("before"), pay(amount=amount))
print(first, second, paid, await writer("after"))
'''
author = Author(CODE)


async def model(request):
    prompt = request["messages"][-1]["content"]
    if request["model"] != "lead":
        print("ask", prompt, flush=True)
    if prompt == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return await author(request)


@define_tool(approval=True)
async def pay(amount: int) -> str:
    "Pays."
    print("pay", amount, flush=True)
    return f"paid({amount})"


async def main():
    async with SqliteStore("runs.db") as store:
        boss, options = lead(pay), {"store": store, "in_process": model}
        if kind == "run":
            result = await boss.run("go", run_id="r", **options)
            if result.pending:
                result = await boss.resume(Answer(result.pending.id, True), run_id="r", **options)
        else:
            async with open_conversations(boss, **options) as chats:
                result = await (chats.resume("r") if fatal == "none" else chats.send("r", "go", message_id="m"))
                if result.pending:
                    result = await chats.resume("r", Answer(result.pending.id, True))
    print(result.status, result.text.strip())


trio.run(main) if loop == "trio" else asyncio.run(main())
"""


@pytest.mark.parametrize(("loop", "kind"), [("trio", "run"), ("asyncio", "conversation")])
def test_kills_around_an_approval_repeat_only_the_calls_in_flight(tmp_path, loop, kind):
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    lines = []
    for fatal, code in ("before", -signal.SIGKILL), ("after", -signal.SIGKILL), ("none", 0):
        command = [sys.executable, "-c", PROGRAM, loop, kind, fatal]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60, check=False)
        assert done.returncode == code, done.stderr
        lines += done.stdout.splitlines()
    amount = lines[0].removeprefix("ask ")
    assert lines[1:] == [
        *["ask before"] * 2,
        f"pay {amount}",
        *["ask after"] * 2,
        f"done reader({amount}) reader(before) paid({amount}) writer(after)",
    ]
