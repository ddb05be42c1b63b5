"""Finding a saved conversation, and reminding the person of it."""

import os
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from ... import ConfigError
from ...stores import RunInfo, RunLocked, RunView, StoreError
from .._terminal import note, open_console
from .._text import clean, count
from ._mentions import typed_text
from ._saving import StateFile

RECAP_MESSAGES, RECAP_LINES = 6, 8
MAX_LISTED, MAX_SEARCHED = 15, 500


async def recent_runs(store: Any, address: str) -> list[RunInfo]:
    """The latest conversations that were last used in this folder, newest first."""
    try:
        runs: list[RunInfo] = await store.runs(newest_first=True, limit=MAX_SEARCHED, titles=True)
    except StoreError:  # nothing has been saved yet
        return []
    return [run for run in runs if StateFile(address, run.run_id).state.folder == os.getcwd()][:MAX_LISTED]


async def read_conversation(store: Any, key: str, agent: str) -> RunView | None:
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
        raise ConfigError(f"run {key!r} is not an open conversation with {agent}: choose another.{whose}")
    if run.owned:
        raise RunLocked(f"the conversation {key!r} is in use by another process")
    return run


def recap(run: RunView, history: Sequence[dict[str, Any]], *, has_caps: bool) -> None:
    note(f"Continuing the run {run.run_id}, after {count(len(history), 'message')}.")
    console = open_console(stderr=True)
    said = [each for each in history if each["role"] in ("user", "assistant") and each.get("content")]
    for message in said[-RECAP_MESSAGES:]:
        lines = clean(typed_text(message) if message["role"] == "user" else str(message["content"])).splitlines()
        text = "\n".join(line[:1000] for line in lines[:RECAP_LINES]) + "\n…" * (len(lines) > RECAP_LINES)
        console.print(Text(f"> {text}", "bold") if message["role"] == "user" else Text(text, "dim"))
    if has_caps:
        note("It keeps the caps that it began with, where those are tighter; /budget raises them.")
    if run.status == "running":
        note("Its last turn was cut off, and is not continued automatically.")
