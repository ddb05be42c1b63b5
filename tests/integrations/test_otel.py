import asyncio
import json

import httpx
import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from support.cast import hang

from toolnexus import Answer, Image, ProviderError, define_tool
from toolnexus.agents import AgentRuntime, Budget, agent, open_conversations
from toolnexus.integrations.otel import Tracing
from toolnexus.testing import ScriptedModel, tool_call


class Collector:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("host").start_as_current_span

    def tracing(self, **options):
        return Tracing(tracer_provider=self.provider, **options)

    def named(self, prefix=""):
        spans = [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]
        return sorted(spans, key=lambda span: span.start_time)

    def outline(self, parent=None):
        """The spans as nested lists, each level in order of start."""
        lines = []
        for span in self.named():
            if (span.parent and span.parent.span_id) == (parent and parent.context.span_id):
                below = self.outline(span)
                lines += [span.name, below] if below else [span.name]
        return lines


@pytest.fixture
def collector():
    return Collector()


@define_tool
async def look(word: str) -> str:
    """Look a word up."""
    return f"{word} means hush"


@define_tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


scout = agent("scout", does="looks", model="small", uses={"tools": [look, pay]})
boss = agent("boss", does="leads", model="big", team=[scout])
DELEGATE = tool_call("task", agent="scout", prompt="Find it.")
SCRIPT = {"big": [DELEGATE, "found"], "small": [tool_call("look", word="secret"), "hush"]}
SCOUT = ["invoke_agent scout", ["chat small", "execute_tool look", "chat small"]]
BOSS = ["invoke_agent boss", ["chat big", "execute_tool task", SCOUT, "chat big"]]


async def test_spans_nest_as_the_tree_does_under_the_hosts_span(collector):
    with collector.span("request"):
        await boss.run("Go.", in_process=ScriptedModel(SCRIPT), on_metric=collector.tracing())
    assert collector.outline() == ["request", BOSS]
    spans = {span.context.span_id: span for span in collector.named()}
    for span in spans.values():
        if parent := span.parent and spans[span.parent.span_id]:
            assert parent.start_time <= span.start_time <= span.end_time <= parent.end_time


def test_an_asyncio_callers_span_is_the_parent_too(collector):
    async def main():
        with collector.span("request"):
            await boss.run("Go.", in_process=ScriptedModel(SCRIPT), on_metric=collector.tracing())

    asyncio.run(main())
    assert collector.outline() == ["request", BOSS]


async def test_concurrent_requests_wakes_and_map_items_stay_in_their_own_traces(collector):
    async def request(work):
        with collector.span("request"):
            await work()

    async def mapped():
        async with rt.map(boss, ["Go."]) as results:
            await anext(results)

    async with (
        AgentRuntime(in_process=ScriptedModel(SCRIPT), on_metric=collector.tracing()) as rt,
        trio.open_nursery() as nursery,
    ):
        for _ in range(4):
            nursery.start_soon(request, lambda: rt.run(boss, "Go."))
            nursery.start_soon(request, lambda: rt.wait(rt.wake(rt.spawn(rt.root, boss), "Go.")))
            nursery.start_soon(request, mapped)
    assert collector.outline() == ["request", BOSS] * 12


async def test_each_of_two_delegations_in_one_reply_gets_its_own_child(collector):
    model = ScriptedModel({**SCRIPT, "big": [[DELEGATE, DELEGATE], "found"]})
    await boss.run("Go.", in_process=model, on_metric=collector.tracing())
    assert collector.outline() == ["invoke_agent boss", ["chat big", *["execute_tool task", SCOUT] * 2, "chat big"]]


async def test_attributes_follow_the_conventions_and_hold_no_content(collector):
    tracing = collector.tracing(provider_name="openai")
    await scout.run("A secret.", in_process=ScriptedModel(SCRIPT), on_metric=tracing, run_id="r")
    chat, [tool] = collector.named("chat")[0], collector.named("execute_tool")
    assert chat.kind is SpanKind.CLIENT and tool.kind is SpanKind.INTERNAL
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.agent.name": "scout",
        "gen_ai.agent.id": "root/scout.1",
        "gen_ai.conversation.id": "r",
        "toolnexus.run_id": "r",
    }
    assert tool.attributes["gen_ai.tool.name"] == "look"
    assert not any(word in span.to_json() for span in collector.named() for word in ("secret", "hush"))


