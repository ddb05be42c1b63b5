"""What the shell reads: keys on a terminal, or lines from a pipe. `_prompt.py` has the keyboard with line editing."""

import contextlib
import enum
import math
import os
import sys
import termios
from collections.abc import AsyncIterator, Collection

import trio
from rich.text import Text

from .._terminal import open_console

# A request takes no answer until it has been on the screen, with no key pressed, for this long. What is typed sooner
# was meant for something else.
QUIET_SECONDS = 0.5


class Key(enum.Enum):
    STOP = enum.auto()  # Ctrl-C or Esc
    END = enum.auto()  # Ctrl-D, or the end of the input


class Keyboard:
    """Lines and keys arrive in `typed`, in order, whether or not a turn is running. Only answers bypass it."""

    is_person = True

    def __init__(self) -> None:
        self._send, self.typed = trio.open_memory_channel[str | Key](math.inf)

    def put(self, item: str | Key) -> None:
        self._send.send_nowait(item)

    async def read_prompt(self) -> str | Key:
        """Show that the shell is ready, and wait for a line."""
        return await self.typed.receive()

    async def read_answer(self, request: Text, question: str, keys: Collection[str]) -> str | Key:
        """Show both, and wait for a line that is typed after that. A cancel takes the question back.

        Each of `keys` needs no Enter, where the terminal allows that.
        """
        raise NotImplementedError

    def set_busy(self) -> None:
        """Note that the shell is at work, until the next `read_prompt`."""


class Pipe(Keyboard):
    """Each line is a prompt or an answer, so a line is read only when one of those is due."""

    is_person = False

    async def read_prompt(self) -> str | Key:
        # Unbuffered: a thread that is abandoned with a buffer's lock makes the interpreter abort as it exits.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as file:  # noqa: ASYNC230
            line = await trio.to_thread.run_sync(file.readline, abandon_on_cancel=True)
        return _decode(line) if line else Key.END

    async def read_answer(self, request: Text, question: str, keys: Collection[str]) -> str | Key:
        _ask(request, question + "\n")
        return await self.read_prompt()


class PlainTerminal(Keyboard):
    """For `TERM=dumb`, or when stdout goes elsewhere. The terminal itself edits the line, and Ctrl-C is a signal."""

    _answers: trio.MemorySendChannel[str | Key] | None = None  # while a question is open
    _question = ""
    _draft = b""  # the start of a line that a question has cut in two. The next line is its end, and no answer

    async def read_prompt(self) -> str | Key:
        if not self.typed.statistics().current_buffer_used:
            print(f"> {_decode(self._draft)}", end="", file=sys.stderr, flush=True)
        return await super().read_prompt()

    async def read_answer(self, request: Text, question: str, keys: Collection[str]) -> str | Key:
        _ask(request, "")
        await trio.sleep(QUIET_SECONDS)
        *lines, self._draft = (self._draft + _take_typed_so_far()).split(b"\n")
        for line in lines:
            self.put(_decode(line))
        self._question = question
        _ask(Text(), f"To answer, first send your line.\n> {_decode(self._draft)}" if self._draft else question)
        self._answers, answers = trio.open_memory_channel[str | Key](0)
        try:
            return await answers.receive()
        finally:
            self._answers = None

    async def read_lines(self) -> None:
        # A file of our own, which does not block: `read_answer` may take a line that this task was woken for.
        async with trio.lowlevel.FdStream(os.open(os.ttyname(sys.stdin.fileno()), os.O_RDONLY | os.O_NOCTTY)) as device:
            with contextlib.suppress(trio.BrokenResourceError):  # the terminal has hung up
                while True:
                    line = await device.receive_some()
                    if (answers := self._answers) and not (self._draft and line):
                        self._answers = None
                        answers.send_nowait(_decode(line) if line else Key.END)
                    else:
                        self.put(_decode(self._draft + line) if line else Key.END)
                        self._draft = b""
                        if answers:
                            _ask(Text(), self._question)
        self.put(Key.END)


@contextlib.asynccontextmanager
async def open_plain_keyboard() -> AsyncIterator[Keyboard]:
    if not sys.stdin.isatty():
        yield Pipe()
        return
    async with trio.open_nursery() as nursery:
        nursery.start_soon((keyboard := PlainTerminal()).read_lines)
        yield keyboard
        nursery.cancel_scope.cancel()


def _ask(request: Text, question: str) -> None:
    if request:
        open_console(stderr=True).print(request, soft_wrap=True)
    print(question, end="", file=sys.stderr, flush=True)


def _take_typed_so_far() -> bytes:
    """A terminal holds an unfinished line back, unless its line editing is off."""
    usual, at_once = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    at_once[3] &= ~termios.ICANON
    at_once[6][termios.VMIN] = at_once[6][termios.VTIME] = 0
    termios.tcsetattr(sys.stdin, termios.TCSANOW, at_once)
    try:
        return os.read(sys.stdin.fileno(), 2**16)
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)


def _decode(line: bytes) -> str:
    return line.decode("utf-8-sig", "replace").rstrip("\r\n")
