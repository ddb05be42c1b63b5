"""When a wake gets its turn: one at a time per handle, and in arrival order within the parent's `max_concurrent`."""

import contextvars
import heapq

import trio

from .._base._records import Began, Resumed, Woken
from ._ledger import DEFAULT_CONCURRENT, cap
from ._mailbox import Resume, Wake
from ._states import move
from ._tree import Job, Node


def add_wake(node: Node, prompt: str | None, context: contextvars.Context | None = None) -> Job:
    node.record(Woken(prompt))
    job = Job(node, context)
    node.waiting = (*node.waiting, job)
    return job


def unpark(node: Node) -> None:
    node.record(Resumed())
    node.held = Job(node, node.context)
    if node.state == "suspended":
        move(node, "idle")


def stir(node: Node) -> Node:
    """Something that this node's callers park on has changed. Have the topmost go on, and return it."""
    while node.call and node.parent:
        node.call.ready = True
        node = node.parent
    if node.parked:
        unpark(node)
    dispatch(node)
    return node


def dispatch(node: Node) -> None:
    """If the handle has work and is free for it, have an actor run it."""
    if node.job or node.closing or node.lacks_deps or not node.next_up:
        return
    if node.kind != "spawned" and node.attended:  # its caller is about to leave, and will dispatch it then
        return
    command = Resume if node.turn else Wake
    job = schedule(node)
    job.context = job.context or contextvars.copy_context()
    (node if node.kind == "spawned" else node.run.root).send(command(job))


def schedule(node: Node, context: contextvars.Context | None = None) -> Job:
    """Begin the handle's next job, or queue it for a slot. The caller sees to a task for it."""
    job = node.job = node.held or node.waiting[0]
    job.scope = trio.CancelScope()
    if context is not None:
        job.context = context
    node.attended = True
    parent = node.parent
    assert parent is not None
    if not parent.queue and _has_room(parent):
        _begin(parent, job)
    else:
        move(node, "queued")
        job.granted = trio.Event()
        parent.queue = parent.queue or []
        heapq.heappush(parent.queue, job)
    return job


def unschedule(node: Node) -> None:
    """Take a job that has not begun out of the line. Its task, if it has one yet, just ends."""
    if node.job and not node.job.begun:
        node.job.scope.cancel()
        node.job = None
    if node.state == "queued":
        move(node, "idle")


def fill_slots(parent: Node) -> None:
    while parent.queue and _has_room(parent):
        job = heapq.heappop(parent.queue)
        if job.node.job is job and not job.scope.cancel_called:
            _begin(parent, job)


def _has_room(parent: Node) -> bool:
    most = cap(parent, "max_concurrent", None if parent.kind == "root" else DEFAULT_CONCURRENT)
    return most is None or parent.running < most


def _begin(parent: Node, job: Job) -> None:
    node = job.node
    parent.running += 1
    job.begun = True
    if node.turn:
        node.held = None
    else:
        node.waiting = node.waiting[1:]
        node.record(Began())
    node.context = job.context
    node.busy(+1)
    move(node, "running")
    if job.granted is not None:
        job.granted.set()
