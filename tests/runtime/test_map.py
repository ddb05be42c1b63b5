import gc
import itertools

import pytest
import trio
from support.cast import echo, living_tasks, member, nap, roles, runtime, till, yes
from support.workflow_kit import DyingStore

from toolnexus import ConfigError, ProviderError
from toolnexus._journal._state import AgentState
from toolnexus.agents import AgentRuntime, Budget, agent
from toolnexus.stores import SqliteStore, StoreError
from toolnexus.testing import ScriptedModel, tool_call

A = member("a", nap)
NAP = [lambda request: tool_call("nap", seconds=float(echo(request))), echo]


async def collect(rt, prompts, **options):
    async with rt.map("a", prompts, **options) as results:
        return [item async for item in results], results.limit


async def test_items_come_as_they_finish_and_a_slow_one_stalls_nobody(autojump_clock):
    async def prompts():
        for prompt in "9121":
            yield prompt

    async with runtime(A, NAP) as rt:
        items, limit = await collect(rt, prompts(), concurrency=2)
        assert [(item.index, item.result.text) for item in items] == [(n, f"slept {'9121'[n]}") for n in (1, 2, 3, 0)]
        assert (limit, trio.current_time(), rt.get("root/map.1").state) == (None, 9, "closed")


async def test_input_is_read_lazily_and_leaving_cancels_the_rest(autojump_clock):
    numbers = itertools.count(1)
    async with runtime(A, NAP) as rt:
        before = living_tasks()
        async with rt.map("a", map(str, numbers), concurrency=5) as results:
            assert (await anext(results)).prompt == "1"
        assert (living_tasks(), {view.state for view in rt.list()}) == (before, {"closed"})
    assert next(numbers) <= 7


@pytest.mark.parametrize(
    ("budget", "limit"),
    [
        (Budget(max_tokens=200), "maxTokens"),
        (Budget(max_wall_ms=2500), "maxWallMs"),
        (Budget(max_tool_calls=7), "maxToolCalls"),
        (Budget(max_children=7), "maxChildren"),
    ],
)
async def test_a_spent_budget_ends_the_started_items_and_reads_no_more(budget, limit, autojump_clock):
    numbers = itertools.count()
    async with runtime(A, NAP) as rt:
        items, stopped_by = await collect(rt, ("1" for _ in numbers), concurrency=3, budget=budget)
    assert stopped_by == limit and sorted(item.index for item in items) == list(range(next(numbers)))
    assert {item.result.limit for item in items} <= {None, limit}


async def test_retries_carry_on_the_transcript():
    pay, paid = till()
    steps = iter([ValueError(), ValueError(), "ok"])
    model = ScriptedModel([tool_call("pay", amount=1), lambda request: next(steps)])
    async with runtime(member("a", pay), model) as rt:
        [item], _ = await collect(rt, ["go"], retries=2)
    assert (item.result.text, paid, roles(model.requests[-1]["messages"])) == ("ok", [1], ["user", "assistant", "tool"])


async def test_a_parked_item_is_yielded_and_can_be_resumed_after_the_block():
    async with runtime(member("a", till(approval=True)[0]), [tool_call("pay", amount=1), echo]) as rt:
        [item], _ = await collect(rt, ["go"])
        assert (await rt.resume(yes(item.result.pending))).text == "paid 1"


async def test_an_error_in_the_input_comes_after_the_items_before_it():
    async with runtime(A, [echo]) as rt, rt.map("a", ["one", 2, "three"]) as results:
        assert (await anext(results)).result.text == "one"
        with pytest.raises(ConfigError, match="prompt must be a string"):
            await anext(results)


async def test_mistakes_are_named():
    async with runtime(A, [echo]) as rt:
        with pytest.warns(UserWarning, match="max_concurrent_turns"):
            await collect(rt, [], concurrency=65)
        with pytest.raises(ConfigError, match="iterable of strings"):
            await collect(rt, "one prompt")
        with pytest.raises(ConfigError, match="needs a store"):
            await collect(rt, [], job="j")


async def test_a_named_job_runs_only_what_is_left_or_has_changed(tmp_path):
    stored = {"store": SqliteStore(tmp_path / "runs.db"), "run_id": "r", "keep_closed": 0}
    first = ScriptedModel([lambda request: ValueError() if echo(request) == "b" else echo(request)])
    async with runtime(A, first, **stored) as rt:
        await collect(rt, ["a", "b", "c"], job="j")
    second = ScriptedModel([echo])
    async with runtime(A, second, **stored) as rt:
        for _ in range(2):
            items, _ = await collect(rt, ["a", "b", "X", "d"], job="j")
            assert {item.index: item.result.text for item in items} == dict(enumerate("abXd"))
    assert sorted(map(echo, second.requests)) == ["X", "b", "d"]


