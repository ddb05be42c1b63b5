"""`module:attr`."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from ... import ConfigError
from .._text import nearest, raised_at


def import_object(spec: str, folder: Path) -> Any:
    """The module may also be the path of a .py file. It is looked for in `folder`, then in the current folder."""
    name, _, attributes = (part.strip() for part in spec.rpartition(":"))
    if name.endswith(".py"):
        if not (path := folder / name).is_file():
            raise ConfigError(f"there is no file {path}")
        folder, name = path.parent, path.stem
    if not all(name.split(".")) or not attributes:
        raise ConfigError(f"{spec!r} is not of the form module:attr")
    for place in (os.getcwd(), os.path.abspath(folder)):
        if place not in sys.path:
            sys.path.insert(0, place)
    try:
        found = importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = f": {nearest(name, beside)}" if (beside := sorted(path.stem for path in folder.glob("*.py"))) else ""
            raise ConfigError(f"there is no module {name!r}{hint}") from None
        raise ConfigError(f"importing {name} failed: {type(error).__name__}: {error}{raised_at(error)}") from error
    origin, meant = getattr(found, "__file__", None), folder / f"{name}.py"
    if meant.is_file() and not (origin and os.path.realpath(origin) == os.path.realpath(meant)):
        raise ConfigError(
            f"{meant} cannot be imported, since {origin or 'another module'} has the same name: rename it"
        )
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            public = [each for each in dir(found) if not each.startswith("_")]
            where = getattr(found, "__file__", None) or name
            raise ConfigError(f"{where} has no {attribute!r}: {nearest(attribute, public)}")
        found = getattr(found, attribute)
    return found
