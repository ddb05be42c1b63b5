"""In a fan-out, one call writes the prompt cache before its siblings start.

A cache entry can be read once the reply that wrote it has begun. Calls that leave together would each pay to write
it, at more than the plain price. So while a shared prefix is cold, the first call goes and the others wait for it.
"""

import math
import re

import trio

from .._values._model import CHARS_PER_TOKEN
from ._shared import Clock, run_registry
from ._wire._json import encode
from ._wire._transcript import Ask, plain

MAX_WAIT_SECONDS = 30.0  # a reply that is not streamed can take minutes, and shows nothing until it ends
_WARM_SECONDS = 270.0  # an entry lasts five minutes from its last use
_LEAST_TOKENS = ((re.compile(r"haiku-4|opus-4[-.][56]\b"), 4096), (re.compile("opus-5"), 512))
_USUAL_LEAST_TOKENS = 1024


class Prefix:
    """The tools and the system prompt that calls to one model begin with."""

    def __init__(self, clock: Clock) -> None:
        self.cacheable: bool | None = None
        self._clock = clock
        self._warm_until = -math.inf
        self._writer: object = None
        self._written = trio.Event()

    async def wait(self, call: object) -> None:
        """Return when the prefix is warm, or it is for `call` to write it. `leave` must follow."""
        if self._clock() < self._warm_until:
            return
        with trio.move_on_after(MAX_WAIT_SECONDS):
            while self._writer is not None and self._clock() >= self._warm_until:
                await self._written.wait()
        if self._writer is None:
            self._writer = call

    def open(self) -> None:
        """Let everybody go: a reply has begun, or the call failed and waiting for another would not help."""
        self._warm_until = self._clock() + _WARM_SECONDS
        self._wake()

    def leave(self, call: object) -> None:
        """If the writer leaves with the prefix still cold, as on a cancel, the next call takes over."""
        if self._writer is call:
            self._writer = None
            self._wake()

    def _wake(self) -> None:
        self._written.set()
        self._written = trio.Event()


def shared_prefix(ask: Ask, account: object) -> Prefix | None:
    """`None` if the prefix is too short for the model to cache."""
    system = tuple(plain(message.get("content")) for message in ask.messages[:4] if message.get("role") == "system")
    names = tuple(tool["function"].get("name") for tool in ask.tools)
    prefix = run_registry().get(Prefix, (ask.provider, ask.model, account, hash((system, names))))
    if prefix.cacheable is None:
        least = next((tokens for model, tokens in _LEAST_TOKENS if model.search(ask.model)), _USUAL_LEAST_TOKENS)
        prefix.cacheable = sum(map(len, system)) + len(encode(ask.tools)) >= least * CHARS_PER_TOKEN
    return prefix if prefix.cacheable else None
