"""What somebody who is not the operator is told of a failure.

The text of an error can hold addresses, queries and other people's data. So none of it is passed on, and the reader
gets one of our own sentences.
"""

from typing import Any

from .. import ProviderError, ToolResult
from ..agents import TaskResult

SERVER_FAILED = "the server failed: its log has the cause"
RESTING = "the workflow waits for a set time, or for the next message of its conversation"

# The runtime's own results for a call that did not run to its end, by their first words.
_ENDINGS = {
    "declined: the request expired": "expired",
    "declined: ": "declined",
    "denied: ": "denied",
    "not run: ": "not run",
    "outcome unknown: ": "stopped",
    "[interrupted]": "stopped",
    "[incomplete]": "incomplete",
}
_CALL_WORDS = {
    "declined": "the call was declined",
    "expired": "the request expired before it was answered",
    "denied": "the call was not allowed",
    "not run": "the call was not run",
    "stopped": "the call was stopped, and may or may not have taken effect",
    "incomplete": "the agent was stopped by a limit or a check",
    "error": "the tool failed",
}


def call_status(result: ToolResult) -> str:
    """How a tool call ended: "done", "error", "declined", "expired", "denied", "not run", "stopped" or "incomplete"."""
    if not result.is_error:
        return "done"
    return next((status for start, status in _ENDINGS.items() if result.output.startswith(start)), "error")


def failed_call_words(status: str) -> str | None:
    """What to show in place of the output of a call with this status. `None` if the call has not failed."""
    return _CALL_WORDS.get(status)


def refusal_words(reason: str) -> str:
    """A check's reason is written for the user."""
    return f"A check refused it: {reason}" if reason else "A check refused it."


def not_sent_words(blocked: TaskResult[Any]) -> str:
    return f"The message was not sent. {refusal_words(blocked.text)}"


def unfinished_words(result: TaskResult[Any]) -> str:
    """Why a turn that failed or is incomplete has no answer."""
    if result.status == "error":
        return failed_turn_words(result.error)
    if result.limit == "blocked":
        return refusal_words(result.text)
    return f"the turn reached its limit: {result.limit}" if result.limit else result.status


def failed_turn_words(error: BaseException | None) -> str:
    if not isinstance(error, ProviderError):
        return SERVER_FAILED
    if error.reason == "too_long":
        return "the message or the conversation is too long for the model"
    if error.reason == "unreachable":
        return "the model cannot be reached: try again later"
    if error.reason is None and (error.status == 429 or (error.status or 0) >= 500):
        return "the model is busy or down: try again later"
    return "the model call failed: the server's log has the cause"
