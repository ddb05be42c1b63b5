"""Two small tools for trio tasks."""

import contextlib
import types
from collections.abc import AsyncIterator, Coroutine, Generator
from contextvars import Context
from typing import Any, TypeVar

import trio

T = TypeVar("T")


@contextlib.asynccontextmanager
async def plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery out of which a lone exception comes as itself, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        # To drop a Cancelled for a real error is safe: the next checkpoint raises it again.
        errors = [error for error in group.exceptions if not _only_cancelled(error)]
        if len(errors) > 1:
            raise BaseExceptionGroup(group.message, errors) from None
        lone = errors[0] if errors else group.exceptions[0]
    raise lone  # out here, so that the group does not become its context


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
