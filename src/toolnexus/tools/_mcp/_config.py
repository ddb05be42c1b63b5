"""The list of MCP servers, as the common editors and desktop clients write it."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ..._base._errors import ConfigError
from .._documents import read_document
from .._secrets import Secrets

_ALIASES = {"serverurl": "url", "httpurl": "url", "transport": "type", "transporttype": "type", "environment": "env"}
_KEYS = {"command", "args", "env", "cwd", "url", "headers", "type", "disabled", "enabled"}
# These belong to another client's user interface, and mean nothing here.
_FOREIGN = {"name", "description", "autoapprove", "alwaysallow", "trust", "timeout", "gallery", "version", "dev"}
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'


@attrs.frozen(kw_only=True, repr=False)
class Server:
    """Has a `command` or a `url`. `ignored` lists the keys of its entry that were not understood."""

    name: str
    command: list[str]
    env: dict[str, str]
    cwd: str | None
    url: str
    headers: dict[str, str]
    secrets: Secrets
    ignored: list[str]


def read_servers(config: Mapping[str, Any] | str | os.PathLike[str], problems: dict[str, str]) -> list[Server]:
    """A config that cannot be read raises `ConfigError`. An entry that cannot goes in `problems`, by name."""
    variables = {"workspaceFolder": os.getcwd(), "userHome": os.path.expanduser("~"), **os.environ}
    if not isinstance(config, Mapping | str | os.PathLike):
        raise ConfigError(f"mcp_config must be a dict or the path of a JSON file, not {type(config).__name__}")
    if isinstance(config, str) and config.lstrip().startswith("{"):
        raise ConfigError("mcp_config takes a dict or a path, not JSON text: pass json.loads(text)")
    try:
        entries = _entries(config if isinstance(config, Mapping) else _load(Path(config).expanduser()))
    except ConfigError as error:
        raise ConfigError(f"mcp_config{'' if isinstance(config, Mapping) else f' {config}'}: {error}") from None
    servers = []
    for name, entry in entries.items():
        try:
            if server := _server(name, entry, variables):
                servers.append(server)
        except ValueError as error:
            problems[name] = f"MCP server {name!r} was not started: {error}"
    return servers


def _load(path: Path) -> Any:
    def blank(match: re.Match[str]) -> str:
        return match[1] or re.sub(".", " ", match[0])

    # Editors allow comments and trailing commas. They are blanked, so that errors keep their line and column.
    text = re.sub(rf"{_STRING}|//.*|/\*[\s\S]*?(?:\*/|\Z)", blank, read_document(path))
    text = re.sub(rf"{_STRING}|,(?=\s*+[]}}])", blank, text)
    try:
        return json.loads(text, object_pairs_hook=_without_twins, parse_float=str)
    except json.JSONDecodeError as error:
        if text.startswith("```", error.pos):
            raise ConfigError(f"line {error.lineno} is a Markdown code fence; remove the lines of ```") from None
        raise ConfigError(f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ConfigError(f"the key {key!r} is given twice in one object")
    return fields


def _plain(key: object) -> str:
    return re.sub(r"[-_\s]", "", str(key)).lower()


def _entries(config: Any) -> dict[str, Any]:
    sections = {_plain(key): value for key, value in config.items()} if isinstance(config, Mapping) else {}
    found = [sections[key] for key in ("mcpservers", "servers") if key in sections]
    if not found and "mcp" in sections:  # an editor's settings.json
        return _entries(sections["mcp"])
    if not found or not all(isinstance(section, Mapping) for section in found):
        raise ConfigError('expected {"mcpServers": {"name": {...}}} or {"servers": {"name": {...}}}')
    return _without_twins([(str(name), entry) for section in found for name, entry in section.items()])


def _server(name: str, entry: Any, variables: Mapping[str, str]) -> Server | None:
    if not isinstance(entry, Mapping):
        raise ConfigError("its entry must be an object with a command or a url")
    keys = {key: _ALIASES.get(_plain(key), _plain(key)) for key in entry}
    fields = _without_twins([(keys[key], value) for key, value in entry.items() if value not in (None, "")])
    if _flag(fields, "disabled", False) or not _flag(fields, "enabled", True):
        return None
    secrets = Secrets()

    def text(key: str, value: Any) -> str:
        if not isinstance(value, str | int | float | os.PathLike):
            raise ConfigError(f"{key} must hold text, not a {type(value).__name__}")
        return secrets.expand(json.dumps(value) if isinstance(value, bool) else str(value), variables)

    def table(key: str) -> dict[str, str]:
        if not isinstance(values := fields.get(key, {}), Mapping):
            raise ConfigError(f"{key} must be an object of names and values")
        return {str(name): text(key, value) for name, value in values.items() if value is not None}

    if ("command" in fields) == ("url" in fields):
        given = ", ".join(str(key) for key in entry if keys[key] in fields)
        raise ConfigError(f"its entry needs either a command or a url; it has {given or 'nothing'}")
    if _plain(fields.get("type")) == "sse":
        raise ConfigError("the older SSE transport is not supported; use its streamable HTTP address")
    url, command, args = text("url", fields.get("url", "")).strip(), fields.get("command", []), fields.get("args", [])
    if "url" in fields and not url.lower().startswith(("http://", "https://")):
        raise ConfigError("url must start with http:// or https://")
    if not isinstance(args, list | tuple):
        raise ConfigError('args must be a list, such as ["-y", "server"]')
    words = [text("command", word).strip() for word in (command if isinstance(command, list | tuple) else [command])]
    if len(words) == 1 and not args and not shutil.which(words[0]):
        words = shlex.split(words[0])  # a whole command line
    if not (words or url):
        raise ConfigError("its command is empty")
    env = table("env")
    for variable, value in env.items():
        secrets.note(variable, value)
    return Server(
        name=name,
        command=[*map(os.path.expanduser, words), *(text("args", word) for word in args)],
        env=env,
        cwd=os.path.expanduser(text("cwd", fields["cwd"])) if "cwd" in fields else None,
        url=url,
        headers={header: secrets.header(header, value) for header, value in table("headers").items()},
        secrets=secrets,
        ignored=[str(key) for key in entry if keys[key] not in _KEYS | _FOREIGN and entry[key]],
    )


def _flag(fields: dict[str, Any], key: str, default: bool) -> bool:
    value = str(fields.get(key, default)).lower()
    if value not in ("true", "false"):
        raise ConfigError(f"{key} must be true or false")
    return value == "true"
