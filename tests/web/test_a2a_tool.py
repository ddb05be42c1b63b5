import json
import re

import pytest
import trio
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from support.web_kit import on_hypercorn, state_of

from toolnexus import Answer, ConfigError, a2a_tool
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, tool_call

AS_ANN = {"Authorization": "Bearer ann"}


def answer_with(words):
    """A step in which the model answers the task that its last result names."""

    def step(request):
        task_id = re.search(r"task_id (\S+)]", request["messages"][-1]["content"])[1]
        return tool_call("remote_agent", prompt=words, task_id=task_id)

    return step


def repeat(request):
    return request["messages"][-1]["content"]


async def test_it_gives_the_remote_agents_answer_or_its_failure(serve, server, monkeypatch):
    monkeypatch.setenv("REMOTE_TOKEN", "ann")
    async with serve(server=server) as ann:
        tool = a2a_tool(f"{ann.url}/", headers={"Authorization": "Bearer ${REMOTE_TOKEN}"})
        done, failed = await tool.execute({"prompt": "hello"}), await tool.execute({"prompt": "fail"})
        refused = await a2a_tool(f"{ann.url}/.well-known/agent-card.json").execute({"prompt": "hello"})
    assert (done.output, done.is_error) == ("You said hello", False)
    assert failed.is_error and "the model call failed" in failed.output
    assert refused.is_error and "401" in refused.output


async def test_a_cancel_reaches_the_remote_task(serve, model):
    async with serve() as ann:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(a2a_tool(ann.url, headers=AS_ANN).execute, {"prompt": "wait"})
            await model.waiting.wait()
            nursery.cancel_scope.cancel()
        await model.cancelled.wait()
        assert [state_of(task) for task in (await ann.a2a("ListTasks"))["tasks"]] == ["CANCELED"]


async def test_the_model_answers_a_question_and_only_a_person_an_approval(serve, model):
    async def run(prompt, words):
        script = ScriptedModel([tool_call("remote_agent", prompt=prompt), answer_with(words), repeat])
        return await agent("lead", does="", uses={"tools": [a2a_tool(ann.url, headers=AS_ANN)]}).run(
            "go", in_process=script
        )

    async with serve() as ann:
        assert (await run("ask Which size?", "large")).text == "Result: large"
        asked = await run("refund 500", "yes")
        assert '{"amount":500}' in asked.pending.prompt and "refunded" not in json.dumps(model.requests)
        assert (await asked.runtime.resume(Answer(asked.pending.id, True))).text == "Result: refunded 500"


def remote(card, replies=(), heard=None):
    """A server that gives this card, and these replies in turn."""
    replies = iter(replies)

    async def call(request):
        if heard is not None:
            heard.append((await request.json())["method"])
        reply = next(replies)
        return reply if isinstance(reply, Response) else await reply()

    routes = [Route("/.well-known/agent-card.json", lambda _: JSONResponse(card)), Route("/", call, methods=["POST"])]
    return on_hypercorn(Starlette(routes=routes))


def card_for(url="/"):
    return {"supportedInterfaces": [{"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}]}


def task_in(state, **more):
    return {"id": "t", "status": {"state": f"TASK_STATE_{state}"}, **more}


async def test_a_cancel_before_the_task_has_an_id_still_reaches_it():
    heard = []

    async def accept():
        calling.cancel()
        await trio.sleep(0.01)
        return JSONResponse({"result": {"task": task_in("WORKING")}})

    async with remote(card_for(), [accept, JSONResponse({"result": task_in("CANCELED")})], heard) as url:
        with trio.CancelScope() as calling:
            await a2a_tool(url).execute({"prompt": "go"})
    assert heard == ["SendMessage", "CancelTask"] and calling.cancelled_caught


async def test_a_passing_outage_does_not_lose_the_task(monkeypatch):
    monkeypatch.setattr("toolnexus.tools._a2a.LONGEST_POLL_SECONDS", 0.01)
    done = task_in("COMPLETED", artifacts=[{"parts": [{"text": "Tw"}, {"text": "o"}, {"data": {"n": 2}}]}])
    replies = [
        JSONResponse({"result": {"task": task_in("WORKING")}}),
        PlainTextResponse("", 503),
        JSONResponse({"result": done}),
    ]
    async with remote(card_for(), replies) as url:
        assert (await a2a_tool(url).execute({"prompt": "go"})).output == 'Two\n{"n":2}'


async def test_a_faulty_server_gives_an_error_result_that_hides_the_secret():
    async with remote(card_for()) as other:
        for card, reply, why in [
            ({"url": "/"}, None, "A2A 1.0"),
            (card_for(other), None, "headers are only for"),
            (card_for(), PlainTextResponse("<html>"), "no JSON"),
            (card_for(), JSONResponse({"result": {"task": 5}}), "Expected `object"),
            (card_for(), JSONResponse({"error": {"code": -32602, "message": "bad key sk-12345678"}}), "key [secret]"),
        ]:
            async with remote(card, [reply]) as url:
                result = await a2a_tool(url, headers={"X-Key": "sk-12345678"}).execute({"prompt": "go"})
            assert result.is_error and why in result.output


def test_bad_arguments_raise_at_once():
    with pytest.raises(ConfigError, match="http://"):
        a2a_tool("billing.example")
    with pytest.raises(ConfigError, match="headers"):
        a2a_tool("https://billing.example", headers={"X-Key": 5})


async def test_a_persons_yes_holds_only_for_the_approval_that_they_saw(serve):
    clerk = ScriptedModel([tool_call("refund", amount=1), tool_call("refund", amount=9999), "done"])
    script = ScriptedModel([tool_call("remote_agent", prompt="go"), answer_with("yes"), answer_with("yes")])
    async with serve(llm=None, in_process=clerk) as ann:
        lead = agent("lead", does="", uses={"tools": [a2a_tool(ann.url, headers=AS_ANN)]})
        asked = await lead.run("go", in_process=script)
        [task] = (await ann.a2a("ListTasks"))["tasks"]
        await ann.task("yes", taskId=task["id"])  # somebody on the other side is first
        again = await asked.runtime.resume(Answer(asked.pending.id, True))
    assert '{"amount":1}' in asked.pending.prompt and '{"amount":9999}' in again.pending.prompt
    assert "refunded 9999" not in str(clerk.requests)


async def test_a_wrong_address_is_named():
    async with remote(card_for()) as url:
        result = await a2a_tool(f"{url}/a2a").execute({"prompt": "go"})
    assert f"{url}/a2a/.well-known/agent-card.json" in result.output and "base address" in result.output
