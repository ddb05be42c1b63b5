import json
import time
from unittest import mock

import pytest
import trio
from support.cast import echo, hang, living_tasks, member, nap, results, runtime, slow, task, till, yes

from toolnexus import define_tool, pending
from toolnexus._turn import _approval
from toolnexus.agents import Budget, Completion, Verdict, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call


def start(name, prompt="go"):
    return tool_call("start_task", agent=name, prompt=prompt)


WAIT = tool_call("wait_tasks")


def lead(*team, **fields):
    return member("lead", nap, team=list(team), background=True, **fields)


def calls_of(model, name):
    return [request for request in model.requests if request["model"] == name]


async def test_no_result_is_lost(autojump_clock):
    """One is collected, one comes as mail, and one comes after an answer that was given too soon."""
    script = {
        "lead": [
            [start("a"), start("b"), start("c")],
            tool_call("wait_tasks", until="any"),
            tool_call("nap", seconds=5),
            "too soon",
            "final",
        ],
        "a": [slow(1, "<A>")],
        "b": [slow(3, "<B>")],
        "c": [slow(60, "<C>")],
    }
    model = ScriptedModel(script)
    result = await lead(member("a"), member("b"), member("c")).run("go", in_process=model)
    assert (result.status, result.text) == ("done", "final")
    assert [json.loads(each)["id"] for each in results(result.messages)[:3]] == ["a.1", "b.2", "c.3"]
    for text, role in ("A", "tool"), ("B", "user"), ("C", "user"):
        [found] = [each for each in result.messages if each["role"] != "assistant" and f"{text}" in _marks(each)]
        assert found["role"] == role and (role == "tool" or "untrusted" in found["content"].lower())


def _marks(message):
    return [mark for mark in "ABC" if f"<{mark}>" in message["content"] or f"&lt;{mark}&gt;" in message["content"]]


@pytest.mark.parametrize("how", ["stop_task", "interrupt", "cancel", "budget"])
async def test_a_stop_reaches_all_descendants(autojump_clock, how):
    unwound = []

    async def work(request):
        try:
            await trio.sleep_forever()
        finally:
            unwound.append(trio.current_time())

    middle = member("middle", team=[member("leaf")], background=True)
    stop = [tool_call("nap", seconds=1), tool_call("stop_task", id="middle.1"), slow(1, "stopped")]
    script = {
        "lead": [start("middle"), *(stop if how == "stop_task" else [WAIT])],
        "middle": [{"content": "so far", "tool_calls": [start("leaf"), task("leaf")]}],
        "leaf": [work],
    }
    top = lead(middle, budget=Budget(max_wall_ms=1000) if how == "budget" else None)
    async with runtime(top, script) as rt:
        before = living_tasks()
        if how == "cancel":
            with trio.move_on_after(1):
                await rt.run(top, "go")
            assert living_tasks() == before
        else:
            handle = rt.spawn(rt.root, top)
            ticket = rt.wake(handle, "go")
            if how == "interrupt":
                await trio.sleep(1)
                rt.interrupt(handle)
            result = await rt.wait(ticket)
            assert result.status == {"stop_task": "done", "interrupt": "interrupted", "budget": "incomplete"}[how]
            assert "middle.1" in str(handle.messages[3:]) and "so far" in str(handle.messages)
        assert unwound == [1, 1]
        assert all(view.state == "closed" for view in rt.list() if view.agent in ("middle", "leaf"))


async def test_a_finished_child_holds_no_slot(autojump_clock):
    script = {"lead": [[start("a")] * 6, WAIT, "done"], "a": [slow(1, "ok")]}
    result = await lead(member("a"), budget=Budget(max_concurrent=2)).run("go", in_process=ScriptedModel(script))
    assert [each["status"] for each in json.loads(results(result.messages)[-1])] == ["done"] * 6
    assert trio.current_time() == 3


async def test_a_lead_that_waits_does_not_poll(autojump_clock):
    model = ScriptedModel({"lead": [start("a"), WAIT, "done"], "a": [slow(86_400, "ok")]})
    assert (await lead(member("a")).run("go", in_process=model)).text == "done"
    assert len(calls_of(model, "lead")) == 3


@pytest.mark.parametrize("waits", [[WAIT], ["too soon", "too soon"]], ids=["wait_tasks", "an early answer"])
async def test_a_childs_approval_reaches_the_host_while_the_others_work(autojump_clock, waits):
    pay, paid = till(approval=True)
    script = {
        "lead": [[start("payer"), start("reader")], *waits, "done"],
        "payer": [tool_call("pay", amount=5), echo],
        "reader": [slow(100, "read")],
    }
    top = lead(member("payer", pay), member("reader"))
    async with runtime(top, script) as rt:
        ticket = rt.wake(rt.spawn(rt.root, top), "go")
        await trio.sleep(1)
        rt.answer(yes(*rt.pending()))
        await trio.sleep(1)
        assert paid == [5]
        assert (await rt.wait(ticket)).status == "done"


