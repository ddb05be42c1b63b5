"""A model behind an endpoint: attempts, the waits between them, and fallbacks."""

import random
import sys
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .._base._callbacks import logger
from .._base._errors import ProviderError, describe
from .._base._messages import ModelCall, Reply
from ._endpoint import Endpoint, endpoints
from ._exchange import Exchange, Post, PostExchange
from ._failure import Failure
from ._llm import LLM
from ._pace import Pace
from ._wire import CODECS
from ._wire._json import encode
from ._wire._transcript import Ask

if TYPE_CHECKING:
    from ._pool import Pool

MAX_RETRY_AFTER = 120.0
MAX_BACKOFF = 30.0
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_DEFAULTS = LLM()
_jitter = random.SystemRandom()  # leaves the host's seeded sequence alone


class Providers:
    """What the remote models of one runtime share."""

    def __init__(self) -> None:
        self._models: dict[tuple[str, int, int], ProviderModel] = {}
        self._pool: Pool | None = None
        self._paces: dict[tuple[object, ...], Pace] = {}
        self._run: trio.lowlevel.TrioToken | None = None

    def model(self, name: str, llm: LLM | None, transport: object | None) -> "ProviderModel":
        key = (name, id(llm or _DEFAULTS), id(transport))  # the model keeps both alive, so their ids stay theirs
        if key not in self._models:
            if len(self._models) >= 256:  # `as_tool_with` can make an LLM for each call
                self._models.clear()
            self._models[key] = ProviderModel(endpoints(llm or _DEFAULTS, name), self._exchange(transport), self)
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

    def pace(self, *key: object) -> Pace:
        run = trio.lowlevel.current_trio_token()
        if run is not self._run:  # times on another run's clock mean nothing
            self._run, self._paces = run, {}
        if key not in self._paces:
            self._paces[key] = Pace()
        return self._paces[key]

    @property
    def opened(self) -> bool:
        return self._pool is not None and self._pool.opened

    async def aclose(self) -> None:
        if self._pool is not None:
            await self._pool.aclose()


@attrs.frozen(repr=False)
class ProviderModel:
    """Tries each endpoint in order, each as often as its `retries` allow."""

    _endpoints: list[Endpoint]
    _exchange: Exchange
    _shared: Providers

    @property
    def name(self) -> str:
        return self._endpoints[0].model

    async def complete(self, call: ModelCall) -> Reply:
        errors: list[ProviderError] = []
        for endpoint in self._endpoints:
            model = endpoint.model if errors else call.model or endpoint.model
            if errors:
                logger.warning("falling back to %s after: %s", model, errors[-1])
                call.on_retry(errors[-1], 0.0)
            # Limits are per model as a rule: a fallback at the same address must not wait out the first one's pause.
            apart = errors and endpoint.url == self._endpoints[0].url
            pace = self._shared.pace(endpoint.url, (model, endpoint.secrets) if apart else None)
            try:
                return await self._persist(call, endpoint, model, pace)
            except Failure as failure:
                errors.append(endpoint.explain(failure, model))
        # Raised out here, so that the `Failure`, which can quote the key, is not its context.
        if len(errors) == 1:
            raise errors[0]
        raise ProviderError(" Then the fallback failed: ".join(map(str, errors)), status=errors[-1].status)

    async def _persist(self, call: ModelCall, endpoint: Endpoint, model: str, pace: Pace) -> Reply:
        llm = endpoint.llm
        ask = Ask(
            provider=endpoint.shown,
            model=model,
            messages=call.messages,
            tools=call.tools,
            max_output_tokens=llm.max_output_tokens,
            params=llm.request_params,
        )
        cap = next((cap for name in _CAPS if type(cap := ask.params.get(name)) is int), llm.max_output_tokens)
        failures = 0
        while True:
            await pace.wait(failures)
            sent_in = pace.round
            await call.acquire(cap)
            if pace.round != sent_in:  # a 429 came while this call waited for its slot
                call.release()
                continue
            try:
                reply = await self._attempt(call, endpoint, ask)
            except Failure as failure:
                if renamed := _with_newer_cap(ask, endpoint, failure):
                    ask = renamed
                    continue
                delay, paused = _back_off(failure, failures, llm, pace, sent_in)
                if failures == llm.retries:
                    raise
                call.on_retry(endpoint.explain(failure, model), delay)
            else:
                pace.admitted(sent_in)
                return reply
            failures += 1
            if not paused:  # else the wait is in the line, where this call goes ahead of new ones
                await trio.sleep(delay)

    async def _attempt(self, call: ModelCall, endpoint: Endpoint, ask: Ask) -> Reply:
        """One request, in a slot that is released whatever happens."""
        codec = CODECS[endpoint.style]
        stream = call.stream and self._exchange.streams()
        reader = codec.reader(ask.provider, call.on_text if stream else None)
        try:
            try:
                body = encode(codec.request(attrs.evolve(ask, stream=True) if stream else ask))
            except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
                raise Failure(f"the messages and tools make no valid request: {describe(error)}") from error
            await self._exchange.send(Post(endpoint, body, stream), reader)
            return reader.reply(ask.model)
        except Failure as failure:
            if failure.said and not reader.received:  # an error or a page in place of a reply is not billed
                reader.received = None
            raise
        finally:
            usage = reader.usage
            call.release(usage, None if usage else reader.received)


def _back_off(failure: Failure, failures: int, llm: LLM, pace: Pace, sent_in: int) -> tuple[float, bool]:
    """The wait before another attempt, and whether everybody shares it. Raises `failure` if no wait would help."""
    if not failure.retry:
        raise failure
    backoff = min(llm.retry_base_ms / 1000 * 2 ** min(failures, 32), MAX_BACKOFF)
    delay = failure.wait or backoff * _jitter.uniform(0.75, 1.25)
    if delay > MAX_RETRY_AFTER:
        failure.args = (f"{failure} (it asks for a wait of {delay:.0f} s, which is too long to retry)",)
        raise failure
    if failure.status != 429:
        return delay, False
    if failures and pace.crowded:  # the last wait was too short for a crowd
        delay = max(delay, backoff)
    return delay, pace.refused(sent_in, delay)


def _with_newer_cap(ask: Ask, endpoint: Endpoint, failure: Failure) -> Ask | None:
    """A reasoning model behind a gateway, under any name, refuses `max_tokens` and says what it wants."""
    wanted = "max_completion_tokens"
    refused = failure.status == 400 and "'max_tokens'" in failure.said and wanted in failure.said
    if refused and endpoint.style == "openai" and ask.max_output_tokens and wanted not in ask.params:
        return attrs.evolve(ask, params={**ask.params, wanted: ask.max_output_tokens})
    return None
