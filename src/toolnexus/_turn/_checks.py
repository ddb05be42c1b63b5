"""`on_input` and `on_output`: functions that pass, replace or refuse a text before anything else sees it.

The text is in no record, event or log until its checks have passed it. A check that fails in any way refuses.
"""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from .._definitions._definition import FINAL_RESULT, HANDOFF, Callback
from .._journal._state import BLOCKED, Outcome
from .._journal._state_parts import Content
from .._util._callbacks import call_unprotected, invoke, logger
from .._values._errors import ConfigError, describe
from .._values._media import kind_of
from .._values._model import Message, Reply
from .._values._text import check_length, encodable
from ..tools._secrets import mask
from ._context import TurnContext

T = TypeVar("T")

_MAY_IDENTIFY = re.compile(r"[\w.+-]*[\d@][\w.@+-]*")  # a number, a code or an address
_LONGEST_REASON = 1000


class Checks(msgspec.Struct, frozen=True):
    """The functions for one text, and what they are told besides that text."""

    functions: Sequence[Callback]
    agent: str
    run_id: str
    deps: Any

    async def run(
        self, content: T, call: Callable[[Callback, dict[str, Any]], Awaitable[Any]] = invoke
    ) -> "T | Outcome":
        """Return the content as the checks leave it, or the outcome of their refusal."""
        for check in self.functions:
            event = self._event(content)
            try:
                ruling = await call(check, event.copy())
            except Exception as error:
                return _failed(event, error)
            if isinstance(changed := _ruled(content, event, ruling), Outcome):
                return changed
            content = changed
        return content

    def run_now(self, content: T, verb: str) -> "T | Outcome":
        """For a verb that cannot wait. Raises `ConfigError` for an async check."""
        for check in self.functions:
            event = self._event(content)
            try:
                ruling = call_unprotected(check, event.copy())
            except Exception as error:
                return _failed(event, error)
            if inspect.isawaitable(ruling):
                if inspect.iscoroutine(ruling):
                    ruling.close()
                raise ConfigError(f"{verb} cannot wait for an async on_input check: use run, or open_conversations")
            if isinstance(changed := _ruled(content, event, ruling), Outcome):
                return changed
            content = changed
        return content

    def _event(self, content: Any) -> dict[str, Any]:
        parts = [content] if isinstance(content, str) else [part["text"] for part in content if not kind_of(part)]
        return {"text": "\n\n".join(parts), "agent": self.agent, "run_id": self.run_id, "deps": self.deps}


def _ruled(content: Any, event: dict[str, Any], ruling: object) -> Any:
    match ruling:
        case None:
            return content
        case str():
            return Outcome("incomplete", encodable(ruling), BLOCKED)
        case {"text": str(text)} if isinstance(ruling, Mapping) and len(ruling) == 1:
            try:
                check_length("the text from a check", len(text))
            except ConfigError as error:
                return _failed(event, error)
            return content if text == event["text"] else _with_text(content, encodable(text))
    wanted = "None, a reason to refuse, or {'text': ...}"
    return _failed(event, ConfigError(f"a check must return {wanted}, not this {type(ruling).__name__}"))


def _with_text(content: Content, text: str) -> Content:
    """The text stands where the first one stood among the images and documents."""
    if isinstance(content, str):
        return text
    at = next((at for at, part in enumerate(content) if not kind_of(part)), 0)
    media = [part for part in content if kind_of(part)]
    return [*media[:at], {"type": "text", "text": text}, *media[at:]] if text else media


def _failed(event: dict[str, Any], error: Exception) -> Outcome:
    """An exception may quote the text, as `int(text)` does. So the reason loses that, and the log has no traceback."""
    text, reason = event["text"], describe(error)
    reason = (reason.replace(text, "[text]") if len(text) > 3 else reason)[:_LONGEST_REASON]
    reason = _MAY_IDENTIFY.sub(lambda word: "[text]" if word[0].strip(".") in text else word[0], reason)
    logger.warning("a check of %s refused a text: %s", event["agent"], reason := mask(encodable(reason)))
    return Outcome("incomplete", reason, BLOCKED)


async def check_reply(context: TurnContext, reply: Reply) -> Reply | Outcome:
    """Check all that a reply says to the user: its text, a typed answer, and the reason for a handoff."""
    definition = context.setup.definition
    checks = Checks(context.on_output, definition.name, context.label()["run_id"], context.deps)
    message: Message = msgspec.to_builtins(reply.message)
    is_changed = False
    for text, put in _texts(message, has_output=definition.output is not None):
        if isinstance(checked := await checks.run(text, context.call_back), Outcome):
            return checked
        if checked != text:
            put(checked)
            is_changed = True
    if not is_changed:
        return reply
    message.pop("native", None)  # the provider's own form of the reply has the text too
    return msgspec.structs.replace(reply, message=message)


def _texts(message: Message, has_output: bool) -> Generator[tuple[str, Callable[[str], object]]]:
    """Each text of a reply, with a function that replaces it."""
    if text := message.get("content"):
        yield text, lambda new: message.update(content=new)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        if function["name"] == HANDOFF or (has_output and function["name"] == FINAL_RESULT):
            text, put = _text_of_call(function)
            if text:
                yield text, put


def _text_of_call(function: dict[str, Any]) -> tuple[str, Callable[[str], object]]:
    text = function["arguments"]
    try:
        args = json.loads(text)
        is_handoff = function["name"] == HANDOFF and isinstance(args, dict) and args.keys() <= {"agent", "reason"}
        if is_handoff and isinstance(reason := args.get("reason") or "", str):
            return encodable(reason), lambda new: function.update(arguments=json.dumps(args | {"reason": new}))
        if "\\u" in text:  # or an escape would hide a character from the check
            text = encodable(json.dumps(args, ensure_ascii=False))
    except (ValueError, RecursionError):
        pass
    return text, lambda new: function.update(arguments=new)
