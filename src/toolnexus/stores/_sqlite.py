"""The store in one file.

A run's lock is a POSIX lock on one byte of the empty file `<path>-lock`. The kernel drops it when its process dies,
and no child inherits it. But it belongs to the whole process, and goes when any descriptor of that file is closed.
So a process keeps one session per file, in `_sessions`, whichever store objects and threads use it.
"""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from .._values._errors import ConfigError, StoreError
from . import _file_locks, _schema
from ._database import BUSY_SECONDS
from ._sqlite_session import FileSession
from ._store import SqlStore
from ._tables import Connection, NoStore, transaction

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"TLNX")

_REMEDIES = {
    sqlite3.SQLITE_BUSY: "another program has kept it locked",
    sqlite3.SQLITE_CANTOPEN: "it must be a file, and it and its folder must be writable",
    sqlite3.SQLITE_CORRUPT: "it is damaged, so restore it from a backup",
    sqlite3.SQLITE_FULL: "free some space, and carry the run on",
    sqlite3.SQLITE_IOERR: "the disk may be full or failing",
    sqlite3.SQLITE_NOTADB: "it is not a toolnexus store, so choose another path",
    sqlite3.SQLITE_READONLY: "it and its folder must be writable",
}

_Identity = tuple[int, int, int]  # process, device, inode


_sessions: dict[_Identity, FileSession] = {}
_mutex = threading.Lock()  # over `_sessions`, their `held` and `keepers`, and every descriptor that this module opens


