"""The calls with which a runtime owns the runs of a SQL store. `ConversationStore` says what each does."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

import trio

from .._base._tasks import ki_protected
from . import _batches
from ._batches import Position
from ._database import Database
from ._journal import SqlJournal
from ._protocol import J, Journal, Taken
from ._session import SHARED_ROWS, Session
from ._tables import Connection, NoStore, Run

S = TypeVar("S", bound=Session)


@ki_protected
class RunOwning(Database[S]):
    async def open(self, run_id: str) -> Journal:
        """Lock a new or existing run and return its journal, creating the store if need be.

        Raises `RunLocked` if another live runtime owns the run.
        """
        run = Run(run_id)

        def open(session: S) -> Journal:
            return SqlJournal(self, session, run, session.read(lambda db: _batches.head(db, run, None, b"")))

        return await self._own(run, open)

    open.is_uninterruptible = True  # type: ignore[attr-defined]  # once it has the lock

    async def _take(self, run_id: str, after: object = None, entry: str | None = None) -> Taken:
        run, known = Run(run_id), after if isinstance(after, Position) else None
        entry_key = b"" if entry is None else _batches.entry_key(entry)

        def read(session: S, db: Connection) -> Taken:
            head = _batches.head(db, run, known, entry_key)
            news = _batches.catch_up(db, run, head, known.batches if known else 0)
            return Taken(SqlJournal(self, session, run, head), *news, head.entry)

        def if_unchanged(session: S) -> Taken | None:
            head = _batches.head(session.db, run, known, entry_key)
            if head.end != known:
                return None
            return Taken(SqlJournal(self, session, run, head), True, None, [], head.entry)

        if known:  # then its rows were in use lately, and are in memory
            await trio.lowlevel.checkpoint()
            if taken := self._own_at_once(run.lock, if_unchanged):
                return taken
        return await self._own(run, lambda session: session.read(functools.partial(read, session)), patient=False)

    async def _records(self, run_id: str) -> list[bytes]:
        run = Run(run_id)
        try:
            return await self._in_thread("read", lambda: self._query(lambda db, v: _batches.records(db, run, v)))
        except NoStore:
            return []

    async def _ask_to_stop(self, run_id: str) -> None:
        run = Run(run_id)

        def ask() -> None:
            def write(db: Connection) -> None:
                if session.living([run.lock]):  # a later owner would take no notice
                    _batches.ask_to_stop(db, run)

            with contextlib.suppress(NoStore), self._any_session() as session:
                session.commit([write], [SHARED_ROWS])

        await self._in_thread("write to", ask)

    async def _asked_to_stop(self, journals: Iterable[J]) -> list[J]:
        ours = [(journal, journal.run.key) for journal in journals if isinstance(journal, SqlJournal)]
        if not (keys := [key for journal, key in ours if not journal.closed]):
            await trio.lowlevel.checkpoint()
            return []
        counts = await self._in_thread("read", lambda: self._query(lambda db, _: _batches.stops(db, keys)))
        asked: list[J] = []
        for journal, key in ours:
            if not journal.closed and counts.get(key, 0) > journal.stops:
                journal.stops = counts[key]
                asked.append(journal)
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
