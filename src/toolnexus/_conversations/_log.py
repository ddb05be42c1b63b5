"""A conversation's dialogue and checkpoints, worked out from its agent's records.

A stored conversation pays for this only when it is asked for: its journal is then replayed through a new `Log`. With no
store there is no journal, so one `Log` watches the records as they are made.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import msgspec

from .._journal import _records as records
from .._journal._dialogue import Checkpoint, Line, Role, first_said
from .._journal._records._edits import Appended, Forked, Rewound
from .._journal._records._plans import Joined, Returned
from .._journal._state import AgentState, Call, Turn
from .._journal._state_parts import NO_ORIGIN, Content, Letter, Mutable
from .._turn._hooks import as_parts
from .._values._model import Message


class Log(Mutable):
    lines: list[Line] = []
    checkpoints: list[Checkpoint] = []  # one for each message that has an id

    # The latest transcript that the checkpoints account for: the list, its length then, and that place in the history.
    _known: tuple[list[Message], int, int] | None = None
    _wake: records.Woken | None = None
    _turn: Turn | None = None
    _steering: Sequence[Letter] = ()  # the inbox, as `Steered` will find it
    _reply_from: int | None = None  # the first line of the turn's latest reply
    _now: float = 0

    def note(self, agent: AgentState, record: records.Record, at: float | None = None) -> None:
        """Take in a record that has just been applied."""
        if (handler := _HANDLERS.get(type(record))) and agent.parent and agent.parent.kind == "root":
            self._now = at or time.time()
            handler(self, agent, record)

    def index_of(self, message_id: str) -> int | None:
        """The message's checkpoint. One that was left out and then sent again has two, of which the later counts."""
        latest_first = reversed(range(len(self.checkpoints)))
        return next((at for at in latest_first if self.checkpoints[at].message_id == message_id), None)

    def checkpoint_of(self, agent: AgentState, messages: list[Message], length: int, place: int) -> Checkpoint:
        """What would follow the latest checkpoint, where the transcript is `messages[:length]`."""
        checkpoint = Checkpoint(None, place, outcome=agent.outcome, inbox=agent.inbox, deferred=tuple(agent.detached))
        checkpoint.speaker = agent.speaker
        known, known_length, known_place = self._known or ([], 0, 0)
        if messages is not known:  # a transcript is only ever appended to, or replaced by another list
            history = agent.transcript.history or []
            first = first_said(history)
            expected = [*known[:known_length], *history[first + known_place : first + place]]
            checkpoint.parts, checkpoint.soul = as_parts(expected, expected, messages[:length]), agent.transcript.soul
        return checkpoint

    def _add_checkpoint(self, agent: AgentState, id: str, messages: list[Message], length: int, end: int) -> Checkpoint:
        place = _place(agent, end)
        self.checkpoints.append(checkpoint := self.checkpoint_of(agent, messages, length, place))
        checkpoint.message_id, self._known = id, (messages, length, place)
        return checkpoint

    def _add_checkpoint_before_last(self, agent: AgentState, id: str | None) -> None:
        """For a message that starts no turn, and is the last of the history."""
        if id is not None:
            ends = len(agent.transcript.messages) - 1, len(agent.transcript.history or ()) - 1
            self._add_checkpoint(agent, id, agent.transcript.messages, *ends).is_in_turn = agent.turn is not None

    def _add_line(self, agent: AgentState, role: Role, content: Content, id: str | None, author: str | None) -> None:
        self.lines.append(Line(role, content, id, author, self._now, _place(agent) - 1))

    def _add_steered(self, agent: AgentState, letters: Iterable[Letter]) -> None:
        for item, steers in letters:
            if steers and item.trusted and item.from_ == "user":
                self._add_line(agent, "user", item.text, None, None)

    def _add_reply(self, agent: AgentState, text: str | None) -> None:
        if text and not text.isspace():
            self._add_line(agent, "assistant", text, agent.origin.message_id, agent.speaker_name)

    def _drop_lines(self, place: int) -> None:
        while self.lines and self.lines[-1].place >= place:
            self.lines.pop()

    def _drop_reply(self) -> None:
        if (start := self._reply_from) is not None:
            self.lines[start:] = [line for line in self.lines[start:] if line.role == "user"]

    def _on_woken(self, agent: AgentState, record: records.Woken) -> None:
        self._wake = record

    def _on_began(self, agent: AgentState, record: records.Began) -> None:
        wake, turn = self._wake, agent.turn
        self._wake, self._turn = None, turn
        if wake is None or turn is None or turn.body:
            return
        origin = wake.origin or NO_ORIGIN
        id = origin.message_id
        goes_on = wake.prompt is None and self.checkpoints and self.checkpoints[-1].message_id == id
        if id is not None and not goes_on:
            checkpoint = self._add_checkpoint(agent, id, turn.undo.before, turn.undo.mark, turn.undo.history_mark)
            checkpoint.inbox = [*turn.undo.letters, *agent.inbox] if agent.inbox else turn.undo.letters
            checkpoint.deferred = (*taken_up(agent), *agent.detached)
        self._add_steered(agent, turn.undo.letters)
        if wake.prompt is not None and not origin.is_mail:
            self._add_line(agent, "user", wake.prompt, id, None)

    def _on_posted(self, agent: AgentState, record: records.Posted) -> None:
        self._steering = agent.inbox

    def _on_steered(self, agent: AgentState, record: records.Steered) -> None:
        self._add_steered(agent, self._steering)

    def _on_replied(self, agent: AgentState, record: records.Replied) -> None:
        self._reply_from = len(self.lines)
        self._add_reply(agent, record.message.get("content"))

    def _on_finished(self, agent: AgentState, record: records.Finished) -> None:
        self._add_reply(agent, record.final)

    def _on_rejected(self, agent: AgentState, record: records.Rejected) -> None:
        self._drop_reply()

    def _on_refused(self, agent: AgentState, record: records.Refused) -> None:
        if record.cause and any(agent.transcript.messages[at]["role"] == "assistant" for at in record.places):
            self._drop_reply()

    def _on_ended(self, agent: AgentState, record: records.Ended) -> None:
        turn, outcome = self._turn, record.outcome
        if record.partial:
            self._add_reply(agent, record.partial)
        elif outcome.limit in ("completion", "output"):  # its last answer was rejected too
            self._drop_reply()
        elif turn and outcome.status == "interrupted" and not (turn.replies or record.keeps_prompt):
            self._drop_lines(_place(agent, turn.undo.history_mark))
        self._turn = self._reply_from = None

    def _on_joined(self, agent: AgentState, record: Joined) -> None:
        self._add_checkpoint_before_last(agent, agent.origin.message_id)
        if not agent.origin.is_mail:
            self._add_line(agent, "user", record.text, agent.origin.message_id, None)

    def _on_returned(self, agent: AgentState, record: Returned) -> None:
        self._add_reply(agent, record.text)

    def _on_appended(self, agent: AgentState, record: Appended) -> None:
        self._add_checkpoint_before_last(agent, record.message_id)
        self._add_line(agent, record.role, record.content, record.message_id, record.author)

    def _on_rewound(self, agent: AgentState, record: Rewound) -> None:
        at = self.index_of(record.before)
        assert at is not None
        self.checkpoints = without_ids(self.checkpoints[: at + 1], record.forgotten)
        self._drop_lines(record.place)
        self._known = agent.transcript.messages, len(agent.transcript.messages), record.place

    def _on_forked(self, agent: AgentState, record: Forked) -> None:
        self.lines, self.checkpoints = list(record.lines), list(record.checkpoints)
        self._known = agent.transcript.messages, len(agent.transcript.messages), len(record.said)


