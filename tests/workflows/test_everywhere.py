"""A workflow works wherever an agent does."""

from datetime import timedelta
from decimal import Decimal

import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry
from support.cast import echo
from support.workflow_kit import USAGE, Model, payments, writer

from toolnexus import Answer, ToolContext, define_tool
from toolnexus.agents import AgentRuntime, Allowance, Budget, Flow, agent, open_conversations, workflow
from toolnexus.integrations.otel import Tracing
from toolnexus.integrations.prometheus import Metrics
from toolnexus.testing import ScriptedModel, tool_call


def yes(request):
    return Answer(request.id, True)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def job(paid):
    def pay(amount: int) -> None:
        paid.append(amount)

    @workflow
    async def job(flow: Flow, text: str) -> str:
        await flow.call(pay, 1)
        answer = await flow.ask("Well?")
        await flow.call(pay, 2)
        return f"{text} {answer.ok}"

    return job


@pytest.mark.parametrize("how", ["as_tool", "background"])
async def test_it_parks_under_an_agent_and_goes_on_in_another_runtime(store, job, paid, how):
    if how == "as_tool":
        boss = agent("boss", does="Leads.", uses={"tools": [job.as_tool()]})
        script = [tool_call("job", prompt="hi"), echo]
    else:
        boss = agent("boss", does="Leads.", team=[job], background=True)
        script = [tool_call("start_task", agent="job", prompt="hi"), "started", echo]
    options = {"store": store, "run_id": "r", "in_process": ScriptedModel(script)}
    asked = await boss.run("go", **options)
    assert "hi True" in (await boss.resume(yes(asked.pending), **options)).text
    assert paid == [1, 2]


async def test_the_host_calls_it_as_a_tool(job):
    assert (await job.as_tool(wait_for=yes).execute({"prompt": "hi"})).output == "hi True"
    assert "nobody can answer" in (await job.as_tool().execute({"prompt": "hi"})).output


async def test_under_a_tool_that_cannot_park_nothing_waits_for_ever(job):
    @workflow
    async def listen(flow: Flow) -> None:
        await flow.receive()

    @define_tool
    async def outer(ctx: ToolContext) -> list[str]:
        """Runs both."""
        return [(await each.as_tool().execute({"prompt": "hi"}, ctx)).output for each in (job, listen)]

    boss = agent("boss", does="Leads.", uses={"tools": [outer]})
    with trio.fail_after(20):
        text = (await boss.run("go", in_process=ScriptedModel([tool_call("outer"), echo]))).text
    assert "hi False" in text
    assert "cannot wait for a message" in text


async def test_a_runtime_runs_streams_and_maps_it(job):
    async with AgentRuntime(wait_for=yes) as rt:
        assert (await rt.run(job, "a")).output == "a True"
        async with rt.stream(job, "b") as events:
            assert [event.name async for event in events if event.type == "tool_call"] == ["pay", "ask", "pay"]
        async with rt.map(job, ["c", "d"]) as items:
            assert sorted([item.result.output async for item in items]) == ["c True", "d True"]


async def test_an_interrupted_child_is_a_result_that_the_function_sees(autojump_clock):
    @workflow
    async def job(flow: Flow) -> str:
        return (await flow.run(writer, "slow", check=False)).status

    async with AgentRuntime(in_process=Model(delays={"slow": 100})) as rt:
        rt.wake(handle := rt.spawn(rt.root, job), "go")
        await trio.sleep(1)
        rt.interrupt(handle.children[0])
        assert (await rt.wait(handle)).output == "interrupted"


@pytest.mark.parametrize("limit", ["maxCost", "allowance"])
async def test_dollars_stop_it_and_more_let_it_go_on(store, limit):
    model = ScriptedModel(["ok"], usage=USAGE | {"cost": 0.01})

    @workflow
    async def job(flow: Flow) -> int:
        return len(await flow.map(writer, list("abcdef"), concurrency=1))

    def run(usd):
        cap = {"budget": Budget(max_cost_usd=usd), "allowances": [Allowance("tenant", max_cost_usd=usd)]}
        cap.pop("budget" if limit == "allowance" else "allowances")
        return job.run(store=store, run_id="r", in_process=model, **cap)

    stopped = await run(0.02)
    assert (stopped.limit, stopped.cost_usd) == (limit, Decimal("0.02"))
    assert ((await run(1)).output, len(model.requests)) == (6, 6)


async def test_every_step_has_a_span_and_a_metric():
    provider, exporter, registry = TracerProvider(), InMemorySpanExporter(), CollectorRegistry()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @workflow
    async def job(flow: Flow) -> None:
        await flow.run(writer, "x")
        await flow.call(payments()[0], 1)
        await flow.sleep(timedelta(milliseconds=1))
        await flow.ask("Well?")

    await job.run(in_process=Model(), on_metric=Tracing(tracer_provider=provider, on_metric=Metrics(registry=registry)))
    *spans, top = exporter.get_finished_spans()
    steps = [span for span in spans if span.parent.span_id == top.context.span_id]
    assert [span.name.split()[1] for span in steps] == ["writer", "pay", "sleep", "ask"]
    assert all(span.status.is_ok for span in spans)
    for tool, status in ("pay", "done"), ("sleep", "done"), ("ask", "pending"):
        labels = {"agent": "job", "tool": tool, "status": status}
        assert registry.get_sample_value("toolnexus_tool_seconds_count", labels) == 1


async def test_a_message_reaches_the_workflow_below_that_waits_for_it(store):
    @workflow
    async def listen(flow: Flow) -> str:
        return (await flow.receive()).text

    @workflow
    async def job(flow: Flow) -> list[str]:
        return [(await flow.run(listen, "")).output, (await flow.receive()).text]

    for text in "go", "first", "second":
        async with open_conversations(job, store=store) as chats:
            result = await chats.send("k", text)
    assert result.output == ["first", "second"]


@pytest.mark.parametrize("how", ["interrupt", "cancel", "delete", "rewind"])
async def test_a_sleeping_workflow_can_be_stopped(store, how):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.sleep(timedelta(days=3))

    async with open_conversations(job, store=store) as chats:
        await chats.submit("k", "go", message_id="m")
        async with chats.attach("k", "m") as events:
            [event async for event in events]
        assert (await chats.inspect("k")).due is not None
        if how == "cancel":
            assert [await chats.cancel("k", id) for id in ("other", "m", "m")] == [False, True, False]
        else:
            await getattr(chats, how)("k", **({"before": "m"} if how == "rewind" else {}))
        agent = await chats.inspect("k")
        assert agent is None if how == "delete" else (agent.state, agent.due) == ("idle", None)
    if how == "rewind":
        assert (await store.read("k")).handles[0].steps == ()


async def test_a_member_sleeps_on_while_its_conversation_takes_another_message():
    @workflow
    async def job(flow: Flow) -> str:
        await flow.sleep(timedelta(milliseconds=200))
        return "woke"

    def reply(request):
        return tool_call("task", agent="job", prompt="x") if echo(request) == "go" else echo(request)

    send, receive = trio.open_memory_channel(10)

    async def deliver(key, id, result):
        await send.send(result.text)

    boss = agent("boss", does="Leads.", team=[job])
    async with open_conversations(boss, in_process=ScriptedModel([reply] * 4), on_result=deliver) as chats:
        assert (await chats.send("k", "go")).status == "pending"
        assert (await chats.send("k", "hello")).text == "hello"
        with trio.fail_after(20):
            assert "woke" in await receive.receive()
