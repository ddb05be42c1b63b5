"""Which of a server's tools its config leaves on.

Clients spell this in many ways. Each setting becomes a list of rules, in which the last rule that matches a tool
decides, and a tool is offered only if every list leaves it on. A setting that looks like a filter but cannot be
understood raises `ConfigError`, because to ignore it could leave a switched-off tool live.
"""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs

from ..._values._errors import ConfigError
from .._documents import as_flag, plain_key

_ONLY = re.compile(r"(tools?\.?)?(included?|enabled?|allow(ed)?(list)?|available|only|whitelist)(tools?)?(names)?")
_EXCEPT = re.compile(
    r"(tools?\.?)?(excluded?|disabled?|disallow(ed)?|deny(list)?|denied|block(ed|list)?|rejected|hidden|blacklist)"
    r"(tools?)?(names)?"
)
_GROUP = re.compile(r"tools|toolfilters?|toolconfiguration")
_NOT_A_FILTER = re.compile(r"approv|trust|always|timeout|direct")


@attrs.frozen
class Rule:
    """Turns on or off the tools that `pattern` matches. Without `bare`, only a name that includes the server counts."""

    pattern: re.Pattern[str]
    on: bool
    bare: bool = True

    def matches(self, server: str, tools: Collection[str]) -> set[str]:
        found = {tool for tool in tools if self.bare and self.pattern.match(tool)}
        if found and self.on:  # on the server "read", "read_*" must not turn on every tool
            return found
        return found | {tool for tool in tools if any(map(self.pattern.match, _qualified(server, tool)))}


def allowed(filters: Iterable[list[Rule]], server: str, tools: Collection[str]) -> set[str]:
    """The tools that every filter leaves on."""
    kept = set(tools)
    for rules in filters:
        on = set(tools)
        for rule in rules:
            on = on | rule.matches(server, tools) if rule.on else on - rule.matches(server, tools)
        kept &= on
    return kept


def entry_rules(key: str, value: Any) -> list[list[Rule]] | None:
    """The filters that one key of a server's entry stands for, or None if the key is about something else."""
    plain = plain_key(key)
    if _GROUP.fullmatch(plain):
        if value and isinstance(value, list) and all(isinstance(tool, Mapping) and "name" in tool for tool in value):
            return [_only(key, [tool["name"] for tool in value]), *_group(key, {tool["name"]: tool for tool in value})]
        return _group(key, value) if isinstance(value, Mapping) else [_only(key, value)]
    if _ONLY.fullmatch(plain):
        return [_only(key, value)]
    if _EXCEPT.fullmatch(plain):
        return [_except(key, value)]
    if "tool" in plain and value and isinstance(value, list | tuple | Mapping) and not _NOT_A_FILTER.search(plain):
        raise ConfigError(f"the key {key!r} is not known and may turn tools off; use includeTools or excludeTools")
    return None


def shared_rules(key: str, value: Any) -> list[list[Rule]]:
    """The filters in a setting outside the entries. It also covers the client's own tools, so most of it is skipped."""
    plain = plain_key(key).removeprefix("amp.")
    if value is not None and "tool" in plain and _EXCEPT.fullmatch(plain):
        return [_except(key, value)]
    if plain not in ("tools", "permission", "permissions") or not isinstance(value, Mapping):
        return []
    filters, switches = [], []
    for name, setting in value.items():
        if _EXCEPT.fullmatch(plain_key(name)) and isinstance(setting, list | tuple):
            filters.append(_except(f"{key}.{name}", setting, bare=plain == "tools"))
        elif isinstance(setting, bool | str):
            switches.append(_rule(str(name), on=str(setting).lower() not in ("false", "deny"), bare=False))
    return [*filters, switches]


def names_in(key: str, value: Any) -> list[str]:
    """A list of names, or one text with commas between them."""
    names = value.split(",") if isinstance(value, str) else value
    if not (isinstance(names, list | tuple | set | frozenset) and all(isinstance(name, str) for name in names)):
        raise ConfigError(f'{key} must be a list of names, such as ["search"]')
    return [name.strip() for name in names if name.strip()]


def _group(key: str, settings: Mapping[Any, Any]) -> list[list[Rule]]:
    """An object of lists, as in `{"exclude": [...]}`, or of switches, as in `{"drop": false}`."""
    filters, switches = [], []
    for name, value in settings.items():
        where, plain = f"{key}.{name}", plain_key(name)
        if value is None:
            continue
        if isinstance(value, Mapping):
            on = as_flag(where, value.get("enabled", True)) and not as_flag(where, value.get("disabled", False))
            switches.append(_rule(str(name), on))
        elif plain == "enabled" and not isinstance(value, list | tuple):
            filters.append([_rule("*", as_flag(where, value))])
        elif _ONLY.fullmatch(plain):
            filters.append(_only(where, value))
        elif _EXCEPT.fullmatch(plain):
            filters.append(_except(where, value))
            if plain == "rejected":  # the client that has this key takes regular expressions
                filters.append([Rule(_regex(where, text), on=False) for text in names_in(where, value)])
        else:
            switches.append(_rule(str(name), as_flag(where, value)))
    return [*filters, switches]


def _only(key: str, value: Any) -> list[Rule]:
    if isinstance(value, bool):
        return [_rule("*", on=value)]
    return [_rule("*", on=False), *(_rule(name, on=True) for name in names_in(key, value))]


def _except(key: str, value: Any, *, bare: bool = True) -> list[Rule]:
    if isinstance(value, bool):
        return [_rule("*", on=not value)]
    names = names_in(key, value)
    regexes = [name for name in names if re.fullmatch(r"\^.*|[\w|-]*(\.\*[\w|-]*)+\$?", name)]  # as in "drop_.*"
    return [*(_rule(name, False, bare=bare) for name in names), *(Rule(_regex(key, r), False, bare) for r in regexes)]


def _rule(glob: str, on: bool, *, bare: bool = True) -> Rule:
    glob = glob.partition("(")[0]  # as in "query(sql)"
    # To err on the safe side, case is ignored only in turning a tool off.
    return Rule(re.compile(fnmatch.translate(glob), re.NOFLAG if on else re.IGNORECASE), on, bare)


def _regex(key: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ConfigError(f"{key}: {text!r} is not a regular expression: {error}") from None


def _qualified(server: str, tool: str) -> list[str]:
    """The names that this library and other clients give to a server's tool."""
    names = [
        f"{server}_{tool}",
        f"{server}__{tool}",
        f"mcp_{server}_{tool}",
        f"mcp__{server}__{tool}",
        f"mcp__{server}",
    ]
    legal = [re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names]
    return [*names, *legal, f"{server}/{tool}", f"@{server}/{tool}", f"{server}.{tool}", f"{server}:{tool}"]
