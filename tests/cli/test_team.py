import importlib.util
import json
import re
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from cli.kit import cli, in_process, started
from support.cast import echo
from support.mcp_fixtures import scripted

from toolnexus import ConfigError, ProviderError
from toolnexus.agents import Budget, open_conversations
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
        ("", "agents: no agent is defined"),
        ("[agents.a\n", "it is not valid TOML: .*line 1"),
        ("```toml\n" + ONE, "it is not valid TOML: .*remove the code fence"),
        (ONE + 'soul =\xa0"x"', "it is not valid TOML: .*line 3.*a no-break space stands there"),
        (ONE + "soul = \u201cx\u201d", "it is not valid TOML: .*a left double quotation mark stands there"),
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
        (ONE + "budget = { max_cost_usd = nan }", "agents.a.budget: .*max_cost_usd"),
        (ONE + "background = true", "agents: agent 'a' has background=True and no team"),
        (ONE + 'compact = "often"', "agents.a.compact: expected true, false or a whole number"),
        (ONE + 'output = { year = "intger" }', "agents.a.output: year: unknown type 'intger': did you mean 'integer'"),
        (ONE + "output = { size = [] }", "agents.a.output: size: choices must be a list"),
        (ONE + 'output = "gone.json"', "agents.a.output: conf/gone.json cannot be read"),
        (ONE + 'output = { type = "object", properties = { n = 3 } }', "agents.a: .*JSON Schema is invalid at"),
        (ONE + "[llm]\nprice = { input = -1, output = 1 }", "llm: .*price.*from 0 up"),
        (ONE + '[a2a.far]\ndescription = "x"', "a2a.far: the key url is missing"),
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


@pytest.mark.parametrize(
    ("table", "model", "style", "is_sent"),
    [
        ('model = "gpt-5"\napi_key = "k"', "gpt-4", None, True),
        ('model = "gpt-5"\napi_key = "k"', "claude-5", None, False),
        ('model = "gpt-5"\napi_key = "k"', None, "anthropic", False),
        ('model = "gpt-5"\napi_key = "k"', None, "openai-responses", True),
        ('model = "claude-5"\nheaders = { x-api-key = "k" }', "gpt-5", None, False),
        ('api_key = "sk-proj-k"', "claude-5", None, False),
        ('api_key = "sk-ant-k"', "claude-5", None, True),
        ('api_key = "k"', "claude-5", None, True),
        ('model = "gpt-5"\nfallback = { model = "gpt-4", api_key = "k" }', "claude-5", None, False),
        ('model = "gpt-5"\napi_key = "k"\nbase_url = "http://gateway.invalid"', "claude-5", None, True),
    ],
)
def test_the_files_secrets_stay_with_their_vendor(load, monkeypatch, table, model, style, is_sent):
    for name in "TOOLNEXUS_API_KEY", "OPENAI_BASE_URL":
        monkeypatch.delenv(name, raising=False)
    flags = Flags(model=model, base_url=None, style=style, store=None, run_id=None, budget=Budget())
    llm = flags.llm(load(f"{ONE}[llm]\n{table}"))
    assert bool(llm.api_key or llm.headers or llm.fallback) == is_sent


async def test_with_a_person_there_an_mcp_tool_asks_unless_it_is_read_only_or_allowed(tmp_path):
    listed = [{"name": "look", "annotations": {"readOnlyHint": True}}, {"name": "add"}, {"name": "note"}]
    listed.append({"name": "drop", "annotations": {"destructiveHint": True}})
    server = scripted(tmp_path / "log", TOOLS=json.dumps(listed))
    (file := tmp_path / "team.toml").write_text(
        f"[mcp.s]\ncommand = {json.dumps(server['command'])}\nargs = {json.dumps(server['args'])}\n"
        f"env.TOOLS = {json.dumps(server['env']['TOOLS'])}\n{ONE}tools = ['s']\nallow = ['s_note']"
    )
    for attended, asking in (True, ["s_add", "s_drop"]), (False, ["s_drop"]):
        async with load_team(str(file), attended=attended).open() as first:
            assert [tool.name for tool in first.uses["tools"] if tool.approval] == asking


def test_price_and_pace_come_from_the_file_and_the_flags(load):
    team = load(ONE + '[llm]\nmodel = "m"\nprice = { Input = 0.1, output = "2" }\nrpm = 5\ntpm = 6\ncache = false')
    flags = {"base_url": None, "style": None, "store": None, "run_id": None, "budget": Budget()}
    llm = Flags(model=None, tpm=7, **flags).llm(team)
    assert llm.price == {"input": Decimal("0.1"), "output": 2}
    assert (llm.requests_per_minute, llm.tokens_per_minute, llm.cache) == (5, 7, False)
    assert Flags(model="another", **flags).llm(team).price is None


