"""The commands, with a workflow where they take an agent."""

import json
import re
import sys
from datetime import timedelta

import pytest
from cli.kit import PIPES, cli, in_process, started, terminal
from support.cast import echo
from support.web_kit import Client, text_of
from support.workflow_kit import Model, payments, writer

from toolnexus import Answer
from toolnexus.agents import Flow, StepFailed, open_conversations, workflow
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

STORE = "--store", "runs.db"


@pytest.fixture
async def stored(tmp_path):
    """The conversation "k", in which a workflow has taken a step of each kind, and now sleeps."""
    pay, _ = payments()

    def refuse() -> None:
        raise OSError("no paper")

    @workflow
    async def job(flow: Flow, topic: str) -> None:
        await flow.run(writer, topic)
        await flow.call(pay, 7)
        with pytest.raises(StepFailed):
            await flow.call(refuse)
        await flow.ask("Go on?")
        await flow.receive()
        await flow.sleep(timedelta(days=3))

    store = SqliteStore(tmp_path / "runs.db")
    async with store, open_conversations(job, store=store, in_process=Model()) as chats:
        asked = await chats.send("k", "tides")
        await chats.resume("k", Answer(asked.pending.id, True, "gladly"))
        await chats.send("k", "a letter")
    return tmp_path


async def test_show_has_the_steps_in_order(stored):
    shown = (await in_process(stored, "show", "k", *STORE)).stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    start = lines.index("user tides")
    assert lines[start + 1 : start + 6] == [
        "run writer.1 tides",
        "result writer(tides)",
        'call pay {"amount": 7}',
        "result 1",
        "call refuse {}",
    ]
    assert "no paper" in lines[start + 6]
    assert lines[start + 7 : start + 9] == ["ask Go on?", "result yes: gladly"]
    assert "result a letter" in lines
    assert "6 steps · sleeps until 20" in shown
    assert "2 tool calls" in lines[0]


async def test_show_gives_the_steps_as_json_and_on_a_page(stored):
    steps = json.loads((await in_process(stored, "show", "k", "--json", *STORE)).stdout)["handles"][0]["steps"]
    assert [step["kind"] for step in steps] == ["run", "call", "call", "ask", "receive", "sleep"]
    assert (steps[0]["child"], steps[1]["args"]) == ("root/job.1/writer.1", {"amount": 7})
    assert all(step["start"] <= step["end"] for step in steps[:-1])
    assert (steps[-1]["result"], steps[-1]["end"]) == (None, None)
    page = (await in_process(stored, "show", "k", "--html", "-", *STORE)).stdout
    assert page.index("<b>pay</b>") < page.index("no paper") < page.index("<b>sleep</b>")


async def test_a_workflow_that_sleeps_is_not_said_to_need_an_answer(stored):
    listed = await in_process(stored, "runs", *STORE)
    assert listed.stdout.splitlines()[1].split()[:2] == ["k", "waiting"]
    assert "sleeps, or waits for a message" in listed.stderr
    assert "The run k sleeps until 20" in (await in_process(stored, "pending", *STORE)).stderr


FLOWS = """
import dataclasses
from datetime import timedelta

from toolnexus.agents import agent, workflow

helper = agent("helper", does="helps")


@dataclasses.dataclass
class Order:
    amount: int


@workflow
async def double(flow, order: Order) -> Order:
    return Order(order.amount * 2)


@workflow
async def publish(flow, text: str) -> str:
    return text if (await flow.ask("Publish it?")).ok else "kept back"


@workflow
async def nap(flow) -> str:
    await flow.sleep(timedelta(milliseconds=300))
    return "rested"


@workflow
async def listen(flow, first: str) -> str:
    return f"{first} and {(await flow.receive()).text}"


@workflow
async def faulty(flow, name: str) -> str:
    return {}[name]


@workflow
async def delegate(flow, text: str) -> str:
    await flow.call(print, "paid")
    return (await flow.run(helper, text)).text
"""


