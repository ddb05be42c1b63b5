"""The mailbox of one `open_conversations`, behind the calls that `Conversations` describes."""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs
import msgspec
import trio

from ..._definitions._result import TaskResult
from ..._journal._state import Outcome, digest_of
from ..._journal._state_parts import StoredAllowance
from ..._util._callbacks import logger
from ..._util._tasks import ki_protected
from ..._values._allowance import Allowance, as_stored, join_by_name
from ..._values._errors import ConfigError, ConversationBusy, HandleStateError
from ..._values._inbox import InboxItem
from ..._values._json import to_storable
from ..._values._media import to_content
from ..._values._results import Answer
from ...stores import _listing, _mail, _scheduled
from ...stores._mail import Body, Mail, Wake, Worker
from ...stores._mail_table import MailTable, MemoryMail
from ...stores._scheduled import Scheduled
from .._calls import Given, check_ahead
from .._checking import has_checks
from .._conversation import Conversation
from .._directory import Directory
from .._options import CALL_OPTIONS
from .._reading import read_message
from .._repeats import check_key, stored_id
from .._rewinding import check_can_rewind
from .._turns import Attach
from ._delivery import Deliveries
from ._results import stored_result
from ._running import LONGEST_ID_OF_A_SCHEDULE, NotNow, Runner, Visitor
from ._tasks import Tasks
from ._timing import first_cron_time, time_of
from ._worker import Dispatcher

CANCEL_POLL_SECONDS = 0.05


