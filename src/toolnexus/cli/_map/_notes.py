"""What the user should know of how the input was read, before anything is spent."""

import itertools

from .._terminal import note
from .._text import count
from ._input import SAVE_FORMULAS, Input

SKIPPED_SHOWN = 5


def report_input(source: Input) -> None:
    _report_rows_above_header(source)
    _report_skipped(source)
    _report_unsaved_formulas(source)


def _report_rows_above_header(source: Input) -> None:
    """A row there that is as full as the header may be data, and the header only a row that has the wanted words."""
    layout = source.layout
    above = itertools.takewhile(lambda entry: entry.row.number < (layout.header or 0), source.all())
    if any(sum(map(bool, entry.row.cells)) >= sum(map(bool, layout.columns)) > 1 for entry in above):
        note(f"The header is taken to be {layout.unit} {layout.header}. The rows above it are not run.", "yellow")


def _report_skipped(source: Input) -> None:
    if skipped := source.rows - source.prompts:
        note(f"Skipping {count(skipped, 'row')} (--no-skip sends them, if they have any text):", "yellow")
        for entry in itertools.islice((entry for entry in source.all() if entry.skipped), SKIPPED_SHOWN):
            note(f"  {source.layout.unit} {entry.row.number}: {entry.skipped}", "yellow")
        if skipped > SKIPPED_SHOWN:
            note(f"  and {skipped - SKIPPED_SHOWN:,} more, which have the status skipped in the results", "yellow")


def _report_unsaved_formulas(source: Input) -> None:
    rows = (entry.row for entry in source.all() if entry.row.unsaved) if source.layout.sheet else iter(())
    if first := next(rows, None):
        number = count(len(first.unsaved) + sum(len(row.unsaved) for row in rows), "formula")
        note(f"No result is saved with {number}, the first in row {first.number}: {SAVE_FORMULAS}.", "yellow")
