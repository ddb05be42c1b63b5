import pytest
from cast import member, nap, runtime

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
