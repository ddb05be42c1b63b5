import contextlib
import re

import httpx
import trio
from example_processes import read_until, running
from httpx_sse import aconnect_sse

from toolnexus.testing import ScriptedModel, open_endpoint


@contextlib.asynccontextmanager
async def service(*args, endpoint=None):
    async with running("service.py", "--port=0", *args, endpoint=endpoint) as process:
        log = await read_until(process.stderr, lambda text: "CTRL" in text)
        url = re.search(r"http://127\.0\.0\.1:\d+", log)
        assert url, log
        async with httpx.AsyncClient(base_url=url[0], trust_env=False, timeout=30) as client:
            yield process, client


@contextlib.asynccontextmanager
async def asking(client, prompt, user="ada"):
    async with (
        aconnect_sse(client, "POST", "/ask", json={"prompt": prompt}, headers={"X-User": user}) as source,
        contextlib.aclosing(source.aiter_sse()) as events,
    ):
        yield events


async def last(events):
    return [event async for event in events][-1].json()


def words(request):
    """As many words as the prompt says."""
    return "word " * int(request["messages"][-1]["content"])


async def test_approvals_are_listed_and_each_runs_once_for_its_own_user():
    async with service() as (_, client):
        requests = {}
        for user in "ada", "bob":
            async with asking(client, "It broke.", user) as events:
                result = await last(events)
            assert result["status"] == "pending"
            [requests[user]] = result["requests"]
        assert (await client.get("/approvals")).json() == list(requests.values())
        assert requests["ada"]["args"] == {"order": 17, "amount": 40}

        ada, bob = (f"/approvals/{request['id']}" for request in requests.values())
        assert (await client.post(ada, json={"ok": "yes"})).status_code == 400
        assert (await client.post(ada, content='{"ok": true}')).status_code == 415
        assert (await client.post(bob, json={"ok": False, "reason": "too late"})).json()["text"].endswith("too late")
        assert (await client.post(ada, json={"ok": True})).json()["text"] == "Order 17: refunded 40 to ada"
        assert (await client.post(ada, json={"ok": True})).status_code == 404
        assert (await client.get("/approvals")).json() == []


async def test_a_dropped_connection_cancels_its_own_run_and_no_other():
    async with (
        open_endpoint(ScriptedModel([words]), chunk_delay_ms=20) as endpoint,
        service(endpoint=endpoint) as (process, client),
    ):
        async with asking(client, "50") as staying:
            await anext(staying)
            reader = await trio.open_tcp_stream("127.0.0.1", client.base_url.port)
            async with reader:
                head = (
                    "POST /ask HTTP/1.1\r\nHost: here\r\nContent-Type: application/json\r\nContent-Length: 19\r\n\r\n"
                )
                await reader.send_all(head.encode() + b'{"prompt": "10000"}')
                await read_until(reader, lambda text: "word" in text)
            assert await last(staying) == {"status": "done", "text": "word " * 50, "limit": None, "requests": []}

        # The runtime keeps idle connections, so one is left: the dropped run's has been hung up.
        assert (endpoint.connections, endpoint.open_connections) == (2, 1)
        metrics = (await client.get("/metrics")).text
        for status in "done", "interrupted":
            assert f'toolnexus_run_seconds_count{{agent="clerk",limit="",status="{status}"}} 1.0' in metrics
        process.terminate()
        assert "Traceback" not in await read_until(process.stderr)


async def test_sigterm_lets_an_answer_finish_and_cuts_one_that_outlasts_the_grace():
    async with (
        open_endpoint(ScriptedModel([words]), chunk_delay_ms=20) as endpoint,
        service("--grace=2", endpoint=endpoint) as (process, client),
        asking(client, "10000") as endless,
        asking(client, "20") as short,
    ):
        await anext(endless)
        await anext(short)
        process.terminate()
        assert (await last(short))["text"] == "word " * 20
        assert await process.wait() == 0
        assert "Traceback" not in await read_until(process.stderr)
        await endpoint.wait_until_disconnected()
        with contextlib.suppress(httpx.RemoteProtocolError, httpx.ReadError):
            async for event in endless:
                assert event.event == "text"
