"""`toolnexus map`."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import attrs
import click

from .. import ConfigError
from ..agents import AgentRuntime
from ._flags import Flags, shared_flags
from ._prompts import Prompts, open_prompts
from ._results import open_results, result_fields
from ._running import exit_code, run_to_exit
from ._tally import open_tally
from ._team import Team, load_team
from ._temporal import Temporal, check_map_flags, has_job, temporal_flags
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
    if temporal:
        check_map_flags(flags)
    for other in filter(None, (file, team, flags.store)):
        if out != "-" and os.path.realpath(out) == os.path.realpath(other):
            raise ConfigError(f"--out {out} is a file that this command reads: choose another")
    loaded = load_team(team)
    with open_prompts(file, column=column, template=template, format=format) as prompts:
        if flags.store:
            job = job or default_job(team, out)
            flags = attrs.evolve(flags, run_id=flags.run_id or job)
        run_to_exit(lambda: _map(loaded, prompts, out, job, retries, overwrite, temporal, flags))


def default_job(team: str, out: str) -> str:
    """The same for the same team and results file. Any other would be handed answers that are not its own."""
    places = os.fsencode(f"{os.path.abspath(team)}\0{os.path.abspath(out)}")
    return f"{'stdout' if out == '-' else Path(out).stem}-{hashlib.sha256(places).hexdigest()[:8]}"


async def _map(
    team: Team,
    prompts: Prompts,
    out: str,
    job: str | None,
    retries: int,
    overwrite: bool,
    temporal: Temporal | None,
    flags: Flags,
) -> int:
    concurrency = flags.budget.max_concurrent or DEFAULT_CONCURRENCY
    async with flags.open(team, needs_model=not temporal) as (agent, options), contextlib.AsyncExitStack() as stack:
        runtime: Any  # the two have the same `map`
        if temporal and job:
            runtime, resuming = await stack.enter_async_context(temporal.open(options)), await has_job(options, job)
        else:
            runtime = await stack.enter_async_context(AgentRuntime(registry=agent.registry(), **options))
            resuming = bool(runtime.root.children)
        with open_results(out, prompts, agent=agent.name, job=job, resuming=resuming, overwrite=overwrite) as results:
            if job:
                note(f"{'Carrying on' if resuming else 'Starting'} the job {job}")
            with contextlib.redirect_stdout(sys.stderr), open_tally(len(prompts), len(results.kept)) as tally:
                async with runtime.map(
                    agent, prompts, concurrency=concurrency, budget=flags.budget, retries=retries, job=job
                ) as items:
                    async for item in items:
                        fields = result_fields(item.result)
                        results.write(item.index, item.prompt, fields)
                        tally.add(item.index, fields)
        code = tally.exit_code()
        if items.limit and code != exit_code("done"):
            note(
                f"Stopped at the limit {items.limit}." + " Raise it and run this again for the rest." * bool(job),
                "yellow",
            )
        if tally.count("pending"):
            where = f" with {temporal.flags()}" if temporal else ""
            how = f"`toolnexus pending {flags.store_flag()}` lists them; answer{where}, then run this again"
            note(f"Some items wait for an answer: {how if job else 'with --store they could get one'}.", "yellow")
    return code
