"""What a model call sends: the transcript and the tools, as `before_llm` and compaction leave them."""

from typing import Any

from .._journal._state import Turn
from .._journal._state_parts import Mutable
from .._values._model import CHARS_PER_TOKEN, Message, ToolSpec, size
from . import _hooks
from ._context import TurnContext

# No script is denser than a token for each character, but for emoji. A shorter transcript need not be measured.
_SURELY_FITS = 100_000


class ModelRequest(Mutable):
    messages: list[Message]
    tools: list[ToolSpec]
    prompt_tokens: int  # an estimate
    model: str | None = None  # in place of the agent's own
    offered: list[str] | None = None  # the names of the tools, if `before_llm` chose them


def plain_request(context: TurnContext) -> ModelRequest:
    tools, tool_chars = context.setup.definition.offer()
    return ModelRequest(
        context.agent.transcript.messages, tools, (context.agent.transcript.chars + tool_chars) // CHARS_PER_TOKEN + 1
    )


async def prepare(context: TurnContext, turn: Turn, why: dict[str, Any]) -> ModelRequest:
    """Run `before_llm`, and then a conversation's own compactor. `why` has the event's `too_long` or `force`.

    The hook comes first, so that no summary is made of what it would refuse or redact. If it has a compactor of its
    own, or has answered `why` with a shorter transcript, the conversation's is not needed.
    """
    agent, setup = context.agent, context.setup
    changes, chars, compactors_run = _hooks.NO_CHANGES, agent.transcript.chars, list[object]()
    if setup.hooks.before_llm:
        changes = await _hooks.before_llm(setup.hooks.before_llm, context, turn, why, compactors_run)
    if (
        setup.compacts
        and not compactors_run
        and (agent.transcript.chars >= chars if why else agent.transcript.chars > _SURELY_FITS)
    ):
        from ..tools._compactor import compactor, is_over_default

        if why or is_over_default(agent.transcript.messages):
            await _hooks.before_llm(compactor(summarize=True), context, turn, why, compactors_run)

    request = plain_request(context)
    request.model = changes.model
    if changes.tools is not None:
        request.tools, request.offered = changes.tools, [spec["function"]["name"] for spec in changes.tools]
    if changes.context:
        request.messages = _with_context(agent.transcript.messages, changes.context)
        request.prompt_tokens += size({"content": changes.context}) // CHARS_PER_TOKEN
    return request


def _with_context(messages: list[Message], text: str) -> list[Message]:
    """A copy with the text at the start of the last user message. All before that stays in the provider's cache."""
    for at in reversed(range(len(messages))):
        if messages[at]["role"] == "user":
            said = messages[at]["content"]
            content = f"{text}\n\n{said}" if isinstance(said, str) else [{"type": "text", "text": text}, *said]
            return [*messages[:at], {**messages[at], "content": content}, *messages[at + 1 :]]
    return [*messages, {"role": "user", "content": text}]
