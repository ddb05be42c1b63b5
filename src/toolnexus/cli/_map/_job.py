"""One run of a job: from the rows, through a runtime or a cluster, to the results."""

import contextlib
import hashlib
import itertools
import sys
import time
from collections.abc import AsyncIterator
from typing import Any, cast

import attrs
import trio

from ... import ConfigError, Document, Image
from ...agents import Agent, AgentRuntime, MapItem, RunOptions
from ...stores import SqliteStore
from .._flags import Flags
from .._report import limit_name
from .._team import Team, cap_invalid_outputs
from .._temporal import Temporal, has_job
from .._terminal import note
from .._text import count, one_line
from ._brake import Brake
from ._dry_run import print_plan
from ._fit import Fit
from ._input import SAVE_FORMULAS, Input
from ._results import Results
from ._table import table_for
from ._tally import Tally, open_tally

DEFAULT_CONCURRENCY = 32
SKIPPED_SHOWN = 5
# A table is written whole each time, so a large one is written seldom enough to take a twentieth of the time.
SAVE_EVERY_SECONDS = 10
WORK_PER_SAVE = 20


@attrs.frozen(kw_only=True)
class Job:
    """What the command line asks for. With `is_default_store`, the user named no store, and it lies beside `out`."""

    name: str | None
    out: str
    flags: Flags
    temporal: Temporal | None
    is_default_store: bool
    attachments: list[Image | Document]
    retries: int
    limit: int | None
    overwrite: bool
    restart: bool
    dry_run: bool

    async def run(self, team: Team, source: Input) -> int:
        """Return the exit code."""
        total = min(self.limit or source.prompts, source.prompts)
        async with self.flags.open(team, needs_model=not (self.temporal or self.dry_run)) as (agent, options):
            cap_invalid_outputs(agent)
            definition = agent.registry()[agent.name]
            output, fit = definition.output, Fit(definition, asks_again=not self.temporal)
            table = table_for(self.out, source, output.schema if output else None)
            attached = ", ".join(f"{it.name} {hashlib.sha256(it.data).hexdigest()[:16]}" for it in self.attachments)
            results = Results(self.out, table, source, fit, agent=agent.name, job=self.name, attached=attached)
            results.read_earlier(overwrite=self.overwrite, restart=self.restart)
            _report_rows_above_header(source)
            _report_skipped(source)
            _report_unsaved_formulas(source)
            # With no --store, version 0.1 asked every row again, and scripts that pass --overwrite count on that.
            restart = self.restart or (self.overwrite and self.is_default_store and results.kept == source.prompts)
            if restart:
                self._say_what_is_forgotten(results.kept)
                results.forget()
            elif self.is_default_store and not await trio.Path(f"{self.out}.db").exists():
                results.start_afresh(self.flags.store, overwrite=self.overwrite)  # a dry run opens no store to ask
            else:
                fit.report()
            if self.dry_run:
                await print_plan(agent, self.flags.llm(team), source, total, table)
                return 0
            if restart and self.name:
                await _delete(cast(SqliteStore, options["store"]), self.name)
            async with self._open_runner(agent, options) as (runner, resuming):
                if not resuming:
                    results.start_afresh(self.flags.store, overwrite=self.overwrite)
                with results.writing():
                    if self.name and (resuming or not self.is_default_store):
                        note(f"{'Carrying on' if resuming else 'Starting'} the job {self.name}")
                    return await self._map(runner, agent, source, total, results)

    @contextlib.asynccontextmanager
    async def _open_runner(self, agent: Agent[Any], options: RunOptions) -> AsyncIterator[tuple[Any, bool]]:
        """A cluster or a runtime, which have the same `map`, and whether the job has run before."""
        if self.temporal and self.name:
            async with self.temporal.open(options) as cluster:
                yield cluster, await has_job(options, self.name)
        else:
            async with AgentRuntime(registry=agent.registry(), **options) as runtime:
                tops = [runtime.inspect(top).agent for top in runtime.root.children]
                if any(top != "map" for top in tops):
                    raise ConfigError(f"run {runtime.run_id!r} is no job: use another --job or --run-id")
                yield runtime, bool(tops)

    async def _map(self, runner: Any, agent: Agent[Any], source: Input, total: int, results: Results) -> int:
        budget = self.flags.budget
        concurrency = budget.max_concurrent or DEFAULT_CONCURRENCY
        brake = Brake(concurrency)
        # A cluster takes all prompts before it runs any, so they cannot be held back.
        prompts = _Prompts(source, total, self.attachments, None if self.temporal else brake)
        options = {"concurrency": concurrency, "budget": budget, "retries": self.retries, "job": self.name}
        if self.name and not self.temporal:
            options["key"] = prompts.key_of_last
        next_save, has_compared_soul = time.monotonic() + SAVE_EVERY_SECONDS, False
        try:
            with contextlib.redirect_stdout(sys.stderr), open_tally(source, total) as tally:
                async with runner.map(agent, prompts, **options) as items:
                    async for item in items:
                        entry, earlier, line = results.add(item.index, item.result)
                        tally.add(entry, earlier, line)
                        if earlier is None or item.result.status != "done":
                            brake.note(item.result, failed_before=entry.id in results.failed_before)
                        elif not has_compared_soul:
                            _warn_of_another_soul(agent, item)
                            has_compared_soul = True
                        if brake.cause:
                            tally.first_problem = ""  # the cause is about to be shown
                            break
                        if (started := time.monotonic()) > next_save:
                            await trio.to_thread.run_sync(results.write_table)
                            took = time.monotonic() - started
                            next_save = started + took + max(SAVE_EVERY_SECONDS, took * WORK_PER_SAVE)
        except* trio.Cancelled:
            note(f"Interrupted.{self._way_on('Run')}", "yellow")
            raise
        if brake.cause:
            note(f"Stopped, since every row would fail like this: {one_line(brake.cause, 2000)}", "red")
            note(f"Put that right.{self._way_on('Then run')}", "")
            return 1
        self._say_what_is_left(tally, items.limit)
        return tally.exit_code()

    def _way_on(self, verb: str) -> str:
        if not self.name:
            return ""
        flags = " or ".join(["--restart"] * self.restart + ["--overwrite"] * self.overwrite)
        return f" {verb} this again{f' without {flags}' if flags else ''} to carry on."

    def _say_what_is_forgotten(self, answers: int) -> None:
        if answers:
            flag = "--restart" if self.restart else "--overwrite on a finished job"
            what = f"the {count(answers, 'answer')} already paid for in {self.out}"
            verb = "would forget" if self.dry_run else "forgets"
            note(f"{flag} {verb} {what}. Without that flag, a job keeps its answers.", "yellow")

    def _say_what_is_left(self, tally: Tally, limit: str | None) -> None:
        flags = self.flags
        if limit and tally.exit_code():
            note(f"Stopped at the limit {limit_name(limit)}.{self._way_on('Raise it, and run')}", "yellow")
        if tally.any_pending():
            where = f" with {self.temporal.flags()}" if self.temporal else ""
            how = f"`toolnexus pending {flags.store_flag()}` lists them; answer{where}, then run this again"
            how = how if flags.store else "with --store they could get one"
            note(f"Some items wait for an answer: {how}.", "yellow")


