"""`TaskResult`: the result of a run or a wake."""

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic

import attrs
import msgspec

from .._journal._state import AgentState, Outcome, Receipt, Status, is_for_host
from .._journal._state_parts import Spend
from .._values._errors import ConfigError, ProviderError, StepFailed, ToolnexusError, UnknownRequest, WorkflowChanged
from .._values._results import Request, ToolResult
from ._definition import AgentDef

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    OutputT = TypeVar("OutputT", covariant=True, default=None)
else:
    from typing import TypeVar

    OutputT = TypeVar("OutputT", covariant=True)  # a default needs Python 3.13


class TokenUsage(msgspec.Struct, frozen=True, gc=False):
    """Billed tokens. `input_tokens` includes the cached tokens, and `output_tokens` includes the reasoning tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __getitem__(self, name: str) -> int:
        """Read a field by name, as with the `usage` dict of a `RunResult`."""
        return int(msgspec.structs.asdict(self)[name])


@attrs.frozen(kw_only=True)
class TaskResult(Generic[OutputT]):
    """The result of a run or a wake.

    `output` is set when an agent with an output type is `done`. `limit` is set when the status is `incomplete`, `error`
    when it is `error`, and `requests` when it is `pending`. `runtime` is the `AgentRuntime`, on which you can call
    `resume`. `agent` is the agent that gave the result, which after a handoff is not the one that was asked.

    The counts cover the handle's whole life. They include its subtree, except for `turns` and `own_tokens`. `cost_usd`
    is `None` if any call had no price.
    """

    text: str
    status: Status
    limit: str | None
    error: BaseException | None
    output: OutputT | None
    requests: list[Request]
    turns: int
    total_tokens: int
    own_tokens: int
    estimated_tokens: int
    runtime: Any = attrs.field(repr=False, eq=False)
    run_id: str
    agent: str = ""
    cost_usd: Decimal | None = None
    usage: TokenUsage = attrs.Factory(TokenUsage)
    _messages: Sequence[dict[str, Any]] = attrs.field(default=(), alias="_messages", repr=False, eq=False)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the transcript at the time of the result. To continue, pass it as the next run's `history`."""
        return list(msgspec.to_builtins(self._messages))

    @property
    def is_error(self) -> bool:
        """Whether the status is anything other than `done` or `pending`."""
        return self.status not in ("done", "pending")

    @property
    def pending(self) -> Request | None:
        """The first open request in call order, or `None`."""
        return self.requests[0] if self.requests else None


def make_result(
    runtime: object,
    run_id: str,
    agent: AgentState,
    definition: AgentDef | None,
    outcome: Outcome,
    error: BaseException | None = None,
) -> TaskResult[Any]:
    name = outcome.agent or agent.speaker_name
    is_parked = outcome.status == "pending" and agent.turn
    requests = (
        [each.for_results() for each in agent.turn.requests if is_for_host(each.request)]
        if is_parked and agent.turn
        else []
    )
    return TaskResult(
        text=outcome.text,
        status=outcome.status,
        limit=outcome.limit,
        error=error or _stored_error(outcome),
        output=_output(definition, name, outcome),
        agent=name,
        requests=requests,
        turns=agent.spend.turns,
        total_tokens=agent.spend.total_tokens,
        own_tokens=agent.spend.own_tokens,
        estimated_tokens=agent.spend.estimated_tokens,
        runtime=runtime,
        run_id=run_id,
        cost_usd=None if agent.spend.unpriced else agent.spend.priced_usd,
        usage=TokenUsage(
            agent.spend.prompt_tokens,
            agent.spend.completion_tokens,
            agent.spend.cache_read_tokens,
            agent.spend.cache_write_tokens,
            agent.spend.reasoning_tokens,
        ),
        _messages=agent.transcript.messages.copy(),
    )


def recorded_result(
    runtime: object,
    run_id: str,
    definition: AgentDef | None,
    receipt: Receipt,
    messages: Sequence[dict[str, Any]],
    requests: Sequence[Request] = (),
) -> TaskResult[Any]:
    outcome, usage = receipt.outcome, receipt.usage
    return TaskResult(
        text=outcome.text,
        status=outcome.status,
        limit=outcome.limit,
        error=_stored_error(outcome),
        output=_output(definition, outcome.agent, outcome),
        agent=outcome.agent or (definition.as_agent("").name if definition else ""),
        requests=list(requests),
        turns=receipt.turns,
        total_tokens=usage.total_tokens,
        own_tokens=receipt.own_tokens,
        estimated_tokens=receipt.estimated_tokens,
        runtime=runtime,
        run_id=run_id,
        cost_usd=usage.cost,
        usage=TokenUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
            usage.reasoning_tokens,
        ),
        _messages=list(messages),
    )


def _output(definition: AgentDef | None, name: str, outcome: Outcome) -> Any:
    if definition and definition.body:
        return definition.body.output(outcome.text, outcome.is_text) if outcome.status == "done" else None
    output = definition and definition.as_agent(name).output
    if output and outcome.status == "done" and outcome.text:  # a compaction has no text
        return output.value(outcome.text)
    return None


def _stored_error(outcome: Outcome) -> Exception | None:
    """A journal keeps no exception."""
    if outcome.status != "error":
        return None
    kinds = {kind.__name__: kind for kind in (ProviderError, ConfigError, UnknownRequest, StepFailed, WorkflowChanged)}
    return kinds.get(outcome.error or "", ToolnexusError)(outcome.text)


def for_caller(name: str, ended: Outcome, spend: Spend | TaskResult[Any]) -> ToolResult:
    """What the model that delegated sees of its child: the final text, and nothing of the transcript."""
    metadata = {"agent": name, "turns": spend.turns, "totalTokens": spend.total_tokens}
    return ToolResult(ended.for_caller(), ended.status != "done", metadata)
