import pytest
import trio
from prometheus_client import CollectorRegistry, generate_latest
from support.cast import hang, nap

from toolnexus import ProviderError, define_tool
from toolnexus.agents import AgentRuntime, Budget, agent
from toolnexus.integrations.prometheus import Metrics
from toolnexus.testing import ScriptedModel, tool_call


@define_tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


clerk = agent("clerk", does="works", model="m", uses={"tools": [nap, pay]})


@pytest.fixture
def registry():
    return CollectorRegistry()


def sample(registry, name, **labels):
    return registry.get_sample_value(f"toolnexus_{name}", {"agent": "clerk", **labels})


async def test_runs_calls_tokens_and_seconds_are_counted(registry, autojump_clock):
    model = ScriptedModel([tool_call("nap", seconds=40), "done"])
    async with AgentRuntime(in_process=model, on_metric=Metrics(registry=registry)) as rt:
        for _ in range(3):
            await rt.run(clerk, "Rest.")
    assert sample(registry, "run_seconds_count", status="done", limit="") == 3
    assert sample(registry, "llm_seconds_count", model="m", status="ok") == 6
    assert sample(registry, "tokens_total", model="m", type="input") == 60
    assert sample(registry, "tokens_total", model="m", type="output") == 30
    assert sample(registry, "tool_seconds_sum", tool="nap", status="done") == pytest.approx(120)
    assert sample(registry, "tool_seconds_bucket", tool="nap", status="done", le="30.0") == 0
    assert sample(registry, "tool_seconds_bucket", tool="nap", status="done", le="60.0") == 3


async def test_every_way_to_end_has_its_label(registry, autojump_clock):
    metrics = Metrics(registry=registry)

    async def run(step, **options):
        await clerk.run("Go.", in_process=ScriptedModel([step]), on_metric=metrics, **options)

    await run(ProviderError("down"))
    await run(tool_call("pay"))
    await run(tool_call("nap", seconds=9), budget=Budget(max_wall_ms=1000))
    with trio.move_on_after(1):
        await run(hang)
    for status, limit in ("error", ""), ("pending", ""), ("incomplete", "maxWallMs"), ("interrupted", ""):
        assert sample(registry, "run_seconds_count", status=status, limit=limit) == 1
    for status in "error", "cancelled":
        assert sample(registry, "llm_seconds_count", model="m", status=status) == 1
    assert sample(registry, "tool_seconds_count", tool="pay", status="pending") == 1
    assert sample(registry, "tool_seconds_count", tool="nap", status="error") == 1


async def test_series_do_not_grow_with_runs_or_with_names_that_a_model_makes_up(registry):
    metrics, lines = Metrics(registry=registry), set()
    for n in range(5):
        await clerk.run("Go.", in_process=ScriptedModel([tool_call(f"made_up_{n}"), "done"]), on_metric=metrics)
        lines.add(generate_latest(registry).count(b"\n"))
    assert len(lines) == 1
    assert sample(registry, "tool_seconds_count", tool="unknown", status="error") == 5


async def test_cost_and_cached_tokens_are_counted(registry):
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "cost": 0.25}
    usage["prompt_tokens_details"] = {"cached_tokens": 60, "cache_write_tokens": 30}
    usage["completion_tokens_details"] = {"reasoning_tokens": 7}
    model = ScriptedModel([tool_call("nap", seconds=0), "done"], usage=usage)
    await clerk.run("Go.", in_process=model, on_metric=Metrics(registry=registry))
    assert sample(registry, "cost_usd_total", model="m") == 0.5
    assert [sample(registry, "cache_tokens_total", model="m", type=kind) for kind in ("read", "write")] == [120, 60]
    assert sample(registry, "reasoning_tokens_total", model="m") == 14
