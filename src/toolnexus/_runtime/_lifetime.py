"""Opening a tree and leaving it again. `Agent.run`, an `AgentRuntime` and a conversation all take these steps:

1. `plant` makes the tree: empty, or over the state that a conversation has kept in memory or read from a snapshot.
2. `open_run` takes the run's lock, applies the records that the state lacks, and gives each handle its code again.
3. `shut` waits for the last job, writes what is left, and gives up the lock.

Only an `AgentRuntime` has tasks of its own in between, which is what `running` adds.
"""

import threading
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import trio

from .._actor._messages import Unload
from .._definitions._definition import AgentDef
from .._definitions._options import Options
from .._journal._old_formats import kind_of
from .._journal._state import AgentState, RunKind
from .._util._tasks import ki_protected, plain_nursery, protected_context, start_and_wait, uninterrupted
from .._values._allowance import from_stored
from ._restoring import catch_up, reactivate, revive_all
from ._runner import EFFECTS, start_on_spawn
from ._scheduling import abort, open_nursery, serve, wait_until
from ._task_group import TaskGroup
from ._tree import ModelPool, Tree
from ._writer import Writer

if TYPE_CHECKING:
    from ..stores._backend import Appendable


class Taken(NamedTuple):
    """A run whose lock the caller has taken, and the records that the tree's state lacks."""

    journal: "Appendable"
    records: Sequence[bytes]

    async def pages(self) -> AsyncGenerator[Sequence[bytes], None]:
        yield self.records


def plant(
    runtime: object,
    registry: dict[str, AgentDef],
    options: Options,
    kind: RunKind,
    run_id: str,
    pool: ModelPool,
    state: AgentState | None = None,
) -> Tree:
    return Tree(runtime, registry, options, EFFECTS, kind, run_id, pool, state)


@ki_protected
async def open_run(
    tree: Tree, taken: Taken | None = None, *, earlier: Tree | None = None, adapts: bool = False
) -> None:
    """Bring a newly planted tree up to date. `shut` must follow, also if this raises.

    `earlier` is this runtime's last tree, which knows what no journal holds. A tree that `adapts` behaves like the
    `AgentRuntime` that made the run, if one did.
    """
    root, store = tree.root.agent, tree.options.store
    if store:
        if taken is None:
            await trio.lowlevel.checkpoint_if_cancelled()
        journal = taken.journal if taken else await store.open(tree.run_id)
        writer = write_to(tree, journal)
        await catch_up(tree, (taken or writer).pages())
        if adapts and kind_of(root) == "runtime":
            tree.kind = "runtime"
        root.run.changed = {}
        if journal.keeps_entries:
            root.run.receipts = None
            if tree.kind != "conversation":
                writer.mark_while_unfinished(root)
    if root.spawned or tree.kind != "call":  # a new call has nothing to restore
        await revive_all(tree, earlier)
    if tree.kind != "conversation":  # where each message has its own
        given = tree.options.allowances
        tree.root.keep_drawing_on(from_stored(root.budgets.allowances) if given is None else given)


def write_to(tree: Tree, journal: "Appendable") -> Writer:
    """Let the tree's records go to this journal, until `shut`. That is all that a tree needs which is up to date."""
    tree.journal = tree.writer = writer = Writer(tree.root.agent.run, journal)
    return writer


async def wait_until_quiet(tree: Tree) -> None:
    """Wait until no turn or callback is left. Every close proceeds through those, so no close is then in progress."""
    await wait_until(tree.root, lambda: not tree.open_work)


def let_ctrl_c_out(journal: Writer | None) -> None:
    """Let a `KeyboardInterrupt` propagate, even if the last write failed and would be raised in its place."""
    if journal:
        journal.reported = True


@ki_protected
async def shut(tree: Tree) -> None:
    """Wait for the last job, close the sockets and give up the run, even if cancelled."""
    if tree.open_work or _has_sockets(tree) or (tree.journal and not tree.journal.closes_at_once):
        await uninterrupted(_shut, tree)
    else:  # nothing waits, so this needs no task
        await _shut(tree)


async def _shut(tree: Tree) -> None:
    journal = tree.journal
    try:
        if tree.open_work:
            await wait_until_quiet(tree)
        tree.journal = None
        if tree.index:
            tree.index.close()
            tree.index = None
        if _has_sockets(tree):
            await tree.pool.models.aclose()
    finally:
        if journal:
            await journal.aclose()


def _has_sockets(tree: Tree) -> bool:
    """Those of a conversation belong to all conversations with its agent."""
    return tree.kind != "conversation" and bool(tree.pool.models.opened)


@protected_context
async def running(tree: Tree, earlier: Tree | None) -> AsyncIterator[None]:
    """Run the root's task, and under it those of the handles that lay dormant or were restored."""
    try:
        if tree.options.store:
            await open_run(tree, earlier=earlier, adapts=True)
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
        await shut(tree)


async def _start_tasks(tree: Tree, nursery: trio.Nursery) -> None:
    root = tree.root
    root.task_group = root.task_group or TaskGroup()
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
        if cell.task_group:
            cell.task_group.finished.set()
