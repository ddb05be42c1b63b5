"""The results of a map as JSON Lines: a line for each row and model, added as it finishes, and each of them once.

These lines are `--out` itself. If that is a table, they are in a hidden file beside it, together with the digest of
each version of the table that was written. From them the next run learns whether `--out` is this job's to replace.
"""

import contextlib
import fcntl
import json
import os
import sqlite3
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ... import ConfigError
from .._terminal import note
from .._text import to_json
from ._input import Entry, Input, plain_row_key
from ._places import is_stream
from ._table import SUFFIXES, Table

_START = b'{"index": '
_DIGEST = b'{"table": '
_WOULD_LOSE = "--overwrite would replace those answers, and pay for every row again"
_NOTHING_SPENT: dict[str, Any] = {"total_tokens": 0, "estimated_tokens": 0, "turns": 0, "limit": None, "requests": []}


def unsent(status: str, reason: str) -> dict[str, Any]:
    """The result of a row that no model has seen."""
    return {"status": status, "text": reason, **_NOTHING_SPENT}


def lines_of_row(out: str, key: str) -> list[dict[str, Any]]:
    """The results in `out` of the row with this key or, if rows have none, this prompt. Raises `ConfigError`."""
    try:
        with open(_path_of_lines(out), "rb") as file:
            lines = (line for line in map(_parsed, file) if isinstance(line, dict) and "job" in line)
            return [line for line in lines if (line.get("key") or line.get("prompt")) in (key, plain_row_key(key))]
    except OSError as error:
        raise ConfigError(f"{out} is not the --out of a job: {error.filename}: {error.strerror}") from None


def _path_of_lines(out: str) -> str:
    table = Path(out).resolve()
    return str(table.with_name(f".{table.name}.jsonl")) if Path(out).suffix.lower() in SUFFIXES else out


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


