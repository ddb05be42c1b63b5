import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import trio
from support.tool_fixtures import alive, lines_of

from toolnexus import Answer, ConfigError, builtin_tools
from toolnexus.agents import agent
from toolnexus.testing import ScriptedModel, tool_call

needs_bwrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
GIT = "git -c user.name=a -c user.email=a@b.invalid"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def bash(root):
    [tool] = builtin_tools(root, ["bash"], sandbox=True)
    return lambda command, **args: tool.execute({"command": command, **args})


def on_host(command, folder):
    subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True)


def processes_with(word):
    def has_it(pid):
        try:
            return word.encode() in Path(f"/proc/{pid}/cmdline").read_bytes() and alive(pid)
        except OSError:
            return False

    return [pid for pid in os.listdir("/proc") if pid.isdigit() and has_it(pid)]


@needs_bwrap
async def test_only_the_folder_and_a_private_tmp_are_writable(bash, root, tmp_path):
    name = uuid.uuid4().hex
    result = await bash(f"cat; pwd; echo a >mine; echo b >$TMPDIR/{name}; cat /tmp/{name}; exit 3")
    assert (result.output, result.is_error) == (f"{root}\nb\n\n[exit code 3]", True)
    assert (root / "mine").read_text() == "a\n" and not Path("/tmp", name).exists()
    (root / "link").symlink_to(tmp_path)
    for place in ("..", "link"):
        assert "Read-only file system" in (await bash(f"echo a >{place}/outside")).output
    assert not (tmp_path / "outside").exists()
    assert not (await bash("test ! -w /usr && test ! -w /run && test -r /etc/passwd")).is_error


@needs_bwrap
async def test_a_server_on_the_host_cannot_be_reached(bash, root):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        command = f"echo >/dev/tcp/127.0.0.1/{listener.socket.getsockname()[1]}"
        assert not (await builtin_tools(root, ["bash"])[0].execute({"command": command})).is_error
        assert "refused" in (await bash(command)).output


@needs_bwrap
async def test_a_program_on_the_path_runs_even_from_tmp(bash, tmp_path, monkeypatch):
    on_host(
        "mkdir -p env/bin; echo hi >env/word; echo 'cat ${0%/*}/../word' >env/bin/greet; chmod +x env/bin/*", tmp_path
    )
    monkeypatch.setenv("PATH", f"{tmp_path}/env/bin:{os.environ['PATH']}")
    assert (await bash("greet")).output == "hi\n"


@needs_bwrap
@needs_git
async def test_git_can_be_read_but_not_changed(bash, root):
    on_host(
        "git init -q --template= . && git init -q apps/inner && mkdir -p tools/hooks && touch shared.cfg check.sh"
        "&& git config core.hooksPath tools/hooks && git config include.path ../shared.cfg"
        "&& ln -s ../../check.sh tools/hooks/pre-push"
        "&& mkdir .git/modules && git init -q --separate-git-dir .git/modules/lib lib",
        root,
    )
    on_host(f"echo a >a && git add a && {GIT} commit -qm first", root)
    assert not (await bash("echo b >>a && git status && git log && git diff | grep +b")).is_error
    files = ".git/hooks/pre-commit .git/config apps/inner/.git/config tools/hooks/new shared.cfg check.sh lib/.git"
    for command in [
        *(f"echo x >>{file}" for file in [*files.split(), ".git/modules/lib/config"]),
        *(f"mv {path} old" for path in (".git", ".git/hooks", ".git/config", "tools", "apps")),
        *("git config core.fsmonitor ./a", "rm -rf .git/objects", "rm -rf apps", "echo ../other >.git/commondir"),
    ]:
        assert (await bash(command)).is_error, command
    on_host("git log --oneline | grep first", root)


@needs_bwrap
@needs_git
async def test_a_repository_that_an_earlier_command_made_unreadable_stays_protected(bash, root):
    on_host("git init -q sub", root)
    assert not (await bash("chmod 0 sub")).is_error
    result = await bash("chmod 700 sub; echo x >sub/.git/hooks/pre-commit")
    on_host("chmod 700 sub sub/.git", root)
    assert result.is_error and not (root / "sub/.git/hooks/pre-commit").exists()


@needs_bwrap
@needs_git
async def test_write_and_edit_are_no_way_round(root):
    on_host("git init -q .", root)
    write, edit = builtin_tools(root, ["write", "edit"], approval=(), sandbox=True)
    assert "git's own" in (await write.execute({"path": ".git/hooks/pre-commit", "content": "x"})).output
    assert "git's own" in (await edit.execute({"path": ".git/config", "old_string": "[core]", "new_string": ""})).output
    assert not (await write.execute({"path": ".gitignore", "content": "x"})).is_error


