"""What a handle did and when, gathered from its records for a view. The state itself keeps only what a resume needs."""

import json
from decimal import Decimal
from typing import Any

import attrs

from .._journal import _records as records
from .._journal._records import _plans as plan_records
from .._journal._state import AgentState, Call, PlannedCall, StepKind
from .._values._results import Answer, ToolResult


@attrs.frozen
class Span:
    """A period of work: a tool call, a workflow's wait, or a turn if `tool` is `None`.

    Parking ends a span, and resuming starts another.

    For a turn, `status` is the status of its result. For a tool call, it is "done", "error", "pending" or "unknown".
    `status` and `end` are `None` if the work is still in progress, or was when its process died.

    For a turn, the fields that end in `_before` are what the handle's subtree had spent when the span began, estimates
    included. `resumed` says that it goes on with a turn that had parked.
    """

    start: float
    tool: str | None = None
    end: float | None = None
    status: str | None = None
    tokens_before: int = attrs.field(default=0, kw_only=True, eq=False)
    cost_usd_before: Decimal | None = attrs.field(default=None, kw_only=True, eq=False)
    tool_calls_before: int = attrs.field(default=0, kw_only=True, eq=False)
    resumed: bool = attrs.field(default=False, kw_only=True, eq=False)


@attrs.frozen(kw_only=True)
class StoredCall:
    """A tool call: its `ctx.call_id`, the answers that its requests got, and its result once it has one.

    A deferred call has its real result here, where the transcript only says that the call waits.
    """

    call_id: str
    answers: tuple[Answer, ...]
    result: ToolResult | None


@attrs.frozen(kw_only=True)
class StoredStep(StoredCall):
    """A step of a workflow. `name` is its agent's or tool's, or else its kind, and `args` are its input.

    `id` is the one that its events have. It came after the first `after` messages of the handle's `history`. `child` is
    the id of the handle that it ran, and `due` is when its sleep or its timeout ends. `end` is when it got its result.
    """

    id: str
    kind: StepKind
    name: str
    args: dict[str, Any]
    after: int
    child: str | None
    due: float | None
    start: float
    end: float | None


@attrs.define
class _Step:
    call: PlannedCall
    after: int
    start: float
    end: float | None = None


class Timeline:
    """One handle's spans, and its tool calls and steps with their answers."""

    def __init__(self) -> None:
        self.created = 0.0
        self.spans: list[Span] = []
        self.background = False  # the state forgets this when a task is deferred
        self._open: dict[int | None, int] = {}  # places in `spans`, by the call's index, and `None` for the turn
        self.calls: list[Call] = []
        self._steps: dict[str, _Step] = {}  # of all its turns, by id
        self.answers: dict[str, list[Answer]] = {}  # by the call's id
        self._asked_by: dict[str, str] = {}  # the call's id, by the request's

    def note(self, at: float, agent: AgentState, record: records.Record) -> None:
        if self._steps or agent.plan:
            self._note_step(at, agent, record)
        match record:
            case records.Began() | records.Resumed() | records.Reopened():
                self._start(None, _turn_span(at, agent, resumed=isinstance(record, records.Resumed)))
            case records.Replied() if agent.turn and record.message.get("tool_calls"):
                self.calls += agent.turn.calls
            case records.Answered(answer=answer) if answer.id in self._asked_by:
                self.answers.setdefault(self._asked_by[answer.id], []).append(answer)
            case records.Started(call=call) if agent.turn:
                self._start(call, Span(at, agent.turn.calls[call].name))
            case records.Asked(call=call) if agent.turn:
                self._asked_by[record.request.id] = agent.turn.calls[call].id
                self._end(call, at, "pending")
            case records.Finished(call=call, result=result):
                self._end(call, at, "unknown" if result == records.UNKNOWN else "error" if result.is_error else "done")
            case records.Parked():
                for key in list(self._open):
                    self._end(key, at, "pending")
            case records.Ended(outcome=outcome):
                for key in list(self._open):
                    self._end(key, at, outcome.status if key is None else "unknown")

    def _note_step(self, at: float, agent: AgentState, record: records.Record) -> None:
        steps, said = agent.plan.steps if agent.plan else [], len(agent.transcript.history or ())
        match record:
            case plan_records.Planned() | plan_records.Retried():
                call = steps[record.step if isinstance(record, plan_records.Retried) else -1]
                self._steps[call.id] = self._steps.get(call.id) or _Step(call, said, at)
                self._steps[call.id].end = None
                if call.kind in ("ask", "receive", "sleep"):
                    self._start(call.index, Span(at, call.name))
            case records.Finished(call=index) | plan_records.GivenUp(step=index) if steps:
                self._steps[steps[index].id].end = at
                if isinstance(record, plan_records.GivenUp):
                    self._end(index, at, "error")
            case records.Ended():
                for step in self._steps.values():
                    step.end = at if step.end is None else step.end
        while self._steps and next(reversed(self._steps.values())).after > said:  # its message was rewound
            self._steps.popitem()

    def stored_calls(self, run_id: str, agent: AgentState) -> dict[str, StoredCall]:
        """By id, with a `StoredStep` for each step."""

        def common(call: Call) -> dict[str, Any]:
            answers = tuple(self.answers.get(call.id, ()))
            return {"call_id": call.unique_id(run_id, agent), "answers": answers, "result": call.result}

        found = {call.id: StoredCall(**common(call)) for call in self.calls}
        for id, step in self._steps.items():
            call = step.call
            found[id] = StoredStep(
                id=id,
                kind=call.kind,
                name=call.name,
                args=json.loads(call.arguments) if call.args is None else call.args,
                after=step.after,
                child=call.children[0].id if call.children else None,
                due=call.due,
                start=step.start,
                end=step.end,
                **common(call),
            )
        return found

    def _start(self, key: int | None, span: Span) -> None:
        if key not in self._open:
            self._open[key] = len(self.spans)
            self.spans.append(span)

    def _end(self, key: int | None, at: float, status: str) -> None:
        if (place := self._open.pop(key, None)) is not None:
            self.spans[place] = attrs.evolve(self.spans[place], end=at, status=status)


def _turn_span(at: float, agent: AgentState, *, resumed: bool) -> Span:
    return Span(
        at,
        tokens_before=agent.spend.total_tokens + agent.spend.estimated_tokens,
        cost_usd_before=None if agent.spend.cost_usd is None else agent.spend.cost_usd + agent.spend.estimated_usd,
        tool_calls_before=agent.spend.tool_calls,
        resumed=resumed,
    )
