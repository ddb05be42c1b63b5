"""What the console says of approvals, stops and caps is what has happened."""

import codecs
import time
from decimal import Decimal

import pytest
import trio
from support.console_kit import act, file, watching
from support.web_kit import reader

from toolnexus import define_tool, pending
from toolnexus.agents import Budget, agent
from toolnexus.integrations._html._words import dollars
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

PRICE = {"price": {"input": 1000, "output": 0}}
pytestmark = pytest.mark.parametrize("options", [{}, {"store": None}], ids=["stored", "in-memory"])


def scripted(script, **options):
    return {"llm": None, "in_process": ScriptedModel(script), **options}


async def hang(request):
    await trio.sleep_forever()


def lead_of_two():
    team = [agent("reader", does="reads", uses=reader.uses, model="reader"), agent("slow", does="waits", model="slow")]
    both = [tool_call("task", agent=name, prompt="go") for name in ("reader", "slow")]
    script = {"lead": [both, "All in."], "slow": [hang], "reader": [tool_call("refund", amount=1), "paid"]}
    return agent("lead", does="leads", model="lead", team=team), script


async def test_the_card_of_a_stopped_child_goes(serve, options):
    lead, script = lead_of_two()
    async with serve(lead, **scripted(script, **options)) as ann, watching(ann) as page:
        await act(ann, "send", text="go")
        await page.until("running", requests="refund")
        [id] = page.requests()
        await act(ann, "stop", agent="root/lead.1/reader.1")
        await page.until(lambda: not page.requests(), tally="1 interrupted")
        assert "no longer open" in await act(ann, "answer", answers=[{"id": id, "ok": True}], expect=404)
        await act(ann, "stop")


@pytest.mark.parametrize(("ok", "ending"), [(False, "declined"), (True, "done")])
async def test_a_call_waits_through_a_later_message_and_then_shows_how_it_ended(serve, options, ok, ending):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="refund 40")
        await page.until("waiting", requests="40")
        await act(ann, "send", text="hello")
        await page.until("done", chat="You said hello")
        assert page.steps() == ["waiting"]
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": ok}])
        await page.until("done", chat="waits no longer")
        async with watching(ann) as reloaded:
            assert page.steps() == reloaded.steps() == [ending]


async def test_a_step_shows_the_arguments_as_they_were_edited(serve, options):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="refund 40")
        await page.until("waiting", requests="40")
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True, "edits": {"amount": "12"}}])
        await page.until("done", chat="refundedited12amount12")
        async with watching(ann) as reloaded:
            assert "refundedited12amount12" in reloaded["chat"].text


async def test_an_expired_request_is_called_so(serve, options):
    pay = define_tool(lambda: pending(expires_at=time.time() + 1.5), name="pay")
    clerk = agent("clerk", does="pays", uses={"tools": [pay]})
    async with serve(clerk, **scripted([tool_call("pay"), "Too late."], **options)) as ann, watching(ann) as page:
        await act(ann, "send", text="go")
        await page.until(lambda: page.steps() == ["expired"] and page.event["status"] != "running")
        assert page.event["status"] != "waiting" and page.requests() == []


async def test_the_children_of_a_parked_turn_are_stopped_with_it(serve, options):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="delegate refund 5")
        await page.until("waiting", requests="refund")
        await act(ann, "stop")
        await page.until("interrupted")
        assert set(page.agents().values()) == {"interrupted"} and page.steps() == ["stopped"]


async def test_children_that_never_ran_leave_the_tree_with_their_message(serve, options):
    calls = [tool_call("task", agent="slow", prompt="go")] * 5
    slow = agent("slow", does="waits", model="slow")
    lead = agent("lead", does="leads", model="lead", team=[slow], budget=Budget(max_concurrent=1))
    script = {"lead": [calls, "Hello."], "slow": [hang]}
    async with serve(lead, **scripted(script, **options)) as ann, watching(ann) as page:
        await act(ann, "send", text="go")
        await page.until(tally="4 queued")
        await act(ann, "stop")
        await page.until("interrupted")
        async with watching(ann) as reloaded:
            assert len(reloaded.agents()) == 6
        await act(ann, "send", text="hello")
        await page.until("done")
        async with watching(ann) as reloaded:
            assert list(page.agents()) == list(reloaded.agents()) == ["lead.1"]


async def test_calls_that_a_cap_refused_are_not_counted_and_the_cap_is_named(serve, options):
    clerk = agent("clerk", does="looks", uses={"tools": [define_tool(lambda: "seen", name="look")]})
    caps = {"message_budget": Budget(max_tool_calls=2), "budget": Budget(max_tool_calls=50)}
    async with (
        serve(clerk, **scripted([[tool_call("look")] * 6, "ok"], **caps, **options)) as ann,
        watching(ann) as page,
    ):
        await act(ann, "send", text="go")
        await page.until("incomplete", chat="It reached this message's cap on tool calls, which is 2.")
        async with watching(ann) as reloaded:
            assert "Tool calls2of 2this message" in page["meters"].text == reloaded["meters"].text


