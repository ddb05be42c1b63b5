"""What a message, an answer or an interrupt does to one loaded conversation.

The agent is a spawned one, with no task of its own: each of these functions runs it in the caller's task.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs

from .._base._budget import NO_BUDGET, Budget
from .._base._errors import ConfigError, ConversationBusy
from .._base._records import Budgeted, Finished
from .._base._results import Answer, ToolResult, for_host
from .._base._state import AgentState, Outcome, Receipt
from .._base._tasks import in_context
from .._runtime import _messages as m
from .._runtime._actor import OPEN, RUNNING
from .._runtime._admission import file_answers, take_up_deferred
from .._runtime._hosting import Inside, result_of, run_as_caller
from .._runtime._result import TaskResult, TokenUsage, make_result
from .._runtime._supervisor import change_budget
from .._runtime._tree import Cell
from .._turn._approval import answered, is_expired
from .._turn._definition import AgentDef

IfPending = Literal["defer", "decline", "reject"]
Attach = Callable[[Cell], None] | None

MOVED_ON = "a new message came before it was answered"
EXPIRED = "the request expired before it was answered"


def result_at_once(
    cell: Cell, id: str | None, stored: Receipt | None, was_interrupted: bool, attach: Attach
) -> TaskResult[Any] | None:
    """The result of a call that needs no turn: a repeat of a finished message, or a call interrupted while queued."""
    agent = cell.agent
    is_cut = cell.actor.next_wake is not None and agent.message_id == id
    receipt = None if id is None or is_cut else (agent.run.receipts or {}).get(id, stored)
    if not (receipt or was_interrupted):
        return None
    if attach:
        attach(cell)
    if receipt:
        return recorded(cell.tree.runtime, cell.tree.run_id, agent, cell.definition, receipt)
    return cell.make_result(m.INTERRUPTED)


async def run_message(
    cell: Cell, wake: m.Wake, budget: Budget, if_pending: IfPending, attach: Attach
) -> TaskResult[Any]:
    agent, id = cell.agent, wake.message_id
    if cell.actor.next_wake:  # its process was killed in the middle of a turn
        if id is not None and agent.message_id == id:
            return await _run(cell, lambda: cell.send(m.Resume()), attach)
        if wake.only_compacts:
            raise ConversationBusy(f"{cell.tree.run_id!r} has a turn that was cut: resume or interrupt it first")
        cell.send(m.Interrupt())
    if agent.run.requests:
        _make_way(cell, if_pending)
    _set_budget(cell, budget)
    result = await _run(cell, lambda: cell.send(wake), attach)
    if agent.turn and agent.parked and not agent.turn.steps and cell.actor.phase == OPEN:
        cell.send(m.Defer())  # deferred calls that it took up have asked again, and the message must not wait for them
        result = await _run(cell, lambda: cell.send(m.Wake(message_id=id)), None)
    return result


async def run_answers(cell: Cell, answers: Sequence[Answer], budget: Budget, attach: Attach) -> TaskResult[Any]:
    agent = cell.agent
    if cell.actor.next_wake:  # its process was killed in the middle of a turn
        if all(answer.id in agent.answered for answer in answers):  # these set that turn going, and are filed already
            return await _run(cell, lambda: cell.send(m.Resume()), attach)
        if all(_is_deferred(cell, answer.id) for answer in answers):
            cell.send(m.Interrupt())
    elif not answers and not cell.actor.deferred_calls_to_take_up():
        if attach:
            attach(cell)
        return _last_result(cell)
    if all(_is_deferred(cell, answer.id) for answer in answers):  # a later message's budget is not for these
        _set_budget(cell, budget)
    result = await _run(cell, lambda: file_answers(cell.tree, answers) if answers else take_up_deferred(cell), attach)
    if cell.actor.deferred_calls_to_take_up() and result.status != "interrupted":  # answers for two turns
        if cell.actor.phase > OPEN:  # the replica is closing. The answers are stored, and the next call takes them up
            return cell.make_result(m.KEPT)
        _set_budget(cell, budget)
        result = await _run(cell, lambda: take_up_deferred(cell), None)
    return result


def can_join(cell: Cell, answers: Sequence[Answer]) -> bool:
    """Whether these answer the turn that is running, as when one background task asks while others work."""
    is_all_its_own = all(
        answer.id in cell.agent.run.requests and not _is_deferred(cell, answer.id) for answer in answers
    )
    return bool(answers) and is_all_its_own and cell.actor.activity == RUNNING and cell not in Inside.cells()


async def join(cell: Cell, answers: Sequence[Answer], attach: Attach) -> TaskResult[Any]:
    """Record the answers at once, and wait for the running turn. Cancelling this call does not end that turn."""
    file_answers(cell.tree, answers)
    if attach:
        attach(cell)
    wake = cell.wake_to_await(current=True)
    assert wake is not None
    return await result_of(cell.tree, wake)


async def _run(cell: Cell, start: Callable[[], object], attach: Attach) -> TaskResult[Any]:
    """Run the turn in a copy of the context, so that its tools cannot change the caller's contextvars."""
    if attach:
        attach(cell)
    cell.has_caller, cell.result = True, None
    try:
        start()
    except BaseException:
        cell.has_caller = False
        raise
    await in_context(contextvars.copy_context(), run_as_caller(cell))
    if cell.result or cell.actor.next_wake:  # with work kept, a result is that of the turn that gave way to it
        return cell.make_result(m.KEPT) if cell.actor.next_wake or not cell.result else cell.result
    # No turn ran: the answer was to one of several requests of a deferred child, or to one that had expired.
    return _pending_on_open_requests(cell) or _last_result(cell)


