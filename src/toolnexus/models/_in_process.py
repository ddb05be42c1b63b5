"""A function in place of a provider."""

import copy
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import msgspec

from .._util._callbacks import invoke, logger
from .._values._errors import ProviderError, refuse_unknown
from .._values._media import has_media, shown_after_result, text_of, without_estimate
from .._values._model import MAX_REPLY_BYTES, Message, ModelCall, Price, Reply, Usage
from .._values._text import encodable
from ._list_prices import list_price, may_be_listed
from ._llm import LLM
from ._price import Rates, dollars, priced
from ._think import split_thought

_KEYS = frozenset({"content", "tool_calls", "reasoning", "usage", "finish_reason"})
_TOTALS = frozenset({"prompt_tokens", "completion_tokens", "total_tokens", "cost"})
USAGE_DETAILS = {  # our name for a count, and where OpenAI has it
    "cache_read_tokens": ("prompt_tokens_details", "cached_tokens"),
    "cache_write_tokens": ("prompt_tokens_details", "cache_write_tokens"),
    "reasoning_tokens": ("completion_tokens_details", "reasoning_tokens"),
}
_UNNAMED = "in-process"


class InProcessModel:
    """Calls the host's function: no stream, and no second attempt unless it refuses media."""

    __slots__ = ("_generate", "_max_output_tokens", "_price", "name")
    provider = "in_process"

    def __init__(self, generate: Callable[..., Any], name: str | None, llm: LLM | None) -> None:
        self._generate, self.name = generate, name or _UNNAMED
        self._max_output_tokens = llm.max_output_tokens if llm else None
        self._price = Rates.of(llm.price) if llm else None

    def complete(self, call: ModelCall) -> Coroutine[Any, Any, Reply]:
        messages = list(map(dict.copy, call.messages))  # so that the function can keep or edit them
        for message in messages:
            if type(message.get("content")) is list:
                return self._complete_with_parts(call)
            if "native" in message or "is_error" in message:
                _drop_our_keys(message)
        return self._ask(call, messages)

    async def _complete_with_parts(self, call: ModelCall) -> Reply:
        from ._failure import raised_by_function
        from ._refused_media import suspects, without_refused

        notes: list[str] = []
        messages = without_refused(call.messages, _UNNAMED, notes)
        while True:
            try:
                reply = await self._ask(call, _with_media_placed([_drop_our_keys(each.copy()) for each in messages]))
            except Exception as error:
                for note in suspects(raised_by_function(error), messages):
                    if (fewer := without_refused(call.messages, _UNNAMED, [*notes, note])) != messages:
                        notes.append(note)
                        messages = fewer
                        break
                else:
                    raise
                continue
            if notes:
                reply.message["native"] = {"provider": _UNNAMED} | dict.fromkeys(notes, True)
                logger.warning("%s refused an image or a document, and has answered without it", reply.model)
            return reply

    async def _ask(self, call: ModelCall, messages: list[Message]) -> Reply:
        name = call.model or self.name
        price: Price | None = self._price
        if call.needs_price and price is None and name != _UNNAMED:
            price = await list_price("", name)
        request: dict[str, Any] = {"messages": messages, "tools": list(call.tools), "model": name}
        usage = None
        received: int | None = 0  # what a cancel leaves: the function may have spent tokens on the prompt
        limit = await call.acquire(self._max_output_tokens, price)
        if most := limit or self._max_output_tokens:
            request["max_output_tokens"] = most
        try:
            try:
                answer = await invoke(self._generate, request, blocking=True)
            except Exception as error:
                received = None
                if isinstance(error, ProviderError):
                    from ._failure import raised_by_function

                    error.reason = raised_by_function(error).diagnosis
                raise
            try:
                if type(answer) is not dict and not isinstance(answer, Mapping):
                    raise TypeError(f"expected a dict with 'content' or 'tool_calls', got {type(answer).__name__}")
                if (told := answer.get("usage")) is not None:
                    usage = priced(_usage(told), price)
                message, received = _message(answer)
                if (reasoning := answer.get("reasoning")) is not None and not isinstance(reasoning, str):
                    raise TypeError(f"'reasoning' must be a string, not {type(reasoning).__name__}")
            except (TypeError, ValueError, RecursionError) as error:
                raise ProviderError(f"the in-process model returned a malformed reply: {error}") from error
            if received > MAX_REPLY_BYTES:
                raise ProviderError(f"the reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB")
            if "think>" in (content := message["content"] or ""):
                thought, content = split_thought(content)
                message["content"] = content or (None if "tool_calls" in message else "")
                reasoning = (reasoning or "") + thought
            if reasoning and call.stream:
                call.on_reasoning(encodable(reasoning))
            if usage and usage.cost is None and may_be_listed("", name):
                usage = priced(usage, await list_price("", name))
        finally:
            call.release(usage, None if usage and (usage.total_tokens or usage.cost is None) else received)
        is_empty = not (received or reasoning) and usage and usage.prompt_tokens == usage.total_tokens > 0
        if is_empty and answer.get("finish_reason") == "length":
            from ._failure import NO_ROOM

            raise ProviderError(NO_ROOM, reason="too_long")
        # A function that passes the limit on to a provider may say nothing of a cut but the count.
        if answer.get("finish_reason") == "length" or (limit and usage and usage.completion_tokens == limit):
            return Reply(message, name, usage, "maxOutputTokens", limit)
        return Reply(message, name, usage)


