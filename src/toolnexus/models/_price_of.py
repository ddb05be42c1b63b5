"""Looks up a model's price without calling the model."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from .._values._model import EXACT, Usage
from ._endpoint import endpoints
from ._llm import LLM, as_llm
from ._resolve import model_name
from ._tariff import Tariff

_SAMPLE = 1000  # tokens: few enough to be in the lowest tier of a price that grows with the prompt
_SAMPLES = {
    "input": Usage(prompt_tokens=_SAMPLE),
    "output": Usage(completion_tokens=_SAMPLE),
    "cache_read": Usage(prompt_tokens=_SAMPLE, cache_read_tokens=_SAMPLE),
    "cache_write": Usage(prompt_tokens=_SAMPLE, cache_write_tokens=_SAMPLE),
}


async def price_of(llm: LLM | Mapping[str, Any]) -> dict[str, Decimal] | None:
    """Return a model's price in dollars per million tokens, under the four keys of `LLM.price`.

    The price is the `LLM`'s own, or else the list price from genai-prices, for a batch or a service tier if `llm` asks
    for one. The result is `None` if neither is known. This function sends no request and needs no key. Raises
    `ConfigError` if neither `llm` nor the environment names a model.
    """
    llm = as_llm(llm)
    first = endpoints(llm, model_name(llm.model))[0]
    price = await Tariff(first, first.model).find()
    if price is None:
        return None
    fee = price.cost(Usage())  # for each request
    return {
        kind: EXACT.multiply(EXACT.subtract(price.cost(sample), fee), 1_000_000 // _SAMPLE)
        for kind, sample in _SAMPLES.items()
    }
