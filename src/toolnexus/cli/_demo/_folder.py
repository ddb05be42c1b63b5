"""The demo's tools: the text files of one folder, to list, search and read."""

import collections
import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import trio
from pathspec import GitIgnoreSpec

from ... import ToolResult
from ._words import Query

MAX_FILE_BYTES = 2**20
MAX_BYTES = 24 * 2**20
MAX_ENTRIES = 20_000
MAX_HITS = 5
MAX_LINE_CHARS = 400
PASSAGE_LINES = 6

_VENDORED = {"node_modules", "vendor", "third_party", "site-packages", "__pycache__", "build", "dist", "target"}
_GENERATED = (".lock", "-lock.json", ".min.js", ".min.css", ".map", ".svg", ".pem", ".key")
_SECRET_NAME = re.compile(r"(?i)(secrets?|credentials)\.(json|ya?ml|toml|ini)|.*\.(env|tfvars|tfstate)")
_PROSE = ("", ".md", ".markdown", ".rst", ".txt", ".adoc", ".org")
_ITEM = re.compile(r"\s*([-*+|] |\d+[.)] )")
_HEADING = re.compile(r"#+ ")

_IgnoreFile = tuple[Path, GitIgnoreSpec]  # with the folder that its patterns start from
Paths = Annotated[list[str] | None, "Files and folders to look in, as list_files names them. Default: all."]


class _Passage(NamedTuple):
    """`heading` is the one above it, and `worth` what its place in the file adds to its score or takes."""

    first: int
    last: int
    text: str
    heading: str
    worth: float


class Folder:
    """Making one reads the files, the shallowest first. `whole` is false if a limit kept some out.

    Hidden, ignored, secret, vendored, generated, binary and huge files, and links, are left out, so no tool can show
    them to a model.
    """

    def __init__(self, root: Path) -> None:
        self.files: dict[str, str] = {}
        entries, room = _walk(root), MAX_BYTES
        for path in itertools.islice(entries, MAX_ENTRIES):
            with contextlib.suppress(OSError):
                if path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
                    text = path.read_text(encoding="utf-8-sig", errors="replace")
                    is_text = text.strip() and "\0" not in text and text.count("\ufffd") * 20 < len(text)
                    if is_text and "PRIVATE KEY-----" not in text:
                        self.files[os.fsencode(path.relative_to(root)).decode(errors="replace")] = text
                        room -= len(text)
            if room <= 0:
                break
        self.whole = next(entries, None) is None
        self._lowered = {name: text.casefold() for name, text in self.files.items()}

    def list_files(self, path: Annotated[str, "A folder to list. Default: the top."] = "") -> str:
        """List what a folder holds. A name that ends in / is a folder."""
        prefix = _prefix(path)
        inside = (name.removeprefix(prefix) for name in self.files if name.startswith(prefix))
        entries = collections.Counter(prefix + "".join(name.partition("/")[:2]) for name in inside)
        return "\n".join(name + f"\t{number} files" * name.endswith("/") for name, number in entries.items())

    def search(self, query: Annotated[str, "A question, or some words."], paths: Paths = None) -> str:
        """Find the passages that fit best, as `score file:first-last text`. An empty query gives how files begin."""
        wanted = Query(query)
        weights = {word: self._weight(word) for word in wanted.words}
        hits = []
        for name in self._under(paths):
            trio.from_thread.check_cancelled()
            if not wanted.words:
                if opening := _opening(name, self.files[name]):
                    hits.append((_tells_of_folder(name), name, opening.first, opening.last, opening.text))
            elif any(word in self._lowered[name] for word in wanted.words):
                for first, last, text, heading, worth in _passages(name, self.files[name]):
                    if score := wanted.score(text, f"{name} {heading}", weights):
                        hits.append((score * worth * _worth(name), name, first, last, text))
        hits.sort(key=lambda hit: -hit[0])
        lines = [
            f"{score:.2f} {name}:{first}-{last} {' '.join(text.split())[:120]}"
            for score, name, first, last, text in hits[:MAX_HITS]
        ] or ["No passage fits."]
        if absent := [wanted.words[word] for word, weight in weights.items() if not weight]:
            lines.append(f"No file mentions: {', '.join(absent)}")
        return "\n".join(lines)

    def read(self, path: str, first: int = 1, last: Annotated[int, "At most 200 lines are given."] = 200) -> ToolResult:
        """Read lines of a file, each after its number."""
        if (text := self.files.get(path.removeprefix("./"))) is None:
            return ToolResult(f"there is no text file {path!r}: list_files and search give the names", True)
        first = max(first, 1)
        lines = enumerate(text.split("\n")[first - 1 : max(0, min(last, first + 199))], first)
        cut = (f"{number}: {line[:MAX_LINE_CHARS]}{'…' * (len(line) > MAX_LINE_CHARS)}" for number, line in lines)
        return ToolResult("\n".join(cut))

    def mentions(self, phrase: str) -> bool:
        return any(phrase in text for name, text in self._lowered.items() if _is_prose(name))

    def _under(self, paths: list[str] | None) -> list[str]:
        prefixes = tuple(map(_prefix, paths or [""]))
        return [name for name in self.files if f"{name}/".startswith(prefixes)]

    def _weight(self, word: str) -> float:
        """Rare words tell more. The whole folder is counted, so that different readers' scores compare."""
        having = sum(word in text or word in name.casefold() for name, text in self._lowered.items())
        return math.log(2 + len(self.files) / having) if having else 0


