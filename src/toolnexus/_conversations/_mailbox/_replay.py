"""The events of a message, worked out from the journal. Any replica can do this, and gets the same events."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ..._definitions._result import make_result
from ..._journal import _records as records
from ..._journal._codec import replay
from ..._journal._state import AgentState, Call
from ..._runtime._events import DoneEvent, Event, RetryEvent, SpawnedEvent, TextEvent, events_of, result_events
from ..._values._errors import ToolnexusError
from .._conversation import Resumer, Shared
from .._storage import new_root
from ._cursor import Cursor, crc_of


class _Forgets(msgspec.Struct):
    forgotten: list[str] = []  # only the record of a rewind has any


def after_rewind(lines: Sequence[bytes], id: str) -> int:
    """The number of records up to the last that rewound this id. What they have of it was an earlier message."""
    decode = msgspec.json.Decoder(tuple[float, str, _Forgets]).decode
    found = (at for at, line in enumerate(lines, 1) if b'"rewound"' in line and id in decode(line)[2].forgotten)
    return max(found, default=0)


def is_of(agent: AgentState | None, id: str) -> bool:
    """Whether the agent's latest work is for the message with this stored id."""
    return agent is not None and any(origin.message_id == id for origin in agent.latest.origins)


class Replay:
    """It is given a conversation's records from the first, since the events of a record depend on those before it."""

    def __init__(self, shared: Shared, key: str, cursor: Cursor) -> None:
        self._shared, self._key, self._cursor = shared, key, cursor
        self._root = new_root()
        self._count = 0
        self._calls: dict[str, Sequence[Call]] = {}  # of each handle's turn, as of its latest record
        self._finished: set[Call] = set()

    @property
    def agent(self) -> AgentState | None:
        return next(iter(self._root.children.values()), None)

    def apply(self, lines: Iterable[bytes], wanted: str | bool) -> Iterator[Event]:
        """Yield the events after the cursor: of all these records, of none, or of the message with this stored id."""
        for _, agent, record in replay(self._key, self._root, lines):
            self._count += 1
            calls, self._calls[agent.id] = self._calls.get(agent.id, ()), agent.turn.calls if agent.turn else ()
            if isinstance(record, records.Finished):
                self._finished.add(calls[record.call])
            if isinstance(wanted, str) and not is_of(self.agent, wanted):
                continue
            if wanted and self._count >= self._cursor.record:
                yield from self._new_events(agent, record, calls)

    def _new_events(self, agent: AgentState, record: records.Record, calls: Sequence[Call]) -> Iterator[Event]:
        cursor = self._cursor
        known = cursor.events if self._count == cursor.record else 0
        if self._count > cursor.record:
            if isinstance(record, records.Replied):
                yield from self._text(agent, agent.spend.turns - 1, record.message.get("content") or "")
            elif isinstance(record, records.Ended):
                yield from self._text(agent, agent.spend.turns, record.partial)
        for event in list(self._recorded_events(agent, record, calls))[known:]:
            yield cursor.advance(event, self._count, agent.spend.turns if event.handle_id == agent.id else 0)

    def _text(self, agent: AgentState, reply: int, text: str) -> Iterator[Event]:
        """What the listener lacks of a reply. If it has the start of another try, it is told to discard that."""
        cursor, known = self._cursor, self._cursor.texts.get(agent.id)
        if known and known.reply > reply:
            return
        if known and known.reply == reply:
            if len(text) >= known.length and crc_of(text[: known.length]) == known.crc:
                text = text[known.length :]
            else:
                error = ToolnexusError("the reply was cut short")
                yield cursor.advance(RetryEvent(agent.id, agent.speaker_name, error, 0), 0, reply)
        if text:
            yield cursor.advance(TextEvent(agent.id, agent.speaker_name, text), 0, reply)

    def _recorded_events(self, agent: AgentState, record: records.Record, calls: Sequence[Call]) -> Iterator[Event]:
        key, definition = self._key, self._shared.registry.get(agent.name)
        yield from events_of(record, calls, agent, definition, key)
        if isinstance(record, records.Spawned):
            child = next(reversed(agent.children.values()))
            call_id = child.call.unique_id(key, agent) if child.call and child.call.number else None
            yield SpawnedEvent(child.id, child.name, agent.id, call_id)
        if isinstance(record, records.Ended):
            yield from result_events([call for call in calls if call not in self._finished], agent, definition, key)
        if isinstance(record, records.Ended | records.Parked) and agent.outcome and agent is not self.agent:
            result = make_result(Resumer(self._shared.face, key), key, agent, definition, agent.outcome)
            yield DoneEvent(agent.id, agent.speaker_name, result)
