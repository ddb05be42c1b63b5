"""Reading a folder: a row for each file."""

import os
import unicodedata
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

from ... import ConfigError
from .._text import plain_key
from ._rows import Layout, Row

_COLUMNS = ("path", "name")


def read_folder(folder: str, layout: Layout, wanted: Collection[str], is_ours: Callable[[str], bool]) -> Iterator[Row]:
    """Its files and those of its subfolders, by name. Hidden ones are left out, and so are the job's own."""
    if any(plain_key(name) not in _COLUMNS for name in wanted):
        raise ConfigError(
            "the rows of a folder have only {path} and {name}: write, say, --template 'Sum it up.' --attach '{path}'"
        )
    layout.columns, layout.width, layout.unit = list(_COLUMNS), len(_COLUMNS), "file"
    number = 0
    for parent, folders, names in os.walk(folder, onerror=_refuse):
        folders[:] = sorted(filter(_is_shown, folders))
        for name in sorted(filter(_is_shown, names)):
            if not is_ours(path := os.path.normpath(os.path.join(parent, name))):
                number += 1
                key = unicodedata.normalize("NFC", os.path.relpath(path, folder))  # as people type it
                yield Row(number, fields={"path": path, "name": name}, key=key)


def _is_shown(name: str) -> bool:
    """Not one of the files that Windows, macOS and Office leave beside people's own."""
    return not name.startswith((".", "~$")) and name.lower() not in ("thumbs.db", "desktop.ini", "__macosx")


def _refuse(error: OSError) -> NoReturn:
    raise ConfigError(f"the folder {error.filename} cannot be listed: {error.strerror}")
