"""The budget ledger. It has no I/O and no tasks: the supervisor does the waiting and the stopping.

Before a model call, a `Claim` reserves its likely cost in every pool above it, in all or in none. Tokens and dollars
are two units of that one reservation: a pool counts one of them. A claim that does
not fit waits in the first pool that has no room, and is looked at again only when that pool gets some. So ten
thousand waiting calls cost no more each than ten, and one cap never holds up the calls under another.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Generic, Literal, TypeVar

import attrs

from .._base._budget import NO_BUDGET, Budget, Estimate
from .._base._errors import SpawnError
from .._base._state import GROUPS, AgentState, Mutable

T = TypeVar("T")

Field = Literal[
    "max_turns", "max_tokens", "max_cost_usd", "max_tool_calls", "max_wall_ms", "max_children", "max_concurrent"
]

DEFAULT_TURNS = 20
DEFAULT_CONCURRENT = 32
DEFAULT_DEPTH = 5
MAX_GROWTH = 10  # with no price, a call reserves at most this many times the dearest so far


def cap(agent: AgentState, field: Field, default: Any = None) -> Any:
    """A field of the agent's own budget, with what was added to it. Adding to no cap leaves none."""
    base = getattr(agent.budget, field)
    if base is None and (base := default) is None:
        return None
    return base + (getattr(agent.extra, field) or 0)


def turn_cap(agent: AgentState) -> int:
    """The tightest `max_turns` of the agent, its map and its runtime. What is added to any of them counts."""
    caps, added = [], 0
    above: AgentState | None = agent
    while above:
        has_budget = above.budget is not NO_BUDGET or above.extra is not NO_BUDGET
        if has_budget and (above is agent or above.kind in GROUPS):
            if above.budget.max_turns is not None:
                caps.append(above.budget.max_turns)
            added += above.extra.max_turns or 0
        above = above.parent
    return (min(caps) if caps else DEFAULT_TURNS) + added


def own_caps(agent: AgentState) -> Budget:
    """The fields that are set in the agent's own budget, with what was added to them."""
    names: Any = attrs.fields_dict(Budget)
    return agent.budget if agent.extra is NO_BUDGET else Budget(**{name: cap(agent, name) for name in names})


def check_room_for_child(parent: AgentState, is_agent: bool) -> None:
    """Raise `SpawnError` if a cap forbids one more child."""
    if is_agent and (depth := _too_deep(parent)) is not None:
        raise SpawnError(f"{parent.id} may not spawn: maxDepth allows {depth} levels of agents", limit="maxDepth")
    if parent.budget.max_children is not None and parent.spawned >= (most := cap(parent, "max_children")):
        raise SpawnError(f"{parent.id} may not spawn: maxChildren allows {most}", limit="maxChildren")


def _too_deep(parent: AgentState) -> int | None:
    """The `max_depth` that a child of `parent` would break."""
    levels, default, is_set = 1, DEFAULT_DEPTH, False
    above: AgentState | None = parent
    while above:
        levels += above.kind not in GROUPS
        added = above.extra.max_depth or 0
        if above.budget.max_depth is None:
            default += added
        elif levels > above.budget.max_depth + added:
            return above.budget.max_depth + added
        else:
            is_set = True
        above = above.parent
    return default if levels > default and not is_set else None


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
        most = cap(self.owner, "max_concurrent", DEFAULT_CONCURRENT if self.owner.parent else None)
        return most is None or self.taken < most


class Price:
    """The cost of the most expensive call so far for one agent definition, in tokens and in dollars."""

    tokens: int | None = None
    usd: Decimal | None = None
    usd_per_token = Decimal(0)

    def note(self, charged: Estimate | None) -> None:
        if charged:
            self.tokens = max(charged.tokens, self.tokens or 0)
        if charged and charged.usd is not None:
            self.usd = max(charged.usd, self.usd or Decimal(0))
            self.usd_per_token = max(charged.usd / (charged.tokens or 1), self.usd_per_token)

    def likely(self, estimate: Estimate) -> Estimate:
        tokens, usd = max(estimate.tokens, self.tokens or 0), estimate.usd
        if usd is None and self.usd is not None:  # the model has no price, and reports each call's cost
            usd = min(self.usd_per_token * tokens, self.usd * MAX_GROWTH)
        return Estimate(tokens, usd if self.usd is None else max(usd or self.usd, self.usd))

    def knows_tokens(self, estimate: Estimate) -> bool:
        return estimate.bounded or self.tokens is not None

    def knows_usd(self, estimate: Estimate) -> bool:
        return self.usd is not None or (estimate.usd is not None and self.knows_tokens(estimate))