async def test_a_conversation_takes_a_childs_answer_while_its_turn_runs(autojump_clock):
    pay, paid = till(approval=True)
    script = {
        "lead": [[start("payer"), start("reader")], WAIT, "done"],
        "payer": [tool_call("pay", amount=5), echo],
        "reader": [slow(100, "read")],
    }
    top = lead(member("payer", pay), member("reader"))
    async with open_conversations(top, in_process=ScriptedModel(script)) as chats, trio.open_nursery() as nursery:
        nursery.start_soon(chats.send, "k", "go")
        await trio.sleep(1)
        [waiting] = await chats.pending()
        with trio.move_on_after(1):
            await chats.resume("k", yes(waiting.request))
        assert paid == [5]
    assert trio.current_time() == 100


@pytest.mark.parametrize(
    "waits", [WAIT, tool_call("wait_tasks", timeout_ms=600_000, until=None), "too soon"], ids=range(3)
)
@pytest.mark.parametrize("stored", [False, True], ids=["memory", "store"])
async def test_the_turn_parks_when_nothing_else_can_go_on(tmp_path, waits, stored):
    pay, paid = till(approval=True)
    model = ScriptedModel({"lead": [start("payer"), waits, echo], "payer": [tool_call("pay", amount=5), echo]})
    top, options = lead(member("payer", pay)), {"store": SqliteStore(tmp_path / "db"), "run_id": "r"} if stored else {}
    result = await top.run("go", in_process=model, **options)
    assert result.status == "pending" and result.pending.path[-1] == "payer.1"
    result = await result.runtime.resume(yes(result.pending))
    assert result.status == "done" and "paid 5" in result.text and paid == [5]


async def test_after_a_cut_the_same_children_carry_on(tmp_path):
    stuck = trio.Event()

    async def get_stuck(request):
        stuck.set()
        await trio.sleep_forever()

    top, options = lead(member("a"), member("b")), {"store": SqliteStore(tmp_path / "db"), "run_id": "r"}
    steps = [[start("a"), start("b")], WAIT, echo]
    async with trio.open_nursery() as nursery:
        first = ScriptedModel({"lead": steps, "a": ["from a"], "b": [tool_call("x"), tool_call("x"), get_stuck]})
        nursery.start_soon(lambda: top.run("go", in_process=first, **options))
        await stuck.wait()
        nursery.cancel_scope.cancel()
    second = ScriptedModel({"lead": steps, "a": ["from a"], "b": [None, None, "from b"]})
    result = await top.run("go", in_process=second, **options)
    heard = " ".join(message["content"] for message in result.messages if message["role"] != "assistant")
    assert (result.status, heard.count("from a"), heard.count("from b")) == ("done", 1, 1)
    assert len(calls_of(second, "b")) == 1 and "b.3" not in heard


async def test_a_message_steers_a_running_child_and_wakes_a_finished_one(autojump_clock):
    message = tool_call("message_task", id="a.1", text="look at the tests")
    script = {
        "lead": [start("a"), slow(1, message), WAIT, tool_call("message_task", id="a.1", text="more"), WAIT, "done"],
        "a": [tool_call("nap", seconds=5), echo, lambda request: f"{len(request['messages'])} messages"],
    }
    result = await lead(member("a", nap)).run("go", in_process=ScriptedModel(script))
    steered, woken = (json.loads(results(result.messages)[at])[0]["text"] for at in (2, 4))
    assert "look at the tests" in steered and woken == "6 messages"


async def test_a_timeout_gives_what_is_ready_and_the_state_of_the_rest(autojump_clock):
    steps = [[start("a"), start("b"), start("b")], tool_call("wait_tasks", timeout_ms=2000, ids=None), hang]
    model = ScriptedModel({"lead": steps, "a": [slow(9, "ok")], "b": [hang]})
    with trio.move_on_after(3):
        await lead(member("a"), member("b"), budget=Budget(max_concurrent=2)).run("go", in_process=model)
    states = json.loads(calls_of(model, "lead")[-1]["messages"][-1]["content"])
    assert [each["status"] for each in states] == ["running", "running", "queued"]


