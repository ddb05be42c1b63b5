"""The command: its flags, and opening everything that the shell needs."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import click
from prompt_toolkit.utils import is_dumb_terminal
from rich.text import Text

from ... import ConfigError, Document, Image
from ...agents import Budget, open_conversations
from ...stores import RunLocked, RunView, StoreError
from .._exit import run_to_exit
from .._flags import Flags, attach_option, shared_flags
from .._saved import saved_conversations
from .._team import Team, load_team
from .._terminal import note, open_console
from .._text import clean, count
from ._agents import assistant, fit_to_shell
from ._conversation import Conversation
from ._keyboard import Keyboard, open_plain_keyboard
from ._mentions import typed_text
from ._prompt import open_live_prompt
from ._saving import Latest, StateFile, with_default_store
from ._shell import Shell
from ._slash import Completions
from ._undo import Edits

RECAP_MESSAGES, RECAP_LINES = 6, 8
LOCK_WAIT_MS = 1000  # for another shell that has the same conversation open, and is in a turn


@click.command()
@click.argument("team", required=False)
@click.option("--continue", "-c", "continues", is_flag=True, help="Continue this folder's latest conversation.")
@click.option("--no-save", is_flag=True, help="Keep the conversation in memory only.")
@click.option(
    "--sandbox/--no-sandbox", default=None, help="Run bash under bubblewrap, with no network and no approvals."
)
@attach_option
@shared_flags
def chat(
    team: str | None,
    continues: bool,
    no_save: bool,
    sandbox: bool | None,
    attachments: list[Image | Document],
    flags: Flags,
) -> None:
    """Talk with TEAM or, with none, with one assistant that has the built-in tools in the current folder.

    Enter steers a running turn, and Esc or Ctrl-C stops it with all that it has started. Conversations are saved in
    your data folder, or in --store: `toolnexus runs` lists them, and --run-id continues one.
    """
    if continues and flags.run_id:
        raise click.UsageError("--continue and --run-id both name a conversation: give one.")
    flags = with_default_store(flags, no_save=no_save, continues=continues)
    if continues:
        team, run_id = Latest(flags.store or "").find(team)
        flags = attrs.evolve(flags, run_id=run_id)
    if sandbox is None and flags.store and flags.run_id and StateFile(flags.store, flags.run_id).state.sandbox:
        note("The sandbox is still on, unless you add --no-sandbox.")
        sandbox = True
    sandbox = bool(sandbox)
    loaded = load_team(team, sandbox=sandbox, attended=True) if team else Team.of(assistant(Path.cwd()))
    shell = Shell()

    async def work() -> int:
        async with flags.open(loaded) as (agent, options):
            edits = Edits()
            fitted = fit_to_shell(agent, edits, flags.budget, sandbox=sandbox, compacts=not os.path.isfile(team or ""))
            key = options.pop("run_id") or ""
            stored = await _read(options.get("store"), key, agent.name) if flags.run_id else None
            if continues and stored is None:
                raise ConfigError(f"this folder's latest conversation, {key}, is gone: leave --continue out")
            options.update({"wait_for": shell.ask, "guardrails": fitted.guardrails})
            if stored is None:  # these caps are stored with it, and hold when it is continued with no flags
                options["budget"] = flags.budget
            async with open_conversations(fitted.first, lock_wait_ms=LOCK_WAIT_MS, **options) as chats:
                conversation = Conversation(chats, key, fitted, edits, flags, loaded, team, attachments)
                note(f"{agent.name}: Esc or Ctrl-C stops a turn, Ctrl-D leaves, /help tells more.")
                history = await conversation.open(stored)
                if stored:
                    _recap(stored, history, flags)
                async with _open_keyboard(history) as keyboard:
                    await shell.run(conversation, keyboard)
        if flags.store and conversation.has_begun:
            where = "" if flags.store == str(saved_conversations()) else f"{flags.store_flag()} "
            note(
                f"To continue, add: {where}--run-id {shlex.quote(conversation.key)}" + " (or --continue)" * (not where)
            )
        return 0

    run_to_exit(work, on_ctrl_c=shell.on_ctrl_c)


def _open_keyboard(history: Sequence[dict[str, Any]]) -> contextlib.AbstractAsyncContextManager[Keyboard]:
    if sys.stdin.isatty() and sys.stdout.isatty() and not is_dumb_terminal():
        return open_live_prompt([typed_text(each) for each in history if each["role"] == "user"], Completions())
    return open_plain_keyboard()


async def _read(store: Any, key: str, agent: str) -> RunView | None:
    """The stored conversation, if there is one. Another kind of run is refused before anything touches it."""
    try:
        run: RunView | None = store and await store.read(key)
    except StoreError:  # if it is there but damaged, opening it says so
        return None
    if not (run and run.root.children):
        return None
    tops = run.root.children
    if [(top.kind, top.agent) for top in tops] != [("spawned", agent)] or tops[0].state == "closed":
        whose = f" It is with {tops[0].agent}." * (tops[0].agent != agent)
        raise ConfigError(f"run {key!r} is not an open conversation with {agent}: use another --run-id.{whose}")
    if run.owned:
        raise RunLocked(f"the conversation {key!r} is in use by another process")
    return run


def _recap(run: RunView, history: Sequence[dict[str, Any]], flags: Flags) -> None:
    note(f"Continuing the run {run.run_id}, after {count(len(history), 'message')}.")
    console = open_console(stderr=True)
    said = [each for each in history if each["role"] in ("user", "assistant") and each.get("content")]
    for message in said[-RECAP_MESSAGES:]:
        lines = clean(typed_text(message) if message["role"] == "user" else str(message["content"])).splitlines()
        text = "\n".join(line[:1000] for line in lines[:RECAP_LINES]) + "\n…" * (len(lines) > RECAP_LINES)
        console.print(Text(f"> {text}", "bold") if message["role"] == "user" else Text(text, "dim"))
    if flags.budget != Budget():
        note("It keeps the caps that it began with, where those are tighter; /budget raises them.")
    if run.status == "running":
        note("Its last turn was cut off, and is not continued automatically.")
