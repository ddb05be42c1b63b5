"""The shell's commands that start with a slash. None of them goes to the model."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import attrs
import trio
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from rich.text import Text

from ...agents import Budget
from ...integrations._agent_tree import Spend
from .._text import clean, count, dollars, nearest, tokens
from ._changes import show_changes
from ._conversation import Conversation
from ._mentions import context
from ._undo import PARTLY

_MAX_ROWS = 200
_DEFAULT_CAPS = {"max_concurrent": 32, "max_depth": 5}
_HELP = """\
/agents          every agent of this conversation, with its state and spend
/budget          what has been spent, and the caps
/budget CAP N    raise a cap by N, as in /budget max_tokens 20000
/clear           begin a new conversation
/compact         replace the older messages with a summary
/continue        continue from where the last turn stopped
/diff            what has changed since the last commit, and new files
/exit            leave, as Ctrl-D does
/help            this list
/model [NAME]    show the model, or change it
/output          the whole result of the last tool call
/resume [N]      list this folder's saved conversations, or reopen one
/status          the model, the context, the spend and what you have allowed
/undo            take back the last turn's edits
!COMMAND         run it yourself; the model sees its output with your next prompt
@FILE            in a prompt: send that file, image or PDF along. Tab completes
Enter            during a turn: steer it
Esc, Ctrl-C      stop the turn, with all that it has started
Alt-Enter        a new line; so is Enter after a backslash
Up, Ctrl-R       earlier prompts"""
COMMANDS = list(dict.fromkeys(re.findall(r"(?m)^/\w+", _HELP)))
# These need not wait for a turn to end.
ONLY_SHOW = (["/agents"], ["/budget"], ["/diff"], ["/help"], ["/model"], ["/output"], ["/status"])


def parse(line: str) -> list[str] | None:
    """The words of a command, known or not. `None` for a prompt, which may start with /a/path or /* a comment."""
    first, *rest = line.split() or [""]
    if not first.startswith("/") or re.match(r"/\*|/[^/=:]*/", first):
        return None
    return ["/exit" if first.lower() == "/quit" else first.lower(), *rest]


async def obey(words: list[str], conversation: Conversation) -> Text:
    """Do what the command says, and return what to print. Those that run a turn, or leave, are the shell's own."""
    match words:
        case ["/agents"]:
            return await _agents(conversation)
        case ["/budget"]:
            reply = await _budget(conversation)
        case ["/budget", name, amount] if re.fullmatch(r"\$?\d[\d,_]{0,18}(\.\d{1,9})?", amount, re.ASCII):
            reply = await _raise_cap(conversation, name, Decimal(re.sub("[$,_]", "", amount)))
        case ["/clear"]:
            reply = await conversation.clear()
        case ["/compact" | "/continue" as name]:
            reply = f"There is nothing to {name[1:]} yet."
        case ["/diff"]:
            return await show_changes(conversation.edits)
        case ["/help" | "/" | "/?", *_]:
            reply = _HELP
        case ["/model"]:
            reply = f"The model is {conversation.model_name()}."
        case ["/model", name]:
            await conversation.use_model(name)
            reply = f"The model is now {name}."
        case ["/output"]:
            reply = conversation.last_result.output.rstrip() if conversation.last_result else "No tool has run yet."
        case ["/resume"]:
            reply = await conversation.list_saved()
        case ["/resume", choice]:
            reply = await conversation.resume(choice)
        case ["/status"]:
            reply = await _status(conversation)
        case ["/undo"]:
            reply = await _undo(conversation)
        case _ if words[0] in COMMANDS:
            reply = "\n".join(["Usage:", *(line for line in _HELP.splitlines() if line.startswith(words[0]))])
        case _:
            reply = f"Unknown command {words[0]}: {nearest(words[0], COMMANDS)}"
            reply += "\nIf that is a path, put it in quotes." * os.path.exists(words[0])
    return Text(clean(reply))


async def _agents(conversation: Conversation) -> Text:
    if (view := await conversation.chats.inspect(conversation.key)) is None:
        return Text("No agent has run yet.")
    about = f"{count(view.turns, 'model call')}, {count(view.tool_calls, 'tool call')}"
    row = conversation.board.node(view.id)
    row.status, row.about, row.tools_used = view.state, about, Counter()
    row.spend = Spend(view.tokens, view.estimated_tokens, view.cost_usd)  # with what /compact has spent
    return conversation.board.draw(_MAX_ROWS)


