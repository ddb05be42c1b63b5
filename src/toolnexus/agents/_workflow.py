"""`workflow`: an agent whose body is an async function."""

import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, TypedDict, TypeVar, Unpack, overload

from .. import _host
from .._bodies.workflow._body import FunctionBody
from .._bodies.workflow._flow import Flow
from .._bodies.workflow._reuse import read_plans
from .._definitions._options import RunOptions, check_options
from .._definitions._result import TaskResult
from .._journal._records._plans import Reusing
from .._runtime._tree import Cell
from .._util._either_loop import callable_from_asyncio
from .._values._budget import Budget
from .._values._errors import ConfigError, refuse_unknown
from .._values._results import Request
from ..tools._output import OutputType
from ..tools._signature import innermost
from ._agent import Agent

InputT = TypeVar("InputT", contravariant=True)
ResultT = TypeVar("ResultT", covariant=True)
T = TypeVar("T")
R = TypeVar("R")

_NO_INPUT: Any = inspect.Parameter.empty


class _Options(TypedDict, total=False):
    name: str
    does: str
    budget: Budget
    guardrails: Sequence[Callable[[dict[str, Any]], Any]]
    wait_for: Callable[[Request], Any]


class Workflow(Agent[ResultT], Generic[InputT, ResultT]):
    """What `workflow` makes of a function. It can go wherever an `Agent` can."""

    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any], options: _Options) -> None:
        if not callable(function):
            raise ConfigError(f"workflow takes an async function, not {function!r:.80}; a name is given as name=")
        target = innermost(function)[0]
        name = options.get("name") or getattr(target, "__name__", type(target).__name__)
        does = options.get("does") or inspect.cleandoc(target.__doc__ or name).partition("\n\n")[0]
        self._body = body = FunctionBody(name, function, scope)
        self._default = body.default
        if body.input.schema is not None:  # this is all that a model learns of the input
            does = f"{does} Its prompt must be JSON that fits this schema: {json.dumps(body.input.schema)}"
        given: dict[str, Any] = {**options, "name": name, "does": does}
        super().__init__(**given)
        if body.returns.schema.get("type") in ("object", "array", "number", "integer", "boolean"):
            self._output, self._output_type = body.returns.annotation, OutputType(body.returns.annotation)

    def __repr__(self) -> str:
        return f"<Workflow {self.name}>"

    @callable_from_asyncio
    async def run(  # type: ignore[override]
        self,
        prompt: InputT | str = _NO_INPUT,
        *,
        reuse: str | None = None,
        detached: bool = False,
        **options: Unpack[RunOptions],
    ) -> TaskResult[ResultT]:
        """Run the function on an input, given as a value or as JSON, and return the result.

        With a store, repeating a `run_id` runs the function again from the top, and its finished steps return their
        recorded results. If that run had failed, the steps that ended it are tried again. `budget` replaces the one
        that the run was given before. The workflow's own `budget` still applies.

        `reuse` is the id of an earlier run in the store, whose finished steps this run takes over where their input and
        their recipe are unchanged.
        """
        return await self._start(prompt, reuse, detached, options)(None)

    def stream(  # type: ignore[override]
        self,
        prompt: InputT | str = _NO_INPUT,
        *,
        reuse: str | None = None,
        detached: bool = False,
        **options: Unpack[RunOptions],
    ) -> "AbstractAsyncContextManager[_host.Stream[ResultT]]":
        """Like `run`, but as an `async with` block that yields a `Stream` of the whole tree's events."""
        return _host.open_stream(self._start(prompt, reuse, detached, options))

    def _start(
        self, given: Any, reuse: str | None, detached: bool, options: Mapping[str, Any]
    ) -> Callable[[Any], Coroutine[Any, Any, TaskResult[ResultT]]]:
        registry, checked = self.registry(), check_options(options)
        budget, given = checked.pop("budget", None), self._default if given is _NO_INPUT else given
        if given is _NO_INPUT:
            raise ConfigError(f"the workflow {self.name!r} needs an input")
        if reuse is not None and not (isinstance(reuse, str) and "store" in checked and reuse != checked.get("run_id")):
            raise ConfigError("reuse must be the id of another run, and needs the store that has that run")

        async def run(attach: Any) -> TaskResult[Any]:
            def begin(cell: Cell) -> None:
                if reuse is not None and not cell.agent.closed and reuse != cell.agent.run.reuses:
                    cell.record(Reusing(reuse))
                if attach:
                    attach(cell)

            if reuse is not None:
                await read_plans(checked["store"], reuse)  # a mistyped id must not pay for every step
            return await _host.run_once(
                registry, self.name, given, checked, budget=budget, attach=begin, detached=detached
            )

        return run


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[[Flow, T], Awaitable[R]], /) -> Workflow[T, R]: ...

    @overload
    def __call__(self, function: Callable[[Flow], Awaitable[R]], /) -> Workflow[str, R]: ...


@overload
def workflow(function: Callable[[Flow, T], Awaitable[R]], /, **options: Unpack[_Options]) -> Workflow[T, R]: ...


@overload
def workflow(function: Callable[[Flow], Awaitable[R]], /, **options: Unpack[_Options]) -> Workflow[str, R]: ...


@overload
def workflow(function: Callable[[Any, Flow, T], Awaitable[R]], /, **options: Unpack[_Options]) -> Workflow[T, R]: ...


@overload
def workflow(**options: Unpack[_Options]) -> _Decorator: ...


def workflow(function: Callable[..., Any] | None = None, /, **options: Unpack[_Options]) -> Any:
    """Make a workflow from an async function of `(flow, input)`. It works as a decorator, with or without arguments.

    The name is the function's, and `does` is the start of its docstring, unless they are given. The input is a prompt,
    or of any type that a tool can take. Raises `ConfigError` for a function that is not async, or whose input or result
    could not be stored. On a method, it gives each instance a workflow of its own.
    """
    refuse_unknown("option", options, _Options.__optional_keys__)
    here = inspect.currentframe()
    caller = here.f_back if here else None
    del here  # a frame that holds itself waits for the garbage collector
    scope = dict(caller.f_locals) if caller and caller.f_locals is not caller.f_globals else {}

    def make(function: Callable[..., Any]) -> Any:
        if inspect.isfunction(function) and next(iter(inspect.signature(function).parameters), None) == "self":
            return functools.cached_property(lambda self: Workflow(function.__get__(self), scope, options))
        return Workflow(function, scope, options)

    return make if function is None else make(function)
