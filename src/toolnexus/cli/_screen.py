"""Work under way, as a person sees it: a live tree on a terminal, and a line for each step anywhere else."""

import contextlib
import itertools
import sys
from collections.abc import AsyncIterator

import trio
from rich.console import Console
from rich.live import Live
from rich.text import Text

from .. import agents
from ._board import Board, describe_call, short_id
from ._terminal import open_console
from ._text import one_line, tokens

FRAME_SECONDS = 0.08
MAX_ROWS = 12
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


class Screen:
    """`apply` only takes note, and the next frame draws, so that a flood of events costs the terminal nothing.

    Where there is no animation, `log` gets the steps.
    """

    def __init__(self, console: Console, *, log: Console | None = None) -> None:
        self.board = Board()
        self._console, self._log = console, log

    def apply(self, event: agents.Event) -> None:
        self.board.apply(event)
        if self._log and not self._console.is_interactive and (step := describe_step(event)):
            self._log.print(f"{short_id(event.handle_id)}: {step}", soft_wrap=True)

    @contextlib.asynccontextmanager
    async def showing(self) -> AsyncIterator["Screen"]:
        """However the block ends, the tree is gone and the cursor is back."""
        async with trio.open_nursery() as nursery:
            if self._console.is_interactive:
                nursery.start_soon(self._animate)
            yield self
            nursery.cancel_scope.cancel()

    def print_tree(self) -> None:
        width = self._console.width if self._console.is_terminal else 120
        self._console.print(self.board.draw(MAX_ROWS, width=width))

    async def _animate(self) -> None:
        console = self._console
        await trio.sleep(FRAME_SECONDS)
        # What a tool prints goes above the tree, unless it is bound for another place than the tree's.
        with Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        ) as live:
            try:
                for spinner in itertools.cycle(SPINNER):
                    most = max(1, min(MAX_ROWS, console.height - 4))
                    live.update(self.board.draw(most, width=console.width, spinner=spinner), refresh=True)
                    await trio.sleep(FRAME_SECONDS)
            finally:
                live.update(Text(" "))


@contextlib.asynccontextmanager
async def progress() -> AsyncIterator[Screen]:
    """A screen on stderr, whose last tree stays."""
    console = open_console(stderr=True)
    async with Screen(console, log=console).showing() as screen:
        yield screen
    if console.is_interactive:
        screen.print_tree()


def describe_step(event: agents.Event) -> str | None:
    match event:
        case agents.ToolCallEvent():
            return describe_call(event.name, event.args)
        case agents.ToolResultEvent() if event.result.is_error:
            return one_line(f"{event.name} failed: {event.result.output}")
        case agents.HandoffEvent():
            return f"{event.agent} hands over to {event.to}"
        case agents.RetryEvent():
            return f"trying again: {one_line(str(event.error))}"
        case agents.DoneEvent(result=result):
            return f"{result.status}, {tokens(result.total_tokens, result.estimated_tokens, result.cost_usd)}"
    return None
