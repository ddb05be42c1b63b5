"""What a listener has been given of a message's events. Written out, that is an event's `cursor`.

A cursor has to work on any replica, so it is a place in the journal: the events that stand for records come in the same
order everywhere. Streamed text comes before its record, and so the cursor also says how much it has of each unfinished
reply. The replica that runs the turn has more events than the journal, and finds its own place by `feed` and `index`.
"""

import base64
import copy
import zlib
from typing import Annotated, Self

import msgspec

from ..._runtime._events import (
    DoneEvent,
    Event,
    PendingEvent,
    RetryEvent,
    SpawnedEvent,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    UsageEvent,
)
from ..._values._errors import ConfigError

RECORDED = (SpawnedEvent, UsageEvent, ToolCallEvent, ToolResultEvent, PendingEvent, DoneEvent)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Text(msgspec.Struct, array_like=True):
    """The start of a reply."""

    reply: Count  # how many its agent had given before
    length: Count = 0
    crc: Count = 0


class Cursor(msgspec.Struct, array_like=True):
    feed: str = ""
    index: Count = 0  # of the next event in that feed
    batch: Count = 0
    record: Count = 0  # the number of the last record that it has events of, counted from the end of that batch
    events: Count = 0  # how many it has of that record
    texts: dict[str, Text] = {}  # by handle
    is_done: bool = False  # its last event was the message's own `DoneEvent`

    @classmethod
    def parse(cls, text: object) -> Self:
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(text + "=="), type=cls)  # type: ignore[operator]
        except (ValueError, TypeError, RecursionError):
            raise ConfigError(f"after must be the cursor of an event from attach, not {text!r:.80}") from None

    @property
    def is_at_start(self) -> bool:
        return not (self.feed or self.record or self.texts or self.is_done)

    def advance(self, event: Event, record: int, replies: int) -> Event:
        """Note one more event, and return a copy of it with its cursor. Its agent had given `replies` by then."""
        handle, text = event.handle_id, self.texts.get(event.handle_id)
        self.is_done = False
        if isinstance(event, TextEvent):
            if text is None or text.reply != replies:
                text = self.texts[handle] = Text(replies)
            text.length, text.crc = text.length + len(event.delta), crc_of(event.delta, text.crc)
        elif isinstance(event, RetryEvent):
            self.texts.pop(handle, None)
        elif isinstance(event, RECORDED):
            self.record, self.events = record, self.events + 1 if record == self.record else 1
            if text and text.reply < replies:  # the record of that reply is behind it now
                del self.texts[handle]
        return self.put_on(event)

    def put_on(self, event: Event) -> Event:
        event = copy.copy(event)  # other listeners have the same object
        object.__setattr__(event, "_cursor", base64.urlsafe_b64encode(msgspec.json.encode(self)).decode().rstrip("="))
        return event


def crc_of(text: str, so_far: int = 0) -> int:
    return zlib.crc32(text.encode("utf-8", "surrogatepass"), so_far)
