"""The settings of one model at one endpoint."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, get_args, get_type_hints
from urllib.parse import urlsplit

import attrs
import msgspec

from .._values._errors import ConfigError, refuse_unknown
from ._price import checked_price

Style = Literal["openai", "anthropic", "openai-responses"]
ApiKey = str | Callable[[], str | Awaitable[str]]

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_OURS = ("model", "messages", "input", "stream")


def header_value(what: str, value: object) -> str:
    """Text fit for a header, less the line end that a key read from a file has. The error never shows it."""
    if not isinstance(value, str):
        raise ConfigError(f"{what} must be a string, not {type(value).__name__}")
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{what} has a line break or a character outside ASCII, which no header can carry")
    return value


def check_url(what: str, url: object) -> str:
    """Refuse a base URL that no request could go to. The error never shows it: it can hold a password."""
    if isinstance(url, str):
        url = url.strip()
        try:
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
                return url
        except ValueError:
            pass
    raise ConfigError(f"{what} must be an http:// or https:// address, such as 'http://localhost:11434/v1'")


def shown_url(url: str) -> str:
    """An address less its password and its query, where keys are sometimes put."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _url_repr(url: str | None) -> str:
    return repr(url and shown_url(url))


def _base_url(value: str | None) -> str | None:
    return None if value is None or value == "" else check_url("LLM.base_url", value)


def _api_key(value: ApiKey | None) -> ApiKey | None:
    return value if value is None or callable(value) else header_value("LLM.api_key", value)


def _mapping(what: str, value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ConfigError(f"LLM.{what} must be a dict with string keys, not {type(value).__name__}")
    return dict(value)


def _headers(value: Mapping[str, str] | None) -> Mapping[str, str]:
    headers = _mapping("headers", value)
    if not all(map(_HEADER_NAME.fullmatch, headers)):
        raise ConfigError("LLM.headers has a name with a space, a colon or another character that no header can have")
    return {name: header_value(f"LLM.headers[{name!r}]", text) for name, text in headers.items()}


def _request_params(value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    params = _mapping("request_params", value)
    for name in _OURS:
        if name in params:
            raise ConfigError(f"LLM.request_params cannot set {name!r}: toolnexus sets it for each request")
    if not isinstance(params.get("tools") or [], list | tuple):
        raise ConfigError("LLM.request_params['tools'] must be a list of the provider's own tools")
    try:
        return msgspec.json.decode(msgspec.json.encode(params), type=dict[str, Any])
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"LLM.request_params must be JSON: {error}") from None


def _fallback(value: "Sequence[LLM | Mapping[str, Any]] | None") -> "tuple[LLM, ...]":
    if value is None:
        return ()
    if not isinstance(value, list | tuple):
        raise ConfigError(f"LLM.fallback must be a list of LLMs or dicts, not {type(value).__name__}")
    return tuple(map(as_llm, value))


def _style(_: object, __: object, value: object) -> None:
    if value is not None:
        refuse_unknown("LLM.style", [str(value)], get_args(Style))


def _model(_: object, __: object, value: str | None) -> None:
    if value is not None and not (isinstance(value, str) and value.isprintable()):
        raise ConfigError(f"LLM.model must be a model's name, not {value!r}")


def _flag(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigError(f"LLM.{field.name} must be True or False, not {value!r}")


def _batch(_: object, __: object, value: object) -> None:
    if not (isinstance(value, bool) or value == "cancel"):
        raise ConfigError(f"LLM.batch must be True, False or 'cancel', not {value!r}")


def _number(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is None and field.default is None:
        return
    whole = not field.name.endswith(("_ms", "_per_minute"))
    positive = field.default is None
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or (whole and isinstance(value, float))
        or not 0 <= value < math.inf
        or (positive and value == 0)
    ):
        wanted = f"a {'whole ' * whole}number {'above 0' if positive else 'from 0 up'}"
        raise ConfigError(f"LLM.{field.name} must be {wanted}, not {value!r}")


@attrs.frozen(kw_only=True)
class LLM:
    """A model, and the settings needed to reach it.

    A field left as `None` is read from the environment or inferred. Raises `ConfigError` for an invalid value. The repr
    never shows the key or the headers.

    With no `style` and no `base_url`, an `api_key` that starts with `sk-ant-` picks Anthropic. One that starts with
    `sk-proj-` or `sk-svcacct-`, or that is `OPENAI_API_KEY`, picks OpenAI, and so does any other unless the model is a
    Claude. `api_key` may be a function, which runs in a thread if it is sync. In the style "anthropic", the key goes to
    Azure as a bearer token and elsewhere in `x-api-key`. If that header is refused, the other is tried.

    A retry honours `Retry-After`, Gemini's `retryDelay` and `x-should-retry`.
    """

    model: str | None = attrs.field(default=None, validator=_model)
    base_url: str | None = attrs.field(default=None, converter=_base_url, repr=_url_repr)
    style: Style | None = attrs.field(default=None, validator=_style)
    api_key: ApiKey | None = attrs.field(default=None, converter=_api_key, repr=False)
    headers: Mapping[str, str] = attrs.field(default=None, converter=_headers, repr=False, hash=False)
    # Out of the repr as well: hosted tools take their tokens here.
    request_params: Mapping[str, Any] = attrs.field(default=None, converter=_request_params, repr=False, hash=False)
    max_output_tokens: int | None = attrs.field(default=None, validator=_number)
    retries: int = attrs.field(default=2, validator=_number)
    retry_base_ms: float = attrs.field(default=500, validator=_number)
    timeout_ms: float | None = attrs.field(default=None, validator=_number)
    fallback: "tuple[LLM, ...]" = attrs.field(default=(), converter=_fallback)
    price: Mapping[str, Decimal] | None = attrs.field(default=None, converter=checked_price, hash=False)
    cache: bool = attrs.field(default=True, validator=_flag)
    batch: bool | Literal["cancel"] = attrs.field(default=False, validator=_batch)
    requests_per_minute: float | None = attrs.field(default=None, validator=_number)
    tokens_per_minute: float | None = attrs.field(default=None, validator=_number)


# attrs made `__init__` before the name `LLM` existed, and so could not resolve this hint for it.
LLM.__init__.__annotations__["fallback"] = get_type_hints(_fallback)["value"]


def as_llm(value: LLM | Mapping[str, Any]) -> LLM:
    """The `llm` that a host passed, checked."""
    if isinstance(value, LLM):
        return value
    if not isinstance(value, Mapping):
        raise ConfigError(f"llm must be an LLM or a dict such as {{'model': 'name'}}, not {type(value).__name__}")
    refuse_unknown("llm key", value, attrs.fields_dict(LLM))
    return LLM(**value)
