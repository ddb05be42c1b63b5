import pytest
from support.cast import member, roles, till, yes

from toolnexus import ConfigError, ProviderError, create_client, create_in_process_client, create_toolkit
from toolnexus.agents import Budget
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call


async def test_a_run_over_http_reports_its_calls_and_usage_and_serves_as_history():
    pay, paid = till()
    toolkit = await create_toolkit(extra_tools=[pay])
    async with open_endpoint(ScriptedModel([tool_call("pay", amount=3), "paid", "again"])) as endpoint:
        client = create_client(base_url=endpoint.base_url, style="openai", model="m", system_prompt="Be brief.")
        first = await client.run("pay", toolkit)
        second = await client.run("more", toolkit, history=first.messages)
    assert (first.text, first.turns, first.tool_call_count, first.model, paid) == ("paid", 2, 1, "m", [3])
    assert first.usage == {"prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30}
    assert (first.tool_calls[0]["args"], first.tool_calls[0]["output"]) == ({"amount": 3}, "paid 3")
    assert roles(second.messages) == [*roles(first.messages), "user", "assistant"]
    assert (second.text, second.tool_calls, roles(first.messages).count("system")) == ("again", [], 1)


async def test_a_provider_failure_raises():
    async with open_endpoint(ScriptedModel([ProviderError("no such key", status=401)])) as endpoint:
        with pytest.raises(ProviderError, match="no such key") as caught:
            await create_client(**endpoint.llm).run("go")
    assert caught.value.status == 401


async def test_max_turns_is_a_limit_stop():
    client = create_in_process_client(model="m", generate=ScriptedModel([tool_call("x")] * 5), max_turns=2)
    result = await client.run("go")
    assert (result.status, result.limit, result.turns) == ("incomplete", "maxTurns", 2)


async def test_a_parked_run_resumes_through_its_runtime():
    pay, paid = till(approval=True)
    client = create_in_process_client(model="m", generate=ScriptedModel([tool_call("pay", amount=1), "ok"]))
    result = await client.run("go", await create_toolkit(extra_tools=[pay]))
    assert (result.status, paid) == ("pending", [])
    with pytest.raises(ConfigError, match="no results"):
        await client.run("more", history=result.messages)
    assert ((await result.runtime.resume(yes(result.pending))).text, paid) == ("ok", [1])


async def test_a_stream_gives_deltas_and_then_the_result():
    async with (
        open_endpoint(ScriptedModel(["one two"])) as endpoint,
        create_client(**endpoint.llm).stream("go") as events,
    ):
        deltas = [event.delta async for event in events if event.type == "text"]
    assert (deltas, events.result.text, events.result.usage["total_tokens"]) == (["one ", "two"], "one two", 15)


def test_an_unknown_option_is_named():
    with pytest.raises(ConfigError, match="did you mean 'base_url'"):
        create_client(baseurl="x")


async def test_a_function_that_raises_is_a_provider_failure():
    with pytest.raises(ProviderError, match="ZeroDivisionError"):
        await create_in_process_client(generate=lambda request: 1 / 0).run("go")


async def test_its_budget_is_runtime_wide():
    model = ScriptedModel({"top": [tool_call("w", prompt=""), "ok"], "w": [tool_call("x")] * 9})
    client = create_in_process_client(model="top", generate=model, budget=Budget(max_turns=3))
    result = await client.run("go", await create_toolkit(extra_tools=[member("w").as_tool()]))
    assert result.tool_calls[0]["metadata"]["turns"] == 3
