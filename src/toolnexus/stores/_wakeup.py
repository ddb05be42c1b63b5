"""A pipe through which a thread wakes the one task that waits for it.

Trio's own way, `run_sync_soon`, goes through a system task and a second pass of the scheduler. For commits that follow
one another, the pipe saves about 6% of the CPU.
"""

import os
import signal

import trio

from .._base._tasks import ki_protected


@ki_protected
class Wakeup:
    """It can be used again after each `wait`. The pipe is closed when the last reference is dropped."""

    _fds: tuple[int, ...] = ()

    def __init__(self) -> None:
        self._fds = os.pipe()

    def __del__(self) -> None:
        for fd in self._fds:
            os.close(fd)

    def send(self) -> None:
        os.write(self._fds[1], b"\0")

    async def wait(self) -> None:
        """This cannot be interrupted: a cancel or a Ctrl-C takes effect at the caller's next checkpoint."""
        try:
            await trio.lowlevel.wait_readable(self._fds[0])  # no shield yet, since one is slow to set up
        except (trio.Cancelled, KeyboardInterrupt) as error:
            await self._wait_shielded(had_ctrl_c=isinstance(error, KeyboardInterrupt))
        os.read(self._fds[0], 1)

    async def _wait_shielded(self, *, had_ctrl_c: bool) -> None:
        with trio.CancelScope(shield=True):
            while True:
                try:
                    await trio.lowlevel.wait_readable(self._fds[0])
                    break
                except KeyboardInterrupt:
                    had_ctrl_c = True
        if had_ctrl_c:  # trio raises a cancel again by itself, but a KeyboardInterrupt only once
            signal.raise_signal(signal.SIGINT)
