"""What every format of input is read into, and how the rows of a table are told from what stands around them."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import attrs

from ... import ConfigError
from .._text import nearest, plain_key

MAX_CHARS = 4 * 2**20  # in one line, cell or JSON record
HEADER_WITHIN = 50  # rows from the top


@attrs.define
class Row:
    """One row of the input. Only a row of data has `fields`; a title, the header or a blank row has none."""

    number: int  # its line in the file, or its row in the sheet
    cells: Sequence[Any] = ()  # by column. A JSON record has only its fields
    fields: dict[str, Any] | None = None
    raw: str | None = None  # of a CSV row: its text as it stands in the file, less the line end
    key: str | None = None  # if it has one without --key
    is_hidden: bool = False
    unsaved: Sequence[int] = ()  # the columns, from 1, that have a formula with no saved result


@attrs.define
class Layout:
    """What the rows of a file have in common. The reader fills it in as it goes."""

    columns: list[str] = attrs.Factory(list)
    header: int | None = None  # the number of the header's row, if the file has one
    width: int = 0  # the most cells in a row, from the header down
    unit: str = "line"  # what `Row.number` counts
    separator: str | None = None  # of a CSV file with several columns
    is_csv: bool = False
    line_end: str = "\n"
    has_bom: bool = False
    sheet: str | None = None
    last_used: int = 0  # the last column of the sheet with a value or a formula, also above the header


def as_text(value: Any) -> str:
    """A value as it goes into a prompt or a cell."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def find_column(name: str, columns: Sequence[str], where: str) -> str:
    """The column that the user means, give or take letter case, spaces and dashes."""
    same = [each for each in columns if each == name]
    same = same or [each for each in columns if plain_key(each) == plain_key(name)]
    if not same:
        hint = nearest(name, [each for each in columns if each])
        raise ConfigError(f"{where} has no field {name!r} (--column or --template names the fields): {hint}")
    if len(same) > 1:
        raise ConfigError(f"{where} has the field {name!r} twice: rename one")
    return same[0]


def header_rank(cells: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """How many of the wanted fields the cells name, and how many of the cells are filled."""
    names = [plain_key(cell) for cell in cells]
    return len(set(map(plain_key, wanted)).intersection(names)), sum(map(bool, names))


def find_header(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> int:
    """The index of the first row that names the most wanted fields, since a cell of data may have such a name too.

    So may a title. A row of one cell, or one above a blank row, therefore gives way to a wider row that names as many.
    If no row names any, the fullest serves, so that the error can list its names.
    """
    ranks = [header_rank(row, wanted) for row in rows]
    most, _ = max(ranks)
    if not most:
        return ranks.index(max(ranks))
    found, *others = (index for index, (named, _) in enumerate(ranks) if named == most)
    for index in others:
        may_be_title = ranks[found][1] == 1 or (0, 0) in ranks[found:index]
        if may_be_title and _width(rows[index]) > _width(rows[found]):
            found = index
    return found


def _width(cells: Sequence[str]) -> int:
    return max(place for place, cell in enumerate(cells, 1) if cell.strip())


def under_header(rows: Iterable[Row], layout: Layout, wanted: Collection[str]) -> Iterator[Row]:
    """The same rows, with `fields` for those that hold data. `layout.header` says which row names the columns."""
    assert layout.header is not None
    names: list[str] = []
    for row in rows:
        if row.number >= layout.header:
            layout.width = max(layout.width, len(row.cells))
            texts = [as_text(cell).strip() for cell in row.cells]
            if row.number == layout.header:
                layout.columns, names = texts, _unique(texts)
                for name in wanted:
                    find_column(name, texts, f"{layout.unit} {row.number}")
            elif layout.separator and any(texts[len(names) :]):
                hint = f"put text with {layout.separator!r} in quotes"
                raise ConfigError(f"line {row.number} has more cells than the header: {hint}")
            # Joined files repeat their header, and a table copied from a chat ends with its fence.
            elif ("".join(texts) not in ("", "```") or _needs_unsaved(row, layout, wanted)) and texts[
                : len(names)
            ] != layout.columns:
                cells = [*row.cells, *[""] * (len(names) - len(row.cells))]
                named = zip(names, cells, layout.columns, strict=False)
                row.fields = {name: cell for name, cell, heading in named if heading or cell}
        yield row


def unsaved_headings(row: Row, layout: Layout) -> list[str]:
    """The headings of the row's formulas that have no saved result."""
    return [layout.columns[column - 1] for column in row.unsaved if column <= len(layout.columns)]


def _needs_unsaved(row: Row, layout: Layout, wanted: Collection[str]) -> bool:
    return any(plain_key(name) in map(plain_key, wanted) for name in unsaved_headings(row, layout))


def _unique(names: list[str]) -> list[str]:
    """A second column of one name gets its place added to that name, so that a row's fields lose neither."""
    taken: dict[str, None] = {}
    for place, name in enumerate(names):
        taken[f"{name}.{place}" if name in taken else name] = None
    return list(taken)
