"""What the runtime does when a handle goes on as another agent. `_turn/_handoffs.py` decides when."""

from .._actor._messages import Become
from .._budgets._clock import Meter
from .._budgets._limits import Limits
from .._journal._records._handoffs import SpeakerBudgeted
from .._values._budget import NO_BUDGET
from ._supervisor import attach_limits
from ._tree import Cell


def take_over(cell: Cell) -> None:
    """Give a running turn the settings and the caps of the agent that acts next."""
    agent = cell.agent
    assert agent.speaker is not None
    cell.send(Become(cell.actor.settings.as_acting(agent)))
    definition = cell.definition_of(agent.speaker.name)
    own = definition.budget if definition and definition.name != agent.name else NO_BUDGET
    if (budget := None if own is NO_BUDGET else own) != agent.speaker.budget:
        cell.record(SpeakerBudgeted(budget))
        cell.account = None
    assert cell.parent is not None
    if _kinds(cell.parent.limits.under(agent, cell.record)) == _kinds(cell.limits):  # each reads its size as it goes
        return
    if cell.meter:
        cell.meter.stop()
    attach_limits(cell)
    cell.account = None
    cell.meter = Meter(cell.limits.clocks) if cell.limits.clocks else None


def _kinds(limits: Limits) -> object:
    return [each.in_dollars for each in limits.spend_caps], len(limits.call_caps), len(limits.clocks)
