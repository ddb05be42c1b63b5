"""What one model call costs: as the provider reports it, else at the `LLM`'s price, else at the list price."""

import functools
import re
from decimal import Decimal

import msgspec

from .._values._model import EXACT, Price, Usage
from ._endpoint import Endpoint
from ._list_prices import ListPrice, check_can_be_priced, list_price, may_be_listed
from ._price import BATCH_SHARE, BATCH_TERMS, Bill, Charge


class Tariff:
    """The prices for the attempts of one model call to one endpoint.

    Before an attempt, only the request says what it will cost. Afterwards the reply's `Bill` outranks the request.
    """

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint, self.model, self._own = endpoint, model, endpoint.price
        self.is_batch = bool(endpoint.llm.batch)
        self._listed: dict[str, ListPrice | None] = {}  # by model

    @property
    def expected(self) -> Price | None:
        """The price to reserve by, if there is one yet."""
        return self if self._own or self._listed.get(self.model) else None

    def cost(self, usage: Usage) -> Decimal:
        """See `Price`."""
        lifetime = self._endpoint.llm.request_params.get("cache_control")
        for_an_hour = isinstance(lifetime, dict) and lifetime.get("ttl") == "1h"
        extras = {"cache_write_1h_tokens": usage.cache_write_tokens} if for_an_hour else {}
        return self._cost_of(Charge("", usage, extras), Bill()) or Decimal(0)

    async def find(self) -> Price | None:
        if not self._own:
            await self._look_up(self.model)
        return self.expected

    async def require(self) -> None:
        """Find the price for a cap in dollars. Raises `ConfigError` if no reply will tell the cost either."""
        if not await self.find():
            check_can_be_priced(self._endpoint.url, self.model)

    async def prepare(self, bill: Bill) -> None:
        """Look up the list prices that `priced` will need. There is no checkpoint once they are known."""
        others = [charge.model for charge in bill.charges if charge.model]
        for model in others if self._own else (self.model, bill.model, *others):
            if model and may_be_listed(self._endpoint.shown, model):
                await self._look_up(model)

    def priced(self, usage: Usage | None, bill: Bill) -> Usage | None:
        """The usage with its cost, unless the provider has told that, or a part of it has no price."""
        if usage is None or usage.cost is not None or not (self._own or self._listed):
            return usage
        costs = [self._cost_of(charge, bill) for charge in bill.charges or [Charge("", usage)]]
        known = [cost for cost in costs if cost is not None]
        return msgspec.structs.replace(usage, cost=functools.reduce(EXACT.add, known)) if known == costs else usage

    async def _look_up(self, model: str) -> None:
        self._listed[model] = await list_price(self._endpoint.shown, model)

    def _cost_of(self, charge: Charge, bill: Bill) -> Decimal | None:
        listed = self._listed.get(charge.model)
        if self._own and not listed:
            return EXACT.multiply(self._own.cost(charge.usage), BATCH_SHARE if self.is_batch else 1)
        listed = listed or self._price_of_answerer(bill.model)
        params = self._endpoint.llm.request_params
        asked = {name: params[name] for name in ("service_tier", "speed") if isinstance(params.get(name), str)}
        terms = BATCH_TERMS if self.is_batch else asked | bill.terms
        return listed.cost(charge.usage, terms, charge.extras) if listed else None

    def _price_of_answerer(self, named: str) -> ListPrice | None:
        """The reply's model, unless the request's name is that model's with a seller or a region before it."""
        asked = self._listed.get(self.model)
        if asked and re.search(rf"[./]{re.escape(named)}(-v\d[\d:]*)?$", self.model):
            return asked
        return self._listed.get(named) or asked
