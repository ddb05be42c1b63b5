"""A script as the body of a handle. Each call that it makes is a step of a plan, as in a workflow."""

# Theory of operation
# ===================
#
# The handle is a proxy for the agent that wrote the script: each step is a call of one of that agent's tools, under its
# hooks, and a member of the team is called through `task`. So a script can do nothing that its author could not.
#
# A workflow has to watch its function's tasks to learn that they are blocked. An interpreter says so itself, and does
# the same each time that it gets the same results in the same portions. So there is one loop: run the script until it
# waits, start the steps that it asked for, and give it the next results in their recorded order. A replay is exact.
#
# A portion is one result. But each costs the interpreter time in proportion to the calls that are pending, so while
# those are many, a portion is all the results up to a MARK: a step of the kind `now`, which records where it ended.

import contextvars
import functools
import json
import sys
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec
import trio

from ..._budgets._ledger import DEFAULT_CONCURRENT, cap
from ..._definitions._recipe import recipe
from ..._journal._records import Finished
from ..._journal._records._plans import Planned, Returned
from ..._journal._state import Outcome, PlannedCall, are_parked
from ..._journal._state_parts import Content
from ..._runtime._events import ProgressEvent
from ..._runtime._scheduling import next_change
from ..._runtime._tree import Cell
from ..._runtime._turn_context import CellContext
from ..._util._tasks import ki_protected, plain_nursery
from ..._values._media import to_content
from ..._values._results import ToolResult
from ..._values._text import encodable
from ..workflow._replay import Replay, digest
from ..workflow._reuse import REUSED
from ..workflow._steps import Enter, Step, Work, time_of
from ._functions import functions_of
from ._interpreter import Asked, Interpreter, ScriptFailed
from ._output import Output

MAX_AGENTS = 200  # with no cap on tokens or dollars above the script
MAX_CALLS = 10_000  # of other kinds, with no `max_tool_calls` above it
FEW = 64  # pending calls
LINGER = 2e-5  # seconds for each pending call, in which more results may join a portion


class ScriptBody:
    def to_content(self, given: object) -> Content:
        return to_content(given)

    def output(self, text: str, is_text: bool) -> None:
        return None

    def ingredients(self) -> Iterable[object]:
        return ()

    @ki_protected
    async def run(self, cell: Cell, context: CellContext) -> Outcome:
        assert cell.parent is not None
        own, authors = context.setup, cell.parent.actor.settings.setup
        assert authors is not None
        # A model's context is no reason to cut a value that only code will read.
        context.setup = msgspec.structs.replace(authors, can_park=own.can_park, max_tool_output_chars=sys.maxsize)
        try:
            async with plain_nursery() as nursery:
                outcome = await _Run(cell, context, nursery).to_its_end()
                nursery.cancel_scope.cancel()
        finally:
            context.setup = own
        if outcome.status == "done":
            context.record(Returned(outcome.text))
        return outcome


