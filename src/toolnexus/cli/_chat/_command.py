"""The command: its flags, and opening everything that the shell needs."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import click
from prompt_toolkit.utils import is_dumb_terminal

from ... import ConfigError, Document, Image
from ...agents import open_conversations
from .._exit import run_to_exit
from .._flags import Flags, attach_option, shared_flags
from .._saved import saved_conversations
from .._team import Team, load_team
from .._terminal import note
from ._agents import assistant, fit_to_shell
from ._conversation import Conversation
from ._keyboard import Keyboard, open_plain_keyboard
from ._mentions import typed_text
from ._prompt import open_live_prompt
from ._reopening import read_conversation
from ._saving import Latest, StateFile, drop_old_edits, with_default_store
from ._shell import Shell
from ._slash import Completions
from ._undo import Edits

LOCK_WAIT_MS = 1000  # for another shell that has the same conversation open, and is in a turn


@click.command()
@click.argument("words", nargs=-1, metavar="[TEAM] [PROMPT]")
@click.option("--continue", "-c", "continues", is_flag=True, help="Continue this folder's latest conversation.")
@click.option("--no-save", is_flag=True, help="Keep the conversation in memory only.")
@click.option(
    "--sandbox/--no-sandbox", default=None, help="Run bash under bubblewrap, with no network and no approvals."
)
@attach_option
@shared_flags
def chat(
    words: tuple[str, ...],
    continues: bool,
    no_save: bool,
    sandbox: bool | None,
    attachments: list[Image | Document],
    flags: Flags,
) -> None:
    """Talk with TEAM or, with none, with one assistant that has the built-in tools in the current folder.

    PROMPT is the first thing said. Enter steers a running turn, and Esc or Ctrl-C stops it with all that it has
    started. Conversations are saved in your data folder, or in --store: /resume lists them, and --run-id continues one.
    """
    team, prompt = _team_and_prompt(words)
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
    drop_old_edits()

    async def work() -> int:
        async with flags.open(loaded) as (agent, options):
            edits = Edits()
            fitted = fit_to_shell(agent, edits, flags.budget, sandbox=sandbox, compacts=not os.path.isfile(team or ""))
            key = options.pop("run_id") or ""
            stored = await read_conversation(options.get("store"), key, agent.name) if flags.run_id else None
            if continues and stored is None:
                raise ConfigError(f"this folder's latest conversation, {key}, is gone: leave --continue out")
            options.update({"wait_for": shell.ask, "guardrails": fitted.guardrails})
            if stored is None:  # these caps are stored with it, and hold when it is continued with no flags
                options["budget"] = flags.budget
            async with open_conversations(fitted.first, lock_wait_ms=LOCK_WAIT_MS, work=False, **options) as chats:
                conversation = Conversation(
                    chats, options.get("store"), key, fitted, edits, flags, loaded, team, attachments
                )
                note(f"{agent.name}: Esc or Ctrl-C stops a turn, Ctrl-D leaves, /help tells more.")
                history = await conversation.open(stored)
                async with _open_keyboard(history) as keyboard:
                    await shell.run(conversation, keyboard, prompt)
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


def _team_and_prompt(words: Sequence[str]) -> tuple[str | None, str]:
    """The first word is TEAM if it names a file or an object, even one that is missing."""
    first = words[0] if words else ""
    is_name = re.fullmatch(r"\S+(\.\w{2,4}|:[\w.]+)|\S*/\S*", first) or os.path.isfile(f"{first}.py")
    is_team = is_name or os.path.isfile(first) or os.path.isfile(first.rpartition(":")[0])
    return (first, " ".join(words[1:])) if is_team else (None, " ".join(words))
