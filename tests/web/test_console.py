"""The console's routes. The folder browser has the page itself."""

import base64
import re
import types

import pytest
import trio
from support.console_kit import Markup, act, file, watching
from support.web_kit import Client, reader, run_input

from toolnexus.agents import Allowance, Budget, agent
from toolnexus.integrations.web import Caller
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
CHILD = "root/clerk.1/reader.1"

with_and_without_a_store = pytest.mark.parametrize("options", [{}, {"store": None}], ids=["stored", "in-memory"])


async def listed(client):
    return [(each["id"], each["title"], each["status"]) for each in (await client.get("/console/conversations")).json()]


async def test_the_page_needs_no_token_and_loads_only_its_own_files(serve, server):
    async with serve(server=server) as ann, Client(ann.url, None) as stranger:
        page = await stranger.get("/")
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        names = {*Markup(page.text).values("src"), *Markup(page.text).values("href")}
        assert len(names) == 4
        for name in names:
            assert name.startswith("console/static/") and (await stranger.get(f"/{name}")).status_code == 200
        for name in "_routes.py", "..%2F_routes.py", "nothing.js":
            assert (await ann.get(f"/console/static/{name}")).status_code == 404
        for path in "team", "conversations", "events?conversation=a":
            assert (await stranger.get(f"/console/{path}")).status_code == 401


@with_and_without_a_store
async def test_a_turn_outlives_the_page_and_a_new_page_has_all_of_it(serve, server, model, options):
    async with serve(server=server, **options) as ann:
        async with watching(ann) as page:
            assert page.event["status"] == "new" and await listed(ann) == []
            await act(ann, "send", text="delegate wait")
            await model.waiting.wait()
        async with watching(ann) as page, watching(ann, agent=CHILD) as child:
            await page.until("running", chat="One moment.", tree="reader.1")
            assert page.agents() == {"clerk.1": "running", "clerk.1/reader.1": "running"}
            assert await listed(ann) == [("a", "delegate wait", "running")]
            model.release.set()
            await page.until("done", chat="Result: You said wait")
            await child.until(detail="You said wait")
        async with watching(ann) as later:
            assert later["chat"].text == page["chat"].text and later["chat"].text.count("delegate wait") == 1
            assert later.agents() == {"clerk.1": "done", "clerk.1/reader.1": "done"}


async def test_the_tree_has_the_latest_message_unless_all_are_asked_for(serve):
    async with serve() as ann:
        for word in "one", "two":
            async with watching(ann) as page:
                await act(ann, "send", text=f"delegate {word}")
                await page.until("done", chat=f"Result: You said {word}")
        async with watching(ann) as latest, watching(ann, all_turns=1) as whole:
            assert list(latest.agents()) == ["clerk.1", "clerk.1/reader.2"] and len(whole.agents()) == 3


@with_and_without_a_store
async def test_an_edited_approval_runs_once_and_a_bad_edit_leaves_it_open(serve, options):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="refund 500 7")
        await page.until("waiting", requests="Approve these 2")
        first, second = page.requests()
        for edits, why in ({"amount": "5 dollars"}, "amount must be JSON"), ({"amout": "5"}, "no argument 'amout'"):
            assert why in await act(ann, "answer", answers=[{"id": first, "ok": True, "edits": edits}], expect=400)
        answers = [
            {"id": first, "ok": True, "edits": {"amount": "50"}},
            {"id": second, "ok": False, "text": "too small"},
        ]
        await act(ann, "answer", answers=answers)
        assert "no longer open" in await act(ann, "answer", answers=answers, expect=404)
        await page.until("done", chat="Result: declined: too small")
        assert re.findall(r"refunded \d+", page["chat"].text) == ["refunded 50"] and page.requests() == []


async def test_a_question_is_answered_and_a_request_outlasts_the_next_message(serve):
    async with serve() as ann, watching(ann) as page:
        await act(ann, "send", text="ask Which colour?")
        await page.until("waiting", requests="Which colour?")
        await act(ann, "send", text="hello")
        await page.until("done", chat="You said hello", requests="Which colour?")
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True, "text": "teal & <blue>"}])
        await page.until("done", chat="has run: teal & <blue>")
        assert page.requests() == []


