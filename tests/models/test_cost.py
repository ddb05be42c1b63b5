"""Usage in each provider's words, and what a call costs."""

import sys
import threading
from decimal import Decimal

import httpx
import pytest
import trio
from support.model_wires import SSE, STYLES, Script, block, llm, sse, streamed, whole

from toolnexus import ConfigError
from toolnexus.agents import Budget, agent
from toolnexus.models import LLM, _list_prices, price_of
from toolnexus.testing import ScriptedModel, open_endpoint

SUBJECT = agent("subject", does="answers")
CAPPED = agent("capped", does="answers", budget=Budget(max_cost_usd=1))
PRICE = {"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75}
CHAT = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}


def billing(usage, style="openai"):
    return Script(whole(style, "ok") | {"usage": usage})


def counts(result):
    usage = result.usage
    return (
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
    )


@pytest.mark.parametrize(
    ("style", "usage", "expected"),
    [
        pytest.param(
            "openai",
            CHAT
            | {
                "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300},
                "completion_tokens_details": {"reasoning_tokens": 20},
            },
            (1000, 50, 600, 300, 20),
            id="openai",
        ),
        pytest.param("openai", CHAT | {"prompt_cache_hit_tokens": 600}, (1000, 50, 600, 0, 0), id="deepseek"),
        pytest.param("openai", CHAT | {"num_cached_tokens": 600}, (1000, 50, 600, 0, 0), id="mistral"),
        pytest.param("openai", CHAT | {"total_tokens": 1070}, (1000, 70, 0, 0, 20), id="gemini"),
        pytest.param("openai", CHAT | {"prompt_tokens_details": None}, (1000, 50, 0, 0, 0), id="null"),
        pytest.param(
            "anthropic",
            {
                "input_tokens": 100,
                "cache_read_input_tokens": 600,
                "cache_creation_input_tokens": 300,
                "output_tokens": 50,
                "output_tokens_details": {"thinking_tokens": 20},
            },
            (1000, 50, 600, 300, 20),
            id="anthropic",
        ),
        pytest.param(
            "openai-responses",
            {
                "input_tokens": 1000,
                "input_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 300},
                "output_tokens": 50,
                "output_tokens_details": {"reasoning_tokens": 20},
            },
            (1000, 50, 600, 300, 20),
            id="responses",
        ),
    ],
)
async def test_cached_and_reasoning_tokens_are_found_where_the_provider_puts_them(style, usage, expected):
    result = await SUBJECT.run("go", llm=llm(style, price=PRICE), transport=billing(usage, style))
    prompt, output, read, written, _ = expected
    assert (counts(result), result.total_tokens) == (expected, prompt + output)
    millionths = (prompt - read - written) * 3 + output * 15 + read * Decimal("0.3") + written * Decimal("3.75")
    assert result.cost_usd == millionths / 10**6


async def test_a_stream_that_compacts_counts_the_first_iteration_once():
    first = {"input_tokens": 100, "cache_read_input_tokens": 5000, "output_tokens": 80}
    last = {"input_tokens": 180, "cache_read_input_tokens": 0, "output_tokens": 8}
    usage = last | {"iterations": [first | {"type": "compaction"}, last | {"type": "message"}]}
    body = sse(
        {"type": "message_start", "message": {"usage": first}},
        *block(0, {"type": "text", "text": "ok"}),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
    )
    script = Script(httpx.Response(200, headers=SSE, content=body))
    result, _ = await streamed(SUBJECT, llm=llm("anthropic"), transport=script)
    assert counts(result) == (5280, 88, 5000, 0, 0)


@pytest.mark.parametrize(
    ("told", "cost"),
    [
        ({"cost": 0.1}, "0.1"),
        ({"cost": 0}, "0"),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, "0.3"),
        ({"cost": 0.1, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.1}}, "0.1"),
        ({"cost": -1}, "0.00375"),
        ({"cost": "NaN"}, "0.00375"),
        ({}, "0.00375"),
    ],
)
async def test_a_cost_that_the_provider_reports_comes_before_the_price(told, cost):
    result = await CAPPED.run("go", llm=llm(price=PRICE), transport=billing(CHAT | told))
    assert result.cost_usd == Decimal(cost)


@pytest.mark.parametrize("way", ["in_process", "plain", "streamed"])
@pytest.mark.parametrize(("told", "cost"), [({"cost": Decimal("0.07")}, "0.07"), ({}, "0.00213")])
async def test_a_scripted_model_bills_the_same_in_process_and_over_http(way, told, cost):
    model = ScriptedModel(["ok"], usage=CHAT | {"cache_read_tokens": 600, "reasoning_tokens": 20} | told)
    async with open_endpoint(model) as endpoint:
        subject = agent("subject", does="answers", model=LLM(**endpoint.llm, price=PRICE))
        options = {"in_process": model} if way == "in_process" else {}
        result = (await streamed(subject))[0] if way == "streamed" else await subject.run("go", **options)
    assert (counts(result), result.cost_usd) == ((1000, 50, 600, 0, 20), Decimal(cost))


