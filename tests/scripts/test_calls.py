import dataclasses
import json
import subprocess
import sys
from typing import Literal

import pytest
import trio
from support.script_kit import Author, lead, output_of
from support.workflow_kit import payments, reader, writer

from toolnexus import ConfigError, Tool, ToolContext, ToolResult, define_tool
from toolnexus.agents import Budget, Flow, agent, workflow
from toolnexus.testing import ScriptedModel, tool_call


def fan_out(count):
    return f"len(await asyncio.gather(*[reader(str(n)) for n in range({count})]))"


@dataclasses.dataclass
class Company:
    name: str
    sector: Literal["energy", "retail"]
    tags: list[str]


async def test_the_lead_reads_only_what_was_printed_and_the_last_expression():
    pay, paid = payments()
    model = Author(
        "import asyncio\n"
        "found = await asyncio.gather(*[reader(each) for each in map(str, 'abc')])\n"
        "print(await pay(amount=len(found)))\n"
        "{'summary': await writer(prompt=found[2])}"
    )
    result = await lead(pay).run("go", in_process=model)
    assert (result.text, paid) == ('1\n{"summary": "writer(reader(c))"}', [3])
    assert "reader(a)" not in str(result.messages)
    assert result.total_tokens == 15 * 6


async def test_a_typed_answer_is_plain_data_whose_shape_the_description_shows():
    @workflow
    async def count(flow: Flow, text: str) -> list[int]:
        return [len(text)]

    analyst = agent("analyst", does="Profiles a company.", model="analyst", output=Company)
    code = "each = await analyst('Volt')\neach['size'] = (await count('abc'))[0]\neach"
    answer = {"name": "Volt", "sector": "energy", "tags": []}
    script = [tool_call("run_script", code=code), lambda request: request["messages"][-1]["content"]]
    model = ScriptedModel({"lead": script, "analyst": [tool_call("final_result", **answer)]})
    result = await lead(payments()[0], team=[analyst, count]).run("go", in_process=model)
    assert json.loads(result.text) == answer | {"size": 3}
    about = model.requests[0]["tools"][-1]["function"]["description"]
    assert "async def analyst(prompt: str) -> {'name': str, 'sector': 'energy' | 'retail', 'tags': list[str]}" in about
    assert "async def count(prompt: str) -> list[int]" in about
    assert "async def pay(*, amount: int) -> str" in about


async def test_the_example_in_the_description_runs():
    about = lead().registry()["lead"].tools["run_script"].description
    output = await output_of(about.partition("Example:\n")[2].partition("\n\n- ")[0])
    assert json.loads(output) == {"first": "reader(Look into first.)", "second": "reader(Look into second.)"}


async def test_the_modules_that_the_description_names_can_be_imported():
    about = lead().registry()["lead"].tools["run_script"].description
    modules = about.partition("It can import ")[2].partition(".")[0].replace(" and ", ", ")
    assert await output_of(f"import {modules}\n1") == "1"


async def test_names_that_python_cannot_have_are_respelled():
    schema = {"type": "object", "properties": {"from": {"type": "string"}}}
    tools = [Tool(name, "", schema, "custom", lambda args, ctx: args["from"]) for name in ("a-b", "a_b", "list", "2")]
    code = "[await f(**{'from': x}) for f, x in zip([a_b, a_b_, list_, call_2], list('wxyz'))]"
    assert json.loads(await output_of(code, *tools)) == list("wxyz")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("x = = 1", "expression"),
        ("await raeder('b')", "raeder"),
        ("await reader(3)", "Expected `str`"),
        ("await pay(amont=1)", "amont"),
        ("await pay(amount='1')", "Expected `int`"),
        ("reader('b')", "not awaited"),
        ("import requests", "requests"),
        ("asyncio.Semaphore(2)", "Semaphore"),
        ("await run_script(code='1')", "run_script"),
    ],
)
async def test_a_mistake_is_reported_with_its_line_before_any_agent_starts(line, named):
    model = Author(f"await reader('a')\n{line}")
    result = await lead(payments()[0]).run("go", in_process=model)
    assert "line 2: " in result.text and named in result.text
    assert not model.prompts


async def test_what_the_checker_only_doubts_runs():
    code = "import re\nrow = {'name': 'a', 'n': 1}\nawait reader(row['name']) + re.search('b', 'abc').group()"
    assert await output_of(code) == "reader(a)b"


async def test_a_wrong_argument_that_only_shows_later_raises_in_the_script():
    output = await output_of("import json\nawait reader(json.loads('[1]'))")
    assert "line 2" in output and "TypeError: reader() takes one argument" in output


async def test_an_agent_that_is_not_done_raises():
    model = Author("try:\n    await reader('a')\nexcept RuntimeError as error:\n    print(error)", fails="a")
    assert (await lead().run("go", in_process=model)).text.startswith("reader failed: [error]")


async def test_a_failure_stops_the_other_calls_and_says_so():
    model = Author("print('so far')\nawait asyncio.gather(reader('slow'), reader('a'))", fails="a", delays={"slow": 99})
    text = (await lead().run("go", in_process=model)).text
    assert text.startswith("[error] so far\n") and "line 2" in text and "were stopped: 1" in text


async def test_a_call_that_is_never_awaited_is_reported():
    pay, paid = payments()
    assert "did not run: 1" in await output_of("calls = [pay(amount=1)]", pay)
    assert not paid


