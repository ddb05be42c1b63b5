"""A script on the command line, in the shell and on a page."""

import pytest
from cli.chat.kit import Model, open_shell
from cli.kit import cli, in_process
from support.console_kit import Markup
from support.script_kit import Author, lead

from toolnexus.stores import SqliteStore
from toolnexus.testing import open_endpoint, tool_call

TEAM = """
entry = "lead"

[agents.lead]
does = "leads"
team = ["reader"]
tools = ["write"]
scripts = true

[agents.reader]
does = "reads"
"""
CODE = "found = await asyncio.gather(*[reader(f'item {n}') for n in range(3)])\n"


@pytest.fixture
async def stored(tmp_path):
    code = CODE + "len(found)  # <img src=x> \x1b[2J"
    async with SqliteStore(tmp_path / "runs.db") as store:
        await lead().run("go", in_process=Author(code), store=store, run_id="r")
    return tmp_path


async def test_show_has_the_script_and_its_agents(stored):
    shown = (await in_process(stored, "show", "r", "--store", "runs.db")).stdout
    assert f"   script {CODE}          len(found)  # <img src=x> \\x1b[2J" in shown
    assert "3 agents" in shown and "   └─ reader.3" in shown and " now " not in shown


async def test_the_page_marks_the_syntax_and_keeps_the_code_as_text(stored):
    page = (await in_process(stored, "show", "r", "--store", "runs.db", "--html", "-")).stdout
    assert page.count('<pre class="python">found = <span class="keyword">await</span>') == 2
    assert CODE in Markup(page).text and "<img" not in page and "\x1b" not in page


async def test_piped_the_shell_gives_the_script_and_its_progress(tmp_path):
    (tmp_path / "team.toml").write_text(TEAM)
    async with open_endpoint(Model(go=tool_call("run_script", code=CODE + "len(found)"))) as endpoint:
        done = await cli(tmp_path, "chat", "team.toml", stdin="go\n", endpoint=endpoint, XDG_DATA_HOME=str(tmp_path))
    assert f"run_script (2 lines)\n  │ {CODE}" in done.stderr
    assert "script.1: 3 of 3 calls have ended" in done.stderr and "Noted." not in done.stderr


@pytest.mark.slow
async def test_the_shell_shows_the_script_and_names_it_when_it_asks(tmp_path):
    (tmp_path / "team.toml").write_text(TEAM)
    model = Model(go=tool_call("run_script", code=CODE + "await write(path='out.txt', content=str(len(found)))"))
    async with open_shell(tmp_path, model, "team.toml", XDG_DATA_HOME=str(tmp_path)) as shell:
        await shell.send("go")
        assert CODE in shell.text and shell.look_of("for n in").fg != shell.look_of("asyncio").fg
        assert "lead.1/script.1 asks (approval): write" in shell.text and "every edit and write" in shell.text
        await shell.send("y")
        await shell.see("└─ reader.3")
        assert "Noted." not in shell.text
    assert (tmp_path / "out.txt").read_text() == "3"
