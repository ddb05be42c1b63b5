"""Runs one piece of mail, with its conversation's lock held from reading the row to storing how it has ended."""

import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from ..._actor import _messages as m
from ..._actor._machine import OPEN
from ..._definitions._result import TaskResult
from ..._journal._changes import answer_digest
from ..._journal._state import AgentState
from ..._runtime._tree import Cell
from ..._runtime._verbs import file_answers
from ..._turn._approval import is_expired
from ..._util._tasks import ki_protected
from ..._values._allowance import from_stored
from ..._values._errors import (
    ConfigError,
    ConversationBusy,
    HandleStateError,
    StoreError,
    ToolnexusError,
    UnknownRequest,
)
from ...stores import _mail
from ...stores._mail import Body, Mail, Worker
from ...stores._mail_table import MailTable
from ...stores._tables import Connection
from .. import _calls
from .._conversation import Conversation
from .._directory import Directory
from .._reading import log_of
from .._repeats import given_id, stored_id
from .._storage import unfinished_origins
from .._turns import Attach, can_join, interrupt
from ._delivery import Deliveries
from ._feed import Feed, Feeds
from ._replay import is_of
from ._results import failure, receipt_of
from ._timing import cron_times, in_words

T = TypeVar("T")

LONGEST_ID_OF_A_SCHEDULE = 1000  # the ids of its messages add a time, and must still be valid


class Running(msgspec.Struct):
    mail: Mail
    conversation: Conversation
    is_cancelled: bool = False


class Visitor(msgspec.Struct):
    """A caller of `resume` on a replica that does not work. It runs one piece of mail as if that were its own call."""

    given: _calls.Given
    attach: Attach
    result: TaskResult[Any] | None = None


class NotNow(Exception):
    """This replica cannot run the mail at present, which stays in the store. `__cause__` says why."""

    def __init__(self, *, may_give_up: bool) -> None:
        self.may_give_up = may_give_up


