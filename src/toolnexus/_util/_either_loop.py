"""Decorators that make our trio functions callable from asyncio too. Only asyncio callers load the bridge."""

import functools
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def callable_from_asyncio(fn: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Let asyncio programs await a trio function that leaves nothing running."""

    @functools.wraps(fn)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        import trio

        if trio.lowlevel.in_trio_task():
            return await fn(*args, **kwargs)
        from ._asyncio import run_on_trio

        return await run_on_trio(functools.partial(fn, *args, **kwargs))

    return call


class on_either_loop(Generic[T]):
    """Let asyncio programs use a trio context manager. It is then held open by one task on the trio thread."""

    _entered: AbstractAsyncContextManager[T]

    def __init__(self, make: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._make = make

    def __aenter__(self) -> Coroutine[Any, Any, T]:
        import trio

        if trio.lowlevel.in_trio_task():
            self._entered = self._make()
        else:
            from ._asyncio import held_on_trio

            self._entered = held_on_trio(self._make)
        return self._entered.__aenter__()

    def __aexit__(self, *exc_info: Any) -> Coroutine[Any, Any, bool | None]:
        return self._entered.__aexit__(*exc_info)
