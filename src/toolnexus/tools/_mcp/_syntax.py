"""A config file's text as plain data: JSON with comments, TOML or YAML."""

import contextlib
import json
import re
import tomllib
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import json5
import yaml

from ..._values._errors import ConfigError
from .._documents import read_document


def load(path: Path) -> Any:
    """The file's suffix tells its syntax. A fraction stays as it was written, so that version 1.10 is not 1.1."""
    text = read_document(path)
    if text.lstrip().startswith("```"):
        line = text.count("\n", 0, text.index("```")) + 1
        raise ConfigError(f"line {line} is a Markdown code fence; remove the lines of ```")
    try:
        match path.suffix.lower():
            case ".toml":
                return tomllib.loads(_with_plain_spaces(text), parse_float=str)
            case ".yaml" | ".yml":
                return yaml.load(_with_plain_spaces(text), _YamlLoader)
            case _:
                return _load_json(text)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a credential
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"invalid YAML{where}: {error.problem}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"it cannot be parsed: {error}") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None


def without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A dict of the pairs. A key with two different values is an error, since either choice would lose one."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ConfigError(f"the key {key!r} is given twice in one object")
    return fields


def _with_plain_spaces(text: str) -> str:
    """Text pasted from a web page has no-break spaces in its indentation and around its punctuation."""
    return re.sub(r"(?m)(?:^|(?<=[-:=,]))[ \xa0]+|\xa0(?==)", lambda match: " " * len(match[0]), text)


def _load_json(text: str) -> Any:
    """Editors allow comments and trailing commas, as JSON5 does.

    Its parser needs seconds for the large files that programs write, so those go to the standard one.
    """
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=without_duplicates, parse_float=str)
    try:
        return json5.loads(text, object_pairs_hook=without_duplicates, parse_float=str)
    except ValueError as error:
        raise ConfigError(f"invalid JSON: {str(error).replace('<string>:', 'line ')}") from None


class _YamlLoader(yaml.SafeLoader):
    """Leaves every scalar but null as text, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        without_duplicates((key, place) for place, key in enumerate(keys))
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    _YamlLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value)
