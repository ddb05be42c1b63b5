"""Running one job: the turn under its cancel scope. `_concluding.py` gives it its result."""

from collections.abc import Awaitable

import trio

from .._base._state import Outcome, Turn
from .._base._tasks import plain_nursery
from .._base._text import encodable
from .._turn._calls import ready_calls
from .._turn._loop import run_turn
from ._concluding import conclude, withdraw
from ._farewell import farewell
from ._greeting import greet_before_turn, needs_greeting
from ._scheduling import dispatch, schedule
from ._seat import LiveSeat
from ._spawning import resolve_model
from ._stopping import retire
from ._supervisor import watch
from ._tree import Job, Node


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
    token = job.enter()
    try:
        with job.scope:
            if job.granted is not None:
                await job.granted.wait()
            if job.scope.cancel_called:  # stopped before it began, so none of the user's code runs
                await trio.lowlevel.checkpoint()
            turn = node.turn
            assert turn is not None
            seat = LiveSeat(node, turn, attend)
            seat.model = seat.setup.model = seat.setup.model or resolve_model(node, seat.setup.definition)
            # Not a plain `if`: an answer can come between a timed turn's park and this line.
            while outcome is None or (outcome.status == "pending" and ready_calls(turn)):
                outcome = None
                outcome = await (_run_timed if node.clocks else _run)(seat, turn)
    except Exception as raised:
        error = _first(raised)
        outcome = Outcome("error", encodable(str(error) or type(error).__name__), error=type(error).__name__)
    finally:
        try:
            if job.begun:
                await conclude(job, seat, outcome, error)
            elif node.job is job:
                await withdraw(job)
        finally:
            job.leave(token)


def _run(seat: LiveSeat, turn: Turn) -> Awaitable[Outcome]:
    return _greet_and_run(seat, turn) if needs_greeting(seat.agent) else run_turn(seat, turn)


async def _greet_and_run(seat: LiveSeat, turn: Turn) -> Outcome:
    await greet_before_turn(seat.agent)
    return await run_turn(seat, turn)


async def _run_timed(seat: LiveSeat, turn: Turn) -> Outcome:
    """With a timer for each wall clock that no caller of this turn watches."""
    node = seat.agent
    async with plain_nursery() as nursery:
        for clock in node.clocks:
            if node.kind != "delegated" or clock.owner is node:
                nursery.start_soon(watch, clock, node, name=f"{clock.owner.id} clock")
        outcome = await _run(seat, turn)
        nursery.cancel_scope.cancel()
    return outcome


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
