"""One REST endpoint as a tool."""

import re
import string
import urllib.parse
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs

from .._util._callbacks import invoke, on_trio
from .._values._errors import ConfigError, InvalidArguments, describe, refuse_unknown
from .._values._json import to_json
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ._secrets import VARIABLE, Secrets
from ._tool import Tool, raised

_SLOT = rf"{VARIABLE}|\{{(?P<argument>[\w-]+)\}}"
_FIXED_ORIGIN = rf"(?i)(https?://|(?=\$))({VARIABLE}|[^/?#{{}}])+([/?].*)?"
_WITH_BODY = ("POST", "PUT", "PATCH")


def http_tool(
    *,
    name: str,
    description: str,
    url: str,
    method: str = "GET",
    input_schema: dict[str, Any] | None = None,
    headers: Mapping[str, str] | Callable[[ToolContext], Any] | None = None,
    query: Collection[str] = (),
    approval: bool = False,
    idempotent: bool = False,
    timeout_ms: float | None = 30_000,
) -> Tool:
    """Make a tool that sends one HTTP request for each call. It does not follow redirects.

    In `url` and `headers`, `{name}` is an argument, escaped for its place, and `${NAME}` is an environment variable,
    read at each call. Other arguments go in the JSON body of a POST, PUT or PATCH, unless `query` names them, and
    otherwise in the query. Without `input_schema`, the arguments are those that `url`, `headers` and `query` name.

    `headers` may be a function, sync or async, that makes them from the call's `ToolContext`. Its values are sent as
    they are, with nothing filled in.
    """
    refuse_unknown("HTTP method", [method.upper()], ("GET", "HEAD", "DELETE", *_WITH_BODY))
    if not (isinstance(url, str) and re.fullmatch(_FIXED_ORIGIN, url)):
        raise ConfigError(f"tool {name!r}: url must start with http:// or https:// and a host that no argument is in")
    if "#" in url:
        raise ConfigError(f"tool {name!r}: what follows a # in url is never sent; remove it, or write %23")
    if isinstance(query, str | Mapping):
        raise ConfigError(f"tool {name!r}: query is a list of argument names; fixed values belong in url")
    fixed = {} if headers is None or callable(headers) else _checked_headers(name, headers)
    endpoint = _Endpoint(name, method.upper(), url, fixed, headers if callable(headers) else None, tuple(query))
    slots = endpoint.slots()
    if input_schema is None:
        properties = {key: {"type": ["string", "number"]} for key in (*slots, *query)}
        input_schema = {"type": "object", "properties": properties, "required": slots, "additionalProperties": False}
    options: dict[str, Any] = {"approval": approval, "idempotent": idempotent, "timeout_ms": timeout_ms}
    tool = Tool(name, description, input_schema, "http", endpoint.call, **options)
    if "properties" in input_schema:
        refuse_unknown(f"argument of tool {name!r},", [*slots, *query], input_schema["properties"])
    return tool


def _checked_headers(tool: str, headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise ConfigError(f"tool {tool!r}: headers must be a dict, not {type(headers).__name__}")
    if not all(isinstance(text, str) for header in headers.items() for text in header):
        raise ConfigError(f"tool {tool!r}: the names and values of headers must be strings")
    return dict(headers)


@attrs.frozen(repr=False)
class _Endpoint:
    name: str
    method: str
    url: str
    headers: dict[str, str]
    headers_for: Callable[[ToolContext], Any] | None
    query: tuple[str, ...]

    def slots(self) -> list[str]:
        matches = (match for text in (self.url, *self.headers.values()) for match in re.finditer(_SLOT, text))
        return list(dict.fromkeys(match["argument"] for match in matches if match["argument"]))

    @on_trio
    async def call(self, args: dict[str, Any], ctx: ToolContext) -> ToolResult:
        from ._web import CUT_NOTE, exchange

        secrets = Secrets()
        try:
            made = await invoke(self.headers_for, ctx, blocking=True) if self.headers_for else {}
            own = {name: secrets.header(name, value) for name, value in _checked_headers(self.name, made).items()}
            response, text, cut = await exchange(self._request(args, secrets, own), proxies=True)
        except Exception as error:  # not logged: it may quote a header
            return raised(error, secrets.hide(f"the request failed: {describe(error)}"))
        if not response.is_success:
            text = f"HTTP {response.status_code} {response.reason_phrase}\n{text}"
        output = secrets.hide(text) + (CUT_NOTE if cut else "")
        return ToolResult(output, not response.is_success, {"status": response.status_code})

    def _request(self, args: dict[str, Any], secrets: Secrets, headers: dict[str, str]) -> Any:
        import httpx

        def fill(template: str, escape: Callable[[str], str]) -> str:
            def value(match: re.Match[str]) -> str:
                if not match["argument"]:
                    return secrets.expand(match[0])
                if args.get(match["argument"]) is None:
                    raise InvalidArguments(f"missing required argument {match['argument']!r}")
                return escape(_text(args[match["argument"]]))

            return re.sub(_SLOT, value, template)

        for name, template in self.headers.items():
            secrets.header(name, fill(template, lambda _: ""))  # the model's own words are no secret
            headers[name] = fill(template, _for_header).strip()
        path, _, fixed = self.url.partition("?")
        path, fixed = fill(path, _for_path), fill(fixed, _for_query)
        slots = self.slots()
        rest = {key: value for key, value in args.items() if key not in slots}
        body = {key: value for key, value in rest.items() if key not in self.query and self.method in _WITH_BODY}
        pairs = [fixed] if fixed else []
        for key, value in rest.items():
            if key not in body and value is not None:
                if key in urllib.parse.parse_qs(fixed, keep_blank_values=True):
                    raise InvalidArguments(f"{key!r} is fixed, and cannot be an argument")
                values = value if isinstance(value, list) else [value]
                pairs += [f"{_for_query(key)}={_for_query(_text(item))}" for item in values]
        url = f"{path}?{'&'.join(pairs)}" if pairs else path
        return httpx.Request(self.method, url, headers=headers, json=body if self.method in _WITH_BODY else None)


def _text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)


def _for_query(text: str) -> str:
    return urllib.parse.quote(text, safe="")


def _for_path(text: str) -> str:
    if text in ("", ".", ".."):  # escaped or not, these would lead to another endpoint
        raise InvalidArguments(f"{text!r} cannot be part of the path")
    return _for_query(text)


def _for_header(text: str) -> str:
    return urllib.parse.quote(text, safe=string.punctuation + " ")
