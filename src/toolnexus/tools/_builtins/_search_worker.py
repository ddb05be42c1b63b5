"""The program behind `glob` and `grep`. It imports only the standard library, so that it starts quickly."""

import json
import os
import re
import signal
import sys
from collections.abc import Iterator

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


def files(root: str, start: str, glob: str) -> Iterator[str]:
    if os.path.isfile(start):
        yield start
    wanted, skipped = re.compile(translate(glob), re.DOTALL), SKIPPED.difference(re.split("[/{,}]", glob))
    for folder, folders, names in os.walk(start, onerror=unreadable):
        prefix = os.path.join(folder, "").removeprefix(os.path.join(start, ""))
        deeper = "**" in glob or prefix.count("/") < glob.count("/")
        folders[:] = sorted(set(folders) - skipped) if deeper else []
        for name in sorted(names):
            path = os.path.join(folder, name)
            if wanted.fullmatch(prefix + name) and os.path.isfile(path) and is_inside(root, path):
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
    paths = files(root, job["start"], job["glob"])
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


if __name__ == "__main__":
    sys.stdout = open(1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
    try:
        main()
    except (re.error, OverflowError) as error:
        sys.exit(f"invalid pattern: {error}")
