"""What every request passes before a route sees it: Host, Origin, authentication, and limits on number and size.

The guard also cancels a route whose client hangs up, which ASGI servers leave to the app.
"""

import contextlib
import fnmatch
import ipaddress
from collections.abc import Awaitable, Callable, Collection

import anyio
import attrs
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ._access import Access
from ._callers import LOCAL, Authenticate, Caller, identify, is_local
from ._http import encode, logger
from ._limits import TooManyRequests
from ._service import Service

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_PUBLIC_BODY_BYTES = 1024  # so that nobody fills the memory without logging in
BODY_SECONDS = 300
LINGER_SECONDS = 5  # for a refused client to finish sending, since most read no reply before that

# These hold nobody's data. A browser loads the page before it can send a token, and the card tells how to log in.
_PUBLIC_PATHS = ("/", "/healthz", "/.well-known/agent-card.json")
_PUBLIC_FOLDER = "/console/static/"


@attrs.define
class _Refusal(Exception):
    status: int
    message: str
    headers: dict[str, str] = attrs.Factory(dict)


@attrs.frozen
class Guard:
    app: ASGIApp
    open_service: Callable[[], Awaitable[Service]]
    authenticate: Authenticate | None
    allowed_hosts: Collection[str]
    allowed_origins: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        with contextlib.ExitStack() as counted:
            try:
                self._check_address(Headers(scope=scope))
                if scope["method"] in ("GET", "HEAD") and (path in _PUBLIC_PATHS or path.startswith(_PUBLIC_FOLDER)):
                    body = await _read_body(scope, receive, MAX_PUBLIC_BODY_BYTES)
                else:
                    access = scope["toolnexus.access"] = await self._admit(Request(scope), path)
                    counted.enter_context(access.service.limits.request(access.caller.name))
                    body = await _read_body(scope, receive, MAX_BODY_BYTES)
            except ClientDisconnect:
                return
            except TooManyRequests as error:
                too_many = _Refusal(429, str(error), {"retry-after": str(error.retry_after)})
                return await _refuse(too_many, path, receive, send)
            except _Refusal as refusal:
                return await _refuse(refusal, path, receive, send)
            await self._run_until_hang_up(scope, body, receive, send)

    async def _admit(self, request: Request, path: str) -> Access:
        caller, service = await self._identify(request), await self.open_service()
        if service.draining.is_set() and path != "/a2a":  # a running task can still be polled and cancelled
            raise _Refusal(503, "the server is shutting down")
        return Access(service, caller)

    async def _identify(self, request: Request) -> Caller:
        if self.authenticate is None:
            if is_local(request):
                return LOCAL
            raise _Refusal(403, "this app serves only its own machine, with no proxy: give create_app an authenticate")
        try:
            caller = await identify(self.authenticate, request)
        except HTTPException as error:  # how code written for Starlette or FastAPI says no
            raise _Refusal(error.status_code, str(error.detail)) from None
        except Exception:
            logger.exception("authenticate failed")
            raise _Refusal(500, "authentication failed on the server: its log has the cause") from None
        if caller is None:
            raise _Refusal(401, "not authenticated: send a valid token, as in 'Authorization: Bearer TOKEN'")
        return caller

    def _check_address(self, headers: Headers) -> None:
        """Check Host and Origin. A web page can make a browser call us, from its own origin or by DNS rebinding."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not (name == "localhost" or _is_address(name) or _is_among(name, self.allowed_hosts)):
            raise _Refusal(403, f"the Host {name!r:.80} is not allowed: see allowed_hosts, or --allow-host")
        is_own = origin is None or origin.lower() in (f"http://{host}", f"https://{host}")
        if not (is_own or origin in self.allowed_origins or "*" in self.allowed_origins):
            raise _Refusal(403, f"the Origin {origin!r:.80} is not allowed: see allowed_origins, or --allow-origin")

    async def _run_until_hang_up(self, scope: Scope, body: list[Message], receive: Receive, send: Send) -> None:
        is_answered = False

        async def replay() -> Message:
            if not body:
                await anyio.sleep_forever()
            return body.pop()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not is_answered:
                group.cancel_scope.cancel()

        async def forward(message: Message) -> None:
            nonlocal is_answered
            # A server also reports a disconnect once the response is whole, and may still be tidying up then.
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            await self.app(scope, replay, forward)
            group.cancel_scope.cancel()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _is_among(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern.lower()) for pattern in patterns)


async def _read_body(scope: Scope, receive: Receive, limit: int) -> list[Message]:
    """The whole body as one message, in a list from which the route can take it."""
    request, too_large = Request(scope, receive), _Refusal(413, f"the body is over the limit of {limit:,} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    chunks, size = [], 0
    with anyio.move_on_after(BODY_SECONDS):
        async with contextlib.aclosing(request.stream()) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise too_large
        return [{"type": "http.request", "body": b"".join(chunks)}]
    raise _Refusal(408, f"the body did not arrive within {BODY_SECONDS} s")


async def _refuse(refusal: _Refusal, path: str, receive: Receive, send: Send) -> None:
    """Answer at once, in the protocol's own shape, and throw the rest of the request away."""
    status, message = refusal.status, refusal.message
    if path in ("/a2a", "/mcp"):
        error = {"code": -32603 if status >= 500 else -32600, "message": message}
        body = encode({"jsonrpc": "2.0", "id": None, "error": error})
    else:
        body = encode({"type": "RUN_ERROR", "message": message} if path == "/ag-ui" else {"error": message})
    headers = {"content-type": "application/json", "content-length": str(len(body)), "connection": "close"}
    headers |= refusal.headers
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    is_read = anyio.Event()

    async def discard() -> None:
        while (await receive()).get("more_body"):
            pass
        is_read.set()

    async with anyio.create_task_group() as group:
        group.start_soon(discard)  # to the end: hypercorn cannot close a request whose messages nobody takes
        await send({"type": "http.response.start", "status": status, "headers": Headers(headers).raw})
        await send({"type": "http.response.body", "body": body, "more_body": True})
        with anyio.move_on_after(LINGER_SECONDS):
            await is_read.wait()
        await send({"type": "http.response.body"})
        group.cancel_scope.cancel()
