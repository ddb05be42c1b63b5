"""Media that a provider refuses. Left in, they would be refused again with every later message of the conversation.

So the request is made again with a line of text in their place. The answer that follows gets a note of that in its
`native` key, and later requests to that provider leave the same media out. The transcript itself keeps them.

Media are "new" if they came since the model's last answer, and "old" if before. A prompt that is about to be answered
always keeps its own: an error serves its sender better than an answer from a model that never saw them.
"""

import re
from collections.abc import Collection, Sequence

from .._values._media import has_media, kind_of, text_of
from .._values._model import Message, size
from ._failure import REFUSALS, Failure

NEW, OLD = "new_media_refused", "old_media_refused"  # the notes

_TOO_MANY = re.compile(r"too (many|much)|many-image|at most \d+ image|maximum (of \d+|number of)", re.IGNORECASE)


def suspects(failure: Failure, messages: Sequence[Message]) -> tuple[str, ...]:
    """Which media to leave out, in the order to try. The new are the likely cause, unless there are only too many."""
    if not any(has_media(message.get("content")) for message in messages):
        return ()
    if failure.garbled or not (failure.diagnosis in (None, "too_long") or failure.blames_media):
        return ()
    if failure.status == 413 or (failure.status in REFUSALS and _TOO_MANY.search(failure.said)):
        return OLD, NEW
    if failure.too_long:  # that is for a compactor to mend, unless new media are most of the prompt
        answered = max((at for at, message in enumerate(messages) if message.get("role") == "assistant"), default=0)
        new = sum(size(message) for message in messages[answered:] if has_media(message.get("content")))
        return (NEW,) if 2 * new > sum(map(size, messages)) else ()
    # llama.cpp answers 500 to an image that it cannot take, and OpenRouter 404.
    if failure.status in (400, 422) or (failure.status in (200, 404, 415, 500) and failure.blames_media):
        return NEW, OLD
    return ()


def without_refused(messages: Sequence[Message], provider: str, now: Collection[str]) -> list[Message]:
    """The messages less the media that the notes on their answers name, and those that `now` names for this call."""
    answers = [(at, _notes(each, provider)) for at, each in enumerate(messages) if each.get("role") == "assistant"]
    refused: set[int] = set()
    start = old_until = 0
    for at, notes in (*answers, (len(messages), now)):
        if OLD in notes:
            old_until = start
        if NEW in notes:
            refused.update(range(start, at - (messages[at - 1].get("role") == "user")))
        start = at
    return [
        _as_text(message) if (at < old_until or at in refused) and has_media(message.get("content")) else message
        for at, message in enumerate(messages)
    ]


def _notes(answer: Message, provider: str) -> Collection[str]:
    native = answer.get("native")
    return native if isinstance(native, dict) and native.get("provider") == provider else ()


def _as_text(message: Message) -> Message:
    lines = [
        text_of([part]) + " (left out, because the provider refused it)" * bool(kind_of(part))
        for part in message["content"]
    ]
    return message | {"content": "\n".join(lines)}