def _last_result(cell: Cell) -> TaskResult[Any]:
    """An outcome that was `pending` stays so only while there is a request to answer."""
    result = cell.make_result(cell.agent.outcome or m.INTERRUPTED)
    if result.status != "pending" or result.requests:
        return result
    return _pending_on_open_requests(cell) or cell.make_result(Outcome("interrupted", result.text))


def _pending_on_open_requests(cell: Cell) -> TaskResult[Any] | None:
    requests = [for_host(asking.request) for asking in cell.agent.run.requests.values()]
    return attrs.evolve(cell.make_result(Outcome("pending")), requests=requests) if requests else None


def _set_budget(cell: Cell, budget: Budget) -> None:
    if (budget, cell.agent.message_budget) != (NO_BUDGET, NO_BUDGET):
        change_budget(cell, Budgeted(budget), replace=True)


def _make_way(cell: Cell, if_pending: IfPending) -> None:
    """Deal with the open requests, so that a new message can run."""
    agent, tree = cell.agent, cell.tree
    waiting = [asking for asking in agent.run.requests.values() if not is_expired(asking.request)]
    if waiting and if_pending == "reject":
        raise ConversationBusy(f"{tree.run_id!r} has {len(waiting)} open request(s): answer them with resume first")
    if turn := agent.turn:
        if if_pending == "defer" and any(asking in waiting for asking in turn.requests):
            cell.send(m.Defer())
        else:  # the model reads the refusals together with the new message, and so needs no call for them alone
            refusal = ToolResult(f"declined: {MOVED_ON if waiting else EXPIRED}", True)
            for call in [call for call in turn.calls if call.result is None]:
                cell.record(Finished(call.index, refusal))
            cell.send(m.Interrupt())
    for asking in list(agent.run.requests.values()):  # all are deferred by now, and the next turn takes them up
        if if_pending == "decline" or asking not in waiting:
            no = answered(asking.request, Answer(asking.request.id, False, reason=MOVED_ON))
            tree.cells[asking.agent.id].send(m.Answer(no))


def _is_deferred(cell: Cell, request_id: str) -> bool:
    asking, turn = cell.agent.run.requests.get(request_id), cell.agent.turn
    return asking is not None and not (turn and asking in turn.requests)


def recorded(
    runtime: object, key: str, agent: AgentState, definition: AgentDef | None, receipt: Receipt
) -> TaskResult[Any]:
    still_open, usage, outcome = agent.run.requests, receipt.usage, receipt.outcome
    requests = [for_host(still_open[id].request) for id in receipt.requests if id in still_open]
    requests = [request for request in requests if not is_expired(request)]
    if outcome.status == "pending" and not requests:  # they have expired, or a later message has settled them
        outcome = Outcome("interrupted", outcome.text)
    return attrs.evolve(
        make_result(runtime, key, agent, definition, outcome),
        requests=requests,
        turns=receipt.turns,
        own_tokens=receipt.own_tokens,
        estimated_tokens=receipt.estimated_tokens,
        total_tokens=usage.total_tokens,
        cost_usd=usage.cost,
        usage=TokenUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
            usage.reasoning_tokens,
        ),
    )


def check_key(what: str, key: object) -> str:
    if not isinstance(key, str) or not 0 < len(key) <= 1024:
        shown = f"one of {len(key)}" if isinstance(key, str) else type(key).__name__
        raise ConfigError(f"{what} must be a text of 1 to 1,024 characters, not {shown}")
    return key


def stored_id(message_id: str) -> str:
    """It is spelled in ASCII, so that it comes back from a journal as it went in, whatever it holds."""
    return check_key("message_id", message_id).encode("unicode_escape").decode()
