"""Decides where a model's requests go, and with which key, from its `LLM` and the environment."""

import base64
import os
import re
import traceback
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import attrs

from .._values._errors import ProviderError
from ._failure import Failure
from ._llm import LLM, ApiKey, Style, check_url, header_value, shown_url
from ._price import Rates


class _Vendor(NamedTuple):
    key_variable: str
    url_variable: str
    url: str
    models: re.Pattern[str]

    def base_url(self) -> str:
        return check_url(self.url_variable, _env(self.url_variable) or self.url)

    def owns(self, base_url: str) -> bool:
        """Whether this vendor's key from the environment may go there."""
        parts, own = urlsplit(base_url), urlsplit(self.url)
        at_home = (parts.scheme, parts.hostname, parts.port or 443) == ("https", own.hostname, 443)
        return at_home or _root(base_url) == _root(_env(self.url_variable))

    def evidence(self) -> int:
        return 2 * bool(_env(self.url_variable)) + bool(_env(self.key_variable))


_OPENAI = _Vendor("OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com/v1", re.compile(r"gpt-|o\d|chatgpt"))
_ANTHROPIC = _Vendor("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "https://api.anthropic.com", re.compile("claude"))
_ANTHROPIC_KEY = "sk-ant-"
_OPENAI_KEYS = "sk-proj-", "sk-svcacct-"
PATHS = {"openai": "/chat/completions", "openai-responses": "/responses", "anthropic": "/v1/messages"}
_PUBLIC_HEADER = re.compile(r"anthropic-|content-type|accept|user-agent|http-referer|x-title")
_MAX_SHOWN = 2000
_LEAST_SECRET = 6  # characters. A shorter one is a placeholder, and hiding it would garble the message.


@attrs.frozen(repr=False)
class Endpoint:
    """One model at one address, with every blank of its `LLM` filled in."""

    llm: LLM
    model: str
    style: Style
    url: str
    shown: str  # the address less its secrets
    headers: dict[str, str]
    secrets: tuple[str, ...]
    price: Rates | None  # the `LLM`'s own

    def explain(self, failure: Failure, model: str) -> ProviderError:
        """The error for the user: what happened, where, and what to do; one printable line, and never a key."""
        if len(failure.key) >= _LEAST_SECRET and failure.key not in self.secrets:
            return attrs.evolve(self, secrets=(failure.key, *self.secrets)).explain(failure, model)
        text = " ".join(self._redacted(str(failure)).split())
        text = "".join(c if c.isprintable() else "\ufffd" for c in text[:_MAX_SHOWN]) + "…" * (len(text) > _MAX_SHOWN)
        advice = failure.advice(key=self._key_advice(), model=model, address=self._address_advice())
        where = self._redacted(f"{model} at {self.shown}")
        error = ProviderError(f"{text} ({where}). {advice}".strip(), status=failure.status, reason=failure.diagnosis)
        if failure.__cause__ is not None:
            chain = "".join(traceback.format_exception(failure.__cause__, limit=0))
            error.__cause__ = failure.__cause__ if self._redacted(chain) == chain else None
        return error

    def with_key(self, key: str, bearer: bool) -> "Endpoint":
        return attrs.evolve(self, headers=_key_header(key, bearer) | self.headers)

    def as_responses(self) -> "Endpoint":
        """The Responses API beside this endpoint for chat completions."""
        parts = urlsplit(self.url)
        url = parts._replace(path=parts.path.removesuffix(PATHS["openai"]) + PATHS["openai-responses"]).geturl()
        return attrs.evolve(self, style="openai-responses", url=url, shown=shown_url(url))

    def _redacted(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "[redacted]")
        return text

    def _key_advice(self) -> str:
        variable = (_ANTHROPIC if self.style == "anthropic" else _OPENAI).key_variable
        if self.llm.api_key:
            return "Check the API key in `api_key`, and that it is for this provider."
        if "authorization" in self.headers or "x-api-key" in self.headers:
            return f"Check the API key in {variable} or `headers`, or pass `api_key`."
        return f"No API key was sent: pass `api_key`, or set {variable}, which goes to that vendor's address only."

    def _address_advice(self) -> str:
        if self.style != "anthropic" and not re.search(r"/v\d", urlsplit(self.url).path):
            return "Check `base_url`: for most servers it ends in /v1."
        return f"Check `base_url` and the model's name, and that this server speaks the style {self.style!r}."


def endpoints(llm: LLM, model: str) -> list[Endpoint]:
    """The model's own endpoint, then its fallbacks in order. Raises `ConfigError` for a bad variable."""
    style = llm.style or _style(llm, llm.model or model)
    found = [_endpoint(llm, model, style)]
    for other in llm.fallback:
        found += endpoints(_placed(other, found[0]), other.model or model)
    return found


def _placed(fallback: LLM, first: Endpoint) -> LLM:
    """A fallback that names no place is at the first model's, unless it has its own key for another vendor."""
    if fallback.base_url is not None or fallback.style is not None:
        return fallback
    llm = first.llm
    key, headers = llm.api_key, llm.headers
    if fallback.api_key is not None:
        vendor = _ANTHROPIC if first.style == "anthropic" else None
        if _named(fallback.api_key, fallback.model) not in (None, _named(key, first.model) or vendor):
            return fallback
        key = fallback.api_key
        headers = {name: text for name, text in headers.items() if name.lower() not in ("authorization", "x-api-key")}
    style = first.style if llm.style or llm.base_url or key or headers else None
    return attrs.evolve(
        fallback, base_url=llm.base_url, style=style, api_key=key, headers={**headers, **fallback.headers}
    )


def _named(key: ApiKey | None, model: str | None) -> _Vendor | None:
    """The vendor that a key or a model's name plainly belongs to."""
    if isinstance(key, str) and key.startswith(_ANTHROPIC_KEY):
        return _ANTHROPIC
    return next((vendor for vendor in (_OPENAI, _ANTHROPIC) if vendor.models.match(model or "")), None)


def _env(name: str) -> str:
    return os.environ.get(name, "").strip()


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _style(llm: LLM, model: str) -> Style:
    if llm.base_url:
        path = _root(urlsplit(llm.base_url).path)
        if path.endswith("/responses"):
            return "openai-responses"
        owned = _ANTHROPIC.owns(llm.base_url) and not _OPENAI.owns(llm.base_url)
        anthropic = path.endswith(("/anthropic", "/messages")) or (owned and not path.endswith("/completions"))
    elif isinstance(llm.api_key, str) and llm.api_key.startswith(_ANTHROPIC_KEY):
        anthropic = True
    elif _is_openais_key(llm.api_key):
        anthropic = False
    elif _ANTHROPIC.models.match(model):
        anthropic = bool(_ANTHROPIC.evidence() or not _env(_OPENAI.url_variable))
    elif _OPENAI.models.match(model) or llm.api_key:
        anthropic = bool(_env(_ANTHROPIC.url_variable) and not _OPENAI.evidence() and not llm.api_key)
    else:
        anthropic = _ANTHROPIC.evidence() > _OPENAI.evidence()
    return "anthropic" if anthropic else "openai"


def _is_openais_key(key: ApiKey | None) -> bool:
    """A key that is in both vendors' variables is a gateway's."""
    if not (isinstance(key, str) and key) or key == _env(_ANTHROPIC.key_variable):
        return False
    return key.startswith(_OPENAI_KEYS) or key == _env(_OPENAI.key_variable)


def _key_header(key: str, bearer: bool) -> dict[str, str]:
    if not key:
        return {}
    return {"authorization": f"Bearer {key}"} if bearer else {"x-api-key": key}


def _endpoint(llm: LLM, model: str, style: Style) -> Endpoint:
    vendors = (_ANTHROPIC, _OPENAI) if style == "anthropic" else (_OPENAI, _ANTHROPIC)
    base_url = llm.base_url or vendors[0].base_url()
    key = "" if callable(llm.api_key) else llm.api_key
    if key is None:
        keys = (header_value(v.key_variable, _env(v.key_variable)) for v in vendors if v.owns(base_url))
        key = next(filter(None, keys), "")

    parts = urlsplit(base_url)
    path = parts.path.rstrip("/").removesuffix(PATHS[style])
    path = (_root(path) if style == "anthropic" else path) + PATHS[style]
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, fragment="").geturl()

    headers = {"content-type": "application/json"}
    if style == "anthropic":
        headers["anthropic-version"] = "2023-06-01"
    headers |= _key_header(key, style != "anthropic")
    password = unquote(parts.password or "")
    if parts.username or password:
        login = f"{unquote(parts.username or '')}:{password}"
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    headers |= {name.lower(): value for name, value in llm.headers.items()}

    secrets = {key, password, *(value for name, value in parse_qsl(parts.query) if name != "api-version")}
    secrets |= {value.rpartition(" ")[2] for name, value in headers.items() if not _PUBLIC_HEADER.match(name)}
    # Longest first: one may hold another.
    hidden = sorted((secret for secret in secrets if len(secret) >= _LEAST_SECRET), key=len, reverse=True)
    return Endpoint(llm, model, style, url, shown_url(url), headers, tuple(hidden), Rates.of(llm.price))
