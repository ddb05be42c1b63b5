"""A runtime that lives for one call. Nobody can reach its verbs meanwhile, so its root needs no actor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import trio

from .._base._budget import Budget, tighter
from .._base._errors import ConfigError
from .._base._messages import Message
from .._base._results import Answer
from .._turn._definition import AgentDef
from ._calling import call, check_prompt
from ._farewell import stop_for_good
from ._lifetime import open_tree, shut_tree
from ._options import NO_OPTIONS, Options
from ._result import TaskResult
from ._runtime import AgentRuntime
from ._scheduling import add_wake
from ._spawning import replace_budget, resolve_model, spawn
from ._stopping import CLOSED, retire
from ._tree import Node, Tree


async def run_once(
    registry: dict[str, AgentDef],
    name: str,
    prompt: str,
    options: Mapping[str, Any],
    *,
    budget: Budget | None = None,
    history: list[Message] | None = None,
    keep_parked: bool = True,
    attach: Callable[[Node], None] | None = None,
) -> TaskResult[Any]:
    """`options` have been checked. A budget among them binds the root; `budget` binds the agent."""
    prompt, definition = check_prompt(prompt), registry[name]
    own = {"budget": budget} if budget else NO_OPTIONS
    if options.get("keep_closed") == 0:  # a stored run's result is that of its closed agent
        options = {**options, "keep_closed": 1}
    tree = AgentRuntime._for_one_call(registry, Options(**options))
    await trio.lowlevel.checkpoint_if_cancelled()
    if tree.options.store:
        await open_tree(tree)
    try:
        node = _recorded(tree, name, prompt) if tree.root.spawned else None
        if node is None or node.next_up:
            resolve_model(tree.root, definition)  # a missing model is the host's mistake, and so raises
        if node is None:
            node = spawn(tree.root, definition, "called", own, history=history)
            add_wake(node, prompt)
        elif budget:
            _tighten(node, budget)
        node.resumable = True
        if attach:
            attach(node)
        if node.next_up:
            result = await call(node)
        else:
            recorded = node.last_result()
            assert recorded is not None
            result = recorded
        if node.turn and not (keep_parked or tree.journal):
            await stop_for_good(node, CLOSED)
        return result
    finally:
        if tree.journal or tree.models.opened:
            await shut_tree(tree)
        if not (tree.options.store or tree.root.open_children):
            retire(tree.root, [], "closed")


async def resume_once(
    registry: dict[str, AgentDef], answers: Sequence[Answer], options: Mapping[str, Any], budget: Budget | None
) -> TaskResult[Any]:
    """Answer requests of a stored run. `budget` binds the agents at the top of their chains."""
    runtime = AgentRuntime._for_one_call(registry, Options(**options)).runtime
    async with runtime:
        for answer in answers:
            if budget and (asked := runtime._tree.requests.get(getattr(answer, "id", ""))):
                _tighten(asked[0].top(), budget)
        return await runtime._resume(answers)


def _tighten(node: Node, budget: Budget) -> None:
    if not node.closed and (met := tighter(node.budget, budget)) != node.budget:
        replace_budget(node, met)


def _recorded(tree: Tree, name: str, prompt: str) -> Node:
    """The agent of a run that a journal holds already."""
    node = next(iter(tree.root.children.values()), None)
    if node is None or tree.root.spawned > 1 or node.kind != "called":
        raise ConfigError(f"run {tree.run_id!r} belongs to an AgentRuntime: open it with one, or use another run_id")
    if (node.name, node.prompt) != (name, prompt):
        what = "another prompt" if node.name == name else f"the agent {node.name!r}"
        raise ConfigError(f"run {tree.run_id!r} was started with {what}: use another run_id")
    return node
