"""A message's result, as its row keeps it."""

from typing import Any

import msgspec

from ..._definitions._result import TaskResult
from ..._journal._state import AgentState, Outcome, Receipt
from ..._turn._approval import is_expired
from ..._values._errors import describe
from ..._values._model import Usage
from ...stores._mail import Mail
from .._conversation import Resumer, Shared
from .._repeats import recorded
from .._storage import new_root


def receipt_of(result: TaskResult[Any]) -> Receipt:
    error = type(result.error).__name__ if result.error else None
    is_text, tokens = isinstance(result.output, str), result.usage
    outcome = Outcome(result.status, result.text, result.limit, error, result.agent, is_text=is_text)
    usage = Usage(
        tokens.input_tokens,
        tokens.output_tokens,
        result.total_tokens,
        cache_read_tokens=tokens.cache_read_tokens,
        cache_write_tokens=tokens.cache_write_tokens,
        reasoning_tokens=tokens.reasoning_tokens,
        cost=result.cost_usd,
    )
    requests = [request.id for request in result.requests]
    return Receipt(outcome, requests, result.turns, result.own_tokens, result.estimated_tokens, usage)


def failure(error: Exception) -> Outcome:
    return Outcome("error", describe(error), error=type(error).__name__)


def _is_open(agent: AgentState, id: str) -> bool:
    return id in agent.run.requests and not is_expired(agent.run.requests[id].request)


def stored_result(shared: Shared, mail: Mail, agent: AgentState | None) -> TaskResult[Any]:
    """The result of mail that has ended. `agent` is the conversation's, if it has had a turn."""
    agent, receipt = agent or new_root(), mail.body.receipt
    if receipt is None:
        assert mail.body.outcome is not None
        receipt = Receipt(
            mail.body.outcome,
            [],
            agent.spend.turns,
            agent.spend.own_tokens,
            agent.spend.estimated_tokens,
            agent.spend.usage(),
        )
    # A result that was `pending` stays so. Its requests may have been answered since, which has interrupted nothing.
    receipt = msgspec.structs.replace(receipt, requests=[id for id in receipt.requests if _is_open(agent, id)])
    return recorded(Resumer(shared.face, mail.key), mail.key, agent, shared.definition, receipt)
