"""Test agents without a network: a scripted model, a loopback HTTP endpoint, and the replay of a saved history."""

import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import h11
import trio

from ._util._callbacks import invoke, on_trio
from ._util._either_loop import callable_from_asyncio
from ._util._lazy import lazy_names
from ._util._tasks import plain_nursery, start_and_wait
from ._values._errors import ConfigError, ProviderError, describe
from .models._in_process import USAGE_DETAILS
from .models._wire._openai import FILLER
from .tools._compactor import replies_in

if TYPE_CHECKING:
    from ._conversations._replaying import replay
else:
    __getattr__, __dir__ = lazy_names(__name__, {".._conversations._replaying": "replay"})

__all__ = ["Endpoint", "ScriptedModel", "open_endpoint", "replay", "tool_call"]

_USAGE = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
_ERRORS = {  # OpenAI's status and code for a `ProviderError.reason`
    "api_key": (401, "invalid_api_key"),
    "quota": (429, "insufficient_quota"),
    "model": (404, "model_not_found"),
    "address": (404, None),
    "too_long": (400, "context_length_exceeded"),
}
_CALL_ID = re.compile(r"step(\d+)_[0-9a-f]{12}")


def tool_call(name: str, /, **arguments: Any) -> dict[str, Any]:
    """Make a script step that calls a tool. A list of such steps is one reply with several calls."""
    return {"name": name, "arguments": arguments}


