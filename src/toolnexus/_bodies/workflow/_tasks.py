"""What the tasks of a workflow's function are waiting for, on trio or on asyncio.

A workflow parks, and judges its own replay, only when its function can get no further by itself. Neither loop can say
that of some of its tasks, so this reads it from where each task is suspended. A task that waits in an event, a channel
or a task group waits for the function's other tasks. One that sleeps, reads a socket or waits for a thread does not.
"""

import asyncio
import enum
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any

import trio

_LOOPS = ("trio", "asyncio", "anyio")
_JOINS = {"__aexit__", "wait", "wait_for", "_wait_for_one", "join", "sleep_forever"}
_QUEUES = {"get", "put", "receive", "send", "__anext__"}
_LOCKS = {"acquire", "__aenter__"}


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
        return _surveyed([frame for frame, _ in task.iter_await_frames()] for task in tasks)


class AsyncioTasks(TrioTasks):
    """asyncio has no tree of tasks. The function's are those that can ask for a step, because they hold its `flow`."""

    def __init__(self, hop: Callable[[Awaitable[Any]], Awaitable[Any]], is_flow: Callable[[object], bool]) -> None:
        self._hop, self._is_flow = hop, is_flow

    async def settle(self, passes: int) -> None:
        async def on_asyncio() -> None:
            for _ in range(passes + 4):  # its futures take a pass each, where trio's take none
                await asyncio.sleep(0)

        await super().settle(1)
        await self._hop(on_asyncio())
        await super().settle(3)

    async def survey(self) -> tuple[Waits, object]:
        async def on_asyncio() -> tuple[Waits, object]:
            stacks = (list(_frames(task.get_coro())) for task in asyncio.all_tasks())
            return _surveyed((stack for stack in stacks if any(map(self._holds_flow, stack))), self._awaits_tasks)

        found: tuple[Waits, object] = await self._hop(on_asyncio())
        return found

    def _holds_flow(self, frame: FrameType) -> bool:
        return any(map(self._is_flow, frame.f_locals.values()))

    def _awaits_tasks(self, frame: FrameType) -> bool:
        """A bare future is the function's own `gather` or task. In a library, it is that library's socket."""
        return self._holds_flow(frame) or "site-packages" not in frame.f_code.co_filename


def _frames(coroutine: Any) -> Iterator[FrameType]:
    """None for a task that has not begun to wait. The next survey finds it."""
    while frame := getattr(coroutine, "cr_frame", None):
        if (coroutine := coroutine.cr_await) is None:
            return
        yield frame


def _surveyed(
    stacks: Iterator[Stack], awaits_tasks: Callable[[FrameType], bool] = lambda frame: False
) -> tuple[Waits, object]:
    waits = NOTHING
    places: set[tuple[int, int]] = set()
    for stack in stacks:
        places.update((id(frame), frame.f_lasti) for frame in stack)
        waits |= _waits(stack, awaits_tasks)
    return waits, places


def _waits(stack: Stack, awaits_tasks: Callable[[FrameType], bool]) -> Waits:
    """Judge by the first call into the loop's own library."""
    for frame in stack:
        package, name = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if package == "contextlib" and name == "__aexit__":  # a task group inside a context manager
            return NOTHING
        if package in _LOOPS:
            if name in _LOCKS:
                return Waits.LOCK
            is_own = name in _JOINS or (name in _QUEUES and package != "anyio")  # whose sockets have these names too
            return NOTHING if is_own else Waits.OUTSIDE
    return NOTHING if stack and awaits_tasks(stack[-1]) else Waits.OUTSIDE
