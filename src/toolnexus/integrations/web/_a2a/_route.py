"""`POST /a2a`, and the agent's card."""

import time
from collections.abc import Iterator
from typing import Any, TypeVar

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .... import ConfigError
from ....agents import Agent, DoneEvent, Event, RetryEvent, TextEvent, UsageEvent
from .._access import Access
from .._http import Emit, event_stream, explain, json_response, read_json
from .._input import UnsupportedMedia
from .._turn import is_top
from . import _types as t
from ._task import ARTIFACT, Json, Task, TaskId
from ._tasks import Tasks
from ._types import RpcError

T = TypeVar("T")

POLL_SECONDS = 0.5  # for a task that another replica runs
_INPUT_MODES = [
    "text/plain",
    "application/json",
    "application/pdf",
    "image/png",
    "image/jpeg",
    "image/gif",
    "image/webp",
]


def routes(agent: Agent[Any], *, is_authenticated: bool) -> list[Route]:
    tasks = Tasks()

    async def card(request: Request) -> Response:
        scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme
        url = str(request.url.replace(scheme=scheme, path=f"{request.scope.get('root_path', '')}/a2a", query=""))
        return json_response(_card(agent, url, is_authenticated))

    async def endpoint(request: Request) -> Response:
        id = None
        try:
            call = await _read_call(request)
            id = call.id
            version = request.headers.get("a2a-version") or request.query_params.get("A2A-Version") or "0.3"
            if version.split(".")[:2] not in (["1"], ["1", "0"]):
                hint = "this server speaks A2A 1.0, so send the header 'A2A-Version: 1.0'"
                raise RpcError(t.BAD_VERSION, f"version {version!r:.40} is not supported: {hint}")
            return await _Call(tasks, Access.of(request), call).respond()
        except Exception as error:
            refusal = _as_rpc_error(error)
            return json_response(_error(id, refusal), refusal.status)

    return [Route("/.well-known/agent-card.json", card), Route("/a2a", endpoint, methods=["POST"])]


def _card(agent: Agent[Any], url: str, is_authenticated: bool) -> Json:
    about = {"name": agent.name, "description": agent.does or agent.name}
    security = {
        "securitySchemes": {"bearer": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}},
        "securityRequirements": [{"schemes": {"bearer": {"list": []}}}],
    }
    return {
        **about,
        "version": "1",
        "supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}],
        "capabilities": {"streaming": True, "pushNotifications": False},
        "defaultInputModes": _INPUT_MODES,
        "defaultOutputModes": ["application/json" if agent.output else "text/plain"],
        "skills": [{"id": agent.name, **about, "tags": [agent.name]}],
        **(security if is_authenticated else {}),
    }


async def _read_call(request: Request) -> t.Call:
    try:
        return await read_json(request, t.Call)
    except ConfigError as error:
        is_json = isinstance(error.__cause__, msgspec.ValidationError)
        raise RpcError(t.INVALID_REQUEST if is_json else t.PARSE_ERROR, str(error)) from None


def _as_rpc_error(error: Exception) -> RpcError:
    match error:
        case RpcError():
            return error
        case UnsupportedMedia():
            return RpcError(t.BAD_CONTENT_TYPE, str(error))
        case HTTPException():
            status, message = error.status_code, error.detail
        case _:
            status, message = explain(error)
    if status in (400, 404):
        return RpcError(t.INVALID_PARAMS, message)
    return RpcError(t.INTERNAL_ERROR, message, status if status in (429, 503) else 200)


def _error(id: object, error: RpcError) -> Json:
    fields: Json = {"code": error.code, "message": error.message}
    if reason := t.REASONS.get(error.code):
        info = {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "domain": "a2a-protocol.org"}
        fields["data"] = [info]
    return {"jsonrpc": "2.0", "id": id, "error": fields}