class ScriptedModel:
    """A model that replies from a script. Pass it as `in_process=`, or to `open_endpoint`.

    `script` is a list of steps, or a mapping from model names to such lists.

    A conversation that has had n replies gets step n, so one script serves any number of agents at once. A step is
    text, a `tool_call`, a list of them, a whole in-process reply, an exception to raise, or a function of the
    request, sync or async, that returns one of those. A reply with no `usage` of its own is billed `usage`:
    by default 10 + 5 tokens, and no cost.

    Replies that `compactor` has removed still count. If a hook of your own removes replies, the script finds its place
    from the newest remaining tool call, unless you chose that call's `id`.
    """

    def __init__(
        self, script: Sequence[Any] | Mapping[str, Sequence[Any]], *, usage: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(script, str):
            raise ConfigError("a script is a list of steps, not a string: put the text in a list")
        self._script, self._usage = script, _USAGE if usage is None else usage
        self.requests: list[dict[str, Any]] = []
        on_trio(self)

    @callable_from_asyncio  # for a model of the user's that wraps this one
    async def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        self.requests.append(request)
        await trio.lowlevel.checkpoint()
        steps = self._script.get(request["model"], ()) if isinstance(self._script, Mapping) else self._script
        number = _replies_so_far(request["messages"])
        if number >= len(steps):
            raise ProviderError(f"the script for {request['model']!r} has no step {number + 1}", status=400)
        step = await invoke(steps[number], request) if callable(steps[number]) else steps[number]
        match step:
            case BaseException():
                raise step
            case str():
                step = {"content": step}
            case {"name": _}:
                step = {"tool_calls": [step]}
            case list():
                step = {"tool_calls": step}
        reply = {"usage": self._usage, **step}
        if isinstance(calls := reply.get("tool_calls"), list):
            reply["tool_calls"] = [
                {"id": f"step{number}_{os.urandom(6).hex()}", **call} if isinstance(call, dict) else call
                for call in calls
            ]
        return reply


def _replies_so_far(messages: list[dict[str, Any]]) -> int:
    """Count the model's replies in the transcript.

    Using only the transcript works for any agent, and for a run restored in another process. If the compactor removed
    replies, its note says how many. If another hook did, the id of a remaining call tells which step made that call.
    """
    counted = by_id = 0
    for message in messages:
        if message.get("content") != FILLER:
            counted += replies_in(message)
            by_id += message["role"] == "assistant"
        for call in message.get("tool_calls") or ():
            if match := _CALL_ID.fullmatch(str(call.get("id"))):
                by_id = int(match[1]) + 1
    return max(counted, by_id)


class Endpoint:
    """An OpenAI-style chat endpoint, from `open_endpoint`. To use it, pass `llm=endpoint.llm`."""

    def __init__(self, generate: Callable[[dict[str, Any]], Any], port: int, chunk_delay_ms: float) -> None:
        self.base_url = f"http://127.0.0.1:{port}/v1"
        self.llm: dict[str, Any] = {"base_url": self.base_url, "style": "openai", "model": "test", "retries": 0}
        self.connections = 0  # accepted so far
        self.open_connections = 0
        self._generate = generate
        self._chunk_delay = chunk_delay_ms / 1000
        self._changed = trio.Event()

    async def wait_until_disconnected(self) -> None:
        """Return once every client has closed its connections."""
        while self.open_connections:
            await self._changed.wait()

    async def _serve(self, stream: trio.SocketStream) -> None:
        self.connections += 1
        self.open_connections += 1
        http = h11.Connection(h11.SERVER)
        try:
            with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
                async with plain_nursery() as nursery:
                    # Reading goes on during a reply, so that a client that hangs up cancels the model.
                    body = bytearray()
                    async for data in stream:
                        if http.our_state is h11.DONE:
                            http.start_next_cycle()
                        http.receive_data(bytes(data))
                        while (event := http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                            if isinstance(event, h11.Data):
                                body += event.data
                            elif isinstance(event, h11.EndOfMessage):
                                nursery.start_soon(self._answer, stream, http, json.loads(body))
                                body = bytearray()
                    nursery.cancel_scope.cancel()
        finally:
            self.open_connections -= 1
            self._changed.set()
            self._changed = trio.Event()

    async def _answer(self, stream: trio.SocketStream, http: h11.Connection, payload: dict[str, Any]) -> None:
        status, kind = 200, "text/event-stream" if payload.get("stream") else "application/json"
        try:
            reply = await invoke(self._generate, {"tools": [], **payload}, blocking=True)
            pieces = _chunks(reply) if payload.get("stream") else iter([json.dumps(_completion(reply))])
        except Exception as error:
            status, code = _ERRORS.get(str(getattr(error, "reason", None)), (500, None))
            status, kind = getattr(error, "status", None) or status, "application/json"
            pieces = iter([json.dumps({"error": {"message": describe(error), "code": code}})])
        await stream.send_all(http.send(h11.Response(status_code=status, headers=[("content-type", kind)])))
        for piece in pieces:
            await stream.send_all(http.send(h11.Data(piece.encode())))
            if kind == "text/event-stream":
                await trio.sleep(self._chunk_delay)
        await stream.send_all(http.send(h11.EndOfMessage()))


@contextlib.asynccontextmanager
async def open_endpoint(
    generate: Callable[[dict[str, Any]], Any], *, chunk_delay_ms: float = 0
) -> AsyncIterator[Endpoint]:
    """Serve an in-process model over HTTP on a free loopback port. A streamed reply is sent word by word.

    The model receives the whole body of each request. If the model raises `ProviderError`, the HTTP reply has that
    error's status and reason.
    """
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    endpoint = Endpoint(generate, listeners[0].socket.getsockname()[1], chunk_delay_ms)
    async with plain_nursery() as nursery:
        await start_and_wait(nursery, trio.serve_listeners, endpoint._serve, listeners)
        yield endpoint
        nursery.cancel_scope.cancel()


def _completion(reply: Mapping[str, Any]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.get("content")}
    if reply.get("reasoning"):
        message["reasoning_content"] = reply["reasoning"]
    for index, call in enumerate(reply.get("tool_calls") or ()):
        arguments = call.get("arguments", {})
        function = {
            "name": call["name"],
            "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
        }
        entry = {"index": index, "id": call.get("id", ""), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    return {"choices": [choice], "usage": _in_openais_shape(reply.get("usage"))}


def _in_openais_shape(usage: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if usage is None:
        return None
    shaped = dict(usage)
    for name, (group, name_in_group) in USAGE_DETAILS.items():
        if name in shaped:
            shaped[group] = {**(shaped.get(group) or {}), name_in_group: shaped.pop(name)}
    if isinstance(shaped.get("cost"), Decimal):
        shaped["cost"] = float(shaped["cost"])
    return shaped


def _chunks(reply: Mapping[str, Any]) -> Iterator[str]:
    completion = _completion(reply)
    [choice] = completion["choices"]
    deltas = [
        {field: word}
        for field in ("reasoning_content", "content")
        for word in re.findall(r"\S+\s*|\s+", choice["message"].get(field) or "")
    ]
    deltas += [{"tool_calls": [call]} for call in choice["message"].get("tool_calls", ())]
    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    chunks.append({"choices": [last], "usage": completion["usage"]})
    return iter([*(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks), "data: [DONE]\n\n"])
