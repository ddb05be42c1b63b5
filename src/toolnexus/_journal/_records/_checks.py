"""The records of a text that a check has refused. They are stored, and neither has the text."""

from .._changes import turn_of
from .._state import BLOCKED, AgentState, Outcome
from . import Record, Replied

WITHHELD = "[An answer is left out here, because the application refused it.]"


class Blocked(Record, tag="blocked"):
    """The prompt of a called agent was refused, so it ends without a turn."""

    outcome: Outcome

    def apply(self, agent: AgentState) -> None:
        agent.outcome, agent.run.last_status = self.outcome, self.outcome.status


class Withheld(Record, tag="withheld"):
    """The model's reply was refused. A note takes its place, its calls do not run, and the turn is to end."""

    reason: str
    unbilled: bool = False

    def apply(self, agent: AgentState) -> None:
        Replied({"role": "assistant", "content": WITHHELD}, "pause", unbilled=self.unbilled).apply(agent)
        turn = turn_of(agent)
        turn.answer.text, turn.answer.cut = self.reason, BLOCKED
