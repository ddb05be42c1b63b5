import functools
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import trio
from support.workflow_kit import DyingStore, Model, payments, reader, writer

from toolnexus import Answer, ConfigError, ToolContext, ToolResult, define_tool, pending
from toolnexus.agents import Budget, Flow, HandleStateError, StepFailed, agent, workflow
from toolnexus.testing import ScriptedModel, tool_call


@dataclass
class Order:
    id: int
    total: Decimal
    due: date = date(2030, 1, 1)


async def test_a_pipeline_gives_its_value_and_counts_its_children():
    @workflow
    async def report(flow: Flow, topic: str) -> str:
        """Reports."""
        notes = await flow.map(reader, [f"{topic} {n}" for n in range(2)])
        return (await flow.run(writer, " ".join(each.text for each in notes))).text

    result = await report.run("tides", in_process=Model())
    assert (result.status, result.total_tokens, result.own_tokens) == ("done", 45, 0)
    assert result.output == result.text == "writer(reader(tides 0) reader(tides 1))"
    assert (report.name, report.does) == ("report", "Reports.")


@pytest.mark.parametrize("given", [Order(7, Decimal("1.10")), '{"id": 7, "total": "1.10"}', {"id": 7, "total": "1.10"}])
async def test_a_typed_input_comes_as_a_value_or_as_json(given):
    @workflow
    async def double(flow: Flow, order: Order) -> Order:
        return Order(order.id, order.total * 2)

    result = await double.run(given)
    assert result.output == Order(7, Decimal("2.20"))
    assert result.text == '{"id":7,"total":"2.20","due":"2030-01-01"}'


@pytest.mark.parametrize("value", ["42", "", "null", 42, None, ["a"], {"a": 1.5}, True])
async def test_a_value_with_no_annotation_comes_back_as_it_was(value):
    @workflow
    async def echo(flow, given):
        return await flow.call(lambda each: each, given)

    store = DyingStore()
    for _ in range(2):
        assert (await echo.run(value, store=store, run_id="r")).output == value


async def test_a_call_gives_its_annotated_type_on_the_first_run_and_on_replay():
    seen = []

    def load(id: int) -> tuple[Order, set[int]]:
        return [{"id": id, "total": "5"}, [1]]

    @workflow
    async def flow_of(flow: Flow) -> None:
        seen.append(await flow.call(load, 3))
        await flow.ask("Go on?")

    result = await flow_of.run()
    await result.runtime.resume(Answer(result.pending.id, True))
    assert seen == [(Order(3, Decimal(5)), {1})] * 2


async def test_infinity_and_the_order_of_keys_are_kept():
    def limits(given: dict[str, int]):
        return dict.fromkeys(given, math.inf)

    @workflow
    async def odd(flow: Flow):
        return await flow.call(limits, {"b": 1, "a": 2})

    assert list((await odd.run()).output.items()) == [("b", math.inf), ("a", math.inf)]


async def test_a_long_value_is_not_cut():
    @workflow
    async def big(flow: Flow) -> int:
        return len(await flow.call(lambda: "x" * 300_000))

    assert (await big.run()).output == 300_000


async def test_an_argument_with_no_annotation_reaches_the_function_as_it_is():
    @workflow
    async def kind(flow: Flow) -> str:
        return await flow.call(lambda order: type(order).__name__, Order(1, Decimal(1)))

    assert (await kind.run()).output == "Order"


async def test_what_a_partial_has_bound_is_in_the_request():
    pay, _ = payments()

    @workflow(guardrails=[lambda call: pending(prompt="Sure?")])
    async def once(flow: Flow) -> int:
        return await flow.call(functools.partial(pay._function, amount=4))

    assert (await once.run()).pending.args == {"amount": 4}


async def test_a_failed_child_raises_with_its_result_unless_unchecked():
    @workflow
    async def both(flow: Flow) -> list[str]:
        with pytest.raises(StepFailed, match="no bad") as caught:
            await flow.run(writer, "bad")
        return [caught.value.result.status, (await flow.run(writer, "bad", check=False)).status]

    assert (await both.run(in_process=Model(fails=["bad"]))).output == ["error", "error"]


