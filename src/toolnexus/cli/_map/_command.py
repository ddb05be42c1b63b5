"""The command line of `toolnexus map`."""

import hashlib
import os
from pathlib import Path
from typing import Any

import attrs
import click

from ... import ConfigError
from .._exit import run_to_exit
from .._flags import Flags, attach_option, shared_flags
from .._team import load_team
from .._temporal import Temporal, temporal_flags
from ._input import Reading, open_input
from ._job import Job


@click.command("map")
@click.argument("team")
@click.argument("file")
@click.option("--out", required=True, metavar="PATH", help="A .csv, .tsv or .xlsx, else JSON Lines; - for stdout.")
@click.option("--column", metavar="NAME", help="The column or key that holds the prompt.  [default: prompt]")
@click.option("--template", metavar="TEXT", help="Build each prompt from fields, as in 'Translate {title}'.")
@click.option("--key", metavar="COLUMN", help="The column that names each row. Else its prompt does.")
@click.option("--format", type=click.Choice(["text", "jsonl", "csv", "xlsx"]), help="Else FILE's extension decides.")
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook. Else the one that has the columns.")
@click.option("--encoding", metavar="NAME", help="Of a text file, such as cp1252 or utf-16.  [default: utf-8]")
@click.option("--no-skip", "skip", flag_value=False, default=True, help="Send hidden, partly empty and total rows too.")
@attach_option
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Run only the first N rows.")
@click.option("--dry-run", is_flag=True, help="Show the first prompts and the least cost, and call no model.")
@click.option("--job", metavar="NAME", help="The job's name in the store.  [default: made from --out]")
@click.option("--retries", type=click.IntRange(0), default=0, metavar="N", help="More tries for a row that fails.")
@click.option("--overwrite", is_flag=True, help="Replace --out. With no --store, a finished job starts over.")
@click.option("--restart", is_flag=True, help="Forget the job's answers, and ask every row again.")
@shared_flags
@temporal_flags
def map_command(
    team: str, file: str, out: str, job: str | None, temporal: Temporal | None, flags: Flags, **rest: Any
) -> None:
    """Run TEAM on every row of FILE: CSV, a workbook, JSON or lines of text; - for stdin. The caps bind the whole job.

    The same command again does only what is left. With no --store, the job is kept beside --out, in OUT.db.
    """
    reading = Reading(**{name: rest.pop(name) for name in attrs.fields_dict(Reading)})
    if temporal and flags.model_flags():
        raise click.UsageError(f"With --temporal the workers call the model: give {flags.model_flags()} to them.")
    if temporal and flags.run_id:
        raise click.UsageError("With --temporal each item is a run of its own: name the job with --job, not --run-id.")
    if temporal and reading.key:
        raise click.UsageError("With --temporal a row is known by its place in the file: leave out --key.")
    if rest["restart"] and (temporal or flags.run_id):
        raise click.UsageError("--restart is not for --temporal or --run-id: give a new --job and a new --out.")
    is_default_store = not flags.store and _is_a_file_or_new(out)
    if is_default_store:
        flags = attrs.evolve(flags, store=f"{out}.db")
    if flags.store:
        job = job or _default_job(team, out, flags.store)
        flags = attrs.evolve(flags, run_id=flags.run_id or job)
    elif job is not None:
        raise click.UsageError("--job needs --store, where the job is kept.")
    _check_out(out, [file, team, flags.store])
    loaded = load_team(team)
    asked = Job(name=job, out=out, flags=flags, temporal=temporal, is_default_store=is_default_store, **rest)
    with open_input(file, reading) as source:
        run_to_exit(lambda: asked.run(loaded, source))


def _is_a_file_or_new(out: str) -> bool:
    """A stream has no folder of its own to keep a store in."""
    is_stream = out == "-" or out.startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return not is_stream and (os.path.isfile(out) or not os.path.exists(out))


def _check_out(out: str, read: list[str | None]) -> None:
    if out == "-":
        return
    if not os.path.isdir(folder := os.path.dirname(out) or "."):
        raise ConfigError(f"{out} cannot be written: there is no folder {folder}")
    for path in filter(None, read):
        path = "/dev/stdin" if path == "-" else path
        is_linked = os.path.isfile(out) and os.path.exists(path) and os.path.samefile(out, path)
        if is_linked or (os.path.realpath(out) == os.path.realpath(path) and path != "/dev/stdin"):
            raise ConfigError(f"--out {out} is a file that this command reads: choose another")


def _default_job(team: str, out: str, store: str) -> str:
    """The same for the same team and results file. Any other would be handed answers that are not its own."""
    if Path(out).suffix and os.path.abspath(store) == os.path.abspath(f"{out}.db"):  # their folder may be moved
        places = os.path.relpath(team, os.path.dirname(out) or ".")
    else:
        places = f"{os.path.abspath(team)}\0{os.path.abspath(out)}"
    return f"{'stdout' if out == '-' else Path(out).stem}-{hashlib.sha256(os.fsencode(places)).hexdigest()[:8]}"
