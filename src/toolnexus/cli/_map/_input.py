"""The input of a map: read whole and checked before anything is spent, and kept on disk so that memory stays flat."""

import contextlib
import hashlib
import io
import pickle
import re
import shutil
import sqlite3
import sys
import tempfile
import unicodedata
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import IO

import attrs

from ... import ConfigError
from .._text import plain_key
from ._csv import read_csv
from ._lines import NAME_THE_ENCODING, read_json, read_text
from ._rows import Layout, Row, as_text, find_column, unsaved_headings
from ._skipping import is_empty, with_doubts

FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".xlsx": "xlsx"}
OTHER_SPREADSHEETS = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers")

SAVE_FORMULAS = "open the workbook in a spreadsheet program, and save it"

# {name}, or {{name}} for those very characters. Other braces, as in a sample of JSON, are plain text.
_FIELD = re.compile(r"\{(\{[^{}\"':\n]+\})\}|\{([^{}\"':\n]+)\}")

# `digest` is the prompt's, and `line` is the row's result as JSON.
_SCHEMA = """
CREATE TABLE entries (position INTEGER UNIQUE, key BLOB UNIQUE, digest BLOB, entry BLOB, line TEXT);
CREATE INDEX unanswered ON entries (digest) WHERE line IS NULL;
"""


@attrs.frozen(kw_only=True)
class Reading:
    """The flags that say how rows become prompts."""

    column: str | None = None
    template: str | None = None
    key: str | None = None
    format: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    skip: bool = True

    def fields(self) -> list[str]:
        """Those that a prompt is made from."""
        if self.template is None:
            return ["prompt" if self.column is None else self.column]
        if self.column is not None:
            raise ConfigError("--column and --template exclude each other: give one")
        if not (names := [match[2] for match in _FIELD.finditer(self.template) if match[2]]):
            raise ConfigError("--template names no field, so all prompts would be the same: write one as {name}")
        return list(dict.fromkeys(names))


@attrs.define
class Entry:
    """A row, and what the job makes of it. A row of data has an `index`, and a `prompt` or else `skipped`."""

    row: Row
    index: int | None = None
    key: str | None = None
    prompt: str | None = None
    skipped: str | None = None  # the reason
    position: int | None = None  # among the rows that have a prompt, as the map counts them
    id: int = 0  # its place among all entries, from 1


class Input:
    """The entries in a temporary database, each with room for its result."""

    def __init__(self, db: sqlite3.Connection, suffix: str, workbook: IO[bytes]) -> None:
        self._db, self.suffix, self.layout = db, suffix, Layout()
        self.workbook = workbook  # a copy of the file, if it is one
        self.rows = self.prompts = 0  # the rows of data, and those of them that are not skipped
        self.entries = 0
        db.executescript(_SCHEMA)

    def add(self, entry: Entry) -> None:
        entry.id = self.entries = self.entries + 1
        entry.position, digest = (None, None) if entry.prompt is None else (self.prompts, _digest(entry.prompt))
        key = None if entry.key is None else _digest(entry.key)
        try:
            self._db.execute(
                "INSERT INTO entries VALUES (?, ?, ?, ?, NULL)", (entry.position, key, digest, _dump(entry))
            )
        except sqlite3.IntegrityError:
            first, _ = next(self._select("WHERE key = ?", key))
            where = f"{self.layout.unit}s {first.row.number} and {entry.row.number}"
            raise ConfigError(
                f"{where} have the same key, {entry.key!r}: --key needs a column of unique values"
            ) from None
        self.rows += entry.index is not None
        self.prompts += entry.prompt is not None

    def all(self) -> Iterator[tuple[Entry, str | None]]:
        """Every entry in the file's order, with its result."""
        return self._select("ORDER BY rowid")

    def settled(self) -> Iterator[tuple[Entry, str | None]]:
        """`all`, less the entries that still wait for a result."""
        return self._select("WHERE line IS NOT NULL OR position IS NULL ORDER BY rowid")

    def at(self, position: int) -> tuple[Entry, str | None]:
        return next(self._select("WHERE position = ?", position))

    def unanswered(self, prompt: str, key: str | None) -> Entry | None:
        """The row that an earlier result is for. Keys tell rows with one prompt apart, where both have a key."""
        digest = _digest(prompt)
        if key is not None:
            for entry, line in self._select("WHERE key = ?", _digest(key)):
                return entry if entry.prompt == prompt and line is None else None
        for entry, _ in self._select("INDEXED BY unanswered WHERE digest = ? AND line IS NULL LIMIT 1", digest):
            return entry if key is None or entry.key is None else None
        return None

    def set_line(self, entry: Entry, line: str) -> None:
        self._db.execute("UPDATE entries SET line = ? WHERE rowid = ?", (line, entry.id))

    def clear_lines(self) -> None:
        self._db.execute("UPDATE entries SET line = NULL")

    def _select(self, which: str, *values: object) -> Iterator[tuple[Entry, str | None]]:
        for entry, line in self._db.execute(f"SELECT entry, line FROM entries {which}", values):
            yield pickle.loads(entry), line


