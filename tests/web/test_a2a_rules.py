"""Repeated answers, and the finer rules of A2A."""

import pytest
from support.web_kit import a2a_message, rpc, state_of

from toolnexus.testing import ScriptedModel, tool_call


@pytest.mark.parametrize("yes", ["yes", {"data": {"approved": True}}])
async def test_a_resent_yes_approves_nothing_more_on_another_replica(serve, yes):
    model = ScriptedModel([tool_call("refund", amount=5), tool_call("refund", amount=5000), "Paid."])
    async with serve(llm=None, in_process=model) as first, serve(llm=None, in_process=model) as second:
        id = (await first.task("Refund."))["id"]
        await first.task(yes, taskId=id, messageId="once")
        repeated = await second.task(yes, taskId=id, messageId="once")
        assert state_of(repeated) == "INPUT_REQUIRED" and "5000" in str(repeated)
        assert state_of(await second.task(yes, taskId=id, messageId="new")) == "COMPLETED"
        assert state_of(await first.task(yes, taskId=id, messageId="new")) == "COMPLETED"


async def test_a_resent_yes_approves_nothing_more_with_no_store(serve):
    model = ScriptedModel([tool_call("refund", amount=5), tool_call("refund", amount=5000), "Paid."])
    async with serve(llm=None, in_process=model, store=None) as ann:
        id = (await ann.task("Refund."))["id"]
        states = [state_of(await ann.task("yes", taskId=id, messageId=mark)) for mark in ("once", "once", "new")]
    assert states == ["INPUT_REQUIRED", "INPUT_REQUIRED", "COMPLETED"]


async def test_tasks_are_listed_by_the_time_of_their_status(serve):
    async def listed(**params):
        return [task["id"] for task in (await ann.a2a("ListTasks", **params))["tasks"]]

    async with serve() as ann:
        early, late = await ann.task("refund 5"), await ann.task("hello")
        assert await listed(statusTimestampAfter=late["status"]["timestamp"]) == [late["id"]]
        await ann.task("yes", taskId=early["id"])
        assert await listed(statusTimestampAfter=late["status"]["timestamp"]) == [early["id"], late["id"]]
        assert await ann.a2a("ListTasks", statusTimestampAfter="yesterday") == -32602


async def test_a_page_of_tasks_reads_no_more_among_many(serve, monkeypatch):
    async with serve(store=None) as ann:
        chats, reads = ann.app._service.chats, []
        for _ in range(12):
            await ann.task("hello")
        result = chats.result
        monkeypatch.setattr(chats, "result", lambda *names: reads.append(names) or result(*names))
        found = await ann.a2a("ListTasks", status="TASK_STATE_COMPLETED", pageSize=2)
    assert (len(found["tasks"]), found["totalSize"], len(reads)) == (2, 12, 2)


async def test_the_list_learns_of_an_answer_on_another_replica(serve):
    async with serve() as here, serve() as there:
        task = await here.task("refund 5")
        await there.task("yes", taskId=task["id"])
        assert [each["id"] for each in (await here.a2a("ListTasks", status="TASK_STATE_COMPLETED"))["tasks"]] == [
            task["id"]
        ]
        assert (await here.a2a("ListTasks", status="TASK_STATE_INPUT_REQUIRED"))["totalSize"] == 0


async def test_a_new_server_lists_the_same_tasks_by_the_page(serve, monkeypatch):
    async with serve() as ann:
        sent = [await ann.task(text) for text in ("refund 5", "fail", "one", "two", "three")]
        await ann.post("/console/send", json={"conversation": "c", "text": "no task"})
        first = await ann.a2a("ListTasks", pageSize=3, includeArtifacts=True)
    async with serve() as ann:
        chats, reads = ann.app._service.chats, []
        result = chats.result
        monkeypatch.setattr(chats, "result", lambda *names: reads.append(names) or result(*names))
        second = await ann.a2a("ListTasks", pageToken=first["nextPageToken"])
        assert first["tasks"] + second["tasks"] == sent[::-1] and (second["totalSize"], len(reads)) == (5, 2)
        assert (await ann.a2a("ListTasks", status="TASK_STATE_FAILED"))["tasks"] == [sent[1]]
        assert (await ann.a2a("ListTasks", status="TASK_STATE_REJECTED"))["tasks"] == []


async def test_every_spelling_of_protojson_is_read(serve, model):
    parts = [{"raw": "Pz8_Pg", "media_type": "text/plain"}, {"data": {"order_id": None}, "text": None}]
    message = {"message_id": "m", "context_id": "mine", "task_id": None, "role": 1, "parts": parts}
    async with serve() as ann:
        await ann.a2a("SendMessage", message=message)
        found = await ann.a2a("ListTasks", context_id="mine", page_size="1", status=3)
    assert (found["totalSize"], found["pageSize"]) == (1, 1)
    assert "???>" in str(model.heard()) and '{"order_id":null}' in str(model.heard())


async def test_an_error_of_the_protocol_has_its_error_info(serve):
    async with serve() as ann:
        reply = await ann.post("/a2a", json=rpc("SendMessage", message=a2a_message("yes", taskId="nope")))
    [info] = reply.json()["error"]["data"]
    assert info["@type"].endswith("/google.rpc.ErrorInfo")
    assert (info["reason"], info["domain"]) == ("TASK_NOT_FOUND", "a2a-protocol.org")
