"""The store that many machines share. `_postgres_session.py` says how it locks runs."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from .._values._errors import ConfigError
from . import _schema
from ._postgres_connection import LOCK_TIMEOUT_MS, Db, Watchdog, connection_options, parse_url
from ._postgres_session import FROZEN_MS, LOCKS_HELD, DirectSession, PinnedSession
from ._store import SqlStore
from ._tables import Connection, NoStore, transaction

if TYPE_CHECKING:
    import psycopg
    from psycopg_pool import ConnectionPool

T = TypeVar("T")

_Need = Literal["read", "write", "create"]  # to write, an older format is migrated first

MAX_CONNECTIONS = 5

# For a connection to the server itself, which then gives up on a silent client after about half a minute.
_SERVER_SETTINGS = f"""SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
    ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '4'),
    ('tcp_user_timeout', '30000'), ('idle_session_timeout', '0'), ('lock_timeout', '{LOCK_TIMEOUT_MS}')
) AS settings (name, wanted) USING (name)"""

# The lock waits out a migration, and comes before the transaction's snapshot, which so sees all of one or none.
_BEGIN_READ = f"""BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = {LOCK_TIMEOUT_MS};
    LOCK toolnexus_format IN ACCESS SHARE MODE"""

# A migration waits longer for its lock than other statements do, as it needs all of them to end.
_BEGIN_PREPARING = f"""BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = 1000;
    SET LOCAL idle_in_transaction_session_timeout = {FROZEN_MS}"""
_CREATION_LOCK = -int.from_bytes(b"TLNX")  # those of runs are not negative
# Not `to_regclass`, whose cache would miss the tables of a replica that was quicker.
_HAS_TABLES = """SELECT 1 FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = 'toolnexus_format' AND nspname = ANY (current_schemas(false))"""


class PostgresStore(SqlStore[DirectSession]):
    """A store in a PostgreSQL database. `url` is a `postgresql://` URL, or any other libpq connection string.

    The store connects on first use, and the first run creates its tables. It keeps a pool of up to five connections,
    with their threads, until `aclose`, the end of `async with`, or garbage collection. Use one store object for the
    whole process.
    """

    _patience = 0.25  # the server takes a moment to notice that an owner has died

    def __init__(self, url: str) -> None:
        try:
            import psycopg
            import psycopg_pool  # noqa: F401
        except ImportError as error:
            raise ConfigError("PostgresStore needs psycopg: pip install 'toolnexus-trio[postgres]'") from error
        given = parse_url(url)
        self._url, self._options = url, connection_options(given)
        self._label = " ".join(f"{name}={given[name]}" for name in ("host", "port", "dbname", "user") if name in given)
        self._where = f"the PostgreSQL store ({self._label})"
        self._failures = (psycopg.Error,)
        self._full = (psycopg.errors.OutOfMemory,)
        self._busy = psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected, *self._full
        self._watchdog = Watchdog()
        self._has_pooler = False  # as last checked
        self._pool: ConnectionPool[Any] | None = None
        self._pool_mutex = threading.Lock()
        self._version = 0  # of the format, as last checked
        self._session: DirectSession | None = None
        self._session_mutex = threading.Lock()

    def __repr__(self) -> str:
        return f"<PostgresStore {self._label}>"

    def _acquire(self, lock: int, *, create: bool) -> DirectSession | None:
        return self._with_pool(lambda pool: self._try_lock(pool, lock), "create" if create else "write")

    def _try_lock(self, pool: "ConnectionPool[Any]", lock: int) -> DirectSession | None:
        with self._session_mutex:
            if self._session is None or self._session.is_lost():
                lost, self._session = self._session, self._new_session(pool)
                if lost:
                    self._end_if_idle(lost)
            session = self._session
            try:
                if lock in session.held:
                    session.ping()  # it holds the lock only if it is still connected
                    return None
                if not session.call("pg_try_advisory_lock", lock):
                    return None
                session.held.add(lock)
                return session
            finally:
                self._end_if_idle(session)

    def _new_session(self, pool: "ConnectionPool[Any]") -> DirectSession:
        return (PinnedSession if self._has_pooler else DirectSession)(pool, self._watchdog, self._busy)

    def _check_new_owner(self, session: DirectSession) -> None:
        session.check_spare_locks()

    def _release(self, session: DirectSession, lock: int) -> None:
        with self._session_mutex:
            session.held.remove(lock)
            with contextlib.suppress(*self._failures):
                session.call("pg_advisory_unlock", lock)
            self._end_if_idle(session)

    def _end_unless_kept(self) -> None:
        with self._session_mutex:
            if self._session:
                self._end_if_idle(self._session)

    def _end_if_idle(self, session: DirectSession) -> None:
        if not (session.held or (self._keeping and not session.is_lost())):
            if self._session is session:
                self._session = None
            session.end()

    def _query(self, work: Callable[[Connection, int], T]) -> T:
        def query(pool: "ConnectionPool[Any]") -> T:
            with pool.connection() as raw, transaction(db := Db(raw, self._watchdog), _BEGIN_READ):
                return work(db, self._stored_version(db))

        return self._with_pool(query, "read")

    def _owned(self, db: Connection, locks: Sequence[int]) -> set[int]:
        return {lock for (lock,) in db.execute(LOCKS_HELD)}

    def _vacuum(self, session: DirectSession) -> None:
        with session.pool.connection() as raw:  # not the session's own, so that runs go on writing meanwhile
            raw.execute(f"VACUUM (SKIP_LOCKED) {', '.join(_schema.TABLES_OF_A_RUN)}, toolnexus_media")

    def _close(self) -> None:
        self._discard(self._pool)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, self._full):
            return (
                "the server has no memory for more locks: open fewer runs at once, or raise max_locks_per_transaction"
            )
        if isinstance(error, self._busy):
            return "another program has kept it locked"
        return " ".join(str(error).split())

    def _with_pool(self, work: "Callable[[ConnectionPool[Any]], T]", need: _Need) -> T:
        """Do what is safe to do twice. One dead connection means a restart, most likely, and so a dead pool.

        A missing table means that the store was dropped. A new pool creates it again, or says that it is gone.
        """
        import psycopg

        pool = self._open_pool(need)
        try:
            return work(pool)
        except self._busy:
            raise
        except (psycopg.OperationalError, psycopg.errors.UndefinedTable):
            self._discard(pool)
        return work(self._open_pool(need))

    def _open_pool(self, need: _Need) -> "ConnectionPool[Any]":
        import psycopg
        from psycopg_pool import ConnectionPool

        with self._pool_mutex:
            if self._pool is None or (need != "read" and self._version < _schema.VERSION):
                # Not through the pool, which would turn a wrong host or password into a timeout with no cause.
                with psycopg.connect(self._url, prepare_threshold=None, **self._options) as raw:
                    db = Db(raw, self._watchdog)
                    self._has_pooler, self._version = db.is_through_pooler(), self._prepare(db, need)
            if self._pool is None:
                self._pool = ConnectionPool(
                    self._url,
                    kwargs=self._options,
                    configure=_configure_for_pooler if self._has_pooler else _configure,
                    min_size=2,  # one to write, and one to read
                    max_size=MAX_CONNECTIONS,
                    num_workers=1,
                    timeout=10,
                    open=True,
                )
                self._close_pool = weakref.finalize(self, self._pool.close)
            return self._pool

    def _discard(self, pool: "ConnectionPool[Any] | None") -> None:
        """Connections in use stay open until they come back."""
        with self._pool_mutex:
            if pool is not None and pool is self._pool:
                self._pool = None
                self._close_pool()

    def _prepare(self, db: Db, need: _Need) -> int:
        """Check the format, create or migrate the tables if that is needed, and return their version."""
        with transaction(db, _BEGIN_PREPARING):
            version = self._stored_version(db) if db.execute(_HAS_TABLES).fetchone() else 0
            if not version and need != "create":
                raise NoStore(f"{self._where} does not exist: check the URL, or start a run with it first")
            if need == "read" or version == _schema.VERSION:
                return version
            db.execute("SELECT pg_advisory_xact_lock(?)", (_CREATION_LOCK,))
            if not db.execute(_HAS_TABLES).fetchone():
                db.execute("CREATE TABLE toolnexus_format AS SELECT 0 AS version")
            elif (version := self._stored_version(db)) == _schema.VERSION:  # another replica was quicker
                return version
            db.is_patient = True
            db.execute("LOCK toolnexus_format")  # every write starts there, so none is half way through the others
            _schema.migrate(db, version, "BYTEA")
            db.execute("UPDATE toolnexus_format SET version = ?", (_schema.VERSION,))
            return _schema.VERSION

    def _stored_version(self, db: Db) -> int:
        return _schema.checked_version(self._where, *db.execute("SELECT max(version) FROM toolnexus_format").fetchone())


def _configure(raw: "psycopg.Connection[Any]") -> None:
    raw.execute(_SERVER_SETTINGS)


def _configure_for_pooler(raw: "psycopg.Connection[Any]") -> None:
    raw.prepare_threshold = None  # a prepared statement would stay behind on a server connection
