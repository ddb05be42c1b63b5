"""The two tools that run an agent: `task`, and the tool that `Agent.as_tool` returns."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from .. import _host
from .._definitions._definition import AgentDef
from .._definitions._options import NO_OPTIONS, check_options
from .._definitions._result import for_caller
from .._journal._state import Outcome
from .._util._callbacks import invoke, on_trio
from .._values._errors import ConfigError, InvalidArguments
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ..tools import Tool

_PROMPT = {"type": "string", "description": "The whole task. The agent sees nothing of your conversation."}


class Strings:
    """Arguments that are all required strings: too plain to load a schema validator for."""

    def __init__(self, properties: Mapping[str, object]) -> None:
        self._names = properties.keys()

    def prepare(self, args: object, written: str = "") -> dict[str, Any]:
        if not isinstance(args, dict) or args.keys() != self._names:
            raise InvalidArguments(f"give an object with exactly: {', '.join(self._names)}")
        for name, value in args.items():
            if not isinstance(value, str):
                raise InvalidArguments(f"{name} must be a string")
        return dict(args)

    def pinned(self, args: object, prepared: dict[str, Any] | None = None) -> dict[str, Any]:
        return self.prepare(args)

    def prepare_pinned(self, args: object, pinned: dict[str, Any]) -> dict[str, Any]:
        return self.prepare(pinned)


def describe_team(team: dict[str, AgentDef]) -> str:
    return "".join(f"\n- {name}: {team[name].does}" for name in sorted(team))


def team_arguments(team: dict[str, AgentDef]) -> dict[str, Any]:
    return {"agent": {"type": "string", "enum": sorted(team)}, "prompt": _PROMPT}


class DelegatingTool(Tool):
    _delegates = True

    def __init__(self, name: str, about: str, properties: dict[str, Any], execute: Callable[..., Any]) -> None:
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        super().__init__(name, about, schema, "agent", execute)
        self._arguments = Strings(properties)


class TaskTool(DelegatingTool):
    """Delegates to a member of the team."""

    _in_scripts = False  # each member is a function there

    def __init__(self, team: dict[str, AgentDef]) -> None:
        about = "Give a task to another agent, and get its answer. Several calls run at once. Agents:"
        super().__init__("task", about + describe_team(team), team_arguments(team), self._start)
        self._team = team

    def _start(self, prepared: dict[str, Any], ctx: ToolContext) -> Awaitable[ToolResult]:
        if prepared["agent"] not in self._team or ctx._delegator is None:
            return self._refuse(prepared, ctx)
        return ctx._delegator.delegate(self._team[prepared["agent"]], prepared["prompt"], NO_OPTIONS)

    async def _refuse(self, args: dict[str, Any], ctx: ToolContext) -> ToolResult:
        if ctx._delegator is None:
            return ToolResult("task runs only inside its agent's turn", True)
        return ToolResult(f"{args['agent']!r:.80} is not in your team: {', '.join(sorted(self._team))}", True)


class AgentTool(DelegatingTool):
    """Runs one agent: as a child of the calling agent, or in a new runtime if the host calls the tool."""

    def __init__(
        self, registry: dict[str, AgentDef], name: str, options: Mapping[str, Any] | Callable[[ToolContext], Any]
    ) -> None:
        super().__init__(name, registry[name].does, {"prompt": _PROMPT}, self._delegate)
        self._registry = registry
        self._definition = registry[name]
        self._options = options

    @on_trio
    async def _delegate(self, args: dict[str, Any], ctx: ToolContext) -> ToolResult:
        options = self._options
        if callable(options):
            given = await invoke(options, ctx)
            if not isinstance(given, Mapping | None):
                raise ConfigError(f"the function given to as_tool_with must return a dict, not {type(given).__name__}")
            options = check_options(given or {})
        if ctx._delegator:
            return await ctx._delegator.delegate(self._definition, args["prompt"], options)
        name, options = self._definition.name, {"deps": ctx.deps, **options}
        budget = options.pop("budget", None)
        result = await _host.run_once(self._registry, name, args["prompt"], options, budget=budget, keep_parked=False)
        if request := result.pending:
            problem = f"{request.tool} asks {request.prompt!r}, and nobody can answer: give as_tool a wait_for"
            return for_caller(name, Outcome("pending", problem), result)
        return for_caller(name, Outcome(result.status, result.text, result.limit), result)
