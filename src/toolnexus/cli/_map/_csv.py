"""Reading and writing CSV and TSV."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, TextIO

from ... import ConfigError
from .._text import clean
from ._lines import checked_lines
from ._rows import HEADER_WITHIN, MAX_CHARS, Layout, Row, as_text, find_header, header_rank, under_header

_NO_SEPARATOR = "\x1f"  # with one column nothing is separated, so a comma is text, in quotes or not
_FORMULA = re.compile(r"\t|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")  # the last four are the first four in full width
_CALL = re.compile(r"\s*+(=.|[-+@].*([^\W\d]\d?\d?\(|\|))", re.DOTALL)  # a formula, and no phone number or handle
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n]')  # every separator, since a spreadsheet may split at another than ours


def read_csv(file: TextIO, layout: Layout, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_CHARS)
    lines = checked_lines(file, layout)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    layout.header, layout.separator = _find_header(head, wanted)
    layout.is_csv, separator = True, layout.separator or _NO_SEPARATOR
    titles = (
        Row(number, next(csv.reader([line], delimiter=separator), []), raw=line.rstrip("\r\n"))
        for number, line in enumerate(head[: layout.header - 1], 1)
    )
    rows = _rows(itertools.chain(head[layout.header - 1 :], lines), separator, layout.header)
    return under_header(itertools.chain(titles, rows), layout, wanted)


def _find_header(head: list[str], wanted: Collection[str]) -> tuple[int, str | None]:
    """The number of the header's first line, and its separator if it has several cells."""
    splits = [_best_split(head[start:], wanted) for start in range(len(head))]
    if not any(cell.strip() for cells, _ in splits for cell in cells):
        raise ConfigError("it has no prompts")
    index = find_header([cells for cells, _ in splits], wanted)
    cells, separator = splits[index]
    return index + 1, separator if len(cells) > 1 else None


def _best_split(lines: list[str], wanted: Collection[str]) -> tuple[list[str], str]:
    """The cells of the first row, with the separator that makes it most like a header."""
    if not lines[0].strip(",;\t| \r\n"):
        return [], ","
    splits = []
    for separator in ",;\t|":
        with contextlib.suppress(csv.Error):
            splits.append((next(csv.reader(lines, delimiter=separator, skipinitialspace=True)), separator))
    return max(splits, key=lambda split: header_rank(split[0], wanted), default=([], ","))


def _rows(lines: Iterator[str], separator: str, number: int) -> Iterator[Row]:
    """The header, which starts at line `number`, and the rows under it."""
    taken: list[str] = []  # the lines of the row that is being read
    width = 0  # of the header

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(take(), delimiter=separator, skipinitialspace=True, strict=True):
            width = width or len(cells)
            if separator == "\t" and len(taken) > 1:
                _check_not_joined(taken, width, number)
            raw = "".join(taken).rstrip("\r\n")
            has_spaces = raw.startswith(" ") or f"{separator} " in raw
            yield Row(number, _with_spaces(cells, taken, separator) if has_spaces else cells, raw=raw)
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        refusal = ConfigError(f"the row at line {number} is not CSV ({error}): check its quotes")
        if separator != "\t":
            raise refusal from None
        # Many programs write TSV with no quoting: a quote is text, and each line is a whole row.
        for at, line in enumerate(itertools.chain(taken, lines), number):
            cells = line.rstrip("\r\n").split("\t")
            if line.strip() and len(cells) != (width := width or len(cells)):
                raise refusal from None
            yield Row(at, cells)


def _check_not_joined(lines: list[str], width: int, number: int) -> None:
    """In a TSV, a cell that starts with a quote and a later cell that ends with one read as a single quoted cell."""
    if sum(line.count("\t") == width - 1 and not line.startswith("\t") for line in lines) > 1:
        raise ConfigError(
            f"lines {number} to {number + len(lines) - 1} look like separate rows, but quotes join them into one. "
            f'If the quote in line {number} is text, write a cell such as "Big as """Big". '
            "If they are one row, save the file as CSV with commas"
        )


def _with_spaces(cells: list[str], lines: list[str], separator: str) -> list[str]:
    """The reader drops the spaces before a cell, so as to find a quote after them. This puts them back."""
    with contextlib.suppress(csv.Error):
        if len(spaced := next(csv.reader(lines, delimiter=separator))) == len(cells):
            return [whole if whole.lstrip(" ") == cell else cell for whole, cell in zip(spaced, cells, strict=True)]
    return cells


def write_csv(path: str, rows: Iterable[tuple[Row, Sequence[Any]]], layout: Layout, separator: str) -> None:
    """Each row, and after it the cells that are added to it. A row from the same kind of file is copied as it was."""
    # Excel reads UTF-8 only after a byte order mark, so what came from a workbook gets one.
    encoding = "utf-8-sig" if layout.has_bom or layout.sheet else "utf-8"
    with open(path, "w", encoding=encoding, errors="backslashreplace", newline="") as file:
        for row, added in rows:
            if row.raw is not None and layout.separator == separator:
                line = row.raw
            elif row.number == 1 and re.fullmatch("sep=.", row.raw or ""):  # it told Excel of another separator
                continue
            else:
                line = separator.join(_quoted(_input_cell(cell, layout)) for cell in row.cells)
            if added:
                gap = separator * (layout.width - max(len(row.cells), 1) + 1)
                line += gap + separator.join(_quoted(_inert(cell)) for cell in added)
            file.write(line + layout.line_end)


def _input_cell(value: Any, layout: Layout) -> str:
    """What was text in a workbook or in JSON must not become a formula. In a CSV it was one already."""
    text = as_text(value)
    return f"'{text}" if not layout.is_csv and _CALL.match(text) else text


def _inert(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. A number stays a number."""
    text = f"{value:f}" if isinstance(value, Decimal) else clean(as_text(value))
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
