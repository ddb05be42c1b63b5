"""The program behind `glob` and `grep`. It does not import toolnexus, so that it starts quickly."""

import contextlib
import json
import os
import re
import runpy
import signal
import sys
from collections.abc import Iterator

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    import pathspec

MAX_RESULTS = 500
MAX_SHOWN_CHARS = 300
MAX_LINE_CHARS = 2**24
SKIPPED = {".git", ".hg", ".venv", "node_modules", "__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache"}
WILDCARDS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*", "?": "[^/]"}
BRACES = {"{": "(?:", ",": "|", "}": ")"}


def translate(glob: str) -> str:
    """A glob as a regular expression."""
    pieces, depth = [], 0
    for token in re.findall(r"\*\*/?|\[[^]]+\]|.", glob, re.DOTALL):
        if token == "{" or (depth and token in ",}"):
            depth += (token == "{") - (token == "}")
            pieces.append(BRACES[token])
        elif len(token) > 1 and token[0] == "[":
            pieces.append("(?!/)[" + re.sub("^!", "^", token[1:].replace("[", r"\[")))
        else:
            pieces.append(WILDCARDS.get(token) or re.escape(token))
    if depth:
        raise re.error("a { is not closed; write [{] for the character itself")
    return "".join(pieces)


class Ignored:
    """The ignore files that hold in one folder, each with the folder that its patterns start from, innermost first."""

    def __init__(self, specs: "list[tuple[str, pathspec.GitIgnoreSpec]]") -> None:
        self._specs = specs

    @classmethod
    def at(cls, root: str, start: str) -> "Ignored":
        """The ignore files that apply to `start`, which the model has named, from the top of the repository down."""
        folders = [start]
        while not os.path.lexists(os.path.join(folders[-1], ".git")) and folders[-1] != "/":
            folders.append(os.path.dirname(folders[-1]))
        if not os.path.lexists(os.path.join(folders[-1], ".git")):
            folders = folders[: folders.index(root) + 1]
        ignored = cls([])
        for folder in reversed(folders):
            ignored = ignored.enter(folder, named=True, is_root=folder == root)
        return ignored

    def __contains__(self, path: str) -> bool:
        """Whether the path is ignored. A folder's path ends with a slash."""
        for folder, spec in self._specs:
            relative = path.removeprefix(folder)
            if path.endswith("/"):  # `check_file` is for files: it would let `*` win over a later `!*/`
                matching = (each for each in reversed(spec.patterns) if each.match_file(relative))
                verdict = next((each.include for each in matching), None)
            else:
                verdict = spec.check_file(relative).include
            if verdict is not None:
                return verdict
        return False

    def enter(self, folder: str, *, named: bool, is_root: bool = False) -> "Ignored":
        """The ignore files that apply in a subfolder. Rules that hide all of a `named` folder are dropped."""
        folder = os.path.join(folder, "")
        anything = folder + "\x01"
        is_repository = os.path.lexists(folder + ".git")
        outer = [] if is_repository or (named and (folder in self or anything in self)) else self._specs
        paths = [folder + ".gitignore", *([folder + ".git/info/exclude", users_ignore_file()] if is_repository else [])]
        own = [(folder, spec) for path in paths if (spec := read_spec(path))]
        if named and not is_root and anything in Ignored(own):
            own = []
        return Ignored(own + outer)


def users_ignore_file() -> str:
    """The file that the user's `core.excludesFile` names, or else git's default for it."""
    folder = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    for config in os.path.expanduser("~/.gitconfig"), os.path.join(folder, "config"):
        with contextlib.suppress(OSError), open(config, encoding="utf-8-sig", errors="surrogateescape") as file:
            if names := re.findall(r'(?im)^\s*excludesfile\s*=\s*"?([^"#;\n]*[^"#;\s])', file.read()):
                return os.path.expanduser(str(names[-1]))
    return os.path.join(folder, "ignore")


