"""The turn's side of one model call: what each attempt asks of the budget, and what it is charged."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any

from .._journal._records import Spent, Submitted
from .._journal._state_parts import ZERO, Mutable
from .._values._budget import Estimate
from .._values._errors import ProviderError
from .._values._model import CHARS_PER_TOKEN, Message, Reply, ToolSpec, Usage
from .._values._quote import HIGHEST_LIMIT, Demand, Rates
from ._context import TurnContext


class MeteredCall(Mutable):
    """See `ModelCall`."""

    context: TurnContext
    messages: list[Message]
    tools: list[ToolSpec]
    model: str | None
    stream: bool
    needs_price: bool
    prompt_tokens: int  # an estimate
    billed: Usage | None = None  # over all attempts
    price: Any = None  # of the attempt under way
    has_slot: bool = False
    estimated: int = 0  # for the attempts that told no usage
    cut: Reply | None = None  # the last reply, if the budget's output limit cut it

    async def complete(self, keep: Callable[[Reply], None]) -> Reply:
        """Call the model and `keep` its reply. One that the budget's limit cut is asked for again, with more room."""

        def keep_if_whole(reply: Reply) -> None:
            self.cut = reply if self._was_cut_by_budget(reply) else None
            if not self.cut:
                keep(reply)

        while True:
            reply = await self.context.complete(self, keep_if_whole)
            if not self.cut:
                return reply
            self.on_retry(ProviderError(f"the reply needs more than the {reply.limit:,} tokens reserved for it"), 0)

    def _was_cut_by_budget(self, reply: Reply) -> bool:
        if reply.stop != "maxOutputTokens" or not 0 < reply.limit < HIGHEST_LIMIT:
            return False
        if self.needs_price and self.lacks_price(reply):
            return False
        # A reply that is cut again, and well short of its limit, has met the model's own maximum.
        return not (self.cut and reply.usage and reply.usage.completion_tokens < reply.limit * 0.9)

    def lacks_price(self, reply: Reply) -> bool:
        return self.price is None and (reply.usage is None or reply.usage.cost is None)

    def acquire(
        self, max_output_tokens: int | None, price: Any = None, thinking: int = 0, batched: bool = False
    ) -> Awaitable[int]:
        self.price, self.has_slot = price, not batched
        if not self.context.reserves:
            return self.context.acquire(None, "", batched)
        cut_at, cut_text = (self.cut.limit, self.cut.message.get("content") or "") if self.cut else (0, "")
        demand = Demand(self.prompt_tokens, max_output_tokens, self._rates(), thinking, cut_at, batched)
        return self.context.acquire(demand, cut_text, batched)

    def _rates(self) -> Rates | None:
        """For a prompt of this length. At worst, all of it is written to the cache."""
        if not (self.needs_price and self.price):
            return None
        prompt, cost = self.prompt_tokens, self.price.cost
        plain = cost(Usage(prompt, 0, prompt))
        cached = cost(Usage(prompt, 0, prompt, cache_write_tokens=prompt))
        return Rates(max(plain, cached) / prompt, (cost(Usage(prompt, 1000, prompt + 1000)) - plain) / 1000)

    def _estimated_usd(self, output_tokens: int) -> Decimal | None:
        if not self.needs_price:
            return None
        if not self.price:
            return self.context.likely_usd()
        prompt, total = self.prompt_tokens, self.prompt_tokens + output_tokens
        usages = (Usage(prompt, output_tokens, total, cache_write_tokens=written) for written in (0, prompt))
        usd: Decimal = max(map(self.price.cost, usages))
        return usd

    def release(self, usage: Usage | None = None, received: int | None = None) -> None:
        charged = None
        if usage:
            charged, earlier = Estimate(usage.total_tokens, usage.cost), self.billed
            self.context.record(Spent(usage))
            self.billed = usage if earlier is None else earlier + usage
        if received is not None and not (usage and usage.total_tokens):
            output = received // CHARS_PER_TOKEN
            # A usage with no tokens tells the cost alone.
            charged = Estimate(self.prompt_tokens + output, usage.cost if usage else self._estimated_usd(output))
            self.context.record(Spent(None, charged.tokens, ZERO if usage else charged.usd or ZERO))
            self.estimated += charged.tokens
        if self.has_slot:
            self.context.release_slot()
        self.context.release(charged, usage)

    @property
    def ticket(self) -> str | None:
        turn = self.context.agent.turn
        return turn.submitted[0] if turn and turn.submitted else None

    def keep_ticket(self, ticket: str | None) -> None:
        if self.context.durable:
            cost = (self.prompt_tokens, self._estimated_usd(0) or ZERO) if ticket else ()
            self.context.record(Submitted(ticket, *cost))

    async def save(self) -> None:
        if self.context.durable:
            await self.context.flush()

    @property
    def can_resume(self) -> bool:
        turn = self.context.agent.turn
        return bool(self.context.durable and turn and not turn.stop)

    def on_reasoning(self, delta: str) -> None:
        if delta:
            self.context.emit_reasoning(delta)

    def on_text(self, delta: str) -> None:
        if delta:
            self.context.deltas.append(delta)
            self.context.emit_text(delta)

    def on_retry(self, error: Exception, delay: float) -> None:
        self.context.deltas = []
        self.context.emit_retry(error, delay)
        self.context.enforce()
