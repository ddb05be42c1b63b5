"""Our own connections, against servers on loopback."""

import base64
import contextlib
import functools
import gc
import shutil
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
import trio
from support.model_wires import SSE, STYLES, Pieces, answer, chunk, failing, listening, llm, serving, sse, streamed

from toolnexus.agents import AgentRuntime, agent
from toolnexus.models import LLM, _pool
from toolnexus.models._socket import Socket

SUBJECT = agent("subject", does="answers")
HUGE = {"request_params": {"padding": "x" * 20_000_000}}  # more than the sockets can buffer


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


async def test_a_connection_has_tcp_keep_alive(nursery):
    server = await serving(nursery, ok)
    connection = Socket()
    await connection.connect_tcp("127.0.0.1", httpx.URL(server.url).port)
    enabled = connection._tcp.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    await connection.aclose()
    assert enabled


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
        nursery.start_soon(functools.partial(SUBJECT.run, "go", llm=settings | HUGE))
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


@pytest.fixture
def tls(tmp_path):
    """A server's context. Its certificate is `tmp_path / "crt"`."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "crt"], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    return context


async def test_tls_trusts_the_certificates_in_ssl_cert_file(nursery, monkeypatch, tmp_path, tls):
    server = await serving(nursery, ok, tls)
    assert "CERTIFICATE_VERIFY_FAILED" in (await SUBJECT.run("go", llm=llm(base_url=server.url))).text
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "crt"))
    result, _ = await streamed(SUBJECT, llm=llm(base_url=server.url))
    assert (result.text, server.connections) == ("ok", 2)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_https_goes_through_one_tunnel_with_the_proxys_login(nursery, monkeypatch, tmp_path, tls, scheme):
    server, heads = await serving(nursery, ok, tls), []

    async def pipe(source, sink, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
        scope.cancel()

    async def tunnel(client):
        heads.append(await client.receive_some())
        if base64.b64encode(b"me:p@ss") not in heads[-1]:
            return await client.send_all(b"HTTP/1.1 407 Who are you\r\ncontent-length: 0\r\n\r\n")
        async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(server.url).port) as far:
            await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            async with trio.open_nursery() as pipes:
                pipes.start_soon(pipe, client, far, pipes.cancel_scope)
                pipes.start_soon(pipe, far, client, pipes.cancel_scope)

    port = await listening(nursery, tunnel, tls if scheme == "https" else None)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "crt"))
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://127.0.0.1:{port}")
    refused = await SUBJECT.run("go", llm=llm(base_url=server.url, retries=0))
    assert "cannot connect: ProxyError: 407" in refused.text

    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:p%40ss@127.0.0.1:{port}")
    async with AgentRuntime(llm=llm(base_url=server.url)) as rt:
        assert [(await rt.run(SUBJECT, "go")).text for _ in range(2)] == ["ok", "ok"]
    assert [head.split()[0] for head in heads] == [b"CONNECT", b"CONNECT"]
    await server.all_hung_up()


async def test_a_connection_that_the_server_closed_while_it_lay_idle_costs_no_retry(nursery):
    hang_up, hung_up = trio.Event(), trio.Event()

    async def answer_once(stream):
        body = answer("openai", {}, "ok").content
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        await hang_up.wait()
        await stream.aclose()
        hung_up.set()

    settings = llm(base_url=f"http://127.0.0.1:{await listening(nursery, answer_once)}/v1", retries=0)
    async with AgentRuntime(llm=settings) as rt:
        assert (await rt.run(SUBJECT, "go")).text == "ok"
        hang_up.set()
        await hung_up.wait()
        assert (await rt.run(SUBJECT, "go")).text == "ok"


async def test_a_socks_proxy_without_its_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("HTTPS_PROXY", "socks5://127.0.0.1:1")
    assert "pip install socksio" in (await SUBJECT.run("go", llm=llm(base_url="https://127.0.0.1:1/v1"))).text


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_refusal_before_the_upload_has_ended_is_still_read(nursery, monkeypatch, tmp_path, tls, scheme):
    async def refuse(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 7\r\n\r\ntoo big")

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "crt"))
    port = await listening(nursery, refuse, tls if scheme == "https" else None)
    settings = llm(base_url=f"{scheme}://127.0.0.1:{port}/v1", retries=0)
    result = await SUBJECT.run("go", llm=settings | HUGE)
    assert result.error.status == 413 and "too big" in result.text