async def test_a_cap_in_dollars_stops_a_run_and_the_cost_is_reported(folder):
    price = "[llm]\nprice = { input = 10_000, output = 30_000 }\n"
    (folder / "a.toml").write_text(f"{price}{ONE}budget = {{ max_cost_usd = 0.75 }}")
    async with open_endpoint(ScriptedModel([tool_call("nope")] * 9)) as endpoint:
        for flags, cost in ([], 0.75), (["--max-cost-usd", "$0.50"], 0.5):
            done = await in_process(folder, "run", "a.toml", "go", "--json", *flags, endpoint=endpoint)
            result = json.loads(done.stdout)
            assert (done.returncode, result["cost_usd"], result["usage"]["input_tokens"]) == (4, cost, 40 * cost)
            assert "maxCost (--max-cost-usd)" in done.stderr


SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["big", "small"], "description": "By staff"}, "year": {"type": "integer"}},
    "required": ["size"],
}


@pytest.mark.parametrize(
    "output",
    [
        '{ size = { choices = ["big", "small"], description = "By staff" }, year = { type = "int", optional = true } }',
        '"firm.json"',
        '"firm_type:Firm"',
    ],
)
async def test_an_output_is_a_table_a_schema_or_a_type(load, output):
    Path("conf/firm.json").write_text(json.dumps(SCHEMA))
    Path("conf/firm_type.py").write_text(
        "from typing import *\nclass Firm(TypedDict):\n"
        "    size: Annotated[Literal['big', 'small'], 'By staff']\n    year: NotRequired[int]\n"
    )
    wrong = [{"size": "huge"}, {"year": 1999}, {"size": "big", "year": "old"}]
    model = ScriptedModel([tool_call("final_result", **answer) for answer in [*wrong, {"size": "big"}]])
    async with load(f"{ONE}output = {output}").open() as agent:
        result = await agent.run("go", in_process=model)
    offered = model.requests[0]["tools"][0]["function"]["parameters"]
    assert (result.output, result.turns, list(offered["properties"])) == ({"size": "big"}, 4, ["size", "year"])
    assert offered["properties"]["size"].items() >= SCHEMA["properties"]["size"].items()


@pytest.mark.parametrize(("setting", "compacts"), [("", True), ("compact = false\n", False)])
async def test_agents_compact_with_a_summary_but_never_cut_a_lone_prompt(load, setting, compacts):
    def reply(request):
        text = json.dumps(request["messages"])
        if len(text) > 20_000:
            raise ProviderError("prompt is too long", status=400)
        return {"content": "It has a summary." if "THE GIST" in text else "THE GIST"}

    history = [{"role": role, "content": "word " * 200} for role in ["user", "assistant"] * 12]
    async with load(setting + ONE).open() as agent, open_endpoint(reply) as endpoint:
        result = await agent.run("go", history=history, llm=endpoint.llm)
        assert (result.text == "It has a summary.") == compacts, result.text
        assert (await agent.run("word " * 5000, llm=endpoint.llm)).status == "error"


async def test_with_compact_false_a_conversation_stays_whole_until_the_window_is_full(load):
    async def reply(request):
        if len(json.dumps(request["messages"])) > 700_000:
            raise ProviderError("prompt is too long", status=400)
        return {"content": "ok"}

    async with load(f"compact = false\n{ONE}").open() as agent, open_conversations(agent, in_process=reply) as chats:
        results = [await chats.send("k", "word " * 30_000) for _ in range(5)]
    assert len(results[3].messages) == 8 and len(results[4].messages) < 10 and results[4].status == "done"


async def test_compact_can_be_a_size(load):
    history = [{"role": role, "content": "word " * 200} for role in ["user", "assistant"] * 6]
    async with load(f"compact = false\n{ONE}compact = 2000").open() as agent:
        result = await agent.run("go", history=history, in_process=lambda _: {"content": "ok"})
    assert len(json.dumps(result.messages)) < 4 * 2000


