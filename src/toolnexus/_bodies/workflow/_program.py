"""What all the branches of one run of a workflow's function share, and the way from the function's loop to trio."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

import trio

from ..._definitions._definition import AgentDef
from ..._definitions._recipe import recipe
from ..._journal._state import PlannedCall
from ..._runtime._events import ProgressEvent
from ..._util._asyncio import TrioHost
from ..._util._tasks import ki_protected
from ..._values._errors import ConfigError, HandleStateError, StepFailed
from ._execution import Execution, Left
from ._tools import Callee

T = TypeVar("T")

_KEPT = 256  # agents and functions that have been examined. A function may define new ones without end


@ki_protected
class Program:
    def __init__(self, execution: Execution, host: TrioHost | None, scope: Mapping[str, Any]) -> None:
        """`host` is given if the function runs on asyncio. `scope` has the names for annotations in quotes."""
        self.execution, self.cell = execution, execution.work.cell
        self.raised_with: dict[int, tuple[Exception, list[Exception]]] = {}  # a map's failures, by the id of the first
        self._host, self._token = host, trio.lowlevel.current_trio_token()
        self._callee = functools.lru_cache(_KEPT)(functools.partial(Callee, scope=scope))
        self.definition = functools.lru_cache(_KEPT)(functools.partial(_define, self.cell.options.llm))

    def callee(self, target: Any) -> Callee:
        return self._callee(target) if getattr(target, "__hash__", None) else self._callee.__wrapped__(target)

    def _is_on_own_loop(self) -> bool:
        return trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is self._token

    def on_trio(self, work: Callable[[object], Awaitable[T]]) -> Awaitable[T]:
        """Await `work` on the workflow's own loop. It is given the task that waits for it."""
        if self._is_on_own_loop():
            return work(trio.lowlevel.current_task())
        if self._host is None or self.execution.has_returned:
            why = "has ended" if self.execution.has_returned else "runs on another event loop"
            raise HandleStateError(f"the workflow {self.cell.agent.name!r} {why}, so its flow takes no step here")
        return self._from_asyncio(self._host, functools.partial(work, asyncio.current_task()))

    async def _from_asyncio(self, host: TrioHost, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            try:
                return await work()
            except Left:
                raise RuntimeError from None

        try:
            return await host.run(run)
        except RuntimeError:
            if self.execution.has_left:
                raise asyncio.CancelledError from None
            raise

    def progress(self, text: str) -> None:
        event = ProgressEvent(self.cell.agent.id, self.cell.agent.name, self.cell.agent.name, text, "", "")
        if self._is_on_own_loop():
            self._emit(event)
        else:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._emit, event)

    def _emit(self, event: ProgressEvent) -> None:
        if not self.execution.has_left:
            self.cell.emit(event)

    def steps_to_retry(self, error: BaseException) -> list[int]:
        """The steps whose failure has ended the function, and those that it cancelled on its way out."""
        execution = self.execution
        failed = list(self._failed_steps(error, set()))
        since = min(
            (execution.handed.get(step, execution.handed_count) for step in failed), default=execution.handed_count
        )
        cancelled = (step for handed, step in execution.given_up if handed >= since)
        return sorted({step.index for step in (*failed, *cancelled)})

    def _failed_steps(self, error: BaseException | None, seen: set[int]) -> Iterator[PlannedCall]:
        """A step that fails while another's failure is being handled is a fallback, so that one counts as caught."""
        if error is None or id(error) in seen:
            return
        seen.add(id(error))
        steps, causes = self.execution.work.plan.steps, [error.__cause__, *self.raised_with.get(id(error), (0, []))[1]]
        if isinstance(error, StepFailed):
            if (step := error._step) and step.index < len(steps) and steps[step.index] is step:
                yield step
        else:
            causes += [error.__context__, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]
        for cause in causes:
            yield from self._failed_steps(cause, seen)


def _define(llm: Any, agent: Any) -> tuple[AgentDef, str]:
    if not hasattr(agent, "registry"):
        raise ConfigError(
            f"flow.run takes an agent or a workflow, not {type(agent).__name__}: use flow.call for a tool"
        )
    definition = agent.registry()[agent.name]
    return definition, recipe(definition, llm)
