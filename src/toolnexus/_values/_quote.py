"""How much a model call reserves, and the output limit that keeps it within that.

A call cannot cost more than its prompt and its output limit. So under a cap every call has such a limit: its `LLM`'s
own, or one that is chosen here from the room that is left and from what earlier calls have cost. A high limit lets few
calls run at once, and a low one cuts replies, which are then paid for twice.

A call in a batch that finds no room waits for the next batch, which can take a day. So once the first batch has shown
how long replies are, the limit goes as low as it must for all calls to fit, down to twice the longest reply.

So it does where a model has no price and its bills are too high for their few tokens. They may be a fee for each call,
and then the usual limit would reserve a thousand calls' worth. If they are not, the low limit still keeps the cap.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from operator import attrgetter

from msgspec import Struct

from ._budget import Estimate
from ._model import EXACT, Usage

# Output limits, in tokens.
LEAST_LIMIT = 256  # however little is left
LEAST_BATCH_LIMIT = 32
USUAL_LIMIT = 4096
ROOMY_LIMIT = 16_384  # where the cap is far away
HIGHEST_LIMIT = 131_072
GROWTH_AFTER_A_CUT = 4
TYPICAL_OUTPUT = 1024  # until a reply has shown better

MAX_TOKENS_PER_ESTIMATED = 4  # in some scripts every character is a token
PROMPT_OVERHEAD = 256  # the tokens that a provider may add to any prompt
MAX_OUTPUT_TO_INPUT_PRICE = 8
MAX_USD_PER_CALL = Decimal(100)  # assumed of a model whose price is not known yet

Amount = int | Decimal  # tokens or dollars


class Rates(Struct, frozen=True):
    """Dollars for one token."""

    input: Decimal
    output: Decimal

    def cost(self, prompt_tokens: int, output_tokens: int) -> Decimal:
        return EXACT.fma(self.input, prompt_tokens, EXACT.multiply(self.output, output_tokens))


# For a call that is lost before any bill has shown its model's price: $15 and $75 for a million tokens, which is dear.
ASSUMED_RATES = Rates(Decimal("0.000015"), Decimal("0.000075"))


class Demand(Struct, frozen=True):
    """What is known of one attempt before it is made."""

    prompt_tokens: int  # an estimate
    own_limit: int | None = None  # `max_output_tokens`
    rates: Rates | None = None
    thinking: int = 0  # tokens that the provider sets aside out of any limit
    cut_at: int = 0  # the limit that cut the last reply, which this attempt must exceed
    batched: bool = False


class Room(Struct, frozen=True):
    """What is left under one cap, and about how many calls may want a part of it at once."""

    left: Amount
    in_dollars: bool
    sharers: int


class CostHistory:
    """What one agent's calls have cost so far."""

    calls = 0
    most_tokens = 0
    most_usd: Decimal | None = None
    longest_reply = 0
    prompt_factor = 1.0  # billed tokens for each estimated one
    rates: Rates | None = None  # as the bills show them

    def note(self, demand: Demand, charged: Estimate, usage: Usage | None) -> None:
        if not usage and charged.tokens == demand.prompt_tokens:  # it was cut off before it showed anything
            return
        self.calls += 1
        self.most_tokens = max(self.most_tokens, charged.tokens)
        if charged.usd is not None:
            self.most_usd = max(self.most_usd or Decimal(0), charged.usd)
        if not (usage and usage.total_tokens):
            return
        if usage.cost is not None and usage.completion_tokens >= self.longest_reply:  # it says most about output
            self.rates = _billed_rates(demand.rates, usage, usage.cost)
        if usage.prompt_tokens:  # else only a total was reported
            self.longest_reply = max(self.longest_reply, usage.completion_tokens)
            factor = (usage.prompt_tokens - PROMPT_OVERHEAD) / demand.prompt_tokens
            self.prompt_factor = min(max(self.prompt_factor, factor), MAX_TOKENS_PER_ESTIMATED)


def _billed_rates(listed: Rates | None, usage: Usage, usd: Decimal) -> Rates:
    """The highest rates that this bill allows."""
    prompt, output = usage.prompt_tokens - usage.cache_read_tokens, usage.completion_tokens
    if listed and (expected := listed.cost(usage.prompt_tokens, output)):
        markup = max(usd / expected, Decimal(1))  # as for a faster tier
        return Rates(listed.input * markup, listed.output * markup)
    ratio = MAX_OUTPUT_TO_INPUT_PRICE
    return Rates(usd / (prompt + output or 1), usd * ratio / (prompt + ratio * output or 1))


