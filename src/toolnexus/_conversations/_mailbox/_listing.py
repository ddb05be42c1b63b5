"""Lists the mail of a label, after bringing up to date the rows whose parked turns may have gone on."""

import functools
import time
from collections.abc import Sequence

from ..._values._errors import ConversationBusy, refuse_unknown
from ...stores import _mail, _submitted
from ...stores._listing import Where, checked_limit
from ...stores._submitted import Stale, SubmittedPage
from .._reading import read_message
from .._repeats import stored_id
from ._mailbox import Mailbox


async def list_submitted(
    mailbox: Mailbox,
    where: Where,
    status: str | Sequence[str] | None,
    since: float | None,
    limit: int,
    after: str | None,
) -> SubmittedPage:
    statuses = [status] if isinstance(status, str) else status
    refuse_unknown("status", statuses or (), _submitted.STATUSES)
    _submitted.check_cursor(after)
    page = functools.partial(_submitted.page, _submitted.narrowed(where, statuses, since), checked_limit(limit), after)
    has_journals = mailbox.directory.store is not None
    for row in await mailbox.table.read(functools.partial(_submitted.stale, where, has_journals)):
        if now := await _status_of(mailbox, row):
            relist = functools.partial(_mail.relist, row.key, row.id, now, row.updated or time.time(), row.batches)
            await mailbox.table.write(row.key, relist)
    return await mailbox.table.read(page)


async def _status_of(mailbox: Mailbox, row: Stale) -> str | None:
    try:
        result = await mailbox.directory.shared.face.result(row.key, row.id)
    except ConversationBusy:
        return "running"
    if result and result.status == "pending" and not result.requests:
        agent, _ = await read_message(mailbox.directory, row.key, None)
        if agent and agent.origin.message_id != stored_id(row.id):  # its workflow has gone on with a later message
            return "done"
    return _mail.listed_status(result.status, bool(result.requests)) if result else None