@ki_protected
class _Run:
    """From the script's top until it ends, fails or parks."""

    def __init__(self, cell: Cell, context: CellContext, nursery: trio.Nursery) -> None:
        author, plan = cell.agent.principal, cell.agent.plan
        assert plan and author.turn
        self._cell, self._context, self._nursery, self._plan, self._turn = cell, context, nursery, plan, author.turn
        self._work, self._replay = Work(cell, context, plan, None), Replay(plan)
        self._recipe = functools.cache(functools.partial(recipe, llm=cell.options.llm))
        self._width = max(cap(author, "max_concurrent") or 0, DEFAULT_CONCURRENT)
        self._variables = contextvars.copy_context()
        self._queue: deque[tuple[Step, PlannedCall | None]] = deque()
        self._starting: deque[tuple[Step, PlannedCall]] = deque()
        self._pending: dict[str, Asked] = {}  # by key, until the script has been given the result
        self._agents = self._others = 0  # calls so far
        self._next = 0  # the place in `plan.results` of the one that the script gets next
        self._recorded = len(plan.results)

    async def to_its_end(self) -> Outcome:
        definition, offered, output = self._context.setup.definition, self._turn.offered, Output()
        for step in self._plan.steps:
            self._replay.load(step)
        if not self._plan.results:  # `before_llm` may have kept tools from the reply that had the script
            self._mark(json.dumps(offered))
        first, self._next = self._plan.results[0], 1
        offered = json.loads(first.arguments)
        functions = functions_of(definition, definition.tools if offered is None else offered)
        script = Interpreter(functions, time_of(first), output)
        try:
            async with script.opened():
                calls = await script.start(
                    str(self._cell.agent.transcript.latest_prompt), check=len(self._plan.results) == 1
                )
                while script.value is None:
                    await self._take(calls)
                    self._tell_progress()
                    if outcome := await self._wait_for_results():
                        return outcome
                    calls = await script.resume(await self._next_portion())
        except ScriptFailed as error:
            await trio.lowlevel.checkpoint_if_cancelled()
            return Outcome("error", self._report(output, str(error), 0, has_failed=True))
        self._tell_progress()
        text = self._report(output, script.value, len(calls), has_failed=False)
        return Outcome("done", text or "The script printed nothing, and its last line has no value.")

    def _report(self, output: Output, last: str, not_taken: int, *, has_failed: bool) -> str:
        steps = [step for step in self._plan.steps if step.kind == "call"]
        notes = []
        if cut := sum(step.result is None and step.started for step in steps):
            notes.append(f"[Calls that were under way, and were stopped: {cut}]")
        if unused := not_taken + len(self._queue) + sum(not (step.result or step.started) for step in steps):
            notes.append(f"[Calls that had not started, and did not run: {unused}]")
        if has_failed and (
            kept := sum(bool(step.recipe and step.result and not step.result.is_error) for step in steps)
        ):
            notes.append(f"[Agents' answers that your next script gets again at no cost, for the same prompts: {kept}]")
        return encodable("\n".join(filter(None, [output.ending_with(last), *notes])))

    def _mark(self, arguments: str = "") -> None:
        self._context.record(Planned(f"mark.{len(self._plan.steps)}", "now", "now", arguments))
        now = msgspec.json.encode(datetime.now(UTC)).decode()
        self._context.record(Finished(self._plan.steps[-1].index, ToolResult(now)))

    # Steps.

    async def _take(self, calls: list[Asked]) -> None:
        self._count(calls)
        for number, call in enumerate(calls, 1):
            step = self._step_for(call)
            step.key = self._replay.key_for(step.digest)
            self._pending[step.key] = call
            if not ((record := self._replay.claim(step.key)) and record.result):
                self._queue.append((step, record))
            if not number % 256:
                await trio.lowlevel.checkpoint()

    def _count(self, calls: list[Asked]) -> None:
        agents = sum(bool(call.function and call.function.tool._delegates) for call in calls)
        self._agents, self._others = self._agents + agents, self._others + len(calls) - agents
        if self._agents > MAX_AGENTS and not self._context.reserves:
            raise ScriptFailed(
                f"The script asks for {self._agents:,} agents, and may start {MAX_AGENTS}. To allow more, the user "
                "must cap the spending: max_tokens or max_cost_usd in a Budget, or --max-tokens or --max-cost-usd."
            )
        if self._others > MAX_CALLS and not self._cell.limits.call_caps:
            raise ScriptFailed(
                f"The script asks for more than {MAX_CALLS:,} tool calls. To allow more, the user must set a cap: "
                "max_tool_calls in a Budget, or --max-tool-calls."
            )

    def _step_for(self, call: Asked) -> Step:
        if (function := call.function) is None:
            arguments = f'{{"seconds":{call.arguments}}}'
            return Step("sleep", "sleep", arguments, digest(arguments), None, self._variables, _sleep)
        name, arguments = function.tool.name, encodable(call.arguments)
        enter: Enter = functools.partial(Work.call_tool, tool=function.tool)
        made_by = self._recipe(function.member) if function.member else ""
        return Step("call", name, arguments, digest(name, arguments), None, self._variables, enter, made_by)

    def _start_steps(self) -> None:
        """A step that waits for an answer makes room for another."""
        work = self._work
        while self._queue and work.under_way - work.waiting < self._width and not work.limit:
            step, record = self._queue.popleft()
            work.under_way += 1
            self._starting.append((step, record or work.plan_step(step)))
            step.context.run(self._nursery.start_soon, self._run_step)

    async def _run_step(self) -> None:
        step, record = self._starting.popleft()  # trio starts tasks in any order, and calls should start in theirs
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            spare = self._turn.spare_answers
            if spare and not record.vetted and (answer := spare.get(step.key + step.recipe)) is not None:
                self._context.record(
                    Finished(record.index, ToolResult(answer, metadata={REUSED: self._cell.tree.run_id}))
                )
            await self._work.finish(step, record)
        finally:
            self._work.under_way -= 1
        self._start_steps()
        self._cell.notify()

    # Results.

    async def _wait_for_results(self) -> Outcome | None:
        """Return an outcome if there will be none in this turn."""
        work, results, deadline = self._work, self._plan.results, None
        self._context.busy(-1)  # its steps count as its active work
        try:
            while True:
                work.wake_answered_steps()
                if self._next < self._recorded:  # new work waits until the script has caught up with its record
                    return None
                self._start_steps()
                is_idle = work.under_way == work.waiting
                if self._next < len(results):
                    deadline = deadline or trio.current_time() + len(self._pending) * LINGER
                    if is_idle or len(self._pending) <= FEW or trio.current_time() >= deadline:
                        return None
                    with trio.move_on_at(deadline):
                        await next_change(self._cell)
                elif is_idle and work.limit:
                    return Outcome("incomplete", work.limit.text, work.limit.limit)
                elif is_idle and all(map(_is_at_rest, self._plan.steps)):
                    return Outcome("pending")
                else:
                    await next_change(self._cell)
        finally:
            self._context.busy(+1)

    async def _next_portion(self) -> dict[int, Any]:
        results, start = self._plan.results, self._next
        end = self._next = start + 1
        if len(self._pending) > FEW:
            end = next((at for at in range(start, len(results)) if results[at].kind == "now"), len(results))
            if end == len(results):
                self._mark()
            self._next = end + 1
        if self._context.durable:
            await self._context.flush()
        return dict(map(self._hand_over, results[start:end]))

    def _tell_progress(self) -> None:
        agent, total = self._cell.agent, self._agents + self._others
        if self._cell.tree.listeners and total and self._next >= self._recorded:
            text = f"{total - len(self._pending):,} of {total:,} calls have ended"
            self._cell.emit(ProgressEvent(agent.id, agent.name, agent.name, text, "", ""))

    def _hand_over(self, step: PlannedCall) -> tuple[int, Any]:
        if (call := self._pending.pop(step.key, None)) is None:
            raise ScriptFailed(f"The script cannot be resumed: it no longer makes its recorded call of {step.name}")
        assert step.result is not None
        if call.function and step.result.is_error:
            return call.id, {
                "exc_type": "RuntimeError",
                "message": f"{call.function.name} failed: {step.result.output}",
            }
        return call.id, {"return_value": call.function and call.function.value(step.result.output)}


def _is_at_rest(step: PlannedCall) -> bool:
    return bool(step.result or step.request or step.kind == "now" or are_parked(step.children))


async def _sleep(work: Work, step: PlannedCall) -> None:
    await trio.sleep(json.loads(step.arguments)["seconds"])
    work.context.record(Finished(step.index, ToolResult("null")))
