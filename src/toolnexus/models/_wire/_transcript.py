"""Normalises a transcript to what every provider requires, whoever wrote the messages."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
import msgspec

from ..._values._media import has_media, text_of, without_estimate
from ..._values._model import Message, ToolSpec
from .._failure import Failure
from .._refused_media import NEW, OLD, without_refused
from ._json import Json, arguments, mend
from ._quirks import NO_NEW_MEDIA, NO_OLD_MEDIA, NO_OLD_REASONING, Quirk

PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
THINKING = ("thinking", "redacted_thinking")
_RESTARTED = "reasoning_restarted"
_NOTES = {NO_OLD_REASONING: _RESTARTED, NO_NEW_MEDIA: NEW, NO_OLD_MEDIA: OLD}
_ORPHAN = "Result of an earlier tool call:"
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


@attrs.frozen(kw_only=True)
class Ask:
    """Everything that a request is made from. `provider` is what readers write into `native`."""

    provider: str
    model: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    stream: bool = False
    cache: bool = False
    max_output_tokens: int | None = None
    params: Mapping[str, Any] = attrs.Factory(dict)
    quirks: Mapping[Quirk, bool] = attrs.Factory(dict)  # what the endpoint's refusals have settled

    def has(self, quirk: Quirk) -> bool:
        known = self.quirks.get(quirk)
        return _guess(quirk, self.provider, self.model) if known is None else known


@functools.lru_cache(maxsize=1024)
def _guess(quirk: Quirk, provider: str, model: str) -> bool:
    return bool(quirk.guess.search(f"{provider} {model}"))


@attrs.define
class SettledCall:
    """A tool call with its result. `arguments` is always the JSON text of the object `input`."""

    id: str
    name: str
    arguments: str
    input: Json
    result: str = "No result was recorded: the outcome of this call is unknown."
    is_error: bool = True
    parts: list[Json] | None = None  # the result, if it has media; `result` then has a mark for each


@attrs.frozen
class PromptStep:
    role: Literal["system", "user"]
    content: str | list[Json]


@attrs.frozen
class ModelStep:
    text: str
    calls: list[SettledCall]
    native: Json  # empty, unless this provider wrote it


def steps(ask: Ask, valid_id: re.Pattern[str] = PORTABLE_ID) -> list[PromptStep | ModelStep]:
    """No empty answers; each call with a valid id, name and arguments, and one result; and the model's turn next."""
    done: list[PromptStep | ModelStep] = []
    unanswered: dict[str, list[SettledCall]] = {}
    used: set[str] = set()
    reasoning_from = _reasoning_from(ask)
    messages = ask.messages
    if list in [type(message.get("content")) for message in messages]:
        now = [note for quirk, note in _NOTES.items() if ask.quirks.get(quirk)]
        messages = without_refused(messages, ask.provider, now)
    for at, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        parts = None
        if isinstance(content, list) and has_media(content):
            content = parts = list(map(without_estimate, content))
        if role == "assistant":
            native = _native(message, ask)
            if at < reasoning_from:
                native = _without_reasoning(native)
            answer = ModelStep(plain(content), [], native)
            unanswered = {}
            for raw in message.get("tool_calls") or ():
                given = call_id = str(raw.get("id") or "")
                if not (given and native) and not valid_id.fullmatch(given):
                    call_id = _digest(given)
                while call_id in used:
                    call_id = _digest(f"{call_id}{len(used)}")
                used.add(call_id)
                answer.calls.append(_call(call_id, raw["function"]))
                unanswered.setdefault(given, []).append(answer.calls[-1])
            if answer.text.strip() or answer.calls or native.get("blocks") or native.get("items"):
                done.append(answer)
        elif role == "tool":
            if waiting := unanswered.get(str(message.get("tool_call_id") or "")):
                call = waiting.pop(0)
                call.result, call.is_error = plain(content), bool(message.get("is_error"))
                call.parts = parts
            elif parts:
                done.append(PromptStep("user", [{"type": "text", "text": _ORPHAN}, *parts]))
            else:  # a hook trimmed its call away
                done.append(PromptStep("user", f"{_ORPHAN}\n{plain(content)}"))
        elif role in ("system", "developer"):
            if text := plain(content):
                done.append(PromptStep("system", text))
        elif role == "user":
            done.append(PromptStep("user", content if content and isinstance(content, list) else plain(content)))
        else:
            raise Failure(f"the transcript has a message with the unknown role {role!r}")
    last = next((step for step in reversed(done) if isinstance(step, ModelStep) or step.role == "user"), None)
    if last is None or (isinstance(last, ModelStep) and not last.calls and not last.native.get("paused")):
        done.append(PromptStep("user", "Continue."))
    return done


