"""Anthropic's messages."""

from contextlib import suppress

import attrs

from ..._values._media import shown_after_result
from ..._values._model import Usage
from .._failure import Failure, reported
from .._price import Charge
from ._cache import is_marked, mark_messages
from ._json import Json, arguments, count, decode, index, obj, objects, string
from ._parts import for_anthropic
from ._quirks import NO_CONTAINER, NO_THINKING
from ._reader import CallParts, Listener, Reader, Tokens
from ._transcript import THINKING, Ask, ModelStep, PromptStep, SettledCall, functions, plain, steps, with_params

DEFAULT_MAX_TOKENS = 8192  # the API insists on a cap

_IN_THE_TOTAL = ("message", "fallback_message")  # the steps of `usage.iterations` that the top-level counts include
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def request(ask: Ask) -> Json:
    system: list[str] = []
    messages: list[Json] = []
    container = ""  # where the server runs the code of an answer that is not finished

    def add(role: str, blocks: list[Json]) -> None:
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})

    for step in steps(ask):
        if isinstance(step, ModelStep):
            if not messages:
                add("user", _prompt(PromptStep("user", "")))
            add("assistant", _answer(step))
            add("user", [_result(call) for call in step.calls])
            for call in step.calls:
                if call.parts and call.is_error:  # an error may have only text
                    add("user", list(map(for_anthropic, shown_after_result(call.id, call.parts))))
            container = step.native.get("container", container) if step.calls or step.native.get("paused") else ""
        elif step.role == "system":
            system.append(plain(step.content))
        else:
            add("user", _prompt(step))
    thinking = count(obj(ask.params.get("thinking")).get("budget_tokens"))
    payload: Json = {
        "max_tokens": ask.max_output_tokens or DEFAULT_MAX_TOKENS + thinking,
        "system": "\n\n".join(filter(str.strip, system)) or None,
        "messages": messages,
    }
    tools = [{"input_schema": function.pop("parameters"), **function} for function in functions(ask)]
    payload = with_params(ask, payload, tools)
    if container and not ask.has(NO_CONTAINER):
        given = payload.get("container")  # the user's own: an id, or the skills to load
        payload["container"] = {"id": container, **given} if isinstance(given, dict) else given or container
    if ask.has(NO_THINKING):
        payload["thinking"] = {"type": "disabled"}
    if is_marked(ask, "anthropic"):
        mark_messages(payload, len(tools))
    return payload


def _not_blank(blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block.get("type") != "text" or block["text"].strip()]


def _prompt(prompt: PromptStep) -> list[Json]:
    parts = prompt.content if isinstance(prompt.content, list) else [{"type": "text", "text": prompt.content}]
    return _not_blank(list(map(for_anthropic, parts))) or [{"type": "text", "text": "(empty)"}]


def _answer(answer: ModelStep) -> list[Json]:
    blocks: list[Json] = answer.native.get("blocks", [])
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    if text != answer.text or sum(block["type"] == "tool_use" for block in blocks) != len(answer.calls):
        # No layout was kept, or the message has been edited since.
        blocks = [block for block in blocks if block["type"] not in ("text", "tool_use")]
        blocks += [{"type": "text", "text": answer.text}, *[{"type": "tool_use"}] * len(answer.calls)]
    calls = ({"id": call.id, "name": call.name, "input": call.input} for call in answer.calls)
    blocks = [block | next(calls) if block["type"] == "tool_use" else block for block in _not_blank(blocks)]
    return _without_last_thoughts(blocks)


def _without_last_thoughts(blocks: list[Json]) -> list[Json]:
    """A message may not end in thinking."""
    while blocks and blocks[-1]["type"] in THINKING:
        blocks.pop()
    return blocks


def _result(call: SettledCall) -> Json:
    content: str | list[Json] = call.result if call.result.strip() else "(no output)"
    if call.parts and not call.is_error:
        content = _not_blank(list(map(for_anthropic, call.parts)))
    return {"type": "tool_result", "tool_use_id": call.id, "content": content} | (
        {"is_error": True} if call.is_error else {}
    )


def _is_ordinary(block: Json) -> bool:
    """Whether the message's text and calls say all that the block does. A call made by server-side code says more."""
    caller = block.get("caller")
    return block["type"] in ("text", "tool_use") and not (isinstance(caller, dict) and caller.get("tool_id"))


@attrs.frozen
class _Block:
    fields: Json
    pieces: dict[str, list[str]] = attrs.Factory(dict)


