"""Messages that a provider or a hook has refused. Left in the transcript, they would fail every later call too.

A refusal ends the turn, and marks the messages that were new with the key `refused`. The mark is part of the
transcript, so it survives a restart, and goes along when a result's `messages` become a later run's `history`. Once
something else has been said, a note takes the place of each marked message. The history keeps the originals.
"""

import re

from .._journal._records import STILL_WAITS, Refused
from .._journal._state import Turn
from .._values._errors import ProviderError, ToolnexusError
from .._values._media import has_media, text_of
from .._values._model import Message
from ._context import TurnContext
from ._hooks import rewrite

HOOK, FILTER, TOO_LONG, INVALID, EMPTY = "hook", "filter", "too_long", "invalid", "empty"

_BECAUSE = {
    HOOK: "the application refused it",
    FILTER: "the provider's content filter refused it",
    TOO_LONG: "it is too long",
    INVALID: "the provider refused it",
    EMPTY: "the provider gave only empty replies to it",
}
_NO_REPLY = r"the reply has no choices|the reply is empty|ended with neither a reply"  # in the readers' words
_FILTERED = r"moderation|flagged|safety|inappropriate|guardrail"  # weaker signs than those of `Failure.filtered`
_ABOUT_SETTINGS = r"param|argument supplied|schema|temperature|top_p|max_\w*tokens|tool_choice|\btools\b|billing"
_ABOUT_MESSAGES = r"\bmessages\b|\binput\b|content|image|\bfile|\bpdf"
# Gateways and firewalls refuse content with statuses of their own, such as 406, 424 and 446.
_INVALID_STATUSES = frozenset(range(400, 499)) - {401, 402, 404, 405, 407, 408, 409, 421, 423, 425, 429}


def cause_of(error: Exception, last: Message) -> str | None:
    """Why a model refused the messages, or `None` if they are not to blame, as with an outage or a bad key.

    `last` is the newest of them.
    """
    from ..models._failure import raised_by_function

    failure, text = raised_by_function(error), str(error)
    if isinstance(error, ProviderError):
        reason = error.reason
    elif isinstance(error, ToolnexusError):
        return None
    else:  # from a vendor's SDK, in an in-process model
        reason = failure.diagnosis
    if reason:
        return TOO_LONG if reason == "too_long" else None
    status = getattr(error, "status", None) or getattr(error, "status_code", None)
    if failure.filtered or (status in (None, 200, *_INVALID_STATUSES) and re.search(_FILTERED, text, re.IGNORECASE)):
        return FILTER
    if status in (200, 404, 500) and failure.blames_media and has_media(last.get("content")):
        return INVALID  # llama.cpp answers 500 to an image that it cannot take, and OpenRouter 404
    if status in (None, 200) and re.search(_NO_REPLY, text):
        return INVALID
    if re.search(_ABOUT_SETTINGS, text, re.IGNORECASE) and not re.search(_ABOUT_MESSAGES, text, re.IGNORECASE):
        return None
    return INVALID if status in _INVALID_STATUSES and not failure.garbled else None


def mark_new(context: TurnContext, turn: Turn, cause: str) -> None:
    """Mark what the refused request added to the last one that was answered."""
    messages = context.agent.transcript.messages
    _mark(context, range(_start_of_new(context, turn.replies, len(messages)), len(messages)), cause)


def mark_reply(context: TurnContext, turn: Turn, cause: str) -> None:
    """Mark the last reply. A filter that stops a reply may object to what it answers, so that is marked too."""
    for at in replies(context.agent.transcript.messages)[-1:]:
        _mark(context, range(_start_of_new(context, turn.replies - 1, at) if cause == FILTER else at, at + 1), cause)


def _mark(context: TurnContext, places: range, cause: str) -> None:
    messages = context.agent.transcript.messages
    if new := [at for at in places if messages[at]["role"] != "system" and "refused" not in messages[at]]:
        context.record(Refused(new, cause))


def _start_of_new(context: TurnContext, earlier_steps: int, end: int) -> int:
    """In a turn's first request only its prompt is new: an earlier turn may have stopped after its tools had run."""
    messages = context.agent.transcript.messages
    for at in reversed(range(end)):
        if messages[at]["role"] == "assistant":
            return at + 1
        if (
            not earlier_steps
            and messages[at]["role"] == "user"
            and messages[at]["content"] == context.agent.transcript.latest_prompt
        ):
            return at
    return 0


def replies(messages: list[Message]) -> list[int]:
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"]


def leave_out_unanswered(context: TurnContext, asked_again: str) -> None:
    """Put notes in the place of what earlier turns got two empty replies to, as it may be why this reply is empty too.

    Empty replies alone mark nothing: mostly they pass, and then the model should still know what it was told.
    """
    messages = context.agent.transcript.messages.copy()
    places = replies(messages)
    for before, first, second in zip([-1, *places], places, places[1:], strict=False):
        is_empty = not any(text_of(messages[at].get("content") or "").strip() for at in (first, second))
        if is_empty and messages[first + 1].get("content") == asked_again and not messages[second].get("tool_calls"):
            for at in (*range(before + 1, first + 1), second):
                messages[at] = note_for(messages[at], EMPTY)
    rewrite(context, messages)


def clear_marks(context: TurnContext) -> None:
    """Put notes in the place of the marked messages.

    If nothing has been said since, the host is trying again, and may have mended the cause. Then the prompt stays, as
    there is nothing else to answer, and so do tool results unless they are sure to be refused again.
    """
    messages = context.agent.transcript.messages
    if "refused" in messages[-1]:
        again = [
            at
            for at, message in enumerate(messages)
            if "refused" in message and (message["role"] == "user" or message["refused"] in (HOOK, INVALID))
        ]
        context.record(Refused(again))
    messages = context.agent.transcript.messages.copy()
    first = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
    while messages[first].get("refused") == HOOK and messages[first]["role"] == "user":
        del messages[first]  # for the model the conversation has not begun, so there is no gap to explain
    rewrite(context, [_note_for_marked(each) if "refused" in each else each for each in messages])


def _note_for_marked(message: Message) -> Message:
    cause = message["refused"] if message["refused"] in _BECAUSE else INVALID
    note = note_for(message, cause)
    if cause in (TOO_LONG, INVALID) and has_media(message.get("content")):  # the likely cause, so the text stays
        note["content"] = f"{text_of(message['content'])}\n[What was attached is left out, because {_BECAUSE[cause]}.]"
    return note


def note_for(message: Message, cause: str) -> Message:
    """What the model sees in place of a message. Each tool call keeps its result, as providers demand."""
    because = _BECAUSE[cause]
    still_waits = message["role"] == "tool" and message["content"] == STILL_WAITS.output  # such a call has not ended
    if message["role"] == "system" or still_waits:
        return {key: value for key, value in message.items() if key != "refused"}
    if message["role"] == "tool":
        text = f"[The call has ended, but its result is left out, because {because}.]"
        return {"role": "tool", "tool_call_id": message.get("tool_call_id"), "content": text}
    note: Message = {"role": message["role"], "content": f"[A message is left out here, because {because}.]"}
    if calls := message.get("tool_calls"):
        note["tool_calls"] = [{**call, "function": {**call["function"], "arguments": "{}"}} for call in calls]
    return note
