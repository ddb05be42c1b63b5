"""The parts of the shell that need no terminal."""

import io

import pytest
import trio
from cli.chat.kit import needs_bwrap
from rich.console import Console

from toolnexus import Request, builtin_tools, compactor
from toolnexus.agents import Budget, agent
from toolnexus.cli._chat import _slash
from toolnexus.cli._chat._agents import assistant, fit_to_shell
from toolnexus.cli._chat._approvals import Approvals
from toolnexus.cli._chat._command import _team_and_prompt
from toolnexus.cli._chat._cuts import telling_of_cuts
from toolnexus.cli._chat._diff import proposed_diff
from toolnexus.cli._chat._markdown import MarkdownStream
from toolnexus.cli._chat._undo import PARTLY, Edits
from toolnexus.testing import ScriptedModel, tool_call

NUMBERED = "".join(f"line{number}\n" for number in range(30))
REPLIES = {
    "code": f"Before.\n\n```python\n\n{NUMBERED}\n\n  indented\n```\nAfter.",
    "list": "Intro:\n" + NUMBERED.replace("line", "- item ") + "\nAfter.",
    "lines": f"{NUMBERED}\n# Heading\n\n> quote\n\n---\n<div>kept</div>\n\n[1]: https://x.test",
    "table": "| a | b |\n|---|---|\n" + NUMBERED.replace("line", "| x | ") + "\nAfter.",
}


def streamed(text, step):
    """The rows, and the most that were open at once."""
    stream, rows, most = MarkdownStream(Console(file=io.StringIO(), width=60)), [], 0
    for start in range(0, len(text), step):
        stream.add(text[start : start + step])
        rows += stream.take()
        most = max(most, len(stream.preview()))
    return ["".join(each.text for each in row) for row in rows + stream.take(is_over=True)], most


@pytest.mark.parametrize("kind", REPLIES)
def test_markdown_looks_the_same_however_it_is_cut_and_little_of_it_stays_open(kind):
    stream = MarkdownStream(Console(file=io.StringIO(), width=60))
    stream.add(REPLIES[kind])
    whole = ["".join(each.text for each in row) for row in stream.take(is_over=True)]
    for step in 17, 100:
        rows, most = streamed(REPLIES[kind], step)
        assert rows == whole and (most < 16 or kind == "table")
    assert kind != "lines" or whole[-3:] == ["<div>kept</div>", "", "[1]: https://x.test"]


@pytest.mark.parametrize("step", [3000, 50_000])
def test_one_endless_line_loses_no_word(step):
    words = [f"w{number}" for number in range(8000)]
    rows, most = streamed(" ".join(words), step)
    assert " ".join(rows).split() == words and most < 100


@pytest.mark.parametrize(
    ("old", "args", "expected"),
    [
        (b"a\nb", {"content": "a\nb\n"}, [" a", "-b", "\\ no newline at the end", "+b"]),
        (b"\xef\xbb\xbfa\r\nb\r\n", {"content": "a\nc\n"}, [" a", "-b", "+c"]),
        ("a\nb\n".encode("utf-16"), {"content": "a\n\x1b[2J\r\u202e\n"}, [" a", "-b", r"+\x1b[2J\r\u202e"]),
        (b"x\nx\n", {"old_string": "x", "new_string": "y", "replace_all": True}, ["-x", "-x", "+y", "+y"]),
    ],
)
def test_a_diff_has_just_the_lines_that_change(tmp_path, old, args, expected):
    (tmp_path / "f").write_bytes(old)
    diff = proposed_diff(tmp_path, "write" if "content" in args else "edit", {"path": "f", **args})
    assert [line.plain for line in diff] == ["@@ line 1 @@", *expected]


def test_a_diff_of_a_long_file_is_short_and_one_outside_the_folder_shows_nothing_of_it(tmp_path):
    (tmp_path / "f").write_text("same\n" * 100_000 + "old\n" + "same\n" * 100_000)
    diff = proposed_diff(tmp_path, "edit", {"path": "f", "old_string": "old", "new_string": "new"})
    assert len(diff) == 9 and diff[0].plain == "@@ line 99998 @@"
    diff = proposed_diff(tmp_path / "inner", "write", {"path": "../f", "content": "new\n"})
    assert "outside the working folder" in diff[0].plain and len(diff) == 3


async def test_undo_takes_back_parallel_edits_and_stops_at_somebody_elses_change(tmp_path):
    path, edits = tmp_path / "f", Edits()
    path.write_text("a b c")
    path.chmod(0o751)
    [tool] = builtin_tools(tmp_path, ["edit"], watch=edits.recording)

    async def capitalise(letter):
        await tool.execute({"path": "f", "old_string": letter, "new_string": letter.upper()})

    async with trio.open_nursery() as nursery:
        for letter in "abc":
            nursery.start_soon(capitalise, letter)
    assert path.read_text() == "A B C" and edits.undo() == {path: ""}
    assert path.read_text() == "a b c" and path.stat().st_mode & 0o777 == 0o751

    edits.begin_turn()
    await capitalise("a")
    path.write_text("A b c mine")
    await capitalise("b")
    assert edits.undo() == {path: PARTLY} and path.read_text() == "A b c mine"
    path.write_text("A b c")
    assert edits.undo() == {path: ""} and path.read_text() == "a b c"


