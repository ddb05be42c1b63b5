"""What a tool knows about the call that runs it."""

from contextvars import ContextVar
from typing import Any, Protocol

import attrs

from ._errors import ConfigError
from ._results import Answer, ToolResult


class Delegator(Protocol):
    """The call that a child agent joins. `definition` and `options` mean something to the runtime only."""

    async def delegate(self, definition: Any, prompt: str, options: Any) -> ToolResult: ...

    async def background(self, verb: str, args: dict[str, Any]) -> ToolResult: ...

    async def ask(self, name: str, system: str, prompt: str) -> ToolResult:
        """Have the agent's own model answer one prompt, as a child of this name."""

    def progress(self, text: str) -> None: ...


@attrs.frozen(kw_only=True)
class ToolContext:
    """Information about the current tool call.

    A tool receives it through a parameter that is annotated `ToolContext`, or is named `ctx` and has no annotation.

    `approval` is the `Answer` that approved the call, and `answer` is the `Answer` to the tool's own `pending(...)`.
    `call_id` is unique to this call and survives a restart, so it can serve as an idempotency key. If you pass the
    context to an agent's tool, that agent runs as a child of the calling agent.
    """

    answer: Answer | None = None
    approval: Answer | None = None
    deps: Any = attrs.field(default=None, repr=False)
    agent: str = ""
    handle_id: str = ""
    call_id: str = ""
    _delegator: Delegator | None = attrs.field(default=None, repr=False, alias="_delegator")

    def progress(self, text: str) -> None:
        """Report the call's progress to event listeners, as a `ProgressEvent`. The model does not see it.

        A sync tool may call this method from its thread.
        """
        if not isinstance(text, str):
            raise ConfigError(f"progress takes a string, not {type(text).__name__}")
        if self._delegator:
            self._delegator.progress(text)


# Set while `before_llm` runs. An agent that is given this context joins the turn's tree.
hook_context: ContextVar[ToolContext | None] = ContextVar("toolnexus hook context", default=None)
# A compactor that `before_llm` runs adds itself here, however it is wrapped. It then replaces a conversation's own.
compactors_run: ContextVar[list[object] | None] = ContextVar("toolnexus compactors", default=None)