async def test_a_lead_can_have_background_tasks_and_a_remote_agent(load):
    lead = f'entry = "a"\n{ONE}team = "b"\nbackground = true\ntools = "far"\n[agents.b]\ndoes = "y"\n'
    async with load(
        f'{lead}[a2a.far]\nurl = "http://far.invalid"\ndescription = "Bills."\napproval = true'
    ).open() as a:
        tools = a.registry()["a"].tools
    assert "start_task" in tools and tools["far"].approval and "Bills." in tools["far"].description


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
async def test_a_sandboxed_bash_runs_unasked_and_writes_only_in_its_folder(load, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "file"
    model = ScriptedModel([tool_call("bash", command=f"touch inside {outside}"), "ok"])
    async with load(f'sandbox = true\n{ONE}tools = ["bash"]').open() as agent:
        assert (await agent.run("go", in_process=model)).status == "done"
    assert Path("inside").exists() and not outside.exists()
    load(f'{ONE}tools = ["bash"]\nask = ["bash"]')
    async with load_team("conf/team.toml", sandbox=True).open() as agent:
        [bash] = agent.uses["tools"]
    assert bash.approval and "sandbox" in bash.description


async def test_the_manuals_team_files_can_be_read(load, monkeypatch):
    monkeypatch.setenv("MY_KEY", "key")
    Path("conf/lead.md").write_text("Lead well.")
    Path("conf/mytools.py").write_text("def lookup(key: str):\n    return key\n")
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")
    whole, typed = map(load, re.findall(r"(?ms)^```toml\n(.*?)^```", page))
    assert whole.llm.requests_per_minute == 500
    answer = {"name": "Acme", "size": "small", "markets": ["EU"], "prices": [1.5]}
    model = ScriptedModel([tool_call("final_result", **answer | change) for change in ({"markets": ["UK"]}, {})])
    async with typed.open() as agent:
        assert (await agent.run("go", in_process=model)).output == answer


async def test_the_example_is_a_team():
    async with load_team(str(Path(__file__).parents[2] / "examples/team.toml")).open() as agent:
        assert list(agent.registry()) == ["lead", "reader", "editor"]


async def test_init_writes_a_team_that_runs_and_replaces_nothing(tmp_path):
    await in_process(tmp_path, "init")
    async with open_endpoint(ScriptedModel(["ok"])) as endpoint:
        assert (await in_process(tmp_path, "run", "team.toml", "hi", endpoint=endpoint)).stdout == "ok\n"
    (tmp_path / "team.toml").write_text("mine")
    assert (await in_process(tmp_path, "init")).returncode == 2
    assert (tmp_path / "team.toml").read_text() == "mine"


@needs_mcp
@pytest.mark.slow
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


@needs_mcp
@pytest.mark.parametrize("filter", ['include_tools = ["a", "odd"]', 'exclude_tools = ["b"]'])
async def test_a_servers_tools_can_be_filtered_and_an_odd_one_is_only_a_warning(load, filter):
    tools = [{"name": "a"}, {"name": "b"}, {"name": "odd", "inputSchema": {"type": "string"}}]
    args = [str(Path(__file__).parents[1] / "tools/scripted_mcp_server.py"), "log"]
    server = f"command = {json.dumps(sys.executable)}\nargs = {json.dumps(args)}\nenv.TOOLS = '{json.dumps(tools)}'"
    with pytest.warns(UserWarning, match=r"mcp\.s: .*left out, 'odd'"):
        async with load(f'[mcp.s]\n{server}\n{filter}\n{ONE}tools = ["s"]').open() as agent:
            assert list(agent.registry()["a"].tools) == ["s_a"]


async def test_the_shell_follows_a_files_handoffs_and_checks(tmp_path):
    (tmp_path / "desk_checks.py").write_text(
        "def polite(event):\n    return 'be polite' if '!' in event['text'] else None\n"
    )
    (tmp_path / "desk.toml").write_text(
        'entry = "a"\n[agents.a]\ndoes = "x"\nmodel = "a"\nhandoffs = ["b"]\non_input = ["desk_checks:polite"]\n'
        '[agents.b]\ndoes = "y"\nmodel = "b"\nhandoffs = ["a"]\n'
    )
    model = ScriptedModel({"a": [tool_call("handoff", agent="b")], "b": ["", "b here", "still b"]})
    async with open_endpoint(model) as endpoint:
        done = await cli(tmp_path, "chat", "desk.toml", endpoint=endpoint, stdin="hi\nnow!\nagain\n/status\n")
    assert "b here" in done.stdout and "still b" in done.stdout and "Agent:   b" in done.stdout
    assert "a hands over to b" in done.stderr and "Blocked: be polite" in done.stderr


def test_a_handoff_to_an_unknown_agent_is_refused_with_its_key(load):
    with pytest.raises(ConfigError, match=r"agents.a.handoffs: .*'b'"):
        load(ONE + 'handoffs = ["b"]\n')
