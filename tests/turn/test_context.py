"""Text that `before_llm` shows the model for one call."""

from toolnexus import Document
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

PAGE = {"before_llm": lambda event: {"context": f"The basket has {event['turn']} pears."}}


async def test_each_call_sees_its_own_context_once():
    async with open_endpoint(model := ScriptedModel([tool_call("nothing"), "Fine."])) as endpoint:
        await agent("clerk", does="", hooks=PAGE).run("Hello.", llm=endpoint.llm)
    said = [[each["content"] for each in request["messages"] if each["role"] == "user"] for request in model.requests]
    assert said == [["The basket has 1 pears.\n\nHello."], ["The basket has 2 pears.\n\nHello."]]


async def test_context_stays_out_of_the_transcript():
    model = ScriptedModel(["Fine."])
    pdf = Document(b"%PDF-1.4\n", "application/pdf")
    result = await agent("clerk", does="", hooks=PAGE).run(["Read this.", pdf], in_process=model)
    assert "pears" in str(model.requests) and "pears" not in str(result.messages)
