import attrs
import trio
from support.web_kit import a2a_message, answer_of, events_of, rpc, state_of

from toolnexus.agents import Budget, agent
from toolnexus.testing import ScriptedModel, tool_call


def requests_of(task):
    return task["status"]["message"]["parts"][1]["data"]["requests"]


def assembled(results):
    """The artifact's text, as a client puts it together."""
    text = ""
    for update in (result["artifactUpdate"] for result in results if "artifactUpdate" in result):
        text = (text if update["append"] else "") + update["artifact"]["parts"][0]["text"]
    return text


async def streamed(client, method, **params):
    return [event["result"] for event in events_of(await client.post("/a2a", json=rpc(method, **params)))]


async def test_the_card_needs_no_token_and_leads_to_the_endpoint(serve, server):
    async with serve(server=server) as ann:
        card = (await ann.get("/.well-known/agent-card.json", headers={"Authorization": ""})).json()
        proxied = await ann.get("/.well-known/agent-card.json", headers={"X-Forwarded-Proto": "https"})
    assert proxied.json()["supportedInterfaces"][0]["url"].startswith("https://")
    assert card["supportedInterfaces"][0]["url"] == f"{ann.url}/a2a"
    assert (card["name"], card["description"]) == ("clerk", "Helps customers.") and card["securitySchemes"]


async def test_a_context_remembers_and_a_repeated_message_runs_once(serve, model):
    async with serve() as ann:
        first = await ann.task("hello")
        second = await ann.task({"data": {"n": 1}}, contextId=first["contextId"], messageId="same")
        assert await ann.task({"data": {"n": 1}}, contextId=first["contextId"], messageId="same") == second
        assert await ann.a2a("GetTask", id=first["id"]) == first
    assert (state_of(first), answer_of(first)) == ("COMPLETED", "You said hello")
    assert len(model.requests) == 2 and model.heard() == ["hello", '{"n":1}']


async def test_a_stream_ends_with_the_answer_alone_in_its_artifact(serve, server):
    async with serve(server=server) as ann:
        results = await streamed(ann, "SendStreamingMessage", message=a2a_message("delegate hello"))
    assert [next(iter(result)) for result in results[:3]] == ["task", "statusUpdate", "artifactUpdate"]
    assert assembled(results) == "Result: You said hello" and results[-2]["artifactUpdate"]["lastChunk"]
    assert state_of(results[-1]["statusUpdate"]) == "COMPLETED"


async def test_a_task_outlives_its_stream_and_can_be_followed_again(serve, server, model):
    async with serve(server=server) as ann:
        async with ann.stream("POST", "/a2a", json=rpc("SendStreamingMessage", message=a2a_message("wait"))):
            await model.waiting.wait()
        [task] = (await ann.a2a("ListTasks"))["tasks"]
        assert state_of(task) == "WORKING"
        async with ann.stream("POST", "/a2a", json=rpc("SubscribeToTask", id=task["id"])) as response:
            model.release.set()
            await response.aread()
        assert assembled(event["result"] for event in events_of(response)) == "You said wait"
        assert await ann.a2a("SubscribeToTask", id=task["id"]) == -32004


async def test_a_cancel_stops_that_task_and_no_other_of_its_context(serve, server, model):
    async with serve(server=server) as ann:
        running = await ann.task("wait", contextId="c", wait=False)
        await model.waiting.wait()
        queued, last = [await ann.task(text, contextId="c", wait=False) for text in ("never", "last")]
        assert state_of(await ann.a2a("CancelTask", id=queued["id"])) == "CANCELED" and not model.cancelled.is_set()
        assert state_of(await ann.a2a("CancelTask", id=running["id"])) == "CANCELED"
        await model.cancelled.wait()
        await ann.task("after", contextId="c")
        states = [state_of(await ann.a2a("GetTask", id=task["id"])) for task in (running, queued, last)]
        assert states == ["CANCELED", "CANCELED", "COMPLETED"] and "never" not in str(model.requests)
        assert await ann.a2a("CancelTask", id=last["id"]) == -32002


async def test_an_approval_is_input_required_and_is_answered_after_a_restart(serve):
    async with serve() as ann:
        task = await ann.task("refund 500")
    [request] = requests_of(task)
    assert (state_of(task), request["tool"], request["args"]) == ("INPUT_REQUIRED", "refund", {"amount": 500})
    async with serve() as ann:
        assert await ann.a2a("GetTask", id=task["id"]) == task
        for unclear in "yes, but no", {"data": {"approved": 1}}, {"data": {"requestId": "x", "approved": True}}:
            assert await ann.task(unclear, taskId=task["id"]) == -32602
        assert await ann.task("yes", taskId=task["id"], contextId="another") == -32602
        edit = {"requestId": request["requestId"], "approved": True, "editedArgs": {"amount": 5}}
        done = await ann.task({"data": edit}, taskId=task["id"])
        assert done["id"] == task["id"] and answer_of(done).endswith("refunded 5")
        assert await ann.a2a("GetTask", id=task["id"]) == done
        assert await ann.task("yes", taskId=task["id"]) == -32004


