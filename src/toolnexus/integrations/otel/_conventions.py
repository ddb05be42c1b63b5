"""The names and attributes that the GenAI semantic conventions give to our metrics."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace

from . import _content

Metric = Mapping[str, Any]

PROVIDER = "gen_ai.provider.name"
_IF_TOLD = {
    "cache_read_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_write.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
}


class Conventions:
    def __init__(self, provider_name: str | None) -> None:
        self._provider_name = provider_name

    def opening(self, start: Metric) -> tuple[str, trace.SpanKind, dict[str, Any]]:
        """The span's name and kind, and the attributes that are known before the work is done."""
        kind = trace.SpanKind.INTERNAL
        match start["event"]:
            case "llm":
                operation, what, kind = "chat", start["model"], trace.SpanKind.CLIENT
                own = {PROVIDER: self._provider_name or start["provider"], "gen_ai.request.model": what}
            case "tool":
                operation = "execute_tool"
                what = "unknown" if start["source"] == "unknown" else start["tool"]  # or a model could name spans
                own = {
                    "gen_ai.tool.name": what,
                    "gen_ai.tool.type": "function",
                    "gen_ai.tool.call.id": start["call_id"],
                }
            case _:
                operation, what, own = "invoke_agent", start["agent"], {}
        shared = {
            "gen_ai.operation.name": operation,
            "gen_ai.agent.name": start["agent"],
            "gen_ai.agent.id": start["handle_id"],
            "gen_ai.conversation.id": start["run_id"],
            "toolnexus.run_id": start["run_id"],
        }
        return f"{operation} {what}".strip(), kind, own | shared

    def closing(self, metric: Metric) -> dict[str, Any]:
        """The attributes that tell how the work went."""
        match metric["event"]:
            case "llm":
                attributes = {
                    **_content.take("gen_ai.input."),
                    **{name: metric[key] for key, name in _IF_TOLD.items() if metric.get(key)},
                    "gen_ai.request.model": metric["model"],  # a fallback's, if one answered
                    "gen_ai.usage.input_tokens": metric["prompt_tokens"],
                    "gen_ai.usage.output_tokens": metric["completion_tokens"],
                    "toolnexus.cost_usd": None if (cost := metric.get("cost_usd")) is None else float(cost),
                    "error.type": None if metric["status"] == "ok" else metric["status"],
                }
            case "tool":
                attributes = {
                    **_content.take("gen_ai.tool."),
                    "toolnexus.status": "pending" if metric["pending"] else "error" if metric["is_error"] else "done",
                    "error.type": "tool_error" if metric["is_error"] else None,
                }
            case _:
                status, limit = metric["status"], metric["limit"]
                attributes = {
                    "gen_ai.request.model": metric["model"],
                    "toolnexus.status": status,
                    "toolnexus.limit": limit,
                    "error.type": None if status in ("done", "pending") else limit or status,
                }
        return {name: value for name, value in attributes.items() if value is not None}


def mark_error(span: trace.Span, attributes: Mapping[str, Any]) -> None:
    if "error.type" in attributes:
        span.set_status(trace.StatusCode.ERROR)  # with no message, which could quote a prompt
