"""What the shell shows of a turn, and what becomes of the keys that are typed during one."""

import os

import pytest
import trio
from cli.chat.kit import CTRL_C, CTRL_D, ESC, Model, needs_bwrap, open_shell, said
from cli.kit import cli, terminal

from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

HOSTILE = r"printf '\033]0;title\007\033[2J\033[8mhidden\n'"
BACKGROUND_TEAM = """
from toolnexus import builtin_tools, define_tool
from toolnexus.agents import agent

def noisy() -> str:
    "Prints."
    print("printed \\x1b[2J by a tool")
    return "ok"

tools = [*builtin_tools(".", ["bash"], approval=[]), define_tool(noisy)]
worker = agent("worker", does="works", model="worker", uses={"tools": tools})
lead = agent("lead", does="leads", model="lead", team=[worker], background=True)
"""


def bash(command):
    return tool_call("bash", command=command)


def held_until(event, reply):
    async def hold(_):
        await event.wait()
        return reply

    return hold


async def test_calls_show_with_their_output_as_it_comes_and_failures_as_failures(folder):
    os.mkfifo(folder / "go")
    (folder / "a.txt").write_text("alpha\n")
    model = Model(
        build=bash(f"echo step $((1+0)); read <go; seq 100 140; {HOSTILE}; exit 1"),
        read=tool_call("read", path="a.txt"),
        edit=tool_call("edit", path="a.txt", old_string="absent", new_string="x"),
        hang=bash("echo so far $((6*7)); sleep 600"),
    )
    async with open_shell(folder, model) as shell:
        await shell.send("build")
        await shell.type("y\r")
        await shell.see("│ step 1")  # while the command still waits
        await trio.Path(folder / "go").write_text("\n")
        await shell.ready()
        assert shell.look_of("failed, exit code 1").fg == "red" and "done" not in shell.text
        assert "│ 140" in shell.text and "27 more lines" in shell.text and "│ 120" not in shell.text
        assert r"\x1b]0;title\x07\x1b[2J\x1b[8mhidden" in shell.text and "\x07" not in shell.terminal.raw
        assert "30 tokens, $0.020" in shell.text
        await shell.send("/output")
        assert "\n120\n" in shell.text

        await shell.send("read")
        assert "✓ read a.txt · done\n  │ alpha" in shell.text
        await shell.send("edit")
        assert "this would fail now" in shell.text
        await shell.send("y")
        assert "✗ edit a.txt · failed" in shell.text and "old_string is not in" in shell.text

        await shell.send("hang")
        await shell.type("y\r")
        await shell.see("so far 42")
        await shell.type(CTRL_C)
        await shell.ready()
        assert "· stopped\n  │ so far 42" in shell.text
        await shell.send("and?")
    assert "so far 42" in model.result


@pytest.mark.slow
async def test_markdown_is_rendered_and_reasoning_is_dimmed(folder):
    reply = "# Title\n\nSome **strong** text, List<T> and [a link](https://x.test/&#27;).\n\n```sh\nls -l\n```\n- item"
    async with open_shell(
        folder, Model(go={"reasoning": "Pondering it.", "content": reply}), chunk_delay_ms=10
    ) as shell:
        await shell.send("go")
    assert "Pondering it.\n\nTitle\n\nSome strong text, List<T> and a link (https://x.test/" in shell.text
    assert "  ls -l\n\n • item" in shell.text and "```" not in shell.text
    assert shell.look_of("strong").bold and not shell.look_of("Some").bold
    assert "\x1b[2;3mPondering it." in shell.terminal.raw and "\x1b]" not in shell.terminal.raw


async def test_typing_shows_during_a_turn_enter_steers_it_and_esc_stops_it(folder):
    go_on = trio.Event()
    model = Model(work=held_until(go_on, tool_call("glob", pattern="*")), hang=held_until(trio.Event(), ""))
    async with open_shell(folder, model) as shell:
        await shell.type("work\r")
        await shell.see("running")
        await shell.type("use tabs")
        await shell.see("> use tabs")
        await shell.type("\r/model other\r")
        await shell.see("That will run when the current work ends.")
        go_on.set()
        await shell.ready()
        assert len(model.requests) == 2 and "use tabs" in said(model.requests[1])[-1]
        assert "The model is now other." in shell.text

        for key, draft in (ESC, "first draft"), (CTRL_C, "second draft"):
            await shell.type("hang\r")
            await shell.see("running")
            await shell.type(f"steer before the {draft}\r{draft}{key}")
            await shell.ready()
            assert shell.text.endswith(f"> {draft}") and "Interrupted." in shell.text
            await shell.send("")
            assert said(model.requests[-1])[-1].endswith(f"steer before the {draft}</item>\n</inbox>\n\n{draft}")
    assert "/model" not in str(model.requests)


