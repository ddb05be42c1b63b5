"""`run`, and what follows a pending one: `pending`, `answer`, `runs` and `show`."""

import json
import shlex
import signal
import sys
from html.parser import HTMLParser
from urllib.parse import urlsplit

import pytest
import trio
from cli.kit import COMMAND, PIPES, cli, environment, in_process, json_lines, started, terminal
from click.testing import CliRunner
from stores.kit import write
from support.cast import echo

from toolnexus import ProviderError, Request
from toolnexus._journal._codec import encode_request
from toolnexus.cli import main
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

HOSTILE = "[bold]x[/bold] \x1b[2J\x9b <script>alert(1)</script> café"


def team_model(command="touch ran", last="All done."):
    lead = [tool_call("task", agent="worker", prompt="go"), last]
    return ScriptedModel({"lead": lead, "worker": [tool_call("bash", command=command), "ok"]})


async def test_an_agent_from_the_current_folder_answers_on_stdout_with_progress_on_stderr(folder):
    (folder / "mine.py").write_text(
        "from toolnexus import define_tool\nfrom toolnexus.agents import agent\nprint('importing')\n"
        "def add(a: int, b: int):\n    print('adding')\n    return a + b\n"
        "boss = agent('boss', does='adds', uses={'tools': [define_tool(add)]})\n"
    )
    model = ScriptedModel([tool_call("add", a=2, b=3), echo])
    async with open_endpoint(model) as endpoint:
        flags = "--model", "m", "--base-url", endpoint.base_url
        # The installed script does not have the current folder on its path.
        done = await cli(folder, "run", "mine:boss", "-", *flags, stdin="2+3?\n", PYTHONSAFEPATH="1", FORCE_COLOR="1")
    assert (done.returncode, done.stdout) == (0, "5\n")
    assert sorted(done.stderr.splitlines()) == ["adding", "boss.1: add 2 3", "boss.1: done, 30 tokens", "importing"]
    assert (model.requests[0]["model"], model.requests[0]["messages"][-1]["content"]) == ("m", "2+3?")


async def test_text_is_made_harmless_and_json_keeps_it_exactly(folder):
    async with open_endpoint(ScriptedModel([HOSTILE])) as endpoint:
        plain = await cli(folder, "run", "solo.toml", "go", "-q", endpoint=endpoint)
        exact = await in_process(folder, "run", "solo.toml", "go", "--json", endpoint=endpoint)
    assert (plain.stdout, plain.stderr) == ("[bold]x[/bold] \\x1b[2J\\x9b <script>alert(1)</script> café\n", "")
    assert exact.stdout.rstrip().isprintable()
    assert json.loads(exact.stdout).items() >= {"text": HOSTILE, "status": "done", "total_tokens": 15}.items()


@pytest.mark.parametrize(
    ("step", "flags", "code", "message"),
    [
        (ProviderError("no such model", status=404), [], 1, "no such model"),
        ("ok", ["--base-url", "nonsense"], 2, "http://"),
        (tool_call("bash", command="true"), [], 3, "--store"),
        (tool_call("nope"), ["--max-turns", "1"], 4, "maxTurns"),
    ],
)
async def test_the_exit_code_and_stderr_say_how_it_ended(folder, step, flags, code, message):
    async with open_endpoint(ScriptedModel([step])) as endpoint:
        done = await in_process(folder, "run", "solo.toml", "go", *flags, endpoint=endpoint)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr


async def test_with_no_model_it_says_how_to_name_one(folder):
    done = await in_process(folder, "run", "solo.toml", "go")
    assert done.returncode == 2 and "--model" in done.stderr


async def test_ctrl_c_exits_130_and_the_same_run_id_carries_on(folder):
    asked = trio.Event()

    async def hang_once(_):
        if not asked.is_set():
            asked.set()
            await trio.sleep_forever()
        return "Finished."

    model = ScriptedModel({"lead": [tool_call("task", agent="worker", prompt="go"), hang_once], "worker": ["ok"]})
    args = "run", "team.toml", "go", "--store", "runs.db", "--run-id", "r1"
    async with open_endpoint(model) as endpoint:
        async with started(folder, *args, endpoint=endpoint, **PIPES) as process:
            await asked.wait()
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 130
            assert b"--run-id r1" in await process.stderr.receive_some()
        assert "cut off" in (await in_process(folder, "runs", "--store", "runs.db")).stdout
        done = await in_process(folder, *args, endpoint=endpoint)
    assert done.stdout == "Finished.\n"
    assert [request["model"] for request in model.requests].count("worker") == 1


