"""`toolnexus map --batch`, against a mock of the batch APIs on loopback."""

import csv
import signal
import subprocess
import types

import pytest
import trio
from cli.kit import PATIENCE, in_process, started
from support.batch_kit import Batches, on_loopback

from toolnexus.models._batch import _batch

TEAM = '[llm]\nprice = { input = 2000, output = 4000 }\nmax_output_tokens = 5\n[agents.a]\ndoes = "shouts"\n'
MAP = "map", "team.toml", "in.txt", "--out", "out.csv"
ROWS = [f"row {number}" for number in range(40)]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(_batch, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(_batch, "FIRST_POLL_SECONDS", 0.01)
    (tmp_path / "team.toml").write_text(TEAM)
    (tmp_path / "in.txt").write_text("\n".join(ROWS))
    provider = Batches(checks=False)
    with on_loopback(provider) as url:
        yield types.SimpleNamespace(folder=tmp_path, provider=provider, base_url=url)


async def run(bench, *flags, code=0):
    done = await in_process(bench.folder, *MAP, *flags, endpoint=bench)
    assert done.returncode == code, done.stderr
    return done


async def stop_while_waiting(bench, how, *flags):
    """Start the job in a real process, and signal it once it has polled its batch."""
    bench.provider.polls = 1000
    async with started(bench.folder, *MAP, "--batch", *flags, endpoint=bench, stderr=subprocess.PIPE) as process:
        said = b""
        with trio.fail_after(PATIENCE):
            async for piece in process.stderr:
                if b"in progress" not in said and b"in progress" in said + piece:
                    process.send_signal(how)
                said += piece
            await process.wait()
    bench.provider.polls = 2
    return said.decode()


def answers(bench):
    with open(bench.folder / "out.csv", newline="") as file:
        return [row["text"] for row in csv.DictReader(file) if row["status"] == "done"]


async def test_rows_go_in_batches_at_half_price_with_progress(bench):
    done = await run(bench, "--batch")
    assert (answers(bench), sum(bench.provider.sizes)) == ([row.upper() for row in ROWS], 40)
    assert "Batch batch_0: in progress, 0 of" in done.stderr and "$0.80" in done.stderr


async def test_an_agent_with_an_llm_of_its_own_is_batched_too(bench):
    own = 'agent("a", does="shouts", model=LLM(model="own"))'
    (bench.folder / "team.py").write_text(f"from toolnexus.agents import LLM, agent\na = {own}\n")
    done = await in_process(bench.folder, "map", "team.py:a", *MAP[2:], "--batch", endpoint=bench)
    assert (done.returncode, sum(bench.provider.sizes)) == (0, 40), done.stderr


async def test_after_a_kill_the_same_command_sends_nothing_twice(bench):
    await stop_while_waiting(bench, signal.SIGKILL, "--max-cost-usd", "100")
    done = await run(bench, "--batch", "--max-cost-usd", "100")
    assert (len(answers(bench)), sum(bench.provider.sizes)) == (40, 40)
    assert "$0.80" in done.stderr and "estimated" not in done.stderr


async def test_cancel_keeps_what_had_finished_and_leaves_the_rest_for_later(bench):
    assert "--cancel" in await stop_while_waiting(bench, signal.SIGINT, "--concurrency", "10")
    bench.provider.polls = 1000
    (bench.folder / "team.toml").write_text(TEAM + 'soul = "Edited."')
    assert "Not cancelled: 10 unfinished rows" in (await run(bench, "--batch", "--cancel")).stderr
    (bench.folder / "team.toml").write_text(TEAM)
    done = await run(bench, "--batch", "--cancel")
    sent = list(bench.provider.batches.values())
    assert ({batch["state"] for batch in sent}, len(answers(bench))) == ({"cancelled"}, len(sent))
    assert f"{40 - len(sent)} left" in done.stderr and "Not cancelled" not in done.stderr
    bench.provider.polls = 2
    await run(bench, "--batch")
    assert (len(answers(bench)), sum(bench.provider.sizes)) == (40, 10 + 40 - len(sent))


async def test_cancel_with_no_job_is_refused(bench):
    assert "no job to cancel" in (await run(bench, "--cancel", code=2)).stderr


async def test_a_batch_needs_a_store(bench):
    assert "--batch needs --store" in (await run(bench, "--batch", "--out", "-", code=2)).stderr
