"""Request and reply bodies for httpx, with a cap on their size, and with no async generator left open.

httpx and httpx-sse read through chains of async generators, and closing the outermost leaves the others to the
garbage collector. So no chain is abandoned here: each is made to end from its innermost link.
"""

import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress

import httpx
import trio
from httpx_sse import EventSource

from .._values._model import MAX_REPLY_BYTES
from ._failure import Failure, too_large
from ._wire._json import NotJson
from ._wire._reader import Reader

_GRACE_SECONDS = 0.25  # for the end of the HTTP message to follow the end marker, which saves the connection
_MAX_LEFTOVER_BYTES = 1024 * 1024


class Upload(httpx.ByteStream):
    """A request's body. httpx's own is a generator, which a cancel in mid-write would leave open."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._data = data

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _Once(self._data)


class _Once(AsyncIterator[bytes]):
    def __init__(self, data: bytes) -> None:
        self._left = [data]

    async def __anext__(self) -> bytes:
        if not self._left:
            raise StopAsyncIteration
        return self._left.pop()


class Body(AsyncIterator[bytes]):
    """A reply's body, decompressed. Read it once, then close it. `progress` is called as a streamed answer grows."""

    def __init__(self, response: httpx.Response, progress: Callable[[], None]) -> None:
        self._response, self._progress = response, progress
        read = response.is_stream_consumed  # by a mock, or by one of the host's hooks
        self._raw: AsyncIterator[bytes] = _Once(response.content) if read else aiter(response.stream)  # type: ignore[arg-type]
        packed = not read and response.headers.get("content-encoding", "identity").lower() != "identity"
        # Not httpx's decoder, which cannot stop at a size. 47 takes gzip and zlib.
        self._inflate = zlib.decompressobj(47) if packed else None
        self._room = MAX_REPLY_BYTES
        self._kept: list[bytes] | None = []  # all that came, until it proves to be a stream
        self._over = False
        self._drained = False  # the chain below has come to its own end

    async def __anext__(self) -> bytes:
        if self._over:
            raise StopAsyncIteration
        data = await anext(self._raw, None)
        if data is None:
            self._over = self._drained = True
            return b"\n\n"  # ends a last event that the server did not
        size = len(data)
        if self._inflate is not None:
            try:
                data = self._inflate.decompress(data, self._room + 1)
            except zlib.error as error:
                raise Failure(f"the reply's content-encoding is not the gzip that was asked for: {error}") from None
        self._room -= max(size, len(data))
        if self._room < 0:
            raise too_large()
        if self._kept is not None:
            self._kept.append(data)
        return data

    async def read(self) -> bytes:
        length = self._response.headers.get("content-length", "")
        if length.isdecimal() and float(length) > MAX_REPLY_BYTES:
            raise too_large()
        async for _ in self:
            pass
        return self.so_far

    @property
    def so_far(self) -> bytes:
        """What has come of a body that is no stream."""
        return b"".join(self._kept or ())

    async def read_events(self, reader: Reader) -> bytes | None:
        """Feed events to `reader` up to the end marker. Return the body if it is JSON or HTML after all."""
        source = httpx.Response(200, headers={"content-type": "text/event-stream"}, stream=_Lent(self))
        source.encoding = "utf-8-sig"
        events = EventSource(source).aiter_sse()
        try:
            async for event in events:
                self._kept, before = None, reader.progress
                try:
                    reader.event(event.event, event.data)
                except NotJson:
                    if not self._over:
                        raise
                    break  # half an event: the stream was cut, which the reader will say
                if reader.progress != before:
                    self._progress()
                if reader.ended:
                    break
        finally:
            self._over = True
            async for _ in events:
                pass
        whole = self.so_far.strip()
        return whole if whole.startswith((b"{", b"[", b"<")) else None

    async def aclose(self, *, patiently: bool) -> None:
        """End the chain below: by its own end if that comes at once, or else by a cancel in its innermost read."""
        try:
            if not self._drained and trio.lowlevel.in_trio_task():  # asyncio closes abandoned generators by itself
                with trio.CancelScope() as scope, suppress(Exception):
                    if patiently:
                        scope.relative_deadline = _GRACE_SECONDS
                    else:
                        scope.cancel()
                    leftover = 0
                    async for data in self._raw:
                        if (leftover := leftover + len(data) + 1) > _MAX_LEFTOVER_BYTES:
                            if scope.cancel_called:
                                break  # a stream with no checkpoints
                            scope.cancel()
                            leftover = 0
            if isinstance(self._raw, AsyncGenerator):
                await self._raw.aclose()
        finally:
            await self._response.aclose()


class _Lent(httpx.AsyncByteStream):
    """A body for httpx-sse to read, but not to close."""

    def __init__(self, body: Body) -> None:
        self._body = body

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._body
