"""What real endpoints send, read by the codecs."""

import copy
import json
import random

import msgspec
import pytest
from support.model_wires import STYLES, block, chunk, events, whole

from toolnexus import ProviderError
from toolnexus._values._model import Usage
from toolnexus.models._wire import CODECS
from toolnexus.models._wire._json import encode
from toolnexus.models._wire._transcript import Ask

RESPONSES = "openai-responses"


def read(style, body, on_text=None):
    """`body` is a whole reply, or a list of events."""
    reader = CODECS[style].reader("here", on_text)
    if isinstance(body, list):
        for event in body:
            reader.event("message", event if isinstance(event, str) else json.dumps(event))
    else:
        reader.whole(copy.deepcopy(body))
    return reader.reply("m")


def calls_of(reply):
    return [(c["id"], c["function"]["name"], c["function"]["arguments"]) for c in reply.message.get("tool_calls", [])]


def sent_back(style, reply, provider="here"):
    messages = [{"role": "user", "content": "go"}, reply.message]
    payload = json.loads(encode(CODECS[style].request(Ask(provider=provider, model="m", messages=messages))))
    return payload.get("messages") or payload["input"]


def chat(finish="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish}]}


def part(index=None, id=None, name=None, arguments=None, **more):
    return chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **more}])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("form", [whole, events])
def test_text_calls_and_usage(style, form):
    reply = read(style, form(style, "Let me look.", [("a", "f", {"x": 1}), ("b", "g", {})]))
    assert reply.message["content"] == "Let me look."
    assert calls_of(reply) == [("a", "f", '{"x": 1}'), ("b", "g", "{}")]
    assert (reply.usage, reply.stop) == (Usage(10, 5, 15), "end")


TWO = [("a", "f", '{"x":1}'), ("b", "g", "{}")]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        pytest.param([part(None, "a", "f", '{"x"'), part(arguments=":1}"), part(None, "b", "g")], TWO, id="no index"),
        pytest.param([part(0, "a", "f", '{"x"'), part(0, "", "", ":1}"), part(0, "b", "g", "")], TWO, id="always 0"),
        pytest.param([part(0, "a", "f", '{"x"'), part(0, "a", "f", ":1}"), part(1, "b", "g")], TWO, id="repeats"),
        pytest.param([part(0, "a", "f", '{"x"'), part(1, "b", "g"), part(0, arguments=":1}")], TWO, id="interleaved"),
        pytest.param([part(0, "a", "f", '{"x"'), part(0, "b", "g"), part(0, "a", None, ":1}")], TWO, id="by id"),
        pytest.param([part(0, "a", "f", "{}"), part(0, arguments='{"x":1}')], TWO[:1], id="placeholder"),
        pytest.param([part(0, "", "f"), part(1, None, "g")], [("", "f", "{}"), ("", "g", "{}")], id="no ids"),
        pytest.param([part(0, "", "f", '{"x":1}')] * 2, [("", "f", '{"x":1}')] * 2, id="whole calls, unmarked"),
        pytest.param([part(0, "a", "f"), part(1, "a", "g")], [("a", "f", "{}"), ("a", "g", "{}")], id="one id twice"),
        pytest.param([part(0, "a", "f", {"x": 1})], [("a", "f", '{"x": 1}')], id="an object"),
        pytest.param([part(0, "a", "f", '{"x": ')], [("a", "f", '{"x": ')], id="broken JSON stays broken"),
    ],
)
def test_call_deltas(parts, expected):
    assert calls_of(read("openai", [*parts, chunk("stop")])) == expected


def test_a_whole_reply_has_one_call_for_each_entry():
    entry = {"index": 0, "function": {"name": "f"}}
    assert calls_of(read("openai", chat(tool_calls=[entry, entry]))) == [("", "f", "{}")] * 2


@pytest.mark.parametrize("end", [["[DONE]"], [chunk("stop")], [chunk("stop"), chunk("stop"), chunk(""), "[DONE]"]])
def test_empty_chunks_and_odd_endings(end):
    empty = [{"choices": None}, {"choices": []}, {"choices": [{"delta": None, "finish_reason": ""}]}, ""]
    assert read("openai", [*empty, chunk(content="hi"), *end]).message == {"role": "assistant", "content": "hi"}


