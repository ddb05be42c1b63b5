from toolnexus import Answer, define_tool
from toolnexus.agents import agent, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call


async def test_a_deferred_call_has_its_answer_and_its_real_result(tmp_path):
    refund = define_tool(lambda amount: f"paid {amount}", name="refund", approval=True)
    model = ScriptedModel([tool_call("refund", amount=40), "Soon.", "Paid."])
    clerk, store = agent("clerk", does="", uses={"tools": [refund]}), SqliteStore(tmp_path / "chats.db")
    async with store, open_conversations(clerk, store=store, in_process=model) as chats:
        request = (await chats.send("ada", "Refund.")).pending
        await chats.send("ada", "Any news?")
        [waiting] = (await store.read("ada")).handles[0].calls.values()
        await chats.resume("ada", Answer(request.id, True, args={"amount": 12}, message_id="m3"))
        [call] = (await store.read("ada")).handles[0].calls.values()
    assert (waiting.call_id, waiting.answers, waiting.result) == (request.call_id, (), None)
    assert [(answer.args, answer.message_id) for answer in call.answers] == [({"amount": 12}, "m3")]
    assert call.result.output.endswith("paid 12")
