"""Streams as the network delivers them."""

import gzip

import httpx
import pytest
from support.model_wires import SSE, STYLES, Pieces, Script, deltas, events, llm, sse, streamed, whole

from toolnexus import ProviderError
from toolnexus.agents import agent
from toolnexus.models._body import Body
from toolnexus.models._wire import CODECS

SUBJECT = agent("subject", does="answers")
TEXT = "é\u2028😀\u2029\x85."


async def read(style, *pieces):
    seen = []
    reader = CODECS[style].reader("here", seen.append)
    body = Body(httpx.Response(200, stream=Pieces(*pieces)), lambda: None)
    try:
        assert await body.read_events(reader) is None
    finally:
        await body.aclose(patiently=True)
    return reader.reply("m"), "".join(seen)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_a_stream_split_at_any_byte_gives_the_same_reply(style, newline):
    data = f"\ufeff: hello{newline}".encode() + sse(*events(style, TEXT, [("a", "f", {})]), newline=newline)
    expected = await read(style, data)
    assert expected[0].message["content"] == expected[1] == TEXT
    for at in range(len(data)):
        assert await read(style, data[:at], data[at:]) == expected
    assert await read(style, *(bytes([byte]) for byte in data)) == expected


@pytest.mark.parametrize("style", STYLES)
async def test_a_stream_cut_at_any_byte_is_an_error_to_retry_or_has_the_whole_reply(style):
    data = sse(*events(style, TEXT, [("a", "f", {"x": 1})]))
    expected, _ = await read(style, data)
    outcomes = []
    for at in range(len(data)):
        try:
            outcomes.append((await read(style, data[:at]))[0].message)
        except ProviderError as error:
            outcomes.append((str(error), error.retry))
    cut = ("the stream was cut before the reply was complete", True)
    cuts = outcomes.count(cut)
    assert cuts > len(data) * 0.8
    assert outcomes == [cut] * cuts + [expected.message] * (len(data) - cuts)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("headers", [{}, SSE])
async def test_plain_json_in_answer_to_a_stream_request(style, headers):
    script = Script(httpx.Response(200, json=whole(style, "all at once"), headers=headers))
    result, seen = await streamed(SUBJECT, llm=llm(style), transport=script)
    assert script.payloads[0]["stream"] and [result.text] == deltas(seen) == ["all at once"]


async def test_broken_json_in_mid_stream_is_an_error():
    body = Pieces(sse("{oops"), sse(*events("openai", "ok")))
    result, _ = await streamed(SUBJECT, llm=llm(), transport=Script(httpx.Response(200, headers=SSE, stream=body)))
    assert result.status == "error" and "not valid JSON" in result.text


async def test_a_compressed_stream():
    data = gzip.compress(sse(*events("openai", TEXT)))
    response = httpx.Response(200, headers=SSE | {"content-encoding": "gzip"}, stream=Pieces(data[:20], data[20:]))
    result, _ = await streamed(SUBJECT, llm=llm(), transport=Script(response))
    assert result.text == TEXT


@pytest.mark.parametrize("form", ["declared", "endless", "event", "compressed"])
async def test_a_reply_over_64_mib_ends_the_turn(form):
    megabyte = b"x" * 2**20
    headers, pieces = {
        "declared": lambda: ({"content-length": str(65 * 2**20)}, [float("inf")]),
        "endless": lambda: ({}, [megabyte, 0] * 99),
        "event": lambda: (SSE, [b"data: ", *[megabyte, 0] * 99]),
        "compressed": lambda: ({"content-encoding": "gzip"}, [gzip.compress(megabyte * 65, 1)]),
    }[form]()
    script = Script(httpx.Response(200, headers=headers, stream=Pieces(*pieces)))
    result = await SUBJECT.run("go", llm=llm(), transport=script)
    assert "64 MiB" in result.text and len(script.requests) == 1
