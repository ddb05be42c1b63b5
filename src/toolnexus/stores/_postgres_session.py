"""The connection that holds a process's locks on PostgreSQL, and writes its runs.

A run's lock is an advisory lock of the very connection that writes the run. So the lock goes when its owner does,
and an owner whose lock has gone has nothing left to write with.

A pooler in transaction mode lends a server connection only until the transaction ends, and the locks would stay behind
on it. So through a pooler a session is never outside a transaction: it commits with `COMMIT AND CHAIN`, which begins
the next. If the process dies, the pooler closes that server connection, since it cannot lend it out as it is.
"""

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from .._values._errors import StoreError
from ._postgres_connection import LOCK_TIMEOUT_MS, Db, Watchdog
from ._session import Session

if TYPE_CHECKING:
    from psycopg_pool import ConnectionPool

FROZEN_MS = 10_000  # the server hangs up on a process that stalls in a write, and so frees the write's guards
HEARTBEAT_SECONDS = 5.0  # through a pooler, which would hide from the server that the process's machine has gone
SILENT_MS = 30_000  # without a heartbeat, before the server hangs up

SPARE_LOCKS = 512  # that new runs leave free in the server's table of locks, since every write needs a few
LOCKS_BETWEEN_CHECKS = 64

# Advisory locks are the whole database's, so this keeps apart the stores in different schemas.
_SALT = "'toolnexus_runs'::regclass::bigint"
LOCKS_HELD = f"""SELECT (classid::bigint << 32 | objid::bigint) # {_SALT} FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
# A lock named by two numbers is never one of those named by one.
_TAKE_GUARDS = f"SELECT pg_advisory_xact_lock({_SALT}::bit(32)::int, guard) FROM unnest(?::int[]) AS guard"
_TAKE_SPARE_LOCKS = f"SELECT count(pg_try_advisory_xact_lock_shared(0, n)) FROM generate_series(1, {SPARE_LOCKS}) AS n"

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# Every setting is local, so that none is left for a pooler's next client.
_WHILE_IDLE = f"SET LOCAL lock_timeout = {LOCK_TIMEOUT_MS}; SET LOCAL idle_in_transaction_session_timeout = {SILENT_MS}"
# No write touches the table of the format, but the store cannot be opened again without it.
_FOR_A_WRITE = f"""SET LOCAL lock_timeout = {{}}; SET LOCAL idle_in_transaction_session_timeout = {FROZEN_MS};
    SELECT set_config('synchronous_commit', 'on', true) FROM toolnexus_format
    WHERE current_setting('synchronous_commit') = 'off'"""


class DirectSession(Session):
    """A session on a connection to the server itself, borrowed from the store's pool until `end`."""

    db: Db
    _begin, _commit, _rollback = f"{_BEGIN}; ", "COMMIT", "ROLLBACK"

    def __init__(self, pool: "ConnectionPool[Any]", watchdog: Watchdog, busy: tuple[type[Exception], ...]) -> None:
        super().__init__(Db(pool.getconn(), watchdog))
        self.pool, self.busy_errors = pool, busy
        self._ended = threading.Event()
        self._next_check = LOCKS_BETWEEN_CHECKS

    def call(self, function: str, lock: int) -> bool:
        """Lock or unlock. After most failures nobody knows what it holds, so it hangs up, and then holds nothing."""
        try:
            return self.read(
                lambda db: bool(db.execute(f"SELECT {function}(?::bigint # {_SALT})", (lock,)).fetchone()[0])
            )
        except self.busy_errors:  # the server's table of locks is full, and nothing has changed
            raise
        except BaseException:
            with self.mutex:
                self.db.raw.close()
            raise

    def ping(self) -> None:
        self.read(lambda db: db.execute("SELECT 1"))

    def check_spare_locks(self) -> None:
        """Raise what the server does if its table of locks is nearly full. Most calls ask it nothing."""
        if len(self.held) >= self._next_check:
            self.read(lambda db: db.execute(_TAKE_SPARE_LOCKS))
            self._next_check = len(self.held) + LOCKS_BETWEEN_CHECKS
        self._next_check = min(self._next_check, len(self.held) + LOCKS_BETWEEN_CHECKS)

    def end(self) -> None:
        with self.mutex:
            self._ended.set()
            self.pool.putconn(self.db.raw)

    def is_lost(self) -> bool:
        return self._ended.is_set() or self.db.raw.closed

    def living(self, locks: Collection[int]) -> set[int]:
        return {lock for (lock,) in self.db.execute(LOCKS_HELD)}.intersection(locks)

    @contextlib.contextmanager
    def _writing(self, guards: Sequence[int], waits: bool) -> Iterator[None]:
        with self._to_its_end():
            self.db.execute(self._begin + _FOR_A_WRITE.format(LOCK_TIMEOUT_MS if waits else 1))
            if guards:
                self.db.execute(_TAKE_GUARDS, (list(guards),))
            yield

    @contextlib.contextmanager
    def _to_its_end(self) -> Iterator[None]:
        """Commit or roll back. If that fails, hang up, since nobody knows what state the connection is in."""
        ending = self._rollback
        try:
            yield
            ending = self._commit
        finally:
            try:
                self.db.execute(ending)
            except self.db.raw.Error:
                self.db.raw.close()
                if ending == self._commit:  # or else the first error is the one that explains
                    raise

    def _check(self, *, after_commit: bool) -> None:
        if self._ended.is_set():  # its connection may be another's by now
            raise StoreError("the session has ended")


class PinnedSession(DirectSession):
    """A session through a pooler. It keeps one server connection by staying in a transaction."""

    _begin, _commit, _rollback = "", f"COMMIT AND CHAIN; {_WHILE_IDLE}", f"ROLLBACK AND CHAIN; {_WHILE_IDLE}"

    def __init__(self, pool: "ConnectionPool[Any]", watchdog: Watchdog, busy: tuple[type[Exception], ...]) -> None:
        super().__init__(pool, watchdog, busy)
        try:
            self.db.execute(f"{_BEGIN}; {_WHILE_IDLE}")
            threading.Thread(target=self._beat, name="toolnexus heartbeat", daemon=True).start()
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        with self.mutex:
            self._ended.set()
            with contextlib.suppress(self.db.raw.Error):
                self.db.rollback()
        super().end()

    def _reading(self) -> AbstractContextManager[None]:
        return self._to_its_end()  # or its locks on tables would hold up a migration

    def _beat(self) -> None:
        while not (self._ended.wait(HEARTBEAT_SECONDS) or self.is_lost()):
            with contextlib.suppress(StoreError, self.db.raw.Error):  # the owners find out at their next call
                self.ping()
