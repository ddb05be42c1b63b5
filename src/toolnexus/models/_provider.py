"""A model behind an endpoint: attempts, the waits between them, and fallbacks."""

from collections.abc import Callable, Hashable

import attrs
import trio

from .._util._callbacks import logger
from .._values._errors import ProviderError
from .._values._model import ModelCall, Reply
from ._adapt import Draft, Switches
from ._backoff import retry_delay
from ._cut_prompt import check_prompt_was_read
from ._endpoint import Endpoint
from ._exchange import Exchange, Post, fresh_key
from ._failure import Failure, SendAgain
from ._gate import Gate
from ._provider_names import provider_name
from ._tariff import Tariff
from ._ticket import Ticket
from ._warm_up import shared_prefix
from ._wire import CODECS
from ._wire._cache import is_marked
from ._wire._transcript import Ask

KnownQuirks = dict[tuple[str, str], Switches]  # by address and model

MAX_EXTRA_RETRIES = 8  # for a call that is refused with 429 while the endpoint serves the others


@attrs.frozen(repr=False)
class ProviderModel:
    """Tries each endpoint in order, each as often as its `retries` allow."""

    _endpoints: list[Endpoint]
    _exchange: Exchange
    _quirks: KnownQuirks

    @property
    def name(self) -> str:
        return self._endpoints[0].model

    @property
    def provider(self) -> str:
        return provider_name(self._endpoints[0].url, self._endpoints[0].style)

    async def complete(self, call: ModelCall) -> Reply:
        errors: list[ProviderError] = []
        models = [call.model or self.name, *(endpoint.model for endpoint in self._endpoints[1:])]
        tariffs = list(map(Tariff, self._endpoints, models))
        if call.needs_price:  # of the fallbacks too, and not only once the first model is down
            for tariff in tariffs:
                await tariff.require()
        places = [(endpoint.shown, model) for endpoint, model in zip(self._endpoints, models, strict=True)]
        ticket = call.ticket and Ticket.read(call.ticket)
        sent_to = places.index(ticket.place) if ticket and ticket.place in places else None
        for at in range(sent_to or 0, len(places)):
            endpoint, model = self._endpoints[at], models[at]
            if errors:
                logger.warning("falling back to %s after: %s", model, errors[-1])
                call.on_retry(errors[-1], 0.0)
            # A fallback to the same model at the same address is another account, with limits of its own.
            place = *places[at], places[:at].count(places[at])
            gate = _gate(call, endpoint, place, tariffs[at], ticket if ticket and at == sent_to else None)
            try:
                return await self._ask(call, endpoint, model, gate)
            except Failure as failure:
                errors.append(endpoint.explain(failure, model))
                if endpoint.llm.batch == "cancel":
                    break
        # Raised out here, so that the `Failure`, which can quote the key, is not its context.
        raise errors[0] if len(errors) == 1 else _all_failed(errors)

    async def _ask(self, call: ModelCall, endpoint: Endpoint, model: str, gate: Gate) -> Reply:
        """Ask one endpoint, once a sibling that is writing the prompt cache has done so."""
        llm, known = endpoint.llm, self._quirks.setdefault((endpoint.url, model), {})
        ask = Ask(
            provider=endpoint.shown,
            model=model,
            messages=call.messages,
            tools=call.tools,
            stream=call.stream and not gate.is_batch and self._exchange.streams(),
            cache=llm.cache,
            max_output_tokens=llm.max_output_tokens,
            params=llm.request_params,
            quirks=known,
        )
        draft = Draft(endpoint, ask, known)
        warms_cache = not gate.is_batch and is_marked(ask, endpoint.style)
        prefix = shared_prefix(ask, hash(endpoint.secrets)) if warms_cache else None
        if prefix is None:
            return await self._persist(call, draft, model, gate, None)
        try:
            await prefix.wait(call)
            return await self._persist(call, draft, model, gate, prefix.open)
        except Failure:
            prefix.open()
            raise
        finally:
            prefix.leave(call)

    async def _persist(
        self, call: ModelCall, draft: Draft, model: str, gate: Gate, on_begun: Callable[[], None] | None
    ) -> Reply:
        llm, pace = gate.llm, gate.pace
        failures, extra = 0, MAX_EXTRA_RETRIES
        attempts: list[float] = []
        while True:
            await gate.enter()
            try:
                # Only now, so that it has what others learned while this call waited.
                post = gate.address(draft.post(gate.limit.sent))
                key = "" if gate.is_batch else await fresh_key(post)  # a batch outlasts a key, and asks for its own
            except BaseException:
                gate.leave()
                raise
            attempts.append(pace.sending())
            try:
                reply = await self._attempt(call, post, key, model, gate, on_begun)
            except SendAgain:
                continue
            except Failure as failure:
                failure.key = failure.key or key
                if draft.adapt(post, failure) or gate.limit.was_refused(failure):
                    if failure.status == 200:  # some of an answer may have been streamed
                        call.on_retry(post.endpoint.explain(failure, model), 0.0)
                    continue
                if key and failure.status == 401:
                    if not failures and llm.retries:  # the token may have expired on the way
                        failure.retry = True
                    elif draft.move_key(post):
                        continue
                delay = retry_delay(failure, failures, llm)
                if failure.status == 429:
                    pace.refused(attempts[-1], delay)
                if failures < llm.retries:
                    failures += 1
                elif failure.status == 429 and failures and extra and pace.takes_others(attempts):
                    # Our pace is at fault, and not this call. While everybody is refused, waiting costs it nothing.
                    extra -= not pace.paused
                else:
                    raise
                call.on_retry(post.endpoint.explain(failure, model), delay)
            else:
                draft.accepted(post, reply)
                gate.limit.accepted()
                reply.limit = gate.limit.sent
                return reply
            await trio.sleep(delay)

    async def _attempt(
        self, call: ModelCall, post: Post, key: str, model: str, gate: Gate, on_begun: Callable[[], None] | None
    ) -> Reply:
        """One request, in a slot that is released whatever happens."""
        endpoint = post.endpoint
        reader = CODECS[endpoint.style].reader(
            endpoint.shown, call.on_text if post.stream else None, call.on_reasoning if call.stream else None
        )
        reader.on_begun = on_begun
        reply = None
        try:
            await gate.send(self._exchange, post.with_key(key), reader)
            reply = reader.reply(model)
            if on_begun:
                on_begun()
            if reply.usage:
                if reply.usage.cost is None:
                    await gate.tariff.prepare(reader.bill)
                check_prompt_was_read(call, reply.usage.prompt_tokens, endpoint.shown, reader.fingerprint)
            return reply
        except Failure as failure:
            if reply and post.stream:  # what was streamed is no answer
                call.on_retry(endpoint.explain(failure, model), 0.0)
            if failure.said and not reader.received:  # an error or a page in place of a reply is not billed
                reader.received = None
            raise
        finally:
            usage = gate.tariff.priced(reply.usage if reply else reader.usage, reader.bill)
            if reply:
                reply.usage = usage
            gate.leave(usage, None if usage and usage.total_tokens else reader.received)


def _gate(call: ModelCall, endpoint: Endpoint, place: Hashable, tariff: Tariff, ticket: Ticket | None) -> Gate:
    """A request that is in a batch already is collected from there, whatever the settings say now."""
    if not (endpoint.llm.batch or ticket):
        return Gate(call, endpoint, place, tariff)
    from ._batch._gate import BatchGate

    return BatchGate(call, endpoint, place, tariff, ticket)


def _all_failed(errors: list[ProviderError]) -> ProviderError:
    """The error when every model has failed.

    Its reason is `too_long` if any model said so. Otherwise it has a reason only if every error has one.
    """
    reasons = [error.reason for error in errors]
    reason = "too_long" if "too_long" in reasons else reasons[0] if all(reasons) else None
    return ProviderError(" Then the fallback failed: ".join(map(str, errors)), status=errors[-1].status, reason=reason)
