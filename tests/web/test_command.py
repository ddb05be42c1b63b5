"""`toolnexus serve` in a real process, driven by the protocols' own clients."""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import trio
from cli.kit import cli, started
from support.web_kit import Client, on_uvicorn, run_input, state_of, text_of

from toolnexus import a2a_tool
from toolnexus.testing import open_endpoint

HERE = Path(__file__).parent
AG_UI_CLIENT = os.environ.get("TOOLNEXUS_TEST_AG_UI_CLIENT")
WITH_TEAM = {"PYTHONPATH": os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))}

pytestmark = pytest.mark.filterwarnings("ignore:Legacy A2A tracing:DeprecationWarning")


async def on_trio(token, wait):
    """For a client that runs on asyncio, in a thread."""
    await asyncio.to_thread(trio.from_thread.run, wait, trio_token=token)


@pytest.fixture
def command(model, tmp_path):
    """`async with command(*flags) as process`. It has a `url`, and a `token` if it printed one."""

    @contextlib.asynccontextmanager
    async def command(*flags, **env):
        arguments = "serve", "support.web_kit:clerk", "--port", "0", *flags
        with (tmp_path / "stderr").open("w") as stderr:
            async with (
                open_endpoint(model) as endpoint,
                started(
                    tmp_path, *arguments, endpoint=endpoint, env=WITH_TEAM | env, stdout=subprocess.PIPE, stderr=stderr
                ) as process,
            ):
                printed = (await process.stdout.receive_some()).decode()
                process.url, process.token = re.search(r"(http://\S+)/(?:\?token=(\S+))?", printed).groups()
                yield process
        assert "Traceback" not in (tmp_path / "stderr").read_text()

    return command


async def test_it_makes_a_token_and_a_store_and_sigterm_drains(command, model, tmp_path):
    async def finishes():
        assert text_of(await client.run("t", "wait")) == "You said wait"

    async with command("--grace-ms", "60000") as process, Client(process.url, process.token) as client:
        for wrong in "", "Bearer", f"Bearer {process.token}x", f"Basic {process.token}", "Bearer é".encode():
            assert (await client.get("/metrics", headers={"authorization": wrong})).status_code == 401
        async with trio.open_nursery() as nursery:
            nursery.start_soon(finishes)
            await model.waiting.wait()
            process.send_signal(signal.SIGTERM)
            while (await client.get("/healthz")).status_code == 200:  # noqa: ASYNC110
                await trio.sleep(0.02)
            model.release.set()
        assert await process.wait() == 143
    store = tmp_path / "toolnexus.sqlite"
    assert store.exists() and str(store) in (tmp_path / "stderr").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]], ids=["kill", "two-signals"])
async def test_the_next_process_carries_a_task_on(command, model, signals):
    async with command("--grace-ms", "600000", TOOLNEXUS_SERVE_TOKEN="ann") as process, Client(process.url) as ann:
        assert process.token is None
        task = await ann.task("wait", wait=False)
        await model.waiting.wait()
        for number in signals:
            process.send_signal(number)
        await process.wait()
    model.release.set()
    async with command(TOOLNEXUS_SERVE_TOKEN="ann") as process, Client(process.url) as ann:
        while (state := state_of(await ann.a2a("GetTask", id=task["id"]))) in ("SUBMITTED", "WORKING"):  # noqa: ASYNC110
            await trio.sleep(0.02)
    assert state == "COMPLETED" and model.heard() == ["wait"]


@pytest.mark.slow
async def test_a_broken_client_ends_only_its_connection_and_a_stalled_one_does_not_hold_up_the_exit(command):
    async def connect(*lines, body=""):
        stream = await trio.open_tcp_stream("127.0.0.1", ann.base_url.port)
        await stream.send_all("\r\n".join([*lines, "Host: localhost", "", body]).encode())
        return stream

    async with command(TOOLNEXUS_SERVE_TOKEN="ann") as process, Client(process.url) as ann:
        async with await connect("GET / HTTP/1.1", "Upgrade: h2c", "HTTP2-Settings: a") as broken:
            async for _ in broken:
                pass
        body = json.dumps(run_input("t", "x" * 8_000_000))  # the reply repeats it, and is more than a socket holds
        head = "POST /ag-ui HTTP/1.1", "Authorization: Bearer ann", f"Content-Length: {len(body)}"
        async with await connect(*head, body=body) as stalled:
            await stalled.receive_some()
            assert text_of(await ann.run("t", "hello")) == "You said hello"
            process.send_signal(signal.SIGTERM)
            with trio.fail_after(30):
                assert await process.wait() == 143


