"""The remote models of one runtime, and what they share: connections, and the quirks learned."""

import sys
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from ._endpoint import endpoints
from ._exchange import Exchange, PostExchange
from ._llm import LLM
from ._provider import KnownQuirks, ProviderModel

if TYPE_CHECKING:
    from ._pool import Pool

_DEFAULTS = LLM()
_MAX_MODELS = 256  # `as_tool_with` can make an LLM for each call


class Providers:
    """Makes each model once. httpx is imported only for a model that needs it."""

    def __init__(self) -> None:
        self._models: LRUCache[tuple[str, int, int], ProviderModel] = LRUCache(_MAX_MODELS)
        self._pool: Pool | None = None
        self._quirks: KnownQuirks = {}

    def model(self, name: str, llm: LLM | None, transport: object | None) -> ProviderModel:
        key = (name, id(llm or _DEFAULTS), id(transport))  # the model keeps both alive, so their ids stay theirs
        if key not in self._models:
            found = endpoints(llm or _DEFAULTS, name)
            self._models[key] = ProviderModel(found, self._exchange(transport), self._quirks)
        return self._models[key]

    def _exchange(self, transport: Any) -> Exchange:
        httpx = sys.modules.get("httpx")
        if transport is not None and not (httpx and isinstance(transport, httpx.AsyncClient)):
            return PostExchange(transport)
        from ._http import ClientExchange, PoolExchange
        from ._pool import Pool

        if transport is not None:
            return ClientExchange(transport)
        self._pool = self._pool or Pool()
        return PoolExchange(self._pool)

    @property
    def opened(self) -> bool:
        return self._pool is not None and self._pool.opened

    async def aclose(self) -> None:
        if self._pool is not None:
            await self._pool.aclose()
