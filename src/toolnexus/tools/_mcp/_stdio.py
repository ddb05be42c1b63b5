"""A server's process as a transport. The one in `mcp` lets the server's own children outlive it."""

import contextlib
import json
import signal
import subprocess
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from ..._util._callbacks import logger
from ..._util._tasks import ki_protected
from .._process import Capture, end_session, open_session, signal_session
from ._config import Server

MAX_MESSAGE_BYTES = 64 * 2**20
_GRACE_SECONDS = 0.5


@ki_protected
class StdioTransport:
    """Calls `on_end` when the server says no more. After `open` has ended, `exit_report` tells why."""

    def __init__(self, server: Server, on_end: Callable[[], None]) -> None:
        self._server = server
        self._on_end = on_end
        self._stderr = Capture(head=1000, tail=3000)
        self._cause = ""
        self._process: trio.Process | None = None

    @property
    def exited(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def exit_report(self) -> str:
        stderr = str(self._stderr).strip()
        return self._cause + (f"; its stderr:\n{stderr}" if stderr else "")

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        server = self._server
        arriving, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, leaving = anyio.create_memory_object_stream[SessionMessage]()
        options = {"env": get_default_environment() | server.env, "cwd": server.cwd}
        with arriving, incoming, outgoing, leaving:
            async with (
                open_session(server.command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process,
                trio.open_nursery() as nursery,
            ):
                self._process = process
                nursery.start_soon(self._stderr.read, process.stderr)
                nursery.start_soon(self._read, process, arriving)
                nursery.start_soon(self._write, process, leaving)
                nursery.start_soon(self._watch, process)
                yield incoming, outgoing
                # As the protocol asks: the end of its input, then SIGTERM, then SIGKILL.
                outgoing.close()
                incoming.close()
                for number in (signal.SIGTERM, signal.SIGKILL):
                    with trio.move_on_after(2 * _GRACE_SECONDS):
                        await process.wait()
                    signal_session(process, number)
                nursery.cancel_scope.relative_deadline = _GRACE_SECONDS

    async def _watch(self, process: trio.Process) -> None:
        if (code := await process.wait()) > 0:
            self._cause += f" (exit code {code})"
        await end_session(process)  # its children may hold the pipes open

    async def _write(self, process: trio.Process, leaving: MemoryObjectReceiveStream[SessionMessage]) -> None:
        assert process.stdin is not None
        async with process.stdin:
            async for item in leaving:
                # Unlike pydantic, `json` can write a lone surrogate, which a model's arguments may hold.
                line = json.dumps(item.message.model_dump(by_alias=True, exclude_unset=True))
                with contextlib.suppress(trio.BrokenResourceError):  # the reader reports a server that is gone
                    await process.stdin.send_all(line.encode() + b"\n")

    async def _read(self, process: trio.Process, arriving: MemoryObjectSendStream[SessionMessage | Exception]) -> None:
        assert process.stdout is not None
        buffer = bytearray()
        async for chunk in process.stdout:
            buffer += chunk
            if len(buffer) > MAX_MESSAGE_BYTES:
                self._cause += f" (it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB)"
                break
            if b"\n" in chunk:
                *lines, buffer = buffer.split(b"\n")
                for message in filter(None, map(self._parse, lines)):
                    with contextlib.suppress(anyio.BrokenResourceError):  # the client has left
                        await arriving.send(message)
        arriving.close()
        self._on_end()

    def _parse(self, line: bytearray) -> SessionMessage | None:
        text = line.decode(errors="replace")
        data: Any = None
        try:
            data = json.loads(text)
            return SessionMessage(types.jsonrpc_message_adapter.validate_python(data, by_name=False))
        except (ValueError, RecursionError):
            match data:
                case {"jsonrpc": _, "id": int(id), **rest} if "method" not in rest and not isinstance(id, bool):
                    # A broken response must still end the call that waits for it.
                    shown = f"{self._server.secrets.hide(text):.200}"
                    error = types.ErrorData(code=types.PARSE_ERROR, message=f"invalid response: {shown}")
                    return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=id, error=error))
            logger.info("MCP server %r printed: %.200r", self._server.name, self._server.secrets.hide(text))
            return None
