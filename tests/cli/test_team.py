import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from cast import echo
from cli.kit import cli, started

from toolnexus import ConfigError
from toolnexus.agents import Budget
from toolnexus.cli._flags import Flags
from toolnexus.cli._team import load_team
from toolnexus.testing import ScriptedModel, open_endpoint, tool_call

ONE = '[agents.a]\ndoes = "x"\n'
needs_mcp = pytest.mark.skipif(not importlib.util.find_spec("mcp"), reason="needs the mcp extra")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "conf").mkdir()

    def load(text):
        Path("conf/team.toml").write_bytes(text.encode())
        return load_team("conf/team.toml")

    return load


async def test_a_file_gives_its_agents_with_what_lies_beside_it(load):
    Path("conf/lead.md").write_text("Lead well.")
    Path("conf/beside_the_team.py").write_text("def lookup(key: str):\n    return key\ndef veto(call):\n    pass\n")
    Path("conf/skills/tidy").mkdir(parents=True)
    Path("conf/skills/tidy/SKILL.md").write_text("---\nname: tidy\ndescription: Tidies.\n---\nTidy up.")
    team = load(
        '\ufeffentry = "lead"\r\n[agents.lead]\r\nDoes = "plans"\r\nsoul-file = "lead.md"\r\nteam = "reader"\r\n'
        'budget = { max_tokens = 5e4 }\nguardrails = ["beside_the_team:veto"]\ntools = ["bash"]\n'
        '[agents.reader]\ndoes = "reads"\nteam = ["lead"]\nskills = "skills"\n'
        'tools = ["read", "bash", "write", "beside_the_team:lookup"]\nask = ["lookup"]\nallow = ["bash"]\n'
    )
    async with team.open() as agent:
        lead, reader = agent.registry().values()
    assert (lead.soul, lead.budget, len(lead.guardrails)) == ("Lead well.", Budget(max_tokens=50_000), 1)
    assert (list(lead.team), list(reader.team)) == (["reader"], ["lead"])
    assert {name for name, tool in reader.tools.items() if tool.approval} == {"write", "lookup"}
    assert lead.tools["bash"].approval and "skill" in reader.tools


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "agents: there is none"),
        ("[agents.a\n", "it is not valid TOML: .*line 1"),
        ('[agent.a]\ndoes = "x"', "unknown key 'agent': did you mean 'agents'"),
        ("[agents.a]", "agents.a: the key does is missing"),
        ('[agents."a b"]\ndoes = "x"', "agents.a b: agent name"),
        (ONE + 'tool = ["read"]', "agents.a: unknown key 'tool': did you mean 'tools'"),
        (ONE + 'tools = ["gerp"]', "agents.a.tools: unknown tool or MCP server 'gerp': did you mean 'grep'"),
        (ONE + "tools = [1]", "agents.a.tools: expected text in quotes, not a number"),
        (ONE + 'tools = ["json:lods"]', "agents.a.tools: .* did you mean 'loads'"),
        (ONE + 'tools = ["no_such_module:f"]', "agents.a.tools: there is no module 'no_such_module'"),
        (ONE + 'tools = ["bash"]\nallow = ["bsh"]', "agents.a.allow: unknown tool 'bsh': did you mean 'bash'"),
        (ONE + 'team = ["aa"]', "agents.a.team: unknown agent 'aa': did you mean 'a'"),
        (ONE + "budget = { max_token = 1 }", "agents.a.budget: unknown key 'max_token': did you mean 'max_tokens'"),
        (ONE + "budget = { max_tokens = -1 }", "agents.a.budget: .*max_tokens"),
        (ONE + 'soul_file = "gone.md"', "agents.a.soul_file: conf/gone.md cannot be read"),
        (ONE + 'skills = "gone"', "agents.a.skills: .*gone"),
        (ONE + '[agents.b]\ndoes = "y"', "entry: say at the top"),
        ('entry = "b"\n' + ONE, "entry: unknown agent 'b'"),
        (ONE + '[llm]\nmodle = "m"', "llm: unknown key 'modle': did you mean 'model'"),
        (ONE + '[llm]\napi_key = "${NO_SUCH_VARIABLE}"', "llm: the environment variable NO_SUCH_VARIABLE is not set"),
    ],
)
async def test_a_mistake_names_the_file_the_key_and_the_nearest_name(load, text, message):
    with pytest.raises(ConfigError, match=f"^conf/team.toml: {message}"):
        async with load(text).open():
            pass


