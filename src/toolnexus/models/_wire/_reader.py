"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from ..._values._model import EXACT, Message, Reply, Stop, Usage
from .._failure import NO_ROOM, Failure, reported
from .._price import Bill, Charge, dollars
from .._think import ThinkFilter, split_thought
from ._json import Json, count, decode, mend, obj, storable, string, too_deep
from ._transcript import PORTABLE_ID

CallParts = tuple[str, str, str]  # id, name, arguments
Listener = Callable[[str], None]

# One table for `finish_reason` and `stop_reason`, since gateways pass on one vendor's words in another's format.
_STOPS: dict[str, Stop] = {
    "length": "maxOutputTokens",
    "max_tokens": "maxOutputTokens",
    "model_length": "maxOutputTokens",
    "model_context_window_exceeded": "maxOutputTokens",
    "content_filter": "contentFilter",
    "refusal": "contentFilter",
    "content_filtered": "contentFilter",
    "guardrail_intervened": "contentFilter",
    "safety": "contentFilter",
    "recitation": "contentFilter",
    "prohibited_content": "contentFilter",
    "blocklist": "contentFilter",
    "spii": "contentFilter",
    "sensitive": "contentFilter",
    "pause_turn": "pause",
    "compaction": "pause",
}
_WINDOW_IS_FULL = ("model_length", "model_context_window_exceeded")
_BROKEN_OFF = (
    "error",
    "abort",
    "network_error",
    "server_timeout",
    "insufficient_system_resource",
    "schema_enforcement_failed",
    "malformed_function_call",
    "function_call_filter",
)
# Only after these may a reply be empty: the model had nothing to say. After any other, its answer was lost.
_NATURAL_ENDS = ("stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete", "completed")

_TERMS = frozenset({"model", "system_fingerprint", "service_tier", "speed"})
_MAX_NAME = 256
_TICKS_PER_DOLLAR = 10**10


class Tokens(NamedTuple):
    """The counts of `Usage`, as the provider told them."""

    prompt: int = 0
    completion: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0


