"""The two output streams. Nothing that is printed is read as markup."""

import errno
import sys
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from .. import Request
from ._text import clean, exact, to_json


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True
        raise BrokenPipeError(errno.EPIPE, "the reader has gone")


def open_console(*, stderr: bool = False) -> Console:
    """With colour, wrapping and animation on a terminal only."""
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return _Console(
        stderr=stderr, force_terminal=terminal, soft_wrap=not terminal, markup=False, emoji=False, highlight=False
    )


def note(message: str, style: str = "dim") -> None:
    """A line on stderr, for the person and not for the pipe."""
    open_console(stderr=True).print(Text(clean(message), style), soft_wrap=True)


def print_json(value: Any) -> None:
    """One line on stdout, in UTF-8 whatever the locale."""
    click.echo(to_json(value).encode())


def options_of(request: Request) -> list[str]:
    """The answers that a question offers."""
    options = request.data.get("options") if request.kind == "question" and isinstance(request.data, dict) else None
    return [str(option) for option in options] if isinstance(options, list) else []


def highlighted(code: str) -> Text:
    """A script, in the terminal's own colours."""
    from rich.syntax import Syntax  # which loads Pygments

    text = Syntax("", "python", theme="ansi_dark").highlight(clean(code).strip("\n"))
    text.rstrip()
    return text


def describe_request(request: Request) -> Text:
    """Who asks, for which tool, and every character of its arguments. The bar shows where foreign text ends."""
    text = Text.assemble((exact("/".join(request.path[1:])), "bold"), f" asks ({exact(request.kind)}): ")
    text.append(exact(request.tool), "bold yellow")
    lines = [part for part in (request.prompt, request.url) if part]
    options = options_of(request)
    for name, value in request.args.items():
        if request.kind == "question" and value in (None, [], request.prompt, options):  # each shows once
            continue
        shown = value if isinstance(value, str) else to_json(value, indent=2 if isinstance(value, dict) else None)
        lines.append(f"{name} = {shown}".replace("\n", "\n    "))
    lines += [f"{number}. {option}" for number, option in enumerate(options, 1)]
    if request.data is not None and request.data != {"options": options}:
        lines.append(to_json(request.data))
    for line in exact("\n".join(lines)).splitlines():
        text.append("\n  │ ", "yellow").append(line)
    return text
