import asyncio
import functools
import json
import logging
import os
import re
import socket
import subprocess
from pathlib import Path

import hypercorn.trio
import pytest
import trio
from mcp.server.mcpserver import Context, MCPServer
from support.mcp_fixtures import opened, scripted
from support.tool_fixtures import alive, lines_of

from toolnexus import ConfigError, create_toolkit, define_tool, open_toolkit
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, tool_call


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


async def test_every_page_of_tools_gets_legal_and_unique_names(log):
    mine = define_tool(lambda: "mine", name="my_shop_echo")
    async with open_toolkit(mcp_config={"servers": {"my shop": scripted(log)}}, extra_tools=[mine]) as toolkit:
        names = [tool.name for tool in toolkit]
        assert len(set(names)) == 8 and all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)
        assert toolkit.get("my_shop_echo") is mine and names[4] == "my_shop_a_b"
        reached = [json.loads((await toolkit.execute(names[n], {"n": n})).output) for n in (1, 4, 5, 6)]
        assert reached == [["echo", {"n": 1}], ["a.b", {"n": 4}], ["a/b", {"n": 5}], ["x" * 80, {"n": 6}]]
    assert not any(map(alive, await lines_of(log, 2)))
    assert "'my shop' is closed" in (await toolkit.execute(names[1], {})).output