@pytest.mark.parametrize("cost", [-0.1, float("nan"), float("inf"), True, "much"])
async def test_a_function_that_reports_an_impossible_cost_is_an_error(cost):
    result = await SUBJECT.run("go", in_process=ScriptedModel(["ok"], usage={"cost": cost}))
    assert result.status == "error" and "'cost'" in result.text


@pytest.mark.parametrize(
    ("price", "named"),
    [
        *(({"input": bad, "output": 1}, r"price\['input'\]") for bad in (-1, float("nan"), float("inf"), True, None)),
        ({"input": 1, "output": Decimal("sNaN")}, r"price\['output'\]"),
        ({"input": 1}, "both"),
        ({"input": 1, "output": 1, "cache_reads": 1}, "did you mean 'cache_read'"),
        (3, "must be a dict"),
    ],
)
def test_a_bad_price_is_refused(price, named):
    with pytest.raises(ConfigError, match=named):
        LLM(price=price)


async def test_a_fallback_is_billed_at_its_own_price():
    settings = llm(price=PRICE, retries=0, fallback=[{"model": "cheap", "price": {"input": 1, "output": 2}}])
    result = await CAPPED.run("go", llm=settings, transport=Script(httpx.Response(500), whole("openai", "ok")))
    assert result.cost_usd == Decimal("0.00002")


@pytest.fixture
def lookups(monkeypatch):
    """The threads in which genai-prices has been searched."""
    threads, search = [], _list_prices._search
    monkeypatch.setattr(_list_prices, "_found", {})
    monkeypatch.setattr(
        _list_prices, "_search", lambda *key: threads.append(threading.current_thread()) or search(*key)
    )
    return threads


@pytest.mark.parametrize("cap", [None, 1])
@pytest.mark.parametrize("way", [*STYLES, "in_process"])
async def test_a_well_known_model_has_its_list_price_looked_up_once_in_a_thread(cap, way, lookups):
    subject = agent("subject", does="answers", model="openai/gpt-4o", budget=Budget(max_cost_usd=cap))

    async def run():
        if way == "in_process":
            result = await subject.run("go", in_process=ScriptedModel(["ok"]))
        else:
            result = await subject.run("go", llm=llm(way), transport=Script(whole(way, "ok")))
        assert result.cost_usd == Decimal("0.000075")  # 10 tokens at $2.50 a million, and 5 at $10

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(run)
    assert len(lookups) == 1 and lookups[0] is not threading.current_thread()


@pytest.mark.parametrize(
    ("fields", "told", "priced"),
    [({}, {}, False), ({"model": "gpt-4o"}, {"cost": 1}, True), ({"model": "gpt-4o", "price": PRICE}, {}, True)],
)
async def test_the_price_list_is_not_loaded_unless_it_is_needed(fields, told, priced, lookups):
    result = await SUBJECT.run("go", llm=llm(**fields), transport=billing(CHAT | told))
    assert (result.cost_usd is not None, lookups) == (priced, [])


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("as_fallback", [True, False])
async def test_a_cap_on_a_vendors_model_with_no_price_fails_before_any_call(
    installed, as_fallback, lookups, monkeypatch
):
    if not installed:
        monkeypatch.setitem(sys.modules, "genai_prices", None)
    unpriced = llm(base_url="https://api.openai.com/v1", model="unheard-of")
    script = billing(CHAT)
    result = await CAPPED.run(
        "go", llm=llm(price=PRICE, fallback=[unpriced]) if as_fallback else unpriced, transport=script
    )
    assert isinstance(result.error, ConfigError) and not script.requests
    assert "'unheard-of'" in result.text and ("install" in result.text) != installed


async def test_a_cap_on_an_unknown_server_holds_if_it_reports_a_cost_and_else_fails_after_one_call():
    assert (await CAPPED.run("go", llm=llm(), transport=billing(CHAT | {"cost": 0.5}))).cost_usd == Decimal("0.5")
    result = await CAPPED.run("go", llm=llm(), transport=(script := billing(CHAT)))
    assert isinstance(result.error, ConfigError) and len(script.requests) == 1


async def test_the_price_of_a_model_is_told_with_no_call():
    assert await price_of(llm(price={"input": 0.1, "output": 2})) == {
        "input": Decimal("0.1"),
        "output": 2,
        "cache_read": Decimal("0.1"),
        "cache_write": Decimal("0.1"),
    }
    assert await price_of({"model": "claude-sonnet-4-5"}) == {name: Decimal(str(rate)) for name, rate in PRICE.items()}
    assert await price_of(llm()) is None
    with pytest.raises(ConfigError, match="no model"):
        await price_of({})
