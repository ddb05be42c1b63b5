"""What the tests of tools share: watching processes, and a loopback HTTP server."""

import contextlib
import os
from pathlib import Path

import h11
import trio


def alive(pid):
    try:
        os.kill(int(pid), 0)
        return not os.path.isdir("/proc") or "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


async def lines_of(path, count):
    """Wait until another process has written so many lines."""
    with trio.fail_after(20):
        while not path.exists() or path.read_text().count("\n") < count:  # noqa: ASYNC110
            await trio.sleep(0.01)
    return path.read_text().splitlines()


class WebServer:
    """`routes` maps a path to (status, headers, body). A body of None never comes."""

    def __init__(self):
        self.routes, self.requests = {}, []
        self.asked, self.hung_up = trio.Event(), trio.Event()

    async def start(self, nursery, tls=None):
        self._tls = tls
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, self._serve, listeners)
        self.port = listeners[0].socket.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        return self

    async def _serve(self, stream):
        if self._tls:
            stream = trio.SSLStream(stream, self._tls, server_side=True)
        with contextlib.suppress(trio.BrokenResourceError):
            await self._exchange(stream)
        self.hung_up.set()

    async def _exchange(self, stream):
        connection, received = h11.Connection(h11.SERVER), b""
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                connection.receive_data(await stream.receive_some())
            elif isinstance(event, h11.Request):
                target, sent = event.target.decode(), {k.decode(): v.decode() for k, v in event.headers}
            else:
                received += event.data
        self.requests.append((target, sent, received))
        self.asked.set()
        status, headers, body = self.routes.get(target, (200, {}, b"ok"))
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        await stream.send_all(f"HTTP/1.1 {status} Said\r\n{head}\r\n".encode() + (body or b""))
        if body is None:
            await stream.receive_some()
