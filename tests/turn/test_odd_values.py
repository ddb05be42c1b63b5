import enum
import json

import pytest
from support.cast import echo, member, results, till

from toolnexus import Document, Image, ToolResult, define_tool
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call


class Text(str):
    pass


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize("odd", [Text("odd"), Colour.RED, "lone \ud800"], ids=["subclass", "enum", "surrogate"])
@pytest.mark.parametrize("stored", [False, True], ids=["memory", "store"])
async def test_odd_text_passes_through_prompts_tools_and_hooks(tmp_path, odd, stored):
    def add_a_note(event):
        return {"messages": [{"role": "system", "content": odd}, *event["messages"]]}

    tools = define_tool(lambda: odd, name="plain"), define_tool(lambda: ToolResult(odd), name="result")
    a = member("a", *tools, soul=odd, hooks={"before_llm": add_a_note})
    model = ScriptedModel([[tool_call("plain"), tool_call("result")], {"content": odd}])
    result = await a.run(odd, in_process=model, store=SqliteStore(tmp_path / "db") if stored else None)
    assert result.status == "done", result.text
    assert len({message["content"] for message in result.messages if message["content"]}) == 1


async def test_arguments_that_are_encoded_twice_are_read():
    pay, paid = till()
    call = {"name": "pay", "arguments": json.dumps(json.dumps({"amount": 5}))}
    await member("a", pay).run("go", in_process=ScriptedModel([call, echo]))
    assert paid == [5]


async def test_a_schema_that_a_hook_adds_is_one_that_providers_take():
    spec = {"name": "tag", "parameters": {"type": "object", "properties": {"tags": {"type": "array"}}}}
    model = ScriptedModel(["ok"])
    hooks = {"before_llm": lambda event: {"tools": [{"type": "function", "function": spec}]}}
    await member("a", hooks=hooks).run("go", in_process=model)
    assert "items" in model.requests[0]["tools"][0]["function"]["parameters"]["properties"]["tags"]


async def test_an_image_inside_a_dict_is_an_error_and_never_base64():
    shot = define_tool(lambda: {"shot": Image.from_url("https://example.com/a.png")}, name="shot")
    result = await member("a", shot).run("go", in_process=ScriptedModel([tool_call("shot"), echo]))
    assert "must be returned alone" in results(result.messages)[0]


def test_a_text_document_in_a_result_is_one_part():
    [part] = ToolResult("see", media=[Document(b"a note", "text/plain")]).media
    assert "a note" in part["text"]
