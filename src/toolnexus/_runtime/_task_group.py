"""A nursery that takes tasks before it is open."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

import trio

AsyncFn = Callable[[], Awaitable[Any]]


class TaskGroup:
    """Holds tasks until the nursery is open, because a verb cannot wait for a new actor's task to open it."""

    def __init__(self) -> None:
        self.nursery: trio.Nursery | None = None
        self.backlog: list[tuple[AsyncFn, str, Context]] = []
        self.finished = trio.Event()

    def start(self, fn: AsyncFn, name: str, context: Context) -> None:
        if nursery := self.nursery:
            context.run(lambda: nursery.start_soon(fn, name=name))
        else:
            self.backlog.append((fn, name, context))

    def start_backlog(self, nursery: trio.Nursery) -> None:
        backlog, self.backlog = self.backlog, []
        for fn, name, context in backlog:
            context.run(lambda fn=fn, name=name: nursery.start_soon(fn, name=name))  # type: ignore[misc]
