"""What a caller of the server must not learn."""

import httpx
import pytest
from support.console_kit import act, watching
from support.web_kit import by_token, clerk

from toolnexus import define_tool
from toolnexus.agents import agent
from toolnexus.integrations.web import Caller, create_app
from toolnexus.stores import StoreError
from toolnexus.testing import ScriptedModel, tool_call

SECRET = "table payroll_2026"


def fail(*_):
    raise StoreError(SECRET)


@define_tool
def orders() -> str:
    """List the orders."""
    fail()


def operator_is_olga(request):
    return Caller(by_token(request), operator=by_token(request) == "olga")


def with_failing_tool(**options):
    model = ScriptedModel([tool_call("orders"), "Sorry."])
    return {"team": agent("clerk", does="", uses={"tools": [orders]}), "llm": None, "in_process": model, **options}


async def test_ag_ui_says_only_that_a_tool_failed(serve):
    async with serve(**with_failing_tool()) as ann:
        events = await ann.run("t", "hello")
    assert [each["content"] for each in events if each["type"] == "TOOL_CALL_RESULT"] == ["the tool failed"]


@pytest.mark.parametrize("caller", ["ann", "olga"])
async def test_the_console_shows_a_tools_error_only_to_an_operator(serve, caller):
    async with serve(**with_failing_tool(authenticate=operator_is_olga)) as client:
        client.headers["authorization"] = f"Bearer {caller}"
        async with watching(client) as page:
            await act(client, "send", text="hello")
            await page.until("done")
    assert (SECRET in page.received) == (caller == "olga")


async def test_why_a_turn_failed_goes_only_to_the_log(serve, caplog):
    async with serve(hooks={"before_llm": fail}) as ann, watching(ann) as page:
        task = await ann.task("hello")
        told = [task, await ann.a2a("GetTask", id=task["id"]), await ann.run("t", "hello"), await ann.tool(prompt="hi")]
        await act(ann, "send", text="hello")
        await page.until("error", chat="Something went wrong on the server.")
    assert all("its log has the cause" in str(each) for each in told)
    assert SECRET not in str(told) + page.received and SECRET in caplog.text


async def test_why_a_child_failed_stays_on_the_server(serve):
    broken = agent("reader", does="Reads.", hooks={"before_llm": fail})
    model = ScriptedModel([tool_call("task", agent="reader", prompt="Read."), "Sorry."])
    async with (
        serve(agent("clerk", does="", team=[broken]), llm=None, in_process=model) as ann,
        watching(ann, "t") as page,
        watching(ann, "t", agent="root/clerk.1/reader.1") as child,
    ):
        events = await ann.run("t", "hello")
        await page.until("done")
        await child.until(detail="failed")
    assert "SUBAGENT_ERROR" in str(events) and SECRET not in str(events) + page.received + child.received


@pytest.mark.parametrize(("caller", "status"), [("ann", 403), ("olga", 200)])
async def test_the_metrics_are_for_operators(serve, caller, status):
    async with serve(authenticate=operator_is_olga) as client:
        assert (await client.get("/metrics", headers={"authorization": f"Bearer {caller}"})).status_code == status


@pytest.mark.parametrize(
    ("peer", "headers", "status"),
    [
        ("127.0.0.1", {}, 200),
        ("::1", {"host": "[::1]:8000"}, 200),
        ("::ffff:127.0.0.1", {}, 200),
        ("192.0.2.1", {}, 403),
        ("127.0.0.1", {"x-forwarded-for": "192.0.2.1"}, 403),
        ("127.0.0.1", {"cf-connecting-ip": "192.0.2.1"}, 403),
        ("127.0.0.1", {"x-real-ip": "192.0.2.1"}, 403),
        ("127.0.0.1", {"tailscale-user-login": "ann"}, 403),
        ("127.0.0.1", {"forwarded": "for=192.0.2.1"}, 403),
        ("127.0.0.1", {"host": "shop.example"}, 403),
    ],
)
async def test_with_no_authenticate_only_direct_local_clients_are_served(peer, headers, status):
    app = create_app(clerk, in_process=ScriptedModel([]), allowed_hosts=["shop.example"])
    transport = httpx.ASGITransport(app, client=(peer, 1))  # in process: the peer is only a label
    async with app.lifespan(), httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        assert (await client.get("/console/conversations", headers=headers)).status_code == status
        assert (await client.get("/healthz", headers=headers)).status_code == 200
