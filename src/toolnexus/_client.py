"""`Client`: a single agent without a name or a team. It runs on the same runtime as any other agent."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Self

import attrs
import msgspec

from ._definitions._definition import AgentDef
from ._definitions._history import check_history
from ._definitions._options import Options, check_options
from ._definitions._result import TaskResult
from ._host._agent_runtime import AgentRuntime
from ._host._single_run import run_once
from ._journal._state import Status
from ._runtime._calling import Stream, open_stream
from ._runtime._events import Event
from ._runtime._spawning import resolve_model
from ._runtime._tree import Cell
from ._turn._arguments import summary
from ._util._callbacks import invoke, on_trio
from ._util._either_loop import callable_from_asyncio
from ._util._tasks import protected_context
from ._values._budget import Budget
from ._values._errors import ConfigError, ProviderError, describe, refuse_unknown
from ._values._media import Prompt
from ._values._results import Request
from .models import LLM
from .tools import Tool, Toolkit

_NAME = "client"


@attrs.frozen(kw_only=True)
class RunResult:
    """The result of `Client.run`. To continue the conversation, pass `messages` as the next run's `history`."""

    text: str
    status: Status
    limit: str | None
    error: BaseException | None
    pending: Request | None
    messages: list[dict[str, Any]]
    tool_calls: list[dict[str, Any]]
    tool_call_count: int
    turns: int
    usage: dict[str, int]
    model: str
    runtime: AgentRuntime = attrs.field(repr=False, eq=False)


class ClientStream:
    """An async iterator over the events of one `Client.stream` call."""

    def __init__(self, events: Stream[Any], finish: Callable[[TaskResult[Any]], RunResult]) -> None:
        self._events = events
        self._finish = finish

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await anext(self._events)

    @property
    def result(self) -> RunResult:
        """The `RunResult`, available after the last event. Raises `ProviderError` if the model call failed."""
        return self._finish(self._events.result)


class Client:
    """A model with a system prompt and options. Create a client with `create_client` or `create_in_process_client`."""

    def __init__(self, _definition: AgentDef, _options: Mapping[str, Any]) -> None:
        self._definition = _definition
        self._options = _options

    @callable_from_asyncio
    async def run(
        self,
        prompt: Prompt,
        toolkit: Toolkit | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        *,
        detached: bool = False,
    ) -> RunResult:
        """Call the model and run the toolkit's tools, until the model answers or a limit is reached.

        `history` is an earlier transcript to continue, and `detached` is as for `Agent.run`. Raises `ProviderError` if
        a model call fails.
        """
        cells: list[Cell] = []
        result = await self._run(prompt, toolkit, history, cells.append, detached)
        return self._finish(cells[0], result)

    @protected_context
    async def stream(
        self,
        prompt: Prompt,
        toolkit: Toolkit | None = None,
        history: Iterable[Mapping[str, Any]] | None = None,
        *,
        detached: bool = False,
    ) -> AsyncIterator[ClientStream]:
        """Like `run`, but as an `async with` block that yields the events. Leaving the block early cancels the run."""
        cells: list[Cell] = []

        async def run(listen: Callable[[Cell], None]) -> TaskResult[Any]:
            def attach(cell: Cell) -> None:
                cells.append(cell)
                listen(cell)

            return await self._run(prompt, toolkit, history, attach, detached)

        async with open_stream(run) as events:
            yield ClientStream(events, lambda result: self._finish(cells[0], result))

    async def _run(
        self,
        prompt: Prompt,
        toolkit: Toolkit | None,
        history: Iterable[Mapping[str, Any]] | None,
        attach: Callable[[Cell], None],
        detached: bool,
    ) -> TaskResult[Any]:
        if not isinstance(toolkit, Toolkit | None):
            raise ConfigError(
                f"toolkit must be a Toolkit from create_toolkit or open_toolkit, not {type(toolkit).__name__}"
            )
        tools: dict[str, Tool] = {tool.name: tool for tool in toolkit.tools()} if toolkit else {}
        registry = {_NAME: attrs.evolve(self._definition, tools=tools)}
        return await run_once(
            registry,
            _NAME,
            prompt,
            self._options,
            history=check_history(history or ()),
            attach=attach,
            detached=detached,
        )

    def _finish(self, cell: Cell, result: TaskResult[Any]) -> RunResult:
        if isinstance(result.error, ProviderError):
            raise result.error
        calls = [summary(call) for call in cell.agent.latest.calls_made if call.result]
        names = "prompt_tokens", "completion_tokens", "total_tokens"
        return RunResult(
            text=result.text,
            status=result.status,
            limit=result.limit,
            error=result.error,
            pending=result.pending,
            messages=msgspec.to_builtins(cell.agent.transcript.messages),
            tool_calls=calls,
            tool_call_count=len(calls),
            turns=result.turns,
            usage={name: getattr(cell.agent.spend, name) for name in names},
            model=resolve_model(cell, self._definition).name,
            runtime=result.runtime,
        )


def create_client(*, system_prompt: str | None = None, max_turns: int | None = None, **options: Any) -> Client:
    """Create a `Client` for a model behind an HTTP endpoint.

    `options` are the fields of `LLM`, such as `base_url`, and those of `RunOptions`.
    """
    fields = attrs.fields_dict(LLM)
    refuse_unknown("option", options, [*fields, *Options.__struct_fields__, "system_prompt", "max_turns"])
    llm = {name: value for name in fields if (value := options.pop(name, None)) is not None}
    if llm and options.get("llm") is not None:
        raise ConfigError(f"give llm, or its fields such as {next(iter(llm))}, not both")
    return _client(None, system_prompt, max_turns, {**options, "llm": llm or options.get("llm")})


def create_in_process_client(
    *,
    generate: Callable[[dict[str, Any]], Any],
    model: str | None = None,
    system_prompt: str | None = None,
    max_turns: int | None = None,
    **options: Any,
) -> Client:
    """Create a `Client` whose model is the function `generate`, as with the option `in_process`."""
    return _client(model, system_prompt, max_turns, {**options, "in_process": generate})


def _client(model: str | None, system_prompt: str | None, max_turns: int | None, options: dict[str, Any]) -> Client:
    checked = check_options(options)
    if "in_process" in checked:
        checked["in_process"] = _as_provider(checked["in_process"])
    return Client(AgentDef(_NAME, "", system_prompt, model, Budget(max_turns=max_turns), {}, {}), checked)


def _as_provider(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `generate` so that its exceptions become `ProviderError`."""

    @on_trio
    async def provider(request: dict[str, Any]) -> Any:
        try:
            return await invoke(generate, request, blocking=True)
        except ProviderError:
            raise
        except Exception as error:
            raise ProviderError(f"the in-process model failed: {describe(error)}") from error

    return provider
