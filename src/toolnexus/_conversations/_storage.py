"""Locks and loads a conversation from its store, and releases it again."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import trio

from .._journal import _snapshot
from .._journal._state import AgentState, Receipt, RunState
from .._journal._state_parts import Origin, Transcript
from .._runtime._lifetime import Taken
from .._util._tasks import ki_protected
from .._values._errors import RunLocked
from ..stores._backend import Backend, News, OwnedJournal
from ..stores._mail import Wake
from ..stores._waiting import once_unlocked

MIN_BYTES_BETWEEN_SNAPSHOTS = 4096


@ki_protected
class Storage:
    """One key's place in a store, and how far this replica has read it. It is the journal of that key's tree."""

    position: object = None
    root: AgentState | None = None  # the state at that position, once the records of `take` have been applied to it
    receipt: Receipt | None = None  # of the message that it was taken for, if the store has one
    journal: Any = None  # an `OwnedJournal`, while it is taken
    keeps_entries = False
    _due: float | None = None  # that of its wake in the store
    _snapshot_bytes = 0
    _bytes_since_snapshot = 0

    def __init__(self, store: Backend, key: str) -> None:
        self._store, self._key = store, key

    @property
    def size(self) -> int:
        """About how many bytes the loaded state holds."""
        return self._snapshot_bytes + self._bytes_since_snapshot

    async def take(self, message_id: str | None, wait_ms: float, *, stop_owner: bool = False) -> Taken:
        """Lock the key, set `root` to the latest state at hand, and read what follows that. `aclose` must follow."""
        journal, news = await self._lock(message_id, wait_ms, stop_owner)
        self.journal, self.keeps_entries, records = journal, journal.keeps_entries, news.records
        if not news.continues:
            root = _snapshot.load(news.snapshot) if news.snapshot else None
            records = await journal.read() if news.snapshot and not root else records
            self._snapshot_bytes, self._bytes_since_snapshot = len(news.snapshot or b"") if root else 0, 0
            self.root = root or new_root()
        self._bytes_since_snapshot += sum(map(len, records))
        self.receipt = msgspec.json.decode(news.entry, type=Receipt) if news.entry else None
        return Taken(self, records)

    def doubt_wake(self, run: RunState) -> None:
        """Have the next append write the wake, if there may be one: an older toolnexus has stored none."""
        self._due = None if run.due is None and not run.changed else math.nan

    async def _lock(self, message_id: str | None, wait_ms: float, stop_owner: bool) -> tuple[OwnedJournal, News]:
        async def try_once() -> tuple[OwnedJournal, News]:
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                return await self._store._take(self._key, self.position if self.root else None, message_id)
            except RunLocked:
                if stop_owner:
                    await self._store._ask_to_stop(self._key)
                raise

        return await once_unlocked(try_once, wait_ms / 1000)

    async def read(self) -> Sequence[bytes]:
        records: Sequence[bytes] = await self.journal.read()
        return records

    async def read_page(self, after: int) -> tuple[Sequence[bytes], int]:
        page: tuple[Sequence[bytes], int] = await self.journal.read_page(after)
        return page

    async def append(self, records: Sequence[bytes], **rest: Any) -> None:
        """Append records, with a new snapshot once the records since the last snapshot have outgrown it."""
        root = self.root
        assert root is not None
        self._bytes_since_snapshot += sum(map(len, records))
        is_due = self._bytes_since_snapshot > max(self._snapshot_bytes, MIN_BYTES_BETWEEN_SNAPSHOTS)
        if is_due and self.keeps_entries and not root.run.working and (snapshot := _snapshot.dump(root)):
            rest["snapshot"], self._snapshot_bytes, self._bytes_since_snapshot = snapshot, len(snapshot), 0
        if (due := root.run.due) != self._due:
            self._due, rest["wake"] = due, wake_of(root)
        await self.journal.append(records, **rest)

    async def aclose(self) -> None:
        journal, self.journal = self.journal, None
        if journal:
            self.position = journal.position
            await journal.aclose()


def wake_of(root: AgentState) -> Wake:
    """When the mailbox is to set the conversation going, for a request that expires or a sleep that ends."""
    agent, due = next(iter(root.children.values()), root), root.run.due  # it has no agent while it is deleted
    had_deps = any(origin.has_deps or origin.inherits_deps for origin in unfinished_origins(agent))
    return Wake(max(due, 0) if due is not None and due < math.inf else None, agent.name, had_deps)


def unfinished_origins(agent: AgentState) -> list[Origin]:
    return [*(agent.latest.origins if agent.turn else ()), *(call.origin for call in agent.detached)]


def new_root(*, with_history: bool = False) -> AgentState:
    return AgentState(
        RunState(), None, "root", "root", "root", transcript=Transcript(history=[] if with_history else None)
    )
