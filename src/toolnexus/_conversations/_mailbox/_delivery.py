"""Calls `on_result` at least once for each message that has ended.

Delivering holds no lock, so that it does not hold up the conversation. The row's `due` is a lease instead: the replica
that delivers keeps moving it ahead, and if that replica dies, the row comes due for the others.
"""

import contextlib
import functools
import time
from typing import Any

from ..._definitions._definition import Callback
from ..._definitions._result import TaskResult
from ..._util._callbacks import invoke, logger
from ..._values._errors import StoreError
from ...stores import _mail
from ...stores._mail import Mail
from ...stores._mail_table import MailTable
from .._directory import Directory
from .._reading import read_message
from ._results import stored_result
from ._tasks import Tasks

LEASE = 3.0  # seconds
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 3600.0  # seconds before the next try
MOST_AT_ONCE = 1000

Row = tuple[str, str, int]  # a message's key, id and number


class Deliveries:
    def __init__(self, directory: Directory, table: MailTable, tasks: Tasks, on_result: Callback | None) -> None:
        self._directory, self._table, self._tasks, self._on_result = directory, table, tasks, on_result
        self._leases: dict[Row, float] = {}  # when each ends

    def due_for(self, mail: Mail, has_result: bool) -> float | None:
        """The `due` of mail that ends now. With `has_result`, `start` must follow."""
        if self._on_result is None:
            return time.time() if mail.body.must_deliver else None
        return time.time() + (LEASE if has_result else 0)

    def start(self, row: Row, result: TaskResult[Any] | None = None) -> None:
        """Deliver the result of a turn that has just ended here, or with no `result` that of a row that is due."""
        if self._on_result and row not in self._leases and len(self._leases) < MOST_AT_ONCE:
            self._leases[row] = time.time() + LEASE
            self._tasks.start(self._deliver, row, result)

    def renew_leases(self) -> None:
        now = time.time()
        for row, end in self._leases.items():
            if end - now < LEASE * 2 / 3:
                self._leases[row] = now + LEASE
                self._tasks.start(self._renew, row)

    async def _renew(self, row: Row) -> None:
        if end := self._leases.get(row):
            await self._set_due(row, end)

    async def _deliver(self, row: Row, result: TaskResult[Any] | None) -> None:
        assert self._on_result is not None
        (key, id, _), tries, due = row, 0, None
        try:
            if result is None:
                mail = await self._table.write(key, functools.partial(_mail.take_delivery, *row, time.time() + LEASE))
                if mail is None:
                    return
                tries = mail.deliveries
                agent, _ = await read_message(self._directory, key, None)
                result = stored_result(self._directory.shared, mail, agent)
            await invoke(self._on_result, key, id, result, blocking=True)
        except Exception:
            due = time.time()
            if result is not None or self._directory.is_open:  # else it is closing, and another replica delivers
                pause = min(FIRST_PAUSE * 2 ** min(tries, 20), LONGEST_PAUSE)
                logger.exception("could not deliver the result of %r in %r, and will try again in %g s", id, key, pause)
                due += pause
        finally:
            del self._leases[row]
        await self._set_due(row, due)

    async def _set_due(self, row: Row, due: float | None) -> None:
        with contextlib.suppress(StoreError):  # then the lease runs out, and the result is delivered again
            await self._table.write(row[0], functools.partial(_mail.deliver_at, *row, due))