async def test_on_a_terminal_the_tree_is_shown_before_the_answer(folder):
    model = ScriptedModel({"lead": [tool_call("task", agent="worker", prompt="go"), "All done."], "worker": ["ok"]})
    async with (
        open_endpoint(model) as endpoint,
        terminal(folder, "run", "team.toml", "go", endpoint=endpoint) as screen,
    ):
        assert await screen.exit_code() == 0
    assert "└─ worker.1   done  15 tokens  go\r\nAll done." in screen.text


async def test_a_closed_pipe_ends_it_quietly(folder):
    async with (
        open_endpoint(ScriptedModel(["ok"])) as endpoint,
        started(folder, "run", "solo.toml", "go", "-q", endpoint=endpoint, **PIPES) as process,
    ):
        await process.stdout.aclose()
        assert (await process.wait(), await process.stderr.receive_some()) == (1, b"")


@pytest.mark.parametrize("verdict", ["--yes", "--no"])
async def test_another_process_answers_a_pending_request_once(folder, verdict):
    model, store = team_model("echo x >> ran"), ("--store", "runs.db")
    async with open_endpoint(model) as endpoint:
        parked = await in_process(folder, "run", "team.toml", "go", *store, endpoint=endpoint)
        [request] = json_lines((await in_process(folder, "pending", *store, "--json")).stdout)
        assert parked.returncode == 3 and f"toolnexus answer team.toml {request['id']}" in parked.stderr
        assert request["args"] == {"command": "echo x >> ran", "timeout_ms": 120_000}
        done = await cli(folder, "answer", "team.toml", request["id"], verdict, *store, endpoint=endpoint)
        again = await in_process(folder, "answer", "team.toml", request["id"], "--yes", *store, endpoint=endpoint)
    assert (done.returncode, done.stdout) == (0, "All done.\n")
    assert "lead.1/worker.1: done" in done.stderr
    assert again.returncode == 1 and "not open" in again.stderr
    assert [path.read_text() for path in folder.glob("ran")] == ["x\n"] * (verdict == "--yes")
    assert len(model.requests) == 4


async def test_a_request_that_expires_beyond_the_calendar_is_listed_with_the_rest(folder):
    requests = {id: encode_request(Request(id=id, expires_at=at)) for id, at in [("far", 1e300), ("near", 1e9)]}
    await write(SqliteStore(folder / "runs.db"), "a", requests=requests)
    listed = (await in_process(folder, "pending", "--store", "runs.db")).stdout
    assert "far in the run a, until 1e+300 s after 1970" in listed and "near in the run a, until 2001-" in listed


async def test_the_command_that_a_pending_run_prints_works_as_it_is(folder):
    async with open_endpoint(ScriptedModel([tool_call("bash", command="true"), "Ran."])) as endpoint:
        args = "run", "solo.toml", "go", "--store", "runs.db", "--model", "m", "--style", "openai", "--base-url"
        hint = (await in_process(folder, *args, endpoint.base_url)).stderr.splitlines()[-1]
        done = await in_process(folder, *shlex.split(hint.removesuffix("(or --no)"))[1:])
        secret = await in_process(folder, *args, endpoint.base_url.replace("//", "//me:hunter2@"))
    assert done.stdout == "Ran.\n"
    assert "--base-url URL" in secret.stderr and "hunter2" not in secret.stderr


async def test_the_caps_of_an_answer_bind_the_agent_as_those_of_a_run_do(folder):
    delegate, store = tool_call("task", agent="worker", prompt="go"), "--store=runs.db"
    model = ScriptedModel({"lead": [delegate, delegate, echo], "worker": [tool_call("bash", command="true"), "ok"]})
    async with open_endpoint(model) as endpoint:
        parked = await in_process(folder, "run", "team.toml", "go", store, "--json", endpoint=endpoint)
        [request] = json.loads(parked.stdout)["requests"]
        args = "answer", "team.toml", request["id"], "--yes", store, "--max-children=1"
        done = await in_process(folder, *args, endpoint=endpoint)
    assert done.returncode == 0 and "maxChildren allows 1" in done.stdout


