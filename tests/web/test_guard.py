import contextlib
import logging

import fastapi
import httpx
import pytest
import trio
from starlette.exceptions import HTTPException
from support.web_kit import Client, a2a_message, clerk, in_fastapi, on_uvicorn, rpc, run_input, state_of, text_of

from toolnexus import ConfigError
from toolnexus.agents import Allowance
from toolnexus.integrations.web import Caller, create_app
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel

PROTOCOLS = "/ag-ui", "/a2a", "/mcp"
MIB = 1024 * 1024


async def test_only_the_page_the_card_and_the_health_check_need_no_caller(serve, server, model):
    async with serve(server=server) as ann, Client(ann.url, token=None) as nobody:
        assert (await nobody.get("/healthz")).json() == {"status": "ok"}
        for path in *PROTOCOLS, "/metrics", "/console/conversations", "/console/static/%2e%2e/x", "/nowhere":
            for method in "GET", "POST", "DELETE":
                response = await nobody.request(method, path, json=run_input("t", "hello"))
                assert response.status_code == (404 if (method, "static" in path) == ("GET", True) else 401)
        assert response.headers["www-authenticate"] == "Bearer"
    assert not model.requests


async def test_a_foreign_host_or_origin_is_refused(serve):
    async def status(**headers):
        return (await ann.get("/console/team", headers=headers)).status_code

    async with serve(allowed_hosts=["*.Shop.example"], allowed_origins=["https://app.example/"]) as ann:
        for host in "localhost:80", "[::1]:80", "127.0.0.1", "api.shop.example:443":
            assert await status(host=host) == await status(host=host, origin=f"http://{host}") == 200
        for host in "other.example", "localhost.other.example", "127.0.0.1.other.example", "notshop.example":
            assert await status(host=host) == await status(host=host, origin=f"http://{host}") == 403
        for origin in "null", "", "http://app.example", "https://app.example.other.example", "http://127.0.0.1:1":
            assert await status(origin=origin) == 403
        asking = {"origin": "https://app.example", "access-control-request-method": "POST", "authorization": ""}
        preflight = await ann.options("/ag-ui", headers=asking)
        assert preflight.headers["access-control-allow-origin"] == "https://app.example"
        assert await status(origin="https://app.example") == 200


async def test_a_body_over_32_mib_gets_413_in_the_protocols_shape(serve, server):
    async def endless():
        for _ in range(40):
            yield b" " * MIB

    async with serve(server=server) as ann:
        declared = await ann.post("/ag-ui", content=b" " * (32 * MIB + 1))
        chunked = await ann.post("/a2a", content=endless())
        assert (declared.status_code, declared.json()["type"]) == (413, "RUN_ERROR")
        assert (chunked.status_code, chunked.json()["error"]["code"]) == (413, -32600)
        assert (await ann.request("GET", "/healthz", content=b" " * 2000)).status_code == 413
        assert text_of(await ann.run("t", "hello")) == "You said hello"


@pytest.mark.parametrize(("length", "status"), [(99_999_999_999, b"413"), (10, b"408")])
async def test_a_body_that_never_comes_is_not_waited_for(serve, monkeypatch, length, status):
    monkeypatch.setattr("toolnexus.integrations.web._guard.BODY_SECONDS", 0.01)
    async with serve() as ann, await trio.open_tcp_stream("127.0.0.1", ann.base_url.port) as stream:
        head = "POST /mcp HTTP/1.1", "Host: localhost", "Authorization: Bearer ann", f"Content-Length: {length}"
        await stream.send_all("\r\n".join([*head, "", ""]).encode())
        assert (await stream.receive_some()).split()[1] == status


async def test_a_caller_brings_its_deps_and_allowances(serve, server):
    async def authenticate(request):
        return Caller("ann", deps="Ann's account", allowances=[Allowance("ann", max_tokens=10)])

    async with serve(server=server, authenticate=authenticate) as ann:
        assert text_of(await ann.run("t", "hello")) == "You said hello"
        assert (await ann.run("u", "hello"))[-1]["code"] == "allowance"
    async with serve(server=server, authenticate=lambda request: {"name": "bob", "deps": "Bob"}) as bob:
        done = await bob.task("yes", taskId=(await bob.task("refund 5"))["id"])
        assert "refunded 5 for Bob" in str(done)


