"""OpenTelemetry spans for agents, model calls and tool calls, by the GenAI semantic conventions.

The runtime runs each piece of work inside `on_metric.span(start)`, and reports its metric just before it leaves that
block. So the span is current while the work runs, and the metric finds it in a context variable.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import attrs

from ... import ConfigError

try:
    from opentelemetry import context, trace
except ImportError as error:
    raise ImportError("tracing needs OpenTelemetry: pip install 'toolnexus-trio[otel]'") from error

from . import _content
from ._conventions import PROVIDER, Conventions, Metric, mark_error

__all__ = ["Tracing"]


@attrs.define
class _Work:
    """A span that is open."""

    tracing: "Tracing"
    start: Metric
    span: trace.Span
    outer: "_Work | None"
    ending: dict[str, Any] | None = None  # the attributes that its metric gave
    end_last_call: Callable[[], None] | None = None  # for a turn whose model call waits for the reply's content

    def is_about(self, metric: Metric) -> bool:
        return all(self.start.get(key) == metric.get(key) for key in ("event", "run_id", "handle_id", "call_id"))


_innermost: ContextVar[_Work | None] = ContextVar("toolnexus span", default=None)


class Tracing:
    """Creates OpenTelemetry spans for turns, model calls and tool calls. Pass an instance as `on_metric`.

    One instance serves any number of runs, runtimes and threads. `tracer_provider` defaults to the global provider.
    `provider_name` overrides `gen_ai.provider.name`, which otherwise follows from the model's address. Every metric is
    forwarded to `on_metric`, which can be a Prometheus `Metrics` or a function of your own.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        provider_name: str | None = None,
        on_metric: Callable[[Any], Any] | None = None,
    ) -> None:
        if on_metric is not None and not callable(on_metric):
            raise ConfigError(f"on_metric must be a function, not {type(on_metric).__name__}")
        self._tracer = trace.get_tracer("toolnexus", tracer_provider=tracer_provider)
        self._conventions = Conventions(provider_name)
        self._on_metric = on_metric

    @contextlib.contextmanager
    def span(self, start: Mapping[str, Any]) -> Iterator[None]:
        """Open a span. The runtime calls this method around each turn, model call and tool call."""
        name, kind, attributes = self._conventions.opening(start)
        work = _Work(self, start, self._tracer.start_span(name, None, kind, attributes), _innermost.get())
        if start["event"] == "llm" and work.outer:  # the agent's span, which began before its model was known
            work.outer.span.set_attribute(PROVIDER, attributes[PROVIDER])
        token, current = _innermost.set(work), context.attach(trace.set_span_in_context(work.span))
        try:
            yield
        finally:
            context.detach(current)
            _innermost.reset(token)
            _end(work)

    def __call__(self, metric: Mapping[str, Any]) -> Any:
        work = _innermost.get()
        if not (work and work.tracing is self and work.is_about(metric)):
            raise ConfigError("pass the Tracing itself as on_metric, and your function as Tracing(on_metric=...)")
        work.ending = self._conventions.closing(metric)
        return self._on_metric(metric) if self._on_metric else None

    @property
    def content_hooks(self) -> dict[str, Callable[[dict[str, Any]], None]]:
        """Hooks that add prompts, replies, tool arguments and tool results to the spans. Pass them as `hooks`."""
        return {
            "before_llm": _content.note_request,
            "after_llm": _content.note_reply,
            "after_tool": _content.note_tool_call,
        }


def _end(work: _Work) -> None:
    span, now = work.span, time.time_ns()
    ending = work.ending or {"error.type": "cancelled"}  # only a cancellation keeps the metric from arriving
    span.set_attributes(ending)
    mark_error(span, ending)
    if work.end_last_call:
        work.end_last_call()
    if not (_content.awaits_reply(ending) and (turn := work.outer)):
        return span.end(now)

    # `after_llm` comes just after the call. Should it not, the turn ends this span.
    def end_call(more: Mapping[str, str] | None = None) -> None:
        turn.end_last_call = None
        span.set_attributes(more or {})
        span.end(now)

    if turn.end_last_call:
        turn.end_last_call()
    turn.end_last_call = end_call
    _content.on_reply.set(end_call)
