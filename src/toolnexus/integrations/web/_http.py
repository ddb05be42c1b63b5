"""What the routes share: JSON in and out, event streams, and errors."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import msgspec
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response

from ... import ConfigError, UnknownRequest
from ...agents import ConversationBusy, HandleStateError, InboxFull
from ...stores import RunLocked
from .._failures import SERVER_FAILED
from ._limits import TooManyRequests

T = TypeVar("T")
Emit = Callable[..., Awaitable[None]]

logger = logging.getLogger("toolnexus")
_encoder = msgspec.json.Encoder(enc_hook=repr)  # a request's `data` may be any object


async def read_json(request: Request, kind: type[T]) -> T:
    """The body as this type. Raises `ConfigError`, whose cause is a `ValidationError` if it was JSON at least."""
    body = (await request.body()).removeprefix(b"\xef\xbb\xbf")
    try:
        # As `Raw` first, since a value that does not fit would hide a syntax error further on.
        return msgspec.json.decode(msgspec.json.decode(body, type=msgspec.Raw), type=kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"the request does not fit: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the body is not valid JSON: {error}") from None


def encode(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:  # half of a surrogate pair, as a model's stream can hold
        import json

        return json.dumps(msgspec.to_builtins(value, enc_hook=repr)).encode()


def json_response(value: object, status: int = 200) -> Response:
    headers = {"cache-control": "no-store"} | ({"retry-after": "1"} if status == 429 else {})
    return Response(encode(value), status, headers, "application/json")


def explain(error: BaseException) -> tuple[int, str]:
    """An HTTP status and a message. What went wrong inside the server is for its log, and not for a client."""
    match error:
        case ConfigError():
            return 400, str(error)
        case UnknownRequest():
            return 404, str(error)
        case ConversationBusy():
            return 409, str(error)
        case RunLocked():
            return 409, "the conversation is busy on another replica: try again later"
        case InboxFull():
            return 429, "the conversation has too many messages waiting: try again later"
        case TooManyRequests():
            return 429, str(error)
        case HandleStateError():
            return 503, "the server is shutting down"
    logger.error("a request failed", exc_info=error)
    return 500, SERVER_FAILED


def event_stream(produce: Callable[[Emit], Awaitable[None]], *, is_endless: bool = False) -> Response:
    """Server-sent events. `produce(emit)` runs until it returns or the client hangs up.

    `await emit(*values)` sends each value as the JSON of one event. When uvicorn is told to stop, an endless stream is
    closed at once, and any other may finish.
    """
    sender, receiver = anyio.create_memory_object_stream[bytes]()

    async def emit(*values: Any) -> None:
        if values:
            await sender.send(b"".join(ServerSentEvent(encode(value).decode(), sep="\n").encode() for value in values))

    async def run() -> None:
        with sender:
            await produce(emit)

    async def close() -> None:  # the response to HEAD starts no stream
        sender.close()
        receiver.close()

    grace = 0 if is_endless else math.inf
    return EventSourceResponse(
        receiver, data_sender_callable=run, background=BackgroundTask(close), sep="\n", shutdown_grace_period=grace
    )
