"""The servers of an MCP config, from entries as the common editors and desktop clients write them."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from ..._values._errors import ConfigError
from .._documents import as_flag, plain_key
from .._secrets import Secrets
from ._filter import Rule, entry_rules, names_in
from ._layout import URL_KEYS, find_entries
from ._syntax import load, without_duplicates

_ALIASES = dict.fromkeys(URL_KEYS, "url") | {
    "transport": "type",
    "transporttype": "type",
    "environment": "env",
    "httpheaders": "headers",
    "workingdirectory": "cwd",
    "isactive": "enabled",
    "active": "enabled",
    "enable": "enabled",
    "disable": "disabled",
}
_KEYS = re.compile(r"command|args|env|cwd|url|headers|type|disabled|enabled|envvars|envhttpheaders|bearertokenenvvar")
# These belong to another client's user interface, and mean nothing here.
_FOREIGN = re.compile(
    r"name|id|title|label|description|icons?|note|\$?comment|//.*|gallery|version|dev|source|required"
    r"|autoapprove|alwaysallow|trust|.*timeout(sec|ms)?"
)
_BRACED_VARIABLE = re.compile(r"(?<!\$)\{env:(\w+)\}")
_BARE_VARIABLE = re.compile(r"(?<![\w$])\$([A-Z_][A-Z0-9_]*)\b")


@attrs.frozen(kw_only=True, repr=False)
class Server:
    """One server's settings, with a `command` or a `url`. `ignored` lists the keys that were not understood."""

    name: str
    command: list[str]
    env: dict[str, str]
    cwd: str | None
    url: str
    headers: dict[str, str]
    filters: list[list[Rule]]
    secrets: Secrets
    ignored: list[str]


def read_servers(config: Mapping[str, Any] | str | os.PathLike[str], problems: dict[str, str]) -> list[Server]:
    """Read a config's servers. An unreadable config raises `ConfigError`; an unreadable entry goes in `problems`."""
    if not isinstance(config, Mapping | str | os.PathLike):
        raise ConfigError(f"mcp_config must be a dict or the path of a file, not {type(config).__name__}")
    if isinstance(config, str) and config.lstrip().startswith("{"):
        raise ConfigError("mcp_config takes a dict or a path, not JSON text: pass json.loads(text)")
    path = None if isinstance(config, Mapping) else Path(config).expanduser()
    try:
        entries, filters = find_entries(load(path) if path else config)
    except ConfigError as error:
        raise ConfigError(f"mcp_config{f' {config}' if path else ''}: {error}") from None
    variables = _variables(path)
    servers = []
    for name, entry in entries.items():
        try:
            if server := _server(name, entry, variables, filters):
                servers.append(server)
        except ValueError as error:
            problems[name] = f"MCP server {name!r} was not started: {error}"
    return servers


