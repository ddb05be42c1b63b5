"""Running `on_close`: once for each closed handle, leaves first, whatever is being cancelled."""

from collections.abc import Sequence

import trio

from .._base._callbacks import logger
from .._base._state import Outcome
from ._handle import call_with_handle
from ._stopping import stop
from ._tree import Node


async def farewell(closed: Sequence[Node], by: Node | None = None) -> None:
    """Run `on_close` for each, in order. A cancel does not stop this; `shutdown_ms` bounds each."""
    for node in closed:
        with trio.CancelScope(shield=True):
            if node.attended and node is not by:
                await node.wait_released()  # its own task says the farewell
            elif node.parted is not None and not node.parting:
                await _on_close(node)


async def stop_for_good(node: Node, outcome: Outcome) -> None:
    """`stop`, and then the farewells that it calls for."""
    closed: list[Node] = []
    stop(node, outcome, closed)
    await farewell(closed)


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
            await call_with_handle(node, node.setup.definition.on_close, node.closed)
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
