"""The events of the messages that this replica runs, kept for listeners that come late or come back."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import trio

from ..._definitions._result import TaskResult
from ..._runtime._calling import listen, stop_listening
from ..._runtime._events import DoneEvent, Event, SpawnedEvent
from ..._runtime._listener import MAX_WAITING, Events
from ..._runtime._tree import Cell
from ..._runtime._writer import Writer
from ..._util._tasks import ki_protected
from ._cursor import RECORDED, Cursor

MAX_ENDED_WITH_A_STORE = 128  # older ones are read from the journal


class Entry(NamedTuple):
    event: Event
    record: int  # how many had been added to the journal by then, since the feed's `batch`
    replies: int  # that its agent had given by then


@ki_protected
class Feed(Events):
    """One try at one message. After a crash, the replica that carries the turn on has another feed."""

    result: TaskResult[Any] | None = None  # if the message ended here
    is_over = False
    top = "", ""  # the handle id and the name of the conversation's agent
    _cell: Cell | None = None
    _changed: trio.Event | None = None

    def __init__(self, writer: Writer | None, batch: int, number: int, is_first_try: bool) -> None:
        """`batch` is the last one in the journal, and `number` is the mail's."""
        self.number = number
        self.name, self.batch, self._is_first_try = os.urandom(6).hex(), batch, is_first_try
        self.entries: list[Entry] = []
        self._dropped = 0
        self._writer, self._origin = writer, writer.written if writer else 0

    def listen_to(self, cell: Cell) -> None:
        self._cell, agent = cell, cell.agent
        self.top = agent.id, agent.name
        listen(cell, self)
        if agent.parent and not agent.spend.turns:
            self._put(SpawnedEvent(*self.top, agent.parent.id, None))

    def _put(self, event: Event) -> None:
        if self._cell is None or (isinstance(event, DoneEvent) and event.handle_id == self.top[0]):
            return  # listeners get that one once the message has ended in the store
        if len(self.entries) >= MAX_WAITING:
            del self.entries[: MAX_WAITING // 2]
            self._dropped += MAX_WAITING // 2
        agent = self._cell.agent.run.agents.get(event.handle_id)
        record = self._writer.added - self._origin if self._writer else 0
        self.entries.append(Entry(event, record, agent.spend.turns if agent else 2**53))
        self._notify()

    def _end(self) -> None:
        """Only `finish` ends it."""

    def finish(self, result: TaskResult[Any] | None) -> None:
        if self._cell:
            stop_listening(self._cell, self)
        if result is None:  # the store may lack its last records, and another try may go differently
            self._dropped, self.entries = self._dropped + len(self.entries) + 1, []
        self.result, self.is_over, self._cell, self._writer = result, True, None, None
        self._notify()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    def has_all_after(self, cursor: Cursor) -> bool:
        if cursor.is_at_start:
            return self._is_first_try and not self._dropped
        return cursor.feed == self.name and cursor.index >= self._dropped

    def has_news_for(self, cursor: Cursor) -> bool:
        return cursor.index < self._dropped + len(self.entries)

    async def wait(self) -> None:
        if self._changed is None:
            self._changed = trio.Event()
        await self._changed.wait()

    async def read(self, cursor: Cursor, most: int) -> list[Event]:
        """The next events. One that stands for a record waits until that is stored, so no crash takes it back."""
        start = cursor.index - self._dropped
        entries = self.entries[start : start + most]
        newest = max((entry.record for entry in entries if isinstance(entry.event, RECORDED)), default=0)
        if (writer := self._writer) and writer.written < self._origin + newest:
            await writer.flush(report=False)
            if writer.failed:
                while not self.is_over:
                    await self.wait()
                return []
        cursor.feed, cursor.batch = self.name, self.batch
        events = []
        for entry in entries:
            cursor.index += 1
            events.append(cursor.advance(*entry))
        return events


class Feeds:
    """The feeds by key and message id: all that are running, and the latest that have ended."""

    def __init__(self, has_store: bool) -> None:
        self._running: dict[tuple[str, str], Feed] = {}
        self._ended: OrderedDict[tuple[str, str], Feed] = OrderedDict()
        self._watchers: dict[str, set[trio.Event]] = {}  # by key
        self._most, self._events = MAX_ENDED_WITH_A_STORE if has_store else MAX_WAITING, 0

    def get(self, key: str, id: str) -> Feed | None:
        return self._running.get((key, id)) or self._ended.get((key, id))

    def add(self, key: str, id: str, feed: Feed) -> None:
        self.drop((key, id))
        self._running[key, id] = feed
        self.notify(key)

    def finish(self, key: str, id: str, result: TaskResult[Any] | None) -> None:
        feed = self._running.pop((key, id))
        feed.finish(result)
        if result:
            self._ended[key, id] = feed
            self._events += len(feed.entries)
        while len(self._ended) > self._most or self._events > MAX_WAITING:
            self.drop(next(iter(self._ended)))

    @contextlib.contextmanager
    def watching(self, key: str) -> Iterator[trio.Event]:
        """Give an event that is set when mail of the conversation starts or ends here."""
        watchers = self._watchers.setdefault(key, set())
        watchers.add(changed := trio.Event())
        try:
            yield changed
        finally:
            watchers.remove(changed)
            if not watchers:
                del self._watchers[key]

    def notify(self, key: str) -> None:
        for changed in self._watchers.get(key, ()):
            changed.set()

    def forget(self, key: str) -> None:
        for name in [name for name in self._ended if name[0] == key]:
            self.drop(name)

    def drop(self, name: tuple[str, str]) -> None:
        if feed := self._ended.pop(name, None):
            self._events -= len(feed.entries)
