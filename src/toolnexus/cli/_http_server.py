"""A team's app on uvicorn, behind a bearer token, until a signal comes. Importing this needs the `serve` extra.

The app runs on trio, as the team's tools expect, and uvicorn on asyncio in a thread. hypercorn could serve on trio
itself. But in its version 0.18 an error in one connection, as from a malformed upgrade to HTTP/2, ends the whole
server, and a client that has stopped reading breaks the shutdown.
"""

import asyncio
import functools
import hmac
import os
import secrets
import signal
import socket
from collections.abc import Callable
from typing import Any

import trio
import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import ConfigError
from .._util._asyncio import TrioHost, open_asyncio_loop, run_on_asyncio
from ..agents import Agent
from ..integrations.web import Caller, create_app
from ._flags import allow_open_files

TOKEN_VARIABLE = "TOOLNEXUS_SERVE_TOKEN"
CALLER = "local"  # everyone who has the token
STALLED_CLIENT_MS = 60_000
LAST_WRITE_SECONDS = 1
MAX_OPEN_FILES = 65_536


async def serve_until_signal(
    agent: Agent[Any], *, host: str, port: int, on_ready: Callable[[str], object], **options: Any
) -> int:
    """Serve, and return the exit code. `options` are `create_app`'s. A first signal drains, and a second cancels.

    `on_ready` gets the console's address. That holds the token, unless the token came from the environment.
    """
    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    token = given or secrets.token_urlsafe(24)

    async def authenticate(request: Request) -> Caller | None:
        scheme, _, sent = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(sent.strip().encode("latin-1"), os.fsencode(token))
        return Caller(CALLER, operator=True) if scheme.lower() == "bearer" and is_right else None

    named = [host] if ":" not in host and host else []
    options["allowed_hosts"] = [*named, *options.get("allowed_hosts", ())]
    app = create_app(agent, authenticate=authenticate, **options)
    allow_open_files(MAX_OPEN_FILES)
    stop_signals = trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM)
    with _listen(host, port) as listener, stop_signals as signals, trio.CancelScope() as at_once:
        async with open_asyncio_loop("uvicorn") as loop, app.lifespan(), trio.open_nursery() as serving:
            server = uvicorn.Server(_config(_on_trio(app, serving, loop)))

            async def serve() -> None:
                await run_on_asyncio(loop, server.serve([listener]))
                serving.cancel_scope.cancel()

            async def drain() -> None:
                await app.drain()
                server.should_exit = True
                serving.cancel_scope.relative_deadline = LAST_WRITE_SECONDS

            on_ready(f"http://{_reachable(host)}:{listener.getsockname()[1]}/{'' if given else f'?token={token}'}")
            serving.start_soon(serve)
            number = await anext(signals)
            serving.start_soon(drain)
            await anext(signals)
            at_once.cancel()
    return 128 + number


def _config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        backlog=socket.SOMAXCONN,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
    )


def _on_trio(app: ASGIApp, nursery: trio.Nursery, loop: asyncio.AbstractEventLoop) -> ASGIApp:
    """An app for uvicorn that handles each request in a task of the nursery."""
    host = TrioHost(nursery)

    def on_loop(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: run_on_asyncio(loop, call(*args))

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await host.run(functools.partial(app, scope, on_loop(receive), on_loop(send)))
        except RuntimeError:
            if not nursery.cancel_scope.cancel_called:
                raise

    return handle


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise ConfigError(f"cannot listen on {host} port {port}: {reason}. See --host and --port") from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux then drops a client that has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_CLIENT_MS)
    return listener


def _reachable(host: str) -> str:
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]" if ":" in host else host
