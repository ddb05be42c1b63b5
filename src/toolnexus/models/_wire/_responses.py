"""OpenAI's responses."""

from collections.abc import Mapping
from typing import Any

from .._failure import Failure, reported
from .._price import Charge
from ._json import Json, arguments, count, index, obj, objects, string
from ._parts import for_responses
from ._reader import CallParts, Listener, Reader, Tokens
from ._transcript import Ask, ModelStep, PromptStep, functions, steps, with_params

_ENDS = ("response.completed", "response.incomplete", "response.failed")
_REASONING_DELTAS = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)
_UNFINISHED = ("incomplete", "failed", "cancelled")
_REGROUPED = (
    ("reasoning_effort", "reasoning", "effort"),
    ("verbosity", "text", "verbosity"),
    ("response_format", "text", "format"),
)


def request(ask: Ask) -> Json:
    items: list[Json] = []
    for step in steps(ask):
        if isinstance(step, PromptStep):
            content = step.content
            if isinstance(content, list):
                content = list(map(for_responses, content))
            items.append({"role": step.role, "content": content})
        else:
            items += _answer(step)
            for call in step.calls:
                output = list(map(for_responses, call.parts)) if call.parts else call.result
                items.append({"type": "function_call_output", "call_id": call.id, "output": output})
    payload: Json = {"input": items, "max_output_tokens": ask.max_output_tokens}
    if ask.params.get("store") is False:  # the provider keeps no reasoning, so it has to travel
        payload["include"] = ["reasoning.encrypted_content"]
    # Strict is the default here, and refuses any schema with an optional argument.
    return with_params(ask, payload, [{"type": "function", "strict": False, **function} for function in functions(ask)])


def from_chat_params(params: Mapping[str, Any]) -> Json:
    """Parameters that were written for chat completions, as this API takes them."""
    moved = {"store": False, **params}  # unlike chat completions, this API would keep the conversation by default
    for name in ("max_tokens", "max_completion_tokens"):
        if cap := moved.pop(name, None):
            moved["max_output_tokens"] = cap
    for name, group, key in _REGROUPED:
        if (value := moved.pop(name, None)) is not None:
            moved[group] = {**moved.get(group, {}), key: _flat(value)}
    if "tool_choice" in moved:
        moved["tool_choice"] = _flat(moved["tool_choice"])
    moved["tools"] = [_flat(tool) for tool in moved.get("tools") or ()]
    moved.pop("stream_options", None)
    return moved


def _flat(value: Any) -> Any:
    """Chat completions nest `{"type": "x", "x": {...}}`, where this API has the fields beside the type."""
    if isinstance(value, dict) and isinstance(inner := value.get(value.get("type")), dict):
        return {"type": value["type"], **inner}
    return value


def _answer(answer: ModelStep) -> list[Json]:
    items: list[Json] = answer.native.get("items", [])
    slots = sum(item["type"] == "function_call" for item in items)
    if "".join(map(_text, items)) != answer.text or slots != len(answer.calls):
        # No items were kept, or the message has been edited since. Reasoning is refused without the very item
        # that followed it, so all of them go.
        items = [{"type": "message", "role": "assistant", "content": answer.text}] if answer.text else []
        items += [{"type": "function_call"}] * len(answer.calls)
    calls = ({"call_id": call.id, "name": call.name, "arguments": call.arguments} for call in answer.calls)
    return [item | next(calls) if item["type"] == "function_call" else item for item in items]


def _parts(item: Json) -> list[Json]:
    if item.get("type") != "message":
        return []
    content = item.get("content")
    return [{"type": "output_text", "text": content}] if isinstance(content, str) else objects(content)


def _text(item: Json) -> str:
    spoken = (part for part in _parts(item) if part.get("type") in ("output_text", "text", "refusal"))
    return "".join(string(part.get("text") or part.get("refusal")) for part in spoken)


def _as_input(message: Json) -> Json:
    """An output message, with what the API requires of one that comes back and some servers leave out."""
    if not message.get("id"):
        return {"type": "message", "role": "assistant", "content": _text(message)}
    parts = [{"annotations": [], **part} if part.get("type") == "output_text" else part for part in _parts(message)]
    return {"role": "assistant", "status": "completed", **message, "content": parts}


