"""A name may come from a file name with a byte that is no UTF-8. Work under it is found again, and paid for once."""

import os

from toolnexus.agents import AgentRuntime, agent, open_conversations
from toolnexus.testing import ScriptedModel

NAME = os.fsdecode(b"caf\xe9")
CLERK = agent("clerk", does="answers")


async def test_a_run_is_found_again(store):
    model = ScriptedModel(["Fine."])
    for _ in range(2):
        assert (await CLERK.run(NAME, in_process=model, store=store, run_id=NAME)).text == "Fine."
    assert (len(model.requests), [run.run_id for run in await store.runs()]) == (1, [NAME])


async def test_a_message_is_found_again(store):
    model = ScriptedModel(["Fine."])
    for _ in range(2):
        async with open_conversations(CLERK, in_process=model, store=store) as chats:
            assert (await chats.send(NAME, NAME, message_id=NAME)).text == "Fine."
    assert len(model.requests) == 1


async def test_an_item_of_a_job_is_found_again(store):
    model = ScriptedModel(["Fine."])
    for _ in range(2):
        async with (
            AgentRuntime(registry=CLERK.registry(), in_process=model, store=store, run_id=NAME) as rt,
            rt.map(CLERK, [NAME], job=NAME, key=str) as items,
        ):
            assert [item.result.text async for item in items] == ["Fine."]
    assert len(model.requests) == 1
