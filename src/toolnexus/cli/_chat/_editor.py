"""The bottom of the terminal: the work under way, and below it the line that is being typed.

It is one prompt_toolkit application, which lasts as long as the shell. So the terminal never leaves raw mode, and no
key is lost between two prompts. prompt_toolkit needs asyncio: all of this file runs in the thread of `_prompt.py`.
"""

import asyncio
import contextlib
import os
import signal
import sys
import termios
from collections.abc import Callable, Collection, Iterable

from prompt_toolkit.application import Application, run_in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import Condition, has_focus, is_searching
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, ConditionalContainer, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.widgets import SearchToolbar

from .._text import clean
from ._keyboard import QUIET_SECONDS, Key

ESC_SECONDS = 0.03  # how long Esc waits to see whether it is the start of another key
LONE_KEY_SECONDS = 0.35  # how long a key that answers waits to see whether it is the start of a word
_PASTE_ON, _PASTE_OFF = "\x1b[?2004h", "\x1b[?2004l"
_WAITING: StyleAndTextTuples = [("ansiyellow", "To answer, send or clear your line, or press Tab.")]

Listener = Callable[[str | Key], None]


class _Output(Vt100_Output):
    """Keeps bracketed paste on. prompt_toolkit turns it off at each erase, which would send a paste line by line."""

    def enable_bracketed_paste(self) -> None: ...

    def disable_bracketed_paste(self) -> None: ...


