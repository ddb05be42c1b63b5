"""One run of a SQL store, open for its owner."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .._util._tasks import ki_protected
from .._values._errors import StoreError
from . import _batches, _media
from ._appending import Append, append_all
from ._batches import Head, Position, entry_key
from ._database import Database
from ._mail import Wake
from ._session import Session
from ._tables import Run
from ._threads import in_batch
from ._waiting import PausesThatOutlastACancel


@ki_protected
class SqlJournal:
    """The journal of a run in a SQL store. `session` holds the run's lock until `aclose`."""

    keeps_entries = True

    def __init__(self, store: Database[Any], session: Session, run: Run, head: Head) -> None:
        self.run = run
        self.position = head.end
        self.stops = head.stops  # how many requests to stop its owner knows of
        self.closed = False
        self.session, self._store = session, store
        # Those that it knows to be open, as an ordered set. Each append checks that the last is still listed.
        self._open_requests = {} if head.open_request is None else {head.open_request: None}

    async def read(self) -> Sequence[bytes]:
        self._check_open()
        if not self.position.batches:
            return []
        return await self._store._in_thread(
            "read", lambda: self.session.read(lambda db: _batches.records(db, self.run))
        )

    async def read_page(self, after: int) -> tuple[Sequence[bytes], int]:
        self._check_open()
        records: Sequence[bytes] = ()
        while not records and after < self.position.batches:
            page = functools.partial(_batches.page, self.run, after, self.position.batches)
            records, after = await self._store._in_thread("read", functools.partial(self.session.read, page))
        return records, after

    async def append(
        self,
        records: Sequence[bytes],
        *,
        status: str,
        requests: Mapping[str, bytes | None],
        entries: Mapping[str, bytes] | None = None,
        snapshot: bytes | None = None,
        wake: Wake | None = None,
    ) -> None:
        self._check_open()
        body, open_request = b"[%b]" % b",".join(records), next(reversed(self._open_requests), "")
        by_key = {entry_key(name): entry for name, entry in entries.items()} if entries else {}
        append = Append(self.run, self.position, open_request, body, status, requests, snapshot, by_key, wake)
        guards: Collection[int] = ()
        if append.needs_packing():
            await in_batch(_pack_each, append)  # megabytes to decode and hash
            guards = _media.guards(append.media)
        write = functools.partial(self.session.write, append_all, append, guards)
        end = await self._store._retrying("write to", write, PausesThatOutlastACancel().sleep)
        if end is None:
            raise StoreError(
                f"run {self.run.id!r} in {self._store._where} was changed or deleted by somebody else, "
                "so this owner can no longer write to it"
            )
        self.position = end
        for id, request in requests.items():
            if request is None:
                self._open_requests.pop(id, None)
            else:
                self._open_requests[id] = None

    async def delete(self) -> None:
        self._check_open()
        await self._store._delete_rows(self.session, self.run)
        self.position, self.stops, self._open_requests = Position(), 0, {}

    async def aclose(self) -> None:
        if not self.closed:
            self.closed = True
            await self._store._unlock(self.session, self.run.lock)

    def _check_open(self) -> None:
        if self.closed:
            raise StoreError(f"the journal of run {self.run.id!r} is closed")


def _pack_each(appends: list[Append]) -> list[None]:
    return [append.pack() for append in appends]  # type: ignore[func-returns-value]
