"""One failed attempt: what the provider said, whether to try again, and what the user can do."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from .._values._errors import ProviderError, Reason
from .._values._model import MAX_REPLY_BYTES

# The statuses of a request that was understood and found wanting. 200 is an error inside a success.
REFUSALS = (200, 400, 404, 422)

_MAX_SAID = 64 * 1024
_MARKUP = re.compile(r"<(style|script)\b[^<]*|<[^<>]*>", re.IGNORECASE)

# An error inside a 200 has a code or a type in place of a status.
_STATUS_OF = {
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "too_many_requests": 429,
    "api_error": 500,
    "server_error": 500,
    "internal_server_error": 500,
    "server_is_overloaded": 503,
    "service_unavailable_error": 503,
    "timeout_error": 504,
}
_SPENT = re.compile(
    r"insufficient_quota|billing_error|credit balance|insufficient (balance|credits)"
    r"|spend_limit_reached|monthly spend(ing)? (limit|cap)|reached your (specified )?(workspace )?API usage limits",
    re.IGNORECASE,
)
# Groq answers 400 when the model wrote a call that it cannot parse. The request is sound, and another try may do.
_GARBLED = re.compile(r"tool_use_failed|output_parse_failed|Failed to call a function|tool call validation fail", re.I)
_BAD_KEY = re.compile(r"authentication_error|(invalid|incorrect|valid).api.key|api.key.(not valid|invalid)", re.I)
_TOO_LONG = re.compile(
    r"context.(length|window|size|limit)|(prompt|input|conversation|messages?)( is| are|_| was)? ?too.(long|large)"
    r"|(token count|input tokens|(input|prompt) length).{0,40}exceed|too many (input|prompt|total text) (tokens|bytes)"
    r"|max(imum)?.(prompt|input|model|sequence).len|prompt exceeds|exceeded model token limit|range of input length"
    r"|reduce the length of the (messages|prompt)|too many tokens|request.(body )?too.large"
    r"|string_above_max_length|tokens_limit_reached|exceeds? the (model's )?(max(imum)? )?(input )?token limit"
    r"|inputs.{0,40}must (be <=|have less than)"
    r"|messages.{0,20}array too long|max_tokens must be at least 1, got -",
    re.IGNORECASE,
)
# A limit on tokens for a span of time is often worded like a full context.
_THROTTLED = re.compile(r"per.(second|minute|hour|day)|\bTP[MD]\b|rate.?limit|throttl|please wait|quota", re.I)
_BUSY = (429, 503, 529)
# OpenAI answers 429 also to one request that is larger than a whole minute's limit, which no wait will mend.
_LIMIT_AND_REQUEST = re.compile(r"request too large.{0,200}limit (\d{1,12}), requested (\d{1,12})", re.IGNORECASE)
_FILTERED = re.compile(
    r"content.?(filter|policy|management|risk|exists risk)|usage (polic|guideline)|safety.check|_sensitive\b", re.I
)
_MEDIA = re.compile(
    r"image|\bpdf|document\b|\bfile(?! not found)|media.type|\bmime|multi.?modal|\bvision", re.IGNORECASE
)
# 403 and "not found" can also be about one prompt: moderation flags it, or it names something that is gone.
_NO_ACCESS = re.compile(r"permission|access|authori[sz]|\bkey\b|not allowed|country|region|verif", re.IGNORECASE)
_GONE = re.compile(r"item with id|container|previous.response|fetch|download", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|not a valid).model|model.{0,200}(not (found|exist)|decommissioned)|^model: ",
    re.IGNORECASE,
)

NO_ROOM = "the prompt fills the context window, and leaves no room for a reply"


class Failure(ProviderError):
    """`said` is the provider's own text, which can quote the key: `Endpoint.explain` makes this fit to show."""

    def __init__(
        self,
        problem: str,
        *,
        said: str = "",
        code: str = "",
        status: int | None = None,
        retry: bool = False,
        reason: Reason | None = None,
    ) -> None:
        super().__init__(f"{problem}: {said}" if said else problem, status=status, reason=reason)
        self.said, self.code, self.retry = said, code, retry
        self.wait: float | None = None  # the seconds that the provider asked for
        self.key = ""  # what an `api_key` function gave for the attempt

    @property
    def quota_spent(self) -> bool:
        return self.status == 402 or bool(_SPENT.search(f"{self.said} {self.code}"))

    @property
    def garbled(self) -> bool:
        return bool(_GARBLED.search(f"{self.said} {self.code}"))

    @property
    def too_long(self) -> bool:
        if self.reason == "too_long" or self.status == 413:
            return True
        text = f"{self.said} {self.code}"
        if sizes := _LIMIT_AND_REQUEST.search(text):
            return 0 < int(sizes[1]) < int(sizes[2])
        return self.status not in _BUSY and bool(_TOO_LONG.search(text)) and not _THROTTLED.search(text)

    @property
    def filtered(self) -> bool:
        """Whether it names a content filter. Gateways pass that on under any status."""
        return self.status not in _BUSY and bool(_FILTERED.search(f"{self.said} {self.code}"))

    @property
    def is_page(self) -> bool:
        return self.said.startswith("an HTML page")

    @property
    def blames_media(self) -> bool:
        return self.status == 415 or (bool(_MEDIA.search(self.said)) and not self.is_page)

    @property
    def diagnosis(self) -> Reason | None:
        """`ProviderError.reason`: as it was given, or else as the status and the provider's words tell."""
        text, status = f"{self.said} {self.code}", self.status or 0
        if self.reason:
            return self.reason
        if self.quota_spent:
            return "quota"
        if status == 401 or _BAD_KEY.search(text):
            return "api_key"
        if self.too_long:
            return "too_long"
        if self.filtered or (status == 403 and self.is_page):  # a firewall, too, may object to one prompt
            return None
        if _NO_MODEL.search(text) and not _GONE.search(text):
            return "model"
        if status == 403 and _NO_ACCESS.search(text):
            return "api_key"
        if status in (404, 405) or 300 <= status < 400:
            return None if status == 404 and (self.blames_media or _GONE.search(text)) else "address"
        return "address" if status == 200 and self.is_page else None

    def advice(self, *, key: str, model: str, address: str) -> str:
        """What to do about it, if that is known. `key` and `address` are the advice on those two."""
        match self.diagnosis:
            case "quota":
                return "The account's quota or credit is spent: check its billing, or add a `fallback`."
            case "too_long":
                return "The prompt is too long for this model: shorten it, or lower `max_tool_output_chars`."
            case "model":
                return f"Check the model's name, {model!r}, and that this account or server has it."
            case "address":
                return address
            case "api_key" if self.status and (self.status != 403 or _BAD_KEY.search(f"{self.said} {self.code}")):
                return key
        if self.status == 403 and not self.filtered:
            return f"Check that the key may use the model {model!r}."
        if self.status == 429:
            return (
                "The endpoint limits the rate: raise `retries`, lower `max_concurrent_turns`, "
                "or set `requests_per_minute` or `tokens_per_minute`."
            )
        return ""


