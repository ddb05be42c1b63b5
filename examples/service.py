"""A service with one runtime for its whole life: Starlette, on hypercorn's trio worker.

pip install starlette hypercorn prometheus-client
python examples/service.py
curl -N 127.0.0.1:8000/ask -H 'X-User: ada' --json '{"prompt": "Order 17 arrived broken."}'
curl 127.0.0.1:8000/approvals
curl 127.0.0.1:8000/approvals/ID --json '{"ok": true}'
curl 127.0.0.1:8000/metrics

A script stands in for the model unless TOOLNEXUS_MODEL names one. There is no login: X-User stands in for yours,
and anybody who can reach the port can approve.
"""

import argparse
import functools
import json
import logging
import os
import signal

import attrs
import hypercorn.trio
import msgspec
import prometheus_client
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from toolnexus import Answer, ToolContext, UnknownRequest, define_tool
from toolnexus.agents import AgentRuntime, Budget, DoneEvent, RetryEvent, TextEvent, ToolCallEvent, agent
from toolnexus.integrations.prometheus import Metrics
from toolnexus.testing import ScriptedModel, tool_call

log = logging.getLogger("service")


@define_tool(approval=True)
async def refund(order: int, amount: int, ctx: ToolContext) -> str:
    """Pay an amount back to the customer of an order."""
    log.info("refunding %s for order %s to %r", amount, order, ctx.deps)
    return f"refunded {amount} to {ctx.deps}"


clerk = agent("clerk", does="handles refunds", uses={"tools": [refund]})
PER_REQUEST = Budget(max_tokens=50_000, max_wall_ms=120_000)
SCRIPT = [tool_call("refund", order=17, amount=40), lambda request: f"Order 17: {request['messages'][-1]['content']}"]


class Question(msgspec.Struct):
    prompt: str


class Decision(msgspec.Struct):
    ok: bool
    reason: str | None = None


async def ask(request):
    question = await read_body(request, Question)
    run = request.app.state.rt.stream(clerk, question.prompt, budget=PER_REQUEST, deps=request.headers.get("x-user"))

    # Not a StreamingResponse: that wants a generator, and a generator must not yield inside `async with run`.
    async def respond(scope, receive, send):
        async def cancel_on_disconnect():
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_on_disconnect)
            async with run as events:
                async for event in events:
                    if (data := for_client(event)) is not None:
                        body = f"event: {event.type}\ndata: {json.dumps(data)}\n\n".encode()
                        await send({"type": "http.response.body", "body": body, "more_body": True})
            await send({"type": "http.response.body"})
            nursery.cancel_scope.cancel()

    return respond


def for_client(event):
    match event:
        case TextEvent(delta=delta):
            return {"delta": delta}
        case RetryEvent():
            return {}  # the client drops the deltas of this reply
        case ToolCallEvent(name=name):
            return {"tool": name}
        case DoneEvent(result=result):
            return summary(result)


def summary(result):
    if result.error:
        log.error("a run failed: %r", result.text)
    return {
        "status": result.status,
        "text": "" if result.error else result.text,  # a provider's complaint is not for clients
        "limit": result.limit,
        "requests": [attrs.asdict(each) for each in result.requests],
    }


async def approvals(request):
    return JSONResponse([attrs.asdict(each) for each in request.app.state.rt.pending()])


async def decide(request):
    decision = await read_body(request, Decision)
    try:
        result = await request.app.state.rt.resume(Answer(request.path_params["id"], **msgspec.to_builtins(decision)))
    except UnknownRequest as error:
        raise HTTPException(404, str(error)) from None
    return JSONResponse(summary(result))


async def metrics(request):
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


async def read_body(request, kind):
    body = await request.body()
    # A page on another site can post a form here, but not JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send application/json")
    try:
        return msgspec.json.decode(body, type=kind)
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


app = Starlette(
    routes=[
        Route("/ask", ask, methods=["POST"]),
        Route("/approvals", approvals),
        Route("/approvals/{id}", decide, methods=["POST"]),
        Route("/metrics", metrics),
    ],
    max_body_size=1_000_000,
)


async def serve(port, grace):
    config = hypercorn.Config.from_mapping(
        bind=[f"127.0.0.1:{port}"], graceful_timeout=grace, errorlog=logging.getLogger("hypercorn")
    )
    name = os.environ.get("TOOLNEXUS_MODEL")
    model = {"llm": {"model": name, "max_output_tokens": 2000}} if name else {"in_process": ScriptedModel(SCRIPT)}
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        # The server is inside the runtime, so requests end first: in their own time, or cancelled after `grace`.
        async with AgentRuntime(registry=clerk.registry(), on_metric=Metrics(), **model) as rt:
            app.state.rt = rt
            await hypercorn.trio.serve(app, config, shutdown_trigger=functools.partial(anext, signals))
            for request in rt.pending():
                log.warning("nobody answered %s %r, and with no store it ends here", request.tool, request.args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--grace", type=float, default=20, help="seconds that requests get to finish after SIGTERM")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    trio.run(serve, args.port, args.grace)
