"""Opening a run's journal, and giving the tree that it holds its code again."""

import trio

from .._base._errors import StoreError
from .._turn._definition import AgentDef
from ..stores._codec import replay
from ._farewell import farewell
from ._journal import Writer
from ._spawning import attach_caps, bind
from ._states import restore_state
from ._stopping import remember, retire, stop
from ._tree import Job, Node, Tree


async def open_journal(tree: Tree, earlier: Tree | None = None) -> None:
    """Take the run and restore it. `earlier` is this runtime's last tree, which knows what no journal holds."""
    assert tree.options.store is not None
    journal = await tree.options.store.open(tree.run_id)
    try:
        for _ in replay(tree.run_id, tree.root, await journal.read()):
            pass
        nodes = list(tree.root.subtree())
        for node in nodes:
            _revive(node, earlier.agents.get(node.id) if earlier else None)
    except BaseException:
        with trio.CancelScope(shield=True):
            await journal.aclose()
        raise

    tree.journal = tree.writer = Writer(tree, journal)
    for node in reversed(nodes):  # children before their parents, and of the root's children the oldest first
        if node.closed and node.parent and node.parent.parent:
            remember(node)
    for node in nodes:
        if node.closed and node.parent is tree.root:
            remember(node)
    closed: list[Node] = []
    for node in nodes:
        if node.turn and node.turn.stop:  # the process died between an interrupt and the end of the turn
            waiting, wakes, node.waiting, node.wakes = node.waiting, node.wakes, (), ()
            stop(node, node.turn.stop, closed)
            node.waiting, node.wakes = waiting, wakes
        elif node.kind in ("called", "delegated") and node.outcome and not (node.turn or node.wakes):
            retire(node, closed)  # it died between dropping this agent's one wake and closing it
        if node.kind == "map" and not (node.resumable or node.open_children):  # left with nothing to carry on
            retire(node, closed, "closed")
    await farewell(closed)


def _revive(node: Node, earlier: Node | None) -> None:
    restore_state(node)
    attach_caps(node)
    if node.kind in ("root", "map"):
        node.resumable = node.key is not None
        return bind(node, None)

    assert node.parent is not None
    definition = earlier.setup.definition if earlier and earlier.setup else _definition(node, node.parent)
    bind(node, definition, {"deps": earlier.deps} if earlier and node.has_deps and not earlier.lacks_deps else {})
    if node.closed:
        return
    node.lacks_deps = node.parent.lacks_deps or (node.has_deps and (earlier is None or earlier.lacks_deps))
    node.resumable = node.parent.resumable
    node.context = earlier.context if earlier else None
    node.waiting = [Job(node) for _ in node.wakes]
    if node.turn and not node.turn.parked:
        node.held = Job(node, node.context)
    for call in node.turn.calls if node.turn and definition else ():
        if call.vetted and call.result is None and definition and call.name not in definition.tools:
            raise _missing(node, f"an open call to the tool {call.name!r}, which the agent {node.name!r} no longer has")


def _definition(node: Node, parent: Node) -> AgentDef | None:
    """`None` where only entering the caller's tool again can tell, or where a closed agent is gone."""
    definition: AgentDef | None
    if node.call is None:
        definition = node.run.registry.get(node.name)
    elif parent.setup is None:
        return None
    elif node.call.name == "task" and parent.setup.definition.team:
        definition = parent.setup.definition.team.get(node.name)
    else:
        return getattr(parent.setup.definition.tools.get(node.call.name), "_definition", None)
    if definition is None and not node.closed:
        raise _missing(node, f"the agent {node.name!r}, which is not in the {'team' if node.call else 'registry'}")
    return definition


def _missing(node: Node, what: str) -> StoreError:
    return StoreError(f"{node.id} in run {node.run.run_id!r} needs {what}. Put it back; the run is unchanged")
