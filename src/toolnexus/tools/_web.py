"""One HTTP exchange with a bounded body, for the tools that speak HTTP."""

import functools
import ssl
import zlib

import httpx
import trio

from .._values._errors import ToolnexusError

MAX_BODY_BYTES = 1_000_000
CUT_NOTE = f"\n[cut: the body is over {MAX_BODY_BYTES:,} bytes]"


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def exchange(request: httpx.Request, *, proxies: bool) -> tuple[httpx.Response, str, bool]:
    """Return the response, its text, and whether the text was truncated. Follows no redirect; closes the connection."""
    request.headers.setdefault("User-Agent", "toolnexus")
    request.headers["Accept-Encoding"] = "gzip"
    try:
        response, body = await _send(request, proxies)
    except httpx.NetworkError as error:
        raise type(error)(_first_words(error)) from error
    cut = len(body) > MAX_BODY_BYTES
    # Unpacked here, because httpx puts no bound on what a small body may grow to.
    match response.headers.get("Content-Encoding", "identity").lower():
        case "gzip" | "deflate":
            body = bytearray(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, MAX_BODY_BYTES + 1))
        case "identity" | "":
            pass
        case other:
            raise ToolnexusError(f"the response has the Content-Encoding {other!r}, which was not asked for")
    text = body[:MAX_BODY_BYTES].decode(response.encoding or "utf-8", "replace")
    if "\0" in text:
        return response, f"[binary content of type {response.headers.get('Content-Type', 'unknown')}]", False
    return response, text, cut or len(body) > MAX_BODY_BYTES


async def _send(request: httpx.Request, proxies: bool) -> tuple[httpx.Response, bytearray]:
    """Stops reading once the body is over the limit."""
    body = bytearray()
    async with httpx.AsyncClient(verify=_ssl_context(), trust_env=proxies, timeout=None) as client:
        response = await client.send(request, stream=True)
        with trio.CancelScope() as reading:
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    reading.cancel()  # a break would leave httpx's nested generators to the garbage collector
    return response, body


def _first_words(error: BaseException) -> str:
    """The first message in the chain of causes. Under trio, httpx has none of its own for a refused certificate."""
    while not str(error) and (cause := error.__cause__ or error.__context__):
        error = cause
    return str(error)
