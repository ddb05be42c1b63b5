"""`create_app`: the routes, the guard in front of them, and the lifespan behind them."""

import asyncio
import contextlib
import contextvars
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Unpack

import anyio
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ... import ConfigError, ToolnexusError
from ...agents import Agent, Budget, RunOptions, TaskResult, open_conversations
from . import _a2a, _ag_ui, _console
from ._callers import Authenticate
from ._guard import Guard
from ._http import explain, json_response, logger
from ._mcp import McpRoute
from ._metrics import ServerMetrics
from ._service import Service


def create_app(
    agent: Agent[Any],
    *,
    authenticate: Authenticate | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    message_budget: Budget | None = None,
    max_requests: int = 1000,
    max_loaded: int = 1000,
    lock_wait_ms: float = 30_000,
    setup: Callable[[str], Any] | None = None,
    on_result: Callable[[str, str, TaskResult[Any]], Any] | None = None,
    **options: Unpack[RunOptions],
) -> "App":
    """Create an ASGI app that serves conversations with this agent, under trio or asyncio.

    `authenticate(request)`, sync or async, returns a `Caller`, a caller's name, or `None` to answer 401. Without it,
    the app serves only clients on its own machine that use no proxy. The Host header must be localhost, an IP address
    or in `allowed_hosts`. An Origin header must be the app's own origin or in `allowed_origins`.

    `message_budget` caps the turn of each message. Each caller may have `max_requests` requests open and as many
    messages unfinished, and make ten times as many requests in a minute. The other options are those of
    `open_conversations`. An invalid option raises `ConfigError` at once.
    """
    for_chats: dict[str, Any] = {"max_loaded": max_loaded, "lock_wait_ms": lock_wait_ms, **options}
    for_chats |= {"setup": setup, "on_result": on_result}
    open_conversations(agent, **for_chats)  # only checks them, as it is not entered
    if not (authenticate is None or callable(authenticate)):
        raise ConfigError(f"authenticate must be a function, not {type(authenticate).__name__}")
    if not isinstance(message_budget, Budget | None):
        raise ConfigError(f"message_budget must be a Budget, not {type(message_budget).__name__}")
    if type(max_requests) is not int or max_requests < 1:
        raise ConfigError(f"max_requests must be a whole number from 1 up, not {max_requests!r}")
    hosts = _checked("host", allowed_hosts, r"[\w.*-]+", "agents.example.com")
    origins = _checked("origin", allowed_origins, r"\*|[a-z][a-z+.-]*://[^/?#\s*]+/?", "https://app.example.com")
    origins = [each.removesuffix("/") for each in origins]
    return App(agent, authenticate, hosts, origins, message_budget, max_requests, for_chats)


class App:
    """The ASGI app that `create_app` returns."""

    def __init__(
        self,
        agent: Agent[Any],
        authenticate: Authenticate | None,
        hosts: list[str],
        origins: list[str],
        message_budget: Budget | None,
        max_requests: int,
        options: dict[str, Any],
    ) -> None:
        metrics = ServerMetrics(options.get("on_metric"))
        self._settings = agent, message_budget, max_requests, options | {"on_metric": metrics}
        self._service: Service | None = None
        self._is_drained = False
        self._holder: object = None
        routes: list[BaseRoute] = [
            *_ag_ui.ROUTES,
            *_a2a.routes(agent, is_authenticated=authenticate is not None),
            Route("/mcp", McpRoute()),
            Route("/healthz", self._health),
            Route("/metrics", metrics.endpoint),
            *_console.ROUTES,
        ]
        handlers: Any = {ToolnexusError: _error_response, HTTPException: _error_response}
        self._routes = Starlette(routes=routes, exception_handlers=handlers, lifespan=self.lifespan)
        self._guarded: ASGIApp = Guard(self._routes, self._open_service, authenticate, hosts, origins)
        if origins:
            self._guarded = CORSMiddleware(
                self._guarded,
                allow_origins=origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_credentials="*" not in origins,
                expose_headers=["mcp-session-id"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._routes if scope["type"] == "lifespan" else self._guarded)(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """Open the conversations, and call `drain` on exit.

        An app that mounts this app can use it as its `lifespan`.
        """
        self._service, self._is_drained = Service(*self._settings), False
        async with anyio.create_task_group() as group:
            await group.start(self._service.run)
            yield
            await self.drain()

    async def drain(self) -> None:
        """Answer new requests with 503, and wait until the running turns have ended, for at most `shutdown_ms`."""
        service = await self._open_service()
        self._is_drained = True
        service.draining.set()
        await service.closed.wait()

    async def _open_service(self) -> Service:
        """Open the service for a mounted app, which gets no lifespan events.

        The task started here ends with the loop.
        """
        if self._service is None or (self._service.closed.is_set() and not self._is_drained):
            self._service = Service(*self._settings)
            if trio.lowlevel.in_trio_task():
                self._holder = trio.lowlevel.spawn_system_task(_run_unowned, self._service)
            else:
                self._holder = asyncio.create_task(_run_unowned(self._service), context=contextvars.Context())
        service = self._service
        if not service.opened.is_set():
            await service.opened.wait()
        return service

    async def _health(self, request: Request) -> Response:
        is_up = not (await self._open_service()).draining.is_set()
        return json_response({"status": "ok" if is_up else "unavailable"}, 200 if is_up else 503)


async def _run_unowned(service: Service) -> None:
    try:
        await service.run()
    except Exception:
        logger.exception("the conversations have closed; the next request opens them again")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = json_response({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    status, message = explain(error)
    return json_response({"error": message}, status)


def _checked(what: str, given: Iterable[str], pattern: str, example: str) -> list[str]:
    if isinstance(given, str):
        raise ConfigError(f"allowed_{what}s must be a list, such as [{example!r}]")
    values = [str(value).lower() for value in given]
    for value in values:
        if not re.fullmatch(pattern, value):
            raise ConfigError(f"{value!r} cannot be an allowed {what}: write it like {example}")
    return values
