"""Shows the messages that wait in a store."""

from collections.abc import Sequence

import attrs
import click
from rich.cells import cell_len, set_cell_size

from ..stores import Scheduled
from ._stored import when
from ._terminal import note, print_json
from ._text import one_line

SOONEST = 20  # how many are shown under the runs


def print_scheduled(entries: Sequence[Scheduled], as_json: bool) -> None:
    if as_json:
        for entry in entries:
            print_json(attrs.asdict(entry))
    elif entries:
        _print_table(entries)
    else:
        note("Nothing is scheduled.")


def print_soonest(entries: Sequence[Scheduled]) -> None:
    if entries:
        click.echo()
        _print_table(entries[:SOONEST])
    if len(entries) > SOONEST:
        note("More is scheduled: --scheduled lists it all.")


def _print_table(entries: Sequence[Scheduled]) -> None:
    rows = [("CONVERSATION", "MESSAGE", "DUE", "REPEATS", "TEXT")]
    for entry in entries:
        repeats = " ".join(filter(None, [entry.cron, entry.timezone]))
        text = f"answer: {'yes' if entry.answer.ok else 'no'}" if entry.answer else entry.text
        names = one_line(entry.key), one_line(entry.message_id)
        rows.append((*names, when(entry.due), one_line(repeats), one_line(text, 60)))
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(set_cell_size, row, widths)).rstrip())
