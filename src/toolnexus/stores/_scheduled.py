"""Lists the mail that waits in a store."""

import attrs

from .._values._errors import ConfigError
from .._values._media import text_of
from .._values._results import Answer
from . import _listing, _mail
from ._tables import Connection, Run
from ._views import _Listed


@attrs.frozen
class Scheduled(_Listed):
    """A submitted message that has not started. `due` is in seconds since the epoch; for a `cron`, it is the next time.

    `text` is that of its prompt or its `InboxItem`. If it is an answer, `answer` is set instead.
    """

    key: str
    message_id: str
    due: float
    cron: str | None
    timezone: str | None = attrs.field(default=None, kw_only=True)
    agent: str = attrs.field(default="", kw_only=True)
    text: str = attrs.field(default="", kw_only=True)
    answer: Answer | None = attrs.field(default=None, kw_only=True)


def waiting(keys: _listing.Where, after: Scheduled | None) -> _listing.Where:
    where = keys.also(f"due IS NOT NULL AND state = {_mail.WAITING} AND kind <> 'wake'")
    if after is None:
        return where
    if not isinstance(after, Scheduled) or not (place := getattr(after, "_place", None)):
        raise ConfigError(f"after must be the last entry of the page before, not {after!r:.80}")
    return where.also("(due, run, number) > (?, ?, ?)", *place)


def page(where: _listing.Where, limit: int, db: Connection) -> list[Scheduled]:
    sql = f"SELECT {_mail.COLUMNS} FROM toolnexus_mail WHERE {where.sql} ORDER BY due, run, number LIMIT ?"
    return [_entry(_mail.from_row(row)) for row in db.execute(sql, (*where.parameters, limit))]


def _entry(mail: _mail.Mail) -> Scheduled:
    body = mail.body
    assert mail.due is not None
    text = body.item.text if body.item else text_of(body.prompt)
    entry = Scheduled(
        mail.key, mail.id, mail.due, body.cron, timezone=body.timezone, agent=mail.agent, text=text, answer=body.answer
    )
    object.__setattr__(entry, "_place", (mail.due, Run(mail.key).key, mail.number))
    return entry
