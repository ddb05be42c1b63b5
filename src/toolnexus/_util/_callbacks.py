"""The one way to call a user's function, be it sync, async, blocking or from an asyncio program."""

import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context, ContextVar
from types import FunctionType
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Blocking = bool | Literal["person"]  # whether a sync function may block, or may even wait for a person
F = TypeVar("F", bound=Callable[..., Any])

logger = logging.getLogger("toolnexus")
logger.addHandler(logging.NullHandler())

# Set while the caller is an asyncio program: awaits something on that program's loop.
callers_loop: ContextVar[Callable[[Awaitable[Any]], Awaitable[Any]] | None] = ContextVar("callers_loop", default=None)

_NO_KEYWORDS: Mapping[str, Any] = {}


def on_trio(fn: F) -> F:
    """Mark one of our async functions, passed in place of a user's, so that it always runs on trio."""
    fn.__dict__["_on_trio"] = True
    return fn


def rehomed(context: Context) -> Context:
    """Copy a saved context, so that its callbacks run on the current caller's loop and not on a closed loop."""
    context = context.copy()
    if context.get(callers_loop) is not (loop := callers_loop.get()):
        context.run(callers_loop.set, loop)
    return context


def invoke(
    fn: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] = _NO_KEYWORDS, blocking: Blocking = False
) -> Awaitable[Any]:
    """Call `fn`; await the result. With `blocking`, a sync `fn` runs in a thread that a cancel abandons."""
    if (type(fn) is FunctionType and fn.__code__.co_flags & inspect.CO_COROUTINE) or is_async(fn):
        return await_unprotected(fn, fn(*args, **kwargs))
    return _invoke_sync(fn, args, kwargs, blocking)


# `_tasks.py` turns trio's KeyboardInterrupt protection off in these two, so that Ctrl-C stops a user's busy loop.


async def await_unprotected(fn: object, awaitable: Awaitable[T]) -> T:
    """Await what `fn` returned, on the loop of the program that it belongs to."""
    hop = callers_loop.get()
    return await (awaitable if hop is None or getattr(fn, "_on_trio", False) is True else hop(awaitable))


def call_unprotected(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return fn(*args, **kwargs)


def is_async(fn: object) -> bool:
    is_object = type(fn) is not FunctionType
    return inspect.iscoroutinefunction(fn) or (is_object and inspect.iscoroutinefunction(type(fn).__call__))


async def _invoke_sync(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], blocking: Blocking
) -> Any:
    if blocking:
        from ._threads import in_thread

        def call() -> Any:
            callers_loop.set(None)  # it may start a loop of its own
            return fn(*args, **kwargs)

        result = await in_thread(call, blocking == "person")
    else:
        result = call_unprotected(fn, *args, **kwargs)
    return await await_unprotected(fn, result) if inspect.isawaitable(result) else result
