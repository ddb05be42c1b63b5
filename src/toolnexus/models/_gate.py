"""All that an attempt waits for, in order: the declared limits, the pace after a 429, then budget and a model slot.

The slot and the reservation come last, so that a call holds neither while the endpoint keeps it waiting.
"""

from collections.abc import Awaitable, Hashable

from .._values._model import CHARS_PER_TOKEN, ModelCall, Usage, size
from ._endpoint import Endpoint
from ._exchange import Exchange, Post
from ._limits import Limits, Ticket
from ._output_limit import OutputLimit
from ._pace import Pace
from ._shared import process_registry
from ._tariff import Tariff
from ._wire._json import count, obj
from ._wire._reader import Reader

_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Gate:
    """Admits the attempts of one model call to one endpoint. `place` names the limits shared with other calls."""

    is_batch = False

    def __init__(self, call: ModelCall, endpoint: Endpoint, place: Hashable, tariff: Tariff) -> None:
        llm = self.llm = endpoint.llm
        self.tariff, self._call = tariff, call
        self._cap = next(
            (cap for name in _CAPS if type(cap := llm.request_params.get(name)) is int), llm.max_output_tokens
        )
        self._thinking = count(obj(llm.request_params.get("thinking")).get("budget_tokens"))
        self.limit = OutputLimit(place)
        registry = process_registry()
        self.pace = registry.get(Pace, (place, hash(endpoint.secrets)))  # a 429 for one key says nothing of another
        declared = llm.requests_per_minute or llm.tokens_per_minute
        self._limits = registry.get(Limits, place) if declared else registry.find(Limits, place)
        self._ticket: Ticket | None = None
        self._prompt_tokens = (
            (sum(map(size, call.messages)) + len(str(call.tools))) // CHARS_PER_TOKEN if self._limits else 0
        )

    async def enter(self) -> None:
        """Wait until a request may leave. Unless this raises, `leave` must follow."""
        limits, llm = self._limits, self.llm
        while True:
            acquired = False
            try:
                if limits:
                    self._ticket = await limits.wait(
                        llm.requests_per_minute, llm.tokens_per_minute, self._prompt_tokens, self._cap
                    )
                await self.pace.wait()
                slowdowns = self.pace.slowdowns
                await self._acquire()
                acquired = True
                # After a slowdown, the turn was given at a pace that no longer holds.
                if self.pace.slowdowns == slowdowns and (
                    not (limits and self._ticket) or await limits.depart(self._ticket)
                ):
                    return
            except BaseException:
                if acquired:
                    self.leave()
                else:
                    self._settle(0)
                raise
            self.leave()

    async def _acquire(self) -> None:
        self.limit.choose(await self._call.acquire(self._cap, self.tariff.expected, self._thinking, self.is_batch))

    def address(self, post: Post) -> Post:
        """The request of the attempt that has entered."""
        return post

    def send(self, exchange: Exchange, post: Post, reader: Reader) -> Awaitable[None]:
        return exchange.send(post, reader)

    def leave(self, usage: Usage | None = None, received: int | None = None) -> None:
        """End the attempt. See `ModelCall.release`."""
        if self._ticket:
            estimated = 0 if received is None else self._prompt_tokens + received // CHARS_PER_TOKEN
            self._settle((usage and usage.total_tokens) or estimated)
        self._call.release(usage, received)

    def _settle(self, tokens: int) -> None:
        if self._limits and self._ticket:
            self._limits.settle(self._ticket, tokens)
            self._ticket = None
