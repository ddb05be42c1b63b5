"""Tools for trio tasks, and for Ctrl-C.

Python can raise KeyboardInterrupt between any two bytecodes, which no bookkeeping survives. So every way into our code
(a public method, the top of a task) is `ki_protected`: trio then holds the interrupt, and raises it in the main task
at a checkpoint. The protection ends where we call a user's function, in `_callbacks.py`.

That leaves one rule for our code: any `await` may raise KeyboardInterrupt, in a shielded scope too. Work that must not
be interrupted goes through `uninterrupted`.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from typing import Any, Generic, ParamSpec, TypeVar

import trio

from ._callbacks import await_unprotected, call_unprotected
from ._either_loop import on_either_loop

P = ParamSpec("P")
T = TypeVar("T")

trio.lowlevel.enable_ki_protection(on_either_loop.__aenter__)
trio.lowlevel.enable_ki_protection(on_either_loop.__aexit__)
trio.lowlevel.disable_ki_protection(await_unprotected)
trio.lowlevel.disable_ki_protection(call_unprotected)


def ki_protected(target: T) -> T:
    """Protect a function, or each method of a class, and all that it calls. This adds no wrapper."""
    for function in vars(target).values() if inspect.isclass(target) else [target]:
        function = function.fget if isinstance(function, property) else function
        if inspect.isfunction(function):
            trio.lowlevel.enable_ki_protection(function)
    return target


@ki_protected
class _ProtectedContext(Generic[T]):
    def __init__(self, inner: contextlib.AbstractAsyncContextManager[T]) -> None:
        self._inner = inner

    async def __aenter__(self) -> T:
        return await self._inner.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._inner.__aexit__(*exc_info)


def protected_context(fn: Callable[P, AsyncIterator[T]]) -> Callable[P, contextlib.AbstractAsyncContextManager[T]]:
    """`asynccontextmanager`, with no moment in contextlib at which Ctrl-C could leave a nursery open."""
    make = contextlib.asynccontextmanager(fn)

    @functools.wraps(fn)
    def open(*args: P.args, **kwargs: P.kwargs) -> contextlib.AbstractAsyncContextManager[T]:
        return _ProtectedContext(make(*args, **kwargs))

    return open


async def uninterrupted(fn: Callable[..., Awaitable[object]], *args: Any) -> None:
    """Run `fn` to its end through any cancel, in a task of its own, where a held KeyboardInterrupt cannot land."""

    @ki_protected
    async def run() -> None:
        with trio.CancelScope(shield=True):
            await fn(*args)

    with trio.CancelScope(shield=True):
        async with plain_nursery() as nursery:
            nursery.start_soon(run, name=fn)


@contextlib.asynccontextmanager
async def plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery out of which a lone exception comes as itself, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        interrupt: BaseException | None
        # To drop a Cancelled for a real error is safe: the next checkpoint raises it again.
        errors = [error for error in group.exceptions if not _only_cancelled(error)]
        if interrupt := group.subgroup(KeyboardInterrupt):
            while isinstance(interrupt, BaseExceptionGroup):
                interrupt = interrupt.exceptions[0]
            if others := group.subgroup(Exception):  # they are what the interrupt did to other tasks
                interrupt.__context__ = others
            errors = [interrupt]
        if len(errors) > 1:
            raise BaseExceptionGroup(group.message, errors) from None
        lone = errors[0] if errors else group.exceptions[0]
    raise lone  # out here, so that the group does not become its context


async def start_and_wait(
    nursery: trio.Nursery, fn: Callable[..., Awaitable[object]], *args: Any, name: object = None
) -> None:
    """`nursery.start`, for use inside a `plain_nursery`, which Ctrl-C then leaves as itself.

    If the new task also raises, even `Cancelled`, trio's own method wraps the two in a `TrioInternalError`.
    """
    try:
        await nursery.start(fn, *args, name=name)
    except trio.TrioInternalError as error:
        if isinstance(error.__cause__, BaseExceptionGroup) and error.__cause__.subgroup(KeyboardInterrupt):
            raise error.__cause__ from None
        raise


def _only_cancelled(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_cancelled, error.exceptions))
    return isinstance(error, trio.Cancelled)


@types.coroutine
def in_context(context: Context, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine as if it were a task: it has its own contextvars, and other tasks get to run meanwhile."""
    blocked = False
    step: Any = coroutine.send
    value: Any = None
    while True:
        try:
            request = context.run(step, value)
        except StopIteration as stop:
            result: T = stop.value
            break
        blocked = True
        try:
            step, value = coroutine.send, (yield request)
        except BaseException as error:
            step, value = coroutine.throw, error
    if not blocked:
        yield from trio.lowlevel.cancel_shielded_checkpoint().__await__()  # noqa: ASYNC105
    return result
