"""The records of caps, and of what counts against them."""

from decimal import Decimal

from ..._values._budget import NO_BUDGET, Budget, Estimate, added, fields_set, tighter
from ..._values._model import EXACT, Usage
from .._changes import set_budget, spent_so_far, turn_of
from .._state import AgentState, Turn
from .._state_parts import ZERO, StoredAllowance
from ._record import Record


class Spent(Record, tag="spent"):
    """One attempt at a model call was billed, or is taken to be."""

    usage: Usage | None = None
    estimated: int = 0
    estimated_usd: Decimal = ZERO

    def apply(self, agent: AgentState) -> None:
        usage = self.usage
        if usage:
            agent.spend.own_tokens += usage.total_tokens
        payer: AgentState | None = agent
        while payer:
            if usage:
                payer.spend.prompt_tokens += usage.prompt_tokens
                payer.spend.completion_tokens += usage.completion_tokens
                payer.spend.total_tokens += usage.total_tokens
                payer.spend.cache_read_tokens += usage.cache_read_tokens
                payer.spend.cache_write_tokens += usage.cache_write_tokens
                payer.spend.reasoning_tokens += usage.reasoning_tokens
                if usage.cost is None:
                    payer.spend.unpriced = True
                else:
                    payer.spend.priced_usd = EXACT.add(payer.spend.priced_usd, usage.cost)
            else:
                payer.spend.estimated_tokens += self.estimated
                if self.estimated_usd:
                    payer.spend.estimated_usd = EXACT.add(payer.spend.estimated_usd, self.estimated_usd)
            payer = payer.parent


class InFlight(Record, tag="inflight"):
    """A model call with this estimate leaves. When it ends, the same amounts are recorded with a minus."""

    tokens: int
    usd: Decimal = ZERO

    def apply(self, agent: AgentState) -> None:
        before = agent.spend.in_flight or Estimate(0)
        tokens = before.tokens + self.tokens
        agent.spend.in_flight = Estimate(tokens, EXACT.add(before.usd or ZERO, self.usd)) if tokens else None


class Submitted(Record, tag="submitted"):
    """The turn's model call is in a provider's batch, and `ticket` is how to collect it. With none, it no longer is."""

    ticket: str | None = None
    tokens: int = 0
    usd: Decimal = ZERO

    def apply(self, agent: AgentState) -> None:
        turn_of(agent).submitted = (self.ticket, Estimate(self.tokens, self.usd)) if self.ticket else None

    @staticmethod
    def write_off(agent: AgentState, turn: Turn) -> None:
        """Charge the estimate of a call that the turn will never collect."""
        assert turn.submitted
        (_, cost), turn.submitted = turn.submitted, None
        Spent(None, cost.tokens, cost.usd or ZERO).apply(agent)


class NestedWork(Record, tag="nested"):
    """What a run inside one of the agent's tools has used. It counts as a child's would."""

    usage: Usage | None = None
    estimated: int = 0
    estimated_usd: Decimal = ZERO
    unbilled: bool = False
    tool_calls: int = 0
    runs: int = 0

    def apply(self, agent: AgentState) -> None:
        own_tokens = agent.spend.own_tokens
        Spent(self.usage, self.estimated, self.estimated_usd).apply(agent)
        agent.spend.own_tokens = own_tokens
        agent.spawned += self.runs
        agent.principal.started += self.runs
        payer: AgentState | None = agent
        while payer:
            payer.spend.tool_calls += self.tool_calls
            payer.spend.unpriced |= self.unbilled
            payer = payer.parent


class Extended(Record, tag="extended"):
    """The agent gets more budget. With `replace`, continued work gets this budget in place of its previous one."""

    budget: Budget
    replace: bool = False

    def apply(self, agent: AgentState) -> None:
        if self.replace:
            set_budget(agent, self.budget, agent.budgets.defined)
        else:
            agent.budgets.extra = added(agent.budgets.extra, self.budget)
        if self.replace or self.budget.max_tool_calls:
            agent.spend.out_of_calls = False


class Budgeted(Record, tag="budgeted"):
    """The next wake has this budget, counted from what has been spent so far.

    With `again` it changes the caps of the latest wake, which are counted from where they were.
    """

    budget: Budget
    again: bool = False

    def apply(self, agent: AgentState) -> None:
        # What `on_budget` added to the last message's caps goes with them.
        lasting = {
            name: getattr(agent.budgets.extra, name)
            for name in fields_set(tighter(agent.budgets.given, agent.budgets.defined))
        }
        spent = fields_set((self.again and agent.budgets.message_start) or spent_so_far(agent))
        caps = fields_set(self.budget)
        for name in caps.keys() & spent.keys():
            caps[name] = max(caps[name] + spent[name] - (lasting.get(name) or 0), 0)
        if self.again and Budget(**(caps := fields_set(agent.budgets.message) | caps)) == agent.budgets.message:
            return
        agent.budgets.extra = Budget(**lasting) if any(lasting.values()) else NO_BUDGET
        agent.budgets.message, agent.budgets.message_start = (
            (Budget(**caps), Budget(**spent)) if caps else (NO_BUDGET, None)
        )
        set_budget(agent, agent.budgets.given, agent.budgets.defined)
        agent.spend.out_of_calls = False


class AllowancesSet(Record, tag="drawing"):
    """The agent's subtree draws on these allowances: each a name, spelled in ASCII, with its caps."""

    allowances: list[StoredAllowance]

    def apply(self, agent: AgentState) -> None:
        agent.budgets.allowances = self.allowances


class OutOfCalls(Record, tag="outofcalls"):
    """The agent's `max_tool_calls` has refused a call in its subtree."""

    def apply(self, agent: AgentState) -> None:
        agent.spend.out_of_calls = True


class Timed(Record, tag="timed"):
    """The time used so far under the agent's `max_wall_ms`."""

    wall_ms: float

    def apply(self, agent: AgentState) -> None:
        agent.spend.wall_ms = self.wall_ms