class Pool:
    def __init__(self) -> None:
        self.calls = 0  # in flight
        self.reserved: Any = 0  # by those calls
        self.waiting: deque[Claim] = deque()

    def share(self, cost: Estimate) -> Any:
        """What such a call takes of this pool."""
        return 0

    def fits(self, claim: "Claim") -> bool:
        raise NotImplementedError

    def is_spent(self) -> bool:
        return False

    def admit_waiting(self) -> None:
        while self.waiting:
            claim = self.waiting[0]
            if claim.on_grant and not self.fits(claim):
                return
            self.waiting.popleft()
            if claim.on_grant and claim.reserve(self):
                claim.on_grant()


class Cap(Pool):
    """The room under one handle's `max_tokens`, or under its `max_cost_usd`."""

    def __init__(self, owner: AgentState, in_dollars: bool) -> None:
        super().__init__()
        self.owner, self.in_dollars = owner, in_dollars
        self.limit = "maxCost" if in_dollars else "maxTokens"
        self.probes: dict[Price, Probe] = {}

    def spent(self) -> Any:
        owner = self.owner
        return (
            owner.priced_usd + owner.estimated_usd if self.in_dollars else owner.total_tokens + owner.estimated_tokens
        )

    def left(self) -> Any:
        return cap(self.owner, "max_cost_usd" if self.in_dollars else "max_tokens") - self.spent()

    def share(self, cost: Estimate) -> Any:
        return cost.usd or 0 if self.in_dollars else cost.tokens

    def fits(self, claim: "Claim") -> bool:
        # When the cap is used up, every claim is granted as `void`, so that its turn learns of the limit and stops.
        return not self.calls or self.reserved + self.share(claim.likely()) <= self.left() or self.is_spent()

    def is_spent(self) -> bool:
        return bool(self.left() <= 0)


class Probe(Pool):
    """Lets the calls that share a cap run one at a time, until their price is known."""

    def fits(self, claim: "Claim") -> bool:
        return claim.is_known() or not self.calls


class Claim:
    """One attempt's reservation."""

    held: Estimate | None = None
    void = False  # it passed a pool that was spent, so it has no room even if more has been added since
    on_grant: Callable[[], None] | None = None  # set while it waits

    def __init__(self, caps: Sequence[Cap], price: Price, estimate: Estimate) -> None:
        self.pools: Sequence[Pool] = caps
        self.price, self.estimate = price, estimate
        self._in_dollars = any(pool.in_dollars for pool in caps)
        if not self.is_known():
            # With no price at all, nothing can be reserved, so even calls of different agents go one at a time.
            unpriced = self._in_dollars and estimate.usd is None
            self.pools = [caps[0].probes.setdefault(_NO_PRICE if unpriced else price, Probe()), *caps]

    def is_known(self) -> bool:
        return self.price.knows_usd(self.estimate) if self._in_dollars else self.price.knows_tokens(self.estimate)

    def likely(self) -> Estimate:
        return self.price.likely(self.estimate)

    def reserve(self, first_in: Pool | None = None) -> bool:
        """Reserve in every pool, or else join the queue of the one that has no room."""
        for pool in self.pools:
            # A newcomer takes its place in a queue; one that has waited its turn elsewhere need not wait twice.
            if not pool.fits(self) or (first_in is None and pool.waiting):
                pool.waiting.append(self)
                return False
        self.held = self.likely()
        for pool in self.pools:
            pool.calls += 1
            pool.reserved += pool.share(self.held)
            self.void |= pool.is_spent()
        return True

    def release(self, charged: Estimate | None = None) -> None:
        """Give the reservation back, or stop waiting for it."""
        held, self.held, self.on_grant = self.held, None, None
        self.price.note(charged)
        if held:
            for pool in self.pools:
                pool.calls -= 1
                pool.reserved = pool.reserved - pool.share(held) if pool.calls else 0
        for pool in self.pools:
            pool.admit_waiting()


_NO_PRICE = Price()
