"""A pipe through which a thread wakes the one task that waits for it.

Trio's own way, `run_sync_soon`, goes through a system task and a second pass of the scheduler. For commits that follow
one another, the pipe saves about 8% of the CPU.
"""

import contextlib
import os

import trio

from .._base._tasks import ki_protected


@ki_protected
class Wakeup:
    """It can be used again after each `wait`."""

    _fds: tuple[int, ...] = ()

    def __init__(self) -> None:
        self._fds = os.pipe()

    def close(self) -> None:
        fds, self._fds = self._fds, ()
        for fd in fds:
            os.close(fd)

    __del__ = close  # for one that was in use when its session closed

    def send(self) -> None:
        os.write(self._fds[1], b"\0")

    async def wait(self) -> None:
        """This cannot be interrupted: a cancel or a Ctrl-C takes effect at the caller's next checkpoint."""
        # `wait_readable` has trio reschedule this task once the pipe is readable, and then sleeps. Ctrl-C would end
        # that sleep, even under a shield. So run it only up to there, and sleep in a way that nothing aborts.
        trio.lowlevel.wait_readable(self._fds[0]).send(None)  # noqa: ASYNC105
        with contextlib.suppress(OSError):  # the kernel will watch no more files, so the read below must wait
            await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        os.read(self._fds[0], 1)