async def test_words_answer_too(serve):
    async with serve() as ann:
        for prompt, words, expected in [
            ("refund 1 2", "Yes.", "refunded 2"),
            ("refund 1", "no", "not approved"),
            ("ask Which size?", "large", "large"),
        ]:
            assert answer_of(await ann.task(words, taskId=(await ann.task(prompt))["id"])).endswith(expected)


async def test_a_task_still_waits_while_its_context_goes_on(serve, model):
    async with serve() as ann:
        approved, cancelled = [await ann.task(f"refund {amount}", contextId="c") for amount in (1, 2)]
        assert state_of(await ann.task("hello", contextId="c")) == "COMPLETED"
        assert state_of(await ann.a2a("GetTask", id=approved["id"])) == "INPUT_REQUIRED"
        done = await ann.task("yes", taskId=approved["id"])
        assert state_of(done) == "COMPLETED" and "refunded 1" in str(model.requests[-1])
        assert await ann.a2a("GetTask", id=approved["id"]) == done
        assert state_of(await ann.a2a("CancelTask", id=cancelled["id"])) == "CANCELED"
        await ann.task("after", contextId="c")
        assert await ann.store.pending() == [] and "refunded 2" not in str(model.requests)


async def test_cancelling_a_waiting_task_withdraws_its_request_and_no_other(serve, model):
    async with serve() as ann:
        put_off, kept = [await ann.task(f"refund {amount}", contextId="c") for amount in (1, 2)]
        assert state_of(await ann.a2a("CancelTask", id=put_off["id"])) == "CANCELED"
        await ann.task("hello", contextId="c")
        assert [each.request.args for each in await ann.store.pending()] == [{"amount": 2}]
        assert state_of(await ann.a2a("GetTask", id=kept["id"])) == "INPUT_REQUIRED"

        parked, calls = await ann.task("refund 3"), len(model.requests)
        assert state_of(await ann.a2a("CancelTask", id=parked["id"])) == "CANCELED"
        assert len(await ann.store.pending()) == 1 and len(model.requests) == calls


async def test_another_replica_sees_a_task_and_cancels_it(serve, model):
    async with serve() as here, serve() as there:
        task = await here.task("wait", wait=False)
        await model.waiting.wait()
        assert state_of(await there.a2a("GetTask", id=task["id"])) == "WORKING"
        assert state_of(await there.a2a("CancelTask", id=task["id"])) == "CANCELED"
        await model.cancelled.wait()


async def test_a_task_that_a_shutdown_cut_can_be_followed_on_the_next_server(serve, model):
    async with serve(shutdown_ms=0) as ann, trio.open_nursery() as nursery:

        async def shut_down():
            await model.waiting.wait()
            await ann.app.drain()

        nursery.start_soon(shut_down)
        first, *_, last = events_of(
            await ann.post("/a2a", json=rpc("SendStreamingMessage", message=a2a_message("wait")))
        )
    assert "shutting down" in last["error"]["message"]
    model.release.set()
    async with serve() as ann:
        assert assembled(await streamed(ann, "SubscribeToTask", id=first["result"]["task"]["id"])) == "You said wait"
    assert model.heard() == ["wait"]


async def test_tasks_are_listed_newest_first_a_page_at_a_time(serve):
    async with serve(store=None) as ann:
        ids = [(await ann.task(text, contextId=text[0]))["id"] for text in ("a1", "a2", "fail", "a3")]
        first = await ann.a2a("ListTasks", pageSize=2, contextId="a")
        second = await ann.a2a("ListTasks", pageSize=2, contextId="a", pageToken=first["nextPageToken"])
        [failed] = (await ann.a2a("ListTasks", status="TASK_STATE_FAILED"))["tasks"]
    assert [task["id"] for task in first["tasks"] + second["tasks"]] == [ids[3], ids[1], ids[0]]
    assert (first["totalSize"], second["nextPageToken"]) == (3, "")
    assert "the model call failed" in failed["status"]["message"]["parts"][0]["text"]


async def test_a_structured_result_is_a_data_part(serve):
    team = agent("clerk", does="", output=attrs.make_class("Total", {"cents": attrs.field(type=int)}))
    async with serve(team, llm=None, in_process=ScriptedModel([tool_call("final_result", cents=5)])) as ann:
        task = await ann.task("go")
        assert (await ann.a2a("GetTask", id=task["id"]))["artifacts"][0]["parts"][0]["data"] == {"cents": 5}


async def test_bad_input_gets_the_protocols_codes(serve, model):
    async with serve() as ann:
        for body, code in [(b"{", -32700), (b"", -32700), (b"[]", -32600), (b'{"jsonrpc":"1.0","method":"x"}', -32600)]:
            assert (await ann.post("/a2a", content=body)).json()["error"]["code"] == code
        for version in "0.3", "2.0", "":
            response = await ann.post("/a2a", json=rpc("GetTask", id="x"), headers={"A2A-Version": version})
            assert response.json()["error"]["code"] == -32009
        for method in "GetTask", "CancelTask", "SubscribeToTask":
            for id in "nope", "", "é.é", f"{'0' * 32}.YQ", f"{'0' * 32}.AA":
                assert await ann.a2a(method, id=id) == -32001
            assert await ann.a2a(method) == -32602
        assert await ann.a2a("message/send") == -32601
        assert await ann.a2a("CreateTaskPushNotificationConfig") == -32003
        assert await ann.a2a("ListTasks", pageToken="x") == -32602
        assert await ann.task("hello", taskId="nope") == -32001
        assert await ann.task({"raw": "AAAA", "mediaType": "audio/wav"}) == -32005
        assert await ann.task("hello", role="ROLE_AGENT") == await ann.task("hello", contextId="x" * 201) == -32602
        assert await ann.task() == await ann.task({}) == await ann.task({"raw": "%"}) == -32602
    assert not model.requests


