"""Where the mailbox's rows are: in a SQL store, or with no store in a SQLite database in memory."""

import abc
import functools
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import trio

from .._util._either_loop import callable_from_asyncio
from .._util._tasks import ki_protected
from .._values._errors import ConfigError
from . import _batches, _listing, _mail, _schema
from ._database import Database
from ._scheduled import Scheduled, page, waiting
from ._session import Session, write_each
from ._tables import Connection, Run, lock_of
from ._threads import Outcome, in_batch

T = TypeVar("T")
S = TypeVar("S", bound=Session)


class MailTable(abc.ABC):
    """It runs the functions of `_mail.py`, each in a transaction."""

    @abc.abstractmethod
    async def read(self, work: Callable[[Connection], T]) -> T: ...

    @abc.abstractmethod
    async def write(self, key: str, work: Callable[[Connection], T], journal: Any = None) -> T:
        """Change the mail of one conversation. With its `journal`, the write fails if that has lost its lock."""

    @abc.abstractmethod
    def locked(self, db: Connection, runs: Sequence[bytes]) -> set[bytes]:
        """Those of the conversations that any replica has the lock of. Call it from a `read`."""

    @abc.abstractmethod
    def records(self, db: Connection, key: str, after: int, last: int | None = None) -> tuple[list[bytes], int]:
        """The records in some batches of a journal, and the number of the last batch. Call it from a `read`."""


@ki_protected
class StoredMail(MailTable):
    def __init__(self, store: Database[Any]) -> None:
        self._store = store

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self._store._read(lambda db, _: work(db))

    async def write(self, key: str, work: Callable[[Connection], T], journal: Any = None) -> T:
        guards = [_mail.guard_of(key)]
        if journal is not None:
            return await self._store._write(journal.session, work, guards)

        async def commit() -> T:
            result: T
            result, error = await in_batch(self._commit_all, (write_each, work, guards))
            if error is not None:
                raise error
            return result

        return await self._store._retrying("write to", commit)

    def _commit_all(self, brought: list[Any]) -> list[Outcome]:
        """Writes that come together share one lock and one commit."""
        with self._store._any_session() as session:
            return list(session._commit_all(brought))

    def locked(self, db: Connection, runs: Sequence[bytes]) -> set[bytes]:
        owned = self._store._owned(db, [lock_of(run) for run in runs])
        return {run for run in runs if lock_of(run) in owned}

    def records(self, db: Connection, key: str, after: int, last: int | None = None) -> tuple[list[bytes], int]:
        run = Run(key)
        end = _batches.head(db, run, None, b"").end.batches
        end = max(after, end if last is None else min(end, last))
        return _batches.between(db, run, after, end, {}), end


@ki_protected
class MemoryMail(MailTable):
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        for statement in _schema.MAIL:
            self._db.execute(statement.format(bytes="BLOB"))

    def at_once(self, work: Callable[[Connection], T]) -> T:
        return work(self._db)

    def close(self) -> None:
        self._db.close()

    async def read(self, work: Callable[[Connection], T]) -> T:
        result = work(self._db)
        await trio.lowlevel.cancel_shielded_checkpoint()
        return result

    async def write(self, key: str, work: Callable[[Connection], T], journal: Any = None) -> T:
        return await self.read(work)

    def locked(self, db: Connection, runs: Sequence[bytes]) -> set[bytes]:
        return set()

    def records(self, db: Connection, key: str, after: int, last: int | None = None) -> tuple[list[bytes], int]:
        return [], after


class MailKeeping(Database[S]):
    """What a host can do with the mail in a store. It needs neither the agent's code nor any lock."""

    def _mail_table(self) -> MailTable:
        return StoredMail(self)

    @callable_from_asyncio
    async def scheduled(
        self, *, prefix: str = "", limit: int | None = None, after: Scheduled | None = None
    ) -> list[Scheduled]:
        """List the submitted messages that have not started, of every agent. See `Conversations.scheduled`."""
        where, most = waiting(_listing.starting_with(prefix), after), _listing.checked_limit(limit)
        return await self._read(lambda db, version: page(where, most, db) if version > 2 else [])

    @callable_from_asyncio
    async def cancel(self, key: str, message_id: str) -> bool:
        """Cancel a submitted message or a schedule. Return false if there is none, or it has ended.

        Unlike `Conversations.cancel`, this does not wait for a turn that has started to stop.
        """
        if not message_id:
            raise ConfigError("message_id must not be empty")
        return await self._mail_table().write(key, functools.partial(_mail.cancel, key, message_id)) is not None
