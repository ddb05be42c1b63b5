"""Keeping a long transcript under a size."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from .._base._callbacks import invoke, on_trio
from .._base._errors import ConfigError
from .._base._messages import Message

_CHARS_PER_TOKEN = 4
_NOTE = "[Earlier messages were removed to save space.]"
_CUT = "\n[cut to save space]\n"
# Going well under the limit spares the next turns, and so the provider's cache of the prompt.
_TARGET = 0.7
_FOR_SUMMARY = 0.2
_FOR_USER = 0.25


def compactor(
    *, max_tokens: int = 100_000, summarize: Callable[[list[Message]], str | Awaitable[str]] | None = None
) -> Callable[[dict[str, Any]], Awaitable[dict[str, Any] | None]]:
    """A `before_llm` hook that drops the oldest steps once the messages pass `max_tokens`, at 4 characters each.

    The system prompt, the current task and the user's first and last message stay whole, even if they alone are over
    the limit. So does the newest step, except that its results may be cut. A call and its result stay or go together.
    `summarize(messages)` may give a text to stand for those that go.
    """
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int) or max_tokens < 1:
        raise ConfigError(f"max_tokens must be a positive whole number, not {max_tokens!r}")
    if summarize is not None and not callable(summarize):
        raise ConfigError("summarize must be a function that takes messages and returns a text")
    limit = max_tokens * _CHARS_PER_TOKEN

    @on_trio
    async def compact(event: dict[str, Any]) -> dict[str, Any] | None:
        if _size(event["messages"]) <= limit:
            return None
        note: Message = {"role": "user", "content": _NOTE}
        for_note = _size([note]) + (int(limit * _FOR_SUMMARY) if summarize else 0)
        steps = _steps(event["messages"])
        keep = _choose(steps, event.get("prompt"), int(limit * _TARGET) - for_note)
        dropped = [message for index, step in enumerate(steps) if index not in keep for message in step]
        kept = [steps[index] for index in sorted(keep)]
        # Only the newest step can be over: all else was chosen to fit.
        room = limit - sum(map(_size, kept[:-1])) - (for_note if dropped else 0)
        kept[-1] = _fit(kept[-1], room)
        if dropped:
            if summarize:
                summary = await invoke(summarize, dropped, blocking=True)
                note = _cut({"role": "user", "content": f"{_NOTE} A summary of them:\n{summary}"}, for_note)
            kept.insert(min(set(range(len(steps))) - keep), [note])
        return {"messages": [message for step in kept for message in step]}

    return compact


def _size(messages: list[Message]) -> int:
    return len(json.dumps(messages, default=str))


def _steps(messages: list[Message]) -> list[list[Message]]:
    """Each message, with the results of its calls."""
    steps: list[list[Message]] = []
    for message in messages:
        if steps and message["role"] == "tool":
            steps[-1].append(message)
        else:
            steps.append([message])
    return steps


def _choose(steps: list[list[Message]], prompt: str | None, room: int) -> set[int]:
    heads = [step[0] for step in steps]
    older = [index for index, head in enumerate(heads) if not str(head.get("content")).startswith(_NOTE)]
    users = [index for index in older if heads[index]["role"] == "user"]
    system = [index for index in older if heads[index]["role"] == "system"]
    task = [index for index in users if heads[index].get("content") == prompt]
    keep = {*system, *users[:1], *task[-1:], *users[-1:], len(steps) - 1}
    room -= sum(_size(steps[index]) for index in keep)
    # What the user said comes before what was done: the task in hand may be followed by remarks on it.
    for candidates, reserved in ((users, room * (1 - _FOR_USER)), (older, 0)):
        for index in reversed(candidates):
            if index not in keep:
                if room - (size := _size(steps[index])) < max(reserved, 0):
                    break
                keep.add(index)
                room -= size
    return keep


def _fit(step: list[Message], room: int) -> list[Message]:
    """Share the room among a step's results. The short ones stay whole."""
    fitted = list(step)
    room -= _size(step[:1])
    for done, index in enumerate(sorted(range(1, len(step)), key=lambda index: _size([step[index]]))):
        fitted[index] = _cut(step[index], room // (len(step) - 1 - done))
        room -= _size([fitted[index]])
    return fitted


def _cut(message: Message, room: int) -> Message:
    text = str(message["content"])
    half = len(text) // 2
    while half and (size := _size([message])) > room:
        half = max(0, min(half - 1, half * room // size))
        if 2 * half + len(_CUT) < len(text):
            message = {**message, "content": text[:half] + _CUT + text[len(text) - half :]}
    return message
