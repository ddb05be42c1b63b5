"""The console's routes. Each names a conversation by the caller's own id for it, so none can reach another's."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from urllib.parse import unquote

import anyio.to_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from .... import ConfigError
from ..._html._document import stylesheet
from .._http import Emit, event_stream, json_response, read_json
from .._service import Access
from .._turn import Turn
from ._feed import Feed, View, team_of
from ._input import Message, Replies, Stop, Target, attachment, to_answer
from ._listing import conversations
from ._live_board import LiveBoard

MAX_LISTED = 1000
CALLER_HEADER = "x-toolnexus-caller"

Endpoint = Callable[[Request], Awaitable[Response]]

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types fragments"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def _file(name: str) -> Response:
    if name == "run.css":
        return Response(stylesheet(), headers=_HEADERS, media_type="text/css")
    for file in (files(__package__) / "static").iterdir():
        if file.name == name and (kind := _TYPES.get(name.rpartition(".")[2])):
            return Response(file.read_bytes(), headers=_HEADERS, media_type=kind)
    raise HTTPException(404)


async def _page(request: Request) -> Response:
    return _file("index.html")


async def _static(request: Request) -> Response:
    return _file(request.path_params["name"])


def _as_shown(endpoint: Endpoint) -> Endpoint:
    """A page names the caller whose conversations it shows. Its browser may have signed in as another since."""

    async def checked(request: Request) -> Response:
        shown = request.headers.get(CALLER_HEADER)
        if shown is not None and unquote(shown) != Access.of(request).caller.name:
            raise HTTPException(409, "this browser is now signed in as somebody else: reload the page")
        return await endpoint(request)

    return checked


async def _caller(request: Request) -> Response:
    return json_response({"name": Access.of(request).caller.name})


async def _team(request: Request) -> Response:
    members = team_of(Access.of(request).agent).values()
    return json_response([{"name": member.name, "does": member.does} for member in members])


async def _list(request: Request) -> Response:
    limit = request.query_params.get("limit", "50")
    if not (limit.isascii() and limit.isdigit() and len(limit) < 5 and 0 < int(limit) <= MAX_LISTED):
        raise ConfigError(f"limit must be a number from 1 to {MAX_LISTED:,}")
    return json_response(await conversations(Access.of(request), int(limit)))


async def _events(request: Request) -> Response:
    access, query = Access.of(request), request.query_params
    access.key(conversation := query.get("conversation", ""))

    async def produce(emit: Emit) -> None:
        with LiveBoard.of(access, conversation) as live:
            await Feed(access, live, View(query.get("agent"), "whole" in query, "all_turns" in query)).run(emit)

    return event_stream(produce, is_endless=True)


async def _send(request: Request) -> Response:
    """While a turn runs, text steers it."""
    access, message = Access.of(request), await read_json(request, Message)
    if not (message.text.strip() or message.files):
        raise ConfigError("the message is empty")
    media = [await anyio.to_thread.run_sync(attachment, upload) for upload in message.files]
    with LiveBoard.of(access, message.conversation) as live:
        await live.refresh(at_once=True)
        if live.has_taken(message.message_id):
            return json_response({}, 202)
        if live.turns() and media:
            raise HTTPException(409, "files cannot join a running turn: wait for it to end, or stop it")
        if live.turns() and await live.steer(message.text, message.message_id):
            return json_response({}, 202)
        prompt = [message.text, *media] if media else message.text
        turn = access.send(message.conversation, prompt, message_id=message.message_id)
        live.typed[turn] = message
        return await _begun(live, turn)


async def _retry(request: Request) -> Response:
    """Go on from where a turn has failed. If none has, do nothing: another page may have done it."""
    access, body = Access.of(request), await read_json(request, Target)
    with LiveBoard.of(access, body.conversation) as live:
        await live.refresh(at_once=True)
        if live.status != "error":
            return json_response({})
        return await _begun(live, access.send(body.conversation, None))


async def _answer(request: Request) -> Response:
    access, body = Access.of(request), await read_json(request, Replies)
    with LiveBoard.of(access, body.conversation) as live:
        await live.refresh(at_once=True)
        requests = live.board.requests
        if any(reply.id not in requests or reply.id in live.answered() for reply in body.answers):
            raise HTTPException(404, "the request is no longer open: it was answered, withdrawn or has expired")
        answers = [to_answer(reply, requests[reply.id]) for reply in body.answers]
        return await _begun(live, access.resume(body.conversation, *answers))


async def _carry_on(request: Request) -> Response:
    """Continue a turn that a restart left unfinished. If there is none, do nothing: another page may have done it."""
    access, body = Access.of(request), await read_json(request, Target)
    with LiveBoard.of(access, body.conversation) as live:
        await live.refresh(at_once=True)
        if live.status != "cut off":
            return json_response({})
        return await _begun(live, access.resume(body.conversation))


async def _stop(request: Request) -> Response:
    """A message that is stopped before any reply is not kept. The response has it as `unsent`, for the page's box."""
    access, body = Access.of(request), await read_json(request, Stop)
    with LiveBoard.of(access, body.conversation) as live:
        await live.refresh(at_once=True)
        top = live.board.top
        if not (top or live.turns()) or (body.agent is not None and body.agent not in live.board.nodes):
            raise HTTPException(404, "there is no such conversation or agent")
        child = None if top and body.agent == top.id else body.agent
        if child and not live.turns():
            raise HTTPException(409, "one agent can be stopped only while this server runs its turn: stop the turn")
        turns = [] if child else live.turns()
        await access.chats.interrupt(live.key, handle_id=child)
        unsent = [live.typed[turn] for turn in turns if turn in live.typed and await _is_withdrawn(turn)]
        await live.refresh(at_once=True)
    return json_response({"unsent": unsent})


async def _is_withdrawn(turn: Turn) -> bool:
    await turn.wait()
    has_reply = any(event.type in ("text", "tool_call") for event in turn.events)
    return turn.result is not None and turn.result.status == "interrupted" and not has_reply


async def _delete(request: Request) -> Response:
    access, body = Access.of(request), await read_json(request, Target)
    with LiveBoard.of(access, body.conversation) as live:
        await access.delete(body.conversation)
        live.forget()
    return json_response({})


async def _begun(live: LiveBoard, turn: Turn) -> Response:
    """Respond once the turn runs or has failed to start. A queued turn reports on the event stream instead."""
    if live.turns() == [turn]:
        await turn.events_after(0)
    if refusal := await turn.refusal():
        raise HTTPException(*refusal)
    return json_response({}, 202)


ROUTES: list[BaseRoute] = [
    Route("/", _page),
    Route("/console/static/{name}", _static),
    Route("/console/caller", _caller),
    Route("/console/team", _team),
    Route("/console/conversations", _as_shown(_list)),
    Route("/console/events", _as_shown(_events)),
    Route("/console/send", _as_shown(_send), methods=["POST"]),
    Route("/console/answer", _as_shown(_answer), methods=["POST"]),
    Route("/console/retry", _as_shown(_retry), methods=["POST"]),
    Route("/console/carry-on", _as_shown(_carry_on), methods=["POST"]),
    Route("/console/stop", _as_shown(_stop), methods=["POST"]),
    Route("/console/delete", _as_shown(_delete), methods=["POST"]),
]
