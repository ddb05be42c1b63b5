"""`Flow`: what a workflow's function takes its steps with."""

import functools
import time
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, TypeVar, overload

from ..._definitions._options import check_count
from ..._definitions._result import OutputT, TaskResult
from ..._runtime._verbs import AgentLike
from ..._util._tasks import ki_protected
from ..._values._budget import Budget, check_budget
from ..._values._errors import ConfigError, StepFailed
from ..._values._inbox import InboxItem
from ..._values._results import Answer, Request, pending
from ...tools import Tool
from ._branch import Branch, Start
from ._steps import Work, answer_of, item_of, time_of
from ._values import plain

T = TypeVar("T")
ItemT = TypeVar("ItemT")

ITEMS_PER_PASS = 1000  # that a map prepares before it lets other tasks run


@ki_protected
class Flow:
    """The first argument of a workflow's function. Each of its async methods is a step, which is recorded once.

    Cancelling a step ends its child, call or request. Once the function has ended, a step raises `HandleStateError`.
    """

    def __init__(self, branch: Branch) -> None:
        self._branch = branch

    @property
    def deps(self) -> Any:
        """The run's `deps`. They are never stored."""
        return self._branch.program.cell.deps

    def progress(self, text: str) -> None:
        """Tell event listeners how the workflow is doing, as a `ProgressEvent`. This is no step."""
        if not isinstance(text, str):
            raise ConfigError(f"progress takes a string, not {type(text).__name__}")
        self._branch.program.progress(text)

    async def run(
        self, agent: AgentLike[OutputT], prompt: Any, *, budget: Budget | None = None, check: bool = True
    ) -> TaskResult[OutputT]:
        """Run an agent or another workflow as a child, and return its result.

        Unless that is `done`, raise `StepFailed`, or with `check=False` return it all the same.
        """
        branch = self._branch
        start = branch.prepare_run(agent, prompt, budget and check_budget(budget), check)
        result: TaskResult[OutputT] = await branch.on_trio(functools.partial(start, branch))
        return result

    @overload
    async def map(
        self, work: AgentLike[OutputT], items: Iterable[Any], /, *, concurrency: int = 32, check: bool = True
    ) -> list[TaskResult[OutputT]]: ...

    @overload
    async def map(
        self,
        work: "Callable[[Flow, ItemT], Awaitable[T]]",
        items: Iterable[ItemT],
        /,
        *,
        concurrency: int = 32,
        check: bool = True,
    ) -> list[T]: ...

    async def map(self, work: Any, items: Iterable[Any], /, *, concurrency: int = 32, check: bool = True) -> list[Any]:
        """Run an agent, or an async function of `(flow, item)`, on each item. Return the results in the items' order.

        One failure stops no other item, and the first is raised at the end. With `check=False`, an agent's result is
        in the list whatever its status, and a function's `StepFailed` is in the list in place of its value. An item
        that waits for an answer does not count against `concurrency`.
        """
        check_count("concurrency", concurrency, 1)
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise ConfigError(f"the items of a map must be a list or another iterable, not {type(items).__name__}")
        branch = self._branch
        if hasattr(work, "registry"):
            prepared: Iterable[tuple[str, Start]] = (
                (branch.name, branch.prepare_run(work, item, None, check)) for item in list(items)
            )
        else:
            prepared = branch.prepare_items(work, list(items), Flow)
        starts = []
        for each in prepared:  # all are checked before the first is paid for
            starts.append(each)
            if not len(starts) % ITEMS_PER_PASS:
                await branch.on_trio(branch.program.execution.checkpoint)
        return await branch.on_trio(functools.partial(branch.map, starts, concurrency, check))

    @overload
    async def call(self, tool: Tool, /, *args: Any, **kwargs: Any) -> Any: ...

    @overload
    async def call(self, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...

    @overload
    async def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...

    async def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a tool or a function as a model would, and return its value, converted by its return annotation.

        The call passes hooks, guardrails and approval. An exception or a denial raises `StepFailed`. If a kill cuts it,
        and it is no `idempotent` tool, a request of the kind `unknown_outcome` asks whether to run it again.
        """
        while isinstance(target, functools.partial):  # what it has bound is a part of the step's input
            target, args, kwargs = target.func, (*target.args, *args), target.keywords | kwargs
        callee = self._branch.program.callee(target)
        given = callee.arguments(args, kwargs)
        tool = callee.for_call(given, stored := callee.stored(given))
        enter = functools.partial(Work.call_tool, tool=tool)
        record = await self._branch.step("call", tool.name, stored, enter, recipe=callee.recipe)
        assert record.result is not None
        try:
            if not record.result.is_error:
                return callee.value(record.result)
            problem = record.result.output
        except ConfigError as error:
            problem = str(error)
        raise StepFailed(f"{tool.name} failed: {problem}", record.result, record)

    async def ask(
        self, prompt: str, *, kind: str = "question", data: Any = None, timeout: timedelta | datetime | None = None
    ) -> Answer:
        """Open a request, and return its answer. After `timeout` that is not `ok`, and its reason is "expired"."""
        data, due = plain("the data of a question", data), _deadline("timeout", timeout)
        pending(kind=kind, prompt=prompt)  # which checks both
        enter = functools.partial(Work.ask, draft=Request(kind=kind, prompt=prompt, data=data, expires_at=due))
        asked = {"prompt": prompt, "kind": kind} | ({} if data is None else {"data": data})
        return answer_of(await self._branch.step("ask", "ask", asked, enter, due=due))

    async def receive(self, *, timeout: timedelta | datetime | None = None) -> InboxItem | None:
        """Return the next item of the inbox, or of that of the workflow above, or `None` after `timeout`."""
        record = await self._branch.step("receive", "receive", {}, Work.receive, due=_deadline("timeout", timeout))
        if record.result and record.result.is_error:
            raise StepFailed(f"receive failed: {record.result.output}", record.result, record)
        return item_of(record)

    async def sleep(self, until: timedelta | datetime, /) -> None:
        """Wait for a while, or until a time. The deadline is stored, so a restart waits only for the rest."""
        if (due := _deadline("the time to sleep", until)) is None:
            raise ConfigError("flow.sleep takes a timedelta or a datetime, not None")
        asked = {"until": until.isoformat()} if isinstance(until, datetime) else {"seconds": until.total_seconds()}
        await self._branch.step("sleep", "sleep", asked, Work.sleep, due=due)

    async def now(self) -> datetime:
        """Return the time, in UTC. A replay gets the same time."""
        return time_of(await self._branch.step("now", "now", {}, Work.tell_time))


def _deadline(what: str, when: object) -> float | None:
    """In seconds since the epoch."""
    if isinstance(when, timedelta):
        return time.time() + when.total_seconds()
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise ConfigError(f"{what} is a naive datetime, which is another time on each machine: give it a time zone")
        return when.timestamp()
    if when is not None:
        raise ConfigError(f"{what} must be a timedelta or a datetime, not {type(when).__name__}")
    return None
