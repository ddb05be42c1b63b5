"""The time that counts against one handle's `max_wall_ms`."""

from typing import TYPE_CHECKING

import trio

from .._base._records import Timed
from ._ledger import cap

if TYPE_CHECKING:
    from ._tree import Node


class WallClock:
    """It runs while any strand of work in the subtree is busy, unless `on_budget` holds it."""

    def __init__(self, owner: "Node") -> None:
        from trio_util import AsyncBool

        self.owner = owner
        self.running = AsyncBool(False)
        self._strands = 0
        self._held = False
        self._since = 0.0

    def busy(self, change: int) -> None:
        self._strands += change
        self._update()

    def hold(self, held: bool) -> None:
        self._held = held
        self._update()

    def used_ms(self) -> float:
        return self.owner.wall_ms + ((trio.current_time() - self._since) * 1000 if self.running.value else 0)

    def left_ms(self) -> float:
        left: float = cap(self.owner, "max_wall_ms") - self.used_ms()
        return left if left > 0.001 else 0  # a sleep to the deadline can end a rounding error short of it

    def bank(self) -> None:
        """Record the time used, so that a restart does not give it back."""
        if self.running.value and trio.current_time() > self._since:
            self.owner.record(Timed(self.used_ms()))
        self._since = trio.current_time()

    def _update(self) -> None:
        if self.running.value != (running := self._strands > 0 and not self._held):
            self.bank()
            self.running.value = running
