"""The results file of a map: one line of JSON for each item, and each item once."""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from .. import ConfigError
from ..agents import MapItem
from ._prompts import Prompts
from ._report import result_fields
from ._text import to_json

_START = b'{"index": '


class Results:
    """`kept` has the indexes of the lines that an earlier go at the job left."""

    def __init__(self, file: IO[bytes], owner: Mapping[str, str | None], kept: set[int]) -> None:
        self._file, self._owner = file, owner
        self.kept = kept

    def write(self, item: MapItem[Any]) -> None:
        """Hand the line to the system at once, so that a kill loses none."""
        if item.index not in self.kept:
            fields = {"index": item.index, "prompt": item.prompt, **result_fields(item.result), **self._owner}
            self._file.write(f"{to_json(fields)}\n".encode())
            self._file.flush()


@contextlib.contextmanager
def open_results(
    path: str, prompts: Prompts, *, agent: str, job: str | None = None, resuming: bool = False, overwrite: bool = False
) -> Iterator[Results]:
    """Open the file, or stdout for `-`. Unless `overwrite`, what it holds must be this job's, or `ConfigError`.

    `resuming` says that the job has run before and will give all its items again. Its `done` lines then stay, and
    the rest, which it tries again, go.
    """
    try:
        file = open(sys.stdout.fileno() if path == "-" else path, "ab", closefd=path != "-")  # noqa: SIM115
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}") from None
    with file:
        owner = {"agent": agent, "job": job}
        kept: set[int] = set()
        if path != "-" and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another job is writing to {path}: wait for it, or choose another --out") from None
            with open(path, "rb") as old, tempfile.TemporaryFile() as lines:
                if not overwrite:
                    lines.writelines(_lines_to_keep(path, old, prompts, owner if job and resuming else {}, kept))
                # A kill from here on leaves the start of these lines, and the job still has the others.
                file.truncate(0)
                lines.seek(0)
                shutil.copyfileobj(lines, file)
                file.flush()
        yield Results(file, owner, kept)


def _lines_to_keep(
    path: str, old: IO[bytes], prompts: Prompts, owner: Mapping[str, Any], kept: set[int]
) -> Iterator[bytes]:
    for number, line in enumerate(old, 1):
        if not line.strip():
            continue
        try:
            item = json.loads(line)
        except (ValueError, RecursionError):
            if owner and not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                return  # a kill tore it
            item = None
        if not (owner and isinstance(item, dict) and owner.items() <= item.items()):
            problem = "exists, and is not from a job that can be carried on here"
        elif not prompts.has(item.get("index"), item.get("prompt")):
            problem = f"has results for other prompts, as on its line {number}"
        else:
            if item.get("status") == "done" and item["index"] not in kept:
                kept.add(item["index"])
                yield line.rstrip() + b"\n"
            continue
        raise ConfigError(f"{path} {problem}: choose another --out, or replace it with --overwrite")
