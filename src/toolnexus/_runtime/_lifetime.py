"""Opening a tree and leaving it again."""

import threading
from collections.abc import AsyncIterator

import trio

from .._base._tasks import plain_nursery, protected_context, start_and_wait, uninterrupted
from ._hosting import abort, open_nursery, serve, wait_until
from ._journal import Writer
from ._messages import Unload
from ._restoring import reactivate, restore
from ._runner import start_on_spawn
from ._task_group import TaskGroup
from ._tree import Tree


async def wait_until_quiet(tree: Tree) -> None:
    """Wait until no job is left. Every close proceeds through jobs, so no close is then in progress."""
    await wait_until(tree.root, lambda: not tree.jobs)


def let_ctrl_c_out(journal: Writer | None) -> None:
    """Let a `KeyboardInterrupt` propagate, even if the last write failed and would be raised in its place."""
    if journal:
        journal.reported = True


async def shut(tree: Tree) -> None:
    """Close the sockets and give up the run, once no task is left."""
    journal, tree.journal = tree.journal, None
    if tree.index:
        tree.index.close()
        tree.index = None
    try:
        if tree.pool.models.opened:
            await tree.pool.models.aclose()
    finally:
        if journal:
            await journal.aclose()


@protected_context
async def running(tree: Tree, earlier: Tree | None) -> AsyncIterator[None]:
    """Run the root's task, and under it those of the handles that lay dormant or were restored."""
    try:
        if tree.options.store:
            await restore(tree, earlier)
        else:
            reactivate(tree)
        async with plain_nursery() as nursery:
            tree.scope, tree.thread, tree.flush_asked = nursery.cancel_scope, threading.get_ident(), False
            try:
                await _start_tasks(tree, nursery)
                yield
                tree.root.send(Unload(0 if tree.journal else tree.options.shutdown_ms, bool(tree.journal), "closed"))
                await trio.lowlevel.checkpoint()
                await wait_until_quiet(tree)
            except BaseException:
                abort(tree)
                raise
            finally:
                await uninterrupted(_finish, tree)
    except KeyboardInterrupt:
        let_ctrl_c_out(tree.journal)
        raise
    finally:
        await uninterrupted(shut, tree)


async def _start_tasks(tree: Tree, nursery: trio.Nursery) -> None:
    root = tree.root
    root.tasks = root.tasks or TaskGroup()
    for cell in root.subtree()[1:]:
        if cell.actor.owner.is_host and not cell.agent.closed:
            open_nursery(cell)
            start_on_spawn(cell)
    with trio.CancelScope(shield=True):
        await start_and_wait(nursery, serve, root, name="root")


async def _finish(tree: Tree) -> None:
    await wait_until_quiet(tree)
    # From here on the verbs refuse, so that no close can begin after the last one has ended.
    tree.thread = tree.scope = None
    for cell in tree.cells.values():
        for listener in cell.listeners:
            listener._end()
        if cell.tasks:
            cell.tasks.finished.set()
