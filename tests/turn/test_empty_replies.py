import pytest

from toolnexus import define_tool
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, tool_call

CLERK = agent("clerk", does="helps", uses={"tools": [define_tool(lambda: "7", name="stock")]})


@pytest.mark.parametrize("empty", ["", " \n"])
async def test_an_empty_reply_is_asked_for_once_more(empty):
    result = await CLERK.run("How much?", in_process=ScriptedModel([empty, "Seven."]))
    assert (result.status, result.text) == ("done", "Seven.")


async def test_a_second_empty_reply_ends_the_turn():
    result = await CLERK.run("How much?", in_process=ScriptedModel(["", "", "Too late."]))
    assert (result.status, result.limit, result.turns) == ("incomplete", "emptyReply", 2)


async def test_only_empty_replies_in_a_row_count():
    result = await CLERK.run("How much?", in_process=ScriptedModel(["", tool_call("stock"), "", "Seven."]))
    assert (result.status, result.text) == ("done", "Seven.")
