from toolnexus import define_tool
from toolnexus.agents import agent, open_conversations
from toolnexus.testing import ScriptedModel, tool_call


async def test_every_hook_and_guardrail_gets_the_callers_deps_and_the_run_id():
    events, deps = [], object()
    hooks = dict.fromkeys(("before_llm", "after_llm", "before_tool", "after_tool"), events.append)
    clerk = agent("clerk", does="helps", uses={"tools": [define_tool(lambda: "7", name="stock")]})
    model = ScriptedModel([tool_call("stock"), "Seven."])
    async with open_conversations(clerk, in_process=model, hooks=hooks, guardrails=[events.append]) as chats:
        await chats.send("ada", "How much?", deps=deps)
    assert [(event["deps"], event["run_id"]) for event in events] == [(deps, "ada")] * 7