@ki_protected
class Mailbox:
    def __init__(self, directory: Directory) -> None:
        shared, store = directory.shared, directory.store
        on_result, work = shared.on_result, shared.work
        self.directory, self._on_result = directory, on_result
        self.table: MailTable = store._mail_table() if store else MemoryMail()
        self.has_setup = shared.setup is not None or shared.options.deps is not None
        self._worker = Worker(shared.definition.name, self.has_setup, on_result is not None)
        self._tasks = Tasks(directory.nursery, directory.context)
        deliveries = Deliveries(directory, self.table, self._tasks, on_result if work else None)
        self._runner = Runner(directory, self.table, self._worker, deliveries)
        self.feeds = self._runner.feeds
        self._dispatcher: Dispatcher | None = None
        if work:
            self._dispatcher = Dispatcher(directory, self.table, self._tasks, self._worker, self._runner, deliveries)
            directory.context.run(directory.nursery.start_soon, self._dispatcher.run)

    @property
    def is_closed(self) -> bool:
        """It stays open while running turns get their last `shutdown_ms`, since their tools may submit."""
        return self._tasks.is_cancelled

    def works_on(self, key: str) -> bool:
        return self._dispatcher is not None and key in self._dispatcher.working

    def is_running_a_reminder(self, key: str) -> bool:
        running = self._runner.running.get(key)
        return bool(running and running.mail.body.is_reminder)

    async def submit(
        self,
        key: str,
        message: object,
        message_id: str | None,
        at: object,
        cron: str | None,
        timezone: str | None,
        allowances: Sequence[Allowance],
        needs_deps: bool,
        *,
        is_reminder: bool = False,
        replaces: str | None = None,
        label: str | None = None,
    ) -> Mail:
        self._check_open(key)
        body = await self._checked(key, _body_of(message))
        body.cron, body.timezone, body.must_deliver = cron, timezone, self._on_result is not None
        if not isinstance(needs_deps, bool):
            raise ConfigError(f"needs_deps must be True or False, not {needs_deps!r:.80}")
        body.allowances, body.needs_deps, body.is_reminder = self._stored(allowances), needs_deps, is_reminder
        id, due = _id_of(body, message_id), _due_of(body, at)
        if (replaces, label) != (None, None) and (body.answer or cron is not None):
            raise ConfigError("replaces and label are for a single message, and not for an answer or a schedule")
        body.replaces, body.label = replaces, None if label is None else check_key("label", label)
        if replaces is not None:
            await self._check_can_replace(key, id, check_key("replaces", replaces))
        kind: _mail.Kind = "answer" if body.answer else "message"
        if due is not None:
            kind = "reminder" if is_reminder else "timer"
        mail = Mail(key, id, self._worker.agent, kind, due, self.has_setup or needs_deps, body)
        cap = self.directory.shared.options.inbox_cap
        await trio.lowlevel.checkpoint_if_cancelled()
        if refusal := await self.table.write(key, functools.partial(_mail.add, mail, cap, self._has_request(mail))):
            raise refusal
        if self._dispatcher and mail.due is not None and not self.is_closed:
            if kind not in _mail.SCHEDULED:
                self._dispatcher.notice(key, id, kind)
            self._dispatcher.expect(mail.due)
        return mail

    async def _check_can_replace(self, key: str, id: str, replaces: str) -> None:
        if id == replaces:
            raise ConfigError("a submitted message needs an id of its own, and not that of the one it replaces")
        # A message that waits comes to the history first. One that was refused or withdrawn leaves nothing to rewind.
        mail = await self.table.read(functools.partial(_mail.get, key, replaces))
        is_submitted = bool(mail and mail.body.is_message and mail.kind == "message")
        try:
            await check_can_rewind(self.directory, key, stored_id(replaces), may_be_missing=is_submitted)
        except ConfigError:
            if not await self.table.read(functools.partial(_mail.get, key, id)):  # or else this is a repeat
                raise

    def retry(self, prefix: str) -> None:
        if self._dispatcher:
            self._dispatcher.retry(prefix)

    async def _checked(self, key: str, body: Body) -> Body:
        """A message that the checks refuse is stored without its text, so that it has a result like any other."""
        shared, said = self.directory.shared, body.item or body.prompt
        if said is None or not has_checks(shared, said):
            return body
        speaker, checked = await check_ahead(self.directory, key, said)
        self._check_open(key)
        if isinstance(checked, Outcome):
            body = Body(refusal=checked)
        else:
            body = Body(item=checked) if isinstance(checked, InboxItem) else Body(prompt=checked)
        body.is_message = True
        body.digest, body.checked_for = digest_of(body), speaker
        return body

    def _stored(self, allowances: Sequence[Allowance]) -> tuple[StoredAllowance, ...]:
        shared = self.directory.shared
        checked = shared.check_call({"allowances": allowances}, CALL_OPTIONS).get("allowances", ())
        if self.directory.store is None:  # then the caller's object has the spend, and the turn finds it by its name
            for allowance in checked:
                join_by_name(allowance, shared.pool.allowances)
        return tuple(map(as_stored, checked))

    def _has_request(self, mail: Mail) -> bool:
        """Whether this is an answer to a request in memory. Listeners hear of a request before the store has it."""
        conversation = self.directory.get(mail.key)
        if not (mail.body.answer and conversation and conversation.tree):
            return False
        is_current = self.directory.store is None or conversation.running is not None
        return is_current and mail.body.answer.id in conversation.tree.root.agent.run.requests

    async def cancel(self, key: str, id: str) -> bool:
        self._check_open(key)
        check_key("message_id", id)
        await trio.lowlevel.checkpoint_if_cancelled()
        state = await self.table.write(key, functools.partial(_mail.cancel, key, id))
        self.feeds.notify(key)
        if state != _mail.STOPPING:
            return state is not None
        self._runner.cancel(key, id)
        with trio.move_on_after(self.directory.lock_wait_ms / 1000):  # its replica may be frozen
            return await self._until_stopped(key, id)
        return True

    async def _until_stopped(self, key: str, id: str) -> bool:
        """Return whether the mail ends as `interrupted`, since its turn may finish before it hears of the cancel."""
        while self.directory.is_open:
            with self.feeds.watching(key) as changed:
                mail = await self.table.read(functools.partial(_mail.get, key, id))
                if mail is None or mail.state != _mail.STOPPING:
                    return not (mail and mail.body.receipt) or mail.body.receipt.outcome.status == "interrupted"
                if key not in self.directory.busy:  # if nobody has the lock, its replica has died
                    with contextlib.suppress(ConversationBusy, HandleStateError):
                        await self._runner.run_next(key, id)
                with trio.move_on_after(CANCEL_POLL_SECONDS):
                    await changed.wait()
        return True

    async def scheduled(
        self, key: str | None, prefix: str, limit: int | None, after: Scheduled | None
    ) -> list[Scheduled]:
        self._check_open("any key" if key is None else key)
        where = _scheduled.waiting(_listing.of_key_or_prefix(key, prefix), after).also("agent = ?", self._worker.agent)
        return await self.table.read(functools.partial(_scheduled.page, where, _listing.checked_limit(limit)))

    async def result(self, key: str, id: str) -> TaskResult[Any] | None:
        """The result of mail that the conversation itself has no record of."""
        mail = await self.table.read(functools.partial(_mail.get, key, id))
        if mail and mail.body.joined:
            return await self.result(key, mail.body.joined)
        if mail and mail.state < _mail.ENDED:
            raise ConversationBusy(f"the message {id!r} of {key!r} has no result yet")
        if mail is None:
            return None
        agent, _ = await read_message(self.directory, key, None)
        return stored_result(self.directory.shared, mail, agent)

    async def was_sent(self, key: str, id: str) -> bool:
        agent, receipt = await read_message(self.directory, key, id := stored_id(id))
        return receipt is not None or (agent is not None and id == agent.origin.message_id)

    async def carry_on(self, held: Conversation) -> None:
        try:
            await self._runner.carry_on(held)
        except NotNow as error:
            why = "has a submitted message that was cut short, and this replica cannot finish it"
            raise ConversationBusy(f"{held.key!r} {why}") from error.__cause__

    async def run_due(self, key: str, given: Given, attach: Attach) -> TaskResult[Any] | None:
        """Run the conversation's next due message in this task. Return `None` if there is none for this replica."""
        mail = await self.table.read(functools.partial(_mail.next_of, key, self._worker.agent))
        id, was_interrupted, visitor = mail.id if mail else None, False, Visitor(given, attach)
        try:
            while id and visitor.result is None and not was_interrupted:  # a wake has no id, and is left to `resume`
                id, was_interrupted = await self._runner.run_next(key, id, visitor)
        except NotNow as error:
            raise error.__cause__ or error from None
        return visitor.result

    def forget(self, key: str) -> None:
        """The conversation has been deleted. A store deletes its mail in the same transaction."""
        if isinstance(self.table, MemoryMail):
            self.table.at_once(functools.partial(_mail.delete, key))
        self.feeds.forget(key)
        self.feeds.notify(key)

    async def forget_messages(self, key: str, ids: Sequence[str]) -> None:
        """These messages are being rewound, so their ids can be submitted again."""
        await self._runner.write(key, functools.partial(_mail.delete_messages, key, ids))
        self.feeds.notify(key)

    def set_wake(self, key: str, wake: Wake) -> None:
        """For conversations in memory. A store sets the wake in the transaction that changes it."""
        assert isinstance(self.table, MemoryMail)
        self.table.at_once(functools.partial(_mail.set_wake, key, wake))
        if self._dispatcher and wake.due is not None:
            self._dispatcher.expect(wake.due)

    async def finish(self, drain: Callable[[], Awaitable[None]]) -> None:
        """Use the time for a shutdown. With no store nobody else can run the queued mail, so that runs too."""
        if self.directory.store is None:
            await self._tasks.wait()
        await drain()
        await self._tasks.wait()

    def close(self) -> None:
        self._tasks.cancel()
        if isinstance(self.table, MemoryMail) and (lost := self.table.at_once(_mail.count_open)):
            logger.warning(
                "%d submitted messages or their results are lost, since there is no store to keep them", lost
            )

    def _check_open(self, key: str) -> None:
        check_key("a key", key)
        if self.is_closed:
            self.directory.check_open(key)


