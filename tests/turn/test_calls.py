import itertools
import threading

import pytest
import trio
from support.cast import echo, member, nap, results, runtime, task, till

from toolnexus import ToolResult, define_tool
from toolnexus.testing import ScriptedModel, tool_call


async def test_calls_run_at_once_and_results_keep_call_order(autojump_clock):
    boom = define_tool(lambda: 1 / 0, name="boom")
    model = ScriptedModel([[tool_call("nap", seconds=3), tool_call("nap", seconds=2), tool_call("nope")], "ok"])
    await member("a", nap, boom).run("go", in_process=model)
    assert trio.current_time() == 3
    assert results(model.requests[1]["messages"]) == [
        "slept 3",
        "slept 2",
        "unknown tool 'nope': use one of: nap, boom",
    ]


async def test_a_thousand_calls_start_in_order_and_overlap_while_other_tasks_get_their_turns(autojump_clock, nursery):
    started, counts = [], []

    @define_tool
    async def work(n: int):
        started.append(n)
        await trio.sleep(1)

    async def bystander():
        while len(started) < 1000:
            counts.append(len(started))
            await trio.lowlevel.checkpoint()

    nursery.start_soon(bystander)
    model = ScriptedModel([[tool_call("work", n=n) for n in range(1000)], "ok"])
    assert (await member("a", work).run("go", in_process=model)).text == "ok"
    assert started == list(range(1000)) and trio.current_time() == 1
    assert max(after - before for before, after in itertools.pairwise([*counts, 1000])) <= 32


async def test_an_interrupt_while_a_thousand_calls_start_leaves_the_rest_not_run():
    @define_tool
    async def work(n: int):
        if n == 100:
            rt.interrupt(handle)
        return "done"

    worker = member("a", work)
    async with runtime(worker, [[tool_call("work", n=n) for n in range(1000)]]) as rt:
        handle = rt.spawn(rt.root, "a")
        assert (await rt.wait(rt.wake(handle, "go"))).status == "interrupted"
        assert results(handle.messages) == ["done"] * 101 + ["not run: the turn was stopped (interrupted)"] * 899


async def test_an_exception_is_logged_and_cancels_no_sibling(autojump_clock, caplog):
    @define_tool
    async def boom():
        raise ValueError("bad")

    model = ScriptedModel([[tool_call("boom"), tool_call("nap", seconds=1)], "ok"])
    await member("a", nap, boom).run("go", in_process=model)
    assert results(model.requests[1]["messages"]) == ["ValueError: bad", "slept 1"]
    assert "tool boom raised" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ('{"amount": ', "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ("{}", "amount"),
        ('{"amount": "many"}', "amount"),
        ('{"amount": ' + "[" * 100 + "]" * 100 + "}", "more than 100 levels"),
        ("[" * 100_000, "more than 100 levels"),
    ],
    ids=range(6),
)
async def test_bad_arguments_say_what_to_fix_and_the_tool_does_not_run(arguments, told):
    pay, paid = till()
    result = await member("a", pay).run("go", in_process=ScriptedModel([{"name": "pay", "arguments": arguments}, echo]))
    assert told in result.text and not paid


async def test_long_output_is_cut_with_a_note_and_odd_text_is_made_sendable():
    model = ScriptedModel([tool_call("talk"), echo])
    talk = define_tool(lambda: "\udcff" + "x" * 29, name="talk")
    result = await member("a", talk).run("go", in_process=model, max_tool_output_chars=10)
    assert result.text == "\\udcffxxxxxxxxx\n[output cut: 20 more characters, over max_tool_output_chars]"


async def test_missing_and_reused_ids_are_replaced_and_call_ids_are_unique():
    call = {"id": "c1", "name": "who", "arguments": {}}
    model = ScriptedModel([[call, call, tool_call("who")], call, "ok"])
    await member("a", define_tool(lambda ctx: ctx.call_id, name="who")).run("go", in_process=model)
    answers = [message for message in model.requests[-1]["messages"] if message["role"] == "tool"]
    assert answers[0]["tool_call_id"] == "c1"
    assert len({m["tool_call_id"] for m in answers}) == len({m["content"] for m in answers}) == 4


async def test_a_sync_tool_runs_in_a_thread_outside_the_hosts_limiter():
    limiter = trio.to_thread.current_default_thread_limiter()
    where = define_tool(lambda: f"{threading.get_ident()} {limiter.borrowed_tokens}", name="where")
    thread, borrowed = (
        await member("a", where).run("", in_process=ScriptedModel([tool_call("where"), echo]))
    ).text.split()
    assert int(thread) != threading.get_ident() and borrowed == "0"


