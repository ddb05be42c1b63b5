"""Which store a conversation is saved in, which one was a folder's latest, and what the shell keeps beside it."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import attrs
import click
import msgspec

from ... import ConfigError
from .._flags import Flags
from .._saved import data_folder, saved_conversations
from .._terminal import note

UNDO_DAYS = 30


def with_default_store(flags: Flags, *, no_save: bool, continues: bool) -> Flags:
    """The flags, with the store that is to be used."""
    if no_save:
        if continues:
            raise click.UsageError("--continue adds to a saved conversation, so it cannot go with --no-save.")
        source = click.get_current_context().get_parameter_source("store")
        if flags.store and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError("--no-save and --store exclude each other.")
        return attrs.evolve(flags, store=None)
    if flags.store:
        return flags
    try:
        data_folder().mkdir(0o700, parents=True, exist_ok=True)
        problem = None if os.access(data_folder(), os.W_OK) else "it is read-only"
    except OSError as error:
        problem = error.strerror
    if problem is None:
        return attrs.evolve(flags, store=str(saved_conversations()))
    note(f"This conversation is not saved, since {data_folder()} cannot be used: {problem}.", "yellow")
    return flags


class Latest:
    """A small file that names the latest conversation with each TEAM, for the current folder and one store."""

    def __init__(self, store: str) -> None:
        name = hashlib.sha256(os.fsencode(f"{os.getcwd()}\0{store}")).hexdigest()[:32]
        self._path = data_folder() / "latest" / f"{name}.json"

    def find(self, team: str | None) -> tuple[str | None, str]:
        """TEAM and the run's id. With no `team` given, any will do. Raises `ConfigError`."""
        runs = self._read()
        spec = _plain(team) if team else next(reversed(runs), "")
        if spec not in runs:
            whose = f" with {team}" if team else ""
            raise ConfigError(f"there is no saved conversation{whose} in this folder: leave --continue out")
        return team or spec or None, runs[spec]

    def set(self, team: str | None, run_id: str) -> bool:
        """False, after a warning, if the file cannot be written."""
        runs = self._read()
        if list(runs.items())[-1:] == [(_plain(team), run_id)]:
            return True
        runs.pop(_plain(team), None)
        try:
            _write(self._path, runs | {_plain(team): run_id})
        except OSError as error:
            note(f"--continue will not find this conversation: {error}", "yellow")
            return False
        return True

    def _read(self) -> dict[str, str]:
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, str])
        return {}


class ShellState(msgspec.Struct):
    """What the shell knows about a conversation that is not in the store."""

    model: str | None = None  # from `/model`
    sandbox: bool = False
    news: list[str] = []  # what the model has not been told yet
    allowed: dict[str, str] = {}  # as `Approvals` has it
    folder: str | None = None  # where it was last used
    context_tokens: int = 0


class StateFile:
    """Holds one conversation's `ShellState`. `undo_folder` is where its edits are kept."""

    def __init__(self, store: str, run_id: str) -> None:
        store = store if "://" in store else os.path.realpath(store)
        name = hashlib.sha256(os.fsencode(f"{store}\0{run_id}")).hexdigest()[:32]
        self._path = data_folder() / "state" / f"{name}.json"
        self.undo_folder = data_folder() / "undo" / name
        self.state = ShellState()
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            self.state = msgspec.json.decode(self._path.read_bytes(), type=ShellState)

    def set(self, state: ShellState) -> None:
        if state == self.state:
            return
        self.state = state
        try:
            _write(self._path, msgspec.structs.asdict(state))
        except OSError as error:
            note(f"The shell's settings for this conversation are not saved: {error}", "yellow")


def drop_old_edits() -> None:
    """Delete the copies of files that are kept for `/undo`, for conversations that have made no edit for long."""
    with contextlib.suppress(OSError):
        for folder in (data_folder() / "undo").iterdir():
            if time.time() - folder.stat().st_mtime > UNDO_DAYS * 86_400:
                shutil.rmtree(folder)


def write_privately(path: Path, data: bytes) -> None:
    """Write a file under the data folder atomically, where only the user can read it."""
    data_folder().mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(data)
    draft.replace(path)


def _write(path: Path, value: object) -> None:
    write_privately(path, json.dumps(value, ensure_ascii=False).encode(errors="replace"))  # a name may be no UTF-8


def _plain(team: str | None) -> str:
    """`./team.toml` and `team.toml` are one team."""
    return os.path.relpath(team) if team and Path(team).exists() else team or ""
