"""How a session with an MCP server begins, and what happens when it ends before the toolkit does."""

import json
import os
import signal
import sys

import hypercorn.trio
import pytest
import trio
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from support.mcp_fixtures import opened, scripted
from support.tool_fixtures import alive, lines_of


def pids(log):
    return [line for line in log.read_text().split() if line.isdigit()]


async def call_together(toolkit, name, count):
    outputs = {}

    async def call(number):
        outputs[number] = (await toolkit.execute(name, {"n": number})).output

    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(call, number)
    return [outputs[number] for number in range(count)]


async def test_a_server_that_dies_is_reported_and_the_next_calls_start_it_once(tmp_path, caplog):
    log = tmp_path / "log"
    async with opened(s=scripted(log, SHOP_TOKEN="hunter2")) as toolkit:
        result = await toolkit.execute("s_die", {})
        report = "MCP server 's' has died (exit code 1); its stderr:\nout of cheese, with [secret]"
        assert result.is_error and result.output.startswith(report) and "may have taken effect" in result.output
        assert toolkit.problems == {"s": report} and report in caplog.text
        assert not any(map(alive, pids(log)))
        assert await call_together(toolkit, "s_echo", 3) == [json.dumps(["echo", {"n": n}]) for n in range(3)]
        assert toolkit.problems == {} and len(pids(log)) == 4 and log.read_text().count("die") == 1
        await toolkit.close()
        assert not any(map(alive, pids(log)))
        assert "is closed" in (await toolkit.execute("s_echo", {})).output and len(pids(log)) == 4


async def test_a_server_that_was_killed_while_idle_costs_no_call(tmp_path):
    async with opened(s=scripted(tmp_path / "log")) as toolkit:
        pid = int(pids(tmp_path / "log")[0])
        os.kill(pid, signal.SIGKILL)
        # No other task runs during this wait, so the toolkit has not yet seen the exit.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # noqa: ASYNC222
        assert not (await toolkit.execute("s_echo", {})).is_error


async def test_a_server_that_keeps_failing_is_started_less_and_less_often(tmp_path, mock_clock):
    log, broken = tmp_path / "log", tmp_path / "log.broken"
    mock_clock.rate = 1
    async with opened(s=scripted(log)) as toolkit:
        broken.touch()
        await toolkit.execute("s_die", {})
        for pause in (0, 0.5, 1, 2, 4):
            mock_clock.jump(pause)
            assert "cannot start" in (await toolkit.execute("s_echo", {})).output
        assert len(pids(log)) == 2 + 5
        broken.unlink()
        assert "It can be tried again in" in (await toolkit.execute("s_echo", {})).output
        assert len(pids(log)) == 2 + 5 and "cannot start" in toolkit.problems["s"]
        mock_clock.jump(8)
        assert not (await toolkit.execute("s_echo", {})).is_error
        await toolkit.execute("s_die", {})
        assert not (await toolkit.execute("s_echo", {})).is_error, "an answered call resets the back-off"


async def test_leaving_during_a_restart_leaves_no_process(tmp_path):
    log = tmp_path / "log"
    entry = scripted(log)
    script = f'[ -e "{log}" ] && export MUTE=1; exec "$@"'
    async with trio.open_nursery() as nursery:
        async with opened(s={"command": ["sh", "-c", script, "sh", entry["command"], *entry["args"]]}) as toolkit:
            await toolkit.execute("s_die", {})
            nursery.start_soon(toolkit.execute, "s_echo", {})
            await lines_of(log, 5)
        assert not any(map(alive, pids(log)))


WITHOUT_HANDSHAKE = """
import json, sys
common = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
header = {"properties": {"a": {"type": "object", "x-mcp-header": "not a token"}}}
results = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": "ping"}, {"name": "odd", "inputSchema": header}]},
    "tools/call": {"content": [], "structuredContent": [7]},
}
for asked in map(json.loads, sys.stdin):
    result = results.get(asked["method"])
    reply = {"result": common | result} if result else {"error": {"code": -32601, "message": "no such method"}}
    print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **reply}), flush=True)
"""


