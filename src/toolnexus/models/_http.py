"""One request and its reply over httpx, on a connection of ours or through the host's client."""

import math
import ssl
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress

import attrs
import httpcore
import httpx
import trio

from .._util._callbacks import callers_loop, invoke
from .._values._errors import describe
from ._body import Body, Upload
from ._exchange import Post
from ._failure import Failure, refused
from ._pool import Pool, core_url
from ._wire._json import decode
from ._wire._reader import Reader

CONNECT_TIMEOUT = 10.0
ERROR_BODY_TIMEOUT = 10.0
_HEADERS = {"accept-encoding": "gzip", "user-agent": "toolnexus"}
_UNREACHED = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpcore.ProxyError)
_CUT = (httpx.NetworkError, httpx.RemoteProtocolError, httpcore.RemoteProtocolError, ConnectionError, ssl.SSLError)
_IN_TRANSIT = (httpx.TransportError, httpcore.ProtocolError)


class _Watch:
    """The timeout of one attempt.

    Only new content in a streamed answer extends it; other bytes, such as pings, do not.
    """

    def __init__(self, request: Post) -> None:
        self._request = request
        self._next_move = -math.inf
        self.scope = trio.move_on_after(request.timeout)
        self.failure: Callable[[], Failure] = lambda: request.timed_out("no complete reply in")  # if time runs out

    def progress(self) -> None:
        if self._request.stream and (now := trio.current_time()) >= self._next_move:
            self.failure = self._stalled
            self.scope.deadline = now + self._request.timeout
            self._next_move = now + self._request.timeout / 1000  # moving a deadline costs more than reading an event

    def refused(self, failure: Callable[[], Failure]) -> None:
        """Note an error status. That status decides the outcome, so its body gets only a short wait."""
        self.failure = failure
        if trio.lowlevel.in_trio_task():  # and not on an asyncio caller's loop
            self.scope.deadline = min(self.scope.deadline, trio.current_time() + ERROR_BODY_TIMEOUT)

    def _stalled(self) -> Failure:
        return self._request.timed_out("the stream stalled for")


@attrs.frozen
class PoolExchange:
    _pool: Pool
    # Parsing the address and the headers is slow, so it is done once.
    _blanks: dict[tuple[object, ...], httpx.Request] = attrs.field(factory=dict, init=False, repr=False)

    def streams(self) -> bool:
        return True

    async def send(self, request: Post, reader: Reader) -> None:
        await _timed(self._send, request, reader)

    async def _send(self, request: Post, reader: Reader, watch: _Watch) -> None:
        key = (request.endpoint.url, request.stream, request.timeout, *request.endpoint.headers.items())
        if (blank := self._blanks.get(key)) is None:
            if len(self._blanks) >= 64:  # an `api_key` function can give a new key each time
                self._blanks.clear()
            blank = self._blanks[key] = _outgoing(httpx.Request, attrs.evolve(request, body=b""))
            del blank.headers["content-length"]
        headers = [*blank.headers.raw, (b"Content-Length", b"%d" % len(request.body))]
        outgoing = httpcore.Request(
            b"POST", core_url(blank.url), headers=headers, content=request.body, extensions=blank.extensions
        )
        connection = await self._pool.take(blank.url)
        try:
            await _round_trip(connection.send(outgoing), request, reader, watch)
        except BaseException as error:
            # A refusal was read to its end like any reply, and its retry can use the connection.
            if isinstance(error, Failure) and error.status:
                self._pool.give_back(connection)
            else:
                await connection.aclose()
            raise
        self._pool.give_back(connection)

    async def fetch(self, request: httpx.Request, like: Post) -> httpx.Response:
        return await _fetched(self._fetch, request, like)

    async def _fetch(self, request: httpx.Request) -> httpx.Response:
        """On a connection of its own: such requests are far apart, and may serve the calls of several runtimes."""
        url, headers, extensions = core_url(request.url), request.headers.raw, request.extensions
        outgoing = httpcore.Request(
            request.method, url, headers=headers, content=request.content, extensions=extensions
        )
        async with aclosing(await Pool().take(request.url)) as connection:
            response = await connection.send(outgoing)
            await response.aread()
        return response


