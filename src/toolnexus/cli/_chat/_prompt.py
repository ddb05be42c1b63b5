"""The keyboard with a prompt line that stays live. This is trio's side of it, and `_editor.py` is the thread's."""

import asyncio
import contextlib
import functools
import io
import math
import re
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from typing import IO, cast

import trio
from prompt_toolkit.completion import Completer
from prompt_toolkit.formatted_text import ANSI, StyleAndTextTuples, to_formatted_text
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from .._text import clean
from ._editor import Editor
from ._keyboard import Key, Keyboard
from ._markdown import Row

_STYLE = re.compile(r"(\x1b\[[0-9;]*m)")


class LivePrompt(Keyboard):
    """What is printed on `console` appears above the prompt line."""

    def __init__(self, loop: asyncio.AbstractEventLoop, history: Iterable[str], completer: Completer) -> None:
        super().__init__()
        self._loop = loop
        self._calls: deque[Callable[[], object]] = deque()  # for the editor's thread to make
        self._to_trio: Callable[..., None] = trio.lowlevel.current_trio_token().run_sync_soon
        self.editor = Editor(history, completer, lambda item: self._to_trio(self.put, item))
        above = cast(IO[str], _Above(lambda text: self._to_editor(self.editor.print, text)))
        self.console = Console(file=above, force_terminal=True, markup=False, emoji=False, highlight=False)

    async def read_prompt(self) -> str | Key:
        if not self.typed.statistics().current_buffer_used:
            self._to_editor(self.editor.set_busy, False)
        return await super().read_prompt()

    async def read_answer(self, request: Text, question: str, keys: Collection[str]) -> str | Key:
        send, answers = trio.open_memory_channel[str | Key](math.inf)
        with self.console.capture() as printed:
            if request:
                self.console.print(request, soft_wrap=True)
        on_answer = functools.partial(self._to_trio, send.send_nowait)
        self._to_editor(self.editor.ask, printed.get(), question, keys, on_answer)
        try:
            return await answers.receive()
        finally:
            self._to_editor(self.editor.close_question)

    def set_busy(self) -> None:
        self._to_editor(self.editor.set_busy, True)

    def update(self, done: list[Row], status: list[Row]) -> None:
        """In one frame, print `done` for good, and replace the rows that stand just above the prompt line."""
        with self.console.capture() as printed:
            self.console.print(Segments(each for row in done for each in (*row, Segment.line())), crop=False)
        fragments: StyleAndTextTuples = []
        for row in status:
            fragments += [*((_in_prompt_toolkit(each.style), each.text) for each in row), ("", "\n")]
        self._to_editor(self.editor.update, printed.get(), fragments[:-1])

    def _to_editor(self, fn: Callable[..., object], *args: object) -> None:
        """The editor is woken once trio's current task has paused, so that it draws once for all that task's calls."""
        self._calls.append(functools.partial(fn, *args))
        self._to_trio(self.wake_editor, idempotent=True)

    def wake_editor(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._make_calls)

    def _make_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()


@contextlib.asynccontextmanager
async def open_live_prompt(history: Iterable[str], completer: Completer) -> AsyncIterator[LivePrompt]:
    """However the block ends, it waits for the editor's thread, which restores the terminal."""
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        prompt, over = LivePrompt(loop, history, completer), asyncio.Event()

        async def edit() -> None:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(loop.run_until_complete, prompt.editor.run(over))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(edit)
            try:
                with (  # what a tool prints goes above the prompt line too
                    contextlib.redirect_stdout(prompt.console.file),
                    contextlib.redirect_stderr(prompt.console.file if sys.stderr.isatty() else sys.stderr),
                ):
                    yield prompt
            finally:
                prompt.wake_editor()
                loop.call_soon_threadsafe(over.set)


class _Above(io.TextIOBase):
    """The terminal, as a file. It passes on whole lines, and of all the control sequences only those for styles."""

    encoding = "utf-8"

    def __init__(self, print_lines: Callable[[str], object]) -> None:
        self._print_lines, self._unfinished = print_lines, ""

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            parts = _STYLE.split(lines)
            parts[::2] = map(clean, parts[::2])
            self._print_lines("".join(parts) + "\x1b[0m" * (len(parts) > 1) + "\n")
        return len(text)


@functools.lru_cache(256)
def _in_prompt_toolkit(style: Style | None) -> str:
    return to_formatted_text(ANSI(style.render("x")))[0][0] if style else ""
