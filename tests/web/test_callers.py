"""No caller reads, lists, answers or stops another's conversation or task, by any route."""

import base64
import json

import pytest
import trio
from support.web_kit import Client

from toolnexus.integrations._html._entries import Entry

# Names that would share a prefix with Ann's if it were matched carelessly: by text, by LIKE, or in any case.
ANN, OTHERS = "shop/ann", ["shop", "shop/an", "shop/an_", "shop/%", "SHOP/ANN", "shop%2Fann"]
WITH_NO_DATA = {"/", "/console/static/{name}", "/console/team", "/healthz", "/.well-known/agent-card.json"}


def task_in(conversation, task):
    """The id that this task would have under another name for its conversation."""
    return f"{task['id'].partition('.')[0]}.{base64.urlsafe_b64encode(conversation.encode()).decode().rstrip('=')}"


async def try_every_route(other, conversation, task, request_id):
    """Gives all that the server said."""
    said, about = [], {"conversation": conversation}
    for id in task["id"], task_in(conversation, task):
        for method in "GetTask", "SubscribeToTask", "CancelTask":
            assert await other.a2a(method, id=id) == -32001
        assert await other.task("yes", taskId=id) == -32001
    said.append(await other.a2a("ListTasks", includeArtifacts=True))
    resume = [{"interruptId": request_id, "status": "resolved", "payload": {"approved": True}}]
    assert (await other.run(conversation, resume=resume))[-1]["code"] == "unknown_interrupt"

    said += [(await other.get(path)).text for path in ("/console/conversations", "/console/caller", "/metrics")]
    async with other.stream("GET", "/console/events", params=about) as response:
        with trio.CancelScope() as reading:  # a break would leave httpx's generators to the garbage collector
            async for text in response.aiter_text():
                said.append(text)
                reading.cancel()
    answer = await other.post("/console/answer", json={**about, "answers": [{"id": request_id, "ok": True}]})
    assert answer.status_code == (await other.post("/console/stop", json=about)).status_code == 404
    await other.post("/console/carry-on", json=about)
    await other.post("/console/retry", json=about)
    mark = Entry("user", ["SECRET\nrefund 500"]).mark
    assert (await other.post("/console/redo", json={**about, "mark": mark})).status_code == 400
    assert (await other.post("/console/cancel", json={**about, "message_id": task["id"][:32]})).status_code == 404

    said.append(await other.run(conversation, "hello"))
    said.append(await other.task("hello", contextId=conversation))
    said.append(await other.tool(prompt="hello", **about))
    await other.post("/console/send", json={**about, "text": "hello"})
    await other.post("/console/stop", json=about)
    await other.post("/console/delete", json=about)
    return json.dumps(said)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (OTHERS[:1], {}),
        pytest.param(OTHERS[1:], {}, marks=pytest.mark.slow),
        pytest.param(OTHERS[:3], {"store": None}, marks=pytest.mark.slow),
    ],
    ids=["stored", "stored-with-more-names", "in-memory"],
)
async def test_nobody_reaches_anothers_conversation(serve, model, names, options):
    paths = set()

    async def note_path(request):
        paths.add(request.url.path)

    async with serve(**options) as server, Client(server.url, ANN) as ann:
        asking = await ann.task("SECRET\nrefund 500", contextId="asking")
        running = await ann.task("wait SECRET", contextId="running", wait=False)
        await model.waiting.wait()
        request_id = asking["status"]["message"]["parts"][1]["data"]["requests"][0]["requestId"]
        model.requests.clear()

        for name in names:
            async with Client(server.url, name) as other:
                other.event_hooks["request"].append(note_path)
                for own, task in ("asking", asking), ("running", running):
                    for conversation in [own, f"ann/{own}"] if name == "shop" else [own]:
                        said = await try_every_route(other, conversation, task, request_id)
                        assert "SECRET" not in said and "refund 500" not in said and task["id"][:32] not in said

        assert "SECRET" not in json.dumps(model.requests) and not model.cancelled.is_set()
        assert await ann.a2a("GetTask", id=asking["id"]) == asking
        model.release.set()
        await ann.run("running", "hello")
        assert model.heard() == ["wait SECRET", "hello"]
        assert paths | WITH_NO_DATA == {route.path for route in server.app._routes.routes}, "try the new route here too"
