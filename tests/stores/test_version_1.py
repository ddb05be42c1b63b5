"""The first release wrote the `.sqlite` files. If one no longer reads, users' stores do not: never remake it.

`version_1_cut.sqlite` has the run of `three_levels.py`, killed at every fifth step. PostgreSQL gets copies of the rows.
"""

import contextlib
import shutil
import signal
from pathlib import Path

import pytest
from stores.kit import SPAWN, process, sql, write
from stores.three_levels import team

from toolnexus import Answer
from toolnexus.agents import AgentRuntime, agent
from toolnexus.stores import Spend, open_store

TABLES = "toolnexus_runs", "toolnexus_batches", "toolnexus_requests"


def install(name, where, tmp_path):
    copy = shutil.copy(Path(__file__).with_name(name), tmp_path / "runs.db")
    if "://" in where:
        sql(where, "CREATE TABLE toolnexus_format AS SELECT 1 AS version")
        for table in TABLES:
            [(definition,)] = sql(copy, "SELECT sql FROM sqlite_master WHERE name = ?", table)
            sql(where, definition.replace("BLOB", "BYTEA"))
            rows = sql(copy, f"SELECT * FROM {table}")
            values = ", ".join(f"({', '.join('?' * len(row))})" for row in rows)
            sql(where, f"INSERT INTO {table} VALUES {values}", *(value for row in rows for value in row))


@pytest.fixture
async def store(where, tmp_path):
    install("version_1.sqlite", where, tmp_path)
    async with contextlib.aclosing(open_store(where)) as store:
        yield store


def version(where):
    return sql(where, "SELECT version FROM toolnexus_format" if "://" in where else "PRAGMA user_version")[0][0]


def rows(where):
    return [sql(where, f"SELECT * FROM {table} ORDER BY 1, 2") for table in TABLES]


async def test_its_parked_run_resumes_with_only_the_work_that_was_left(store):
    events = []
    boss, generate = team(lambda *event: events.append(event))
    [found] = await store.pending()
    result = await boss.resume(Answer(found.request.id, True), in_process=generate, store=store, run_id=found.run_id)
    assert (result.status, result.text, result.total_tokens) == ("done", "boss finished", 70)
    assert [event[1:] for event in events if event[0] == "effect"] == [("pay", 10), ("archive", 0)]
    resumed, finished = await store.read("parked"), await store.read("finished")
    assert [handle.messages[-1] for handle in resumed.handles] == [handle.messages[-1] for handle in finished.handles]


async def test_its_runtime_restores(store):
    registry = {name: agent(name, does="works").registry()[name] for name in ("checked", "stuck", "capped")}
    async with AgentRuntime(registry=registry, store=store, run_id="shop") as rt:
        results = [handle.last_result for handle in rt.root.children]
        assert [(result.status, result.text, result.limit, result.total_tokens) for result in results] == [
            ("done", "final", None, 20),
            ("interrupted", "", None, 10),
            ("incomplete", "", "maxToolCalls", 20),
        ]
        checked = rt.get("root/checked.1")
        assert [(item.from_, item.text) for item in checked.inbox] == [("mail", "héllo")]
        assert [message["content"] for message in checked.messages[1:4]] == ["write", "Be brief.", "draft"]


async def test_its_cut_runs_carry_on_and_repeat_no_call(where, tmp_path):
    install("version_1_cut.sqlite", where, tmp_path)
    events = []
    boss, generate = team(lambda *event: events.append(event))
    async with open_store(where) as store:
        before = [await store.read(info.run_id) for info in await store.runs()]
        assert [run.status for run in before].count("running") == 12
        for run in before:
            events.clear()
            options = {"in_process": generate, "store": store, "run_id": run.run_id}
            if (result := await boss.run("go", **options)).pending:
                result = await boss.resume(Answer(result.pending.id, True), **options)
            assert (result.status, result.text, result.total_tokens) == ("done", "boss finished", 70)
            begun = {span.tool for handle in run.handles for span in handle.spans if span.status != "pending"}
            entered = [event[1] for event in events if event[0] == "enter" and event[1] != "look_up"]
            assert sorted(entered) == sorted({"announce", "archive", "mail", "pay", "log"} - begun)


async def test_reading_leaves_it_as_it_is_and_a_write_migrates_it(store, where):
    stored = rows(where)
    views = [await store.read(info.run_id) for info in await store.runs()]
    assert [info.title for info in await store.runs(prefix="park", titles=True)] == ["go"]
    assert (await store.spent("acme"), len(await store.pending(prefix="park")), version(where)) == (Spend(), 1, 1)
    assert (await store._peek("parked", "m")).records and await store._entry("parked", "m") is None
    await (await store.open("new")).aclose()
    assert (version(where), rows(where)) == (3, stored)
    assert [await store.read(info.run_id) for info in await store.runs()] == views


async def test_a_kill_in_the_middle_of_the_migration_leaves_version_1(store, where):
    body = """
        import os, signal
        from toolnexus.stores import _schema

        def migrate_and_die(db, *rest, migrate=_schema.migrate):
            class Dying:
                def execute(self, sql):
                    db.execute(sql)
                    if "toolnexus_stops" in sql:
                        os.kill(os.getpid(), signal.SIGKILL)
            migrate(Dying(), *rest)

        _schema.migrate = migrate_and_die
        await store.open("new")
    """
    stored = rows(where)
    with process(body, where) as child:
        assert child.wait() == -signal.SIGKILL
    assert (version(where), rows(where)) == (1, stored)
    assert sql(where, "SELECT count(checksum) FROM toolnexus_batches") == [(len(stored[1]),)]
    with pytest.raises(Exception, match="toolnexus_snapshots"):
        sql(where, "SELECT * FROM toolnexus_snapshots")
    await write(store, "new")
    assert (version(where), len((await store.read("parked")).handles)) == (3, 3)


async def test_the_first_release_can_load_no_run_once_it_is_migrated(store, where):
    await write(store, "new")
    with pytest.raises(Exception, match="checksum"):
        sql(where, "SELECT body, checksum FROM toolnexus_batches")  # its query


async def test_pruning_it_gives_the_space_back(store, where, tmp_path):
    for _ in range(2):  # the first time rewrites the file
        await write(store, "big", [SPAWN, b'"%b"' % (b"x" * 1_000_000)])
        assert await store.prune(prefix="big") == 1
        assert (tmp_path / "runs.db").stat().st_size < 300_000
    assert len(await store.runs()) == 3
