"""`toolnexus map`."""

import contextlib
import hashlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import attrs
import click

from .. import ConfigError
from ..agents import Agent, AgentRuntime, RunOptions
from ._exit import run_to_exit
from ._flags import Flags, shared_flags
from ._prompts import Prompts, open_prompts
from ._results import open_results
from ._tally import Tally, open_tally
from ._team import load_team
from ._temporal import Temporal, has_job, temporal_flags
from ._terminal import note

DEFAULT_CONCURRENCY = 32


@click.command("map")
@click.argument("team")
@click.argument("file")
@click.option("--out", required=True, metavar="PATH", help="The results, as JSON Lines; - for stdout.")
@click.option("--column", metavar="NAME", help="The column or key that holds the prompt.  [default: prompt]")
@click.option("--template", metavar="TEXT", help="Build each prompt from fields, as in 'Translate {title}'.")
@click.option("--format", type=click.Choice(["text", "jsonl", "csv"]), help="Else FILE's extension decides.")
@click.option("--job", metavar="NAME", help="The job's name in the store.  [default: made from --out]")
@click.option("--retries", type=click.IntRange(0), default=0, metavar="N", help="More tries for an item that fails.")
@click.option("--overwrite", is_flag=True, help="Replace --out, whatever it holds.")
@shared_flags
@temporal_flags
def map_command(
    team: str,
    file: str,
    out: str,
    column: str | None,
    template: str | None,
    format: str | None,
    job: str | None,
    retries: int,
    overwrite: bool,
    temporal: Temporal | None,
    flags: Flags,
) -> None:
    """Run TEAM on every prompt in FILE: lines of text, JSON Lines or CSV; - for stdin. The caps bind the whole job.

    With --store, the same command again does only what is left, and --out ends up with each item once.
    """
    if job is not None and not flags.store:
        raise click.UsageError("--job needs --store, where the job is kept.")
    if temporal and flags.model_flags():
        raise click.UsageError("With --temporal the workers call the model: give --model, --base-url, --style to them.")
    if temporal and flags.run_id:
        raise click.UsageError("With --temporal each item is a run of its own: name the job with --job, not --run-id.")
    for other in filter(None, (file, team, flags.store)):
        if out != "-" and os.path.realpath(out) == os.path.realpath(other):
            raise ConfigError(f"--out {out} is a file that this command reads: choose another")
    loaded = load_team(team)
    concurrency = flags.budget.max_concurrent or DEFAULT_CONCURRENCY
    if flags.store:
        job = job or _default_job(team, out)
        flags = attrs.evolve(flags, run_id=flags.run_id or job)

    async def work(prompts: Prompts) -> int:
        async with (
            flags.open(loaded, needs_model=not temporal) as (agent, options),
            _open_runner(agent, options, job, temporal) as (runner, resuming),
        ):
            with open_results(out, prompts, agent=agent.name, job=job, resuming=resuming, overwrite=overwrite) as lines:
                if job:
                    note(f"{'Carrying on' if resuming else 'Starting'} the job {job}")
                with contextlib.redirect_stdout(sys.stderr), open_tally(len(prompts), len(lines.kept)) as tally:
                    async with runner.map(
                        agent, prompts, concurrency=concurrency, budget=flags.budget, retries=retries, job=job
                    ) as items:
                        async for item in items:
                            lines.write(item)
                            tally.add(item)
            _say_what_is_left(tally, items.limit, flags, temporal)
        return tally.exit_code()

    with open_prompts(file, column=column, template=template, format=format) as prompts:
        run_to_exit(lambda: work(prompts))


def _default_job(team: str, out: str) -> str:
    """The same for the same team and results file. Any other would be handed answers that are not its own."""
    places = os.fsencode(f"{os.path.abspath(team)}\0{os.path.abspath(out)}")
    return f"{'stdout' if out == '-' else Path(out).stem}-{hashlib.sha256(places).hexdigest()[:8]}"


@contextlib.asynccontextmanager
async def _open_runner(
    agent: Agent[Any], options: RunOptions, job: str | None, temporal: Temporal | None
) -> AsyncIterator[tuple[Any, bool]]:
    """A cluster or a runtime, which have the same `map`, and whether the job has run before."""
    if temporal and job:
        async with temporal.open(options) as cluster:
            yield cluster, await has_job(options, job)
    else:
        async with AgentRuntime(registry=agent.registry(), **options) as runtime:
            tops = [runtime.inspect(top).agent for top in runtime.root.children]
            if any(top != "map" for top in tops):
                raise ConfigError(f"run {runtime.run_id!r} is no job: use another --job or --run-id")
            yield runtime, bool(tops)


def _say_what_is_left(tally: Tally, limit: str | None, flags: Flags, temporal: Temporal | None) -> None:
    if limit and tally.exit_code():
        way_on = " Raise it and run this again for the rest." if flags.store else ""
        note(f"Stopped at the limit {limit}.{way_on}", "yellow")
    if tally.any_pending():
        where = f" with {temporal.flags()}" if temporal else ""
        how = f"`toolnexus pending {flags.store_flag()}` lists them; answer{where}, then run this again"
        note(f"Some items wait for an answer: {how if flags.store else 'with --store they could get one'}.", "yellow")
