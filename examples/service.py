"""A support service on trio, with one conversation for each customer: Starlette, on hypercorn.

pip install starlette hypercorn prometheus-client
python examples/service.py --store support.db
curl -N 127.0.0.1:8000/ask -H 'X-User: ada' --json '{"prompt": "Order 17 arrived broken."}'
curl 127.0.0.1:8000/approvals
curl 127.0.0.1:8000/approvals/ID --json '{"ok": true}'

A function stands in for the model unless TOOLNEXUS_MODEL names one. There is no login: X-User stands in for yours,
and anybody who can reach the port can approve.
"""

import functools
import signal

import hypercorn.trio
import msgspec
import prometheus_client
import trio
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from support import clerk, log, open_requests, outcome, read_command_line, server_sent

from toolnexus import Answer, ConfigError, UnknownRequest
from toolnexus.agents import InboxFull, open_conversations

Question = msgspec.defstruct("Question", [("prompt", str), ("id", str | None, None)])
Decision = msgspec.defstruct("Decision", [("ok", bool), ("reason", str | None, None)])


async def ask(request):
    """A client that has lost its connection sends the same `id` again, with the header Last-Event-ID."""
    question, user = await read_body(request, Question), request.headers.get("x-user", "guest")
    id = await app.state.chats.submit(user, question.prompt, message_id=question.id)
    events = server_sent(app.state.chats.attach(user, id, after=request.headers.get("last-event-id")))
    close = BackgroundTask(events.aclose)  # trio wants a generator closed, also if its client has gone
    return StreamingResponse(events, media_type="text/event-stream", background=close)


async def stop(request):
    user = request.headers.get("x-user", "guest")
    return JSONResponse({"stopped": await app.state.chats.cancel(user, request.path_params["id"])})


async def approvals(request):
    return JSONResponse(list((await open_requests(app.state.chats)).values()))


async def decide(request):
    decision, id = await read_body(request, Decision), request.path_params["id"]
    if not (asked := (await open_requests(app.state.chats)).get(id)):
        raise HTTPException(404, "no such request is open")
    id = await app.state.chats.submit(asked["user"], Answer(id, decision.ok, reason=decision.reason))
    return JSONResponse(await outcome(app.state.chats, asked["user"], id))


async def metrics(request):
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def read_body(request, kind):
    try:
        body = await request.body()
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    # A page on another site can post a form here, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send application/json")
    try:
        return msgspec.json.decode(body, type=kind)
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


async def refuse(request, error):
    return Response(str(error), {ConfigError: 400, UnknownRequest: 404}.get(type(error), 429), media_type="text/plain")


app = Starlette(
    routes=[
        Route("/ask", ask, methods=["POST"]),
        Route("/ask/{id}", stop, methods=["DELETE"]),
        Route("/approvals", approvals),
        Route("/approvals/{id}", decide, methods=["POST"]),
        Route("/metrics", metrics),
    ],
    exception_handlers=dict.fromkeys((ConfigError, UnknownRequest, InboxFull), refuse),
    max_body_size=1_000_000,
)


async def serve(flags, options):
    config = hypercorn.Config.from_mapping(bind=[f"127.0.0.1:{flags.port}"], graceful_timeout=flags.grace, errorlog=log)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        # The server is inside the block, so requests end first. The next replica finishes the turns that remain.
        async with open_conversations(clerk, **options) as app.state.chats:
            await hypercorn.trio.serve(app, config, shutdown_trigger=functools.partial(anext, signals))


if __name__ == "__main__":
    trio.run(serve, *read_command_line(__doc__))
