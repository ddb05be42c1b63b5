"""An `--out` that is a table: the input's rows, each with its result beside it."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from ... import ConfigError
from .._text import plain_key
from ._csv import write_csv
from ._input import OTHER_SPREADSHEETS, Input
from ._rows import Row

SUFFIXES = (".csv", ".tsv", ".xlsx")
_OUR_COLUMNS = ("status", "error", "tokens", "cost_usd")


def table_for(out: str, source: Input, schema: Mapping[str, Any] | None) -> "Table | None":
    """`None` if `out` is to have JSON Lines. `schema` is that of the agent's output, if it has one."""
    suffix = Path(out).suffix.lower()
    if suffix in OTHER_SPREADSHEETS:
        raise ConfigError(f"{suffix} files are not written: let --out end in .xlsx, .csv, .tsv or .jsonl")
    return Table(Path(out), source, schema) if suffix in SUFFIXES else None


class Table:
    """Making one checks that it can be written, and raises `ConfigError` if not."""

    def __init__(self, path: Path, source: Input, schema: Mapping[str, Any] | None) -> None:
        self._suffix, self._source = path.suffix.lower(), source
        self.path = path.resolve()  # a link stays a link
        self._fields: list[str] = list((schema or {}).get("properties") or ())
        taken = {plain_key(name): name for name in source.layout.columns}
        for field in self._fields:
            if plain_key(field) in taken:
                column = taken[plain_key(field)]
                raise ConfigError(f"the output field {field!r} clashes with the input's column {column!r}: rename one")
        taken |= {plain_key(field): field for field in self._fields}
        self.columns = list(self._fields)
        for name in _OUR_COLUMNS if self._fields else ("text", *_OUR_COLUMNS):
            while plain_key(name) in taken:  # many a sheet has a status or a text of its own
                name = f"result_{name}"
            self.columns.append(name)
        if self.path.exists() and not self.path.is_file():
            raise ConfigError(f"--out {path} is not a file")
        if self._suffix == ".xlsx":
            from ._xlsx_writing import check_fits

            check_fits(source.entries + 1, source.layout.width + len(self.columns))

    def digest(self) -> str | None:
        """Of the file as it is, or `None` if there is nothing in it to lose."""
        return _digest(self.path) if self.path.exists() and self.path.stat().st_size else None

    def write(self, announce: Callable[[str], None]) -> None:
        """Replace the file in one step, so that it is always whole. `announce` gets the new digest just before."""
        draft = self.path.with_name(f".{self.path.name}.tmp")
        try:
            draft.touch()
            if self.path.exists():
                shutil.copymode(self.path, draft)
            self._write_to(str(draft))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            announce(_digest(draft))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _write_to(self, path: str) -> None:
        layout = self._source.layout
        if self._suffix == ".tsv":
            write_csv(path, self._rows(), layout, "\t")
        elif self._suffix == ".csv":
            is_tsv = self._source.suffix == ".tsv" and layout.separator == "\t"
            write_csv(path, self._rows(), layout, "," if is_tsv else layout.separator or ",")
        else:
            from ._xlsx_writing import extend_xlsx, write_xlsx

            if layout.sheet:
                extend_xlsx(path, self._rows(), layout, self._source.workbook)
            else:
                write_xlsx(path, self._rows(), layout)

    def _rows(self) -> Iterator[tuple[Row, Sequence[Any]]]:
        """Each row of the input, with the cells to add to it."""
        layout = self._source.layout
        if layout.header is None:
            yield Row(0, layout.columns), self.columns
        for entry, line in self._source.all():
            row = entry.row
            if row.fields is None:
                yield row, self.columns if row.number == layout.header else ()
                continue
            if layout.header is None:
                row.cells = [row.fields.get(name) for name in layout.columns]
            yield row, self._cells(json.loads(line)) if line else [None] * len(self.columns)

    def _cells(self, result: dict[str, Any]) -> list[Any]:
        status, output = result["status"], result.get("output")
        if not self._fields:
            answer = [result["text"] if status == "done" else None]
        elif self._fields == ["value"] and not (isinstance(output, dict) and "value" in output):
            answer = [output]  # an output type that is no object has this one field
        else:
            answer = [output.get(field) if isinstance(output, dict) else None for field in self._fields]
        spent, cost = result["total_tokens"] + result["estimated_tokens"], result.get("cost_usd")
        return [*answer, status, problem_of(result), spent, None if cost is None else Decimal(str(cost))]


def problem_of(result: Mapping[str, Any]) -> str | None:
    """Why a row has no answer."""
    if result["status"] == "pending":
        return "; ".join(f"{each['tool']} waits for the answer to request {each['id']}" for each in result["requests"])
    if result["limit"]:
        return f"stopped at the limit {result['limit']}: {result['text']}".removesuffix(": ")
    return None if result["status"] == "done" else result["text"]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
