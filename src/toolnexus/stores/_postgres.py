"""The store that many machines share.

A run's lock is an advisory lock of the very connection that writes the run. So the lock goes when its owner does,
and an owner whose lock has gone has nothing left to write with.
"""

import contextlib
import re
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from .._base._errors import ConfigError
from . import _schema
from ._session import Session
from ._store import SqlStore
from ._tables import Connection, NoStore, transaction

if TYPE_CHECKING:
    import psycopg
    from psycopg_pool import ConnectionPool

T = TypeVar("T")

_Need = Literal["read", "write", "create"]  # to write, an older format is migrated first

MAX_CONNECTIONS = 5

# Both ends give up on a silent peer after about half a minute. The URL can override the client's side.
_CLIENT_SETTINGS = {
    "application_name": "toolnexus",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}
_SERVER_SETTINGS = """SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES
    ('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '4'),
    ('tcp_user_timeout', '30000'), ('idle_session_timeout', '0'),
    ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'))
) AS settings (name, wanted) USING (name)"""

# Advisory locks are the whole database's, so this keeps apart the stores in different schemas.
_SALT = "'toolnexus_runs'::regclass::bigint"
_LOCKS_HELD = f"""SELECT (classid::bigint << 32 | objid::bigint) # {_SALT} FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_CREATION_LOCK = -int.from_bytes(b"TLNX")  # those of runs are not negative

# The lock waits out a migration, and comes before the transaction's snapshot, which so sees all of one or none.
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK toolnexus_format IN ACCESS SHARE MODE"


class _Db:
    """A psycopg connection with SQLite's placeholders."""

    def __init__(self, raw: "psycopg.Connection[Any]") -> None:
        self.raw = raw

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Any:
        return self.raw.execute(sql.replace("?", "%s"), parameters)

    def rollback(self) -> None:
        self.raw.rollback()


class _PooledSession(Session):
    db: _Db

    def __init__(self, pool: "ConnectionPool[Any]") -> None:
        # No write touches the table of the format, but the store cannot be opened again without it.
        super().__init__(_Db(pool.getconn()), "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT FROM toolnexus_format")
        self.pool = pool

    def call(self, function: str, lock: int) -> bool:
        """Lock or unlock. After a failure nobody knows what it holds, so it hangs up, and then holds nothing."""
        with self.mutex:
            try:
                return bool(self.db.execute(f"SELECT {function}(?::bigint # {_SALT})", (lock,)).fetchone()[0])
            except BaseException:
                self.db.raw.close()
                raise

    def living(self, locks: Collection[int]) -> set[int]:
        return {lock for (lock,) in self.db.execute(_LOCKS_HELD)}.intersection(locks)

    def _wait_for(self, guards: Sequence[int]) -> None:
        for guard in guards:  # a lock named by two numbers is never one of those named by one
            self.db.execute(f"SELECT pg_advisory_xact_lock({_SALT}::bit(32)::int, ?::int)", (guard,))

    def _check(self, *, after_commit: bool) -> None:
        """The server reports every loss."""


