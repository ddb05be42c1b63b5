"""A2A's requests as far as the server reads them, its errors, and what a message means to an agent."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import attrs
import msgspec

from .... import Answer, ConfigError, Request
from .._http import encode
from .._input import YES_OR_NO, Part, answer_to, medium

PARSE_ERROR, INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
NO_SUCH_TASK, NOT_CANCELABLE, NO_PUSH, UNSUPPORTED = -32001, -32002, -32003, -32004
BAD_CONTENT_TYPE, BAD_VERSION = -32005, -32009
REASONS = {
    NO_SUCH_TASK: "TASK_NOT_FOUND",
    NOT_CANCELABLE: "TASK_NOT_CANCELABLE",
    NO_PUSH: "PUSH_NOTIFICATION_NOT_SUPPORTED",
    UNSUPPORTED: "UNSUPPORTED_OPERATION",
    BAD_CONTENT_TYPE: "CONTENT_TYPE_NOT_SUPPORTED",
    BAD_VERSION: "VERSION_NOT_SUPPORTED",
}
_YES, _NO = ("yes", "approve", "approved"), ("no", "decline", "declined")
_STATES = "UNSPECIFIED|SUBMITTED|WORKING|COMPLETED|FAILED|CANCELED|INPUT_REQUIRED|REJECTED|AUTH_REQUIRED"
_ENUMS = {  # in the order of their numbers
    "role": ["ROLE_UNSPECIFIED", "ROLE_USER", "ROLE_AGENT"],
    "status": [f"TASK_STATE_{state}" for state in _STATES.split("|")],
}

T = TypeVar("T")


@attrs.define
class RpcError(Exception):
    code: int
    message: str
    status: int = 200  # of the HTTP response


def read_params(params: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.convert(_canonical(msgspec.json.decode(params)), kind, strict=False)
    except (ValueError, RecursionError) as error:
        raise RpcError(INVALID_PARAMS, f"the params do not fit: {error}") from None


def _canonical(value: Any, field: str = "") -> Any:
    """ProtoJSON in its usual spelling. It also allows proto field names, nulls, enum numbers and URL-safe base64."""
    match value:
        case _ if field in ("data", "metadata"):  # the client's own values
            return value
        case dict():
            fields = ((re.sub("_([a-z])", lambda found: found[1].upper(), name), each) for name, each in value.items())
            return {name: _canonical(each, name) for name, each in fields if each is not None}
        case list():
            return [_canonical(each) for each in value]
        case int() if value in range(len(_ENUMS.get(field, ()))):
            return _ENUMS[field][value]
        case str() if field == "raw":
            return value.replace("-", "+").replace("_", "/") + "=" * (-len(value) % 4)
    return value


class _Camel(msgspec.Struct, rename="camel"):
    pass


class Call(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    method: str
    id: str | int | float | None = None
    params: msgspec.Raw = msgspec.Raw(b"{}")


class MessagePart(_Camel):
    text: str | None = None
    raw: bytes | None = None
    url: str | None = None
    data: Any = None
    media_type: str | None = None

    def part(self) -> Part:
        if self.text is not None:
            return self.text
        if self.data is not None:
            return encode(self.data).decode()
        if self.raw is None and self.url is None:
            raise ConfigError("a part must have one of text, raw, url and data")
        return medium(self.media_type, data=self.raw, url=self.url)


class Message(_Camel):
    message_id: Annotated[str, msgspec.Meta(min_length=1)]
    role: Literal["ROLE_USER"]
    parts: Annotated[list[MessagePart], msgspec.Meta(min_length=1)]
    context_id: str | None = None
    task_id: str | None = None

    def named_requests(self) -> list[object]:
        """The `requestId` of each data part, with `None` where a part has none. Text alone names none."""
        payloads = (part.data for part in self.parts if part.data is not None)
        return [payload.get("requestId") if isinstance(payload, dict) else None for payload in payloads] or [None]

    def answers(self, requests: list[Request]) -> list[Answer]:
        """Each data part answers the request with its `requestId`, or all of them. Without one, the text does."""
        payloads = [part.data for part in self.parts if part.data is not None]
        if not payloads:
            text = "\n".join(part.text for part in self.parts if part.text)
            return [_answer_in_words(request, text) for request in requests]
        by_id, answers = {request.id: request for request in requests}, {}
        for payload in payloads:
            id = payload.get("requestId") if isinstance(payload, dict) else None
            if id is not None and str(id) not in by_id:
                raise ConfigError(f"the task has no open request {id!r:.80}")
            if id is None and len(requests) > 1 and isinstance(payload, dict) and "editedArgs" in payload:
                raise ConfigError("the task has several requests, so editedArgs needs a requestId")
            for request in requests if id is None else [by_id[str(id)]]:
                if request.id in answers:
                    raise ConfigError(f"the message answers the request {request.id} twice")
                is_wrapped = request.kind not in YES_OR_NO and id is not None
                answers[request.id] = answer_to(request, payload.get("answer") if is_wrapped else payload)
        return list(answers.values())


def _answer_in_words(request: Request, text: str) -> Answer:
    if request.kind not in YES_OR_NO:
        return answer_to(request, text)
    if (word := text.strip().rstrip(".!").lower()) not in (*_YES, *_NO):
        raise ConfigError('the task waits for an approval: send "yes", "no", or the data part {"approved": true}')
    return answer_to(request, word in _YES)


class Configuration(_Camel):
    return_immediately: bool = False
    task_push_notification_config: Any = None


class SendParams(_Camel):
    message: Message
    configuration: Configuration | None = None


class TaskParams(_Camel):
    id: str


class ListParams(_Camel):
    context_id: str | None = None
    status: Annotated[str, msgspec.Meta(pattern=f"^TASK_STATE_({_STATES})$")] | None = None
    page_size: Annotated[int, msgspec.Meta(ge=1, le=100)] = 50
    page_token: Annotated[str, msgspec.Meta(pattern=r"^[0-9]{0,40}$")] = ""
    status_timestamp_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    include_artifacts: bool = False

    @property
    def state(self) -> str | None:
        """The state that is asked for, if any."""
        return None if self.status in (None, "TASK_STATE_UNSPECIFIED") else str(self.status).removeprefix("TASK_STATE_")
