"""The runtime's events as AG-UI's. No I/O.

The runtime sends deltas. AG-UI wants each message and each subagent opened before its content and closed before the
run ends, and no `null` in any field. So the translator remembers what is open.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import attrs

from .... import Request
from ....agents import (
    DoneEvent,
    Event,
    HandoffEvent,
    ProgressEvent,
    ReasoningEvent,
    RetryEvent,
    SpawnedEvent,
    TaskResult,
    TextEvent,
    ToolCallEvent,
    ToolResultEvent,
    UsageEvent,
)
from ..._failures import RESTING, call_status, failed_call_words, unfinished_words
from .._http import encode
from .._input import CLIENT_TOOL, YES_OR_NO, answer_schema, typed_answer
from .._turn import Turn, is_top
from ._types import RunInput

Json = dict[str, Any]

_CODES = {400: "bad_request", 404: "unknown_interrupt", 409: "busy", 429: "too_many_requests", 503: "unavailable"}


def run_error(status: int, message: str) -> Json:
    return {"type": "RUN_ERROR", "message": message, "code": _CODES.get(status, "server_error")}


def _json(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


@attrs.define(eq=False)
class _Message:
    """One message as the client now has it."""

    role: str
    subagent: str | None
    id: str = attrs.Factory(lambda: os.urandom(12).hex())
    deltas: list[str] = attrs.Factory(list)
    calls: list[Json] = attrs.Factory(list)
    call_id: str | None = None

    def as_json(self) -> Json:
        more = {"toolCalls": self.calls or None, "toolCallId": self.call_id, "subagentRunId": self.subagent}
        return _json(id=self.id, role=self.role, content="".join(self.deltas), **more)


@attrs.define
class _Speaker:
    """One agent of the tree. `subagent` is `None` for the one that the user talks to."""

    subagent: str | None
    reply: list[_Message] = attrs.Factory(list)  # what its newest model call has sent
    open: _Message | None = None
    is_charged: bool = False  # that call has ended

    def event(self, type: str, **fields: Any) -> Json:
        return _json(type=type, **fields, subagentRunId=self.subagent)


class Translator:
    def __init__(self, run: RunInput) -> None:
        self._run = run
        self.known_results: set[str] = set()  # of the front end's tools, which it has sent itself
        self._speakers: dict[str, _Speaker] = {}  # by handle, parents first
        self._starts: Counter[str] = Counter()  # a background child can start again, and an id may start only once
        self._messages: dict[_Message, None] = {}
        self._usage: Counter[str] = Counter()

    def started(self) -> Json:
        run = self._run
        return {"type": "RUN_STARTED", "threadId": run.thread_id, "runId": run.run_id, "protocolVersion": "1.0"}

    def translate(self, event: Event) -> Iterator[Json]:
        if event.type in ("state", "pending"):
            return
        if event.handle_id not in self._speakers:
            yield from self._introduce(event.handle_id, event.call_id if isinstance(event, SpawnedEvent) else None)
        speaker = self._speakers[event.handle_id]
        match event:
            case TextEvent():
                yield from self._say(speaker, "assistant", event.delta)
            case ReasoningEvent():
                yield from self._say(speaker, "reasoning", event.delta)
            case ToolCallEvent():
                yield from self._call(speaker, event.call_id, event.name, event.args)
            case ProgressEvent():
                yield speaker.event(
                    "CUSTOM", name="progress", value={"toolCallId": event.call_id, "delta": event.delta}
                )
            case ToolResultEvent():
                speaker.reply = []
                if event.call_id not in self.known_results:
                    output = failed_call_words(call_status(event.result)) or event.result.output
                    message = self._add(_Message("tool", speaker.subagent, deltas=[output], call_id=event.call_id))
                    about = {"messageId": message.id, "toolCallId": event.call_id, "role": "tool"}
                    yield speaker.event("TOOL_CALL_RESULT", **about, content=output)
            case HandoffEvent():
                yield speaker.event("CUSTOM", name="handoff", value={"to": event.to, "reason": event.reason})
            case UsageEvent():
                if speaker.is_charged:  # another call has ended, which sent nothing
                    yield from self._close(speaker)
                    speaker.reply = []
                speaker.is_charged = True
                self._count(event)
            case RetryEvent():
                yield from self._take_back(speaker)
            case DoneEvent():
                yield from self._done(event.handle_id, event.result)

    def finished(self, turn: Turn, deferred: Sequence[Request] = ()) -> list[Json]:
        """Close what is open, and end the run as the turn did. `deferred` are open requests of an earlier turn."""
        if turn.failure or turn.is_cut:
            return [run_error(*turn.failure or (503, "the server is shutting down: send the same message again"))]
        result, usage = turn.result, [dict(self._usage)] if self._usage else None
        requests = list({each.id: each for each in [*deferred, *(result.requests if result else ())]}.values())
        interrupts = [self._interrupt(each) for each in requests if each.kind != CLIENT_TOOL]
        closing = [event for handle_id in reversed(self._speakers) for event in self._leave_open(handle_id, requests)]
        if result and result.status in ("error", "incomplete"):
            message = unfinished_words(result)
            return [*closing, _json(type="RUN_ERROR", message=message, code=result.limit or "error", usage=usage)]
        closing += self._missed_calls(requests)
        if result and result.status == "pending" and not requests:
            closing.append({"type": "CUSTOM", "name": "waiting", "value": RESTING})
        output = None
        if result is None or result.status == "interrupted":
            outcome = {"type": "cancelled"}
        elif interrupts:
            outcome = _json(type="interrupt", interrupts=interrupts)
        else:
            outcome = _json(type="success", pendingToolCallIds=[each.call_id for each in requests] or None)
            output = typed_answer(result)
        run = {"threadId": self._run.thread_id, "runId": self._run.run_id}
        return [*closing, _json(type="RUN_FINISHED", **run, outcome=outcome, result=output, usage=usage)]

    def _missed_calls(self, requests: list[Request]) -> Iterator[Json]:
        """A front end that has lost an earlier stream needs the name and arguments of each tool that it must run."""
        if waiting := [each for each in requests if each.kind == CLIENT_TOOL]:
            known = self._run.known_calls() | {call["id"] for message in self._messages for call in message.calls}
            speaker = _Speaker(None)
            for request in waiting:
                if request.call_id not in known:
                    yield from self._call(speaker, request.call_id, request.tool, request.args)

    def _introduce(self, handle_id: str, call_id: str | None) -> Iterator[Json]:
        """Announce an agent at its first event. For a resumed agent, that event is not `spawned`."""
        parent, _, own = handle_id.rpartition("/")
        if is_top(handle_id):
            self._speakers[handle_id] = _Speaker(None)
            return
        if parent not in self._speakers:
            yield from self._introduce(parent, None)
        self._starts[handle_id] += 1
        again = f"#{self._starts[handle_id]}" if self._starts[handle_id] > 1 else ""
        speaker = self._speakers[handle_id] = _Speaker(handle_id + again)
        above = {"parentSubagentRunId": self._speakers[parent].subagent, "parentToolCallId": call_id}
        yield speaker.event("SUBAGENT_STARTED", name=own.rpartition(".")[0], **above)

    def _add(self, message: _Message) -> _Message:
        self._messages[message] = None
        return message

    def _say(self, speaker: _Speaker, role: str, delta: str) -> Iterator[Json]:
        if speaker.is_charged:
            yield from self._close(speaker)
            speaker.reply, speaker.is_charged = [], False
        kind = "TEXT_MESSAGE" if role == "assistant" else "REASONING_MESSAGE"
        if not (speaker.open and speaker.open.role == role):
            yield from self._close(speaker)
            speaker.open = self._add(_Message(role, speaker.subagent))
            speaker.reply.append(speaker.open)
            if role == "reasoning":
                yield speaker.event("REASONING_START", messageId=speaker.open.id)
            yield speaker.event(f"{kind}_START", messageId=speaker.open.id, role=role)
        speaker.open.deltas.append(delta)
        yield speaker.event(f"{kind}_CONTENT", messageId=speaker.open.id, delta=delta)

    def _close(self, speaker: _Speaker) -> Iterator[Json]:
        message, speaker.open = speaker.open, None
        if message and message.role == "assistant":
            yield speaker.event("TEXT_MESSAGE_END", messageId=message.id)
        elif message:
            yield speaker.event("REASONING_MESSAGE_END", messageId=message.id)
            yield speaker.event("REASONING_END", messageId=message.id)

    def _call(self, speaker: _Speaker, id: str, name: str, args: object) -> Iterator[Json]:
        yield from self._close(speaker)
        if not (speaker.reply and speaker.reply[-1].role == "assistant"):
            speaker.reply.append(self._add(_Message("assistant", speaker.subagent)))
        message, arguments = speaker.reply[-1], encode(args).decode()
        message.calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        yield speaker.event("TOOL_CALL_START", toolCallId=id, toolCallName=name, parentMessageId=message.id)
        yield speaker.event("TOOL_CALL_ARGS", toolCallId=id, delta=arguments)
        yield speaker.event("TOOL_CALL_END", toolCallId=id)

    def _take_back(self, speaker: _Speaker) -> Iterator[Json]:
        """The text of a failed model call is void. Only a snapshot of all messages takes it off the screen."""
        yield from self._close(speaker)
        void, speaker.reply, speaker.is_charged = speaker.reply, [], False
        for message in void:
            del self._messages[message]
        if void:
            messages = [*self._run.messages, *(message.as_json() for message in self._messages)]
            yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def _done(self, handle_id: str, result: TaskResult[Any]) -> Iterator[Json]:
        speaker = self._speakers[handle_id]
        said = "".join(delta for message in speaker.reply if message.role == "assistant" for delta in message.deltas)
        if speaker.subagent is None and result.status == "done" and result.text and not said:
            yield from self._say(speaker, "assistant", result.text)  # a recorded result, or a structured one
        yield from self._close(speaker)
        if result.status == "pending":  # it stays open to the end of the run, in case that brings its answer
            return
        del self._speakers[handle_id]
        if speaker.subagent and result.status == "done":
            yield speaker.event("SUBAGENT_FINISHED", result=result.text, outcome={"type": "success"})
        elif speaker.subagent:
            yield speaker.event("SUBAGENT_ERROR", message=unfinished_words(result), code=result.limit or result.status)

    def _leave_open(self, handle_id: str, requests: list[Request]) -> Iterator[Json]:
        speaker = self._speakers[handle_id]
        yield from self._close(speaker)
        if speaker.subagent and requests:
            own = [each.id for each in requests if "/".join(each.path) == handle_id]
            yield speaker.event("SUBAGENT_FINISHED", outcome=_json(type="suspended", interruptIds=own or None))
        elif speaker.subagent:
            yield speaker.event("SUBAGENT_ERROR", message="interrupted", code="interrupted")

    def _interrupt(self, request: Request) -> Json:
        asker, expires = self._speakers.get("/".join(request.path)), None
        if request.expires_at is not None:
            with contextlib.suppress(OverflowError, OSError, ValueError):  # beyond the calendar
                expires = datetime.fromtimestamp(request.expires_at, UTC).isoformat()
        return _json(
            id=request.id,
            reason="tool_call" if request.kind in YES_OR_NO else "input_required",
            message=request.prompt or None,
            toolCallId=request.call_id or None,
            subagentRunId=asker and asker.subagent,
            responseSchema=answer_schema(request),
            expiresAt=expires,
            metadata=_json(kind=request.kind, tool=request.tool, args=request.args, url=request.url, data=request.data),
        )

    def _count(self, event: UsageEvent) -> None:
        self._usage.update(
            inputTokens=event.prompt_tokens,
            outputTokens=event.completion_tokens,
            totalTokens=event.total_tokens,
            reasoningTokens=event.reasoning_tokens,
            cachedInputTokens=event.cache_read_tokens,
            cacheWriteInputTokens=event.cache_write_tokens,
        )