async def test_a_call_passes_hooks_and_guardrails():
    pay, paid = payments()

    @workflow(guardrails=[lambda call: "too much" if call["args"]["amount"] > 100 else None])
    async def two(flow: Flow) -> None:
        await flow.call(pay, 1)
        await flow.call(pay, amount=100)

    hooks = {"before_tool": lambda call: {"args": {"amount": call["args"]["amount"] * 2}}}
    result = await two.run(hooks=hooks)
    assert (result.status, paid) == ("error", [2])
    assert isinstance(result.error, StepFailed) and "denied: too much" in result.text


async def test_a_tool_gets_its_context_and_can_ask():
    def confirm(ctx: ToolContext, what: str) -> int | ToolResult:
        return ctx.answer.data + ctx.deps if ctx.answer else pending(kind="question", prompt=what)

    @workflow
    async def asks(flow: Flow) -> int:
        return await flow.call(confirm, "How many?") + flow.deps

    result = await asks.run(deps=10, wait_for=lambda request: Answer(request.id, True, 1))
    assert result.output == 21


async def test_one_failure_stops_no_other_item_and_is_raised_at_the_end():
    @workflow
    async def three(flow: Flow) -> None:
        await flow.map(reader, ["a", "b", "c"], concurrency=1)

    result = await three.run(in_process=(model := Model(fails=["a"])))
    assert (result.status, model.prompts) == ("error", ["a", "b", "c"])


async def test_an_unchecked_map_of_a_function_lists_its_failures():
    async def read(flow, item):
        return (await flow.run(reader, item)).text

    @workflow
    async def two(flow: Flow) -> list[str]:
        return [type(each).__name__ for each in await flow.map(read, ["a", "b"], check=False)]

    assert (await two.run(in_process=Model(fails=["a"]))).output == ["StepFailed", "str"]


@pytest.mark.parametrize("concurrency", [3, 50])
async def test_a_map_runs_as_many_items_at_once_as_it_is_told(autojump_clock, concurrency):
    prompts = [str(n) for n in range(150)]

    @workflow
    async def many(flow: Flow) -> list[str]:
        return [each.text for each in await flow.map(reader, prompts, concurrency=concurrency)]

    result = await many.run(in_process=Model(delays=dict.fromkeys(prompts, 1)))
    assert result.output == [f"reader({prompt})" for prompt in prompts]
    assert trio.current_time() == pytest.approx(150 / concurrency, abs=0.5)


async def test_items_that_wait_for_a_person_make_room_and_take_turns_again(autojump_clock):
    @define_tool(approval=True)
    async def slow(n: int) -> int:
        """Takes a second."""
        await trio.sleep(1)
        return n

    @workflow
    async def six(flow: Flow) -> list[int]:
        return await flow.map(lambda flow, n: flow.call(slow, n), range(6), concurrency=2)

    result = await six.run()
    assert [request.args["n"] for request in sorted(result.requests, key=lambda r: r.args["n"])] == list(range(6))
    result = await result.runtime.resume(*(Answer(request.id, True) for request in result.requests))
    assert result.output == list(range(6))
    assert trio.current_time() == pytest.approx(3, abs=0.5)


async def test_a_workflow_is_a_member_of_a_team_and_a_step_of_another():
    @workflow
    async def inner(flow: Flow, order: Order) -> int:
        """Counts."""
        return order.id if (await flow.ask("Count?")).ok else 0

    @workflow
    async def outer(flow: Flow, id: int) -> int:
        """Adds one."""
        return (await flow.run(inner, Order(id, Decimal(1)))).output + 1

    model = ScriptedModel([tool_call("task", agent="outer", prompt="4"), lambda r: r["messages"][-1]["content"]])
    result = await agent("lead", does="Leads.", team=[outer]).run("go", in_process=model)
    assert '{"type": "integer"}' in model.requests[0]["tools"][0]["function"]["description"]
    assert (await result.runtime.resume(Answer(result.pending.id, True))).text == "5"


async def test_steps_and_progress_are_events():
    pay, _ = payments()

    @workflow
    async def told(flow: Flow) -> str:
        flow.progress("starting")
        await flow.call(pay, 3)
        await flow.run(writer, "a")
        return "over"

    async with told.stream(in_process=Model()) as stream:
        events = [event async for event in stream if event.type not in ("state", "usage")]
    assert [(event.agent, event.type) for event in events] == [
        *[("told", kind) for kind in ("spawned", "progress", "tool_call", "tool_result")],
        *[("writer", kind) for kind in ("spawned", "text", "done")],
        *[("told", kind) for kind in ("text", "done")],
    ]
    assert events[2].args == {"amount": 3}


