"""The budget ledger. It has no I/O and no tasks: the supervisor does the waiting and the stopping.

Before a model call, a `Claim` reserves the most that the call can cost under every cap above it, under all or none.
Tokens and dollars are two units of that one reservation: a cap counts one of them. A claim that does not fit waits at
the first cap that has no room, and is looked at again only when that cap gets some. So ten thousand waiting calls cost
no more each than ten, and one cap never holds up the calls under another.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, TypeVar

import attrs

from .._journal._state import GROUPS, AgentState
from .._journal._state_parts import Mutable
from .._values._budget import NO_BUDGET, Budget
from .._values._errors import SpawnError
from .._values._quote import Amount, Quote, Room

T = TypeVar("T")

Field = Literal[
    "max_turns", "max_tokens", "max_cost_usd", "max_tool_calls", "max_wall_ms", "max_children", "max_concurrent"
]

DEFAULT_TURNS = 20
DEFAULT_CONCURRENT = 32
DEFAULT_DEPTH = 5


def cap(agent: AgentState, field: Field, default: Any = None) -> Any:
    """A field of the agent's own budget, with what was added to it. Adding to no cap leaves none."""
    base = getattr(agent.budget, field)
    if base is None and (base := default) is None:
        return None
    return base + (getattr(agent.budgets.extra, field) or 0)


def turn_cap(agent: AgentState) -> int:
    """The tightest `max_turns` of the agent, its map and its runtime. What is added to any of them counts."""
    return turn_cap_under(agent.parent, agent.budget) + (agent.budgets.extra.max_turns or 0)


def turn_cap_under(above: AgentState | None, own: Budget) -> int:
    """The same, for a child of `above` that has this budget."""
    caps, added = [] if own.max_turns is None else [own.max_turns], 0
    while above:
        if (above.budget is not NO_BUDGET or above.budgets.extra is not NO_BUDGET) and above.kind in GROUPS:
            if above.budget.max_turns is not None:
                caps.append(above.budget.max_turns)
            added += above.budgets.extra.max_turns or 0
        above = above.parent
    return (min(caps) if caps else DEFAULT_TURNS) + added


def own_caps(agent: AgentState) -> Budget:
    """The fields that are set in the agent's own budget, with what was added to them."""
    names: Any = attrs.fields_dict(Budget)
    return agent.budget if agent.budgets.extra is NO_BUDGET else Budget(**{name: cap(agent, name) for name in names})


def check_room_for_child(parent: AgentState, is_agent: bool, is_proxy: bool = False) -> None:
    """Raise `SpawnError` if a cap forbids one more child."""
    if is_proxy:
        return
    if is_agent and (depth := _too_deep(parent)) is not None:
        raise SpawnError(f"{parent.id} may not spawn: maxDepth allows {depth} levels of agents", limit="maxDepth")
    parent = parent.principal
    if parent.budget.max_children is not None and parent.started >= (most := cap(parent, "max_children")):
        raise SpawnError(f"{parent.id} may not spawn: maxChildren allows {most}", limit="maxChildren")


def _too_deep(parent: AgentState) -> int | None:
    """The `max_depth` that a child of `parent` would break."""
    levels, default, is_set = 1, DEFAULT_DEPTH, False
    above: AgentState | None = parent
    while above:
        levels += above.kind not in GROUPS and not above.spawn.is_proxy
        added = above.budgets.extra.max_depth or 0
        if above.budget.max_depth is None:
            default += added
        elif levels > above.budget.max_depth + added:
            return above.budget.max_depth + added
        else:
            is_set = True
        above = above.parent
    return default if levels > default and not is_set else None


def levels_left(parent: AgentState) -> int | None:
    """The levels of agents that a `max_depth` still allows under `parent`, if any is set."""
    levels, found = 0, []
    above: AgentState | None = parent
    while above:
        levels += above.kind not in GROUPS and not above.spawn.is_proxy
        if above.budget.max_depth is not None:
            found.append(above.budget.max_depth + (above.budgets.extra.max_depth or 0) - levels)
        above = above.parent
    return min(found, default=None)