@pytest.mark.slow
async def test_a_port_in_use_and_a_bad_flag_are_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for flags, code, why in [
            (["--port", port], 2, "already in use"),
            (["--allow-origin", "app.example"], 2, "https://"),
            (["--port", "0", "--store", "nowhere/chats.db"], 1, "folder does not exist"),
        ]:
            done = await cli(tmp_path, "serve", "support.web_kit:clerk", "--model", "test", *flags, **WITH_TEAM)
            assert done.returncode == code and why in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not AG_UI_CLIENT, reason="needs .ci/setup.d/ag-ui-client.sh")
async def test_ag_uis_client_chats_streams_approves_and_cancels(command, model):
    async with command() as process, trio.open_nursery() as nursery:

        async def run_node(task_status):
            arguments = ["node", HERE / "ag_ui_client.cjs", f"{process.url}/ag-ui", process.token]
            env = os.environ | {"NODE_PATH": AG_UI_CLIENT}
            await trio.run_process(arguments, env=env, stdin=subprocess.PIPE, task_status=task_status)

        node = await nursery.start(run_node)
        for event in model.waiting, model.cancelled:
            await event.wait()
            await node.stdin.send_all(b"\n")
    assert model.heard()[-1].endswith("still there?")


@pytest.mark.slow
async def test_a2as_client_chats_streams_approves_and_cancels(command, model):
    import httpx
    from a2a import types as t
    from a2a.client import ClientConfig, create_client
    from a2a.helpers import get_artifact_text, get_data_parts, new_data_message, new_text_message
    from a2a.utils.errors import TaskNotFoundError

    token = trio.lowlevel.current_trio_token()

    async def drive(process):
        async def send(client, content, **ids):
            make = new_text_message if isinstance(content, str) else new_data_message
            request = t.SendMessageRequest(message=make(content, role=t.Role.ROLE_USER, **ids))
            return [response async for response in client.send_message(request)]

        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {process.token}"}, timeout=60) as http:
            plain = await create_client(process.url, ClientConfig(httpx_client=http, streaming=False))
            streaming = await create_client(process.url, ClientConfig(httpx_client=http))
            polling = await create_client(process.url, ClientConfig(httpx_client=http, streaming=False, polling=True))

            [hello] = await send(plain, "hello")
            assert get_artifact_text(hello.task.artifacts[0]) == "You said hello"
            updates = await send(streaming, "hello again", context_id=hello.task.context_id)
            pieces = [get_artifact_text(each.artifact_update.artifact) for each in updates[2:-1]]
            assert pieces == ["You ", "said ", "hello ", "again", ""] and model.heard() == ["hello", "hello again"]
            assert updates[-1].status_update.status.state == t.TaskState.TASK_STATE_COMPLETED

            asking = (await send(streaming, "refund 500"))[-1].status_update
            assert asking.status.state == t.TaskState.TASK_STATE_INPUT_REQUIRED
            assert get_data_parts(asking.status.message.parts)[0]["requests"][0]["args"] == {"amount": 500}
            [done] = await send(plain, {"approved": True, "editedArgs": {"amount": 5}}, task_id=asking.task_id)
            assert get_artifact_text(done.task.artifacts[0]).endswith("refunded 5")

            [slow] = await send(polling, "wait")
            await on_trio(token, model.waiting.wait)
            assert (
                await plain.cancel_task(t.CancelTaskRequest(id=slow.task.id))
            ).status.state == t.TaskState.TASK_STATE_CANCELED
            await on_trio(token, model.cancelled.wait)
            assert (
                await plain.get_task(t.GetTaskRequest(id=slow.task.id))
            ).status.state == t.TaskState.TASK_STATE_CANCELED
            assert len((await plain.list_tasks(t.ListTasksRequest())).tasks) == 4
            with pytest.raises(TaskNotFoundError):
                await plain.get_task(t.GetTaskRequest(id="nope"))

    async with command() as process:
        await trio.to_thread.run_sync(asyncio.run, asyncio.wait_for(drive(process), 100))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_mcps_client_chats_streams_and_cancels(command, model, mode):
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    pieces, token = [], trio.lowlevel.current_trio_token()

    async def on_progress(progress, total, message):
        pieces.append(message)

    async def drive(process):
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {process.token}"}, timeout=60) as http,
            mcp.Client(streamable_http_client(f"{process.url}/mcp", http_client=http), mode=mode) as client,
        ):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["clerk"]
            result = await client.call_tool("clerk", {"prompt": "hello there"}, progress_callback=on_progress)
            call = asyncio.create_task(client.call_tool("clerk", {"prompt": "wait"}))
            await on_trio(token, model.waiting.wait)
            call.cancel()
            await on_trio(token, model.cancelled.wait)
            assert result.content[0].text == "".join(pieces) == "You said hello there"
            assert (await client.call_tool("clerk", {"prompt": "again"})).content[0].text == "You said again"

    async with command() as process:
        await trio.to_thread.run_sync(asyncio.run, asyncio.wait_for(drive(process), 100))


