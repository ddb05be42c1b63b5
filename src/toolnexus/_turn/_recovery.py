"""One step of a turn, with what is tried when a provider or a hook refuses the transcript.

A shorter transcript is kept only if it gets past the refusal. So a message that can never be sent does not cost the
model its memory of the conversation.
"""

import itertools
import operator
from collections.abc import Iterator

import msgspec

from .._journal._records import Delivered, Steered
from .._journal._state import Turn
from .._values._errors import ConfigError, StoreError
from .._values._model import Message, Reply
from . import _hooks, _refused
from ._context import TurnContext
from ._refused import FILTER, HOOK, INVALID, TOO_LONG
from ._reply import call_model
from ._request import plain_request, prepare

MAX_TOO_LONG = 4  # how often the transcript is shortened further


class _Refusal(msgspec.Struct):
    cause: str
    error: Exception


async def get_reply(context: TurnContext, turn: Turn) -> None:
    """Get the model's next reply into the transcript."""
    agent = context.agent
    if context.capped or turn.replies >= context.turn_cap:
        await context.admit_model_call()
    if not turn.submitted:  # else the request is in a batch already, and what has come since is for the next one
        if agent.inbox and any(steers for _, steers in agent.inbox):
            context.record(Steered())
        if turn.unread:
            context.record(Delivered())
    if follows_refusal := _has_marks(agent.transcript.messages):
        _refused.clear_marks(context)

    reply = await _ask(context, turn)
    if isinstance(reply, _Refusal):
        reply = await _recover(context, turn, reply, follows_refusal)
    if turn.answer.cut == "contentFilter":
        _refused.mark_reply(context, turn, FILTER)
    if hook := context.setup.hooks.after_llm:
        try:
            await _hooks.after_llm(hook, context, turn, reply)
        except Exception:
            _refused.mark_reply(context, turn, HOOK)
            raise


async def compact(context: TurnContext, turn: Turn) -> None:
    """Shorten the transcript now, with no model call after it. A refused prompt stays, to be tried again."""
    messages = context.agent.transcript.messages
    if _has_marks(messages) and "refused" not in messages[-1]:
        _refused.clear_marks(context)
    await prepare(context, turn, {"force": True})


def _has_marks(messages: list[Message]) -> bool:
    return any(map(operator.contains, messages, itertools.repeat("refused")))  # every step passes here, so no loop


async def _ask(context: TurnContext, turn: Turn, too_long: int = 0, last: _Refusal | None = None) -> Reply | _Refusal:
    """Make one model call. After the `last` of some refusals as `too_long`, only if the transcript gets shorter."""
    chars, setup = context.agent.transcript.chars, context.setup
    try:
        if setup.hooks.before_llm or setup.compacts:
            request = await prepare(context, turn, {"too_long": too_long} if too_long else {})
        else:
            request = plain_request(context)
    except (ConfigError, StoreError):
        raise
    except Exception as error:
        return _Refusal(HOOK, error)
    if last and context.agent.transcript.chars >= chars:
        return last
    try:
        return await call_model(context, turn, request)
    except Exception as error:
        if cause := _refused.cause_of(error, request.messages[-1] if request.messages else {}):
            return _Refusal(cause, error)
        raise


async def _recover(context: TurnContext, turn: Turn, refusal: _Refusal, follows_refusal: bool) -> Reply:
    """Try with less. If nothing helps, put the transcript back, mark what is new in it, and raise."""
    whole = context.agent.transcript.messages.copy()
    if refusal.cause == TOO_LONG:
        result = await _ask_with_shorter(context, turn, refusal)
    elif follows_refusal:
        result = await _ask_without_older(context, turn, refusal, whole)
        if result is refusal and refusal.cause == INVALID:  # it may be too long, in words that we do not know
            shorter = await _ask(context, turn, 1, refusal)
            result = shorter if isinstance(shorter, Reply) else refusal
    else:
        result = refusal
    if isinstance(result, Reply):
        return result
    _hooks.rewrite(context, whole)
    _refused.mark_new(context, turn, result.cause)
    raise result.error


async def _ask_with_shorter(context: TurnContext, turn: Turn, refusal: _Refusal) -> Reply | _Refusal:
    for too_long in range(1, MAX_TOO_LONG + 1):
        result = await _ask(context, turn, too_long, refusal)
        if isinstance(result, Reply) or result is refusal or result.cause != TOO_LONG:
            return result
        refusal = result
    return refusal


async def _ask_without_older(
    context: TurnContext, turn: Turn, refusal: _Refusal, whole: list[Message]
) -> Reply | _Refusal:
    """Leaving out the new messages has not helped, so the cause may be older: the model's own reply, most likely."""
    steps = turn.replies
    for shorter in _without_older(whole, refusal.cause):
        if context.deltas:  # a filter stopped the reply halfway
            context.deltas = []
            context.emit_retry(refusal.error, 0.0)
        _hooks.rewrite(context, shorter)
        try:
            result = await _ask(context, turn)
        finally:
            if turn.replies == steps:
                _hooks.rewrite(context, whole)
        if isinstance(result, Reply):
            return result
    return refusal


def _without_older(messages: list[Message], cause: str) -> Iterator[list[Message]]:
    """The transcript with notes for all from its last reply up to the prompt.

    A content filter is sure to object to something, so for that there follow the last 4 replies, the last 16, and all.
    """
    end = len(messages) - (messages[-1]["role"] == "user")
    replies = _refused.replies(messages)
    starts = replies[-1:]
    if cause == FILTER:
        starts += [*(replies[-count] for count in (4, 16) if count < len(replies)), 0]
    for start in starts:
        notes = [_refused.note_for(message, cause) for message in messages[start:end]]
        if notes != messages[start:end]:
            yield [*messages[:start], *notes, *messages[end:]]
