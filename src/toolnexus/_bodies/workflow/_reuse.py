"""`reuse=`: the finished steps of an earlier run, for a new run to take over."""

import attrs

from ..._journal._codec import replay_all
from ..._journal._records import Record
from ..._journal._state import AgentState, Plan, PlannedCall, RunState
from ..._runtime._tree import Cell
from ..._values._errors import ConfigError
from ..._values._results import ToolResult
from ...stores._backend import Backend

REUSED = "reused"  # the key in a result's metadata that names the run which it was taken from


class Reusable:
    """What one workflow of the earlier run has left that is worth taking over."""

    def __init__(self, run_id: str, plan: Plan, plans: dict[str, Plan], own: Plan) -> None:
        self._run_id, self._plans = run_id, plans
        self._steps = {step.key: step for step in plan.steps}
        self._left = {step.key: step for step in plan.results if self._is_worth_taking(step)}
        self.taken: set[str] = set()
        self._has_done_new_work = False
        for step in own.steps:
            self._left.pop(step.key, None)
            self._has_done_new_work |= not (step.result and REUSED in (step.result.metadata or ()))

    def __bool__(self) -> bool:
        return bool(self._left)

    def _is_worth_taking(self, step: PlannedCall) -> bool:
        """A workflow's code is in no digest. So one that was a step runs again, and takes over its own steps."""
        is_workflow = step.kind == "run" and any(child.id in self._plans for child in step.children)
        return step.has_result and not (step.result and step.result.is_error) and not is_workflow

    def place(self, key: str, recipe: str) -> int | None:
        """Where the step's result came in the earlier run, from 1, or `None` if it cannot be taken over.

        An answer was given to what the run had done by then, so it counts only while this run has done the same.
        """
        step = self._left.get(key)
        if step is None or step.recipe != recipe or (step.kind == "ask" and self._has_done_new_work):
            return None
        return (step.place or 0) + 1

    def take(self, key: str, recipe: str) -> ToolResult | None:
        is_same, step = self.place(key, recipe), self._left.pop(key, None)
        if not (is_same and step and step.result):
            self._has_done_new_work = True
            return None
        self.taken.add(key)
        return attrs.evolve(step.result, metadata={**(step.result.metadata or {}), REUSED: self._run_id})

    def under(self, key: str, own: Plan) -> "Reusable | None":
        """The same for the workflow that is this step."""
        children = step.children if (step := self._steps.get(key)) else ()
        plan = self._plans.get(children[0].id) if children else None
        return Reusable(self._run_id, plan, self._plans, own) if plan else None


async def read_plans(store: Backend, run_id: str) -> dict[str, Plan]:
    """The latest plan of each workflow in a run, by its handle's id. Raises `ConfigError` if there is none."""
    plans: dict[str, Plan] = {}

    def note(agent: AgentState, record: Record, at: float) -> None:
        if agent.plan:
            plans[agent.id] = agent.plan

    lines = await store._records(run_id)
    await replay_all(run_id, AgentState(RunState(), None, "root", "root", "root"), lines, note)
    if not plans:
        raise ConfigError(
            f"reuse names the run {run_id!r}, {'which ran no workflow' if lines else 'which is not in the store'}"
        )
    return plans


async def reusable_for(cell: Cell, plan: Plan) -> Reusable | None:
    """What this workflow can take over. If the earlier run has been deleted since, that is nothing."""
    agent, store, run_id = cell.agent, cell.tree.options.store, cell.agent.run.reuses
    if store is None or run_id is None or agent.parent is None:
        return None
    if isinstance(agent.call, PlannedCall):
        above: Reusable | None = agent.parent.plan.reusable if agent.parent.plan else None
        plan.reusable = None if above is None else above.under(agent.call.key, plan)
    elif agent.call is None:
        try:
            plans = await read_plans(store, run_id)
        except ConfigError:
            return None
        plan.reusable = Reusable(run_id, next(iter(plans.values())), plans, plan)
    found: Reusable | None = plan.reusable
    return found
