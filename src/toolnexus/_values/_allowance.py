"""A cap that many runs share."""

import threading
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import attrs

from ._budget import Budget, Estimate
from ._errors import ConfigError
from ._model import EXACT
from ._quote import Quote, Room

SHARERS = 32  # the calls that are assumed to draw on an allowance at once, since no process can count them

_mutex = threading.Lock()  # over all allowances in memory, so that a claim on several is all or none


@attrs.define(eq=False)
class Books:
    """What has been spent of one allowance, and what its calls in flight hold."""

    tokens: int = 0
    cost_usd: Decimal = Decimal(0)
    held: list[Estimate] = attrs.Factory(list)
    histories: dict[Any, Any] = attrs.Factory(dict)  # what its calls have cost, if no store keeps it
    merged_into: "Books | None" = None

    def current(self) -> "Books":
        books = self
        while books.merged_into:
            books = books.merged_into
        return books


class Allowance:
    """A cap on tokens or dollars that any number of runs share. Pass it to each run as `allowances=[...]`.

    With a store, the spend is saved under `name` for all processes, and `store.spent(name)` reads it. Without a store,
    the spend is kept in this object, as `tokens` and `cost_usd`, and objects of one name become one allowance when they
    meet in a runtime or an app. A run that finds the allowance used up ends `incomplete`.
    """

    def __init__(
        self, name: str, *, max_cost_usd: float | Decimal | None = None, max_tokens: int | None = None
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 1024:
            raise ConfigError(f"an allowance's name must be a text of 1 to 1,024 characters, not {name!r:.80}")
        try:
            caps = Budget(max_cost_usd=max_cost_usd, max_tokens=max_tokens)
        except ConfigError as error:
            raise ConfigError(str(error).replace("Budget", "Allowance", 1)) from None
        if max_cost_usd is None and max_tokens is None:
            raise ConfigError(f"the allowance {name!r} caps nothing: give max_cost_usd or max_tokens")
        self.name, self.max_cost_usd, self.max_tokens = name, caps.max_cost_usd, caps.max_tokens
        self._books = Books()

    def __repr__(self) -> str:
        return f"Allowance({self.name!r}, max_cost_usd={self.max_cost_usd}, max_tokens={self.max_tokens})"

    @property
    def tokens(self) -> int:
        """The tokens spent so far by runs without a store."""
        return self._books.current().tokens

    @property
    def cost_usd(self) -> Decimal:
        """The dollars spent so far by runs without a store."""
        return self._books.current().cost_usd


def check_allowances(given: Any) -> tuple[Allowance, ...]:
    if not isinstance(given, Sequence) or not all(isinstance(each, Allowance) for each in given):
        raise ConfigError(f"allowances must be a list of Allowance objects, not {given!r:.80}")
    return tuple(given)


def join_by_name(allowance: Allowance, known: dict[str, Books]) -> None:
    """Make the allowance one with the first of its name in `known`. What each has spent is added up."""
    with _mutex:
        own = allowance._books.current()
        first = known.setdefault(allowance.name, own).current()
        if own is not first:
            first.tokens += own.tokens
            first.cost_usd = EXACT.add(first.cost_usd, own.cost_usd)
            first.held += own.held
            own.merged_into = first


class Claim:
    """What one attempt asks of its allowances. A claim that fits has its `limit`, and its `holds` for each."""

    def __init__(self, allowances: Sequence[Allowance], quote: Quote) -> None:
        self.allowances, self.quote = allowances, quote
        self.limit = 0
        self.holds: list[Estimate] = []

    def check(self, all_books: Sequence[Books]) -> str | bool:
        """Return the name of an allowance that is used up, or else whether the calls in flight leave room in all."""
        quote, rooms = self.quote, list(map(_rooms, self.allowances, all_books))
        for allowance, its_rooms in zip(self.allowances, rooms, strict=True):
            if any(room.left <= 0 or quote.is_too_small(room) for room in its_rooms):
                return allowance.name
        self.limit, self.holds = quote.limit_within([room for its_rooms in rooms for room in its_rooms]), []
        most = quote.at_most(self.limit)
        for books, its_rooms in zip(all_books, rooms, strict=True):
            tokens, usd = most.tokens, most.usd or Decimal(0)
            for room in its_rooms:
                amount = quote.reservation(self.limit, room)
                held = sum((hold.usd or 0) if room.in_dollars else hold.tokens for hold in books.held)
                if books.held and held + amount > room.left:
                    return False
                tokens, usd = (tokens, Decimal(amount)) if room.in_dollars else (int(amount), usd)
            self.holds.append(Estimate(tokens, usd))
        return True


def _rooms(allowance: Allowance, books: Books) -> list[Room]:
    rooms = []
    if allowance.max_tokens is not None:
        rooms.append(Room(allowance.max_tokens - books.tokens, False, SHARERS))
    if allowance.max_cost_usd is not None:
        rooms.append(Room(EXACT.subtract(allowance.max_cost_usd, books.cost_usd), True, SHARERS))
    return rooms


class InMemory:
    """Tracks spend in the `Allowance` objects themselves. A store has the same two methods."""

    def __init__(self, allowances: Sequence[Allowance]) -> None:
        self._books = {allowance.name: allowance._books for allowance in allowances}

    async def _reserve(self, claim: Claim) -> str | Claim | None:
        """Return a reservation, or the name of a used-up allowance, or `None` if calls in flight leave no room."""
        with _mutex:
            all_books = [self._books[allowance.name].current() for allowance in claim.allowances]
            if (verdict := claim.check(all_books)) is not True:
                return verdict or None
            for books, hold in zip(all_books, claim.holds, strict=True):
                books.held.append(hold)
        return claim

    async def _settle(self, reservation: Claim, tokens: int, cost_usd: Decimal) -> None:
        with _mutex:
            for allowance, hold in zip(reservation.allowances, reservation.holds, strict=True):
                books = self._books[allowance.name].current()
                books.held.remove(hold)
                books.tokens += tokens
                books.cost_usd = EXACT.add(books.cost_usd, cost_usd)


def check_store_keeps_allowances(store: Any) -> None:
    if store is not None:
        store._require("keep allowances")


def as_stored(allowance: Allowance) -> tuple[str, int | None, Decimal | None]:
    return allowance.name.encode("unicode_escape").decode(), allowance.max_tokens, allowance.max_cost_usd


def from_stored(stored: Sequence[tuple[str, int | None, Decimal | None]]) -> tuple[Allowance, ...]:
    return tuple(
        Allowance(name.encode().decode("unicode_escape"), max_tokens=tokens, max_cost_usd=usd)
        for name, tokens, usd in stored
    )
