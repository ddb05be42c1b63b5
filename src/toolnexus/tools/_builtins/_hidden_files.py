"""What a sandboxed command must not read: the user's credentials, and files of secrets in the working folder."""

import contextlib
import itertools
import os
import pwd
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ._paths import is_open_store
from ._secret_files import IN_HOME, has_secret_name, holds_secrets

# They are looked for before each command, so a large tree is searched only to this depth.
_DEPTH = 3
_MAX_ENTRIES = 10_000  # in a tree that is searched to any depth
_MAX_OPENED = 500  # the files nearest the top are also opened, to find a private key under any name
_NOT_ENTERED = {".git", ".venv", "node_modules", "__pycache__"}
# Keys are often exported here, and a shell that runs one command reads none of them.
_START_UP_FILES = (".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile", ".config/fish")


def hidden_paths(root: Path) -> set[Path]:
    """Real paths of files and folders that exist. It reads the disk, and so blocks."""
    found = {*_in_homes(), *_in_working_folder(root)}
    if data_home := os.environ.get("XDG_DATA_HOME"):
        found.add(Path(data_home, "toolnexus"))
    real = {Path(os.path.realpath(path)) for path in found if os.path.isdir(path) or os.path.isfile(path)}
    real = {path for path in real if not root.is_relative_to(path)}
    return {path for path in real if real.isdisjoint(path.parents)}


def _in_homes() -> Iterator[Path]:
    homes = {os.path.expanduser("~")}
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    for home in homes:
        yield from (Path(home, name) for name in (*IN_HOME, *_START_UP_FILES))
        with contextlib.suppress(OSError):
            yield from (path for path in Path(home).iterdir() if has_secret_name(str(path)) and path.is_file())


def _in_working_folder(root: Path) -> Iterator[Path]:
    """A file that git tracks is not hidden: `git show` has it anyway, and `git diff` would show it as emptied."""
    index, count = b"", itertools.count()
    with contextlib.suppress(OSError):
        if (root / ".git/index").is_file():
            index = (root / ".git/index").read_bytes()
    for folder, names in _nearest_first(root):
        relative = folder.relative_to(root)
        has_database = any(name.endswith("-shm") for name in names)
        for name in names:
            path = os.path.join(folder, name)
            if holds_secrets(path) if next(count) < _MAX_OPENED else has_secret_name(path):
                if not _is_tracked(os.fsencode(relative / name), index):
                    yield Path(path)
            elif has_database and is_open_store(Path(path)):
                yield Path(path)


def _nearest_first(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, with the names of its files."""
    waiting, entries = deque([(root, 0)]), 0
    while waiting and (waiting[0][1] <= _DEPTH or entries < _MAX_ENTRIES):
        folder, depth = waiting.popleft()
        _, folders, names = next(os.walk(folder), ("", [], []))
        entries += len(folders) + len(names)
        inner = (folder / name for name in folders if name not in _NOT_ENTERED)
        waiting.extend((each, depth + 1) for each in inner if not os.path.islink(each))
        yield folder, names


def _is_tracked(path: bytes, index: bytes) -> bool:
    """In git's index, a path stands between its length and a null byte."""
    return len(path).to_bytes(2) + path + b"\0" in index