class Slots(Mutable, Generic[T]):
    """The room under one handle's `max_concurrent`. Waiters are let in by their time of arrival."""

    owner: AgentState
    taken: int = 0
    queue: list[tuple[int, int, T]] = []

    def take(self) -> bool:
        """Take a slot, if one is free and nobody waits."""
        if self.queue or not self._has_room():
            return False
        self.taken += 1
        return True

    def enqueue(self, arrival: int, waiter: T) -> None:
        heapq.heappush(self.queue, (arrival, id(waiter), waiter))  # a wake that was stopped may come a second time

    def admit_waiting(self) -> Iterator[T]:
        while self.queue and self._has_room():
            self.taken += 1
            yield heapq.heappop(self.queue)[-1]

    def _has_room(self) -> bool:
        has_default = self.owner.parent and not self.owner.plan  # a program says itself how much runs at once
        most = cap(self.owner, "max_concurrent", DEFAULT_CONCURRENT if has_default else None)
        return most is None or self.taken < most


class Cap:
    """The room under one handle's `max_tokens`, or under its `max_cost_usd`."""

    def __init__(self, owner: AgentState, in_dollars: bool) -> None:
        self.owner, self.in_dollars = owner, in_dollars
        self.limit = "maxCost" if in_dollars else "maxTokens"
        self.calls = 0  # in flight
        self.reserved: Amount = 0  # by those calls
        self.waiting: deque[Claim] = deque()

    def spent(self) -> Any:
        owner = self.owner
        return (
            owner.spend.priced_usd + owner.spend.estimated_usd
            if self.in_dollars
            else owner.spend.total_tokens + owner.spend.estimated_tokens
        )

    def left(self) -> Any:
        return cap(self.owner, "max_cost_usd" if self.in_dollars else "max_tokens") - self.spent()

    def is_spent(self) -> bool:
        return bool(self.left() <= 0)

    def room_for(self, agent: AgentState, batched: bool) -> Room:
        """Each handle between the agent and the cap is taken to divide its part among its children.

        A map's children all end with their batch, so there the part is divided among those who are about to start.
        """
        sharers = 1 + agent.open_children
        while agent is not self.owner and agent.parent:
            agent = agent.parent
            expected = 1 if agent.kind != "map" else cap(agent, "max_concurrent") if batched else DEFAULT_CONCURRENT
            sharers *= max(agent.open_children, expected)
            if agent.turn and agent.turn.active_side_steps:  # it works beside them
                sharers *= 2
        return Room(self.left(), self.in_dollars, sharers)

    def admit_waiting(self) -> None:
        while self.waiting:
            claim = self.waiting[0]
            full = claim.measure() if claim.on_grant else []
            if self in full:
                return
            self.waiting.popleft()
            if claim.on_grant and claim.hold_or_wait(full):  # it has waited its turn here, and need not wait twice
                claim.on_grant()


class Claim:
    """One attempt's reservation."""

    on_grant: Callable[[], None] | None = None  # set while it waits
    void = False  # it passed a cap that was spent, so it has no room even if more has been added since
    too_small: Cap | None = None  # a cap under which a reply that was cut gets no more room

    def __init__(self, caps: Sequence[Cap], agent: AgentState, quote: Quote) -> None:
        self._caps, self._agent, self._quote = caps, agent, quote
        self._limit = 0
        self._amounts: dict[Cap, Amount] = {}
        self._is_held = False

    def measure(self) -> list[Cap]:
        """Size the reservation for the room that there is now. Return the caps under which it does not fit."""
        quote = self._quote
        rooms = {each: each.room_for(self._agent, quote.demand.batched) for each in self._caps}
        self._limit = quote.limit_within(list(rooms.values()))
        self._amounts = {each: quote.reservation(self._limit, room) for each, room in rooms.items()}
        self.too_small = next((each for each, room in rooms.items() if quote.is_too_small(room)), None)
        # Under a cap that is used up, every claim is granted as `void`, so that its turn learns of the limit and stops.
        return [
            each for each, room in rooms.items() if each.calls and 0 < room.left < each.reserved + self._amounts[each]
        ]

    def reserve(self) -> bool:
        """Reserve under every cap, or else join a queue. A newcomer does not pass those who wait."""
        return self.hold_or_wait([each for each in self._caps if each.waiting] or self.measure())

    def hold_or_wait(self, full: Sequence[Cap]) -> bool:
        if full:
            full[0].waiting.append(self)
            return False
        self._is_held = True
        for each, amount in self._amounts.items():
            each.calls += 1
            each.reserved += amount
            self.void |= each.is_spent()
        if not (self.void or self.too_small):
            self._quote.limit = self._limit
        return True

    def release(self) -> None:
        """Give the reservation back, or stop waiting for it."""
        was_held, self._is_held, self.on_grant = self._is_held, False, None
        if was_held:
            for each, amount in self._amounts.items():
                each.calls -= 1
                each.reserved = each.reserved - amount if each.calls else 0
        for each in self._caps:
            each.admit_waiting()
