"""Reading a SKILL.md. Its front matter is meant to be YAML, but other clients accept much that is not."""

import contextlib
import re
import textwrap
from pathlib import Path
from typing import Any

import attrs
import yaml

from .._values._errors import ConfigError
from ._documents import as_flag, plain_key, read_document

_MAX_BORROWED_CHARS = 1024  # the longest description that the specification allows
_FRONT_MATTER = re.compile(r"\s*-{3,}[^\S\n]*(\n.*?)^(?:-{3,}|\.\.\.)[^\S\n]*$(.*)", re.DOTALL | re.MULTILINE)
# People write "description: Use when: ...", where YAML would want quotes, and "fix #12", where it sees a comment.
_PLAIN_DESCRIPTION = re.compile(r"""^(description):[ \t]+(?=[^\s"'|>\[{#].*(?::\s| #\S))""", re.I | re.MULTILINE)
_FIELD = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:(?!//)""", re.MULTILINE)
_HIDING_LINE = re.compile(r"""^[ \t]*["']?disable[-_ ]?model[-_ ]?invocation["']?[ \t]*:([^#\n]*)""", re.I | re.M)


@attrs.frozen
class Skill:
    """A `hidden` skill is one that only a person may start."""

    name: str
    description: str
    file: Path
    hidden: bool


def read_skill(file: Path) -> tuple[Skill, str]:
    """The skill and its instructions. Raises `ConfigError`, whose message does not name the file."""
    if not (match := _FRONT_MATTER.match(read_document(file))):
        raise ConfigError("it must start with a name and a description between two lines of ---")
    front = textwrap.dedent(match[1].replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    body = match[2].strip()
    fields = _fields(front)
    name = fields.get("name") or file.parent.name
    description = fields.get("description", "").strip() or _first_paragraph(body)
    hidden = _is_hidden(front, fields) or _is_hidden_by_policy(file.parent / "agents" / "openai.yaml")
    if not (description or hidden):
        raise ConfigError("its front matter needs a name and a description, each as text")
    description = f"{description} {fields.get('whentouse', '')}"
    return Skill(" ".join(name.split()), " ".join(description.split()), file, hidden), body


def _fields(front: str) -> dict[str, str]:
    """The fields that hold text, by plain key. Where the whole is not YAML, each field is read by itself."""
    _, *parts = _FIELD.split(front)
    written = dict(zip(map(plain_key, parts[::2]), parts[1::2], strict=True))
    try:
        parsed = _load(_PLAIN_DESCRIPTION.sub(r"\1: >-\n ", front))
    except ConfigError:
        if "description" not in written:
            raise
        parsed = {}
    fields = {plain_key(key): value for key, value in parsed.items() if isinstance(value, str)}
    for key in ("name", "description", "whentouse", "disablemodelinvocation"):
        if key in written and key not in fields:
            fields[key] = _text(written[key])
    return fields


def _text(written: str) -> str:
    """One field's value: as YAML reads it if that gives text, and otherwise as it is written."""
    if not re.match(r"[^\"'|>]* #\S", written):
        with contextlib.suppress(ConfigError):
            if isinstance(value := _load(f"value: {written}").get("value"), str):
                return value
    text = re.sub(r"\A[|>][-+]?[ \t]*\n", "", written.strip())
    return text[1:-1] if text[:1] in "\"'" and text[:1] == text[-1:] else text


def _load(text: str) -> dict[str, Any]:
    try:
        # This loader leaves every value a string: `name: 2048` and `name: no` are names.
        value = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"its front matter is not valid YAML: {' '.join(str(error).split())}") from None
    return value if isinstance(value, dict) else {}


def _first_paragraph(body: str) -> str:
    paragraphs = re.split(r"\n\s*\n", re.sub(r"(?m)^#+ .*", "", body).strip(), maxsplit=1)
    return paragraphs[0][:_MAX_BORROWED_CHARS]


def _is_hidden(front: str, fields: dict[str, str]) -> bool:
    # The line counts wherever it stands, so that a slip in indentation does not hand the skill to the model.
    values = [fields.get("disablemodelinvocation", ""), *(text.strip(" \t\"'") for text in _HIDING_LINE.findall(front))]
    return any(as_flag("disable-model-invocation", value) for value in values if value)


def _is_hidden_by_policy(file: Path) -> bool:
    """Codex keeps the same switch in a file beside the skill."""
    if not file.is_file() or not file.stat().st_size:
        return False
    try:
        values = re.findall(
            r"""(?m)^[^#\n]*\ballow_implicit_invocation["']?[ \t]*:\s*["']?(\w*)""", read_document(file)
        )
        return not all(as_flag("allow_implicit_invocation", value) for value in values)
    except ConfigError as error:
        raise ConfigError(f"agents/{file.name}: {error}") from None