def _drop_our_keys(message: Message) -> Message:
    message.pop("native", None)
    message.pop("is_error", None)
    return message


def _with_media_placed(messages: list[Message]) -> list[Message]:
    """The media of a step's tool results follow those results, in a user message."""
    placed: list[Message] = []
    waiting: list[Any] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        content = message.get("content")
        if isinstance(content, list):
            if message.get("role") == "tool" and has_media(content):
                waiting += copy.deepcopy(shown_after_result(message.get("tool_call_id", ""), content))
                message["content"] = text_of(content)
            else:
                message["content"] = copy.deepcopy(list(map(without_estimate, content)))
        placed.append(message)
        if waiting and following.get("role") != "tool":
            placed.append({"role": "user", "content": waiting})
            waiting = []
    return placed


def _message(answer: Mapping[str, Any]) -> tuple[Message, int]:
    """The assistant's message, and its characters."""
    content, calls = answer.get("content"), answer.get("tool_calls")
    if content is None and calls is None:  # probably an answer under another key, which must not pass for silence
        refuse_unknown("key", answer, _KEYS)
    if content is not None and not isinstance(content, str):
        raise TypeError(f"'content' must be a string, not {type(content).__name__}")
    size = len(content or "")
    if not calls:
        return {"role": "assistant", "content": encodable(content or "")}, size
    if not isinstance(calls, list | tuple):
        raise TypeError(f"'tool_calls' must be a list, not {type(calls).__name__}")
    tool_calls = []
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise TypeError("each of 'tool_calls' must be a dict with a 'name' and 'arguments'")
        arguments = _arguments(function.get("arguments"))
        size += len(arguments)
        function = {"name": encodable(function["name"]), "arguments": arguments}
        tool_calls.append({"id": encodable(str(call.get("id") or "")), "type": "function", "function": function})
    return {"role": "assistant", "content": encodable(content) if content else None, "tool_calls": tool_calls}, size


def _arguments(value: object) -> str:
    if value is None or value == "":
        return "{}"
    if isinstance(value, str):
        return encodable(value)
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        return "[" * 1000 + "]" * 1000  # as unreadable as they were, so that the model is told why
    except UnicodeEncodeError:
        import json

        return json.dumps(value)


def _usage(usage: object) -> Usage | None:
    if usage is None:
        return None
    if type(usage) is not dict and not isinstance(usage, Mapping):
        raise TypeError(f"'usage' must be a dict, not {type(usage).__name__}")
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens"), usage.get("total_tokens")
    for count in counts:
        if count is not None and (type(count) is not int or count < 0):
            raise TypeError(f"'usage' must hold whole numbers from 0 up, not {count!r}")
    cost = usage.get("cost")
    if cost is not None and (cost := dollars(cost)) is None:
        raise TypeError(f"the 'cost' in 'usage' must be dollars from 0 up, not {usage['cost']!r}")
    if counts == (None, None, None) and cost is None:
        return None
    prompt, completion, total = counts
    if _TOTALS.issuperset(usage):
        return Usage.reported(prompt or 0, completion or 0, total or 0, cost=cost)
    read, written, reasoning = (_detail(usage, name, *place) for name, place in USAGE_DETAILS.items())
    return Usage.reported(prompt or 0, completion or 0, total or 0, read, written, reasoning, cost)


def _detail(usage: Mapping[str, Any], name: str, group: str, name_in_group: str) -> int:
    """A count under our name for it, or where OpenAI has it."""
    count, details = usage.get(name), usage.get(group)
    if count is None and isinstance(details, Mapping):
        count = details.get(name_in_group)
    if count is not None and (type(count) is not int or count < 0):
        raise TypeError(f"'usage' must hold whole numbers from 0 up, not {count!r}")
    return count or 0
