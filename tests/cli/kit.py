"""The command in a real process, with pipes or in a pseudo-terminal, against a loopback model."""

import contextlib
import contextvars
import fcntl
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import termios
import types
from unittest import mock

import trio
from click.testing import CliRunner

from toolnexus.cli import main

COMMAND = [sys.executable, "-m", "toolnexus"]
PATIENCE = 120  # seconds after which a test that hangs fails
ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

# Makes the terminal on stdin the controlling one, so that Ctrl-C is a signal, and then becomes the command.
_ATTACH = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"


def environment(endpoint=None, **extra):
    """With no model, key or colour setting from outside."""
    foreign = ("TOOLNEXUS_", "OPENAI_", "ANTHROPIC_", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES", "TTY_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    if endpoint:
        env |= {"TOOLNEXUS_MODEL": "test", "OPENAI_BASE_URL": endpoint.base_url}
    return env | {"TERM": "xterm-256color", "PYTHONUTF8": "1"} | extra


async def cli(folder, *args, endpoint=None, stdin="", **env):
    """Run the command to its end. No test may see a traceback."""
    with trio.fail_after(PATIENCE):
        done = await trio.run_process(
            [*COMMAND, *args],
            cwd=folder,
            env=environment(endpoint, **env),
            stdin=stdin.encode(),
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


async def in_process(folder, *args, endpoint=None, stdin="", **env):
    """Like `cli`, but in a thread of this process, which spares starting Python. No signal reaches it."""

    def invoke():
        variables = dict.fromkeys(os.environ) | environment(endpoint, **env)
        no_signals = mock.patch("trio.open_signal_receiver", return_value=trio.open_memory_channel(0)[1])
        with contextlib.chdir(folder), no_signals, tempfile.TemporaryFile() as typed:  # the shell needs a descriptor
            typed.write(stdin.encode())
            typed.seek(0)
            with open(typed.fileno(), "rb", closefd=False) as lent:  # click 8.2.0 drops its stdin without closing it
                return CliRunner().invoke(main, args, input=lent, env=variables, catch_exceptions=False)

    done = await trio.to_thread.run_sync(contextvars.Context().run, invoke)
    return types.SimpleNamespace(returncode=done.exit_code, stdout=done.stdout, stderr=done.stderr)


@contextlib.asynccontextmanager
async def started(folder, *args, endpoint=None, env=None, command=COMMAND, **options):
    env = environment(endpoint, **env or {})
    process = await trio.lowlevel.open_process([*command, *args], cwd=folder, env=env, **options)
    try:
        with trio.fail_after(PATIENCE):
            yield process
    finally:
        with trio.CancelScope(shield=True):
            process.kill()
            await process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                await pipe.aclose()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Terminal:
    def __init__(self, process, stream, device):
        self.process, self._stream, self._device = process, stream, device
        self._bytes, self._seen = b"", 0

    @property
    def raw(self):
        return self._bytes.decode(errors="replace")

    @property
    def text(self):
        return ESCAPES.sub("", self.raw)

    def settings(self):
        return termios.tcgetattr(self._stream.fileno())

    async def type(self, keys):
        await self._stream.send_all(keys.encode())

    async def expect(self, text):
        """Read on until the text has appeared, after the last that was expected."""
        while (place := self._bytes.find(text.encode(), self._seen)) < 0:
            try:
                self._bytes += await self._stream.receive_some()
            except trio.Cancelled as error:
                error.add_note(f"{text!r} never appeared in:\n{self.text[-3000:]}")
                raise
        self._seen = place + len(text.encode())

    async def prompt(self):
        """Until prompt_toolkit reads keys, which it shows by turning bracketed paste on."""
        await self.expect("\x1b[?2004h")

    async def say(self, line):
        await self.prompt()
        await self.type(f"{line}\r")

    async def exit_code(self):
        async def mark_the_end():
            await self.process.wait()
            await trio.to_thread.run_sync(os.write, self._device, b"<the end>")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(mark_the_end)
            await self.expect("<the end>")
        assert "Traceback" not in self.text, self.text
        return self.process.returncode


@contextlib.asynccontextmanager
async def terminal(folder, *args, endpoint=None, **env):
    ours, device = os.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    command = [sys.executable, "-S", "-c", _ATTACH, *COMMAND]
    try:
        async with trio.lowlevel.FdStream(ours) as stream:
            before = termios.tcgetattr(ours)
            async with started(
                folder, *args, endpoint=endpoint, env=env, command=command, start_new_session=True, **streams
            ) as process:
                screen = Terminal(process, stream, device)
                screen.first_settings = before
                yield screen
    finally:
        os.close(device)


PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
