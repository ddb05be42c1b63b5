"""The SQL that finds old runs and deletes them."""

import time

from .._journal._codec import UNFINISHED, decode_request
from .._journal._numbers import LARGEST
from .._values._errors import ConfigError
from . import _batches
from ._listing import Where, starting_with
from ._tables import Connection

RUNS_PER_COMMIT = 200  # other writers wait for one such commit at most

# A wake that is overdue has found no replica to run it. Its turn is then like any other that is unfinished.
_HAS_NO_MAIL = """NOT EXISTS (SELECT 1 FROM toolnexus_mail
    WHERE run = toolnexus_runs.run AND due IS NOT NULL AND (kind <> 'wake' OR due > ?))"""
_WOULD_NOT_GO_ON = """NOT EXISTS (SELECT 1 FROM toolnexus_entries
    WHERE run = toolnexus_runs.run AND entry = ? AND created = toolnexus_runs.created AND length(body) > 0)"""

Place = tuple[float, bytes]  # a run's `created` and key


def prunable(older_than_ms: float | None, prefix: str, unfinished: bool) -> Where:
    if not isinstance(unfinished, bool):
        raise ConfigError(f"unfinished must be True or False, not {unfinished!r}")
    where = starting_with(prefix).also(_HAS_NO_MAIL, time.time() if unfinished else -1.0)
    if not unfinished:
        where = where.also("status NOT IN ('running', 'idle')")  # an idle run has yet to begin its first turn
        where = where.also(_WOULD_NOT_GO_ON, _batches.entry_key(UNFINISHED))
    if older_than_ms is None:
        if not prefix:
            raise ConfigError("prune needs older_than_ms or a prefix: to delete runs of any age, give older_than_ms=0")
        return where
    if isinstance(older_than_ms, bool) or not isinstance(older_than_ms, int | float) or not older_than_ms >= 0:
        raise ConfigError(f"older_than_ms must be a number from 0 up, not {older_than_ms!r}")
    return where.also("updated <= ?", time.time() - min(older_than_ms, LARGEST) / 1000)


def candidates(db: Connection, where: Where, after: Place) -> tuple[list[bytes], Place | None]:
    """The keys of the next runs that can go unless they have an owner, and the last place looked at, if any."""
    where = where.also("(created, run) > (?, ?)", *after)
    sql = f"""SELECT created, run, EXISTS (SELECT 1 FROM toolnexus_requests WHERE run = toolnexus_runs.run)
        FROM toolnexus_runs WHERE {where.sql} ORDER BY created, run LIMIT {RUNS_PER_COMMIT}"""
    rows = db.execute(sql, where.parameters).fetchall()
    keys = [key for _, key, has_requests in rows if not (has_requests and _can_be_answered(db, key))]
    return keys, rows[-1][:2] if rows else None


def delete(where: Where, key: bytes, db: Connection) -> bool:
    """Delete the run, unless somebody wrote to it between the search and the taking of its lock."""
    where = where.also("run = ?", key)
    still_matches = db.execute(f"SELECT 1 FROM toolnexus_runs WHERE {where.sql}", where.parameters).fetchone()
    return bool(still_matches) and not _can_be_answered(db, key) and _batches.delete(db, key)


def delete_stray_mail(prefix: str, db: Connection) -> None:
    """Delete the rows of mail that was cancelled, or failed, before its conversation had any run."""
    where = starting_with(prefix).also("due IS NULL")
    has_run = "EXISTS (SELECT 1 FROM toolnexus_runs WHERE run = toolnexus_mail.run)"
    db.execute(f"DELETE FROM toolnexus_mail WHERE {where.sql} AND NOT {has_run}", where.parameters)


def _can_be_answered(db: Connection, key: bytes) -> bool:
    """Whether the run has a request that has not expired. A damaged request counts, as it may not have expired."""
    rows = db.execute("SELECT body FROM toolnexus_requests WHERE run = ?", (key,)).fetchall()
    try:
        expiries = [decode_request(body).expires_at for (body,) in rows]
    except (TypeError, ValueError, AttributeError, RecursionError):
        return True
    return any(at is None or at >= time.time() for at in expiries)