def _dump(entry: Entry) -> bytes:
    try:
        return pickle.dumps(entry)
    except RecursionError:
        raise ConfigError(f"the record at line {entry.row.number} is nested too deeply") from None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]


@contextlib.contextmanager
def open_input(path: str, reading: Reading) -> Iterator[Input]:
    """Read the file, or stdin for `-`. Raises `ConfigError` for whatever is wrong with it."""
    fields = reading.fields()
    # With no name, SQLite keeps a database in a file that is private, and gone when it is closed.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as db, tempfile.TemporaryFile() as workbook:
        found = Input(db, Path(path).suffix.lower(), workbook)
        try:
            with (
                open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file,
                contextlib.closing(_read(file, found, reading)) as rows,
            ):
                for entry in _entries(rows, found.layout, reading, fields):
                    found.add(entry)
            if not found.prompts:
                skipped = (f": {found.layout.unit} {e.row.number}: {e.skipped}" for e, _ in found.all() if e.skipped)
                raise ConfigError(f"it has no prompts{next(skipped, '')}")
        except (ConfigError, OSError) as error:
            raise ConfigError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
        yield found


def _read(file: IO[bytes], found: Input, reading: Reading) -> Generator[Row, None, None]:
    suffix = found.suffix
    wanted, format = [*reading.fields(), *filter(None, [reading.key])], reading.format or FORMATS.get(suffix)
    if format is None and suffix in OTHER_SPREADSHEETS:
        raise ConfigError(f"{suffix} files are not read: save it as .xlsx or as CSV UTF-8")
    if format == "xlsx":
        from ._xlsx import read_xlsx

        if reading.encoding is not None:
            raise ConfigError("a workbook knows its own encoding: leave out --encoding")
        shutil.copyfileobj(file, found.workbook)  # the results go into the workbook as it is now
        yield from read_xlsx(found.workbook, found.layout, wanted, reading.sheet)
        return
    if reading.sheet is not None:
        raise ConfigError("it is no .xlsx workbook, so it has no --sheet")
    read = {"csv": read_csv, "jsonl": read_json}.get(format or "", read_text)
    encoding = reading.encoding or "UTF-8"
    found.layout.has_bom = plain_key(encoding) != "utf8"  # the results are UTF-8, which Excel reads only after one
    try:
        text = io.TextIOWrapper(file, encoding, "surrogateescape", newline="" if format == "csv" else None)
    except LookupError:
        raise ConfigError(f"--encoding {encoding} is unknown: write a name such as cp1252 or utf-16") from None
    try:
        with text:
            yield from read(text, found.layout, wanted)
    except UnicodeError:
        raise ConfigError(f"it is not {encoding}: {NAME_THE_ENCODING}") from None


def _entries(rows: Iterable[Row], layout: Layout, reading: Reading, wanted: list[str]) -> Iterator[Entry]:
    index, needed = 0, [*wanted, *filter(None, [reading.key])]
    for row, doubt in with_doubts(rows):
        if row.fields is None:
            yield Entry(row)
            continue
        entry, where = Entry(row, index), f"{layout.unit} {row.number}"
        texts = {name: _field(row, name, layout, where) for name in wanted}
        empty = [name for name, text in texts.items() if is_empty(text)]
        unsaved = [name for name in unsaved_headings(row, layout) if plain_key(name) in map(plain_key, needed)]
        if row.is_hidden and reading.skip:
            entry.skipped = "it is hidden, as by a filter"
        elif unsaved:
            entry.skipped = f"its formula under {unsaved[0]!r} has no saved result: {SAVE_FORMULAS}"
        elif doubt and reading.skip and layout.header and len(layout.columns) > 1:
            entry.skipped = doubt
        elif empty and (reading.skip or not any(texts.values())):
            entry.skipped = f"it has nothing under {' and '.join(map(repr, empty))}"
        else:
            entry.prompt = _fill(reading.template, texts)
        if reading.key is not None and (entry.prompt or not (doubt or unsaved or row.is_hidden)):
            entry.key = unicodedata.normalize("NFC", _field(row, reading.key, layout, where).strip())
            entry.key = re.sub(
                r"^(\d+)\.0$", r"\1", entry.key
            )  # pandas writes whole numbers so, once a column has a gap
            if is_empty(entry.key):
                raise ConfigError(f"{where} has no key under {reading.key!r}: fill it in, or name another --key")
        index += 1
        yield entry


def _field(row: Row, name: str, layout: Layout, where: str) -> str:
    assert row.fields is not None
    value = row.fields[name if name in row.fields else find_column(name, list(row.fields), where)]
    if layout.header:
        return re.sub(r"\r\n?", "\n", as_text(value).strip())
    return text if (text := as_text(value)).strip() else ""


def _fill(template: str | None, texts: dict[str, str]) -> str:
    if template is None:
        return next(iter(texts.values()))
    return _FIELD.sub(lambda match: match[1] or texts[match[2]], template)
