"""A run that starts inside a tool call, as `Agent.run` in a tool does, or inside a hook, a guardrail or a `verify`.

Such a run has a runtime of its own, with its own model, store and events. But the agent whose tool started it pays for
it: that agent's caps, allowances and guardrails bind the run, and its result counts what the run spent.

A sync tool runs in a thread, and so starts the run on another event loop. The caller's tree belongs to the caller's
loop, so all that touches it goes through `OuterCall.run` or `OuterCall.soon`.
"""

import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import trio

from .._budgets._ledger import cap, check_room_for_child, levels_left
from .._journal._records import NestedWork
from .._journal._state_parts import Mutable
from .._util._callbacks import callers_loop, invoke, on_trio
from .._util._tasks import ki_protected, protected_context
from .._values._budget import NO_BUDGET, Budget, tighter
from .._values._errors import ToolnexusError
from ._supervisor import account_of
from ._tree import Cell, outer_call

T = TypeVar("T")


@ki_protected
class OuterCall(Mutable):
    """A call of a tool or a callback, as the runs inside it see it."""

    cell: Cell
    token: trio.lowlevel.TrioToken
    loop: Any  # the value of `callers_loop` in the call
    callback: object = None  # the hook, guardrail or `verify`. `None` for a tool
    returned: bool = False
    cancelled: bool = False

    @property
    def is_over(self) -> bool:
        return self.returned or self.cancelled

    def check(self) -> None:
        """A cancel cannot reach a run in a thread, or in a task outside the tool, so that run asks at every step."""
        if self.is_over:
            raise ToolnexusError(
                "the tool or hook that started this run has ended: to let a run outlive it, pass detached=True"
            )

    def soon(self, fn: Callable[..., object], *args: Any) -> None:
        """Call `fn` on the caller's loop, in order, if that loop still runs."""
        if trio.lowlevel.current_trio_token() is self.token:
            fn(*args)
        else:
            with contextlib.suppress(trio.RunFinishedError):
                self.token.run_sync_soon(fn, *args)

    async def run(self, fn: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await `fn` on the caller's loop. A cancel is passed on, and waits until `fn` has unwound."""
        self.check()
        home, scope, done = trio.lowlevel.current_trio_token(), trio.CancelScope(), trio.Event()
        values: list[T] = []
        errors: list[Exception] = []

        async def work() -> T:
            before = callers_loop.set(self.loop)
            try:
                return await fn(*args)
            finally:
                callers_loop.reset(before)

        async def task() -> None:
            try:
                with scope:
                    values.append(await work())
            except Exception as error:
                errors.append(error)
            finally:
                home.run_sync_soon(done.set)

        def start() -> None:
            try:
                trio.lowlevel.spawn_system_task(task, context=context)
            except RuntimeError:  # the loop is ending
                home.run_sync_soon(done.set)

        if home is self.token:
            return await work()
        context = contextvars.copy_context()
        self.token.run_sync_soon(start)
        try:
            await done.wait()
        except BaseException:
            self.soon(scope.cancel)
            with trio.CancelScope(shield=True):
                await done.wait()
            raise
        if errors:
            raise errors[0]
        self.check()
        return values[0]


async def run_tool(cell: Cell, run: Callable[..., Awaitable[T]], *args: Any, callback: object = None) -> T:
    """Await a tool or a `callback`, so that the runs inside it find the call."""
    call = OuterCall(cell, trio.lowlevel.current_trio_token(), callers_loop.get(), callback)
    before = outer_call.set(call)
    try:
        result = await run(*args)
        call.returned = True
        return result
    finally:
        call.cancelled = not call.returned
        outer_call.reset(before)


def call_back(cell: Cell, callback: Callable[[Any], Any], argument: object) -> Awaitable[Any]:
    return run_tool(cell, invoke, callback, argument, callback=callback)


def enclosing_call() -> OuterCall | None:
    """A task that a tool has left behind keeps the tool's context, but is no longer inside the tool."""
    call: OuterCall | None = outer_call.get()
    return call if call and not call.returned else None


@protected_context
async def nested_in(
    call: OuterCall, options: Mapping[str, Any], detached: bool
) -> AsyncIterator[tuple[Mapping[str, Any], OuterCall | None]]:
    """Count a run as a child of the caller. Yield its options, and the call that pays for it. Raises `SpawnError`."""
    cell, holder = call.cell, object()
    before = outer_call.set(None)  # its own model and hooks are in no tool
    try:
        if detached:
            yield options, None
            return
        # The model did not ask for a callback's run, so that is no child for `max_children` and the like.
        levels = await call.run(_admit, cell, holder) if call.callback is None else None
        yield _bound_by(call, options, levels), call
    finally:
        outer_call.reset(before)
        call.soon(_leave, cell.principal, holder)


def for_runtime_in(call: OuterCall, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The options of an `AgentRuntime` that is made inside the call. Raises `SpawnError`.

    It takes no slot of `max_concurrent`, since a run that the tool starts beside it could wait for that slot for ever.
    """
    levels = None if call.callback else levels_left(call.cell.agent)
    if levels is not None and levels < 1:
        check_room_for_child(call.cell.agent, is_agent=True)
    return _bound_by(call, options, levels)


def _bound_by(call: OuterCall, options: Mapping[str, Any], levels: int | None) -> Mapping[str, Any]:
    # A guardrail that checked the calls of its own run would start that run again, without end.
    guardrails = (each for each in call.cell.actor.settings.guardrails if each != call.callback)
    inherited = tuple(_on_loop_of(call, each) for each in guardrails)
    budget = tighter(options.get("budget", NO_BUDGET), Budget(max_depth=levels) if levels else NO_BUDGET)
    return {**options, "budget": budget, "guardrails": inherited + options.get("guardrails", ())}


async def _admit(cell: Cell, holder: object) -> int | None:
    check_room_for_child(cell.agent, is_agent=levels_left(cell.agent) is not None)
    cell.record(NestedWork(runs=1))
    if most := cap(cell.agent.principal, "max_concurrent"):
        account = account_of(cell.principal)
        account.nested_runs = account.nested_runs or trio.CapacityLimiter(most)
        account.nested_runs.total_tokens = most
        await account.nested_runs.acquire_on_behalf_of(holder)
    return levels_left(cell.agent)


def _leave(cell: Cell, holder: object) -> None:
    if (slots := cell.account and cell.account.nested_runs) and holder in slots.statistics().borrowers:
        slots.release_on_behalf_of(holder)


def _on_loop_of(call: OuterCall, guardrail: Callable[..., Any]) -> Callable[..., Any]:
    @on_trio
    async def consult(event: dict[str, Any]) -> Any:
        # The host may answer one of the run's requests after the tool has returned.
        return await (invoke(guardrail, event) if call.is_over else call.run(invoke, guardrail, event))

    return consult
