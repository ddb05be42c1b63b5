"""The input of a map: read whole and checked before anything is spent, and kept on disk so that memory stays flat."""

import contextlib
import hashlib
import io
import os
import pickle
import re
import shutil
import sqlite3
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import attrs

from ... import ConfigError
from .._text import plain_key
from ._csv import read_csv
from ._folder import read_folder
from ._lines import NAME_THE_ENCODING, read_json, read_text
from ._rows import Layout, Row, as_text, find_column, unsaved_headings
from ._skipping import is_empty, with_doubts
from ._template import fields_in, fill

FORMATS = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".xlsx": "xlsx"}
OTHER_SPREADSHEETS = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers")

SAVE_FORMULAS = "open the workbook in a spreadsheet program, and save it"

# `digest` is the prompt's. `lot` is a number that looks random, and is the same in every run.
_SCHEMA = """
CREATE TABLE entries (position INTEGER UNIQUE, idx INTEGER UNIQUE, key BLOB UNIQUE, digest BLOB, lot BLOB, entry BLOB);
CREATE INDEX by_prompt ON entries (digest);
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
    attach: Sequence[str] = ()  # templates, each of which gives a row the path of a file

    def fields(self) -> list[str]:
        """Those that a prompt and its attachments are made from."""
        names = [name for template in self.attach for name in fields_in(template)]
        if self.template is None:
            return list(dict.fromkeys([self.prompt_column(), *names]))
        if self.column is not None:
            raise ConfigError("--column and --template exclude each other: give one")
        if not (names := fields_in(self.template) + names):
            raise ConfigError("--template names no field, so all prompts would be the same: write one as {name}")
        return list(dict.fromkeys(names))

    def prompt_column(self) -> str:
        return "prompt" if self.column is None else self.column


@attrs.define
class Entry:
    """A row, and what the job makes of it. A row of data has an `index`, and a `prompt` or else `skipped`."""

    row: Row
    index: int | None = None
    key: str | None = None
    prompt: str | None = None
    attachments: Sequence[str] = ()  # paths
    skipped: str | None = None  # the reason
    position: int | None = None  # among the rows that have a prompt, as the map counts them
    id: int = 0  # its place among all entries, from 1


class Input:
    """The entries in a temporary database."""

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
        values = entry.position, entry.index, key, digest, key or _digest(str(entry.index)), _dump(entry)
        try:
            self._db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", values)
        except sqlite3.IntegrityError:
            first = next(self._select("WHERE key = ?", key))
            where = f"{self.layout.unit}s {first.row.number} and {entry.row.number}"
            raise ConfigError(
                f"{where} have the same key, {entry.key!r}: --key needs a column of unique values"
            ) from None
        self.rows += entry.index is not None
        self.prompts += entry.prompt is not None

    def all(self) -> Iterator[Entry]:
        """Every entry in the file's order."""
        return self._select("ORDER BY rowid")

    def at(self, position: int) -> Entry:
        return next(self._select("WHERE position = ?", position))

    def with_index(self, index: int) -> Entry | None:
        return next(self._select("WHERE idx = ?", index), None)

    def has_twin(self, entry: Entry) -> bool:
        """Whether another row has the same prompt, and no key tells them apart."""
        same = "SELECT 1 FROM entries WHERE digest = ? AND rowid != ?"
        return entry.key is None and bool(self._db.execute(same, (_digest(entry.prompt or ""), entry.id)).fetchone())

    def sample(self, size: int) -> list[int]:
        """The positions of rows picked at random. They are the same each time, and a larger sample has them too."""
        lots = "SELECT position FROM entries WHERE position IS NOT NULL ORDER BY lot LIMIT ?"
        return sorted(position for (position,) in self._db.execute(lots, (min(size, self.prompts),)))

    def named(self, name: str) -> list[Entry]:
        """The row with this key or, if rows have no keys, those with this prompt."""
        keys = _digest(name), _digest(plain_row_key(name))
        return list(self._select("WHERE key IN (?, ?) OR (digest = ? AND key IS NULL)", *keys, _digest(name.strip())))

    def _select(self, which: str, *values: object) -> Iterator[Entry]:
        for (entry,) in self._db.execute(f"SELECT entry FROM entries {which}", values):
            yield pickle.loads(entry)


def _dump(entry: Entry) -> bytes:
    try:
        return pickle.dumps(entry)
    except RecursionError:
        raise ConfigError(f"the record at line {entry.row.number} is nested too deeply") from None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]


@contextlib.contextmanager
def open_input(path: str, reading: Reading, is_ours: Callable[[str], bool] = lambda _: False) -> Iterator[Input]:
    """Read the file, the folder, or stdin for `-`. Raises `ConfigError` for whatever is wrong with it.

    `is_ours` tells the job's own files from the others in a folder.
    """
    fields = reading.fields()
    # With no name, SQLite keeps a database in a file that is private, and gone when it is closed.
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as db, tempfile.TemporaryFile() as workbook:
        found = Input(db, Path(path).suffix.lower(), workbook)
        try:
            with contextlib.closing(_read(path, found, reading, is_ours)) as rows:
                for entry in _entries(rows, found.layout, reading, fields):
                    found.add(entry)
            if not found.prompts:
                skipped = (f": {found.layout.unit} {e.row.number}: {e.skipped}" for e in found.all() if e.skipped)
                raise ConfigError(f"it has no prompts{next(skipped, '')}")
        except (ConfigError, OSError) as error:
            raise ConfigError(f"{path}: {error.strerror if isinstance(error, OSError) else error}") from None
        yield found


def _read(path: str, found: Input, reading: Reading, is_ours: Callable[[str], bool]) -> Generator[Row, None, None]:
    wanted = [*reading.fields(), *filter(None, [reading.key])]
    if path == "-" or not os.path.isdir(path):
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            yield from _read_file(file, found, reading, wanted)
    elif reading.format or reading.sheet or reading.encoding:
        raise ConfigError("it is a folder, so it has no --format, --sheet or --encoding")
    else:
        yield from read_folder(path, found.layout, wanted, is_ours)


def _read_file(file: IO[bytes], found: Input, reading: Reading, wanted: list[str]) -> Iterator[Row]:
    suffix = found.suffix
    format = reading.format or FORMATS.get(suffix)
    if format is None and suffix == ".txt" and any(plain_key(name) != "prompt" for name in wanted):
        format = "csv"  # Excel saves a table with tabs as .txt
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
        entry, where = Entry(row, index, row.key), f"{layout.unit} {row.number}"
        texts = {name: field_of(row, name, layout) for name in wanted}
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
            entry.prompt = texts[reading.prompt_column()] if reading.template is None else fill(reading.template, texts)
            entry.attachments = [fill(template, texts) for template in reading.attach]
        if reading.key is not None and (entry.prompt or not (doubt or unsaved or row.is_hidden)):
            entry.key = plain_row_key(field_of(row, reading.key, layout))
            if is_empty(entry.key):
                raise ConfigError(f"{where} has no key under {reading.key!r}: fill it in, or name another --key")
        index += 1
        yield entry


def plain_row_key(text: str) -> str:
    """pandas writes the whole number 7 as 7.0, once its column has a gap."""
    return re.sub(r"^(\d+)\.0$", r"\1", unicodedata.normalize("NFC", text.strip()))


def field_of(row: Row, name: str, layout: Layout) -> str:
    assert row.fields is not None
    if name not in row.fields:
        name = find_column(name, list(row.fields), f"{layout.unit} {row.number}")
    text = as_text(row.fields[name])
    if layout.header:
        return re.sub(r"\r\n?", "\n", text.strip())
    return text if text.strip() else ""
