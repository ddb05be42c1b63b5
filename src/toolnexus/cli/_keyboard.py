"""Reading what a person types, without holding up trio."""

import asyncio
import concurrent.futures
import contextlib
import enum
import sys
import termios
from collections.abc import Iterator
from typing import Protocol

import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.defaults import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import is_dumb_terminal


class Key(enum.Enum):
    CTRL_C = enum.auto()
    CTRL_D = enum.auto()


class Keyboard(Protocol):
    async def read_prompt(self) -> str | Key: ...

    async def read_answer(self, question: str) -> str | Key: ...


@contextlib.contextmanager
def open_keyboard(history: list[str]) -> Iterator[Keyboard]:
    """Keys typed during a turn are not echoed: they would tear the live tree. The terminal is restored on leaving."""
    if not sys.stdin.isatty():
        yield _Pipe()
        return
    saved = termios.tcgetattr(sys.stdin)
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, [*saved[:3], saved[3] & ~termios.ECHO, *saved[4:]])
        yield _Terminal(history)
    finally:
        with contextlib.suppress(termios.error):  # after a hang-up there is no terminal
            termios.tcsetattr(sys.stdin, termios.TCSANOW, saved)


class _Terminal:
    def __init__(self, history: list[str]) -> None:
        output = None if is_dumb_terminal() else create_output(always_prefer_tty=True)  # None: a plain prompt
        if isinstance(output, Vt100_Output):
            output.enable_cpr = False  # or each prompt waits for the terminal to say where the cursor is
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("enter")
        def send(event: KeyPressEvent) -> None:
            if event.current_buffer.document.text_before_cursor.endswith("\\"):
                event.current_buffer.delete_before_cursor()
                new_line(event)
            else:
                event.current_buffer.validate_and_handle()

        self._prompts = PromptSession[str | Key](
            history=InMemoryHistory(history), key_bindings=keys, prompt_continuation="  ", output=output
        )
        self._answers = PromptSession[str | Key](output=output)

    async def read_prompt(self) -> str | Key:
        return await _read(self._prompts, "> ")

    async def read_answer(self, question: str) -> str | Key:
        """What was typed before the question showed is thrown away, so that it cannot approve anything."""
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(self._answers.input)
        return await _read(self._answers, question)


async def _read(session: PromptSession[str | Key], message: str) -> str | Key:
    """prompt_toolkit needs asyncio, so it gets a thread. A cancel ends its application and waits for that thread.

    Abandoning the thread instead would leave the terminal in raw mode.
    """
    stop = concurrent.futures.Future[None]()

    async def exit_on_stop() -> None:
        await asyncio.wrap_future(stop)
        if not session.app.is_done:
            session.app.exit(exception=KeyboardInterrupt)

    def watch() -> None:
        session.app.create_background_task(exit_on_stop())

    def prompt() -> str | Key:
        try:
            return session.prompt([("bold", message)], pre_run=watch, handle_sigint=False)
        except KeyboardInterrupt:
            return Key.CTRL_C
        except (EOFError, OSError, termios.error):
            return Key.CTRL_D

    async def stop_on_cancel() -> None:
        try:
            await trio.sleep_forever()
        finally:
            if stop.set_running_or_notify_cancel():
                stop.set_result(None)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_on_cancel)
        line = await trio.to_thread.run_sync(prompt)
        nursery.cancel_scope.cancel()
    await trio.lowlevel.checkpoint()
    return line


class _Pipe:
    """Each line is a prompt, or the answer to a request."""

    async def read_prompt(self) -> str | Key:
        # Unbuffered: a thread that is abandoned with a buffer's lock makes the interpreter abort as it exits.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as file:  # noqa: ASYNC230
            line = await trio.to_thread.run_sync(file.readline, abandon_on_cancel=True)
        return line.decode("utf-8-sig", "replace").rstrip("\r\n") if line else Key.CTRL_D

    async def read_answer(self, question: str) -> str | Key:
        print(question, file=sys.stderr)
        return await self.read_prompt()
