"""What was approved is what runs, once."""

import contextvars
import time

import pytest
import trio
from support.cast import echo, living_tasks, member, nap, results, runtime, task, till, yes

from toolnexus import Answer, ConfigError, ToolContext, UnknownRequest, define_tool, pending
from toolnexus.agents import HandleStateError
from toolnexus.stores import SqliteStore, StoreError
from toolnexus.testing import ScriptedModel, tool_call

PAY = [lambda request: tool_call("pay", amount=int(echo(request))), echo]


async def test_two_parked_approvals_answered_in_reverse_each_run_their_own_call_once():
    pay, paid = till(approval=True)
    boss = member("boss", team=[member("middle", member("w", pay).as_tool())])
    middle = [lambda request: tool_call("w", prompt=echo(request)), echo]
    model = ScriptedModel({"boss": [[task("middle", "1"), task("middle", "2")], "ok"], "middle": middle, "w": PAY})
    before = living_tasks()
    result = await boss.run("go", in_process=model)
    first, second = result.requests
    assert (result.status, result.is_error, result.pending, living_tasks()) == ("pending", False, first, before)
    assert (first.tool, first.args, second.path) == ("pay", {"amount": 1}, ["root", "boss.1", "middle.2", "w.1"])

    second.args["amount"] = 999
    result = await result.runtime.resume(yes(second))
    assert (result.requests, paid) == ([first], [2])
    with pytest.raises(UnknownRequest):
        await result.runtime.resume(yes(second))
    result = await result.runtime.resume(yes(first))
    assert (result.text, paid, len(model.requests)) == ("ok", [2, 1], 10)
    assert results(model.requests[-1]["messages"]) == ["paid 1", "paid 2"]


async def test_concurrent_resumes_take_turns_and_on_close_waits_for_the_real_end():
    pay, paid = till(approval=True)
    closed, statuses = [], []
    a = member("a", pay, on_close=lambda handle, reason: closed.append(reason))
    result = await a.run("go", in_process=ScriptedModel([[tool_call("pay", amount=n) for n in (1, 2)], "ok"]))

    async def resume(request):
        statuses.append((await result.runtime.resume(yes(request))).status)

    assert closed == []
    async with trio.open_nursery() as nursery:
        for request in result.requests:
            nursery.start_soon(resume, request)
    assert (statuses, sorted(paid), closed) == (["pending", "done"], [1, 2], ["closed"])


async def test_the_nearest_wait_for_answers_and_one_that_raises_has_declined():
    pay, paid = till(approval=True)
    team = [member("own", pay, wait_for=lambda request: 1 / 0), member("w", pay)]
    model = ScriptedModel({"boss": [[task("own", "1"), task("w", "2")], "ok"], "own": PAY, "w": PAY})
    await member("boss", team=team, wait_for=yes).run("go", in_process=model, wait_for=lambda r: Answer(r.id, False))
    assert results(model.requests[-1]["messages"]) == ["declined: ZeroDivisionError: division by zero", "paid 2"]
    assert paid == [2]


async def test_one_yes_covers_every_gate_and_the_tools_own_request_is_a_second():
    hooked = []

    @define_tool(approval=True)
    async def login(ctx: ToolContext):
        return ctx.answer.data if ctx.answer else pending(kind="input", prompt="Code?")

    def hook(event):
        hooked.append(event)
        return {"result": pending(prompt="Sure?")}

    a = member("a", login, hooks={"before_tool": hook}, guardrails=[lambda event: pending(prompt="Really?")])
    gate = await a.run("go", in_process=ScriptedModel([tool_call("login"), echo]))
    own = await gate.runtime.resume(yes(gate.pending))
    done = await own.runtime.resume(Answer(own.pending.id, True, data="1234"))
    assert (gate.pending.prompt, own.pending.prompt, done.text, len(hooked)) == ("Sure?", "Code?", "1234", 1)


async def test_guardrails_judge_again_after_a_yes_and_a_denial_holds():
    pay, paid = till()
    rulings = iter([pending(), "frozen"])
    result = await member("a", pay).run(
        "1", in_process=ScriptedModel(PAY), guardrails=[lambda event: next(rulings)], wait_for=yes
    )
    assert (result.text, paid) == ("denied: frozen", [])


async def test_a_tool_that_asks_again_gets_an_error():
    nag = define_tool(lambda: pending(), name="nag")
    result = await member("a", nag).run("go", in_process=ScriptedModel([tool_call("nag"), echo]), wait_for=yes)
    assert "asked again" in result.text


