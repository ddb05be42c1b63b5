"""What the shell asks about, what "always" covers, and which keys count as an answer."""

import subprocess

import pytest
import trio
from cli.chat.kit import Model, open_shell, said
from cli.kit import cli, in_process

from toolnexus import Request
from toolnexus.cli._chat._approvals import Approvals
from toolnexus.testing import open_endpoint, tool_call


def bash(command):
    return tool_call("bash", command=command)


def request(command, prompt="Run bash?"):
    return Request(prompt=prompt, path=["root", "solo.1"], tool="bash", args={"command": command, "timeout_ms": 1})


def git(folder, *words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text + "\n")
    git(folder, "add", "--force", *files)
    git(folder, "commit", "-m", "work")


@pytest.fixture
def approvals(tmp_path):
    git(tmp_path, "init")
    commit(tmp_path, {"README": "one"})
    commit(tmp_path, {"README": "two"})
    (tmp_path / "out").symlink_to(tmp_path.parent)
    return Approvals({("solo", "bash"): tmp_path})


@pytest.mark.parametrize(
    "command",
    ["ls", "ls -la 'my docs'", "pwd", "git status -sb", "git --no-pager diff HEAD~1 -- src", "git log --oneline -5"],
)
async def test_a_command_that_only_reads_needs_no_approval(approvals, command):
    assert await approvals.is_allowed(request(command))
    assert not await approvals.is_allowed(request(command, "This is production. Sure?"))


@pytest.mark.parametrize(
    "command",
    [
        *("ls; touch a", "ls\ntouch a", "ls >a", "ls $(touch a)", 'ls "`touch a`"', "ls *", "ls & touch a", "./ls"),
        *("ls ~", "ls ..", "ls out", "PAGER=x git log", "git -c core.pager=x log", "git diff --output=a", "git"),
        *("git diff --no-index a b", "git diff .env /dev/null", "git show HEAD:.env", "git branch -D main", "cat .env"),
    ],
)
async def test_any_other_command_asks(approvals, command):
    assert not await approvals.is_allowed(request(command))


@pytest.mark.parametrize("name", [".env", "app/.env.local", "déjà vu/tls.key"])
async def test_git_asks_before_it_shows_a_file_of_secrets(approvals, tmp_path, name):
    commit(tmp_path, {name: "KEY=one"})
    (tmp_path / name).unlink()
    blob = git(tmp_path, "rev-parse", f"HEAD:{name}")
    shown = "diff", "diff HEAD~1 HEAD", "diff --stat -p", "show", "show --oneline", "log -p", "log --graph -U1 -n 1"
    for words in *shown, f"show -s {blob}", f"diff {blob}..{blob}":
        assert not await approvals.is_allowed(request(f"git {words}")), words
    for words in "diff --stat", "diff -- README", "diff --staged", "show HEAD~1", "log", "log -p -3 README", "status":
        assert await approvals.is_allowed(request(f"git {words}")), words


async def test_git_asks_before_it_shows_a_private_key_of_any_name(approvals, tmp_path):
    commit(tmp_path, {"deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1rZXk"})
    (tmp_path / "deploy").unlink()
    assert not await approvals.is_allowed(request("git show"))


async def test_always_for_one_git_diff_does_not_cover_the_next(approvals):
    approvals.answer(request("git diff --word-diff"), "a")
    assert not await approvals.is_allowed(request("git diff --word-diff .env"))


