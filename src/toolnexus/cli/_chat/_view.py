"""One turn as the person sees it. `apply` only takes note and `draw` prints, so a flood of events costs little."""

import itertools
from collections import defaultdict, deque
from typing import Any

from rich.console import Console
from rich.segment import Segments
from rich.text import Text

from ... import agents
from .._board import Board, short_id
from .._screen import MAX_ROWS, SPINNER, describe_step
from .._terminal import open_console
from .._text import clean, one_line
from . import _calls
from ._markdown import MarkdownStream, Row, rows_of
from ._prompt import LivePrompt

LIVE_CALLS, LIVE_LINES = 3, 6  # the running calls whose latest output shows, and its lines for each


class View:
    """The reply that is shown is that of the first agent to send an event, which is the conversation's own."""

    speaker = ""
    is_paused = False  # a question is open

    def __init__(self, console: Console) -> None:
        self.board = Board()
        self._console = console

    def apply(self, event: agents.Event) -> None:
        self.speaker = self.speaker or event.handle_id
        self.board.apply(event)

    def _is_in_the_tree(self, event: agents.ToolCallEvent | agents.ToolResultEvent) -> bool:
        """A script may call thousands of agents, and each has a row. Their answers are for the script."""
        is_failure = isinstance(event, agents.ToolResultEvent) and event.result.is_error
        return event.name == "task" and self.board.node(event.handle_id).is_script and not is_failure

    def draw(self) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Print all that is left, however the turn has ended."""
        raise NotImplementedError

    def print_summary(self, result: agents.TaskResult[Any], context_use: str) -> None:
        console, own = self._console, self.board.node(self.speaker)
        if result.status == "done" and result.output is not None:  # it came as a call, and not as text
            console.print(clean(result.text))
        if console.is_terminal and len(self.board.rows()) > 1:
            tree = self.board.draw(MAX_ROWS, width=console.width)
            console.print(Segments(tree.render(console, end="\n")))  # its lines fit, and wrapping is slow
            console.print(Text(f"context {context_use}", "dim"))
        elif console.is_terminal and (own.spend.tokens or own.spend.estimated_tokens):
            console.print(Text(f"{own.spent()} · context {context_use}", "dim"))


class LiveView(View):
    """The view on a terminal. Finished output goes into the scrollback; the rest is drawn above the prompt line."""

    def __init__(self, prompt: LivePrompt) -> None:
        super().__init__(prompt.console)
        self._prompt = prompt
        self._spinner = itertools.cycle(SPINNER)
        self._done: list[Row] = []
        self._reply: MarkdownStream | None = None
        self._is_reasoning = False
        self._running: dict[str, tuple[str, deque[str]]] = {}  # by call id: the call, and the end of its output

    def apply(self, event: agents.Event) -> None:
        super().apply(event)
        is_own = event.handle_id == self.speaker
        match event:
            case agents.TextEvent() | agents.ReasoningEvent() if is_own:
                is_reasoning = isinstance(event, agents.ReasoningEvent)
                if self._reply is None or is_reasoning != self._is_reasoning:
                    self._end_reply()
                    self._reply = MarkdownStream(self._console, "dim italic" if is_reasoning else "none")
                self._is_reasoning = is_reasoning
                self._reply.add(event.delta)
            case agents.RetryEvent() if is_own:
                self._end_reply()
                self._print(_retrying(event))
            case agents.UsageEvent() if is_own:
                self._end_reply()
            case agents.ToolCallEvent():
                if is_own:
                    self._end_reply()
                who = "" if is_own else f"{short_id(event.handle_id).rpartition('/')[2]}: "
                self._running[event.call_id] = who + _calls.title(event), deque(maxlen=LIVE_LINES)
                if code := _calls.script(event):
                    self._print(Text(f"● {who}{_calls.title(event)}", "bold"), *code)
            case agents.ProgressEvent() if event.call_id in self._running:
                tail = self._running[event.call_id][1]
                lines = _calls.lines_of((tail.pop() if tail else "") + event.delta)
                tail.extend(line[-_calls.MAX_LINE_CHARS :] for line in lines[-LIVE_LINES:])
            case agents.ToolResultEvent() if self._is_in_the_tree(event):
                self._running.pop(event.call_id, None)
            case agents.ToolResultEvent():
                call, tail = self._running.pop(event.call_id, (one_line(event.name), deque()))
                is_stopped = _calls.outcome(event.result).plain in ("stopped", "not run")
                if tail or not is_stopped:
                    self._print(_calls.heading(call, event.result), *_calls.excerpt(event.result))
                elif is_own and event.name != "task":  # the tree shows the agents that were stopped, and at what
                    self._print(_calls.heading(call, event.result))

    def draw(self) -> None:
        console = self._console
        self._done += self._reply.take() if self._reply else []
        outputs = itertools.islice(((call, tail) for call, tail in self._running.values() if tail), LIVE_CALLS)
        lines = []
        for call, tail in outputs:
            lines += [Text(f"● {call}", "bold"), *map(_calls.quoted, filter(None, tail))]
        room = max(1, console.height - 4)
        if has_begun := bool(self.board.root.children):
            lines.append(self.board.draw(min(MAX_ROWS, room), width=console.width, spinner=next(self._spinner)))
        lines.append(Text("Enter steers, Esc interrupts" if has_begun else "Esc interrupts", "dim"))
        status = self._reply.preview() if self._reply else []
        status += rows_of(console, Text("\n", no_wrap=True, overflow="ellipsis").join(lines))
        self._flush(status[-room:])

    def finish(self) -> None:
        self._end_reply()
        self._flush([])

    def _end_reply(self) -> None:
        if self._reply:
            self._done += self._reply.take(is_over=True) + [[]] * self._is_reasoning
            self._reply = None

    def _print(self, *lines: Text) -> None:
        self._done += [list(line.render(self._console, end="")) for line in lines]

    def _flush(self, status: list[Row]) -> None:
        done, self._done = self._done, []
        self._prompt.update(done, status)


class PlainView(View):
    """Line by line. The reply goes to stdout as the model wrote it, and all else to stderr."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._log = open_console(stderr=True)
        self._steps: list[Text] = []
        self._deltas: list[str] = []  # of the reply's line that is not whole yet
        self._outputs = defaultdict[str, _calls.Lines](_calls.Lines)  # by call id, and under "" the reasoning

    def apply(self, event: agents.Event) -> None:
        super().apply(event)
        if event.handle_id == self.speaker:
            self._apply_own(event)
        match event:
            case agents.ToolCallEvent() | agents.ToolResultEvent() if self._is_in_the_tree(event):
                pass
            case agents.ProgressEvent(call_id=""):  # a workflow's or a script's own
                self._steps.append(Text(f"{short_id(event.handle_id)}: {one_line(event.delta)}"))
            case agents.ProgressEvent():
                self._add_lines(event.call_id, event.delta)
            case agents.ToolResultEvent():
                was_shown = self._end_lines(event.call_id)
                status = _calls.outcome(event.result)
                self._steps.append(Text.assemble(f"{short_id(event.handle_id)}: {clean(event.name)} ", status))
                if not was_shown or (event.result.is_error and status.plain == "failed"):
                    self._steps += _calls.excerpt(event.result)
            case _ if step := describe_step(event):
                self._steps.append(Text(f"{short_id(event.handle_id)}: {step}"))
                self._steps += _calls.script(event) if isinstance(event, agents.ToolCallEvent) else ()
        self.draw()

    def draw(self) -> None:
        if self._steps and not self.is_paused:
            self._log.print(Text("\n").join(self._steps), soft_wrap=True)
            self._steps.clear()

    def finish(self) -> None:
        self.is_paused = False
        self._end_reply()
        for key in list(self._outputs):
            self._end_lines(key)
        self.draw()

    def _apply_own(self, event: agents.Event) -> None:
        match event:
            case agents.ReasoningEvent():
                self._add_lines("", event.delta)
            case agents.TextEvent():
                if self._end_lines(""):
                    self.draw()
                whole, newline, rest = event.delta.rpartition("\n")
                if newline:
                    self._console.out(clean("".join([*self._deltas, whole, newline])), end="")
                    self._deltas.clear()
                self._deltas.append(rest)
            case agents.RetryEvent():
                self._end_reply()
                self._console.print(_retrying(event))
            case agents.ToolCallEvent() | agents.UsageEvent():
                self._end_reply()

    def _end_reply(self) -> None:
        self._end_lines("")
        if text := "".join(self._deltas):
            self._console.out(clean(text))
        self._deltas.clear()

    def _add_lines(self, key: str, delta: str) -> None:
        if lines := self._outputs[key].add(delta):
            self._steps.append(_calls.quoted("\n  │ ".join(lines)))

    def _end_lines(self, key: str) -> bool:
        """Return whether there was any such text."""
        if output := self._outputs.pop(key, None):
            self._steps += map(_calls.quoted, output.end())
        return output is not None


def _retrying(event: agents.RetryEvent) -> Text:
    return Text(f"(trying again, from the start of this reply: {one_line(str(event.error))})", "dim")
