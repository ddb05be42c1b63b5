import asyncio
import os
import shutil
import signal
import subprocess
import sys

import pytest
import trio
from support.tool_fixtures import alive, lines_of

from toolnexus import ToolResult, builtin_tools
from toolnexus.agents import agent, open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call
from toolnexus.tools._process import _members


@pytest.fixture
def bash(tmp_path):
    [tool] = builtin_tools(tmp_path, ["bash"])
    return lambda command, **args: tool.execute({"command": command, **args})


async def test_output_errors_and_the_exit_code_come_back(bash, tmp_path):
    assert await bash("pwd; cat") == ToolResult(f"{tmp_path}\n", False, {"exit_code": 0})
    assert await bash("echo a; echo b >&2; exit 3") == ToolResult("a\nb\n\n[exit code 3]", True, {"exit_code": 3})


async def test_keys_are_not_inherited(bash, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "COLOUR"):
        monkeypatch.setenv(name, "inherited")
    assert (await bash("env | grep =inherited")).output == "COLOUR=inherited\n"


async def test_long_output_keeps_its_start_and_its_end(bash):
    output = (await bash("seq 1000000")).output
    assert output.startswith("1\n2\n") and output.endswith("\n1000000\n")
    assert len(output) < 31_000 and "bytes of output left out" in output


@pytest.mark.parametrize("prefix", ["", "trap '' TERM HUP;", "set -m;"])
async def test_a_cancel_leaves_no_process(bash, tmp_path, prefix):
    if prefix == "set -m;" and not os.path.isdir("/proc"):
        pytest.skip("without /proc, only the process group is found")
    async with trio.open_nursery() as nursery:
        command = "echo $$ >pids; sleep 1000 & echo $! >>pids; sh -c 'echo $$ >>pids; exec sleep 1000'; true"
        nursery.start_soon(bash, prefix + command)
        pids = await lines_of(tmp_path / "pids", 3)
        assert all(map(alive, pids))
        nursery.cancel_scope.cancel()
    assert not any(map(alive, pids))


async def test_a_background_job_ends_with_its_shell(bash):
    result = await bash("sleep 1000 & echo $!")
    assert not result.is_error and not alive(int(result.output))


async def test_a_timeout_keeps_the_output_so_far(bash):
    result = await bash("echo $$; sleep 1000", timeout_ms=500)
    assert result.is_error and result.output.endswith("[timed out after 500 ms]")
    assert not alive(int(result.output.split()[0]))


def test_it_runs_for_an_asyncio_caller(bash):
    assert asyncio.run(bash("echo hello")).output == "hello\n"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("git commit --allow-empty", 1),
        ("git commit --allow-empty --amend", 0),
        ("git rebase -i --root", 0),
        ("$VISUAL a && $EDITOR a && echo a | $PAGER", 0),
        ("printf 'protocol=https\\nhost=shop.invalid\\n' | git credential fill", 128),
        ("read word </dev/tty", 1),
    ],
)
async def test_nothing_waits_for_a_person(bash, tmp_path, monkeypatch, command, code):
    stuck = tmp_path / "stuck"
    stuck.write_text("#!/bin/sh\nexec sleep 1000\n")
    stuck.chmod(0o755)
    settings = f"[core]\neditor={stuck}\naskPass={stuck}\n[sequence]\neditor={stuck}\n[user]\nname=a\nemail=a@b.invalid"
    (tmp_path / "settings").write_text(settings)
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    for name in ("EDITOR", "VISUAL", "PAGER", "SSH_ASKPASS"):
        monkeypatch.setenv(name, str(stuck))
    assert not (await bash("git init -q && git commit --allow-empty -m first")).is_error
    assert (await bash(command, timeout_ms=20_000)).metadata == {"exit_code": code}


def shell_agent(folder, command):
    model = ScriptedModel([tool_call("bash", command=command), "Done."])
    return agent("a", does="works", uses={"tools": builtin_tools(folder, ["bash"], approval=())}), model


async def test_output_is_reported_as_it_comes(tmp_path):
    worker, model = shell_agent(tmp_path, r"printf 'one \xc3'; until [ -e go ]; do sleep 0.01; done; printf '\xa9 two'")
    deltas = []
    async with worker.stream("Go.", in_process=model) as events:
        async for event in events:
            if event.type == "progress":
                deltas.append(event.delta)
                (tmp_path / "go").touch()
    assert deltas == ["one ", "é two"]


async def test_a_flood_of_output_is_no_flood_of_events(tmp_path):
    worker, model = shell_agent(tmp_path, "yes | head -c 20000000; echo end")
    started = trio.current_time()
    async with worker.stream("Go.", in_process=model) as events:
        deltas = [event.delta async for event in events if event.type == "progress"]
    assert len(deltas) <= (trio.current_time() - started) * 20 + 1
    assert max(map(len, deltas)) < 31_000 and "".join(deltas).endswith("end\n")


@pytest.mark.parametrize("stored", [False, True])
async def test_after_an_interrupt_the_model_gets_the_output_so_far(tmp_path, stored):
    worker, model = shell_agent(tmp_path, "echo pid $$; sleep 1000")
    store = SqliteStore(tmp_path / "runs.db") if stored else None
    async with open_conversations(worker, in_process=model, store=store) as chats:
        async with chats.stream("k", "Go.") as events:
            async for event in events:
                if event.type == "progress":
                    break
        assert len(model.requests) == 1 and not alive(event.delta.split()[1])
        await chats.send("k", "What happened?")
    [result] = [message["content"] for message in model.requests[1]["messages"] if message["role"] == "tool"]
    assert "outcome unknown" in result and result.endswith(event.delta)


async def test_a_cancel_of_the_hosts_own_call_is_raised(bash, tmp_path):
    async def call():
        await bash("echo some output; sleep 0.1; echo >up; sleep 1000")
        pytest.fail("the cancel was swallowed")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await lines_of(tmp_path / "up", 1)
        nursery.cancel_scope.cancel()


def test_ctrl_c_at_any_line_leaves_no_process(bash, monkeypatch):
    """SIGINT is raised at the first line that the tool runs, in the next run at the second, and so on."""
    started, real_init = [], subprocess.Popen.__init__

    def init(self, *args, **kwargs):
        real_init(self, *args, **kwargs)
        started.append(self)

    def trace(frame, event, arg):
        if not frame.f_code.co_filename.endswith(("_process.py", "_shell.py")) or frame.f_code.co_name == "_members":
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in tried and not sent:
            tried.add(place)
            sent.append(place)
            signal.raise_signal(signal.SIGINT)
        return trace

    monkeypatch.setattr(subprocess.Popen, "__init__", init)
    tried, old_trace = set(), sys.gettrace()
    while True:
        sent, interrupted = [], False
        sys.settrace(trace)
        try:
            trio.run(bash, "sleep 1000 & echo started")
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.settrace(old_trace)
        for process in started:
            assert process.returncode is not None and _members(process.pid) == [], sent
        started.clear()
        assert interrupted == bool(sent)
        if not sent:
            break
    assert len(tried) > 40
