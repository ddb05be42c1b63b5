import gc
import weakref

import attrs
import pytest
from support.cast import echo, member, results, task

from toolnexus import ConfigError, ToolContext, create_in_process_client, create_toolkit, define_tool
from toolnexus.agents import AgentRuntime, Budget, Completion, Verdict, agent
from toolnexus.testing import ScriptedModel, tool_call


async def test_one_agent_gives_one_answer():
    model = ScriptedModel({"m-greeter": ["hello!"]})
    result = await agent("greeter", does="says hello", model="m-greeter").run("say hi", in_process=model)
    assert (result.status, result.text, result.is_error, result.turns) == ("done", "hello!", False, 1)


async def test_a_coordinator_delegates_to_a_teammate():
    model = ScriptedModel({"coordinator": [task("explorer", "find it"), "complete"], "explorer": ["found it"]})
    result = await member("coordinator", team=[member("explorer", soul="Explore.")]).run("answer", in_process=model)
    assert (result.text, result.turns, result.own_tokens, result.total_tokens) == ("complete", 2, 30, 45)
    assert model.requests[1]["messages"] == [
        {"role": "system", "content": "Explore."},
        {"role": "user", "content": "find it"},
    ]
    assert results(model.requests[2]["messages"]) == ["found it"]


async def test_an_agent_is_one_more_tool_to_the_classic_client():
    explorer = member("explorer").as_tool(in_process=ScriptedModel(["the answer is 42"]))
    toolkit = await create_toolkit(builtins=False, extra_tools=[explorer])
    client = create_in_process_client(model="top", generate=ScriptedModel([tool_call("explorer", prompt="?"), "done"]))
    result = await client.run("what is the answer?", toolkit)
    [call] = result.tool_calls
    assert (call["name"], call["output"], result.text) == ("explorer", "the answer is 42", "done")
    assert call["metadata"] == {"agent": "explorer", "turns": 1, "totalTokens": 15}


async def test_task_lists_the_team_sorted_and_refuses_strangers():
    model = ScriptedModel({"boss": [task("stranger"), echo]})
    result = await member("boss", team=[member("zed"), member("amy")]).run("go", in_process=model)
    assert model.requests[0]["tools"][0]["function"]["description"].endswith("- amy: plays amy\n- zed: plays zed")
    assert result.text == "'stranger' is not in your team: amy, zed"


async def test_identical_prompts_get_children_of_their_own_in_call_order():
    model = ScriptedModel({"boss": [[task("w")] * 3, "ok"], "w": [tool_call("who"), echo]})
    who = define_tool(lambda ctx: ctx.handle_id, name="who")
    await member("boss", team=[member("w", who)]).run("go", in_process=model)
    assert results(model.requests[-1]["messages"]) == [f"root/boss.1/w.{n}" for n in (1, 2, 3)]


async def test_a_failing_child_is_a_result_and_its_siblings_go_on():
    script = {"boss": [[task("bad"), task("good")], "ok"], "bad": [ValueError("boom")], "good": ["fine"]}
    model = ScriptedModel(script)
    assert (await member("boss", team=[member("bad"), member("good")]).run("go", in_process=model)).text == "ok"
    bad, good = results(model.requests[-1]["messages"])
    assert bad.startswith("[error] ") and "boom" in bad and good == "fine"


async def test_a_failing_agent_gives_a_result_with_the_exception():
    result = await member("a").run("go", in_process=ScriptedModel([boom := ValueError("boom")]))
    assert (result.status, result.is_error, result.text, result.error) == ("error", True, "boom", boom)


def test_the_registry_holds_everyone_reachable_even_in_a_cycle():
    a = member("a", team=[member("b", team=[member("c")])])
    a.team.append(a)
    assert list(a.registry()) == ["a", "b", "c"]
    with pytest.raises(ConfigError, match="two different agents are named 'x'"):
        member("top", team=[member("x"), member("y", team=[member("x")])]).registry()


def test_tool_names_are_unique_and_reserved_only_where_needed():
    own_task, final = define_tool(lambda: "", name="task"), define_tool(lambda: "", name="final_result")
    assert list(member("free", own_task, final).registry()["free"].tools) == ["task", "final_result"]
    for tools, fields in ([own_task] * 2, {}), ([own_task], {"team": [member("b")]}), ([final], {"output": int}):
        with pytest.raises(ConfigError, match=tools[0].name):
            member("a", *tools, **fields)


async def test_a_soul_file_wins_and_the_soul_serves_when_it_cannot_be_read(tmp_path):
    file = tmp_path / "soul.md"
    both = member("a", soul="inline", soul_file=file)
    with pytest.warns(UserWarning, match="soul.md"):
        assert both.registry()["a"].soul == "inline"
    with pytest.raises(ConfigError, match=r"soul\.md"):
        member("a", soul_file=file).registry()
    file.write_text("from the file", encoding="utf-8-sig")
    assert both.registry()["a"].soul == "from the file"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"wait_fro": print}, "did you mean 'wait_for'"),
        ({"llm": {"modle": "m"}}, "modle"),
        ({"hooks": {"before_tools": print}}, "before_tools"),
        ({"llm": {"model": "m"}, "in_process": print}, "exclude"),
        ({"budget": {"max_tokens": 1}}, "Budget"),
        ({"inbox_cap": -1}, "inbox_cap"),
        ({"guardrails": print}, "list of functions"),
        ({"store": "runs.db"}, "SqliteStore"),
    ],
)
async def test_a_bad_option_raises_at_once_and_is_named(options, named):
    with pytest.raises(ConfigError, match=named):
        await member("a").run("go", **options)
    for take in member("a").as_tool, AgentRuntime:
        with pytest.raises(ConfigError, match=named):
            take(**options)


