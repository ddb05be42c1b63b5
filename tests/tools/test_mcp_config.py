import pytest

from toolnexus import ConfigError, open_toolkit
from toolnexus.tools._mcp._config import read_servers

CONFIG = '{\n"mcpServers": {\n"s": {"command": "run", "args": ["a//b,]", "8"], "env": {"A": "true"}}\n}\n}'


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
        (b'// note\n{"servers": }', "line 2, column 13"),
        (b'{"servers": {"a": {"url": "x"}, "a": {}}}', "'a' is given twice"),
        (b"[]", "mcpServers"),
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
    ],
)
def test_an_entry_that_cannot_work_is_a_problem_of_that_server(entry, message):
    assert read_servers({"servers": {"s": entry}}, problems := {}) == []
    assert message in problems["s"]


async def test_a_key_that_has_no_effect_is_a_warning():
    entry = {"command": "true", "disabledTools": ["delete"], "autoApprove": ["read"]}
    with pytest.warns(UserWarning, match="MCP server 's'") as caught:
        async with open_toolkit(mcp_config={"servers": {"s": entry}}):
            pass
    assert "'disabledTools' is ignored" in str(caught[0].message) and len(caught) == 2