@pytest.mark.slow
async def test_a2a_tool_calls_and_cancels_a_server_made_with_a2as_sdk():
    from a2a import types as t
    from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
    from starlette.applications import Starlette

    token, waiting, cancelled = trio.lowlevel.current_trio_token(), trio.Event(), trio.Event()

    class Shouter(AgentExecutor):
        async def execute(self, context, queue):
            text, task = context.get_user_input(), TaskUpdater(queue, context.task_id, context.context_id)
            if text == "no task":
                return await queue.enqueue_event(new_text_message("A MESSAGE"))
            if not context.current_task:
                await queue.enqueue_event(new_task_from_user_message(context.message))
            await task.start_work()
            if text == "ask":
                return await task.requires_input(task.new_agent_message([new_text_part("Shout what?")]))
            if text == "wait":
                token.run_sync_soon(waiting.set)
                await asyncio.Event().wait()
            await task.add_artifact([new_text_part(text.upper())])
            await task.complete()

        async def cancel(self, context, queue):
            await TaskUpdater(queue, context.task_id, context.context_id).cancel()
            token.run_sync_soon(cancelled.set)

    card = t.AgentCard(name="shouter", description="Shouts.", version="1", capabilities=t.AgentCapabilities())
    handler = DefaultRequestHandler(agent_executor=Shouter(), task_store=InMemoryTaskStore(), agent_card=card)
    app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")])
    with trio.fail_after(60):
        async with on_uvicorn(app) as url:
            card.supported_interfaces.add(url=f"{url}/rpc", protocol_binding="JSONRPC", protocol_version="1.0")
            tool = a2a_tool(url)
            assert (await tool.execute({"prompt": "hello"})).output == "HELLO"
            assert (await tool.execute({"prompt": "no task"})).output == "A MESSAGE"
            asked = await tool.execute({"prompt": "ask"})
            assert asked.output.startswith("Shout what?")
            assert (await tool.execute({"prompt": "this", "task_id": asked.metadata["taskId"]})).output == "THIS"
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tool.execute, {"prompt": "wait"})
                await waiting.wait()
                nursery.cancel_scope.cancel()
            await cancelled.wait()


@pytest.mark.slow
async def test_it_serves_a_workflow_with_no_model(tmp_path):
    arguments = "serve", "web.test_workflows:listener", "--port", "0"
    async with started(tmp_path, *arguments, env=WITH_TEAM, stdout=subprocess.PIPE) as process:
        url, token = re.search(r"(http://\S+)/\?token=(\S+)", (await process.stdout.receive_some()).decode()).groups()
        async with Client(url, token) as client:
            await client.run("t", "listen")
            assert text_of(await client.run("t", "news")) == "heard news"
