"""Keeping a long transcript under a size."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from ..._util._callbacks import on_trio
from ..._util._either_loop import callable_from_asyncio
from ..._values._errors import ConfigError
from ..._values._model import CHARS_PER_TOKEN, Message
from ..._values._tool_context import compactors_run
from .._tool import Tool
from ._choosing import choose, never_cut, steps_of
from ._cutting import cut_text, fit_anything, fit_results, json_size, size
from ._notes import SUMMARY_HEADING, is_note, note_for, replies_in, summary_in
from ._summary import Summarizer, summarizer

__all__ = ["compactor", "is_over_default", "replies_in"]

_DEFAULT_MAX_TOKENS = 100_000
# Going well under the limit spares the next turns, and so the provider's cache of the prompt.
_TARGET = 0.7
_FOR_SUMMARY = 0.2
_WITHOUT_SUMMARY = 0.9  # what is kept at the first refusal, if the summary fails
# After a provider's first, second, third and last refusal, at most this many tokens are left, whatever `max_tokens`.
_MOST_AFTER_REFUSAL = (500_000, 60_000, 12_000, 1500)
_LEAST_AFTER_REFUSAL = 150  # if even that is too long, the prompt, the system prompt or the tools are the cause


class _Room(NamedTuple):
    limit: int  # for the whole transcript
    fixed: int  # the part of that which is set aside before the rest is shared out
    to_summarize: int  # for the prompt of a model that summarises
    target: float = _TARGET  # how much of the rest is filled


class _Agent(Protocol):
    def as_tool(self) -> Tool: ...


def compactor(
    *, max_tokens: int = 100_000, summarize: bool | _Agent | Callable[..., Any] | None = None
) -> Callable[[dict[str, Any]], Awaitable[dict[str, Any] | None]]:
    """Return a `before_llm` hook that drops the oldest steps once the transcript exceeds about `max_tokens`.

    The system prompt, the current task and the user's last message are kept whole, even if they alone exceed the
    limit. The newest step is kept too, but its tool results may be shortened. A tool call and its result are kept or
    dropped together. An old user message is kept only together with its outcome, and the first has priority.

    Each time the provider refuses the prompt as too long, the hook removes more. In the end it shortens anything except
    the system prompt and the prompt that is being answered. With `"force": True` in the event, the hook drops all that
    it may, whatever the size.

    `summarize` replaces the dropped messages with a summary. With `True`, the agent's own model writes the summary, and
    with an `Agent`, that agent does. Both run as a child of the turn, within its budget. A function is called with the
    messages, and with a `ToolContext` if it has a `ctx` parameter. If the summary fails, nothing is dropped until the
    provider refuses the prompt.

    Sizes are estimates. A token is four ASCII characters of JSON, two Cyrillic or Greek letters, or one Chinese or
    Japanese character. Images and PDFs count, and tool definitions do not. A summary is cut to a fifth of `max_tokens`.
    """
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int) or max_tokens < 1:
        raise ConfigError(f"max_tokens must be a positive whole number, not {max_tokens!r}")
    summary_of, limit = summarizer(summarize), max_tokens * CHARS_PER_TOKEN

    @on_trio
    async def compact(event: dict[str, Any]) -> dict[str, Any] | None:
        if (others := compactors_run.get()) is not None:
            others.append(compact)
        messages, prompt = event["messages"], event.get("prompt")
        if refusals := event.get("too_long"):
            return {"messages": await _after_refusal(messages, prompt, limit, summary_of, refusals)}
        if event.get("force"):
            shorter = await _before_refusal(messages, prompt, limit, summary_of, forced=True)
            return None if shorter == messages else {"messages": shorter}
        if size(messages) <= limit:
            return None
        return {"messages": await _before_refusal(messages, prompt, limit, summary_of, forced=False)}

    return compact


def is_over_default(messages: list[Message]) -> bool:
    """Whether a compactor with the default `max_tokens` has anything to do."""
    return size(messages) > _DEFAULT_MAX_TOKENS * CHARS_PER_TOKEN


@callable_from_asyncio
async def _before_refusal(
    messages: list[Message], prompt: object, limit: int, summary_of: Summarizer | None, *, forced: bool
) -> list[Message]:
    """As far as anybody knows, the model still takes all of it. So nothing goes if the summary fails."""
    fixed = size([messages[at] for at in never_cut(messages, prompt)])
    if fixed > limit * _TARGET:  # the work on so large a prompt still needs room
        room = _Room(fixed + int(limit * (1 - _TARGET)), fixed, limit)
    else:
        room = _Room(limit, 0, limit)
    if not forced and size(messages) <= room.limit:
        return messages
    return await _compact(messages, prompt, room, summary_of, forced=forced) or messages


@callable_from_asyncio
async def _after_refusal(
    messages: list[Message], prompt: object, limit: int, summary_of: Summarizer | None, refusals: int
) -> list[Message]:
    """Shorten after a refusal. The provider's limit is unknown, so keep a half, then a third of that, and so on."""
    fixed = size([messages[at] for at in never_cut(messages, prompt)])
    before = size(messages) - fixed
    least = _LEAST_AFTER_REFUSAL * CHARS_PER_TOKEN
    most = _MOST_AFTER_REFUSAL[min(refusals, len(_MOST_AFTER_REFUSAL)) - 1] * CHARS_PER_TOKEN
    left = max(least, min(min(before, limit) // (refusals + 1), most))
    if before <= left:
        return messages
    room = _Room(fixed + left, fixed, max(left, min(int(before * _TARGET), limit)))
    shorter = await _compact(messages, prompt, room, summary_of)
    if shorter is None:  # what goes now is not summarised, so at first little goes: it may be enough
        left = max(left, int(before * _WITHOUT_SUMMARY)) if refusals == 1 else left
        shorter = await _compact(messages, prompt, _Room(fixed + left, fixed, 0, 1.0), None) or messages
    # If dropping old steps has made real room, the rest gets one more try as it is.
    if size(shorter) - fixed <= (max(left, min(before * _TARGET, limit)) if refusals == 1 else left):
        return shorter
    whole = never_cut(shorter, prompt)
    fitted = iter(fit_anything([message for at, message in enumerate(shorter) if at not in whole], left))
    return [message if at in whole else next(fitted) for at, message in enumerate(shorter)]


async def _compact(
    messages: list[Message], prompt: object, room: _Room, summary_of: Summarizer | None, *, forced: bool = False
) -> list[Message] | None:
    """Drop old steps, or with `forced` all that may be dropped. `None` if the summary fails."""
    if not messages:
        return messages
    limit, fixed = room.limit, room.fixed
    earlier = "\n".join(summary_in(message) for message in messages if is_note(message))
    for_summary = int((limit - fixed) * _FOR_SUMMARY)
    if not summary_of:
        for_summary = min(for_summary, json_size(SUMMARY_HEADING + earlier)) if earlier else 0
    for_note = size([note_for(messages)]) + for_summary
    for_steps = 0 if forced else fixed + int((limit - fixed) * room.target) - for_note
    steps = steps_of(messages)
    keep = choose(steps, prompt, for_steps, with_first=not (forced and summary_of))
    dropped = [message for index, step in enumerate(steps) if index not in keep for message in step]
    kept = [keep[index] for index in sorted(keep)]
    # Only the newest step can be over: all else was chosen to fit.
    kept[-1] = fit_results(kept[-1], limit - sum(map(size, kept[:-1])) - (for_note if dropped else 0))
    if dropped:
        note = note_for(dropped)
        summary: str | None = earlier
        if summary_of and not all(map(is_note, dropped)):
            summary = await summary_of(dropped, room.to_summarize, for_summary - len(SUMMARY_HEADING))
        if summary is None:
            return None
        if summary:
            note["content"] += SUMMARY_HEADING + cut_text(summary, for_summary - len(SUMMARY_HEADING))
        last_gap = max(index for index in range(len(steps)) if index not in keep)
        kept.insert(sum(index < last_gap for index in keep), [note])
    return [message for step in kept for message in step]
