"""The calls of `Conversations` that hand a message over to the mailbox, and follow it there."""

import functools
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Generic

from .._definitions._result import OutputT
from .._runtime._calling import Stream
from .._util._either_loop import callable_from_asyncio
from .._util._tasks import ki_protected
from .._values._allowance import Allowance
from .._values._errors import ConfigError
from .._values._inbox import InboxItem
from .._values._media import Prompt
from .._values._results import Answer
from ..stores._mail import Wake
from ..stores._scheduled import Scheduled
from ..stores._submitted import SubmittedPage, labelled
from ._directory import Directory
from ._interrupting import end_turn
from ._reading import read_message
from ._repeats import stored_id

if TYPE_CHECKING:
    from ._mailbox._mailbox import Mailbox


@ki_protected
class Submitting(Generic[OutputT]):
    _directory: Directory
    _keeps_mail: bool  # its store has a mailbox

    @property
    def _may_have_mail(self) -> bool:
        return self._keeps_mail or self._directory.mailbox is not None

    @functools.cached_property
    def _mailbox(self) -> "Mailbox":
        """A program with no store loads the mailbox only when it first uses it."""
        from ._mailbox._mailbox import Mailbox

        self._directory.check_open("any key")
        self._directory.mailbox = mailbox = Mailbox(self._directory)
        return mailbox

    def _set_wake(self, key: str, wake: Wake) -> None:
        if self._directory.mailbox or self._directory.is_open:
            self._mailbox.set_wake(key, wake)

    @callable_from_asyncio
    async def submit(
        self,
        key: str,
        message: Prompt | InboxItem | Answer,
        *,
        message_id: str | None = None,
        at: datetime | timedelta | None = None,
        cron: str | None = None,
        timezone: str | None = None,
        allowances: Sequence[Allowance] = (),
        needs_deps: bool = False,
        replaces: str | None = None,
        label: str | None = None,
    ) -> str:
        """Store a message or an answer for any replica to run, and return its `message_id` without waiting for that.

        With `at` it is due later, and with `cron` again and again, in `timezone` or else in UTC. The same `message_id`
        again adds nothing, but replaces a scheduled message that still waits.

        `allowances` are stored with it, and bind its turn. With `needs_deps` it waits until `setup` gives `deps`.
        `replaces` is the id of another message, to `rewind` when this one's turn comes. That may still be queued. If it
        was refused or withdrawn, nothing is taken back. `submitted` lists the message by its `label`.

        Raises `InboxFull` if the conversation has too much mail, `UnknownRequest` for an answer to a request that is
        not open, and `ConfigError` if the id was used for another message.
        """
        terms = at, cron, timezone, allowances, needs_deps
        return (await self._mailbox.submit(key, message, message_id, *terms, replaces=replaces, label=label)).id

    def attach(
        self, key: str, message_id: str, *, after: str | None = None
    ) -> AbstractAsyncContextManager[Stream[OutputT]]:
        """Follow a message to its result, as an `async with` block that yields a `Stream`. To leave it stops nothing.

        The events start at the message's first, or after the one whose `cursor` is `after`. Raises `ConfigError` for an
        unknown message.
        """
        from ._mailbox._attach import Attaching

        return Attaching(lambda: self._mailbox, key, message_id, after)

    @callable_from_asyncio
    async def scheduled(
        self, *, key: str | None = None, prefix: str = "", limit: int | None = None, after: Scheduled | None = None
    ) -> list[Scheduled]:
        """List the submitted messages that have not started, soonest first.

        They are those of one `key`, or of the keys that start with `prefix`. `after` ends the previous page.
        """
        return await self._mailbox.scheduled(key, prefix, limit, after)

    @callable_from_asyncio
    async def submitted(
        self,
        label: str,
        *,
        key: str | None = None,
        message_id: str | None = None,
        status: str | Sequence[str] | None = None,
        since: float | None = None,
        limit: int = 50,
        after: str | None = None,
    ) -> SubmittedPage:
        """List a page of the messages that were submitted with this `label`, the latest to change its status first.

        The filters are a `key`, a `message_id`, one `status` or several, and a time `since` which that has changed.
        """
        from ._mailbox._listing import list_submitted

        self._directory.check_open("any key" if key is None else key)
        return await list_submitted(self._mailbox, labelled(label, key, message_id), status, since, limit, after)

    @callable_from_asyncio
    async def nudge(self, *, prefix: str = "") -> None:
        """Say that `setup` may now have what it lacked for these keys, so that their mail is tried again at once."""
        if not isinstance(prefix, str):
            raise ConfigError(f"prefix must be a string, not {type(prefix).__name__}")
        if self._directory.mailbox:
            self._mailbox.retry(prefix)

    @callable_from_asyncio
    async def cancel(self, key: str, message_id: str) -> bool:
        """Withdraw a submitted message or a schedule. If its turn is running, on any replica, interrupt that and wait.

        A workflow that the message has left parked is interrupted too. Returns false if the message is unknown, or has
        ended by itself.
        """
        if await self._mailbox.cancel(key, message_id):
            return True
        agent, _ = await read_message(self._directory, key, None, or_what_is_loaded=True)
        if not (agent and agent.plan and agent.turn and agent.origin.message_id == stored_id(message_id)):
            return False
        await end_turn(self._directory, key)
        return True