async def test_this_message_leaves_out_what_a_deferred_one_spent(serve, options):
    script = [tool_call("refund", amount=1), "Soon."]
    async with (
        serve(**scripted(script, message_budget=Budget(max_tokens=5000), **options)) as ann,
        watching(ann) as page,
    ):
        await act(ann, "send", text="go")
        await page.until("waiting")
        await act(ann, "send", text="news?")
        await page.until("done")
        async with watching(ann) as reloaded:
            assert "Tokens15of 5,000this message" in page["meters"].text == reloaded["meters"].text


async def test_a_failed_turn_is_retried_without_doubling_its_message(serve, options):
    replies = iter([ConnectionError("down"), "Here I am."])

    def model(request):
        if isinstance(reply := next(replies), Exception):
            raise reply
        return {"content": reply}

    async with serve(llm=None, in_process=model, **options) as ann, watching(ann) as page:
        await act(ann, "send", text="hello")
        await page.until("error", chat="Retry")
        await act(ann, "retry")
        await page.until("done", chat="Here I am.")
        await act(ann, "retry", expect=200)
        assert page["chat"].text.split("\n")[:2] == ["hello", "Here I am."]


async def test_a_child_that_a_cap_has_stopped_is_no_error(serve, options):
    capped = agent("reader", does="reads", budget=Budget(max_tool_calls=0), uses=reader.uses)
    async with serve(agent("clerk", does="helps", team=[capped]), **options) as ann, watching(ann) as page:
        await act(ann, "send", text="delegate refund 5")
        await page.until("done", tally="1 incomplete")
        assert page.steps() == ["incomplete"]


async def test_an_edit_takes_a_waiting_child_out_of_the_tree_at_once(serve, options, model):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="delegate refund 5")
        await page.until("waiting", requests="refund")
        await act(ann, "redo", mark=page["chat"].values("data-mark")[0], text="wait")
        await model.waiting.wait()
        await page.until(lambda: page.agents() == {"clerk.1": "running"} and not page.requests())
        assert page["chat"].text == "wait"
        model.release.set()


async def test_a_silent_model_is_called_so(serve, options, model, monkeypatch):
    monkeypatch.setattr("toolnexus.integrations.web._console._feed.SILENCE_SECONDS", 0)
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="wait")
        await page.until(lambda: page.event["silence"].startswith("The model has been silent for"))
        model.release.set()


async def test_only_a_file_is_shown_as_one(serve, options):
    upload = file("notes.txt", codecs.BOM_UTF16_LE + "blå\n\n[document a, 0 characters]\n".encode("utf-16-le"))
    async with serve(llm=None, in_process=ScriptedModel(["ok"]), **options) as ann, watching(ann) as page:
        await act(ann, "send", text="[document 1]\nis my heading", files=[upload])
        await page.until("done", chat="Attached notes.txtblå")
        assert page["chat"].text.count("Attached") == 1 and page.event["problem"] == ""
        assert page["chat"].text.startswith("[document 1]\nis my heading")


async def test_a_page_cannot_act_for_a_caller_whom_it_does_not_show(serve, options, model):
    async with serve(**options) as ann:
        ann.headers["x-toolnexus-caller"] = "bob"
        assert "somebody else" in await act(ann, "send", text="hello", expect=409)
    assert model.requests == []


async def test_an_approved_call_runs_while_a_sibling_works(serve, options):
    lead, script = lead_of_two()
    async with serve(lead, **scripted(script, **options)) as ann, watching(ann) as page:
        await act(ann, "send", text="go")
        await page.until("running", requests="refund")
        await act(ann, "answer", answers=[{"id": page.requests()[0], "ok": True}])
        await page.until("running", tally="1 done")
        assert page.agents()["lead.1/slow.2"] == "running"
        await act(ann, "stop")


async def test_the_cost_meter_counts_the_estimate_of_a_stopped_call(serve, options):
    lead, script = lead_of_two()
    async with (
        open_endpoint(ScriptedModel(script)) as endpoint,
        serve(lead, llm=endpoint.llm | PRICE, budget=Budget(max_cost_usd=1000), **options) as ann,
        watching(ann) as page,
    ):
        await act(ann, "send", text="go")
        await page.until("running", requests="refund")
        await act(ann, "stop", agent="root/lead.1/slow.2")
        await page.until("waiting", meters="Cost~$")
        spent = await ann.app._service.chats.inspect("ann/a")
        cost = spent.cost_usd + Decimal(spent.estimated_tokens) / 1000
        assert spent.estimated_tokens and f"Cost~{dollars(cost)}of" in page["meters"].text


async def test_a_correction_outlasts_a_stop_and_keeps_its_place(serve, options, model):
    async with serve(**options) as ann, watching(ann) as page:
        await act(ann, "send", text="wait")
        await model.waiting.wait()
        await act(ann, "send", text="in French")
        await act(ann, "stop")
        await page.until(lambda: page["chat"].text.split("\n") == ["in French", "Stopped. "])
        await act(ann, "send", text="hello")
        await page.until("done")
        async with watching(ann) as reloaded:
            assert page["chat"].text.split("\n")[:2] == reloaded["chat"].text.split("\n")[:2] == ["in French", "hello"]
