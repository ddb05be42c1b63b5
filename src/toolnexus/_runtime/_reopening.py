"""A called agent closes with its turn. If that turn did not come to an answer, its caller may open it again."""

from .._actor._messages import Reopen
from .._actor._outcomes import BUDGET_LIMITS
from .._definitions._definition import AgentDef
from .._journal._records._plans import ChildReopened
from .._journal._state import AgentState
from .._values._errors import HandleStateError
from ._spawning import announce, update_budget
from ._supervisor import attach_limits, run_out
from ._tree import Cell

_CAPS = {
    "maxTokens": "max_tokens",
    "maxCost": "max_cost_usd",
    "maxWallMs": "max_wall_ms",
    "maxToolCalls": "max_tool_calls",
}


def can_go_on(agent: AgentState) -> bool:
    """Whether a closed agent is worth more than a new one: it has its answer, or it failed or was stopped on the way.

    One that gave the wrong kind of answer is not, since a model repeats what its transcript shows.
    """
    if not (agent.closed and agent.outcome):
        return False
    if agent.outcome.status == "done" or agent.plan:
        return True
    if agent.latest.unfinished is None or any("refused" in message for message in agent.transcript.messages[-1:]):
        return False
    return agent.outcome.limit is None or agent.outcome.limit in BUDGET_LIMITS


def stopped_from_above(parent: Cell, child: AgentState) -> bool:
    """Whether a cap that binds the parent too has stopped the child, which has therefore not failed."""
    limit = child.outcome and child.outcome.limit
    if limit not in _CAPS:
        return limit == "allowance"
    spent = run_out(parent)
    return getattr(child.budget, _CAPS[limit]) is None or bool(spent and spent[1] == limit)


def reopen(parent: Cell, child: AgentState, definition: AgentDef, step: int | None = None) -> Cell:
    """Give a closed child a new actor. `Resume(reopen=True)` must follow."""
    if child.spawn.inherits_deps and parent.deps is None:
        raise HandleStateError(f"{child.id} had deps, which no store holds: pass deps= again")
    parent.send(Reopen(ChildReopened(child.id, step)))
    cell = parent.tree.add_cell(parent, child, parent.actor.settings.for_child(definition), parent.deps)
    if step is None:  # a step does this itself, with its own options
        update_budget(cell, definition)
        attach_limits(cell)
    announce(cell)
    return cell
