"""Requests that nobody answers in time. Each counts as declined, and its turn goes on."""

import functools
import heapq
from collections.abc import Iterable

import trio

from .._actor import _messages as m
from .._actor._machine import OPEN
from .._journal._state import Asking
from .._turn._approval import answered, is_expired, seconds_until
from .._util._tasks import ki_protected
from .._values._results import Answer
from ._scheduling import start_task
from ._tree import Cell, Tree

MAX_REMEMBERED = 10_000  # expired requests for which a late answer is a no, and not an error


def decline_expired(cell: Cell) -> None:
    """Decline the expired requests of a handle that the host is about to use."""
    agent = cell.agent
    if agent.run.has_expiring_requests:
        own = agent.run.requests.values() if agent.detached else agent.turn.requests if agent.turn else ()
        _decline(cell.tree, [asking for asking in own if asking.request.expires_at is not None])
        set_timers(cell)


def set_timers(cell: Cell) -> None:
    """Restored requests have no timer until the host uses their handle, or anything else sets its turn going."""
    for asking in cell.agent.turn.requests if cell.agent.turn else ():
        set_timer(cell.tree, asking)


def _decline(tree: Tree, requests: Iterable[Asking]) -> None:
    mail: list[tuple[Cell, m.Message]] = []
    for asking in requests:
        cell, request = tree.cells[asking.agent.id], asking.request
        if is_expired(request) and cell.actor.offers(asking) and cell.actor.phase <= OPEN and not cell.lacks_deps:
            mail.append((cell, m.Answer(answered(request, Answer(request.id, False)))))
            tree.expiry.declined[request.id] = cell.top()
            if len(tree.expiry.declined) > MAX_REMEMBERED:
                del tree.expiry.declined[next(iter(tree.expiry.declined))]
    tree.deliver(mail)


def set_timer(tree: Tree, asking: Asking) -> None:
    """Start a request's expiry timer. One task serves all timers.

    A runtime for one call has no timers, because it exits as soon as its agent parks.
    """
    request = asking.request
    if request.expires_at is None or asking.has_timer or tree.kind != "runtime" or tree.root.actor.phase > OPEN:
        return
    asking.has_timer = True
    heapq.heappush(tree.expiry.due, (request.expires_at, next(tree.arrivals), request.id))
    if tree.expiry.timer is None:
        start_task(tree.root, functools.partial(_run_timer, tree), "expiry")
        tree.expiry.timer = trio.CancelScope()
    elif tree.expiry.due[0][-1] == request.id:
        tree.expiry.timer.cancel()


@ki_protected
async def _run_timer(tree: Tree) -> None:
    assert tree.root.task_group is not None
    left, requests, expiries = tree.root.task_group.finished, tree.root.agent.run.requests, tree.expiry.due
    try:
        while expiries and not left.is_set():
            tree.expiry.timer = trio.move_on_after(seconds_until(expiries[0][0]))
            with tree.expiry.timer:
                await left.wait()
            due: list[Asking] = []
            while expiries and (not (asking := requests.get(expiries[0][-1])) or is_expired(asking.request)):
                heapq.heappop(expiries)
                due += [asking] if asking else []
            _decline(tree, due)
    finally:
        tree.expiry.timer = None
        expiries.clear()
        for asking in requests.values():
            asking.has_timer = False
