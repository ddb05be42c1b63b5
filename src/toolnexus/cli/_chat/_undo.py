"""A record of what the built-in `edit` and `write` change, so that `/undo` can take it back."""

import contextlib
import hashlib
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import attrs

from ._diff import read_file

MAX_TURNS = 20
PARTLY = "partly"  # an outcome: something else changed the file between two edits, and undoing stopped there


@attrs.define
class _Change:
    """What one turn did to one file."""

    before: bytes | None  # `None` if the turn created it
    after: bytes  # a digest
    new_folders: list[Path]
    problem: str = ""  # why it can never be taken back
    was_refused: bool = False
    earlier: "_Change | None" = None  # what the turn had done before something else changed the file


class Edits:
    def __init__(self) -> None:
        self._turns: deque[dict[Path, _Change]] = deque(maxlen=MAX_TURNS)
        self._current: dict[Path, _Change] | None = None

    def begin_turn(self) -> None:
        self._current = None

    def forget(self) -> None:
        self._turns.clear()
        self._current = None

    @contextlib.contextmanager
    def recording(self, path: Path) -> Iterator[None]:
        """The `watch` of the built-in tools."""
        before, new_folders = _contents(path), [folder for folder in path.parents if not os.path.exists(folder)]
        try:
            yield
        finally:
            self._note(path, before, _contents(path), new_folders)

    def undo(self) -> dict[Path, str]:
        """Undo the edits of the latest turn that made any. Each file maps to "", `PARTLY`, or why it was not restored.

        The next call tries those files once more, in case the conflicting change has been removed.
        """
        changes, outcomes = self._turns.pop() if self._turns else {}, {}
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
        if changes:
            self._turns.append(changes)
        return outcomes

    def _note(self, path: Path, before: bytes | OSError | None, after: bytes | OSError | None, new: list[Path]) -> None:
        if not isinstance(after, bytes) or after == before:
            return
        if self._current is None:
            self._current = {}
            self._turns.append(self._current)
        earlier = self._current.get(path)
        if isinstance(before, OSError):
            self._current[path] = _Change(None, b"", [], f"it was not kept: {before.strerror or before}")
        elif earlier and before is not None and earlier.after == _digest(before):
            earlier.after = _digest(after)
        else:  # a command's change between two edits cannot be told from the person's own, so it has to stay
            self._current[path] = _Change(before, _digest(after), new, earlier=earlier)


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
        for folder in change.new_folders:
            folder.rmdir()
    return ""
