"""Builds the outcome of a turn. The actor decides when a turn ends; these functions decide its status and text."""

from collections.abc import Iterator

from .._definitions._definition import Setup
from .._definitions._result import for_caller
from .._journal._records import Finished
from .._journal._state import Outcome, Turn
from .._values._results import fit
from ._messages import INTERRUPTED, Close

BUDGET_LIMITS = ("maxTurns", "maxTokens", "maxToolCalls", "maxWallMs", "maxCost", "allowance")


def stopped_outcome(turn: Turn, reason: Outcome, setup: Setup | None, partial: str = "") -> Outcome:
    """The outcome of a turn that was told to end. A limit never discards a final answer that has already arrived."""
    if reason.status == "incomplete" and setup and setup.definition.is_answered(turn):
        return Outcome("done", turn.answer.text)
    text = partial or turn.answer.text
    text = f"{text}\n\n[{reason.text}]" if text and reason.text else text or reason.text
    return Outcome(reason.status, text, reason.limit, reason.error)


def salvaged_results(turn: Turn, setup: Setup | None) -> Iterator[Finished]:
    """The results that children reached before their caller was stopped, unless a hook had to see them first."""
    if setup is None or setup.hooks.after_tool:
        return
    for call in turn.calls:
        tool = setup.definition.tools.get(call.name)
        if call.result is None and call.children and tool and tool._delegates:
            child = call.children[0]
            if child.outcome and child.outcome.status in ("done", "incomplete"):
                result = for_caller(child.name, child.outcome, child.spend)
                yield Finished(call.index, fit(result, setup.max_tool_output_chars))


def dismissal(outcome: Outcome | None) -> Close:
    """What closes a delegated child whose caller's turn ends with this outcome."""
    if outcome and outcome.status in ("incomplete", "closed"):
        return Close(0, Outcome(outcome.status, limit=outcome.limit), inherited=True)
    return Close(0, INTERRUPTED, inherited=True)


def close_reason(outcome: Outcome | None) -> str:
    """What `on_close` is told of an agent that closes because its one wake has ended."""
    if outcome and outcome.limit in BUDGET_LIMITS:
        return "budget"
    return outcome.status if outcome and outcome.status in ("interrupted", "error") else "closed"
