"""Workers as processes of their own."""

import csv
import json
from collections import Counter

import pytest
import trio
from cli.kit import PIPES, cli, json_lines, started
from support.cast import echo
from support.example_processes import read_until
from support.temporal_kit import servers_fixture  # noqa: F401

from toolnexus.stores import PostgresStore
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

pytestmark = pytest.mark.slow

TEAM = '''
import os

from toolnexus import define_tool
from toolnexus.agents import agent


@define_tool
async def stamp(form: str) -> str:
    """Stamp a form."""
    with open("stamps", "a") as log:
        log.write(f"{os.getpid()} {form}\\n")
    return f"stamped {form}"


@define_tool(approval=True)
def pay() -> str:
    """Pay."""
    return f"paid by {os.getpid()}"


clerk = agent("clerk", does="works", uses={"tools": [stamp, pay]})
'''


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "office.py").write_text(TEAM)
    return tmp_path


@pytest.fixture
def flags(servers):
    return "--temporal", servers.address, "--task-queue", servers.task_queue, "--store", servers.store_url


async def test_two_workers_finish_200_items_once_each_though_one_is_killed(servers, folder, flags):
    prompts = [f"secret-form-{n}" for n in range(200)]
    (folder / "forms.txt").write_text("\n".join(prompts))
    midway, killed = trio.Event(), trio.Event()

    async def reply(request):
        """Hold one item between its tool call and its answer, so that the kill is sure to cut it."""
        if echo(request) == "stamped secret-form-100":
            midway.set()
            await killed.wait()
        return echo(request)

    def stamps():
        return [line.split() for line in (folder / "stamps").read_text().splitlines()]

    model = ScriptedModel([lambda request: tool_call("stamp", form=echo(request)), reply])
    worker = "worker", "office:clerk", "--concurrency=10", *flags
    job = "map", "office:clerk", "forms.txt", "--out=out.jsonl", "--job=forms", "--concurrency=20", *flags
    async with (
        open_endpoint(model) as endpoint,
        started(folder, *worker, endpoint=endpoint, **PIPES) as one,
        started(folder, *worker, endpoint=endpoint, **PIPES) as other,
        started(folder, *job, **PIPES) as caller,
    ):
        await midway.wait()
        victim, survivor = (one, other) if [str(one.pid), "secret-form-100"] in stamps() else (other, one)
        victim.kill()
        await victim.wait()
        killed.set()
        assert "200 done" in await read_until(caller.stderr)
        assert await caller.wait() == 0
        survivor.terminate()
        assert "Traceback" not in await read_until(survivor.stderr)
        assert await survivor.wait() == 143

    lines = sorted(json_lines((folder / "out.jsonl").read_text()), key=lambda line: line["index"])
    assert [line["prompt"] for line in lines] == prompts
    # The kill may catch one of the victim's other nine items inside its tool. That call is not made again either.
    cut = {line["prompt"] for line in lines if line["text"] != f"stamped {line['prompt']}"}
    assert len(cut) < 10 and "secret-form-100" not in cut
    assert all("unknown" in line["text"] for line in lines if line["prompt"] in cut)
    times = Counter(form for _, form in stamps())
    assert set(times.values()) == {1} and times.keys() | cut == set(prompts)
    assert {int(pid) for pid, _ in stamps()} == {one.pid, other.pid}
    asked_again = Counter(map(echo, model.requests)) - Counter({echo(request) for request in model.requests})
    assert "stamped secret-form-100" in asked_again and len(asked_again) <= 10

    histories = await servers.histories("map/forms")
    assert not any(b"secret" in event.SerializeToString() for history in histories for event in history.events)
    assert max(event.ByteSize() for history in histories for event in history.events) < 10_000


async def test_a_spreadsheet_is_filled_up_to_a_cap_in_dollars_and_then_to_its_end(folder, flags):
    (folder / "in.csv").write_text("name\n" + "".join(f"Name {n}\n" for n in range(6)))
    model = ScriptedModel([{"content": "Hello.", "usage": {"prompt_tokens": 9, "completion_tokens": 1, "cost": 0.01}}])
    job = "map", "office:clerk", "in.csv", "--out=out.csv", "--template=Greet {name}", "--concurrency=2", *flags

    def rows():
        return list(csv.DictReader((folder / "out.csv").read_text(encoding="utf-8-sig").splitlines()))

    async with (
        open_endpoint(model) as endpoint,
        started(folder, "worker", "office:clerk", *flags, endpoint=endpoint, **PIPES),
    ):
        capped = await cli(folder, *job, "--max-cost-usd=0.025")
        assert "--max-cost-usd" in capped.stderr and capped.returncode != 0
        assert len(model.requests) == 3 == sum(row["status"] == "done" for row in rows())
        assert (await cli(folder, *job, "--max-cost-usd=1")).returncode == 0
    assert [(row["name"], row["status"], float(row["cost_usd"])) for row in rows()] == [
        (f"Name {n}", "done", 0.01) for n in range(6)
    ]
    assert len(model.requests) == 6


async def test_answer_wakes_a_parked_item_on_the_worker(servers, folder, flags):
    (folder / "bills.txt").write_text("The rent.\n")
    job = "map", "office:clerk", "bills.txt", "--out=out.jsonl", "--job=bills", *flags
    async with (
        open_endpoint(ScriptedModel([tool_call("pay"), tool_call("pay"), echo])) as endpoint,
        started(folder, "worker", "office:clerk", *flags, endpoint=endpoint, **PIPES) as worker,
        PostgresStore(servers.store_url) as store,
    ):
        parked = await cli(folder, *job)
        assert parked.returncode == 3 and f"answer with --temporal {servers.address}" in parked.stderr
        assert not (await store.read("bills/0")).owned
        [request] = json.loads((folder / "out.jsonl").read_text())["requests"]
        again = await cli(folder, "answer", "office:clerk", request["id"], "--yes", *flags)
        hint = again.stderr.splitlines()[-1].removesuffix("(or --no)")
        answered = await cli(folder, *(servers.store_url if word == "URL" else word for word in hint.split()[1:]))
        assert (answered.returncode, answered.stdout) == (0, f"paid by {worker.pid}\n")
        assert (await cli(folder, *job)).returncode == 0
    assert json.loads((folder / "out.jsonl").read_text())["text"] == f"paid by {worker.pid}"


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["worker", "office:clerk", "--store=runs.db"], "--temporal"),
        (["worker", "office:clerk", "--temporal=here"], "needs --store"),
        (["worker", "office:clerk", "--temporal=here", "--store=runs.db", "--max-tokens=5"], "do not apply"),
        (["worker", "office:clerk", "--temporal=here", "--store=runs.db", "--model=m"], "HOST:PORT"),
        (
            ["map", "office:clerk", "-", "--out=-", "--temporal=here", "--store=runs.db", "--model=m"],
            "the workers call",
        ),
    ],
)
async def test_flags_that_cannot_work_are_refused(folder, args, complaint):
    done = await cli(folder, *args)
    assert done.returncode == 2 and complaint in done.stderr
