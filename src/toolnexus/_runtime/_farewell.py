"""Running `on_close`: once for each closed handle, leaves first, whatever is being cancelled."""

from collections.abc import Sequence
from typing import Any

import trio

from .._base._callbacks import invoke, logger
from ._handle import handle_of
from ._tree import Job, Node, current_job


async def farewell(closed: Sequence[Node], by: Node | None = None) -> None:
    """Run `on_close` for each, in order. A cancel does not stop this; `shutdown_ms` bounds each."""
    for node in closed:
        with trio.CancelScope(shield=True):
            if node.attended and node is not by:
                await node.wait_released()  # its own task says the farewell
            elif node.parted is not None and not node.parting:
                await _on_close(node)


async def _on_close(node: Node) -> None:
    tree = node.run
    assert node.setup and node.parted is not None
    node.parting = True
    try:
        if tree.journal:
            await tree.journal.flush(report=False)  # so that no restart runs it again
            if tree.journal.failed:
                return
        with trio.move_on_after(tree.options.shutdown_ms / 1000) as scope:
            await call_as(node, node.setup.definition.on_close, node.closed)
        if scope.cancelled_caught:
            logger.warning("on_close of %s took longer than shutdown_ms, and was cancelled", node.id)
    except Exception:
        logger.exception("on_close of %s raised", node.id)
    finally:
        node.parted.set()
        node.parted = None
        tree.forget_closed()


async def see_off(top: Node) -> None:
    """Return once the closed handles of the subtree have had their `on_close`, whichever task was to run it."""
    for node in reversed([node for node in top.subtree() if node.parted is not None]):
        await node.wait_released()
        await farewell([node])
        if node.parted is not None:
            await node.parted.wait()


async def call_as(node: Node, callback: Any, *args: Any) -> None:
    """Call a handle's `on_spawn` or `on_close`, so that the verbs know that they are used from inside it."""
    job = Job(node)
    job.playing, job.outer = True, current_job.get() if node.kind != "spawned" else None
    token = current_job.set(job)
    try:
        await invoke(callback, handle_of(node), *args)
    finally:
        job.playing = False
        current_job.reset(token)
