"""A function as the body of a handle: what it takes and gives, and how a turn runs it."""

import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import trio

from ..._journal._records._plans import Returned, ToBeRetried
from ..._journal._state import Outcome
from ..._journal._state_parts import Content
from ..._runtime._nesting import run_tool
from ..._runtime._tree import Cell
from ..._runtime._turn_context import CellContext
from ..._turn._checks import Checks
from ..._util._asyncio import TrioHost
from ..._util._callbacks import callers_loop, invoke, is_async
from ..._util._tasks import ki_protected, plain_nursery, uninterrupted
from ..._values._errors import ConfigError
from ..._values._media import Prompt
from ...tools._signature import innermost
from ._branch import Branch
from ._execution import STEPS_PER_PASS, Execution, Left
from ._flow import Flow
from ._program import Program
from ._reuse import reusable_for
from ._steps import Work
from ._tasks import AsyncioTasks, TrioTasks
from ._values import PromptType, TypedInput, ValueType, evaluated


@ki_protected
class FunctionBody:
    """Raises `ConfigError` for a function that cannot be a workflow."""

    def __init__(self, name: str, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        if not is_async(function):
            raise ConfigError(f"the workflow {name!r} must be an async function: write `async def`")
        self._function, self._scope = function, scope
        signature = inspect.signature(function)
        given = [each for each in signature.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD][:2]
        try:
            signature.bind(*given)
            signature.bind_partial(None)
        except TypeError:
            raise ConfigError(
                f"the workflow {name!r} must take (flow) or (flow, input): put more in one type"
            ) from None
        self._takes_input = len(given) > 1
        self.default = given[1].default if self._takes_input else ""

        def annotation(hint: Any) -> Any:
            return evaluated(f"the workflow {name!r}", hint, function, scope)

        self.input = _input_type(f"the input of {name}", annotation(given[1].annotation) if self._takes_input else Any)
        self.returns = ValueType(f"the result of {name}", annotation(signature.return_annotation))

    def to_content(self, given: object) -> Content:
        return self.input.to_content(given)

    def output(self, text: str, is_text: bool) -> Any:
        return self.returns.load(text, is_text)

    def ingredients(self) -> Iterator[object]:
        """The texts in the function and in its helpers, and the agents and tools that they name."""
        functions = [innermost(self._function)[0]]
        for function in functions:  # it grows
            codes = [function.__code__] if isinstance(function, types.FunctionType) else []
            named = list(inspect.getclosurevars(function).nonlocals.values()) if codes else []
            for code in codes:  # and so does this
                codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
                yield from (each for each in code.co_consts if isinstance(each, str) and each != function.__doc__)
                named += (function.__globals__[name] for name in code.co_names if name in function.__globals__)
            for value in named:
                if isinstance(value, types.FunctionType):
                    if value.__module__ == function.__module__ and value not in functions:
                        functions.append(value)
                elif hasattr(type(value), "registry") and hasattr(value, "does"):
                    yield value.registry()[value.name]
                else:
                    yield value

    async def run(self, cell: Cell, context: CellContext) -> Outcome:
        agent = cell.agent
        assert agent.plan is not None
        args = [self.input.from_content(agent.transcript.latest_prompt or "")] if self._takes_input else []
        # A model's context is no reason to cut a value that only code will read.
        context.setup = msgspec.structs.replace(context.setup, max_tool_output_chars=sys.maxsize)
        work = Work(cell, context, agent.plan, await reusable_for(cell, agent.plan))
        values: list[Any] = []
        errors: list[Exception] = []
        # The function is cancelled only once the execution knows why, so that no step takes that for its own cancel.
        scope, hop = trio.CancelScope(shield=True), callers_loop.get()
        tasks = AsyncioTasks(hop, lambda it: type(it) is Flow and it._branch.program is program) if hop else TrioTasks()

        async def call_function() -> None:
            tasks.top = trio.lowlevel.current_task()
            try:
                with scope:
                    values.append(await run_tool(cell, invoke, self._function, Flow(Branch(program)), *args))
            except BaseException as error:
                if not execution.has_left and (steps := program.steps_to_retry(error)):
                    context.record(ToBeRetried(steps))
                if isinstance(error, Exception):
                    errors.append(error)
                elif not (execution.has_left and _is_only_left(error)):
                    raise
            finally:
                if hop and execution.has_left:  # or each parking would leave another set of them
                    await uninterrupted(tasks.cancel_strays)
                execution.has_returned = True
                cell.notify()

        async with plain_nursery() as nursery:
            execution = Execution(work, tasks, nursery)
            program = Program(execution, TrioHost(nursery) if hop else None, self._scope)
            for count, step in enumerate(agent.plan.steps, 1):
                execution.replay.load(step)
                if not count % (STEPS_PER_PASS * 16):
                    await trio.lowlevel.checkpoint()
            nursery.start_soon(call_function, name=agent.id)
            try:
                outcome = await execution.dispatch()
            finally:
                execution.leave()
                scope.cancel()
            nursery.cancel_scope.cancel()
        if outcome:
            return outcome
        if errors:
            raise errors[0]
        text, is_text = self.returns.dump(values[0])
        if text and context.on_output:
            checks = Checks(context.on_output, agent.name, cell.tree.run_id, cell.deps)
            if isinstance(checked := await checks.run(text, context.call_back), Outcome):
                return checked
            self.returns.load(text := checked, is_text)
        if text and context.listening:
            context.emit_text(text)
        context.record(Returned(text))
        return Outcome("done", text, is_text=is_text)


def _input_type(what: str, annotation: Any) -> PromptType | TypedInput:
    if annotation in (str, Prompt, Any):
        return PromptType(what, takes_media=annotation is not str, takes_values=annotation is Any)
    return TypedInput(what, annotation)


def _is_only_left(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split((Left, Exception))[1] is None
    return isinstance(error, Left)
