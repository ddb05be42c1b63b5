"""Under a cap, a model call has an output limit that it has reserved."""

from decimal import Decimal

import httpx
import pytest
import trio
from support.cast import member
from support.model_wires import STYLES, Script, failing, llm, streamed, whole

from toolnexus.agents import AgentRuntime, Allowance, Budget, agent

WRITER = agent("writer", does="writes")
FAR = Budget(max_tokens=10**9)


class Talker:
    """A model that wants `length(n)` tokens for its nth reply, obeys its limit, and takes a second."""

    def __init__(self, length, prompt_tokens=100):
        self.length, self.prompt_tokens = length, prompt_tokens
        self.limits, self.tokens, self.usd = [], 0, Decimal(0)

    async def __call__(self, request):
        self.limits.append(limit := request.get("max_output_tokens"))
        wanted = self.length(len(self.limits))
        output = min(wanted, limit or wanted)
        cost = Decimal(self.prompt_tokens * 3 + output * 15) / 10**6
        self.tokens, self.usd = self.tokens + self.prompt_tokens + output, self.usd + cost
        await trio.sleep(1)
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": output, "cost": cost}
        return {"content": "whole" if output == wanted else "cut", "usage": usage}


async def job(model, rows=100, prompt="go", **options):
    async with AgentRuntime(in_process=model) as rt, rt.map(WRITER, [prompt] * rows, **options) as results:
        return [each async for each in results]


def limit_in(payload):
    return payload.get("max_tokens") or payload.get("max_output_tokens")


def cut_short(style):
    def reply(payload):
        body = whole(style, "cut")
        if style == "openai":
            body["choices"][0]["finish_reason"] = "length"
        elif style == "anthropic":
            body["stop_reason"] = "max_tokens"
        else:
            body |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return httpx.Response(200, json=body)

    return reply


@pytest.mark.parametrize("as_allowance", [False, True])
@pytest.mark.parametrize("caps", [{"max_tokens": 50_000}, {"max_cost_usd": 0.75}], ids=["tokens", "dollars"])
async def test_a_cap_holds_when_the_first_reply_is_short(autojump_clock, caps, as_allowance):
    model = Talker(lambda number: 20 if number == 1 else 8000)
    await job(model, **{"allowances": [Allowance("a", **caps)]} if as_allowance else {"budget": Budget(**caps)})
    assert 40_000 < model.tokens < 52_000


async def test_a_cap_holds_when_every_character_is_a_token(autojump_clock):
    model = Talker(lambda _: 10, prompt_tokens=20_000)
    await job(model, prompt="語" * 20_000, budget=Budget(max_tokens=200_000))
    assert model.tokens <= 200_000 + 20_010


@pytest.mark.parametrize("caps", [{"max_tokens": 10**8}, {"max_cost_usd": 10_000}], ids=["tokens", "dollars"])
async def test_a_far_cap_does_not_slow_a_job(autojump_clock, caps):
    model = Talker(lambda _: 8000)
    await job(model, rows=64, budget=Budget(**caps))
    assert (trio.current_time(), len(model.limits)) == (2, 64)


async def test_a_call_under_no_cap_has_no_limit(autojump_clock):
    await WRITER.run("go", in_process=(model := Talker(lambda _: 5)))
    assert model.limits == [None]


@pytest.mark.parametrize("length", [9000, 25_000])
async def test_an_agent_that_is_alone_under_its_cap_gets_all_the_room(autojump_clock, length):
    model = Talker(lambda _: length)
    result = await WRITER.run("go", in_process=model, budget=Budget(max_tokens=length + 1000))
    assert (result.text, len(model.limits)) == ("whole", 1)


async def test_a_cut_reply_is_asked_again_with_more_room(autojump_clock):
    result, events = await streamed(WRITER, in_process=(model := Talker(lambda _: 50_000)), budget=FAR)
    assert (result.status, result.turns, result.total_tokens) == ("done", 1, model.tokens)
    assert [each["content"] for each in result.messages] == ["go", "whole"]
    assert [event.type for event in events].count("retry") == 1


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"budget": Budget(max_tokens=5000)}, "maxTokens"),
        ({"budget": Budget(max_tokens=30_000)}, "maxTokens"),
        ({"budget": Budget(max_cost_usd=0.4)}, "maxCost"),
    ],
)
async def test_a_cut_reply_with_no_more_room_names_the_cap(autojump_clock, options, limit):
    result = await WRITER.run("go", in_process=(model := Talker(lambda _: 50_000)), **options)
    assert (result.status, result.limit, result.text, len(model.limits)) == ("incomplete", limit, "cut", 1)