async def test_a_no_and_a_late_answer_are_error_results():
    ask = define_tool(lambda at, ctx: "ran" if ctx.answer else pending(expires_at=at), name="ask")
    model = ScriptedModel([[tool_call("ask", at=time.time() + 999), tool_call("ask", at=time.time() - 1)], "ok"])
    result = await member("a", ask).run("go", in_process=model)
    await result.runtime.resume(Answer(result.requests[0].id, False, reason="not today"), yes(result.requests[1]))
    assert results(model.requests[-1]["messages"]) == [
        "declined: not today",
        "declined: the request expired before it was answered",
    ]
    with pytest.raises(ConfigError, match="True or False"):
        Answer("id", "no")


async def test_an_answer_while_siblings_run_is_kept(autojump_clock):
    pay, paid = till(approval=True)
    async with runtime(member("a", pay, nap), [[tool_call("pay", amount=1), tool_call("nap", seconds=5)], "ok"]) as rt:
        ticket = rt.wake(h := rt.spawn(rt.root, "a"), "go")
        await trio.sleep(1)
        assert rt.answer(yes(rt.pending()[0])) is h
        assert ((await rt.wait(ticket)).text, paid) == ("ok", [1])


async def test_a_wake_queued_behind_a_parked_turn_runs_after_it_and_each_keeps_its_context():
    user = contextvars.ContextVar("user")
    a = member("a", define_tool(lambda: user.get(), name="who", approval=True))
    async with runtime(a, [tool_call("who"), echo, lambda request: user.get()]) as rt:
        h, tickets = rt.spawn(rt.root, "a"), []
        for name in "first", "second":
            user.set(name)
            tickets.append(rt.wake(h, "go"))
        user.set("answerer")
        request = (await rt.wait(tickets[0])).pending
        with pytest.raises(HandleStateError, match="suspended"):
            rt.wake(h, "no")
        assert [(await rt.resume(yes(request))).text, (await rt.wait(tickets[1])).text] == ["first", "second"]


async def test_interrupting_a_parked_chain_withdraws_its_requests_and_closes_its_children():
    pay, paid = till(approval=True)
    closed = []
    boss = member("boss", team=[member("w", pay, on_close=lambda handle, reason: closed.append(reason))])
    async with runtime(boss, {"boss": [task("w", "1"), "fresh"], "w": PAY}) as rt:
        request = (await rt.wait(rt.wake(h := rt.spawn(rt.root, "boss"), "go"))).pending
        rt.interrupt(h)
        assert (h.state, h.children[0].state, rt.pending()) == ("idle", "closed", [])
        with pytest.raises(UnknownRequest):
            rt.answer(yes(request))
        assert (await rt.wait(rt.wake(h, "again"))).text == "fresh"
    assert (paid, closed) == ([], ["interrupted"])


async def test_closing_a_parked_child_lets_its_caller_carry_on():
    boss = member("boss", team=[member("w", till(approval=True)[0])])
    async with runtime(boss, {"boss": [task("w", "1"), echo], "w": PAY}) as rt:
        await rt.wait(rt.wake(h := rt.spawn(rt.root, "boss"), "go"))
        await rt.close(h.children[0])
        assert (await rt.wait(h)).text == "[closed]"


@pytest.mark.parametrize("idempotent", [True, False])
async def test_only_a_tool_that_may_be_entered_again_parks_on_its_children(idempotent):
    pay, paid = till(approval=True)
    worker, seen = member("w", pay).as_tool(), []

    @define_tool(idempotent=idempotent)
    async def both(ctx: ToolContext) -> str:
        for prompt in "12":
            seen.append((await worker.execute({"prompt": prompt}, ctx)).output[:8])
        return "finished"

    model = ScriptedModel({"boss": [tool_call("both"), echo], "w": PAY})
    result = await member("boss", both).run("go", in_process=model)
    while result.pending:
        result = await result.runtime.resume(yes(result.pending))
    expected = ([1, 2], ["paid 1", "paid 1", "paid 2"]) if idempotent else ([], ["declined"] * 2)
    assert (result.text, len(model.requests), (paid, seen)) == ("finished", 6, expected)


async def test_an_agents_tool_called_with_no_turn_gives_an_error_for_a_request_that_nobody_can_answer():
    pay, paid = till(approval=True)
    closed = []
    worker = member("w", pay, on_close=lambda handle, reason: closed.append(reason))
    result = await worker.as_tool(in_process=ScriptedModel(PAY)).execute({"prompt": "1"})
    assert (result.is_error, "nobody" in result.output, paid, closed) == (True, True, [], ["closed"])


async def test_a_spawned_chain_lies_dormant_after_the_block_and_resumes():
    pay, paid = till(approval=True)
    async with runtime(member("a", pay), PAY) as rt:
        parent, other = rt.spawn(rt.root, "a"), rt.spawn(rt.root, "a")
        result = await rt.wait(rt.wake(h := rt.spawn(parent, "a"), "4"))
    assert (h.state, other.state) == ("suspended", "closed")
    assert ((await rt.resume(yes(result.pending))).text, paid) == ("paid 4", [4])
    assert (h.state, parent.state) == ("closed", "closed")


