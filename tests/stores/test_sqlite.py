import contextlib
import itertools
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys

import pytest
import trio
import trio.testing
from stores.kit import journal_of, process, sql, write

from toolnexus import ConfigError
from toolnexus.stores import RunLocked, SqliteStore, StoreError, open_store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.mark.parametrize("made_for_us", [False, True])
async def test_every_file_is_for_its_owner_only_and_runs_leave_no_litter(path, made_for_us):
    if made_for_us:
        path.touch(0o644)
    async with contextlib.aclosing(await SqliteStore(path).open("a")) as journal:
        await journal.append([b"1"], status="done", requests={})
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == dict.fromkeys(["runs.db", "runs.db-lock", "runs.db-shm", "runs.db-wal"], 0o600)
    for n in range(5):
        await write(SqliteStore(path), str(n))
    assert sorted(file.name for file in path.parent.iterdir()) == ["runs.db", "runs.db-lock"]
    assert sql(path, "PRAGMA journal_mode") == [("wal",)]


async def test_nothing_stays_open_between_runs(path):
    store, before = SqliteStore(path), os.listdir("/dev/fd")
    await write(store, "a")
    await store.runs()
    await store.delete("a")
    with pytest.raises(StoreError):
        await store.delete("a")
    assert len(os.listdir("/dev/fd")) <= len(before)


@pytest.mark.parametrize("content", [b"\n", b"name,amount\nBob,10\n", bytes(8192), None], ids=range(4))
async def test_a_file_that_is_not_a_store_is_left_as_it_is(path, content):
    if content is None:
        sql(path, "CREATE TABLE customers (name)")
    else:
        path.write_bytes(content)
    before, store = (path.read_bytes(), path.stat().st_mode), SqliteStore(path)
    for attempt in store.runs, lambda: store.open("a"), lambda: store.delete("a"):
        with pytest.raises(StoreError, match="not a toolnexus store"):
            await attempt()
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert list(path.parent.iterdir()) == [path]


async def test_a_truncated_file_is_left_as_it_is(path):
    await write(SqliteStore(path), "a")
    path.write_bytes(half := path.read_bytes()[:9000])
    with pytest.raises(StoreError, match="damaged"):
        await write(SqliteStore(path), "a")
    assert path.read_bytes() == half


def replace(file):
    os.replace(shutil.copy(file, file.with_name("copy")), file)


def truncate(file):
    os.truncate(file, 0)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize(
    ("change", "suffix"),
    [
        *itertools.product([os.unlink, replace], ["", "-wal", "-shm", "-lock"]),
        *itertools.product([truncate, halve], ["", "-wal", "-shm"]),
    ],
)
async def test_a_file_that_is_lost_under_a_run_fails_every_later_write(path, change, suffix):
    await write(SqliteStore(path), "earlier", [b'"%b"' % (b"x" * 50_000)])
    async with contextlib.aclosing(await SqliteStore(path).open("a")) as journal:
        await journal.append([b"1"], status="running", requests={})
        change(path.with_name(path.name + suffix))
        for _ in range(2):
            with pytest.raises(StoreError, match=r"runs\.db' was changed while in use"):
                await journal.append([b"2"], status="done", requests={})
    if suffix in ("-shm", "-lock") or (suffix and change is os.unlink):  # the records themselves were not touched
        assert await journal_of(SqliteStore(path), "a") == [b"1"]


async def test_a_file_that_is_lost_during_a_commit_fails_that_commit(path):
    class Vanishing(list):
        def __iter__(self):
            path.unlink()
            return super().__iter__()

    async with contextlib.aclosing(await SqliteStore(path).open("a")) as journal:
        with pytest.raises(StoreError, match="deleted or moved"):
            await journal.append(Vanishing([b"1"]), status="done", requests={})


async def test_a_file_that_is_overwritten_in_place_fails_the_next_write(path):
    await write(SqliteStore(path), "a", [b'"%b"' % (b"x" * 50_000)])
    await write(SqliteStore(other := path.with_name("other.db")), "b", *[[b'"%b"' % (b"y" * 3000)]] * 40)
    async with contextlib.aclosing(await SqliteStore(path).open("a")) as journal:
        await journal.append([b"1"], status="running", requests={})
        shutil.copy(other, path)
        with pytest.raises(StoreError, match="overwritten"):
            await journal.append([b"2"], status="done", requests={})