async def test_content_hooks_put_each_calls_content_on_its_own_span(collector):
    tracing = collector.tracing()
    model = ScriptedModel([[tool_call("look", word="a"), tool_call("look", word="b")], "hush"])
    await scout.run("Look.", in_process=model, on_metric=tracing, hooks=tracing.content_hooks)
    assert {
        json.loads(span.attributes["gen_ai.tool.call.arguments"])["word"]: span.attributes["gen_ai.tool.call.result"]
        for span in collector.named("execute_tool")
    } == {"a": "a means hush", "b": "b means hush"}
    first, last = (span.attributes for span in collector.named("chat"))
    assert json.loads(first["gen_ai.input.messages"])[-1]["parts"] == [{"type": "text", "content": "Look."}]
    [asked] = json.loads(first["gen_ai.output.messages"])
    assert [part["name"] for part in asked["parts"]] == ["look", "look"] and asked["finish_reason"] == "tool_call"
    assert json.loads(last["gen_ai.input.messages"])[-1]["parts"][0]["response"] == "b means hush"
    assert json.loads(last["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "hush"}], "finish_reason": "stop"}
    ]


async def test_a_cancelled_tree_is_traced_whole(collector, autojump_clock):
    model = ScriptedModel({**SCRIPT, "small": [hang]})
    with trio.move_on_after(3):
        await boss.run("Go.", in_process=model, on_metric=collector.tracing())
    below = ["chat big", "execute_tool task", ["invoke_agent scout", ["chat small"]]]
    assert sorted(map(str, collector.outline()[1])) == sorted(map(str, below))
    [cut] = collector.named("chat small")
    assert cut.attributes["error.type"] == "cancelled"


async def test_failures_and_limits_are_errors_that_quote_nothing(collector):
    tracing = collector.tracing()
    await scout.run("Go.", in_process=ScriptedModel([ProviderError("bad prompt: secret")]), on_metric=tracing)
    model = ScriptedModel([tool_call("secret")])
    await scout.run("Go.", in_process=model, on_metric=tracing, budget=Budget(max_turns=1))
    failed = [span for span in collector.named() if span.status.status_code is StatusCode.ERROR]
    assert sorted((span.name, span.attributes["error.type"]) for span in failed) == [
        ("chat small", "error"),
        ("execute_tool unknown", "tool_error"),
        ("invoke_agent scout", "error"),
        ("invoke_agent scout", "maxTurns"),
    ]
    assert not any("secret" in span.to_json() for span in collector.named())


async def test_a_park_ends_the_spans_and_a_resume_starts_new_ones(collector):
    model = ScriptedModel({**SCRIPT, "small": [tool_call("pay"), "paid"]})
    parked = await boss.run("Go.", in_process=model, on_metric=collector.tracing())
    assert [span.attributes["toolnexus.status"] for span in collector.named("invoke_agent")] == ["pending"] * 2
    collector.exporter.clear()
    await parked.runtime.resume(Answer(parked.pending.id, True))
    resumed = ["invoke_agent scout", ["execute_tool pay", "chat small"]]
    assert collector.outline() == ["invoke_agent boss", ["execute_tool task", resumed, "chat big"]]


async def test_an_agent_with_its_own_on_metric_is_left_out_but_not_its_children(collector):
    middle = agent("middle", does="passes on", model="big", team=[scout], on_metric=lambda metric: None)
    top = agent("top", does="leads", model="top", team=[middle])
    model = ScriptedModel({**SCRIPT, "top": [tool_call("task", agent="middle", prompt="Go."), "ok"]})
    tracing = collector.tracing()
    await top.run("Go.", in_process=model, on_metric=tracing)
    assert collector.outline() == ["invoke_agent top", ["chat top", "execute_tool task", SCOUT, "chat top"]]

    collector.exporter.clear()
    await middle.run("Go.", in_process=model, on_metric=tracing)
    assert collector.outline() == SCOUT


@pytest.mark.parametrize(
    ("url", "style", "name"),
    [
        ("https://shop.openai.azure.com/openai/v1", "openai", "azure.ai.openai"),
        ("https://gateway.example/v1", "openai-responses", "openai"),
        ("https://gateway.example", "anthropic", "anthropic"),
    ],
)
async def test_the_provider_is_named_without_being_given(collector, url, style, name):
    llm = {"base_url": url, "style": style, "api_key": "none"}
    async with httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(400))) as refuses:
        await scout.run("Go.", llm=llm, transport=refuses, on_metric=collector.tracing())
    assert [span.attributes["gen_ai.provider.name"] for span in collector.named()] == [name, name]


