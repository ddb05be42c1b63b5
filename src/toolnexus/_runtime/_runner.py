"""The part of the runner that performs an actor's effects. Its tasks report back to the actor by message.

The runner decides nothing. Each task here sends its message in a `finally`, so it reports however it ends.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import trio

from .._actor import _messages as m
from .._actor._machine import CLOSED, ENDING
from .._budgets._clock import Meter
from .._journal._records import OnSpawnDone
from .._journal._state import Outcome, Turn
from .._turn._context import report, span
from .._turn._loop import run_turn
from .._util._callbacks import invoke, logger
from .._util._tasks import ki_protected, plain_nursery, uninterrupted
from .._values._errors import StoreError, ToolnexusError, describe
from .._values._text import encodable
from ..tools._secrets import mask
from . import _supervisor
from ._approved import outlasts_caller
from ._background import Background
from ._events import DoneEvent, StateEvent, result_events
from ._expiry import set_timers
from ._handle import handle_of
from ._scheduling import HandleScope, abort, end_work, let_abort_arrive, start_task, wait_closed, wait_until
from ._spawning import resolve_model
from ._tree import Cell
from ._turn_context import CellContext

MAX_CRASHES = 5  # a turn that kills its process must not do so for ever
_NOTHING = contextlib.nullcontext()  # no verb can reach the handles of a bare `Agent.run`


def _start_turn(cell: Cell, effect: m.StartTurn) -> None:
    cell.tree.open_work += 1
    cell.turn_scope = trio.CancelScope()
    cell.context = effect.wake.context or cell.context
    if cell.agent.run.has_expiring_requests and not cell.actor.owner.is_turn:
        set_timers(cell)
    if effect.wake.run:
        cell.next_turn = _run_callers_body(cell, effect.wake.run)
        return
    if cell.limits.clocks:
        cell.meter = Meter(cell.limits.clocks)
    if cell.has_caller:
        cell.next_turn = _run_turn(cell, effect.wake)
    else:
        start_task(cell, functools.partial(_run_turn, cell, effect.wake), f"{cell.agent.id} turn", cell.context)


@ki_protected
async def _run_callers_body(cell: Cell, body: Callable[[], Awaitable[Outcome]]) -> None:
    """It only starts children. They have the models, the clocks and the metrics."""
    assert cell.turn_scope is not None
    outcome = None
    try:
        with HandleScope(cell, True), cell.turn_scope:
            outcome = await body()
    finally:
        cell.turn_scope = None
        cell.send(m.TurnEnded(outcome))
        end_work(cell.tree)


@ki_protected
async def _run_turn(cell: Cell, wake: m.Wake) -> None:
    """Raises only what comes from outside: a caller's cancel, or a `KeyboardInterrupt`."""
    turn, scope = cell.agent.turn, cell.turn_scope
    assert turn and scope
    context, outcome = CellContext(cell, turn), None
    with _surroundings(cell, context) if cell.tree.thread or context.setup.span else _NOTHING:
        try:
            with scope:
                while outcome is None:  # once more after each handoff
                    await trio.lowlevel.checkpoint_if_cancelled()  # if it was stopped already, no user code runs
                    if cell.agent.speaker:
                        from ._speakers import take_over

                        take_over(cell)
                        context.read_settings()
                    setup, context.began = context.setup, True
                    if not setup.definition.body:
                        context.model = setup.model = setup.model or resolve_model(cell, setup.definition)
                    if turn.crashes >= MAX_CRASHES:
                        raise ToolnexusError(
                            f"the process has died {turn.crashes} times in this turn, which is not tried again"
                        )
                    definition = setup.definition
                    if (
                        cell.meter
                        or definition.background
                        or (definition.on_spawn and not cell.agent.spawn.on_spawn_done)
                    ):
                        outcome = await _run_with_side_tasks(cell, context, turn)
                    else:
                        outcome = await _run_body(cell, context, turn)
        except Exception as raised:
            wake.error = _first(raised)
            outcome = _failure(wake.error, for_a_model=cell.actor.owner.is_turn)
        except BaseException:
            if not cell.has_caller:  # then it is the runtime that is cancelled
                abort(cell.tree)
            elif not turn.stop:
                await let_abort_arrive(cell)
            raise
        finally:
            if cell.meter:
                cell.meter.stop()
            cell.turn_scope = cell.meter = None
            flushes = context.durable and not cell.actor.owner.is_turn
            reports = bool(
                flushes
                or context.setup.on_metric
                or ((turn.calls or turn.side_steps) and cell.actor.unfinalised_children)
            )
            if reports:
                await _end_and_report(cell, context, wake, outcome, flushes)
            else:
                cell.send(m.TurnEnded(outcome, "".join(context.deltas), keep=not outcome and outlasts_caller(cell)))
                end_work(cell.tree)


