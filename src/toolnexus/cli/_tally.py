"""How far a map has come."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..agents import MapItem
from ._exit import exit_code
from ._terminal import note, open_console
from ._text import count, one_line, tokens


class Tally:
    """Counts the items for the progress bar, the summary and the exit code. `earlier` of them were done before."""

    def __init__(self, total: int, earlier: int, progress: Progress) -> None:
        self._total, self._earlier, self._progress = total, earlier, progress
        self._statuses: Counter[str] = Counter()
        self._billed = self._estimated = 0
        self._first_error = ""
        self._started = time.monotonic()
        self._bar = progress.add_task("", total=total)

    def add(self, item: MapItem[Any]) -> None:
        result = item.result
        self._statuses[result.status] += 1
        self._billed += result.total_tokens
        self._estimated += result.estimated_tokens
        if result.status == "error" and not self._first_error:
            self._first_error = f"The first error, at index {item.index}: {one_line(result.text, 1000)}"
        finished = self._statuses.total()
        failed = finished - self._statuses["done"] - self._statuses["pending"]
        rate = max(0, finished - self._earlier) / max(time.monotonic() - self._started, 1e-3)
        about = f"{rate:,.1f}/s · {tokens(self._billed, self._estimated)} · {failed:,} failed"
        self._progress.update(self._bar, completed=finished, description=about)

    def any_pending(self) -> bool:
        return "pending" in self._statuses

    def print_summary(self) -> None:
        parts = [f"{number:,} {status}" for status, number in self._statuses.most_common()]
        if left := self._total - self._statuses.total():
            parts.append(f"{left:,} left")
        earlier = f", {self._earlier:,} of them done before" * bool(self._earlier)
        spend = f"{tokens(self._billed, self._estimated)}, {time.monotonic() - self._started:,.1f} s"
        note(f"{count(self._total, 'item')}{earlier}: {', '.join(parts)}. {spend}.", "")
        if self._first_error:
            note(self._first_error, "red")

    def exit_code(self) -> int:
        """That of an error if there was one, else of pending, else of incomplete."""
        codes = {exit_code(status) for status in self._statuses if status != "done"}
        if self._statuses.total() < self._total:
            codes.add(exit_code("incomplete"))
        return min(codes, default=0)


@contextlib.contextmanager
def open_tally(total: int, earlier: int) -> Iterator[Tally]:
    """Show the bar if stderr is a terminal and, however the block ends, the summary."""
    console = open_console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    tally = Tally(total, earlier, progress)
    try:
        with progress if console.is_interactive else contextlib.nullcontext():
            yield tally
    finally:
        tally.print_summary()
