"""`LLM(batch=True)`: model calls through OpenAI's and Anthropic's batch APIs."""

import asyncio
import itertools
import logging
from decimal import Decimal

import genai_prices
import httpx
import pytest
import trio
from support.batch_kit import Batches, echo, on_loopback
from support.model_wires import STYLES, llm, whole

from toolnexus import define_tool
from toolnexus.agents import AgentRuntime, Budget, agent
from toolnexus.models import price_of
from toolnexus.models._batch import _batch

SUBJECT = agent("subject", does="answers")
VENDORS = ["openai", "anthropic"]
PRICE = {"input": 2000, "output": 4000}
EACH = Decimal("0.02")  # half of that, for the 10 + 5 tokens of a reply


@define_tool
async def look() -> str:
    """Look."""
    return "plums"


LOOKER = agent("looker", does="looks", uses={"tools": [look]})


def look_first(style, body):
    return whole(style, "Seen.") if "plums" in str(body) else whole(style, calls=[("c1", "look", {})])


def prompts(count):
    return [f"row {number}" for number in range(count)]


class Disk:
    """A store of one run, in memory, that takes no more records once the process is `dead`."""

    def __init__(self):
        self.records, self.dead = [], False

    async def open(self, run_id):
        return self

    async def read(self):
        return list(self.records)

    async def append(self, records, *, status, requests):
        self.records += () if self.dead else records

    async def aclose(self):
        pass


async def run_job(serve, style, count, *, subject=SUBJECT, store=None, budget=None, concurrency=None, **fields):
    """The results in the order of the prompts, and the job's spend with its estimated tokens."""
    transport = httpx.AsyncClient(transport=httpx.MockTransport(serve))
    settings = llm(style, **{"batch": True, "price": PRICE, **fields})
    stored = {"store": store, "run_id": "run"} if store else {}
    async with AgentRuntime(registry=subject.registry(), llm=settings, transport=transport, **stored) as rt:
        options = {"concurrency": concurrency or count, "budget": budget, "job": store and "job"}
        async with rt.map(subject, prompts(count), **options) as items:
            found = {item.index: item.result async for item in items}
        total = rt.inspect(rt.root)
    return [found[index] for index in sorted(found)], (total.cost_usd, total.estimated_tokens)


async def cut_job(provider, style, count, is_time, *, kills, **options):
    """Run a job until `is_time(request)`, which is asked before and after each request is served."""
    disk = options.get("store")

    async def cut_if_due(request):
        if is_time(request):
            if disk:
                disk.dead = kills
            scope.cancel()
            await trio.lowlevel.checkpoint()

    async def serve(request):
        if scope.cancel_called:
            return httpx.Response(500) if kills else provider(request)
        await cut_if_due(request)
        response = provider(request)
        await cut_if_due(request)
        return response

    with trio.CancelScope() as scope:
        await run_job(serve, style, count, **options)
    if disk:
        disk.dead = False
    return scope.cancelled_caught


def polling(request):
    return request.method == "GET"


@pytest.mark.parametrize("style", STYLES)
async def test_calls_share_a_batch_and_each_gets_its_own_reply_at_half_price(style, autojump_clock):
    provider = Batches()
    results, _ = await run_job(provider, style, 100)
    assert [(result.text, result.cost_usd) for result in results] == [(text.upper(), EACH) for text in prompts(100)]
    assert provider.sizes == [100]  # more than there are model slots


@pytest.mark.parametrize(("style", "model"), [("openai", "gpt-5.5"), ("anthropic", "claude-opus-4-1")])
async def test_the_list_price_is_the_batch_price_even_where_none_is_listed(style, model, autojump_clock):
    usual = genai_prices.calc_price(genai_prices.Usage(input_tokens=10, output_tokens=5), model).total_price
    [result], _ = await run_job(Batches(), style, 1, model=model, price=None)
    assert result.cost_usd == usual / 2


async def test_price_of_gives_the_batch_price(autojump_clock):
    assert (await price_of(llm(batch=True, price=PRICE)))["output"] == 2000


@pytest.mark.parametrize("style", STYLES)
async def test_an_agent_with_tools_goes_round_by_round(style, autojump_clock):
    provider = Batches(look_first)
    results, _ = await run_job(provider, style, 5, subject=LOOKER)
    assert ({result.text for result in results}, provider.sizes) == ({"Seen."}, [5, 5])


