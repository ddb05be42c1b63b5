"""What a message, an answer or an interrupt does to one loaded conversation.

The agent is a spawned one, with no task of its own: each of these functions runs it in the caller's task.
"""

import contextvars
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import attrs
import msgspec

from .._actor import _messages as m
from .._actor._machine import OPEN, RUNNING
from .._definitions._result import TaskResult
from .._journal._changes import answer_digest
from .._journal._records import Abandoned, Budgeted, Finished
from .._journal._records._plans import Joined
from .._journal._state import Asking, Outcome, Receipt, Turn, is_for_host
from .._journal._state_parts import NO_ORIGIN, Origin
from .._runtime._approved import approved_calls
from .._runtime._expiry import decline_expired
from .._runtime._scheduling import HandleScope, result_of, run_as_caller, start_in_caller
from .._runtime._supervisor import change_budget
from .._runtime._tree import Cell
from .._runtime._verbs import detach, file_answers, take_up_steps
from .._turn._approval import EXPIRED, answered, is_expired
from .._util._tasks import in_context
from .._values._allowance import Allowance, as_stored, from_stored
from .._values._budget import NO_BUDGET, Budget
from .._values._errors import ConfigError, ConversationBusy, HandleStateError
from .._values._inbox import InboxItem
from .._values._results import Answer, ToolResult, for_host
from ._repeats import can_be_reopened, check_is_same, is_forgotten, recorded

IfPending = Literal["defer", "decline", "reject"]
Attach = Callable[[Cell], None] | None

MOVED_ON = "a new message came before it was answered"


class Caller(msgspec.Struct, frozen=True):
    """What one call on a conversation brings along."""

    budget: Budget
    has_deps: bool
    allowances: tuple[Allowance, ...]
    attach: Attach

    def origin(self, cell: Cell, message_id: str | None, digest: str, is_mail: bool = False) -> Origin | None:
        inherits_deps = not self.has_deps and cell.deps is not None
        allowances = tuple(
            map(as_stored, (*cell.tree.root.allowances, *self.allowances))
        )  # whoever resumes it lacks both
        origin = Origin(message_id, digest, self.has_deps, inherits_deps, allowances, is_mail)
        return None if origin == NO_ORIGIN else origin

    def check_deps(self, cell: Cell, origins: Iterable[Origin]) -> None:
        if any((each.has_deps and not self.has_deps) or (each.inherits_deps and cell.deps is None) for each in origins):
            raise HandleStateError(
                f"the unfinished work of {cell.tree.run_id!r} had deps, which are never stored: pass deps= again"
            )

    def unattached(self) -> "Caller":
        return msgspec.structs.replace(self, attach=None)


def at_once(cell: Cell, result: TaskResult[Any], attach: Attach) -> TaskResult[Any]:
    if attach:
        attach(cell)
    return result


async def run_message(
    cell: Cell, wake: m.Wake, stored: Receipt | None, caller: Caller, if_pending: IfPending, was_interrupted: bool
) -> TaskResult[Any]:
    """`stored` is the store's receipt for the message's id, and `was_interrupted` says what befell it in the queue."""
    agent, origin = cell.agent, wake.origin or NO_ORIGIN
    same = next((each for each in agent.latest.origins if each.message_id == origin.message_id), None)
    same = None if origin.message_id is None else same
    if same and cell.actor.next_wake:  # its turn was cut
        check_is_same(origin, same.digest)
        if was_interrupted:
            return at_once(cell, cell.make_result(m.INTERRUPTED), caller.attach)
        return await _carry_on(cell, m.Resume(), caller)
    if receipt := origin.message_id is not None and (agent.run.receipts or {}).get(origin.message_id, stored):
        check_is_same(origin, receipt.digest)
        if same and can_be_reopened(agent) and not was_interrupted:
            caller.check_deps(cell, agent.latest.origins)
            _set_budget(cell, caller.budget, again=True)
            return await _run(cell, m.Resume(reopen=True), caller)
        if not is_forgotten(receipt):
            result = recorded(cell.tree.runtime, cell.tree.run_id, agent, cell.definition, receipt)
            return at_once(cell, result, caller.attach)
    if was_interrupted:
        return at_once(cell, cell.make_result(m.INTERRUPTED), caller.attach)
    return await _run_new_message(cell, wake, caller, if_pending)


