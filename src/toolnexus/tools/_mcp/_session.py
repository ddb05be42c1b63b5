"""One session with an MCP server: the life of one process, or of one session over HTTP."""

import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import mcp
import trio
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from ..._util._tasks import ki_protected
from ..._values._errors import describe
from ._config import Server
from ._http import open_http
from ._listing import Listing
from ._results import repair_result
from ._stdio import StdioTransport

_SHUTDOWN_SECONDS = 3


@ki_protected
class Session:
    """One session, whose task is `run`. That task ignores cancellation, so that cancelled calls can tell the server.

    The session ends by `stop`, or by itself with a `failure` that completes the sentence "MCP server 'name' ...".
    """

    def __init__(self, server: Server, startup_ms: float) -> None:
        self.settled = trio.Event()  # its tools are known, or it has ended
        self.ended = trio.Event()
        self.failure = ""
        self.expired = False
        self.listing = Listing(server)
        self._server = server
        self._startup_ms = startup_ms
        self._scope = trio.CancelScope()
        self._stdio: StdioTransport | None = None
        self._client: mcp.Client | None = None
        self._stopping = False
        self._handshake_refused = False
        self._calls = 0

    @property
    def started(self) -> bool:
        return self._client is not None

    @property
    def usable(self) -> bool:
        over = self.expired or self._scope.cancel_called or self.ended.is_set()
        return self.started and not over and not (self._stdio and self._stdio.exited)

    def stop(self) -> None:
        self._stopping = True
        self._scope.cancel()

    async def run(self, on_end: Callable[["Session"], None]) -> None:
        # Servers of the 2026 protocol are found by a `server/discover` request, but some older stdio servers exit or
        # hang on any first request but `initialize`. So a process gets `initialize`, and only one that answers it
        # with an error is started again for the newer way.
        deadline = trio.current_time() + self._startup_ms / 1000
        cause = await self._attempt("auto" if self._server.url else "legacy", deadline)
        if self._stdio and self._handshake_refused and not self._stopping:
            self._scope = trio.CancelScope()
            cause = await self._attempt("auto", deadline)
        if not self._stopping:
            self.failure = f"{'has died' if self.started else 'failed to start'}{cause or ': it closed its output'}"
        self.settled.set()
        self.ended.set()
        on_end(self)

    async def call(self, tool: str, args: dict[str, Any]) -> types.CallToolResult:
        """Call a tool. Raises the `mcp` package's errors. An expired session stops when its last call has returned."""
        assert self._client is not None
        self._calls += 1
        try:
            return await self._client.call_tool(tool, args)
        except SessionNotFoundError:
            self.expired = True
            raise
        finally:
            self._calls -= 1
            if self.expired and not self._calls:
                self.stop()

    async def _attempt(self, mode: Literal["auto", "legacy"], deadline: float) -> str:
        """Connect, and return the cause once the connection is over."""
        cause = ""
        stdio = self._stdio = None if self._server.url else StdioTransport(self._server, self._scope.cancel)
        try:
            with trio.CancelScope(shield=True) as whole:
                async with stdio.open() if stdio else open_http(self._server) as streams:
                    with self._scope:
                        cause = await self._serve(streams, mode, deadline)
                    whole.relative_deadline = _SHUTDOWN_SECONDS
        except Exception as error:
            cause = f": {describe(error)}"
        return cause + (stdio.exit_report() if stdio else "")

    async def _serve(self, streams: Any, mode: Literal["auto", "legacy"], deadline: float) -> str:
        """Return only if the server cannot be used, and say why."""
        transport = contextlib.nullcontext(streams)
        client = mcp.Client(transport, mode=mode, cache=None, validate_tool_results=False, middleware=[self._intercept])
        try:
            with trio.move_on_at(deadline) as starting:
                async with client:
                    await self.listing.read(client)
                    self._client = client
                    starting.deadline = math.inf
                    self.settled.set()
                    await trio.sleep_forever()
        except Exception as error:  # caught inside the transport, which then lets a process finish its stderr
            return f": {describe(error)}"
        return f": timed out after {self._startup_ms:g} ms"

    async def _intercept(self, message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Sees each response before the `mcp` package validates it."""
        try:
            result = await call_next(message)
        except MCPError as error:
            if message.method == "initialize" and not isinstance(error, ConnectionClosedError):
                self._handshake_refused = True
            raise
        if message.method == "tools/list":
            return self.listing.take_page(result)
        return repair_result(result, message.context.protocol_version) if message.method == "tools/call" else result
