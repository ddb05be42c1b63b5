"""One run of a job: from the rows, through a runtime or a cluster, to the results."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import trio

from ... import ConfigError
from ...agents import Agent, RunOptions
from ...stores import StoreError
from .._report import limit_name
from .._team import Team, cap_invalid_outputs
from .._terminal import note
from .._text import one_line
from ._batching import put_own_models_in_mode, showing_progress
from ._dry_run import print_plan
from ._input import Input
from ._model_run import Job, ModelRun
from ._notes import report_input
from ._places import is_stream
from ._results import Results
from ._scores import check_expected, print_scores
from ._table import table_for
from ._tally import Tally, open_tally


async def run_job(job: Job, team: Team, source: Input, chosen: Sequence[int]) -> int:
    """Run the rows at the positions `chosen`, and return the exit code."""
    async with job.flags.open(team, needs_model=not (job.temporal or job.dry_run)) as (agent, options):
        cap_invalid_outputs(agent)
        put_own_models_in_mode(agent, job.batch)
        output = _output_of(agent)
        schema, models = output.schema if output else None, _models(job, team, agent)
        expected = check_expected(job.expect, schema, source.layout)
        table = table_for(job.out, source, schema, models, voted=job.samples > 1, expected=expected)
        results = Results(job.out, table, source, models, agent=agent.name, job=job.name)
        with contextlib.closing(results):
            exists = await _exists(job, options)
            if job.batch == "cancel" and not exists:
                raise ConfigError("there is no job to cancel: add --cancel to the command that started it")
            results.check_owner(job.flags.store, job_exists=exists, overwrite=job.overwrite)
            report_input(source)
            runs = [ModelRun(job, team, agent, options, source, chosen, results, model) for model in models]
            for run in runs:
                await run.prepare(job_exists=exists)
            if job.dry_run:
                plans = [(run.model, run.llm, run.unanswered()) for run in runs]
                await print_plan(agent, source, len(chosen), job.samples, plans, table)
                return 0
            with results.writing():
                if job.name and (exists or not job.is_default_store):
                    note(f"{'Carrying on' if exists else 'Starting'} the job {job.name}")
                code = await _ask(job, runs, source, len(chosen))
            if expected:
                scores = [run.score(expected, schema) for run in runs]
                print_scores(scores, expected, stderr=is_stream(job.out))
            return code


def _models(job: Job, team: Team, agent: Agent[Any]) -> list[str | None]:
    """Those to compare, or else only `None`."""
    if len(job.flags.models) < 2:
        return [None]
    if all(definition.model for definition in agent.registry().values()):
        raise ConfigError(f"the agent {agent.name!r} names its own model, so --model has nothing to compare")
    if team.llm.price and not team.llm.model:
        note("The price under [llm] is used for every model. To keep it to one, set model there too.", "yellow")
    return list(job.flags.models)


async def _exists(job: Job, options: RunOptions) -> bool:
    if not job.name:
        return False
    store: Any = options["store"]
    run_id = f"{job.name}/0" if job.temporal else options["run_id"]
    try:
        return any(run.run_id == run_id for run in await store.runs(prefix=run_id))
    except StoreError:  # there is no store yet, or the map is about to say what is wrong with it
        return False


async def _ask(job: Job, runs: Sequence[ModelRun], source: Input, rows: int) -> int:
    try:
        with contextlib.redirect_stdout(sys.stderr), showing_progress(), open_tally(source, rows, len(runs)) as tally:
            for run in runs:
                run.count_earlier(tally)
            for run in runs:
                if (cause := await run.ask(tally)) is not None:
                    tally.first_problem = ""  # the cause is about to be shown
                    break
    except* trio.Cancelled:
        note(f"Interrupted.{_way_on(job, 'Run')}", "yellow")
        if job.batch and job.name:
            note("Batches that were sent go on, and are billed. To stop them, add --cancel.", "yellow")
        raise
    if cause is not None:
        note(f"Stopped, since every row would fail like this: {one_line(cause, 2000)}", "red")
        note(f"Put that right.{_way_on(job, 'Then run')}", "")
        return 1
    if job.batch == "cancel":
        note("Run this without --cancel to do the rows that are left.", "")
        return 0
    _say_what_is_left(job, tally, next(filter(None, (run.limit for run in runs)), None))
    return tally.exit_code()


def _way_on(job: Job, verb: str) -> str:
    if job.name and job.again:
        return f" Rows with no new answer keep their old one, and {job.again} would ask all of them again."
    return f" {verb} this again to carry on." if job.name else ""


def _say_what_is_left(job: Job, tally: Tally, limit: str | None) -> None:
    flags = job.flags
    if limit and tally.exit_code():
        note(f"Stopped at the limit {limit_name(limit)}.{_way_on(job, 'Raise it, and run')}", "yellow")
    if tally.any_pending():
        where = f" with {job.temporal.flags()}" if job.temporal else ""
        how = f"`toolnexus pending {flags.store_flag()}` lists them; answer{where}, then run this again"
        how = how if flags.store else "with --store they could get one"
        note(f"Some items wait for an answer: {how}.", "yellow")


def _output_of(agent: Agent[Any]) -> Any:
    """The table has one set of columns, so whoever answers after a handoff must fill them."""
    first = agent.registry()[agent.name]
    for each in first.family().values() if first.output else ():
        if first.output and (each.output and each.output.schema) != first.output.schema:
            raise ConfigError(f"{agent.name} can hand off to {each.name}, so give both the same output")
    return first.output
