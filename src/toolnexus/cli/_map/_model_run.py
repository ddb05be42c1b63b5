"""A job's work with one model: first the answers that the store has, and then a map over the other rows."""

import contextlib
import os
import time
from array import array
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec
import trio

from ... import ConfigError, Document, Image
from ...agents import Agent, AgentRuntime, MapItem, RunOptions
from .._flags import Flags
from .._report import result_fields
from .._team import Team
from .._temporal import Temporal
from .._terminal import note
from .._text import count
from ._batching import Mode, rows_at_once, up_to_last_unfinished, was_cancelled
from ._brake import Brake
from ._dry_run import llm_of
from ._input import Entry, Input
from ._places import is_stream
from ._prompts import Prompts
from ._results import Results, unsent
from ._scores import Score
from ._tally import Tally
from ._voting import Votes

DEFAULT_CONCURRENCY = 32
# A table is written whole each time, so a large one is written seldom enough to take a twentieth of the time.
SAVE_EVERY_SECONDS = 10
WORK_PER_SAVE = 20
_RECIPE = "another soul, model, output or set of tools"


@attrs.frozen(kw_only=True)
class Job:
    """What the command line asks for. With `is_default_store`, the user named no store, and it lies beside `out`."""

    name: str | None
    out: str
    flags: Flags
    temporal: Temporal | None
    is_default_store: bool
    attachments: list[Image | Document]  # those that go with every prompt
    retries: int
    samples: int
    expect: Sequence[str]
    overwrite: bool
    again: str | None  # the flag, if any, by which rows that have an answer are asked again
    keep_stale: bool
    dry_run: bool
    batch: Mode