class _Foreign(Exception):
    """`--out` is not this job's to replace. `cause` follows the file's name in a sentence."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause, remedy


class Results:
    """`models` are those that are compared, or else only `None`. Close it when done."""

    def __init__(
        self, out: str, table: Table | None, source: Input, models: list[str | None], *, agent: str, job: str | None
    ) -> None:
        self._out, self._table, self._source, self._models = out, table, source, models
        self._path = _path_of_lines(out)
        self._owner = {"agent": agent, "job": job}
        self._file: IO[bytes] | None = None
        self._has_outdated_lines = False
        self._table_digest: str | None = None
        self._has_earlier = False  # `--out` has results of this job
        self._failed_before: set[int] = set()  # the hashes of those rows' keys and prompts
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE lines (row INTEGER, model TEXT, recipe TEXT, line TEXT, UNIQUE (row, model))")

    def close(self) -> None:
        self._db.close()

    def line(self, entry: Entry, model: str | None) -> str | None:
        if entry.skipped:
            return self._as_line(entry, model, unsent("skipped", entry.skipped))
        found = self._db.execute("SELECT line FROM lines WHERE row = ? AND model = ?", (entry.id, model or ""))
        return next((line for (line,) in found), None)

    def failed_before(self, entry: Entry) -> bool:
        return hash(f"{entry.key} {entry.prompt}") in self._failed_before

    def check_owner(self, store: str | None, *, job_exists: bool, overwrite: bool) -> None:
        """Unless `overwrite`, refuse an `--out` that holds anything which this job could not write again."""
        try:
            if self._table:
                self._check_table(self._table)
            else:
                self._check_lines()
            if self._has_earlier and not job_exists:
                remedy = f"give the --store that has it, or choose another --out. {_WOULD_LOSE}"
                raise _Foreign(f"has the results of a job that is not in {store}", remedy)
        except _Foreign as foreign:
            if not overwrite:
                raise ConfigError(f"{self._out} {foreign.cause}: {foreign.remedy}") from None
            note(f"{self._out} {foreign.cause}. --overwrite replaces it.", "yellow")

    def _check_table(self, table: Table) -> None:
        self._table_digest = table.digest()
        try:
            digests = self._check_lines()
        except _Foreign:
            if self._table_digest:
                raise
            digests = set()
        if self._table_digest is None:
            self._has_earlier = False
        elif not digests:
            raise _not_ours()
        elif self._table_digest not in digests:
            remedy = "move your version away, and run this again. The job still has its answers"
            raise _Foreign("has changed since this job wrote it", remedy)

    def _check_lines(self) -> set[str]:
        """Return the digests of tables that are among the lines."""
        digests: set[str] = set()
        for earlier in self._earlier_lines():
            if not (isinstance(earlier, dict) and self._owner.keys() <= earlier.keys()):
                raise _not_ours()
            if (job := earlier["job"]) is None:
                raise _Foreign("has the results of a run with no store", f"choose another --out. {_WOULD_LOSE}")
            if job != self._owner["job"]:
                remedy = f"carry that job on with --job {job} and its store, or choose another --out. {_WOULD_LOSE}"
                raise _Foreign("has the results of a job with another name, team file or path", remedy)
            self._has_earlier = True
            if isinstance(earlier.get("table"), str):
                digests.add(earlier["table"])
            elif earlier.get("status") == "error":
                self._failed_before.add(hash(f"{earlier.get('key')} {earlier.get('prompt')}"))
        return digests

    def _earlier_lines(self) -> Iterator[Any]:
        """Each as JSON, or else `None`. A last line that a kill has torn is left out."""
        if is_stream(self._path) or not os.path.exists(self._path):
            return
        with open(self._path, "rb") as file:
            for line in filter(bytes.strip, file):
                may_be_ours = any(start.startswith(line[: len(start)]) for start in (_START, _DIGEST))
                if (earlier := _parsed(line)) is not None or line.endswith(b"\n") or not may_be_ours:
                    yield earlier

    def keep_earlier_answers(self) -> None:
        """For a cluster, whose recipe only its workers know. Keep the answers in `--out` until they have spoken."""
        for earlier in self._earlier_lines():
            if isinstance(earlier, dict) and (earlier.get("job"), earlier.get("status")) == (
                self._owner["job"],
                "done",
            ):
                entry = self._source.with_index(earlier["index"])
                if entry and entry.prompt == earlier["prompt"]:
                    self.set(entry, None, earlier)

    def drop_other_recipes(self, recipe: str) -> int:
        """Return how many lines that were."""
        dropped = self._db.execute("DELETE FROM lines WHERE recipe != ?", (recipe,)).rowcount
        self._has_outdated_lines |= bool(dropped)
        return dropped

    def set(self, entry: Entry, model: str | None, result: Mapping[str, Any]) -> tuple[str | None, str]:
        """Give a row its result, unless that would replace an answer with a failure. Return the old and the new line.

        Inside `writing`, a kill from here on does not lose the line.
        """
        earlier, line = self.line(entry, model), self._as_line(entry, model, result)
        if earlier != line and (earlier is None or result["status"] in ("done", "stale")):
            values = entry.id, model or "", result.get("recipe"), line
            self._db.execute("INSERT OR REPLACE INTO lines VALUES (?, ?, ?, ?)", values)
            if earlier is not None:
                self._has_outdated_lines = True
            elif self._file:
                self._append(line)
        return earlier, line

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the file for the block. However that ends, `--out` is whole afterwards."""
        is_stdout, is_regular = self._path == "-", not is_stream(self._path)
        try:
            if self._table:  # whoever may not read the table must not read its hidden copy
                Path(self._path).touch(0o600)
                Path(self._path).chmod(0o600)
            self._file = file = open(sys.stdout.fileno() if is_stdout else self._path, "ab", closefd=not is_stdout)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"{self._out} cannot be written: {error.strerror}") from None
        with file:
            if is_regular:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    busy = f"another job is writing to {self._out}: wait for it, or choose another --out"
                    raise ConfigError(busy) from None
            self._write_all_lines(is_regular)
            try:
                yield
            finally:
                if self._has_outdated_lines and is_regular:
                    self._write_all_lines(is_regular)
                self.write_table()

    def write_table(self) -> None:
        """If `--out` is one. What somebody has saved there meanwhile is moved aside first."""
        if self._table is None:
            return
        if self._table.digest() not in (None, self._table_digest):
            path = self._table.path
            names = (path.with_stem(f"{path.stem}.edited{number or ''}") for number in range(sys.maxsize))
            aside = path.rename(next(name for name in names if not name.exists()))
            note(f"{self._out} was changed while the job ran. That version is now {aside.name}.", "yellow")
        self._table.write(self.line, self._note_table)

    def _note_table(self, digest: str) -> None:
        self._table_digest = digest
        self._append(to_json({"table": digest, **self._owner}))

    def _write_all_lines(self, truncate: bool) -> None:
        """A kill in the middle of this leaves some of the lines, and the store still has the others."""
        assert self._file is not None
        if truncate:
            self._file.truncate(0)
        if self._table_digest:
            self._note_table(self._table_digest)
        for entry in self._source.all():
            for line in filter(None, (self.line(entry, model) for model in self._models)):
                self._file.write(f"{line}\n".encode())
        self._file.flush()

    def _append(self, line: str) -> None:
        assert self._file is not None
        self._file.write(f"{line}\n".encode())
        self._file.flush()

    def _as_line(self, entry: Entry, model: str | None, result: Mapping[str, Any]) -> str:
        """`result` may be an earlier line, whose row has changed in other columns since."""
        row = {"index": entry.index, "prompt": entry.prompt, "key": entry.key, "input": entry.row.fields}
        compared = {"model": model} if model else {}
        return to_json({**row, **compared, **result, **row, "output": result.get("output"), **self._owner})


def _not_ours() -> _Foreign:
    remedy = "move it away, or choose another --out. --overwrite would delete what it holds"
    return _Foreign("exists, and this job has no record of writing it", remedy)
