"""Lists the mail that was submitted under a label, by its status and the time of that.

A row learns its status as it starts and ends. But a turn that has ended as `pending` goes on later, through any call.
So such a row has `checked`, the length of the journal when its status was last known to hold, and a listing first
looks again at those whose journal has grown.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from .._values._errors import ConfigError
from . import _mail
from ._listing import Where
from ._tables import Connection, Run, key_of, to_bytes

STATUSES = ("queued", "running", "pending", "done", "incomplete", "interrupted", "error")
_DIGITS = 17  # of each half of a cursor


@attrs.frozen
class Submitted:
    """A submitted message. It has had its `status` since `changed`, in seconds since the epoch.

    `status` is "queued", "running", or that of its latest result. A workflow that waits for no answer is "running",
    until a later message moves it on.
    """

    key: str
    message_id: str
    status: str
    changed: float


@attrs.frozen
class SubmittedPage:
    """`after` asks for the next page, and is `None` on the last. `total` counts the messages of all pages."""

    messages: list[Submitted]
    after: str | None
    total: int


class Stale(NamedTuple):
    """A row whose conversation has gone on, to this many `batches` at the time `updated`."""

    key: str
    id: str
    batches: int
    updated: float | None


def labelled(label: str, key: str | None, message_id: str | None) -> Where:
    where = Where("label = ?", (_mail.label_key(label),))
    if key is not None:
        where = where.also("toolnexus_mail.run = ?", Run(key).key)
    return where if message_id is None else where.also("id = ?", key_of(to_bytes(message_id, "message_id")))


def narrowed(where: Where, statuses: Sequence[str] | None, since: float | None) -> Where:
    if isinstance(since, bool) or not isinstance(since, int | float | None) or not abs(since or 0) < 1e12:
        raise ConfigError(f"since must be a time in seconds since the epoch, not {since!r:.80}")
    if statuses is not None:
        where = where.also(f"status IN ({', '.join('?' * len(statuses)) or 'NULL'})", *statuses)
    return where if since is None else where.also("changed >= ?", round(since * 1e6))


def page(where: Where, limit: int, after: str | None, db: Connection) -> SubmittedPage:
    [total] = db.execute(f"SELECT count(*) FROM toolnexus_mail WHERE {where.sql}", where.parameters).fetchone()
    if after is not None:
        where = where.also("(changed, number) < (?, ?)", int(after[:_DIGITS]), int(after[_DIGITS:]))
    sql = f"""SELECT run_id, message_id, status, changed, number FROM toolnexus_mail WHERE {where.sql}
        ORDER BY changed DESC, number DESC LIMIT ?"""
    rows = db.execute(sql, (*where.parameters, min(limit, total) + 1)).fetchall()
    found = [Submitted(_mail.text(key), _mail.text(id), status, at / 1e6) for key, id, status, at, _ in rows[:limit]]
    cursor = "".join(f"{part:0{_DIGITS}}" for part in rows[limit - 1][3:]) if 0 < limit < len(rows) else None
    return SubmittedPage(found, cursor, total)


def check_cursor(after: object) -> None:
    if not (after is None or (isinstance(after, str) and re.fullmatch(f"[0-9]{{{2 * _DIGITS}}}", after))):
        raise ConfigError(f"{after!r:.80} does not name a page: pass on what the page before gave")


def stale(where: Where, has_journals: bool, db: Connection) -> list[Stale]:
    """With no journals to go by, that is every row that may still change."""
    source = "0, NULL FROM toolnexus_mail WHERE checked IS NOT NULL"
    if has_journals:
        source = "batches, updated FROM toolnexus_mail JOIN toolnexus_runs USING (run) WHERE checked < batches"
    sql = f"SELECT toolnexus_mail.run_id, message_id, {source} AND {where.sql}"
    return [Stale(_mail.text(key), _mail.text(id), *rest) for key, id, *rest in db.execute(sql, where.parameters)]