async def test_a_run_that_is_no_step_still_counts():
    @workflow
    async def sloppy(flow: Flow) -> str:
        return (await writer.run("a", in_process=Model())).text

    assert (await sloppy.run()).total_tokens == 15


async def test_a_cancel_leaves_no_step_running():
    ended = []

    async def hang() -> None:
        try:
            scope.cancel()
            await trio.sleep_forever()
        finally:
            ended.append("step")

    @workflow
    async def stuck(flow: Flow) -> None:
        await flow.call(hang)

    with trio.CancelScope() as scope:
        await stuck.run()
    assert scope.cancelled_caught and ended == ["step"]


async def test_the_wall_clock_counts_the_functions_own_code(autojump_clock):
    @workflow(budget=Budget(max_wall_ms=1000))
    async def slow(flow: Flow) -> None:
        await flow.sleep(timedelta(hours=1))
        await trio.sleep(5)

    result = await slow.run()
    assert (result.limit, round(trio.current_time())) == ("maxWallMs", 3601)


def test_a_function_that_cannot_be_a_workflow_is_refused():
    async def three(flow, a, b): ...

    async def gives_a_lock(flow) -> trio.Lock: ...

    for function, why in (lambda flow: 1, "async"), (three, "flow, input"), (gives_a_lock, "cannot be stored"):
        with pytest.raises(ConfigError, match=why):
            workflow(function)


@pytest.mark.parametrize(
    ("step", "why"),
    [
        (lambda flow: flow.call(lambda each: 1, trio.Lock), "'each' of lambda cannot be stored"),
        (lambda flow: flow.sleep(datetime(2030, 1, 1)), "naive"),
        (lambda flow: flow.sleep(5), "timedelta"),
        (lambda flow: flow.ask("?", timeout=3), "timedelta"),
        (lambda flow: flow.run(print, "a"), "flow.call"),
        (lambda flow: flow.map(writer, "abc"), "list"),
        (lambda flow: flow.map(writer, ["a", 3]), "must be a string"),
        (lambda flow: flow.map(print, [1]), "async function"),
    ],
)
async def test_a_bad_step_is_refused_before_anything_is_paid(step, why):
    @workflow
    async def bad(flow: Flow) -> None:
        await step(flow)

    result = await bad.run(in_process=(model := Model()))
    assert isinstance(result.error, ConfigError) and why in result.text
    assert not model.prompts


async def test_an_input_that_does_not_fit_raises():
    @workflow
    async def typed(flow: Flow, order: Order) -> None: ...

    with pytest.raises(ConfigError, match="total"):
        await typed.run('{"id": 1}')
    with pytest.raises(ConfigError, match="needs an input"):
        await typed.run()


async def test_a_result_that_cannot_be_stored_is_an_error():
    @workflow
    async def odd(flow):
        return object()

    assert "the result of odd cannot be stored" in (await odd.run()).text


async def test_a_flow_takes_no_step_after_its_function():
    flows = []

    @workflow
    async def leaks(flow: Flow) -> None:
        flows.append(flow)

    await leaks.run()
    with pytest.raises(HandleStateError, match="has ended"):
        await flows[0].now()


async def test_the_time_is_the_same_on_replay():
    times = []

    @workflow
    async def clock(flow: Flow) -> None:
        times.append(await flow.now())
        await flow.ask("?")

    result = await clock.run()
    await result.runtime.resume(Answer(result.pending.id, True))
    assert times[0] == times[1] and abs(times[0] - datetime.now(UTC)) < timedelta(minutes=1)


def test_a_set_is_the_same_input_in_every_process(tmp_path):
    program = f"""
import trio
from toolnexus.agents import workflow
from toolnexus.stores import SqliteStore

@workflow
async def tags(flow):
    await flow.call(lambda tags: 1, set("abcdefgh"))
    await flow.call(lambda tags: 1, set("ijklmnop"))
    if {{fails}}:
        raise ValueError

print(trio.run(lambda: tags.run(store=SqliteStore({str(tmp_path / "runs.db")!r}), run_id="r")).status)
"""
    said = [
        subprocess.check_output(
            [sys.executable, "-c", program.format(fails=seed == "1")], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    assert said == [b"error\n", b"done\n"]
