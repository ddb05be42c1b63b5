import contextlib
import gc
import sys
import threading
import traceback
from urllib.parse import urlsplit

import pytest
import trio
from stores.kit import journal_of, model, sql, write

from toolnexus import Answer, ConfigError, define_tool
from toolnexus.agents import agent
from toolnexus.stores import PostgresStore, StoreError, open_store

OURS = "FROM pg_stat_activity WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()"


@pytest.fixture
def where(new_postgres_url):
    return new_postgres_url()


def told(error):
    return "".join(traceback.format_exception(error)) + repr(error.__context__)


@pytest.mark.parametrize("same_store", [True, False])
async def test_an_owner_that_lost_its_connection_can_no_longer_write(store, where, same_store):
    old = await store.open("a")
    await old.append([b"1"], status="running", requests={})
    sql(where, f"SELECT pg_terminate_backend(pid, 5000) {OURS}")
    async with PostgresStore(where) as replica:
        new = await (store if same_store else replica).open("a")
        with pytest.raises(StoreError, match="cannot write to"):
            await old.append([b"2"], status="done", requests={})
        await old.aclose()
        assert [info.owned for info in await store.runs()] == [True]
        await new.append([b"3"], status="done", requests={})
        await new.aclose()
    assert await journal_of(store, "a") == [b"1", b"3"]


async def test_after_a_restart_the_store_works_again_and_no_tool_call_is_repeated(store, server_down):
    sent = []

    @define_tool
    def send() -> str:
        """Send the mail."""
        sent.append(1)
        with server_down(), pytest.raises(StoreError, match="connection failed"):
            trio.from_thread.run(store.runs)
        return "sent"

    clerk = agent("clerk", does="mails", soul="clerk", uses={"tools": [send]})
    options = {"in_process": model(clerk=[[("send", {})]]), "store": store, "run_id": "a"}
    assert isinstance((await clerk.run("go", **options)).error, StoreError)
    result = await clerk.run("go", **options)
    assert (result.status, sent) == ("done", [1])
    assert "outcome unknown" in result.text


async def test_a_dropped_store_fails_its_runs_and_is_made_again_for_new_ones(store, where):
    async with contextlib.aclosing(await store.open("a")) as journal:
        await journal.append([b"1"], status="running", requests={})
        for tables in "toolnexus_format", "toolnexus_runs, toolnexus_batches, toolnexus_requests":
            sql(where, f"DROP TABLE {tables}")
            with pytest.raises(StoreError, match="toolnexus_format"):
                await journal.append([b"2"], status="running", requests={})
        with pytest.raises(StoreError, match="does not exist: check the URL"):
            await store.runs()
        await write(store, "b")
        with pytest.raises(StoreError):
            await journal.append([b"2"], status="running", requests={})
    assert [info.run_id for info in await store.runs()] == ["b"]


async def test_any_replica_lists_and_answers_any_request(store, where):
    paid = []
    pay = define_tool(lambda: paid.append(1) or "paid", name="pay", description="Pay.", approval=True)
    clerk, llm = agent("clerk", does="pays", soul="clerk", uses={"tools": [pay]}), model(clerk=[[("pay", {})]])
    await clerk.run("go", in_process=llm, store=store)
    async with PostgresStore(where) as replica:
        [found] = await replica.pending()
        result = await clerk.resume(Answer(found.request.id, True), in_process=llm, store=replica, run_id=found.run_id)
    assert (result.text, paid, await store.pending()) == ("paid", [1], [])


async def test_stores_in_two_schemas_share_no_locks(store, new_postgres_url):
    async with contextlib.aclosing(await store.open("a")), PostgresStore(new_postgres_url()) as other:
        await write(other, "a")
        assert [info.owned for info in await other.runs()] == [False]


async def test_many_runs_take_few_connections_and_closing_ends_them(where):
    threads = set(threading.enumerate())
    async with PostgresStore(where) as store, contextlib.AsyncExitStack() as stack:
        for n in range(120):
            await stack.enter_async_context(contextlib.aclosing(await store.open(str(n))))
        assert sql(where, f"SELECT count(*) {OURS}")[0][0] <= 5
    assert [thread for thread in set(threading.enumerate()) - threads if "pool" in thread.name] == []
    with trio.fail_after(10):  # the server notices in its own time
        while sql(where, f"SELECT pid {OURS}"):
            await trio.lowlevel.checkpoint()


def test_a_store_that_is_dropped_closes_its_pool(where):
    threads = set(threading.enumerate())
    trio.run(write, PostgresStore(where), "a")
    pool_threads = [thread for thread in set(threading.enumerate()) - threads if "pool" in thread.name]
    gc.collect()
    for thread in pool_threads:
        thread.join(10)
    assert not any(thread.is_alive() for thread in pool_threads)


async def test_commits_are_durable_even_where_the_default_is_not(where):
    async with PostgresStore(f"{where}%20-csynchronous_commit%3Doff") as store:
        await write(store, "a")
        sql(where, "ALTER TABLE toolnexus_batches ADD mode text DEFAULT current_setting('synchronous_commit')")
        sql(where, "TRUNCATE toolnexus_batches, toolnexus_runs")
        await write(store, "a")
    assert sql(where, "SELECT mode FROM toolnexus_batches") == [("on",)]


async def test_a_refused_login_says_so_without_the_password(postgres_server):
    password = "hunter" + "2"
    address = urlsplit(postgres_server).netloc.rpartition("@")[2]
    store = open_store(f"Postgres://no_such_user:{password}@{address}/postgres")
    with pytest.raises(StoreError, match="no_such_user") as caught:
        await store.open("a")
    assert password not in told(caught.value) + repr(store)


@pytest.mark.parametrize("password", ["hun%ter2", "hun@ter2", "hun/ter2", "12/ter2", "hun@?ter2", "hun/?ter2=x"])
def test_a_password_that_breaks_the_url_is_not_quoted(password):
    with pytest.raises(ConfigError, match="%40") as caught:
        PostgresStore(f"postgresql://me:{password}@127.0.0.1/runs")
    assert "ter2" not in told(caught.value)


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:hunter2@db/runs", "postgresql://me@db/runs?password=hunter2", "host=db password=hunter2"],
)
def test_the_repr_names_the_host_and_not_the_password(url):
    assert "host=db" in repr(PostgresStore(url)) and "hunter2" not in repr(PostgresStore(url))


def test_without_psycopg_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match=r"toolnexus-trio\[postgres\]"):
        PostgresStore("postgresql://db/runs")
