"""`write` loses nobody's work, and the built-in calls of one reply keep their order."""

import pytest

from toolnexus import Answer, builtin_tools
from toolnexus.agents import agent
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call
from toolnexus.tools._builtins import _versions

READ, WRITE = tool_call("read", path="a.txt"), tool_call("write", path="a.txt", content="the model's")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    return tmp_path / "a.txt"


def worker(folder, **options):
    return agent("a", does="works", uses={"tools": builtin_tools(folder, **options)})


def results(model):
    return [message["content"] for message in model.requests[-1]["messages"] if message["role"] == "tool"]


def after_saving(file, call):
    def reply(request):
        file.write_text("own")
        return {"tool_calls": [call]}

    return reply


async def test_write_refuses_a_file_that_changed_after_it_was_read(file):
    model = ScriptedModel([READ, after_saving(file, WRITE), READ, WRITE, "Done."])
    await worker(file.parent, approval=()).run("Go.", in_process=model)
    _, refused, seen, written = results(model)
    assert "has changed since" in refused and seen == "own" and written.startswith("wrote")


async def test_write_refuses_a_file_that_appeared_after_a_read_found_none(tmp_path):
    model = ScriptedModel([READ, after_saving(tmp_path / "a.txt", WRITE), READ, WRITE, "Done."])
    await worker(tmp_path, approval=()).run("Go.", in_process=model)
    _, refused, seen, written = results(model)
    assert "has appeared since" in refused and seen == "own" and written.startswith("wrote")


async def test_an_edit_does_not_count_as_reading_what_others_changed(file):
    edit = tool_call("edit", path="a.txt", old_string="o", new_string="O")
    model = ScriptedModel([READ, after_saving(file, edit), WRITE, "Done."])
    await worker(file.parent, approval=()).run("Go.", in_process=model)
    assert file.read_text() == "Own"


async def test_the_agents_own_changes_are_no_obstacle(file):
    edit = tool_call("edit", path="a.txt", old_string="old", new_string="new")
    model = ScriptedModel([READ, edit, tool_call("write", path="a.txt", content="first"), WRITE, "Done."])
    await worker(file.parent).run("Go.", in_process=model, wait_for=lambda request: Answer(request.id, True))
    assert file.read_text() == "the model's"


async def test_a_read_by_another_agent_does_not_make_a_stale_write_safe(file):
    async def meanwhile(request):
        file.write_text("own")
        await builtin_tools(file.parent, ["read"])[0].execute({"path": "a.txt"})
        return {"tool_calls": [WRITE]}

    await worker(file.parent, approval=()).run("Go.", in_process=ScriptedModel([READ, meanwhile, "Done."]))
    assert file.read_text() == "own"


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("saves", [True, False])
async def test_a_stored_approval_is_for_the_file_as_it_was(file, monkeypatch, exists, saves):
    if not exists:
        file.unlink()
    options = {"in_process": ScriptedModel([WRITE, "Done."]), "store": SqliteStore(file.parent / "s.db"), "run_id": "r"}
    result = await worker(file.parent).run("Go.", **options)
    monkeypatch.setattr(_versions, "_seen", {})  # as in another process
    if saves:
        file.write_text("own")
    await worker(file.parent).resume(Answer(result.pending.id, True), **options)
    assert file.read_text() == ("own" if saves else "the model's")


async def test_an_approvers_edit_of_a_write_runs(file):
    def edit(request):
        return Answer(request.id, True, args=request.args | {"content": "edited"})

    await worker(file.parent).run("Go.", in_process=ScriptedModel([WRITE, "Done."]), wait_for=edit)
    assert file.read_text() == "edited"


IN_ORDER = [
    READ,
    tool_call("bash", command="sleep 0.05; echo -n one >a.txt"),
    READ,
    tool_call("edit", path="a.txt", old_string="one", new_string="two"),
    tool_call("bash", command="cat a.txt"),
]
EXPECTED = ["old", "", "one", "replaced 1 in a.txt", "two"]


async def test_built_in_calls_run_in_their_order(file):
    model = ScriptedModel([IN_ORDER, "Done."])
    await worker(file.parent, approval=()).run("Go.", in_process=model)
    assert results(model) == EXPECTED


async def test_a_person_is_asked_once_the_earlier_calls_have_run(file):
    seen = []

    def approve(request):
        seen.append(file.read_text())
        return Answer(request.id, True)

    await worker(file.parent).run("Go.", in_process=ScriptedModel([IN_ORDER, "Done."]), wait_for=approve)
    assert seen == ["old", "one", "two"]


@pytest.mark.parametrize("stored", [True, False])
async def test_the_order_holds_when_answers_come_in_another(file, stored):
    model = ScriptedModel([IN_ORDER, "Done."])
    options = {"in_process": model} | ({"store": SqliteStore(file.parent / "s.db"), "run_id": "r"} if stored else {})
    result = await worker(file.parent).run("Go.", **options)
    for request in reversed(result.requests):
        assert result.status == "pending" and file.read_text() == "old"
        answer = Answer(request.id, True)
        result = await (worker(file.parent).resume(answer, **options) if stored else result.runtime.resume(answer))
    assert result.status == "done" and results(model) == EXPECTED


async def test_a_no_frees_the_calls_after_it(file):
    model = ScriptedModel([[WRITE, READ], "Done."])
    result = await worker(file.parent).run("Go.", in_process=model)
    await result.runtime.resume(Answer(result.pending.id, False))
    assert results(model)[1] == "old"


def replace_all(old, new):
    return tool_call("edit", path="a.txt", old_string=old, new_string=new, replace_all=True)


async def test_replace_all_spares_what_was_saved_after_it_was_shown(file):
    def save_and_approve(request):
        file.write_text("old, and my old note")
        return Answer(request.id, True)

    model = ScriptedModel([replace_all("old", "new"), "Done."])
    await worker(file.parent).run("Go.", in_process=model, wait_for=save_and_approve)
    assert "has changed since" in results(model)[0] and file.read_text() == "old, and my old note"


async def test_edits_that_were_approved_together_all_replace(file):
    model = ScriptedModel([[replace_all("o", "O"), replace_all("l", "L"), replace_all("d", "D")], "Done."])
    stored = {"store": SqliteStore(file.parent / "runs.db"), "run_id": "r", "in_process": model}
    result = await worker(file.parent).run("Go.", **stored)
    await worker(file.parent).resume(*(Answer(each.id, True) for each in result.requests), **stored)
    assert file.read_text() == "OLD"
