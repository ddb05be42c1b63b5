import contextlib
import math
import os
import time

import pytest
from stores.kit import journal_of, process, request, sql, write

from toolnexus import ConfigError, Request
from toolnexus._journal._codec import encode_request
from toolnexus.agents import AgentRuntime, Budget, Flow, agent, workflow
from toolnexus.stores import StoreError, _pruning
from toolnexus.stores._tables import Run

DAY_MS = 86_400_000


async def ids(store):
    return [info.run_id for info in await store.runs()]


async def test_only_old_runs_with_no_owner_and_no_request_go(store, where):
    for run_id in "x/old", "x/new", "x/here", "x/there", "y/old":
        await write(store, run_id)
    await write(store, "x/cut", status="running")
    await write(store, "x/asks", status="running", requests={"r": request("r")})
    sql(where, "UPDATE toolnexus_runs SET created = 0")
    sql(where, "UPDATE toolnexus_runs SET updated = updated - 2 * 86400 WHERE run <> ?", Run("x/new").key)
    with process("await store.open('x/there'); print('held'); sys.stdin.readline()", where) as owner:
        assert owner.stdout.readline() == "held\n"
        async with contextlib.aclosing(await store.open("x/here")) as journal:
            assert await store.prune(older_than_ms=3 * DAY_MS) == await store.prune(older_than_ms=math.inf) == 0
            assert await store.prune(older_than_ms=DAY_MS, prefix="x/", unfinished=True) == 2
            await journal.append([b"1"], status="done", requests={})
    assert sorted(await ids(store)) == ["x/asks", "x/here", "x/new", "x/there", "y/old"]
    assert await journal_of(store, "x/old") == []


async def test_an_unfinished_run_stays_unless_asked(store):
    for status in "running", "idle", "done", "error", "interrupted":
        await write(store, status, status=status)
    assert (await store.prune(older_than_ms=0), await ids(store)) == (3, ["running", "idle"])
    assert (await store.prune(older_than_ms=0, unfinished=True), await ids(store)) == (2, [])


def echo(request):
    if request["messages"][-1]["content"] == "fail":
        raise ValueError("down")
    return {"content": "ok", "usage": {"prompt_tokens": 500, "completion_tokens": 500}}


async def run_job(store, prompts, take=None, **options):
    runtime = AgentRuntime(store=store, run_id="job", in_process=echo)
    async with runtime as rt, rt.map(agent("a", does="x"), prompts, job="j", concurrency=1, **options) as items:
        async for item in items:
            if item.index == take:
                break


@pytest.mark.parametrize(
    ("prompts", "how"),
    [("abc", {"budget": Budget(max_tokens=1000)}), ("abc", {"take": 0}), ("a", {"partial": True}), (["fail", "b"], {})],
    ids=["cap", "left early", "partial", "failed item"],
)
async def test_a_job_stays_until_it_has_all_its_answers(store, prompts, how):
    await run_job(store, list(prompts), **how)
    assert await store.prune(older_than_ms=0) == 0
    await run_job(store, list("abc"), budget=Budget(max_tokens=10**6))
    assert await store.prune(older_than_ms=0) == 1


async def test_a_job_that_lacks_answers_goes_if_asked(store):
    await run_job(store, ["a"], partial=True)
    assert await store.prune(older_than_ms=0, unfinished=True) == 1


async def test_a_failed_workflow_stays_until_it_is_done(store):
    is_mended = False

    @workflow
    async def report(flow: Flow, topic: str) -> str:
        """Reports."""
        text = (await flow.run(agent("a", does="x"), topic)).text
        assert is_mended
        return text

    for status, pruned in ("error", 0), ("done", 1):
        result = await report.run("tides", store=store, run_id="r", in_process=echo)
        assert (result.status, await store.prune(older_than_ms=0)) == (status, pruned)
        is_mended = True


async def test_a_request_keeps_its_run_until_it_expires(store):
    past, future = (encode_request(Request(id="r", expires_at=time.time() + offset)) for offset in (-60, 3600))
    for run_id, requests in {"expired": [past], "open": [past, future], "damaged": [b"{"]}.items():
        await write(store, run_id, status="pending", requests={str(n): body for n, body in enumerate(requests)})
    assert (await store.prune(older_than_ms=0), await ids(store)) == (1, ["open", "damaged"])


async def test_a_run_that_is_written_to_after_the_search_stays(store, where, monkeypatch):
    def search_and_lose_the_race(*arguments, search=_pruning.candidates):
        found = search(*arguments)
        sql(where, "UPDATE toolnexus_runs SET updated = updated + 60 WHERE run = ?", Run("a").key)
        return found

    for run_id in "ab":
        await write(store, run_id)
    monkeypatch.setattr(_pruning, "candidates", search_and_lose_the_race)
    assert (await store.prune(older_than_ms=0), await ids(store)) == (1, ["a"])


async def test_the_space_comes_back(store, where, monkeypatch):
    def size():
        if "://" in where:
            return sql(where, "SELECT pg_total_relation_size('toolnexus_batches')")[0][0]
        return sum(os.path.getsize(path) for path in (where, f"{where}-wal") if os.path.exists(path))

    monkeypatch.setattr(_pruning, "RUNS_PER_COMMIT", 3)
    for number in range(10):
        await write(store, str(number), [b'"%b"' % os.urandom(200_000).hex().encode()])
    full = size()
    assert await store.prune(older_than_ms=0) == 10
    assert await ids(store) == []
    assert "://" in where or size() < full / 10  # PostgreSQL keeps what other tests' transactions might still see


async def test_a_bad_argument_deletes_nothing(store):
    with pytest.raises(StoreError, match="does not exist"):
        await store.prune(older_than_ms=0)
    await write(store, "a")
    for bad in None, -1, math.nan, "0", False:
        with pytest.raises(ConfigError, match="older_than_ms"):
            await store.prune(older_than_ms=bad)
    with pytest.raises(ConfigError, match="unfinished"):
        await store.prune(older_than_ms=0, unfinished="no")
    assert await ids(store) == ["a"]