async def test_a_store_that_is_swapped_under_a_run_leaves_both_files_whole(path):
    store = SqliteStore(path)
    await write(SqliteStore(backup := path.with_name("backup.db")), "b", [b"7"])
    async with contextlib.aclosing(await store.open("a")) as journal:
        await journal.append([b"1"], status="running", requests={})
        old = path.rename(path.with_name("old.db"))
        backup.rename(path)
        assert [info.run_id for info in await store.runs()] == ["b"]
        await write(store, "b", [b"8"])
        with pytest.raises(StoreError, match="replaced"):
            await journal.append([b"2"], status="done", requests={})
    assert await journal_of(store, "b") == [b"7", b"8"]
    assert await journal_of(SqliteStore(old), "a") == [b"1"]


async def test_backups_checkpoints_and_vacuum_are_no_loss(path):
    store = SqliteStore(path)
    await write(store, "big", [b'"%b"' % (b"x" * 500_000)])
    chores = ["PRAGMA wal_checkpoint", "PRAGMA wal_checkpoint(TRUNCATE)", f"VACUUM INTO '{path}.copy'", "VACUUM"]
    async with contextlib.aclosing(await store.open("a")) as journal:
        await store.delete("big")
        for chore in [*chores, chores[1]]:
            await journal.append([b"1"], status="running", requests={})
            sql(path, chore)
        await journal.append([b"1"], status="done", requests={})
        assert path.stat().st_size < 250_000
    assert await journal_of(store, "a") == [b"1"] * 6


@pytest.mark.parametrize("damage", ["status = CAST(x'ff' AS TEXT), created = 'noon'", "status = x'00'"])
async def test_a_column_of_the_wrong_type_hides_no_other_run(path, damage):
    for run_id in "ab":
        await write(SqliteStore(path), run_id)
    sql(path, f"UPDATE toolnexus_runs SET {damage} WHERE run_id = ?", b"a")
    with pytest.warns(UserWarning, match="run 'a' is damaged"):
        assert [info.run_id for info in await SqliteStore(path).runs()] == ["b"]


async def test_a_path_that_cannot_be_a_file_is_explained(tmp_path):
    with pytest.raises(StoreError, match="its folder does not exist"):
        await SqliteStore(tmp_path / "nowhere" / "runs.db").open("a")
    with pytest.raises(StoreError, match="must be a file"):
        await SqliteStore(tmp_path).open("a")


@pytest.mark.parametrize("bad", ["", ":memory:", "a\0b", None, "mysql://me:hunter2@127.0.0.1/runs"])
def test_what_is_not_a_path_is_refused_at_once(bad):
    with pytest.raises(ConfigError, match="path") as caught:
        open_store(bad)
    assert "hunter2" not in str(caught.value)


async def test_a_path_means_the_file_that_it_named_at_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    store = SqliteStore("é ?mode=ro#%41.db")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.chdir("/")
    await write(store, "a", [b"1"])
    assert await journal_of(SqliteStore("~/é ?mode=ro#%41.db"), "a") == [b"1"]


async def test_a_link_to_the_file_shares_its_locks(path):
    (link := path.with_name("link.db")).symlink_to(path)
    with process("await store.open('a'); print('held'); sys.stdin.readline()", link) as owner:
        assert owner.stdout.readline() == "held\n"
        with pytest.raises(RunLocked):
            await SqliteStore(path).open("a")


async def test_a_forked_child_does_not_keep_its_dead_parents_lock(path):
    body = """
        import os, signal, warnings
        warnings.simplefilter("ignore")
        await store.open("a")
        if child := os.fork():
            print(child)
        signal.pause()
    """
    with process(body, path) as owner:
        orphan = int(owner.stdout.readline())
    try:
        assert await journal_of(SqliteStore(path), "a") == []
    finally:
        os.kill(orphan, signal.SIGKILL)


async def test_a_disk_that_fills_up_loses_nothing_that_was_acknowledged(path):
    body = """
        import itertools, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        journal = await store.open("a")
        try:
            for written in itertools.count():
                await journal.append([b'"%b"' % (b"x" * 20_000)], status="running", requests={})
        except StoreError as error:
            print(written, error)
        await journal.aclose()
    """
    with process(body, path) as child:
        written, message = child.stdout.readline().split(" ", 1)
        assert child.wait() == 0
    assert "cannot write to" in message and "full" in message
    await write(SqliteStore(path), "a", [b"1"])
    assert len(await journal_of(SqliteStore(path), "a")) == int(written) + 1 > 1


