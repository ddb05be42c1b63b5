"""Runs a program of examples/ as a process of its own."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import trio

EXAMPLES = Path(__file__).parents[2] / "examples"


def environment(endpoint=None):
    """This one's, with no model but the endpoint's."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("OPENAI", "ANTHROPIC", "TOOLNEXUS"))
    }
    return env | ({"TOOLNEXUS_MODEL": "test", "OPENAI_BASE_URL": endpoint.base_url} if endpoint else {})


@contextlib.asynccontextmanager
async def running(name, *args, endpoint=None, cwd=None):
    """The process, with pipes for its output. It is killed on the way out."""
    command = [sys.executable, EXAMPLES / name, *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    run = functools.partial(trio.run_process, command, check=False, env=environment(endpoint), cwd=cwd, **pipes)
    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            process = await nursery.start(run)
            async with process.stdout, process.stderr:
                try:
                    yield process
                finally:
                    process.kill()


async def read_until(stream, done=lambda text: False):
    """The text so far once `done` says so, or all of it."""
    data = b""
    async for chunk in stream:
        data += chunk
        if done(data.decode(errors="replace")):
            break
    return data.decode()
