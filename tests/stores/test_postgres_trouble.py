"""Other programs' locks, lost connections, silent servers and poolers. One run's trouble stays its own."""

import contextlib
import os
import signal
import uuid

import pytest
import trio
from stores.kit import journal_of, process, sql, write
from support.postgres_kit import server_url

from toolnexus import define_tool
from toolnexus.agents import Allowance, agent, open_conversations
from toolnexus.stores import (
    PostgresStore,
    RunLocked,
    StoreError,
    _database,
    _postgres_connection,
    _postgres_session,
    _waiting,
)
from toolnexus.stores._tables import Run
from toolnexus.testing import ScriptedModel, tool_call

psycopg = pytest.importorskip("psycopg")

PLAIN = agent("plain", does="answers")
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
LOCKS = f"SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND pid IN (SELECT pid {OTHERS})"


def with_database(url, name):
    return f"{url.rpartition('/')[0]}/{name}"


@pytest.fixture(scope="module")
def database():
    """The name of one for these tests alone, since a pooler takes no search path."""
    name = f"test_{uuid.uuid4().hex}"
    with server_url() as server:
        sql(server, f"CREATE DATABASE {name}")
    yield name
    with server_url() as server:
        sql(server, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def direct(postgres_server, database):
    url = with_database(postgres_server, database)
    sql(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return url


@pytest.fixture
def pooled(direct, database):
    if not (url := os.environ.get("TOOLNEXUS_TEST_PGBOUNCER")):
        pytest.skip("needs PgBouncer in transaction mode: set TOOLNEXUS_TEST_PGBOUNCER to its URL, as .ci/run does")
    return with_database(url, database)


@pytest.fixture(params=["direct", "pooled"])
def where(request):
    return request.getfixturevalue(request.param)


@contextlib.contextmanager
def locked(url, statement, *parameters):
    """Another program, which stalls in a transaction."""
    with psycopg.connect(url) as db:
        db.execute(statement, parameters)
        yield


def locked_row(url, run_id):
    return locked(url, "SELECT FROM toolnexus_runs WHERE run = %s FOR UPDATE", Run(run_id).key)


async def append(journal):
    await journal.append([b"2"], status="done", requests={})


async def until(condition):
    with trio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


async def test_a_locked_run_holds_up_no_other_run_of_its_commit(store, direct):
    done = []

    async def add(run_id, journal):
        await append(journal)
        done.append(run_id)

    for run_id in "abcde":
        await write(store, run_id, [b"1"])
    async with contextlib.AsyncExitStack() as stack, trio.open_nursery() as nursery:
        journals = {id: await stack.enter_async_context(contextlib.aclosing(await store.open(id))) for id in "abcde"}
        with locked_row(direct, "c"):
            for each in journals.items():
                nursery.start_soon(add, *each)
            await until(lambda: len(done) == 4)
            assert "c" not in done
    assert [await journal_of(store, run_id) for run_id in "abcde"] == [[b"1", b"2"]] * 5


async def test_a_wait_for_another_programs_lock_has_an_end(store, direct, monkeypatch):
    monkeypatch.setattr(_database, "BUSY_SECONDS", 0.1)
    await write(store, "a", [b"1"])
    async with contextlib.aclosing(await store.open("a")) as journal:
        with locked(direct, "LOCK toolnexus_runs"):
            for call in store.runs, lambda: store.open("b"), lambda: append(journal):
                with pytest.raises(StoreError, match="another program has kept it locked"):
                    await call()
        await append(journal)


async def test_a_wait_for_another_programs_lock_can_be_cancelled(store, direct, monkeypatch):
    monkeypatch.setattr(_waiting, "GRACE_SECONDS", 0.05)
    await write(store, "a", [b"1"])
    async with contextlib.aclosing(await store.open("a")) as journal:
        with locked(direct, "LOCK toolnexus_runs"):
            for call in store.runs, lambda: store.open("b"), lambda: append(journal):
                with trio.move_on_after(0.05) as scope:
                    await call()
                assert scope.cancelled_caught
    assert (await journal_of(store, "a"), await journal_of(store, "b")) == ([b"1"], [])


async def test_a_cancel_does_not_wait_for_a_locked_allowance_and_the_call_is_charged(store, direct, monkeypatch):
    monkeypatch.setattr(_waiting, "GRACE_SECONDS", 0.05)
    await write(store, "a")

    async def model(request):
        stack.enter_context(locked(direct, "LOCK toolnexus_allowances"))
        scope.deadline = trio.current_time() + 0.1
        return {"content": "ok", "usage": {"prompt_tokens": 10, "completion_tokens": 5}}

    with contextlib.ExitStack() as stack, trio.CancelScope() as scope:
        start = trio.current_time()
        await PLAIN.run("go", in_process=model, store=store, allowances=[Allowance("acme", max_tokens=10**6)])
    assert trio.current_time() - start < _database.BUSY_SECONDS
    assert (await store.spent("acme")).tokens >= 15


async def test_a_delete_that_meets_a_lock_can_be_cancelled_and_changes_nothing(store, direct):
    async with open_conversations(PLAIN, store=store, in_process=lambda _: {"content": "ok"}) as chats:
        await chats.send("k", "one")
        with locked_row(direct, "k"), trio.move_on_after(0.3) as scope:
            await chats.delete("k")
        assert scope.cancelled_caught and len((await chats.send("k", "two")).messages) == 4
        await chats.delete("k")
        assert await store.runs() == []


async def test_many_runs_do_not_each_wait_their_turn_at_a_locked_table(store, direct):
    await write(store, "a")
    with locked(direct, "LOCK toolnexus_runs"), trio.move_on_after(0.2):
        start = trio.current_time()
        async with trio.open_nursery() as nursery:
            for n in range(1000):
                nursery.start_soon(store.open, str(n))
    assert trio.current_time() - start < 25  # in turn, they would take 50 s


async def test_a_cancel_does_not_lose_a_write_that_is_held_up_for_a_moment(store, direct, monkeypatch):
    async def append_while_cancelled(journal):
        with trio.move_on_after(0):
            await append(journal)

    monkeypatch.setattr(_waiting, "GRACE_SECONDS", 20)
    await write(store, "a", [b"1"])
    async with contextlib.aclosing(await store.open("a")) as journal, trio.open_nursery() as nursery:
        with locked_row(direct, "a"):
            nursery.start_soon(append_while_cancelled, journal)
            await trio.sleep(0.15)
    assert await journal_of(store, "a") == [b"1", b"2"]


FREEZES_WITH_A_GUARD = """
    import time
    from toolnexus.stores import _allowances, _postgres_session as session

    session._FOR_A_WRITE = session._FOR_A_WRITE.replace(str(session.FROZEN_MS), "1000")

    def freeze(db):
        print("frozen")
        time.sleep(60)

    await store._commit(freeze, _allowances._guards(["acme"]))
"""


async def test_a_frozen_replica_holds_up_only_its_allowance_and_only_for_a_while(store, where):
    cap = [Allowance("acme", max_tokens=10**6)]
    async with open_conversations(PLAIN, store=store, in_process=ScriptedModel(["Fine."])) as chats:
        with process(FREEZES_WITH_A_GUARD, where) as replica:
            assert replica.stdout.readline() == "frozen\n"
            with trio.move_on_after(0.2) as scope:
                await chats.send("cancelled", "Hello.", allowances=cap)
            assert scope.cancelled_caught
            assert (await chats.send("free", "Hello.")).status == "done"
            assert (await chats.send("patient", "Hello.", allowances=cap)).status == "done"


async def test_a_turn_that_has_lost_its_lock_stops_and_can_be_continued(store, direct):
    calls = []

    @define_tool(idempotent=True)
    async def work() -> str:
        calls.append(1)
        if len(calls) == 1:
            sql(direct, f"SELECT pg_terminate_backend(pid) FROM ({LOCKS}) AS owners")
            await trio.sleep_forever()
        return "worked"

    worker, model = agent("worker", does="works", uses={"tools": [work]}), ScriptedModel([tool_call("work"), "Done."])
    async with open_conversations(worker, store=store, in_process=model) as chats:
        with trio.fail_after(20):
            assert isinstance((await chats.send("k", "Go.", message_id="1")).error, StoreError)
        assert (await chats.send("k", "Go.", message_id="1")).text == "Done."


async def test_a_server_that_does_not_answer_is_hung_up_on(store, monkeypatch):
    monkeypatch.setattr(_postgres_connection, "TICK_SECONDS", 0.02)
    await write(store, "a")
    with monkeypatch.context() as patch:
        patch.setattr(_postgres_connection, "ANSWER_SECONDS", 0.5)
        with pytest.raises(StoreError, match=r"no answer in 0\.5 s"):
            await store._commit(lambda db: db.execute("SELECT pg_sleep(1)"))
    await write(store, "b")


@pytest.fixture
def server_down():
    """Nothing stops the server here, but asking for this gives a test the server to itself."""


async def test_a_full_table_of_locks_refuses_new_runs_and_ends_none(direct, server_down):
    async with PostgresStore(direct) as store, contextlib.aclosing(await store.open("a")) as journal:
        with psycopg.connect(direct, autocommit=True) as others:
            with pytest.raises(psycopg.errors.OutOfMemory):
                others.execute("SELECT count(pg_try_advisory_lock(n)) FROM generate_series(1, 10000000) AS n")
            with pytest.raises(StoreError, match="max_locks_per_transaction"):
                await store.open("b")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(append, journal)
                await trio.sleep(0.1)
                others.execute("SELECT pg_advisory_unlock_all()")
        assert [info.owned for info in await store.runs()] == [True]


async def test_new_runs_leave_enough_locks_for_the_writes_of_the_others(direct, server_down):
    async with PostgresStore(direct) as store, contextlib.AsyncExitStack() as stack:
        await write(store, "first")
        others = stack.enter_context(psycopg.connect(direct, autocommit=True))
        with pytest.raises(psycopg.errors.OutOfMemory):
            others.execute("SELECT count(pg_try_advisory_lock(n)) FROM generate_series(1, 10000000) AS n")
        others.execute("SELECT count(pg_advisory_unlock(n)) FROM generate_series(1, 600) AS n")
        journals = []
        with contextlib.suppress(StoreError):
            while True:
                journal = await store.open(str(len(journals)))
                journals.append(await stack.enter_async_context(contextlib.aclosing(journal)))
        await append(journals[-1])
        assert 0 < len(journals) < 300


async def test_a_database_with_no_encoding_works(postgres_server):
    name = f"test_{uuid.uuid4().hex}"
    sql(postgres_server, f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'SQL_ASCII' LOCALE 'C'")
    try:
        async with PostgresStore(with_database(postgres_server, name)) as store:
            await PLAIN.run("Blåbær?", in_process=ScriptedModel(["Ja."]), store=store, run_id="søk")
            assert [(run.run_id, run.status, run.title) for run in await store.runs(titles=True)] == [
                ("søk", "done", "Blåbær?")
            ]
    finally:
        sql(postgres_server, f"DROP DATABASE {name} WITH (FORCE)")


async def test_replicas_behind_a_pooler_take_turns_at_one_conversation(pooled):
    async def talk(name):
        async with open_conversations(PLAIN, store=store_of[name], in_process=lambda _: {"content": "Fine."}) as chats:
            for n in range(8):
                await chats.send("k", f"{name}{n}", allowances=[Allowance("acme", max_tokens=10**6)])
                await chats.history("k")

    store_of = {name: PostgresStore(pooled) for name in "abc"}
    async with trio.open_nursery() as nursery:
        for name in store_of:
            nursery.start_soon(talk, name)
    assert len((await store_of["a"].read("k")).handles[0].messages) == 48
    for store in store_of.values():
        await store.aclose()


async def test_a_killed_owner_behind_a_pooler_leaves_no_lock(pooled, direct):
    async with PostgresStore(pooled) as store:
        with process("await store.open('a'); print('held'); sys.stdin.readline()", pooled) as owner:
            assert owner.stdout.readline() == "held\n"
            with pytest.raises(RunLocked):
                await store.open("a")
            owner.send_signal(signal.SIGKILL)
        await until(lambda: not sql(direct, LOCKS))
        await write(store, "a")


async def test_a_poolers_next_client_finds_nothing_of_ours(pooled, direct):
    async with PostgresStore(pooled) as store:
        for run_id in "abcdefg":
            await write(store, run_id)
            await store.runs()
    left = "SELECT current_setting('lock_timeout'), (SELECT count(*) FROM pg_prepared_statements)"
    assert {row for _ in range(6) for row in sql(pooled, left)} == {("0", 0)}
    assert sql(direct, LOCKS) == []


async def test_an_idle_owner_behind_a_pooler_sends_heartbeats_and_locks_no_table(pooled, direct, monkeypatch):
    monkeypatch.setattr(_postgres_session, "HEARTBEAT_SECONDS", 0.01)
    last_statement = f"SELECT max(query_start) {OTHERS} AND pid IN ({LOCKS})"
    async with PostgresStore(pooled) as store, contextlib.aclosing(await store.open("a")) as journal:
        sql(direct, "BEGIN; LOCK toolnexus_runs NOWAIT; COMMIT")
        before = sql(direct, last_statement)
        await until(lambda: sql(direct, last_statement) != before)
        await append(journal)
