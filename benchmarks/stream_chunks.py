"""CPU per streamed chunk, from 1,000 to 100,000 chunks, through `Agent.stream`. Flat is a ratio near 1."""

import json
import time

import httpx
import trio

from toolnexus import define_tool
from toolnexus.agents import agent

SIZES = (1_000, 10_000, 100_000)
PIECE = "word "


def chat(pieces, call):
    if call:
        yield {"choices": [{"delta": {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "save"}}]}}]}
    for piece in pieces:
        delta = {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} if call else {"content": piece}
        yield {"choices": [{"delta": delta}]}
    yield {"choices": [{"finish_reason": "stop"}]}


def messages(pieces, call):
    block = {"type": "tool_use", "id": "a", "name": "save"} if call else {"type": "text", "text": ""}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    for piece in pieces:
        delta = {"type": "input_json_delta", "partial_json": piece} if call else {"type": "text_delta", "text": piece}
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "message_stop"}


def responses(pieces, call):
    if call:
        item = {"type": "function_call", "call_id": "a", "name": "save"}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
    kind = "function_call_arguments" if call else "output_text"
    for piece in pieces:
        yield {"type": f"response.{kind}.delta", "output_index": 0, "delta": piece}
    yield {"type": "response.completed", "response": {}}


STYLES = {"openai": chat, "anthropic": messages, "openai-responses": responses}


class Chunks(httpx.AsyncByteStream):
    def __init__(self, events):
        self.chunks = [f"data: {json.dumps(event)}\n\n".encode() for event in events]

    async def __aiter__(self):
        for chunk in self.chunks:
            await trio.lowlevel.checkpoint()
            yield chunk


async def cpu_per_chunk(style, call, size):
    got = []

    async def save(text: str) -> str:
        got.append(text)
        return "saved"

    pieces = ['{"text": "', *[PIECE] * size, '"}'] if call else [PIECE] * size
    bodies = [Chunks(STYLES[style](pieces, call)), Chunks(STYLES[style]([], False))]
    headers = {"content-type": "text/event-stream"}
    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, stream=bodies.pop(0)))
    subject = agent("subject", does="streams", uses={"tools": [define_tool(save)]})
    llm = {"base_url": "http://model.test/v1", "style": style, "model": "m"}
    async with httpx.AsyncClient(transport=transport) as client:
        started = time.process_time()
        async with subject.stream("go", llm=llm, transport=client) as events:
            got += [event.delta async for event in events if event.type == "text"]
        spent = time.process_time() - started
    assert events.result.status == "done" and "".join(got) == PIECE * size
    return spent / size


async def main():
    print(f"{'µs per chunk':28}", *(f"{size:>8,}" for size in SIZES), "   ratio")
    for style in STYLES:
        for call in (False, True):
            await cpu_per_chunk(style, call, 100)  # pays for the imports
            costs = [await cpu_per_chunk(style, call, size) for size in SIZES]
            label = f"{style} {'arguments' if call else 'text'}"
            print(f"{label:28}", *(f"{cost * 1e6:8.1f}" for cost in costs), f"{costs[-1] / costs[0]:8.2f}")


if __name__ == "__main__":
    trio.run(main)
