"""The console's routes. Each names a conversation by the caller's own id for it, so none can reach another's."""

from importlib.resources import files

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
from ._mirror import Mirror

MAX_LISTED = 1000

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
        with Mirror.of(access, conversation) as mirror:
            await Feed(access, mirror, View(query.get("agent"), "whole" in query, "all_turns" in query)).run(emit)

    return event_stream(produce, is_endless=True)


async def _send(request: Request) -> Response:
    """While a turn runs, text steers it."""
    access, message = Access.of(request), await read_json(request, Message)
    if not (message.text.strip() or message.files):
        raise ConfigError("the message is empty")
    media = [await anyio.to_thread.run_sync(attachment, upload) for upload in message.files]
    with Mirror.of(access, message.conversation) as mirror:
        await mirror.refresh(at_once=True)
        if mirror.has_taken(message.message_id):
            return json_response({}, 202)
        if mirror.turns() and media:
            raise HTTPException(409, "files cannot join a running turn: wait for it to end, or stop it")
        if mirror.turns() and await mirror.steer(message.text, message.message_id):
            return json_response({}, 202)
        prompt = [message.text, *media] if media else message.text
        return await _begun(mirror, access.send(message.conversation, prompt, message_id=message.message_id))


async def _answer(request: Request) -> Response:
    access, body = Access.of(request), await read_json(request, Replies)
    with Mirror.of(access, body.conversation) as mirror:
        await mirror.refresh(at_once=True)
        requests = mirror.board.requests
        if any(reply.id not in requests for reply in body.answers):
            raise HTTPException(404, "the request is no longer open: it was answered, withdrawn or has expired")
        answers = [to_answer(reply, requests[reply.id]) for reply in body.answers]
        return await _begun(mirror, access.resume(body.conversation, *answers))


async def _carry_on(request: Request) -> Response:
    """Continue a turn that a restart left unfinished. If there is none, do nothing: another page may have done it."""
    access, body = Access.of(request), await read_json(request, Target)
    with Mirror.of(access, body.conversation) as mirror:
        await mirror.refresh(at_once=True)
        if mirror.status != "cut off":
            return json_response({})
        return await _begun(mirror, access.resume(body.conversation))


async def _stop(request: Request) -> Response:
    access, body = Access.of(request), await read_json(request, Stop)
    with Mirror.of(access, body.conversation) as mirror:
        await mirror.refresh(at_once=True)
        top = mirror.board.top
        if not (top or mirror.turns()) or (body.agent is not None and body.agent not in mirror.board.nodes):
            raise HTTPException(404, "there is no such conversation or agent")
        child = None if top and body.agent == top.id else body.agent
        if child and not mirror.turns():
            raise HTTPException(409, "one agent can be stopped only while this server runs its turn: stop the turn")
        await access.chats.interrupt(mirror.key, handle_id=child)
        await mirror.refresh(at_once=True)
    return json_response({})


async def _delete(request: Request) -> Response:
    access, body = Access.of(request), await read_json(request, Target)
    with Mirror.of(access, body.conversation) as mirror:
        await access.delete(body.conversation)
        mirror.forget()
    return json_response({})


async def _begun(mirror: Mirror, turn: Turn) -> Response:
    """Respond once the turn runs or has failed to start. A queued turn reports on the event stream instead."""
    if mirror.turns() == [turn] and not await turn.events_after(0) and turn.failure:
        raise HTTPException(*turn.failure)
    return json_response({}, 202)


ROUTES: list[BaseRoute] = [
    Route("/", _page),
    Route("/console/static/{name}", _static),
    Route("/console/team", _team),
    Route("/console/conversations", _list),
    Route("/console/events", _events),
    Route("/console/send", _send, methods=["POST"]),
    Route("/console/answer", _answer, methods=["POST"]),
    Route("/console/carry-on", _carry_on, methods=["POST"]),
    Route("/console/stop", _stop, methods=["POST"]),
    Route("/console/delete", _delete, methods=["POST"]),
]
