"""What every store does. Each test runs on SQLite and on PostgreSQL."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
from stores.kit import SPAWN, journal_of, process, request, sql, write

from toolnexus import ConfigError
from toolnexus.stores import RunLocked, StoreError, _batches, open_store
from toolnexus.stores._tables import Run

HOLD = """
    journal = await store.open("job")
    await journal.append([b"1"], status="running", requests={})
    print("held")
    sys.stdin.readline()
"""


async def test_records_come_back_in_order_byte_for_byte(store):
    records = [b'[1.5,"root",{"a":"x,]\\n\\u0000"}]', '"é"'.encode(), b"{ }", b'"%b"' % (b"x" * 2_000_000), b"1e400"]
    async with contextlib.aclosing(await store.open("a")) as journal:
        assert list(await journal.read()) == []
        for batch in records[:2], [], records[2:]:
            await journal.append(batch, status="running", requests={})
        assert list(await journal.read()) == records
    await write(store, "a", [b"6"])
    assert await journal_of(store, "a") == [*records, b"6"]


async def test_a_long_journal_can_be_read_a_page_at_a_time(store, monkeypatch):
    monkeypatch.setattr(_batches, "PAGE_BYTES", 10)
    monkeypatch.setattr(_batches, "FEW_BATCHES", 1)
    batches = [b"1"], [b"2", b"3"], *[[]] * 12, [b'"%b"' % (b"x" * 50)], [b"4"]
    await write(store, "a", *batches)
    async with contextlib.aclosing(await store.open("a")) as journal:
        pages, (records, after) = [], await journal.read_page(0)
        while records:
            pages.append(records)
            records, after = await journal.read_page(after)
    assert pages == [[b"1", b"2", b"3"], *batches[-2:]]


async def test_one_run_that_has_changed_fails_no_other_in_its_commit(store, where):
    journals, failed = [await store.open(str(n)) for n in range(70)], []

    async def append(n, record):
        try:
            await journals[n].append([record], status="done", requests={})
        except StoreError:
            failed.append(n)

    for record in b"1", b"2":
        async with trio.open_nursery() as nursery:
            for n in range(70):
                nursery.start_soon(append, n, record)
        sql(where, "DELETE FROM toolnexus_batches WHERE run = ?", Run("35").key)
    assert failed == [35] and sql(where, "SELECT count(*) FROM toolnexus_batches") == [(138,)]
    for journal in journals:
        await journal.aclose()


async def test_any_text_is_a_run_id(store):
    ids = ["", "a", "A", "a ", "../x", "a\0b", "\ud800", "é", "e\u0301", "'; DROP TABLE x; --", "%s ?", "y" * 100_000]
    for number, run_id in enumerate(ids):
        await write(store, run_id, [b"%d" % number], requests={"r": request("r")})
    assert [info.run_id for info in await store.runs()] == ids
    assert [each.run_id for each in await store.pending()] == ids
    assert [await journal_of(store, run_id) for run_id in ids] == [[b"%d" % n] for n in range(len(ids))]
    with pytest.raises(ConfigError, match="run_id must be a string, not int"):
        await store.open(17)


async def test_runs_are_listed_from_their_first_append(store):
    start = time.time()
    await journal_of(store, "never written")
    assert await store.runs() == []
    await write(store, "a", status="pending")
    await write(store, "b", status="error")
    await write(store, "a", status="done")
    a, b = await store.runs()
    assert [(a.run_id, a.status, a.owned), (b.run_id, b.status)] == [("a", "done", False), ("b", "error")]
    assert start <= a.created < b.created == b.updated < a.updated <= time.time()


async def test_requests_are_listed_across_runs_until_they_are_settled(store):
    await write(store, "a", requests={"z": request("z"), "y": request("y"), "x": request("x")})
    await write(store, "b", requests={"w": request("w"), "opened and settled at once": None})
    await write(store, "a", requests={"y": None})
    found = [(each.run_id, each.request.id, each.request.args["to"]) for each in await store.pending()]
    assert found == [("a", "z", "z"), ("a", "x", "x"), ("b", "w", "w")]


async def test_a_run_has_one_owner_in_a_process(store, where):
    journal = await store.open("a")
    async with open_store(where) as other:
        for second in store, other:
            with pytest.raises(RunLocked, match="'a'"):
                await second.open("a")
        await write(other, "b")
        await write(store, "b")
        await journal.append([b"1"], status="done", requests={})
        await journal.aclose()
        async with contextlib.aclosing(await other.open("a")):
            await journal.aclose()
            with pytest.raises(RunLocked):
                await store.open("a")
    with pytest.raises(StoreError, match="closed"):
        await journal.append([b"2"], status="done", requests={})
    assert await journal_of(store, "a") == [b"1"]


async def test_a_killed_owner_loses_its_run_at_once(store, where):
    with process(HOLD, where) as owner:
        assert owner.stdout.readline() == "held\n"
        for attempt in store.open, store.delete:
            with pytest.raises(RunLocked):
                await attempt("job")
        assert [(info.status, info.owned) for info in await store.runs()] == [("running", True)]
    assert await journal_of(store, "job") == [b"1"]
    assert [(info.status, info.owned) for info in await store.runs()] == [("running", False)]


async def test_other_work_in_the_owners_process_leaves_its_lock_alone(store, where):
    async with contextlib.aclosing(await store.open("job")) as journal, open_store(where) as other:
        await journal.append([SPAWN], status="running", requests={})
        await write(other, "b")
        assert [info.owned for info in await other.runs()] == [True, False]
        assert (await other.read("job")).handles[0].id == "root/clerk.1"
        await store.aclose()
        attempt = """
            await (await store.open("b")).aclose()
            try:
                await store.open("job")
            except RunLocked:
                print("locked")
        """
        with process(attempt, where) as rival:
            assert rival.stdout.readline() == "locked\n"
        await journal.append([SPAWN], status="done", requests={})


async def test_processes_that_create_the_store_at_once_all_write(store, where):
    body = """
        async def run(n):
            journal = await store.open(f"{sys.argv[2]}.{n}")
            for step in range(5):
                await journal.append([b"%d" % step], status="done", requests={})
            await journal.aclose()
        print("ready")
        sys.stdin.readline()
        async with trio.open_nursery() as nursery:
            for n in range(10):
                nursery.start_soon(run, n)
    """
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(process(body, where, name)) for name in "abc"]
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 3
        for child in children:
            child.stdin.write("go\n")
        assert [child.wait() for child in children] == [0] * 3
    assert [await journal_of(store, info.run_id) for info in await store.runs()] == [
        [b"0", b"1", b"2", b"3", b"4"]
    ] * 30


async def test_two_hundred_runs_can_be_open_at_once(store):
    journals = [await store.open(str(n)) for n in range(200)]

    async def finish(n):
        await journals[n].append([b"%d" % n], status="running", requests={})
        await journals[n].append([b"0"], status="done", requests={})
        assert list(await journals[n].read()) == [b"%d" % n, b"0"]
        await journals[n].aclose()

    async with trio.open_nursery() as nursery:
        for n in range(200):
            nursery.start_soon(finish, n)
    assert [(info.status, info.owned) for info in await store.runs()] == [("done", False)] * 200


def test_one_store_serves_many_threads_trio_runs_and_asyncio(where):
    store = open_store(where)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: trio.run(write, store, str(n)), range(20)))

    async def tidy():
        async with store:
            await store.delete("0")
            return len(await store.runs()), await store.pending(), (await store.read("1")).status

    assert asyncio.run(tidy()) == (19, [], "done")


async def test_the_hosts_threads_are_not_needed(store):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with limiter:
        with trio.fail_after(20):
            await write(store, "a")
            assert len(await store.runs()) == 1


async def test_a_cancel_leaves_no_lock_and_no_write_in_doubt(store):
    written = []
    for n in range(40):
        with trio.move_on_after(n * 0.0002):
            async with contextlib.aclosing(await store.open("a")) as journal:
                await journal.append([b"%d" % n], status="done", requests={})
                written.append(b"%d" % n)
        assert await journal_of(store, "a") == written
    assert b"0" not in written


async def test_an_append_is_all_or_nothing(store, where):
    await write(store, "a", [b"1"], status="running")
    sql(where, "ALTER TABLE toolnexus_requests DROP COLUMN checksum")  # so that the last statement fails
    with pytest.raises(StoreError, match="cannot write to"):
        await write(store, "a", [b"2"], requests={"r": request("r")})
    assert await journal_of(store, "a") == [b"1"]
    assert [info.status for info in await store.runs()] == ["running"]


async def test_a_failed_commit_is_reported_to_every_run_in_it(store, where):
    journals = [await store.open(str(n)) for n in range(20)]
    sql(where, "ALTER TABLE toolnexus_batches RENAME TO elsewhere")

    async def fail(journal):
        with pytest.raises(StoreError, match="cannot write to"):
            await journal.append([b"1"], status="done", requests={})
        await journal.aclose()

    async with trio.open_nursery() as nursery:
        for journal in journals:
            nursery.start_soon(fail, journal)
    assert await store.runs() == []


async def test_an_owner_cannot_write_to_a_run_that_changed_under_it(store, where):
    async with contextlib.aclosing(await store.open("a")) as journal:
        await journal.append([b"1"], status="running", requests={})
        for table in "toolnexus_runs", "toolnexus_batches":
            sql(where, f"DELETE FROM {table}")
        with pytest.raises(StoreError, match="can no longer write"):
            await journal.append([b"2"], status="done", requests={})
    assert sql(where, "SELECT * FROM toolnexus_batches") == []


@pytest.mark.parametrize("table", ["toolnexus_runs", "toolnexus_batches", "toolnexus_requests"])
@pytest.mark.parametrize("loss", ["DELETE FROM", "DROP TABLE"])
@pytest.mark.parametrize("restored", [False, True])
async def test_a_table_that_is_emptied_or_dropped_fails_the_next_write(store, where, table, loss, restored):
    if restored:
        await write(store, "a", requests={"r": request("r")})
    async with contextlib.aclosing(await store.open("a")) as journal:
        await journal.read()
        await journal.append([SPAWN], status="pending", requests={} if restored else {"r": request("r")})
        sql(where, f"{loss} {table}")
        with pytest.raises(StoreError, match=f"can no longer write|{table}"):
            await journal.append([SPAWN], status="pending", requests={})


async def test_delete_removes_one_run_and_frees_its_id(store):
    for run_id in "ab":
        await write(store, run_id, requests={"r": request("r")})
    await store.delete("a")
    assert [info.run_id for info in await store.runs()] == [each.run_id for each in await store.pending()] == ["b"]
    for attempt in store.read, store.delete:
        with pytest.raises(StoreError, match="no run 'a'"):
            await attempt("a")
    await write(store, "a", [b"1"])
    assert await journal_of(store, "a") == [b"1"]


async def test_reading_a_store_that_does_not_exist_creates_nothing(store, tmp_path):
    for attempt in store.runs, store.pending, lambda: store.read("a"), lambda: store.delete("a"), store.runs:
        with pytest.raises(StoreError, match="does not exist"):
            await attempt()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "damage",
    [
        ("UPDATE toolnexus_batches SET body = ? WHERE number = 2", b"[%b]" % SPAWN.replace(b"clerk", b"clark")),
        ("UPDATE toolnexus_batches SET body = 'text' WHERE number = 2",),
        ("UPDATE toolnexus_batches SET number = 0 WHERE number = 2",),
        ("DELETE FROM toolnexus_batches WHERE number = 1",),
        ("DELETE FROM toolnexus_batches WHERE number = 2",),
        ("DELETE FROM toolnexus_batches WHERE number = 3",),
        ("DELETE FROM toolnexus_batches",),
        ("DELETE FROM toolnexus_runs",),
    ],
    ids=lambda damage: damage[0],
)
async def test_a_damaged_run_is_refused_kept_and_can_be_deleted(store, where, damage):
    await write(store, "a", [SPAWN], [SPAWN], [SPAWN])
    sql(where, *damage)
    rows = sql(where, "SELECT * FROM toolnexus_batches")
    for attempt in store.read, lambda run_id: journal_of(store, run_id):
        with pytest.raises(StoreError, match="run 'a' is damaged"):
            await attempt("a")
    assert sql(where, "SELECT * FROM toolnexus_batches") == rows
    await write(store, "b")
    await store.delete("a")
    assert [info.run_id for info in await store.runs()] == ["b"]


async def test_a_damaged_request_is_not_shown_for_approval(store, where):
    await write(store, "a", requests={"bob": request("bob")})
    sql(where, "UPDATE toolnexus_requests SET body = ?", request("bob").replace(b"pay", b"say"))
    with pytest.raises(StoreError, match="request 'bob' does not match"):
        await store.pending()


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ("UPDATE toolnexus_requests SET checksum = 1 WHERE run = ?", "run 'b' is damaged"),
        ("UPDATE toolnexus_requests SET body = 'text' WHERE run = ?", "run 'b' is damaged"),
        ("UPDATE toolnexus_runs SET run_id = 'other' WHERE run = ?", Run("b").key.hex()),
        ("DELETE FROM toolnexus_runs WHERE run = ?", Run("b").key.hex()),
    ],
)
async def test_a_damaged_run_is_named_and_hides_no_request_of_another(store, where, damage, named):
    for run_id in "abc":
        await write(store, run_id, requests={"r": request("r")})
    sql(where, damage, Run("b").key)
    with pytest.warns(UserWarning, match=named):
        assert [each.run_id for each in await store.pending()] == ["a", "c"]


async def test_a_damaged_run_is_named_and_hides_no_other_run(store, where):
    for run_id in "abc":
        await write(store, run_id)
    sql(where, "UPDATE toolnexus_runs SET run_id = ? WHERE run = ?", b"\xff", Run("b").key)
    with pytest.warns(UserWarning, match=Run("b").key.hex()):
        assert [info.run_id for info in await store.runs()] == ["a", "c"]
    with pytest.raises(StoreError, match="damaged"):
        await store.read("b")


async def test_a_record_that_does_not_fit_is_named(store):
    await write(store, "a", [SPAWN, b'[1,"root/clerk.1",{"type":"began"}]'])
    with pytest.raises(StoreError, match="record 2 of run 'a' is damaged"):
        await store.read("a")


async def test_a_newer_format_is_refused(store, where):
    await write(store, "a")
    sql(where, "UPDATE toolnexus_format SET version = 99" if "://" in where else "PRAGMA user_version = 99")
    async with open_store(where) as older:
        for attempt in older.runs, older.pending, lambda: older.open("a"), lambda: older.delete("a"):
            with pytest.raises(StoreError, match=r"format version 99.*upgrade"):
                await attempt()
    assert sql(where, "SELECT count(*) FROM toolnexus_batches") == [(1,)]


async def test_a_peek_gives_the_snapshot_what_follows_it_and_one_entry_while_another_owns_the_run(store):
    assert (await store._peek("a", "m"), await store._entry("a", "m")) == ((False, None, [], None), None)
    async with contextlib.aclosing(await store.open("a")) as journal:
        await journal.append([b"1"], status="done", requests={}, snapshot=b"state", entries={"m": b"result"})
        await journal.append([b"2"], status="done", requests={})
        assert await store._peek("a", "m") == (False, b"state", [b"2"], b"result")
        assert [await store._entry("a", key) for key in "mn"] == [b"result", None]