async def test_separate_runs_share_a_batch(autojump_clock):
    provider = Batches()
    client = provider.client()

    async def ask(prompt):
        assert (await SUBJECT.run(prompt, llm=llm(batch=True), transport=client)).text == prompt.upper()

    async with trio.open_nursery() as nursery:
        for prompt in prompts(3):
            nursery.start_soon(ask, prompt)
    assert provider.sizes == [3]


@pytest.mark.parametrize("style", VENDORS)
async def test_a_refused_request_fails_alone_and_an_expired_or_broken_one_is_sent_again(style, autojump_clock):
    trouble = {"row 0": (400, "That is no prompt."), "row 1": "expired", "row 2": (500, "Oops.")}

    def answer(style, body):
        return next((trouble.pop(row) for row in list(trouble) if row in str(body)), None) or echo(style, body)

    provider = Batches(answer)
    results, spend = await run_job(provider, style, 4)
    assert [result.status for result in results] == ["error", "done", "done", "done"]
    assert "That is no prompt." in results[0].text
    assert (provider.sizes, spend) == ([4, 2], (3 * EACH, 0))


async def test_a_refused_form_of_request_is_changed_for_the_next_round(autojump_clock):
    def answer(style, body):
        refusal = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return (400, refusal) if "max_tokens" in body else echo(style, body)

    results, _ = await run_job(Batches(answer), "openai", 3, max_output_tokens=50, retries=0)
    assert {result.status for result in results} == {"done"}


@pytest.mark.parametrize("limit", ["MAX_REQUESTS", "MAX_BYTES"])
async def test_requests_past_the_size_of_a_batch_go_in_another(limit, monkeypatch, autojump_clock):
    monkeypatch.setattr(_batch, limit, 4 if limit == "MAX_REQUESTS" else 300)
    provider = Batches()
    results, _ = await run_job(provider, "openai", 10)
    assert {result.status for result in results} == {"done"}
    assert sum(provider.sizes) == 10 and max(provider.sizes) < 6


@pytest.mark.parametrize(
    ("style", "limits"),
    [("openai", {"max_queued": 6}), ("openai", {"max_bytes": 1500}), ("anthropic", {"max_bytes": 1500})],
)
async def test_a_batch_that_the_provider_has_no_room_for_is_split(style, limits, autojump_clock):
    provider = Batches(**limits)
    results, spend = await run_job(provider, style, 30, retries=0)
    assert [result.text for result in results] == [text.upper() for text in prompts(30)]
    assert (sum(provider.sizes), spend) == (30, (30 * EACH, 0))


async def test_a_queue_that_others_have_filled_ends_the_calls_with_the_reason_quota(autojump_clock):
    results, _ = await run_job(Batches(max_queued=0), "openai", 4)
    assert {(result.error.reason, "Enqueued token limit" in result.text) for result in results} == {("quota", True)}


async def test_an_endpoint_with_no_batch_api_fails_at_once(autojump_clock):
    results, spend = await run_job(lambda _: httpx.Response(404, text="Not found"), "openai", 2, store=Disk())
    assert ({result.error.reason for result in results}, spend[1]) == ({"address"}, 0)


async def test_a_batch_that_cannot_be_sent_fails_its_rows_before_the_other_rows_have_their_turn(autojump_clock):
    uploads = []

    def refuse(request):
        uploads.append(request)
        raise httpx.ConnectError("refused")

    transport = httpx.AsyncClient(transport=httpx.MockTransport(refuse))
    async with (
        AgentRuntime(llm=llm(batch=True, price=PRICE, retries=2), transport=transport) as rt,
        rt.map(SUBJECT, prompts(100), concurrency=100, budget=Budget(max_cost_usd=100)) as items,
    ):
        assert ((await anext(items)).result.error.reason, len(uploads)) == ("unreachable", 3)


@pytest.mark.parametrize("style", VENDORS)
async def test_a_batch_that_is_turned_away_for_a_moment_is_sent_once(style, autojump_clock):
    provider, refusals = Batches(), [httpx.Response(429, headers={"retry-after": "60"})] * 2

    def serve(request):
        return refusals.pop() if refusals and request.url.path.endswith("/batches") else provider(request)

    results, spend = await run_job(serve, style, 3, store=Disk(), retries=2)
    assert ([result.status for result in results], provider.sizes, spend) == (["done"] * 3, [3], (3 * EACH, 0))


async def test_a_transport_with_only_post_is_refused_by_name(autojump_clock):
    class Transport:
        def post(self, *_):
            raise AssertionError

    result = await SUBJECT.run("go", llm=llm(batch=True), transport=Transport())
    assert "batch" in result.text and "httpx.AsyncClient" in result.text


