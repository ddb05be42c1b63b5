"""A record of what the built-in `edit` and `write` change, so that `/undo` can take it back."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from .._terminal import note
from ._diff import read_file
from ._saving import write_privately

MAX_TURNS = 20
PARTLY = "partly"  # an outcome: something else changed the file between two edits, and undoing stopped there


class _Change(msgspec.Struct):
    """What one turn did to one file."""

    before: bytes | None  # `None` if the turn created it
    after: bytes  # a digest
    new_folders: int  # how many of the folders above it the turn created
    problem: str = ""  # why it can never be taken back
    was_refused: bool = False
    earlier: "_Change | None" = None  # what the turn had done before something else changed the file


_Turn = dict[Path, _Change]


class Edits:
    """The edits of one conversation's latest turns. If it has a folder, each turn is also a file there."""

    def __init__(self) -> None:
        self.switch_to(None)

    def switch_to(self, folder: Path | None) -> None:
        """Go on with another conversation's edits."""
        self._folder = folder
        self._turns: dict[int, _Turn] = {}  # by number, oldest first
        self._current: int | None = None
        for file in sorted(folder.glob("*.turn")) if folder else ():
            with contextlib.suppress(OSError, ValueError):
                changes = msgspec.msgpack.decode(file.read_bytes(), type=dict[bytes, _Change])
                self._turns[int(file.stem)] = {Path(os.fsdecode(path)): each for path, each in changes.items()}

    def originals(self) -> dict[Path, bytes | None]:
        """Each changed file as it was before the first of these edits."""
        found: dict[Path, bytes | None] = {}
        for changes in self._turns.values():
            for path, change in changes.items():
                while change.earlier:
                    change = change.earlier
                if not change.problem:
                    found.setdefault(path, change.before)
        return found

    def begin_turn(self) -> None:
        self._current = None

    @contextlib.contextmanager
    def recording(self, path: Path) -> Iterator[None]:
        """The `watch` of the built-in tools."""
        before, new_folders = _contents(path), sum(not os.path.exists(folder) for folder in path.parents)
        try:
            yield
        finally:
            self._note(path, before, _contents(path), new_folders)

    def undo(self) -> dict[Path, str]:
        """Undo the edits of the latest turn that made any. Each file maps to "", `PARTLY`, or why it was not restored.

        The next call tries those files once more, in case the conflicting change has been removed.
        """
        if not self._turns:
            return {}
        number = max(self._turns)
        changes, outcomes = self._turns[number], {}
        for path, change in list(changes.items())[::-1]:
            try:
                outcomes[path] = change.problem or _restore(path, change)
            except OSError as error:
                outcomes[path] = error.strerror or str(error)
            if not outcomes[path] and change.earlier:
                outcomes[path], change = PARTLY, change.earlier
                changes[path] = change
            elif not outcomes[path] or change.problem or change.was_refused:
                del changes[path]
            change.was_refused = True
        self._save(number)
        return outcomes

    def _note(self, path: Path, before: bytes | OSError | None, after: bytes | OSError | None, new: int) -> None:
        if not isinstance(after, bytes) or after == before:
            return
        if self._current is None:
            self._current = max(self._turns, default=0) + 1
        changes = self._turns.setdefault(self._current, {})
        earlier = changes.get(path)
        if isinstance(before, OSError):
            changes[path] = _Change(None, b"", 0, f"it was not kept: {before.strerror or before}")
        elif earlier and before is not None and earlier.after == _digest(before):
            earlier.after = _digest(after)
        else:  # a command's change between two edits cannot be told from the person's own, so it has to stay
            changes[path] = _Change(before, _digest(after), new, earlier=earlier)
        self._save(self._current)
        for number in list(self._turns)[:-MAX_TURNS]:
            self._turns[number].clear()
            self._save(number)

    def _save(self, number: int) -> None:
        """Write a turn's file. A turn that has no changes left is forgotten."""
        if not (changes := self._turns[number]):
            del self._turns[number]
        if self._folder is None:
            return
        file = self._folder / f"{number:09}.turn"
        try:
            if changes:
                write_privately(file, msgspec.msgpack.encode({bytes(path): each for path, each in changes.items()}))
            else:
                file.unlink(missing_ok=True)
        except OSError as error:
            note(f"/undo will not outlast this shell: {error}", "yellow")
            self._folder = None


def _contents(path: Path) -> bytes | OSError | None:
    try:
        return read_file(path)
    except OSError as error:
        return error


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _restore(path: Path, change: _Change) -> str:
    if os.path.realpath(path) != str(path) or (now := read_file(path)) is None or _digest(now) != change.after:
        return "it has changed since"
    if change.before is not None:
        path.write_bytes(change.before)
        return ""
    path.unlink()
    with contextlib.suppress(OSError):  # something else is in it by now
        for folder in path.parents[: change.new_folders]:
            folder.rmdir()
    return ""
