"""The official client against our server."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import mcp
import pytest
import trio
from support.tool_fixtures import alive, lines_of

from toolnexus import ConfigError, define_tool
from toolnexus.agents import agent
from toolnexus.integrations.mcp import serve_stdio

SERVER = str(Path(__file__).with_name("served_team.py"))
SLEEPERS = "echo $$ >pids; sleep 1000 & echo $! >>pids; sleep 1000"


def connect(folder, asks="alone", **options):
    return mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=[SERVER, str(folder), asks]), **options)


async def call(client, name, **args):
    result = await client.call_tool(name, args)
    return result.content[0].text, result.is_error


@pytest.mark.parametrize("mode", ["auto", pytest.param("legacy", marks=pytest.mark.slow)])
async def test_agents_and_tools_are_served_and_a_cancel_stops_the_subtree(tmp_path, mode):
    async with connect(tmp_path, mode=mode) as client:
        tools = (await client.list_tools()).tools
        assert [(tool.name, tool.description) for tool in tools[:2]] == [("boss", "delegates"), ("add", "Adds.")]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "boss", {"prompt": SLEEPERS})
            pids = await lines_of(tmp_path / "pids", 2)
            assert all(map(alive, pids))
            nursery.cancel_scope.cancel()
        with trio.fail_after(10):
            while any(map(alive, pids)):  # noqa: ASYNC110
                await trio.sleep(0.01)
        assert await call(client, "boss", prompt="printf hi") == ("heard heard hi", False)
        assert await call(client, "add", a=1, b=2) == ("103", False)
        assert await call(client, "add", a=13, b=2) == ("denied: unlucky", True)
        assert "'b' is a required" in (await call(client, "add", a=1))[0]
        assert "unknown tool" in (await call(client, "subtract"))[0]
        text, is_error = await call(client, "write", path="yes", content="")
        assert is_error and "nobody to ask" in text and not (tmp_path / "yes").exists()


async def test_a_tool_that_needs_approval_runs_only_on_a_yes(tmp_path):
    async with connect(tmp_path, "asks") as client:
        assert not (await call(client, "write", path="yes", content=""))[1]
        assert (await call(client, "write", path="no", content=""))[1]
    assert [path.name for path in tmp_path.iterdir()] == ["yes"]


@pytest.mark.parametrize("ending", ["the client leaves", pytest.param("Ctrl-C", marks=pytest.mark.slow)])
async def test_the_server_ends_in_mid_call_and_leaves_no_process(tmp_path, ending):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = await trio.lowlevel.open_process([sys.executable, SERVER, tmp_path, "alone"], **pipes)
    async with process.stdin:
        for message in [
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": {"name": "boss", "arguments": {"prompt": SLEEPERS}}},
        ]:
            await process.stdin.send_all(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        pids = await lines_of(tmp_path / "pids", 2)
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            await process.stdin.aclose()
        with trio.fail_after(10):
            await process.wait()
    assert not any(map(alive, pids))


async def test_what_cannot_be_served_is_refused_before_serving():
    tool = define_tool(lambda: 1, name="t")
    for served, options, message in [
        ([], {}, "at least one"),
        ([len], {}, "not a Tool"),
        ([tool, agent("t", does="")], {}, "two tools"),
        ([tool], {"guardrail": []}, "did you mean 'guardrails'"),
        ([tool], {"run_id": "a"}, "run_id"),
    ]:
        with pytest.raises(ConfigError, match=message):
            await serve_stdio(*served, **options)