async def test_calls_reserve_against_a_cap_before_they_are_sent(autojump_clock):
    provider = Batches()
    budget = Budget(max_cost_usd=1)
    results, (spent, _) = await run_job(provider, "openai", 200, budget=budget, max_output_tokens=5)
    assert 1 - 2 * EACH <= spent <= 1 + EACH
    assert sum(provider.sizes) * EACH == spent == sum(result.status == "done" for result in results) * EACH
    assert max(provider.sizes) > 10


def replying_with(length_of):
    """A model whose reply to a prompt needs `length_of(its number)` tokens, and is cut at the request's limit."""

    def answer(style, body):
        needed = length_of(int(body["messages"][-1]["content"].split()[1]))
        tokens = min(needed, body.get("max_tokens") or body["max_completion_tokens"])
        reply = whole(style, "Whole." if tokens == needed else "Cu")
        reply["choices"][0]["finish_reason"] = "stop" if tokens == needed else "length"
        return reply | {"usage": {"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens}}

    return Batches(answer, checks=False)


@pytest.mark.parametrize(
    ("budget", "length_of", "batches"),
    [
        (Budget(max_cost_usd=0.5), lambda row: 20 + row % 9, 2),
        (Budget(max_tokens=60_000), lambda row: 20 + row % 9, 2),
        (Budget(max_cost_usd=20), lambda row: 2000 + row, 2),
        (Budget(max_cost_usd=0.5), lambda row: 200 if row % 100 == 50 else 20, 3),
        (Budget(max_cost_usd=1000), lambda row: 9000 if row == 250 else 20, 1),
    ],
    ids=["dollars", "tokens", "long replies", "a few are cut", "a far cap"],
)
async def test_under_a_cap_the_first_batch_shows_how_to_fit_the_rest(budget, length_of, batches, autojump_clock):
    provider = replying_with(length_of)
    results, _ = await run_job(provider, "openai", 400, budget=budget, price={"input": 3, "output": 15})
    assert ([result.text for result in results], len(provider.sizes)) == (["Whole."] * 400, batches)


async def test_a_cap_holds_when_later_replies_are_far_longer_than_the_first(autojump_clock):
    provider, price = replying_with(lambda row: 20 if row < 20 else 5000), {"input": 3, "output": 15}
    _, (spent, _) = await run_job(provider, "openai", 400, budget=Budget(max_cost_usd=0.5), price=price)
    assert 0.45 < spent <= 0.502


@pytest.mark.parametrize("kills", [True, False], ids=["kill", "ctrl-c"])
@pytest.mark.parametrize("style", VENDORS)
async def test_a_job_that_is_cut_at_any_step_sends_and_is_charged_nothing_twice(style, kills, autojump_clock):
    for step in itertools.count():
        provider, moments = Batches(look_first), itertools.count()
        options = {"subject": LOOKER, "store": Disk(), "budget": Budget(max_cost_usd=500), "max_output_tokens": 5}
        if not await cut_job(provider, style, 3, lambda _: next(moments) == step, kills=kills, **options):  # noqa: B023
            break
        results, spend = await run_job(provider, style, 3, **options)
        assert [result.text for result in results] == ["Seen."] * 3
        assert (sum(provider.sizes), spend) == (6, (6 * EACH, 0)), step
    assert step >= 16


async def test_a_cap_holds_when_new_calls_come_before_those_that_are_collected(autojump_clock):
    provider, disk = Batches(), Disk()
    options = {"store": disk, "budget": Budget(max_cost_usd=1), "max_output_tokens": 5}
    await cut_job(
        provider, "openai", 200, lambda request: len(provider.batches) == 2 and polling(request), kills=True, **options
    )
    _, (spent, estimated) = await run_job(provider, "openai", 200, **options)
    assert (sum(provider.sizes) * EACH, estimated) == (spent, 0) and spent <= 1 + EACH


@pytest.mark.parametrize("style", VENDORS)
async def test_a_batch_whose_creation_got_no_answer_is_found_among_others(style, autojump_clock):
    provider = Batches()

    def serve(request):
        response = provider(request)
        if request.method == "POST" and request.url.path.endswith("/batches"):
            ours = provider.batches.pop("batch_0")
            for number in range(5):  # of the same size, and as recent
                requests = {f"other-{id}": body for id, body in ours["requests"].items()}
                provider.batches[f"other_{number}"] = ours | {"id": f"other_{number}", "requests": requests}
                provider.batches[f"other_{number}"]["asked"] = ours["asked"] | {"metadata": None}
            provider.batches = {"batch_0": ours} | provider.batches
            raise httpx.ReadError("reset")
        return response

    results, _ = await run_job(serve, style, 2, retries=0)
    assert ([result.text for result in results], len(provider.batches)) == (["ROW 0", "ROW 1"], 6)


async def test_any_number_of_kills_during_the_wait_lose_no_batch(autojump_clock):
    provider, disk = Batches(polls=20), Disk()
    for _ in range(7):
        await cut_job(provider, "openai", 1, polling, kills=True, store=disk)
    [result], _ = await run_job(provider, "openai", 1, store=disk)
    assert (result.status, provider.sizes) == ("done", [1])


async def test_a_wrong_key_after_a_restart_does_not_give_the_batch_up(caplog, autojump_clock):
    provider, disk = Batches(), Disk()
    await cut_job(provider, "openai", 2, polling, kills=True, store=disk)
    with trio.move_on_after(3600):
        refusal = {"error": {"message": "Incorrect API key: sk-mistyped"}}
        await run_job(lambda _: httpx.Response(401, json=refusal), "openai", 2, store=disk, api_key="sk-mistyped")
    assert "Incorrect API key: [redacted]" in caplog.text
    results, _ = await run_job(provider, "openai", 2, store=disk)
    assert ({result.status for result in results}, provider.sizes) == ({"done"}, [2])


async def test_a_batch_is_collected_even_without_the_setting(autojump_clock):
    provider, disk = Batches(), Disk()
    await cut_job(provider, "anthropic", 9, polling, kills=True, store=disk)
    _, spend = await run_job(provider, "anthropic", 9, store=disk, batch=False, concurrency=2)
    assert (provider.sizes, spend) == ([9], (9 * EACH, 0))
    assert provider.batches["batch_0"]["polls"] == 2  # it is not read again for each two calls


@pytest.mark.parametrize("style", VENDORS)
async def test_cancelling_collects_what_had_finished_and_the_rest_can_run_later(style, autojump_clock):
    provider, disk = Batches(polls=50), Disk()
    await cut_job(provider, style, 3, polling, kills=False, store=disk)
    results, spend = await run_job(provider, style, 4, store=disk, batch="cancel")
    assert sorted(result.status for result in results) == ["done", "error", "error", "error"]
    assert (provider.sizes, spend) == ([3], (EACH, 0))
    results, _ = await run_job(provider, style, 4, store=disk)
    assert ({result.status for result in results}, provider.sizes) == ({"done"}, [3, 3])


@pytest.mark.parametrize("style", VENDORS)
async def test_with_no_store_a_batch_does_not_outlive_its_calls(style, autojump_clock):
    provider = Batches()
    await cut_job(provider, style, 3, polling, kills=False)
    assert [batch["state"] for batch in provider.batches.values()] == ["cancelling"]


@pytest.mark.parametrize("store", [None, Disk])
async def test_a_call_that_a_limit_stops_cancels_its_batch_and_is_charged_an_estimate(store, autojump_clock):
    provider = Batches(polls=1000)
    [result], _ = await run_job(provider, "openai", 1, budget=Budget(max_wall_ms=60_000), store=store and store())
    assert (result.limit, provider.batches["batch_0"]["state"]) == ("maxWallMs", "cancelling")
    assert result.estimated_tokens > 0


async def test_progress_is_logged_when_it_changes(caplog, autojump_clock):
    caplog.set_level(logging.INFO, "toolnexus.batches")
    await run_job(Batches(polls=9), "openai", 3)
    assert caplog.messages == [
        "Batch batch_0: in progress, 0 of 3 finished",
        "Batch batch_0: completed, 3 of 3 finished",
    ]


@pytest.mark.parametrize("style", VENDORS)
def test_a_batch_goes_over_a_real_connection_under_asyncio_with_a_fresh_key_each_time(style, monkeypatch):
    monkeypatch.setattr(_batch, "QUIET_SECONDS", 0)
    provider, keys, seen = Batches(polls=1), map(str, itertools.count()), []

    def serve(request):
        seen.append(request.headers.get("x-api-key") or request.headers["authorization"].removeprefix("Bearer "))
        return provider(request)

    with on_loopback(serve) as url:
        result = asyncio.run(SUBJECT.run("go", llm=llm(style, base_url=url, batch=True, api_key=lambda: next(keys))))
    assert (result.text, seen) == ("GO", [str(number) for number in range(3 + (style == "openai"))])
