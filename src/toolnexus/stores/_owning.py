"""The calls with which a runtime owns the runs of a SQL store. `Backend` says what each does."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

import trio

from .._util._tasks import ki_protected
from .._values._errors import StoreError
from . import _batches
from ._backend import Backend, News, OwnedJournal
from ._batches import Position
from ._database import Database
from ._journal import SqlJournal
from ._session import Session
from ._tables import Connection, NoStore, Run

S = TypeVar("S", bound=Session)

_Taken = tuple[OwnedJournal, News]


@ki_protected
class RunOwning(Database[S], Backend):
    async def open(self, run_id: str) -> OwnedJournal:
        """Lock a new or existing run and return its journal, creating the store if need be.

        Raises `RunLocked` if another live runtime owns the run.
        """
        run = Run(run_id)

        def open(session: S) -> OwnedJournal:
            return SqlJournal(self, session, run, session.read(lambda db: _batches.head(db, run, None, b"")))

        def if_new(session: S) -> OwnedJournal | None:
            head = _batches.head(session.db, run, None, b"")
            return None if head.end.batches else SqlJournal(self, session, run, head)

        await trio.lowlevel.checkpoint_if_cancelled()
        return self._own_at_once(run.lock, if_new) or await self._own(run, open)

    async def _take(self, run_id: str, after: object = None, entry: str | None = None) -> _Taken:
        run, known = Run(run_id), after if isinstance(after, Position) else None
        entry_key = b"" if entry is None else _batches.entry_key(entry)

        def read(session: S, db: Connection) -> _Taken:
            head = _batches.head(db, run, known, entry_key)
            news = _batches.catch_up(db, run, head, known.batches if known else 0)
            return SqlJournal(self, session, run, head), News(*news, head.entry)

        def if_unchanged(session: S) -> _Taken | None:
            head = _batches.head(session.db, run, known, entry_key)
            if head.end != known:
                return None
            return SqlJournal(self, session, run, head), News(True, None, [], head.entry)

        if known:  # then its rows were in use lately, and are in memory
            await trio.lowlevel.checkpoint()
            if taken := self._own_at_once(run.lock, if_unchanged):
                return taken
        return await self._own(run, lambda session: session.read(functools.partial(read, session)), patient=False)

    async def _peek(self, run_id: str, entry: str | None = None) -> News:
        run, entry_key = Run(run_id), b"" if entry is None else _batches.entry_key(entry)

        def read(db: Connection, _: int) -> News:
            head = _batches.head(db, run, None, entry_key)
            return News(*_batches.catch_up(db, run, head, 0), head.entry)

        return await self._read_or(None, read, since=2) or News(False, None, await self._records(run_id), None)

    async def _entry(self, run_id: str, key: str) -> bytes | None:
        run, entry_key = Run(run_id), _batches.entry_key(key)
        return await self._read_or(None, lambda db, _: _batches.head(db, run, None, entry_key).entry, since=2)

    async def _records(self, run_id: str) -> list[bytes]:
        run = Run(run_id)
        return await self._read_or([], lambda db, version: _batches.records(db, run, version))

    async def _first_records(self, run_id: str) -> list[bytes]:
        run = Run(run_id)
        return await self._read_or([], lambda db, _: _batches.between(db, run, 0, 1, {}), since=2)

    async def _ask_to_stop(self, run_id: str) -> None:
        run = Run(run_id)

        def ask() -> None:
            def write(db: Connection) -> None:
                if session.living([run.lock]):  # a later owner would take no notice
                    _batches.ask_to_stop(db, run)

            with contextlib.suppress(NoStore), self._any_session() as session:
                session.commit([write])

        await self._in_thread("write to", ask)

    async def _asked_to_stop(self, journals: Iterable[OwnedJournal]) -> list[OwnedJournal]:
        by_session: dict[Session, list[SqlJournal]] = {}
        for journal in journals:
            if isinstance(journal, SqlJournal) and not journal.closed:
                by_session.setdefault(journal.session, []).append(journal)
        await trio.lowlevel.checkpoint()
        return [each for session, ours in by_session.items() for each in await self._must_stop(session, ours)]

    async def _must_stop(self, session: Session, journals: list[SqlJournal]) -> list[SqlJournal]:
        """Ask through the session that holds their locks, which so shows whether it still does."""
        keys = [journal.run.key for journal in journals]
        try:
            counts = await self._in_thread("read", lambda: session.read(lambda db: _batches.stops(db, keys)))
        except StoreError:
            if (still_open := [journal for journal in journals if not journal.closed]) and not session.is_lost():
                raise
            return still_open
        asked = [
            journal for journal in journals if not journal.closed and counts.get(journal.run.key, 0) > journal.stops
        ]
        for journal in asked:
            journal.stops = counts[journal.run.key]
        return asked

    @contextlib.asynccontextmanager
    async def _kept_open(self) -> AsyncIterator[None]:
        self._keep(+1)
        try:
            await self._in_lock_thread("open", lambda: self._release(*self._new_lock(create=True)))
            yield
        finally:
            self._keep(-1)
            await self._in_lock_thread("close", self._end_unless_kept)
