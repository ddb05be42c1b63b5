"""The mailbox's tasks."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from ..._util._tasks import ki_protected


@ki_protected
class Tasks:
    """They have the context of the `open_conversations` block, whichever caller's `submit` starts them.

    They are shielded from a cancel of that block. It first sets their turns aside for another replica, which a
    cancelled task would end as `interrupted`, and then calls `cancel`.
    """

    def __init__(self, nursery: trio.Nursery, context: contextvars.Context) -> None:
        self._nursery, self._context = nursery, context
        self._scopes: set[trio.CancelScope] = set()
        self._ended = trio.lowlevel.ParkingLot()
        self.is_cancelled = False

    def start(self, work: Callable[..., Awaitable[None]], *args: Any) -> None:
        if not self.is_cancelled:
            self._scopes.add(scope := trio.CancelScope(shield=True))
            self._context.run(self._nursery.start_soon, self._run, scope, work, args)

    async def _run(self, scope: trio.CancelScope, work: Callable[..., Awaitable[None]], args: tuple[Any, ...]) -> None:
        try:
            with scope:
                await work(*args)
        finally:
            self._scopes.remove(scope)
            if self._ended:
                self._ended.unpark_all()

    async def wait(self) -> None:
        """Wait until there are none."""
        while self._scopes:
            await self._ended.park()

    def cancel(self) -> None:
        self.is_cancelled = True
        for scope in self._scopes:
            scope.cancel()