@attrs.frozen
class ClientExchange:
    """Through the host's client, which we never close. Under asyncio it is driven on the caller's loop."""

    _client: httpx.AsyncClient

    def streams(self) -> bool:
        return callers_loop.get() is None

    async def send(self, request: Post, reader: Reader) -> None:
        await _timed(lambda *args: invoke(self._send, *args), request, reader)

    async def _send(self, request: Post, reader: Reader, watch: _Watch) -> None:
        outgoing = _outgoing(self._client.build_request, request)
        outgoing.stream = Upload(request.body)
        # httpx would carry `x-api-key` along to whatever host a redirect names.
        await _round_trip(self._client.send(outgoing, stream=True, follow_redirects=False), request, reader, watch)

    async def fetch(self, request: httpx.Request, like: Post) -> httpx.Response:
        return await _fetched(lambda request: invoke(self._fetch, request), request, like)

    async def _fetch(self, request: httpx.Request) -> httpx.Response:
        outgoing = self._client.build_request(
            request.method, request.url, headers=request.headers, content=request.content, extensions=request.extensions
        )
        outgoing.stream = Upload(request.content)
        return await self._client.send(outgoing, follow_redirects=False)


async def _fetched(
    fetch: Callable[[httpx.Request], Awaitable[httpx.Response]], request: httpx.Request, like: Post
) -> httpx.Response:
    request.read()
    request.headers.update({name: text for name, text in _HEADERS.items() if name not in request.headers})
    request.extensions["timeout"] = _timeout(like)
    with trio.move_on_after(like.timeout):
        try:
            return await fetch(request)
        except Exception as error:
            raise _failure(error) from error
    raise like.timed_out("no complete reply in")


def _timeout(request: Post) -> dict[str, float | None]:
    return httpx.Timeout(None, connect=min(CONNECT_TIMEOUT, request.timeout)).as_dict()


def _outgoing(build: Callable[..., httpx.Request], request: Post) -> httpx.Request:
    accept = "text/event-stream, application/json" if request.stream else "application/json"
    headers = {**_HEADERS, "accept": accept, **request.endpoint.headers}
    return build(
        "POST", request.endpoint.url, headers=headers, content=request.body, extensions={"timeout": _timeout(request)}
    )


async def _timed(send: Callable[[Post, Reader, _Watch], Awaitable[None]], request: Post, reader: Reader) -> None:
    """Allow the timeout for a whole reply, or for each piece of a streamed one; turn every error into a `Failure`."""
    watch = _Watch(request)
    # Once the model has said why it stopped, a connection that breaks or hangs has cost nothing but the usage.
    with watch.scope:
        try:
            await send(request, reader, watch)
        except Failure:
            raise
        except Exception as error:
            if not (reader.finished and isinstance(error, _IN_TRANSIT)):
                raise _failure(error) from error
    if watch.scope.cancelled_caught and not (reader.finished or reader.ended):
        raise watch.failure()


def _failure(error: Exception) -> Failure:
    root: BaseException = error
    for _ in range(8):  # httpx says only that all attempts failed; why is at the end of the chain
        root = (
            root.exceptions[0] if isinstance(root, BaseExceptionGroup) else root.__cause__ or root.__context__ or root
        )
    cause = describe(root if isinstance(root, OSError) else error)
    if isinstance(root, ssl.SSLCertVerificationError):
        return Failure(f"cannot connect: {cause}; SSL_CERT_FILE names the certificates to trust", reason="unreachable")
    if isinstance(error, httpx.ConnectTimeout):
        return Failure("timed out while connecting; check `base_url` and the network", retry=True, reason="unreachable")
    if isinstance(error, _UNREACHED):
        return Failure(
            f"cannot connect: {cause}; check `base_url`, and that the server is up", retry=True, reason="unreachable"
        )
    if isinstance(error, httpx.TimeoutException):
        return Failure(f"timed out: {cause}", retry=True)
    if isinstance(error, _CUT):
        return Failure(f"the connection was cut before the reply was complete: {cause}", retry=True)
    return Failure(f"the request failed: {describe(error)}")


async def _round_trip(sending: Awaitable[httpx.Response], request: Post, reader: Reader, watch: _Watch) -> None:
    reader.received = 0  # a cancel or a timeout from here on leaves a request that the provider may bill
    try:
        response = await sending
    except Exception:
        reader.received = None
        raise
    body = Body(response, watch.progress)

    def refusal() -> Failure:
        return refused(response.status_code, response.headers, body.so_far.decode("utf-8-sig", "replace"))

    try:
        if not response.is_success:
            reader.received = None
            watch.refused(refusal)
            with suppress(*_IN_TRANSIT, Failure):  # the status says enough
                await body.read()
            raise refusal()
        try:
            await _read(body, response.headers.get("content-type", "").lower(), request.stream, reader)
        except Failure as failure:
            failure.status = failure.status or response.status_code
            raise
    finally:
        await body.aclose(patiently=reader.ended)


async def _read(body: Body, content_type: str, stream: bool, reader: Reader) -> None:
    if "event-stream" in content_type or (stream and "json" not in content_type):
        whole = await body.read_events(reader)
    else:
        whole = await body.read()
    if whole is not None:
        reader.whole(decode(whole))
