"""Restores unfinished work: from a journal, or from a runtime that was left with parked turns.

Either way each open handle gets a new actor over its recorded state, and that actor is sent `Recover`.
"""

import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Sequence

import trio

from .._actor._machine import Actor
from .._actor._messages import Recover
from .._definitions._definition import AgentDef
from .._journal._old_formats import kind_of
from .._journal._records import Closed
from .._journal._state import AgentState, Call, RunState
from .._turn._approval import refusal
from .._values._allowance import from_stored
from .._values._errors import ConfigError, StoreError
from ._spawning import update_budget
from ._spending import charge_lost_calls
from ._supervisor import attach_limits
from ._tree import Cell, Tree

STEPS_PER_PASS = 500  # records or handles, after which other tasks get to run


class IsConversation(ConfigError):
    """A call on an agent has opened a conversation, which has rules of its own."""


async def catch_up(tree: Tree, pages: AsyncGenerator[Sequence[bytes], None]) -> None:
    """Apply any number of records to the tree's state. Of the closed items of its maps, the last `keep_closed` stay."""
    from .._journal._codec import replay

    root, keep = tree.root.agent, tree.options.keep_closed
    lines: deque[bytes] = deque()
    closed: deque[AgentState] = deque()
    agents = root.run.agents = _Agents(root.run.agents)
    replaying = replay(tree.run_id, root, iter(lines.popleft, None))
    async with contextlib.aclosing(pages):
        async for page in pages:
            lines += page
            while lines:
                _, agent, record = next(replaying)
                if type(record) is Closed and agent.parent and agent.parent.kind == "map" and not agent.open_children:
                    closed += () if agent.is_failed_item else (agent,)
                    if len(closed) > keep:
                        tree.note_forgotten(item := closed.popleft())
                        agents.forget(item)
                if lines and not len(lines) % STEPS_PER_PASS:
                    await trio.lowlevel.checkpoint()
            if tree.kind == "call" and kind_of(root) == "conversation":
                raise IsConversation(f"run {tree.run_id!r} is a conversation: use open_conversations or another run_id")
    root.run.agents = dict(agents)


class _Agents(dict[str, AgentState]):
    """The handles of a run by id, while it is replayed. A late record for a forgotten one goes to a stand-in."""

    def forget(self, item: AgentState) -> None:
        assert item.parent is not None
        for agent in item.subtree():
            del self[agent.id]
        del item.parent.children[item.id]

    def __missing__(self, id: str) -> AgentState:
        parent = self.get("/".join(id.split("/")[:2]))
        if parent is None or parent.kind != "map" or len(parent.children) == parent.spawned:
            raise KeyError(id)
        return AgentState(RunState(), parent, id, "", "called", closed="closed")


async def revive_all(tree: Tree, earlier: Tree | None) -> None:
    """Give each handle of a replayed tree its cell, its code and its actor.

    A call under way whose tool or team member is gone raises. In a conversation, which must outlive any deploy, it will
    get an error result.
    """
    needs_tools = tree.kind != "conversation"
    agents = list(tree.root.agent.subtree())[1:]
    for count, agent in enumerate(agents, 1):
        _revive(tree, agent, earlier.cells.get(agent.id) if earlier else None, needs_tools)
        if not count % STEPS_PER_PASS:
            await trio.lowlevel.checkpoint()

    # Children are forgotten before their parents, and of the root's children the oldest first.
    deeper = [agent for agent in reversed(agents) if agent.closed and agent.parent is not tree.root.agent]
    for agent in [*deeper, *(agent for agent in tree.root.agent.children.values() if agent.closed)]:
        tree.remember(tree.cells[agent.id])
    for cell in tree.cells.values():
        if cell.definition and not (cell.agent.closed or cell.agent.call):  # a tool call does this as it enters again
            update_budget(cell, cell.definition)
    charge_lost_calls(tree)
    attach_limits(tree.root)
    reactivate(tree)


def reactivate(tree: Tree) -> None:
    mail = []
    for cell in reversed(tree.root.subtree()):  # children first: a parent looks at what they can do
        old = cell.actor
        cell.actor, cell.task_group = Actor(cell.agent, old.owner, old.settings), None
        if not cell.agent.closed:
            mail.append((cell, Recover(old.waiting)))
    tree.loading = True  # no turn starts before somebody asks for it
    try:
        tree.deliver(list(mail))
    finally:
        tree.loading = False


def _revive(tree: Tree, agent: AgentState, earlier: Cell | None, needs_tools: bool) -> None:
    """Give a handle its code again."""
    assert agent.parent is not None
    parent = tree.cells[agent.parent.id]
    definition = (earlier and earlier.definition) or (
        _definition(agent, parent, needs_tools) if agent.is_agent else None
    )
    known = earlier if earlier and agent.spawn.has_deps and not earlier.lacks_deps else None
    cell = tree.add_cell(parent, agent, parent.actor.settings.for_child(definition), (known or parent).deps)
    if agent.closed:
        return
    if agent.budgets.allowances:
        cell.draw_on(from_stored(agent.budgets.allowances))
    agent.transcript.call_ids = None  # another replica may have added calls
    cell.lacks_deps = (
        parent.lacks_deps or (agent.spawn.has_deps and not known) or (agent.spawn.inherits_deps and cell.deps is None)
    )
    cell.context = earlier.context if earlier else None
    for call in agent.turn.calls if agent.turn and definition and needs_tools and not agent.plan else ():
        can_do_without = call.result or call.request or refusal(call)  # a no needs no tool
        if (
            call.vetted
            and not can_do_without
            and definition
            and call.name not in definition.as_agent(call.agent, agent.speaker).tools
        ):
            raise missing_tool(cell, call)


def missing_tool(cell: Cell, call: Call) -> StoreError:
    needs = f"an open call to the tool {call.name!r}, which the agent {call.agent or cell.agent.name!r} no longer has"
    return _missing(cell.tree, cell.agent, needs)


def _definition(agent: AgentState, parent: Cell, needs_team: bool) -> AgentDef | None:
    """`None` where only entering the caller's tool again can tell, or where a closed agent is gone."""
    definition: AgentDef | None
    if agent.call is None:
        definition = parent.tree.registry.get(agent.name)
    elif (caller := parent.definition_of(agent.call.agent)) is None:
        return None
    elif (tool := caller.tools.get(agent.call.name)) and tool._team:
        definition = tool._team.get(agent.name)
    else:
        return getattr(tool, "_definition", None)
    if definition is None and not agent.closed and (needs_team or not agent.call):
        where = "team" if agent.call else "registry"
        raise _missing(parent.tree, agent, f"the agent {agent.name!r}, which is not in the {where}")
    return definition


def _missing(tree: Tree, agent: AgentState, what: str) -> StoreError:
    return StoreError(f"{agent.id} in run {tree.run_id!r} needs {what}. Put it back; the run is unchanged")
