"""Replies in the three wire formats, and endpoints that give them: mock transports and a loopback server."""

import contextlib
import functools
import json

import h11
import httpx
import trio

STYLES = ["openai", "anthropic", "openai-responses"]
SSE = {"content-type": "text/event-stream"}


def sse(*events, newline="\n"):
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}")
        lines += [f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}", ""]
    return "".join(line + newline for line in lines).encode("utf-8", "backslashreplace")


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def block(index, start, *deltas):
    """The events of one of Anthropic's content blocks."""
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def whole(style, text="", calls=()):
    """A reply that cost 10 + 5 tokens. `calls` are (id, name, arguments)."""
    if style == "openai":
        tool_calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
            for id, name, args in calls
        ]
        message = {"role": "assistant", "content": text or None} | ({"tool_calls": tool_calls} if calls else {})
        usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
        return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}
    usage = {"input_tokens": 10, "output_tokens": 5}
    if style == "anthropic":
        content = [{"type": "text", "text": text}] * bool(text)
        content += [{"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls]
        return {"type": "message", "content": content, "stop_reason": "end_turn", "usage": usage}
    output = [{"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": text}]}] * bool(text)
    output += [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": json.dumps(args)}
        for id, name, args in calls
    ]
    return {"status": "completed", "output": output, "usage": usage}


def events(style, text="", calls=()):
    """The same reply as events, with text and arguments in pieces of three characters."""

    def pieces(text):
        return [text[at : at + 3] for at in range(0, len(text), 3)]

    reply = whole(style, text, calls)
    if style == "openai":
        out = [chunk(content=piece) for piece in pieces(text)]
        for at, (id, name, args) in enumerate(calls):
            out.append(chunk(tool_calls=[{"index": at, "id": id, "function": {"name": name}}]))
            out += [chunk(tool_calls=[{"index": at, "function": {"arguments": p}}]) for p in pieces(json.dumps(args))]
        return [*out, chunk("stop"), {"choices": [], "usage": reply["usage"]}, "[DONE]"]
    if style == "anthropic":
        out = [{"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 10, "output_tokens": 1}}}]
        out += block(0, {"type": "text", "text": ""}, *({"type": "text_delta", "text": p} for p in pieces(text)))
        for at, (id, name, args) in enumerate(calls, 1):
            deltas = ({"type": "input_json_delta", "partial_json": p} for p in pieces(json.dumps(args)))
            out += block(at, {"type": "tool_use", "id": id, "name": name, "input": {}}, *deltas)
        end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}
        return [*out, end, {"type": "message_stop"}]
    out = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces(text)]
    out += [
        {"type": "response.output_item.done", "output_index": at, "item": i} for at, i in enumerate(reply["output"])
    ]
    return [*out, {"type": "response.completed", "response": reply}]


def answer(style, payload, text="", calls=()):
    """The reply, streamed if the request asked for that."""
    if payload.get("stream"):
        return httpx.Response(200, headers=SSE, content=sse(*events(style, text, calls)))
    return httpx.Response(200, json=whole(style, text, calls))


def failing(status, message="no", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.Response(status, json={"error": {"message": message}}, headers=headers)


class Pieces(httpx.AsyncByteStream):
    """A body that arrives in pieces. A number among them is a pause in seconds."""

    def __init__(self, *pieces):
        self.pieces = pieces

    async def __aiter__(self):
        for piece in self.pieces:
            if isinstance(piece, bytes):
                yield piece
            else:
                await trio.sleep(piece)


class Script(httpx.AsyncClient):
    """A client that gives these replies in order, and the last one ever after. A reply can be a function."""

    def __init__(self, *replies, **options):
        super().__init__(transport=httpx.MockTransport(self.serve), **options)
        self.replies, self.requests = list(replies), []

    @property
    def payloads(self):
        return [json.loads(request.content) for request in self.requests]

    def serve(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, Exception):
            raise reply
        if callable(reply):
            return reply(json.loads(request.content))
        return httpx.Response(200, json=reply) if isinstance(reply, dict) else reply


def llm(style="openai", **fields):
    return {"base_url": "http://model.test/v1", "style": style, "model": "m", **fields}


class Server:
    """HTTP/1.1 on loopback. `handle(payload)` is async, and gives a response, or `None` to hang up."""

    def __init__(self, handle):
        self.handle, self.requests, self.connections = handle, [], 0
        self.hangups, self._hangups = 0, trio.lowlevel.ParkingLot()

    async def all_hung_up(self):
        with trio.fail_after(5):
            while self.hangups < self.connections:
                await self._hangups.park()

    async def serve(self, stream):
        self.connections += 1
        with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while await self._exchange(stream):
                pass
        self.hangups += 1
        self._hangups.unpark_all()

    async def _exchange(self, stream):
        http, body = h11.Connection(h11.SERVER), b""
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await stream.receive_some())
            elif isinstance(event, h11.Request):
                self.requests.append(event)
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                return False
        complete = False

        async def watch():
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.receive_some()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            with contextlib.suppress(trio.BrokenResourceError):
                if response := await self.handle(json.loads(body)):
                    headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-length"]
                    await stream.send_all(http.send(h11.Response(status_code=response.status_code, headers=headers)))
                    async with contextlib.aclosing(aiter(response.stream)) as pieces:
                        async for piece in pieces:
                            await stream.send_all(http.send(h11.Data(piece)))
                    complete = True
            nursery.cancel_scope.cancel()
        if complete:
            await stream.send_all(http.send(h11.EndOfMessage()))
        return complete


async def listening(nursery, handler, tls=None):
    """Serve on a free loopback port, and give its number."""
    serve = (
        functools.partial(trio.serve_ssl_over_tcp, ssl_context=tls, https_compatible=True) if tls else trio.serve_tcp
    )
    [listener] = await nursery.start(functools.partial(serve, handler, 0, host="127.0.0.1"))
    return getattr(listener, "transport_listener", listener).socket.getsockname()[1]


async def serving(nursery, handle, tls=None):
    server = Server(handle)
    port = await listening(nursery, server.serve, tls)
    server.url = f"http{'s' if tls else ''}://127.0.0.1:{port}/v1"
    return server


async def streamed(subject, **options):
    """Run with a listener. Gives the result, and the events."""
    async with subject.stream("go", **options) as stream:
        seen = [event async for event in stream]
    return stream.result, seen


def deltas(seen):
    return [event.delta for event in seen if event.type == "text"]
