import asyncio

import pytest
from support.cast import member, nap, runtime

from toolnexus import compactor, create_in_process_client, define_tool
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


@pytest.mark.parametrize("over_http", [False, True])
async def test_a_script_goes_on_with_its_next_step_after_an_interrupted_call(over_http):
    model = ScriptedModel([tool_call("nap", seconds=99), "next"])
    async with open_endpoint(model) as endpoint:
        options = {"script": None, "llm": endpoint.llm} if over_http else {"script": model}
        async with runtime(member("a", nap), **options) as rt, rt.events() as events:
            rt.wake(h := rt.spawn(rt.root, "a"), "go")
            while (await anext(events)).type != "tool_call":
                pass
            rt.interrupt(h)
            assert (await rt.wait(rt.wake(h, "again"))).text == "next"


async def test_a_script_that_runs_out_says_so():
    result = await member("a").run("go", in_process=ScriptedModel({"a": [tool_call("x")]}))
    assert "the script for 'a' has no step 2" in result.text


@define_tool
async def page(number: int) -> str:
    """Read a page."""
    return "word " * 160


def newest_step_only(event):
    return {"messages": [m for m in event["messages"][:-2] if m["role"] in ("system", "user")] + event["messages"][-2:]}


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.parametrize("hook", [compactor(max_tokens=500), newest_step_only])
async def test_a_script_plays_each_step_once_though_a_hook_removes_replies(hook, over_http):
    model = ScriptedModel([*(tool_call("page", number=n) for n in range(6)), "The end."])
    reader = member("a", page, hooks={"before_llm": hook})
    async with open_endpoint(model) as endpoint:
        options = {"llm": endpoint.llm} if over_http else {"in_process": model}
        for _ in range(2):
            assert (await reader.run("Read.", **options)).text == "The end."
    assert len(model.requests) == 14


@pytest.mark.parametrize("summarize", [None, lambda messages: "long " * 500])
async def test_a_new_scripted_model_carries_on_a_compacted_conversation(summarize):
    script, history = [f"{n} " + "word " * 60 for n in range(12)], []
    hooks = {"before_llm": compactor(max_tokens=400, summarize=summarize)}
    for expected in script:
        client = create_in_process_client(generate=ScriptedModel(script), model="m", hooks=hooks)
        result = await client.run("More.", history=history)
        assert result.text == expected
        history = result.messages
    assert len(history) < 12


def test_a_model_on_asyncio_can_wrap_a_scripted_one():
    async def step(request):
        await asyncio.sleep(0)
        return "scripted"

    async def wrapper(request):
        return await ScriptedModel([step])(request)

    assert asyncio.run(agent("a", does="answers").run("Hi.", in_process=wrapper)).text == "scripted"
