"""New handles."""

from collections.abc import Mapping
from typing import Any

from .._actor._messages import Spawn
from .._definitions._definition import AgentDef
from .._definitions._options import NO_OPTIONS
from .._definitions._settings import Settings
from .._journal._records import Claimed, Redefined, Spawned
from .._journal._state import Call, Kind, PlannedCall
from .._journal._state_parts import Content, Terms
from .._values._allowance import check_store_keeps_allowances
from .._values._budget import NO_BUDGET, Budget, tighter
from .._values._model import Message, Model
from ._events import SpawnedEvent
from ._tree import Cell


def spawn(
    parent: Cell,
    definition: AgentDef,
    kind: Kind,
    given: Mapping[str, Any] = NO_OPTIONS,
    *,
    call: Call | None = None,
    key: str | int | None = None,
    history: list[Message] | None = None,
    prompt: Content | None = None,
    terms: Terms | None = None,
    detached: str | None = None,
    can_park: bool = True,
    nonce: str = "",
) -> Cell:
    """Add an agent, idle and with no task yet. `given` are its own options. Raises `SpawnError`."""
    settings = parent.actor.settings.for_child(definition, given, can_park)
    messages = history or []
    has_system = bool(messages) and messages[0]["role"] == "system"
    if definition.soul and not has_system:
        messages = [{"role": "system", "content": definition.soul}, *messages]
    record = Spawned(definition.name, kind, messages, key=key, prompt=prompt, foreign=has_system and key is None)
    if kind == "delegated":  # its options are code too, and come again when the call is entered again
        record.call, record.detached, record.is_proxy = call.index if call else None, detached, definition.is_proxy
        record.max_result_chars = parent.options.max_tool_output_chars if detached else None
        record.defined = _stored(tighter(definition.budget, given.get("budget", NO_BUDGET)))
    else:
        record.nonce, record.defined, record.terms = nonce, _stored(definition.budget), terms
        if parent.deps is not None and not parent.agent.is_agent and parent.tree.kind != "conversation":
            record.inherits_deps = "deps" not in given  # each message of a conversation says so for itself
        if given:
            record.budget, record.has_deps = given.get("budget"), "deps" in given
    if "allowances" in given:
        check_store_keeps_allowances(parent.tree.options.store)
    child = _add(parent, record, settings, given.get("deps", parent.deps))
    if "allowances" in given:
        (child.draw_on if kind == "delegated" else child.keep_drawing_on)(given["allowances"])
    return child


def update_budget(cell: Cell, definition: AgentDef, given: Mapping[str, Any] = NO_OPTIONS) -> bool:
    """Give a continued agent the budget that the current code defines. Return whether the budget changed."""
    budget = tighter((definition.first or definition).budget, given.get("budget", NO_BUDGET))
    if changed := budget != cell.agent.budgets.defined:
        cell.record(Redefined(budget=budget))
    return changed


def spawn_map(root: Cell, budget: Budget, job: str | None) -> Cell:
    record = Spawned("map", "map", budget=_stored(budget), key=job)
    return _add(root, record, root.actor.settings.for_child(None), root.deps)


def _stored(budget: Budget) -> Budget | None:
    return None if budget is NO_BUDGET else budget


def _add(parent: Cell, record: Spawned, settings: Settings, deps: Any) -> Cell:
    parent.send(Spawn(record))
    if parent.tree.journal and parent.parent is None and parent.agent.spawned == 1:
        parent.record(Claimed(parent.tree.kind))
    agent = next(reversed(parent.agent.children.values()))
    child = parent.tree.add_cell(parent, agent, settings, deps)
    if parent.tree.listeners:
        announce(child)
    return child


def announce(cell: Cell) -> None:
    """A child that is a step by itself has no tool call."""
    agent, call, parent = cell.agent, cell.agent.call, cell.parent
    assert parent is not None
    has_call = call and call.number and not (isinstance(call, PlannedCall) and call.kind == "run")
    cell.emit(SpawnedEvent(agent.id, agent.name, parent.agent.id, parent.call_id(call) if call and has_call else None))


def check_model(cell: Cell, definition: AgentDef) -> Model | None:
    """Like `resolve_model`, but an agent with a body of its own needs none."""
    return None if definition.body else resolve_model(cell, definition)


def resolve_model(cell: Cell, definition: AgentDef) -> Model:
    """The model for an agent at or under this cell. Raises `ConfigError` if there is none."""
    options = cell.options
    return cell.tree.pool.models.resolve(
        definition.model, llm=options.llm, in_process=options.in_process, transport=options.transport
    )
