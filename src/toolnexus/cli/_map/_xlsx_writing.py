"""Writing Excel workbooks. It needs the extra `xlsx`."""

import copy
import re
import warnings
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import IO, Any

from ... import ConfigError
from .._terminal import note
from .._text import clean
from ._rows import Layout, Row, as_text
from ._xlsx import MAX_ROWS, unreadable

# isort: split
# After `_xlsx`, which says what to install if openpyxl is missing.
import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.worksheet.table import TableColumn

MAX_COLUMNS, MAX_CELL_CHARS = 2**14, 2**15 - 1  # Excel's
_CUT = " [cut: a cell holds no more]"
_STYLE = "font", "fill", "border", "alignment", "protection"
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_fits(rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        raise ConfigError(f"a sheet holds {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns: let --out end in .csv")


def write_xlsx(path: str, rows: Iterable[tuple[Row, Sequence[Any]]], layout: Layout) -> None:
    """A new workbook, written a row at a time."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    for row, added in rows:
        values = [*row.cells, *[None] * (layout.width - len(row.cells))]
        cells = [_fill(WriteOnlyCell(sheet), value) for value in (*values, *map(_cleaned, added))]
        if layout.is_csv and row.fields is not None:
            for cell, text in zip(cells, row.cells, strict=False):
                _make_number(cell, text, layout.separator)
        sheet.append(cells)
    book.save(path)


def extend_xlsx(path: str, rows: Iterable[tuple[Row, Sequence[Any]]], layout: Layout, original: IO[bytes]) -> None:
    """The workbook that was read, with its other sheets, formulas and formatting, and with columns added."""
    with unreadable(), warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(original, rich_text=True)
    sheet: Any = book[layout.sheet or ""]
    last = max([layout.width, layout.last_used, *(merged.max_col for merged in sheet.merged_cells.ranges)])
    for row, added in rows:
        for column, value in enumerate(added, last + 1):
            cell = _fill(sheet.cell(row.number, column), _cleaned(value))
            if row.number == layout.header:
                for part in _STYLE:
                    setattr(cell, part, copy.copy(getattr(sheet.cell(row.number, len(layout.columns)), part)))
        if row.number == layout.header:
            # Sorting a filter or a table that left the new columns out would part the rows from their results.
            _widen(sheet.auto_filter, last + len(added))
            _widen_table(sheet, row.number, last + len(added))
    book.save(path)


def _widen(area: Any, last_column: int) -> None:
    """`area` is whatever has a range in `ref`."""
    if area is not None and (corners := re.fullmatch(r"(\w+:)[A-Z]+(\d+)", area.ref or "")):
        area.ref = f"{corners[1]}{get_column_letter(last_column)}{corners[2]}"


def _widen_table(sheet: Any, header: int, last_column: int) -> None:
    """Let the Excel Table that starts at the header take in all columns up to the last, unless something is between."""
    areas = [(CellRange(table.ref), table) for table in sheet.tables.values()]
    if not (found := [each for each in areas if each[0].min_row <= header + 1 and header <= each[0].max_row]):
        return
    area, table = found[0]
    gained = CellRange(min_col=area.max_col + 1, min_row=area.min_row, max_col=last_column, max_row=area.max_row)
    others = [other for other, _ in areas] + list(sheet.merged_cells.ranges)
    if len(found) > 1 or not all(map(gained.isdisjoint, others)):
        note(f"The table {table.name} has another table or a merged cell beside it: do not sort it.", "yellow")
        return
    for column in range(gained.min_col, last_column + 1):
        # Excel calls the file damaged unless each column has a name of its own, which is the text of its heading.
        heading = sheet.cell(header, column)
        name = " ".join(str(heading.value or f"Column{column}").split())
        while name.lower() in map(str.lower, table.column_names):
            name += "_"
        _fill(heading, name)
        table.tableColumns.append(TableColumn(id=max(each.id for each in table.tableColumns) + 1, name=name))
    for each in table, table.autoFilter, table.sortState:
        _widen(each, last_column)


def _cleaned(value: Any) -> Any:
    return clean(as_text(value)) if isinstance(value, str | list | dict) else value


def _make_number(cell: Any, text: str, separator: str | None) -> None:
    """A number in a CSV file becomes one that shows the same digits. A code such as 007 or +47 stays text."""
    # Files with semicolons mostly have decimal commas, so there 1.234 and 1,234 may each be a thousand or not.
    decimals = r"[.,](?!\d{3}$)" if separator == ";" else r"\."
    match = re.fullmatch(rf"(?!-0$)-?(0|[1-9]\d*)(?:{decimals}(\d+))?", text, re.ASCII)
    if match and len(match[1] + (match[2] or "")) <= 15:  # Excel keeps no more digits
        cell.value = Decimal(text.replace(",", "."))
        cell.number_format = f"0.{'0' * len(match[2])}" if match[2] else "0"


def _fill(cell: Any, value: Any) -> Any:
    """Text stays text, also if it starts with `=`, and so does a whole number that Excel would round."""
    if isinstance(value, float | Decimal) or (isinstance(value, int) and abs(value) < 10**15):
        cell.value = value
    elif text := _NOT_XML.sub("\ufffd", as_text(value)):
        cell.value = text if len(text) <= MAX_CELL_CHARS else text[: MAX_CELL_CHARS - len(_CUT)] + _CUT
        cell.data_type = "s"
    return cell