@pytest.fixture
def flows(tmp_path, monkeypatch):
    (tmp_path / "flows.py").write_text(FLOWS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("flows", None)


async def test_run_takes_json_or_no_input_and_needs_no_model(flows):
    done = await in_process(flows, "run", "flows:double", '{"amount": 2}', "--json")
    assert json.loads(done.stdout)["output"] == {"amount": 4}
    assert (await in_process(flows, "run", "flows:nap")).stdout == "rested\n"
    assert "amount" in (await in_process(flows, "run", "flows:double", "{}")).stderr
    assert "needs no answer" in (await in_process(flows, "run", "flows:listen", "x")).stderr


async def test_a_model_that_an_agent_under_it_needs_is_asked_for_first(flows):
    refused = await in_process(flows, "run", "flows:delegate", "x")
    assert (refused.returncode, "--model" in refused.stderr, "paid" in refused.stderr) == (2, True, False)


async def test_answer_goes_on_with_it(flows):
    asked = json.loads((await in_process(flows, "run", "flows:publish", "42", "--json", *STORE)).stdout)
    done = await in_process(flows, "answer", "flows:publish", asked["requests"][0]["id"], "--yes", "--json", *STORE)
    assert json.loads(done.stdout)["output"] == "42"


async def test_map_gives_its_fields_as_columns_and_a_row_that_does_not_fit_fails_alone(flows):
    (flows / "in.csv").write_text("n\n1\nmany\n2\n")
    await in_process(flows, "map", "flows:double", "in.csv", "--template", '{"amount": {n}}', "--out", "out.csv")
    rows = [line.split(",")[:3] for line in (flows / "out.csv").read_text().splitlines()[1:]]
    assert rows == [["1", "2", "done"], ["many", "", "error"], ["2", "4", "done"]]


async def test_a_team_file_has_it_as_a_member(flows):
    (flows / "team.toml").write_text('[agents.lead]\ndoes = "leads"\nteam = ["flows:double"]\n')
    async with open_endpoint(ScriptedModel([tool_call("task", agent="double", prompt='{"amount": 2}'), echo])) as model:
        assert (await in_process(flows, "run", "team.toml", "go", endpoint=model)).stdout == '{"amount":4}\n'


async def test_a_team_file_gives_it_a_price_as_its_entry(flows):
    (flows / "team.toml").write_text('entry = "flows:delegate"\n[llm]\nprice = { input = 1000, output = 0 }\n')
    async with open_endpoint(ScriptedModel(["helped"])) as model:
        done = await in_process(flows, "run", "team.toml", "go", "--max-cost-usd=100", "--json", endpoint=model)
    assert json.loads(done.stdout).items() >= {"text": "helped", "cost_usd": 0.01}.items()


@pytest.mark.parametrize("setting", ["sandbox = true", "agents.helper.does = 'helps'"])
async def test_settings_that_cannot_reach_an_imported_entry_are_refused(flows, setting):
    (flows / "team.toml").write_text(f'entry = "flows:nap"\n{setting}')
    refused = await in_process(flows, "run", "team.toml")
    assert refused.returncode == 2 and "would have no effect" in refused.stderr


async def test_a_bug_in_its_function_is_reported_with_its_line(flows):
    line = FLOWS.splitlines().index("    return {}[name]") + 1
    failed = await in_process(flows, "run", "flows:faulty", "k")
    assert f"Error: KeyError: 'k' ({flows / 'flows.py'}, line {line})" in failed.stderr


@pytest.mark.slow
async def test_in_the_shell_no_is_a_no_and_a_reopened_workflow_still_waits(flows):
    assert (await cli(flows, "chat", "flows:publish", stdin="draft\nno\n")).stdout == "kept back\n"
    await cli(flows, "chat", "flows:listen", stdin="one\n")
    assert (await cli(flows, "chat", "--continue", stdin="two\n")).stdout == "one and two\n"


@pytest.mark.slow
async def test_the_shell_wakes_a_workflow_that_sleeps(flows):
    async with terminal(flows, "chat", "flows:nap") as screen:
        await screen.say("go")
        await screen.expect("rested")


@pytest.mark.slow
async def test_serve_needs_no_model_for_it(flows):
    async with started(flows, "serve", "flows:double", "--port", "0", **PIPES) as process:
        printed = (await process.stdout.receive_some()).decode()
        async with Client(*re.search(r"(http://\S+)/\?token=(\S+)", printed).groups()) as client:
            assert text_of(await client.run("t", '{"amount": 2}')) == '{"amount":4}'
