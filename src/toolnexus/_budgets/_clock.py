"""The time that counts against one handle's `max_wall_ms`."""

from collections.abc import Callable, Sequence

import trio

from .._journal._records import Record, Timed
from .._journal._state import AgentState
from ._ledger import cap


class WallClock:
    """A clock that runs while any operation in the subtree is active, except while `on_budget` is being asked."""

    def __init__(self, owner: AgentState, record: Callable[[Record], None]) -> None:
        from trio_util import AsyncBool

        self.owner = owner
        self.running = AsyncBool(False)
        self._record = record
        self._active_operations = 0
        self._held = False
        self._since = 0.0

    def busy(self, change: int) -> None:
        self._active_operations += change
        self._update()

    def hold(self, held: bool) -> None:
        self._held = held
        self._update()

    def used_ms(self) -> float:
        return self.owner.spend.wall_ms + ((trio.current_time() - self._since) * 1000 if self.running.value else 0)

    def left_ms(self) -> float:
        left: float = cap(self.owner, "max_wall_ms") - self.used_ms()
        return left if left > 0.001 else 0  # a sleep to the deadline can end a rounding error short of it

    def bank(self) -> None:
        """Record the time used, so that a restart does not give it back."""
        if self.running.value and trio.current_time() > self._since:
            self._record(Timed(self.used_ms()))
        self._since = trio.current_time()

    def _update(self) -> None:
        if self.running.value != (running := self._active_operations > 0 and not self._held):
            self.bank()
            self.running.value = running


class Meter:
    """One turn's active operations, such as model and tool calls. The clocks above it run while there are any."""

    def __init__(self, clocks: Sequence[WallClock]) -> None:
        self._clocks = clocks
        self._active_operations = 0
        self.add(1)

    def add(self, change: int) -> None:
        self._active_operations += change
        for clock in self._clocks:
            clock.busy(change)

    def stop(self) -> None:
        """Take the turn off the clocks for good."""
        self.add(-self._active_operations)
        self._clocks = ()