class _Deltas:
    """Passes text on to a listener, holding back the first half of a surrogate pair until the second comes."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._half = listener, ""

    def add(self, delta: str) -> None:
        if delta.isascii() and not self._half:
            return self._listener(delta)
        delta, self._half = self._half + delta, ""
        if "\ud800" <= delta[-1] <= "\udbff":
            delta, self._half = delta[:-1], delta[-1]
        if delta:
            self._listener(mend(delta))

    def end(self) -> None:
        if self._half:
            self._listener(mend(self._half))


class Reader(ABC):
    """Assembles one reply, from `whole` or from `event`s, in time linear in its size. Raises only `Failure`."""

    def __init__(self, provider: str, on_text: Listener | None = None, on_reasoning: Listener | None = None) -> None:
        self.finished = False  # the model said why it stopped
        self.ended = False  # the end marker came, and nothing more will
        self.received: int | None = None  # the characters that the model produced; None while it may not have begun
        self.progress = 0  # grows with each event that adds to the reply, which a ping or an empty delta does not
        self._odd_reason = ""  # a finish reason that does not explain an empty reply
        self.on_begun: Callable[[], None] | None = None  # called once, when a stream first has a piece of the reply
        self._provider = provider
        self._on_text = _Deltas(on_text) if on_text else None
        self._on_reasoning = _Deltas(on_reasoning) if on_reasoning else None
        self._filter = ThinkFilter(self._think, self._on_text.add) if self._on_text else None
        self._held_reasoning: list[str] | None = None  # of a reply that came whole, to be passed on in one piece
        self._stop: Stop = "end"
        self._counts: Json = {}
        self._model = self.fingerprint = ""  # as the reply names them
        self._terms: dict[str, str] = {}
        self._text: list[str] = []

    def whole(self, body: object) -> None:
        """Read a reply that was not streamed."""
        self._filter, self._held_reasoning = None, []
        if not isinstance(body, dict):
            raise reported(body, "the reply is not a JSON object")
        try:
            self._read_whole(body)
        except RecursionError:
            raise too_deep() from None
        self.finished = self.ended = True

    def event(self, name: str, data: str) -> None:
        """Read one server-sent event."""
        data = data.strip()
        if data == "[DONE]":
            self.ended = True
        elif name == "error":
            raise reported(data)
        elif data and name != "ping":
            event = decode(data)
            if type(event) is not dict:
                if isinstance(event, list):
                    raise reported(event)
                event = obj(event)
            event.setdefault("type", name)
            try:
                self._read_event(event)
            except RecursionError:
                raise too_deep() from None
            if self.on_begun and self.progress:
                self.on_begun()
                self.on_begun = None

    def reply(self, model: str) -> Reply:
        if not (self.finished or self.ended):
            raise Failure("the stream was cut before the reply was complete", retry=True)
        try:
            message = self._message()
        except RecursionError:
            raise too_deep() from None
        if self._stop == "end" and not (message.get("tool_calls") or message["content"].strip()):
            if self._odd_reason:
                raise Failure(f"the reply is empty, and ended with the reason {self._odd_reason!r}", retry=True)
            if not self.finished:
                raise Failure("the stream ended with neither a reply nor a finish reason", retry=True)
        if self._stop == "maxOutputTokens" and not (self.received or message.get("tool_calls") or message["content"]):
            usage = self.usage  # a model that has spent its output limit on hidden reasoning is billed for that
            if self._odd_reason in _WINDOW_IS_FULL or (usage and usage.prompt_tokens == usage.total_tokens > 0):
                raise Failure(NO_ROOM, reason="too_long")
        if self._filter:
            self._filter.end()
        if self._on_reasoning and self._held_reasoning:
            self._on_reasoning.add("".join(self._held_reasoning))
        for deltas in filter(None, (self._on_reasoning, self._on_text)):
            deltas.end()
        return Reply(message, model, self.usage, self._stop)

    @property
    def usage(self) -> Usage | None:
        """What the provider has billed so far. Zeros are what servers send that do not count."""
        prompt, completion, cache_read, cache_write, reasoning = self._tokens()
        total = count(self._counts.get("total_tokens"))
        usage = Usage.reported(prompt, completion, total, cache_read, cache_write, reasoning, self._cost())
        return usage if usage.total_tokens or usage.cost else None

    @property
    def bill(self) -> Bill:
        return Bill(self._model, self._terms, self._charges())

    def _charges(self) -> list[Charge]:
        """The parts of the reply that have prices of their own, if its tokens are not all there is to pay."""
        return []

    def _note_terms(self, holder: Json) -> None:
        """Note what a reply, or its usage, says of the model and the tier that served it."""
        for name in _TERMS.intersection(holder):
            if (value := holder[name]) and isinstance(value, str):
                if name == "model":
                    self._model = value[:_MAX_NAME]
                elif name == "system_fingerprint":
                    self.fingerprint = value
                else:
                    self._terms[name] = value

    def _cost(self) -> Decimal | None:
        if ticks := count(self._counts.get("cost_in_usd_ticks")):  # xAI's
            return EXACT.divide(ticks, _TICKS_PER_DOLLAR)
        cost = dollars(self._counts.get("cost"))
        if cost is None or self._counts.get("is_byok") is not True:
            return cost
        # With one's own key at OpenRouter, `cost` is only OpenRouter's fee, and the vendor bills the rest.
        upstream = dollars(self._detail("cost_details", "upstream_inference_cost"))
        return None if upstream is None else EXACT.add(cost, upstream)

    def _detail(self, group: str, name: str) -> object:
        details = self._counts.get(group)
        return details.get(name) if isinstance(details, dict) else None

    def _message(self) -> Message:
        calls, native = self._assemble()
        thought, text = split_thought(mend("".join(self._text)))
        if not self._filter:
            self._think(thought)
        message: Message = {"role": "assistant", "content": text or (None if calls else "")}
        if calls:
            message["tool_calls"] = [
                {
                    "id": mend(call_id),
                    "type": "function",
                    "function": {"name": mend(name), "arguments": mend(arguments) if arguments.strip() else "{}"},
                }
                for call_id, name, arguments in calls
            ]
        if self._stop == "pause":
            native["paused"] = True
        # An unusual id goes back as it is to its maker only, so the maker is noted.
        if native or any(call_id and not PORTABLE_ID.fullmatch(call_id) for call_id, _, _ in calls):
            message["native"] = storable({"provider": self._provider, **native})
        return message

    def _say(self, delta: str) -> None:
        if not delta:
            return
        self._text.append(delta)
        self.received = (self.received or 0) + len(delta)
        self.progress += 1
        if self._filter:
            self._filter.add(delta)

    def _think(self, delta: object) -> None:
        """Pass on a piece of the reasoning that the provider shows."""
        if self._on_reasoning and delta and isinstance(delta, str):
            if self._held_reasoning is None:
                self._on_reasoning.add(delta)
            else:
                self._held_reasoning.append(delta)

    def _stopped(self, given: object) -> None:
        reason = string(given).partition(":")[0].lower()
        if reason in _BROKEN_OFF:
            raise Failure(f"the provider broke off its reply with the reason {reason!r}", retry=True)
        if reason:
            self.progress += not self.finished
            self.finished = True
            self._stop = _STOPS.get(reason, self._stop)
            if reason not in _NATURAL_ENDS:
                self._odd_reason = string(given)[:100]

    def _produced(self, text: str) -> str:
        self.received = (self.received or 0) + len(text)
        self.progress += bool(text)
        return text

    def _count(self, usage: Any) -> None:
        """Counts are cumulative, and a later event may leave some out."""
        if isinstance(usage, dict):
            self._note_terms(usage)
            self._counts.update((name, value) for name, value in usage.items() if value or (name, value) == ("cost", 0))

    @abstractmethod
    def _read_whole(self, body: Json) -> None: ...

    @abstractmethod
    def _read_event(self, event: Json) -> None: ...

    @abstractmethod
    def _assemble(self) -> tuple[list[CallParts], Json]:
        """The calls, and what must go back to this provider beside the text and the calls."""

    @abstractmethod
    def _tokens(self) -> Tokens: ...