async def test_a_read_only_store_is_explained():
    body = """
        import os, tempfile
        with tempfile.TemporaryDirectory() as folder:
            store = SqliteStore(f"{folder}/runs.db")
            await (await store.open("a")).aclose()
            os.chmod(f"{folder}/runs.db", 0o444)
            os.chmod(folder, 0o555)
            os.seteuid(os.getuid() or 65534)  # root may write anywhere
            try:
                await store.open("a")
            except StoreError as error:
                print(error)
            os.seteuid(os.getuid())
    """
    with process(body, "unused.db") as child:
        assert "must be writable" in child.stdout.readline()
        assert child.wait() == 0


def test_importing_the_package_loads_no_driver():
    code = "import sys, toolnexus._journal._codec; print({'sqlite3', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_a_block_keeps_the_file_open_between_runs_and_no_longer(path):
    before = len(os.listdir("/dev/fd"))
    async with SqliteStore(path) as store:
        assert not path.exists()
        async with store:
            await write(store, "a")
        assert path.with_name("runs.db-wal").exists()
        for file in path.parent.iterdir():
            file.unlink()
        await write(store, "b")
    assert sorted(file.name for file in path.parent.iterdir()) == ["runs.db", "runs.db-lock"]
    assert len(os.listdir("/dev/fd")) <= before and [info.run_id for info in await store.runs()] == ["b"]


async def test_a_cancel_during_a_commit_arrives_after_it(path):
    steps = []

    async def append(task_status):
        with trio.CancelScope() as scope:
            task_status.started(scope)
            await journal.append([b"1"], status="done", requests={})
            steps.append("written")
            await trio.sleep_forever()
        steps.append("cancelled")

    async with contextlib.aclosing(await SqliteStore(path).open("a")) as journal, trio.open_nursery() as nursery:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            scope = await nursery.start(append)
            await trio.testing.wait_all_tasks_blocked()
            scope.cancel()
            await trio.testing.wait_all_tasks_blocked()
            assert steps == []
    assert steps == ["written", "cancelled"] and await journal_of(SqliteStore(path), "a") == [b"1"]


@pytest.mark.parametrize("presses", [1, 3])
async def test_ctrl_c_during_a_commit_arrives_after_it(path, presses):
    body = """
        import signal, sqlite3, trio.testing
        seen, trios = [], signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGINT, lambda *arguments: (seen.append(1), trios(*arguments)))
        journal, other = await store.open("a"), sqlite3.connect(sys.argv[1], isolation_level=None)
        other.execute("BEGIN IMMEDIATE")

        async def press():  # a system task, so that trio hands the KeyboardInterrupt to the main one
            for _ in range(int(sys.argv[2])):
                await trio.testing.wait_all_tasks_blocked()
                signal.raise_signal(signal.SIGINT)
            await trio.testing.wait_all_tasks_blocked()
            other.close()

        trio.lowlevel.spawn_system_task(press)
        try:
            await journal.append([b"1"], status="done", requests={})
            print("written")
            await trio.sleep_forever()
        except KeyboardInterrupt:
            await journal.append([b"2"], status="done", requests={})
            print("interrupted", len(seen))
    """
    with process(body, path, presses) as child:
        assert child.stdout.read().split() == ["written", "interrupted", str(presses)]
    assert await journal_of(SqliteStore(path), "a") == [b"1", b"2"]


async def test_the_errors_of_failed_commits_keep_no_file_open(path):
    await write(SqliteStore(path), "a")
    sql(path, "CREATE TRIGGER refuse BEFORE INSERT ON toolnexus_batches BEGIN SELECT raise(ABORT, 'no'); END")
    before, kept = len(os.listdir("/dev/fd")), []
    async with SqliteStore(path) as store:
        for _ in range(5):
            with pytest.raises(StoreError) as caught:
                await write(store, "a")
            kept.append(caught)
    assert len(os.listdir("/dev/fd")) <= before


async def test_a_process_that_can_open_no_more_files_still_commits(path):
    body = """
        import resource
        journal = await store.open("a")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        await journal.append([b"2"], status="done", requests={})
        print("written")
    """
    await write(SqliteStore(path), "a", [b"1"])
    with process(body, path) as child:
        assert child.stdout.readline() == "written\n"
    assert await journal_of(SqliteStore(path), "a") == [b"1", b"2"]
