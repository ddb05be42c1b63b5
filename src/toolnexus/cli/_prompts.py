"""A file of prompts: lines of text, JSON Lines or CSV."""

import array
import contextlib
import csv
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from .. import ConfigError
from ._text import nearest, plain_key

MAX_CHARS = 4 * 2**20  # in one line, or one cell
HEADER_WITHIN = 50  # lines
FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}

# {name}, or {{name}} for those very characters. Other braces, as in a sample of JSON, are plain text.
_FIELD = re.compile(r"\{(\{[^{}\"':\n]+\})\}|\{([^{}\"':\n]+)\}")

Row = tuple[int, Mapping[str, str]]  # a line number, and the wanted fields


class Prompts:
    """Checked prompts, kept on disk. It can be iterated again, but not twice at once."""

    def __init__(self, spool: IO[str], prompts: Iterable[str]) -> None:
        self._spool = spool
        self._hashes = array.array("q")
        for prompt in prompts:
            spool.write(f"{json.dumps(prompt)}\n")
            self._hashes.append(hash(prompt))

    def __len__(self) -> int:
        return len(self._hashes)

    def __iter__(self) -> Iterator[str]:
        self._spool.seek(0)
        return map(json.loads, self._spool)

    def has(self, index: object, prompt: object) -> bool:
        """Whether this prompt is at this place."""
        if not (isinstance(index, int) and isinstance(prompt, str)):
            return False
        return 0 <= index < len(self) and self._hashes[index] == hash(prompt)


@contextlib.contextmanager
def open_prompts(
    path: str, *, column: str | None = None, template: str | None = None, format: str | None = None
) -> Iterator[Prompts]:
    """Read the whole file, or stdin for `-`, so that a bad line raises `ConfigError` before anything is spent."""
    if column is not None and template is not None:
        raise ConfigError("--column and --template exclude each other: give one")
    wanted = ["prompt" if column is None else column]
    if template is not None and not (wanted := [match[2] for match in _FIELD.finditer(template) if match[2]]):
        raise ConfigError("--template names no field, so all prompts would be the same: write one as {name}")
    read = {"text": _text_rows, "jsonl": _json_rows, "csv": _csv_rows}[
        format or FORMATS.get(Path(path).suffix.lower(), "text")
    ]
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        try:
            source = sys.stdin.fileno() if path == "-" else path
            with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-") as file:
                prompts = Prompts(spool, (_fill(template, row) for row in read(_lines(file), wanted)))
            if not prompts:
                raise ConfigError("it has no prompts")
        except (ConfigError, OSError) as error:
            raise ConfigError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
        yield prompts


def _fill(template: str | None, row: Row) -> str:
    number, fields = row
    if not any(fields.values()):
        raise ConfigError(f"line {number} has nothing under {' or '.join(map(repr, fields))}: fill it in or remove it")
    if template is None:
        return next(iter(fields.values()))
    return _FIELD.sub(lambda match: match[1] or fields[match[2]], template)


def _lines(file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARS + 1), ""), 1):
        if bad := re.search("[\0\udc80-\udcff]", line):
            fault = "has a NUL byte, so it is damaged or not UTF-8" if bad[0] == "\0" else "is not UTF-8"
            raise ConfigError(f"line {number} {fault}: save the file as UTF-8 text, or a sheet as CSV UTF-8")
        if len(line) > MAX_CHARS:
            raise ConfigError(f"line {number} has over {MAX_CHARS:,} characters")
        yield line.removeprefix("\ufeff")  # where files were joined


def _text_rows(lines: Iterator[str], wanted: list[str]) -> Iterator[Row]:
    for name in wanted:
        if plain_key(name) != "prompt":
            raise ConfigError(
                f"it is read as lines of text, whose only field is {{prompt}}, not {name!r}. "
                "If it has columns, pass --format csv or --format jsonl"
            )
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            yield number, dict.fromkeys(wanted, line)


def _json_rows(lines: Iterator[str], wanted: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ConfigError(f"line {number} is not JSON ({reason}): each line must be one whole object") from None
        record = {"prompt": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise ConfigError(f"line {number} is neither an object nor a string: put one of those on each line")
        keys = list(record)
        yield number, {name: _json_text(record[keys[_place(name, keys, number)]]) for name in wanted}


def _json_text(value: Any) -> str:
    if isinstance(value, str):
        return value if value.strip() else ""
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _place(name: str, names: list[str], number: int) -> int:
    places = [place for place, each in enumerate(names) if each == name]
    places = places or [place for place, each in enumerate(names) if plain_key(each) == plain_key(name)]
    if not places:
        hint = nearest(name, [each for each in names if each])
        raise ConfigError(f"line {number} has no field {name!r} (--column or --template names the fields): {hint}")
    if len(places) > 1:
        raise ConfigError(f"line {number} has the field {name!r} twice: rename one")
    return places[0]


def _csv_rows(lines: Iterator[str], wanted: list[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CHARS)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    skipped, delimiter, header = _find_header(head, wanted)
    places = {name: _place(name, header, skipped) for name in wanted}
    if len(header) == 1:  # nothing is separated, so a comma is text, in quotes or not
        delimiter = "\x1f"
    reader = csv.reader(itertools.chain(head[skipped:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise ConfigError(
                    f"line {number} has more cells than the header: put text with {delimiter!r} in quotes"
                )
            cells += [""] * (len(header) - len(cells))
            # Joined files repeat their header, and a table copied from a chat ends with its fence.
            if "".join(cells) not in ("", "```") and cells[: len(header)] != header:
                yield number, {name: cells[place] for name, place in places.items()}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"the row at line {number} is not CSV ({error}): check its quotes") from None


def _find_header(head: list[str], wanted: list[str]) -> tuple[int, str, list[str]]:
    """The line number, the separator and the cells of the row that names most of the wanted fields.

    Rows above it are a title. Where no row names any, the widest serves, so that the error can list its names.
    """
    keys = set(map(plain_key, wanted))
    best, found = (0, 0), (1, ",", [""])
    for number, line in enumerate(head, 1):
        for delimiter in ",;\t|":
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            named, filled = len(keys.intersection(map(plain_key, cells))), sum(map(bool, cells))
            if (rank := (named, min(filled, 2))) > best:
                best, found = rank, (number, delimiter, cells)
    if not any(found[2]):
        raise ConfigError("it has no prompts")
    return found
