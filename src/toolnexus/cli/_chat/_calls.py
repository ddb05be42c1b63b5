"""A tool call in the transcript on the screen: what was asked, how it ended, and what it gave."""

import re

from rich.text import Text

from ... import ToolResult
from ...agents import ToolCallEvent
from ...integrations._agent_tree import code_of
from ...integrations._failures import call_status
from .._board import describe_call
from .._terminal import highlighted
from .._text import clean, count

HEAD, TAIL = 4, 12  # the lines shown of a long output
MAX_LINE_CHARS = 400


class Lines:
    """Splits streamed text into whole lines. A very long line is split too, so that it is shown."""

    def __init__(self) -> None:
        self.unfinished = ""

    def add(self, piece: str) -> list[str]:
        text = self.unfinished + piece
        half = "\r" * text.endswith("\r")  # of a line end, perhaps
        *lines, rest = lines_of(text.removesuffix(half))
        self.unfinished = rest + half
        return lines + self.end() if len(rest) > 10_000 else lines

    def end(self) -> list[str]:
        rest, self.unfinished = self.unfinished.removesuffix("\r"), ""
        return [rest] if rest else []


def lines_of(output: str) -> list[str]:
    """A progress bar ends its lines with a carriage return alone."""
    return re.split(r"\r\n?|\n", output)


def outcome(result: ToolResult) -> Text:
    if not result.is_error:
        return Text("done", "green")
    if (code := (result.metadata or {}).get("exit_code")) and isinstance(code, int):
        return Text(f"failed, exit code {code}", "red")
    status = call_status(result)
    return Text("failed", "red") if status == "error" else Text(status, "yellow")


def title(call: ToolCallEvent) -> str:
    """The heading of a call. It leaves out an edit's texts, which are in the diff."""
    is_edit = call.name in ("edit", "write") and "path" in call.args
    return describe_call(call.name, {"path": call.args["path"]} if is_edit else call.args)


def script(call: ToolCallEvent) -> list[Text]:
    """The code of a call that runs a script."""
    code = code_of(call.name, call.args)
    return [Text.assemble(("  │ ", "dim"), line) for line in highlighted(code).split()] if code else []


def heading(call: str, result: ToolResult) -> Text:
    status = outcome(result)
    return Text.assemble(("✗ " if result.is_error else "✓ ", status.style), (call, "bold"), " · ", status)


def quoted(line: str, style: str = "dim") -> Text:
    """Put a bar before each line, to show where a tool's text ends."""
    return Text.assemble(("  │ ", "dim"), (clean(line), style))


def excerpt(result: ToolResult) -> list[Text]:
    """The start and the end of the output."""
    output = result.output.removesuffix(f"[exit code {(result.metadata or {}).get('exit_code')}]").rstrip()
    lines = lines_of(output) if output else []
    if outcome(result).plain == "stopped":  # its first line is for the model
        del lines[0]
    left_out = len(lines) - HEAD - TAIL
    if left_out > 1:
        lines[HEAD:-TAIL] = [f"… {count(left_out, 'more line')} (/output shows them)"]
    short = (line if len(line) <= MAX_LINE_CHARS else f"{line[:MAX_LINE_CHARS]}…" for line in lines)
    return [quoted(line, "" if result.is_error else "dim") for line in short]