async def test_a_script_gets_a_whole_result_that_the_model_would_get_cut():
    long = define_tool(lambda: "x" * 5000, name="long", description="Is long.")
    assert await output_of("len(await long())", long, max_tool_output_chars=100) == "5000"


async def test_the_leads_guardrails_see_an_agents_call_as_its_task_call():
    def no_writer(call):
        if (call["agent"], call["name"], call["args"].get("agent")) == ("lead", "task", "writer"):
            return "no writing"

    model = Author("await writer(await reader('a'))")
    result = await lead(guardrails=[no_writer]).run("go", in_process=model)
    assert "writer failed: denied: no writing" in result.text and model.prompts == ["a"]


async def test_the_leads_own_hooks_cover_the_scripts_calls():
    def before(call):
        return {"args": call["args"] | {"prompt": "b"}} if call["name"] == "task" else None

    def after(call):
        return ToolResult(call["result"].output.upper()) if call["name"] == "task" else None

    boss = lead(hooks={"before_tool": before, "after_tool": after})
    assert (await boss.run("go", in_process=Author("await reader('a')"))).text == "READER(B)"


async def test_a_tool_that_before_llm_has_hidden_is_not_in_the_script():
    def hide(event):
        return {"tools": [each for each in event["tools"] if each["function"]["name"] != "pay"]}

    pay, paid = payments()
    result = await lead(pay, hooks={"before_llm": hide}).run("go", in_process=Author("await eval('pay(amount=1)')"))
    assert "'pay' is not defined" in result.text and not paid


async def test_a_tool_gets_the_leads_name_and_deps():
    def whose(ctx: ToolContext) -> str:
        """Says who calls."""
        return f"{ctx.agent} {ctx.deps}"

    assert await output_of("await whose()", define_tool(whose), deps="acme") == "lead acme"


@pytest.mark.parametrize(
    ("budget", "most"), [(Budget(max_concurrent=8), 8), (None, 32), (Budget(max_concurrent=50), 50)]
)
async def test_scripts_and_tasks_share_the_leads_max_concurrent(budget, most):
    running, peaks, full = set(), [], trio.Event()

    async def model(request):
        if request["model"] == "lead":
            return await author(request)
        running.add(id(request))
        peaks.append(len(running))
        if len(running) == most:
            await trio.sleep(0.1)
            full.set()
        await full.wait()
        running.remove(id(request))
        return {"content": "ok"}

    author = Author([*[tool_call("run_script", code=fan_out(60))] * 2, tool_call("task", agent="reader", prompt="a")])
    await lead(budget=budget).run("go", in_process=model, max_concurrent_turns=99)
    assert (max(peaks), len(peaks)) == (most, 121)


async def test_a_script_is_no_level_of_max_depth():
    assert await output_of("await reader('a')", budget=Budget(max_depth=2)) == "reader(a)"
    assert "maxDepth" in await output_of("await reader('a')", budget=Budget(max_depth=1))


async def test_a_scripts_agents_count_against_the_leads_max_children():
    model = Author(fan_out(2), "await reader('a')\nawait reader('b')")
    result = await lead(budget=Budget(max_children=3)).run("go", in_process=model)
    assert "maxChildren" in result.text and sorted(model.prompts) == ["0", "1", "a"]


@pytest.mark.parametrize(
    ("budget", "limit"), [(Budget(max_tool_calls=10), "maxToolCalls"), (Budget(max_tokens=3000), "maxTokens")]
)
async def test_a_cap_stops_a_script_that_catches_every_error(budget, limit):
    model = Author("while True:\n    try:\n        await reader('a')\n    except Exception:\n        pass")
    result = await lead().run("go", in_process=model, budget=budget)
    assert (result.status, result.limit) == ("incomplete", limit)
    assert result.total_tokens <= (budget.max_tokens or 15 * 11)


async def test_more_than_200_agents_need_a_cap_on_spending():
    assert await output_of(fan_out(200)) == "200"
    result = await lead().run("go", in_process=(model := Author(fan_out(201))))
    assert "may start 200" in result.text and "max_cost_usd" in result.text and not model.prompts
    assert await output_of(fan_out(201), budget=Budget(max_tokens=10**7)) == "201"


async def test_endless_tool_calls_need_a_cap_too():
    output = await output_of("await asyncio.gather(*[pay(amount=n) for n in range(10_001)])", payments()[0])
    assert "max_tool_calls" in output


async def test_events_show_the_agents_under_the_script_with_its_progress():
    async with lead().stream("go", in_process=Author(fan_out(2))) as stream:
        events = [event async for event in stream]
    spawned = [event.handle_id for event in events if event.type == "spawned"]
    assert spawned[-3:] == ["root/lead.1/script.1", "root/lead.1/script.1/reader.1", "root/lead.1/script.1/reader.2"]
    assert [event.delta for event in events if event.type == "progress"][-1] == "2 of 2 calls have ended"


def test_scripts_are_a_part_of_the_recipe():
    assert lead().recipe() != agent("lead", does="Leads.", model="lead", team=[reader, writer]).recipe()
    assert lead().recipe() == lead().recipe()


def test_the_name_run_script_is_taken():
    with pytest.raises(ConfigError, match="'run_script' is taken"):
        lead(define_tool(lambda: 1, name="run_script", description="Mine."))


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(ConfigError, match=r"toolnexus-trio\[scripts\]"):
        lead()


def test_an_agent_without_scripts_loads_none_of_this():
    code = "import sys, toolnexus.agents as a; a.agent('a', does='').registry(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "monty" not in loaded and "_bodies" not in loaded
