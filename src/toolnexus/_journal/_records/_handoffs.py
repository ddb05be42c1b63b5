"""The records of a handoff.

A handle keeps the `name` of its first agent for life. A handoff changes only its `speaker`: the agent whose definition
its turns run.
"""

from msgspec.structs import replace

from ..._values._budget import Budget
from .._changes import set_budget, spent_so_far
from .._state import AgentState
from .._state_parts import Speaker
from . import Record


class HandoffAsked(Record, tag="handing"):
    """The agent `to` is to take over before the next model call. Work that is under way finishes first."""

    to: str
    reason: str = ""

    def apply(self, agent: AgentState) -> None:
        agent.speaker = replace(agent.speaker or Speaker(agent.name), successor=(self.to, self.reason))


class HandedOff(Record, tag="handoff"):
    """The handle goes on as the agent `to`, in place of the agent `by`."""

    by: str
    to: str
    reason: str = ""

    def apply(self, agent: AgentState) -> None:
        old = agent.speaker or Speaker(agent.name)
        if agent.outcome and not agent.outcome.agent:
            agent.outcome = replace(agent.outcome, agent=old.name)
        if self.to == old.name:
            agent.speaker = replace(old, successor=None)
        else:
            agent.speaker = Speaker(self.to, tuple(sorted({*old.earlier, old.name})), spent_so_far(agent))
        agent.transcript.soul = (
            agent.transcript.soul or ""
        )  # a system message of the host's stays, and the new agent's soul joins it
        set_budget(agent, agent.budgets.given, agent.budgets.defined)
        agent.spend.out_of_calls &= old.budget is None


class SpeakerBudgeted(Record, tag="speakerbudget"):
    """The code gives the agent that has taken over this budget of its own."""

    budget: Budget | None = None

    def apply(self, agent: AgentState) -> None:
        assert agent.speaker is not None
        agent.speaker, agent.spend.out_of_calls = replace(agent.speaker, budget=self.budget), False
        set_budget(agent, agent.budgets.given, agent.budgets.defined)