def taken_up(agent: AgentState) -> Sequence[Call]:
    """The deferred calls that the turn has taken up, and that are not through yet."""
    return agent.turn.calls if agent.turn and agent.turn.late else ()


def without_ids(checkpoints: Sequence[Checkpoint], ids: Iterable[str]) -> list[Checkpoint]:
    """A checkpoint whose message is gone stays, with no id, since the later ones build on its transcript."""
    gone = set(ids)
    return [msgspec.structs.replace(each, message_id=None) if each.message_id in gone else each for each in checkpoints]


def _place(agent: AgentState, index: int | None = None) -> int:
    """An index of the history, by default its end, as a place."""
    history = agent.transcript.history or ()
    return (len(history) if index is None else index) - first_said(history)


_HANDLERS: Final[dict[type, Callable[[Log, AgentState, Any], None]]] = {
    records.Woken: Log._on_woken,
    records.Began: Log._on_began,
    records.Posted: Log._on_posted,
    records.Steered: Log._on_steered,
    records.Replied: Log._on_replied,
    records.Finished: Log._on_finished,
    records.Rejected: Log._on_rejected,
    records.Refused: Log._on_refused,
    records.Ended: Log._on_ended,
    Joined: Log._on_joined,
    Returned: Log._on_returned,
    Appended: Log._on_appended,
    Rewound: Log._on_rewound,
    Forked: Log._on_forked,
}
