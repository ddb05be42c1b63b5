"""One tool round in each style against the real endpoint that the environment names: `make test-live`."""

import os

import pytest

from toolnexus import define_tool
from toolnexus.agents import agent

pytestmark = pytest.mark.live


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("style", ["openai", "anthropic", "openai-responses"])
async def test_a_tool_round(style, stream):
    if not os.environ.get("TOOLNEXUS_MODEL"):
        pytest.fail("set TOOLNEXUS_MODEL, and the key or the base URL of OpenAI's or Anthropic's style")
    vendor = "ANTHROPIC" if style == "anthropic" else "OPENAI"
    if not (os.environ.get(f"{vendor}_API_KEY") or os.environ.get(f"{vendor}_BASE_URL")):
        pytest.skip(f"neither {vendor}_API_KEY nor {vendor}_BASE_URL is set")
    keys = []

    async def lookup(key: str) -> str:
        """Look up a fact by key."""
        keys.append(key)
        return "The door code is 4817."

    schema = {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]}
    tools = [define_tool(lookup, input_schema=schema)]
    subject = agent("subject", does="looks up", soul="You are a helpful assistant.", uses={"tools": tools})
    # Small local models need the temperature, and the vendors' reasoning models refuse it.
    params = {"temperature": 0} if os.environ.get(f"{vendor}_BASE_URL") else {}
    llm = {"style": style, "max_output_tokens": 2048, "request_params": params}
    if stream:
        async with subject.stream("Look up the door code.", llm=llm) as events:
            text = "".join([event.delta async for event in events if event.type == "text"])
        result = events.result
    else:
        result = await subject.run("Look up the door code.", llm=llm)
        text = result.text
    assert result.status == "done", result.text
    assert keys and "4817" in text and text.endswith(result.text)
    assert result.total_tokens > 0
