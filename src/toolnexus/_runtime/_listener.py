"""The event queue between the agents and one listener. Agents never wait for the listener."""

from collections import deque
from typing import Self

import trio

from .._util._tasks import ki_protected
from .._values._errors import ListenerLagged
from ._events import Event, ReasoningEvent, TextEvent

JOIN_FROM = 32  # waiting events from which a listener counts as lagging
MAX_WAITING = 100_000

_Joined = tuple[TextEvent | ReasoningEvent, list[str]]


@ki_protected
class Events:
    """An async iterator of events. It ends when its handle closes or the runtime is left."""

    def __init__(self) -> None:
        self._waiting: deque[Event | _Joined] = deque()
        self._open_text: dict[str, _Joined] = {}  # by handle, where its last waiting event is text
        self._readers = trio.lowlevel.ParkingLot()
        self._ended = False
        self._lagged = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        # One pass of the scheduler for each event would let a few busy agents outrun any listener.
        if len(self._waiting) % JOIN_FROM == 1:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()
        while not self._waiting:
            if self._lagged:
                raise ListenerLagged(f"{MAX_WAITING:,} events were waiting, so later ones are lost; read them faster")
            if self._ended:
                raise StopAsyncIteration
            await self._readers.park()
        return self._take()

    def _take(self) -> Event:
        event = self._waiting.popleft()
        if not isinstance(event, tuple):
            return event
        first, deltas = event
        if self._open_text.get(first.handle_id) is event:
            del self._open_text[first.handle_id]
        return type(first)(first.handle_id, first.agent, "".join(deltas))

    def _put(self, event: Event) -> None:
        if self._ended:
            return
        entry: Event | _Joined = event
        if not self._waiting:
            pass  # nothing to join it to
        elif not isinstance(event, TextEvent | ReasoningEvent):
            self._open_text.pop(event.handle_id, None)
        elif (joined := self._open_text.get(event.handle_id)) and joined[0].type == event.type:
            return joined[1].append(event.delta)
        elif len(self._waiting) >= JOIN_FROM:
            entry = self._open_text[event.handle_id] = event, [event.delta]
        else:
            self._open_text.pop(event.handle_id, None)
        if len(self._waiting) >= MAX_WAITING:
            self._lagged = True
            return self._end()
        self._waiting.append(entry)
        if self._readers:
            self._readers.unpark()

    def _end(self) -> None:
        self._ended = True
        self._readers.unpark_all()