class _Call:
    def __init__(self, tasks: Tasks, access: Access, call: t.Call) -> None:
        self._tasks, self._access, self._call = tasks, access, call

    async def respond(self) -> Response:
        tasks, access, method = self._tasks, self._access, self._call.method
        match method:
            case "SendMessage" | "SendStreamingMessage":
                params = self._params(t.SendParams)
                settings = params.configuration or t.Configuration()
                if settings.task_push_notification_config:
                    raise RpcError(t.NO_PUSH, "push notifications are not supported")
                task = await tasks.send(access, params.message)
                if method == "SendStreamingMessage":
                    return self._stream(task)
                result = {"task": (task if settings.return_immediately else await self._paused(task)).as_json()}
            case "SubscribeToTask":
                if (task := await tasks.get(access, self._task_id())).is_final:
                    raise RpcError(t.UNSUPPORTED, "the task has ended: use GetTask")
                return self._stream(task)
            case "GetTask":
                result = (await tasks.get(access, self._task_id())).as_json()
            case "CancelTask":
                result = (await tasks.cancel(access, self._task_id())).as_json()
            case "ListTasks":
                result = await self._list(self._params(t.ListParams))
            case "GetExtendedAgentCard":
                raise RpcError(t.UNSUPPORTED, "there is no extended card")
            case _ if "PushNotificationConfig" in method:
                raise RpcError(t.NO_PUSH, "push notifications are not supported")
            case _:
                raise RpcError(t.NO_SUCH_METHOD, f"A2A 1.0 has no method {method!r:.80}")
        return json_response(self._reply(result))

    def _params(self, kind: type[T]) -> T:
        return t.read_params(self._call.params, kind)

    def _task_id(self) -> TaskId:
        return TaskId.parse(self._access, self._params(t.TaskParams).id)

    def _reply(self, result: Json) -> Json:
        return {"jsonrpc": "2.0", "id": self._call.id, "result": result}

    async def _list(self, params: t.ListParams) -> Json:
        page, after, total = await self._tasks.page(self._access, params)
        tasks = [task.as_json(with_artifacts=params.include_artifacts) for task in page]
        return {"tasks": tasks, "nextPageToken": after or "", "pageSize": params.page_size, "totalSize": total}

    async def _paused(self, task: Task) -> Task:
        """Wait until the task has ended or needs input, or its workflow rests, which can be for days."""
        while task.is_under_way and not task.result:
            await (task.turn.wait() if task.turn else anyio.sleep(POLL_SECONDS))
            task = await self._tasks.get(self._access, task.id)
        return task

    def _stream(self, task: Task) -> Response:
        """Hanging up ends only the stream."""
        access, updates = self._access, _Updates(task)

        async def produce(emit: Emit) -> None:
            await emit(self._reply({"task": task.as_json()}))
            try:
                if task.turn:
                    seen = 0
                    while events := await task.turn.events_after(seen):
                        seen += len(events)
                        await emit(*map(self._reply, updates.of(events)))
                elif task.is_under_way and not task.result and access.service.has_mailbox:
                    async with access.chats.attach(access.key(task.id.context), task.id.message_id) as stream:
                        async for event in stream:
                            await emit(*map(self._reply, updates.of([event])))
                await emit(*map(self._reply, updates.last(await self._paused(task))))
            except Exception as error:
                await emit(_error(self._call.id, _as_rpc_error(error)))

        return event_stream(produce)


class _Updates:
    """A task's stream. Its one artifact is the agent's newest reply: each model call replaces the one before."""

    def __init__(self, task: Task) -> None:
        self._task, self._about = task, {"taskId": str(task.id), "contextId": task.id.context}
        self._deltas: list[str] = []  # what the artifact now holds
        self._is_reply_over = False

    def status(self, task: Task) -> Json:
        return {"statusUpdate": {**self._about, "status": task.status()}}

    def of(self, events: list[Event]) -> Iterator[Json]:
        for event in events:
            if self._task.state == "SUBMITTED" and not isinstance(event, DoneEvent):
                self._task = Task(self._task.id, "WORKING", changed_at=time.time())
                yield self.status(self._task)
            if not is_top(event.handle_id):
                continue
            if isinstance(event, UsageEvent | RetryEvent):
                self._is_reply_over = True
            elif isinstance(event, TextEvent):
                if self._is_reply_over:
                    self._deltas, self._is_reply_over = [], False
                yield self._artifact({"text": event.delta}, append=bool(self._deltas))
                self._deltas.append(event.delta)

    def last(self, task: Task) -> Iterator[Json]:
        if answer := task.answer():
            is_sent = answer == {"text": "".join(self._deltas)}
            yield self._artifact({"text": ""} if is_sent else answer, append=is_sent, lastChunk=True)
        yield self.status(task)

    def _artifact(self, part: Json, **flags: bool) -> Json:
        return {"artifactUpdate": {**self._about, "artifact": {"artifactId": ARTIFACT, "parts": [part]}, **flags}}
