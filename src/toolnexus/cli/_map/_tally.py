"""How far a map has come."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ...agents import HandleView
from .._exit import exit_code
from .._report import limit_name
from .._terminal import note, open_console
from .._text import count, dollars, one_line, tokens
from ._input import Entry, Input
from ._table import problem_of


class Tally:
    """Counts the results of `rows` rows from each model, for the progress bar, the summary and the exit code."""

    whole_job: HandleView | None = None  # its spend has that of answers which are no longer in the results

    def __init__(self, source: Input, rows: int, models: int, progress: Progress) -> None:
        self._source, self._models, self._total, self._progress = source, models, rows * models, progress
        self._statuses: Counter[str] = Counter()
        self._limits: Counter[str] = Counter()  # how many rows each has stopped
        self._billed = self._estimated = self._unpriced = self._earlier = 0
        self._cost = self._cost_of_done = Decimal(0)
        self.first_problem = ""
        self._started = time.monotonic()
        self._bar = progress.add_task("", total=self._total)

    def add(self, entry: Entry, line: str, *, is_new: bool) -> None:
        self._earlier += not is_new
        self._count(entry, line)
        if self._progress.disable:
            return
        finished = self._statuses.total()
        failed = finished - self._statuses["done"] - self._statuses["stale"] - self._statuses["pending"]
        rate = (finished - self._earlier) / max(time.monotonic() - self._started, 1e-3)
        projected = f" of ~{dollars(cost)}" if (cost := self._projected(self._total)) else ""
        about = f"{rate:,.1f}/s · {self._spend()}{projected} · {failed:,} failed"
        self._progress.update(self._bar, completed=finished, description=about)

    def _count(self, entry: Entry, line: str) -> None:
        result = json.loads(line)
        cost = Decimal(str(result.get("cost_usd") or 0))
        self._statuses[result["status"]] += 1
        self._billed += result["total_tokens"]
        self._estimated += result["estimated_tokens"]
        self._unpriced += result.get("cost_usd") is None and bool(result["turns"] or result["status"] == "done")
        self._cost += cost
        self._cost_of_done += cost * (result["status"] == "done")
        if result["limit"]:
            self._limits[result["limit"]] += 1
        if not self.first_problem and (result["status"] == "error" or result["limit"] == "output"):
            where = f"{self._source.layout.unit} {entry.row.number}{f' (key {entry.key!r})' if entry.key else ''}"
            self.first_problem = f"The first error, at {where}: {one_line(problem_of(result) or '', 1000)}"

    def _spend(self) -> str:
        return tokens(self._billed, self._estimated, None if self._unpriced else self._cost)

    def _projected(self, prompts: int) -> Decimal | None:
        """What so many will have cost, if the rest cost as much as those that are done."""
        if self._unpriced or not self._statuses["done"]:
            return None
        return self._cost + self._cost_of_done / self._statuses["done"] * (prompts - self._statuses.total())

    def any_pending(self) -> bool:
        return bool(self._statuses["pending"])

    def print_summary(self) -> None:
        parts = [f"{number:,} {status}" for status, number in (+self._statuses).most_common()]
        if left := self._total - self._statuses.total():
            parts.append(f"{left:,} left")
        earlier = f", {self._earlier:,} of them done before" * bool(self._earlier)
        spend = f"{self._spend()}, {time.monotonic() - self._started:,.1f} s"
        note(f"{count(self._total, 'item')}{earlier}: {', '.join(parts)}. {spend}.", "")
        if (job := self.whole_job) and job.tokens + job.estimated_tokens > self._billed + self._estimated:
            spent = tokens(job.tokens, job.estimated_tokens, job.cost_usd)
            note(f"In all its runs the job has spent {spent}, which is what a cap counts.", "")
        if self._statuses.total() < (every := self._source.prompts * self._models) and (cost := self._projected(every)):
            note(f"At this rate, all {every:,} cost about {dollars(cost)}.", "")
        for limit, rows in self._limits.items():
            note(f"{count(rows, 'item')} stopped at the limit {limit_name(limit)}.", "yellow")
        if self.first_problem:
            note(self.first_problem, "red")

    def exit_code(self) -> int:
        """That of an error if there was one, else of pending, else of incomplete."""
        codes = {exit_code(status) for status in +self._statuses if status not in ("done", "stale")}
        if self._statuses.total() < self._total:
            codes.add(exit_code("incomplete"))
        return min(codes, default=0)


@contextlib.contextmanager
def open_tally(source: Input, rows: int, models: int) -> Iterator[Tally]:
    """Show the bar if stderr is a terminal and, however the block ends, the summary."""
    console = open_console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    is_shown = console.is_interactive
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown)
    tally = Tally(source, rows, models, progress)
    try:
        with progress if is_shown else contextlib.nullcontext():
            yield tally
    finally:
        tally.print_summary()
