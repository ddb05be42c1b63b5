"""An agent: a system prompt, a scoped set of tools and a model loop."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Unpack

from .. import _host
from .._definitions._definition import AgentDef, Body, Completion, check_callback, check_functions, check_hooks
from .._definitions._history import History, check_history
from .._definitions._options import RunOptions, check_count, check_options
from .._definitions._recipe import recipe
from .._definitions._result import OutputT, TaskResult
from .._util._either_loop import callable_from_asyncio
from .._values._budget import Budget, check_budget
from .._values._errors import ConfigError, refuse_unknown
from .._values._media import Prompt
from .._values._results import Answer, Request
from .._values._text import check_name
from .._values._tool_context import ToolContext
from ..models import LLM
from ..models._llm import as_llm
from ..tools import Tool
from ._registry import build_registry, tools_by_name
from ._tools import AgentTool

if TYPE_CHECKING:
    from ._resuming import StoredRun


class Agent(Generic[OutputT]):
    """The definition of an agent. It holds no state, and can run many times at once.

    `does` tells a delegating model what the agent is for. The agent has only the tools in `uses={"tools": [...]}`, plus
    `task` if it has a `team` and `handoff` if it has `handoffs`. `soul` is the system prompt, or a function that makes
    it from the deps; `soul_file` overrides it with a file's text. docs/api.md describes the other arguments.
    """

    _body: Body | None = None

    def __init__(
        self,
        name: str,
        *,
        does: str,
        uses: Mapping[str, Iterable[Tool]] | None = None,
        soul: str | Callable[[Any], Any] | None = None,
        soul_file: str | os.PathLike[str] | None = None,
        team: Iterable["Agent[Any]"] | None = None,
        handoffs: Iterable["Agent[Any]"] | None = None,
        budget: Budget | None = None,
        model: str | LLM | Mapping[str, Any] | None = None,
        wait_for: Callable[[Request], Any] | None = None,
        on_spawn: Callable[["_host.Handle"], Any] | None = None,
        on_close: Callable[["_host.Handle", str], Any] | None = None,
        hooks: Any = None,
        on_metric: Callable[[dict[str, Any]], Any] | None = None,
        guardrails: Sequence[Callable[[dict[str, Any]], Any]] | None = None,
        on_input: Sequence[Callable[[dict[str, Any]], Any]] | None = None,
        on_output: Sequence[Callable[[dict[str, Any]], Any]] | None = None,
        completion: Completion | None = None,
        output: type[OutputT] | None = None,
        max_invalid_outputs: int | None = None,
        background: bool = False,
        reminders: bool = False,
        scripts: bool = False,
    ) -> None:
        self.name = check_name("agent", name)
        self.does: str = _typed("does", does, str)
        self.soul: str | Callable[[Any], Any] | None = _typed("soul", soul, str, Callable, None)
        self.soul_file = _typed("soul_file", soul_file, str, os.PathLike, None)
        refuse_unknown("key in uses", _typed("uses", uses, Mapping, None) or (), ["tools"])
        self.uses = {key: list(tools) if isinstance(tools, Iterator) else tools for key, tools in (uses or {}).items()}
        members = _typed("team", team, Iterable, None) or ()
        self.team: list[Agent[Any]] = [_typed("a member of team", member, Agent) for member in members]
        targets = _typed("handoffs", handoffs, Iterable, None) or ()
        self.handoffs: list[Agent[Any]] = [_typed("a member of handoffs", target, Agent) for target in targets]
        self.budget = budget and check_budget(budget)
        self.model: str | LLM | None = model if isinstance(model, str | None) else as_llm(model)
        self.wait_for = check_callback("wait_for", wait_for)
        self.on_spawn = check_callback("on_spawn", on_spawn)
        self.on_close = check_callback("on_close", on_close)
        self.on_metric = check_callback("on_metric", on_metric)
        check_hooks(hooks)
        self.hooks = hooks
        self.guardrails = list(check_functions("guardrails", guardrails))
        self.on_input = list(check_functions("on_input", on_input))
        self.on_output = list(check_functions("on_output", on_output))
        self.completion = _typed("completion", completion, Completion, None)
        self.background: bool = _typed("background", background, bool)
        self.reminders: bool = _typed("reminders", reminders, bool)
        self.scripts: bool = _typed("scripts", scripts, bool)
        self.max_invalid_outputs: int | None = None
        if max_invalid_outputs is not None:
            self.max_invalid_outputs = check_count("max_invalid_outputs", max_invalid_outputs, 1)
        self._output = output
        self._output_type = None
        if output is not None:
            from ..tools._output import OutputType

            self._output_type = OutputType(output)
        tools_by_name(self)

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    @property
    def output(self) -> type[OutputT] | None:
        """The type of the agent's answer, or `None` if the answer is plain text."""
        return self._output

    def registry(self) -> dict[str, AgentDef]:
        """Return the definitions of this agent, its team and its handoffs, recursively, by name.

        Reads each `soul_file` now.
        """
        return build_registry(self)

    def recipe(self, llm: LLM | Mapping[str, Any] | None = None) -> str:
        """Return a digest of all that shapes this agent's answers in a runtime with this `llm`.

        That is its soul, model, request parameters, output, tools, checks, team and handoffs.
        A job keeps its answers under this digest.
        """
        return recipe(build_registry(self)[self.name], None if llm is None else as_llm(llm))

    @callable_from_asyncio
    async def run(
        self, prompt: Prompt, *, history: History | None = None, detached: bool = False, **options: Unpack[RunOptions]
    ) -> TaskResult[OutputT]:
        """Run the agent on a prompt in a new runtime, and return the result.

        When this call returns or is cancelled, nothing is left running. If the agent fails, the result says so; only a
        mistake in the options raises. `history` is an earlier transcript to continue, such as a result's `messages`.

        With a store, repeating a `run_id` returns the recorded result or the open requests, or continues an unfinished
        run from its last step.

        Inside a tool, the run counts against the caps, allowances and guardrails of the tool's agent, and in that
        agent's result. With `detached=True` it does not.
        """
        checked = check_options(options)
        budget = checked.pop("budget", None)
        return await _host.run_once(
            build_registry(self),
            self.name,
            prompt,
            checked,
            budget=budget,
            history=None if history is None else check_history(history, bool(self.soul or self.soul_file)),
            detached=detached,
        )

    def stream(
        self, prompt: Prompt, *, history: History | None = None, detached: bool = False, **options: Unpack[RunOptions]
    ) -> "AbstractAsyncContextManager[_host.Stream[OutputT]]":
        """Like `run`, but as an `async with` block that yields a `Stream` of the whole tree's events.

        Leaving the block early cancels the run.
        """
        registry, checked = build_registry(self), check_options(options)
        budget = checked.pop("budget", None)
        earlier = None if history is None else check_history(history, bool(self.soul or self.soul_file))
        return _host.open_stream(
            lambda attach: _host.run_once(
                registry, self.name, prompt, checked, budget=budget, history=earlier, attach=attach, detached=detached
            )
        )

    @callable_from_asyncio
    async def resume(
        self, *answers: Answer, detached: bool = False, **options: Unpack[RunOptions]
    ) -> TaskResult[OutputT]:
        """Answer requests of a stored run, from any process, and continue the run to its next result.

        The run may be that of `run`, of an `AgentRuntime`, or of a conversation, whose key is its `run_id`. `budget`
        tightens, for good, the caps of the agent at the top of the request's delegation chain.

        Raises `UnknownRequest` for a request that is not open, and `RunLocked` while another process has the run. A
        conversation is waited for, up to 30 seconds.
        """
        return await self._stored_run(options).answer(answers, detached, None)

    def stream_resume(
        self, *answers: Answer, detached: bool = False, **options: Unpack[RunOptions]
    ) -> "AbstractAsyncContextManager[_host.Stream[OutputT]]":
        """Like `resume`, but as an `async with` block that yields a `Stream`, as `stream` does."""
        return _host.open_stream(functools.partial(self._stored_run(options).answer, answers, detached))

    def _stored_run(self, options: RunOptions) -> "StoredRun":
        from ._resuming import StoredRun

        if options.get("store") is None or options.get("run_id") is None:
            raise ConfigError("resume needs the run's store and run_id; with no store, use result.runtime.resume")
        checked = check_options(options)
        return StoredRun(self, checked, checked.pop("budget", None))

    def as_tool(self, **options: Unpack[RunOptions]) -> Tool:
        """Return a tool that runs this agent.

        When another agent calls the tool, this agent becomes the caller's child, and inherits any options not given
        here.
        """
        return AgentTool(build_registry(self), self.name, check_options(options))

    def as_tool_with(self, options_for: Callable[[ToolContext], Any]) -> Tool:
        """Like `as_tool`, but compute the options for each call: `options_for` receives the call's `ToolContext`."""
        return AgentTool(build_registry(self), self.name, check_callback("as_tool_with's argument", options_for))


agent = Agent


def _typed(name: str, value: Any, *kinds: Any) -> Any:
    if not any(value is None if kind is None else isinstance(value, kind) for kind in kinds):
        raise ConfigError(f"{name} must be of type {kinds[0].__name__}, not {type(value).__name__}")
    return value
