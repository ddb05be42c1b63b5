"""The caps that bind a handle: its own and its ancestors'."""

from collections.abc import Callable

import trio
from msgspec import Struct

from .._journal._records import Record
from .._journal._state import AgentState
from .._values._budget import NO_BUDGET
from ._clock import WallClock
from ._ledger import Cap


class Account(Struct):
    """Where one handle's budget stands with `on_budget`."""

    negotiation: trio.Event | None = None  # while `on_budget` is being asked
    declined: frozenset[str] = frozenset()  # the limits to which it said no
    stopped_by: str | None = None  # the limit that its subtree has been stopped for
    unpriced: frozenset[str] = frozenset()  # of a run or a map: the models that were found to have no price
    nested_runs: trio.CapacityLimiter | None = None  # holds the runs inside its tools to its `max_concurrent`


class Limits(Struct, frozen=True):
    """Each tuple runs from the root down. A handle with no such cap of its own shares its parent's `Limits`."""

    spend_caps: tuple[Cap, ...] = ()
    call_caps: tuple[AgentState, ...] = ()
    clocks: tuple[WallClock, ...] = ()

    def under(self, agent: AgentState, record: Callable[[Record], None]) -> "Limits":
        """These, and the agent's own caps."""
        budget = agent.budget
        if budget is NO_BUDGET:
            return self
        units = (False, budget.max_tokens), (True, budget.max_cost_usd)
        caps = tuple(Cap(agent, in_dollars) for in_dollars, most in units if most is not None)
        if not caps and budget.max_tool_calls is None and budget.max_wall_ms is None:
            return self
        return Limits(
            self.spend_caps + caps,
            self.call_caps if budget.max_tool_calls is None else (*self.call_caps, agent),
            self.clocks if budget.max_wall_ms is None else (*self.clocks, WallClock(agent, record)),
        )


NO_LIMITS = Limits()