async def test_a_job_that_its_budget_stopped_goes_on_under_a_larger_one(tmp_path):
    pay, paid = till()
    model = ScriptedModel([lambda request: tool_call("pay", amount=int(echo(request))), echo])
    for cap, limit in (100, "maxTokens"), (10_000, None):
        async with runtime(member("a", pay), model, store=SqliteStore(tmp_path / "runs.db"), run_id="r") as rt:
            items, stopped_by = await collect(rt, map(str, range(6)), job="j", budget=Budget(max_tokens=cap))
            assert stopped_by == limit
    assert len(paid) == len(set(paid)) and [item.result.status for item in items] == ["done"] * 6


@pytest.mark.parametrize("budget", [Budget(max_children=3), Budget(max_tokens=45)])
async def test_a_budget_that_just_suffices_is_no_limit(budget):
    async with runtime(A, [echo]) as rt:
        items, limit = await collect(rt, list("abc"), budget=budget)
    assert ([item.result.status for item in items], limit) == (["done"] * 3, None)


async def test_interrupting_a_map_ends_its_items_and_its_reading(autojump_clock):
    async with runtime(A, NAP) as rt, rt.map("a", itertools.repeat("9"), concurrency=2) as results:
        await trio.sleep(1)
        rt.interrupt(rt.get("root/map.1"))
        assert [item.result.status async for item in results] == ["interrupted"] * 2


def job_runner(tmp_path, model, top=A, **stored):
    """Runs the job "j" in a runtime of its own, and gives the results by index and the model's new requests."""

    async def run(prompts, top=top, **options):
        model.requests.clear()
        async with runtime(top, model, store=SqliteStore(tmp_path / "runs.db"), run_id="r", **stored) as rt:
            items, _ = await collect(rt, prompts, job="j", **options)
        return [item.result for item in sorted(items, key=lambda item: item.index)], list(model.requests)

    return run


@pytest.mark.parametrize("key", [lambda prompt: prompt[0], lambda prompt: None], ids=["named", "by prompt"])
@pytest.mark.parametrize("keyed_at_first", [True, False])
async def test_with_keys_a_job_pays_only_for_what_changed(tmp_path, key, keyed_at_first):
    run = job_runner(tmp_path, ScriptedModel([echo]), keep_closed=1)
    await run(["a1", "b1", "c1", "d1"], key=key if keyed_at_first else None)
    for new in ["c2", "e1"], []:
        results, asked = await run(["e1", "d1", "c2", "b1"], key=key)
        assert ([result.text for result in results], sorted(map(echo, asked))) == (["e1", "d1", "c2", "b1"], new)


@pytest.mark.parametrize("named", [True, False])
async def test_items_with_one_prompt_each_keep_an_answer_of_their_own(tmp_path, named):
    numbers = itertools.count()
    run = job_runner(tmp_path, ScriptedModel([lambda _: str(next(numbers))]))
    for names, texts in ("ab", "01"), ("cba", "210" if named else "012"), ("abc", "012"):
        keys = iter(names)
        results, _ = await run(
            ["go"] * len(names), key=lambda _, keys=keys: next(keys) if named else None, concurrency=1
        )
        assert "".join(result.text for result in results) == texts


@pytest.mark.parametrize(
    ("key", "message"),
    [(len, "index 0 and 2 have the same key, '1'"), (str.split, "index 0 must be a name"), ("id", "a function")],
)
async def test_a_key_that_cannot_name_an_item_is_refused(key, message):
    async with runtime(A, [echo]) as rt:
        with pytest.raises(ConfigError, match=message):
            await collect(rt, ["a", "bb", "c"], key=key)


@pytest.mark.parametrize("key", [None, lambda prompt: "the one", lambda prompt: None])
async def test_the_request_of_an_item_whose_prompt_has_changed_is_withdrawn(tmp_path, key):
    model = ScriptedModel([lambda request: tool_call("pay", amount=int(echo(request)))])
    run = job_runner(tmp_path, model, member("a", till(approval=True)[0]))
    for prompt in "12":
        await run([prompt], key=key)
    assert [each.request.args for each in await SqliteStore(tmp_path / "runs.db").pending()] == [{"amount": 2}]


async def test_an_item_with_no_valid_answer_is_tried_afresh_and_every_try_is_counted(tmp_path):
    answers = iter(["one", "two", "three", "four", 5])
    model = ScriptedModel([lambda _: tool_call("final_result", value=next(answers))] * 2)
    run = job_runner(tmp_path, model, member("a", output=int, max_invalid_outputs=2))
    [result], asked = await run(["go"], retries=1)
    assert (result.status, result.limit, result.total_tokens) == ("incomplete", "output", 60)
    assert [len(request["messages"]) for request in asked] == [1, 3, 1, 3] and "Expected `int`" in result.text
    for lengths in [1], []:
        [result], asked = await run(["go"])
        assert (result.output, result.total_tokens, result.usage.input_tokens) == (5, 75, 50)
        assert [len(request["messages"]) for request in asked] == lengths