def read_spec(path: str) -> "pathspec.GitIgnoreSpec | None":
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    import pathspec

    patterns: list[Any] = []
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for line in file.read().split("\n"):
            with contextlib.suppress(ValueError, re.error):  # git, too, passes over a line that is no pattern
                patterns += pathspec.GitIgnoreSpec.from_lines([line]).patterns
    return pathspec.GitIgnoreSpec(patterns)


def files(root: str, start: str, glob: str, gitignore: bool) -> Iterator[str]:
    if os.path.isfile(start):
        yield start
        return
    wanted, named = re.compile(translate(glob), re.DOTALL), set(re.split("[/{,}]", glob))
    rules = {start: Ignored.at(root, start) if gitignore else Ignored([])}
    for folder, folders, names in os.walk(start, onerror=unreadable):
        here, ignored = os.path.join(folder, ""), rules.pop(folder)
        prefix = here.removeprefix(os.path.join(start, ""))
        deeper = "**" in glob or prefix.count("/") < glob.count("/")
        folders[:] = sorted(
            name
            for name in folders
            if deeper and (name in named or not (name in SKIPPED or f"{here}{name}/" in ignored))
        )
        for name in folders:
            rules[here + name] = ignored.enter(here + name, named=name in named) if gitignore else ignored
        for name in sorted(names):
            path = here + name
            shown = wanted.fullmatch(prefix + name) and (name in named or path not in ignored)
            if shown and os.path.isfile(path) and is_inside(root, path):
                yield path


def is_inside(root: str, path: str) -> bool:
    try:
        return not os.path.islink(path) or os.path.commonpath([root, os.path.realpath(path, strict=True)]) == root
    except OSError:  # a link that cannot be followed to its end may lead anywhere
        return False


def unreadable(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        print(f"[not searched: {error}]")


def matching_lines(path: str, regex: re.Pattern[str]) -> Iterator[str]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace", newline="\n") as file:
            number = 1
            while (piece := file.readline(MAX_LINE_CHARS)) and "\0" not in piece:
                line = piece.rstrip("\r\n")
                if match := regex.search(line):
                    if len(line) > MAX_SHOWN_CHARS:
                        left = max(0, match.start() - MAX_SHOWN_CHARS // 3)
                        line = f"{line[left : left + MAX_SHOWN_CHARS]} [part of a long line, from column {left + 1}]"
                    yield f"{number}:{line}"
                number += piece.endswith("\n")
    except OSError as error:
        unreadable(error)


def main() -> None:
    job = json.loads(sys.stdin.readline())
    signal.alarm(int(job["seconds"]) + 5)  # in case the host is killed
    root = job["root"]
    if gitignore := "pathspec_folder" in job:
        sys.path.append(job["pathspec_folder"])
    secret_files = runpy.run_path(os.path.join(os.path.dirname(__file__), "_secret_files.py"))
    is_secret, skipped = secret_files["holds_secrets" if "regex" in job else "has_secret_name"], 0

    def public_files() -> Iterator[str]:
        nonlocal skipped
        for path in files(root, job["start"], job["glob"], gitignore):
            if is_secret(path):
                skipped += 1
            else:
                yield path

    paths = public_files()
    if "regex" in job:
        regex = re.compile(job["regex"], re.IGNORECASE if job["ignore_case"] else 0)
        results = (f"{os.path.relpath(path, root)}:{line}" for path in paths for line in matching_lines(path, regex))
    else:
        results = (os.path.relpath(path, root) for path in paths)
    for count, result in enumerate(results):
        if count == MAX_RESULTS:
            print(f"[only the first {MAX_RESULTS} are shown: narrow the search]")
            break
        print(result)
    if skipped:
        print(f"[files left out because they may hold secrets: {skipped}; `read` asks before it opens one]")


if __name__ == "__main__":
    sys.stdout = open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
    try:
        main()
    except (re.error, OverflowError) as error:
        sys.exit(f"invalid pattern: {error}")