async def test_a_stdio_server_that_has_no_initialize_starts():
    with pytest.warns(UserWarning, match="'odd': its input schema has an invalid x-mcp-header"):
        async with opened(s={"command": [sys.executable, "-c", WITHOUT_HANDSHAKE]}) as toolkit:
            result = await toolkit.execute("s_ping", {})
    assert (result.output, result.metadata) == ("[7]", {"structured": [7]})


class SessionServer:
    """Refuses an unknown session with `refusal`. `ran` has the `n` of each call that it accepted."""

    def __init__(self):
        self.sessions, self.opened, self.ran, self.tools = set(), 0, [], ["ping", "slow", "crash"]
        self.refusal = 404, "gone"
        self.forgetful = False
        self.entered, self.release = trio.Event(), trio.Event()

    async def handle(self, request):
        body = await request.json()
        method, session = body["method"], request.headers.get("mcp-session-id")

        def reply(status=200, headers=None, **fields):
            return JSONResponse({"jsonrpc": "2.0", "id": body.get("id"), **fields}, status, headers)

        if method == "initialize":
            self.opened += 1
            self.sessions.add(session := str(self.opened))
            about = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "s", "version": "1"}}
            return reply(headers={"mcp-session-id": session}, result={**about, "capabilities": {"tools": {}}})
        if session not in self.sessions or (self.forgetful and method == "tools/call"):
            return reply(self.refusal[0], error={"code": -32000, "message": self.refusal[1]})
        if method == "tools/list":
            return reply(result={"tools": [{"name": name} for name in self.tools]})
        if method != "tools/call":
            return Response(status_code=202)
        self.ran.append(body["params"]["arguments"].get("n"))
        if body["params"]["name"] == "crash":
            return Response(status_code=502)
        if body["params"]["name"] == "slow":
            self.entered.set()
            await self.release.wait()
        return reply(result={"content": [{"type": "text", "text": f"in session {session}"}]})


@pytest.fixture
async def server(nursery, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    server = SessionServer()
    config = hypercorn.Config.from_mapping(bind=["127.0.0.1:0"], errorlog=None)
    app = Starlette(routes=[Route("/", server.handle, methods=["POST"])])
    [server.url] = await nursery.start(hypercorn.trio.serve, app, config)
    return server


@pytest.mark.parametrize("refusal", [(404, "gone"), (400, "Bad Request: No valid session ID provided")])
async def test_an_expired_session_is_opened_once_and_each_call_runs_once(server, refusal):
    server.refusal = refusal
    async with opened(s={"url": server.url}) as toolkit:
        server.sessions.clear()
        assert await call_together(toolkit, "s_ping", 5) == ["in session 2"] * 5
    assert sorted(server.ran) == [0, 1, 2, 3, 4] and toolkit.problems == {}


async def test_a_call_under_way_outlasts_the_expiry_of_its_session(server):
    async def slow():
        assert (await toolkit.execute("s_slow", {})).output == "in session 1"

    async with opened(s={"url": server.url}) as toolkit, trio.open_nursery() as nursery:
        nursery.start_soon(slow)
        await server.entered.wait()
        server.sessions.clear()
        assert (await toolkit.execute("s_ping", {})).output == "in session 2"
        server.release.set()


async def test_only_a_call_that_was_refused_is_sent_again_and_only_once(server):
    async with opened(s={"url": server.url}) as toolkit:
        assert (await toolkit.execute("s_crash", {"n": 1})).is_error and (server.ran, server.opened) == ([1], 1)
        server.forgetful = True
        assert "gone" in (await toolkit.execute("s_ping", {})).output and server.opened == 2
        server.forgetful, server.tools = False, ["slow"]
        assert "no longer offers the tool 'ping'" in (await toolkit.execute("s_ping", {})).output