def test_content_can_be_absent_or_parts():
    assert read("openai", chat(role="assistant")).message["content"] == ""
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "yes"}]
    assert read("openai", chat(content=parts)).message["content"] == "yes"


def test_surrogates_are_joined_across_deltas_and_lone_ones_replaced():
    seen = []
    pieces = ["a\ud83d", "\ude00", "\udc00b", "\ud83d"]
    reply = read("openai", [*(chunk(content=p) for p in pieces), chunk("stop", reasoning="\ud800")], seen.append)
    assert reply.message["content"] == "".join(seen) == "a😀\ufffdb\ufffd"
    assert msgspec.json.decode(msgspec.json.encode(reply.message)) == reply.message


@pytest.mark.parametrize(
    ("style", "body", "usage"),
    [
        ("openai", [chunk("stop") | {"usage": {"prompt_tokens": 3, "completion_tokens": 4}}], Usage(3, 4, 7)),
        ("openai", [chunk("stop") | {"x_groq": {"usage": {"prompt_tokens": 3}}}], Usage(3, 0, 3)),
        (
            "openai",
            [
                {"usage": {"prompt_tokens": 3, "completion_tokens": 1}},
                chunk("stop") | {"usage": {"prompt_tokens": None, "completion_tokens": 9}},
            ],
            Usage(3, 9, 12),
        ),
        (
            "openai",
            chat() | {"usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 9}},
            Usage(1, 8, 9, reasoning_tokens=6),
        ),
        ("openai", chat() | {"usage": {"prompt_tokens": 0, "total_tokens": 0}}, None),
        (
            "anthropic",
            {
                "content": [],
                "usage": {
                    "input_tokens": 1,
                    "cache_creation_input_tokens": 10,
                    "cache_read_input_tokens": 100,
                    "output_tokens": 2,
                    "iterations": [
                        {"type": "compaction", "input_tokens": 1000, "output_tokens": 20},
                        {"type": "message", "input_tokens": 1, "output_tokens": 0},
                        {"type": "fallback_message", "input_tokens": 1, "output_tokens": 2},
                    ],
                },
            },
            Usage(1111, 22, 1133, cache_read_tokens=100, cache_write_tokens=10),
        ),
    ],
)
def test_usage(style, body, usage):
    assert read(style, body).usage == usage


def incomplete(reason):
    return {"status": "incomplete", "output": [], "incomplete_details": {"reason": reason}}


@pytest.mark.parametrize(
    ("style", "body", "stop"),
    [
        ("openai", chat("length"), "maxOutputTokens"),
        ("openai", [chunk("length"), chunk("stop")], "maxOutputTokens"),
        ("openai", chat("content_filter"), "contentFilter"),
        ("openai", chat(refusal="I can't."), "contentFilter"),
        ("openai", chat(refusal="", content="4"), "end"),
        ("anthropic", {"content": [], "stop_reason": "max_tokens"}, "maxOutputTokens"),
        (
            "anthropic",
            {"content": [{"type": "text", "text": "cu"}], "stop_reason": "model_context_window_exceeded"},
            "maxOutputTokens",
        ),
        ("anthropic", {"content": [], "stop_reason": "refusal"}, "contentFilter"),
        ("anthropic", {"content": [], "stop_reason": "pause_turn"}, "pause"),
        (RESPONSES, incomplete("max_output_tokens"), "maxOutputTokens"),
        (RESPONSES, incomplete("something_new"), "maxOutputTokens"),
        (RESPONSES, [{"type": "response.incomplete", "response": incomplete("content_filter")}], "contentFilter"),
        (
            RESPONSES,
            {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}]},
            "contentFilter",
        ),
    ],
)
def test_stop_reasons(style, body, stop):
    assert read(style, body).stop == stop


@pytest.mark.parametrize(
    ("style", "body", "retry"),
    [
        ("openai", {"error": {"message": "boom", "code": 502}}, True),
        ("openai", {"object": "error", "message": "boom", "code": 400}, False),
        ("openai", {"choices": [{"error": {"message": "boom"}}]}, False),
        ("openai", [chunk("stop", content="hi"), {"error": {"message": "boom"}}], False),
        ("openai", [{"error": "boom"}], False),
        ("anthropic", [{"type": "error", "error": {"type": "overloaded_error", "message": "boom"}}], True),
        ("anthropic", {"type": "error", "error": {"type": "invalid_request_error", "message": "boom"}}, False),
        (RESPONSES, [{"type": "error", "code": "insufficient_quota", "message": "boom"}], False),
        (
            RESPONSES,
            [{"type": "response.failed", "response": {"error": {"code": "server_error", "message": "boom"}}}],
            True,
        ),
    ],
)
def test_an_error_inside_a_success(style, body, retry):
    with pytest.raises(ProviderError, match="boom") as caught:
        read(style, body)
    assert caught.value.retry is retry


