"""Follows the events of one message. It only reads, so a listener that leaves stops nothing."""

import functools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic

import trio

from ..._definitions._result import OutputT, TaskResult
from ..._journal._state import AgentState, Receipt
from ..._runtime._calling import Stream
from ..._runtime._events import DoneEvent, Event, TextEvent
from ..._util._either_loop import callable_from_asyncio
from ..._util._tasks import ki_protected
from ..._values._errors import ConfigError, HandleStateError, ListenerLagged
from ...stores import _mail
from ...stores._mail import Mail
from ...stores._tables import Connection
from .._conversation import Resumer
from .._repeats import check_key, recorded, stored_id
from ._cursor import Cursor
from ._feed import Feed
from ._mailbox import Mailbox
from ._replay import Replay, after_rewind
from ._results import stored_result

POLL_SECONDS = 0.15  # between two reads of the store
SLOW_POLL_SECONDS = 1.0  # while this replica works on the conversation, and so tells its listeners of any change
AT_ONCE = 256  # events or records in one pass of the scheduler


@ki_protected
class Attachment(Stream[OutputT]):
    """Each step changes it only after its last wait, so to cancel a read loses no event."""

    def __init__(self, mailbox: Mailbox, key: str, id: str, cursor: Cursor) -> None:
        super().__init__()
        self._mailbox, self._key, self._id, self._cursor = mailbox, key, id, cursor
        self._feed: Feed | None = None
        self._is_late = False  # the feed had ended when this listener came
        self._is_over = False
        # For reading the journal:
        self._replay: Replay | None = None
        self._batch = 0  # the last that has been read
        self._unread: deque[tuple[list[bytes], str | bool]] = deque()
        self._mail: Mail | None = None  # as it was when the journal was last read

    def __anext__(self) -> Coroutine[Any, Any, Event]:
        return self._next()

    async def _next(self) -> Event:
        if not self._fetched:
            await callable_from_asyncio(self._fetch)()
        if not self._fetched:
            raise StopAsyncIteration
        return self._fetched.popleft()

    async def check(self) -> None:
        """Raise `ConfigError` if there is nothing to follow."""
        if (feed := self._mailbox.feeds.get(self._key, self._id)) and not feed.is_over:
            return
        mail = await self._mailbox.table.read(functools.partial(_mail.get, self._key, self._id))
        if feed and not (mail and mail.number == feed.number):  # some replica has rewound or deleted that message
            self._mailbox.feeds.drop((self._key, self._id))
        if mail and mail.recurs:
            raise ConfigError(
                f"{self._id!r} is a schedule: attach to one of its messages, whose ids add '@' and a time"
            )
        if mail is None and not await self._mailbox.was_sent(self._key, self._id):
            raise ConfigError(f"{self._key!r} has no message with the id {self._id!r}")

    async def _fetch(self) -> None:
        while not (self._fetched or self._is_over):
            await trio.lowlevel.checkpoint()
            if self._feed is None and (feed := self._mailbox.feeds.get(self._key, self._id)):
                self._feed, self._is_late = feed, feed.is_over
            if self._feed and self._feed.has_all_after(self._cursor) and await self._follow(self._feed):
                continue
            if self._mailbox.is_closed:
                raise HandleStateError("these conversations are closed: attach again on another replica")
            await self._follow_journal()

    async def _follow(self, feed: Feed) -> bool:
        """Return whether the feed had anything to say."""
        if feed.has_news_for(self._cursor):
            self._fetched += await feed.read(self._cursor, AT_ONCE)
        elif not feed.is_over:
            await feed.wait()
        elif feed.result is None or (self._is_late and feed.result.status != "done"):  # it may have gone on since
            return False
        else:
            self._finish(feed.result, *feed.top)
        return True

    async def _follow_journal(self) -> None:
        mailbox, key = self._mailbox, self._key
        with mailbox.feeds.watching(key) as changed:
            is_quiet = await self._is_still_waiting()
            if not is_quiet:
                if self._replay is None or not self._unread:
                    await self._read_journal()
                is_quiet = not self._apply_some() and not self._finish_if_ended()
            if is_quiet:
                with trio.move_on_after(
                    POLL_SECONDS if self._replay or not mailbox.works_on(key) else SLOW_POLL_SECONDS
                ):
                    await changed.wait()

    async def _is_still_waiting(self) -> bool:
        """Whether the journal need not be read yet: the mail has not started, or is just starting here."""
        if self._replay:
            return False
        mailbox, had_feed = self._mailbox, self._mailbox.feeds.get(self._key, self._id)
        mail = await mailbox.table.read(functools.partial(_mail.get, self._key, self._id))
        if mail and mail.body.joined:
            self._id, self._feed = mail.body.joined, None
            return True
        feed = mailbox.feeds.get(self._key, self._id)
        if mail is None or feed is not had_feed:
            return feed is not had_feed
        is_starting = mail.state == _mail.STARTED and feed is None and mailbox.works_on(self._key)
        return mail.state == _mail.WAITING or (is_starting and self._cursor.is_at_start)

    async def _read_journal(self) -> None:
        cursor, table, key = self._cursor, self._mailbox.table, self._key

        def read(db: Connection) -> tuple[Mail | None, int, list[tuple[list[bytes], str | bool]], int]:
            """The records in parts, each with what is wanted of it. Also count those up to the cursor's batch."""
            mail = _mail.get(key, self._id, db)
            skipped = len(table.records(db, key, 0, cursor.batch)[0]) if cursor.batch else 0
            if mail is None or mail.body.is_message:
                lines, end = table.records(db, key, self._batch)
                start = after_rewind(lines, id := stored_id(self._id))
                return mail, skipped, [(lines[:start], False), (lines[start:], id)], end
            parts: list[tuple[list[bytes], str | bool]] = []
            end = self._batch
            own_end = mail.body.last_batch if mail.state >= _mail.ENDED else None
            for last, wanted in (mail.first_batch, False), (own_end, True), (None, False):
                lines, end = table.records(db, key, end, last)
                parts.append((lines, wanted))
            return mail, skipped, parts, end

        self._mail, skipped, parts, self._batch = await table.read(read)
        if cursor.feed:
            cursor.feed, cursor.batch, cursor.record = "journal", 0, cursor.record + skipped
        self._replay = self._replay or Replay(self._mailbox.directory.shared, key, cursor)
        for lines, wanted in parts:
            self._unread += [(lines[start : start + AT_ONCE], wanted) for start in range(0, len(lines), AT_ONCE)]

    def _apply_some(self) -> bool:
        """Return whether there is more to do at once."""
        assert self._replay is not None
        if self._unread:
            self._fetched += self._replay.apply(*self._unread.popleft())
        return bool(self._unread)

    def _finish_if_ended(self) -> bool:
        assert self._replay is not None
        directory, mail, id = self._mailbox.directory, self._mail, stored_id(self._id)
        agent = self._replay.agent if directory.store else _loaded(self._mailbox, self._key)
        if mail and mail.body.joined:
            self._id, self._feed, self._replay, self._batch = mail.body.joined, None, None, 0
            return True
        if (mail and mail.state < _mail.ENDED) or (agent and agent.origin.message_id == id and _is_working(agent)):
            return bool(self._fetched)
        receipt = (agent.run.receipts or {}).get(id) if agent else None
        if agent and receipt and (mail is None or _has_gone_on(mail, receipt)):
            resumer = Resumer(directory.shared.face, self._key)
            result = recorded(resumer, self._key, agent, directory.shared.definition, receipt)
        elif self._feed and self._feed.result and self._feed.result.is_error:  # it has the exception itself
            result = self._feed.result
        elif mail:
            result = stored_result(directory.shared, mail, agent)
        else:
            raise HandleStateError(f"the conversation {self._key!r} has been deleted, or rewound past this message")
        top = (agent.id, agent.name) if agent else ("", directory.shared.definition.name)
        if directory.store is None and self._feed is None and not self._cursor.is_done:
            self._make_up_for_lost_events(result, *top)
        self._finish(result, *top)
        return True

    def _make_up_for_lost_events(self, result: TaskResult[Any], handle_id: str, agent: str) -> None:
        """With no store, all that is left of an old message is its result."""
        if not self._cursor.is_at_start:
            raise ListenerLagged("with no store, the events after this cursor are no longer kept: attach without it")
        if result.text and result.status == "done":
            self._fetched.append(self._cursor.advance(TextEvent(handle_id, agent, result.text), 0, 0))

    def _finish(self, result: TaskResult[Any], handle_id: str, agent: str) -> None:
        if not self._cursor.is_done:
            self._cursor.is_done = True
            self._fetched.append(self._cursor.put_on(DoneEvent(handle_id, result.agent or agent, result)))
        self._result, self._is_over = result, True


