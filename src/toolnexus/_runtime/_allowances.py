"""Reserves a model call's cost against allowances, which other runs and processes share."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import trio

from .._util._tasks import ki_protected
from .._values._allowance import Allowance, Claim, InMemory, join_by_name
from .._values._budget import Budget, Estimate, tighter
from .._values._quote import CostHistory, Quote
from ._tree import Cell

MAX_HISTORIES = 10_000
POLL_SECONDS = 0.02  # another process or thread that frees room cannot wake us


class _Shared:
    """What the runs of one event loop share."""

    def __init__(self) -> None:
        self.lines: dict[tuple[str, ...], trio.Lock] = {}  # only the first in a line asks the books
        self.settled = trio.Event()
        self.histories: dict[Any, CostHistory] = {}  # for allowances that a store keeps, the least recent first


_shared: trio.lowlevel.RunVar[_Shared | None] = trio.lowlevel.RunVar("toolnexus allowances")


def drawers_for(cells: Sequence[Cell]) -> list["Drawer"]:
    """For the allowances of these cells and their ancestors, each name once: a drawer for each place that keeps any."""
    found: dict[Any, dict[str, Allowance]] = {}
    stores: dict[str, Any] = {}  # a name stays with the first store that has it, as a second may be the same database
    for cell in cells:
        store = cell.tree.options.store
        for allowance in (each for above in cell.lineage() for each in above.allowances):
            if store is None:
                join_by_name(allowance, cells[0].tree.pool.allowances)
            by_name = found.setdefault(store and stores.setdefault(allowance.name, store), {})
            by_name[allowance.name] = _tighter(by_name.get(allowance.name, allowance), allowance)
    return [Drawer(store, list(by_name.values())) for store, by_name in found.items()]


def _tighter(one: Allowance, other: Allowance) -> Allowance:
    if one is other:
        return one
    caps = tighter(*(Budget(max_cost_usd=each.max_cost_usd, max_tokens=each.max_tokens) for each in (one, other)))
    both = Allowance(one.name, max_cost_usd=caps.max_cost_usd, max_tokens=caps.max_tokens)
    both._books = one._books
    return both


class Drawer:
    """One turn's reservations against the allowances that one store keeps, or that are in memory."""

    def __init__(self, store: Any, allowances: Sequence[Allowance]) -> None:
        self.allowances = allowances
        self._is_stored = store is not None
        self._keeper: Any = store or InMemory(allowances)
        self._reservation: object = None
        self._shared = _shared.get(None) or _Shared()
        _shared.set(self._shared)

    def histories(self, caller: object) -> list[CostHistory]:
        """One for each allowance, so that a new user's first call learns from the others of the same tenant."""
        found = []
        for allowance in self.allowances:
            kept = self._shared.histories if self._is_stored else allowance._books.current().histories
            key = allowance.name, caller
            kept[key] = history = kept.pop(key, None) or CostHistory()
            found.append(history)
            if len(kept) > MAX_HISTORIES:
                del kept[next(iter(kept))]
        return found

    async def reserve(self, quote: Quote) -> str | None:
        """Wait for room in all of the allowances. Return the name of a used-up allowance, if any."""
        shared, names = self._shared, tuple(allowance.name for allowance in self.allowances)
        claim, line = Claim(self.allowances, quote), shared.lines.setdefault(names, trio.Lock())
        try:
            async with line:
                while self._reservation is None:
                    settled = shared.settled
                    self._reservation = await self._keeper._reserve(claim)
                    if isinstance(spent := self._reservation, str):
                        self._reservation = None
                        return spent
                    if self._reservation is None:
                        with trio.move_on_after(POLL_SECONDS):
                            await settled.wait()
        finally:
            if not line.locked():
                shared.lines.pop(names, None)
        quote.limit = claim.limit
        return None

    def release(self, charged: Estimate | None, nursery: trio.Nursery) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation is not None and not isinstance(reservation, str):
            nursery.start_soon(self._settle, reservation, charged or Estimate(0))

    @ki_protected
    async def _settle(self, reservation: object, charged: Estimate) -> None:
        try:
            await self._keeper._settle(reservation, charged.tokens, charged.usd or Decimal(0))
        finally:
            self._shared.settled.set()
            self._shared.settled = trio.Event()
