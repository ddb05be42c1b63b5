import contextlib
import decimal
import random
from decimal import Decimal

import pytest
import trio
from stores.kit import process

from toolnexus._values._allowance import Claim, InMemory
from toolnexus._values._quote import CostHistory, Demand, Quote, Rates
from toolnexus.agents import Allowance, agent
from toolnexus.stores import Spend, open_store

CENT = Decimal("0.01")


def claim(allowances, prompt=1, output=1, usd_per_token=None):
    rates = usd_per_token and Rates(usd_per_token, usd_per_token)
    return Claim(allowances, Quote(Demand(prompt, output, rates), [CostHistory()]))


async def test_a_store_keeps_the_books_as_memory_does(store):
    dice = random.Random(1)
    caps = [Allowance("a\0%\ud800", max_tokens=2000), Allowance("b" * 1024, max_cost_usd=3)]
    held, seen = [], set()
    for _ in range(200):
        if held and dice.random() < 0.4:
            books, theirs, ours = held.pop(dice.randrange(len(held)))
            cost = dice.randrange(100), CENT * dice.randrange(15)
            await books._settle(theirs, *cost)
            await store._settle(ours, *cost)
            continue
        some = dice.sample(caps, dice.randint(1, 2))
        size = dice.choice([5, 50, 200]), dice.choice([None, 5, 200]), dice.choice([None, CENT / 10, CENT])
        theirs = await (books := InMemory(some))._reserve(claim(some, *size))
        ours = await store._reserve(claim(some, *size))
        if theirs is None or isinstance(theirs, str):
            assert ours == theirs
            seen.add(type(theirs))
        else:
            assert not (ours is None or isinstance(ours, str))
            held.append((books, theirs, ours))
    for _, _, ours in held:
        await store._settle(ours, 0, Decimal(0))
    assert seen == {str, type(None)}
    assert [await store.spent(each.name) for each in caps] == [Spend(each.tokens, each.cost_usd) for each in caps]


async def test_sums_are_exact_and_outlast_the_runs(store, where):
    def model(request):
        return {"content": "hi", "usage": {"prompt_tokens": 7, "completion_tokens": 3, "cost": 0.1}}

    assert await store.spent("acme") == Spend(0, Decimal(0))
    clerk, tenant = agent("clerk", does="greets"), Allowance("acme", max_cost_usd=0.3)
    results = [await clerk.run("hi", in_process=model, store=store, allowances=[tenant]) for _ in range(4)]
    assert [result.limit for result in results] == [None, None, None, "allowance"]
    assert await store.prune(older_than_ms=0) == 4
    async with open_store(where) as other:
        assert await other.spent("acme") == Spend(30, Decimal("0.3"))
    with decimal.localcontext(prec=2):
        await store._settle(await store._reserve(claim([Allowance("acme", max_tokens=99)])), 10**30, Decimal("1e-30"))
    assert await store.spent("acme") == Spend(2**63 - 1, Decimal("0.300000000000000000000000000001"))


HANGS_IN_A_CALL = """
    from toolnexus.agents import Allowance, agent

    async def model(request):
        print(request["max_output_tokens"])
        await trio.sleep_forever()

    await agent("a", does="a").run("", in_process=model, store=store, allowances=[Allowance("acme", max_tokens=9000)])
"""


async def test_a_call_in_flight_at_a_kill_is_charged_its_estimate(store, where):
    with process(HANGS_IN_A_CALL, where) as owner:
        estimate = int(owner.stdout.readline()) + 5  # and the prompt
        assert await store.spent("acme") == Spend()
    with trio.fail_after(20):
        while await store.spent("acme") != Spend(estimate):  # noqa: ASYNC110
            await trio.sleep(0.02)
    reservation = await store._reserve(claim([Allowance("acme", max_tokens=9000)], output=4500))
    await store._settle(reservation, 5, CENT)
    assert await store.spent("acme") == Spend(estimate + 5, CENT)


async def test_a_call_that_was_taken_for_lost_swaps_its_estimate_for_its_bill(store):
    tenant = [Allowance("acme", max_tokens=1000)]
    reservation = await store._reserve(claim(tenant, output=999))
    await store._unlock(reservation.session, reservation.lock)  # as when the server restarts
    assert await store._reserve(claim(tenant)) == "acme"
    assert await store._in_lock_thread("open", lambda: store._acquire(reservation.lock, create=False))
    await store._settle(reservation, 30, CENT)
    assert await store.spent("acme") == Spend(30, CENT)


FIFTY_RUNS = """
    from toolnexus.agents import Allowance, agent

    async def model(request):
        print("call")
        await trio.sleep(float(sys.argv[2]))
        return {"content": "hi", "usage": {"prompt_tokens": 7, "completion_tokens": 3, "cost": 0.01}}

    async def run():
        tenant = Allowance("acme", max_cost_usd=1.005)
        result = await agent("clerk", does="greets").run("hi", in_process=model, store=store, allowances=[tenant])
        print(result.limit or result.status)

    print("ready")
    sys.stdin.readline()
    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(run)
"""


@pytest.mark.slow
@pytest.mark.parametrize("with_a_kill", [False, True])
async def test_200_runs_in_four_processes_overshoot_by_one_call_at_most(store, where, with_a_kill):
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(process(FIFTY_RUNS, where, 0.05)) for _ in range(4 - with_a_kill)]
        assert all(child.stdout.readline() == "ready\n" for child in children)
        if with_a_kill:  # its first call is of unknown size, so no other first call can start
            victim = stack.enter_context(process(FIFTY_RUNS, where, 3600))
            victim.stdin.write("go\n")
            assert [victim.stdout.readline() for _ in range(2)] == ["ready\n", "call\n"]
        for child in children:
            child.stdin.write("go\n")
        if with_a_kill:
            with trio.fail_after(60):
                while len(await store.runs()) < 200:  # noqa: ASYNC110
                    await trio.sleep(0.05)
            assert await store.spent("acme") == Spend()
            victim.kill()
        lines = [line for child in children for line in child.communicate(timeout=60)[0].split()]
    calls, spent = lines.count("call"), await store.spent("acme")
    assert sorted(lines) == ["allowance"] * (50 * len(children) - calls) + ["call"] * calls + ["done"] * calls
    assert 100.5 <= spent.cost_usd / CENT < 101.5
    lost = Spend(spent.tokens - 10 * calls, spent.cost_usd - calls * CENT)  # the victim's call is charged a guess
    assert (lost.tokens > 0 and 0 < lost.cost_usd < 51 * CENT) if with_a_kill else lost == Spend()
