"""A prompt and a model for each caller."""

import pytest
from support.cast import member, task, till, yes

from toolnexus import ConfigError
from toolnexus.agents import agent, open_conversations
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


def soul_of(request):
    return {"content": " | ".join(each["content"] for each in request["messages"] if each["role"] == "system")}


async def test_a_soul_function_gets_the_deps_of_each_turn(options):
    clerk = member("clerk", soul=lambda deps: f"You work for {deps}.")
    async with open_conversations(clerk, in_process=soul_of, **options) as chats:
        for key, shop in ("a", "Acme"), ("b", "Bolt"), ("a", "Apex"):
            assert (await chats.send(key, "hello", deps=shop)).text == f"You work for {shop}."


async def test_a_soul_function_may_be_async_and_replaces_the_system_message_of_a_history():
    async def soul(deps):
        return deps

    first = await member("a", soul=soul).run("hi", deps="one", in_process=soul_of)
    second = await member("a", soul=soul).run("hi", deps="two", in_process=soul_of, history=first.messages)
    assert (first.text, second.text) == ("one", "two")


async def test_a_soul_function_that_gives_no_text_fails_the_turn():
    result = await member("a", soul=lambda deps: None).run("hi", in_process=soul_of)
    assert (result.status, result.text) == ("error", "the soul function of 'a' must return a string, not NoneType")


async def test_the_llm_of_a_call_serves_that_call_with_its_team_and_its_handoffs(options):
    pay, _ = till(approval=True)
    billing = agent("billing", does="pays", uses={"tools": [pay]})
    triage = agent("triage", does="sorts", team=[agent("helper", does="helps")], handoffs=[billing])
    steps = [task("helper"), tool_call("handoff", agent="billing"), tool_call("pay", amount=1), "paid"]
    script, asked = ScriptedModel(steps), []

    async def model(request):
        asked.append(request["model"])
        return await script(request) if request["tools"] else {"content": "helped"}

    async with (
        open_endpoint(model) as endpoint,
        open_conversations(triage, in_process=lambda request: {"content": "default"}, **options) as chats,
    ):
        waiting = await chats.send("k", "go", llm=endpoint.llm | {"model": "acme"})
        assert ((await waiting.runtime.resume(yes(waiting.pending))).text, asked) == ("paid", ["acme"] * 5)
        assert (await chats.send("k", "again")).text == "default"


async def test_conversations_need_no_model_of_their_own_if_setup_gives_one(options, monkeypatch):
    monkeypatch.delenv("TOOLNEXUS_MODEL", raising=False)

    def setup(key):
        return {"llm": endpoint.llm | {"model": key}} if key != "stranger" else {}

    async with (
        open_endpoint(lambda request: {"content": request["model"]}) as endpoint,
        open_conversations(agent("a", does="x"), setup=setup, **options) as chats,
    ):
        await chats.append("acme", "Welcome.", role="assistant")
        assert (await chats.send("acme", "hi")).text == "acme"
        async with chats.attach("bolt", await chats.submit("bolt", "hi")) as events:
            assert [event.delta async for event in events if event.type == "text"] == ["bolt"]
        with pytest.raises(ConfigError, match="no model is configured"):
            await chats.send("stranger", "hi")
        with pytest.raises(ConfigError):
            await chats.send("acme", "hi", llm=5)
