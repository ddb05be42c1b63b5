"""What the tasks of a workflow's function are waiting for, on trio or on asyncio.

A workflow parks, and judges its own replay, only when its function can get no further by itself. Neither loop can say
that of some of its tasks, so this reads it from where each task is suspended. A task that waits in an event, a channel
or a task group waits for the function's other tasks. One that sleeps, reads a socket or waits for a thread does not.
"""

import asyncio
import enum
import itertools
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any

import trio

_LOOPS = ("asyncio", "anyio")
_LOCKS = {"acquire", "acquire_on_behalf_of"}
# Trio has few ways to wait for the outside, and all else is built on them. A task at a checkpoint is not waiting.
_TRIO_OUTSIDE = {"sleep_until", "wait_readable", "wait_writable", "wait_kevent", "to_thread_run_sync", "run_sync"}
_TRIO_OUTSIDE |= {"checkpoint", "cancel_shielded_checkpoint"}
# On asyncio a socket's reader waits in an event too, so there it is the other way round.
_OWN_MODULES = {"asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks", "asyncio.timeouts"}
_OWN_MODULES |= {"anyio.abc._streams", "anyio.streams.memory", "anyio._core._synchronization"}
_ANYIO_JOINS = {"__aexit__", "__aenter__", "wait", "start"}

PATIENCE_FOR_STRAYS = 1  # seconds


class Waits(enum.Flag):
    """What some task is waiting for, besides steps and other tasks."""

    LOCK = enum.auto()  # or a semaphore. With the lock, it may ask for any step
    OUTSIDE = enum.auto()  # or it is not waiting at all


NOTHING = Waits(0)
Stack = list[FrameType]  # outermost first


class TrioTasks:
    """The task that runs the function, and all in the nurseries under it."""

    top: trio.lowlevel.Task | None = None

    async def settle(self, passes: int) -> None:
        """Let the function's tasks run this many times."""
        for _ in range(passes):
            await trio.lowlevel.checkpoint()

    async def survey(self) -> tuple[Waits, object]:
        """What the tasks wait for, and a value that changes when any of them moves."""
        tasks = [self.top] if self.top else []
        for task in tasks:  # it grows
            tasks += (child for nursery in task.child_nurseries for child in nursery.child_tasks)
        return _surveyed(([frame for frame, _ in task.iter_await_frames()] for task in tasks), _waits_on_trio)

    async def cancel_strays(self) -> None:
        """End the tasks that have outlived the function. Trio has none."""


class AsyncioTasks(TrioTasks):
    """asyncio has no tree of tasks. The function's are those that can ask for a step, because they hold its `flow`."""

    def __init__(self, hop: Callable[[Awaitable[Any]], Awaitable[Any]], is_flow: Callable[[object], bool]) -> None:
        self._hop, self._is_flow = hop, is_flow

    async def settle(self, passes: int) -> None:
        async def on_asyncio() -> None:
            for _ in range(passes + 4):  # its futures take a pass each, where trio's take none
                await asyncio.sleep(0)

        await super().settle(3)  # a pass runs its tasks in any order, and a result must be on its way before the hop
        await self._hop(on_asyncio())
        await super().settle(3)

    async def survey(self) -> tuple[Waits, object]:
        async def on_asyncio() -> tuple[Waits, object]:
            stacks = (list(_frames(task.get_coro())) for task in asyncio.all_tasks())
            return _surveyed((stack for stack in stacks if any(map(self._holds_flow, stack))), self._waits)

        found: tuple[Waits, object] = await self._hop(on_asyncio())
        return found

    async def cancel_strays(self) -> None:
        async def on_asyncio() -> None:
            tasks = ((task, getattr(task.get_coro(), "cr_frame", None)) for task in asyncio.all_tasks())
            if strays := [task for task, frame in tasks if frame and self._holds_flow(frame)]:
                for task in strays:
                    task.cancel()
                await asyncio.wait(strays, timeout=PATIENCE_FOR_STRAYS)

        await self._hop(on_asyncio())

    def _holds_flow(self, frame: FrameType) -> bool:
        names = frame.f_locals
        return any(map(self._is_flow, [*names.values(), *getattr(names.get("self"), "__dict__", {}).values()]))

    def _waits(self, stack: Stack) -> Waits:
        """A bare future is the function's own `gather` or task. In a library, it is that library's socket."""
        inner = list(itertools.takewhile(lambda it: it[0].partition(".")[0] in _LOOPS, map(_named, reversed(stack))))
        for module, name in reversed(inner):
            if name == "sleep_forever":
                return NOTHING
            if name in _LOCKS:
                return Waits.LOCK
            is_join = module.startswith("anyio._backends") and name in _ANYIO_JOINS
            if name == "sleep" or not (module in _OWN_MODULES or is_join):
                return Waits.OUTSIDE
        is_own = inner or self._holds_flow(stack[-1]) or "site-packages" not in stack[-1].f_code.co_filename
        return NOTHING if is_own else Waits.OUTSIDE


def _frames(coroutine: Any) -> Iterator[FrameType]:
    """None for a task that has not begun to wait. The next survey finds it."""
    while frame := getattr(coroutine, "cr_frame", None):
        if (coroutine := coroutine.cr_await) is None:
            return
        yield frame


def _surveyed(stacks: Iterator[Stack], judge: Callable[[Stack], Waits]) -> tuple[Waits, object]:
    waits = NOTHING
    places: set[tuple[int, int]] = set()
    for stack in stacks:
        places.update((id(frame), frame.f_lasti) for frame in stack)
        waits |= judge(stack)
    return waits, places


def _waits_on_trio(stack: Stack) -> Waits:
    names = {name for module, name in map(_named, stack) if module.partition(".")[0] == "trio"}
    if not names or names & _TRIO_OUTSIDE:
        return Waits.OUTSIDE
    return Waits.LOCK if names & _LOCKS else NOTHING


def _named(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
