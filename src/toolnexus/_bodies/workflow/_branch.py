"""The function of a workflow, or one item of its `flow.map`: each has steps of its own."""

import contextvars
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import trio

from ..._definitions._definition import AgentDef
from ..._definitions._result import TaskResult, make_result, recorded_result
from ..._journal._state import BLOCKED, Outcome, PlannedCall, Receipt, StepKind, digest_of
from ..._journal._state_parts import ZERO
from ..._turn._calls import CALLS_PER_PASS
from ..._util._callbacks import invoke, is_async
from ..._util._tasks import ki_protected, plain_nursery
from ..._values._budget import Budget
from ..._values._errors import ConfigError, StepFailed
from ..._values._media import text_of
from ..._values._model import Usage
from ._places import Place
from ._program import Program
from ._replay import digest
from ._steps import Enter, Step, Work
from ._values import as_json, canonical, in_order, plain

T = TypeVar("T")
Start = Callable[["Branch", object], Awaitable[Any]]  # it takes the branch to run in, and the task that waits for it


@ki_protected
class Branch:
    """`name` is a part of each of its steps' keys."""

    _is_last_item: Callable[[], bool] | None = None  # for an item that is one step, and whose end no code sees

    def __init__(self, program: Program, name: str = "", place: Place | None = None) -> None:
        self.program, self.name, self._place = program, name, place
        self._items: dict[str, int] | None = None  # of its maps so far, by digest

    def on_trio(self, work: Callable[[object], Awaitable[T]]) -> Awaitable[T]:
        return self.program.on_trio(work)

    def step(
        self,
        kind: StepKind,
        name: str,
        given: Mapping[str, Any],
        enter: Enter,
        *,
        recipe: str = "",
        due: float | None = None,
    ) -> Awaitable[PlannedCall]:
        step = self._new_step(kind, name, given, enter, recipe, due)
        return self.on_trio(functools.partial(self.program.execution.take, step))

    def _new_step(
        self, kind: StepKind, name: str, given: Mapping[str, Any], enter: Enter, recipe: str, due: float | None = None
    ) -> Step:
        content, context = digest(self.name, kind, name, canonical(given)), contextvars.copy_context()
        return Step(kind, name, as_json(given), content, self._place, context, enter, recipe, due)

    def prepare_run(self, agent: Any, prompt: object, budget: Budget | None, check: bool) -> Start:
        """Check the input now, and give what runs the child."""
        definition, recipe = self.program.definition(agent)
        content = definition.to_content(prompt)
        shown = {} if definition.on_input else {"prompt": text_of(content)}  # what a check removes is never stored
        if definition.on_input or not isinstance(content, str):
            shown["digest"] = digest_of(content)
        enter = functools.partial(Work.run_agent, definition=definition, content=content, budget=budget)

        async def start(branch: Branch, task: object) -> TaskResult[Any]:
            step = branch._new_step("run", definition.name, shown, enter, recipe)
            record = await self.program.execution.take(step, task, branch._is_last_item)
            result = self._result(record, definition, content)
            if check and result.status != "done":
                assert record.result is not None
                raise StepFailed(f"{definition.name} failed: {record.result.output}", result, record)
            return result

        return start

    def _result(self, record: PlannedCall, definition: AgentDef, content: Any) -> TaskResult[Any]:
        tree = self.program.cell.tree
        if record.children:
            child = record.children[0]
            assert child.outcome is not None
            return make_result(tree.runtime, tree.run_id, child, definition, child.outcome)
        assert record.result is not None  # a check has refused its prompt, or it was taken over from another run
        text = record.result.output
        outcome = Outcome("incomplete", text, BLOCKED) if record.result.is_error else Outcome("done", text)
        said = [] if outcome.limit else [{"role": "user", "content": content}, {"role": "assistant", "content": text}]
        receipt = Receipt(outcome, [], 0, 0, 0, Usage(cost=ZERO))
        return recorded_result(tree.runtime, tree.run_id, definition, receipt, said)

    def prepare_items(
        self, function: Any, items: Sequence[object], flow_of: Callable[["Branch"], object]
    ) -> Iterator[tuple[str, Start]]:
        """An item's branch is named by the item, so that other items may come and go."""
        if not (is_async(function) or getattr(function, "__name__", "") == "<lambda>"):
            raise ConfigError(f"flow.map takes an agent or an async function of (flow, item), not {function!r:.80}")

        def start(item: object, branch: Branch, task: object) -> Awaitable[Any]:
            return invoke(function, flow_of(branch), item)

        seen = self._items = self._items or {}
        for item in items:
            name = digest(self.name, _identity(item))
            seen[name] = number = seen.get(name, -1) + 1
            yield f"{name}.{number}", functools.partial(start, item)

    async def map(self, starts: Sequence[tuple[str, Start]], concurrency: int, check: bool, task: object) -> list[Any]:
        execution, room = self.program.execution, trio.Semaphore(concurrency)
        await execution.check_is_running()
        results: list[Any] = [None] * len(starts)
        failures: dict[int, Exception] = {}
        unfinished = len(starts)

        def is_last() -> bool:
            return unfinished == 1

        async def run_item(index: int, place: Place) -> None:
            nonlocal unfinished
            name, start = starts[index]
            branch, place.task = Branch(self.program, name, place), trio.lowlevel.current_task()
            branch._is_last_item = is_last if name == self.name else None
            try:
                results[index] = await start(branch, place.task)
            except Exception as error:
                results[index] = error
                if check or not isinstance(error, StepFailed):
                    failures[index] = error
            finally:
                unfinished -= 1
                execution.moves += 1
                place.release()

        async with plain_nursery() as nursery:
            for index in range(len(starts)):
                if room.value and index % CALLS_PER_PASS:
                    room.acquire_nowait()
                else:
                    await room.acquire()
                execution.moves += 1
                nursery.start_soon(run_item, index, Place(room, self._place), name=f"item {index}")
        if not failures:
            return results
        first, *others = (failures[index] for index in sorted(failures))
        first.add_note(f"This was the item at index {min(failures)}. {len(failures)} of {len(starts)} items failed.")
        self.program.raised_with[id(first)] = first, others
        raise first


def _identity(item: object) -> str:
    """Items that cannot be stored are told apart by their order alone."""
    if isinstance(item, TaskResult):
        return item.text
    if type(item) is int:
        return str(item)
    try:
        return canonical(plain("", in_order(item)))
    except ConfigError:
        return ""
