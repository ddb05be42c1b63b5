"""Opening a tree and leaving it again."""

import contextlib
import threading
from collections.abc import AsyncIterator

import trio

from .._base._tasks import plain_nursery
from ._actor import finish_closes, open_mailbox, serve
from ._stopping import begin_close
from ._tree import Tree


async def open_tree(tree: Tree, earlier: Tree | None = None) -> None:
    """Take the tree's run in its store, and restore it."""
    from ._restoring import open_journal

    await open_journal(tree, earlier)


async def shut_tree(tree: Tree) -> None:
    """Close the sockets and give up the run, once no task is left."""
    journal, tree.journal = tree.journal, None
    with trio.CancelScope(shield=True):
        try:
            if tree.models.opened:
                await tree.models.aclose()
        finally:
            if journal:
                await journal.aclose()


@contextlib.asynccontextmanager
async def actors_running(tree: Tree, earlier: Tree | None) -> AsyncIterator[None]:
    """Run the root's actor, and under it those of the handles that lay dormant or were restored."""
    if tree.options.store:
        await open_tree(tree, earlier)
    try:
        async with plain_nursery() as nursery:
            for node in tree.root.subtree():
                node.closing = None
                if node.kind in ("root", "spawned") and not node.closed:
                    open_mailbox(node)
            if not tree.root.closed:
                nursery.start_soon(serve, tree.root, name="root")
            tree.thread = threading.get_ident()
            try:
                yield
            except BaseException:
                begin_close(tree.root, "leave", 0)
                raise
            begin_close(tree.root, "leave", 0 if tree.journal else tree.options.shutdown_ms)
    finally:
        try:
            with trio.CancelScope(shield=True):
                await finish_closes(tree.root)
        finally:
            tree.thread = None
            for node in tree.root.subtree():
                for listener in node.listeners:
                    listener._end()
            await shut_tree(tree)