class Editor:
    """`on_typed` gets each line and key. A question has a line of its own, so a draft never becomes its answer."""

    def __init__(self, history: Iterable[str], completer: Completer, on_typed: Listener) -> None:
        self._on_typed = on_typed
        self._on_answer: Listener | None = None  # while a question shows
        self._question = ""
        self._answer_keys: Collection[str] = ()
        self._pause: asyncio.TimerHandle | None = None  # runs out if no key is pressed while a question shows
        self._is_busy = False
        self._to_print: list[str] = []
        self._status: StyleAndTextTuples = []
        self._draft = Buffer(history=InMemoryHistory(list(history)), completer=completer)
        self._answer = Buffer()
        size = Vt100_Output.from_pty(sys.stdout).get_size
        # With `enable_cpr`, each drawing from scratch would wait for the terminal to say where the cursor is.
        self._output = _Output(sys.stdout, size, default_color_depth=ColorDepth.from_env(), enable_cpr=False)
        self._app = Application[None](
            self._layout(),
            key_bindings=self._keys(),
            output=self._output,
            erase_when_done=True,
            before_render=self._print_above,
            max_render_postpone_time=0,
        )
        self._app.ttimeoutlen = ESC_SECONDS
        self._app.key_processor.after_key_press += lambda _: self._watch_for_pause()

    async def run(self, until: asyncio.Event) -> None:
        async def exit_when_told() -> None:
            await until.wait()
            self._app.exit()

        def start() -> None:
            self._app.create_background_task(exit_when_told())

        with contextlib.suppress(EOFError, OSError, termios.error):  # the terminal has hung up
            try:
                await self._app.run_async(start, set_exception_handler=False, handle_sigint=False)
            finally:
                self._output.write_raw(_PASTE_OFF)
                self._output.flush()
        self._on_typed(Key.STOP)
        self._on_typed(Key.END)

    def print(self, text: str) -> None:
        """Print whole lines for good. They are written as they are."""
        self._to_print.append(text)
        self._app.invalidate()

    def update(self, text: str, status: StyleAndTextTuples) -> None:
        self._status = status
        self.print(text)

    def set_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy
        self._app.timeoutlen = ESC_SECONDS if is_busy else 1.0  # Esc also begins chords, such as Esc and then Enter
        if not is_busy:
            self.print(_PASTE_ON)  # for each prompt, as readline does: another program may have turned it off

    def ask(self, request: str, question: str, keys: Collection[str], on_answer: Listener) -> None:
        """Print the request and, after a pause in the typing, open a line for its answer.

        A draft keeps the cursor, however long the pause in it.
        """
        self._question, self._answer_keys, self._on_answer = question, keys, on_answer
        self._watch_for_pause()
        self.update(request + _PASTE_ON, [])

    def close_question(self) -> None:
        """Close the question.

        Text that was typed for it and not sent becomes the draft, or else goes in the history.
        """
        if self._answer.text and self._draft.text:
            self._draft.history.append_string(self._answer.text)
        elif self._answer.text:
            self._draft.insert_text(self._answer.text)
        self._answer.reset()
        if self._on_answer:
            self._on_answer = None
            if self._is_answering():
                self._app.layout.focus(self._draft)
            self._app.invalidate()

    def _is_answering(self) -> bool:
        return self._app.layout.has_focus(self._answer)

    def _watch_for_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
        seconds = LONE_KEY_SECONDS if self._is_answering() else QUIET_SECONDS
        self._pause = asyncio.get_running_loop().call_later(seconds, self._on_pause) if self._on_answer else None

    def _on_pause(self) -> None:
        if self._is_answering():
            if self._answer.text.lower() in self._answer_keys:
                self._send(self._answer)
        elif self._on_answer and not self._draft.text and not self._app.layout.is_searching:
            self._app.layout.focus(self._answer)
            self._app.invalidate()

    def _send(self, buffer: Buffer) -> None:
        line = buffer.text
        buffer.reset(append_to_history=buffer is self._draft)
        self._echo(self._question if self._is_answering() else "> ", line)
        self._submit(line)

    def _suspend(self) -> None:
        os.kill(0, signal.SIGTSTP)
        self.print(_PASTE_ON)

    def _print_above(self, app: Application[None]) -> None:
        if any(self._to_print):
            app.renderer.erase()
            self._output.write_raw("".join(self._to_print))
        self._to_print.clear()

    def _echo(self, label: str, line: str) -> None:
        lines = clean(line).replace("\n", "\n  ")
        self.print(f"\x1b[1m{label}\x1b[0m{lines}\n")

    def _layout(self) -> Layout:
        search = SearchToolbar()
        is_asking, is_answering = Condition(lambda: self._on_answer is not None), Condition(self._is_answering)
        has_draft = Condition(lambda: bool(self._draft.text))

        def line(control: BufferControl, label: Callable[[], str]) -> Window:
            def prefix(number: int, wraps: int) -> StyleAndTextTuples:
                return [("bold", "  " if number or wraps else label())]

            return Window(control, get_line_prefix=prefix, wrap_lines=True, dont_extend_height=True)

        draft = line(
            BufferControl(self._draft, search_buffer_control=search.control, preview_search=True), lambda: "> "
        )
        answer = line(BufferControl(self._answer), lambda: self._question)
        status = Window(FormattedTextControl(lambda: self._status), dont_extend_height=True)
        hint = Window(FormattedTextControl(_WAITING), dont_extend_height=True)
        rows = [
            ConditionalContainer(status, Condition(lambda: bool(self._status))),
            ConditionalContainer(hint, is_asking & has_draft & ~is_answering),
            ConditionalContainer(draft, has_draft | ~is_asking),
            ConditionalContainer(answer, is_answering | (is_asking & has_draft)),
        ]
        return Layout(HSplit([*rows, search]), focused_element=draft)

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()
        is_empty = Condition(lambda: not self._app.current_buffer.text)

        @keys.add("escape", "enter", filter=~is_searching)
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("enter", filter=~is_searching)
        def send(event: KeyPressEvent) -> None:
            buffer = event.current_buffer
            if buffer.document.text_before_cursor.endswith("\\"):
                buffer.delete_before_cursor()
                return buffer.insert_text("\n")
            self._send(buffer)

        @Condition
        def can_switch() -> bool:
            """After an `@`, Tab still completes."""
            word = self._app.current_buffer.document.get_word_before_cursor(WORD=True)
            return bool(self._on_answer and self._draft.text) and not word.startswith("@")

        @keys.add("tab", filter=can_switch & ~is_searching)
        def switch(event: KeyPressEvent) -> None:
            event.app.layout.focus(self._draft if self._is_answering() else self._answer)

        @keys.add("c-d", filter=is_empty & ~is_searching)
        def end(_: KeyPressEvent) -> None:
            self._submit(Key.END)

        @keys.add("escape", filter=Condition(lambda: self._is_busy) & ~is_searching)
        @keys.add("c-c", filter=~is_searching)
        def stop(_: KeyPressEvent) -> object:
            if not self._is_busy and self._draft.text:
                self._echo("> ", f"{self._draft.text}^C")
                self._draft.reset(append_to_history=True)
            self._on_typed(Key.STOP)
            return NotImplemented  # which spares a drawing, while trio's thread has work to stop

        @keys.add("c-z", filter=has_focus(self._draft))
        def suspend(_: KeyPressEvent) -> None:
            run_in_terminal(self._suspend)

        return keys

    def _submit(self, item: str | Key) -> None:
        listener = self._on_typed
        if self._on_answer and self._is_answering():
            listener = self._on_answer
            self.close_question()
        self.set_busy(True)  # at once, so that a Ctrl-C right after this keeps what has been typed since
        listener(item)
