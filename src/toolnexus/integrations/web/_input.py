"""What clients of any protocol send: the parts of a message, and answers to requests."""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec

from ... import Answer, ConfigError, Document, Image, Request
from ...agents import TaskResult
from .._agent_tree import is_workflows_question
from ._http import encode

CLIENT_TOOL = "client_tool"  # the kind of a request that a front end answers by running its own tool
YES_OR_NO = ("approval", "unknown_outcome")  # the kinds of request at whose yes a call runs
_ANSWER_FIELDS = ("approved", "editedArgs", "reason", "requestId", "metadata")
Part = str | Image | Document


class UnsupportedMedia(ConfigError):
    """A part of a type that no model is given."""


def medium(media_type: str | None, *, data: bytes | None = None, url: str | None = None) -> Part:
    """A file from its bytes, or from an address. The server never fetches that: the model's provider does."""
    if url is not None and url.startswith("data:"):
        media_type = url.removeprefix("data:")[:100].partition(",")[0]
    kind = (media_type or "").partition(";")[0].strip().lower()
    if kind.startswith("image/"):
        return Image.from_url(url) if url is not None else Image(data or b"", kind)
    if data is not None and (kind.startswith("text/") or kind == "application/json"):
        return Document(data, "text/plain")
    if kind in ("application/pdf", "text/plain"):
        return Document.from_url(url) if url is not None else Document(data or b"", kind)
    raise UnsupportedMedia(f"a part has the media type {kind!r:.80}: send text, an image or a PDF, with its type")


def prompt_of(parts: Sequence[Part]) -> Part | list[Part]:
    if not any(not isinstance(part, str) or part.strip() for part in parts):
        raise ConfigError("the message is empty")
    return parts[0] if len(parts) == 1 else list(parts)


def typed_answer(result: TaskResult[Any]) -> Any:
    """An answer that is more than text, as JSON data. Otherwise `None`."""
    is_typed = result.status == "done" and result.output is not None and result.output != result.text
    return msgspec.json.decode(result.text) if is_typed else None


def fingerprint(message: object) -> str:
    """A `message_id`. It covers the content too, so a message that was edited under its old id is a new one."""
    return hashlib.sha256(encode(message)).hexdigest()[:32]


def says_no(request: Request, reply: Any) -> bool:
    """A workflow reads `ok` off the answer to a question such as "Publish it?", so a plain no must not be `ok`."""
    if isinstance(reply, dict):
        reply = reply.get("approved")
    is_no = reply is False or (isinstance(reply, str) and reply.strip().rstrip(".!").lower() in ("n", "no"))
    return is_no and is_workflows_question(request)


def answer_to(request: Request, payload: Any) -> Answer:
    """A request for a yes or a no takes `{approved, editedArgs?, reason?}`. Any other takes its answer as it is."""
    if request.kind not in YES_OR_NO:
        return Answer(request.id, not says_no(request, payload), payload)
    fields = {"approved": payload} if isinstance(payload, bool) else payload
    if not (isinstance(fields, dict) and isinstance(fields.get("approved"), bool)):
        raise ConfigError(f'the answer to {request.id} must have "approved": true or "approved": false')
    edited, reason = fields.get("editedArgs"), fields.get("reason")
    if not (isinstance(edited, dict | None) and isinstance(reason, str | None)):
        raise ConfigError(f"in the answer to {request.id}, editedArgs must be an object and reason a string")
    if not fields["approved"]:
        return Answer(request.id, False, reason=reason)
    arguments = {name.lower() for name in request.args}
    for name, value in fields.items():  # an edit under a wrong name must not approve the call as it was
        if name not in _ANSWER_FIELDS and (isinstance(value, dict) or name.lower() in arguments):
            raise ConfigError(f"the answer to {request.id} has {name!r:.80}: new arguments go in editedArgs")
    return Answer(request.id, True, args=edited)


def answer_schema(request: Request) -> dict[str, Any] | None:
    """The JSON Schema of what `answer_to` takes, if there is more to it than any value."""
    if request.kind not in YES_OR_NO:
        return None
    fields = {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}}
    return {"type": "object", "properties": fields, "required": ["approved"]}