def _body_of(message: object) -> Body:
    if isinstance(message, Answer):
        if not isinstance(message.id, str):
            raise ConfigError(f"Answer.id must be the id of a request, not {type(message.id).__name__}")
        try:
            args = msgspec.json.decode(msgspec.json.encode(message.args))
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"Answer.args must be JSON: {error}") from None
        id, reason, data = map(to_storable, (message.id, message.reason, message.data))
        body = Body(answer=attrs.evolve(message, id=id, reason=reason, data=data, args=args))
    elif isinstance(message, InboxItem):
        body = Body(item=message, is_message=True)
    else:
        body = Body(prompt=to_content(message), is_message=True)
    body.digest = digest_of(body)
    return body


def _id_of(body: Body, message_id: str | None) -> str:
    """An answer and a schedule have a natural id, so that to submit one twice does not make two."""
    if message_id is None:
        if body.cron is not None:
            return hashlib.sha256(ascii((body.digest, body.cron, body.timezone)).encode()).hexdigest()[:16]
        return check_key("Answer.id", body.answer.id) if body.answer else os.urandom(8).hex()
    if len(check_key("message_id", message_id)) > LONGEST_ID_OF_A_SCHEDULE and body.cron is not None:
        raise ConfigError(f"the message_id of a schedule must have at most {LONGEST_ID_OF_A_SCHEDULE} characters")
    return message_id


def _due_of(body: Body, at: object) -> float | None:
    """When scheduled mail is first due. With `cron`, `at` is when the schedule begins."""
    start = None if at is None else time_of(at)
    if body.cron is None:
        if body.timezone is not None:
            raise ConfigError("timezone is for cron: give `at` a datetime with its own time zone")
        return start
    if body.answer:
        raise ConfigError("a request is answered once, so an Answer takes no cron")
    return first_cron_time(body.cron, body.timezone, start or time.time())