def ending(style, form, text, reason):
    known = {"openai": '"stop"', "anthropic": '"end_turn"', RESPONSES: '"completed"'}[style]
    return json.loads(json.dumps(form(style, text)).replace(known, json.dumps(reason)))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("form", [whole, events])
@pytest.mark.parametrize("text", ["", " \n"])
@pytest.mark.parametrize("reason", ["MALFORMED_FUNCTION_CALL", "OTHER", "tool_calls"])
def test_an_empty_reply_needs_a_reason_that_explains_it(style, form, text, reason):
    assert read(style, form(style, text)).stop == "end"
    with pytest.raises(ProviderError, match=f"(?i){reason}"):
        read(style, ending(style, form, text, reason))


def test_an_answer_is_kept_whatever_its_reason_but_a_bare_end_marker_is_none():
    assert read("openai", chat("OTHER", content="4")).message["content"] == "4"
    assert read("openai", chat("SAFETY")).stop == "contentFilter"
    with pytest.raises(ProviderError, match="neither a reply nor"):
        read("openai", ["[DONE]"])


def test_chat_reasoning_goes_back_to_its_provider_only():
    signature = {"google": {"thought_signature": "sig"}}
    detail = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "x", "index": 0}
    stream = [
        chunk(reasoning_content="", reasoning="h", reasoning_details=[detail | {"text": "h"}]),
        chunk(reasoning="m", reasoning_details=[detail | {"text": "m"}]),
        chunk(reasoning_details=[detail | {"signature": "s"}, sealed]),
        part(0, "a", "f"),
        chunk(tool_calls=[{"extra_content": signature}]),
        chunk("stop", extra_content=signature),
    ]
    reply = read("openai", stream)
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert sent_back("openai", reply)[1] == {
        "role": "assistant",
        "content": None,
        "reasoning_content": "",
        "reasoning": "hm",
        "reasoning_details": [detail | {"text": "hm", "signature": "s"}, sealed],
        "extra_content": signature,
        "tool_calls": [call | {"extra_content": signature}],
    }
    assert sent_back("openai", reply, "elsewhere")[1] == {"role": "assistant", "content": None, "tool_calls": [call]}


def thinking_stream(*signature):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    return [
        *block(0, {"type": "thinking", "thinking": ""}, {"type": "thinking_delta", "thinking": "hm"}, *signature),
        {"type": "ping"},
        *block(1, {"type": "redacted_thinking", "data": "xyz"}),
        *block(2, {"type": "text", "text": ""}),
        *block(3, search, {"type": "input_json_delta", "partial_json": '{"q": 1}'}),
        *block(4, {"type": "new_result", "tool_use_id": "s"}),
        *block(5, {"type": "text", "text": "So"}, {"type": "citations_delta", "citation": {"n": 1}}),
        *block(6, {"type": "tool_use", "id": "a", "name": "f", "input": {}}),
        {"type": "message_stop"},
    ]


def test_anthropic_blocks_go_back_in_order_to_their_provider_only():
    reply = read("anthropic", thinking_stream({"type": "signature_delta", "signature": "sig"}))
    assert calls_of(reply) == [("a", "f", "{}")]
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    assert sent_back("anthropic", reply)[1]["content"] == [
        {"type": "thinking", "thinking": "hm", "signature": "sig"},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": 1}},
        {"type": "new_result", "tool_use_id": "s"},
        {"type": "text", "text": "So", "citations": [{"n": 1}]},
        call,
    ]
    assert sent_back("anthropic", reply, "elsewhere")[1]["content"] == [{"type": "text", "text": "So"}, call]


def test_unsigned_thinking_is_dropped():
    assert sent_back("anthropic", read("anthropic", thinking_stream()))[1]["content"][0]["type"] == "redacted_thinking"


