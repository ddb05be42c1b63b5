"""The kinds of step, and how each gets to its result. Each can be entered again, after an answer or a restart."""

import contextvars
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import attrs
import msgspec
import trio

from ..._actor import _messages as m
from ..._definitions._definition import AgentDef
from ..._journal._records import Admitted, Answered, Finished
from ..._journal._records._plans import Planned, Received, Retried
from ..._journal._state import MAIL, TIMER, UNKNOWN_OUTCOME, Outcome, Plan, PlannedCall, StepKind
from ..._journal._state_parts import Content, Mutable
from ..._runtime._delegation import resume_child
from ..._runtime._inputs import check_delegated
from ..._runtime._reopening import can_go_on, reopen, stopped_from_above
from ..._runtime._scheduling import run_as_caller, start_in_caller
from ..._runtime._spawning import spawn
from ..._runtime._tree import Cell
from ..._runtime._turn_context import CellContext
from ..._turn import _approval
from ..._turn._arguments import shown
from ..._turn._calls import run_call
from ..._turn._context import NO_SPAN, ms_since, report, span
from ..._util._tasks import ki_protected
from ..._values._budget import Budget
from ..._values._errors import SpawnError
from ..._values._inbox import InboxItem
from ..._values._json import to_storable
from ..._values._results import Answer, Request, ToolResult
from ...tools import Tool
from ._places import Place
from ._reuse import Reusable

T = TypeVar("T")

Enter = Callable[["Work", PlannedCall], Awaitable[None]]  # takes a step to its result, or until it has to wait

EXPIRED = "expired"
NO_MAIL = ToolResult("it runs under a call that cannot wait for a message: give it a timeout", True)


class Step(Mutable):
    """A step as the function asks for it. `arguments` is its input, as JSON."""

    kind: StepKind
    name: str
    arguments: str
    digest: str  # of these three and its branch
    place: Place | None
    context: contextvars.Context
    enter: Enter
    recipe: str = ""
    due: float | None = None
    key: str = ""