@ki_protected
class Runner:
    def __init__(self, directory: Directory, table: MailTable, worker: Worker, deliveries: Deliveries) -> None:
        self._directory, self._table, self._worker, self._deliveries = directory, table, worker, deliveries
        self.feeds = Feeds(directory.store is not None)
        self.running: dict[str, Running] = {}  # by key

    async def run_next(self, key: str, id: str, visitor: Visitor | None = None) -> tuple[str | None, bool]:
        """Run the conversation's next mail, if it has this id. Raises `ConversationBusy` if another replica is there.

        Return the id of the mail that is next then, and whether somebody has interrupted this one.
        """
        stored = stored_id(id) if id else None
        async with self._directory.holding(key, stored, runs_a_turn=True, at_once=visitor is None) as held:
            if visitor and held.was_cut_in_other_than(stored):  # it has come for that turn
                return None, False
            if held.was_interrupted:  # that concerns no stored mail, but whoever did it is waiting behind this task
                return id, True
            interrupts, batch = held.interrupts, _last_batch(held)
            mail = await self.write(key, functools.partial(_mail.start_next, key, id, self._worker, batch))
            if mail is None or mail.id != id:
                return mail.id if mail else None, False
            if mail.kind == "wake" and mail.needs_setup:
                await self._check_deps(held, mail)
            if mail.recurs:
                return await self._fire(held, mail), False
            following = await self._run(held, mail, interrupts, visitor)
            return following, mail.body.receipt is not None and mail.body.receipt.outcome.status == "interrupted"

    async def carry_on(self, held: Conversation) -> None:
        """For a caller that finds a turn cut short. If that is mail's, finish it, as the caller's turn would end it."""
        mail = await self._table.read(functools.partial(_mail.next_of, held.key, self._worker.agent))
        cell = held.agent()
        if not (cell and mail and mail.state != _mail.WAITING):
            return
        if cell.agent.origin.message_id == stored_id(mail.id) or not mail.body.is_message:
            if mail.needs_setup and not self._worker.has_setup:
                raise NotNow(may_give_up=False)
            await self._run(held, mail, held.interrupts)

    async def give_up(self, key: str, error: Exception) -> None:
        if mail := await self._table.read(functools.partial(_mail.next_of, key, self._worker.agent)):
            if mail.recurs:
                await self._fire(None, mail)
            else:
                await self._end(mail, Body(outcome=failure(error)))

    def cancel(self, key: str, id: str) -> None:
        """Interrupt this mail's turn, if it runs here."""
        if (running := self.running.get(key)) and running.mail.id == id:
            running.is_cancelled = True
            if (cell := running.conversation.running) and cell.actor.phase <= OPEN:
                interrupt(cell)

    def is_asking(self, key: str) -> bool:
        """Whether mail's turn runs here with an open request, as when a background task asks while others work."""
        cell = (running := self.running.get(key)) and running.conversation.running
        return bool(cell and cell.agent.turn and cell.agent.turn.requests)

    async def join(self, key: str, id: str) -> None:
        """Give an answer to the turn that is running, so that it need not wait for that turn to park."""
        mail = await self._table.read(functools.partial(_mail.get, key, id))
        answers = [mail.body.answer] if mail and mail.body.answer else []
        running = self.running.get(key)
        cell = running and running.conversation.running
        if not (running and cell and can_join(cell, answers)):
            return
        mail = await self._table.write(
            key, functools.partial(_mail.start_answer, key, id, _last_batch(running.conversation))
        )
        if mail and running is self.running.get(key) and can_join(cell, answers):  # or else it runs next
            writer = running.conversation.writer
            file_answers(cell.tree, answers, mail.due)
            if writer:
                await writer.flush()
            await self._end(mail, Body(joined=running.mail.id))

    async def _fire(self, held: Conversation | None, schedule: Mail) -> str | None:
        """Add one message for all the times that have passed, and return its id."""
        assert schedule.due is not None
        body, name, next_due = schedule.body, schedule.id, None
        if body.cron:
            next_due = next(cron_times(body.cron, body.timezone, max(time.time(), schedule.due)), None)
        elif held and (cell := held.agent()) and (parked := _message_to_wake(cell.agent)):
            name = given_id(parked)[: LONGEST_ID_OF_A_SCHEDULE - 4]
        id = f"{name}@{in_words(schedule.due, exact=not body.cron)}"
        body = msgspec.structs.replace(body, cron=None, timezone=None)
        firing = msgspec.structs.replace(schedule, id=id, kind="message", body=body)
        await self.write(schedule.key, functools.partial(_mail.fire, schedule, firing, next_due))
        return id

    async def _run(self, held: Conversation, mail: Mail, interrupts: int, visitor: Visitor | None = None) -> str | None:
        if mail.body.outcome:  # it is damaged
            return await self._end(mail, Body(outcome=mail.body.outcome))
        feed, result = Feed(held.writer, _last_batch(held), mail.number, mail.state == _mail.WAITING), None
        running = self.running[held.key] = Running(mail, held, mail.state == _mail.STOPPING)
        self.feeds.add(mail.key, mail.id, feed)

        def attach(cell: Cell) -> None:
            feed.listen_to(cell)
            if visitor and visitor.attach:
                visitor.attach(cell)

        try:
            given = None if running.is_cancelled else await self._prepare(held, mail, visitor)
            if given is None or running.is_cancelled or held.interrupts != interrupts:
                return await self._end(mail, await _withdraw(held, mail))
            try:
                ended = await _run_turn(held, mail, attach, given)
            except (ConfigError, ConversationBusy, UnknownRequest, StoreError) as error:
                await _flush(held)
                following = await self._end(mail, Body(outcome=failure(error)))
                if visitor:
                    raise
                return following
            following = await self._end(mail, Body(receipt=receipt_of(ended), last_batch=_last_batch(held)), ended)
            result = ended
            if visitor:
                visitor.result = ended
            return following
        except NotNow:
            if _has_not_begun(held, mail):  # so that it is listed among what waits
                await self.write(mail.key, functools.partial(_mail.put_back, mail))
            raise
        finally:
            del self.running[held.key]
            self.feeds.finish(mail.key, mail.id, result)

    async def _prepare(self, held: Conversation, mail: Mail, visitor: Visitor | None = None) -> _calls.Given:
        """What fails here is the replica's fault and not the message's, so another replica or a later try may work."""
        try:
            self._directory.check_open(held.key)
            with self._directory.until_closing():
                given = await _calls.with_setup(self._directory.shared, held.key, visitor.given if visitor else {})
            self._directory.check_open(held.key)
            held.check_model(given)
            held.agent_or_new()
        except Exception as error:
            raise NotNow(may_give_up=True) from error
        if mail.body.needs_deps and given.get("deps", self._directory.shared.options.deps) is None:
            raise NotNow(may_give_up=False) from HandleStateError("it needs deps, and setup has given none")
        return _with_allowances(given, mail.body)

    def write(self, key: str, work: Callable[[Connection], T]) -> Awaitable[T]:
        """If this replica has the conversation's lock, write as its owner, in one commit with the journals' appends."""
        held = self._directory.busy.get(key)
        return self._table.write(key, work, held.storage.journal if held and held.writer and held.storage else None)

    async def _check_deps(self, held: Conversation, wake: Mail) -> None:
        """A wake that has fired would hold up later mail while it waits for deps. One that has not comes last."""
        given, cell = await self._prepare(held, wake), held.agent_or_new()
        try:
            with held.turn(cell, given):
                _calls.caller_of(given, None).check_deps(cell, unfinished_origins(cell.agent))
        except HandleStateError as error:
            raise NotNow(may_give_up=False) from error

    async def _end(self, mail: Mail, ending: Body, result: TaskResult[Any] | None = None) -> str | None:
        """Return the id of the conversation's next due mail."""
        ending.digest, ending.is_message, ending.label = mail.body.digest, mail.body.is_message, mail.body.label
        mail.due = None if ending.joined else self._deliveries.due_for(mail, result is not None)
        mail.body = ending
        following = await self.write(mail.key, functools.partial(_mail.end, mail))
        if mail.due is not None:
            self._deliveries.start((mail.key, mail.id, mail.number), result)
        self.feeds.notify(mail.key)
        return following


