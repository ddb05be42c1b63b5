"""What a `message_id` means when it comes again."""

from typing import Any

import msgspec

from .._actor._messages import CANCELLED
from .._actor._outcomes import BUDGET_LIMITS
from .._definitions._definition import AgentDef
from .._definitions._result import TaskResult, recorded_result
from .._journal._state import AgentState, Outcome, Receipt, is_for_host
from .._journal._state_parts import Origin
from .._turn._approval import is_expired
from .._values._errors import ConfigError
from .._values._results import for_host


def check_key(what: str, key: object) -> str:
    if not isinstance(key, str) or not 0 < len(key) <= 1024:
        shown = f"one of {len(key)}" if isinstance(key, str) else type(key).__name__
        raise ConfigError(f"{what} must be a text of 1 to 1,024 characters, not {shown}")
    return key


def stored_id(message_id: str) -> str:
    """It is spelled in ASCII, so that it comes back from a journal as it went in, whatever it holds."""
    return check_key("message_id", message_id).encode("unicode_escape").decode()


def given_id(stored: str) -> str:
    return stored.encode().decode("unicode_escape")


def check_is_same(origin: Origin, earlier_digest: str) -> None:
    """A repeat with no prompt stands for whatever the message said."""
    if origin.digest and earlier_digest and origin.digest != earlier_digest:
        raise ConfigError(f"the message_id '{origin.message_id}' came with another prompt before: use a new id")


def is_forgotten(receipt: Receipt) -> bool:
    """Whether the caller left before the model had said anything, so that the message can run as a new one."""
    return receipt.left_out and receipt.outcome.error == CANCELLED.error


def can_be_reopened(agent: AgentState) -> bool:
    """Whether the latest turn ended for a reason that may have passed: a cancel, the provider, or a cap."""
    outcome = agent.outcome
    if not (outcome and agent.latest.unfinished) or agent.is_active:
        return False
    if agent.plan and outcome.status == "error":
        return True
    if outcome.error == "ProviderError":  # what the provider has refused is not sent again
        return not any("refused" in message for message in agent.transcript.messages[-1:])
    return outcome.error == CANCELLED.error or outcome.limit in (*BUDGET_LIMITS, "maxChildren")


def recorded(
    runtime: object, key: str, agent: AgentState, definition: AgentDef | None, receipt: Receipt
) -> TaskResult[Any]:
    still_open = agent.run.requests
    requests = [for_host(still_open[id].request) for id in receipt.requests if id in still_open]
    requests = [request for request in requests if not is_expired(request)]
    is_settled = receipt.requests and not requests  # they have expired, or a later message has settled them
    requests = [request for request in requests if is_for_host(request)]
    if receipt.outcome.status == "pending" and is_settled and not (definition and definition.body):
        receipt = msgspec.structs.replace(receipt, outcome=Outcome("interrupted", receipt.outcome.text))
    return recorded_result(runtime, key, definition, receipt, agent.transcript.messages, requests)
