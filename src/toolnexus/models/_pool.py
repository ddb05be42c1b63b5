"""Connections of our own, kept for the next request.

httpcore's pool looks at every connection for every request, which is quadratic under fan-out. So each connection
has a transport to itself, and the idle ones lie in a stack.
"""

import functools
import os
import ssl
import time
import urllib.request
from collections import deque
from typing import Any

import attrs
import httpx
import trio

IDLE_SECONDS = 30.0
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_SECONDS)


@attrs.define
class Connection:
    origin: tuple[str, bytes]
    transport: httpx.AsyncHTTPTransport
    idle_since: float = 0.0
    _socket: Any = None

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        """Note the socket as it opens: httpcore forgets one whose TLS handshake is cancelled."""
        if event.endswith("connect_tcp.complete"):
            self._socket = info["return_value"]
        elif event.endswith("send_request_headers.started"):  # connected, and each further event would cost time
            info["request"].extensions.pop("trace", None)

    def rest(self) -> None:
        """After a whole exchange, when httpcore knows the socket."""
        self.idle_since, self._socket = time.monotonic(), None

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self.transport.aclose()
            if self._socket is not None:
                await self._socket.aclose()


class Pool:
    def __init__(self) -> None:
        self._idle: dict[tuple[str, bytes], deque[Connection]] = {}
        self._proxies: dict[tuple[str, bytes], httpx.Proxy | None] = {}

    @property
    def opened(self) -> bool:
        return any(self._idle.values())

    async def take(self, url: httpx.URL) -> Connection:
        """The connection used last, or a new one. The caller gives it back or closes it."""
        for idle in list(self._idle.values()):
            while idle and time.monotonic() - idle[0].idle_since > IDLE_SECONDS:
                await idle.popleft().aclose()
        origin = (url.scheme, url.netloc)
        if self._idle.get(origin):
            return self._idle[origin].pop()
        if origin not in self._proxies:
            self._proxies[origin] = _proxy(url)
        verify = _tls() if url.scheme == "https" else _no_tls()
        return Connection(origin, httpx.AsyncHTTPTransport(verify=verify, limits=_ONE, proxy=self._proxies[origin]))

    def give_back(self, connection: Connection) -> None:
        connection.rest()
        self._idle.setdefault(connection.origin, deque()).append(connection)

    async def aclose(self) -> None:
        stacks, self._idle = self._idle, {}
        for idle in stacks.values():
            for connection in idle:
                await connection.aclose()


def _proxy(url: httpx.URL) -> httpx.Proxy | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (url.netloc.decode(), url.host))):
        return None
    return httpx.Proxy(
        proxy if "://" in proxy else f"http://{proxy}", ssl_context=_tls() if proxy.startswith("https://") else None
    )


def _tls() -> ssl.SSLContext:
    return _load_certificates(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=4)
def _load_certificates(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Slow, so done once for each setting of the two variables, which httpx reads."""
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise OSError(
            f"cannot load the certificates in {file or folder} (SSL_CERT_FILE, SSL_CERT_DIR): {error}"
        ) from None


@functools.cache
def _no_tls() -> ssl.SSLContext:
    """httpx wants a context even for plain HTTP. This one trusts nobody, and costs nothing to make."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
