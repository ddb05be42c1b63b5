"""Checks a request against the official packages' types, and the rules that providers add to them."""

import collections.abc
import functools
import json
import re
import types
import typing

import typing_extensions
from anthropic.types import message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

OFFICIAL = {
    "openai": completion_create_params.CompletionCreateParams,
    "anthropic": message_create_params.MessageCreateParams,
    "openai-responses": response_create_params.ResponseCreateParams,
}


@functools.cache
def hints(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Stricter than pydantic, which lets unknown keys pass and checks iterables only when they are read."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.Annotated):
        return fits(value, args[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, arg) for arg in args)
    if origin is typing.Literal:
        return value in args
    if origin is dict:
        return isinstance(value, dict)
    if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
        return isinstance(value, list) and all(fits(item, args[0]) for item in value)
    if typing_extensions.is_typeddict(kind):
        fields = hints(kind)
        required = {name for name, hint in fields.items() if typing.get_origin(hint) is typing.Required}
        keys_fit = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return keys_fit and all(fits(item, fields[name]) for name, item in value.items())
    return isinstance(value, kind)


def check(style, payload):
    assert fits(payload, OFFICIAL[style]), payload
    assert payload.get("tools") != []
    calls, results = [], []
    if style == "openai":
        for before, message in zip([{}, *payload["messages"]], payload["messages"], strict=False):
            if message["role"] == "tool":
                results.append(message["tool_call_id"])
                continue
            assert [id for id, _ in calls] == results
            assert before.get("role") != "tool" or message["role"] == "assistant"
            if message["role"] == "assistant":
                assert (message["content"] or message["tool_calls"]) and message.get("tool_calls") != []
                for call in message.get("tool_calls", ()):
                    assert isinstance(json.loads(call["function"]["arguments"]), dict)
                    calls.append((call["id"], call["function"]["name"]))
    elif style == "anthropic":
        for at, message in enumerate(payload["messages"]):
            blocks = message["content"]
            assert blocks and message["role"] == ("user", "assistant")[at % 2]
            assert all(block["text"].strip() for block in blocks if block["type"] == "text")
            results += [block["tool_use_id"] for block in blocks[: len(calls) - len(results)]]
            calls += [(block["id"], block["name"]) for block in blocks if block["type"] == "tool_use"]
        assert payload["messages"][-1]["role"] == "user"
    else:
        calls = [(item["call_id"], item["name"]) for item in payload["input"] if item.get("type") == "function_call"]
        results = [item["call_id"] for item in payload["input"] if item.get("type") == "function_call_output"]
    assert [id for id, _ in calls] == results and len(set(results)) == len(results)
    assert all(re.fullmatch(r"[\w-]{1,40}", id) and re.fullmatch(r"[\w-]{1,64}", name, re.A) for id, name in calls)
