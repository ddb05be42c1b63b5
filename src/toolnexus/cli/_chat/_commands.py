"""What the shell can tell from a command's text: whether it only reads, and what "always" should cover.

Both are said only of a plain command: one program and its words, with no shell syntax but quotes.
"""

import os
import re
import shlex
from pathlib import Path

from ._diff import file_in
from ._git_secrets import may_show_secrets

_WORD = r"""(?:[\w@%+=:,./^-]|(?<=\w)~|'[^'\n]*'|"[^"\n$`\\!]*")++"""
_PLAIN = re.compile(rf" *{_WORD}(?: +{_WORD})*+ *")

# Options are listed, since some make git write a file (--output), run a program, or read outside the repository.
_GIT_READS = ("status", "diff", "log", "show")
_GIT_OPTION = re.compile(
    r"-[npsbuwU]*\d*|--(oneline|graph|all|decorate|stat|shortstat|numstat|name-only|name-status|cached|staged|short"
    r"|branch|porcelain|patch|no-patch|no-color|check|)|--(pretty|format|since|author|grep|max-count)=.*"
)
_GIT_WHOLE = (["branch"], ["branch", "-a"], ["branch", "--show-current"], ["ls-files"], ["stash", "list"])

# With other arguments these could run, send, reveal or destroy anything.
_NO_FAMILY = re.compile(
    r"sudo|doas|su|env|eval|exec|command|builtin|source|\.|xargs|find|time|timeout|nohup|nice|watch|setsid|stdbuf"
    r"|rm|mv|cp|ln|dd|tee|shred|truncate|chmod|chown|p?kill(all)?|tar|unzip|rsync|curl|wget|ssh|scp|nc|psql|mysql|sqlite3"
    r"|sed|g?awk|cat|head|tail|less|more|e?grep|rg|sort|uniq|cut|diff|jq|base64|strings|od|xxd"
)
_GIT_NO_FAMILY = {"diff", "show", "log", "grep", "blame", "cat-file", "config"}
_INTERPRETER = re.compile(r"python[\d.]*|node|ruby|perl|php|(ba|z|da|fi)?sh")
_NO_SUBCOMMANDS = {"echo", "ls", "mkdir", "touch", "wc", "sleep", "pytest", "mypy", "pyright", "black", "flake8"}
_NO_SUBCOMMANDS |= {"eslint", "prettier", "jest", "tsc", "rspec", "gcc", "clang"}
_RUNNERS = {"npx", "uvx", "bunx"}  # the next word is another program
_RUNS = {"run", "exec"}  # so is the word after these subcommands
_SUBCOMMAND = re.compile(r"[a-z][a-z\d:_-]*")
_WITH_GROUPS = {"gh", "aws", "gcloud", "az", "docker", "podman"}  # as in `gh pr view`


async def only_reads(command: str, folder: Path) -> bool:
    """Whether a command only shows what is in the folder, and no file of secrets. It looks at the disk."""
    match _words(command):
        case ["pwd"]:
            return True
        case ["ls", *rest]:
            is_option = re.compile(r"-[aAlhRrtS1dFi]+").fullmatch
            return all(is_option(word) or _is_own_path(word, folder) for word in rest)
        case ["git", *rest] if _has_ordinary_repository(folder):
            verb, *words = (rest[1:] if rest[:1] == ["--no-pager"] else rest) or [""]
            are_harmless = all(_GIT_OPTION.fullmatch(word) or _is_own_path(word, folder) for word in words)
            if verb in _GIT_READS and are_harmless:
                return not await may_show_secrets(verb, words, folder)
            return [verb, *words] in _GIT_WHOLE
    return False


def family_of(command: str) -> str | None:
    """The words that say what a command does, such as `git commit` or `python -m pytest`. `None` if there are none."""
    words = _words(command)
    return shlex.join(words[:length]) if (length := _family_length(words)) else None


def _family_length(words: list[str]) -> int:
    if not words or "=" in words[0] or words[0].startswith("-"):
        return 0
    program, following = os.path.basename(words[0]), words[1] if len(words) > 1 else ""
    if _NO_FAMILY.fullmatch(program) or (program == "git" and following in _GIT_NO_FAMILY):
        return 0
    if program in _NO_SUBCOMMANDS:
        return 1
    if program in _RUNNERS or (following == "-m" and _INTERPRETER.fullmatch(program)) or following in _RUNS:
        skipped = 1 if program in _RUNNERS else 2
        inner = _family_length(words[skipped:]) or int(_is_script_name(words[skipped:]))
        return inner and skipped + inner
    if _INTERPRETER.fullmatch(program):
        return 2 if following and not following.startswith("-") else 0
    if _SUBCOMMAND.fullmatch(following):
        length = 3 if program in _WITH_GROUPS and len(words) > 2 and _SUBCOMMAND.fullmatch(words[2]) else 2
        return 0 if _RUNS.intersection(words[:length]) else length
    # A subcommand may come after options, as in `git -C app push`, and a bare `make` says nothing of `make deploy`.
    return int(bool(following) and not any(map(_SUBCOMMAND.fullmatch, words[1:])) and program != "git")


def _is_script_name(words: list[str]) -> bool:
    """As in `npm run build`."""
    if len(words) != 1:
        return False
    return bool(_SUBCOMMAND.fullmatch(words[0])) and not (
        _NO_FAMILY.fullmatch(words[0]) or _INTERPRETER.match(words[0])
    )


def _words(command: str) -> list[str]:
    return shlex.split(command) if _PLAIN.fullmatch(command) else []


def _is_own_path(word: str, folder: Path) -> bool:
    """A revision passes for one too, but not `HEAD:file`, which would show a file without `read`."""
    return not word.startswith("-") and ":" not in word and file_in(folder, word) is not None


def _has_ordinary_repository(folder: Path) -> bool:
    """A folder with a HEAD of its own is taken for a repository, whose config an edit could have written."""
    for each in folder, *folder.parents:
        if os.path.lexists(each / ".git"):
            return (each / ".git").is_file() or (each / ".git/HEAD").is_file()
        if os.path.lexists(each / "HEAD"):
            return False
    return False