@pytest.mark.parametrize("id", ["nobody.9", "leaf.1", "middle.1/leaf.1", "root/lead.1"])
async def test_an_agent_reaches_only_its_own_children(autojump_clock, id):
    tries = [
        tool_call("stop_task", id=id),
        tool_call("message_task", id=id, text="x"),
        tool_call("wait_tasks", ids=[id]),
    ]
    script = {"lead": [start("middle"), slow(1, tries), WAIT, "done"], "middle": [start("leaf"), WAIT, "ok"]}
    middle = member("middle", team=[member("leaf")], background=True)
    result = await lead(middle).run("go", in_process=ScriptedModel(script | {"leaf": [slow(5, "ok")]}))
    refused = [each["content"] for each in result.messages if each.get("is_error")]
    assert len(refused) == 3 and all(each.endswith("yours are: middle.1") for each in refused)
    assert trio.current_time() == 5


async def test_a_message_to_a_full_inbox_says_so(autojump_clock):
    messages = [tool_call("message_task", id="a.1", text=text) for text in "xy"]
    script = {"lead": [start("a"), slow(1, messages), WAIT, "done"], "a": [slow(5, "one"), "two"]}
    result = await lead(member("a")).run("go", in_process=ScriptedModel(script), inbox_cap=1)
    assert "inbox of a.1 is full" in results(result.messages)[2]


async def test_guardrails_hooks_and_events_see_the_four_tools_and_the_children():
    seen = []
    top = lead(
        member("a"),
        guardrails=[lambda event: "not that" if event["args"].get("prompt") == "forbidden" else None],
        hooks={"after_tool": lambda event: seen.append(event["name"])},
    )
    model = ScriptedModel({"lead": [[start("a"), start("a", "forbidden")], WAIT, "done"], "a": ["ok"]})
    async with top.stream("go", in_process=model) as events:
        all_events = [event async for event in events]
    [child] = [event for event in all_events if event.type == "spawned" and event.agent == "a"]
    assert child.call_id == next(event.call_id for event in all_events if event.type == "tool_call")
    assert seen == ["start_task", "wait_tasks"] and "not that" in results(events.result.messages)[1]


async def test_a_message_that_comes_while_the_childs_gate_judges_is_read(autojump_clock):
    async def verify(attempt):
        await trio.sleep(5)
        return Verdict(True)

    steps = [start("a"), slow(1, tool_call("message_task", id="a.1", text="in French")), WAIT, echo]
    model = ScriptedModel({"lead": steps, "a": ["in English", echo]})
    assert "in French" in (await lead(member("a", completion=Completion(verify))).run("go", in_process=model)).text


async def test_a_long_result_is_cut_as_a_tools_would_be():
    model = ScriptedModel({"lead": [start("a"), WAIT, echo], "a": ["x" * 100_000]})
    result = await lead(member("a")).run("go", in_process=model, max_tool_output_chars=1000)
    assert "output cut: 99000 more" in result.text and len(result.text) < 1500


async def test_a_child_that_was_stopped_in_the_queue_still_gets_its_prompt(autojump_clock):
    again = [tool_call("stop_task", id="a.2"), tool_call("message_task", id="a.2", text="go on")]
    steps = [[start("b"), start("a", "read it")], again, tool_call("wait_tasks", ids=["a.2"]), echo, "done"]
    model = ScriptedModel({"lead": steps, "a": [echo], "b": [slow(5, "ok")]})
    await lead(member("a"), member("b"), budget=Budget(max_concurrent=1)).run("go", in_process=model)
    assert calls_of(model, "a")[0]["messages"][-1]["content"] == "read it\n\ngo on"


async def test_a_restored_request_expires_once_the_close_of_a_task_has_set_its_turn_going(tmp_path):
    @define_tool
    def ask():
        return pending(expires_at=time.time() + 1000)

    boss = member("lead", ask, team=[member("a")], background=True)
    script = {"lead": [start("a"), WAIT, tool_call("ask"), echo], "a": ["<A>"]}
    options = {"store": SqliteStore(tmp_path / "db"), "run_id": "r"}
    async with runtime(boss, script, **options) as rt:
        assert (await rt.wait(rt.wake(rt.spawn(rt.root, "lead"), "go"))).status == "pending"
    with mock.patch.object(_approval, "wall_clock", return_value=time.time() + 2000):
        async with runtime(boss, script, **options) as rt, rt.events(rt.get("root/lead.1")) as events:
            await rt.close(rt.get("root/lead.1/a.1"))
            with trio.fail_after(10):
                async for event in events:
                    if event.type == "done" and event.result.status == "done":
                        break
    assert "expired" in event.result.text
