"""Work under way, as a person sees it: a live tree on a terminal, and a line for each step anywhere else."""

import contextlib
import sys
from collections.abc import AsyncIterator, Iterator

import trio
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from .. import agents
from ._board import Board, describe_call, short_id
from ._terminal import open_console
from ._text import clean, one_line, tokens

FRAME_SECONDS = 0.08
MAX_ROWS = 12
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


class Screen:
    """`apply` only takes note, and the next frame draws, so that a flood of events costs the terminal nothing.

    The text of the handle `speaker` is shown as it comes. Where there is no animation, `log` gets the steps.
    """

    def __init__(self, console: Console, *, log: Console | None = None, speaker: str | None = None) -> None:
        self.board = Board()
        self._console, self._log, self._speaker = console, log, speaker
        self._deltas: list[str] = []
        self._steps: list[str] = []  # held back during a pause
        self._tail = ""  # of the speaker's text, what is not printed for good yet
        self._live: Live | None = None
        self._paused = False
        self._frames = 0

    def apply(self, event: agents.Event) -> None:
        self.board.apply(event)
        if event.handle_id == self._speaker:
            match event:
                case agents.TextEvent():
                    self._deltas.append(event.delta)
                case agents.RetryEvent():
                    self._settle()
                    self._console.print(Text(f"(trying again, from the start of this reply: {_why(event)})", "dim"))
                case agents.ToolCallEvent() | agents.UsageEvent():
                    self._settle()
        if self._log and not self._console.is_interactive and (step := _step(event)):
            self._steps.append(f"{short_id(event.handle_id)}: {step}")
            if not self._paused:
                self._log_steps()

    @contextlib.asynccontextmanager
    async def showing(self) -> AsyncIterator["Screen"]:
        """However the block ends, the text is printed, the tree is gone and the cursor is back."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._animate)
                yield self
                nursery.cancel_scope.cancel()
        finally:
            self._clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the terminal to somebody else."""
        self._clear()
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
            self._log_steps()

    def print_tree(self) -> None:
        width = self._console.width if self._console.is_terminal else 120
        self._console.print(self.board.draw(MAX_ROWS, width=width))

    def _log_steps(self) -> None:
        if self._log and self._steps:
            self._log.print("\n".join(self._steps), soft_wrap=True)
            self._steps.clear()

    async def _animate(self) -> None:
        while True:
            await trio.sleep(FRAME_SECONDS)
            if not self._paused:
                self._draw()

    def _draw(self) -> None:
        if self._console.is_interactive and self._live is None:
            # What a tool prints goes above the tree, unless it is bound for another place than the tree's.
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
                redirect_stderr=sys.stderr.isatty(),
            )
            self._live.start()
        self._frames += 1
        self._print(self._take_rows())

    def _print(self, rows: list[Text]) -> None:
        """Print the rows for good, and under them what may still change."""
        with self._console as console:  # one write, so that nothing flickers
            if self._live:
                most = max(1, min(MAX_ROWS, console.height - 4))
                tree = self.board.draw(most, width=console.width, spinner=_SPINNER[self._frames % len(_SPINNER)])
                self._live.update(Group(Text(clean(self._tail)), tree) if self._tail else tree, refresh=True)
            if rows:
                console.print(Text("\n").join(rows))

    def _take_rows(self) -> list[Text]:
        """The rows of text that no later delta can change."""
        *lines, self._tail = (self._tail + "".join(self._deltas)).replace("\r\n", "\n").split("\n")
        self._deltas.clear()
        rows = [Text(clean(line)) for line in lines]
        if self._console.is_interactive and len(self._tail) > self._console.width // 2:
            # The extra character keeps the space that the text may end with.
            *full, last = Text(f"{clean(self._tail)}.").wrap(self._console, self._console.width)
            if full:
                rows, self._tail = rows + full, last.plain[:-1]
        return rows

    def _settle(self) -> None:
        """The reply is over."""
        rows = self._take_rows()
        if self._tail:
            rows.append(Text(clean(self._tail)))
            self._tail = ""
        if rows:
            self._print(rows)

    def _clear(self) -> None:
        if live := self._live:
            self._live = None
            live.update(Text(" "))
            live.stop()
        self._settle()


@contextlib.asynccontextmanager
async def progress() -> AsyncIterator[Screen]:
    """A screen on stderr, whose last tree stays."""
    console = open_console(stderr=True)
    async with Screen(console, log=console).showing() as screen:
        yield screen
    if console.is_interactive:
        screen.print_tree()


def _why(event: agents.RetryEvent) -> str:
    return one_line(str(event.error))


def _step(event: agents.Event) -> str | None:
    match event:
        case agents.ToolCallEvent():
            return describe_call(event.name, event.args)
        case agents.ToolResultEvent() if event.result.is_error:
            return one_line(f"{event.name} failed: {event.result.output}")
        case agents.RetryEvent():
            return f"trying again: {_why(event)}"
        case agents.DoneEvent(result=result):
            return f"{result.status}, {tokens(result.total_tokens, result.estimated_tokens)}"
    return None