async def _run_new_message(cell: Cell, wake: m.Wake, caller: Caller, if_pending: IfPending) -> TaskResult[Any]:
    agent = cell.agent
    if wake.body and cell.definition and cell.definition.body:
        raise ConfigError(f"{agent.name} is a workflow, which has no transcript to {wake.body}")
    if cell.actor.next_wake and wake.body:
        raise ConversationBusy(f"{cell.tree.run_id!r} has a turn that was cut: resume or interrupt it first")
    if agent.run.requests and if_pending == "reject":
        _refuse_while_pending(cell)
    if agent.plan and agent.turn:
        return await _deliver(cell, wake, caller, if_pending)
    if agent.detached:
        caller.check_deps(cell, (call.origin for call in agent.detached if any(approved_calls(cell, [call]))))
    if cell.actor.next_wake and any(approved_calls(cell)):
        before = await _carry_on(cell, m.Resume(), caller.unattached())
        if cell.actor.phase > OPEN:
            raise HandleStateError("these conversations are closed, and the message was not stored")
        if before.status == "interrupted":  # as a message in the queue would be
            return at_once(cell, cell.make_result(m.INTERRUPTED), caller.attach)
        if if_pending == "reject":
            _refuse_while_pending(cell)
    if agent.turn or agent.wakes or agent.run.requests:
        make_way(cell, if_pending)
    _set_budget(cell, caller.budget)
    result = await _run(cell, wake, caller)
    if agent.turn and agent.parked and not (agent.turn.replies or agent.plan) and cell.actor.phase == OPEN:
        detach(cell)  # steps that it took up have asked again, and the message must not wait for them
        result = await _run(cell, m.Wake(origin=wake.origin), caller.unattached())
    return result


async def _deliver(cell: Cell, wake: m.Wake, caller: Caller, if_pending: IfPending) -> TaskResult[Any]:
    """Give a message to a workflow that is under way, and run that as far as it then can go."""
    caller.check_deps(cell, cell.agent.latest.origins)
    if not isinstance(wake.prompt, str | None):
        raise ConfigError(f"the workflow of {cell.tree.run_id!r} is under way, and receives only text")

    def start() -> None:
        if isinstance(wake.prompt, str):
            cell.send(m.Post(wake.mail or InboxItem(from_="user", text=wake.prompt, trusted=True), steer=False))
            cell.record(Joined(wake.prompt, wake.origin))
        _decline_requests(cell, everything=if_pending == "decline")
        if cell.actor.paused and cell.actor.next_wake:
            cell.send(m.Resume())

    return await _run(cell, start, caller)


async def run_answers(cell: Cell, answers: Sequence[Answer], caller: Caller, given_at: float | None) -> TaskResult[Any]:
    """File the answers, and run whatever can go on: a turn that was cut or answered, and then the detached steps."""
    agent, is_cut = cell.agent, cell.actor.next_wake is not None
    if is_cut:  # the same answers set that turn going, and are filed already
        answers = [answer for answer in answers if answer_digest(answer) not in agent.latest.answered]
    asked = [asking for answer in answers if (asking := agent.run.requests.get(answer.id))]
    asked += [asking for asking in agent.run.requests.values() if is_expired(asking.request)]
    if not (answers or asked or is_cut or agent.steps_to_take_up()):
        return at_once(cell, _last_result(cell), caller.attach)
    continues_turn = is_cut or any(_is_of_turn(agent.turn, asking) for asking in asked)
    detached = [call for call in agent.detached if any(call in asking.held_up() for asking in asked)]
    origins = [call.origin for call in (*detached, *agent.steps_to_take_up())]
    caller.check_deps(cell, [*origins, *agent.latest.origins] if continues_turn else origins)
    if not continues_turn and len(asked) >= len(answers):  # the budget of a later message is not for these
        _set_budget(cell, caller.budget)

    def start() -> None:
        if answers:
            file_answers(cell.tree, answers, given_at)
        decline_expired(cell)
        if cell.actor.paused and cell.actor.next_wake:
            cell.send(m.Resume())
        take_up_steps(cell)

    result = await _run(cell, start, caller)
    if agent.steps_to_take_up() and result.status != "interrupted":  # answers for two turns
        if cell.actor.phase > OPEN:  # the replica is closing. The answers are stored, and the next call takes them up
            return cell.make_result(m.KEPT)
        _set_budget(cell, caller.budget)
        result = await _run(cell, functools.partial(take_up_steps, cell), caller.unattached())
    return result


def can_join(cell: Cell, answers: Sequence[Answer]) -> bool:
    """Whether these answer the turn that is running, as when one child asks while others work."""
    requests, turn = cell.agent.run.requests, cell.agent.turn
    is_all_its_own = all(answer.id in requests and _is_of_turn(turn, requests[answer.id]) for answer in answers)
    return bool(answers) and is_all_its_own and cell.actor.activity == RUNNING and cell not in HandleScope.cells()


async def join(cell: Cell, answers: Sequence[Answer], attach: Attach) -> TaskResult[Any]:
    """Record the answers at once, and wait for the running turn. Cancelling this call does not end that turn."""
    file_answers(cell.tree, answers)
    if attach:
        attach(cell)
    wake = cell.wake_to_await(current=True)
    assert wake is not None
    return await result_of(cell.tree, wake)


def takes_steering(cell: Cell) -> bool:
    """Whether a turn is under way that would still read an item before it answers."""
    turn = cell.agent.turn
    return bool(cell.actor.activity == RUNNING and turn and not (turn.stop or turn.body or cell.agent.plan))