class Quote:
    """Sizes one attempt. The caps above it take their turns, and each may only lower the limit.

    `limit_within` reads the histories anew each time, since calls end while this one waits for room.
    """

    def __init__(self, demand: Demand, histories: Sequence[CostHistory]) -> None:
        self.demand, self.histories = demand, histories
        self.limit = demand.own_limit or HIGHEST_LIMIT + demand.thinking
        self.history = histories[0]  # the one that knew most when the attempt was last sized
        self._dollars_left: Amount | None = None  # under the nearest cap in dollars, at that time

    @property
    def rates(self) -> Rates | None:
        listed, billed = self.demand.rates, self.history.rates
        if listed and billed:
            return Rates(max(listed.input, billed.input), max(listed.output, billed.output))
        return listed or billed

    def limit_within(self, rooms: Sequence[Room]) -> int:
        demand, self.history = self.demand, max(self.histories, key=attrgetter("calls"))
        self._dollars_left = min((room.left for room in rooms if room.in_dollars), default=self._dollars_left)
        if demand.own_limit:
            return demand.own_limit
        share = min(self._output_for(Decimal(room.left) / room.sharers, room.in_dollars) for room in rooms)
        usual, least = USUAL_LIMIT, LEAST_LIMIT
        if self.history.longest_reply and (demand.batched or self._may_include_a_fee()):
            # Beside a long prompt a higher limit costs little, and a cut much.
            usual = min(usual, max(2 * self.history.longest_reply, self._prompt_tokens() // 10))
            least, share = LEAST_BATCH_LIMIT, share // 2  # the room shrinks while the last batch is being charged
        wanted = max(
            usual + demand.thinking,
            min(share, ROOMY_LIMIT),
            self.history.longest_reply * 3 // 2,
            demand.cut_at * GROWTH_AFTER_A_CUT,
        )
        left = min(self._output_for(room.left, room.in_dollars) for room in rooms)
        if left < 2 * wanted:  # a cut reply could not be asked for again, and no second call would fit beside this one
            wanted = left
        return max(min(wanted, self.limit), least + demand.thinking)

    def is_too_small(self, room: Room) -> bool:
        """Whether a reply that was cut would get no more room than it had."""
        return 0 < self.demand.cut_at >= self._output_for(room.left, room.in_dollars)

    def at_most(self, limit: int) -> Estimate:
        """The cost of a reply that fills the limit. It is never less than the dearest call so far."""
        history, rates, prompt = self.history, self.rates, self._prompt_tokens()
        costs = [usd for usd in (rates.cost(prompt, limit) if rates else None, history.most_usd) if usd is not None]
        return Estimate(max(prompt + limit, history.most_tokens), max(costs, default=None))

    def if_lost(self, limit: int) -> Estimate:
        """What to charge for a call whose bill never comes: `at_most`, and dollars even if no price is known yet."""
        cost = self.at_most(limit)
        if cost.usd is not None or not self._dollars_left:
            return cost
        guess = ASSUMED_RATES.cost(self._prompt_tokens(), min(limit, TYPICAL_OUTPUT))
        return Estimate(cost.tokens, min(guess, Decimal(self._dollars_left) / 2))  # a guess alone spends no cap

    def likely(self) -> Estimate:
        return self.if_lost(min(self.limit, self.history.longest_reply or TYPICAL_OUTPUT))

    def reservation(self, limit: int, room: Room) -> Amount:
        """What to hold of the room.

        Until a bill has shown that the estimate is right, a call holds enough for the worst case. Under a near cap that
        is just over half of the room: such calls then run one at a time, and others still run beside them.
        """
        cost = self.at_most(limit)
        amount: Amount = (cost.usd or 0) if room.in_dollars else cost.tokens
        if self.history.calls and not (room.in_dollars and cost.usd is None):
            return amount
        prompt, output = self.demand.prompt_tokens * MAX_TOKENS_PER_ESTIMATED, self.demand.own_limit or ROOMY_LIMIT
        if not room.in_dollars:
            return max(amount, min(prompt + output, room.left // 2 + 1))
        worst = rates.cost(prompt, output) if (rates := self.rates) else MAX_USD_PER_CALL
        return max(amount, min(worst, EXACT.multiply(room.left, Decimal("0.51"))))

    def _may_include_a_fee(self) -> bool:
        billed = self.history.rates
        return bool(self._dollars_left and not self.demand.rates and billed and billed.output > ASSUMED_RATES.output)

    def _prompt_tokens(self) -> int:
        return math.ceil(self.demand.prompt_tokens * self.history.prompt_factor)

    def _output_for(self, amount: Amount, in_dollars: bool) -> int:
        """The output tokens that the amount pays for, after the prompt."""
        if not in_dollars:
            return int(amount) - self._prompt_tokens()
        if not ((rates := self.rates) and rates.output):
            return 2 * HIGHEST_LIMIT
        return int((amount - rates.cost(self._prompt_tokens(), 0)) / rates.output)
