"""The commands that look after a store."""

import json

import pytest
import trio
from cli.kit import cli, json_lines
from click.testing import CliRunner
from stores.kit import request, write
from support.cast import member
from support.shop import Shop

from toolnexus import Document, Image, define_tool
from toolnexus.agents import agent, open_conversations
from toolnexus.cli import main
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint, replay, tool_call

GIF = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"


@pytest.fixture
def store(tmp_path):
    return SqliteStore(tmp_path / "runs.db")


@pytest.fixture
def command(tmp_path):
    """Runs one in this process, which is much quicker."""

    async def run(*arguments, store=str(tmp_path / "runs.db")):
        env = {"TOOLNEXUS_STORE": store, "XDG_DATA_HOME": str(tmp_path), "HOME": str(tmp_path)}
        return await trio.to_thread.run_sync(lambda: CliRunner().invoke(main, arguments, env=env))

    return run


async def test_lists_come_in_pages(store, command):
    async def listed(field, *arguments):
        return [each[field] for each in json_lines((await command(*arguments, "--json")).stdout)]

    for run_id in "x/1", "y/1", "x/10", "x/3":
        await write(store, run_id, requests={run_id + id: request(run_id + id) for id in "ab"})
    assert await listed("run_id", "runs", "--prefix", "x/", "--limit", "1", "--after", "x/1") == ["x/10"]
    assert await listed("run_id", "runs", "--newest-first", "--limit", "2") == ["x/3", "x/10"]
    assert await listed("id", "pending", "--prefix", "x/", "--limit", "2", "--after", "x/1a") == ["x/1b", "x/10a"]
    assert await listed("id", "pending", "--run-id", "x/1", "--after", "x/1a", "--limit", "2") == ["x/1b"]
    gone = await command("runs", "--after", "typo")
    assert gone.exit_code == 1 and "no run 'typo'" in gone.stderr


async def test_with_no_store_they_read_what_the_shell_has_saved(command):
    done = await command("runs", store=None)
    assert (done.exit_code, done.stdout) == (0, "") and "no saved conversations" in done.stderr
    assert (await command("show", "a", store=None)).exit_code == 1
    assert (await command("prune", "--older-than", "0s", store=None)).exit_code == 2


async def test_prune_deletes_only_what_it_is_told_to(store, command):
    for run_id in "x/1", "x/2", "y/1":
        await write(store, run_id)
    for unclear in (), ("--older-than", "30"), ("--older-than", "1m"), ("--prefix", ""):
        assert (await command("prune", *unclear)).exit_code == 2
    assert (await command("prune", "--older-than", "1.5h")).stdout == "Deleted 0 runs.\n"
    assert (await command("prune", "--older-than", "0s", "--prefix", "x/")).stdout == "Deleted 2 runs.\n"
    assert json.loads((await command("prune", "--older-than-ms", "0", "--json")).stdout) == {"deleted": 1}


async def test_prune_deletes_a_cut_run_only_with_unfinished(store, command):
    await write(store, "cut", status="running")
    assert (await command("prune", "--older-than", "0s")).stdout == "Deleted 0 runs.\n"
    assert (await command("prune", "--older-than", "0s", "--unfinished")).stdout == "Deleted 1 run.\n"


async def test_a_conversation_is_shown_whole_with_its_title_cost_and_media(store, command):
    shop = Shop(hooks={"before_llm": lambda event: {"messages": event["messages"][-1:]}})
    media = Image(GIF, "image/gif"), Document.from_url("https://files.test/a.pdf?signature=hunter2")
    async with open_conversations(shop.clerk, in_process=lambda _: reply, store=store) as chats:
        reply = {"content": "Seen.", "usage": {"prompt_tokens": 10, "completion_tokens": 5, "cost": 0.01}}
        await chats.send("k", ["What is \x1b[2J this?\nTell me.", *media])
        await chats.send("k", "Thanks.")
    assert (await command("runs")).stdout.splitlines()[1].endswith(r"  What is \x1b[2J this?")
    shown = (await command("show", "k")).stdout
    assert shown.count("30 tokens, $0.02") == shown.count("Seen.") == 2 and "Tell me." in shown
    assert "[image: image/gif, 14 bytes]" in shown and "https://files.test/a.pdf]" in shown
    assert not any(text in shown for text in ("base64", "hunter2", "\x1b"))


async def test_a_run_shown_as_json_can_be_replayed(store, command):
    shop = Shop()
    async with open_conversations(shop.clerk, in_process=shop.model, store=store) as chats:
        results = [await chats.send("k", prompt) for prompt in ("ask hello \x1b[2J", "pay 5")]
        history = await chats.history("k")
    printed = (await command("show", "k", "--json")).stdout
    shown = json.loads(printed)
    assert (shown["history"], shown["status"], shown["cost_usd"]) == (history, "pending", "0.04")
    assert [(each["agent"], len(each["requests"])) for each in shown["handles"]] == [("clerk", 1), ("teller", 0)]
    for given in shown, shown["history"]:
        again = await replay(shop.clerk, given)
        assert [(each.status, each.text) for each in again] == [(each.status, each.text) for each in results]
    assert "\x1b" not in printed and (await command("show", "k", "--json", "--html")).exit_code == 2


async def test_a_background_child_is_marked(store, command):
    lead = member("lead", team=[member("reader")], background=True)
    script = [tool_call("start_task", agent="reader", prompt="read"), tool_call("wait_tasks"), "Done."]
    await lead.run("go", in_process=ScriptedModel({"lead": script, "reader": ["Read."]}), store=store, run_id="k")
    rows = (await command("show", "k")).stdout.splitlines()
    assert ["reader.1" in row for row in rows if "in the background" in row] == [True]


@pytest.mark.parametrize("flags", [(), ("--max-tokens", "100000")])
async def test_a_deferred_request_is_answered_with_other_arguments(store, command, tmp_path, flags):
    @define_tool(approval=True)
    def bash(command: str, timeout_ms: int = 5000) -> str:
        """Stands in for the team file's."""

    (tmp_path / "solo.toml").write_text('[agents.solo]\ndoes = "answers"\ntools = ["bash"]\n')
    model = ScriptedModel([tool_call("bash", command="touch asked"), "It still waits.", "It has run."])
    solo = agent("solo", does="answers", uses={"tools": [bash]})
    async with open_conversations(solo, in_process=model, store=store) as chats, open_endpoint(model) as endpoint:
        asked = (await chats.send("k", "go")).pending
        await chats.send("k", "any news?")
        for bad in ("--yes", "--args", "[1]"), ("--yes", "--args", "{"), ("--no", "--args", "{}"):
            assert (await command("answer", "solo.toml", asked.id, *bad)).exit_code == 2
        edit = "--yes", "--args", '{"command": "touch edited"}', "--store", "runs.db"
        done = await cli(tmp_path, "answer", "solo.toml", asked.id, *edit, *flags, endpoint=endpoint)
        assert (done.returncode, done.stdout) == (0, "It has run.\n"), done.stderr
        assert "command = touch edited" in done.stderr and "timeout_ms = 5000" in done.stderr
        assert (tmp_path / "edited").exists() and not (tmp_path / "asked").exists()
        assert (await chats.history("k"))[-1]["content"] == "It has run." and await chats.pending() == []
