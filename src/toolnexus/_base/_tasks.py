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
    """Await a coroutine with contextvars of its own, as a new task would have, for a tenth of a task's cost."""
    step: Any = coroutine.send
    value: Any = None
    while True:
        try:
            request = context.run(step, value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            step, value = coroutine.send, (yield request)
        except BaseException as error:
            step, value = coroutine.throw, error