def _message_to_wake(agent: AgentState) -> str | None:
    """The message whose result a wake gives. A deferred request belongs to an earlier one than the latest turn's."""
    expired = [asking for asking in agent.run.requests.values() if is_expired(asking.request)]
    if not (agent.turn and any(asking in agent.turn.requests for asking in expired)):
        for call in agent.detached:
            if any(call in asking.held_up() for asking in expired):
                return call.origin.message_id
    return agent.origin.message_id


def _with_allowances(given: _calls.Given, body: Body) -> _calls.Given:
    """Where `setup` has an allowance of the same name, its caps count, since they are the newer.

    What a reminder has inherited gives way to those of `setup` altogether, as it may be last month's.
    """
    if not body.allowances or (body.is_reminder and given.get("allowances")):
        return given
    by_name = {each.name: each for each in (*from_stored(body.allowances), *given.get("allowances", ()))}
    return {**given, "allowances": list(by_name.values())}


async def _run_turn(held: Conversation, mail: Mail, attach: Attach, given: _calls.Given) -> TaskResult[Any]:
    """Return the result once it is stored."""
    body = mail.body
    try:
        if (prompt := body.refusal or body.item or body.prompt) is None:
            filed = (
                cell.agent.latest.answered if (cell := held.agent()) else ()
            )  # by an earlier try, which may have finished
            answers = [body.answer] if body.answer and answer_digest(body.answer) not in filed else []
            result = await _calls.resume_on(held, answers, given, attach, mail.due)
        else:
            if body.replaces and (await log_of(held))[1].index_of(stored_id(body.replaces)) is not None:
                given = {**given, "replaces": body.replaces}  # or else it is gone, as after an earlier try
            result = await _calls.send_on(held, stored_id(mail.id), prompt, given, attach, None, body.checked_for)
    except HandleStateError as error:
        raise NotNow(may_give_up=False) from error  # the work had deps
    cell = held.agent()
    if cell and cell.actor.phase > OPEN and result.status in ("interrupted", "closed"):
        raise NotNow(may_give_up=False) from ToolnexusError("the replica is closing")
    await _flush(held)
    return result


async def _withdraw(held: Conversation, mail: Mail) -> Body:
    """End mail that was cancelled while nobody ran it. An earlier try may have left a turn, or even finished it."""
    cell, id = held.agent(), stored_id(mail.id)
    has_begun = (
        is_of(cell.agent if cell else None, id) if mail.body.is_message else _last_batch(held) > mail.first_batch
    )
    if cell and cell.actor.next_wake and has_begun:
        interrupt(cell)
    receipt = (cell.agent.run.receipts or {}).get(id) if cell else None
    receipt = receipt or (held.storage.receipt if held.storage else None)
    await _flush(held)
    return Body(outcome=m.INTERRUPTED if receipt is None else None, receipt=receipt, last_batch=_last_batch(held))


def _has_not_begun(held: Conversation, mail: Mail) -> bool:
    """Whether the conversation is sure to have no record of this message or answer."""
    if held.tree is None:
        return False
    root, id = held.tree.root.agent, stored_id(mail.id)
    if mail.body.answer:
        return mail.body.answer.id in root.run.requests
    has_ended = id in (root.run.receipts or {}) or (held.storage and held.storage.receipt)
    is_there = any(is_of(agent, id) for agent in root.children.values())
    return mail.body.is_message and not (has_ended or is_there)


async def _flush(held: Conversation) -> None:
    if held.writer:
        await held.writer.flush()


def _last_batch(held: Conversation) -> int:
    return int(held.storage.journal.position.batches) if held.storage else 0