async def test_an_answer_that_the_output_type_no_longer_fits_is_asked_for_again(tmp_path):
    run = job_runner(tmp_path, ScriptedModel([lambda r: tool_call("final_result", n=1) if r["tools"] else "One."]))
    await run(["go"], member("a"))
    [result], [request] = await run(["go"], member("a", output={"properties": {"n": {"type": "integer"}}}))
    assert (result.output, roles(request["messages"])) == ({"n": 1}, ["user"])


def by_soul(request):
    return request["messages"][0]["content"]


async def test_a_job_asks_again_under_a_new_recipe_and_goes_back_for_free(tmp_path):
    run = job_runner(tmp_path, ScriptedModel([by_soul]))
    for soul, calls in ("French", 1), ("German", 1), ("French", 0):
        [result], asked = await run(["go"], member("a", soul=soul))
        assert (result.text, len(asked)) == (soul, calls)


async def test_a_stale_answer_is_kept_when_asked_even_if_it_no_longer_fits(tmp_path):
    run = job_runner(tmp_path, ScriptedModel(["One."]))
    await run(["go"], member("a"))
    [result], asked = await run(["go"], member("a", output=int), keep_stale=True)
    assert (result.text, result.output, asked) == ("One.", None, [])


async def test_asking_again_replaces_an_answer_only_with_a_new_one(tmp_path):
    replies = iter(["first", "other", ProviderError("down"), "second"])
    run = job_runner(tmp_path, ScriptedModel([lambda _: next(replies)]))
    await run(["a", "b"], concurrency=1)
    for given, kept in ("down", "first"), ("second", "second"):
        results, _ = await run(["a", "b"], again=lambda prompt: prompt == "a")
        assert [result.text for result in results] == [given, "other"]
        results, asked = await run(["a", "b"])
        assert (results[0].text, asked) == (kept, [])


async def test_an_item_that_its_own_limit_stopped_is_tried_again_only_under_another(tmp_path):
    model = ScriptedModel([tool_call("pay", amount=1), "paid"])
    run = job_runner(tmp_path, model)
    for max_turns, status, calls in (1, "incomplete", 1), (1, "incomplete", 0), (2, "done", 1):
        [result], asked = await run(["go"], member("a", till()[0], budget=Budget(max_turns=max_turns)))
        assert (result.status, len(asked)) == (status, calls)


async def test_recall_gives_the_answers_of_a_job_and_asks_nothing(tmp_path):
    await job_runner(tmp_path, ScriptedModel([echo]))(["a", "b"])
    model, other = ScriptedModel(["never"]), member("a", soul="Be brief.")
    async with runtime(other, model, store=SqliteStore(tmp_path / "runs.db"), run_id="r") as rt:
        for keep_stale, expected in (False, []), (True, [(1, "b", True)]):
            async with rt.recall(other, ["new", "b"], job="j", keep_stale=keep_stale) as items:
                assert [(item.index, item.result.text, item.stale) async for item in items] == expected
    assert not model.requests


async def test_resuming_a_job_holds_no_more_items_than_a_runtime_keeps(tmp_path):
    stored, held = {"store": SqliteStore(tmp_path / "runs.db"), "run_id": "r", "keep_closed": 5}, []

    def prompts():
        gc.collect()
        held.append(sum(type(each) is AgentState and each.name == "counted" for each in gc.get_objects()))
        yield from map(str, range(200))

    for _ in range(2):
        async with runtime(member("counted"), [echo], **stored) as rt, rt.map("counted", prompts(), job="j") as items:
            assert {item.result.text async for item in items} == set(map(str, range(200)))
    assert held[1] <= 10


async def test_a_record_for_an_item_that_closed_long_ago_does_not_damage_the_job(tmp_path):
    async with runtime(A, [echo], store=SqliteStore(tmp_path / "runs.db"), run_id="r") as rt:
        await collect(rt, list("abc"), job="j")
        rt.extend(rt.get("root/map.1/a.1"), Budget(max_turns=1))
    results, asked = await job_runner(tmp_path, ScriptedModel([echo]), keep_closed=0)(list("abc"))
    assert ([result.text for result in results], asked) == (list("abc"), [])


async def test_a_job_does_not_recall_an_answer_that_a_failed_write_has_lost():
    def model(request):
        store.die()
        return {"content": "unsaved"}

    store, solo = DyingStore(), agent("solo", does="answers")
    async with AgentRuntime(store=store, in_process=model) as rt:
        async with rt.map(solo, ["a"], job="j") as results:
            assert [item.result.status async for item in results] == ["error"]
        with pytest.raises(StoreError):
            async with rt.map(solo, ["a"], job="j") as results:
                await anext(results)