@needs_bwrap
async def test_a_command_needs_no_approval_unless_the_host_says_so(root):
    tools = builtin_tools(root, sandbox=True)
    assert [tool.name for tool in tools if tool.approval] == ["write", "edit", "webfetch"]
    assert builtin_tools(root, ["bash"], ["bash", "write", "edit"], sandbox=True)[0].approval
    model = ScriptedModel([tool_call("bash", command="touch made"), "Done."])
    result = await agent("a", does="works", uses={"tools": tools}).run("Go.", in_process=model)
    assert result.status == "done" and (root / "made").exists()


@needs_bwrap
@pytest.mark.parametrize("ok", [True, False])
async def test_a_command_leaves_the_sandbox_only_with_approval(root, tmp_path, ok):
    model = ScriptedModel([tool_call("bash", command="touch ../outside", outside_sandbox=True), "Done."])
    worker = agent("a", does="works", uses={"tools": builtin_tools(root, approval=(), sandbox=True)})
    result = await worker.run("Go.", in_process=model)
    assert "outside the sandbox" in result.pending.prompt and not (tmp_path / "outside").exists()
    await result.runtime.resume(Answer(result.pending.id, ok))
    assert (tmp_path / "outside").exists() == ok


@needs_bwrap
async def test_credentials_in_the_home_folder_are_hidden(bash, tmp_path, monkeypatch):
    secrets = ".ssh/id_ed25519 .aws/credentials .config/gh/hosts.yml .netrc .bashrc kept/key"
    on_host(
        f"mkdir home; cd home; mkdir -p bin kept .ssh .aws .config/gh; ln -s kept .kube; echo seen >notes;"
        f"for file in {secrets}; do echo hunter2 >$file; done",
        tmp_path,
    )
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", f"{tmp_path}/home/bin:{os.environ['PATH']}")  # which shows a home in /tmp
    output = (await bash(f"cd; cat notes {secrets}")).output
    assert "seen" in output and "hunter2" not in output


@needs_bwrap
@needs_git
async def test_secrets_in_the_folder_are_hidden_unless_git_tracks_them(bash, root):
    on_host(
        "git init -q; git remote add origin https://me:hunter2@git.example/x.git; mkdir api;"
        f"echo fixture >test.pem; git add .; {GIT} commit -qm first; echo hunter2 | tee .env api/.env.local",
        root,
    )
    output = (await bash("git remote -v; git diff --stat; cat .env api/.env.local test.pem; rm .env; mv api b")).output
    assert "git.example" in output and "fixture" in output and "hunter2" not in output and "changed" not in output
    assert (root / ".env").read_text() == (root / "api/.env.local").read_text() == "hunter2\n"


@needs_bwrap
async def test_a_private_key_is_hidden_under_any_name(bash, root):
    (root / "deploy").write_text("-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n")
    assert (await bash("cat deploy; echo end")).output.split() == ["end"]


@needs_bwrap
async def test_a_secret_deep_in_the_folder_is_hidden(bash, root):
    on_host("mkdir -p a/b/c/d/e; echo hunter2 | tee a/b/c/d/e/.env; echo hunter3 >a/b/c/d/e/notes", root)
    assert (await bash("grep -rh hunter .")).output.split() == ["hunter3"]


@needs_bwrap
async def test_a_cancel_leaves_no_process_not_even_a_daemon(bash, root):
    word = uuid.uuid4().hex
    async with trio.open_nursery() as nursery:
        nursery.start_soon(bash, f"trap '' TERM; setsid bash -c 'echo >up; exec -a {word} sleep 1000' & sleep 1000")
        await lines_of(root / "up", 1)
        assert processes_with(word)
        nursery.cancel_scope.cancel()
    assert processes_with(word) == []


@needs_bwrap
async def test_a_command_outlives_the_thread_that_started_it_and_dies_with_the_host(root):
    word = uuid.uuid4().hex
    program = f"""
import trio, toolnexus
trio._core._thread_cache.IDLE_TIMEOUT = 0.01
[bash] = toolnexus.builtin_tools(".", ["bash"], sandbox=True)
trio.run(bash.execute, {{"command": "sleep 0.3; echo >up; exec -a {word} sleep 1000"}})
"""
    host = await trio.lowlevel.open_process([sys.executable, "-c", program], cwd=root)
    try:
        await lines_of(root / "up", 1)
    finally:
        host.kill()
        await host.wait()
    with trio.fail_after(20):
        while processes_with(word):  # noqa: ASYNC110
            await trio.sleep(0.01)


@pytest.mark.parametrize(
    ("place", "script", "cause"),
    [
        ("outside", None, "not on the PATH"),
        ("outside", "echo 'No permissions to create new namespace' >&2; exit 1", "No permissions"),
        ("root/bin", "exit 0", "outside the working folder"),
    ],
)
def test_without_a_working_bubblewrap_there_is_no_bash(root, tmp_path, monkeypatch, place, script, cause):
    (tmp_path / place).mkdir()
    if script:
        (tmp_path / place / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / place / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / place))
    with pytest.raises(ConfigError, match=f"{cause}.*apt install bubblewrap"):
        builtin_tools(root, sandbox=True)
