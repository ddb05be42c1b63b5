"""A call that still waits for approval can run later, so the model is never told that it has ended."""

from support.workflow_kit import payments

from toolnexus import Answer, ProviderError
from toolnexus.agents import agent, open_conversations
from toolnexus.testing import tool_call


async def test_a_refused_request_does_not_turn_a_waiting_call_into_an_ended_one():
    pay, paid = payments(approval=True)
    seen = []

    async def model(request):
        seen.append(request["messages"])
        if len(seen) <= 2:
            return {"tool_calls": [tool_call("pay", amount=len(seen))]}
        if len(seen) == 3:
            raise ProviderError("flagged by moderation", status=400)
        return {"content": "ok"}

    clerk = agent("clerk", does="pays", uses={"tools": [pay]})
    async with open_conversations(clerk, in_process=model) as chats:
        first = (await chats.send("k", "pay")).pending
        waiting = (await chats.send("k", "pay more", if_pending="defer")).requests
        [second] = [each for each in waiting if each.id != first.id]
        assert (await chats.resume("k", Answer(first.id, True))).status == "error"
        await chats.send("k", "go on", if_pending="defer")
        results = [message["content"] for message in seen[3] if message["role"] == "tool"]
        assert results[-1].startswith("not finished: it still waits")
        await chats.resume("k", Answer(second.id, True))
    assert paid == [1, 2]
