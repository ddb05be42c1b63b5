"""`version_1.sqlite` was written by the first release. If it no longer reads, users' stores do not: never remake it."""

import shutil
from pathlib import Path

import pytest
from stores.three_levels import team

from toolnexus import Answer
from toolnexus.agents import AgentRuntime, agent
from toolnexus.stores import SqliteStore


@pytest.fixture
def store(tmp_path):
    return SqliteStore(shutil.copy(Path(__file__).with_name("version_1.sqlite"), tmp_path))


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