def interrupt(cell: Cell) -> None:
    """End the turn for good. Its result names the approvals that this withdraws."""
    agent = cell.agent
    if names := sorted({call.name for call in approved_calls(cell)}):
        cell.send(
            m.Interrupt(Outcome("interrupted", f"the interrupt has withdrawn the approval of {', '.join(names)}"))
        )
    elif agent.is_active:
        cell.send(m.Interrupt())
    elif agent.outcome and agent.outcome.error == m.CANCELLED.error:
        cell.record(Abandoned())


async def _carry_on(cell: Cell, resume: m.Resume, caller: Caller) -> TaskResult[Any]:
    caller.check_deps(cell, cell.agent.latest.origins)
    return await _run(cell, resume, caller)


async def _run(cell: Cell, start: m.Message | Callable[[], object], caller: Caller) -> TaskResult[Any]:
    """Run the turn in a copy of the context, so that its tools cannot change the caller's contextvars."""
    if caller.attach:
        caller.attach(cell)
    cell.result = None
    start_in_caller(cell, start)
    cell.draw_on(_allowances(cell, caller))
    await in_context(contextvars.copy_context(), run_as_caller(cell))
    if cell.result or cell.actor.next_wake:  # with work kept, a result is that of the turn that gave way to it
        return cell.make_result(m.KEPT) if cell.actor.next_wake or not cell.result else cell.result
    # No turn ran: the answer was to one of several requests of a detached child, or to one that had expired.
    return _pending_on_open_requests(cell) or _last_result(cell)


def _allowances(cell: Cell, caller: Caller) -> tuple[Allowance, ...]:
    """The caller's, and those that came with the work. Where a name is in both, the caller's caps count."""
    given = {as_stored(each)[0] for each in (*cell.tree.root.allowances, *caller.allowances)}
    kept = {each[0]: each for origin in cell.agent.latest.origins for each in origin.allowances if each[0] not in given}
    return (*caller.allowances, *from_stored(list(kept.values()))) if kept else caller.allowances


def _last_result(cell: Cell) -> TaskResult[Any]:
    """An outcome that was `pending` stays so only while there is a request to answer."""
    result = cell.make_result(cell.agent.outcome or m.INTERRUPTED)
    if result.status != "pending" or result.requests or cell.agent.parked:
        return result
    return _pending_on_open_requests(cell) or cell.make_result(Outcome("interrupted", result.text))


def _pending_on_open_requests(cell: Cell) -> TaskResult[Any] | None:
    requests = [for_host(asking.request) for asking in _for_host(cell)]
    return attrs.evolve(cell.make_result(Outcome("pending")), requests=requests) if requests else None


def _set_budget(cell: Cell, budget: Budget, again: bool = False) -> None:
    if (budget, cell.agent.budgets.message) != (NO_BUDGET, NO_BUDGET):
        change_budget(cell, Budgeted(budget, again), replace=True)


def _refuse_while_pending(cell: Cell) -> None:
    if count := sum(not is_expired(asking.request) for asking in _for_host(cell)):
        raise ConversationBusy(f"{cell.tree.run_id!r} has {count} open request(s): answer them with resume first")


def make_way(cell: Cell, if_pending: IfPending) -> None:
    """Deal with a turn that is parked or was cut, and with the open requests, so that a new message can run."""
    agent, turn = cell.agent, cell.agent.turn
    waiting = [asking for asking in agent.run.requests.values() if not is_expired(asking.request)]
    if turn and if_pending == "defer" and not agent.plan and any(asking in waiting for asking in turn.requests):
        detach(cell)
    elif agent.is_active:  # the model reads the refusals with the new message, and so needs no call for them alone
        refusal = ToolResult(f"declined: {MOVED_ON if waiting else EXPIRED}", True)
        held_up = {call for asking in turn.requests for call in asking.held_up()} if turn else set()
        for call in [call for call in turn.calls if call.result is None] if turn else ():
            if agent.parked or call in held_up:
                cell.record(Finished(call.index, refusal))
        cell.send(m.Interrupt())
    _decline_requests(cell, everything=if_pending == "decline")  # all are detached by now, for the next turn


def _decline_requests(cell: Cell, *, everything: bool) -> None:
    """Decline the requests that have expired, or all that the host could answer."""
    for asking in list(cell.agent.run.requests.values()):
        if (everything and is_for_host(asking.request)) or is_expired(asking.request):
            no = answered(asking.request, Answer(asking.request.id, False, reason=MOVED_ON))
            cell.tree.cells[asking.agent.id].send(m.Answer(no))


def _for_host(cell: Cell) -> list[Asking]:
    return [asking for asking in cell.agent.run.requests.values() if is_for_host(asking.request)]


def _is_of_turn(turn: Turn | None, asking: Asking) -> bool:
    return turn is not None and asking in turn.requests