async def test_a_repeated_answer_does_not_answer_what_the_task_asks_next(serve):
    script = ScriptedModel([tool_call("refund", amount=1), tool_call("refund", amount=9999), "done"])
    async with serve(llm=None, in_process=script) as ann:
        task = await ann.task("go")
        first, again = [await ann.task("yes", taskId=task["id"], messageId="same") for _ in range(2)]
        assert again == first and requests_of(again)[0]["args"] == {"amount": 9999}
        twice = [{"data": {"requestId": requests_of(again)[0]["requestId"], "approved": ok}} for ok in (False, True)]
        assert await ann.task(*twice, taskId=task["id"]) == -32602
        done, again = [await ann.task("no", taskId=task["id"], messageId="other") for _ in range(2)]
        assert again == done and state_of(done) == "COMPLETED" and "refunded 9999" not in str(script.requests)


async def test_a_cancelled_task_that_was_put_off_stays_cancelled_and_asks_no_model(serve, model):
    async with serve() as here, serve() as there:
        tasks = [await here.task(text, contextId="c") for text in ("refund 1", "delegate refund 2", "refund 3")]
        calls = len(model.requests)
        for task in tasks[:2]:
            assert state_of(await here.a2a("CancelTask", id=task["id"])) == "CANCELED"
        states = [state_of(await there.a2a("GetTask", id=task["id"])) for task in tasks]
        assert states == ["CANCELED", "CANCELED", "INPUT_REQUIRED"] and len(model.requests) == calls
        assert "refunded 3" in answer_of(await there.task("yes", taskId=tasks[2]["id"]))
        assert state_of(await there.a2a("GetTask", id=tasks[0]["id"])) == "CANCELED"


async def test_the_consoles_stop_ends_the_running_task_and_not_the_next(serve, model):
    async with serve() as ann:
        running = await ann.task("wait", contextId="c", wait=False)
        await model.waiting.wait()
        queued = await ann.task("next", contextId="c", wait=False)
        await ann.post("/console/stop", json={"conversation": "c"})
        await ann.task("after", contextId="c")
        states = [state_of(await ann.a2a("GetTask", id=task["id"])) for task in (running, queued)]
    assert states == ["CANCELED", "COMPLETED"]


async def test_running_tasks_can_be_polled_and_cancelled_while_the_server_drains(serve, model):
    async with serve(shutdown_ms=60_000) as ann, trio.open_nursery() as nursery:
        cancelled, kept = [await ann.task("wait", wait=False) for _ in range(2)]
        while len(model.requests) < 2:  # noqa: ASYNC110
            await trio.sleep(0.01)
        nursery.start_soon(ann.app.drain)
        assert (await ann.post("/a2a", json=rpc("SendMessage", message=a2a_message("hello")))).status_code == 503
        assert state_of(await ann.a2a("CancelTask", id=cancelled["id"])) == "CANCELED"
        assert state_of(await ann.a2a("GetTask", id=kept["id"])) == "WORKING"
        model.release.set()
        await ann.app.drain()
        assert answer_of(await ann.a2a("GetTask", id=kept["id"])) == "You said wait"
    async with serve() as ann:
        assert state_of(await ann.a2a("GetTask", id=cancelled["id"])) == "CANCELED"


async def test_broken_json_an_unknown_minor_version_and_an_unknown_state_are_named(serve):
    async with serve() as ann:
        for body in '[{"jsonrpc"', '{"jsonrpc": "1.0", oops':
            assert (await ann.post("/a2a", content=body)).json()["error"]["code"] == -32700
        later = await ann.post("/a2a", json=rpc("ListTasks"), headers={"A2A-Version": "1.9"})
        assert later.json()["error"]["code"] == -32009
        assert await ann.a2a("ListTasks", status="nope") == -32602


async def test_the_message_budget_binds_the_turn_of_an_approval_that_was_put_off(serve):
    costly = {"tool_calls": [tool_call("nothing")], "usage": {"prompt_tokens": 500, "completion_tokens": 500}}
    script = ScriptedModel([tool_call("refund", amount=1), "hello", *[costly] * 10, "done"])
    async with serve(llm=None, in_process=script, message_budget=Budget(max_tokens=3000)) as ann:
        task, _ = [await ann.task(text, contextId="c") for text in ("go", "hi")]
        stopped = await ann.task("yes", taskId=task["id"])
    assert "maxTokens" in str(stopped["status"]) and len(script.requests) <= 2 + 3