async def _caps(conversation: Conversation) -> dict[str, Any]:
    view = await conversation.chats.inspect(conversation.key)
    budget = view.budget if view else conversation.team.first.budget
    defaults = {name: cap + conversation.raised[name] for name, cap in _DEFAULT_CAPS.items()}
    caps = attrs.asdict(budget or Budget(), filter=lambda _, cap: cap is not None)
    return caps | {name: cap for name, cap in defaults.items() if name not in caps}


async def _budget(conversation: Conversation) -> str:
    view, caps = await conversation.chats.inspect(conversation.key), await _caps(conversation)
    spent = tokens(view.tokens, view.estimated_tokens, view.cost_usd) if view else tokens(0, 0)
    shown = [f"{name} {dollars(cap) if name == 'max_cost_usd' else f'{cap:,.0f}'}" for name, cap in caps.items()]
    unset = ", ".join(name for name in attrs.fields_dict(Budget) if name not in caps)
    lines = [f"Spent: {spent}, {count(view.tool_calls if view else 0, 'tool call')}", f"Caps:  {', '.join(shown)}"]
    return "\n".join(lines + [f"Unset: {unset}"] * bool(unset))


async def _status(conversation: Conversation) -> str:
    view = await conversation.chats.inspect(conversation.key)
    rows = {
        "Agent": view.agent if view else conversation.team.first.name,
        "Model": conversation.model_name(),
        "Folder": os.getcwd(),
        "Saved": f"as {conversation.key}" if conversation.is_saved else "no",
        "Sandbox": "on" if conversation.team.is_sandboxed else "off",
        "Context": conversation.context_use(),
        "Spent": tokens(view.tokens, view.estimated_tokens, view.cost_usd) if view else tokens(0, 0),
        "Allowed": ", ".join(conversation.approvals.allowed.values()) or "nothing yet",
    }
    return "\n".join(f"{name + ':':9}{value}" for name, value in rows.items())


async def _raise_cap(conversation: Conversation, name: str, amount: Decimal) -> str:
    name, caps = name.lstrip("-").replace("-", "_").lower(), await _caps(conversation)
    if name not in caps:
        hint = f"start with --{name.replace('_', '-')} to set one" if hasattr(Budget, name) else nearest(name, caps)
        return f"There is no cap {name!r} to raise: {hint}"
    if not amount or (name != "max_cost_usd" and amount % 1):
        return f"Raise {name} by {'an amount' if name == 'max_cost_usd' else 'a whole number'} above 0."
    more: dict[str, Any] = {name: amount if name == "max_cost_usd" else int(amount)}
    await conversation.chats.extend(conversation.key, Budget(**more))
    conversation.raised[name] += int(amount)
    return await _budget(conversation)


async def _undo(conversation: Conversation) -> str:
    outcomes = await trio.to_thread.run_sync(conversation.edits.undo)
    lines, undone = [], []
    for path, outcome in sorted(outcomes.items()):
        name = os.path.relpath(path)
        if outcome == PARTLY:
            lines.append(f"Took back only the later edits of {name}: something else changed it after the earlier ones.")
            undone.append(f"{name} (only those after something else changed it: your earlier edits still stand)")
        elif outcome:
            lines.append(f"Left {name} as it is: {outcome}.")
        else:
            lines.append(f"Took back the edits of {name}.")
            undone.append(name)
    if undone:
        conversation.news.append(context("/undo", f"The person has taken back your last edits of {', '.join(undone)}."))
    return "\n".join(lines) or "There are no edits to take back."


class Completions(Completer):
    """Tab completes a command, or the path after an `@`."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        if (word := document.get_word_before_cursor(WORD=True)).startswith("@"):
            return PathCompleter(expanduser=True).get_completions(Document(word[1:]), complete_event)
        is_command = word.startswith("/") and word == document.text_before_cursor
        return WordCompleter(COMMANDS * is_command, WORD=True).get_completions(document, complete_event)
