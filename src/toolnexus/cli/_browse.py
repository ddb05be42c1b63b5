"""`toolnexus runs`, `pending` and `show`. They only read, so they work while another process has the run."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import attrs
import click
import trio
from rich.text import Text

from .. import ConfigError
from ..stores import PostgresStore, RunView, SqliteStore, open_store
from ._board import Board, Row, short_id
from ._flags import json_option, store_option
from ._page import MARK, render_page
from ._stored import calls, handle_status, run_status, summary, transcript, when
from ._terminal import describe_request, note, open_console, print_json
from ._text import clean, one_line

T = TypeVar("T")


def _query(address: str, read: Callable[[SqliteStore | PostgresStore], Awaitable[T]]) -> T:
    async def main() -> T:
        async with open_store(address) as store:
            return await read(store)

    return trio.run(main)


@click.command()
@store_option(required=True)
@json_option
def runs(store: str, as_json: bool) -> None:
    """List the runs in a store, oldest first. One that is cut off lost its process, and can be carried on."""
    found = _query(store, lambda opened: opened.runs())
    if as_json:
        for run in found:
            print_json(attrs.asdict(run))
    elif not found:
        note("The store has no runs.")
    else:
        rows = [("RUN", "STATUS", "STARTED", "LAST STEP")]
        rows += [(one_line(run.run_id), run_status(run), when(run.created), when(run.updated)) for run in found]
        width = max(len(row[0]) for row in rows)
        for run_id, status, started, updated in rows:
            click.echo(f"{run_id:<{width}}  {status:<11}  {started:<19}  {updated}")


@click.command()
@store_option(required=True)
@click.option("--run-id", metavar="ID", help="Only this run's.")
@json_option
def pending(store: str, run_id: str | None, as_json: bool) -> None:
    """List the requests that wait for `toolnexus answer`, oldest first, each with its full arguments."""
    found = [each for each in _query(store, lambda opened: opened.pending()) if run_id in (None, each.run_id)]
    console = open_console()
    for each in found:
        if as_json:
            print_json({"run_id": each.run_id, **attrs.asdict(each.request)})
        else:
            expires = f", until {when(each.request.expires_at)}" if each.request.expires_at else ""
            console.print(Text.assemble((each.request.id, "cyan"), f" in the run {one_line(each.run_id)}{expires}"))
            console.print(describe_request(each.request), end="\n\n")
    if not (found or as_json):
        note("Nothing waits for an answer.")


@click.command()
@click.argument("run_id")
@store_option(required=True)
@click.option(
    "--html",
    is_flag=False,
    flag_value="",
    metavar="[PATH]",
    help="Write a page with a timeline.  [default: RUN_ID.html]",
)
def show(run_id: str, store: str, html: str | None) -> None:
    """Show a stored run: its tree of agents, what they spent, and their transcripts."""
    run = _query(store, lambda opened: opened.read(run_id))
    if html is None:
        _print_run(run)
    elif html == "-":
        click.echo(render_page(run).encode())
    else:
        path = Path(html or f"{run_id.replace('/', '-')}.html")
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as old:
                if MARK.encode() not in old.read(500):
                    raise ConfigError(f"{path} exists, and is no page from this command: name another with --html")
        path.write_text(render_page(run), encoding="utf-8")
        note(f"Wrote {path}", "")


def _print_run(run: RunView) -> None:
    console, board = open_console(), Board()
    for handle in run.handles:
        about = f"job {one_line(str(handle.key))}" if handle.kind == "map" and handle.key else calls(handle)
        board.rows[handle.id] = Row(handle_status(run, handle), handle.total_tokens, handle.estimated_tokens, about)
    console.print(Text.assemble((one_line(run.run_id), "bold"), f" · {summary(run)}\n"))
    console.print(board.draw(), soft_wrap=True)
    for handle in run.handles:
        text = Text()
        for label, said in transcript(handle):
            text.append(f"\n{label:>9} ", "red" if label in ("failed", "error") else "cyan")
            text.append(clean(said).rstrip("\n").replace("\n", f"\n{'':10}"))
        if text:
            console.print(Text.assemble("\n", (short_id(handle.id), "bold"), text), soft_wrap=True)
        for request in handle.requests:
            console.print(Text(f"\nOpen request {request.id}", "yellow"), describe_request(request), sep="\n")