def _walk(root: Path) -> Iterator[Path]:
    folders = collections.deque[tuple[Path, list[_IgnoreFile]]]([(root, [])])
    while folders:
        folder, ignore_files = folders.popleft()
        with contextlib.suppress(OSError):
            ignore_files = [*_ignore_file_in(folder), *ignore_files]
            for path in sorted(folder.iterdir()):
                if path.name.startswith(".") or path.name.endswith(_GENERATED) or path.is_symlink():
                    continue
                if _SECRET_NAME.fullmatch(path.name) or _is_ignored(path, ignore_files):
                    continue
                yield path
                if os.path.isdir(path) and path.name not in _VENDORED and not os.path.exists(path / "pyvenv.cfg"):
                    folders.append((path, ignore_files))


def _ignore_file_in(folder: Path) -> Iterator[_IgnoreFile]:
    if (file := folder / ".gitignore").is_file():
        patterns: list[Any] = []
        for line in file.read_text("utf-8-sig", "replace").split("\n"):
            with contextlib.suppress(ValueError, re.error):  # git, too, passes over a line that is no pattern
                patterns += GitIgnoreSpec.from_lines([line]).patterns
        yield folder, GitIgnoreSpec(patterns)


def _is_ignored(path: Path, ignore_files: list[_IgnoreFile]) -> bool:
    """The innermost file that has a matching pattern decides."""
    ending = "/" * os.path.isdir(path)
    verdicts = (spec.check_file(f"{path.relative_to(folder)}{ending}").include for folder, spec in ignore_files)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _prefix(path: str) -> str:
    return f"{PurePosixPath(path)}/".removeprefix("./")


def _is_prose(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _PROSE


def _worth(name: str) -> float:
    """A manual answers a question better than code does, and code better than its tests."""
    return (1 if _is_prose(name) else 0.35) * (0.6 if re.search(r"(^|/)tests?[/_]", name) else 1)


def _tells_of_folder(name: str) -> float:
    """How likely a file is to say what the folder is."""
    telling = PurePosixPath(name).stem.lower() in ("readme", "index", "about", "overview")
    return _worth(name) * (1.5 if telling else 1) * (1 + 1 / (1 + name.count("/")))


def _opening(name: str, text: str) -> _Passage | None:
    """The first passage that is a sentence, else the first."""
    early = list(itertools.islice(_passages(name, text), 10))
    sentences = (each for each in early if re.match(r"[^<\[!]*?(\w+\W+){5}", each.text[:200]))
    return next(itertools.chain(sentences, early), None)


def _passages(name: str, text: str) -> Iterator[_Passage]:
    """Paragraphs, list items and table rows. The one that opens a section is worth more, and a sample of code less."""
    prose, rows = _is_prose(name), name.lower().endswith((".csv", ".tsv", ".jsonl", ".log"))
    block: list[str] = []
    heading, fenced, opens = "", False, False
    for number, line in enumerate([*text.split("\n"), ""], 1):
        fence = prose and line.lstrip().startswith("```")
        is_heading = prose and not fenced and bool(_HEADING.match(line))
        apart = is_heading or fence or not line.strip()
        if block and (apart or rows or len(block) == PASSAGE_LINES or _ITEM.match(line)):
            worth = 0.5 if fenced else 1.15 if opens else 1
            yield _Passage(number - len(block), number - 1, "\n".join(block), heading, worth)
            block, opens = [], False
        fenced ^= fence
        if is_heading:
            heading, opens = line, True
        elif not apart:
            block.append(line[: MAX_LINE_CHARS * 10])
