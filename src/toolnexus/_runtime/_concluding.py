"""From a turn that has ended, in whatever way, to its job's one result."""

from typing import Any

import trio

from .._base._errors import StoreError
from .._base._records import Parked
from .._base._state import Outcome
from .._turn._seat import ms_since, report
from ._farewell import farewell, stop_for_good
from ._result import TaskResult
from ._scheduling import add_wake, dispatch, fill_slots
from ._seat import LiveSeat
from ._states import move
from ._stopping import CLOSED, INTERRUPTED, LEFT, deliver, end_turn, record_close, set_aside, why_stopped
from ._tree import Job, Node


async def conclude(job: Job, seat: LiveSeat | None, outcome: Outcome | None, error: Exception | None) -> None:
    """`outcome` is the loop's own, or `None` if the turn was cancelled. No cancel cuts this short."""
    node, journal = job.node, job.node.run.journal
    reason = why_stopped(node) if outcome else await _why_cancelled(node)
    if not reason and outcome and outcome.status == "pending" and node.closing == "close":
        reason = CLOSED
    partial = ""
    if reason:
        partial = "".join(seat.deltas) if seat else ""
        outcome, error = _stopped(node, reason, partial), None
    outcome = outcome or LEFT
    node.busy(-node.strands)

    closed = _record(job, outcome, error, partial)
    result = node.make_result(outcome, error)
    try:
        if closed:
            await farewell(closed)
        if seat and seat.setup.on_metric:
            await report(seat, _metric(seat, outcome), ending=True)
        if journal and node.kind != "delegated":
            with trio.CancelScope(shield=True):
                await journal.flush()
    except StoreError as failure:
        result = node.make_result(Outcome("error", str(failure)), failure)
    finally:
        _hand_over(job, outcome, result)


async def withdraw(job: Job) -> None:
    """The job was cancelled while it waited for a slot."""
    job.scope.cancel()  # so that no slot is granted to it now
    if reason := await _why_cancelled(job.node):
        await stop_for_good(job.node, reason)
    else:
        set_aside(job.node)


async def _why_cancelled(node: Node) -> Outcome | None:
    """`None` if the work is to be kept for a later process."""
    if reason := why_stopped(node):
        return reason
    if not node.run.journal:
        return CLOSED if node.kind == "spawned" else INTERRUPTED
    if node.kind != "called" or node.resumable:
        return None  # a delegated child is left to its caller, which may be kept too
    # Did its caller give up, or is the whole runtime being cancelled? Then the root notices in this very pass.
    await trio.lowlevel.cancel_shielded_checkpoint()
    return why_stopped(node) or (None if node.closing == "leave" else INTERRUPTED)


def _stopped(node: Node, reason: Outcome, partial: str) -> Outcome:
    """The outcome of a turn that was told to end. No limit takes back an answer that has arrived."""
    assert node.turn and node.setup
    if reason.status == "incomplete" and node.setup.definition.is_answered(node.turn):
        return Outcome("done", node.turn.text)
    return Outcome(reason.status, partial or node.turn.text, reason.limit)


def _record(job: Job, outcome: Outcome, error: Exception | None, partial: str) -> list[Node]:
    """Keep, park or end the turn. Return the agents that this closes."""
    node = job.node
    closed: list[Node] = []
    if outcome is LEFT:
        node.held = Job(node, node.context)  # so that a verb from here on finds no task to unwind
    elif outcome.status == "pending":
        node.record(Parked())
    else:
        end_turn(node, outcome, closed, partial)
        if outcome.status == "error" and node.retries and not isinstance(error, StoreError) and not node.closing:
            node.retries -= 1
            add_wake(node, None, job.context)
        elif node.kind != "spawned":
            record_close(node)
    return closed


def _hand_over(job: Job, outcome: Outcome, result: TaskResult[Any]) -> None:
    """Give the job its result, and its slot to the next."""
    node, parent = job.node, job.node.parent
    assert parent is not None
    node.job = None
    parent.running -= 1
    if node.parked:
        move(node, "suspended")
    elif node.state != "queued":
        move(node, "idle")
    # A verb can have ended a kept or parked turn while that was written down, and given it a result.
    overtaken = node.result if not node.turn and (outcome is LEFT or outcome.status == "pending") else None
    if outcome is LEFT:
        set_aside(node)
        job.resolve(overtaken or result)
    else:
        if overtaken:
            job.resolve(overtaken)
        else:
            deliver(node, job, result)
        if node.kind == "spawned":
            dispatch(node)
    if parent.queue:
        fill_slots(parent)


def _metric(seat: LiveSeat, outcome: Outcome) -> dict[str, object]:
    node = seat.agent
    return {
        "event": "run",
        "model": seat.model.name if hasattr(seat, "model") else "",
        "turns": node.turns,
        "tool_calls": len(node.calls_made),
        "total_tokens": node.total_tokens,
        "ms": ms_since(seat.started),
        "error": outcome.text if outcome.status == "error" else None,
        "status": outcome.status,
        "limit": outcome.limit,
        "parent_call_id": node.parent.call_id(node.call) if node.call and node.parent else None,
    }
