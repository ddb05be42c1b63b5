"""Reading Excel workbooks. It needs the extra `xlsx`."""

import contextlib
import datetime
import functools
import itertools
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from ... import ConfigError
from .._text import nearest, plain_key
from ._rows import HEADER_WITHIN, Layout, Row, as_text, find_header, header_rank, under_header

try:
    import openpyxl

    from ._sheet_facts import SheetFacts, read_facts
except ImportError:
    raise ConfigError("an .xlsx file needs the extra xlsx: pip install 'toolnexus-trio[xlsx]'") from None

MAX_UNPACKED_BYTES = 2**30
MAX_ROWS = 2**20  # Excel's
# The parts of a number format: "text", \c, [$currency-locale], other [brackets], padding, and any other character.
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|(General|.)')


def read_xlsx(file: IO[bytes], layout: Layout, wanted: Collection[str], sheet_name: str | None) -> Iterator[Row]:
    """A formula gives the value that was saved with it."""
    with unreadable(), warnings.catch_warnings(action="ignore"):  # of features that reading values does not need
        archive = zipfile.ZipFile(file)
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ConfigError(f"it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB: save the sheet as CSV UTF-8")
        with contextlib.closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            layout.unit = "row"
            layout.sheet, layout.header = _find_table(book, wanted, sheet_name)
            rows = _as_seen(_rows(book[layout.sheet]), read_facts(archive, layout.sheet), layout)
            yield from under_header(rows, layout, wanted)


def _as_seen(rows: Iterable[Row], facts: SheetFacts, layout: Layout) -> Iterator[Row]:
    """Mark hidden rows and unsaved formulas, and give a merged cell under the header to each of its rows."""
    assert layout.header is not None
    merged: list[tuple[int, int, Any]] = []  # those that reach this row: the column, the last row and the value
    for row in rows:
        row.is_hidden, row.unsaved = row.number in facts.hidden_rows, facts.unsaved.get(row.number, ())
        layout.last_used = max(layout.last_used, facts.last_formula, len(row.cells))
        if row.number > layout.header:
            merged = [each for each in merged if each[1] >= row.number]
            if merged and row.cells:  # a row with nothing of its own only makes the one above it taller
                cells = dict(enumerate(row.cells, 1)) | {column: value for column, _, value in merged}
                row.cells = [cells.get(column) for column in range(1, max(cells) + 1)]
            starting = facts.merged.get(row.number, ())
            merged += [(column, last, row.cells[column - 1]) for column, last in starting if column <= len(row.cells)]
        yield row


@contextlib.contextmanager
def unreadable() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # openpyxl lets out whatever the zip and XML readers raise
        raise ConfigError(
            f"it is no .xlsx workbook, or is damaged or has a password ({error}): save it again, or as CSV UTF-8"
        ) from None


def _find_table(book: Any, wanted: Collection[str], name: str | None) -> tuple[str, int]:
    """The sheet and the row of the header. Of several sheets that have the wanted columns, the user must name one."""
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if name is not None and not (sheets := [each for each in book.worksheets if each.title.lower() == name.lower()]):
        raise ConfigError(f"it has no sheet {name!r}: {nearest(name, book.sheetnames)}")
    headers = []
    for sheet in sheets:
        if top := [list(map(as_text, row.cells)) for row in itertools.islice(_rows(sheet), HEADER_WITHIN)]:
            index = find_header(top, wanted)
            headers.append((header_rank(top[index], wanted), -(index + 1), sheet.title))
    complete = [title for (named, _), _, title in headers if named == len(set(map(plain_key, wanted)))]
    if len(complete) > 1:
        raise ConfigError(f"the sheets {' and '.join(map(repr, complete))} all fit: name one with --sheet")
    if not headers or not max(headers)[0][1]:
        raise ConfigError("it has no prompts")
    _, number, title = max(headers)
    return title, -number


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # many programs write a size that is wrong
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS:
            raise ConfigError(f"it has over {MAX_ROWS:,} rows, which no workbook can")
        values = list(map(_value, cells))
        while values and values[-1] is None:
            values.pop()
        yield Row(number, values)


def _value(cell: Any) -> Any:
    """A plain value. A date, a percentage, an amount with its unit and a code such as 007 are text, as people see."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ") if value.time() != datetime.time() else value.date().isoformat()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if cell.number_format.endswith("%"):
        return f"{value * 100:.13g}%"
    value = int(value) if value == int(value) else float(f"{value:.15g}")  # Excel shows 15 digits
    if re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    before, after = _units(cell.number_format)
    return f"{'-' * (value < 0)}{before}{abs(value)}{after}" if before or after else value


@functools.lru_cache
def _units(number_format: str) -> tuple[str, str]:
    """The currency or unit that a format shows before a positive number, and after it."""
    before = after = digits = ""
    for quoted, escaped, currency, plain in _FORMAT_PART.findall(number_format):
        if plain == ";":
            break
        if plain in ("0", "#", "?", ",", "General"):
            digits, after = digits + plain, ""
        elif digits:
            after += quoted + escaped + currency + (plain if plain == " " else _currency_signs(plain))
        else:
            before += quoted + escaped + currency + (plain if plain == " " else _currency_signs(plain))
    if digits.endswith(","):  # it shows thousands or millions, so its "k" or "M" is not true of the whole number
        before, after = _currency_signs(before), _currency_signs(after)
    return (before.lstrip(), after.rstrip()) if _is_unit(before + after) and digits else ("", "")


def _currency_signs(text: str) -> str:
    return "".join(char for char in text if unicodedata.category(char) == "Sc")


def _is_unit(text: str) -> bool:
    return bool(_currency_signs(text)) or any(char.isalpha() or char == "%" for char in text)
