"""Where a job is kept: its store, and its name there. Both stay the same when only the format of `--out` changes."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from ...stores import StoreError, open_store

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".ndjson", ".json")


def is_stream(out: str) -> bool:
    """Whether `--out` is something that is written once, and has no folder to keep a store in."""
    is_named_so = out == "-" or out.startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_named_so or (os.path.exists(out) and not os.path.isfile(out))


def default_store(out: str) -> str:
    """`OUT.db`, unless the same results in another format have a store already."""
    return next(filter(os.path.isfile, (f"{each}.db" for each in _in_each_format(out))), f"{out}.db")


async def default_job(team: str, out: str, store: str) -> str:
    """The same for the same team and results file. Any other would be handed answers that are not its own."""
    outs = _in_each_format(out)
    if Path(out).suffix and os.path.abspath(store) in (os.path.abspath(f"{each}.db") for each in outs):
        places = [os.path.relpath(team, os.path.dirname(out) or ".")]  # their folder may be moved
    else:
        places = [f"{os.path.abspath(team)}\0{os.path.abspath(each)}" for each in outs]
    stem = "stdout" if out == "-" else Path(out).stem
    names = [f"{stem}-{hashlib.sha256(os.fsencode(each)).hexdigest()[:8]}" for each in places]
    async with open_store(store) as opened:
        with contextlib.suppress(StoreError):  # there is no store yet, or the job is about to say what is wrong
            for name in names:
                if await opened.runs(prefix=name, limit=1):
                    return name
    return names[0]


def files_of_job(out: str, others: list[str]) -> Callable[[str], bool]:
    """A test for `--out` in any format, its versions that were moved aside, `others`, and the files of their stores."""
    outs = list(map(os.path.abspath, _in_each_format(out)))
    files = [*outs, *(f"{each}.db" for each in outs), *map(os.path.abspath, others)]
    starts = (f"{os.path.splitext(outs[0])[0]}.edited", *(f"{each}-" for each in files))  # such as runs.db-wal
    return lambda path: os.path.abspath(path) in files or os.path.abspath(path).startswith(starts)


def _in_each_format(out: str) -> list[str]:
    """`out` itself comes first."""
    stem, suffix = os.path.splitext(out)
    return [out, *(stem + each for each in _SUFFIXES if suffix.lower() in _SUFFIXES)]
