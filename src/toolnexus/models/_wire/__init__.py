"""One pure codec for each wire format: transcripts to requests, and replies or their events to messages. No I/O."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import _anthropic, _openai, _responses
from ._reader import Reader
from ._transcript import Ask


class Codec(NamedTuple):
    request: Callable[[Ask], dict[str, Any]]
    reader: type[Reader]


CODECS = {
    "openai": Codec(_openai.request, _openai.ChatReader),
    "anthropic": Codec(_anthropic.request, _anthropic.MessagesReader),
    "openai-responses": Codec(_responses.request, _responses.ResponsesReader),
}
