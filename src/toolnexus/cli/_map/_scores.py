"""`--expect`: how often each model's answer is the one in a column of the input."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from rich import box
from rich.table import Table as RichTable

from ... import ConfigError
from .._terminal import open_console
from .._text import dollars, nearest, one_line, plain_key
from ._input import Entry, field_of
from ._rows import Layout, as_text, find_column
from ._skipping import is_empty
from ._table import answer_of, fields_of
from ._voting import comparable

_YES_NO = {True: ("true", "yes", "y", "1", "1.0"), False: ("false", "no", "n", "0", "0.0")}
_WITH_POINT = re.compile(r"[-+]?(\d+|\d{1,3}(,\d{3})+)(\.\d+)?")  # 1,234.5
_WITH_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+)(,\d+)?")  # 1.234,5


def check_expected(pairs: Iterable[str], schema: Mapping[str, Any] | None, layout: Layout) -> dict[str, str]:
    """The column for each field, from the `FIELD=COLUMN` that the user wrote. Raises `ConfigError`."""
    fields, expected = {plain_key(field): field for field in fields_of(schema) or ["text"]}, {}
    for pair in pairs:
        field, _, column = map(str.strip, pair.partition("="))
        if not column:
            raise ConfigError(f"--expect takes FIELD=COLUMN, as in sector=true_sector, and not {pair!r}")
        if plain_key(field) not in fields:
            raise ConfigError(f"--expect: the agent's output has no field {field!r}: {nearest(field, fields.values())}")
        if plain_key(column) not in map(plain_key, layout.columns):
            raise ConfigError(f"--expect: the input has no column {column!r}: {nearest(column, layout.columns)}")
        expected[fields[plain_key(field)]] = find_column(column, layout.columns, "the input")
    return expected


class Score:
    """One model's. A row whose expected cell is empty is not scored, and one that failed counts as wrong."""

    def __init__(self, model: str, expected: Mapping[str, str], schema: Mapping[str, Any] | None) -> None:
        self._model, self._expected, self._fields = model, expected, fields_of(schema)
        self._right, self._scored = Counter[str](), Counter[str]()
        self._rows = self._failed = self._tokens = 0
        self._cost: Decimal | None = Decimal(0)

    def add(self, entry: Entry, line: str, layout: Layout) -> None:
        result = json.loads(line)
        answer, has_answer = answer_of(result, self._fields), result["status"] in ("done", "stale")
        self._rows, self._failed = self._rows + 1, self._failed + (not has_answer)
        self._tokens += result["total_tokens"] + result["estimated_tokens"]
        if result.get("cost_usd") is not None and self._cost is not None:
            self._cost += Decimal(str(result["cost_usd"]))
        elif result["total_tokens"]:
            self._cost = None
        for field, column in self._expected.items():
            if column in (entry.row.fields or ()) and not is_empty(cell := field_of(entry.row, column, layout)):
                self._scored[field] += 1
                self._right[field] += has_answer and is_right(answer[field], cell)

    def cells(self) -> list[str]:
        shares = (
            f"{self._right[field] / scored:.0%} ({self._right[field]:,}/{scored:,})" if scored else "-"
            for field, scored in ((field, self._scored[field]) for field in self._expected)
        )
        cost = "no price" if self._cost is None else dollars(self._cost)
        return [one_line(self._model), *shares, f"{self._failed:,}", f"{self._tokens:,}", cost]


def print_scores(scores: Sequence[Score], fields: Iterable[str], *, stderr: bool) -> None:
    table = RichTable("model", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in (*(f"{one_line(field)} accuracy" for field in fields), "failed", "tokens", "cost"):
        table.add_column(heading, justify="right")
    for score in scores:
        table.add_row(*score.cells())
    console = open_console(stderr=stderr)
    if not console.is_terminal:
        console.width = 10_000  # a log has no edge at which to cut a model's name
    console.print(table)


def is_right(answer: Any, cell: str) -> bool:
    """Whether a person would take the cell's text for this answer."""
    if isinstance(answer, bool):
        return cell.strip().casefold() in _YES_NO[answer]
    if isinstance(answer, int | float):
        return Decimal(str(answer)) in _numbers_in(cell)
    if isinstance(answer, list) and not any(isinstance(each, list | dict) for each in answer):
        listed = (each.strip(" \"'") for each in re.split("[,;|\n]", cell.strip("[] ")))
        return {comparable(as_text(each)) for each in answer} == set(map(comparable, filter(None, listed)))
    text, cell = (unicodedata.normalize("NFC", each) for each in (as_text(answer), cell))
    return comparable(text) == comparable(cell)


def _numbers_in(cell: str) -> list[Decimal]:
    """What the cell can mean, less its unit: 1,234 is a thousand in one country and about one in another."""
    digits = re.sub(r"^[^\d.,+-]+|[^\d]+$|[\s'$€£]", "", cell.replace("\u2212", "-"))
    readings = [digits.replace(",", "")] if _WITH_POINT.fullmatch(digits) else []
    if _WITH_COMMA.fullmatch(digits):
        readings.append(digits.replace(".", "").replace(",", "."))
    return list(map(Decimal, readings))
