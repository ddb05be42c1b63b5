"""A runtime that exists for one call. Nobody can use its verbs during that call, so its root needs no task."""

from collections.abc import Mapping, Sequence
from typing import Any

import trio

from .._actor._messages import Close, Resume, Wake
from .._definitions._definition import AgentDef
from .._definitions._options import NO_OPTIONS, Options
from .._definitions._result import TaskResult
from .._journal._state import Outcome
from .._journal._state_parts import Content
from .._runtime._calling import Attach, call
from .._runtime._inputs import input_checks
from .._runtime._lifetime import let_ctrl_c_out, open_run, shut
from .._runtime._nesting import OuterCall, enclosing_call, nested_in
from .._runtime._reopening import reopen
from .._runtime._spawning import check_model, spawn
from .._runtime._supervisor import extend
from .._runtime._tree import Cell, Tree
from .._runtime._verbs import check_deps
from .._util._tasks import ki_protected
from .._values._budget import Budget, fields_set, tighter
from .._values._errors import ConfigError
from .._values._media import Prompt
from .._values._model import Message
from .._values._results import Answer
from ._agent_runtime import AgentRuntime


@ki_protected
async def run_once(
    registry: dict[str, AgentDef],
    name: str,
    prompt: Prompt,
    options: Mapping[str, Any],
    *,
    budget: Budget | None = None,
    history: list[Message] | None = None,
    keep_parked: bool = True,
    attach: Attach = None,
    detached: bool = False,
    outer_call: OuterCall | None = None,
) -> TaskResult[Any]:
    """Run one agent in a new runtime.

    `options` have been checked; their budget caps the root, and `budget` the agent. Inside a tool, the run counts
    against the tool's agent, unless it is `detached`.
    """
    if outer := enclosing_call():
        async with nested_in(outer, options, detached) as (options, outer_call):
            return await run_once(
                registry,
                name,
                prompt,
                options,
                budget=budget,
                history=history,
                keep_parked=keep_parked,
                attach=attach,
                outer_call=outer_call,
            )
    definition = registry[name]
    content = definition.to_content(prompt)
    if options.get("keep_closed") == 0:  # a stored run's result is that of its closed agent
        options = {**options, "keep_closed": 1}
    runtime = AgentRuntime._for_one_call(registry, Options(**options))
    tree = runtime._tree
    tree.pool.outer_call = outer_call
    await trio.lowlevel.checkpoint_if_cancelled()
    checks = input_checks(tree.options.on_input, definition, tree.run_id, tree.options.deps)
    checked = await checks.run(content) if checks else content
    try:
        if tree.options.store:
            await open_run(tree)
        cell = _recorded(tree, name, checked) if tree.root.agent.spawned else None
        start = Resume() if cell else checked if isinstance(checked, Outcome) else Wake(checked)
        # A missing model is the host's mistake, and so raises here.
        model = check_model(tree.root, definition) if cell is None or cell.actor.next_wake else None
        if cell is None:
            cell = spawn(tree.root, definition, "called", {"budget": budget} if budget else NO_OPTIONS, history=history)
            assert cell.actor.settings.setup is not None
            cell.actor.settings.setup.model = model
        elif cell.agent.plan and cell.agent.closed and definition.body:
            cell, start = reopen(tree.root, cell.agent, definition), Resume(reopen=True)
        if budget and isinstance(start, Resume):
            set_budget(cell, budget)
        if cell.lacks_deps and cell.actor.next_wake:
            check_deps(cell)
        if attach:
            attach(cell)
        result = await call(cell, start)
        if cell.agent.turn and not (keep_parked or tree.journal):
            cell.send(Close())
        return result
    except KeyboardInterrupt:
        let_ctrl_c_out(tree.journal)
        raise
    finally:
        if tree.open_work or tree.journal or tree.pool.models.opened:
            await shut(tree)
        if not (tree.options.store or tree.root.agent.open_children):
            runtime._put_away()


@ki_protected
async def resume_once(
    registry: dict[str, AgentDef],
    answers: Sequence[Answer],
    options: Mapping[str, Any],
    budget: Budget | None,
    outer_call: OuterCall | None,
    attach: Attach,
) -> TaskResult[Any]:
    """Answer requests of a stored run. `budget` binds the agents at the top of their chains; `attach` gets one."""
    runtime = AgentRuntime._for_one_call(registry, Options(**options))
    tree = runtime._tree
    tree.pool.outer_call = outer_call
    async with runtime:
        await trio.lowlevel.checkpoint_if_cancelled()  # a cancel has begun to unload it, so it would refuse the answers
        asked = (tree.root.agent.run.requests.get(getattr(answer, "id", "")) for answer in answers)
        tops = [tree.cells[asking.agent.id].top() for asking in asked if asking]
        if budget:
            for top in tops:
                set_budget(top, budget)
        if attach and tops:  # with none, the answers are refused
            attach(tops[0])
        return await runtime._resume(answers)


def set_budget(cell: Cell, budget: Budget) -> None:
    """An agent's caps can only be lowered. A plan's are replaced, since that is how one that they stopped goes on."""
    old = cell.agent.budgets.given
    met = Budget(**fields_set(old) | fields_set(budget)) if cell.agent.plan else tighter(old, budget)
    if not cell.agent.closed and met != old:
        extend(cell, met, replace=True)


def _recorded(tree: Tree, name: str, prompt: Content | Outcome) -> Cell:
    """The agent of a run that a journal holds already."""
    agent = next(iter(tree.root.agent.children.values()), None)
    if agent is None or tree.root.agent.spawned > 1 or not tree.cells[agent.id].actor.owner.is_call:
        raise ConfigError(f"run {tree.run_id!r} belongs to an AgentRuntime: open it with one, or use another run_id")
    if (agent.name, agent.transcript.first_prompt) != (name, None if isinstance(prompt, Outcome) else prompt):
        what = "another prompt" if agent.name == name else f"the agent {agent.name!r}"
        raise ConfigError(f"run {tree.run_id!r} was started with {what}: use another run_id")
    return tree.cells[agent.id]
