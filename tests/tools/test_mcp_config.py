import os

import pytest

from toolnexus import ConfigError, open_toolkit
from toolnexus.tools._mcp._config import read_servers
from toolnexus.tools._mcp._filter import allowed

CONFIG = '{\n"mcpServers": {\n"s": {"command": "run", "args": ["a//b,]", "8"], "env": {"A": "true"}}\n}\n}'
ENTRY = '{"command": "run", "args": ["a//b,]", "8"], "env": {"A": "true"}}'


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        CONFIG.replace('"run"', '" run "'),
        "\ufeff" + CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("mcpServers", "servers").replace('"command"', '"type": "stdio", "Command"'),
        CONFIG.replace("mcpServers", "mcp_servers").replace('"8"', "8").replace('"true"', "true"),
        CONFIG.replace("}}\n", '},}, // it\'s "s"\n/* } */'),
        CONFIG.replace('"8"', '"${env:EIGHT}"').replace("run", "${NOT_SET:-run}"),
        CONFIG.replace('run", "args": ["a//b,]", "8"]', 'run a//b,] ${EIGHT}"'),
        CONFIG.replace('"s"', '"off": {"command": "${NOT_SET}", "disabled": true}, "s"'),
        f'{{"editor.tabSize": 4, "mcp": {CONFIG}}}',
        f'{{"customizations": {{"vscode": {{"mcp": {CONFIG}}}}}}}',
        CONFIG.replace("mcpServers", "amp.mcpServers"),
        CONFIG.replace(": ", ":\xa0"),
        f'{{"$schema": "x", "s": {ENTRY}}}',
        f'{{"mcpServers": [{{"name": "s", {ENTRY[1:]}]}}',
        f'{{"mcpServers": {{"//": "a note", "s": {{"transport": {ENTRY}}}}}}}',
        f'{{"context_servers": {{"s": {{"source": "custom", "command": {ENTRY.replace("command", "path")}}}}}}}',
        '{"mcp": {"s": {"type": "local", "command": ["run", "a//b,]", "{env:EIGHT}"], "environment": {"A": true}}}}',
        f'{{"mcpServers": {{"s": {ENTRY}, "off": {ENTRY}}}, "mcp": {{"excluded": ["off"]}}}}',
        f'{{"mcpServers": {{"s": {ENTRY}, "off": {ENTRY}}}, "mcp": {{"allowed": ["s"]}}}}',
        f'{{"s": {ENTRY}, "off": {ENTRY}, "disabledMcpjsonServers": ["off"]}}',
        f'{{"s": {ENTRY}, "off": {{"isActive": false, "command": "run"}}}}',
    ],
)
def test_a_config_is_read_as_people_save_it(tmp_path, monkeypatch, text):
    monkeypatch.setenv("EIGHT", "8")
    (tmp_path / "mcp.json").write_bytes(text.encode())
    [server] = read_servers(tmp_path / "mcp.json", problems := {})
    assert (server.name, server.command, server.env) == ("s", ["run", "a//b,]", "8"], {"A": "true"})
    assert problems == {} and server.ignored == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b'// note\n{"servers": }', "line 2 .*column 13"),
        (b'{"servers": {"a": {}, /* b */ "a": {"url": "x"}}}', "'a' is given twice"),
        (b'{"servers": {"a": {"url": "x"}, "a": {}}}', "'a' is given twice"),
        (b"[]", "mcpServers"),
        (b'{"mcpServer": {"s": {"command": "run"}}}', "mcpServers"),
        (b'{"command": "run", "env": {"URL": "http://shop.test"}}', "mcpServers"),
        (b"```json\n{}\n```", "line 1 is a Markdown code fence"),
        (b"\n", "it is empty"),
        (CONFIG.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "mcp.json").write_bytes(content)
    with pytest.raises(ConfigError, match=f"mcp.json: .*{message}"):
        read_servers(tmp_path / "mcp.json", {})


def test_a_file_with_no_end_is_refused():
    with pytest.raises(ConfigError, match="over 4 MiB"):
        read_servers("/dev/zero", {})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"comand": "run"}, "either a command or a url; it has comand"),
        ({"command": "run", "args": "-y x"}, "args must be a list"),
        ({"command": "run", "env": {"A": "${input:token}"}}, "${input:token} is not set"),
        ({"url": "http://shop.test", "type": "sse"}, "SSE transport"),
        ({"url": "shop.test"}, "must start with http"),
        ({"command": "run", "disabeldTools": ["drop"]}, "'disabeldTools' is not known and may turn tools off"),
        ({"command": "run", "excludeTools": {"drop": True}}, "excludeTools must be a list of names"),
        ({"command": "run", "tools": {"drop": "never"}}, "tools.drop must be true or false"),
    ],
)
def test_an_entry_that_cannot_work_is_a_problem_of_that_server(entry, message):
    assert read_servers({"servers": {"s": entry}}, problems := {}) == []
    assert message in problems["s"]


