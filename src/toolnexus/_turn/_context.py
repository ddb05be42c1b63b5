"""All that a turn knows of the runtime around it."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Protocol

import trio

from .._definitions._definition import Callback, Setup
from .._journal._records import Record
from .._journal._state import AgentState, Call
from .._util._callbacks import invoke, logger
from .._values._budget import Estimate
from .._values._errors import ConfigError
from .._values._model import Model, ModelCall, Reply, Usage
from .._values._quote import Demand
from .._values._results import Request, ToolResult
from .._values._tool_context import ToolContext
from ..tools import Tool


class TurnContext(Protocol):
    """A limit stops a turn by cancelling it, so each `await` here may raise `Cancelled` and nothing else of note."""

    setup: Setup
    model: Model
    durable: bool
    capped: bool  # by a budget for tokens, money, tool calls or time
    turn_cap: int  # its `max_turns` when it began
    reserves: bool  # a cap or an allowance binds its model calls
    needs_price: bool  # a cap in dollars binds it
    failure: Exception | None  # it ends the turn once the calls under way have ended
    on_output: tuple[Callback, ...]  # the checks of its replies
    deltas: list[str]  # of the reply that is being streamed

    @property
    def agent(self) -> AgentState: ...

    @property
    def deps(self) -> Any: ...

    @property
    def listening(self) -> bool: ...

    @property
    def reads_mail_before_answering(self) -> bool:
        """Whether the turn must read the inbox before it answers, because a later wake may never come."""

    @property
    def record(self) -> Callable[[Record], None]:
        """Change the agent's state. Nothing else does."""

    async def flush(self) -> None:
        """Make the records so far durable, or raise `StoreError`."""

    def emit_text(self, delta: str) -> None: ...

    def emit_reasoning(self, delta: str) -> None: ...

    def emit_retry(self, error: Exception, delay: float) -> None: ...

    async def admit_model_call(self) -> None:
        """Return if the budget allows another model call."""

    async def complete(self, call: ModelCall, keep: Callable[[Reply], None]) -> Reply:
        """Call the model, `keep` its reply before the turn can be cancelled, and charge the allowances."""

    def note_no_price(self) -> None:
        """Note that the model has no price, so that no other call of this run or map uses it."""

    def likely_usd(self) -> Decimal | None:
        """The assumed cost of the current attempt if its model has no price: that of the most expensive call so far."""

    async def wait_for_tasks(self) -> bool:
        """Wait while background tasks run. True once the turn can go on, False if it has to park."""

    def next_change(self) -> Awaitable[None]:
        """Wait for the next message to the handle, or the next `notify`."""

    def notify(self) -> None: ...

    def context_for_hook(self) -> ToolContext: ...

    async def acquire(self, demand: Demand | None, cut_text: str, batched: bool) -> int:
        """Reserve a call's cost, take a model slot, and return the budget's output limit for the call, or 0.

        If a reply was cut and there is no more room for it, the turn ends with `cut_text`.
        """

    def release(self, charged: Estimate | None, usage: Usage | None) -> None:
        """Release the reservation."""

    def release_slot(self) -> None: ...

    def enforce(self) -> None:
        """Stop the other turns under a cap on tokens or money that has run out."""

    async def admit_calls(self, wanted: int) -> None:
        """Return if tools may run. Of the `wanted` new calls, those within the cap are marked as admitted."""

    def busy(self, change: int) -> None:
        """Count active operations, such as tool calls, in or out. A wall clock runs while there is one under it."""

    def asking(self, change: int) -> None:
        """Count a call that waits for a `wait_for` in or out. It is not active meanwhile."""

    def leave_open(self, request: Request) -> None:
        """The request is now the host's to answer, until it expires."""

    def run_tool(self, call: Call, tool: Tool, prepared: dict[str, Any]) -> Awaitable[ToolResult | None]:
        """Run the tool with a context that can delegate. `None` if it parked on a child."""

    def call_back(self, callback: Callable[[Any], Any], argument: object) -> Awaitable[Any]:
        """Call a hook, a guardrail or a `verify`. An agent that it runs counts against this one."""

    async def close_children(self, children: Sequence[AgentState]) -> None:
        """Close what a finished call has left open."""

    def label(self) -> dict[str, Any]:
        """The fields that tell every metric where it comes from."""

    def call_id(self, call: Call) -> str: ...


async def report(context: TurnContext, metric: dict[str, Any], *, ending: bool = False) -> None:
    """Hand a metric to `on_metric`, which cannot fail the turn. If the turn is `ending`, it is shielded and bounded."""
    assert context.setup.on_metric
    try:
        with trio.move_on_after(context.setup.shutdown_ms / 1000 if ending else float("inf"), shield=ending):
            await invoke(context.setup.on_metric, metric | context.label())
    except Exception:
        logger.exception("on_metric of %s raised", context.agent.id)


NO_SPAN = contextlib.nullcontext()


@contextlib.contextmanager
def span(context: TurnContext, start: dict[str, Any]) -> Iterator[None]:
    """Run the block inside `on_metric.span(start)`, which can no more fail the turn than `on_metric` can."""
    assert context.setup.span
    stack = contextlib.ExitStack()
    try:
        stack.enter_context(context.setup.span(start | context.label()))
    except Exception:
        logger.exception("on_metric.span of %s raised", context.agent.id)
    try:
        yield
    finally:
        try:
            stack.close()
        except Exception:
            logger.exception("on_metric.span of %s raised", context.agent.id)


def usage_details(usage: Usage) -> dict[str, Any]:
    names = "cache_read_tokens", "cache_write_tokens", "reasoning_tokens"
    return {name: getattr(usage, name) for name in names} | {"cost_usd": usage.cost}


def as_float(usd: Decimal | None) -> float | None:
    """For a metric, which holds only what JSON can."""
    return None if usd is None else float(usd)


def no_price(model: str) -> ConfigError:
    return ConfigError(
        f"a cap in dollars cannot hold, as the model {model!r} has no price and reports no cost: "
        "give LLM(price={'input': ..., 'output': ...}) or price under [llm] in a team file, "
        "or install the extra 'prices' for a well-known model"
    )


def ms_since(start: float) -> float:
    return (trio.current_time() - start) * 1000
