"""A remote agent as a tool, over A2A 1.0's JSON-RPC."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from .._util._callbacks import on_trio
from .._values._errors import ConfigError, ToolnexusError, describe
from .._values._results import ToolResult, pending
from .._values._tool_context import ToolContext
from ._secrets import Secrets
from ._tool import Tool

CARD_PATH = "/.well-known/agent-card.json"
CANCEL_SECONDS = 2  # how long a cancelled call waits for the task's id, and then again for the remote agent's reply
LONGEST_POLL_SECONDS = 1
POLL_FAILURES = 5  # in a row, before the call gives up
_VERDICTS = {"yes": True, "no": False}

_YES_OR_NO = ("approval", "unknown_outcome")  # the kinds of request at whose yes a remote call runs
_SCHEMA = {
    "type": "object",
    "properties": {
        "prompt": {"type": "string", "description": "The whole task. The agent sees nothing of your conversation."},
        "task_id": {"type": "string", "description": "Only to answer a task that has asked you for input."},
    },
    "required": ["prompt"],
    "additionalProperties": False,
}


def a2a_tool(
    url: str,
    *,
    name: str = "remote_agent",
    description: str | None = None,
    headers: Mapping[str, str] | None = None,
    approval: bool = False,
    timeout_ms: float | None = None,
) -> Tool:
    """Make a tool that gives a task to another agent over A2A, and waits for the answer.

    `url` is the base address of the remote agent, or the address of its card. In `url` and `headers`, `${NAME}` is an
    environment variable, read at each call. Cancelling the call cancels the remote task.

    The model may answer the remote agent's questions by itself. To answer an approval request, the model needs a
    person's approval.

    After a cancel, the tool waits up to 4 s for the remote agent to confirm it. An approved answer is sent only if the
    task still waits for the requests that the person was shown.
    """
    if not (isinstance(url, str) and url.lower().startswith(("http://", "https://", "${"))):
        raise ConfigError(f"tool {name!r}: url must start with http:// or https://")
    if not (isinstance(headers, Mapping | None) and all(isinstance(value, str) for value in (headers or {}).values())):
        raise ConfigError(f"tool {name!r}: headers must map names to strings")
    fixed = dict(headers or {})

    @on_trio
    async def call(args: dict[str, Any], ctx: ToolContext) -> ToolResult:
        secrets = Secrets()
        try:
            filled = {key: secrets.header(key, secrets.expand(value)) for key, value in fixed.items()}
            remote = await _Remote.find(secrets.expand(url), filled)
            result = await remote.ask(args["prompt"], args.get("task_id"), is_approved=ctx.answer is not None)
        except Exception as error:  # not logged: it may quote a header
            result = ToolResult(f"the remote agent failed: {describe(error)}", True)
        return attrs.evolve(result, output=secrets.hide(result.output))

    about = "Give a task to a remote agent, and get its answer." if description is None else description
    return Tool(name, about, _SCHEMA, "a2a", call, approval=approval, timeout_ms=timeout_ms)


class _Camel(msgspec.Struct, rename="camel"):
    pass


class _Interface(_Camel):
    url: str
    protocol_binding: str = ""
    protocol_version: str = "1.0"
    tenant: str = ""


class _Card(_Camel):
    supported_interfaces: list[_Interface] = []


class _Part(_Camel):
    text: str | None = None
    data: Any = None
    url: str | None = None
    filename: str = ""
    media_type: str = ""

    def shown(self) -> str:
        if self.data is not None:
            return msgspec.json.encode(self.data).decode()
        about = " ".join(filter(None, ["file", self.filename, self.media_type, self.url]))
        return f"[{about}]" if self.text is None else self.text


class _Content(_Camel):
    """A message or an artifact."""

    parts: list[_Part] = []

    def shown(self) -> str:
        """Text parts are joined as they are, since a streamed artifact has one for each delta."""
        return "".join(part.shown() if part.text is not None else f"\n{part.shown()}\n" for part in self.parts).strip()


class _Status(_Camel):
    state: str
    message: _Content | None = None


class _Task(_Camel):
    id: str
    status: _Status
    context_id: str = ""
    artifacts: list[_Content] = []

    @property
    def state(self) -> str:
        return self.status.state.removeprefix("TASK_STATE_").lower()

    @property
    def asking(self) -> list[_Part]:
        return self.status.message.parts if self.status.message and self.state == "input_required" else []

    def request_ids(self, *kinds: str) -> list[str]:
        """The ids of the open requests, as a toolnexus server lists them."""
        for part in self.asking:
            match part.data:
                case {"requests": list(asked)}:
                    requests = (each for each in asked if isinstance(each, dict))
                    return [str(each.get("requestId")) for each in requests if not kinds or each.get("kind") in kinds]
        return []

    @property
    def reference(self) -> str:
        """The `task_id` that the model is given.

        It includes the open approvals. A person approves a call's arguments, so that approval cannot be reused for a
        later request, even after a restart.
        """
        approvals = " ".join(self.request_ids(*_YES_OR_NO))
        return f"{self.id}#{hashlib.sha256(approvals.encode()).hexdigest()[:12]}" if approvals else self.id

    def result(self) -> ToolResult:
        said = self.status.message.shown() if self.status.message else ""
        made = "\n\n".join(filter(None, (artifact.shown() for artifact in self.artifacts)))
        metadata = {"taskId": self.id, "contextId": self.context_id, "state": self.status.state}
        if self.state == "completed":
            return ToolResult(made or said, False, metadata)
        if self.state == "input_required":
            return ToolResult(
                f"{said}\n[It needs input. To answer, call again with task_id {self.reference}]", False, metadata
            )
        return ToolResult("\n".join(filter(None, [f"[{self.state}]", said, made])), True, metadata)


class _Sent(_Camel):
    task: _Task | None = None
    message: _Content | None = None


@attrs.frozen(repr=False)
class _Remote:
    interface: _Interface
    headers: dict[str, str]

    @classmethod
    async def find(cls, url: str, headers: dict[str, str]) -> "_Remote":
        import httpx

        given = httpx.URL(url)
        card_url = given if given.path.endswith(".json") else given.copy_with(path=given.path.rstrip("/") + CARD_PATH)
        what = (
            f"its card at {card_url.copy_with(userinfo=b'', query=None)} (give the agent's base address, or its card's)"
        )
        card = msgspec.convert(await _fetch(httpx.Request("GET", card_url, headers=headers), what), _Card)
        for interface in card.supported_interfaces:
            if interface.protocol_binding.upper() == "JSONRPC" and interface.protocol_version.startswith("1"):
                target = card_url.join(interface.url)
                if headers and (target.scheme, target.netloc) != (given.scheme, given.netloc):
                    origin = f"{target.scheme}://{target.netloc.decode()}"
                    raise ToolnexusError(f"its card points to {origin}, and the headers are only for the given address")
                return cls(msgspec.structs.replace(interface, url=str(target)), headers)
        raise ToolnexusError("its card offers no JSON-RPC interface of A2A 1.0")

    async def ask(self, prompt: str, task_id: str | None, *, is_approved: bool) -> ToolResult:
        import trio

        message: dict[str, Any] = {"messageId": os.urandom(16).hex(), "role": "ROLE_USER", "parts": [{"text": prompt}]}
        if task_id:
            waiting = await self._get(re.sub(r"#[0-9a-f]{12}$", "", task_id))
            if waiting.state not in ("input_required", "auth_required") or task_id != waiting.reference:
                now = (await self._wait(waiting)).result()
                return attrs.evolve(now, output=f"[Your answer was not sent. The task now says:]\n{now.output}")
            if approvals := waiting.request_ids(*_YES_OR_NO):
                if (verdict := _VERDICTS.get(prompt.strip().rstrip(".!").lower())) is None:
                    return ToolResult('the task waits for an approval: the prompt must be "yes" or "no"', True)
                if not is_approved:
                    question = "".join(part.text or "" for part in waiting.asking)
                    return pending(prompt=f"The remote agent asks: {question}")
                message["parts"] = [{"data": {"requestId": id, "approved": verdict}} for id in approvals]
            elif questions := waiting.request_ids():  # by id too: bare text could answer an approval that comes next
                message["parts"] = [{"data": {"requestId": id, "answer": prompt}} for id in questions]
            message |= {"taskId": waiting.id, "contextId": waiting.context_id}
        sent = _Sent()
        try:
            await self._send(message, sent)
            if sent.task is None:
                return ToolResult(sent.message.shown() if sent.message else "")
            return (await self._wait(sent.task)).result()
        except BaseException:
            if sent.task:
                with trio.move_on_after(CANCEL_SECONDS, shield=True), contextlib.suppress(Exception):
                    await self._rpc("CancelTask", id=sent.task.id)
            raise

    async def _send(self, message: dict[str, Any], sent: _Sent) -> None:
        """Send the message, and fill in `sent`.

        A cancellation waits briefly for the reply, which has the id to cancel.
        """
        import trio

        from .._util._tasks import plain_nursery

        sending = trio.CancelScope(shield=True)

        async def send() -> None:
            with sending:
                result = await self._rpc("SendMessage", message=message, configuration={"returnImmediately": True})
                reply = msgspec.convert(result, _Sent)
                sent.task, sent.message = reply.task, reply.message
            nursery.cancel_scope.cancel()

        await trio.lowlevel.checkpoint_if_cancelled()
        async with plain_nursery() as nursery:
            nursery.start_soon(send)
            try:
                await trio.sleep_forever()
            finally:
                sending.deadline = trio.current_time() + CANCEL_SECONDS

    async def _wait(self, task: _Task) -> _Task:
        """Poll the task. Every server has `GetTask`, and unlike a stream, polling survives a lost connection."""
        import httpx
        import trio

        delay, failures = 0.02, 0
        while task.state in ("submitted", "working"):
            await trio.sleep(LONGEST_POLL_SECONDS if failures else delay)
            delay = min(delay * 1.5, LONGEST_POLL_SECONDS)
            try:
                task, failures = await self._get(task.id), 0
            except (httpx.TransportError, _Unavailable):
                if (failures := failures + 1) == POLL_FAILURES:
                    raise
        return task

    async def _get(self, task_id: str) -> _Task:
        return msgspec.convert(await self._rpc("GetTask", id=task_id, historyLength=0), _Task)

    async def _rpc(self, method: str, **params: Any) -> Any:
        import httpx

        params |= {"tenant": self.interface.tenant} if self.interface.tenant else {}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        request = httpx.Request("POST", self.interface.url, headers={"A2A-Version": "1.0", **self.headers}, json=body)
        match await _fetch(request, method):
            case {"result": result}:
                return result
            case {"error": {"message": message, "code": code}}:
                raise ToolnexusError(f"{method} gave error {code}: {message}")
        raise ToolnexusError(f"the reply to {method} is not JSON-RPC")


class _Unavailable(ToolnexusError):
    """An HTTP status that may be temporary."""


async def _fetch(request: Any, what: str) -> Any:
    from ._web import MAX_BODY_BYTES, exchange

    response, text, cut = await exchange(request, proxies=True)
    if not response.is_success:
        kind = _Unavailable if response.status_code in (429, 502, 503, 504) else ToolnexusError
        raise kind(f"{what} gave HTTP {response.status_code} {response.reason_phrase}: {text[:300]}")
    if cut:
        raise ToolnexusError(f"{what} gave more than {MAX_BODY_BYTES:,} bytes")
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        raise ToolnexusError(f"{what} gave no JSON: {text[:100]!r}") from None
