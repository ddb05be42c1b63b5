"""Conversations that are long, saved, continued, compacted and cleared."""

import json
import os
import shutil
from pathlib import Path

import pytest
from cli.chat.kit import CTRL_D, Model, needs_bwrap, open_shell, said
from cli.kit import cli, in_process, json_lines, terminal

from toolnexus import ProviderError
from toolnexus.testing import open_endpoint, tool_call


class SmallModel:
    """Refuses a request of over 32,000 tokens. A summary names the facts that it was shown."""

    def __init__(self, refusal="This model's maximum context length is 32000 tokens."):
        self.refusal, self.refused, self.summaries, self.requests = refusal, 0, 0, []

    async def __call__(self, request):
        text = json.dumps(request)
        if len(text) // 4 > 32_000:
            self.refused += 1
            raise ProviderError(self.refusal, status=400)
        if not request["tools"]:
            self.summaries += 1
            return {"content": "In short, the password is swordfish." if "swordfish" in text else "In short, nothing."}
        self.requests.append(request)
        last = request["messages"][-1]
        if last["role"] == "user" and last["content"].startswith("read"):
            return {"tool_calls": [tool_call("read", path="long.txt")]}
        return {"content": f"Reply to {said(request)[-1].split()[-1]}. " + "filler" * 50}


def saved_files():
    return [path for path in Path(os.environ["XDG_DATA_HOME"]).rglob("*") if path.is_file()]


@pytest.mark.slow
async def test_three_hundred_turns_fit_a_model_with_32000_tokens(folder, monkeypatch):
    monkeypatch.setattr("cli.kit.PATIENCE", 600)
    (folder / "long.txt").write_text("a line of a long file\n" * 500)
    model = SmallModel()
    async with open_endpoint(model) as endpoint, terminal(folder, "chat", endpoint=endpoint) as screen:
        await screen.say("hello 0")
        await screen.say("The password is swordfish. 1")
        for number in range(2, 300):
            await screen.say(f"{'read' if number % 10 == 0 else 'say'} {'padding ' * 20}{number}")
            await screen.expect(f"Reply to {number}.")
        await screen.say("/exit")
        assert await screen.exit_code() == 0
    assert "Error" not in screen.text and model.refused >= 3 and model.summaries >= 3
    assert "In short, the password is swordfish." in str(model.requests[-1]["messages"])


@pytest.mark.parametrize("team", ["solo.toml", pytest.param("crew:solo", marks=pytest.mark.slow)])
async def test_a_full_context_is_cut_and_compact_and_clear_make_room(folder, team):
    (folder / "crew.py").write_text(
        "from toolnexus import *; from toolnexus.agents import agent\n"
        "solo = agent('solo', does='answers', uses={'tools': builtin_tools('.')})"
    )
    (folder / "big.txt").write_text("word " * 10_000)
    model = SmallModel("prompt is too long: 40000 tokens > 32000 maximum")
    async with open_shell(folder, model, team) as shell:
        await shell.send("/compact")
        assert "nothing to compact" in shell.text
        for line in "hello 1", "the password is swordfish 2", "@big.txt 3", "@big.txt 4", "@big.txt 5", "then 6":
            await shell.send(line)
        assert model.refused and "Reply to 6." in shell.text and "Error" not in shell.text
        assert "were summarised or cut" in shell.text and "prompt is too long for" not in shell.text

        before, summaries = len(str(model.requests[-1])), model.summaries
        await shell.send("/compact")
        assert model.summaries > summaries and "The model now sees" in shell.text
        await shell.send("after 7")
        assert len(str(model.requests[-1])) < before / 4 and "swordfish" in str(model.requests[-1])

        await shell.send("/clear")
        await shell.send("fresh 8")
    assert said(model.requests[-1]) == ["fresh 8"]


async def test_a_conversation_is_saved_listed_and_continued_in_its_folder(folder):
    (folder / "elsewhere").mkdir()
    model = Model(I="Hello, Ada.")
    async with open_shell(folder, model) as shell:
        await shell.send("I am Ada, see @solo.toml")
        await shell.type(CTRL_D)
        assert await shell.terminal.exit_code() == 0
    async with open_endpoint(model) as endpoint:
        await in_process(folder / "elsewhere", "chat", endpoint=endpoint, stdin="another folder\n")
    async with open_shell(folder, model, "--continue") as shell:
        assert "> I am Ada, see @solo.toml\nHello, Ada.\n>" in shell.text
        await shell.type("\x1b[A")
        await shell.until(lambda screen: screen.endswith("> I am Ada, see @solo.toml"))
        await shell.send("\x15who am I?")
    assert [line[:9] for line in said(model.requests[-1])] == ["I am Ada,", "who am I?"]
    runs = json_lines((await in_process(folder, "runs", "--json")).stdout)
    assert [run["title"] for run in runs] == ["I am Ada, see @solo.toml", "another folder"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in saved_files() if path.suffix == ".db")


