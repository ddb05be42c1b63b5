"""The command line of `toolnexus map`."""

import os
from collections.abc import Sequence
from typing import Any

import attrs
import click

from ... import ConfigError
from .._exit import run_to_exit
from .._flags import Flags, read_attachment, shared_flags
from .._team import load_team
from .._temporal import Temporal, temporal_flags
from ._batching import batch_flags, in_mode, mode_of
from ._input import Input, Reading, open_input
from ._job import run_job
from ._model_run import Job
from ._places import default_job, default_store, files_of_job, is_stream
from ._template import fields_in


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
@click.option("--attach", multiple=True, metavar="FILE", help="An image, a PDF or a text file, or '{column}' with one.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Run only the first N rows.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Run only N random rows, the same ones each time.")
@click.option("--only", multiple=True, metavar="KEY,KEY", help="Run only these rows, even if they have an answer.")
@click.option("--samples", type=click.IntRange(1), default=1, metavar="N", help="Ask each row N times, and vote.")
@click.option("--expect", multiple=True, metavar="FIELD=COLUMN", help="Score a field against the right answers.")
@click.option("--dry-run", is_flag=True, help="Show the first prompts and the least cost, and call no model.")
@click.option("--job", metavar="NAME", help="The job's name in the store.  [default: made from --out]")
@click.option("--retries", type=click.IntRange(0), default=0, metavar="N", help="More tries for a row that fails.")
@click.option("--keep-stale", is_flag=True, help="Keep the answers of an earlier soul, model, output or tools.")
@click.option("--restart", is_flag=True, help="Ask every row again. An answer stays until the new one has come.")
@click.option("--overwrite", is_flag=True, help="Replace --out, whatever it holds. The job keeps its answers.")
@batch_flags
@shared_flags
@temporal_flags
def map_command(
    team: str, file: str, out: str, job: str | None, temporal: Temporal | None, flags: Flags, **rest: Any
) -> None:
    """Run TEAM on every row of FILE: CSV, a workbook, JSON, lines of text, a folder's files, or - for stdin.

    The same command again does only what is left, and the caps bind the whole job. With no --store, the job is kept
    beside --out, in OUT.db. Give --model several times to compare models.
    """
    _check_flags(rest, flags, temporal)
    paths = rest["attach"]
    rest["attach"] = [path for path in paths if fields_in(path) and not os.path.isfile(path)]
    attachments = [read_attachment(path) for path in paths if path not in rest["attach"]]
    reading = Reading(**{name: rest.pop(name) for name in attrs.fields_dict(Reading)})
    limit, sample, only, restart = map(rest.pop, ("limit", "sample", "only", "restart"))
    is_default_store = not flags.store and not is_stream(out)
    store = default_store(out) if is_default_store else flags.store
    if job is not None and not store:
        raise click.UsageError("--job needs --store, where the job is kept.")
    _check_out(out, [file, team, store])
    loaded, batch, cancel = load_team(team), rest.pop("batch"), rest.pop("cancel")
    mode = mode_of(loaded, batch=batch, cancel=cancel, has_store=bool(store), on_temporal=bool(temporal))

    async def work() -> int:
        name = store and (job or await default_job(team, out, store))
        asked = Job(
            name=name,
            out=out,
            flags=attrs.evolve(flags, store=store, run_id=flags.run_id or name),
            temporal=temporal,
            is_default_store=is_default_store,
            attachments=attachments,
            again="--only" if only else "--restart" if restart else None,
            batch=mode,
            **rest,
        )
        return await run_job(asked, in_mode(loaded, mode), source, chosen)

    with open_input(file, reading, files_of_job(out, [team, store or out])) as source:
        if only:
            chosen = _positions_of(only, source)
        else:
            chosen = source.sample(sample) if sample else range(source.prompts)[:limit]
        run_to_exit(work)


def _check_flags(given: dict[str, Any], flags: Flags, temporal: Temporal | None) -> None:
    if sum(bool(given[name]) for name in ("limit", "sample", "only")) > 1:
        raise click.UsageError("--limit, --sample and --only each choose the rows: give one.")
    if given["keep_stale"] and len(flags.models) > 1:
        raise click.UsageError("--keep-stale would give one model the answers of another: give one --model.")
    if not temporal:
        return
    if flags.model_flags():
        raise click.UsageError(f"With --temporal the workers call the model: give {flags.model_flags()} to them.")
    if flags.run_id:
        raise click.UsageError("With --temporal each item is a run of its own: name the job with --job, not --run-id.")
    if given["restart"]:
        raise click.UsageError("--restart is not for --temporal: give a new --job and a new --out.")
    for name, unused in {"key": None, "sample": None, "only": (), "samples": 1}.items():
        if given[name] != unused:
            raise click.UsageError(f"With --temporal a row is known by its place in the file: leave out --{name}.")


def _positions_of(only: Sequence[str], source: Input) -> Sequence[int]:
    """A key may have a comma itself."""
    positions = set()
    for given in only:
        for name in [given] if source.named(given) else filter(None, map(str.strip, given.split(","))):
            if not (entries := source.named(name)):
                known = "key" if source.at(0).key else "prompt, and no --key names the rows"
                raise ConfigError(f"--only {name!r}: no row has that {known}")
            for entry in entries:
                if entry.position is None:
                    raise ConfigError(f"--only {name!r}: that row is skipped, since {entry.skipped}")
                positions.add(entry.position)
    return sorted(positions)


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
