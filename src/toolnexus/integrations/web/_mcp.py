"""`/mcp`: the agent as the one tool of an MCP server, over streamable HTTP. The `mcp` package speaks the protocol.

Each request gets a server of its own that knows only its caller, and no state outlasts it. So any replica can answer.
"""

import contextlib
import importlib
import os
from typing import Any

import anyio.to_thread
import msgspec
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from ... import ConfigError
from ...agents import HandleStateError, TextEvent
from .._failures import RESTING, failed_turn_words
from ._access import Access
from ._guard import MAX_BODY_BYTES
from ._http import explain
from ._input import prompt_of
from ._turn import Turn, is_top

SESSION_HEADER = "mcp-session-id"
_SCHEMA = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "The whole task. The agent sees nothing of your conversation."},
        "conversation": {"type": "string", "description": "Any name. Calls with the same one remember each other."},
    },
    "required": ["prompt"],
}


class _Arguments(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    conversation: str | None = None


class McpRoute:
    """An ASGI app.

    Since version 2026-07-28 a client cancels by hanging up. An older one sends a notification in another request, which
    names the call by an id that is unique only in its session. That is all that the session id is for here.
    """

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str, str], Turn] = {}  # by caller, session and request id
        self._is_imported = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._is_imported:  # it takes a second, for which no other client should wait
            await anyio.to_thread.run_sync(importlib.import_module, "mcp.server.streamable_http_manager")
            self._is_imported = True
        from mcp import types
        from mcp.server import Server
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        request = Request(scope, receive)
        access, body = Access.of(request), await request.body()
        session, agent = (access.caller.name, request.headers.get(SESSION_HEADER, "")), access.agent
        method, cancelled_id = _peek(body)
        if method == "notifications/cancelled" and session[1] and (turn := self._calls.get((*session, cancelled_id))):
            turn.cancel()

        async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
            return types.ListToolsResult(
                tools=[types.Tool(name=agent.name, description=agent.does, input_schema=_SCHEMA)]
            )

        async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
            try:
                if params.name != agent.name:
                    raise ConfigError(f"unknown tool {params.name!r:.80}: the one tool is {agent.name}")
                text, is_error = await self._call(access, session, context, params.arguments or {})
            except Exception as error:
                text, is_error = explain(error)[1], True
            return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)

        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def name_session(message: Message) -> None:
            if method == "initialize" and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[SESSION_HEADER] = os.urandom(16).hex()
            await send(message)

        server = Server(agent.name, on_list_tools=list_tools, on_call_tool=call_tool)
        manager = StreamableHTTPSessionManager(server, stateless=True, max_request_body_size=MAX_BODY_BYTES)
        async with manager.run():
            await manager.handle_request(scope, replay, name_session)

    async def _call(self, access: Access, session: tuple[str, str], context: Any, given: object) -> tuple[str, bool]:
        try:
            arguments = msgspec.convert(given, _Arguments)
        except msgspec.ValidationError as error:
            raise ConfigError(f"invalid arguments: {error}") from None
        conversation, call = arguments.conversation or f"mcp-{os.urandom(8).hex()}", (*session, str(context.request_id))
        turn = self._calls[call] = access.send(
            conversation, prompt_of([arguments.prompt]), message_id=os.urandom(8).hex()
        )
        try:
            seen = 0
            while events := await turn.events_after(seen):
                seen += len(events)
                own = (event.delta for event in events if isinstance(event, TextEvent) and is_top(event.handle_id))
                if text := "".join(own):
                    await context.session.report_progress(seen, message=text)
        finally:
            turn.cancel()
            self._calls.pop(call, None)
            if access.store is None and not arguments.conversation:
                access.service.tasks.start_soon(_forget, access, turn)
        return _outcome(turn)


def _peek(body: bytes) -> tuple[object, str]:
    """A message's method, and the request that it cancels. What is wrong with it is for `mcp` to say."""
    with contextlib.suppress(ValueError, RecursionError):
        match msgspec.json.decode(body):
            case {"method": method, "params": {"requestId": id}}:
                return method, str(id)
            case {"method": method}:
                return method, ""
    return None, ""


def _outcome(turn: Turn) -> tuple[str, bool]:
    result = turn.result
    if result is None:
        return turn.failure[1] if turn.failure else "interrupted", True
    if result.status == "pending" and not result.requests:
        return f"The conversation {turn.conversation} has no answer yet: {RESTING}", True
    if result.status == "pending":
        asked = "; ".join(f"{request.tool}: {request.prompt}" for request in result.requests)
        return f"The conversation {turn.conversation} waits for a person's answer in the console ({asked})", True
    if result.status == "done":
        return result.text, False
    text = failed_turn_words(result.error) if result.status == "error" else result.text
    return f"[{' '.join(filter(None, [result.status, result.limit]))}] {text}".strip(), True


async def _forget(access: Access, turn: Turn) -> None:
    """Without a store, nothing else would ever take a call's conversation out of memory."""
    await turn.wait()
    if not (turn.result and turn.result.status == "pending"):
        with contextlib.suppress(HandleStateError):  # the server is shutting down
            await access.delete(turn.conversation)
