"""The SQL that lists runs and open requests, a page at a time."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from .._journal._codec import decode_request
from .._journal._numbers import LARGEST
from .._values._errors import ConfigError, StoreError
from ._schema import ID_START, INDEXED_BYTES
from ._tables import Connection, Run, to_bytes
from ._views import OpenRequest, RunInfo

T = TypeVar("T")

Summary = tuple[str, str, float, float]  # run id, status, created, updated


class Where(NamedTuple):
    """A condition with its parameters."""

    sql: str = "1 = 1"
    parameters: tuple[object, ...] = ()

    def also(self, sql: str, *parameters: object) -> "Where":
        return Where(f"{self.sql} AND {sql}", self.parameters + parameters)


def starting_with(prefix: str) -> Where:
    """The runs whose id starts so. It compares bytes, so no character is a wildcard."""
    if not (start := to_bytes(prefix, "prefix")):
        return Where()
    indexed = start[:INDEXED_BYTES]
    in_range = Where(f"{ID_START} >= ? AND {ID_START} < ?", (indexed, indexed + b"\xff"))  # UTF-8 has no such byte
    return in_range if start == indexed else in_range.also(f"substr(run_id, 1, {len(start)}) = ?", start)


def of_key_or_prefix(key: str | None, prefix: str) -> Where:
    where = starting_with(prefix)
    return where if key is None else where.also("run = ?", Run(key).key)


def checked_limit(limit: int | None) -> int:
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int) or limit < 0):
        raise ConfigError(f"limit must be a whole number from 0 up, not {limit!r}")
    return LARGEST if limit is None else min(limit, LARGEST)


def summaries(db: Connection, where: Where, limit: int = 1, newest_first: bool = False) -> list[Summary | StoreError]:
    """List the summaries of runs. A damaged row is returned as its error."""
    sql = f"""SELECT run, run_id, status, created, updated FROM toolnexus_runs WHERE {where.sql}
        ORDER BY {"updated DESC, run DESC" if newest_first else "created, run"} LIMIT ?"""
    return _each_row(_summary, db.execute(sql, (*where.parameters, limit)).fetchall())


def after_run(db: Connection, where: Where, after: RunInfo | str, newest_first: bool) -> Where:
    column, sign = ("updated", "<") if newest_first else ("created", ">")
    if isinstance(after, RunInfo):
        place = getattr(after, column), Run(after.run_id).key
    elif isinstance(after, str):
        place = db.execute(f"SELECT {column}, run FROM toolnexus_runs WHERE run = ?", (Run(after).key,)).fetchone()
        if place is None:
            raise StoreError(f"there is no run {after!r} to list after: it may have been deleted since")
    else:
        raise ConfigError(f"after must be a run of the page before, or its id, not {type(after).__name__}")
    return where.also(f"({column}, run) {sign} (?, ?)", *place)


def requests(db: Connection, where: Where, limit: int) -> list[OpenRequest | StoreError]:
    """List the open requests, oldest first. A damaged row is returned as its error."""
    sql = f"""SELECT run, run_id, id, body, checksum, opened, place
        FROM toolnexus_requests LEFT JOIN toolnexus_runs USING (run) WHERE {where.sql}
        ORDER BY opened, run, place LIMIT ?"""
    return _each_row(_request, db.execute(sql, (*where.parameters, limit)).fetchall())


def after_request(db: Connection, where: Where, after: OpenRequest | str) -> Where:
    if not isinstance(after, OpenRequest | str):
        raise ConfigError(f"after must be a request of the page before, or its id, not {type(after).__name__}")
    id, place = (after, None) if isinstance(after, str) else (after.request.id, getattr(after, "_place", None))
    if place is None and id.isprintable():  # ours all are, and no database takes every text
        place = db.execute("SELECT opened, run, place FROM toolnexus_requests WHERE id = ?", (id,)).fetchone()
    if place is None:
        raise StoreError(f"there is no open request {id!r} to list after: it may have been answered since")
    return where.also("(opened, run, place) > (?, ?, ?)", *place)


def _each_row(read: Callable[..., T], rows: Iterable[Sequence[Any]]) -> list[T | StoreError]:
    """Read rows that begin with a run's key and id, so that one that is damaged spoils no other."""
    found: list[T | StoreError] = []
    for key, run_id, *rest in rows:
        run = None
        with contextlib.suppress(TypeError, ValueError):
            run = Run(str(run_id, "utf-8", "surrogatepass"))
        if run is None or run.key != key:
            name = key.hex() if isinstance(key, bytes) else repr(key)
            found.append(StoreError(f"the run with the key {name} is damaged (its id is lost): restore a backup"))
            continue
        try:
            found.append(read(run, *rest))
        except (ValueError, RecursionError) as error:
            found.append(run.damaged(str(error)))
    return found


def _summary(run: Run, *columns: object) -> Summary:
    return (run.id, *msgspec.convert(columns, tuple[str, float, float]))


def _request(run: Run, id: object, body: object, checksum: object, opened: float, place: int) -> OpenRequest:
    if not isinstance(body, bytes) or checksum != run.checksum(id, body):
        raise ValueError(f"request {id!r} does not match its checksum")
    found = OpenRequest(run.id, decode_request(body))
    object.__setattr__(found, "_place", (opened, run.key, place))
    return found
