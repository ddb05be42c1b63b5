"""The part of the runner that decides which task does a cell's work, and how other tasks wait for that work.

A handle that the host owns has a task with a nursery, inside its parent's. Its turns and callbacks are tasks there. A
handle that belongs to a call has no task: its caller runs its turn, so a cancel reaches it with nothing forwarded.
Whatever else it needs, such as `on_close` or a turn after its caller has gone, goes to the nearest nursery above it.

A bare `Agent.run` opens no nursery at all. There the root's backlog is run by whoever waits for it.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import trio

from .._actor._machine import CLOSED
from .._actor._messages import CallerLeft, Message, Unload, Wake
from .._definitions._result import TaskResult
from .._util._callbacks import rehomed
from .._util._tasks import ki_protected, plain_nursery, uninterrupted
from ._approved import outlasts_caller
from ._task_group import AsyncFn, TaskGroup
from ._tree import Cell, Tree


def start_task(cell: Cell, fn: AsyncFn, name: str, context: contextvars.Context | None = None) -> None:
    """Run the function in the nearest nursery, from the cell up."""
    host = next((above for above in cell.lineage() if above.task_group), cell.tree.root)
    host.task_group = host.task_group or TaskGroup()
    host.task_group.start(fn, name, rehomed(context) if context else contextvars.copy_context())
    if host.task_group.backlog:
        for above in cell.lineage():
            above.notify()


def open_nursery(cell: Cell) -> None:
    """Give a handle that the host owns its task."""
    assert cell.parent is not None
    start_task(cell.parent, functools.partial(serve, cell), cell.agent.id)
    cell.task_group = TaskGroup()


@ki_protected
async def serve(cell: Cell, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
    """Hold the cell's nursery open until it has closed, or the runtime has been left."""
    tasks = cell.task_group
    assert tasks is not None
    async with plain_nursery() as nursery:
        tasks.nursery = nursery
        tasks.start_backlog(nursery)
        task_status.started()
        try:
            await tasks.finished.wait()
        except trio.Cancelled:  # from outside the runtime, or by a KeyboardInterrupt in a task of this nursery
            abort(cell.tree)
            with trio.CancelScope(shield=True):
                await tasks.finished.wait()
            raise
        finally:
            tasks.nursery = None


def abort(tree: Tree) -> None:
    """Leave the runtime now, with no grace."""
    if tree.scope:
        tree.scope.cancel()
    tree.root.send(Unload(0, tree.options.store is not None, "interrupted"))


async def let_abort_arrive(cell: Cell) -> None:
    """After a cancellation, wait to learn whether only this caller or the whole runtime was cancelled.

    The difference matters because a stored runtime keeps its work. If the runtime was cancelled, the same cancellation
    woke the root's task, which has sent `Unload` one scheduler pass later.
    """
    if cell.tree.journal and not cell.actor.owner.keeps_work:
        await trio.lowlevel.cancel_shielded_checkpoint()


def end_work(tree: Tree) -> None:
    tree.open_work -= 1
    if not tree.open_work:
        tree.root.notify()


def start_in_caller(cell: Cell, start: Message | Callable[[], object]) -> None:
    """Send or do what sets the handle going. Its turn gets no task: the caller must `run_as_caller` next."""
    had_caller, cell.has_caller = cell.has_caller, True
    try:
        start() if callable(start) else cell.send(start)
    except BaseException:
        cell.has_caller = had_caller
        raise


async def run_as_caller(cell: Cell) -> None:
    """Run the handle in this task, until it has closed, parked or been set aside."""
    try:
        while turn := cell.next_turn:
            cell.next_turn = None
            await turn
        if cell.actor.needs_caller:
            await _see_through(cell)
    except BaseException:
        if cell.actor.needs_caller:
            await let_abort_arrive(cell)
            cell.send(CallerLeft(outlasts_caller(cell)))
        if cell.actor.needs_caller:
            await uninterrupted(_see_through, cell)
        raise
    finally:
        cell.has_caller = False


async def _see_through(cell: Cell) -> None:
    while cell.actor.needs_caller:
        if turn := cell.next_turn:
            cell.next_turn = None
            await turn
        else:
            await next_change(cell)


async def wait_until(cell: Cell, condition: Callable[[], object]) -> None:
    """Wait until the condition holds. It is checked again after each message to the cell."""
    while not condition():
        await next_change(cell)


async def wait_closed(*cells: Cell) -> None:
    """Wait until the cells and all their descendants have closed and have run `on_close`."""
    for cell in cells:
        while cell.actor.phase != CLOSED:
            await next_change(cell)


async def next_change(cell: Cell) -> None:
    tasks = cell.tree.root.task_group
    if tasks and tasks.backlog:
        async with plain_nursery() as nursery:
            tasks.start_backlog(nursery)
    else:
        if cell.changed is None:
            cell.changed = trio.Event()
        await cell.changed.wait()


async def result_of(tree: Tree, wake: Wake) -> TaskResult[Any]:
    if wake.result is None:
        if wake.resolved is None:
            wake.resolved = trio.Event()
        await wake.resolved.wait()
    if tree.writer:  # a verb can end a wake at once, before that is written down
        await tree.writer.flush(report=False)
    result: TaskResult[Any] = wake.result
    return result


class HandleScope:
    """Marks the code in its block as a handle's own, so that a verb can tell when its wait would never end."""

    _innermost: contextvars.ContextVar["HandleScope | None"] = contextvars.ContextVar("toolnexus handle", default=None)

    def __init__(self, cell: Cell, nested: bool) -> None:
        """`nested` says that the code around this block waits for it."""
        self._cell: Cell | None = cell
        self._outer = self._innermost.get() if nested else None

    def __enter__(self) -> None:
        self._token = self._innermost.set(self)

    def __exit__(self, *_: object) -> None:
        self._cell = self._outer = None  # copies of the context may outlive the block
        self._innermost.reset(self._token)

    @classmethod
    def cells(cls) -> Iterator[Cell]:
        """The handles whose code is running here, innermost first."""
        inside = cls._innermost.get()
        while inside and inside._cell:
            yield inside._cell
            inside = inside._outer