def test_an_error_in_the_users_module_names_its_line(load):
    Path("fails_on_import.py").write_text("\nimport its_missing_dependency\n")
    with pytest.raises(ConfigError, match=r"its_missing_dependency.*fails_on_import.py, line 2"):
        load_team("fails_on_import:boss")


@pytest.mark.parametrize("tools", [["other/same_name.py:dumps", "same_name.py:dumps"], ["json:dumps"]])
def test_a_module_is_never_mistaken_for_another_of_its_name(load, tools):
    Path("conf/other").mkdir()
    for name in "other/same_name.py", "same_name.py", "json.py":
        Path("conf", name).write_text("def dumps():\n    pass\n")
    with pytest.raises(ConfigError, match=r"conf/\w+\.py cannot be imported, since .* has the same name"):
        load(f"{ONE}tools = {json.dumps(tools)}")


def test_the_files_key_does_not_follow_a_flag_to_another_endpoint(load, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "from-the-file")
    monkeypatch.delenv("TOOLNEXUS_API_KEY", raising=False)
    team = load(ONE + '[llm]\nmodel = "m"\nbase_url = "http://one.invalid"\napi_key = "${TEAM_KEY}"')

    def llm(model=None, base_url=None):
        found = Flags(model=model, base_url=base_url, style=None, store=None, run_id=None, budget=Budget()).llm(team)
        return found.model, found.api_key

    assert llm(model="other") == ("other", "from-the-file")
    assert llm(base_url="http://two.invalid") == ("m", None)
    monkeypatch.setenv("TOOLNEXUS_API_KEY", "for-the-flag")
    assert llm(base_url="http://two.invalid") == ("m", "for-the-flag")


async def test_the_example_is_a_team():
    async with load_team(str(Path(__file__).parents[2] / "examples/team.toml")).open() as agent:
        assert list(agent.registry()) == ["lead", "reader", "editor"]


async def test_init_writes_a_team_that_runs_and_replaces_nothing(tmp_path):
    await cli(tmp_path, "init")
    async with open_endpoint(ScriptedModel(["ok"])) as endpoint:
        assert (await cli(tmp_path, "run", "team.toml", "hi", endpoint=endpoint)).stdout == "ok\n"
    (tmp_path / "team.toml").write_text("mine")
    assert (await cli(tmp_path, "init")).returncode == 2
    assert (tmp_path / "team.toml").read_text() == "mine"


@needs_mcp
async def test_one_team_uses_another_that_serve_mcp_offers(folder):
    def call_it(request):
        return tool_call(request["tools"][0]["function"]["name"], prompt="hi")

    async with open_endpoint(ScriptedModel({"test": [call_it, echo], "inner": ["from inside"]})) as endpoint:
        args = ["-m", "toolnexus", "serve-mcp", "solo.toml", "--model", "inner", "--base-url", endpoint.base_url]
        server = f"[mcp.inner]\ncommand = {json.dumps(sys.executable)}\nargs = {json.dumps(args)}\n"
        (folder / "outer.toml").write_text(f'{server}{ONE}tools = ["inner"]')
        done = await cli(folder, "run", "outer.toml", "go", endpoint=endpoint)
    assert done.stdout == "from inside\n"


@needs_mcp
async def test_serve_mcp_ends_on_sigterm_while_its_client_is_silent(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    async with started(folder, "serve-mcp", "team.toml", **pipes) as process:
        await process.stdin.send_all(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert json.loads(await process.stdout.receive_some())["id"] == 1
        process.terminate()
        assert await process.wait() == 143


@needs_mcp
async def test_a_server_that_does_not_start_is_an_error(load):
    with pytest.raises(ConfigError, match=r"mcp\.gone: .*no-such-program"):
        async with load(f'[mcp.gone]\ncommand = "no-such-program"\n{ONE}tools = ["gone"]').open():
            pass
