"""One MCP server for as long as a toolkit is open, and its tools.

When a session has ended or expired, the next call opens another. A call is sent again only if the server refused it
for an unknown session, and so cannot have run it.
"""

import contextvars
import hashlib
import math
import re
from collections.abc import Callable
from typing import Any

import attrs
import trio
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from ..._util._callbacks import logger, on_trio
from ..._util._tasks import ki_protected
from ..._values._errors import ToolnexusError, describe
from ..._values._results import ToolResult
from ..._values._tool_context import ToolContext
from .._arguments import SchemaArguments
from .._tool import Tool, raised
from ._config import Server
from ._listing import ListedTool
from ._results import as_result
from ._session import Session

# The pause before the next start, by the number of sessions that have failed since a call was last answered.
_BACKOFF_SECONDS = (0, 0.5, 1, 2, 4, 8, 16, 30)
_MAX_WAIT_SECONDS = 1  # a call waits out a pause this short; otherwise it fails at once
_MIN_HIDDEN_CHARS = 16  # of a credential in a result. A shorter one, such as "postgres", may be a word of the result
_CLOSED = "is closed, as its toolkit is"


class McpTool(Tool):
    """A server's tool. `annotations` has the server's hints about it, such as `readOnlyHint`."""

    def __init__(self, name: str, listed: ListedTool, call: Callable[..., Any]) -> None:
        is_destructive = listed.annotations.get("destructiveHint") not in (None, False)
        super().__init__(name, listed.description, listed.schema, "mcp", call, approval=is_destructive)
        self.annotations = listed.annotations
        # The schema may have patterns that only JavaScript reads.
        self._arguments = SchemaArguments(listed.schema, checked_later=True)


@ki_protected
class Connection:
    """One server's sessions. The first starts at once. Each is a task of `nursery`, and only `stop` ends them all."""

    def __init__(self, server: Server, problems: dict[str, str], nursery: trio.Nursery, startup_ms: float) -> None:
        self._server = server
        self._problems = problems
        self._nursery = nursery
        self._startup_ms = startup_ms
        self._context = contextvars.copy_context()  # so that a session does not keep that of the call that opened it
        self._running: set[Session] = set()  # the current session, and expired ones that still have calls
        self._closed = False
        self._failures = 0
        self._next_start = -math.inf
        self._session = self._open_session()

    def stop(self) -> None:
        self._closed = True
        for session in self._running:
            session.stop()

    async def wait_stopped(self) -> None:
        for session in list(self._running):
            await session.ended.wait()

    async def tools(self, taken: set[str]) -> list[Tool]:
        """Wait for the server to start, and return its tools.

        They get names not in `taken`, which are added to `taken`.
        """
        await self._session.settled.wait()
        name, listing = self._server.name, self._session.listing
        for tool, reason in listing.left_out.items():
            self._problems[f"{name}/{tool}"] = self._report(f"has a tool that is left out, {tool!r}: {reason}")
        return [self._tool(_free_name(name, listed.name, taken), listed) for listed in listing.tools.values()]

    def _tool(self, name: str, listed: ListedTool) -> Tool:
        @on_trio
        async def call(args: dict[str, Any], ctx: ToolContext) -> ToolResult:
            try:
                return await self._call(listed.name, args)
            except ToolnexusError as error:
                return raised(error, self._report(str(error)))
            except Exception as error:
                return raised(error, self._report(f"failed: {describe(error)}"))

        return McpTool(name, listed, call)

    async def _call(self, tool: str, args: dict[str, Any]) -> ToolResult:
        try:
            return await self._send(tool, args)
        except SessionNotFoundError:
            return await self._send(tool, args)

    async def _send(self, tool: str, args: dict[str, Any]) -> ToolResult:
        session = await self._usable_session()
        if tool not in session.listing.tools:
            raise ToolnexusError(f"no longer offers the tool {tool!r}")
        try:
            result = await session.call(tool, args)
        except ConnectionClosedError as error:
            if self._server.url:
                cause = f"failed: {describe(error)}"
            else:
                await session.ended.wait()
                cause = session.failure or _CLOSED
            raise ToolnexusError(f"{cause}\nThe call was not repeated, since it may have taken effect.") from None
        self._failures = 0
        shown = as_result(result)
        return attrs.evolve(shown, output=self._server.secrets.hide(shown.output, shortest=_MIN_HIDDEN_CHARS))

    async def _usable_session(self) -> Session:
        """The current session, or a new one. Calls that arrive together share one start, and its failure."""
        while not self._closed:
            session = self._session
            if session.usable:
                self._problems.pop(self._server.name, None)
                return session
            if not session.settled.is_set():
                await session.settled.wait()
                if session.failure:
                    raise ToolnexusError(session.failure)
            elif not (session.expired or session.ended.is_set()):
                await session.ended.wait()  # a dying process may still hold a lock or a port
            elif (pause := self._next_start - trio.current_time()) > _MAX_WAIT_SECONDS:
                raise ToolnexusError(f"{session.failure}\nIt can be tried again in {math.ceil(pause)} s.")
            elif pause > 0:
                await trio.sleep(pause)
            else:
                self._session = self._open_session()
        raise ToolnexusError(_CLOSED)

    def _open_session(self) -> Session:
        session = Session(self._server, self._startup_ms)
        self._running.add(session)
        self._context.run(self._nursery.start_soon, session.run, self._on_end)
        return session

    def _on_end(self, session: Session) -> None:
        self._running.remove(session)
        if session.failure and not session.expired:
            self._next_start = trio.current_time() + _BACKOFF_SECONDS[min(self._failures, len(_BACKOFF_SECONDS) - 1)]
            self._failures += 1
            self._problems[self._server.name] = self._report(session.failure)
            if session.started:  # a failure to start goes to whoever waits for the start
                logger.warning("%s", self._problems[self._server.name])

    def _report(self, text: str) -> str:
        return f"MCP server {self._server.name!r} {self._server.secrets.hide(text)}"


def _free_name(server: str, tool: str, taken: set[str]) -> str:
    name = legal = re.sub(r"[^A-Za-z0-9_-]", "_", f"{server}_{tool}")
    while len(name) > 64 or name in taken:
        # A digest and not a count, so that a stored transcript still fits after another server is added.
        name = f"{legal[:55]}_{hashlib.sha256(ascii((server, tool, name)).encode()).hexdigest()[:8]}"
    taken.add(name)
    return name
