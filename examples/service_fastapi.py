"""The support service of service.py on asyncio: FastAPI, on uvicorn. The routes are the same.

pip install fastapi uvicorn prometheus-client
python examples/service_fastapi.py --store support.db

The agent's async tools run on uvicorn's loop, so they can use the application's own clients and pools.
"""

import contextlib
from typing import Annotated

import prometheus_client
import uvicorn
from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import PlainTextResponse, Response, StreamingResponse
from pydantic import BaseModel, StrictBool
from support import clerk, open_requests, outcome, read_command_line, server_sent

from toolnexus import Answer, ConfigError, UnknownRequest
from toolnexus.agents import InboxFull, open_conversations


class Question(BaseModel):
    prompt: str
    id: str | None = None


class Decision(BaseModel):
    ok: StrictBool
    reason: str | None = None


@contextlib.asynccontextmanager
async def lifespan(app):
    async with open_conversations(clerk, **app.state.options) as app.state.chats:
        yield


app = FastAPI(lifespan=lifespan)
User = Annotated[str, Header(alias="X-User")]


@app.post("/ask")
async def ask(question: Question, user: User = "guest", last_event_id: Annotated[str | None, Header()] = None):
    """A client that has lost its connection sends the same `id` again, with the header Last-Event-ID."""
    id = await app.state.chats.submit(user, question.prompt, message_id=question.id)
    events = server_sent(app.state.chats.attach(user, id, after=last_event_id))
    return StreamingResponse(events, media_type="text/event-stream")


@app.delete("/ask/{id}")
async def stop(id: str, user: User = "guest"):
    return {"stopped": await app.state.chats.cancel(user, id)}


@app.get("/approvals")
async def approvals():
    return list((await open_requests(app.state.chats)).values())


@app.post("/approvals/{id}")
async def decide(id: str, decision: Decision):
    if not (asked := (await open_requests(app.state.chats)).get(id)):
        raise HTTPException(404, "no such request is open")
    id = await app.state.chats.submit(asked["user"], Answer(id, decision.ok, reason=decision.reason))
    return await outcome(app.state.chats, asked["user"], id)


@app.get("/metrics")
async def metrics():
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


@app.exception_handler(ConfigError)
@app.exception_handler(UnknownRequest)
@app.exception_handler(InboxFull)
async def refuse(request, error):
    return PlainTextResponse(str(error), {ConfigError: 400, UnknownRequest: 404}.get(type(error), 429))


if __name__ == "__main__":
    flags, app.state.options = read_command_line(__doc__)
    uvicorn.run(app, port=flags.port, timeout_graceful_shutdown=flags.grace)
