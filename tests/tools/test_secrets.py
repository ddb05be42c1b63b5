"""Credentials stay away from the model: in files, in the environment and in exceptions. All here are made up."""

import json
import sqlite3
from contextlib import closing
from typing import Annotated

import pydantic
import pytest
from support.cast import member
from support.mcp_fixtures import opened, scripted

from toolnexus import Answer, builtin_tools, create_toolkit, define_tool
from toolnexus.agents import agent
from toolnexus.stores import SqliteStore
from toolnexus.testing import ScriptedModel, tool_call

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n"


def save(file, text="hunter2\n"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


async def run(tools, *calls, **options):
    model = ScriptedModel([list(calls), "Done."])
    return await agent("a", does="works", uses={"tools": tools}).run("Go.", in_process=model, **options), model


@pytest.mark.parametrize(
    "name",
    [
        ".env",
        "api/.ENV.local",
        ".envrc",
        "prod.env",
        ".git/config",
        "id_rsa",
        "a.pem",
        ".aws/credentials",
        "id_rsa.bak",
        "secrets/db_password.txt",
        "secrets.prod.yaml",
        "token.json",
        "prod.tfvars.json",
        ".flaskenv",
    ],
)
async def test_a_file_of_secrets_is_read_only_after_a_yes(tmp_path, name):
    save(tmp_path / name)
    (tmp_path / "link").symlink_to(name)
    calls = tool_call("read", path=name), tool_call("read", path="link")
    result, model = await run(builtin_tools(tmp_path, approval=()), *calls)
    first, second = result.requests
    await result.runtime.resume(Answer(first.id, True), Answer(second.id, False))
    said = [message["content"] for message in model.requests[-1]["messages"][-2:]]
    assert said[0] == "hunter2\n" and said[1].startswith("declined")


@pytest.mark.parametrize("text", [KEY, json.dumps({"private_key": KEY})])
async def test_a_private_key_is_known_under_any_name(tmp_path, text):
    save(tmp_path / "deploy", text)
    result, _ = await run(builtin_tools(tmp_path), tool_call("read", path="deploy"))
    assert result.status == "pending"


@pytest.mark.parametrize("name", [".env.example", ".env.local.sample", "id_rsa.pub", "env.py", "secrets.py", "config"])
async def test_an_example_or_a_program_is_read_freely(tmp_path, name):
    save(tmp_path / name, 'HEADER = "-----BEGIN RSA PRIVATE KEY-----"\n')
    result, _ = await run(builtin_tools(tmp_path), tool_call("read", path=name))
    assert result.status == "done"


@pytest.mark.parametrize("args", [{}, {"path": ".env"}, {"glob": ".env"}, {"path": ".git"}, {"path": "link"}])
async def test_a_search_leaves_files_of_secrets_out_and_says_so(tmp_path, args):
    for name in ".env", ".git/config":
        save(tmp_path / name)
    save(tmp_path / "deploy", KEY)
    (tmp_path / "link").symlink_to(".env")
    [grep] = builtin_tools(tmp_path, ["grep"], gitignore=False)
    output = (await grep.execute({"pattern": "hunter", **args})).output
    assert "hunter2" not in output and "may hold secrets" in output


async def test_a_skills_file_of_secrets_asks_too(tmp_path):
    save(tmp_path / "mail/SKILL.md", "---\ndescription: Sends mail.\n---\nSend it.")
    save(tmp_path / "mail/.env")
    toolkit = await create_toolkit(skills_dir=tmp_path)
    result, _ = await run(toolkit.tools(), tool_call("skill", name="mail", file=".env"))
    assert result.status == "pending"


@pytest.mark.parametrize("path", ["runs.db", "runs.db-wal", "runs.db-shm", "runs.db-lock", "link"])
async def test_the_file_tools_refuse_an_open_store(tmp_path, path):
    (tmp_path / "link").symlink_to("runs.db")
    calls = [
        tool_call("read", path=path),
        tool_call("write", path=path, content=""),
        tool_call("edit", path=path, old_string="SQLite", new_string=""),
    ]
    options = {"store": SqliteStore(tmp_path / "runs.db"), "wait_for": lambda request: Answer(request.id, True)}
    result, model = await run(builtin_tools(tmp_path), *calls, **options)
    assert result.status == "done"
    assert all("database that is open" in message["content"] for message in model.requests[-1]["messages"][-3:])
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_command_gets_no_credentials_but_those_that_are_passed(tmp_path, monkeypatch):
    names = "DATABASE_URL DB_PASS GITHUB_PAT MYSQL_PWD PGPASSWORD SECRET_KEY_BASE API_KEY_2 SENTRY_DSN TOOLNEXUS_STORE"
    names += (
        " DBPASS JWT DATABASE_URL_REPLICA DBPWD apiKeyProd BW_SESSION OTEL_EXPORTER_OTLP_HEADERS DOCKER_AUTH_CONFIG"
    )
    secrets = dict.fromkeys(names.split(), "hunter2") | {
        "BROKER": "amqp://me:hunter2@mq",
        "X": "host=db password=hunter2",
    }
    kept = dict.fromkeys(
        ("SSH_AUTH_SOCK", "MAX_TOKENS", "KEY_FILE", "KEYBOARD", "GIT_AUTHOR_NAME", "NPM_TOKEN"), "fine"
    )
    kept |= {"SITE": "http://localhost:8000/a@b", "VIRTUAL_ENV": "/home/me/sk-learning/.venv"}
    for name, value in (secrets | kept | {"TOOLNEXUS_PASS_ENV": "OTHER, NPM_TOKEN"}).items():
        monkeypatch.setenv(name, value)
    output = (await builtin_tools(tmp_path, ["bash"])[0].execute({"command": "env"})).output
    assert "hunter2" not in output and all(f"{name}={value}" in output for name, value in kept.items())


async def failure(message):
    def fail() -> str:
        raise ConnectionError(message)

    return (await define_tool(fail).execute({})).output.removeprefix("ConnectionError: ")


@pytest.mark.parametrize(
    "message",
    [
        "no route to postgresql://app:{}@db.example/shop",
        "no route to redis://:{}@cache",
        "401 for url 'https://api.example/v1?q=a&api_key={}&page=2'",
        "403 for https://maps.example/?key={}",
        "host=db password={} user=app",
        "Server=db;Pwd={};",
        "Server=db; PWD={};",
        "no route to postgres://me@corp:{}@db/shop",
        "404 for https://weather.example/?q=Oslo&appid={}",
        "Incorrect API key provided: {}",
        "[('user', 'app'), ('password', '{}')]",
        "<password>{}</password>",
        r"{{\"password\": \"{}\"}}",
        "Command 'mysqldump -u root -p{} shop' timed out",
        "Command '['sshpass', '-p', '{}', 'ssh']' timed out",
        "headers were {{'Authorization': '{}', 'Accept': 'text'}}",
        '{{"client_secret": "{}", "id": 1}}',
        "sent Bearer {} twice",
        "wrong password: {}",
        "app:{}@tcp(db:3306)/shop",
        "jdbc:oracle:thin:scott/{}@db",
        "Command '['mysql', '--password', '{}']' returned non-zero exit status 1.",
        "Command 'deploy --api-key {} now' timed out",
        "Command 'curl -u app:{} https://shop' returned non-zero exit status 22.",
    ],
)
@pytest.mark.parametrize("secret", ["hunter2hunter", "Hu/nt+er2.x"])
async def test_an_exception_has_its_credentials_masked(message, secret):
    assert await failure(message.format(secret)) == message.format("[secret]")


async def test_an_exception_has_known_keys_masked(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "plainwords")
    assert await failure("plainwords and sk-proj-abcdef123 are wrong") == "[secret] and [secret] are wrong"


@pytest.mark.parametrize(
    "message",
    [
        "invalid token: expected a name",
        "no key 'sku' at http://shop:8000/a?by=me@shop",
        "Basic training",
        "PWD=/home/me",
        "no image app:v1@sha256:12ab",
        "write to mailto:me@shop.example",
        "missing ['token', 'user']",
        "no hf_hub_download_with_a_long_name",
    ],
)
async def test_an_ordinary_message_stays_whole(message):
    assert await failure(message) == message


async def test_a_huge_message_is_cut_before_it_is_masked():
    said = await failure("password=hunter2 " * 100_000)
    assert "hunter" not in said and said.endswith("[the rest is left out]")


async def test_a_guardrails_exception_is_masked(tmp_path):
    def guardrail(call):
        raise ConnectionError("postgresql://app:hunter2@db")

    _, model = await run(builtin_tools(tmp_path), tool_call("glob", pattern="*"), guardrails=[guardrail])
    assert "app:[secret]@db" in model.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.slack.com/services/T0/B0/hunter2",
        "https://api.telegram.org/bot1:hunter2/x",
        f"https://{'hunter2' * 3}:@api.example/",
        "https://a.example/?next=redis%3A%2F%2Fapp%3Ahunter2%40cache",
        "app:hunter2@db.example:5432",
        f"https://a.example/hf_{'hunter2' * 5}",
    ],
)
async def test_a_url_that_is_itself_a_credential_is_masked(url):
    assert "hunter2" not in await failure(f"404 for url '{url}'")


