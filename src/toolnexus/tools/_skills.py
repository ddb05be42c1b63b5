"""Agent Skills: folders with a SKILL.md, offered through one tool."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import attrs
import yaml

from .._base._errors import ConfigError, ToolnexusError
from ._builtins._files import Files, Positive
from ._define import FunctionTool
from ._documents import read_document
from ._tool import Tool

_MAX_LISTED_FILES = 100
_FRONT_MATTER = re.compile(r"\s*---[^\S\n]*(\n.*?)^(?:---|\.\.\.)[^\S\n]*$(.*)", re.DOTALL | re.MULTILINE)
# People write "description: Use when: ...", where YAML would want quotes, and "fix #12", where it sees a comment.
_PLAIN_DESCRIPTION = re.compile(r"""^(description):[ \t]+(?=[^\s"'|>\[{#].*(?::\s| #\S))""", re.I | re.MULTILINE)


@attrs.frozen
class _Skill:
    name: str
    description: str
    file: Path


def skill_tools(folders: Iterable[str | os.PathLike[str]], problems: dict[str, str]) -> list[Tool]:
    """The `skill` tool, if there is any skill. Those that are broken go in `problems`, by file."""
    skills: dict[str, _Skill] = {}
    seen: set[str] = set()
    for folder in (Path(folder).expanduser().absolute() for folder in folders):
        if not folder.is_dir():
            raise ConfigError(f"skills_dir {str(folder)!r} is not a folder")
        for file in _find(folder, seen):
            try:
                skill, _ = _parse(file)
                if (first := skills.setdefault(skill.name, skill)) is not skill:
                    raise ConfigError(f"{first.file} has the same name, {skill.name!r}")
            except ConfigError as error:
                problems[str(file)] = f"the skill {file} is left out: {error}"
    if not skills:
        return []

    def load(
        name: str,
        file: Annotated[str | None, "One of the skill's other files, to read in place of its instructions."] = None,
        offset: Annotated[Positive, "The first line of that file."] = 1,
        column: Positive = 1,
    ) -> str:
        if name not in skills:
            raise ToolnexusError(f"unknown skill {name!r}; the skills are: {', '.join(sorted(skills))}")
        if file:
            return Files(skills[name].file.parent.resolve()).read(file, offset, column=column)
        return _instructions(skills[name].file)

    listing = "".join(f"\n- {name}: {skills[name].description}" for name in sorted(skills))
    description = f"Load the instructions of a skill, before doing a task that it fits. The skills:{listing}"
    return [FunctionTool(load, source="skill", name="skill", description=description, idempotent=True)]


def _find(root: Path, seen: set[str]) -> Iterator[Path]:
    for folder, folders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        own = [] if real in seen else sorted(name for name in names if name.lower() == "skill.md")
        yield from (Path(folder, name) for name in own)
        folders[:] = [] if own or real in seen else sorted(set(folders) - {".git", ".venv", "node_modules"})
        seen.add(real)


def _parse(file: Path) -> tuple[_Skill, str]:
    if not (match := _FRONT_MATTER.match(read_document(file))):
        raise ConfigError("it must start with a name and a description between two lines of ---")
    front = match[1].replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        # This loader leaves every value a string: `name: 2048` and `name: no` are names.
        fields = yaml.load(_PLAIN_DESCRIPTION.sub(r"\1: >-\n ", front), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"its front matter is not valid YAML: {' '.join(str(error).split())}") from None
    fields = {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
    name, description = fields.get("name") or file.parent.name, fields.get("description")
    if not (isinstance(name, str) and isinstance(description, str) and description.strip()):
        raise ConfigError("its front matter needs a name and a description, each as text")
    return _Skill(" ".join(name.split()), " ".join(description.split()), file), match[2].strip()


def _instructions(file: Path) -> str:
    try:
        _, body = _parse(file)
    except ConfigError as error:
        raise ToolnexusError(f"{file}: {error}") from None
    paths = (path.relative_to(file.parent) for path in file.parent.rglob("*") if path != file and path.is_file())
    shown = (str(path) for path in paths if not any(part.startswith(".") for part in path.parts))
    others = sorted(itertools.islice(shown, _MAX_LISTED_FILES))
    return f"{body}\n\n[Among this skill's files, in {file.parent}: {', '.join(others)}]" if others else body
