"""Running one job: the turn under its cancel scope, and then its one result, however the turn ended."""

import trio

from .._base._errors import StoreError
from .._base._records import Greeted, Parked
from .._base._state import Outcome, Turn
from .._base._tasks import plain_nursery
from .._base._text import encodable
from .._turn._calls import ready_calls
from .._turn._loop import run_turn
from .._turn._seat import ms_since, report
from ._farewell import call_as, farewell
from ._scheduling import add_wake, dispatch, fill_slots, schedule
from ._seat import LiveSeat
from ._spawning import resolve_model
from ._states import move
from ._stopping import CLOSED, INTERRUPTED, LEFT, deliver, end_turn, record_close, retire, set_aside, stop, why_stopped
from ._supervisor import watch
from ._tree import Job, Node, current_job


async def attend(node: Node, job: Job | None = None) -> Job:
    """Be the actor of an agent that belongs to a call: play its wake in this task, and close it unless it parks."""
    closed: list[Node] = []
    try:
        await play(job := job or schedule(node))
        while node.waiting and job.result and job.result.status == "error" and not node.closing:  # a map's retry
            await play(job := schedule(node))
        return job
    finally:
        if not (node.turn or node.wakes):
            retire(node, closed)
        if closed:
            await farewell(closed, by=node)
        node.release()
        if node.held and node.kind == "called" and job and job.result and job.result.status == "pending":
            dispatch(node)  # answered while its park was being written down


async def play(job: Job) -> None:
    """Raises only what comes from outside: a caller's cancel, or a `KeyboardInterrupt`."""
    node = job.node
    seat = outcome = error = None
    started = 0.0
    job.outer = current_job.get() if node.kind != "spawned" else None
    job.playing = True
    token = current_job.set(job)
    try:
        with job.scope:
            if job.granted is not None:
                await job.granted.wait()
            if job.scope.cancel_called:  # stopped before it began, so none of the user's code runs
                await trio.lowlevel.checkpoint()
            turn = node.turn
            assert turn is not None
            seat = LiveSeat(node, turn, attend)
            definition = seat.setup.definition
            if seat.setup.on_metric:
                started = trio.current_time()
            seat.model = seat.setup.model = seat.setup.model or resolve_model(node, definition)
            # Not a plain `if`: an answer can come between a watched turn's park and this line.
            while outcome is None or (outcome.status == "pending" and ready_calls(turn)):
                outcome = None
                plain = not node.clocks and (node.greeted or not definition.on_spawn)
                outcome = await (run_turn(seat, turn) if plain else _run_watched(node, seat, turn))
    except Exception as raised:
        error = _first(raised)
        outcome = Outcome("error", encodable(str(error) or type(error).__name__), error=type(error).__name__)
    finally:
        try:
            if job.begun:
                await _conclude(job, seat, outcome, error, started)
            elif node.job is job:
                await _withdraw(node)
        finally:
            job.playing, job.outer = False, None
            current_job.reset(token)


async def _run_watched(node: Node, seat: LiveSeat, turn: Turn) -> Outcome:
    """The turn, after `on_spawn`, and with a timer for each wall clock that no caller of it watches."""
    async with plain_nursery() as nursery:
        for clock in node.clocks:
            if node.kind != "delegated" or clock.owner is node:
                nursery.start_soon(watch, clock, node, name=f"{clock.owner.id} clock")
        if node.greeting is not None:
            await node.greeting.wait()
        if error := node.greeting_error:
            node.greeting_error = None
            raise error
        await greet(node)
        outcome = await run_turn(seat, turn)
        nursery.cancel_scope.cancel()
    return outcome


async def greet(node: Node) -> None:
    if node.setup and node.setup.definition.on_spawn and not node.greeted:
        await call_as(node, node.setup.definition.on_spawn)
        node.record(Greeted())


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


async def _cancelled_outcome(node: Node) -> Outcome | None:
    """The outcome of a turn that was cancelled, or `None` if its work is to be kept for a later process."""
    if reason := why_stopped(node):
        return reason
    if not node.run.journal:
        return CLOSED if node.kind == "spawned" else INTERRUPTED
    if node.kind != "called" or node.resumable:
        return None  # a delegated child is left to its caller, which may be kept too
    # Did its caller give up, or is the whole runtime being cancelled? Then the root notices in this very pass.
    await trio.lowlevel.cancel_shielded_checkpoint()
    return why_stopped(node) or (None if node.closing == "leave" else INTERRUPTED)


async def _withdraw(node: Node) -> None:
    """The job was cancelled while it waited for a slot."""
    assert node.job is not None
    node.job.scope.cancel()  # so that no slot is granted to it now
    closed: list[Node] = []
    if outcome := await _cancelled_outcome(node):
        stop(node, outcome, closed)
    else:
        set_aside(node)
    await farewell(closed)


async def _conclude(
    job: Job, seat: LiveSeat | None, outcome: Outcome | None, error: Exception | None, started: float
) -> None:
    node, tree = job.node, job.node.run
    turn, parent, setup = node.turn, node.parent, node.setup
    assert turn and parent and setup
    partial = "".join(seat.deltas) if seat and seat.deltas else ""
    reason = why_stopped(node) if outcome else await _cancelled_outcome(node)
    if outcome and outcome.status == "pending" and node.closing == "close":
        reason = reason or CLOSED
    if reason:
        error = None
        if reason.status == "incomplete" and setup.definition.is_answered(turn):
            outcome = Outcome("done", turn.text)
        else:
            outcome = Outcome(reason.status, partial or turn.text, reason.limit)
    node.busy(-node.strands)

    closed: list[Node] = []
    if outcome is None:
        outcome = LEFT
        node.held = Job(node, node.context)  # so that a verb from here on finds no task to unwind
    elif outcome.status == "pending":
        node.record(Parked())
    else:
        end_turn(node, outcome, closed, partial if reason else "")
        if outcome.status == "error" and node.retries and not isinstance(error, StoreError) and not node.closing:
            node.retries -= 1
            add_wake(node, None, job.context)
        elif node.kind != "spawned":
            record_close(node)
    result = node.make_result(outcome, error)

    try:
        if closed:
            await farewell(closed)
        if seat and setup.on_metric:
            await report(seat, _metric(node, seat, outcome, started), ending=True)
        if tree.journal and node.kind != "delegated":
            with trio.CancelScope(shield=True):
                await tree.journal.flush()
    except StoreError as failure:
        result = node.make_result(Outcome("error", str(failure)), failure)
    finally:
        node.job = None
        parent.running -= 1
        if node.turn and node.turn.parked:
            move(node, "suspended")
        elif node.state != "queued":
            move(node, "idle")
        if outcome is LEFT:
            set_aside(node)
        if (outcome is LEFT or outcome.status == "pending") and not node.turn and node.result:
            job.resolve(node.result)  # it was stopped while that was written down
        elif outcome is LEFT:
            job.resolve(result)
        else:
            deliver(node, job, result)
        if node.kind == "spawned" and outcome is not LEFT:
            dispatch(node)
        if parent.queue:
            fill_slots(parent)


def _metric(node: Node, seat: LiveSeat, outcome: Outcome, started: float) -> dict[str, object]:
    return {
        "event": "run",
        "model": seat.model.name if hasattr(seat, "model") else "",
        "turns": node.turns,
        "tool_calls": len(node.calls_made),
        "total_tokens": node.total_tokens,
        "ms": ms_since(started),
        "error": outcome.text if outcome.status == "error" else None,
        "status": outcome.status,
        "limit": outcome.limit,
        "parent_call_id": node.parent.call_id(node.call) if node.call and node.parent else None,
    }
