import contextlib
import json
import re
import signal

import httpx
import pytest
import trio
from httpx_sse import aconnect_sse
from support.example_processes import read_until, running

from toolnexus.testing import ScriptedModel, open_endpoint


@pytest.fixture(params=["service.py", "service_fastapi.py"])
def service(request):
    @contextlib.asynccontextmanager
    async def start(*args, endpoint=None):
        async with running(request.param, "--port=0", *args, endpoint=endpoint) as process:
            log = await read_until(process.stderr, lambda text: "CTRL" in text)
            url = re.search(r"http://127\.0\.0\.1:\d+", log)
            assert url, log
            async with httpx.AsyncClient(base_url=url[0], trust_env=False, timeout=30) as client:
                yield process, client

    return start


@contextlib.asynccontextmanager
async def asking(client, prompt, user="ada", **more):
    async with (
        aconnect_sse(client, "POST", "/ask", json={"prompt": prompt, **more}, headers={"X-User": user}) as source,
        contextlib.aclosing(source.aiter_sse()) as events,
    ):
        yield events


async def last(events):
    return [event async for event in events][-1].json()


async def ask(*args, **more):
    async with asking(*args, **more) as events:
        return await last(events)


@contextlib.asynccontextmanager
async def hanging_up_after(client, path, body, user):
    async with await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream:
        data = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: here\r\nX-User: {user}\r\nContent-Type: application/json\r\n"
        await stream.send_all(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        yield stream


def words(request):
    """As many words as the prompt says."""
    return {"content": "word " * int(request["messages"][-1]["content"])}


async def test_a_refund_waits_through_other_messages_and_a_kill_and_runs_once(service, tmp_path):
    store = f"--store={tmp_path / 'support.db'}"
    async with service(store) as (_, client):
        [ada], [bob] = [(await ask(client, "It broke.", user))["requests"] for user in ("ada", "bob")]
        assert ada["args"] == {"order": 17, "amount": 40}
        assert (await ask(client, "Any news?", id="m2"))["text"] == "Order 17: Any news?"
    async with service(store) as (process, client):
        assert (await ask(client, "Any news?", id="m2"))["text"] == "Order 17: Any news?"
        listed = (await client.get("/approvals")).json()
        assert {each["user"]: each["id"] for each in listed} == {"ada": ada["id"], "bob": bob["id"]}
        ada, bob = (f"/approvals/{request['id']}" for request in (ada, bob))
        for refused in (
            await client.post(ada, json={"ok": "yes"}),
            await client.post(ada, content='{"ok": true}'),
            await client.post("/ask", json={"prompt": "Hello."}, headers={"X-User": "x" * 2000}),
            await client.post("/ask", json={"prompt": "Hello."}, headers={"Last-Event-ID": "no cursor"}),
        ):
            assert refused.status_code in (400, 415, 422)
        assert (await client.post(bob, json={"ok": False, "reason": "too late"})).json()["text"].endswith("too late")
        assert "refunded 40 to ada" in (await client.post(ada, json={"ok": True})).json()["text"]
        assert (await client.post(ada, json={"ok": True})).status_code == 404
        assert (await client.get("/approvals")).json() == []
        process.terminate()
        log = await read_until(process.stderr)
    assert log.count("refunding") == 1 and "Traceback" not in log


@pytest.mark.slow
async def test_a_turn_outlives_its_client_and_ends_when_it_is_stopped(service):
    model = ScriptedModel([words])
    async with open_endpoint(model, chunk_delay_ms=20) as endpoint, service(endpoint=endpoint) as (process, client):
        async with hanging_up_after(client, "/ask", {"prompt": "10000", "id": "m1"}, "ada") as stream:
            await read_until(stream, lambda text: "word" in text)
        async with asking(client, "10000", id="m1") as again:
            await anext(again)
            assert (await client.delete("/ask/m1", headers={"X-User": "bob"})).json() == {"stopped": False}
            assert (await client.delete("/ask/m1", headers={"X-User": "ada"})).json() == {"stopped": True}
            assert (await last(again))["status"] == "interrupted"
        assert len(model.requests) == 1
        metrics = (await client.get("/metrics")).text
        assert 'toolnexus_run_seconds_count{agent="clerk",limit="",status="interrupted"} 1.0' in metrics
        process.terminate()
        assert "Traceback" not in await read_until(process.stderr)


@pytest.mark.slow
async def test_sigterm_lets_an_answer_finish_and_leaves_a_long_one_to_the_next_replica(service, tmp_path):
    store = f"--store={tmp_path / 'support.db'}"
    model = ScriptedModel([lambda request: words(request) if len(model.requests) < 3 else "At last."])
    async with open_endpoint(model, chunk_delay_ms=20) as endpoint:
        async with (
            service(store, "--grace=2", endpoint=endpoint) as (process, client),
            asking(client, "10000", "ada", id="m1") as endless,
            asking(client, "20", "bob") as short,
        ):
            await anext(endless)
            await anext(short)
            process.terminate()
            assert (await last(short))["text"] == "word " * 20
            assert await process.wait() in (0, -signal.SIGTERM)  # uvicorn raises the signal again when it is done
            with contextlib.suppress(httpx.TransportError):
                assert "done" not in [event.event async for event in endless]
        async with service(store, endpoint=endpoint) as (_, client):
            assert (await ask(client, "10000", "ada", id="m1"))["text"] == "At last."