class SendAgain(Exception):
    """The request never reached the model. It is sent again at once, which costs no retry."""


def too_large() -> Failure:
    return Failure(f"the reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB")


def excerpt(body: str) -> str:
    """The readable part of a body that is not JSON."""
    body = body[:_MAX_SAID].strip()
    return f"an HTML page: {_MARKUP.sub(' ', body)}" if body.startswith("<") else body or "an empty body"


def reported(body: object, problem: str = "the provider reported an error") -> Failure:
    """The failure that a body describes, be it `{"error": ...}`, flat, in an array, or not JSON at all."""
    if isinstance(body, str):
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return Failure(problem, said=excerpt(_shown(body)))
    error = body["error"] if isinstance(body.get("error"), dict) else body
    texts = (error.get("message"), error.get("detail"), error.get("error"), body.get("message"))
    said = _shown(next(filter(None, texts), body))
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        said += f" ({_shown(metadata['raw'])})"  # OpenRouter's own message is only "Provider returned error"
    codes = [
        code for name in ("code", "status_code", "type", "status") if isinstance(code := error.get(name), int | str)
    ]
    if isinstance(details := error.get("details"), dict) and isinstance(details.get("error_code"), str):
        codes.append(details["error_code"])  # only this tells Anthropic's spent cap from its rate limit
    statuses = (int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF.get(code) for code in map(str, codes))
    failure = Failure(
        problem, said=said, code=" ".join(map(str, codes))[:200], status=next(filter(None, statuses), None)
    )
    failure.retry = _passing(failure)
    failure.wait = _retry_delay(error.get("details"))
    return failure


def refused(status: int, headers: Mapping[str, str], body: object) -> Failure:
    """The failure of a reply whose HTTP status is not success."""
    if 300 <= status < 400:
        target = headers.get("location", "").partition("?")[0]
        return Failure(f"HTTP {status}", said=f"a redirect to {target!r}, which is not followed", status=status)
    failure = reported(body, f"HTTP {status}")
    failure.status = status
    failure.retry = _passing(failure, headers.get("x-should-retry", "").lower())
    failure.wait = _retry_after(headers) or failure.wait
    return failure


def raised_by_function(error: Exception) -> Failure:
    """What an in-process model raised, which may be the error of a vendor's SDK, read as a provider's refusal."""
    status = getattr(error, "status", None) or getattr(error, "status_code", None)
    reason = error.reason if isinstance(error, ProviderError) else None
    return Failure("", said=str(error)[:_MAX_SAID], status=status if isinstance(status, int) else 500, reason=reason)


def _shown(value: object) -> str:
    try:
        return (value if isinstance(value, str) else json.dumps(value, default=repr))[:_MAX_SAID]
    except (TypeError, ValueError, RecursionError):
        return f"a {type(value).__name__} that cannot be shown"


def _passing(failure: Failure, should_retry: str = "") -> bool:
    """Whether another attempt may succeed. What the body says outranks the header, which outranks the status."""
    if failure.quota_spent or (failure.status == 429 and failure.too_long):
        return False
    status = failure.status or 0
    by_status = status in (408, 409, 429) or status >= 500
    return failure.garbled or {"true": True, "false": False}.get(should_retry, by_status)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """`None` also for a time that is past, so that the usual back-off applies."""
    for name, parse in (
        ("retry-after-ms", lambda text: float(text) / 1000),
        ("retry-after", float),
        ("retry-after", _seconds_until),
    ):
        with suppress(KeyError, ValueError, OverflowError):
            if 0 < (seconds := parse(headers[name])) < math.inf:
                return float(seconds)
    return None


def _retry_delay(details: object) -> float | None:
    """The wait in Google's `RetryInfo`, such as "3.2s"."""
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and re.fullmatch(r"\d{1,9}(\.\d+)?s", delay := str(detail.get("retryDelay"))):
            return float(delay[:-1])
    return None


def _seconds_until(date: str) -> float:
    parts = email.utils.parsedate_tz(date)
    return email.utils.mktime_tz(parts) - time.time() if parts else 0
