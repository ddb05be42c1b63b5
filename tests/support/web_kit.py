"""A small team, real servers for its app, and plain HTTP clients of the protocols."""

import contextlib
import itertools
import json
import socket
import threading

import httpx
import hypercorn.trio
import trio

from toolnexus import ProviderError, ToolContext, builtin_tools, define_tool
from toolnexus.agents import agent
from toolnexus.testing import tool_call

PATIENCE = 60  # seconds after which a test that hangs fails
_ids = itertools.count()
_SSL = httpx.create_ssl_context()  # once, since that is most of what a client costs


def refund(amount: int, ctx: ToolContext) -> str:
    """Pay money back."""
    return f"refunded {amount}" + (f" for {ctx.deps}" if ctx.deps else "")


_REFUND = define_tool(refund, approval=True)
_QUESTION = builtin_tools(".", ["question"])
reader = agent("reader", does="Reads.", uses={"tools": [_REFUND]})
clerk = agent("clerk", does="Helps customers.", uses={"tools": [_REFUND, *_QUESTION]}, team=[reader])


class Model:
    """Does what the last line of the user's message says, and repeats the results of its tools."""

    def __init__(self):
        self.requests = []
        self.waiting, self.cancelled, self.release = trio.Event(), trio.Event(), trio.Event()

    async def __call__(self, request):
        self.requests.append(request)
        last = request["messages"][-1]
        if last["role"] == "tool":
            return {"content": f"Result: {last['content']}"}
        text = last["content"] if isinstance(last["content"], str) else last["content"][0]["text"]
        verb, _, rest = text.splitlines()[-1].partition(" ")
        calls = {
            "refund": lambda: [tool_call("refund", amount=int(amount)) for amount in rest.split()],
            "delegate": lambda: [tool_call("task", agent="reader", prompt=rest)],
            "ask": lambda: [tool_call("question", question=rest)],
            "paint": lambda: [tool_call("paint", colour=rest)],
        }
        if verb in calls:
            return {"content": "One moment.", "tool_calls": [{"id": f"c{next(_ids)}", **c} for c in calls[verb]()]}
        if verb == "fail":
            raise ProviderError("the model is out of order", status=400)
        if verb == "wait":
            self.waiting.set()
            try:
                await self.release.wait()
            except trio.Cancelled:
                self.cancelled.set()
                raise
        return {"content": f"You said {text}", "usage": {"prompt_tokens": 10, "completion_tokens": 5}}

    def heard(self):
        """The user's messages in the last request."""
        return [message["content"] for message in self.requests[-1]["messages"] if message["role"] == "user"]


def by_token(request):
    """An `authenticate` for which the token is the caller's name."""
    return request.headers.get("authorization", "").removeprefix("Bearer ") or None


@contextlib.asynccontextmanager
async def on_hypercorn(app):
    """Serve under trio, and give the address."""
    config, stop = hypercorn.Config(), trio.Event()
    config.bind, config.errorlog, config.graceful_timeout = ["127.0.0.1:0"], None, 0.1
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(
            lambda task_status: hypercorn.trio.serve(app, config, shutdown_trigger=stop.wait, task_status=task_status)
        )
        yield url
        stop.set()


@contextlib.asynccontextmanager
async def on_uvicorn(app):
    """Serve under asyncio, in a thread, and give the address."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(thread.join)


@contextlib.asynccontextmanager
async def in_fastapi(app):
    """Mount it in a FastAPI app on uvicorn, which gives it no lifespan."""
    import fastapi

    host = fastapi.FastAPI()
    host.mount("/agent", app)
    async with on_uvicorn(host) as url:
        yield f"{url}/agent"


def user(content, id=None):
    return {"id": id or f"m{next(_ids)}", "role": "user", "content": content}


def run_input(thread, *messages, **more):
    messages = [user(each) if isinstance(each, str) else each for each in messages]
    return {"threadId": thread, "runId": f"r{next(_ids)}", "messages": messages, **more}


def a2a_message(*parts, **more):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": f"m{next(_ids)}", "role": "ROLE_USER", "parts": parts, **more}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]


def text_of(events):
    """What the top agent said in an AG-UI run."""
    return "".join(e["delta"] for e in events if e["type"] == "TEXT_MESSAGE_CONTENT" and "subagentRunId" not in e)


def answer_of(task):
    return task["artifacts"][0]["parts"][0]["text"]


def state_of(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


class Client(httpx.AsyncClient):
    """One caller."""

    def __init__(self, url, token="ann"):
        headers = {"A2A-Version": "1.0", "Accept": "application/json, text/event-stream"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=url, headers=headers, timeout=PATIENCE, verify=_SSL, trust_env=False)
        self.url = url

    async def run(self, thread, *messages, **more):
        """An AG-UI run's events, each checked against the protocol's own models."""
        import pydantic
        from ag_ui.core import Event

        events = events_of(await self.post("/ag-ui", json=run_input(thread, *messages, **more)))
        pydantic.TypeAdapter(list[Event]).validate_python(events)
        assert events[0]["type"] == "RUN_STARTED" and events[-1]["type"] in ("RUN_FINISHED", "RUN_ERROR")
        assert all(value is not None for event in events for value in event.values())
        return events

    async def a2a(self, method, **params):
        """The result of an A2A call, or the code of its error."""
        reply = (await self.post("/a2a", json=rpc(method, **params))).json()
        assert reply["id"] == 7
        return reply["error"]["code"] if "error" in reply else reply["result"]

    async def task(self, *parts, wait=True, **more):
        settings = {"returnImmediately": not wait}
        result = await self.a2a("SendMessage", message=a2a_message(*parts, **more), configuration=settings)
        return result if isinstance(result, int) else result["task"]

    async def tool(self, name="clerk", headers=None, **arguments):
        """Call an MCP tool, as a client of a version with sessions does."""
        headers = {"MCP-Protocol-Version": "2025-11-25", **(headers or {})}
        response = await self.post("/mcp", json=rpc("tools/call", name=name, arguments=arguments), headers=headers)
        result = events_of(response)[-1]["result"]
        return result["content"][0]["text"], result["isError"]
