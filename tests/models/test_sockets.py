"""Our own connections, against servers on loopback."""

import functools
import gc
import shutil
import socket
import ssl
import subprocess

import httpx
import pytest
import trio
from model_wires import SSE, STYLES, Pieces, answer, chunk, failing, llm, serving, sse, streamed

from toolnexus.agents import AgentRuntime, agent
from toolnexus.models import LLM, _pool

SUBJECT = agent("subject", does="answers")


@pytest.fixture(autouse=True)
async def nothing_is_left_to_the_collector():
    """An open socket or async generator warns when it is collected, which fails the test."""
    yield
    gc.collect()


async def ok(payload, style="openai"):
    return answer(style, payload, "ok")


@pytest.mark.parametrize("style", STYLES)
async def test_one_connection_serves_plain_and_streamed_replies_and_closes_with_the_runtime(nursery, style):
    server = await serving(nursery, functools.partial(ok, style=style))
    async with AgentRuntime(registry=SUBJECT.registry(), llm=llm(style, base_url=server.url)) as rt:
        results = [await rt.run("subject", "go")]
        async with rt.events():
            results += [await rt.run("subject", "go") for _ in range(2)]
    assert [result.text for result in results] == ["ok"] * 3 and server.connections == 1
    await server.all_hung_up()


async def test_a_connection_idle_for_too_long_is_closed(nursery, monkeypatch):
    monkeypatch.setattr(_pool, "IDLE_SECONDS", -1)
    first, second = await serving(nursery, ok), await serving(nursery, ok)
    async with AgentRuntime(llm=llm(base_url=first.url)) as rt:
        await rt.run(SUBJECT, "go")
        await rt.run(agent("other", does="x", model=LLM(**llm(base_url=second.url))), "go")
        await first.all_hung_up()
    assert first.connections == 1


async def test_a_refusal_keeps_its_connection_and_a_dropped_one_is_retried(nursery):
    replies = [failing(503), None, answer("openai", {}, "ok")]

    async def handle(payload):
        return replies.pop(0)

    server = await serving(nursery, handle)
    result = await SUBJECT.run("go", llm=llm(base_url=server.url, retry_base_ms=0))
    assert (result.text, result.estimated_tokens, server.connections) == ("ok", 0, 2)


async def test_a_cancel_closes_the_socket(nursery):
    async def handle(payload):
        scope.cancel()
        await trio.sleep_forever()

    server = await serving(nursery, handle)
    with trio.CancelScope() as scope:
        await SUBJECT.run("go", llm=llm(base_url=server.url))
    assert scope.cancelled_caught
    await server.all_hung_up()


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_cancel_in_mid_upload_or_mid_handshake_closes_the_socket(scheme):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    settings = llm(base_url=f"{scheme}://127.0.0.1:{listener.socket.getsockname()[1]}")
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(functools.partial(SUBJECT.run, "x" * 20_000_000, llm=settings))
        peer = await listener.accept()
        await peer.receive_some()
        nursery.cancel_scope.cancel()
    async with peer:
        with trio.fail_after(5):
            assert sum([len(data) async for data in peer]) < 20_000_000


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize("ending", ["leave", "error"])
async def test_a_stream_that_ends_early_closes_its_socket(nursery, own_client, ending):
    async def handle(payload):
        error = [{"error": {"message": "boom"}}, chunk(content="more")] if ending == "error" else []
        return httpx.Response(200, headers=SSE, stream=Pieces(sse(chunk(content="hi"), *error), float("inf")))

    server = await serving(nursery, handle)
    async with httpx.AsyncClient(verify=False) as client:
        options = {"llm": llm(base_url=server.url), "transport": client if own_client else None}
        async with SUBJECT.stream("go", **options) as stream:
            async for event in stream:
                if event.type == "text" and ending == "leave":
                    break
        assert ending == "leave" or "boom" in stream.result.text
        await server.all_hung_up()


async def test_a_provider_that_is_down_or_slow_fails_alone(nursery):
    async def handle(payload):
        if payload["model"] == "slow":
            await trio.sleep_forever()
        return await ok(payload)

    server = await serving(nursery, handle)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        models = [
            LLM(model="down", base_url=f"http://127.0.0.1:{unused.getsockname()[1]}", retries=0),
            LLM(model="slow", base_url=server.url, retries=0, timeout_ms=200),
            LLM(model="well", base_url=server.url),
        ]
        async with AgentRuntime() as rt:
            tickets = [rt.wake(rt.spawn(rt.root, agent(m.model, does="x", model=m)), "go") for m in models]
            down, slow, well = [await rt.wait(ticket) for ticket in tickets]
    assert "cannot connect: ConnectionRefusedError" in down.text and down.estimated_tokens == 0
    assert "timed out" in slow.text
    assert [down.status, slow.status, well.status] == ["error", "error", "done"]


async def test_the_proxy_variables(nursery, monkeypatch):
    proxy, server = await serving(nursery, ok), await serving(nursery, ok)
    monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
    await SUBJECT.run("go", llm=llm(base_url=server.url))
    monkeypatch.setenv("NO_PROXY", "example.test, 127.0.0.1")
    await SUBJECT.run("go", llm=llm(base_url=server.url))
    assert [request.target.decode() for request in proxy.requests] == [f"{server.url}/chat/completions"]
    assert len(server.requests) == 1


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_tls_trusts_the_certificates_in_ssl_cert_file(nursery, monkeypatch, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    await trio.run_process([*command.split(), "-keyout", "key", "-out", "crt"], cwd=tmp_path, stderr=subprocess.DEVNULL)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    server = await serving(nursery, ok, tls)
    assert "CERTIFICATE_VERIFY_FAILED" in (await SUBJECT.run("go", llm=llm(base_url=server.url))).text
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "crt"))
    result, _ = await streamed(SUBJECT, llm=llm(base_url=server.url))
    assert (result.text, server.connections) == ("ok", 2)
