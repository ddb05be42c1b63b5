"""An `--out` that is a table: the input's rows, each with its result beside it."""

import hashlib
import itertools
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
from ._input import OTHER_SPREADSHEETS, Entry, Input
from ._rows import Row

SUFFIXES = (".csv", ".tsv", ".xlsx")
_OUR_COLUMNS = ("status", "error", "tokens", "cost_usd")

LineOf = Callable[[Entry, str | None], str | None]  # a row's result from a model, as JSON


def table_for(
    out: str,
    source: Input,
    schema: Mapping[str, Any] | None,
    models: Sequence[str | None],
    *,
    voted: bool,
    expected: Mapping[str, str],
) -> "Table | None":
    """`None` if `out` is to have JSON Lines. `schema` is that of the agent's output, if it has one."""
    suffix, fields = Path(out).suffix.lower(), fields_of(schema)
    if suffix in OTHER_SPREADSHEETS:
        raise ConfigError(f"{suffix} files are not written: let --out end in .xlsx, .csv, .tsv or .jsonl")
    if suffix not in SUFFIXES:
        return None
    # A column of right answers is often named after its field. Any other clash is more likely a mistake.
    others = {plain_key(name): name for name in source.layout.columns if name not in expected.values()}
    for field in fields if len(models) == 1 else ():
        if column := others.get(plain_key(field)):
            raise ConfigError(f"the output field {field!r} clashes with the input's column {column!r}: rename one")
    return Table(Path(out), source, fields, models, voted)


def fields_of(schema: Mapping[str, Any] | None) -> list[str]:
    return list((schema or {}).get("properties") or ())


def answer_of(result: Mapping[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    """The value of each field. With no fields, the answer is under `text`."""
    output = result.get("output")
    if not fields:
        return {"text": result["text"] if result["status"] in ("done", "stale") else None}
    if fields == ["value"] and not (isinstance(output, dict) and "value" in output):
        return {"value": output}  # an output type that is no object has this one field
    return {field: output.get(field) if isinstance(output, dict) else None for field in fields}


class Table:
    """Making one checks that it can be written, and raises `ConfigError` if not."""

    def __init__(self, path: Path, source: Input, fields: list[str], models: Sequence[str | None], voted: bool) -> None:
        self._suffix, self._source = path.suffix.lower(), source
        self._fields, self._models, self._voted = fields, models, voted
        self.path = path.resolve()  # a link stays a link
        names = list(fields or ["text"])
        if voted:
            names += [f"{field}_agreement" for field in fields] or ["agreement"]
        taken = set(map(plain_key, source.layout.columns))
        self.columns: list[str] = []
        for model, name in itertools.product(models, [*names, *_OUR_COLUMNS]):
            column = f"{name} ({model})" if model else name
            while plain_key(column) in taken:  # many a sheet has a status or a text of its own
                column = f"result_{column}"
            taken.add(plain_key(column))
            self.columns.append(column)
        if self.path.exists() and not self.path.is_file():
            raise ConfigError(f"--out {path} is not a file")
        if self._suffix == ".xlsx":
            from ._xlsx_writing import check_fits

            check_fits(source.entries + 1, source.layout.width + len(self.columns))

    def digest(self) -> str | None:
        """Of the file as it is, or `None` if there is nothing in it to lose."""
        return _digest(self.path) if self.path.exists() and self.path.stat().st_size else None

    def write(self, line_of: LineOf, announce: Callable[[str], None]) -> None:
        """Replace the file in one step, so that it is always whole. `announce` gets the new digest just before."""
        draft = self.path.with_name(f".{self.path.name}.tmp")
        try:
            draft.touch()
            if self.path.exists():
                shutil.copymode(self.path, draft)
            self._write_to(str(draft), self._rows(line_of))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            announce(_digest(draft))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _write_to(self, path: str, rows: Iterator[tuple[Row, Sequence[Any]]]) -> None:
        layout = self._source.layout
        if self._suffix == ".tsv":
            write_csv(path, rows, layout, "\t")
        elif self._suffix == ".csv":
            is_tsv = self._source.suffix != ".csv" and layout.separator == "\t"
            write_csv(path, rows, layout, "," if is_tsv else layout.separator or ",")
        else:
            from ._xlsx_writing import extend_xlsx, write_xlsx

            if layout.sheet:
                extend_xlsx(path, rows, layout, self._source.workbook)
            else:
                write_xlsx(path, rows, layout)

    def _rows(self, line_of: LineOf) -> Iterator[tuple[Row, Sequence[Any]]]:
        """Each row of the input, with the cells to add to it."""
        layout = self._source.layout
        if layout.header is None:
            yield Row(0, layout.columns), self.columns
        for entry in self._source.all():
            row = entry.row
            if row.fields is None:
                yield row, self.columns if row.number == layout.header else ()
                continue
            if layout.header is None:
                row.cells = [row.fields.get(name) for name in layout.columns]
            yield row, [cell for model in self._models for cell in self._cells(line_of(entry, model))]

    def _cells(self, line: str | None) -> list[Any]:
        if line is None:
            return [None] * (len(self.columns) // len(self._models))
        result = json.loads(line)
        answer = answer_of(result, self._fields)
        cells = list(answer.values())
        if self._voted:
            shares = result.get("agreement")  # a field that is missing there was left out by every sample
            cells += [shares.get(field, 1.0) if isinstance(shares, dict) else shares for field in answer]
        spent, cost = result["total_tokens"] + result["estimated_tokens"], result.get("cost_usd")
        return [*cells, result["status"], problem_of(result), spent, None if cost is None else Decimal(str(cost))]


def problem_of(result: Mapping[str, Any]) -> str | None:
    """Why a row has no answer."""
    if result["status"] == "pending":
        return "; ".join(f"{each['tool']} waits for the answer to request {each['id']}" for each in result["requests"])
    if result["limit"]:
        return f"stopped at the limit {result['limit']}: {result['text']}".removesuffix(": ")
    return None if result["status"] in ("done", "stale") else result["text"]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
