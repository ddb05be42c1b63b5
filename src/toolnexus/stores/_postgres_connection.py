"""A connection to PostgreSQL on which no statement waits for ever."""

import contextlib
import math
import os
import re
import socket
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._values._errors import ConfigError

if TYPE_CHECKING:
    import psycopg

ANSWER_SECONDS = 60.0  # for one statement
TICK_SECONDS = 1.0  # how often the watchdog looks

# A statement that waits for a lock keeps its connection from all other work. So it soon fails, and is tried again.
LOCK_TIMEOUT_MS = 50

# The client gives up on a silent peer after about half a minute. The URL can override these.
_DEFAULTS = {
    "application_name": "toolnexus",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}


class Watchdog:
    """Hangs up on a server that takes too long to answer.

    TCP's timeouts miss a server that is frozen, or a pooler with no connection to spare, as its kernel still answers.
    The watchdog's thread ends whenever it finds no statement under way.
    """

    def __init__(self) -> None:
        self._deadlines: dict[Db, float] = {}
        self._mutex = threading.Lock()
        self._is_running = False

    def watch(self, db: "Db") -> None:
        with self._mutex:
            if not self._is_running:
                threading.Thread(target=self._run, name="toolnexus watchdog", daemon=True).start()
                self._is_running = True
            self._deadlines[db] = time.monotonic() + (math.inf if db.is_patient else ANSWER_SECONDS)

    def forget(self, db: "Db") -> None:
        with self._mutex:
            del self._deadlines[db]

    def _run(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._mutex:
                if not self._deadlines:
                    self._is_running = False
                    return
                for db, deadline in self._deadlines.items():
                    if deadline < time.monotonic():
                        db.time_out()


class Db:
    """A psycopg connection with SQLite's placeholders."""

    is_patient = False  # for a migration, whose time grows with the store
    _has_timed_out = False

    def __init__(self, raw: "psycopg.Connection[Any]", watchdog: Watchdog) -> None:
        self.raw, self._watchdog = raw, watchdog

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Any:
        self._watchdog.watch(self)
        try:
            return self.raw.execute(sql.replace("?", "%s"), parameters)
        except self.raw.OperationalError as error:
            if self._has_timed_out:
                raise self.raw.OperationalError(f"the server gave no answer in {ANSWER_SECONDS:g} s") from error
            raise
        finally:
            self._watchdog.forget(self)

    def rollback(self) -> None:
        self.execute("ROLLBACK")

    def time_out(self) -> None:
        """End the statement that another thread waits for, and the connection with it."""
        self._has_timed_out = True
        with contextlib.suppress(OSError, self.raw.Error), socket.socket(fileno=os.dup(self.raw.fileno())) as same:
            same.shutdown(socket.SHUT_RDWR)

    def is_through_pooler(self) -> bool:
        """A pooler makes up the process id that it gives a client, since no one process serves that client."""
        return bool(self.execute("SELECT pg_backend_pid()").fetchone()[0] != self.raw.info.backend_pid)


def connection_options(given: dict[str, Any]) -> dict[str, Any]:
    """What to pass to psycopg beside a URL with these parts."""
    defaults = {name: value for name, value in _DEFAULTS.items() if name not in given}
    # In the encoding of an SQL_ASCII database, psycopg would give text as bytes.
    return defaults | {"autocommit": True, "client_encoding": "UTF8"}


def parse_url(url: str) -> dict[str, Any]:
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