async def test_an_answer_joins_a_running_turn_and_nothing_is_shown_twice(serve):
    release = trio.Event()

    async def wait(request):
        await release.wait()
        return "waited"

    start = [tool_call("start_task", agent="reader", prompt="go"), tool_call("start_task", agent="slow", prompt="go")]
    script = {
        "lead": [start, tool_call("wait_tasks"), "All in."],
        "slow": [wait],
        "reader": [tool_call("refund", amount=1), "paid"],
    }
    team = [agent("reader", does="reads", uses=reader.uses, model="reader"), agent("slow", does="waits", model="slow")]
    lead = agent("lead", does="leads", model="lead", team=team, background=True)
    async with serve(lead, llm=None, in_process=ScriptedModel(script)) as ann, watching(ann) as page:
        async with watching(ann, agent="root/lead.1/reader.1") as child:
            await act(ann, "send", text="go")
            await page.until("running", requests="refund")
            await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True}])
            await child.until("running", detail="paid")
        release.set()
        await page.until("done", chat="All in.")
        assert page["chat"].text.count("All in.") == 1 and re.match(
            r"Tokens90\b", page["meters"].text.replace("no", " ")
        )


async def test_one_child_is_stopped_and_its_parent_goes_on(serve, model):
    async with serve() as ann, watching(ann) as page:
        await act(ann, "send", text="delegate wait")
        await model.waiting.wait()
        await page.until(tree="reader.1")
        await act(ann, "stop", agent="root/clerk.1/nobody.9", expect=404)
        await act(ann, "stop", agent=CHILD)
        await page.until("done", chat="Result: [interrupted]")
        assert page.agents() == {"clerk.1": "done", "clerk.1/reader.1": "interrupted"} and model.cancelled.is_set()


@with_and_without_a_store
async def test_a_message_that_is_stopped_before_any_reply_is_given_back(serve, model, options):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="wait", files=[file("a.png", PNG)])
        await model.waiting.wait()
        [unsent] = (await ann.post("/console/stop", json={"conversation": "a"})).json()["unsent"]
        assert (unsent["text"], unsent["files"]) == ("wait", [file("a.png", PNG)])
        await page.until(lambda: page["chat"].text.strip() == "Stopped.")
        await act(ann, "send", text="next")
        await page.until("done", chat="You said next")
        assert "wait" not in page["chat"].text and model.heard() == ["next"]


async def test_text_steers_a_running_turn_and_a_repeated_message_runs_once(serve, model):
    async with serve() as ann, watching(ann) as page:
        for _ in range(2):
            await act(ann, "send", text="wait", message_id="m")
        await model.waiting.wait()
        await act(ann, "send", text="in <French>")
        await page.until("running", chat="in <French>")
        model.release.set()
        await page.until("done")
        assert len(model.requests) == 2 and "in <French>" in model.heard()[1]
    async with serve() as ann, watching(ann) as page:
        assert page["chat"].values("class").count("bubble") == 2


async def test_files_are_known_by_their_bytes(serve, model):
    async with serve() as ann, watching(ann) as page:
        for name, data, why in ("a.exe", b"MZ\0\0", "cannot be attached"), ("a.txt", b"", "is empty"):
            assert f"{name} {why}" in await act(ann, "send", text="see", files=[file(name, data)], expect=400)
        await act(ann, "send", text="see", files=[file("photo.jpg", PNG), file("../notes.csv", b"\xef\xbb\xbfa,b")])
        await page.until("done", chat="Attached _notes.csv")
        [parts] = model.heard()
        assert parts[1]["image_url"]["url"].startswith("data:image/png") and parts[2]["text"].endswith("]\na,b")
        assert page["chat"].values("src") == [parts[1]["image_url"]["url"]]


async def cut_over_ag_ui(serve, model):
    async with serve(shutdown_ms=0) as ann, ann.stream("POST", "/ag-ui", json=run_input("a", "delegate wait")):
        await model.waiting.wait()
        await ann.app.drain()


async def test_a_cut_turn_of_another_protocol_is_carried_on_by_a_button(serve, model):
    await cut_over_ag_ui(serve, model)
    model.release.set()
    async with serve() as ann, watching(ann) as page:
        assert page.event["status"] == "cut off" and await listed(ann) == [("a", "delegate wait", "cut off")]
        await act(ann, "carry-on")
        await page.until("done", chat="Result: You said wait")
        await act(ann, "carry-on", expect=200)
        assert len(model.requests) == 4  # only the call that was cut is made again


