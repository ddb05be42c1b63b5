"""Subprocesses that leave nothing behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import trio

from .._util._tasks import ki_protected, protected_context, uninterrupted

_DYING_SECONDS = 2


@protected_context
async def open_session(command: Sequence[str], **options: Any) -> AsyncIterator[trio.Process]:
    """Start a process in a session of its own. However the block ends, the session has ended before it is left.

    The caller must be `ki_protected`, or Ctrl-C could land between the start of the process and that of the block.
    """
    started: list[trio.Process] = []

    async def start() -> None:
        started.append(
            await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, start_new_session=True, **options)
        )

    await trio.lowlevel.checkpoint_if_cancelled()
    try:
        await uninterrupted(start)
        yield started[0]
    finally:
        if started:
            await uninterrupted(_close, started[0])


async def _close(process: trio.Process) -> None:
    await end_session(process)
    for pipe in (process.stdin, process.stdout, process.stderr):
        if pipe is not None:
            await pipe.aclose()


async def end_session(process: trio.Process) -> None:
    """Kill the process and whatever it has started."""
    _signal_group(process, signal.SIGKILL)
    await process.wait()
    if _members(process.pid):
        # In a thread, on the real clock: the test's clock may stand still, and the host's threads may all be busy.
        await trio.to_thread.run_sync(_outwait, process, limiter=trio.CapacityLimiter(1))


def _signal_group(process: trio.Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def signal_session(process: trio.Process, number: int) -> None:
    _signal_group(process, number)
    for pid in _members(process.pid):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _members(session: int) -> list[int]:
    """The session's live processes, where there is a /proc, including those that left the group, as `timeout` does."""
    members = []
    with contextlib.suppress(FileNotFoundError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == session and b"\nState:\tZ" not in Path(f"/proc/{pid}/status").read_bytes():
                    members.append(pid)
    return members


def _outwait(process: trio.Process) -> None:
    # Bounded, since a process that is stuck in the kernel, or is another user's, does not die.
    deadline = time.monotonic() + _DYING_SECONDS
    while _members(process.pid) and time.monotonic() < deadline:
        signal_session(process, signal.SIGKILL)
        time.sleep(0.005)


@ki_protected
class Capture:
    """The start and the end of a stream of any length."""

    def __init__(self, *, head: int, tail: int) -> None:
        self._head, self._tail = head, tail
        self._kept = bytearray()
        self._dropped = 0

    async def read(self, stream: trio.abc.ReceiveStream | None) -> None:
        assert stream is not None
        async for chunk in stream:
            self.add(chunk)

    def add(self, chunk: bytes | bytearray) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - self._head - self._tail) > 0:
            del self._kept[self._head : self._head + excess]
            self._dropped += excess

    def __bytes__(self) -> bytes:
        gap = f"\n[{self._dropped:,} bytes of output left out]\n".encode() if self._dropped else b""
        return bytes(self._kept[: self._head] + gap + self._kept[self._head :])

    def __str__(self) -> str:
        return bytes(self).decode(errors="replace")
