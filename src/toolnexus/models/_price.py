"""Amounts of dollars, an `LLM`'s own rates, and what a reply says about its price."""

from collections.abc import Mapping
from decimal import Decimal

import msgspec

from .._values._errors import ConfigError, refuse_unknown
from .._values._model import EXACT, Price, Usage

BATCH_SHARE = Decimal("0.5")  # of the usual price, at both vendors
BATCH_TERMS = {"processing": "batch"}
_MAX_DOLLARS = 10**12


def dollars(value: object) -> Decimal | None:
    """An amount as it was written, so that 0.1 is a tenth. `None` unless it is a number from 0 up."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | str):
        return None
    try:
        amount = EXACT.create_decimal(str(value) if isinstance(value, float) else value)
    except ArithmeticError:
        return None
    return amount.copy_abs() if amount.is_finite() and 0 <= amount < _MAX_DOLLARS else None


class Rates(msgspec.Struct, frozen=True):
    """Dollars for a million tokens of each kind."""

    input: Decimal
    output: Decimal
    cache_read: Decimal
    cache_write: Decimal

    @classmethod
    def of(cls, price: Mapping[str, Decimal] | None) -> "Rates | None":
        """From `LLM.price`. Cached tokens with no rate of their own cost as much as other input."""
        return cls(**{"cache_read": price["input"], "cache_write": price["input"], **price}) if price else None

    def cost(self, usage: Usage) -> Decimal:
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        total = EXACT.multiply(self.input, usage.prompt_tokens - read - written)
        total = EXACT.fma(self.output, usage.completion_tokens, total)
        if read or written:
            total = EXACT.fma(self.cache_read, read, EXACT.fma(self.cache_write, written, total))
        return EXACT.divide(total, 1_000_000)


class Charge(msgspec.Struct, frozen=True):
    """A part of a reply that one model made. `model` is empty for the model that answered."""

    model: str
    usage: Usage
    extras: Mapping[str, int] = {}  # what else is billed, in the units of genai-prices, such as `web_searches`


class Bill(msgspec.Struct):
    """All that a reply says about its price, besides its tokens."""

    model: str = ""  # that answered
    terms: dict[str, str] = {}  # its `service_tier` and `speed`
    charges: list[Charge] = []  # none if its `Usage` says it all


def checked_price(value: Mapping[str, float | Decimal] | None) -> Mapping[str, Decimal] | None:
    """`LLM.price`, with the fields of `Rates` as its keys."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ConfigError(f"LLM.price must be a dict such as {{'input': 3, 'output': 15}}, not {type(value).__name__}")
    refuse_unknown("LLM.price key", value, Rates.__struct_fields__)
    price = {}
    for name, given in value.items():
        if (rate := dollars(given)) is None:
            raise ConfigError(f"LLM.price[{name!r}] must be dollars for a million tokens, from 0 up, not {given!r}")
        price[name] = rate
    if not {"input", "output"} <= price.keys():
        raise ConfigError("LLM.price needs both 'input' and 'output', in dollars for a million tokens")
    return price


def priced(usage: Usage | None, price: Price | None) -> Usage | None:
    """The usage with its cost, unless the provider has told that."""
    if usage is None or price is None or usage.cost is not None:
        return usage
    return msgspec.structs.replace(usage, cost=price.cost(usage))