class SqliteStore(SqlStore[FileSession]):
    """A store in a SQLite file on a local disk, which any number of threads and processes may share.

    The first run creates the file, with access only for the current user. The file is closed between runs, so the store
    needs no closing. Inside `async with` the file stays open, which makes consecutive runs much cheaper.

    Commits and loading run in threads. But for a conversation that is already in memory, the event loop itself takes
    the lock and looks for new records, which touches the file. Each commit checks that the database and its side files
    have not been replaced or truncated. If several processes write, a copy over the file can still go unnoticed until a
    run is next read.
    """

    _failures = sqlite3.Error, OSError

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"a SqliteStore takes the path of a file, not {type(path).__name__}")
        path = os.fspath(path)
        if "://" in path:  # not quoted, since it may hold a password
            raise ConfigError("a store is the plain path of a SQLite file, or for PostgresStore a postgresql:// URL")
        if path in ("", ":memory:") or "\0" in path:
            raise ConfigError(f"a SqliteStore takes the path of a file, not {path!r}")
        self._path = Path(os.path.expanduser(path)).absolute()
        self._where = f"the store {str(self._path)!r}"

    def __repr__(self) -> str:
        return f"SqliteStore({str(self._path)!r})"

    def _acquire(self, lock: int, *, create: bool) -> FileSession | None:
        with _mutex:
            session = self._session(create)
            try:
                if lock in session.held or not _file_locks.lock(session.lock_file, lock):
                    return None
                session.held.add(lock)
                return session
            finally:
                _end_if_idle(session)

    def _own_at_once(self, lock: int, look: Callable[[FileSession], T | None]) -> T | None:
        """A reader of a WAL database waits for no writer, so only this process's own threads can be in the way."""
        if not _mutex.acquire(blocking=False):
            return None
        try:
            session = _sessions.get(self._identity())
            if session and self in session.keepers and session.mutex.acquire(blocking=False):
                try:
                    return _look_if_free(session, lock, look)
                finally:
                    session.mutex.release()
        except (StoreError, UnicodeDecodeError, *self._failures):
            pass  # `_own` meets the same error, and explains it
        finally:
            _mutex.release()
        return None

    def _release(self, session: FileSession, lock: int) -> None:
        with _mutex:
            _unlock(session, lock)

    def _release_at_once(self, session: FileSession, lock: int) -> bool:
        if not _mutex.acquire(blocking=False):
            return False
        try:
            stays_open = bool(session.keepers) or len(session.held) > 1
            if stays_open:
                _unlock(session, lock)
            return stays_open
        finally:
            _mutex.release()

    def _check_new_owner(self, session: FileSession) -> None:
        """A session can outlast many runs, and a newer toolnexus may migrate the store meanwhile."""
        with session.mutex:
            [(version,)] = session.db.execute("PRAGMA user_version")
        _schema.checked_version(self._where, version)

    def _end_unless_kept(self) -> None:
        with _mutex:
            for session in [] if self._keeping else _our_sessions():
                session.keepers.discard(self)
                _end_if_idle(session)

    def _query(self, work: Callable[[Connection, int], T]) -> T:
        with _mutex:
            self._end_if_lost()
            self._identity()
        with contextlib.closing(self._connect()) as db, transaction(db, "BEGIN"):
            if not (version := self._version(db)):
                raise self._missing()
            return work(db, version)

    def _owned(self, db: Connection, locks: Sequence[int]) -> set[int]:
        with _mutex, contextlib.ExitStack() as stack:
            if session := _sessions.get(self._identity()):
                file, ours = session.lock_file, session.held
            elif os.path.exists(self._lock_path()):
                file, ours = os.open(self._lock_path(), os.O_RDONLY), set()
                stack.callback(os.close, file)
            else:
                return set()
            return ours | {lock for lock in locks if _file_locks.is_locked(file, lock)}

    def _vacuum(self, session: FileSession) -> None:
        session.vacuum()

    def _close(self) -> None:
        """Do nothing: a SQLite store has no pool."""

    def _explain(self, error: Exception) -> str:
        if isinstance(error, FileNotFoundError):
            return "its folder does not exist"
        remedy = _REMEDIES.get(_code(error))
        return f"{error}: {remedy}" if remedy else str(error)

    def _session(self, create: bool) -> FileSession:
        """This process's session on the file. The caller holds `_mutex`."""
        self._end_if_lost()
        if create and not self._path.exists():
            with contextlib.suppress(FileExistsError):  # SQLite gives its side files the same mode
                os.close(os.open(os.path.realpath(self._path), os.O_CREAT | os.O_EXCL, 0o600))
        identity = self._identity()
        session = _sessions[identity] = _sessions.get(identity) or self._start(create)
        if self._keeping:
            session.keepers.add(self)
        return session

    def _end_if_lost(self) -> None:
        """A session whose files were changed under it must go before another connection opens what is there now."""
        for session in _our_sessions():
            if (session.path == str(self._path) or session.path == os.path.realpath(self._path)) and session.is_lost():
                _end(session)

    def _identity(self) -> _Identity:
        try:
            stat = self._path.stat()
        except FileNotFoundError:
            raise self._missing() from None
        if stat.st_size == 1:  # SQLite would take it for empty, and write over it
            raise self._foreign()
        return os.getpid(), stat.st_dev, stat.st_ino

    def _lock_path(self) -> str:
        return f"{os.path.realpath(self._path)}-lock"

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"
        db = sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        db.text_factory = lambda text: text.decode(errors="replace")  # or one damaged row would fail a whole query
        return db

    def _start(self, create: bool) -> FileSession:
        db = self._connect()
        try:
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync stops at the drive's cache
            if not (version := self._version(db)):
                if not create:
                    raise self._missing()
                self._path.chmod(0o600)  # somebody may have made the empty file for us
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # for `prune`; it must come before the first table
            if version < _schema.VERSION:
                self._migrate(db)
            _use_wal(db)
            return FileSession(db, os.path.realpath(self._path))
        except BaseException:
            db.close()
            raise

    def _version(self, db: sqlite3.Connection) -> int:
        """The version of the store's format, or 0 if the file is still empty. Raises if we cannot read that format."""
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables):
            return 0
        if application != APPLICATION_ID:
            raise self._foreign()
        return _schema.checked_version(self._where, version)

    def _migrate(self, db: sqlite3.Connection) -> None:
        with transaction(db, "BEGIN IMMEDIATE"):
            _schema.migrate(db, self._version(db), "BLOB")  # asked again, since another process may have been quicker
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {_schema.VERSION}")

    def _missing(self) -> StoreError:
        return NoStore(f"{self._where} does not exist: check the path, or start a run with it first")

    def _foreign(self) -> StoreError:
        return StoreError(f"{str(self._path)!r} is not a toolnexus store: choose another path")


def _use_wal(db: sqlite3.Connection) -> None:
    """SQLite does not wait for another writer when it changes the journal mode, as it does elsewhere."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _code(error: Exception) -> int:
    """SQLite's primary result code."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _our_sessions() -> list[FileSession]:
    """The sessions of this process, without those that a fork copied."""
    return [session for (process, *_), session in _sessions.items() if process == os.getpid()]


def _look_if_free(session: FileSession, lock: int, look: Callable[[FileSession], T | None]) -> T | None:
    """The caller holds `_mutex` and the session's. The lock is kept only if `look` gives something."""
    if lock in session.held or not session.is_untouched() or not _file_locks.lock(session.lock_file, lock):
        return None
    found = None
    try:
        if session.db.execute("PRAGMA user_version").fetchall() == [(_schema.VERSION,)]:
            found = look(session)
    finally:
        if found is None:
            _file_locks.unlock(session.lock_file, lock)
        else:
            session.held.add(lock)
    return found


def _unlock(session: FileSession, lock: int) -> None:
    session.held.remove(lock)
    if session in _sessions.values():  # or else it was lost, and its locks went with it
        _file_locks.unlock(session.lock_file, lock)
        _end_if_idle(session)


def _end_if_idle(session: FileSession) -> None:
    if not (session.held or session.keepers):
        _end(session)


def _end(session: FileSession) -> None:
    del _sessions[next(identity for identity, each in _sessions.items() if each is session)]
    session.close()