class ModelRun:
    """All models share the job in the store, and so its caps."""

    limit: str | None = None  # the cap that ended the map

    def __init__(
        self,
        job: Job,
        team: Team,
        agent: Agent[Any],
        options: RunOptions,
        source: Input,
        chosen: Sequence[int],
        results: Results,
        model: str | None,
    ) -> None:
        self._job, self._agent, self._source, self._chosen, self._results = job, agent, source, chosen, results
        self.model, self.llm = model, attrs.evolve(job.flags, model=model or job.flags.model).llm(team)
        self._options: RunOptions = {**options, "llm": self.llm}
        self._unattributed: set[int] = set()  # the positions of rows whose answer a comparison cannot use
        self._to_map = array("L")

    async def prepare(self, *, job_exists: bool) -> None:
        """Give the rows the answers that the job has, and say how many are stale. Nothing is spent or written."""
        job = self._job
        if job_exists and job.temporal:
            self._results.keep_earlier_answers()
        elif job_exists:
            stale = await self._recall()
            rows, verb = count(stale, "row"), "Would ask" if job.dry_run else "Asking"
            if stale and job.keep_stale:
                whose = f" for {self.model}" if self.model else ""
                note(f"Keeping the answers of {_RECIPE} in {rows}{whose}, which are marked stale.", "yellow")
            elif stale and self.model:  # it may be new to the job, and then nothing is asked again
                note(f"{verb} {self.model} about {rows}, whose answers so far came from {_RECIPE}.", "yellow")
            elif stale:
                note(f"{verb} {rows} again, whose answers came from {_RECIPE}.", "yellow")
                note("The job keeps those answers, so going back is free, and --keep-stale uses them.", "yellow")

    async def _recall(self) -> int:
        """Return how many of the chosen rows have only a stale answer."""
        job, stale = self._job, bytearray(self._source.prompts)
        prompts = Prompts(self._agent, self._source, range(self._source.prompts), job.samples, job.attachments)
        options = {"job": job.name, "key": prompts.key_of_last, "keep_stale": True}
        votes = Votes(job.samples)
        fills_rows = job.dry_run or not is_stream(job.out)  # a stream cannot take a line back, so it waits for the map
        shows_stale = job.keep_stale or (job.again == "--restart" and not self.model)
        async with self._open() as runtime, runtime.recall(self._agent, prompts, **options) as items:
            async for item in items:
                entry, sample = prompts.row_of(item.index)
                assert entry.position is not None
                stale[entry.position] |= item.stale
                votes.give_up_on_others(entry.id)
                if self.model and item.recipe is None:  # it was stored with no recipe, and may be any model's
                    self._unattributed.add(entry.position)
                elif (
                    fills_rows
                    and (shows_stale or not item.stale)
                    and (result := votes.add(entry.id, sample, _fields(item)))
                ):
                    self._results.set(entry, self.model, result)
        return sum(stale[position] for position in self._chosen)

    def unanswered(self) -> Sequence[int]:
        """The positions of the rows that the model is to be asked about."""
        if self._job.again:
            return self._chosen
        return array("L", (at for at in self._chosen if not self._results.line(self._source.at(at), self.model)))

    def count_earlier(self, tally: Tally) -> None:
        """Count the chosen rows that have their result, and leave the others for the map."""
        for position in self._chosen:
            entry = self._source.at(position)
            # A cluster knows a row by its place, and a map tells equal prompts apart by their order.
            needs_map = self._job.again or self._job.temporal or self._source.has_twin(entry)
            if not needs_map and (line := self._results.line(entry, self.model)):
                tally.add(entry, line, is_new=False)
            else:
                self._to_map.append(position)

    async def ask(self, tally: Tally) -> str | None:
        """Return the cause if the job has to stop, since every row would fail."""
        job, results, budget = self._job, self._results, self._job.flags.budget
        concurrency = budget.max_concurrent or DEFAULT_CONCURRENCY
        if job.batch and not budget.max_concurrent:  # a cap is divided among that many
            concurrency = min(rows_at_once(self._agent), max(len(self._to_map) * job.samples, concurrency))
        brake = Brake(concurrency)

        def settle(entry: Entry, result: Mapping[str, Any]) -> None:
            earlier, line = results.set(entry, self.model, result)
            tally.add(entry, line, is_new=line != earlier)

        def fail(entry: Entry, reason: str) -> None:
            settle(entry, unsent("error", reason))

        # A cluster and a batch take all prompts before they run any, so these cannot be held back.
        held_by = None if job.temporal or job.batch else brake
        prompts = Prompts(self._agent, self._source, self._to_map, job.samples, job.attachments, fail, held_by)
        options: dict[str, Any] = {"concurrency": concurrency, "budget": budget, "retries": job.retries}
        if job.name:
            options |= {"job": job.name, "keep_stale": job.keep_stale}
        if job.name and not job.temporal:
            options["key"] = prompts.key_of_last
            options["partial"] = len(self._chosen) < self._source.prompts
            options["again"] = lambda _prompt: job.again or prompts.position_of_last() in self._unattributed
        next_save, is_recipe_known = time.monotonic() + SAVE_EVERY_SECONDS, not job.temporal
        votes = Votes(job.samples)
        async with self._open(tally) as runner, runner.map(self._agent, self._fed(prompts, runner), **options) as items:
            async for item in items:
                if job.batch == "cancel" and was_cancelled(item.result):
                    continue
                if not is_recipe_known and item.recipe and not item.stale:
                    is_recipe_known = True
                    if dropped := results.drop_other_recipes(item.recipe):
                        note(f"The answers in {count(dropped, 'row')} came from {_RECIPE}.", "yellow")
                entry, sample = prompts.row_of(item.index)
                if result := votes.add(entry.id, sample, _fields(item)):
                    settle(entry, result)
                brake.note(item.result, failed_before=results.failed_before(entry))
                if brake.cause is not None:
                    break
                if (started := time.monotonic()) > next_save:
                    await trio.to_thread.run_sync(results.write_table)
                    took = time.monotonic() - started
                    next_save = started + took + max(SAVE_EVERY_SECONDS, took * WORK_PER_SAVE)
        self.limit = items.limit
        return brake.cause

    def _fed(self, prompts: Prompts, runner: Any) -> AsyncIterable[Any]:
        if self._job.batch != "cancel":
            return prompts
        return up_to_last_unfinished(prompts, runner, self.model in (None, self._job.flags.model))

    def score(self, expected: Mapping[str, str], schema: Mapping[str, Any] | None) -> Score:
        name = self.model or llm_of(self._agent, self.llm).model or os.environ.get("TOOLNEXUS_MODEL")
        score = Score(name or "the workers'", expected, schema)
        for entry in map(self._source.at, self._chosen):
            if line := self._results.line(entry, self.model):
                score.add(entry, line, self._source.layout)
        return score

    @contextlib.asynccontextmanager
    async def _open(self, tally: Tally | None = None) -> AsyncIterator[Any]:
        """A cluster or a runtime, which have the same `map`. At the end, `tally` gets the whole job's spend."""
        if self._job.temporal:
            async with self._job.temporal.open(self._options) as cluster:
                yield cluster
            return
        async with AgentRuntime(registry=self._agent.registry(), **self._options) as runtime:
            if any(runtime.inspect(top).agent != "map" for top in runtime.root.children):
                raise ConfigError(f"run {runtime.run_id!r} is no job: use another --job or --run-id")
            try:
                yield runtime
            finally:
                if tally and self._job.name and len(jobs := runtime.root.children) == 1:
                    tally.whole_job = runtime.inspect(jobs[0])


def _fields(item: MapItem[Any]) -> dict[str, Any]:
    fields = result_fields(item.result) | {"recipe": item.recipe, "handle_ids": [item.handle_id]}
    if item.stale:
        fields["status"] = "stale"
    if item.stale and fields["output"] is None:
        with contextlib.suppress(ValueError):  # an answer that no longer fits may still have some of the fields
            fields["output"] = msgspec.json.decode(item.result.text, type=dict[str, Any])
    return fields