class ResponsesReader(Reader):
    def __init__(self, provider: str, on_text: Listener | None = None, on_reasoning: Listener | None = None) -> None:
        super().__init__(provider, on_text, on_reasoning)
        self._streamed: dict[object, Json] = {}
        self._arguments: dict[object, list[str]] = {}
        self._output: list[Json] = []
        self._seen: set[tuple[str, int | str]] = set()  # which items have been announced, and which are done
        self._paragraph: object = None  # the part of the reasoning that was last passed on

    def _read_whole(self, body: Json) -> None:
        self._read_response(body, string(body.get("status")) if "output" in body else "")
        if body.get("output") is None and self._stop == "end":
            raise reported(body, "the reply has no output, as one in the style 'openai-responses' would")

    def _read_event(self, event: Json) -> None:
        kind = string(event["type"])
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._say(string(event.get("delta")))
            if kind == "response.refusal.delta":
                self._stop = "contentFilter"
        elif kind == "response.function_call_arguments.delta":
            pieces = self._arguments.setdefault(_place(event, event.get("item_id")), [])
            pieces.append(self._produced(string(event.get("delta"))))
        elif kind in ("response.output_item.added", "response.output_item.done"):
            item = obj(event.get("item"))
            place = _place(event, item.get("id") or item.get("call_id"))
            self.progress += (kind, place) not in self._seen
            self._seen.add((kind, place))
            # Only a call is worth anything before it is done: its arguments come as deltas.
            if kind.endswith("done") or item.get("type") == "function_call":
                self._streamed[object() if place == "" else place] = item
        elif kind in _ENDS:
            response = obj(event.get("response"))
            status = string(response.get("status"))
            self._read_response(response, status if status in _UNFINISHED else kind.removeprefix("response."))
            self._stopped(status)
            self.finished = self.ended = True
        elif kind == "error" or event.get("error"):
            raise reported(event)
        elif isinstance(event.get("delta"), str):
            self._produced(event["delta"])
            if kind in _REASONING_DELTAS:
                self._show((event.get("output_index"), event.get("summary_index")), event["delta"])

    def _show(self, paragraph: object, piece: object) -> None:
        if piece and isinstance(piece, str):
            self._think(piece if self._paragraph in (None, paragraph) else f"\n\n{piece}")
            self._paragraph = paragraph

    def _show_all(self, items: list[Json]) -> None:
        thoughts = (item.get("summary") or item.get("content") for item in items if item.get("type") == "reasoning")
        for at, part in enumerate(part for parts in thoughts if isinstance(parts, list) for part in parts):
            self._show(at, part.get("text") if isinstance(part, dict) else part)

    def _read_response(self, response: Json, status: str) -> None:
        self._count(response.get("usage"))
        self._note_terms(response)
        if response.get("error"):
            raise reported({"error": response["error"]})
        reason = obj(response.get("incomplete_details")).get("reason")
        if status == "incomplete" or (reason and not response.get("output")):
            self._stop = "contentFilter" if reason == "content_filter" else "maxOutputTokens"
        elif status not in ("", "completed"):
            raise Failure("the response did not complete", said=f"its status is {status!r}")
        self._output = objects(response.get("output"))

    def _items(self) -> list[Json]:
        """The closing event lists the output too, but it can be empty, and its reasoning is not what goes back."""
        for place, item in self._streamed.items():
            if item.get("type") == "function_call" and not item.get("arguments"):
                item["arguments"] = "".join(self._arguments.get(place, ()))
        if len(self._output) < len(self._streamed):
            return list(self._streamed.values())
        done = {string(item.get("id")): item for item in self._streamed.values() if item.get("id")}
        return [done.get(string(item.get("id")), item) for item in self._output]

    def _assemble(self) -> tuple[list[CallParts], Json]:
        items = self._items()
        if self._paragraph is None:
            self._show_all(items)
        said, text = "".join(self._text), "".join(map(_text, items))
        if text.startswith(said):
            self._say(text[len(said) :])
        calls: list[CallParts] = []
        kept: list[Json] = []
        for item in items:
            kind = string(item.get("type"))
            if kind == "function_call":
                call_id, name = string(item.pop("call_id", None)), string(item.pop("name", None))
                calls.append((call_id, name, arguments(item.pop("arguments", None))))
            elif kind == "message":
                if any(part.get("type") == "refusal" for part in _parts(item)):
                    self._stop = "contentFilter"
                item = _as_input(item)
            if kind:
                kept.append(item)
        while kept and kept[-1]["type"] == "reasoning":  # refused without the item that follows it
            kept.pop()
        return calls, {"items": kept} if kept else {}

    def _charges(self) -> list[Charge]:
        items = max(self._output, list(self._streamed.values()), key=len)
        searches = {
            "web_searches": sum(map(_is_web_search, items)),
            "storage_searches": sum(item.get("type") == "file_search_call" for item in items),
        }
        return [Charge("", usage, searches)] if any(searches.values()) and (usage := self.usage) else []

    def _tokens(self) -> Tokens:
        return Tokens(
            count(self._counts.get("input_tokens")),
            count(self._counts.get("output_tokens")),
            count(self._detail("input_tokens_details", "cached_tokens")),
            count(self._detail("input_tokens_details", "cache_write_tokens")),
            count(self._detail("output_tokens_details", "reasoning_tokens")),
        )


def _is_web_search(item: Json) -> bool:
    """Opening a page, or looking in one, is a call of the same type, and has no fee."""
    action = item.get("action")
    return item.get("type") == "web_search_call" and (not isinstance(action, dict) or action.get("type") == "search")


def _place(event: Json, item_id: object) -> int | str:
    """Which item an event is about. llama.cpp numbers none."""
    at = index(event.get("output_index"))
    return string(item_id) if at is None else at