async def test_a_guardrails_own_question_is_not_covered_by_an_earlier_always():
    def request(prompt, **args):
        return Request(prompt=prompt, path=["root", "solo.1"], tool="bash", args={"command": "make", **args})

    approvals = Approvals({})
    assert approvals.answer(request("Run bash?"), " A ").ok
    assert await approvals.is_allowed(request("Run bash?", timeout_ms=5))
    assert not await approvals.is_allowed(request("This is production. Sure?"))
    assert not approvals.answer(request("Other?"), "always ask me first").ok


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/Model X", ["/model", "X"]),
        (" /quit", ["/exit"]),
        *((line, line.split()) for line in ("/nope a", "/tmp it", "/model=a/b", "/undo.", "/git:status")),
        *((line, None) for line in ("/etc/hosts is wrong", "/tmp/ is full", "/* code */", "// code", "a /help")),
    ],
)
def test_a_line_that_starts_with_a_slash_is_a_command_unless_it_is_a_path_or_code(line, words):
    assert _slash.parse(line) == words


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["fix the tests"], (None, "fix the tests")),
        (["fix", "a.py"], (None, "fix a.py")),
        (["explain a.py"], (None, "explain a.py")),
        (["gone.toml"], ("gone.toml", "")),
        (["mine:lead", "go on"], ("mine:lead", "go on")),
    ],
)
def test_the_first_argument_is_a_team_only_if_it_is_named_like_one(words, expected):
    assert _team_and_prompt(words) == expected


def test_claude_md_is_read_where_a_folder_has_no_agents_md(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "inner").mkdir()
    for name in "CLAUDE.md", "inner/CLAUDE.md", "inner/AGENTS.md":
        (tmp_path / name).write_text(f"<{name}>")
    soul = assistant(tmp_path / "inner").soul
    assert "<CLAUDE.md>" in soul and "<inner/AGENTS.md>" in soul and "<inner/CLAUDE.md>" not in soul


def test_an_agents_md_that_links_out_of_the_repository_is_not_sent(tmp_path, capsys):
    (tmp_path / "secret").write_text("private key")
    (tmp_path / "repo/.git").mkdir(parents=True)
    (tmp_path / "repo/AGENTS.md").symlink_to("../secret")
    assert "private key" not in assistant(tmp_path / "repo").soul
    assert "link to a file outside" in capsys.readouterr().err


@needs_bwrap
async def test_a_bash_that_the_sandbox_cannot_reach_is_denied(tmp_path):
    inner = agent("inner", does="runs", model="inner", uses={"tools": builtin_tools(tmp_path, ["bash"], approval=[])})
    outer = agent("outer", does="asks", model="outer", uses={"tools": [inner.as_tool()]})
    team = fit_to_shell(outer, Edits(), Budget(), sandbox=True, compacts=False)
    script = {"outer": [tool_call("inner", prompt="go"), "ok"], "inner": [tool_call("bash", command="touch ran"), "ok"]}
    await team.first.run("go", in_process=(model := ScriptedModel(script)), guardrails=team.guardrails)
    assert "cannot be put in the sandbox" in str(model.requests) and not (tmp_path / "ran").exists()


@needs_bwrap
@pytest.mark.parametrize("was_sandboxed", [False, True])
async def test_the_sandbox_frees_bash_alone_and_keeps_edits_out_of_gits_hooks(tmp_path, was_sandboxed):
    (tmp_path / ".git/hooks").mkdir(parents=True)
    tools = builtin_tools(tmp_path, ["bash", "write"], ["bash", "write"], sandbox=was_sandboxed)
    team = fit_to_shell(agent("a", does="x", uses={"tools": tools}), Edits(), Budget(), sandbox=True, compacts=False)
    bash, write = team.first.uses["tools"]
    assert (bash.approval, write.approval) == (was_sandboxed, True)
    assert (await write.execute({"path": ".git/hooks/pre-commit", "content": "x"})).is_error


async def test_a_long_turn_that_is_compacted_twice_is_not_taken_for_a_cut_prompt(capsys):
    hook, messages = telling_of_cuts(compactor(max_tokens=500), "solo"), [{"role": "user", "content": "work"}]
    assert await hook({"messages": messages, "prompt": "work"}) is None and not capsys.readouterr().err
    for _ in range(2):
        messages += [{"role": "assistant", "content": "word " * 50}] * 20
        messages = (await hook({"messages": messages, "prompt": "work"}))["messages"]
        assert "of solo were summarised or cut" in capsys.readouterr().err
