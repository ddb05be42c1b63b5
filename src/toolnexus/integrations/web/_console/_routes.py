"""The console's routes. Each names a conversation by the caller's own id for it, so none can reach another's."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from importlib.resources import files
from urllib.parse import unquote

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from .... import ConfigError
from ....agents import ConversationBusy
from ..._agent_tree import UNDER_WAY
from ..._failures import not_sent_words
from ..._html._document import stylesheet
from ..._html._entries import read_messages
from .._access import Access
from .._http import Emit, event_stream, json_response, read_json
from .._turn import Turn
from ._feed import Feed, View, team_of
from ._input import Cancel, Message, Redo, Replies, Stop, Target, left_out, prompt_of, to_answer, to_redo
from ._listing import conversations
from ._live_board import POLL_SECONDS, LiveBoard

MAX_LISTED = 1000
STOP_SECONDS = 2.0  # for which a request waits to see a child stop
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
    """Text steers a turn that runs here. Anything else goes to the mailbox. Either is stored before the response."""
    access, message = Access.of(request), await read_json(request, Message)
    prompt = await prompt_of(message.text, message.files)
    with LiveBoard.of(access, message.conversation) as live:
        await live.refresh(at_once=True)
        async with live.sending:
            if await live.has_taken(id := message.message_id or os.urandom(8).hex()):
                await _raise_if_refused(live, id)
                return json_response({}, 202)
            if not (message.files or live.has_queue()) and await live.steer(message.text, id):
                return json_response({}, 202)
            turn = access.submit(message.conversation, prompt, id)
        return await _begun(live, turn)


async def _redo(request: Request) -> Response:
    """Go back to before a message, and send it again: as it was to regenerate its answer, or edited."""
    access, redo = Access.of(request), await read_json(request, Redo)
    with LiveBoard.of(access, redo.conversation) as live:
        async with live.sending:
            await live.refresh(at_once=True)
            if live.status == "running" or live.has_queue():
                raise HTTPException(409, "a turn is running: wait for it to end, or stop it")
            id, draft = to_redo(await access.chats.dialogue(live.key), redo)
            prompt = await prompt_of(draft.text if redo.text is None else redo.text, draft.files)
            live.edits[new_id := os.urandom(8).hex()] = redo
            turn = access.submit(redo.conversation, prompt, new_id, replaces=id)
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
        await access.submit_answers(body.conversation, *answers)
        live.note_mail()
    return json_response({}, 202)


async def _carry_on(request: Request) -> Response:
    """Continue a turn that a restart cut, and that is not the mailbox's. If there is none, another page has done it."""
    access, body = Access.of(request), await read_json(request, Target)
    with LiveBoard.of(access, body.conversation) as live:
        await live.refresh(at_once=True)
        if live.status != "cut off":
            return json_response({})
        return await _begun(live, access.resume(body.conversation))


async def _stop(request: Request) -> Response:
    """Interrupt the turn, and leave what waits behind it.

    A message that is stopped before any reply is not kept. The response has it as `unsent`, for the page's box.
    """
    access, body = Access.of(request), await read_json(request, Stop)
    with LiveBoard.of(access, body.conversation) as live:
        await live.refresh(at_once=True)
        top = live.board.top
        if not (top or live.turns()) or (body.agent is not None and body.agent not in live.board.nodes):
            raise HTTPException(404, "there is no such conversation or agent")
        child = None if top and body.agent == top.id else body.agent
        if child:
            await _stop_child(live, child)
            return json_response({"unsent": []})
        shown, running = list(top.entries if top else ()), [turn for turn in live.turns() if turn.has_begun]
        await access.chats.interrupt(live.key)
        for turn in running:
            await turn.wait()
        unsent = left_out(shown, read_messages(await access.chats.history(live.key)))
        await live.refresh(at_once=True)
    return json_response({"unsent": [unsent] if unsent else []})


async def _stop_child(live: LiveBoard, id: str) -> None:
    """Only the process that runs the turn can stop a child, and only the board tells whether this one has."""
    await live.access.chats.interrupt(live.key, handle_id=id)
    with anyio.move_on_after(STOP_SECONDS):
        while (node := live.board.nodes.get(id)) and node.status in UNDER_WAY:
            await anyio.sleep(STOP_SECONDS / 20)
            await live.refresh(at_once=True)
        return
    raise HTTPException(409, "that agent has not stopped yet: if another server runs its turn, stop the whole turn")


async def _cancel(request: Request) -> Response:
    access, body = Access.of(request), await read_json(request, Cancel)
    with LiveBoard.of(access, body.conversation) as live:
        if not any(entry.message_id == body.message_id for entry in await access.scheduled(body.conversation)):
            raise HTTPException(404, "the message no longer waits: it has started, or was cancelled")
        await access.chats.cancel(live.key, body.message_id)
        live.note_mail()
    return json_response({})


async def _delete(request: Request) -> Response:
    access, body = Access.of(request), await read_json(request, Target)
    with LiveBoard.of(access, body.conversation) as live:
        await access.delete(body.conversation)
        live.forget()
    return json_response({})


async def _begun(live: LiveBoard, turn: Turn) -> Response:
    """Respond once the turn is accepted. If nothing is ahead of it, wait for its start, so that Stop finds it."""
    await turn.accepted()
    if live.turns() == [turn]:
        await turn.begun(POLL_SECONDS)
    live.note_mail()
    if turn.message_id and not turn.has_begun:
        await _raise_if_refused(live, turn.message_id)
    return json_response({}, 202)


async def _raise_if_refused(live: LiveBoard, message_id: str) -> None:
    """A message that a check has refused is not in the conversation, so it must stay in the page's box."""
    with contextlib.suppress(ConversationBusy):
        result = await live.access.chats.result(live.key, message_id) if live.access.service.has_mailbox else None
        if result and result.limit == "blocked":
            raise HTTPException(422, not_sent_words(result))


ROUTES: list[BaseRoute] = [
    Route("/", _page),
    Route("/console/static/{name}", _static),
    Route("/console/caller", _caller),
    Route("/console/team", _team),
    Route("/console/conversations", _as_shown(_list)),
    Route("/console/events", _as_shown(_events)),
    Route("/console/send", _as_shown(_send), methods=["POST"]),
    Route("/console/answer", _as_shown(_answer), methods=["POST"]),
    Route("/console/redo", _as_shown(_redo), methods=["POST"]),
    Route("/console/retry", _as_shown(_retry), methods=["POST"]),
    Route("/console/carry-on", _as_shown(_carry_on), methods=["POST"]),
    Route("/console/stop", _as_shown(_stop), methods=["POST"]),
    Route("/console/cancel", _as_shown(_cancel), methods=["POST"]),
    Route("/console/delete", _as_shown(_delete), methods=["POST"]),
]
