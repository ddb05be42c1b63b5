"""The shell in a folder: diffs, allow rules, undo, the default assistant, and what a prompt can bring along."""

import base64

import pytest
from cli.chat.kit import CTRL_C, Model, open_shell, said
from cli.kit import in_process

from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


def edit(path, old, new):
    return tool_call("edit", path=path, old_string=old, new_string=new)


async def test_edits_are_approved_from_a_diff_and_can_be_undone(folder):
    first, second, original = folder / "first.txt", folder / "second.txt", b"keep\r\nold\r\n"
    first.write_bytes(original)
    second.write_text("old\n")
    (folder / ".git").mkdir()
    (folder / ".git/config").write_text("old\n")
    model = Model(
        one=edit("first.txt", "old", "new\u200b"),
        two=[edit("first.txt", "keep", "kept"), edit("second.txt", "old", "new")],
        create=tool_call("write", path="deep/er/made.txt", content="made\n"),
        git=edit(".git/config", "old", "new"),
    )
    async with open_shell(folder, model) as shell:
        await shell.send("one")
        assert "│  keep\n  │ -old\n  │ +new\\u200b\nAllow?" in shell.text
        assert (shell.look_of("-old").fg, shell.look_of("+new").fg) == ("red", "green")
        await shell.send("a")
        await shell.send("two")
        assert shell.text.count("Allow?") == 1 and "-keep\n  │ +kept" in shell.text
        await shell.send("git")  # `a` has allowed `write` too, but not git's own files
        assert shell.text.splitlines()[-1].startswith("Allow?")
        await shell.send("n")
        await shell.send("create")
        assert (folder / "deep/er/made.txt").exists()

        await shell.send("/undo")
        assert not (folder / "deep").exists()
        second.write_text("the person's own\n")
        await shell.send("/undo")
        assert "Left second.txt as it is: it has changed since." in shell.text
        assert first.read_bytes() == "keep\r\nnew\u200b\r\n".encode()
        await shell.send("/undo")
        await shell.send("/undo")
        assert first.read_bytes() == original and second.read_text() == "the person's own\n"
        await shell.send("/undo")
        assert "There are no edits to take back." in shell.text
        await shell.send("next")
    assert "taken back your last edits of first.txt" in said(model.requests[-1])[-1]


@pytest.mark.slow
async def test_a_allows_that_very_command_until_the_conversation_ends(folder):
    commands = {"same": "echo x >> log", "longer": "echo x >> log; touch more", "suffix": "echo x >> log2"}
    model = Model(**{name: tool_call("bash", command=command) for name, command in commands.items()})
    async with open_shell(folder, model) as shell:
        for line in "same", "a", "same", "longer", "n", "suffix", "n", "/clear", "same", "n":
            await shell.send(line)
    assert shell.text.count("Allow?") == 4 and (folder / "log").read_text() == "x\nx\n"
    assert not (folder / "more").exists() and not (folder / "log2").exists()


@pytest.mark.slow
async def test_the_assistant_knows_its_folder_and_follows_agents_md_and_gitignore(folder):
    here = folder / "package"
    for path, text in {
        ".git/HEAD": "",
        "AGENTS.md": "\ufeffAlways use tabs.",
        "package/AGENTS.md": "Here, use spaces.",
        "package/.gitignore": "build/\n",
        "package/build/made.py": "needle",
        "package/source.py": "needle",
    }.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
    model = Model(all=tool_call("grep", pattern="needle"), named=tool_call("grep", pattern="needle", path="build"))
    async with open_shell(here, model) as shell:
        await shell.send("all")
        assert "source.py" in model.result and "made.py" not in model.result
        await shell.send("named")
        assert "made.py" in model.result
    soul = model.requests[0]["messages"][0]["content"]
    assert f"folder, {here}," in soul and 0 < soul.index("\n\nAlways use tabs.") < soul.index("Here, use spaces.")


async def test_commands_files_and_models_from_the_prompt_line(folder):
    (folder / "my notes.txt").write_bytes("Grüße\r\n".encode("utf-16"))
    (folder / "code.py").write_text("x = 1\n")
    (folder / "dot.png").write_bytes(PNG)
    (folder / "binary").write_bytes(b"\0\1")
    model = Model()
    async with open_shell(folder, model) as shell:
        for line in "/nope with words", "/UNDO", "/model a b", "/", "/budget", "/budget max_turns 5", "see @binary":
            await shell.send(line)
        assert not model.requests
        assert "max_turns 200, max_concurrent 32, max_depth 5" in shell.text and "max_turns 205" in shell.text
        assert "Unknown command /nope" in shell.text and "binary is binary" in shell.text

        await shell.send("!echo mine $((6*7)); exit 4")
        assert "mine 42\nfailed, exit code 4" in shell.text and not model.requests
        await shell.type("!echo begun $((1+1)); sleep 600\r")
        await shell.see("begun 2")
        await shell.type(CTRL_C)
        await shell.ready()
        await shell.send("/model other")
        await shell.type("see @cod\t")
        await shell.see("> see @code.py")
        await shell.send(', @"my notes.txt", @property and a@code.py')
        prompt = said(model.requests[-1])[-1]
        assert model.requests[-1]["model"] == "other" and prompt.count("x = 1") == 1
        assert all(each in prompt for each in ("Grüße\n</", "mine 42", "begun 2", "@property"))

        await shell.send("and @dot.png")
    text, image = said(model.requests[-1])[-1]
    assert text["text"] == "and @dot.png" and image["image_url"]["url"].startswith("data:image/png")


@pytest.mark.slow
async def test_a_turn_may_take_more_than_twenty_model_calls(folder):
    async def model(request):
        is_done = len(request["messages"]) > 60
        return {"content": "Finished."} if is_done else {"tool_calls": [tool_call("read", path="solo.toml")]}

    async with open_shell(folder, model) as shell:
        await shell.send("work")
    assert shell.text.count("✓ read") == 30 and "Finished." in shell.text


async def test_undo_says_when_it_is_partial_and_ends_at_clear_and_a_path_can_answer_a_question(folder):
    replies = [
        tool_call("write", path="m.txt", content="one\n"),
        tool_call("bash", command="echo formatted >> m.txt"),
        edit("m.txt", "one", "two"),
        *("Done.", tool_call("question", question="Where?"), "Fine."),
        *(tool_call("write", path="a.txt", content="a"), "Done."),
    ]
    model = ScriptedModel(replies)
    typed = "work\ny\ny\ny\n/undo\n !echo $((6*7))\nask\n/srv2\nwrite\ny\n/clear\n/undo\n"
    async with open_endpoint(model) as endpoint:
        done = await in_process(folder, "chat", endpoint=endpoint, stdin=typed)
    assert "Took back only the later edits of m.txt" in done.stdout
    assert (folder / "m.txt").read_text() == "one\nformatted\n"
    told = said(model.requests[4])[-1]
    assert told.startswith("ask") and "your earlier edits still stand" in told and "42" in told
    assert model.requests[5]["messages"][-1]["content"] == "/srv2"
    assert done.stdout.endswith("There are no edits to take back.\n") and (folder / "a.txt").exists()