async def test_turns_of_other_protocols_and_replicas_are_shown_and_stopped(serve, model, monkeypatch):
    monkeypatch.setattr("toolnexus.integrations.web._console._routes.STOP_SECONDS", 0.1)
    async with serve() as ann, serve() as replica, watching(ann) as page:
        await ann.run("a", "hello")
        await page.until("done", chat="You said hello")
        async with replica.stream("POST", "/ag-ui", json=run_input("a", "delegate wait")):
            await page.until("running", tree="reader.1")
            assert "another server runs" in await act(ann, "stop", agent=CHILD, expect=409)
            await act(ann, "stop")
            await page.until("interrupted", chat="Stopped.")


@with_and_without_a_store
async def test_no_route_reaches_the_conversation_of_another_caller(serve, model, options):
    async with serve(**options) as ann, watching(ann) as page, watching(ann, "b") as busy:
        await act(ann, "send", text="refund 500")
        await page.until("waiting", requests="500")
        await act(ann, "send", "b", text="delegate wait")
        await model.waiting.wait()
        answers = [{"id": page.requests()[0], "ok": True}]
        for name in "bob", "an", "ann/a":
            async with Client(ann.url, name) as other:
                for id in "a", "b", "../ann/a", "n/a":
                    async with watching(other, id) as seen:
                        assert (seen.event["status"], seen["chat"].text, seen.requests()) == ("new", "", [])
                    await act(other, "answer", id, answers=answers, expect=404)
                    await act(other, "stop", id, expect=404)
                    await act(other, "stop", id, agent=CHILD, expect=404)
                    await act(other, "carry-on", id, expect=200)
                    await act(other, "delete", id)
                assert await listed(other) == []
        model.release.set()
        await busy.until("done", chat="Result: You said wait")
        await act(ann, "answer", answers=answers)
        await page.until("done", chat="refunded 500")


@with_and_without_a_store
async def test_deleting_stops_the_turn_and_empties_the_page(serve, model, options):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="delegate wait")
        await model.waiting.wait()
        await page.until(tree="reader.1")
        await act(ann, "delete")
        await page.until("new")
        assert (page["chat"].text, page.agents(), await listed(ann)) == ("", {}, []) and model.cancelled.is_set()


async def test_each_meter_shows_the_cap_with_the_least_room(serve, model):
    def authenticate(request):
        return Caller("ann", allowances=[Allowance("acme", max_tokens=1000)])

    usage = {"prompt_tokens": 10, "completion_tokens": 5, "cost": 0.02}
    caps = {"budget": Budget(max_tokens=9000, max_cost_usd=1), "message_budget": Budget(max_tokens=500)}
    options = {
        "llm": None,
        "in_process": lambda request: {"content": f"reply {len(request['messages'])}", "usage": usage},
    }
    async with serve(authenticate=authenticate, **caps, **options) as ann:
        async with watching(ann) as page:
            for number in 1, 3:
                await act(ann, "send", text="hello")
                await page.until("done", chat=f"reply {number}")
        async with watching(ann) as page:
            assert page["meters"].text.splitlines() == [
                "Tokens15of 500this message",
                "Cost$0.04of $1.00",
                "Tool calls0no cap",
                "acme30of 1,000allowance",
            ]


async def test_failures_are_told(serve):
    async with serve() as ann, watching(ann) as page:
        await act(ann, "send", text="fail")
        await page.until("error", chat="The model could not answer.")
        for fields, why in [
            ({"text": " "}, "empty"),
            ({"text": 1}, "does not fit"),
            ({"txet": "x"}, "txet"),
            ({"text": "x", "conversation": ""}, "1 to 200"),
        ]:
            assert why in await act(ann, "send", **fields, expect=400)
        for path in "events", "conversations?limit=0", "conversations?limit=²":
            assert (await ann.get(f"/console/{path}")).status_code == 400


