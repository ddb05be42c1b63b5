"""The records of a body that plans its own steps, as a workflow does. Its steps are the `calls` of its turn."""

from ..._values._results import ToolResult
from .._changes import finish, keep_receipts, turn_of
from .._state import UNKNOWN_OUTCOME, AgentState, Plan, PlannedCall, StepKind, extended
from .._state_parts import NO_ORIGIN, Origin
from . import Record

GIVEN_UP = ToolResult("cancelled: the workflow no longer waits for it", True)


def _plan_of(agent: AgentState) -> Plan:
    if agent.plan is None:
        raise LookupError(f"{agent.id} has no plan")
    return agent.plan


class Planned(Record, tag="planned"):
    """The body asks for a new step. `key` is what the step is, and `recipe` is a digest of what will do it."""

    key: str
    kind: StepKind
    name: str
    arguments: str = ""
    recipe: str = ""
    due: float | None = None

    def apply(self, agent: AgentState) -> None:
        steps = _plan_of(agent).steps
        agent.latest.numbered += 1
        step = PlannedCall(agent.latest.numbered, len(steps), f"step{agent.latest.numbered}", self.name, self.arguments)
        step.key, step.kind, step.recipe, step.due = self.key, self.kind, self.recipe, self.due
        step.held_by, step.admitted, step.ready = "body", True, False
        steps.append(step)
        if self.kind == "call":
            agent.latest.calls_made = extended(agent.latest.calls_made, [step])


class GivenUp(Record, tag="givenup"):
    """The body has cancelled a step, after waiting this many seconds for it."""

    step: int
    after: float

    def apply(self, agent: AgentState) -> None:
        step = _plan_of(agent).steps[self.step]
        finish(agent, turn_of(agent), step, GIVEN_UP)
        step.given_up_after, step.was_cut = self.after, True


class ToBeRetried(Record, tag="retry"):
    """These steps have ended the body by failing, or were cancelled by that failure. Its next run tries them again."""

    steps: list[int]

    def apply(self, agent: AgentState) -> None:
        for index in self.steps:
            _plan_of(agent).steps[index].is_to_be_retried = True


class Retried(Record, tag="retried"):
    """A step that failed, was cancelled or was cut loses its result, and starts again under the same `call_id`.

    A tool that failed is called as if for the first time. One that was cut keeps its approval, and what is known of its
    outcome. A child is kept only with `keeps_child`.
    """

    step: int
    keeps_child: bool = False

    def apply(self, agent: AgentState) -> None:
        step = _plan_of(agent).steps[self.step]
        is_unknown = bool(step.approval.asked and step.approval.asked.kind == UNKNOWN_OUTCOME and not step.started)
        if not (step.was_cut and (step.started or step.approval.gate_answer or step.approval.own_answer)):
            step.approval.gate_answer = step.approval.own_answer = None
            step.started = False
            if not is_unknown:
                step.args = step.approval.shown = step.approval.asked = None
                step.vetted = step.approval.edited = False
        step.started |= is_unknown and not step.approval.gate_answer
        step.result = step.place = step.given_up_after = None
        step.is_to_be_retried = step.was_cut = False
        if not self.keeps_child:
            step.children = ()


class ChildReopened(Record, tag="childreopened"):
    """A child that closed with its turn unfinished is open again. `Reopened` follows, for that turn.

    The child is that of the agent's `step`, if one is given, since the run may have forgotten it otherwise.
    """

    id: str
    step: int | None = None

    def apply(self, agent: AgentState) -> None:
        child = agent.children[self.id] if self.step is None else _plan_of(agent).steps[self.step].children[0]
        if not child.closed:
            raise LookupError(f"{child.id} is open")
        agent.children[child.id] = agent.run.agents[child.id] = child
        agent.open_children += 1
        child.closed, child.closing = None, False


class Received(Record, tag="received"):
    """A step takes the oldest item of the inbox."""

    def apply(self, agent: AgentState) -> None:
        _, *agent.inbox = agent.inbox


class Joined(Record, tag="joined"):
    """A message has come for the turn that is under way, and gets its next result. The item itself is `Posted`."""

    text: str
    origin: Origin | None = None

    def apply(self, agent: AgentState) -> None:
        kept = (Origin(None, "", each.has_deps, each.inherits_deps, each.allowances) for each in agent.latest.origins)
        needs = {(each.has_deps, each.inherits_deps, each.allowances): each for each in kept if each != NO_ORIGIN}
        agent.latest.origins = [self.origin or NO_ORIGIN, *needs.values()]
        agent.transcript.say({"role": "user", "content": self.text})
        if agent.parked:
            keep_receipts(agent)


class Returned(Record, tag="returned"):
    """The body has its answer."""

    text: str

    def apply(self, agent: AgentState) -> None:
        turn_of(agent).answer.text = self.text
        agent.transcript.say({"role": "assistant", "content": self.text})


class Reusing(Record, tag="reusing"):
    """The plan takes over the finished steps of this earlier run."""

    run_id: str

    def apply(self, agent: AgentState) -> None:
        agent.run.reuses = self.run_id
