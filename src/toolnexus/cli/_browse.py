"""`toolnexus runs`, `pending` and `show`. They take no lock, so they work while another process has the run."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import click
import trio
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from .. import ConfigError
from ..integrations._agent_tree import is_script
from ..integrations._html import MARK, render_document
from ..stores import OpenRequest, PostgresStore, RunInfo, RunView, SqliteStore, open_store
from ._board import Board, short_id
from ._flags import json_option, store_option
from ._saved import saved_conversations
from ._scheduled import SOONEST, print_scheduled, print_soonest
from ._stored import as_data, calls, only_under, rows_by_request, run_status, summary, transcript, waits, when
from ._terminal import describe_request, highlighted, note, open_console, print_json
from ._text import clean, count, one_line

T = TypeVar("T")


def _query(address: str | None, work: Callable[[SqliteStore | PostgresStore], Awaitable[T]]) -> T:
    async def main() -> T:
        async with open_store(address or saved_conversations()) as store:
            return await work(store)

    return trio.run(main)


def _exists(address: str | None) -> bool:
    """With no `--store` these commands read what `toolnexus chat` has saved, which may be nothing yet."""
    if address is not None and not address.strip():
        raise click.UsageError("--store is empty.")
    if address or saved_conversations().exists():
        return True
    note("There are no saved conversations yet. To read another store, pass --store PATH.")
    return False


_prefix_option = click.option("--prefix", default="", metavar="TEXT", help="Only runs whose id starts with this.")
_limit_option = click.option("--limit", type=click.IntRange(0), metavar="N", help="List at most this many.")


@click.command()
@store_option(required=False)
@_prefix_option
@_limit_option
@click.option("--after", metavar="RUN_ID", help="Start after this run, which ended the page before.")
@click.option("--newest-first", is_flag=True, help="Start with the run whose last step is the newest.")
@click.option("--scheduled", is_flag=True, help="List the messages that have not started, soonest first.")
@click.option("--cancel", nargs=2, metavar="CONVERSATION MESSAGE", help="Cancel that message or schedule.")
@json_option
def runs(store: str | None, as_json: bool, scheduled: bool, cancel: tuple[str, str] | None, **page: Any) -> None:
    """List the runs in a store, oldest first. A run that is "cut off" has lost its process, and can be continued.

    With no --store, list the conversations that `toolnexus chat` has saved.
    """
    if not _exists(store):
        return
    if cancel:
        if not _query(store, lambda opened: opened.cancel(*cancel)):
            raise click.ClickException(f"{cancel[0]!r} has no message {cancel[1]!r} that waits or runs.")
        note("Cancelled.")
    elif scheduled:
        if page["after"] or page["newest_first"]:
            raise click.UsageError("--after and --newest-first are for runs, and do not go with --scheduled.")
        entries = _query(store, lambda opened: opened.scheduled(prefix=page["prefix"], limit=page["limit"]))
        print_scheduled(entries, as_json)
    else:
        _list_runs(store, as_json, page)
        if not (as_json or page["after"] or page["limit"] is not None):
            print_soonest(_query(store, lambda opened: opened.scheduled(prefix=page["prefix"], limit=SOONEST + 1)))


def _list_runs(store: str | None, as_json: bool, page: dict[str, Any]) -> None:
    found = _query(store, lambda opened: opened.runs(**page, titles=True))
    if as_json:
        for run in found:
            print_json(attrs.asdict(run))
    elif not found:
        note("No run matches." if page["prefix"] or page["after"] or page["limit"] == 0 else "The store has no runs.")
    else:
        resting = _query(store, lambda opened: _resting(opened, found, page["prefix"]))
        rows = [("RUN", "STATUS", "STARTED", "LAST STEP", "TITLE")]
        for run in found:
            status, title = "waiting" if run.run_id in resting else run_status(run), one_line(run.title or "", 60)
            rows.append((one_line(run.run_id), status, when(run.created), when(run.updated), title))
        width = max(cell_len(row[0]) for row in rows)
        for run_id, status, started, updated, title in rows:
            click.echo(f"{set_cell_size(run_id, width)}  {status:<11}  {started:<19}  {updated:<19}  {title}".rstrip())
        if resting:
            note('A run that is "waiting" needs no answer: its workflow sleeps, or waits for a message.')


async def _resting(opened: SqliteStore | PostgresStore, runs: list[RunInfo], prefix: str) -> set[str]:
    """The ids of those that are pending with no request."""
    ids = {run.run_id for run in runs if run.status == "pending"}
    return ids and ids - {each.run_id for each in await opened.pending(prefix=prefix)}


@click.command()
@store_option(required=False)
@click.option("--run-id", metavar="ID", help="Only this run's.")
@_prefix_option
@_limit_option
@click.option("--after", metavar="REQUEST_ID", help="Start after this request, which ended the page before.")
@json_option
def pending(store: str | None, run_id: str | None, as_json: bool, **page: Any) -> None:
    """List the requests that wait for `toolnexus answer`, oldest first, each with its full arguments."""
    if not _exists(store):
        return
    if run_id is None:
        found = _query(store, lambda opened: opened.pending(**page))
    else:
        found = _query(store, lambda opened: opened.pending(prefix=run_id, after=page["after"]))
        found = [each for each in found if each.run_id == run_id and run_id.startswith(page["prefix"])][: page["limit"]]
    console, rows = open_console(), _query(store, lambda opened: _rows_of(opened, found))
    for each in found:
        row = rows.get(each.request.id)
        if as_json:
            print_json({"run_id": each.run_id, **({"row": row} if row else {}), **attrs.asdict(each.request)})
        else:
            expires = f", until {when(each.request.expires_at)}" if each.request.expires_at else ""
            where = f" in the run {one_line(each.run_id)}{f', row {one_line(row, 80)}' if row else ''}{expires}"
            console.print(Text.assemble((each.request.id, "cyan"), where))
            console.print(describe_request(each.request), end="\n\n")
    if not (found or as_json):
        note("Nothing waits for an answer.")
        for line in _query(store, lambda opened: _other_waits(opened, run_id, page["prefix"])):
            note(line)


async def _other_waits(opened: SqliteStore | PostgresStore, run_id: str | None, prefix: str) -> list[str]:
    runs = [run for run in await opened.runs(prefix=run_id or prefix) if run_id in (None, run.run_id)]
    ids = sorted(await _resting(opened, runs, run_id or prefix))
    views = await opened.read_many(ids[:SOONEST])
    lines = [f"The run {one_line(run.run_id)} {' and '.join(waits(*run.handles)[:3])}." for run in views]
    return lines + [f"{len(ids) - SOONEST:,} more sleep, or wait for a message."] * (len(ids) > SOONEST)


@click.command()
@click.argument("run_id")
@click.option("--key", metavar="KEY", help="Show this row only. RUN_ID is then the --out of `toolnexus map`.")
@store_option(required=False)
@click.option(
    "--html",
    is_flag=False,
    flag_value="",
    metavar="[PATH]",
    help="Write a page with a timeline.  [default: RUN_ID.html]",
)
@json_option
def show(run_id: str, key: str | None, store: str | None, html: str | None, as_json: bool) -> None:
    """Show a stored run: its tree of agents, what they spent, and their transcripts.

    What --json prints is a history for toolnexus.testing.replay.
    """
    if as_json and html is not None:
        raise click.UsageError("Give --json or --html, not both.")
    if key is not None:
        run = _read_row(run_id, key, store)
    elif _exists(store):
        run = _query(store, lambda opened: opened.read(run_id))
    else:
        raise SystemExit(1)
    if as_json:
        print_json(as_data(run))
    elif html is None:
        _print_run(run)
    elif html == "-":
        click.echo(render_document(run).encode())
    else:
        path = Path(html or f"{run_id.replace('/', '-')}.html")
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as old:
                if MARK.encode() not in old.read(500):
                    raise ConfigError(f"{path} exists, and was not written by this command: give --html another path")
        path.write_text(render_document(run), encoding="utf-8")
        note(f"Wrote {path}", "")


def _read_row(out: str, key: str, store: str | None) -> RunView:
    """The part of a job that gave one row its results."""
    from ._map import default_store, lines_of_row

    if not (lines := lines_of_row(out, key)):
        raise ConfigError(f"{out} has no result with the key {key!r}. In a job with no --key, give the row's prompt")
    if not (ids := [each for line in lines for each in line.get("handle_ids", ())]):
        is_old = "run_id" in lines[0]
        raise ConfigError("run the job again first, which is free" if is_old else f"no agent ran: {lines[0]['text']}")
    models = {each: line["model"] for line in lines if "model" in line for each in line.get("handle_ids", ())}
    for handle_id, model in models.items():
        note(f"{handle_id.removeprefix('root/')} ran on {model}.")
    run_id = next(line["run_id"] for line in lines if "run_id" in line)
    return only_under(_query(store or default_store(out), lambda opened: opened.read(run_id)), ids)


async def _rows_of(opened: SqliteStore | PostgresStore, requests: list[OpenRequest]) -> dict[str, str]:
    """By a request's id, the name of the row of a job that made it."""
    rows: dict[str, str] = {}
    for run_id in {each.run_id for each in requests if len(each.request.path) > 2}:  # an item is under its map
        rows |= rows_by_request(await opened.read(run_id))
    return rows


def _print_run(run: RunView) -> None:
    console, board = open_console(), Board()
    for handle in run.handles:
        about = f"job {one_line(str(handle.key))}" if handle.kind == "map" and handle.key else calls(handle)
        about = " · ".join([count(len(handle.steps), "step"), *waits(handle)]) if handle.steps else about
        about = count(len(handle.children), "agent") if is_script(handle) else about
        about = f"in the background · {about}" if handle.background else about
        board.restore(run, handle).about = about
    console.print(Text.assemble((one_line(run.run_id), "bold"), f" · {summary(run)}\n"))
    console.print(board.draw(), soft_wrap=True)
    for handle in run.handles:
        text = Text()
        for label, said in transcript(handle):
            text.append(f"\n{label:>9} ", "red" if label in ("failed", "error") else "cyan")
            lines = highlighted(said) if label == "script" else Text(clean(said).rstrip("\n"))
            text.append(Text(f"\n{'':10}").join(lines.split(allow_blank=True)))
        if text:
            console.print(Text.assemble("\n", (short_id(handle.id), "bold"), text), soft_wrap=True)
        for request in handle.requests:
            console.print(Text(f"\nOpen request {request.id}", "yellow"), describe_request(request), sep="\n")
