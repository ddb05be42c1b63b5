"""The interface between a model and its transport, and the simplest transport: a host's object with `post`."""

import json
import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import trio

from .._util._callbacks import invoke
from .._values._errors import ConfigError, describe
from .._values._model import MAX_REPLY_BYTES
from ._endpoint import Endpoint
from ._failure import Failure, refused, too_large
from ._llm import header_value
from ._wire._json import decode
from ._wire._reader import Reader

if TYPE_CHECKING:
    import httpx

DEFAULT_TIMEOUT = 600.0  # a reasoning model can think for minutes before its first byte


@attrs.frozen(repr=False)
class Post:
    endpoint: Endpoint
    body: bytes
    stream: bool
    bearer: bool = True  # the key from an `api_key` function goes in `Authorization`, and not in `x-api-key`

    def with_key(self, key: str) -> "Post":
        """For one attempt, with what an `api_key` function gave, if there is one."""
        return attrs.evolve(self, endpoint=self.endpoint.with_key(key, self.bearer)) if key else self

    @property
    def timeout(self) -> float:
        """In seconds."""
        ms = self.endpoint.llm.timeout_ms
        return DEFAULT_TIMEOUT if ms is None else ms / 1000

    def timed_out(self, what: str) -> Failure:
        return Failure(f"timed out: {what} {self.timeout:g} s, the limit that `timeout_ms` sets", retry=True)


async def fresh_key(post: Post) -> str:
    """Ask the `api_key` function, if there is one. A sync one runs in a thread, since it may go to the network."""
    if not callable(get_key := post.endpoint.llm.api_key):
        return ""
    with trio.move_on_after(post.timeout) as scope:
        try:
            key = await invoke(get_key, blocking=True)
        except Exception as error:
            raise Failure(f"the `api_key` function failed: {describe(error)}", reason="api_key") from error
    if scope.cancelled_caught:
        raise post.timed_out("the `api_key` function gave no key in")
    return header_value("the key that the `api_key` function returned", key)


class Exchange(Protocol):
    def streams(self) -> bool:
        """Whether the current task may ask for a stream."""

    async def send(self, request: Post, reader: Reader) -> None:
        """Feed the reply to `reader`, or raise `Failure`. Leave `reader.received` as `None` if nothing was billed."""

    async def fetch(self, request: "httpx.Request", like: Post) -> "httpx.Response":
        """Make any other request to the provider, with the timeout of `like`, and read its whole response."""


@attrs.frozen
class PostExchange:
    """A host's object whose `post(url, headers, payload, timeout)` returns the decoded body."""

    _transport: Any

    def streams(self) -> bool:
        return False

    async def send(self, request: Post, reader: Reader) -> None:
        endpoint = request.endpoint
        headers = {_usual(name): value for name, value in endpoint.headers.items()}
        arguments = endpoint.url, headers, json.loads(request.body), request.timeout
        reader.received = 0
        # The transport is told the timeout and keeps it. It is only held to one that the user set.
        with trio.move_on_after(request.timeout if endpoint.llm.timeout_ms else math.inf) as scope:
            try:
                body = await invoke(self._transport.post, *arguments, blocking=True)
            except Exception as error:
                reader.received = None
                raise _failure(error) from error
        if scope.cancelled_caught:
            raise request.timed_out("the transport gave no reply in")
        if not isinstance(body, str | bytes):
            try:
                # A copy: readers take a reply apart, and a script may give this one again.
                body = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
            except (TypeError, ValueError, RecursionError) as error:
                raise Failure(f"the transport must return the decoded JSON body: {error}") from None
        if len(body if isinstance(body, bytes) else body.encode(errors="replace")) > MAX_REPLY_BYTES:
            raise too_large()
        reader.whole(decode(body))

    async def fetch(self, request: "httpx.Request", like: Post) -> "httpx.Response":
        raise ConfigError("a batch needs more than `post`: give an httpx.AsyncClient as the transport, or none")


def _usual(name: str) -> str:
    """A header's name as the vendors spell it, since a plain dict minds the case."""
    return name.title() if name in ("authorization", "content-type") else name


def _failure(error: Exception) -> Failure:
    """Read the status off the errors of urllib, requests, httpx, aiohttp and ourselves."""
    holder = error if getattr(error, "response", None) is None else error.response  # type: ignore[attr-defined]
    status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
    if isinstance(status, int) and status >= 400:
        headers = getattr(holder, "headers", None)
        pairs = headers.items() if headers is not None and hasattr(headers, "items") else ()
        lowered: Mapping[str, str] = {str(name).lower(): str(value) for name, value in pairs}
        unread = not getattr(holder, "is_stream_consumed", True)
        return refused(status, lowered, (not unread and getattr(holder, "text", None)) or describe(error))
    httpx = sys.modules.get("httpx")
    network = isinstance(error, OSError) or bool(httpx and isinstance(error, httpx.TransportError))
    return Failure(f"the transport failed: {describe(error)}", retry=network)
