"""OpenAI's chat completions, in all the dialects that other servers speak."""

import re

import attrs

from ..._values._media import shown_after_result
from .._failure import Failure, reported
from .._think import CLOSE, OPEN, split_thought
from ._alternation import alternating
from ._cache import is_marked, mark_chat
from ._json import Json, arguments, count, decode, index, obj, objects, string
from ._parts import pdf_as_image
from ._quirks import (
    ALTERNATING_ROLES,
    NEWER_CAP,
    NO_STREAM_OPTIONS,
    PDF_AS_IMAGE,
    REASONING_ON_EVERY_ANSWER,
    SHORT_IDS,
    SIGNED_CALLS,
    TOOLS_WITHOUT_REASONING,
)
from ._reader import CallParts, Listener, Reader, Tokens
from ._transcript import PORTABLE_ID, Ask, ModelStep, PromptStep, functions, plain, steps, with_params

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
# What Google documents for a call that Gemini did not make.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
_CACHE_READS = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")  # as DeepSeek, Mistral and others say
_RARER_FIELDS = frozenset({"refusal", "reasoning_content", "reasoning", "reasoning_details", "extra_content"})

FILLER = "[Tool results received.]"


def request(ask: Ask) -> Json:
    messages: list[Json] = []
    signed = ask.has(SIGNED_CALLS)

    def add_prompt(role: str, content: str | list[Json]) -> None:
        if messages and messages[-1]["role"] == "tool":
            # Mistral refuses anything else after a result, and it can be behind any gateway.
            messages.append({"role": "assistant", "content": FILLER})
        if isinstance(content, list) and ask.has(PDF_AS_IMAGE):
            content = list(map(pdf_as_image, content))
        messages.append({"role": role, "content": content})

    for step in steps(ask, _SHORT_ID if ask.has(SHORT_IDS) else PORTABLE_ID):
        if isinstance(step, PromptStep):
            add_prompt(step.role, step.content)
        else:
            messages.append(_assistant(step, signed))
            messages += ({"role": "tool", "tool_call_id": call.id, "content": call.result} for call in step.calls)
            if media := [part for call in step.calls if call.parts for part in shown_after_result(call.id, call.parts)]:
                add_prompt("user", media)
    if ask.has(ALTERNATING_ROLES):
        messages = alternating(messages)
    if ask.has(REASONING_ON_EVERY_ANSWER):
        for message in messages:
            if message["role"] == "assistant":
                message.setdefault("reasoning_content", " ")  # not empty, which some servers take for missing
    payload: Json = {"messages": messages}
    if ask.stream and not ask.has(NO_STREAM_OPTIONS):
        payload["stream_options"] = {"include_usage": True}
    if ask.max_output_tokens and not (ask.params.get("max_tokens") or ask.params.get("max_completion_tokens")):
        payload["max_completion_tokens" if ask.has(NEWER_CAP) else "max_tokens"] = ask.max_output_tokens
    if ask.tools and ask.has(TOOLS_WITHOUT_REASONING):
        payload["reasoning_effort"] = "none"
    payload = with_params(ask, payload, [{"type": "function", "function": function} for function in functions(ask)])
    if is_marked(ask, "openai"):
        mark_chat(payload)
    return payload


def _assistant(answer: ModelStep, signed: bool) -> Json:
    message = {"role": "assistant", "content": answer.text or None, **answer.native.get("fields", {})}
    if thought := answer.native.get("thought"):
        message["content"] = f"{OPEN}{thought}{CLOSE}\n\n{answer.text}"
    extras = answer.native.get("calls", [])
    if len(extras) != len(answer.calls):
        extras = [{}] * len(answer.calls)
    if answer.calls:
        if signed and not (any(extras) or "reasoning_details" in message):
            extras = [_UNSIGNED, *extras[1:]]  # Gemini signs only the first call of a step
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}, **extra}
            for call, extra in zip(answer.calls, extras, strict=True)
        ]
    return message


