import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from support.script_kit import Author, lead, output_of, workers

from toolnexus import define_tool
from toolnexus._bodies.script import _interpreter
from toolnexus.agents import Budget
from toolnexus.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")

SPIN = "await started()\nwhile True:\n    pass"


def signal_of_start():
    event = trio.Event()

    async def started() -> None:
        """Says that the script runs."""
        event.set()

    return define_tool(started), event


@pytest.mark.parametrize(
    "body", ["pass", "print('x' * 1000)", "try:\n        sum(range(10**12))\n    except BaseException:\n        pass"]
)
async def test_a_loop_that_never_ends_is_stopped(monkeypatch, body):
    monkeypatch.setattr(_interpreter, "MAX_SECONDS", 0.2)
    output = await output_of(f"while True:\n    {body}")
    assert output.startswith("[error]") and "time limit exceeded" in output


async def test_a_script_that_eats_memory_is_stopped():
    assert "MemoryError" in await output_of("kept = []\nwhile True:\n    kept.append(str(len(kept)) * 10**7)")


async def test_a_script_cannot_fill_the_hosts_memory_with_arguments(monkeypatch):
    monkeypatch.setattr(_interpreter, "MAX_MEMORY", 20 * 2**20)
    assert "MiB in all" in await output_of("text = 'x' * 10**6\nwhile True:\n    call = reader(text)")


async def test_a_huge_print_is_cut_and_leaves_room_for_the_last_expression():
    output = await output_of("for _ in range(50):\n    print('x' * 10**6)\n'the end'")
    assert 19_900 < len(output) <= 20_000 and output.endswith("20,000 characters]\nthe end")


@pytest.mark.parametrize(
    "code",
    [
        "x = [1]\nfor _ in range(99):\n    x = [x, x]\nx",
        "x = [1]\nfor _ in range(99):\n    x = [x, x]\n{(1, 2): x}",
        "x = [1]\nfor _ in range(99):\n    x = (x, x)\nclass A:\n    pass\na = A()\na.x = x\na",
        "x = []\nx.append(x)\nx",
        "10**9999",
        "'x' * 10**7",
    ],
)
async def test_a_value_that_is_vast_when_written_out_is_cut(code):
    assert 0 < len(await output_of(code)) <= 20_000


@pytest.mark.parametrize(
    "code",
    [
        "open(PATH).read()",
        "open(PATH, 'w').write('gone')",
        "import pathlib\npathlib.Path(PATH).read_text()",
        "import os\nos.getenv('SCRIPT_TEST_SECRET')",
        "import socket",
        "import subprocess",
    ],
)
async def test_a_script_has_no_files_environment_or_network(tmp_path, monkeypatch, code):
    monkeypatch.setenv("SCRIPT_TEST_SECRET", "4817")
    (path := tmp_path / "secret").write_text("4817")
    output = await output_of(code.replace("PATH", repr(str(path))))
    assert output.startswith("[error]") and "4817" not in output and path.read_text() == "4817"


async def test_a_script_cannot_sleep_for_ever():
    assert "would sleep for more than" in await output_of("await asyncio.sleep(10**6)")
    assert "use await asyncio.sleep" in await output_of("import time\ntime.sleep(1)")


async def test_a_worker_that_dies_fails_its_script_and_the_next_gets_the_answers():
    def crash() -> None:
        """Kills the worker."""
        os.kill(*workers(), signal.SIGKILL)

    model = Author("await reader('a')\nawait crash()", "await reader('a')")
    result = await lead(define_tool(crash)).run("go", in_process=model)
    assert "lost its process" in result.messages[2]["content"]
    assert (result.text, model.prompts) == ("reader(a)", ["a"])


async def test_a_cancel_ends_the_worker_before_the_caller_goes_on():
    started, event = signal_of_start()
    with trio.fail_after(20):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(output_of, SPIN, started)
            await event.wait()
            await trio.sleep(0.05)
            assert len(workers()) == 1
            nursery.cancel_scope.cancel()
    assert not workers()


async def test_a_cancel_at_any_moment_leaves_no_worker():
    for ms in range(0, 60, 6):
        with trio.move_on_after(ms / 1000):
            await output_of("while True:\n    await reader('a')")
        assert not workers()


async def test_computing_counts_against_max_wall_ms():
    result = await lead().run("go", in_process=Author("while True:\n    pass"), budget=Budget(max_wall_ms=200))
    assert result.limit == "maxWallMs"


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
async def test_ctrl_c_leaves_no_process(send):
    program = f"""
import trio
from support.script_kit import output_of
from toolnexus import define_tool
trio.run(output_of, {SPIN!r}, define_tool(lambda: print(flush=True), name="started", description="Starts."))"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command, tests = [sys.executable, "-c", program], Path(__file__).parents[1]
    process = await trio.lowlevel.open_process(command, cwd=tests, start_new_session=True, **pipes)
    try:
        with trio.fail_after(25):
            await process.stdout.receive_some()
            await trio.sleep(0.1)
            [worker] = workers(process.pid)
            send(process.pid, signal.SIGINT)
            assert await process.wait() == -signal.SIGINT
    finally:
        process.kill()
        await process.stdout.aclose()
    assert not Path(f"/proc/{worker}").exists()


@pytest.mark.slow
async def test_fifty_scripts_run_at_once():
    arrived, everyone = [], trio.Event()

    async def meet() -> None:
        """Waits for the others."""
        arrived.append(1)
        if len(arrived) == 50:
            assert len(workers()) == 50
            everyone.set()
        await everyone.wait()

    calls = [tool_call("run_script", code=f"await meet()\nawait reader('{n}')") for n in range(50)]
    result = await lead(define_tool(meet)).run("go", in_process=Author(calls))
    assert [each["content"] for each in result.messages if each["role"] == "tool"] == [
        f"reader({n})" for n in range(50)
    ]


def test_a_script_runs_under_asyncio():
    async def double(n: int) -> int:
        """Doubles."""
        await asyncio.sleep(0)
        return 2 * n

    call = tool_call("run_script", code="await asyncio.gather(double(n=2), reader('a'))")
    model = ScriptedModel({"lead": [call, lambda request: request["messages"][-1]["content"]], "reader": ["read"]})
    assert json.loads(asyncio.run(lead(define_tool(double)).run("go", in_process=model)).text) == ["4", "read"]
