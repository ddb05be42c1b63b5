"""The transcript's messages, and the interface between a turn and a model.

A transcript is a list of dicts in OpenAI's chat shape, whatever the provider:

    {"role": "system" | "user", "content": text | parts}
    {"role": "assistant", "content": text | None, "tool_calls"?: [call, ...], "native"?: {...}}
    {"role": "tool", "tool_call_id": id, "content": text | parts, "is_error"?: True}

    call = {"id": id, "type": "function", "function": {"name": name, "arguments": JSON text}}

`native` and `is_error` are ours, and no codec sends them as they are. `native` is JSON that belongs to the codec
that wrote it: reasoning, signatures and unknown blocks, with the provider they came from. The turn replaces call
ids that are empty or used before, so `native` refers to calls by position. `_media.py` describes the parts.
"""

from collections.abc import Awaitable
from decimal import Context, Decimal
from typing import Any, Literal, Protocol

import msgspec

from ._media import kind_of, media_tokens

Message = dict[str, Any]
ToolSpec = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

MAX_REPLY_BYTES = 64 * 1024 * 1024
CHARS_PER_TOKEN = 4
EXACT = Context(prec=100)  # for money, whatever precision the host has set for its own decimals

# "pause" asks for the reply to be sent back. The last two are limits, under the names that results give them.
Stop = Literal["end", "pause", "maxOutputTokens", "contentFilter"]


class Usage(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What a provider billed for one call."""

    prompt_tokens: int = 0  # with those read from the cache and those written to it
    completion_tokens: int = 0  # with reasoning
    total_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost: Decimal | None = None  # in dollars; None if no price is known

    @classmethod
    def reported(
        cls,
        prompt: int,
        completion: int,
        total: int,
        cache_read: int = 0,
        cache_write: int = 0,
        reasoning: int = 0,
        cost: Decimal | None = None,
    ) -> "Usage":
        """Build a `Usage` from a provider's counts, where 0 may mean "not reported". The parts add up to the total.

        Some providers count reasoning in the total alone. It is output, so it joins the completion.
        """
        total = total or prompt + completion
        if completion and not prompt:
            prompt = max(0, total - completion)
        prompt = min(prompt, total)
        output = total - prompt
        if completion and output > completion:
            reasoning = reasoning or output - completion
        if cache_read or cache_write or reasoning:
            cache_read = min(cache_read, prompt)
            cache_write, reasoning = min(cache_write, prompt - cache_read), min(reasoning, output)
        return cls(prompt, output, total, cache_read, cache_write, reasoning, cost)

    def __add__(self, other: "Usage") -> "Usage":
        """The sum has no cost if either has tokens with no cost."""
        if self.cost is None:
            cost = None if self.total_tokens else other.cost
        elif other.cost is None:
            cost = None if other.total_tokens else self.cost
        else:
            cost = EXACT.add(self.cost, other.cost)
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.total_tokens + other.total_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            cost,
        )


class Price(Protocol):
    """What one model charges."""

    def cost(self, usage: Usage) -> Decimal:
        """The dollars for these tokens. `usage.cost` is not looked at."""


class Reply(msgspec.Struct):
    """A model's whole answer to one request. `model` is the name that was asked, a fallback's if one answered."""

    message: Message
    model: str
    usage: Usage | None = None
    stop: Stop = "end"
    limit: int = 0  # the output limit from `ModelCall.acquire`, if the request had it


class ModelCall(Protocol):
    """The turn's side of one model call, however many attempts it takes. A model changes none of its fields."""

    messages: list[Message]
    tools: list[ToolSpec]
    model: str | None  # a name from `before_llm`, in place of the first model's own
    stream: bool  # somebody listens, so deltas are wanted
    needs_price: bool  # a cap in dollars is in force

    def acquire(
        self, max_output_tokens: int | None, price: Price | None = None, thinking: int = 0, batched: bool = False
    ) -> Awaitable[int]:
        """Wait for room in the budget and for a model slot. Comes before each attempt.

        Returns the output limit that the budget sets for the request, or 0. `thinking` is the tokens that the provider
        sets aside out of any limit. `price` is for reserving and estimating: a `usage` that is given to `release` has
        its cost already. An attempt that is `batched` takes no slot, and after a kill its ticket accounts for it.
        """

    def release(self, usage: Usage | None = None, received: int | None = None) -> None:
        """End an attempt: once after each `acquire`, also on an error or a cancel, and before any sleep.

        Give `usage` if the provider told it. Give `received`, the characters that it produced, if it may have
        billed the attempt without telling: an estimate is charged. With neither, the attempt was free.
        """

    @property
    def ticket(self) -> str | None:
        """What `keep_ticket` was last given in this turn, also before a restart."""

    def keep_ticket(self, ticket: str | None) -> None:
        """Record how to collect the request from the provider, or that there is nothing to collect any more."""

    async def save(self) -> None:
        """Return once the ticket is stored, if there is a store."""

    @property
    def can_resume(self) -> bool:
        """Whether the turn, if it were cancelled now, could be carried on from a store."""

    def on_text(self, delta: str) -> None:
        """Pass on a piece of a streamed answer."""

    def on_reasoning(self, delta: str) -> None:
        """Pass on a piece of the thinking that the model shows. Called only if `stream` is true."""

    def on_retry(self, error: Exception, delay: float) -> None:
        """Another attempt follows in `delay` seconds, and the deltas so far are void."""


class Model(Protocol):
    """Whatever answers a transcript: a provider with its retries and fallbacks, or a function."""

    @property
    def name(self) -> str: ...

    @property
    def provider(self) -> str:
        """Whose model it is, for traces."""

    async def complete(self, call: ModelCall) -> Reply:
        """Raise once nothing is left to try. There is no checkpoint after the last `release`."""


def size(message: Message) -> int:
    """Roughly the characters that a message takes in a request. A medium counts as the text of as many tokens."""
    content = message.get("content")
    if type(content) is str:
        total = 16 + len(content)
    else:
        total = 16 + (sum(map(_part_size, content)) if isinstance(content, list) else len(str(content or "")))
    if "tool_calls" in message:
        for call in message["tool_calls"] or ():
            total += 32 + len(call["function"]["arguments"])
    return total


def _part_size(part: Any) -> int:
    if kind_of(part):
        return media_tokens(part) * CHARS_PER_TOKEN
    return len(str(part.get("text", part) if isinstance(part, dict) else part))