async def test_hooks_see_and_change_each_stage():
    pay, paid = till()
    seen = []

    class Hooks:
        def before_llm(self, event):
            if event["turn"] == 1:
                return {"messages": [{"role": "user", "content": "rewritten"}], "model": "other"}
            event["messages"].clear()  # only what a hook returns counts

        async def after_llm(self, event):
            seen.append((event["agent"], event["handle_id"], event["model"], event["response"]["content"]))

        def before_tool(self, event):
            return {"args": {"amount": 5}} if event["args"]["amount"] == 1 else {"result": ToolResult("skipped")}

        def after_tool(self, event):
            return {"result": ToolResult(event["result"].output.upper())}

    model = ScriptedModel([[tool_call("pay", amount=1), tool_call("pay", amount=2)], "ok"])
    await member("a", pay).run("go", in_process=model, hooks=Hooks())
    messages = model.requests[1]["messages"]
    assert (messages[0]["content"], results(messages), paid) == ("rewritten", ["PAID 5", "skipped"], [5])
    assert seen == [("a", "root/a.1", "other", None), ("a", "root/a.1", "a", "ok")]


async def test_a_tool_that_before_llm_withheld_does_not_run():
    pay, paid = till()
    model = ScriptedModel([tool_call("pay", amount=1), echo])
    result = await member("a", pay).run("go", in_process=model, hooks={"before_llm": lambda event: {"tools": []}})
    assert (result.text, paid, model.requests[0]["tools"]) == ("unknown tool 'pay': you have no tools", [], [])


@pytest.mark.parametrize("hook", ["before_llm", "after_llm", "before_tool", "after_tool"])
async def test_a_hook_that_raises_ends_the_turn_with_its_error(hook):
    model = ScriptedModel([[tool_call("nap", seconds=0)] * 2, "ok"])
    result = await member("a", nap).run("go", in_process=model, hooks={hook: lambda event: 1 / 0})
    assert result.status == "error" and isinstance(result.error, ZeroDivisionError)


async def test_an_agents_hooks_and_on_metric_replace_the_runtimes_each_on_its_own():
    hooked, measured = [], []
    worker = member("w", hooks={"after_llm": lambda event: hooked.append("own")})
    await member("boss", team=[worker], on_metric=lambda metric: 1 / 0).run(
        "go",
        in_process=ScriptedModel({"boss": [task("w"), "ok"], "w": ["hi"]}),
        hooks={"after_llm": lambda event: hooked.append(event["agent"])},
        on_metric=lambda metric: measured.append((metric["agent"], metric["event"])),
    )
    assert (hooked, measured) == (["boss", "own", "boss"], [("w", "llm"), ("w", "run")])


async def test_metrics_have_their_fields(autojump_clock):
    metrics = []
    model = ScriptedModel([tool_call("nap", seconds=2), "ok"])
    await member("a", nap).run("go", in_process=model, on_metric=metrics.append)
    llm, tool, _, run = metrics
    assert {"model": "a", "status": "ok", "ms": 0, "prompt_tokens": 10, "completion_tokens": 5}.items() <= llm.items()
    assert {"tool": "nap", "is_error": False, "pending": False, "ms": 2000}.items() <= tool.items()
    assert {"turns": 2, "tool_calls": 1, "total_tokens": 30, "ms": 2000, "error": None}.items() <= run.items()


@pytest.mark.parametrize(
    ("guardrail", "told"),
    [
        (lambda event: None, "paid 7"),
        (lambda event: "allow", "paid 7"),
        (lambda event: "too much", "denied: too much"),
        (lambda event: "", "denied: "),
        (lambda event: True, "denied: a guardrail returned bool"),
        (lambda event: 1 / 0, "denied: a guardrail failed"),
        (lambda event: event["args"].update(amount=99), "paid 7"),
    ],
)
async def test_only_none_and_allow_get_past_a_guardrail(guardrail, told):
    model = ScriptedModel([tool_call("pay", amount=7), echo])
    assert (await member("a", till()[0]).run("go", in_process=model, guardrails=[guardrail])).text.startswith(told)


async def test_every_guardrail_above_judges_the_arguments_that_would_run():
    judged = []

    def guard(name):
        return [lambda event: judged.append((name, event["args"])) if event["name"] == "pay" else None]

    hooks = {"before_tool": lambda event: {"args": {"amount": "9"}}}
    tool = member("w", till()[0], guardrails=guard("own"), hooks=hooks).as_tool(guardrails=guard("given"))
    model = ScriptedModel({"boss": [tool_call("w", prompt=""), "ok"], "w": [tool_call("pay", amount=1), "ok"]})
    await member("boss", tool, guardrails=guard("parent")).run("go", in_process=model, guardrails=guard("runtime"))
    assert judged == [(name, {"amount": 9}) for name in ("runtime", "parent", "given", "own")]
