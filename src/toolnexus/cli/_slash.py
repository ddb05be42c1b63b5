"""The shell's commands that start with a slash."""

import re

import attrs
from rich.text import Text

from ..agents import AgentRuntime, Budget, Handle
from ._board import Board, Row
from ._text import clean, count, nearest, tokens

_MAX_ROWS = 200
_COMMANDS = ("/agents", "/budget", "/continue", "/exit", "/help")
_HELP = """\
/agents          every agent of this conversation, with its state and tokens
/budget          what has been spent, and the caps
/budget CAP N    raise a cap by N, as in /budget max_tokens 20000
/continue        carry on where the last turn stopped
/exit            leave, as Ctrl-D does
Ctrl-C           stop the turn, with all that it has started
Alt-Enter        a new line; so is Enter after a backslash
Up, Ctrl-R       earlier prompts"""


def parse(line: str) -> list[str] | None:
    """The words of a command, or `None` for a prompt, which may well start with a path."""
    words = line.split()
    return words if re.fullmatch(r"/[a-z]*", words[0]) and (len(words) == 1 or words[0] in _COMMANDS) else None


def obey(words: list[str], runtime: AgentRuntime, handle: Handle) -> Text:
    """Do what the command says, and return what to print."""
    match words:
        case ["/agents"]:
            return _agents(runtime)
        case ["/budget"]:
            return _budget(runtime, handle)
        case ["/budget", name, amount] if amount.isdecimal() and 0 < float(amount) < 1e15:
            name, caps = name.replace("-", "_"), _caps(runtime, handle)
            if name not in caps:
                return Text(clean(f"There is no cap {name!r} to raise: {nearest(name, caps)}"))
            runtime.extend(handle, Budget(**{name: int(amount)}))
            return _budget(runtime, handle)
        case ["/continue"]:
            return Text("There is nothing to continue yet.")
        case [unknown] if unknown not in _COMMANDS:
            return Text(f"Unknown command {unknown}: {nearest(unknown, _COMMANDS)}")
    return Text(_HELP)


def _agents(runtime: AgentRuntime) -> Text:
    board = Board()
    for view in runtime.list():
        state = view.status if view.state == "closed" and view.status else view.state
        about = f"{count(view.turns, 'model call')}, {count(view.tool_calls, 'tool call')}"
        board.rows[view.id] = Row(state, view.tokens, view.estimated_tokens, about)
    return board.draw(_MAX_ROWS)


def _caps(runtime: AgentRuntime, handle: Handle) -> dict[str, int]:
    return attrs.asdict(runtime.inspect(handle).budget, filter=lambda _, cap: cap is not None)


def _budget(runtime: AgentRuntime, handle: Handle) -> Text:
    view = runtime.inspect(handle)
    caps = ", ".join(f"{name} {cap:,.0f}" for name, cap in _caps(runtime, handle).items())
    spent = f"{tokens(view.tokens, view.estimated_tokens)}, {count(view.tool_calls, 'tool call')}"
    return Text(f"Spent: {spent}\nCaps:  {caps or 'none set'}")
