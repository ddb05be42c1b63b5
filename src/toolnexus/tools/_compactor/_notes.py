"""The note that stands in a transcript for the messages that were removed."""

import re

from ..._values._media import text_of
from ..._values._model import Message

_NOTE = "[Earlier messages were removed to save space.]"
_COUNTED_NOTE = re.compile(re.escape(_NOTE) + r" Your replies among them: (\d{1,9})\.")
SUMMARY_HEADING = " A summary of them:\n"


def note_for(dropped: list[Message]) -> Message:
    return {"role": "user", "content": f"{_NOTE} Your replies among them: {sum(map(replies_in, dropped))}."}


def is_note(message: Message) -> bool:
    content = message.get("content")
    return message["role"] == "user" and isinstance(content, str) and content.startswith(_NOTE)


def summary_in(note: Message) -> str:
    return str(note["content"]).partition(SUMMARY_HEADING)[2]


def replies_in(message: Message) -> int:
    """How many of the model's replies a message is, or stands for if it is a note."""
    if message["role"] == "user" and (match := _COUNTED_NOTE.search(text_of(message.get("content")))):
        return int(match[1])
    return int(message["role"] == "assistant")