async def test_a_cut_reply_with_no_more_room_names_the_allowance(autojump_clock):
    result = await WRITER.run("go", in_process=Talker(lambda _: 50_000), allowances=[Allowance("a", max_tokens=7000)])
    assert (result.status, result.limit) == ("incomplete", "allowance")


async def test_on_budget_can_make_room_for_a_cut_reply(autojump_clock):
    model, budget = Talker(lambda _: 40_000), Budget(max_tokens=30_000)
    result = await WRITER.run("go", in_process=model, budget=budget, on_budget=lambda _: budget)
    assert (result.status, result.text) == ("done", "whole")


async def test_an_in_process_function_can_say_that_its_reply_was_cut():
    result = await WRITER.run("go", in_process=lambda _: {"content": "cu", "finish_reason": "length"})
    assert (result.limit, result.text) == ("maxOutputTokens", "cu")


@pytest.mark.parametrize("style", STYLES)
async def test_every_wire_format_carries_the_limit(style):
    script = Script(cut_short(style), whole(style, "whole"))
    result = await WRITER.run("go", llm=llm(style), transport=script, budget=FAR)
    assert (result.text, list(map(limit_in, script.payloads))) == ("whole", [16_384, 65_536])


@pytest.mark.parametrize("own", [{"max_output_tokens": 77}, {"request_params": {"max_tokens": 77}}])
async def test_a_reply_that_the_users_own_limit_cut_is_not_asked_again(own):
    script = Script(cut_short("openai"))
    result = await WRITER.run("go", llm=llm(**own), transport=script, budget=FAR)
    assert (result.limit, list(map(limit_in, script.payloads))) == ("maxOutputTokens", [77])


async def test_a_reply_that_is_cut_again_below_its_limit_is_not_asked_a_third_time():
    result = await WRITER.run("go", llm=llm(), transport=(script := Script(cut_short("openai"))), budget=FAR)
    assert (result.limit, len(script.requests)) == ("maxOutputTokens", 2)


async def test_the_limit_is_above_a_thinking_budget():
    script, thinks = Script(whole("anthropic", "ok")), {"thinking": {"type": "enabled", "budget_tokens": 20_000}}
    await WRITER.run("go", llm=llm("anthropic", request_params=thinks), transport=script, budget=Budget(max_tokens=900))
    assert limit_in(script.payloads[0]) > 20_000


@pytest.mark.parametrize(
    "refusal",
    [
        "max_tokens is too large: 16384. This model supports at most 4096 completion tokens",
        "This model's maximum context length is 8192 tokens. However, you requested 16390 tokens",
    ],
)
async def test_a_limit_above_the_models_maximum_is_refused_only_once(autojump_clock, refusal):
    script = Script(failing(400, refusal), whole("openai", "ok"))
    for _ in range(2):
        assert (await WRITER.run("go", llm=llm(), transport=script, budget=FAR)).text == "ok"
    await WRITER.run("go", llm=llm(), transport=script, budget=Budget(max_tokens=1000))
    assert [bool(limit_in(payload)) for payload in script.payloads] == [True, False, False, True]


async def test_a_first_call_under_a_near_cap_leaves_room_for_an_agent_whose_calls_are_known(autojump_clock):
    async def model(request):
        await trio.sleep(100 if request["model"] == "new" else 1)
        return {"content": "ok", "usage": {"prompt_tokens": 500, "completion_tokens": 500, "cost": 0.01}}

    async with AgentRuntime(in_process=model, budget=Budget(max_cost_usd=5)) as rt, trio.open_nursery() as nursery:
        await rt.run(known := member("known"), "go")
        nursery.start_soon(rt.run, member("new"), "go")
        await trio.sleep(1)
        await rt.run(known, "go")
        assert trio.current_time() == 3
