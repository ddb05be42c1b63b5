"""OpenTelemetry spans for agents, model calls and tool calls, by the GenAI semantic conventions.

A metric tells of work that has ended, so children are known before their parents. They wait here until the topmost
agent's turn ends. Its whole tree is then made from the top down, each span with the times at which it really ran.
"""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import attrs

from .. import ConfigError

try:
    from opentelemetry import context, trace
except ImportError as error:
    raise ImportError("tracing needs OpenTelemetry: pip install 'toolnexus-trio[otel]'") from error

__all__ = ["Tracing"]

_logger = logging.getLogger("toolnexus.otel")

# A hook and the metric of the same call follow each other in one task, which is all that ties them together.
_content: ContextVar[dict[str, str] | None] = ContextVar("toolnexus content", default=None)  # for the next metric
_model_call: ContextVar[dict[str, Any] | None] = ContextVar("toolnexus model call", default=None)  # for `after_llm`
_FINISH_REASONS = {"maxOutputTokens": "length", "contentFilter": "content_filter"}


@attrs.define
class _Work:
    """A span that has yet to be made. Times are in nanoseconds since the epoch."""

    name: str
    attributes: dict[str, Any]
    start: int
    end: int
    host: context.Context  # holds the span that was current in the code that started the run
    children: list["_Work"]

    def is_below(self, metric: Mapping[str, Any]) -> bool:
        run_id, handle_id = self.attributes["toolnexus.run_id"], self.attributes["gen_ai.agent.id"]
        return bool(run_id == metric["run_id"] and handle_id.startswith(metric["handle_id"] + "/"))