@pytest.mark.parametrize("inline", [False, True])
async def test_a_request_that_opens_after_its_turn_was_interrupted_reaches_nobody(inline):
    seen = []

    async def wait_for(request):
        seen.append(request)

    def interrupting(request):
        rt.interrupt(h)
        return [tool_call("pay", amount=1)] * 2

    a = member("a", till(approval=True)[0], wait_for=wait_for if inline else None)
    async with runtime(a, [interrupting]) as rt:
        rt.wake(h := rt.spawn(rt.root, "a"), "go")
        while h.last_result is None:
            seen += rt.pending()
            await trio.lowlevel.checkpoint()
    assert (seen, h.last_result.status) == ([], "interrupted")


async def test_a_childs_answer_that_was_filed_just_before_a_restart_is_carried_out(tmp_path):
    pay, paid = till(approval=True)
    top, stored = member("top", team=[member("clerk", pay)]), {"store": SqliteStore(tmp_path / "db"), "run_id": "r"}
    script = {"top": [task("clerk"), "done"], "clerk": [[tool_call("pay", amount=n) for n in (1, 2)], "paid"]}
    async with runtime(top, script, **stored) as rt:
        requests = (await rt.wait(rt.wake(rt.spawn(rt.root, top), "go"))).requests
    for request, status in zip(requests, ["pending", "done"], strict=True):
        async with runtime(top, script, **stored) as rt:
            rt.answer(yes(request))
        async with runtime(top, script, **stored) as rt:
            rt.recover()
            assert (await rt.wait(rt.root.children[0])).status == status
    assert paid == [1, 2]


async def test_an_answer_can_replace_the_arguments_and_the_gates_judge_them():
    seen = []

    @define_tool(approval=True)
    def pay(amount: int, ctx, currency: str = "EUR") -> str:
        seen.append((amount, currency, ctx.approval.reason))
        return "paid"

    a = member("a", pay, guardrails=[lambda event: "too much" if event["args"]["amount"] > 100 else None])
    outputs = []
    for args in {"amount": 7}, {"amount": 500}:
        result = await a.run("go", in_process=ScriptedModel([tool_call("pay", amount=5), echo]))
        assert result.pending.args == {"amount": 5, "currency": "EUR"}
        outputs.append((await result.runtime.resume(Answer(result.pending.id, True, reason="ok", args=args))).text)
    assert seen == [(7, "EUR", "ok")]
    assert "7" in outputs[0] and "denied: too much" in outputs[1]


async def test_an_answer_enters_only_the_calls_on_the_way_to_its_request():
    pay, paid = till(approval=True)
    top, entered = member("top", team=[member("clerk", pay)]), []
    script = {"top": [[task("clerk")] * 20, "done"], "clerk": [tool_call("pay", amount=1), "paid"]}
    async with runtime(top, script, on_metric=lambda metric: entered.append(metric["handle_id"])) as rt:
        requests = (await rt.wait(rt.wake(rt.spawn(rt.root, top), "go"))).requests
        entered.clear()
        assert len((await rt.resume(yes(requests[6]))).requests) == 19
        assert (set(entered), paid) == ({"root/top.1", "root/top.1/clerk.7"}, [1])


async def test_an_expired_request_lets_its_handle_go_on():
    @define_tool
    def ask():
        return pending(expires_at=time.time() + 0.05)

    a = member("a", ask)
    async with runtime(a, [tool_call("ask"), echo, "next"]) as rt:
        handle = rt.spawn(rt.root, a)
        async with rt.events(handle) as events:
            rt.wake(handle, "go")
            async for event in events:
                if event.type == "done" and event.result.status == "done":
                    break
        assert "expired" in event.result.text and not rt.pending()
        assert (await rt.wait(rt.wake(handle, "more"))).text == "next"


async def test_a_request_whose_tool_is_gone_can_be_declined_and_not_approved(tmp_path):
    model = ScriptedModel([tool_call("pay", amount=5), echo])
    options = {"in_process": model, "store": SqliteStore(tmp_path / "db"), "run_id": "r"}
    request = (await member("a", till(approval=True)[0]).run("go", **options)).pending
    with pytest.raises(StoreError, match="no longer has"):
        await member("a").resume(yes(request), **options)
    assert (await member("a").resume(Answer(request.id, False), **options)).text.startswith("declined")


async def test_the_hanging_on_close_callbacks_of_parked_children_wait_side_by_side(autojump_clock):
    async def on_close(handle, reason):
        await trio.sleep_forever()

    top = member("top", team=[member("clerk", till(approval=True)[0], on_close=on_close)])
    async with runtime(top, {"top": [[task("clerk")] * 200], "clerk": [tool_call("pay", amount=1)]}) as rt:
        handle = rt.spawn(rt.root, top)
        await rt.wait(rt.wake(handle, "go"))
        await rt.close(handle)
        assert trio.current_time() == 5
