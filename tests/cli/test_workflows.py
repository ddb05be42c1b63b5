"""The commands, with a workflow where they take an agent."""

import json
from datetime import timedelta

import pytest
from cli.kit import in_process
from support.workflow_kit import Model, payments, writer

from toolnexus import Answer
from toolnexus.agents import Flow, StepFailed, open_conversations, workflow
from toolnexus.stores import SqliteStore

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