def cannot_connect(_):
    raise ConnectionError("postgresql://app:hunter2@db")


@pytest.mark.parametrize("how", ["task", "start_task"])
async def test_a_childs_failure_is_masked_for_its_parents_model(how):
    lead = member("lead", team=[member("clerk", hooks={"before_llm": cannot_connect})], background=True)
    model = ScriptedModel({"lead": [tool_call(how, agent="clerk", prompt="go"), "ok", "ok"]})
    assert "app:[secret]@db" in str((await lead.run("go", in_process=model)).messages)


async def test_a_validators_exception_is_masked():
    def look_up(order: Annotated[int, pydantic.AfterValidator(cannot_connect)]) -> None: ...

    assert "app:[secret]@db" in (await define_tool(look_up).execute({"order": 1})).output


async def test_an_mcp_result_does_not_repeat_the_servers_token(tmp_path):
    async with opened(s=scripted(tmp_path / "log", SHOP_TOKEN="hunter2" * 3, DB_PASS="postgres")) as toolkit:
        env = json.loads((await toolkit.execute("s_env", {})).output)
    assert (env["SHOP_TOKEN"], env["DB_PASS"]) == ("[secret]", "postgres")


async def test_an_mcp_tool_asks_if_it_is_marked_destructive(tmp_path):
    hints = {"drop": {"destructiveHint": True}, "add": {"destructiveHint": False}, "plain": None}
    listed = json.dumps([{"name": name, "annotations": each} for name, each in hints.items()])
    async with opened(s=scripted(tmp_path / "log", TOOLS=listed)) as toolkit:
        assert [tool.name for tool in toolkit if tool.approval] == ["s_drop"]