class Tracing:
    """Pass it as `on_metric`. One serves any number of runs, runtimes and threads.

    `tracer_provider` defaults to the global one. `provider_name` is for `gen_ai.provider.name`, such as "openai".
    Beyond `max_waiting` spans of turns that have not ended, the oldest are sent without their parents.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        provider_name: str | None = None,
        max_waiting: int = 100_000,
    ) -> None:
        if not isinstance(max_waiting, int) or max_waiting < 1:
            raise ConfigError(f"max_waiting must be a whole number from 1 up, not {max_waiting!r}")
        self._tracer = trace.get_tracer("toolnexus", tracer_provider=tracer_provider)
        self._provider = {"gen_ai.provider.name": provider_name} if provider_name else {}
        self._room = max_waiting
        self._warned = False
        self._steps: dict[tuple[str, str], list[_Work]] = {}  # model and tool calls, by run and handle
        self._delegated: dict[str, list[_Work]] = {}  # turns, by the call that asked for them
        self._mutex = threading.Lock()

    def __call__(self, metric: Mapping[str, Any]) -> None:
        turn = metric["run_id"], metric["handle_id"]
        with self._mutex:
            match metric["event"]:
                case "llm":
                    self._steps.setdefault(turn, []).append(self._model_call(metric))
                case "tool":
                    self._steps.setdefault(turn, []).append(self._tool_call(metric))
                case "run" if metric["parent_call_id"]:
                    self._delegated.setdefault(metric["parent_call_id"], []).append(self._turn(metric))
                case "run":
                    self._send([self._turn(metric)])
            while self._room < 0:
                self._send_oldest()

    @property
    def content_hooks(self) -> dict[str, Callable[[dict[str, Any]], None]]:
        """Pass these as `hooks`, and spans also hold prompts, replies, tool arguments and tool results."""
        return {"before_llm": _note_request, "after_llm": _note_reply, "after_tool": _note_tool_call}

    def flush(self) -> None:
        """Send the spans that still wait for a parent, without it."""
        with self._mutex:
            for waiting in self._delegated, self._steps:
                while waiting:
                    self._send(waiting.popitem()[1])

    def _model_call(self, metric: Mapping[str, Any]) -> _Work:
        attributes = {
            **self._provider,
            **_take_content("gen_ai.input."),
            "gen_ai.request.model": metric["model"],
            "gen_ai.usage.input_tokens": metric["prompt_tokens"],
            "gen_ai.usage.output_tokens": metric["completion_tokens"],
        }
        if metric["status"] != "ok":
            attributes["error.type"] = metric["status"]
        elif "gen_ai.input.messages" in attributes:
            _model_call.set(attributes)
        return self._work("chat", metric["model"], metric, attributes, [])

    def _tool_call(self, metric: Mapping[str, Any]) -> _Work:
        name = "unknown" if metric["source"] == "unknown" else metric["tool"]  # or a model could name spans
        attributes = {
            **_take_content("gen_ai.tool."),
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": metric["call_id"],
            "toolnexus.status": "pending" if metric["pending"] else "error" if metric["is_error"] else "done",
        }
        if metric["is_error"]:
            attributes["error.type"] = "tool_error"
        return self._work("execute_tool", name, metric, attributes, self._delegated.pop(metric["call_id"], []))

    def _turn(self, metric: Mapping[str, Any]) -> _Work:
        attributes = {**self._provider, "gen_ai.request.model": metric["model"], "toolnexus.status": metric["status"]}
        if metric["limit"]:
            attributes["toolnexus.limit"] = metric["limit"]
        if metric["status"] not in ("done", "pending"):
            attributes["error.type"] = metric["limit"] or metric["status"]
        children = self._steps.pop((metric["run_id"], metric["handle_id"]), [])
        if not metric["parent_call_id"]:  # take in the turns whose callers report to an `on_metric` of their own
            for call_id in [call_id for call_id, turns in self._delegated.items() if turns[0].is_below(metric)]:
                children += self._delegated.pop(call_id)
        return self._work("invoke_agent", metric["agent"], metric, attributes, children)

    def _work(
        self, operation: str, what: str, metric: Mapping[str, Any], attributes: dict[str, Any], children: list[_Work]
    ) -> _Work:
        self._room -= 1
        attributes["gen_ai.operation.name"] = operation
        attributes["gen_ai.agent.name"] = metric["agent"]
        attributes["gen_ai.agent.id"] = metric["handle_id"]
        attributes["toolnexus.run_id"] = metric["run_id"]
        end = time.time_ns()
        start = min([end - int(metric["ms"] * 1e6), *(child.start for child in children)])
        return _Work(f"{operation} {what}".strip(), attributes, start, end, context.get_current(), children)

    def _send_oldest(self) -> None:
        if not self._warned:
            self._warned = True
            _logger.warning("more than max_waiting spans wait for their turns to end, so some lose their parents")
        waiting: dict[Any, list[_Work]] = min(
            filter(None, (self._steps, self._delegated)), key=lambda each: next(iter(each.values()))[0].end
        )
        self._send(waiting.pop(next(iter(waiting))))

    def _send(self, works: Iterable[_Work], parent: context.Context | None = None) -> None:
        for work in works:
            self._room += 1
            is_remote = work.attributes["gen_ai.operation.name"] == "chat"
            kind = trace.SpanKind.CLIENT if is_remote else trace.SpanKind.INTERNAL
            span = self._tracer.start_span(work.name, parent or work.host, kind, work.attributes, start_time=work.start)
            if "error.type" in work.attributes:
                span.set_status(trace.StatusCode.ERROR)  # with no message, which could quote a prompt
            self._send(work.children, trace.set_span_in_context(span, work.host))
            span.end(work.end)


def _note_request(event: dict[str, Any]) -> None:
    _content.set({"gen_ai.input.messages": _json([_message(message) for message in event["messages"]])})


def _note_reply(event: dict[str, Any]) -> None:
    if (attributes := _model_call.get()) is not None:
        _model_call.set(None)
        reply = event["response"]
        reason = _FINISH_REASONS.get(reply["stop"], "tool_call" if reply.get("tool_calls") else "stop")
        attributes["gen_ai.output.messages"] = _json([{**_message(reply), "finish_reason": reason}])


def _note_tool_call(event: dict[str, Any]) -> None:
    _content.set(
        {"gen_ai.tool.call.arguments": _json(event["args"]), "gen_ai.tool.call.result": event["result"].output}
    )


def _take_content(prefix: str) -> dict[str, str]:
    content = _content.get() or {}
    _content.set(None)
    return {name: value for name, value in content.items() if name.startswith(prefix)}


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message of the transcript, as the conventions write it."""
    content, parts = message.get("content"), []
    if message["role"] == "tool":
        parts.append({"type": "tool_call_response", "id": message.get("tool_call_id"), "response": content})
    elif content:
        parts.append({"type": "text", "content": content if isinstance(content, str) else _json(content)})
    for call in message.get("tool_calls") or ():
        parts.append({"type": "tool_call", "id": call["id"], **call["function"]})
    return {"role": message["role"], "parts": parts}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