class Attaching(Generic[OutputT]):
    """The block of `attach`. It has no task, so it may stand in a generator that a web server drops."""

    def __init__(self, mailbox: Callable[[], Mailbox], key: str, id: str, after: str | None) -> None:
        self._mailbox, self._key, self._id = mailbox, check_key("a key", key), check_key("message_id", id)
        self._cursor = Cursor() if after is None else Cursor.parse(after)

    @callable_from_asyncio
    async def __aenter__(self) -> Stream[OutputT]:
        events: Attachment[OutputT] = Attachment(self._mailbox(), self._key, self._id, self._cursor)
        await events.check()
        return events

    async def __aexit__(self, *exc_info: object) -> None:
        pass


def _has_gone_on(mail: Mail, latest: Receipt) -> bool:
    """Whether an answer, or a `send` with the same id, may have carried the turn on since the mail ended."""
    ended = mail.body.receipt
    if ended is None:
        return False
    before, now = ended.outcome, latest.outcome
    return before.status == "pending" or (before.status, before.text) != (now.status, now.text)


def _is_working(agent: AgentState) -> bool:
    return agent.is_active and not agent.parked


def _loaded(mailbox: Mailbox, key: str) -> AgentState | None:
    conversation = mailbox.directory.get(key)
    return (
        next(iter(conversation.tree.root.agent.children.values()), None) if conversation and conversation.tree else None
    )