async def test_a_failing_authenticate_lets_nobody_in_and_tells_nothing(serve, caplog):
    def authenticate(request):
        match request.headers["authorization"].split()[1]:
            case "banned":
                raise HTTPException(403, "banned")
            case "true":
                return True
        raise RuntimeError("the password is hunter2")

    async with serve(authenticate=authenticate) as ann:
        for token, status in ("ann", 500), ("true", 500), ("banned", 403):
            response = await ann.get("/metrics", headers={"authorization": f"Bearer {token}"})
            assert response.status_code == status and "hunter2" not in response.text
    assert "hunter2" in caplog.text


async def test_metrics_count_turns_and_the_hosts_callback_still_hears(serve, server):
    heard = []

    async def on_metric(metric):
        heard.append(metric["event"])

    async with serve(server=server, on_metric=on_metric, authenticate=None) as ann:
        await ann.run("t", "hello")
        text = (await ann.get("/metrics")).text
    assert 'toolnexus_run_seconds_count{agent="clerk",limit="",status="done"} 1.0' in text and heard == ["llm", "run"]


async def test_draining_lets_a_turn_finish_and_turns_new_requests_away(serve, model):
    async def finishes():
        assert text_of(await ann.run("t", "wait")) == "You said wait"

    async with serve(shutdown_ms=60_000) as ann, trio.open_nursery() as nursery:
        nursery.start_soon(finishes)
        await model.waiting.wait()
        nursery.start_soon(ann.app.drain)
        assert (await ann.get("/healthz")).status_code == 503
        assert (await ann.post("/ag-ui", json=run_input("u", "hello"))).status_code == 503
        model.release.set()


async def test_a_host_can_give_the_mounted_app_its_lifespan(serve, model):
    @contextlib.asynccontextmanager
    async def mounted(app):
        host = fastapi.FastAPI(lifespan=app.lifespan)
        host.mount("/", app)
        async with on_uvicorn(host) as url:
            yield url

    async with serve(server=mounted, shutdown_ms=0) as ann:
        task = await ann.task("wait", wait=False)
        await model.waiting.wait()
    model.release.set()
    async with serve() as ann:
        await ann.post("/a2a", json=rpc("SubscribeToTask", id=task["id"]))
        assert state_of(await ann.a2a("GetTask", id=task["id"])) == "COMPLETED"


async def test_a_mounted_app_with_no_lifespan_ends_its_turns_with_the_loop(serve, model, caplog, tmp_path):
    async with serve(server=in_fastapi) as ann:
        await ann.task("wait", wait=False)
        await model.waiting.wait()
    await model.cancelled.wait()
    async with SqliteStore(tmp_path / "chats.db") as store:
        assert not any(run.owned for run in await store.runs())
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_it_works_under_trio_with_no_lifespan_and_again_on_a_new_loop(caplog):
    app = create_app(clerk, in_process=ScriptedModel(["Hello."]))

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            call = rpc("SendMessage", message=a2a_message("hello"))
            return (await client.post("/a2a", json=call, headers={"A2A-Version": "1.0"})).json()["result"]["task"]

    assert state_of(trio.run(main)) == state_of(trio.run(main)) == "COMPLETED"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"stor": None}, "did you mean 'store'"),
        ({"run_id": "one"}, "run_id"),
        ({"authenticate": "secret"}, "function"),
        ({"allowed_hosts": "a.example"}, "must be a list"),
        ({"allowed_hosts": ["https://a.example"]}, "write it like"),
        ({"allowed_origins": ["a.example"]}, "https://"),
        ({"message_budget": 5}, "Budget"),
    ],
)
def test_a_mistake_in_the_options_raises_at_once(options, why):
    with pytest.raises(ConfigError, match=why):
        create_app(clerk, **options)