@ki_protected
class Work:
    """The steps that are under way in one run of the function, and what they share."""

    under_way = 0  # steps with a task
    waiting = 0  # of those, the ones that would let the workflow park
    sleeping = 0  # and the ones that only wait, but would not
    moves = 0
    limit: Outcome | None = None  # of a cap that has stopped a step. The turn ends when the others have

    def __init__(self, cell: Cell, context: CellContext, plan: Plan, reusable: Reusable | None) -> None:
        self.cell, self.context, self.plan, self.name = cell, context, plan, cell.agent.name
        self.recorded = len(plan.steps)
        self._reusable = reusable
        self._wakes: dict[PlannedCall, trio.Event] = {}
        self._retrying: set[PlannedCall] = set()

    @property
    def may_reuse(self) -> bool:
        return bool(self._reusable)

    def first_reusable(self, steps: list[tuple[T, Step]], few: int) -> list[T]:
        """The step among these that the earlier run finished first, or all that it finished if they are many."""
        reusable = self._reusable
        places = {
            at: place
            for at, (_, step) in enumerate(steps)
            if reusable and (place := reusable.place(step.key, step.recipe))
        }
        order = [steps[at][0] for at in sorted(places, key=places.__getitem__)]
        return order if len(order) > few else order[:1]

    def is_reused(self, step: Step) -> bool:
        return self._reusable is not None and step.key in self._reusable.taken

    def plan_step(self, step: Step) -> PlannedCall:
        self.context.record(Planned(step.key, step.kind, step.name, step.arguments, step.recipe, step.due))
        return self.plan.steps[-1]

    async def finish(self, step: Step, record: PlannedCall) -> None:
        """Return once the step's result is durable."""
        reusable = self._reusable
        if reusable is not None and record.index >= self.recorded and (result := reusable.take(step.key, step.recipe)):
            self.context.record(Finished(record.index, result))
        while not record.has_result:
            if step.place:
                await self._wait(step.place.start_work())
            await self._hold_if_stopped()
            self.context.busy(+1)
            try:
                if record.result:
                    self._retry(record)
                if self.context.setup.on_metric and step.kind in ("ask", "receive", "sleep"):
                    await self._enter_measured(step, record)
                else:
                    await step.enter(self, record)
            finally:
                self.context.busy(-1)
                if step.place:
                    step.place.end_work()
            if record.result is None:
                if step.place and step.kind != "sleep":
                    step.place.give_way()
                await self._wait(self._until_answered(record), is_certain=True)
        if self.context.durable:
            await self.context.flush()

    async def _hold_if_stopped(self) -> None:
        """The turn's cancel reaches the function's own task a pass later. No step must start in between."""
        if self.context.turn.stop:
            await trio.sleep_forever()

    async def _enter_measured(self, step: Step, record: PlannedCall) -> None:
        """A wait has a span and a metric, as a tool does that asks."""
        context, started = self.context, trio.current_time()
        subject = {"event": "tool", "tool": step.name, "source": "workflow", "call_id": context.call_id(record)}
        with span(context, subject) if context.setup.span else NO_SPAN:
            await step.enter(self, record)
            ending = {"is_error": bool(record.result and record.result.is_error), "pending": record.result is None}
            await report(context, subject | ending | {"ms": ms_since(started)})

    def wake_answered_steps(self) -> None:
        turn = self.context.turn
        ready, turn.ready = turn.ready, ()
        for record in ready:
            record.ready = False
            if (wake := self._wakes.get(record)) is not None:  # type: ignore[call-overload]
                self.moves += 1
                wake.set()

    def _retry(self, record: PlannedCall) -> None:
        keeps_child = record.kind == "run" and bool(record.children) and can_go_on(record.children[0])
        self.context.record(Retried(record.index, keeps_child))
        if keeps_child:
            self._retrying.add(record)

    async def _wait(self, until: Awaitable[None], *, is_certain: bool = False) -> None:
        self.waiting += 1
        if is_certain or self.waiting == self.under_way:
            self.cell.notify()
        try:
            await until
        finally:
            self.waiting -= 1
            self.moves += 1

    async def _until_answered(self, record: PlannedCall) -> None:
        """A request of the step's own expires on time, also where no runtime has a timer for it."""
        request, self._wakes[record] = record.request, trio.Event()
        try:
            if self.context.durable:
                await self.context.flush()
            if request is None or request.expires_at is None:
                return await self._wakes[record].wait()
            if not await _wait_until(request.expires_at, self._wakes[record]) and record.request is request:
                self.context.record(Answered(Answer(request.id, False, reason=_approval.EXPIRED)))
        finally:
            del self._wakes[record]

    # The kinds.

    async def run_agent(
        self, record: PlannedCall, definition: AgentDef, content: Content, budget: Budget | None
    ) -> None:
        cell, options, can_park = self.cell, {"budget": budget} if budget else {}, self.context.setup.can_park
        child = record.children[0] if record.children else None
        if child is None:
            if isinstance(checked := await check_delegated(cell, definition, content, cell.deps), Outcome):
                return self.context.record(Finished(record.index, ToolResult(checked.text, True)))
            try:
                child_cell = spawn(cell, definition, "delegated", options, call=record, can_park=can_park)
            except SpawnError as error:
                self.limit = self.limit or Outcome("incomplete", str(error), error.limit)
                return
            start_in_caller(child_cell, m.Wake(checked))
        elif record in self._retrying and child.latest.unfinished:
            child_cell = reopen(cell, child, definition, record.index)
            resume_child(child_cell, definition, options, can_park, reopen=True)
        elif child.is_active:
            resume_child(child_cell := cell.tree.cells[child.id], definition, options, can_park)
        self._retrying.discard(record)
        child = record.children[0]
        if child.is_active:
            self.context.busy(-1)  # the child counts as active work in its place
            try:
                await run_as_caller(child_cell)
            finally:
                self.context.busy(+1)
        if child.is_active:
            return
        outcome = child.outcome or m.INTERRUPTED
        if outcome.status != "done":
            await trio.lowlevel.checkpoint_if_cancelled()  # it has not failed, if it was stopped with this turn
        if stopped_from_above(cell, child):
            self.limit = self.limit or Outcome("incomplete", "", outcome.limit)
        else:
            self.context.record(Finished(record.index, ToolResult(outcome.for_caller(), outcome.status != "done")))

    async def call_tool(self, record: PlannedCall, tool: Tool) -> None:
        context, turn = self.context, self.context.turn
        if not (record.vetted or record.started):
            if context.capped:
                await context.admit_calls(1)
                await self._hold_if_stopped()
            else:
                context.record(Admitted(1))
            if turn.refused:
                self.limit = self.limit or Outcome("incomplete", "", "maxToolCalls")
                return
        elif record.started and not (tool.idempotent or tool._delegates):
            prompt = f"{tool.name} was cut off, and may or may not have taken effect. Run it again?"
            args = record.approval.shown or tool._arguments.pinned(shown(record))
            _approval.open_request(
                context, record, Request(kind=UNKNOWN_OUTCOME, prompt=prompt), args, None, itself=False
            )
        await run_call(context, turn, record, tool)
        if context.failure:
            raise context.failure

    async def ask(self, record: PlannedCall, draft: Request) -> None:
        if not (record.request or record.approval.own_answer):
            _approval.open_request(self.context, record, draft, {}, None, itself=True)
        if record.request and not await _approval.seek_answer(self.context, record):
            return
        assert record.approval.own_answer is not None
        answer = record.approval.own_answer
        reason = EXPIRED if answer.reason == _approval.EXPIRED else answer.reason
        self._set(record, {"id": answer.id, "ok": answer.ok, "data": to_storable(answer.data), "reason": reason})

    async def receive(self, record: PlannedCall) -> None:
        if holder := next((each for each in self.cell.agent.inbox_holders() if each.inbox), None):
            item, _ = holder.inbox[0]
            self.cell.tree.cells[holder.id].record(Received())
            return self._set(record, attrs.asdict(item))
        if record.due is None and not self.context.setup.can_park:
            return self.context.record(Finished(record.index, NO_MAIL))
        has_timed_out = record.approval.own_answer and not record.approval.own_answer.ok
        if record.due is not None and self.cell.tree.kind == "call":  # no mail can come, so it is a sleep
            await self._sleep(record.due)
        elif not (has_timed_out or (record.due is not None and record.due <= time.time())):
            return self._wait_for(record, MAIL)
        self._set(record, None)

    async def sleep(self, record: PlannedCall) -> None:
        assert record.due is not None
        if self.cell.tree.kind != "conversation" or not self.context.setup.can_park:
            await self._sleep(record.due)
        elif not record.approval.own_answer and record.due > time.time():
            return self._wait_for(record, TIMER)
        self._set(record, None)

    async def tell_time(self, record: PlannedCall) -> None:
        self._set(record, datetime.now(UTC))

    def _set(self, record: PlannedCall, value: Any) -> None:
        self.context.record(Finished(record.index, ToolResult(msgspec.json.encode(value).decode())))

    def _wait_for(self, record: PlannedCall, kind: str) -> None:
        """Open a request that the runtime itself answers, and that no host sees."""
        if record.request is None:
            _approval.open_request(
                self.context, record, Request(kind=kind, expires_at=record.due), {}, None, itself=True
            )
        assert record.request is not None
        self.context.leave_open(record.request)

    async def _sleep(self, due: float) -> None:
        self.sleeping += 1
        self.context.busy(-1)
        self.cell.notify()
        try:
            if self.context.durable:
                await self.context.flush()
            await _wait_until(due, trio.Event())
        finally:
            self.sleeping -= 1
            self.context.busy(+1)


async def _wait_until(due: float, event: trio.Event) -> bool:
    """Return whether the event came first. Both clocks count, since trio's stands still while a laptop sleeps."""
    deadline = trio.current_time() + due - time.time()
    while (left := min(deadline - trio.current_time(), due - time.time())) > 0:
        with trio.move_on_at(min(deadline, trio.current_time() + max(min(left, 60), left / 100))):
            await event.wait()
            return True
    return event.is_set()


def answer_of(record: PlannedCall) -> Answer:
    assert record.result is not None
    return msgspec.json.decode(record.result.output, type=Answer)


def item_of(record: PlannedCall) -> InboxItem | None:
    assert record.result is not None
    return msgspec.json.decode(record.result.output, type=InboxItem | None)


def time_of(record: PlannedCall) -> datetime:
    assert record.result is not None
    return msgspec.json.decode(record.result.output, type=datetime)
