"""A session on a SQLite file, which notices when the file is deleted, replaced or truncated under it.

SQLite does not: it writes through the descriptors that it has, and reads from its cache, so it goes on to report
commits that nobody will ever find. The session therefore compares `stat` of the file and its side files before and
after each commit. Once it finds them lost, it never writes again.

A file that is gone, or is another file, is lost. One that is shorter or rewritten may not be, since that is also what
another program's VACUUM or checkpoint looks like. Only then does the session have SQLite check the whole database.
"""

import contextlib
import os
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager

from .._values._errors import StoreError
from ._file_locks import is_locked
from ._session import Session
from ._tables import transaction

_MAIN, _LOG, _LOG_INDEX, _LOCKS = _SUFFIXES = "", "-wal", "-shm", "-lock"

_Stats = dict[str, os.stat_result]  # by suffix, for the files that exist


class FileSession(Session):
    """`db` is in WAL mode, and `path` is its file, with no symbolic link in it."""

    db: sqlite3.Connection

    def __init__(self, db: sqlite3.Connection, path: str) -> None:
        super().__init__(db)
        self.path = path
        self._paths = [(suffix, os.fsencode(path + suffix)) for suffix in _SUFFIXES]
        self.keepers: set[object] = set()  # the stores that keep it open while it holds no lock
        self._first_version = self._data_version()  # as the first read, it also creates SQLite's side files
        self.lock_file = os.open(path + _LOCKS, os.O_RDWR | os.O_CREAT, 0o600)
        self._seen = self._stat()
        self._loss: str | None = None

    def is_lost(self) -> bool:
        """Whether `stat` shows that the file is lost. This does not wait for a commit."""
        seen = self._seen  # before the new look, since a commit may replace it
        if self._loss is None and (now := self._stat()) != seen:
            self._loss = self._plain_loss(seen, now) or self._loss
        return self._loss is not None

    def is_untouched(self) -> bool:
        """Whether `stat` gives no cause to look closer."""
        return self._loss is None and _has_only_grown(self._seen, self._stat(), after_commit=False)

    def close(self) -> None:
        with self.mutex:
            with contextlib.suppress(OSError, sqlite3.Error):
                self._make_safe_to_close()
            os.close(self.lock_file)
            self.db.close()

    def vacuum(self) -> None:
        with self.mutex:
            self._check(after_commit=False)
            if self.db.execute("PRAGMA auto_vacuum").fetchone()[0]:
                self.db.executescript("PRAGMA incremental_vacuum")  # `execute` would free only one page
            else:  # a store from format 1 is rewritten once, and can free pages one by one from then on
                self.db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            if (now := self._stat()) and not self._plain_loss(self._seen, now):
                self._seen = now  # it is shorter by our own doing

    def living(self, locks: Collection[int]) -> set[int]:
        return {lock for lock in locks if lock in self.held or is_locked(self.lock_file, lock)}

    def _writing(self, guards: Sequence[int], waits: bool) -> AbstractContextManager[None]:
        """SQLite has one writer at a time, so it needs no guards."""
        return transaction(self.db, "BEGIN IMMEDIATE")

    def _check(self, *, after_commit: bool) -> None:
        if self._loss is None:
            now = self._stat()
            if not _has_only_grown(self._seen, now, after_commit):
                self._loss = self._plain_loss(self._seen, now) or self._damage(now, after_commit) or self._loss
            if self._loss is None:
                self._seen = now
                return
        raise StoreError(
            f"the store {self.path!r} was changed while in use ({self._loss}), so nothing more is written to it: "
            "put it back if you can, and start the run again"
        )

    def _stat(self) -> _Stats:
        found = {}
        for suffix, path in self._paths:
            try:
                found[suffix] = os.stat(path)
            except (FileNotFoundError, NotADirectoryError):
                continue
        return found

    def _plain_loss(self, seen: _Stats, now: _Stats) -> str | None:
        for suffix, before in seen.items():
            if suffix not in now:
                how = "deleted or moved"
            elif not os.path.samestat(before, now[suffix]):
                how = "replaced"
            elif now[suffix].st_size < {_MAIN: 1, _LOG_INDEX: before.st_size}.get(suffix, 0):
                how = "truncated"
            else:
                continue
            return f"{os.path.basename(self.path)}{suffix} was {how}"
        return None

    def _damage(self, now: _Stats, after_commit: bool) -> str | None:
        seen = self._seen
        shorter = any(now[suffix].st_size < before.st_size for suffix, before in seen.items())
        rewritten = not after_commit and now[_MAIN].st_mtime_ns != seen[_MAIN].st_mtime_ns
        try:
            # Where other processes write too, their checkpoints rewrite the file too often to check it each time.
            if shorter or (rewritten and self._data_version() == self._first_version):
                self.db.execute("PRAGMA shrink_memory")  # empties the cache
                if self.db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
                    raise sqlite3.DatabaseError
        except sqlite3.DatabaseError:
            return "it was truncated or overwritten"
        return None

    def _data_version(self) -> object:
        """It changes with each commit of another connection."""
        return self.db.execute("PRAGMA data_version").fetchall()

    def _make_safe_to_close(self) -> None:
        seen, now = self._seen, self._stat()
        same = {suffix for suffix in seen.keys() & now.keys() if os.path.samestat(seen[suffix], now[suffix])}
        if _LOG_INDEX in same and now[_LOG_INDEX].st_size < seen[_LOG_INDEX].st_size:
            # It is mapped into memory, where a read past its end kills the process. SQLite rebuilds it from the log.
            os.truncate(self.path + _LOG_INDEX, 0)
            os.truncate(self.path + _LOG_INDEX, seen[_LOG_INDEX].st_size)
        if _MAIN not in same and _LOG in same:
            # SQLite would leave the log behind, and later apply it to whatever file has this name by then.
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _has_only_grown(seen: _Stats, now: _Stats, after_commit: bool) -> bool:
    """Whether these are the same files, none is shorter, and nobody else has rewritten the main one."""
    for suffix, before in () if now == seen else seen.items():
        new = now.get(suffix)
        if not new or new.st_ino != before.st_ino or new.st_dev != before.st_dev or new.st_size < before.st_size:
            return False
    return after_commit or now[_MAIN].st_mtime_ns == seen[_MAIN].st_mtime_ns