@pytest.mark.parametrize("with_content", [False, True])
@pytest.mark.parametrize("library", [trio, asyncio])
def test_a_span_is_sent_when_it_ends_and_a_tools_own_nests_under_it(collector, library, with_content):
    seen, metrics = [], []

    async def in_loop() -> None:
        with collector.span("query"):
            seen.append([span.name for span in collector.named()])

    def in_thread() -> None:
        with collector.span("file"):
            pass

    async def main():
        worker = agent("a", does="works", model="m", uses={"tools": [define_tool(in_loop), define_tool(in_thread)]})
        model = ScriptedModel([tool_call("in_thread"), tool_call("in_loop"), "ok"])
        tracing = collector.tracing(on_metric=metrics.append)
        await worker.run(
            "Go.", in_process=model, on_metric=tracing, hooks=tracing.content_hooks if with_content else {}
        )

    trio.run(main) if library is trio else asyncio.run(main())
    assert seen == [["chat m", "execute_tool in_thread", "file", "chat m"]]
    steps = ["chat m", "execute_tool in_thread", ["file"], "chat m", "execute_tool in_loop", ["query"], "chat m"]
    assert collector.outline() == ["invoke_agent a", steps] and len(metrics) == 6


async def test_cost_and_cached_tokens_are_on_the_model_call(collector):
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "cost": 0.25}
    usage["prompt_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 30}
    await scout.run("Go.", in_process=ScriptedModel(["ok"], usage=usage), on_metric=collector.tracing())
    [chat] = collector.named("chat")
    names = "toolnexus.cost_usd", "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_write.input_tokens"
    assert [chat.attributes[name] for name in names] == [0.25, 60, 30]


async def test_background_children_nest_under_the_turn_that_they_belong_to(collector):
    lead = agent("lead", does="leads", model="big", team=[scout], background=True)
    start = tool_call("start_task", agent="scout", prompt="Find it.")
    model = ScriptedModel({**SCRIPT, "big": [[start, start], tool_call("wait_tasks"), "found"]})
    await lead.run("Go.", in_process=model, on_metric=collector.tracing())
    name, below = collector.outline()
    assert name == "invoke_agent lead" and [below.count(each) for each in SCOUT] == [2, 2]


async def test_each_message_of_a_conversation_is_in_its_own_requests_trace(collector):
    async with open_conversations(scout, in_process=ScriptedModel(["a", "b"]), on_metric=collector.tracing()) as chats:
        for _ in range(2):
            with collector.span("request"):
                await chats.send("key", "Hello.")
    assert collector.outline() == ["request", ["invoke_agent scout", ["chat small"]]] * 2


async def test_a_function_that_calls_the_tracing_is_told_how_to_pass_it(collector, caplog):
    tracing = collector.tracing()
    await scout.run("Go.", in_process=ScriptedModel(["ok"]), on_metric=lambda each: tracing(each))
    assert "pass the Tracing itself as on_metric" in caplog.text


async def test_content_names_an_image_and_leaves_out_its_bytes(collector):
    tracing, image = collector.tracing(), Image(b"GIF89a" + bytes(10_000), "image/gif")
    hooks = {"before_llm": tracing.content_hooks["before_llm"]}  # the span ends with no `after_llm` too
    await scout.run(["See.", image], in_process=ScriptedModel(["ok"]), on_metric=tracing, hooks=hooks)
    [chat] = collector.named("chat")
    assert json.loads(chat.attributes["gen_ai.input.messages"])[-1]["parts"][0]["content"] == "See.\n[image_url]"
