"""How wakes and turns end, and how handles close. Nothing here waits."""

from collections.abc import Sequence
from typing import Any, Literal

import trio

from .._base._records import Closed, Dropped, Ended, Finished, Stopped
from .._base._state import Outcome
from .._turn._calls import fit
from ._events import DoneEvent
from ._mailbox import Close
from ._result import TaskResult, for_caller
from ._scheduling import unschedule
from ._states import move
from ._tree import Job, Node

INTERRUPTED = Outcome("interrupted")
CLOSED = Outcome("closed")
LEFT = Outcome("interrupted", "the runtime was left; the work is kept, and can be carried on")

_BUDGET_LIMITS = ("maxTurns", "maxTokens", "maxToolCalls", "maxWallMs")


def deliver(node: Node, job: Job | None, result: TaskResult[Any]) -> None:
    node.result = result
    if job:
        job.resolve(result)
    if node.run.listeners:
        node.emit(DoneEvent(node.id, node.name, result))


def cancel_turn(node: Node, outcome: Outcome) -> None:
    """Cancel a running turn, and say why. The first reason holds. Its task does the rest."""
    if node.job and node.turn and node.mid_turn:
        if node.turn.stop is None:
            node.busy(-node.strands)
            node.record(Stopped(outcome))
        node.job.scope.cancel()


def why_stopped(node: Node) -> Outcome | None:
    """Why this turn, or one that it was delegated from, was cancelled. `None` if the cancel came from outside."""
    while True:
        if node.turn and node.turn.stop:
            return node.turn.stop
        if node.closing and node.job and node.job.scope.cancel_called and not keeps_work(node):
            return CLOSED
        if node.kind != "delegated" or not node.parent:
            return None
        node = node.parent


def keeps_work(node: Node) -> bool:
    """Whether the runtime is being left with this handle's work kept for later."""
    return node.closing == "leave" and bool(node.run.journal or node.parked)


def stop(node: Node, outcome: Outcome, closed: list[Node]) -> None:
    """End all that the handle has to do. The agents that this closes are added to `closed`, for `farewell`."""
    drop_wakes(node, outcome)
    if node.mid_turn:
        cancel_turn(node, outcome)
    elif node.turn:  # parked, or cut, with no task to unwind
        unschedule(node)
        held, node.held = node.held, None
        ended = Outcome(outcome.status, node.turn.text, outcome.limit)
        end_turn(node, ended, closed)
        move(node, "idle")
        deliver(node, held, node.make_result(ended))
    if node.kind in ("called", "delegated") and not node.attended:
        retire(node, closed)


def drop_wakes(node: Node, outcome: Outcome) -> None:
    if jobs := node.waiting:
        node.waiting = ()
        node.record(Dropped(outcome))
        if not node.held:
            unschedule(node)
        for job in jobs:
            deliver(node, job, node.make_result(outcome))


def end_turn(node: Node, outcome: Outcome, closed: list[Node], partial: str = "") -> None:
    """Record the end of the turn, and stop whatever it had delegated."""
    assert node.turn is not None
    for call in node.turn.calls:
        if call.result is not None or not call.children:
            continue
        children: Sequence[Any] = call.children
        dismiss(children, outcome if outcome.status in ("incomplete", "closed") else INTERRUPTED, closed)
        # What a child had achieved when its caller was cut is not lost, unless a hook had to see it first.
        setup, child = node.setup, children[0]
        tool = setup.definition.tools.get(call.name) if setup and not setup.hooks.after_tool else None
        achieved = child.closed and child.outcome and child.outcome.status in ("done", "incomplete")
        if tool and tool._delegates and achieved:
            result = for_caller(child.name, child.outcome, child)
            node.record(Finished(call.index, fit(result, node.options.max_tool_output_chars)))
    node.record(Ended(outcome, partial))
    node.context = None


def dismiss(children: Sequence[Node], outcome: Outcome, closed: list[Node]) -> None:
    for child in children:
        if child.state != "closed":
            stop(child, outcome, closed)
        if child.attended:  # in a task that its call did not wait for
            closed.append(child)


def record_close(node: Node, reason: str | None = None) -> None:
    if node.closed:
        return
    if reason is None:
        outcome = node.outcome or CLOSED
        reason = outcome.status if outcome.status in ("interrupted", "error") else "closed"
        reason = "budget" if outcome.limit in _BUDGET_LIMITS else reason
    node.record(Closed(reason))


def retire(node: Node, closed: list[Node], reason: str | None = None) -> None:
    """Close a handle that has nothing left to do. With no `reason`, its last outcome gives one."""
    if node.state == "closed":
        return
    record_close(node, reason)
    move(node, "closed")
    for listener in node.listeners:
        listener._end()
    if node.setup and node.setup.definition.on_close:
        node.parted = trio.Event()
        closed.append(node)
    if parent := node.parent:
        remember(node)
        if parent.kind == "map" and not (parent.chore or parent.open_children or parent.running or parent.resumable):
            retire(parent, closed, "closed")


def remember(node: Node) -> None:
    """Keep a closed handle, for as long as `keep_closed` allows."""
    node.run.retired.append(node)
    node.run.forget_closed()


def begin_close(top: Node, how: Literal["close", "leave"], grace_ms: float) -> None:
    """Refuse new work in the whole subtree, and give its running turns one deadline."""
    deadline = trio.current_time() + grace_ms / 1000
    nodes = [node for node in top.subtree() if not node.closed]
    for node in nodes:
        if not node.closing:
            node.send(Close())
        node.closing = "close" if node.closing == "close" else how
    for node in nodes:
        if not keeps_work(node):
            drop_wakes(node, CLOSED)
        if node.chore:
            node.chore.deadline = min(node.chore.deadline, deadline if node.kind != "map" else -float("inf"))
        if node.job:
            node.job.scope.deadline = min(node.job.scope.deadline, deadline)
            if not grace_ms:
                node.job.scope.cancel()


def set_aside(node: Node) -> None:
    """Keep the handle's work for later, recording nothing. Those who wait for it now are told so."""
    unschedule(node)
    jobs = [*([node.held] if node.held else []), *node.waiting]
    node.waiting = [Job(node, job.context) for job in node.waiting]
    node.held = None
    if node.turn and not node.turn.parked:
        node.held = Job(node, node.context)
        for call in node.turn.calls:
            call.ready = True  # as after a restart, since this very process may carry it on
    for job in jobs:
        job.resolve(node.make_result(LEFT))
