"""Agent Skills: folders with a SKILL.md, offered through one tool."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from .._values._errors import ConfigError, ToolnexusError
from .._values._media import Document, Image
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ._builtins._files import Files, Positive
from ._define import FunctionTool
from ._skill_file import Skill, read_skill
from ._tool import Tool

_MAX_LISTED_FILES = 100


def skill_tools(folders: Iterable[str | os.PathLike[str]], problems: dict[str, str]) -> list[Tool]:
    """Make the `skill` tool, if the model may use any skill. Broken skills go in `problems`, by file."""
    skills: dict[str, Skill] = {}
    seen: set[str] = set()
    for folder in (Path(folder).expanduser().absolute() for folder in folders):
        if not folder.is_dir():
            raise ConfigError(f"skills_dir {str(folder)!r} is not a folder")
        for file in _find(folder, seen):
            try:
                skill, _ = read_skill(file)
                if (first := skills.setdefault(skill.name, skill)) is not skill:
                    raise ConfigError(f"{first.file} has the same name, {skill.name!r}")
            except ConfigError as error:
                problems[str(file)] = f"the skill {file} is left out: {error}"
    skills = {name: skill for name, skill in skills.items() if not skill.hidden}
    if not skills:
        return []

    def load(
        ctx: ToolContext,
        name: str,
        file: Annotated[str | None, "One of the skill's other files, to read in place of its instructions."] = None,
        offset: Annotated[Positive, "The first line of that file."] = 1,
        column: Positive = 1,
    ) -> str | Image | Document | ToolResult:
        if name not in skills:
            raise ToolnexusError(f"unknown skill {name!r}; the skills are: {', '.join(sorted(skills))}")
        path = skills[name].file
        body = _current_body(path)
        if file:
            return Files(path.parent.resolve()).read(ctx, file, offset, column=column)
        return body + _other_files(path)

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


def _current_body(file: Path) -> str:
    """The file is read at each call, so that an edit takes effect at once."""
    try:
        skill, body = read_skill(file)
    except ConfigError as error:
        raise ToolnexusError(f"{file}: {error}") from None
    if skill.hidden:
        raise ToolnexusError(f"the skill {skill.name!r} has been turned off")
    return body


def _other_files(file: Path) -> str:
    paths = (path.relative_to(file.parent) for path in file.parent.rglob("*") if path != file and path.is_file())
    shown = (str(path) for path in paths if not any(part.startswith(".") for part in path.parts))
    others = sorted(itertools.islice(shown, _MAX_LISTED_FILES))
    return f"\n\n[Among this skill's files, in {file.parent}: {', '.join(others)}]" if others else ""
