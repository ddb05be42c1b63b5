"""Turns an agent's `model` setting and the runtime's options into a `Model`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from .._values._errors import ConfigError
from .._values._model import Model
from ._in_process import InProcessModel
from ._llm import LLM

if TYPE_CHECKING:
    from ._providers import Providers


def check_transport(transport: object) -> object:
    """Raise `ConfigError` unless this is `None`, `Connections`, an `httpx.AsyncClient` or an object with `post`."""
    if transport is None or isinstance(transport, Connections):
        return transport
    kind = type(transport)
    blocking_httpx = any((base.__module__, base.__name__) == ("httpx", "Client") for base in kind.__mro__)
    if blocking_httpx or not callable(getattr(transport, "post", None)):
        raise ConfigError(
            "transport must be an httpx.AsyncClient or have a method post(url, headers, payload, timeout), "
            f"and {kind.__name__} is neither"
        )
    return transport


def model_name(given: str | None) -> str:
    if name := given or os.environ.get("TOOLNEXUS_MODEL", "").strip():
        return name
    raise ConfigError(
        "no model is configured: pass llm={'model': ..., 'base_url': ..., 'api_key': ...} or in_process=, "
        "or set TOOLNEXUS_MODEL with OPENAI_API_KEY, OPENAI_BASE_URL, ANTHROPIC_API_KEY or ANTHROPIC_BASE_URL"
    )


class Models:
    """The models of one runtime, and what they share: connections, and what is known of their quirks."""

    __slots__ = ("_providers",)

    def __init__(self) -> None:
        self._providers: Providers | None = None

    def resolve(
        self,
        model: str | LLM | None,
        *,
        llm: LLM | None,
        in_process: Callable[..., Any] | None,
        transport: object | None,
    ) -> Model:
        """The model for an agent whose own setting is `model`. Raises `ConfigError` if nothing names one."""
        if isinstance(transport, Connections):
            return transport._models.resolve(model, llm=llm, in_process=in_process, transport=None)
        if isinstance(model, LLM):
            llm, model = model, None
        name = model or (llm.model if llm else None)
        if in_process is not None:
            return InProcessModel(in_process, name, llm)
        if self._providers is None:
            from ._providers import Providers

            self._providers = Providers()
        return self._providers.model(model_name(name), llm, transport)

    @property
    def opened(self) -> bool:
        """Whether `aclose` has sockets to close."""
        return self._providers is not None and self._providers.opened

    async def aclose(self) -> None:
        """Close the idle connections. The models still work afterwards, in another `trio.run` too."""
        if self._providers is not None:
            await self._providers.aclose()


class Connections:
    """A `transport` that lets many runtimes in one trio program share their HTTP connections.

    The runtimes also share what they learn about the request formats that an endpoint accepts. Leaving `async with`
    closes the idle connections.
    """

    def __init__(self) -> None:
        self._models = Models()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._models.aclose()
