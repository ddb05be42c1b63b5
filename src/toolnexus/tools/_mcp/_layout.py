"""Where each client keeps its servers in a config, and the settings beside them that turn servers and tools off."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..._values._errors import ConfigError
from .._documents import plain_key
from ._filter import Rule, names_in, shared_rules
from ._syntax import without_duplicates

URL_KEYS = ("url", "serverurl", "httpurl", "baseurl")

# Keys are matched in their plain spelling. An editor's settings put a prefix before them, as in "amp.mcpServers".
_SECTION = re.compile(r"(.+\.)?mcp\.?servers|servers|contextservers")
_SERVERS_OFF = re.compile(r"(disabled|excluded?)(mcp|mcpjson)?servers|(mcp\.)?excluded")
_SERVERS_ON = re.compile(r"(enabled|allow|allowed)(mcp)?servers|(mcp\.)?allowed")


def find_entries(config: Any) -> tuple[dict[str, Any], list[list[Rule]]]:
    """The entries that no setting turns off, by name, and the tool filters that apply to all of them."""
    levels = list(_levels(config))
    by_level = [[value for key, value in level.items() if _is_section(key, value)] for level in levels]
    if not any(by_level) and (len(levels) > 1 or not _is_entry(config)):  # a lone entry's `env` is not a server
        by_level = [_flat_sections(levels)]
    if not any(by_level):
        raise ConfigError('expected {"mcpServers": {"name": {...}}}, or {"name": {...}} with a command or a url')
    entries: dict[str, Any] = {}
    for sections in by_level:  # a project's entry replaces the user's of the same name
        entries |= without_duplicates(pair for section in sections for pair in _named(section))
    settings = [(str(key), value) for level in levels for key, value in level.items() if not _is_entry(value)]
    for key, value in settings:
        only = _SERVERS_ON.fullmatch(plain_key(key))
        if value is not None and (only or _SERVERS_OFF.fullmatch(plain_key(key))):
            listed = {name.lower() for name in names_in(key, value)}
            entries = {name: entry for name, entry in entries.items() if (name.lower() in listed) == bool(only)}
    return entries, [rules for key, value in settings for rules in shared_rules(key, value)]


def _levels(config: Any) -> Iterator[Mapping[Any, Any]]:
    """The config itself, and the objects inside it in which a client nests its MCP settings."""
    if not isinstance(config, Mapping):
        return
    yield config
    paths = [["mcp"], ["customizations", "vscode", "mcp"], ["projects", os.getcwd()]]
    for path in paths:
        level: Any = config
        for step in path:
            keys = [key for key in level if step in (key, plain_key(key))] if isinstance(level, Mapping) else []
            level = level[keys[0]] if keys else None
        if isinstance(level, Mapping) and not _is_entry(level):
            yield level


def _is_section(key: object, value: Any) -> bool:
    return bool(_SECTION.fullmatch(plain_key(key))) and not _is_entry(value)  # a server may be named "servers"


def _flat_sections(levels: list[Mapping[Any, Any]]) -> list[dict[Any, Any]]:
    """The servers that stand with no wrapper: under `mcp`, or else at the top of the file."""
    for level in reversed(levels):
        if any(map(_is_entry, level.values())):
            # An object with neither a command nor a url is kept, to be reported as a server that lacks them.
            return [{key: value for key, value in level.items() if _is_entry(value) or _may_be_entry(key, value)}]
    return []


def _may_be_entry(key: object, value: Any) -> bool:
    return isinstance(value, Mapping) and plain_key(key) not in ("tools", "permission", "permissions", "mcp")


def _is_entry(value: Any, *, nested: bool = False) -> bool:
    if not isinstance(value, Mapping):
        return False
    for key, inner in value.items():
        if plain_key(key) in ("command", *URL_KEYS) and isinstance(inner, str | list | tuple | os.PathLike):
            return True
        if plain_key(key) == "command" and isinstance(inner, Mapping) and isinstance(inner.get("path"), str):
            return True
        if plain_key(key) == "transport" and not nested and _is_entry(inner, nested=True):
            return True
    return False


def _named(section: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(section, Mapping):
        comments = ("//", "#", "$comment", "_comment")
        yield from ((str(name), entry) for name, entry in section.items() if not str(name).startswith(comments))
    elif isinstance(section, list | tuple):
        for number, entry in enumerate(section, 1):
            name = (entry.get("name") or entry.get("id")) if isinstance(entry, Mapping) else None
            yield name if isinstance(name, str) else f"server{number}", entry
    elif section is not None:
        raise ConfigError('expected {"mcpServers": {"name": {...}}}: the servers must be an object or a list')
