import trio
from support.web_kit import Client, events_of, rpc

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


async def test_each_call_starts_afresh_unless_it_names_a_conversation(serve, server, model):
    async with serve(server=server) as ann:
        [tool] = events_of(await ann.post("/mcp", json=rpc("tools/list")))[0]["result"]["tools"]
        assert (tool["name"], tool["inputSchema"]["required"]) == ("clerk", ["prompt"])
        assert await ann.tool(prompt="one") == ("You said one", False)
        await ann.tool(prompt="two")
        assert model.heard() == ["two"]
        for prompt in "three", "four":
            await ann.tool(prompt=prompt, conversation="c")
        assert model.heard() == ["three", "four"]


async def test_hanging_up_cancels_the_call(serve, server, model):
    async with serve(server=server) as ann:
        async with ann.stream("POST", "/mcp", json=rpc("tools/call", name="clerk", arguments={"prompt": "wait"})):
            await model.waiting.wait()
        await model.cancelled.wait()


async def test_a_notification_cancels_only_from_the_same_caller_and_session(serve, model):
    async def cancel(client, session):
        notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}
        assert (await client.post("/mcp", json=notice, headers=session)).status_code == 202

    async def call(session, expected):
        assert await ann.tool(prompt="wait", headers=session) == expected

    async with serve() as ann, Client(ann.url, "bob") as bob:
        session = {
            "mcp-session-id": (await ann.post("/mcp", json=rpc("initialize", **HELLO))).headers["mcp-session-id"]
        }
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, session, ("You said wait", False))
            await model.waiting.wait()
            await cancel(bob, session)
            await cancel(ann, {"mcp-session-id": "another"})
            model.release.set()
        model.waiting, model.release = trio.Event(), trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call, session, ("interrupted", True))
            await model.waiting.wait()
            await cancel(ann, session)
        await model.cancelled.wait()


async def test_an_approval_is_left_for_a_person(serve):
    async with serve() as ann:
        text, is_error = await ann.tool(prompt="refund 5", conversation="c")
        assert is_error and "refund" in text and [each.run_id for each in await ann.store.pending()] == ["ann/c"]


async def test_bad_input_gets_the_protocols_errors(serve):
    async with serve() as ann:
        assert (await ann.post("/mcp", content=b"{", headers={"content-type": "application/json"})).json()["error"][
            "code"
        ] == -32700
        response = await ann.post("/mcp", json=rpc("tools/list"), headers={"MCP-Protocol-Version": "1999-01-01"})
        assert response.status_code == 400 and response.json()["error"]["message"]
        assert (await ann.get("/mcp")).status_code == 405
        for call, why in [
            ({"name": "nope"}, "unknown tool"),
            ({}, "prompt"),
            ({"prompt": "fail"}, "the model call failed"),
        ]:
            text, is_error = await ann.tool(**call)
            assert is_error and why in text
