"""All that a turn knows of the runtime around it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec
import trio

from .._base._callbacks import invoke, logger
from .._base._messages import Model
from .._base._records import Record
from .._base._results import ToolResult
from .._base._state import AgentState, Call
from ..tools import Tool
from ._definition import AgentDef, Callback, Hooks


class Setup(msgspec.Struct):
    """An agent's definition, with what it inherits from its ancestors and its runtime."""

    definition: AgentDef
    hooks: Hooks
    guardrails: tuple[Callback, ...]
    wait_for: Callback | None
    on_metric: Callback | None
    can_park: bool
    max_tool_output_chars: int
    shutdown_ms: float
    model: Model | None = None  # from the first turn on


class Seat(Protocol):
    """A limit stops a turn by cancelling it, so each `await` here may raise `Cancelled` and nothing else of note."""

    setup: Setup
    model: Model
    durable: bool
    deltas: list[str]  # of the reply that is being streamed

    @property
    def agent(self) -> AgentState: ...

    @property
    def listening(self) -> bool: ...

    @property
    def record(self) -> Callable[[Record], None]:
        """Change the agent's state. Nothing else does."""

    async def flush(self) -> None:
        """Make the records so far durable, or raise `StoreError`."""

    def emit_text(self, delta: str) -> None: ...

    def emit_retry(self, error: Exception, delay: float) -> None: ...

    async def admit_step(self) -> None:
        """Return if the budget allows another model call."""

    async def acquire(self, prompt_tokens: int, max_output_tokens: int | None) -> None:
        """Reserve a call's likely cost, then take a model slot."""

    def release(self, cost: int | None) -> None:
        """Give both back. `cost` is what the attempt was charged."""

    def enforce(self) -> None:
        """Stop the other turns under a token cap that has run out."""

    async def admit_calls(self, wanted: int) -> None:
        """Return if tools may run. Of the `wanted` new calls, those within the cap are marked as admitted."""

    def busy(self, change: int) -> None:
        """Count strands of work in or out. A wall clock runs while there is one under it."""

    def asking(self, change: int) -> None:
        """Count a strand that waits for a `wait_for` in or out."""

    async def run_tool(self, call: Call, tool: Tool, prepared: dict[str, Any]) -> ToolResult | None:
        """Run the tool with a context that can delegate. `None` if it parked on a child."""

    async def dismiss(self, children: Sequence[AgentState]) -> None:
        """Close what a finished call has left open."""

    def label(self) -> dict[str, Any]:
        """The fields that tell every metric where it comes from."""

    def call_id(self, call: Call) -> str: ...


async def report(seat: Seat, metric: dict[str, Any], *, ending: bool = False) -> None:
    """Hand a metric to `on_metric`, which cannot fail the turn. If the turn is `ending`, it is shielded and bounded."""
    assert seat.setup.on_metric
    try:
        with trio.move_on_after(seat.setup.shutdown_ms / 1000 if ending else float("inf"), shield=ending):
            await invoke(seat.setup.on_metric, metric | seat.label())
    except Exception:
        logger.exception("on_metric of %s raised", seat.agent.id)


def ms_since(start: float) -> float:
    return (trio.current_time() - start) * 1000
