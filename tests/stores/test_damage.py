"""A damaged journal gives a value or a `StoreError`, to a reader and to a runtime that carries it on.

Checksums catch damage to a file. The records are changed behind them, as a store of the host's own could.
"""

import collections
import json
import random
import shutil
from pathlib import Path

import pytest
import trio
from promises.flaky_store import FlakyStore
from stores.kit import journal_of, write
from stores.three_levels import team

from toolnexus import Answer
from toolnexus._journal._codec import encode
from toolnexus._journal._records import Began, Closed, Spawned, Woken
from toolnexus.agents import AgentRuntime, agent
from toolnexus.stores import RunInfo, SqliteStore, StoreError
from toolnexus.stores._views import view

JUNK = [b"", b"0", b"-", b"null", b'"', b"[]", b"{}", b"\xff", b"\0", b"[" * 5000]
ODD_VALUES = [None, True, -1, 0, 99, 10**30, "", "root", "map", "spawned", "called", "delegated", [], {}]


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(Path(__file__).with_name("version_1.sqlite"), tmp_path))


def places(value):
    """Each container inside a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def other_bytes(rng, line, others):
    at = rng.randrange(len(line))
    return [line[:at] + rng.choice([*JUNK, rng.randbytes(1)]) + line[at + rng.choice([0, 1, 4, 20]) :]]


def other_value(rng, line, others):
    """It stays JSON, so that many of these get past the decoder."""
    container, key = rng.choice(list(places(record := json.loads(line))))
    alike = [c[k] for c, k in places(json.loads(rng.choice(others))) if type(c[k]) is type(container[key])]
    container[key] = rng.choice(rng.choice([ODD_VALUES, alike or ODD_VALUES]))
    if rng.random() < 0.2:
        del container[key]
    return [json.dumps(record).encode()]


def other_order(rng, line, others):
    """The record is lost, is there twice, or follows one that another agent made."""
    foreign = json.dumps([*json.loads(line)[:2], json.loads(rng.choice(others))[2]]).encode()
    return rng.choice([[], [line, line], [foreign, line], [foreign, line]])


async def read(records):
    view(RunInfo("a", "done", 0, 0, False), records)


async def restore(records):
    store, (boss, generate) = FlakyStore(lambda: 0), team(lambda *_: None)
    store.records = list(records)
    registry = boss.registry()
    for name in "checked", "stuck", "capped":
        registry |= agent(name, does="works", soul="clerk").registry()
    with trio.fail_after(1000):
        async with AgentRuntime(registry=registry, in_process=generate, store=store, run_id="a") as rt:
            rt.list()
            await rt.wait_all(rt.recover())
            for request in rt.pending()[:1]:
                await rt.resume(Answer(request.id, True))


@pytest.mark.parametrize("use", [read, restore])
@pytest.mark.parametrize("change", [other_bytes, other_value, other_order])
async def test_changed_records_give_a_tree_or_a_store_error(autojump_clock, path, change, use):
    store, rng, outcomes = SqliteStore(path), random.Random(1), collections.Counter()
    journals = [await journal_of(store, info.run_id) for info in await store.runs()]
    others = [line for journal in journals for line in journal]
    for _ in range(250):
        journal = rng.choice(journals)
        at = rng.randrange(len(journal))
        # Often it ends there, or the next records would refuse most changes before anything used the tree.
        records = [*journal[:at], *change(rng, journal[at], others), *journal[at + 1 :][: rng.choice([0, 2, None])]]
        try:
            await use(records)
            outcomes["tree"] += 1
        except StoreError:
            outcomes["error"] += 1
    assert outcomes["tree"] >= 10 and outcomes["error"] >= 10


@pytest.mark.parametrize(("parent", "child"), [("called", "spawned"), ("map", "spawned"), ("spawned", "root")])
async def test_a_tree_that_no_runtime_makes_is_refused(parent, child):
    records = [encode("root", Spawned("boss", parent)), encode("root/boss.1", Spawned("boss", child))]
    for use in read, restore:
        with pytest.raises(StoreError, match=f"record 2 .* cannot have a child of the kind '{child}'"):
            await use(records)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ([Woken("go"), Woken("again")], "has a wake already"),
        ([Woken("go"), Began(), Woken("again")], "has a wake already"),
        ([Woken("go"), Began(), Closed("closed")], "has a turn under way"),
        ([Closed("closed"), Woken("go")], "is closed"),
    ],
)
async def test_a_life_that_no_agent_has_is_refused(changes, why):
    records = [encode("root", Spawned("boss", "called")), *(encode("root/boss.1", each) for each in changes)]
    for use in read, restore:
        with pytest.raises(StoreError, match=f"record {len(records)} .*root/boss.1 .*{why}"):
            await use(records)


@pytest.mark.parametrize(("change", "why"), [(Woken("go"), "is no agent"), (Closed("closed"), "has open children")])
async def test_a_root_that_wakes_or_closes_first_is_refused(change, why):
    with pytest.raises(StoreError, match=f"root {why}"):
        await restore([encode("root", Spawned("boss", "spawned")), encode("root", change)])


@pytest.mark.filterwarnings("ignore:left out of the list")
@pytest.mark.slow
async def test_a_changed_file_gives_the_same_tree_or_a_store_error(path):
    store, rng, outcomes = SqliteStore(path), random.Random(1), set()
    sound, tree = path.read_bytes(), (await store.read("parked")).root
    used = [at for at, byte in enumerate(sound) if byte]
    for _ in range(300):
        data = bytearray(sound)
        data[rng.choice(used)] = rng.randrange(256)
        path.write_bytes(data)
        try:
            assert (await store.read("parked")).root == tree
            await store.runs()
            await store.pending()
            await write(store, "parked")
            await store.delete("parked")
            outcomes.add("same")
        except StoreError:
            outcomes.add("error")
    assert outcomes == {"same", "error"}