class PostgresStore(SqlStore[_PooledSession]):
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
        given = _parse(url)
        self._url = url
        self._options: dict[str, Any] = {name: value for name, value in _CLIENT_SETTINGS.items() if name not in given}
        self._options["autocommit"] = True
        self._label = " ".join(f"{name}={given[name]}" for name in ("host", "port", "dbname", "user") if name in given)
        self._where = f"the PostgreSQL store ({self._label})"
        self._failures = (psycopg.Error,)
        self._pool: ConnectionPool[Any] | None = None
        self._pool_mutex = threading.Lock()
        self._version = 0  # of the format, as last checked
        self._session: _PooledSession | None = None
        self._session_mutex = threading.Lock()

    def __repr__(self) -> str:
        return f"<PostgresStore {self._label}>"

    def _acquire(self, lock: int, *, create: bool) -> _PooledSession | None:
        return self._with_pool(lambda pool: self._try_lock(pool, lock), "create" if create else "write")

    def _try_lock(self, pool: "ConnectionPool[Any]", lock: int) -> _PooledSession | None:
        with self._session_mutex:
            if self._session is None or self._session.db.raw.closed:
                lost, self._session = self._session, _PooledSession(pool)
                if lost:
                    self._end_if_idle(lost)
            session = self._session
            try:
                if lock in session.held:
                    with session.mutex:
                        session.db.execute("SELECT 1")  # it holds the lock only if it is still connected
                    return None
                if not session.call("pg_try_advisory_lock", lock):
                    return None
                session.held.add(lock)
                return session
            finally:
                self._end_if_idle(session)

    def _release(self, session: _PooledSession, lock: int) -> None:
        with self._session_mutex:
            session.held.remove(lock)
            with contextlib.suppress(*self._failures):
                session.call("pg_advisory_unlock", lock)
            self._end_if_idle(session)

    def _end_unless_kept(self) -> None:
        with self._session_mutex:
            if self._session:
                self._end_if_idle(self._session)

    def _end_if_idle(self, session: _PooledSession) -> None:
        if not (session.held or (self._keeping and not session.db.raw.closed)):
            if self._session is session:
                self._session = None
            session.pool.putconn(session.db.raw)

    def _query(self, work: Callable[[Connection, int], T]) -> T:
        def query(pool: "ConnectionPool[Any]") -> T:
            with pool.connection() as raw, transaction(db := _Db(raw), _BEGIN_READ):
                return work(db, self._stored_version(db))

        return self._with_pool(query, "read")

    def _owned(self, db: Connection, locks: Sequence[int]) -> set[int]:
        return {lock for (lock,) in db.execute(_LOCKS_HELD)}

    def _vacuum(self, session: _PooledSession) -> None:
        with session.pool.connection() as raw:  # not the session's own, so that runs go on writing meanwhile
            raw.execute(f"VACUUM {', '.join(_schema.TABLES_OF_A_RUN)}, toolnexus_media")

    def _close(self) -> None:
        self._discard(self._pool)

    def _explain(self, error: Exception) -> str:
        return " ".join(str(error).split())

    def _with_pool(self, work: "Callable[[ConnectionPool[Any]], T]", need: _Need) -> T:
        """Do what is safe to do twice. One dead connection means a restart, most likely, and so a dead pool.

        A missing table means that the store was dropped. A new pool creates it again, or says that it is gone.
        """
        import psycopg

        pool = self._open_pool(need)
        try:
            return work(pool)
        except (psycopg.OperationalError, psycopg.errors.UndefinedTable):
            self._discard(pool)
        return work(self._open_pool(need))

    def _open_pool(self, need: _Need) -> "ConnectionPool[Any]":
        import psycopg
        from psycopg_pool import ConnectionPool

        with self._pool_mutex:
            if self._pool is None or (need != "read" and self._version < _schema.VERSION):
                # Not through the pool, which would turn a wrong host or password into a timeout with no cause.
                with psycopg.connect(self._url, **self._options) as raw:
                    self._version = self._prepare(_Db(raw), need)
            if self._pool is None:
                self._pool = ConnectionPool(
                    self._url,
                    kwargs=self._options,
                    configure=_configure,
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

    def _prepare(self, db: _Db, need: _Need) -> int:
        """Check the format, create or migrate the tables if that is needed, and return their version."""
        # Before the transaction, which would otherwise not see the tables of a replica that was quicker.
        db.execute("SELECT pg_advisory_lock(?)", (_CREATION_LOCK,))
        with transaction(db, "BEGIN"):
            if db.execute("SELECT to_regclass('toolnexus_format')").fetchone()[0]:
                version = self._stored_version(db)
            elif need == "create":
                db.execute("CREATE TABLE toolnexus_format AS SELECT 0 AS version")
                version = 0
            else:
                raise NoStore(f"{self._where} does not exist: check the URL, or start a run with it first")
            if need == "read" or version == _schema.VERSION:
                return version
            db.execute("LOCK toolnexus_format")  # every write starts there, so none is half way through the others
            _schema.migrate(db, version, "BYTEA")
            db.execute("UPDATE toolnexus_format SET version = ?", (_schema.VERSION,))
            return _schema.VERSION

    def _stored_version(self, db: _Db) -> int:
        return _schema.checked_version(self._where, *db.execute("SELECT max(version) FROM toolnexus_format").fetchone())


def _configure(raw: "psycopg.Connection[Any]") -> None:
    raw.execute(_SERVER_SETTINGS)


def _parse(url: str) -> dict[str, Any]:
    """Refuse a bad URL in words of our own, with no cause attached: libpq's would quote it, password and all."""
    import psycopg

    # With a bare "@" or "/" in the password, libpq takes a part of it for the host, port or database.
    if isinstance(url, str) and not re.match(r"\w+://[^@/]*[@/][^?]*@", url):
        with contextlib.suppress(psycopg.Error, UnicodeError):
            return psycopg.conninfo.conninfo_to_dict(url)
    raise ConfigError(
        "the PostgreSQL URL is not valid: write postgresql://user:password@host:port/database, "
        "with any of @ / % in the password as %40 %2F %25"
    )
