"""Vendors' list prices, from the package genai-prices if it is installed.

Loading it takes about a second and 100 MiB, so that happens in a thread, and only when a price is needed: before a
call under a cap in dollars, or after a reply that tells no cost from a model that may well be listed.
"""

import functools
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import msgspec

from .._util._callbacks import logger
from .._values._errors import ConfigError, describe
from .._values._model import EXACT, Usage
from ._price import BATCH_SHARE, BATCH_TERMS

# Patterns as text, so that they are compiled only if they are used.
_VENDORS_MODEL = (
    r"(?i)claude|gemini|grok|stral\b|mixtral|pixtral"
    r"|(^|/)(gpt-|o[134]\b|deepseek|command-|kimi|moonshot|glm-|minimax-|muse-|pplx-|composer-|databricks-)"
)
_BEDROCKS_MODEL = r"(^|[./])(amazon|anthropic|deepseek|google|meta|minimax|mistral|nvidia|openai|qwen|writer|[xz]ai)\."
# These tell tokens and never dollars.
_SILENT_HOST = r"(^|\.)((openai|anthropic|azure|googleapis|amazonaws|deepseek|groq)\.com|mistral\.ai)$"
_OTHER_VENDORS_HOST = (
    r"(^|\.)(openrouter|together|fireworks|cerebras|cohere|perplexity|x|z|meta|moonshot|minimaxi?|bigmodel|novita"
    r"|baseten|huggingface|cloudflare|databricks|githubcopilot|ovh)\.[a-z]+$"
)
_USUAL_TERMS = ("auto", "default", "standard")
_MAX_REMEMBERED = 4096

_found: dict[tuple[str, str], "ListPrice | None"] = {}  # by address and model


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def may_be_listed(url: str, model: str) -> bool:
    """Whether the host or the name is a vendor's. A local model is not worth loading the list for."""
    host = urlsplit(url).hostname or ""
    return bool(
        re.search(f"{_VENDORS_MODEL}|{_BEDROCKS_MODEL}", model)
        or re.search(f"{_SILENT_HOST}|{_OTHER_VENDORS_HOST}", host)
    )


async def list_price(url: str, model: str) -> "ListPrice | None":
    """`url` is empty for an in-process model. There is no checkpoint once any model has been looked up."""
    with suppress(KeyError):
        return _found[url, model]
    from .._util._threads import in_thread  # these import trio, which defining an agent does not
    from ._shared import on_real_time, run_lock

    if _found or not on_real_time():  # the list is loaded, or a mock clock would jump ahead while the thread works
        return _look_up(url, model)
    async with run_lock("list prices"):  # so that a fan-out starts one thread
        with suppress(KeyError):
            return _found[url, model]
        price: ListPrice | None = await in_thread(lambda: _look_up(url, model))
    return price


def check_can_be_priced(url: str, model: str) -> None:
    """For a model with no price under a cap in dollars: raise `ConfigError` if its replies will tell no cost."""
    host, installed = urlsplit(url).hostname or "", sys.modules.get("genai_prices") is not None
    if installed and host.endswith(".azure.com"):  # the name is a deployment's, and the reply will name the model
        return
    if re.search(_SILENT_HOST, host):
        raise ConfigError(
            f"max_cost_usd needs a price for the model {model!r}, whose provider reports no cost: "
            "give its LLM one, as in price={'input': 3, 'output': 15} (dollars for a million tokens), "
            + ("since genai-prices does not list it" if installed else "or install toolnexus-trio[prices]")
        )


def _look_up(url: str, model: str) -> "ListPrice | None":
    price = None
    try:
        price = _search(url, model)
    except Exception as error:  # a broken installation is no reason to fail a call that needs no price
        if not (isinstance(error, ModuleNotFoundError) and error.name == "genai_prices"):
            logger.warning("genai-prices cannot price %s: %s", model, describe(error))
    if len(_found) >= _MAX_REMEMBERED:
        _found.clear()
    _found[url, model] = price
    return price


def _search(url: str, model: str) -> "ListPrice | None":
    """The host's price for the model; else, as behind a gateway, its maker's, also for a name like `openai/gpt-5`."""
    places = [{"provider_api_url": url}, {}, {"provider_id": "litellm"}]
    if re.search(_BEDROCKS_MODEL, model):
        places.insert(1, {"provider_id": "aws"})
    for name in model, model.rpartition("models/")[2]:  # Google lists its models as `models/gemini-…`
        for place in places:
            with suppress(LookupError):
                price = ListPrice(name, place)
                price.cost(Usage(3, 1, 4, 1, 1))
                return price
    return None


class ListPrice(msgspec.Struct, frozen=True):
    """A model of genai-prices. Its rates can depend on the date, the time of day and the length of the prompt."""

    model: str
    place: Mapping[str, Any]

    def cost(self, usage: Usage, terms: Mapping[str, str] = {}, extras: Mapping[str, int] = {}) -> Decimal:
        """`terms` and `extras` are as in a `Bill`."""
        import genai_prices

        counts = genai_prices.Usage(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            **extras,
        )

        def total(place: Mapping[str, Any], context: Any = None) -> Decimal:
            return genai_prices.calc_price(counts, self.model, price_context=context, **place).total_price

        if special := {name: value for name, value in terms.items() if value not in _USUAL_TERMS}:
            for place in self.place, {}:  # a reseller such as Azure is listed with the usual rates only
                with suppress(LookupError):
                    if (cost := total(place, special)) != total(place):
                        return cost
        return EXACT.multiply(total(self.place), BATCH_SHARE) if terms == BATCH_TERMS else total(self.place)
