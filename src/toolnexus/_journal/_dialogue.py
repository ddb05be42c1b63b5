"""What a conversation's transcript does not say: who spoke when, and how things stood before each message."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgspec

from .._values._model import Message
from ._state import Outcome
from ._state_parts import Content, Letter, Speaker

Role = Literal["user", "assistant"]
Parts = list[tuple[int, int] | Message]  # a transcript, as slices of another and messages of its own


class Line(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One entry of a dialogue. `place` is that of its message in the history, not counting the system prompt."""

    role: Role
    content: Content
    message_id: str | None
    author: str | None
    time: float
    place: int


class Checkpoint(msgspec.Struct, omit_defaults=True):
    """A conversation just before a message, which came at `place` of the history.

    Its transcript is that of the checkpoint before, plus what has been said since. If anything else has changed it,
    such as a compactor, `parts` makes the real transcript from that one, and `soul` is the system prompt in it.
    """

    message_id: str | None
    place: int
    parts: Parts | None = None
    soul: str | None = None
    outcome: Outcome | None = None
    inbox: Sequence[Letter] = ()
    speaker: Speaker | None = None
    is_in_turn: bool = False  # the message came to a workflow that was under way, which cannot be taken back to there
    deferred: Sequence[Any] = ()  # the `Call`s that waited. A fork has none, so they are never stored


def assembled(parts: Parts, old: Sequence[Message]) -> list[Message]:
    messages: list[Message] = []
    for part in parts:
        messages += [part] if isinstance(part, dict) else old[part[0] : part[1]]
    return messages


def transcript_at(checkpoints: Iterable[Checkpoint], said: Sequence[Message]) -> tuple[list[Message], str | None]:
    """The transcript at the last of the checkpoints, and the soul in it."""
    transcript: list[Message] = []
    place, soul = 0, None
    for checkpoint in checkpoints:
        transcript += said[place : checkpoint.place]
        place = checkpoint.place
        if checkpoint.parts is not None:
            transcript, soul = assembled(checkpoint.parts, transcript), checkpoint.soul
    return transcript, soul


def first_said(history: Sequence[Message]) -> int:
    """Where a history goes on after its system prompt, which a deploy may add or remove."""
    return 1 if history and history[0]["role"] == "system" else 0