async def test_a_yes_that_comes_too_late_is_not_called_approved(folder):
    (folder / "late.py").write_text("import toolnexus\ndef offer():\n    return toolnexus.pending(expires_at=1)\n")
    (folder / "late.toml").write_text('[agents.a]\ndoes = "offers"\ntools = ["late:offer"]')
    async with open_endpoint(ScriptedModel([tool_call("offer"), "Over."])) as endpoint:
        parked = await cli(folder, "run", "late.toml", "go", "--store=runs.db", "--json", endpoint=endpoint)
        [request] = json.loads(parked.stdout)["requests"]
        done = await cli(folder, "answer", "late.toml", request["id"], "--yes", "--store=runs.db", endpoint=endpoint)
    assert done.stdout == "Over.\n" and "expired" in done.stderr and "Approved" not in done.stderr


async def test_a_postgres_store_works_and_its_password_is_never_printed(folder, new_postgres_url):
    url = new_postgres_url()
    async with open_endpoint(team_model()) as endpoint:
        parked = await in_process(folder, "run", "team.toml", "go", "--store", url, "--json", endpoint=endpoint)
        [request] = json.loads(parked.stdout)["requests"]
        done = await cli(folder, "answer", "team.toml", request["id"], "--yes", "--store", url, endpoint=endpoint)
    missing = await cli(folder, "show", "no-such-run", "--store", url)
    assert done.stdout == "All done.\n" and "no-such-run" in missing.stderr
    assert not any((urlsplit(url).password or url) in each.stderr for each in (parked, done, missing))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


async def test_show_has_the_tree_and_transcripts_and_foreign_text_stays_text(folder):
    run_id, store = '"><img src=x>', ("--store", "runs.db")
    async with open_endpoint(team_model(HOSTILE)) as endpoint:
        await in_process(folder, "run", "team.toml", HOSTILE, *store, "--run-id", run_id, endpoint=endpoint)
    shown = (await in_process(folder, "show", run_id, *store)).stdout
    listed = (await in_process(folder, "pending", TOOLNEXUS_STORE="runs.db")).stdout
    assert "└─ worker.1   pending  15 tokens" in shown and "2 model calls, 2 tool calls, 30 tokens" in shown
    for text in (shown, listed):
        assert r"command = [bold]x[/bold] \x1b[2J" in text and "\x1b" not in text

    await in_process(folder, "show", run_id, *store, "--html", "run.html")
    page = Page((folder / "run.html").read_text(encoding="utf-8"))
    assert "<script>alert(1)</script> café" in page.text and run_id in page.text
    assert not any(tag in ("script", "img", "link") or "src" in attrs for tag, attrs in page.tags)
    assert [attrs["title"].split(":")[0] for tag, attrs in page.tags if tag == "i"] == ["turn", "task", "turn"]
    assert (await in_process(folder, "show", run_id, *store, "--html", "runs.db")).returncode == 2


async def test_reading_a_store_that_is_not_there_makes_none(folder):
    done = await in_process(folder, "runs", "--store", "typo.db")
    assert done.returncode == 1 and "typo.db" in done.stderr
    assert not list(folder.glob("typo*"))


async def test_a_password_in_the_wrong_place_is_not_echoed(folder):
    done = await in_process(folder, "runs", "--store", "runs.db", "postgresql://me:hunter2@db.invalid/runs")
    assert done.returncode == 2 and "me:***@" in done.stderr and "hunter2" not in done.stderr


async def test_help_lists_every_command_and_imports_none_of_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = await trio.run_process(command, env=environment(), capture_stdout=True, capture_stderr=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "click" in imported
    assert not imported & {"httpx", "mcp", "psycopg", "temporalio", "prompt_toolkit", "rich", "jsonschema"}
    assert all(f"  {name} ".encode() in done.stdout for name in ("chat", "run", "map", "show", "serve-mcp", "demo"))


async def test_attachments_reach_the_model_as_what_their_bytes_say(folder):
    (folder / "dot").write_bytes(b"GIF89a\x01\x00\x01\x00\x00\x00\x00;")
    (folder / "notes.md").write_text("Some notes.")
    model = ScriptedModel(["ok"])
    async with open_endpoint(model) as endpoint:
        await in_process(
            folder, "run", "solo.toml", "What?", "--attach", "dot", "--attach", "notes.md", endpoint=endpoint
        )
    question, image, notes = model.requests[0]["messages"][-1]["content"]
    assert question["text"] == "What?" and image["image_url"]["url"].startswith("data:image/gif;base64,R0lG")
    assert "Some notes." in notes["text"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max-cost-usd=nan", "not an amount of dollars"),
        ("--max-cost-usd=-1", "not an amount of dollars"),
        ("--attach=gone.png", "'gone.png': no such file"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(flag, message):
    done = CliRunner().invoke(main, ["run", "solo.toml", "go", flag])
    assert done.exit_code == 2 and message in done.stderr
