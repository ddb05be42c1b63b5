"""The records of what a model says, and is told."""

from ..._values._inbox import render
from ..._values._model import Message, Stop
from .._changes import say_unread, turn_of
from .._dialogue import assembled
from .._state import AgentState, Call
from ._record import Record
from ._spending import Submitted


class Delivered(Record, tag="delivered"):
    """The model gets the unread results of its background tasks."""

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.answer.final = turn.answer.delivered = False
        say_unread(agent, turn)


class Steered(Record, tag="steered"):
    """The running turn takes the items that steer."""

    def apply(self, agent: AgentState) -> None:
        turn, taken = turn_of(agent), [letter for letter in agent.inbox if letter[1]]
        agent.inbox = [letter for letter in agent.inbox if not letter[1]]
        turn.undo.letters = [*turn.undo.letters, *taken]
        turn.answer.final = turn.answer.delivered = False
        agent.transcript.say({"role": "user", "content": render(item for item, _ in taken)})


class Rewrote(Record, tag="rewrote"):
    """`before_llm` replaced the transcript. A part is a new message, or a slice of the old transcript."""

    parts: list[tuple[int, int] | Message]

    def apply(self, agent: AgentState) -> None:
        agent.transcript.replace(assembled(self.parts, agent.transcript.messages))


class Replied(Record, tag="replied"):
    message: Message
    stop: Stop = "end"
    offered: list[str] | None = None
    unbilled: bool = False  # it came with no usage, so its cost is not known

    def apply(self, agent: AgentState) -> None:
        payer = agent if self.unbilled else None
        while payer and not payer.spend.unpriced:
            payer.spend.unpriced, payer = True, payer.parent
        turn, made = turn_of(agent), self.message.get("tool_calls") or ()
        if turn.submitted:
            Submitted.write_off(agent, turn)
        agent.transcript.say(self.message)
        agent.spend.turns += 1
        turn.replies += 1
        turn.answer.final = not made and self.stop == "end"
        text = self.message.get("content") or ""
        if text or turn.answer.final:
            turn.answer.text = text
        if self.stop not in ("end", "pause"):
            turn.answer.cut = self.stop
        if made:
            calls: list[Call] = []
            by = agent.speaker.name if agent.speaker else ""
            for call in made:
                agent.latest.numbered += 1
                function = call["function"]
                calls.append(
                    Call(agent.latest.numbered, len(calls), call["id"], function["name"], function["arguments"], by)
                )
            turn.calls, turn.ready, turn.unfinished, turn.offered = calls, calls.copy(), len(calls), self.offered


class Rejected(Record, tag="rejected"):
    """The answer goes back to the model. `attempt` says that the completion gate sent it."""

    reason: str
    attempt: bool = False

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.answer.final = turn.answer.delivered = False
        turn.answer.rejections += self.attempt
        agent.transcript.say({"role": "user", "content": self.reason})


class AskedAgain(Record, tag="again"):
    """The reply was empty, so the model is asked once more, with this `text`."""

    text: str

    def apply(self, agent: AgentState) -> None:
        turn = turn_of(agent)
        turn.answer.final, turn.answer.asked_again_at = False, turn.replies + 1
        agent.transcript.say({"role": "user", "content": self.text})


class Refused(Record, tag="refused"):
    """The messages at these `places` of the transcript are marked as refused. With no `cause`, they lose the mark."""

    places: list[int]
    cause: str | None = None

    def apply(self, agent: AgentState) -> None:
        messages = agent.transcript.messages.copy()  # the history shares the messages, and stays as it is
        for at in self.places:
            unmarked = {key: value for key, value in messages[at].items() if key != "refused"}
            messages[at] = unmarked | {"refused": self.cause} if self.cause else unmarked
        agent.transcript.replace(messages)


class InvalidOutput(Record, tag="invalid"):
    """A reply was meant as the answer, and is not of the output type."""

    def apply(self, agent: AgentState) -> None:
        turn_of(agent).answer.invalid_outputs += 1
