"""One A2A task: its id, its state at one moment, and its JSON."""

import base64
import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Self

import attrs

from .... import Request
from ....agents import TaskResult
from ..._failures import RESTING, unfinished_words
from .._access import Access
from .._http import encode
from .._input import YES_OR_NO, answer_schema, fingerprint, typed_answer
from .._turn import Turn
from ._types import NO_SUCH_TASK, RpcError

Json = dict[str, Any]

ARTIFACT = "answer"
FINAL = ("COMPLETED", "FAILED", "CANCELED")
STATUSES = {  # of `Submitted`, by state
    "SUBMITTED": ["queued"],
    "WORKING": ["running"],
    "INPUT_REQUIRED": ["pending"],
    "COMPLETED": ["done"],
    "CANCELED": ["interrupted"],
    "FAILED": ["error", "incomplete"],
}
_STATES = {"done": "COMPLETED", "pending": "INPUT_REQUIRED", "interrupted": "CANCELED"}


@attrs.frozen
class TaskId:
    context: str
    message_id: str

    def __str__(self) -> str:
        return f"{self.message_id}.{base64.urlsafe_b64encode(self.context.encode()).decode().rstrip('=')}"

    @classmethod
    def parse(cls, access: Access, text: str) -> Self:
        message_id, _, context = text.partition(".")
        with contextlib.suppress(ValueError):
            id = cls(base64.urlsafe_b64decode(context + "==").decode(), message_id)
            if len(message_id) == 32 and message_id.isalnum() and access.key(id.context) and str(id) == text:
                return id
        raise RpcError(NO_SUCH_TASK, f"there is no task {text!r:.80}")


@attrs.frozen
class Task:
    """A task at one moment. `turn` is set while this process listens to it."""

    id: TaskId
    state: str
    note: str = ""
    result: TaskResult[Any] | None = None
    turn: Turn | None = None
    changed_at: float | None = None  # from the store, or else known only to a process that has seen it start
    waiting_answers: Sequence[str] = ()  # the ids of its answers in the mailbox

    @classmethod
    def of_result(cls, id: TaskId, result: TaskResult[Any]) -> Self:
        if result.status == "pending" and not result.requests:
            return cls(id, "WORKING", RESTING, result)
        note = unfinished_words(result) if result.status in ("error", "incomplete") else ""
        return cls(id, _STATES.get(result.status, "FAILED"), note, result)

    @classmethod
    def of_turn(cls, id: TaskId, turn: Turn) -> Self | None:
        """What a turn that is over has made of its task. `None` if only the conversation can tell."""
        if turn.is_cut or (turn.answers and not turn.has_begun) or (turn.is_stored and not turn.result):
            return None
        if turn.result:
            return cls.of_result(id, turn.result)
        return cls(id, "FAILED", turn.failure[1]) if turn.failure else cls(id, "CANCELED")

    @property
    def is_final(self) -> bool:
        return self.state in FINAL

    @property
    def timestamp(self) -> datetime:
        return datetime.fromtimestamp(self.changed_at or 0, UTC)

    @property
    def is_under_way(self) -> bool:
        return self.state in ("SUBMITTED", "WORKING")

    @property
    def requests(self) -> list[Request]:
        return self.result.requests if self.result else []

    def status(self) -> Json:
        status: Json = {"state": f"TASK_STATE_{self.state}"}
        if self.changed_at is not None:
            status["timestamp"] = f"{self.timestamp:%Y-%m-%dT%H:%M:%S.%fZ}"
        parts: list[Json] = [{"text": self.note}] if self.note else []
        if self.requests:
            parts = [{"text": "\n".join(map(_in_words, self.requests))}]
            parts.append({"data": {"requests": [_as_data(request) for request in self.requests]}})
        if parts:
            about = {"taskId": str(self.id), "contextId": self.id.context}
            status["message"] = {
                "messageId": fingerprint([about, parts]),
                "role": "ROLE_AGENT",
                "parts": parts,
                **about,
            }
        return status

    def answer(self) -> Json | None:
        """The one part of the task's one artifact."""
        if self.result is None or self.result.status not in ("done", "incomplete") or self.result.limit == "blocked":
            return None
        if (data := typed_answer(self.result)) is not None:
            return {"data": data, "mediaType": "application/json"}
        return {"text": self.result.text} if self.result.text else None

    def as_json(self, *, with_artifacts: bool = True) -> Json:
        task = {"id": str(self.id), "contextId": self.id.context, "status": self.status()}
        answer = self.answer() if with_artifacts else None
        return task | ({"artifacts": [{"artifactId": ARTIFACT, "parts": [answer]}]} if answer else {})


def _in_words(request: Request) -> str:
    if request.kind not in YES_OR_NO:
        return " ".join(filter(None, [request.prompt, request.url]))
    return f'{request.prompt} The call is {request.tool} {encode(request.args).decode()}. Answer "yes" or "no".'.strip()


def _as_data(request: Request) -> Json:
    fields = {name: getattr(request, name) for name in ("kind", "prompt", "tool", "args", "url", "data")}
    fields = {"requestId": request.id, **fields, "responseSchema": answer_schema(request)}
    return {name: value for name, value in fields.items() if value is not None}
