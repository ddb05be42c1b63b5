"""What a tool gives back: a result, or a request for an answer."""

import copy
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import attrs

from ._errors import ConfigError
from ._media import to_content
from ._text import encodable


def _none_or(kind: type) -> Any:
    """A validator. A journal would take a value of another type, and then fail to read it back."""

    def check(owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value is not None and not isinstance(value, kind):
            name = f"{type(owner).__name__}.{field.name}"
            raise ConfigError(f"{name} must be a {kind.__name__} or None, not {type(value).__name__}")

    return check


def _parts(media: Iterable[Any] | None) -> list[dict[str, Any]] | None:
    """`Image` and `Document` objects, as the parts of a message."""
    if not media:
        return None
    contents = ([each] if isinstance(each, dict) else to_content([each]) for each in media)
    return [part for it in contents for part in ([{"type": "text", "text": it}] if isinstance(it, str) else it)]


@attrs.frozen
class ToolResult:
    """The result of a tool call.

    The model sees `output`, followed by the images and documents in `media`. `metadata` is only for your program.
    """

    output: str
    is_error: bool = attrs.field(default=False, converter=bool)
    metadata: dict[str, Any] | None = attrs.field(default=None, validator=_none_or(dict))
    media: list[dict[str, Any]] | None = attrs.field(default=None, converter=_parts, kw_only=True, repr=False)


def fit(result: ToolResult, limit: int) -> ToolResult:
    """The result as a transcript can hold it."""
    output = result.output
    if len(output) > limit:
        output = f"{output[:limit]}\n[output cut: {len(output) - limit} more characters, over max_tool_output_chars]"
    output = encodable(output)
    return result if output is result.output else attrs.evolve(result, output=output)


@attrs.frozen(kw_only=True)
class Request:
    """A question to a person, for which one tool call waits.

    The runtime sets `id`, `path`, `agent`, `tool`, `args` and `call_id`. `path` is the id of the asking handle, split
    at "/". `expires_at` is in seconds since the epoch.
    """

    id: str = ""
    kind: str = "approval"
    prompt: str = ""
    url: str | None = None
    data: Any = None
    expires_at: float | None = None
    path: list[str] = attrs.Factory(list)
    tool: str = ""
    args: dict[str, Any] = attrs.Factory(dict)
    call_id: str = ""
    agent: str = ""


def for_host(request: Request) -> Request:
    """Copy a request, so that one reader's changes do not affect other readers."""
    return attrs.evolve(request, path=list(request.path), args=copy.deepcopy(request.args))


def top_agent_of(request: Request) -> str:
    """The name of the agent whose run has asked. Several agents may keep their conversations in one store."""
    return request.path[1].rpartition(".")[0] if len(request.path) > 1 else "root"


@attrs.frozen
class Answer:
    """The reply to the `Request` with this `id`.

    If `ok` is false, the call is declined and the model is told the `reason`. If `ok` is true and `args` is given, the
    call runs with those arguments instead. They are validated and checked by the guardrails, and the model is told of
    the change. `message_id` is your own id for the message that brought the answer, which a store keeps with it.
    """

    id: str
    ok: bool = attrs.field()
    data: Any = None
    reason: str | None = attrs.field(default=None, validator=_none_or(str))
    args: dict[str, Any] | None = attrs.field(default=None, validator=_none_or(dict), kw_only=True)
    message_id: str | None = attrs.field(default=None, validator=_none_or(str), kw_only=True, eq=False, repr=False)

    @ok.validator
    def _only_a_bool(self, _: object, value: object) -> None:
        if not isinstance(value, bool):
            raise ConfigError(f"Answer.ok must be True or False, not {value!r}")


@attrs.frozen
class Pending(ToolResult):
    """A tool result that opens a request. It is a separate type so that a tool's data cannot be mistaken for it."""

    request: Request = attrs.field(kw_only=True)


def pending(
    *,
    kind: str = "approval",
    prompt: str = "",
    url: str | None = None,
    data: Any = None,
    expires_at: float | datetime | str | None = None,
) -> ToolResult:
    """Make a tool call wait for a person's answer.

    Return the value from a tool or a guardrail, or as the `result` of `before_tool`. `expires_at` is seconds since the
    epoch, a datetime or an ISO 8601 string. After that time the request counts as declined.
    """
    if not (isinstance(kind, str) and isinstance(prompt, str) and isinstance(url, str | None)):
        raise ConfigError("the kind, prompt and url of a request must be strings; put other values in data")
    if isinstance(expires_at, str):
        expires_at = datetime.fromisoformat(expires_at)
    if expires_at is not None:
        expires_at = expires_at.timestamp() if isinstance(expires_at, datetime) else float(expires_at)
    request = Request(kind=kind, prompt=prompt, url=url, data=data, expires_at=expires_at)
    return Pending(f"[pending] {prompt}", True, {"pending": request}, request=request)
