"""What the model's reminder tools do. `agents/_reminders.py` has their descriptions.

The limits keep a model from waking itself in a loop, since each reminder starts a paid turn.
"""

import functools
import hashlib
import itertools
import time
from datetime import UTC, datetime, timedelta

from ..._runtime._scheduling import HandleScope
from ..._util._callbacks import logger
from ..._values._allowance import Allowance
from ..._values._errors import ConfigError, InboxFull
from ..._values._inbox import InboxItem
from ..._values._results import ToolResult
from ...stores import _mail
from ...stores._mail import Mail
from .._conversation import Resumer
from ._mailbox import Mailbox
from ._timing import cron_times, in_words, zone_of

SOONEST = timedelta(minutes=1)
LEAST_BETWEEN = timedelta(minutes=15)
MAX_TEXT = 2000  # characters
TIMES_CHECKED = 200  # of a cron expression: at the fastest allowed pace, over two days of them


class Reminders:
    """Those of one conversation."""

    def __init__(self, mailbox: Mailbox, key: str) -> None:
        self._mailbox, self._key = mailbox, key

    async def set(
        self, call_id: str, text: str, in_minutes: float | None, at: str | None, cron: str | None, timezone: str | None
    ) -> ToolResult:
        try:
            if sum(when is not None for when in (in_minutes, at, cron)) != 1:
                raise ConfigError("give exactly one of in_minutes, at and cron")
            if not 0 < len(text) <= MAX_TEXT:
                raise ConfigError(f"text must have 1 to {MAX_TEXT} characters")
            soonest = LEAST_BETWEEN if self._mailbox.is_running_a_reminder(self._key) else SOONEST
            now = datetime.fromtimestamp(time.time(), UTC)
            start = now + soonest if cron is not None else _moment(now, in_minutes, at, timezone)
            if start < now + soonest:
                raise ConfigError(f"this reminder must be at least {soonest.seconds // 60} minute(s) from now")
            if cron is not None:
                _check_pace(cron, timezone)
            id = f"reminder-{hashlib.sha256(ascii(call_id).encode()).hexdigest()[:10]}"  # the same after a crash
            item = InboxItem(text=text, from_="your reminder", channel="reminder")
            zone = timezone if cron is not None else None
            mail = await self._mailbox.submit(self._key, item, id, start, cron, zone, *self._terms(), is_reminder=True)
        except (ConfigError, InboxFull) as error:
            return ToolResult(f"not set: {error}. {_now()}", True)
        return ToolResult(f"Set {_describe(mail)}\n{_now()}")

    def _terms(self) -> tuple[tuple[Allowance, ...], bool]:
        """A reminder inherits the allowances of the turn that sets it, and its need for deps."""
        cell = self._mailbox.directory.running(self._key)
        assert cell is not None
        if cell.deps is not None and not self._mailbox.has_setup:
            logger.warning("a reminder of %r will wait for a replica with setup=, since its turn had deps", self._key)
        return tuple(cell.allowances), cell.deps is not None

    async def list(self) -> ToolResult:
        found = await self._mailbox.table.read(functools.partial(_mail.reminders, self._key))
        return ToolResult("\n".join([*(map(_describe, found) if found else ["There are no reminders."]), _now()]))

    async def cancel(self, id: str) -> ToolResult:
        found = await self._mailbox.table.read(functools.partial(_mail.reminders, self._key))
        if any(mail.id == id for mail in found) and await self._mailbox.cancel(self._key, id):
            return ToolResult(f"Cancelled {id}.")
        return ToolResult(f"there is no reminder {id!r:.80}: list_reminders gives their ids", True)


def of_the_running_turn() -> Reminders | None:
    """The reminders of the conversation whose tool is calling, or `None` if that is no conversation."""
    runtime = next((cell.tree.runtime for cell in HandleScope.cells()), None)
    return Reminders(runtime._face._mailbox, runtime.run_id) if isinstance(runtime, Resumer) else None


def _moment(now: datetime, in_minutes: float | None, at: str | None, timezone: str | None) -> datetime:
    try:
        if in_minutes is not None:
            return now + timedelta(minutes=in_minutes)
        moment = datetime.fromisoformat(at or "")
    except OverflowError:
        raise ConfigError("in_minutes is too far from now") from None
    except ValueError:
        raise ConfigError("in_minutes must be a number, and at a time such as 2030-01-31T09:00:00+01:00") from None
    if moment.tzinfo is None and timezone is None:
        raise ConfigError("at needs an offset, as in 2030-01-31T09:00:00+01:00, or else a timezone")
    return moment if moment.tzinfo else moment.replace(tzinfo=zone_of(timezone))


def _check_pace(cron: str, timezone: str | None) -> None:
    times = itertools.islice(cron_times(cron, timezone, time.time()), TIMES_CHECKED)
    if any(0 < later - earlier < LEAST_BETWEEN.seconds for earlier, later in itertools.pairwise(times)):
        raise ConfigError(f"a reminder may repeat at most every {LEAST_BETWEEN.seconds // 60} minutes")


def _describe(mail: Mail) -> str:
    body = mail.body
    when = f" for {in_words(mail.due, zone_of(body.timezone))}" if mail.due else ""
    repeats = f", and then by cron {body.cron!r}" if body.cron else ""
    return f"{mail.id}{when}{repeats}: {body.item.text if body.item else ''}"


def _now() -> str:
    return f"It is now {in_words(time.time())}."