@pytest.mark.slow
async def test_no_save_leaves_nothing_to_continue(folder):
    model = Model()
    async with open_shell(folder, model, "--no-save") as shell:
        for line in "one", "/model other", "two":
            await shell.send(line)
    assert said(model.requests[-1]) == ["one", "two"] and not saved_files()
    done = await in_process(folder, "chat", "--continue")
    assert done.returncode == 2 and "no saved conversation in this folder" in done.stderr


@pytest.mark.slow
async def test_continue_finds_the_team_and_a_named_run_and_skips_a_shell_in_which_nothing_was_said(folder):
    model = Model()
    async with open_endpoint(model) as endpoint:
        await in_process(folder, "chat", endpoint=endpoint, stdin="to the assistant\n")
        await in_process(folder, "chat", "./solo.toml", "--run-id", "named", endpoint=endpoint, stdin="to solo\n")
        await in_process(folder, "chat", endpoint=endpoint, stdin="/budget\n")
        done = await in_process(folder, "chat", "-c", endpoint=endpoint, stdin="more\n")
    assert said(model.requests[-1]) == ["to solo", "more"] and done.stdout == "Noted.\n"
    assert len(json_lines((await in_process(folder, "runs", "--json")).stdout)) == 2


@pytest.mark.slow
async def test_a_data_folder_that_cannot_be_made_costs_only_the_saving(folder):
    async with open_endpoint(Model()) as endpoint:
        done = await cli(folder, "chat", endpoint=endpoint, stdin="hi\n", XDG_DATA_HOME=str(folder / "solo.toml"))
    assert (done.returncode, done.stdout) == (0, "Noted.\n") and "is not saved" in done.stderr


async def test_a_chat_that_the_released_version_stored_opens_with_its_messages_and_caps(folder):
    """That was `chat solo.toml --run-id talk --max-tokens 3000`, with two prompts and `/budget max_tokens 1000`."""
    shutil.copy(Path(__file__).with_name("released.sqlite"), folder / "old.db")
    model = Model()
    async with open_endpoint(model) as endpoint:
        flags = "--store", "old.db", "--run-id", "talk"
        done = await in_process(folder, "chat", "solo.toml", *flags, endpoint=endpoint, stdin="who am I?\n/budget\n")
    assert said(model.requests[-1]) == ["my name is Ada", "run echo old", "who am I?"]
    assert "Spent: 3,165 tokens" in done.stdout and "max_tokens 4,000" in done.stdout


async def test_a_prompt_that_is_too_long_fails_and_the_next_works(folder):
    (folder / "big.txt").write_text("word " * 40_000)
    async with open_endpoint(model := SmallModel()) as endpoint:
        done = await in_process(folder, "chat", endpoint=endpoint, stdin="look @big.txt\nthen 2\n")
    assert "too long" in done.stderr and "Reply to 2." in done.stdout and "word" not in str(said(model.requests[-1]))


async def test_news_and_the_chosen_model_outlast_the_shell_and_the_news_is_told_once(folder):
    model = Model(write=tool_call("write", path="a.txt", content="a"))
    async with open_endpoint(model) as endpoint:
        await in_process(folder, "chat", endpoint=endpoint, stdin="write\ny\n/undo\n!echo $((6*7))\n/model other\n")
        done = await cli(folder, "chat", "-c", endpoint=endpoint, stdin="/undo\nnext\n")
        told = said(model.requests[-1])[-1]
        assert "taken back your last edits of a.txt" in told and "42" in told
        assert model.requests[-1]["model"] == "other" and "no edits to take back" in done.stdout
        await in_process(folder, "chat", "-c", "--model", "third", endpoint=endpoint, stdin="last\n")
    assert (model.requests[-1]["model"], said(model.requests[-1])[-1]) == ("third", "last")


@needs_bwrap
@pytest.mark.slow
async def test_a_continued_conversation_stays_in_the_sandbox_until_told_otherwise(folder, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "made"
    async with open_endpoint(Model(run=tool_call("bash", command=f"touch inside {outside}"))) as endpoint:
        await in_process(folder, "chat", "--sandbox", "--run-id", "boxed", endpoint=endpoint, stdin="hi\n")
        await cli(folder, "chat", "--run-id", "boxed", endpoint=endpoint, stdin="run\n")
        assert (folder / "inside").exists() and not outside.exists()
        done = await in_process(folder, "chat", "-c", "--no-sandbox", endpoint=endpoint, stdin="run\ny\n")
    assert "Allow?" in done.stderr and outside.exists()