def _run_body(cell: Cell, context: CellContext, turn: Turn) -> Awaitable[Outcome | None]:
    body = context.setup.definition.body
    if (body is None) != (cell.agent.plan is None):
        raise ToolnexusError(f"{cell.agent.name} has changed between an agent and a workflow during this turn")
    return body.run(cell, context) if body else run_turn(context, turn)


def _surroundings(cell: Cell, context: CellContext) -> contextlib.AbstractContextManager[object]:
    inside = HandleScope(cell, cell.has_caller)
    if not context.setup.span:
        return inside
    stack = contextlib.ExitStack()
    stack.enter_context(inside)
    stack.enter_context(span(context, {"event": "run", "parent_call_id": context.parent_call_id()}))
    return stack


async def _end_and_report(cell: Cell, context: CellContext, wake: m.Wake, own: Outcome | None, flushes: bool) -> None:
    """End the turn and report it, shielded from cancellation. After a KeyboardInterrupt the report may be missing."""
    tree, actor, turn, failure = cell.tree, cell.actor, context.turn, None
    calls = () if own and own.status == "pending" else (*turn.calls, *(turn.side_steps or {}).values())
    delegated = [child for call in calls for child in call.children]
    try:
        cell.send(m.TurnEnded(own, "".join(context.deltas), reports=True, keep=not own and outlasts_caller(cell)))
        if actor.activity == ENDING:
            await uninterrupted(wait_until, cell, lambda: actor.activity != ENDING)
        assert actor.ended and actor.ended.outcome
        cells = [tree.cells[child.id] for child in delegated if child.closed and child.id in tree.cells]
        if finalising := [child for child in cells if child.actor.phase != CLOSED]:
            await uninterrupted(wait_closed, *finalising)
        if context.setup.on_metric and context.began:
            await report(context, context.run_metric(actor.ended.outcome), ending=True)
        if flushes:
            with trio.CancelScope(shield=True):
                await context.flush()
    except StoreError as error:
        wake.error, failure = error, _failure(error)
    finally:
        cell.send(m.TurnReported(failure))
        end_work(tree)


async def _run_with_side_tasks(cell: Cell, context: CellContext, turn: Turn) -> Outcome | None:
    """In a nursery for the turn's timers and background tasks."""
    async with plain_nursery() as nursery:
        for clock in cell.limits.clocks:
            if not cell.actor.owner.is_turn or clock.owner is cell.agent:  # else a caller of this turn watches it
                nursery.start_soon(_supervisor.watch, clock, cell, name=f"{clock.owner.id} clock")
        # A spawned agent's `on_spawn` has a task of its own. If it raised there, this turn fails and the next tries.
        await wait_until(cell, lambda: not cell.actor.in_callback)
        if error := cell.on_spawn_error:
            cell.on_spawn_error = None
            raise error
        await _call_on_spawn(cell)
        if context.setup.definition.background:
            context.background = Background(cell, turn, nursery)
            nursery.start_soon(context.background.resume_when_answered, name=f"{cell.agent.id} tasks")
        outcome = await _run_body(cell, context, turn)
        nursery.cancel_scope.cancel()
    return outcome


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def _failure(error: Exception, for_a_model: bool = False) -> Outcome:
    # A KeyError's message is only the key.
    text = encodable(describe(error) if isinstance(error, KeyError) else str(error) or type(error).__name__)
    return Outcome("error", mask(text) if for_a_model else text, error=type(error).__name__)


@contextlib.contextmanager
def _callback_running(cell: Cell) -> Iterator[None]:
    assert cell.callback_scope is not None
    try:
        with HandleScope(cell, not cell.actor.owner.is_host), cell.callback_scope:
            yield
    finally:
        cell.callback_scope = None
        cell.send(m.CallbackDone())
        end_work(cell.tree)


def start_on_spawn(cell: Cell) -> None:
    """For a handle that the host owns. One that belongs to a call runs `on_spawn` in its turn."""

    @ki_protected
    async def run() -> None:
        with _callback_running(cell):
            try:
                if not cell.actor.keeps_work:  # else the process that continues the run does it
                    await _call_on_spawn(cell)
            except Exception as error:
                cell.on_spawn_error = error

    if cell.definition and cell.definition.on_spawn and not (cell.agent.spawn.on_spawn_done or cell.agent.closing):
        cell.send(m.CallbackStarted())
        cell.tree.open_work += 1
        cell.callback_scope = trio.CancelScope()
        start_task(cell, run, f"{cell.agent.id} on_spawn")