@pytest.mark.slow
@pytest.mark.parametrize("way_out", ["\t", "\r", "\x15"], ids=["tab", "send", "clear"])
async def test_a_draft_keeps_the_cursor_when_an_approval_arrives(folder, way_out):
    go_on = trio.Event()
    model = Model(work=held_until(go_on, bash("touch ran")))
    async with open_shell(folder, model) as shell:
        await shell.type("work\r")
        await shell.see("running")
        await shell.type("an")
        await shell.see("> an")
        go_on.set()
        await shell.ready()
        await trio.sleep(1.2)  # a pause for thought
        await shell.type("y")
        await shell.see("press Tab.\n> any\nAllow?")
        await shell.type(way_out)
        await shell.until(lambda screen: "press Tab" not in screen and "Allow?" in screen)
        await shell.send("n")
        assert shell.text.endswith("> any") == (way_out == "\t")
    assert ("any" in said(model.requests[-1])[-1]) == (way_out == "\r")
    assert model.result.startswith("declined") and not (folder / "ran").exists()


@pytest.mark.slow
async def test_a_question_shows_its_options_once_and_takes_a_number(folder):
    model = Model(ask=tool_call("question", question="Colour?", options=["crimson", "teal"]))
    async with open_shell(folder, model) as shell:
        await shell.send("ask")
        assert shell.text.endswith("│ Colour?\n  │ 1. crimson\n  │ 2. teal\nAnswer:")
        assert shell.text.count("crimson") == shell.text.count("Colour?") == 1
        await shell.send("/help")  # no answer
        await shell.see("/undo")
        await shell.send("2")
    assert model.result == "teal"


@pytest.mark.slow
async def test_background_children_show_in_the_tree_with_their_cost(folder):
    (folder / "crew.py").write_text(BACKGROUND_TEAM)
    start = [tool_call("start_task", agent="worker", prompt=prompt) for prompt in ("first job", "second job")]
    script = {"lead": [start, "Waiting."], "worker": [tool_call("noisy"), bash("echo $((3*4)) up; sleep 600")]}
    model = ScriptedModel(script, usage={"prompt_tokens": 10, "completion_tokens": 5, "cost": 0.25})
    async with open_shell(folder, model, "crew:lead") as shell:
        await shell.type("go\r")
        await shell.until(
            lambda screen: screen.count("│ 12 up") == 2 and screen.count("running  30 tokens, $0.50") == 2
        )
        await shell.type(ESC)
        await shell.ready()
        await shell.send("/agents")
    *_, lead, first, second, _, _ = shell.text.splitlines()
    assert "90 tokens, $1.50" in lead and "worker.1" in first and "interrupted" in second
    assert shell.text.count(r"printed \x1b[2J by a tool") == 2