def _native(message: Message, ask: Ask) -> Json:
    native = message.get("native")
    return native if isinstance(native, dict) and native.get("provider") == ask.provider else {}


def note_left_out(message: Message, provider: str, switched: Mapping[Quirk, bool]) -> None:
    """Note that this answer was written without some reasoning or media, which later requests then leave out too.

    Claude binds a thinking block to the system prompt, the tools and the messages before it, and refuses it once any
    of those has changed. The note is in the transcript, so it holds for that conversation alone, and across restarts.
    """
    for quirk, note in _NOTES.items():
        if switched.get(quirk):
            message.setdefault("native", {"provider": provider})[note] = True


def _reasoning_from(ask: Ask) -> int:
    """The index of the first message whose reasoning goes back."""
    if ask.quirks.get(NO_OLD_REASONING):
        return len(ask.messages)
    noted = [
        at for at, message in enumerate(ask.messages) if "native" in message and _native(message, ask).get(_RESTARTED)
    ]
    return noted[-1] if noted else 0


def _without_reasoning(native: Json) -> Json:
    # All of a response's items go, since the others are refused without the reasoning that led to them.
    kept = {key: value for key, value in native.items() if key not in ("fields", "calls", "items", "thought")}
    if "blocks" in kept:
        kept["blocks"] = [block for block in kept["blocks"] if block["type"] not in THINKING]
    return kept


def plain(content: object) -> str:
    """The text of a message's content, which a hook may have written as a list of parts."""
    if isinstance(content, list):
        if has_media(content):
            return text_of(content)
        return "".join(plain(part.get("text", part) if isinstance(part, dict) else part) for part in content)
    return arguments(content)


def _digest(text: str) -> str:
    """Nine letters and digits, which every provider takes; the same each time, so that prompt caches hold."""
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def _call(call_id: str, function: Json) -> SettledCall:
    name = _NOT_IN_A_NAME.sub("_", str(function.get("name") or "unnamed"))[:64]
    text = mend(arguments(function.get("arguments"))).strip() or "{}"
    try:
        return SettledCall(call_id, name, text, msgspec.json.decode(text, type=dict))
    except (msgspec.DecodeError, RecursionError):
        # Servers parse old calls for their chat templates, and the model should still see what it wrote.
        wrapped = {"invalid_json": text}
        return SettledCall(call_id, name, arguments(wrapped), wrapped)


def functions(ask: Ask) -> list[Json]:
    """Each tool as `name`, `description` if it has one, and `parameters` that describe an object."""
    described = []
    for tool in ask.tools:
        function = {key: value for key, value in tool["function"].items() if value not in (None, "")}
        described.append({**function, "parameters": {"type": "object", **function.get("parameters", {})}})
    return described


def with_params(ask: Ask, payload: Json, tools: list[Json]) -> Json:
    """Add the user's own parameters. Their `tools` join ours, and `None` takes a parameter out."""
    payload = {"model": ask.model, **payload, "stream": ask.stream or None, **ask.params}
    payload["tools"] = [*tools, *(ask.params.get("tools") or ())]
    if not payload["tools"]:
        payload.update(tools=None, tool_choice=None, parallel_tool_calls=None)
    if not ask.stream:
        payload["stream_options"] = None
    return {key: value for key, value in payload.items() if value is not None}
