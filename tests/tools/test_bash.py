import asyncio
import os

import pytest
import trio
from tool_fixtures import alive, lines_of

from toolnexus import ToolResult, builtin_tools


@pytest.fixture
def bash(tmp_path):
    [tool] = builtin_tools(tmp_path, ["bash"])
    return lambda command, **args: tool.execute({"command": command, **args})


async def test_output_errors_and_the_exit_code_come_back(bash, tmp_path):
    assert await bash("pwd; cat") == ToolResult(f"{tmp_path}\n", False, {"exit_code": 0})
    assert await bash("echo a; echo b >&2; exit 3") == ToolResult("a\nb\n\n[exit code 3]", True, {"exit_code": 3})


async def test_keys_are_not_inherited(bash, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "COLOUR"):
        monkeypatch.setenv(name, "inherited")
    assert (await bash("env | grep =inherited")).output == "COLOUR=inherited\n"


async def test_long_output_keeps_its_start_and_its_end(bash):
    output = (await bash("seq 1000000")).output
    assert output.startswith("1\n2\n") and output.endswith("\n1000000\n")
    assert len(output) < 31_000 and "bytes of output left out" in output


@pytest.mark.parametrize("prefix", ["", "trap '' TERM HUP;", "set -m;"])
async def test_a_cancel_leaves_no_process(bash, tmp_path, prefix):
    if prefix == "set -m;" and not os.path.isdir("/proc"):
        pytest.skip("without /proc, only the process group is found")
    async with trio.open_nursery() as nursery:
        command = "echo $$ >pids; sleep 1000 & echo $! >>pids; sh -c 'echo $$ >>pids; exec sleep 1000'; true"
        nursery.start_soon(bash, prefix + command)
        pids = await lines_of(tmp_path / "pids", 3)
        assert all(map(alive, pids))
        nursery.cancel_scope.cancel()
    assert not any(map(alive, pids))


async def test_a_background_job_ends_with_its_shell(bash):
    result = await bash("sleep 1000 & echo $!")
    assert not result.is_error and not alive(int(result.output))


async def test_a_timeout_keeps_the_output_so_far(bash):
    result = await bash("echo $$; sleep 1000", timeout_ms=500)
    assert result.is_error and result.output.endswith("[timed out after 500 ms]")
    assert not alive(int(result.output.split()[0]))


def test_it_runs_for_an_asyncio_caller(bash):
    assert asyncio.run(bash("echo hello")).output == "hello\n"
