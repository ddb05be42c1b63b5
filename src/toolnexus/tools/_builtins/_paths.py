"""Which paths the file tools may touch."""

import os
import re
from pathlib import Path

from ..._values._errors import ToolnexusError


def inside(root: Path, path: str) -> Path:
    """The real path, with every link followed, if that is under `root` and is no part of an open database."""
    real = Path(os.path.realpath(root / path))
    if not real.is_relative_to(root):
        raise ToolnexusError(f"{path!r} is outside the working folder")
    # At a loop `realpath` gives up, and leaves the links in the rest of the path unfollowed.
    if any(map(os.path.islink, (real, *real.parents))):
        raise ToolnexusError(f"{path!r} leads through a loop of symbolic links")
    if is_open_database(real):
        raise ToolnexusError(f"{path!r} belongs to a store or another database that is open, so it cannot be used")
    return real


def is_open_database(file: Path) -> bool:
    """Whether this is a SQLite file in use, or one of its side files.

    It opens nothing. Closing any descriptor of such a file drops this process's locks on it, and then another process
    takes the database for unused and deletes its log. SQLite keeps the `-shm` file for as long as it is open.
    """
    return os.path.isfile(f"{_main_file(file)}-shm")


def is_open_store(file: Path) -> bool:
    """Whether that database is a store of runs, which has a `-lock` file too."""
    return is_open_database(file) and os.path.isfile(f"{_main_file(file)}-lock")


def _main_file(file: Path) -> str:
    return re.sub(r"-(wal|shm|lock)$", "", str(file))
