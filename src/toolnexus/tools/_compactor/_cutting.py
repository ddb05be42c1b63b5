"""Measures messages, and shortens them. Sizes are in quarters of a token."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from ..._values._media import Part, kind_of, media_tokens
from ..._values._model import CHARS_PER_TOKEN, Message

T = TypeVar("T")
Step = list[Message]  # a message, with the results of its calls

_CUT = "\n[cut to save space]\n"


def size(messages: Sequence[Message]) -> int:
    """Text counts as its JSON, and an image or a PDF by its pixels or pages."""
    plain, media = list(messages), 0
    for at, message in enumerate(messages):
        if isinstance(parts := message.get("content"), list):
            plain[at] = {**message, "content": [part for part in parts if not kind_of(part)]}
            media += sum(media_tokens(part) for part in parts if kind_of(part))
    return json_size(plain) + media * CHARS_PER_TOKEN


def json_size(value: object) -> int:
    """1 for an ASCII character, and 2, 4 or 8 for one of 2, 3 or 4 bytes in UTF-8.

    So a Cyrillic letter counts as half a token, a Japanese character as one, and an emoji as two.
    """
    try:
        text = msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=0).decode()
    except UnicodeEncodeError:  # only `json`, which is much slower, takes lone surrogates
        text = json.dumps(value, default=str, ensure_ascii=False)
    if text.isascii():
        return len(text)
    two_or_more = len(text) - len(text.encode("ascii", "ignore"))
    four = len(text.encode("utf-16-le", "surrogatepass")) // 2 - len(text)
    three_or_more = len(text.encode("utf-8", "surrogatepass")) - len(text) - two_or_more - four
    return len(text) + two_or_more + 2 * three_or_more + 4 * four


def share(items: Sequence[T], room: int, measure: Callable[[T], int], shrink: Callable[[T, int], T]) -> list[T]:
    """Share the room among the items. The small ones stay whole, and the large ones get equal parts of the rest."""
    fitted, sizes = list(items), [measure(item) for item in items]
    for done, at in enumerate(sorted(range(len(items)), key=sizes.__getitem__)):
        if sizes[at] > (fair := room // (len(items) - done)):
            fitted[at] = shrink(items[at], fair)
            sizes[at] = measure(fitted[at])
        room -= sizes[at]
    return fitted


def cut_text(text: str, room: int) -> str:
    """Shorten the text by removing as much of its middle as necessary."""
    short, half = text, len(text) // 2
    while half and (now := json_size(short)) > room:
        half = max(0, min(half - 1, half * room // now))
        if 2 * half + len(_CUT) < len(text):
            short = text[:half] + _CUT + text[len(text) - half :]
    return short


def fit_results(step: Step, room: int) -> Step:
    """Cut the results of a step's calls, and nothing else."""
    return [step[0], *share(step[1:], room - size(step[:1]), _size_of_one, _cut_content)]


def shorten(step: Step, room: int) -> Step:
    """Cut an old step's results, or its answer."""
    if size(step) <= room or step[0]["role"] == "user":
        return step
    return fit_results(step, room) if len(step) > 1 else [_cut_anything(step[0], room)]


def fit_anything(messages: Sequence[Message], room: int) -> list[Message]:
    """Cut whatever is large, be it the user's own words or the arguments of a call."""
    return share(messages, room, _size_of_one, _cut_anything)


def _size_of_one(message: Message) -> int:
    return size([message])


def _cut_anything(message: Message, room: int) -> Message:
    # Without `native`, in which a provider's own copy of the text would be sent whole.
    message = {key: value for key, value in message.items() if key != "native"}
    if calls := message.get("tool_calls"):
        for_calls = max(room // 2, room - size([{**message, "tool_calls": []}]))
        message["tool_calls"] = share(calls, for_calls, json_size, _cut_call)
    return _cut_content(message, room)


def _cut_call(call: dict[str, Any], room: int) -> dict[str, Any]:
    """The arguments stay a JSON object, or providers would refuse them."""

    def with_arguments(text: str) -> dict[str, Any]:
        arguments = json.dumps({"cut_to_save_space": text}, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    # Half of the room, since the text is escaped once more.
    short = with_arguments(cut_text(call["function"]["arguments"], (room - json_size(with_arguments(""))) // 2))
    return min(call, short, key=json_size)


def _cut_content(message: Message, room: int) -> Message:
    if not (content := message.get("content")) or size([message]) <= room:
        return message
    room -= size([{**message, "content": ""}])
    if isinstance(content, list):
        return {**message, "content": _cut_parts(content, room)}
    return {**message, "content": cut_text(str(content), room)}


def _cut_parts(parts: list[Part], room: int) -> list[Part]:
    """Shorten a list of parts. Media cannot be shortened, so the first are kept while they leave room for the text."""
    for_media = room - min(room // 4, json_size([part for part in parts if not kind_of(part)]))
    fitted = list(parts)
    for at, part in enumerate(parts):
        if kind := kind_of(part):
            if (needed := media_tokens(part) * CHARS_PER_TOKEN) <= for_media:
                for_media, room = for_media - needed, room - needed
            else:
                fitted[at] = {"type": "text", "text": f"[{kind} removed to save space]"}
    places = [at for at, part in enumerate(parts) if isinstance(part, dict) and isinstance(part.get("text"), str)]
    room -= json_size(
        [{**part, "text": ""} if at in places else part for at, part in enumerate(fitted) if not kind_of(part)]
    )
    for at, text in zip(places, share([parts[at]["text"] for at in places], room, json_size, cut_text), strict=True):
        fitted[at] = {**parts[at], "text": text}
    return fitted