@needs_bwrap
@pytest.mark.slow
async def test_a_sandboxed_command_needs_no_approval_and_is_gone_after_ctrl_c(folder, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "escaped"
    os.mkfifo(folder / "alive")
    model = Model(
        try_=bash(f"touch inside; touch {outside}"),
        hang=bash("exec 3>alive; setsid sleep 600 & echo up $((1+1)); wait"),
    )
    alive = os.open(folder / "alive", os.O_RDONLY | os.O_NONBLOCK)
    async with trio.lowlevel.FdStream(alive), open_shell(folder, model, "solo.toml", "--sandbox") as shell:
        await shell.send("try_")
        assert (folder / "inside").exists() and not outside.exists() and "Allow?" not in shell.text
        await shell.type("hang\r")
        await shell.see("up 2")
        with pytest.raises(BlockingIOError):
            os.read(alive, 1)
        await shell.type(CTRL_C)
        await shell.ready()
        assert os.read(alive, 1) == b""  # at once: no process holds the pipe


@pytest.mark.slow
async def test_without_bubblewrap_the_sandbox_says_how_to_install_it_and_nothing_runs(folder):
    model = Model()
    async with (
        open_endpoint(model) as endpoint,
        terminal(folder, "chat", "--sandbox", endpoint=endpoint, PATH=str(folder)) as screen,
    ):
        assert await screen.exit_code() == 2
    assert "install" in screen.text and "bubblewrap" in screen.text and not model.requests


async def test_with_piped_input_stdout_has_only_the_replies(folder):
    (folder / "a.txt").write_text("alpha\n")
    model = Model(
        build=bash(f"echo out $((2*2)); {HOSTILE}; exit 3"),
        write=tool_call("write", path="a.txt", content="beta\n"),
        think={"reasoning": "Pondering.", "content": "**Plain**\r\nlines"},
    )
    typed = "build\na\nbuild\nwrite\ny\n/undo\nwrite\n/model other\n!echo mine $((5*5))\nthink\n"
    async with open_endpoint(model) as endpoint:
        done = await cli(folder, "chat", endpoint=endpoint, stdin=typed)
    replies = ["Over."] * 3 + [
        "Took back the edits of a.txt.",
        "Over.",
        "The model is now other.",
        "**Plain**",
        "lines",
    ]
    assert done.stdout.splitlines() == replies and done.returncode == 0
    assert done.stderr.count("│ out 4") == done.stderr.count("bash failed, exit code 3") == 2
    assert all(each in done.stderr for each in ("│ -alpha\n  │ +beta", "mine 25", "Pondering."))
    assert "\x1b" not in done.stderr and (folder / "a.txt").read_text() == "alpha\n"


@pytest.mark.slow
async def test_on_a_dumb_terminal_a_half_typed_line_is_no_answer_and_is_not_lost(folder):
    asked, go_on = trio.Event(), trio.Event()

    async def slowly(_):
        asked.set()
        await go_on.wait()
        return bash("touch ran")

    model = Model(work=slowly)
    async with open_endpoint(model) as endpoint, terminal(folder, "chat", endpoint=endpoint, TERM="dumb") as screen:
        await screen.expect("> ")
        await screen.type("work\r")
        await asked.wait()
        await screen.type("y")
        await screen.expect("y")
        go_on.set()
        await screen.expect("first send your line")
        await screen.type("a\r")
        await screen.expect("Allow?")
        await screen.type("\r")
        await screen.expect("Noted.")
        await screen.type(CTRL_D)
        assert await screen.exit_code() == 0
    assert ">ya<" in said(model.requests[-1])[-1] and not (folder / "ran").exists()


@pytest.mark.slow
async def test_a_flood_of_output_and_text_leaves_ctrl_c_working(folder):
    model = Model(flood=bash("yes 'a long enough line of output'"), talk="word " * 50_000)
    async with open_shell(folder, model) as shell:
        await shell.send("flood")
        await shell.type("y\r")
        await shell.see("│ a long enough")
        await shell.type(CTRL_C)
        await shell.ready()
        assert len(shell.text.splitlines()) < 40
        await shell.type("talk\r")
        await shell.see("word word")
        await shell.type(CTRL_C)
        await shell.terminal.prompt()
        await shell.terminal.type("again\r")
        await shell.terminal.expect("Noted.")


@pytest.mark.slow
async def test_the_shell_ends_with_its_command_when_the_terminal_hangs_up(folder):
    os.mkfifo(folder / "alive")
    model = Model(hang=bash("exec 3>alive; echo up $((1+1)); sleep 600"))
    alive = os.open(folder / "alive", os.O_RDONLY | os.O_NONBLOCK)
    async with trio.lowlevel.FdStream(alive), open_shell(folder, model) as shell:
        await shell.send("hang")
        await shell.type("y\r")
        await shell.see("up 2")
        await shell.terminal._stream.aclose()
        await shell.terminal.process.wait()
        assert os.read(alive, 1) == b""


@pytest.mark.slow
async def test_a_paste_during_a_streamed_reply_stays_one_draft(folder):
    model = Model(talk="a line\n" * 10_000)
    async with open_shell(folder, model, chunk_delay_ms=5) as shell:
        await shell.type("talk\r")
        await shell.see("a line\n" * 20)
        assert "\x1b[?2004l" not in shell.terminal.raw  # or the terminal would not mark the paste
        await shell.type(f"\x1b[200~y\r/undo\rlast\x1b[201~{ESC}")
        await shell.terminal.prompt()
        await shell.until(lambda screen: screen.endswith("> y\n  /undo\n  last"))
        await shell.send("")
    assert said(model.requests[-1]) == ["talk", "y\n/undo\nlast"]
