"""A team file's schedules and reminders, and what `runs` does with the messages that wait in a store."""

import contextlib
import re
import subprocess
from datetime import timedelta

import pytest
import trio
from cli.kit import in_process, json_lines, started
from support.cast import member
from support.web_kit import Client

from toolnexus.agents import open_conversations
from toolnexus.stores import SqliteStore
from toolnexus.testing import open_endpoint

AGENT = '[agents.clerk]\ndoes = "helps"\nreminders = true\n'
DIGEST = '[[schedules]]\nkey = "digest"\ncron = "{cron}"\ntimezone = "Europe/Oslo"\nprompt = "Sum up."\n'


@contextlib.asynccontextmanager
async def serving(folder, text, endpoint):
    (folder / "team.toml").write_text(text)
    async with started(folder, "serve", "team.toml", "--port=0", endpoint=endpoint, stdout=subprocess.PIPE) as process:
        yield re.search(r"(http://\S+)/\?token=(\S+)", (await process.stdout.receive_some()).decode()).groups()


@pytest.mark.slow
async def test_serve_runs_the_schedules_of_the_file_and_no_longer_one_that_was_taken_out(tmp_path):
    asked, requests = trio.Event(), []

    async def model(request):
        requests.append(request)
        asked.set()
        return {"content": "All is well."}

    store = SqliteStore(tmp_path / "toolnexus.sqlite")
    async with open_endpoint(model) as endpoint:
        every_second = AGENT + DIGEST.format(cron="* * * * * *")
        async with serving(tmp_path, every_second, endpoint) as (url, token), Client(url, token) as client:
            await asked.wait()
            assert "digest" in (await client.get("/console/conversations")).text
        assert requests[0]["messages"][-1]["content"] == "Sum up."
        assert "set_reminder" in [tool["function"]["name"] for tool in requests[0]["tools"]]
        async with open_conversations(member("clerk"), store=store, work=False) as chats:
            await chats.submit("local/digest", "A program's own.", cron="0 0 1 1 *")
        async with serving(tmp_path, AGENT + DIGEST.format(cron="0 8 29 2 *"), endpoint):
            assert {each.cron for each in await store.scheduled() if each.cron} == {"0 0 1 1 *", "0 8 29 2 *"}


@pytest.mark.parametrize(
    ("schedules", "problem"),
    [
        (DIGEST.format(cron="0 25 * * *"), "team.toml: schedule 1: cron '0 25 * * *' is not valid"),
        (DIGEST.format(cron="0 8 * * *").replace("Oslo", "Olso"), "schedule 1: unknown timezone 'Europe/Olso'"),
        ('[[schedules]]\nkey = "a"\ncron = "0 8 * * *"\n', "schedule 1: the key prompt is missing"),
        ('[[schedules]]\ncorn = "0 8 * * *"\n', "schedule 1: unknown key 'corn'"),
        ('[schedules]\nkey = "a"\n', "two pairs of brackets"),
    ],
)
async def test_a_mistake_in_a_schedule_is_reported_with_its_place(tmp_path, schedules, problem):
    (tmp_path / "team.toml").write_text(AGENT + schedules)
    done = await in_process(tmp_path, "serve", "team.toml", "--port=0", "--model=any")
    assert done.returncode == 2 and problem in done.stderr


@pytest.fixture
async def runs(tmp_path):
    async with open_conversations(member("clerk"), store=SqliteStore(tmp_path / "runs.db"), work=False) as chats:
        await chats.submit("acme/42", "Did it\x1b[2J come?", at=timedelta(days=400), message_id="nudge")
        await chats.submit("ops", "Sum up.", cron="0 8 * * 1-5", timezone="Europe/Oslo", message_id="digest")
    return lambda *flags: in_process(tmp_path, "runs", "--store=runs.db", *flags)


async def test_runs_shows_what_is_scheduled(runs):
    for flags in [], ["--scheduled"]:
        shown = (await runs(*flags)).stdout
        assert re.search(r"ops +digest .* 0 8 \* \* 1-5 Europe/Oslo +Sum up.\nacme/42 +nudge ", shown)
        assert "\x1b" not in shown
    [entry] = json_lines((await runs("--scheduled", "--json", "--prefix=acme/")).stdout)
    assert (entry["key"], entry["message_id"], entry["cron"]) == ("acme/42", "nudge", None)
    assert (await runs("--json")).stdout == ""


async def test_runs_cancels_a_scheduled_message_once(runs):
    assert (await runs("--cancel", "ops", "digest")).returncode == 0
    again = await runs("--cancel", "ops", "digest")
    assert again.returncode == 1 and "digest" in again.stderr
    assert [entry["key"] for entry in json_lines((await runs("--scheduled", "--json")).stdout)] == ["acme/42"]