def _variables(path: Path | None) -> dict[str, str]:
    """The environment, and the variables that editors define."""
    variables = dict.fromkeys(("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), os.getcwd())
    variables |= {"workspaceFolderBasename": Path.cwd().name, "userHome": os.path.expanduser("~")}
    variables |= {"pathSeparator": os.sep, "/": os.sep}
    if path:  # a plugin keeps its config in its own folder
        variables |= dict.fromkeys(("CLAUDE_PLUGIN_ROOT", "extensionPath"), str(path.absolute().parent))
    return variables | dict(os.environ)


def _server(name: str, entry: Any, variables: Mapping[str, str], shared: list[list[Rule]]) -> Server | None:
    if not isinstance(entry, Mapping):
        raise ConfigError("its entry must be an object with a command or a url")
    given = [(key, _ALIASES.get(plain_key(key), plain_key(key)), value) for key, value in _unnested(entry)]
    fields = without_duplicates(
        (known, value) for _, known, value in given if _KEYS.fullmatch(known) and value not in (None, "")
    )
    if as_flag("disabled", fields.get("disabled", False)) or not as_flag("enabled", fields.get("enabled", True)):
        return None
    if ("command" in fields) == ("url" in fields):
        keys = ", ".join(key for key, _, value in given if value not in (None, ""))
        raise ConfigError(f"its entry needs either a command or a url; it has {keys or 'nothing'}")
    if plain_key(fields.get("type")) == "sse":
        raise ConfigError("the older SSE transport is not supported; use its streamable HTTP address")
    filters, ignored = list(shared), []
    for key, known, value in given:
        if value is None or _KEYS.fullmatch(known):
            continue
        if (rules := entry_rules(key, value)) is not None:
            filters += rules
        elif value and not _FOREIGN.fullmatch(known):
            ignored.append(key)
    values = _Values(fields, variables)
    return Server(
        name=name,
        command=values.command() if "command" in fields else [],
        env=values.env(),
        cwd=os.path.expanduser(values.text("cwd", fields["cwd"])) if "cwd" in fields else None,
        url=values.url() if "url" in fields else "",
        headers=values.headers(),
        filters=filters,
        secrets=values.secrets,
        ignored=ignored,
    )


def _unnested(entry: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The entry's keys, with those that some clients put in an object: `"command": {"path": ..., "args": ...}`."""
    for key, value in entry.items():
        if plain_key(key) in ("command", "transport", "requestoptions") and isinstance(value, Mapping):
            yield from (("command" if inner == "path" else str(inner), each) for inner, each in value.items())
        else:
            yield str(key), value


class _Values:
    """The values of one entry, with variables filled in. `secrets` learns the credentials among them."""

    def __init__(self, fields: Mapping[str, Any], variables: Mapping[str, str]) -> None:
        self.secrets = Secrets()
        self._fields = fields
        self._variables = variables

    def text(self, key: str, value: Any) -> str:
        if not isinstance(value, str | int | float | os.PathLike):
            raise ConfigError(f"{key} must hold text, not a {type(value).__name__}")
        text = json.dumps(value) if isinstance(value, bool) else str(value)
        return self.secrets.expand(_BRACED_VARIABLE.sub(r"${\1}", text), self._variables)

    def url(self) -> str:
        url = self.text("url", self._fields["url"]).strip()
        if not url.lower().startswith(("http://", "https://")):
            raise ConfigError("url must start with http:// or https://")
        return url

    def command(self) -> list[str]:
        command, args = self._fields["command"], self._fields.get("args", [])
        if not isinstance(args, list | tuple):
            raise ConfigError('args must be a list, such as ["-y", "server"]')
        words = command if isinstance(command, list | tuple) else [command]
        words = [self.text("command", word).strip() for word in words]
        if len(words) == 1 and not args and not shutil.which(words[0]):
            words = shlex.split(words[0])  # a whole command line
        if not words:
            raise ConfigError("its command is empty")
        return [*map(os.path.expanduser, words), *(self.text("args", word) for word in args)]

    def env(self) -> dict[str, str]:
        passed = names_in("env_vars", self._fields.get("envvars", []))
        env = {name: os.environ[name] for name in passed if name in os.environ} | self._table("env")
        for name, value in env.items():
            self.secrets.note(name, value)
        return env

    def headers(self) -> dict[str, str]:
        headers = self._table("headers")
        for header, variable in self._table("envhttpheaders").items():
            if variable in os.environ:
                headers[header] = os.environ[variable]
        if token := self._fields.get("bearertokenenvvar"):
            headers["Authorization"] = self.text("bearer_token_env_var", f"Bearer ${{{token}}}")
        return {header: self.secrets.header(header, value) for header, value in headers.items()}

    def _table(self, key: str) -> dict[str, str]:
        def braced(match: re.Match[str]) -> str:
            # `$NAME` counts only if it is set, since a password may look the same.
            return f"${{{match[1]}}}" if match[1] in self._variables else match[0]

        if not isinstance(table := self._fields.get(key) or {}, Mapping):
            raise ConfigError(f"{key} must be an object of names and values")
        return {
            str(name): self.text(key, _BARE_VARIABLE.sub(braced, value) if isinstance(value, str) else value)
            for name, value in table.items()
            if value is not None
        }
