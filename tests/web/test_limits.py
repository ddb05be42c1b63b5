"""The limits on each caller."""

import trio
from support.console_kit import act, watching
from support.web_kit import Client, a2a_message, rpc, run_input, state_of


async def test_too_many_open_requests_are_refused_for_that_caller_alone(serve):
    async with serve(max_requests=2) as ann, Client(ann.url, "bob") as bob, watching(ann), watching(ann):
        refused = await ann.get("/console/team")
        assert (await bob.get("/console/team")).status_code == 200
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1") and "2 open requests" in refused.text


async def test_too_many_requests_in_a_minute_are_refused(serve):
    async with serve(max_requests=2) as ann:
        replies = [await ann.get("/console/team") for _ in range(21)]
    assert [reply.status_code for reply in replies] == [200] * 20 + [429]
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 60


async def test_tasks_that_outlive_their_requests_count_until_they_end(serve):
    async with serve(max_requests=3) as ann:
        tasks = [await ann.task("wait", wait=False) for _ in range(3)]
        refused = await ann.post("/a2a", json=rpc("SendMessage", message=a2a_message("hello")))
        assert refused.status_code == 429 and "3 unfinished messages" in refused.json()["error"]["message"]
        assert (await ann.run("t", "hello"))[-1]["code"] == "too_many_requests"
        for task in tasks:
            await ann.a2a("CancelTask", id=task["id"])
        await trio.testing.wait_all_tasks_blocked()
        assert state_of(await ann.task("hello")) == "COMPLETED"


async def test_a_message_or_a_context_that_is_too_long_is_refused(serve, model):
    async with serve() as ann:
        message = (await ann.run("t", "x" * 10_000_001))[-1]
        context = (await ann.run("t", "hello", context=[{"description": "page", "value": "x" * 1_000_001}]))[-1]
    assert "limit of 10,000,000" in message["message"] and "limit of 1,000,000" in context["message"]
    assert not model.requests


async def test_a_full_mailbox_is_429(serve, model):
    async with serve(inbox_cap=1) as ann:
        await ann.task("wait", contextId="c", wait=False)
        await model.waiting.wait()
        await ann.task("next", contextId="c", wait=False)
        message, at_once = a2a_message("hello", contextId="c"), {"returnImmediately": True}
        refused = await ann.post("/a2a", json=rpc("SendMessage", message=message, configuration=at_once))
        assert refused.status_code == 429 and "too many messages waiting" in refused.text
        assert "too many messages waiting" in await act(ann, "send", "c", text="hello", expect=429)
        model.release.set()


async def test_a_full_queue_is_told_over_ag_ui_and_mcp(serve, model):
    async with serve(inbox_cap=1) as ann, ann.stream("POST", "/ag-ui", json=run_input("c", "wait")):
        await model.waiting.wait()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ann.run, "c", "next")
            while len(ann.app._service.turns["ann/"]) < 2:  # noqa: ASYNC110
                await trio.sleep(0.01)
            assert (await ann.run("c", "hello"))[-1]["code"] == "too_many_requests"
            assert "too many messages waiting" in (await ann.tool(prompt="hello", conversation="c"))[0]
            model.release.set()


async def test_a_prompt_over_the_limit_is_the_clients_error(serve, model):
    async with serve() as ann:
        text = "x" * 10_000_001
        assert await ann.task(text) == -32602
        assert (await ann.run("t", text))[-1]["code"] == "bad_request"
        assert "too long" in await act(ann, "send", text=text, expect=400)
    assert model.requests == []