@attrs.define
class _Prompts:
    """The first `total` prompts. It has a length, so that the map knows when a budget has just sufficed."""

    source: Input
    total: int
    attachments: list[Image | Document]
    brake: Brake | None
    _key: str | None = None

    def __len__(self) -> int:
        return self.total

    async def __aiter__(self) -> AsyncIterator[Any]:
        for entry, line in map(self.source.at, range(self.total)):
            if self.brake and line is None:
                await self.brake.admit()
            self._key = entry.key
            yield [entry.prompt, *self.attachments] if self.attachments else entry.prompt

    def key_of_last(self, _prompt: object) -> str | None:
        return self._key


async def _delete(store: SqliteStore, job: str) -> None:
    """Delete the job's run, if there is one. Raises `RunLocked` while another process has it."""
    await (await store.open(job)).aclose()  # this also makes the store, if there is none yet
    if any(run.run_id == job for run in await store.runs(prefix=job)):
        await store.delete(job)


def _report_rows_above_header(source: Input) -> None:
    """A row there that is as full as the header may be data, and the header only a row that has the wanted words."""
    layout = source.layout
    above = itertools.takewhile(lambda entry: entry.row.number < (layout.header or 0), (e for e, _ in source.all()))
    if any(sum(map(bool, entry.row.cells)) >= sum(map(bool, layout.columns)) > 1 for entry in above):
        note(f"The header is taken to be {layout.unit} {layout.header}. The rows above it are not run.", "yellow")


def _report_skipped(source: Input) -> None:
    if skipped := source.rows - source.prompts:
        note(f"Skipping {count(skipped, 'row')} (--no-skip sends them, if they have any text):", "yellow")
        for entry in itertools.islice((entry for entry, _ in source.settled() if entry.skipped), SKIPPED_SHOWN):
            note(f"  {source.layout.unit} {entry.row.number}: {entry.skipped}", "yellow")
        if skipped > SKIPPED_SHOWN:
            note(f"  and {skipped - SKIPPED_SHOWN:,} more, which have the status skipped in the results", "yellow")


def _report_unsaved_formulas(source: Input) -> None:
    rows = (entry.row for entry, _ in source.all() if entry.row.unsaved) if source.layout.sheet else iter(())
    if first := next(rows, None):
        number = count(len(first.unsaved) + sum(len(row.unsaved) for row in rows), "formula")
        note(f"No result is saved with {number}, the first in row {first.number}: {SAVE_FORMULAS}.", "yellow")


def _warn_of_another_soul(agent: Agent[Any], item: MapItem[Any]) -> None:
    """Whoever has just improved the soul would otherwise wonder why the answers are the same."""
    soul = next((message["content"] for message in item.result.messages[:1] if message["role"] == "system"), None)
    if item.result.messages and soul != (agent.registry()[agent.name].soul or None):
        note("The soul has changed since rows were answered. They are kept: --restart asks them again.", "yellow")