@attrs.define
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.Factory(list)
    extra: Json = attrs.Factory(dict)


class ChatReader(Reader):
    def __init__(self, provider: str, on_text: Listener | None = None, on_reasoning: Listener | None = None) -> None:
        super().__init__(provider, on_text, on_reasoning)
        self._calls: list[_Call] = []
        self._by_id: dict[str, _Call] = {}
        self._by_index: dict[int, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[tuple[Json, list[str]]] = []  # each with the pieces of its text
        self._extra: Json = {}
        self._shown_from = ""  # the field whose reasoning is passed on, as servers repeat it in several

    def _read_whole(self, body: Json) -> None:
        choice = self._choice(body)
        if not choice.get("message") and not choice.get("finish_reason"):
            raise reported(body, "the reply has no choices, as one in the style 'openai' would")
        message = obj(choice.get("message"))
        self._read_message(message)
        self._details = [(detail, []) for detail in objects(message.get("reasoning_details"))]
        for raw in objects(message.get("tool_calls")):
            self._calls.append(_Call())
            self._read_call(self._calls[-1], raw)
        self._stopped(choice.get("finish_reason"))

    def _read_event(self, event: Json) -> None:
        # This runs for every few characters of an answer, so each field is looked into only if it is there.
        if "choices" not in event and (event.get("object") == "error" or isinstance(event.get("message"), str)):
            raise reported(event)
        choice = self._choice(event)
        delta = obj(choice.get("delta"))
        self._read_message(delta)
        if "reasoning_details" in delta:
            for detail in objects(delta["reasoning_details"]):
                self._read_detail(detail)
        if "tool_calls" in delta:
            for raw in objects(delta["tool_calls"]):
                self._read_call(self._continued(raw), raw)
        if (reason := choice.get("finish_reason")) is not None:
            self._stopped(reason)

    def _choice(self, body: Json) -> Json:
        """The first choice. Notes the usage, and raises an error wherever it is."""
        groq = obj(body["x_groq"]) if "x_groq" in body else None
        if groq:
            self._count(groq.get("usage"))
        if (usage := body.get("usage")) or not self._model:
            self._count(usage)
            self._note_terms(body)
        choice: Json
        choices = body.get("choices")
        if not (type(choices) is list and len(choices) == 1 and type(choice := choices[0]) is dict):
            choices = objects(choices)
            choice = choices[0] if len(choices) == 1 else next((one for one in choices if not one.get("index")), {})
        if choice.get("index") and "delta" in choice:
            choice = {}
        for holder in body, groq, choice:
            if holder and holder.get("error"):
                raise reported(holder)
        return choice

    def _read_message(self, message: Json) -> None:
        content = message.get("content")
        if type(content) is str:
            self._say(content)
        elif isinstance(content, list):
            for part in objects([{"text": part} if isinstance(part, str) else part for part in content]):
                if part.get("type") in (None, "text"):
                    self._say(string(part.get("text")))
                elif part.get("type") == "thinking":  # Mistral's
                    self._show("content", plain(part.get("thinking")))
                self._refuse(part)
        elif content is not None:
            self._say(string(content))
        if _RARER_FIELDS.isdisjoint(message):
            return
        self._refuse(message)
        for field in ("reasoning_content", "reasoning"):
            if isinstance(piece := message.get(field), str):
                self._reasoning.setdefault(field, []).append(self._produced(piece))
                self._show(field, piece)
        if "reasoning_details" in message:
            for detail in objects(message["reasoning_details"]):
                self._show("reasoning_details", detail.get(_text_field(detail)))
        if "extra_content" in message:
            _merge(self._extra, obj(message["extra_content"]))

    def _show(self, field: str, piece: object) -> None:
        if piece and self._shown_from in ("", field):
            self._shown_from = field
            self._think(piece)

    def _refuse(self, holder: Json) -> None:
        if refusal := string(holder.get("refusal")):
            self._say(refusal)
            self._stop = "contentFilter"

    def _read_detail(self, piece: Json) -> None:
        """OpenRouter streams a block of reasoning in pieces, the signature last, and takes it back whole."""
        field = _text_field(piece)
        text = string(piece.get(field)) if field else ""
        last, texts = self._details[-1] if self._details else ({}, [])
        self.progress += bool(text or piece.get("data"))
        same = all(piece.get(key) in (None, last.get(key)) for key in ("type", "index", "id"))
        if field and same and not (text and last.get("signature")):
            last.update((key, value) for key, value in piece.items() if value)
            texts.append(text)
        else:
            self._details.append((piece, [text] if field else []))

    def _continued(self, raw: Json) -> _Call:
        """The call that a delta belongs to, which may be a new one."""
        call_id, at = string(raw.get("id") or ""), index(raw.get("index"))
        call = self._by_index.get(at) if at is not None else self._calls[-1] if self._calls else None
        if call and call_id and call_id != call.id and (call.id or call.name):
            call = self._by_id.get(call_id)
        elif call and not call_id and _is_another(call, obj(raw.get("function"))):
            call = None
        if call is None:
            self._calls.append(call := _Call())
            self.progress += bool(call_id or obj(raw.get("function")).get("name"))
        if call_id:
            self._by_id[call_id] = call
        if at is not None:
            self._by_index[at] = call
        return call

    def _read_call(self, call: _Call, raw: Json) -> None:
        function = obj(raw.get("function"))
        call.id = call.id or string(raw.get("id"))
        call.name = call.name or string(function.get("name"))
        if piece := arguments(function.get("arguments")):
            if call.arguments == ["{}"]:  # a placeholder in the opening delta
                call.arguments.clear()
            call.arguments.append(self._produced(piece))
        if "extra_content" in raw:
            _merge(call.extra, obj(raw["extra_content"]))

    def _assemble(self) -> tuple[list[CallParts], Json]:
        fields: Json = {field: "".join(pieces) for field, pieces in self._reasoning.items()}
        if self._details:
            fields["reasoning_details"] = [
                {**detail, _text_field(detail): "".join(texts)} if any(texts) else detail
                for detail, texts in self._details
            ]
        calls = []
        for call in self._calls:
            if call.id or call.name or call.arguments:
                calls.append(call)
            else:  # a signature in a delta of its own, under an index of its own
                _merge(calls[-1].extra if calls else self._extra, call.extra)
        if self._extra:
            fields["extra_content"] = self._extra
        native: Json = {"fields": fields} if fields else {}
        if calls and (thought := split_thought("".join(self._text))[0]):  # the model needs it to go on from the results
            native["thought"] = thought
        if any(call.extra for call in calls):
            native["calls"] = [{"extra_content": call.extra} if call.extra else {} for call in calls]
        return [(call.id, call.name, "".join(call.arguments)) for call in calls], native

    def _tokens(self) -> Tokens:
        counts = self._counts
        read = self._detail("prompt_tokens_details", "cached_tokens")
        return Tokens(
            count(counts.get("prompt_tokens")),
            count(counts.get("completion_tokens")),
            count(read or next(filter(None, map(counts.get, _CACHE_READS)), 0)),
            count(self._detail("prompt_tokens_details", "cache_write_tokens")),
            count(self._detail("completion_tokens_details", "reasoning_tokens") or counts.get("reasoning_tokens")),
        )


def _is_another(call: _Call, function: Json) -> bool:
    """Some servers send each call whole, with neither an id nor an index to tell it from the one before."""
    if not (call.name and function.get("name")):
        return False
    if function["name"] != call.name:
        return True
    if len(call.arguments) != 1 or not arguments(function.get("arguments")).startswith("{"):
        return False
    try:
        return bool(decode(call.arguments[0]))
    except Failure:
        return False


def _text_field(detail: Json) -> str:
    kind = detail.get("type")
    return "text" if kind == "reasoning.text" else "summary" if kind == "reasoning.summary" else ""


def _merge(into: Json, more: Json) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        else:
            into[key] = value