async def test_a_server_gets_its_own_variables_and_not_the_model_keys(log, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for servers")
    monkeypatch.setenv("COLOUR", "red")
    async with opened(s=scripted(log, PAINT="${COLOUR}")) as toolkit:
        env = json.loads((await toolkit.execute("s_env", {})).output)
    assert env["PAINT"] == "red" and "OPENAI_API_KEY" not in env


async def test_a_cancelled_call_reaches_the_server_which_goes_on(log):
    async with opened(s=scripted(log)) as toolkit:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(toolkit.execute, "s_hang", {})
            await lines_of(log, 3)
            nursery.cancel_scope.cancel()
        assert (await lines_of(log, 4))[3] == "notifications/cancelled"
        assert not (await toolkit.execute("s_echo", {})).is_error


@pytest.mark.parametrize(("env", "lines"), [({}, 3), ({"MUTE": "1"}, 2)], ids=["in a call", "while starting"])
async def test_a_cancel_of_the_block_leaves_no_process(log, env, lines):
    async def use():
        async with opened(s=scripted(log, **env)) as toolkit:
            await toolkit.execute("s_hang", {})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        pids = (await lines_of(log, lines))[:2]
        assert all(map(alive, pids))
        nursery.cancel_scope.cancel()
    assert not any(map(alive, pids))
    assert env or log.read_text().endswith("notifications/cancelled\n")


async def test_an_exception_in_the_block_comes_out_as_itself(log):
    with pytest.raises(KeyError):
        async with opened(s=scripted(log)):
            raise KeyError
    assert not any(map(alive, await lines_of(log, 2)))


async def test_servers_that_fail_to_start_are_named_and_the_others_go_on(tmp_path, log):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        servers = {
            "good": scripted(log),
            "crash": {"command": "sh", "args": ["-c", "echo no database >&2; exit 3"]},
            "missing": {"command": "no-such-program"},
            "loop": scripted(tmp_path / "loop", LOOP="1"),
            "unset": scripted(log, A="${NOT_SET}"),
            "down": {"url": f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp"},
        }
        with pytest.warns(UserWarning, match="MCP server") as caught:
            async with opened(**servers) as toolkit:
                assert not (await toolkit.execute("good_echo", {})).is_error
    problems = toolkit.problems
    assert sorted(str(warning.message) for warning in caught) == sorted(problems.values())
    assert problems.keys() == servers.keys() - {"good"}
    assert problems["crash"].startswith("MCP server 'crash' failed to start")
    assert problems["crash"].endswith("(exit code 3); its stderr:\nno database")
    assert "no-such-program" in problems["missing"] and "repeats a page" in problems["loop"]
    assert "${NOT_SET} is not set" in problems["unset"] and "connect" in problems["down"].lower()


async def test_a_server_that_never_answers_times_out_even_if_it_ignores_signals(log):
    deaf = {"command": "sh", "args": ["-c", f"trap '' TERM; echo $$ >'{log}'; sleep 1000"]}
    with pytest.warns(UserWarning, match="'deaf' failed to start: timed out after 100 ms"):
        async with open_toolkit(mcp_config={"servers": {"deaf": deaf}}, startup_timeout_ms=100):
            assert not any(map(alive, await lines_of(log, 1)))


async def test_mcp_needs_a_scope():
    with pytest.raises(ConfigError, match="open_toolkit"):
        await create_toolkit(mcp_config={"servers": {}})


def test_a_toolkit_works_under_asyncio_and_a_cancel_leaves_no_server(log):
    async def use(used):
        async def mine() -> bool:
            return asyncio.get_running_loop() is loop

        loop, config = asyncio.get_running_loop(), {"servers": {"s": scripted(log)}}
        async with open_toolkit(mcp_config=config, extra_tools=[define_tool(mine)]) as toolkit:
            model = ScriptedModel([[tool_call("s_echo", n=1), tool_call("mine")], "Done."])
            result = await agent("a", does="works", uses={"tools": toolkit.tools()}).run("Go.", in_process=model)
            used.set_result([message["content"] for message in result.messages if message["role"] == "tool"])
            await toolkit.execute("s_hang", {})

    async def main():
        task = asyncio.create_task(use(used := asyncio.Future()))
        await asyncio.wait([task, used], return_when=asyncio.FIRST_COMPLETED)
        assert used.result() == ['["echo", {"n": 1}]', "true"]
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not any(map(alive, log.read_text().split()[:2]))

    asyncio.run(main())


async def test_over_http_headers_are_sent_and_a_cancel_reaches_the_server(nursery, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)  # MCPServer would set up the root logger
    server, started, cancelled = MCPServer("peer"), trio.Event(), trio.Event()

    @server.tool()
    async def whoami(ctx: Context) -> str:
        return ctx.request_context.request.headers["x-user"]

    @server.tool()
    async def hang() -> str:
        started.set()
        try:
            await trio.sleep_forever()
        finally:
            cancelled.set()

    config = hypercorn.Config.from_mapping(bind=["127.0.0.1:0"], errorlog=None)
    [address] = await nursery.start(hypercorn.trio.serve, server.streamable_http_app(), config)
    async with opened(web={"type": "http", "url": f"{address}/mcp", "headers": {"X-User": "me"}}) as toolkit:
        async with trio.open_nursery() as calls:
            calls.start_soon(toolkit.execute, "web_hang", {})
            await started.wait()
            calls.cancel_scope.cancel()
        with trio.fail_after(5):
            await cancelled.wait()
        assert (await toolkit.execute("web_whoami", {})).output == "me"


@pytest.fixture
def npm_servers():
    if not (folder := os.getenv("TOOLNEXUS_TEST_MCP_SERVERS")):
        pytest.skip("needs the npm servers that .ci/setup.d/mcp-servers.sh installs")
    return Path(folder)


async def test_the_reference_servers_over_stdio(npm_servers, tmp_path):
    (tmp_path / "note.txt").write_text("héllo")
    files = {"command": npm_servers / "mcp-server-filesystem", "args": [tmp_path]}
    async with opened(all={"command": npm_servers / "mcp-server-everything"}, files=files) as toolkit:
        assert (await toolkit.execute("files_read_text_file", {"path": str(tmp_path / "note.txt")})).output == "héllo"
        assert (await toolkit.execute("files_read_text_file", {"path": str(tmp_path / "missing")})).is_error
        assert "is 5" in (await toolkit.execute("all_get-sum", {"a": 2, "b": 3})).output
        assert "a: 'two' is not of type" in (await toolkit.execute("all_get-sum", {"a": "two", "b": 3})).output
        [image] = (await toolkit.execute("all_get-tiny-image", {})).media
        assert image["image_url"]["url"].startswith("data:image/png;base64,")


# The mcp package leaves the generators of an event stream to the garbage collector.
@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
async def test_the_reference_server_over_http(npm_servers, nursery):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = {"env": os.environ | {"PORT": str(port)}, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    command = [npm_servers / "mcp-server-everything", "streamableHttp"]

    async def start():
        process = await nursery.start(functools.partial(trio.run_process, command, check=False, **options))
        async for chunk in process.stderr:
            if b"listening" in chunk:
                return process

    first = await start()
    async with first.stderr, opened(all={"url": f"http://127.0.0.1:{port}/mcp"}) as toolkit:
        assert (await toolkit.execute("all_echo", {"message": "hi"})).output == "Echo: hi"
        first.kill()
        await first.wait()
        result = await toolkit.execute("all_echo", {"message": "hi"})
        assert result.is_error and result.output.startswith("MCP server 'all'")
        async with (await start()).stderr:
            assert (await toolkit.execute("all_echo", {"message": "again"})).output == "Echo: again"


async def test_a_switched_off_tool_and_one_for_the_servers_interface_are_not_offered(log):
    tools = [
        {"name": "cart", "_meta": {"ui": {"visibility": ["model", "app"]}}},
        {"name": "confirm", "_meta": {"ui": {"visibility": ["app"]}}},
        {"name": "poll", "_meta": {"openai/visibility": "private"}},
        {"name": "drop", "inputSchema": "broken, but nobody wants it"},
    ]
    async with opened(s=scripted(log, TOOLS=json.dumps(tools)) | {"disabledTools": ["drop"]}) as toolkit:
        assert [tool.name for tool in toolkit] == ["s_cart"] and toolkit.problems == {}
        assert "unknown tool" in (await toolkit.execute("s_drop", {})).output


async def test_an_odd_tool_costs_only_itself(log):
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    usable = [
        {"name": "bare"},
        {"name": "either", "inputSchema": either},
        {"name": "nulls", "inputSchema": {"type": ["object", "null"], "properties": [], "required": None}},
        {"name": "anything", "inputSchema": {"properties": {"a": True, "b": {"type": "array"}}}},
        {"name": "labels", "description": 7, "title": "\ud800", "annotations": [], "outputSchema": {"type": "array"}},
    ]
    broken = [
        None,
        {"name": "text", "inputSchema": {"type": "string"}},
        {"name": "typo", "inputSchema": {"properties": {"a": {"type": "strnig"}}}},
        {"name": "bare", "description": "Another."},
    ]
    with pytest.warns(UserWarning, match="has a tool that is left out"):
        async with opened(s=scripted(log, TOOLS=json.dumps(usable + broken))) as toolkit:
            replies = [json.loads((await tool.execute({"a": 1})).output) for tool in toolkit]
    assert replies == [[tool["name"], {"a": 1}] for tool in usable]
    assert toolkit.get("s_either").input_schema == {"type": "object", "properties": {}, **either}
    assert toolkit.get("s_nulls").input_schema == {"type": "object", "properties": {}}
    assert list(toolkit.problems) == ["s/#6", "s/text", "s/typo", "s/bare"]
    assert "invalid at $.properties.a.type" in toolkit.problems["s/typo"]


def texts(*parts):
    return [{"type": "text", "text": part} for part in parts]


async def test_the_model_gets_all_of_a_result_and_gets_it_once(log):
    image = {"type": "image", "mimeType": "image/svg+xml", "data": "AAAA" * 50}
    note = "[image of type image/svg+xml cannot be shown]"
    cases = [
        (texts("Found 1."), {"ids": [7]}, 'Found 1.\n{"ids":[7]}'),
        (texts('{"ids": [7]}'), {"ids": [7]}, '{"ids": [7]}'),
        (texts("seven"), {"result": "seven"}, "seven"),
        (texts("1", "2"), {"result": [1, 2]}, "1\n2"),
        (None, {"result": []}, '{"result":[]}'),
        (texts("Found 1."), [7], "Found 1.\n[7]"),
        ([image], {"png": image["data"]}, note + '\n{"png":"[binary data]"}'),
        ([*texts("Done."), {"type": "table", "rows": 2}], None, 'Done.\n{"type":"table","rows":2}'),
    ]
    async with opened(s=scripted(log)) as toolkit:
        for content, structured, shown in cases:
            result = await toolkit.execute("s_echo", {"reply": {"content": content, "structuredContent": structured}})
            assert (result.output, result.is_error) == (shown, False)
            assert result.metadata == ({"structured": structured} if isinstance(structured, dict) else None)


async def test_one_odd_message_fails_at_most_its_own_call(log):
    async with opened(s=scripted(log)) as toolkit:
        assert "invalid response" in (await toolkit.execute("s_echo", {"reply": "not an object"})).output
        await toolkit.execute("s_echo", {"text": "\ud800"})
        assert not (await toolkit.execute("s_echo", {})).is_error
    assert len(log.read_text().splitlines()) == 2, "it was started once"
