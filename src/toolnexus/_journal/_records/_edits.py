"""The records with which the host edits a conversation between turns."""

from collections.abc import Mapping, Sequence

from ..._values._model import Message
from .._changes import set_budget, with_soul
from .._dialogue import Checkpoint, Line, Parts, Role, assembled, first_said, transcript_at
from .._state import AgentState, Outcome, Receipt
from .._state_parts import Content, Letter, Speaker
from . import Record


class Appended(Record, tag="appended"):
    """A person has said something that no turn answers."""

    role: Role
    content: Content
    author: str | None = None
    message_id: str | None = None
    digest: str = ""

    def apply(self, agent: AgentState) -> None:
        agent.transcript.say({"role": self.role, "content": self.content})
        if agent.plan is None:  # a workflow does not read the transcript, and so goes on as it would have
            _forget_latest_turn(agent)
        if self.message_id is not None:
            receipt = agent.receipt(self.digest)
            receipt.outcome = Outcome("done")
            _note_receipts(agent, {self.message_id: receipt})


class Accepted(Record, tag="accepted"):
    """An id that has no turn of its own is taken: that of steering text, or of one attempt at a message."""

    message_id: str
    digest: str = ""

    def apply(self, agent: AgentState) -> None:
        receipt = agent.receipt(self.digest)
        receipt.outcome, receipt.requests = Outcome("done"), []
        _note_receipts(agent, {self.message_id: receipt})


class Rewound(Record, tag="rewound"):
    """The conversation is as it was `before` a message, except for what it has spent.

    `place` says how much of the history stays. The `forgotten` message ids can be used again, and the detached steps
    with the numbers in `dropped` never run.
    """

    before: str
    place: int
    transcript: Parts
    forgotten: list[str]
    soul: str | None = None
    outcome: Outcome | None = None
    inbox: Sequence[Letter] = ()
    dropped: list[int] = []
    speaker: Speaker | None = None

    def apply(self, agent: AgentState) -> None:
        for call in agent.detached:
            if call.number in self.dropped:
                agent.run.set_request(agent, call, None)
        agent.detached = [call for call in agent.detached if call.number not in self.dropped]
        history = agent.transcript.history or []
        said = history[first_said(history) :][: self.place]
        _start_from(agent, assembled(self.transcript, agent.transcript.messages), self.soul, said)
        _stand_as(agent, self.outcome, self.inbox, self.speaker)
        _note_receipts(agent, dict.fromkeys(self.forgotten))


class Forked(Record, tag="forked"):
    """A new conversation starts as another stood at the last of these `checkpoints`.

    It holds all that it needs, so that either conversation can be deleted. `said` is the history after the soul.
    """

    said: list[Message]
    lines: list[Line]
    checkpoints: list[Checkpoint]
    receipts: dict[str, Receipt]
    turns: int
    own_tokens: int
    prompt: Content | None = None  # the first, which is the conversation's title

    def apply(self, agent: AgentState) -> None:
        _start_from(agent, *transcript_at(self.checkpoints, self.said), self.said)
        last = self.checkpoints[-1]
        _stand_as(agent, last.outcome, last.inbox, last.speaker)
        agent.transcript.first_prompt, agent.spend.turns, agent.spend.own_tokens = (
            self.prompt,
            self.turns,
            self.own_tokens,
        )
        _note_receipts(agent, self.receipts)


def _start_from(agent: AgentState, transcript: list[Message], soul: str | None, said: list[Message]) -> None:
    agent.transcript.replace(transcript)
    agent.transcript.soul, agent.transcript.latest_prompt, agent.plan = soul, None, None
    if agent.transcript.history is not None:
        agent.transcript.history = [*with_soul([], None, soul or ""), *said]
    _forget_latest_turn(agent)


def _stand_as(agent: AgentState, outcome: Outcome | None, inbox: Sequence[Letter], speaker: Speaker | None) -> None:
    agent.outcome, agent.inbox = outcome, inbox
    if speaker or agent.speaker:  # a handle that has had a speaker keeps one, so that its next turn looks at it
        agent.speaker, agent.spend.out_of_calls = speaker or Speaker(agent.name), False
        set_budget(agent, agent.budgets.given, agent.budgets.defined)
    agent.run.last_status = outcome.status if outcome and outcome.status != "pending" else "idle"


def _forget_latest_turn(agent: AgentState) -> None:
    """No repeat of its message or of its answers can carry it on."""
    agent.latest.unfinished, agent.latest.origins, agent.latest.answered, agent.latest.calls_made = None, (), (), ()


def _note_receipts(agent: AgentState, receipts: Mapping[str, Receipt | None]) -> None:
    agent.run.receipts = agent.run.receipts or {}
    agent.run.receipts.update(receipts)