async def _call_on_spawn(cell: Cell) -> None:
    if cell.definition and cell.definition.on_spawn and not cell.agent.spawn.on_spawn_done:
        await invoke(cell.definition.on_spawn, handle_of(cell))
        cell.record(OnSpawnDone())


def _start_on_close(cell: Cell, effect: m.RunOnClose) -> None:
    cell.tree.open_work += 1
    cell.callback_scope = trio.CancelScope(shield=True)
    start_task(cell, functools.partial(_run_on_close, cell), f"{cell.agent.id} on_close", cell.context)


@ki_protected
async def _run_on_close(cell: Cell) -> None:
    """Run `on_close`. Each call has its own task, so that calls which hang wait out `shutdown_ms` concurrently."""
    journal, definition = cell.tree.journal, cell.definition
    assert definition and definition.on_close
    with _callback_running(cell):
        if journal:
            await journal.flush(report=False)  # so that no restart runs it again
            if journal.failed:
                return
        try:
            with trio.move_on_after(cell.options.shutdown_ms / 1000) as scope:
                await invoke(definition.on_close, handle_of(cell), cell.agent.closed)
            if scope.cancelled_caught:
                logger.warning("on_close of %s took longer than shutdown_ms, and was cancelled", cell.agent.id)
        except Exception:
            logger.exception("on_close of %s raised", cell.agent.id)


def _cancel_turn(cell: Cell, effect: m.CancelTurn) -> None:
    _cancel(cell.turn_scope, effect.after_ms)
    if cell.meter and not effect.after_ms:  # a turn that is only unwinding uses no time
        cell.meter.stop()


def _cancel(scope: trio.CancelScope | None, after_ms: float) -> None:
    if scope and after_ms:
        scope.deadline = min(scope.deadline, trio.current_time() + after_ms / 1000)
    elif scope:
        scope.cancel()


def _resolve(cell: Cell, effect: m.Resolve) -> None:
    wake, outcome = effect.wake, effect.outcome
    if cell.actor.owner.is_turn and not (cell.tree.listeners or (wake and (wake.error or wake.awaited))):
        cell.result = None  # its caller reads the outcome. `last_result` makes a result if anybody wants one
        return
    try:
        result = cell.make_result(outcome, wake.error if wake and outcome.status == "error" else None)
    except Exception as error:  # a validator of the output type took the value once, and now does not
        result = cell.make_result(_failure(error), error)
    if wake:
        wake.result, wake.context = result, None
        if wake.resolved is not None:
            wake.resolved.set()
    if outcome is not m.KEPT:
        cell.result = result
        if cell.tree.listeners and cell.agent.is_agent:
            cell.emit(DoneEvent(cell.agent.id, cell.agent.speaker_name, result))
    if cell.actor.owner.is_host and not cell.agent.turn:
        cell.context = None
        if cell.account:  # the model may have a price by the next wake
            cell.account.unpriced = frozenset()


def _announce_state(cell: Cell, effect: m.StateChanged) -> None:
    if cell.tree.listeners:
        cell.emit(StateEvent(cell.agent.id, cell.agent.speaker_name, effect.old, effect.new))
        for listener in cell.listeners if effect.new == "closed" else ():
            listener._end()


def _announce_cut_calls(cell: Cell, effect: m.CallsCut) -> None:
    if cell.tree.listeners:
        for event in result_events(effect.calls, cell.agent, cell.definition, cell.tree.run_id):
            cell.emit(event)


def _send(cell: Cell, effect: m.Send) -> None:
    if receiver := cell.tree.cells.get(effect.to.id):  # else it has closed, and been forgotten
        receiver.send(effect.message)


def _retire(cell: Cell, effect: m.Finalised) -> None:
    cell.context = None
    if cell.task_group:
        cell.task_group.finished.set()
    if cell.parent:
        cell.tree.remember(cell)


EFFECTS: dict[type, Callable[[Cell, Any], None]] = {
    m.Send: _send,
    m.RequestSlot: _supervisor.request_slot,
    m.ReleaseSlot: _supervisor.release_slot,
    m.StartTurn: _start_turn,
    m.CancelTurn: _cancel_turn,
    m.CancelCallback: lambda cell, effect: _cancel(cell.callback_scope, effect.after_ms),
    m.Resolve: _resolve,
    m.StateChanged: _announce_state,
    m.CallsCut: _announce_cut_calls,
    m.RunOnClose: _start_on_close,
    m.Finalised: _retire,
}