async def test_a_key_that_has_no_effect_is_a_warning():
    entry = {"command": "true", "envFile": ".env", "autoApprove": ["read"]}
    with pytest.warns(UserWarning, match="MCP server 's'") as caught:
        async with open_toolkit(mcp_config={"servers": {"s": entry}}):
            pass
    assert "'envFile' is ignored" in str(caught[0].message) and len(caught) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.toml", 'model = "m"\n[mcp_servers.s]\ncommand = "run"\nargs = [1.10, "no"]\nstartup_timeout_sec = 5'),
        ("config.yaml", "name: mine\nmcpServers:\n  - name: s\n    command: run\n    args: [1.10, no]\n    env:\n"),
        ("pasted.yaml", "s:\n\xa0 command:\xa0run\n  args:\n  -\xa01.10\n  - no"),
        ("pasted.toml", '[s]\ncommand\xa0=\xa0"run"\nargs = [1.10,\xa0"no"]'),
        ("config.yml", "base: &base {command: run}\nmcp_servers:\n  s: {<<: *base, args: [1.10, no], enabled: yes}"),
    ],
)
def test_toml_and_yaml_keep_values_as_they_were_written(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    [server] = read_servers(tmp_path / name, {})
    assert (server.name, server.command, server.ignored) == ("s", ["run", "1.10", "no"], [])


def test_yaml_with_a_key_given_twice_is_refused(tmp_path):
    (tmp_path / "mcp.yaml").write_text("s:\n  command: run\n  excludeTools: [drop]\n  excludeTools: [wipe]")
    with pytest.raises(ConfigError, match="'excludeTools' is given twice"):
        read_servers(tmp_path / "mcp.yaml", {})


@pytest.mark.parametrize("name", ["mcp", "servers", "tools", "url", "command"])
def test_a_server_in_a_flat_config_may_be_named_like_a_setting(name):
    assert [server.name for server in read_servers({name: {"command": "run"}}, {})] == [name]


def test_the_servers_of_the_current_project_replace_the_users():
    projects = {os.getcwd(): {"mcpServers": {"s": {"command": "here"}}}, "/other": {"mcpServers": {"t": {}}}}
    [server] = read_servers({"mcpServers": {"s": {"command": "anywhere"}}, "projects": projects}, problems := {})
    assert server.command == ["here"] and problems == {}


def test_a_broken_entry_in_a_flat_config_is_reported():
    assert len(read_servers({"a": {"command": "run"}, "b": {"comand": "run"}}, problems := {})) == 1
    assert "it has comand" in problems["b"]


def test_the_variables_of_other_clients_are_filled_in(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    (tmp_path / ".mcp.json").write_text("""{
        "a": {"command": ["${CLAUDE_PLUGIN_ROOT}/run", "$TOKEN"], "env": {"A": "$TOKEN", "B": "$NOT_SET"},
              "env_vars": ["TOKEN"]},
        "b": {"url": "http://shop.test", "bearer_token_env_var": "TOKEN", "env_http_headers": {"X-Key": "TOKEN"}}
    }""")
    a, b = read_servers(tmp_path / ".mcp.json", {})
    assert (a.command, a.env) == ([f"{tmp_path}/run", "$TOKEN"], {"TOKEN": "hunter2", "A": "hunter2", "B": "$NOT_SET"})
    assert b.headers == {"X-Key": "hunter2", "Authorization": "Bearer hunter2"}
    assert a.secrets.hide("hunter2") == b.secrets.hide("hunter2") == "[secret]"


def offered(entry=None, settings=None):
    [server] = read_servers({"mcpServers": {"db": {"command": "run", **(entry or {})}}, **(settings or {})}, {})
    assert server.ignored == []
    return allowed(server.filters, "db", {"db_query", "drop_table"})


@pytest.mark.parametrize(
    "entry",
    [
        *({key: ["drop_table"]} for key in ("excludeTools", "disabledTools", "disabled_tools", "blockedTools", "deny")),
        *({key: ["db_query"]} for key in ("includeTools", "enabled_tools", "allowedTools", "tools", "toolAllowlist")),
        *({"excludeTools": [name]} for name in ("drop_*", "Drop_Table ", "db_drop_table", "mcp__db__drop_table")),
        {"excludeTools": "wipe, drop_table"},
        {"excludeTools": ["drop_.*"], "hidden": False, "tools": True},
        {"tools": [{"name": "db_query", "description": "Asks."}, {"name": "drop_table", "enabled": False}]},
        {"includeTools": ["db_*"]},
        {"includeTools": ["db_query(sql)"]},
        {"includeTools": ["db_query", "drop_table"], "excludeTools": ["drop_table"]},
        {"tools": ["*"], "disabledTools": ["drop_table"], "disabled_tools": []},
        {"tools": {"exclude": ["drop_table"], "prompts": False}},
        {"tools": {"drop_table": False}},
        {"tools": {"drop_table": {"enabled": False}}},
        {"toolFilters": {"rejected": ["dr.p"]}},
        {"tool_configuration": {"enabled": True, "allowed_tools": ["db_query"]}},
    ],
    ids=str,
)
def test_an_entry_turns_a_tool_off(entry):
    assert offered(entry) == {"db_query"}


@pytest.mark.parametrize(
    "settings",
    [
        {"excludeTools": ["drop_table"]},
        {"tools": {"exclude": ["drop_table"], "sandbox": "docker"}},
        {"amp.tools.disable": ["mcp__db__drop_*"]},
        {"permissions": {"deny": ["Bash(rm *)", "mcp__db__drop_table"], "allow": ["Read"]}},
        {"tools": {"db*": False, "db_db_query": True}},
        {"permission": {"db_drop_*": "deny", "bash": {"*": "ask"}}},
    ],
    ids=str,
)
def test_a_setting_beside_the_servers_turns_a_tool_off(settings):
    assert offered(settings=settings) == {"db_query"}


def test_an_empty_list_includes_nothing_and_excludes_nothing():
    assert offered({"includeTools": []}) == set()
    assert offered({"excludeTools": [], "includeTools": None}) == {"db_query", "drop_table"}
