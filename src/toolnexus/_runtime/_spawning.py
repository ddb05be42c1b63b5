"""New handles, and what each inherits."""

from collections.abc import Mapping
from typing import Any

from .._base._budget import NO_BUDGET, Budget, tighter
from .._base._errors import SpawnError
from .._base._messages import Message, Model
from .._base._records import Extended, Spawned
from .._base._state import Call, Kind
from .._turn._definition import NO_HOOKS, AgentDef
from .._turn._seat import Setup
from ._clock import WallClock
from ._events import SpawnedEvent
from ._ledger import TokenPool, cap, too_deep
from ._options import NO_OPTIONS, for_subtree
from ._tree import Node


def spawn(
    parent: Node,
    definition: AgentDef,
    kind: Kind,
    given: Mapping[str, Any] = NO_OPTIONS,
    *,
    call: Call | None = None,
    key: int | None = None,
    history: list[Message] | None = None,
    prompt: str | None = None,
    can_park: bool = True,
) -> Node:
    """Add an agent, idle and with no task yet. `given` are its own options. Raises `SpawnError`."""
    if given:
        for_subtree(parent.options, given)  # refuse them before anything is recorded
    if (depth := too_deep(parent)) is not None:
        raise SpawnError(f"{parent.id} may not spawn: maxDepth allows {depth} levels of agents", limit="maxDepth")
    messages = history or []
    if definition.soul and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": definition.soul}, *messages]
    budget = tighter(definition.budget, given.get("budget", NO_BUDGET))
    has_deps = "deps" in given and kind != "delegated"  # a delegation brings its own again
    index = call.index if call else None
    child = _add(parent, Spawned(definition.name, kind, messages, _stored(budget), index, key, has_deps, prompt))
    bind(child, definition, given, can_park)
    return child


def spawn_map(root: Node, budget: Budget, job: str | None) -> Node:
    child = _add(root, Spawned("map", "map", budget=_stored(budget), key=job))
    bind(child, None)
    return child


def _stored(budget: Budget) -> Budget | None:
    return None if budget is NO_BUDGET else budget


def _add(parent: Node, record: Spawned) -> Node:
    if parent.closing or parent.closed:
        raise SpawnError(f"{parent.id} is closed, and takes no new children")
    if parent.budget.max_children is not None and parent.spawned >= (most := cap(parent, "max_children")):
        raise SpawnError(f"{parent.id} may not spawn: maxChildren allows {most}", limit="maxChildren")
    parent.record(record)
    child = next(reversed(parent.children.values()))
    attach_caps(child)
    if parent.run.listeners:
        child.emit(SpawnedEvent(child.id, child.name, parent.id, parent.call_id(child.call) if child.call else None))
    return child


def attach_caps(node: Node) -> None:
    """Put the node under its ancestors' caps and its own."""
    parent, budget = node.parent, node.budget
    inherited = (parent.token_caps, parent.call_caps, parent.clocks) if parent else ((), (), ())
    node.token_caps, node.call_caps, node.clocks = inherited
    if budget.max_tokens is not None:
        node.token_caps += (TokenPool(node),)
    if budget.max_tool_calls is not None:
        node.call_caps += (node,)
    if budget.max_wall_ms is not None:
        node.clocks += (WallClock(node),)


def replace_budget(node: Node, budget: Budget) -> None:
    """For work that is carried on under another budget. No turn in the subtree may be under way."""
    node.record(Extended(budget, replace=True))
    node.declined, node.stopped_by = frozenset(), None
    for below in node.subtree():
        attach_caps(below)


def bind(node: Node, definition: AgentDef | None, given: Mapping[str, Any] = NO_OPTIONS, can_park: bool = True) -> None:
    """Give a node its code: what it inherits, then the options given for it, then its own definition."""
    parent = node.parent
    if parent is None:
        options = node.options = node.run.options
        node.guardrails, node.deps = options.guardrails, options.deps
        return
    node.last_setup = None  # in case it is bound again
    options = node.options = for_subtree(parent.options, given) if given else parent.options
    node.deps = given.get("deps", parent.deps)
    node.guardrails = parent.guardrails + given.get("guardrails", ())
    if definition is None:
        return
    node.guardrails += definition.guardrails
    node.answerer = definition.wait_for or parent.answerer
    if (last := parent.last_setup) and last.definition is definition and last.can_park == can_park and not given:
        node.setup = last
        return
    node.setup = Setup(
        definition,
        definition.hooks or options.hooks or NO_HOOKS,
        node.guardrails,
        node.answerer or options.wait_for,
        definition.on_metric or options.on_metric,
        can_park,
        options.max_tool_output_chars,
        options.shutdown_ms,
    )
    if not given:
        parent.last_setup = node.setup


def resolve_model(node: Node, definition: AgentDef) -> Model:
    """The model for an agent at or under this node. Raises `ConfigError` if there is none."""
    options = node.options
    return node.run.models.resolve(
        definition.model, llm=options.llm, in_process=options.in_process, transport=options.transport
    )
