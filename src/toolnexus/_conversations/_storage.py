"""Locks and loads a conversation from its store, and releases it again."""

import functools
import random
from collections.abc import Sequence
from typing import Any

import msgspec
import trio

from .._base._errors import RunLocked
from .._base._state import AgentState, Receipt, RunState
from .._base._tasks import ki_protected, uninterrupted
from .._runtime._restoring import replay_all
from . import _snapshot

MIN_BYTES_BETWEEN_SNAPSHOTS = 4096
LONGEST_PAUSE = 0.1  # seconds between two tries for a lock


@ki_protected
class Storage:
    """One key's place in a store, and how far this replica has read it. It is the `Journal` of that key's tree.

    A `Store` of the host's own has only the released methods. It is read whole each time, and gets no snapshots.
    """

    position: object = None
    root: AgentState | None = None  # the state at that position
    receipt: Receipt | None = None  # of the message that it was taken for, if the store has one
    journal: Any = None  # while it is taken
    _snapshot_bytes = 0
    _bytes_since_snapshot = 0

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key
        self.is_ours = hasattr(store, "_take")

    async def take(self, message_id: str | None, wait_ms: float, *, stop_owner: bool = False) -> bool:
        """Lock the key and read what others added. Return whether `root` has changed. `aclose` must follow."""
        taken = await self._lock(message_id, wait_ms, stop_owner)
        earlier, self.root, self.receipt = self.root, None, None  # until it is whole again
        if not self.is_ours:
            root, records = None, await self.journal.read()
        elif taken.continues:
            root, records = earlier, taken.records
        else:
            root = taken.snapshot and _snapshot.load(taken.snapshot)
            records = await self.journal.read() if taken.snapshot and not root else taken.records
            self._snapshot_bytes, self._bytes_since_snapshot = len(taken.snapshot or b"") if root else 0, 0
        root = root or new_root()
        if records:
            await replay_all(self._key, root, records)
            self._bytes_since_snapshot += sum(map(len, records))
        self.root, root.run.changed = root, {}
        if self.is_ours:
            self.receipt, root.run.receipts = taken.entry and msgspec.json.decode(taken.entry, type=Receipt), None
        return root is not earlier or bool(records)

    async def _lock(self, message_id: str | None, wait_ms: float, stop_owner: bool) -> Any:
        taken, pause, deadline = None, 0.005, trio.current_time() + wait_ms / 1000

        async def try_once() -> None:
            nonlocal taken
            if self.is_ours:
                taken = await self._store._take(self._key, self.position if self.root else None, message_id)
            self.journal = taken.journal if taken else await self._store.open(self._key)

        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                await (try_once() if self.is_ours else uninterrupted(try_once))  # `_take` needs no shield
                return taken
            except RunLocked:
                if trio.current_time() >= deadline:
                    raise
            if stop_owner and self.is_ours:
                await self._store._ask_to_stop(self._key)
            await trio.sleep_until(min(trio.current_time() + pause * random.uniform(0.5, 1), deadline))
            pause = min(pause * 2, LONGEST_PAUSE)

    async def read(self) -> Sequence[bytes]:
        records: Sequence[bytes] = await self.journal.read()
        return records

    async def append(self, records: Sequence[bytes], **rest: Any) -> None:
        """Append records, with a new snapshot once the records since the last snapshot have outgrown it."""
        root = self.root
        assert root is not None
        self._bytes_since_snapshot += sum(map(len, records))
        is_due = self._bytes_since_snapshot > max(self._snapshot_bytes, MIN_BYTES_BETWEEN_SNAPSHOTS)
        if is_due and self.is_ours and not root.run.working and (snapshot := _snapshot.dump(root)):
            rest["snapshot"], self._snapshot_bytes, self._bytes_since_snapshot = snapshot, len(snapshot), 0
        if _is_uninterruptible(self.journal):
            await self.journal.append(records, **rest)
        else:
            await uninterrupted(functools.partial(self.journal.append, records, **rest))

    append.is_uninterruptible = True  # type: ignore[attr-defined]

    @property
    def keeps_entries(self) -> bool:
        return self.is_ours

    async def aclose(self) -> None:
        journal, self.journal = self.journal, None
        if journal:
            self.position = journal.position if self.is_ours else None
            await (journal.aclose() if _is_uninterruptible(journal) else uninterrupted(journal.aclose))


def _is_uninterruptible(journal: Any) -> bool:
    return getattr(journal.append, "is_uninterruptible", False)


def new_root(*, with_history: bool = False) -> AgentState:
    return AgentState(RunState(), None, "root", "root", "root", history=[] if with_history else None)