async def test_of_many_children_only_those_that_change_are_sent_again(serve):
    gate = trio.Event()

    async def first_waits(request):
        if request["messages"][-1]["content"] == "0":
            await gate.wait()
        return "read"

    calls = [tool_call("task", agent="reader", prompt=str(number)) for number in range(300)]
    model = ScriptedModel({"lead": [calls, "All read."], "reader": [first_waits]})
    lead = agent("lead", does="leads", model="lead", team=[agent("reader", does="reads", model="reader")])
    async with serve(lead, llm=None, in_process=model, store=None) as ann, watching(ann) as page:
        await act(ann, "send", text="go")
        await page.until(tally="299 done", chat="292 more calls: 292 done")
        before = page.fragments_sent
        gate.set()
        await page.until("done", chat="All read.")
        assert len(page.agents()) == 301 and page.fragments_sent - before < 30
        async with watching(ann, whole=1) as whole:
            assert whole["chat"].values("class").count("step") == 300


async def test_with_no_store_a_turn_that_is_slow_to_begin_still_shows_its_agents(serve, monkeypatch):
    monkeypatch.setattr("toolnexus.integrations.web._console._live_board.POLL_SECONDS", 0.1)

    async def slow_check(event):
        await trio.sleep(0.4)

    model = ScriptedModel({"lead": [tool_call("task", agent="reader", prompt="go"), "Read."], "reader": ["ok"]})
    team = [agent("reader", does="reads", model="reader")]
    lead = agent("lead", does="leads", model="lead", team=team, on_input=[slow_check])
    async with serve(lead, llm=None, in_process=model, store=None) as ann, watching(ann) as page:
        await act(ann, "send", text="go")
        await page.until("done", chat="Read.")
        assert page.agents() == {"lead.1": "done", "lead.1/reader.1": "done"}


async def test_a_cut_turn_can_be_stopped_instead(serve, model):
    await cut_over_ag_ui(serve, model)
    async with serve() as ann, watching(ann) as page:
        await act(ann, "stop")
        await page.until("interrupted")
        assert set(page.agents().values()) == {"interrupted"} and len(model.requests) == 2


async def test_a_store_with_only_the_protocol_gives_the_chat(serve, tmp_path):
    async with SqliteStore(tmp_path / "own.db") as store:
        plain = types.SimpleNamespace(open=store.open)
        async with serve(store=plain) as ann, watching(ann) as page:
            await act(ann, "send", text="refund 5")
            await page.until("waiting", requests="refund")
        async with serve(store=plain) as ann, watching(ann) as page:
            await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True}])
            await page.until("done", chat="Result: refunded 5")


async def test_a_typed_answer_and_a_limit_are_shown(serve):
    clerk = agent("clerk", does="counts", output=dict[str, int], budget=Budget(max_tokens=15))
    model = ScriptedModel([tool_call("final_result", apples=3)])
    async with serve(clerk, llm=None, in_process=model) as ann, watching(ann) as page:
        await act(ann, "send", text="count")
        await page.until("done", chat="apples")
        assert "reply" in page["chat"].values("class")
        await act(ann, "send", text="again")
        await page.until("incomplete", chat="It reached clerk's cap on tokens, which is 15.")
        assert page["meters"].values("data-level") == ["spent"]


async def test_without_a_store_the_list_has_the_conversations_of_every_protocol(serve):
    async with serve(store=None) as ann, Client(ann.url, "bob") as bob:
        await ann.run("t", "hello")
        await ann.tool(prompt="refund 2", conversation="m")
        await ann.task("refund 3", contextId="a")
        await act(ann, "stop")
        assert await listed(ann) == [
            ("a", "refund 3", "interrupted"),
            ("m", "refund 2", "waiting"),
            ("t", "hello", "done"),
        ]
        await act(ann, "delete")
        assert len(await listed(ann)) == 2 and await listed(bob) == []


async def test_a_steering_message_that_is_sent_again_counts_once(serve, model):
    async with serve() as ann, watching(ann) as page:
        await act(ann, "send", text="wait")
        await model.waiting.wait()
        for _ in range(2):
            await act(ann, "send", text="ALSO", message_id="s")
        model.release.set()
        await page.until("done")
        await act(ann, "send", text="ALSO", message_id="s")
        await ann.run("a", "last")
    assert str(model.heard()).count("ALSO") == 1


async def test_a_head_request_for_the_events_leaves_its_connection_free(serve):
    async with serve() as ann:
        assert (await ann.head("/console/events?conversation=a")).status_code == 200
        assert await listed(ann) == []
