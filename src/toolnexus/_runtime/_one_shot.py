"""A runtime that lives for one call. Nobody can reach its verbs meanwhile, so its root needs no actor."""

from collections.abc import Callable, Mapping
from typing import Any

import trio

from .._base._errors import ConfigError
from .._base._messages import Message
from .._turn._definition import AgentDef
from ._calling import call, check_prompt
from ._lifetime import open_tree, shut_tree
from ._options import Options
from ._result import TaskResult
from ._runtime import AgentRuntime
from ._scheduling import add_wake
from ._spawning import NO_OPTIONS, resolve_model, spawn
from ._stopping import CLOSED, farewell, retire, stop
from ._tree import Node, Tree


async def run_once(
    registry: dict[str, AgentDef],
    name: str,
    prompt: str,
    options: Mapping[str, Any],
    *,
    history: list[Message] | None = None,
    keep_parked: bool = True,
    attach: Callable[[Node], None] | None = None,
) -> TaskResult[Any]:
    """`options` have been checked. Their budget binds the agent, not the root."""
    prompt, definition = check_prompt(prompt), registry[name]
    own = NO_OPTIONS
    if "budget" in options:
        options = dict(options)
        own = {"budget": options.pop("budget")}
    if options.get("keep_closed") == 0:  # a stored run's result is that of its closed agent
        options = {**options, "keep_closed": 1}
    tree = AgentRuntime._for_one_call(registry, Options(**options))
    await trio.lowlevel.checkpoint_if_cancelled()
    if tree.options.store:
        await open_tree(tree)
    try:
        node = _recorded(tree, name, prompt) if tree.root.spawned else None
        if node is None or node.held or node.waiting:
            resolve_model(tree.root, definition)  # a missing model is the host's mistake, and so raises
        if node is None:
            node = spawn(tree.root, definition, "called", own, history=history)
            add_wake(node, prompt)
        node.resumable = True
        if attach:
            attach(node)
        if node.held or node.waiting:
            result = await call(node)
        else:
            recorded = node.last_result()
            assert recorded is not None
            result = recorded
        if node.turn and not (keep_parked or tree.journal):
            closed: list[Node] = []
            stop(node, CLOSED, closed)
            await farewell(closed)
        return result
    finally:
        if tree.journal or tree.models.opened:
            await shut_tree(tree)
        if not (tree.options.store or tree.root.open_children):
            retire(tree.root, [], "closed")


def _recorded(tree: Tree, name: str, prompt: str) -> Node:
    """The agent of a run that a journal holds already."""
    node = next(iter(tree.root.children.values()), None)
    if node is None or tree.root.spawned > 1 or node.kind != "called":
        raise ConfigError(f"run {tree.run_id!r} belongs to an AgentRuntime: open it with one, or use another run_id")
    if (node.name, node.prompt) != (name, prompt):
        what = "another prompt" if node.name == name else f"the agent {node.name!r}"
        raise ConfigError(f"run {tree.run_id!r} was started with {what}: use another run_id")
    return node