def test_only_a_paused_reply_is_the_last_message_of_a_request():
    for reason, last in (("pause_turn", "assistant"), ("max_tokens", "user")):
        reply = read("anthropic", whole("anthropic", "So") | {"stop_reason": reason})
        assert sent_back("anthropic", reply)[-1]["role"] == last


def test_reasoning_items_come_from_their_done_events_and_need_a_follower():
    reasoning = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "done"}
    search = {"type": "web_search_call", "id": "w"}
    call = {"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": "{}", "namespace": "n"}
    items = [reasoning, search, call, reasoning | {"id": "last"}]
    done = [{"type": "response.output_item.done", "output_index": at, "item": item} for at, item in enumerate(items)]
    for output in ([], [reasoning | {"encrypted_content": "other"}, *items[1:]]):
        reply = read(RESPONSES, [*done, {"type": "response.completed", "response": {"output": output}}])
        assert sent_back(RESPONSES, reply)[1:-1] == [reasoning, search, call]
    assert [item.get("id") for item in sent_back(RESPONSES, reply, "elsewhere")] == [None] * 3


@pytest.mark.parametrize("style", STYLES)
def test_an_edited_message_is_sent_as_edited(style):
    body = whole(style, "the secret", [("a", "f", {"key": "secret"})])
    body.get("content", []).insert(0, {"type": "redacted_thinking", "data": "x"})
    reply = read(style, body)
    reply.message["content"] = "[hidden]"
    reply.message["tool_calls"][0]["function"]["arguments"] = "{}"
    sent = json.dumps(sent_back(style, reply))
    assert "[hidden]" in sent and "secret" not in sent


def test_an_unusual_id_goes_back_unchanged_to_its_maker_only():
    reply = read("openai", whole("openai", calls=[("functions.f:0", "f", {})]))
    assert sent_back("openai", reply)[2]["tool_call_id"] == "functions.f:0"
    assert sent_back("openai", reply, "elsewhere")[2]["tool_call_id"].isalnum()


JUNK = [
    None,
    True,
    0,
    -1,
    1.5,
    float("nan"),
    10**30,
    "",
    "x",
    "\ud800",
    "text",
    "error",
    [],
    {},
    [None],
    [[]],
    [1],
    [{}],
]


def mutated(value, rng):
    if rng.random() < 0.03:
        return copy.deepcopy(rng.choice(JUNK))
    if isinstance(value, dict):
        return {key: mutated(item, rng) for key, item in value.items() if rng.random() > 0.02}
    if isinstance(value, list):
        return [mutated(item, rng) for item in value for _ in range(rng.choices([0, 1, 2], [1, 30, 1])[0])]
    return value


@pytest.mark.parametrize("style", STYLES)
def test_any_reply_gives_a_provider_error_or_a_message_that_can_be_stored_and_sent(style):
    rng = random.Random(style)
    seeds = [form(style, "Hi there", [("a", "f", {"x": 1})]) for form in (whole, events)]
    detail = {"type": "reasoning.text", "text": "t", "index": 0}
    call = {"type": "function_call", "id": "fc", "call_id": "a", "name": "f"}
    seeds += {
        "openai": [[chunk(reasoning="r", reasoning_details=[detail] * 2, extra_content={"a": {}}), part(0), "[DONE]"]],
        "anthropic": [[*thinking_stream(), {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}}]],
        RESPONSES: [
            [
                {"type": "response.output_item.added", "item": call},
                {"type": "response.function_call_arguments.delta", "item_id": "fc", "delta": "{}"},
                {"type": "response.incomplete", "response": incomplete("x")},
            ]
        ],
    }[style]
    seeds.append({"error": {"message": "no", "code": 500, "type": "api_error", "metadata": {"raw": "r"}}})
    replies = 0
    for _ in range(3000):
        try:
            reply = read(style, mutated(rng.choice(seeds), rng), lambda delta: delta.encode())
        except ProviderError:
            continue
        replies += 1
        msgspec.json.encode(reply.message)
        assert sent_back(style, reply)
    assert 500 < replies < 2500


@pytest.mark.parametrize("style", STYLES)
def test_deep_nesting_is_an_error(style):
    with pytest.raises(ProviderError, match="nested too deeply"):
        read(style, ["[" * 200_000])