async def test_with_no_model_the_error_says_how_to_set_one(monkeypatch):
    monkeypatch.delenv("TOOLNEXUS_MODEL", raising=False)
    with pytest.raises(ConfigError, match="TOOLNEXUS_MODEL"):
        await agent("a", does="").run("go")


async def test_as_tool_inherits_options_and_replaces_those_given():
    @define_tool
    def where(ctx: ToolContext) -> str:
        return ctx.deps

    model = ScriptedModel({"boss": [[tool_call(n, prompt="") for n in "ab"], "ok"], "a": [tool_call("where"), echo]})
    own = ScriptedModel([tool_call("where"), echo])
    per_call = member("b", where).as_tool_with(lambda ctx: {"in_process": own, "deps": f"under {ctx.agent}"})
    result = await member("boss", member("a", where).as_tool(), per_call).run("go", in_process=model, deps="top")
    assert results(model.requests[-1]["messages"]) == ["top", "under boss"]
    assert result.total_tokens == 6 * 15


async def test_as_tool_refuses_options_of_a_whole_runtime_when_it_joins_one():
    model = ScriptedModel({"boss": [tool_call("a", prompt=""), echo], "a": ["alone"]})
    tool = member("a").as_tool(shutdown_ms=1, in_process=model)
    assert "shutdown_ms" in (await member("boss", tool).run("go", in_process=model)).text
    assert (await tool.execute({"prompt": ""})).output == "alone"


async def test_a_run_inside_a_tool_counts_in_the_callers_result():
    @define_tool
    async def consult() -> str:
        return (await member("inner").run("go", in_process=model)).text

    model = ScriptedModel({"outer": [tool_call("consult"), echo], "inner": ["advice"]})
    result = await member("outer", consult).run("go", in_process=model)
    assert (result.text, result.total_tokens) == ("advice", 45)


async def test_the_completion_gate_sends_a_failure_back_and_sees_all_calls():
    seen = []

    def verify(run):
        seen.append((run.text, [call["name"] for call in run.tool_calls]))
        return Verdict(bool(run.tool_calls), "check first")

    model = ScriptedModel(["early", tool_call("check"), "checked"])
    worker = member("w", define_tool(lambda: "", name="check"), completion=Completion(verify, 2))
    assert (await worker.run("go", in_process=model)).text == "checked"
    assert seen == [("early", []), ("checked", ["check"])]
    assert "check first" in model.requests[1]["messages"][-1]["content"]


async def test_a_delegated_child_that_never_passes_its_gate_is_incomplete():
    worker = member("w", completion=Completion(lambda run: Verdict(False, "no"), 2))
    model = ScriptedModel({"boss": [task("w"), echo], "w": ["one", "two", "three"]})
    result = await member("boss", team=[worker]).run("go", in_process=model)
    assert result.text == "[incomplete] stopped at the limit completion. two"


@attrs.frozen
class City:
    name: str
    people: int


async def test_output_sends_text_and_bad_values_back_until_one_is_valid():
    script = ["Paris", tool_call("final_result", name="Paris"), tool_call("final_result", name="Paris", people=2)]
    model = ScriptedModel(script)
    result = await member("a", output=City, budget=Budget(max_tool_calls=0)).run("go", in_process=model)
    assert (result.status, result.output, result.text) == ("done", City("Paris", 2), '{"name":"Paris","people":2}')
    assert "final_result" in model.requests[1]["messages"][-1]["content"]
    assert "people" in model.requests[2]["messages"][-1]["content"]


async def test_an_output_that_is_no_object_is_wrapped_and_survives_a_spent_budget():
    model = ScriptedModel([tool_call("final_result", value=[1, 2])])
    result = await member("a", output=list[int]).run("go", in_process=model, budget=Budget(max_tokens=1))
    assert (result.status, result.output, result.text) == ("done", [1, 2], "[1,2]")


async def test_a_finished_run_is_freed_with_its_last_result_and_needs_no_garbage_collector():
    class Deps:
        pass

    deps, model = Deps(), ScriptedModel({"lead": [task("aide"), "done"], "aide": ["helped"]})
    freed = weakref.ref(deps)
    gc.disable()
    try:
        result = await member("lead", team=[member("aide")]).run("go", in_process=model, deps=deps)
        del deps
        assert freed() is not None
        del result
        assert freed() is None
    finally:
        gc.enable()


async def test_what_the_host_keeps_of_a_finished_run_stays_readable_without_the_result():
    script, handles = {"lead": [task("aide"), "done"], "aide": ["helped"]}, []
    await member("lead", team=[member("aide")], on_spawn=handles.append).run("go", in_process=ScriptedModel(script))
    result = await member("lead", team=[member("aide")]).run("go", in_process=ScriptedModel(script))
    handles.append(result.runtime.get("root/lead.1"))
    assert handles[1].last_result == result and handles[1].last_result.runtime is result.runtime
    del result
    gc.collect()
    for lead in handles:
        assert (lead.last_result.text, lead.children[0].last_result.text) == ("done", "helped")
        assert lead.parent.children == [lead]
