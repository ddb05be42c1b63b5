"""A reply is priced by all that it says. The expected costs come from genai-prices, asked directly."""

from decimal import Decimal

import genai_prices
import httpx
import pytest
from support.model_wires import SSE, Script, events, llm, sse, streamed, whole

from toolnexus._values._model import Usage
from toolnexus.agents import Budget, agent
from toolnexus.models import LLM, price_of
from toolnexus.models._endpoint import endpoints
from toolnexus.models._tariff import Tariff

SUBJECT = agent("subject", does="answers")
TOKENS = {"input_tokens": 10, "output_tokens": 5}
AZURE = "https://acme.openai.azure.com/openai/v1"


def listed(model, terms=None, provider=None, **counts):
    usage = genai_prices.Usage(**(counts or TOKENS))
    return genai_prices.calc_price(usage, model, provider_id=provider, price_context=terms).total_price


async def cost(style, reply, budget=None, **fields):
    script = Script(whole(style, "ok") | reply)
    result = await SUBJECT.run("go", llm=llm(style, **fields), transport=script, budget=budget)
    assert result.status == "done", result.text
    return result.cost_usd


@pytest.mark.parametrize("style", ["openai", "openai-responses"])
@pytest.mark.parametrize(
    ("asked", "served", "billed"),
    [(None, "priority", "priority"), ("priority", "default", "default"), ("flex", None, "flex")],
)
async def test_the_tier_that_served_outranks_the_one_that_was_asked(style, asked, served, billed):
    found = await cost(style, {"service_tier": served}, model="gpt-5.5", request_params={"service_tier": asked})
    assert found == listed("gpt-5.5", {"service_tier": billed})


async def test_a_stream_names_its_tier_and_model_too():
    named = {"model": "gpt-5.5", "service_tier": "priority"}
    chunks = [{"choices": [], "model": ""}, *(chunk | named for chunk in events("openai", "ok")[:-1])]
    script = Script(httpx.Response(200, headers=SSE, content=sse(*chunks)))
    result, _ = await streamed(SUBJECT, llm=llm(), transport=script)
    assert result.cost_usd == listed("gpt-5.5", {"service_tier": "priority"})


async def test_a_call_reserves_at_the_tier_that_it_asks_for():
    [endpoint] = endpoints(LLM(**llm(request_params={"service_tier": "priority"})), "gpt-5.5")
    tariff = Tariff(endpoint, "gpt-5.5")
    await tariff.require()
    assert tariff.expected.cost(Usage(10, 5, 15)) == listed("gpt-5.5", {"service_tier": "priority"})


async def test_an_azure_deployment_of_any_name_runs_under_a_cap_at_its_models_price():
    reply = {"model": "gpt-5.5", "service_tier": "priority"}
    found = await cost("openai", reply, Budget(max_cost_usd=1), model="prod", base_url=AZURE)
    assert found == listed("gpt-5.5", {"service_tier": "priority"})


async def test_a_reply_that_names_an_unlisted_model_has_the_price_of_the_one_asked():
    assert await cost("openai", {"model": "internal-7"}, model="gpt-5.5") == listed("gpt-5.5")


async def test_a_bedrock_name_keeps_its_regions_price():
    name = "us.anthropic.claude-sonnet-5-6"
    assert await cost("anthropic", {"model": "claude-sonnet-5-6"}, model=name) == listed(name, provider="aws")


@pytest.mark.parametrize("name", ["models/gemini-3.8-flash", "amazon.nova-pro-v1:0", "anthropic.claude-opus-5-6"])
async def test_googles_and_bedrocks_names_have_a_price(name):
    assert (await price_of(llm(model=name)))["input"] > 0
    assert await cost("openai", {}, model=name) > 0


async def test_fast_mode_and_hour_long_cache_writes_cost_more():
    usage = TOKENS | {"speed": "fast", "cache_creation_input_tokens": 90}
    usage["cache_creation"] = {"ephemeral_5m_input_tokens": 30, "ephemeral_1h_input_tokens": 60}
    counts = {"input_tokens": 100, "output_tokens": 5, "cache_write_tokens": 90, "cache_write_1h_tokens": 60}
    found = await cost("anthropic", {"usage": usage}, model="claude-opus-5-6")
    assert found == listed("claude-opus-5-6", {"speed": "fast"}, **counts)


@pytest.mark.parametrize("price", [None, {"input": 1, "output": 5}])
async def test_an_advisor_has_its_own_models_price(price):
    steps = [{"type": "message", **TOKENS}, {"type": "advisor_message", "model": "claude-opus-5-6", **TOKENS}]
    found = await cost("anthropic", {"usage": TOKENS | {"iterations": steps}}, model="claude-haiku-4-5", price=price)
    assert found == listed("claude-haiku-4-5") + listed("claude-opus-5-6")


async def test_each_hop_of_a_servers_fallback_has_its_own_models_price():
    steps = [
        {"type": "message", "model": "claude-opus-5-6", **TOKENS},
        {"type": "fallback_message", "model": "claude-haiku-4-5", **TOKENS},
    ]
    reply = {"model": "claude-haiku-4-5", "usage": {"input_tokens": 20, "output_tokens": 10, "iterations": steps}}
    found = await cost("anthropic", reply, model="claude-opus-5-6")
    assert found == listed("claude-haiku-4-5") + listed("claude-opus-5-6")


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "us.anthropic.claude-sonnet-5-6"])
async def test_claudes_web_searches_have_the_listed_fee_if_any(model):
    reply = {"usage": TOKENS | {"server_tool_use": {"web_search_requests": 3}}}
    expected = listed(model, provider="aws" if "." in model else None, web_searches=3, **TOKENS)
    assert await cost("anthropic", reply, model=model) == expected


async def test_openais_searches_have_a_fee_and_opening_a_page_has_none():
    calls = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page", "search")]
    output = [*calls, {"type": "file_search_call"}, *whole("openai-responses", "ok")["output"]]
    found = await cost("openai-responses", {"output": output}, model="gpt-5.5")
    assert found == listed("gpt-5.5", web_searches=2, storage_searches=1, **TOKENS)


async def test_the_cost_that_xai_reports_is_used():
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "cost_in_usd_ticks": 37_756_000}
    assert await cost("openai", {"usage": usage}, model="grok-4.3") == Decimal("0.0037756")