class MessagesReader(Reader):
    def __init__(self, provider: str, on_text: Listener | None = None, on_reasoning: Listener | None = None) -> None:
        super().__init__(provider, on_text, on_reasoning)
        self._blocks: list[_Block] = []
        self._by_index: dict[int | None, _Block] = {}
        self._closed: set[int | None] = set()
        self._opened = False
        self._container = ""

    def _read_whole(self, body: Json) -> None:
        self._count(body.get("usage"))
        if body.get("error") or body.get("type") == "error":
            raise reported(body)
        if body.get("content") is None and not body.get("stop_reason"):
            raise reported(body, "the reply has no content, as one in the style 'anthropic' would")
        self._read_message(body)

    def _read_message(self, message: Json) -> None:
        self._note_terms(message)
        content = message.get("content")
        for block in objects([{"type": "text", "text": content}] if isinstance(content, str) else content):
            self._start(block)
        self._read_outcome(message)

    def _read_outcome(self, holder: Json) -> None:
        if isinstance(container := holder.get("container"), dict):
            self._container = string(container.get("id")) or self._container
        self._stopped(holder.get("stop_reason"))

    def _read_event(self, event: Json) -> None:
        kind = event["type"]
        if kind == "content_block_delta":
            self._read_delta(index(event.get("index")), obj(event.get("delta")))
        elif kind == "content_block_start":
            at = index(event.get("index"))
            self.progress += at not in self._by_index
            self._by_index[at] = self._start(obj(event.get("content_block")))
        elif kind == "content_block_stop":
            at = index(event.get("index"))
            self.progress += at not in self._closed
            self._closed.add(at)
        elif kind == "message_start":
            self.progress += not self._opened
            self._opened, message = True, obj(event.get("message"))
            self._count(message.get("usage"))
            self._read_message(message)
        elif kind == "message_delta":
            if isinstance(usage := event.get("usage"), dict) and usage.get("iterations") and usage.get("input_tokens"):
                self._counts.clear()  # the opening counts were those of the first iteration, which is listed here
            self._count(usage)
            self._read_outcome(obj(event.get("delta")))
        elif kind == "message_stop":
            self.ended = True
        elif kind == "error" or event.get("error"):
            raise reported(event)

    def _start(self, fields: Json) -> _Block:
        block = _Block({**fields, "type": string(fields.get("type"))})
        if block.fields["type"] == "text":
            block.fields["text"] = string(fields.get("text"))
            self._say(block.fields["text"])
        elif block.fields["type"] == "thinking":
            self._think(fields.get("thinking"))
        self._blocks.append(block)
        return block

    def _read_delta(self, at: int | None, delta: Json) -> None:
        kind = string(delta.get("type"))
        block = self._by_index.get(at)
        if block is None:
            if kind != "text_delta":
                raise Failure("the reply is malformed: it has a delta for a block that never started")
            block = self._by_index[at] = self._start({"type": "text"})
        if field := _DELTA_FIELDS.get(kind):
            piece = string(delta.get(field))
            block.pieces.setdefault(field, []).append(piece)
            if field == "text":
                self._say(piece)
            elif field != "signature":
                self._produced(piece)
            if field == "thinking":
                self._think(piece)
        elif kind == "citations_delta":
            if not isinstance(block.fields.get("citations"), list):
                block.fields["citations"] = []
            block.fields["citations"].append(delta.get("citation"))
        elif block.fields["type"] != "text":  # as for compaction, the delta holds the block's fields whole
            block.fields.update((key, value) for key, value in delta.items() if key != "type")

    def _assemble(self) -> tuple[list[CallParts], Json]:
        calls: list[CallParts] = []
        kept: list[Json] = []
        for block in self._blocks:
            fields, kind = block.fields, block.fields["type"]
            streamed = "".join(block.pieces.pop("partial_json", ()))
            for field, pieces in block.pieces.items():
                fields[field] = string(fields.get(field)) + "".join(pieces)
            if kind == "tool_use":
                given = arguments(fields.pop("input", None))
                calls.append((string(fields.pop("id", None)), string(fields.pop("name", None)), streamed or given))
            elif streamed:
                with suppress(Failure):  # the reply was cut there, and the block is dropped below
                    fields["input"] = decode(streamed)
            if kind and (kind != "thinking" or fields.get("signature")):
                kept.append(fields)
        if self._stop in ("maxOutputTokens", "contentFilter"):
            # A server-side call with no result would be refused.
            answered = {string(block.get("tool_use_id")) for block in kept}
            kept = [b for b in kept if not b["type"].endswith("_tool_use") or string(b.get("id")) in answered]
        kept = _without_last_thoughts(kept)
        native: Json = {} if all(map(_is_ordinary, kept)) else {"blocks": kept}
        if self._container:
            native["container"] = self._container
        return calls, native

    def _tokens(self) -> Tokens:
        if self._opened and not (self.finished or self.ended):
            return Tokens()  # the counts that open a stream leave out all that was written before it was cut
        total = sum(map(_usage, self._steps(inside=False)), _usage(self._counts))
        thinking = count(self._detail("output_tokens_details", "thinking_tokens"))
        read, written = total.cache_read_tokens, total.cache_write_tokens
        return Tokens(total.prompt_tokens, total.completion_tokens, read, written, thinking)

    def _steps(self, *, inside: bool) -> list[Json]:
        """The iterations that the top-level counts include, or those that they leave out."""
        listed = self._counts.get("iterations")
        found = [step for step in listed if isinstance(step, dict)] if isinstance(listed, list) else []
        return [step for step in found if (step.get("type") in _IN_THE_TOTAL) == inside]

    def _charges(self) -> list[Charge]:
        own, inside = [self._counts], self._steps(inside=True)
        if any(map(self._other_model, inside)) and sum(map(_usage, inside), Usage()) == _usage(self._counts):
            own = inside  # the server fell back from one model to another
        charges = [
            Charge(self._other_model(step), _usage(step), _written_for_an_hour(step))
            for step in (*own, *self._steps(inside=False))
        ]
        if searches := count(self._detail("server_tool_use", "web_search_requests")):
            charges.append(Charge("", Usage(), {"web_searches": searches}))
        return charges

    def _other_model(self, step: Json) -> str:
        model = step.get("model")
        return model if isinstance(model, str) and model != self._model else ""


def _usage(counts: Json) -> Usage:
    fresh, output, read, written = (
        count(counts.get(name))
        for name in ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    )
    return Usage.reported(fresh + read + written, output, 0, read, written)


def _written_for_an_hour(counts: Json) -> dict[str, int]:
    lifetimes = counts.get("cache_creation")
    tokens = count(lifetimes.get("ephemeral_1h_input_tokens")) if isinstance(lifetimes, dict) else 0
    return {"cache_write_1h_tokens": min(tokens, _usage(counts).cache_write_tokens)} if tokens else {}