async def test_git_asks_where_there_is_no_ordinary_repository(approvals, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/HEAD").touch()
    assert not await Approvals({("solo", "bash"): tmp_path / "inner"}).is_allowed(request("git status"))


async def test_a_team_that_asks_for_bash_asks_for_every_command(tmp_path):
    assert not await Approvals({("solo", "bash"): tmp_path}, ["solo"]).is_allowed(request("ls"))


@pytest.mark.parametrize(
    ("first", "covered", "other"),
    [
        ("pytest tests/a.py", "pytest -x -k 'a or b'", "pytest; touch a"),
        ("touch one", "touch two", "touchy one"),
        ("git commit -m 'a; b'", "git commit --amend", "git push"),
        ("python -m pytest -q", "python -m pytest tests", "python -m pip"),
        ("python check.py a", "python check.py b", "python other.py"),
        ("uv run pytest", "uv run pytest -x", "uv run rm a"),
        ("npm run build", "npm run build -- --watch", "npm run deploy"),
        ("gh pr view 1", "gh pr view 2", "gh pr merge 1"),
        ("make test", "make test -j4", "make deploy"),
        *((command, command, f"{command} b") for command in ("rm a", "python -c pass", "make", "git -C a log")),
        *((command, command, f"{command} b") for command in ("cat a", "sudo ls", "A=1 pytest", "pytest | tail")),
    ],
)
async def test_always_covers_the_same_command_with_other_arguments(approvals, first, covered, other):
    approvals.answer(request(first), "a")
    assert await approvals.is_allowed(request(covered)) and not await approvals.is_allowed(request(other))


async def test_one_key_answers_and_a_word_that_starts_with_it_does_not(folder):
    model = Model(one=bash("touch one"), two=bash("touch two"))
    async with open_shell(folder, model) as shell:
        await shell.send("one")
        await shell.type("y")
        await shell.ready()
        await shell.send("two")
        await shell.send("avoid that")
    assert (folder / "one").exists() and not (folder / "two").exists() and model.result == "declined: avoid that"


async def test_keys_pressed_as_a_request_appears_are_no_answer(folder):
    model = Model(work=bash("touch ran"))
    async with open_shell(folder, model) as shell:
        await shell.type("work\r")
        await shell.see("asks (approval)")
        await shell.type("y\ra")
        await shell.see("press Tab.\n> a\nAllow?")
        await trio.sleep(0.6)
        assert not (folder / "ran").exists()
        await shell.type("\tn")
        await shell.see("declined")


async def test_always_and_undo_outlast_the_shell(folder):
    model = Model(
        one=[bash("touch one"), tool_call("write", path="new/a.txt", content="old")],
        two=[bash("touch two"), tool_call("edit", path="new/a.txt", old_string="old", new_string="new")],
    )
    async with open_endpoint(model) as endpoint:
        await in_process(folder, "chat", "one", endpoint=endpoint, stdin="a\na\n")
        done = await cli(folder, "chat", "-c", "two", endpoint=endpoint, stdin="/status\n/diff\n/undo\n/undo\n")
    assert "Allow?" not in done.stderr and (folder / "two").exists() and not (folder / "new").exists()
    assert "Allowed: every `touch`, every edit and write" in done.stdout and "Context: 0% of 100,000" in done.stdout
    assert "new/a.txt (new)\n@@ line 1 @@\n+new\n" in done.stdout


async def test_resume_lists_this_folders_conversations_and_reopens_one(folder):
    model = Model()
    async with open_endpoint(model) as endpoint:
        done = await in_process(
            folder, "chat", "I am Ada", endpoint=endpoint, stdin="/clear\nBob\n/resume\n/resume 1\nwho?\n"
        )
    assert "  I am Ada\nReopen one" in done.stdout and said(model.requests[-1]) == ["I am Ada", "who?"]


@pytest.mark.slow
async def test_diff_shows_what_git_has_not_got(folder):
    script = "git init -q; echo old >a; git add .; git -c user.name=a -c user.email=a@b.invalid commit -qm a"
    await trio.run_process(f"{script}; echo new >a; touch b", shell=True, cwd=folder, stdout=subprocess.DEVNULL)
    async with open_endpoint(Model()) as endpoint:
        done = await in_process(folder, "chat", endpoint=endpoint, stdin="/diff\n")
    assert "-old\n+new\n" in done.stdout and "not in git: b" in done.stdout
