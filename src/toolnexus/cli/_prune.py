"""`toolnexus prune`."""

import re

import click
import trio

from ..stores import open_store
from ._flags import json_option, store_option
from ._terminal import print_json
from ._text import count

_UNITS_IN_MS = {"s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}


def _age_in_ms(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]+)", text.strip().lower())
    if not match or match[2] not in _UNITS_IN_MS:
        raise click.BadParameter(f"{text!r} is not a number with one of the units s, min, h and d, such as 30d.")
    return float(match[1]) * _UNITS_IN_MS[match[2]]


@click.command()
@store_option(required=True)
@click.option("--older-than", metavar="AGE", callback=_age_in_ms, help="Since the last step: 30d, 12h, 15min or 0s.")
@click.option("--older-than-ms", type=click.IntRange(0), metavar="N", help="The same in milliseconds.")
@click.option("--prefix", default="", metavar="TEXT", help="Only runs whose id starts with this.")
@click.option("--unfinished", is_flag=True, help="Also runs that were cut short, and could be continued.")
@json_option
def prune(
    store: str, older_than: float | None, older_than_ms: int | None, prefix: str, unfinished: bool, as_json: bool
) -> None:
    """Delete old runs for good, and give their space back. Runs that are in use, unfinished or waiting stay."""
    if older_than is not None and older_than_ms is not None:
        raise click.UsageError("Give only one of --older-than and --older-than-ms.")
    age = older_than_ms if older_than is None else older_than
    if age is None and not prefix:
        raise click.UsageError("Say which runs to delete, with --older-than, --prefix or both.")

    async def main() -> int:
        async with open_store(store) as opened:
            return await opened.prune(older_than_ms=age, prefix=prefix, unfinished=unfinished)

    deleted = trio.run(main)
    if as_json:
        print_json({"deleted": deleted})
    else:
        click.echo(f"Deleted {count(deleted, 'run')}.")
