"""The SQL that reads and deletes one run: its batches of records, its snapshot, its entries and its count of stops."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import msgspec

from .._journal._codec import readable_record
from .._journal._numbers import has_long_number
from . import _media
from ._schema import TABLES_OF_A_RUN, VERSION
from ._tables import Connection, Run, key_of, to_bytes

MAX_BATCHES_BEHIND = 256  # from further behind a snapshot, a reader takes it without measuring both ways
PAGE_BATCHES, PAGE_BYTES = 1000, 1 << 20
FEW_BATCHES = 8  # these make one page, which saves asking for their sizes

_split = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Position(msgspec.Struct, frozen=True):
    """Where a journal ends. `created` tells a run that was begun again, and `crc` one that came from a backup."""

    batches: int = 0
    created: float | None = None
    crc: int | None = None  # of the last batch


def entry_key(name: str) -> bytes:
    return key_of(to_bytes(name, "the key of an entry"))


class Head(msgspec.Struct, frozen=True):
    """What a new owner needs to know of a run before it reads any record."""

    end: Position
    stops: int
    open_request: str | None  # any one of them
    continues: bool  # whether the run still goes through the position that was asked about
    snapshot_at: int  # the batch that the snapshot follows, or 0
    entry: bytes | None


_HEAD = """SELECT runs.batches, runs.created,
        (SELECT max(number) FROM toolnexus_batches WHERE run = wanted.run),
        (SELECT crc FROM toolnexus_batches WHERE run = wanted.run AND number = runs.batches),
        (SELECT crc FROM toolnexus_batches WHERE run = wanted.run AND number = ?),
        (SELECT asked FROM toolnexus_stops WHERE run = wanted.run),
        (SELECT max(id) FROM toolnexus_requests WHERE run = wanted.run),
        (SELECT number FROM toolnexus_snapshots WHERE run = wanted.run AND created = runs.created),
        entries.checksum, entries.body
    FROM (SELECT ? AS run) AS wanted
    LEFT JOIN toolnexus_runs AS runs ON runs.run = wanted.run
    LEFT JOIN toolnexus_entries AS entries
        ON entries.run = wanted.run AND entries.entry = ? AND entries.created = runs.created"""


def head(db: Connection, run: Run, after: Position | None, entry: bytes) -> Head:
    """One query, whatever the run's length. `entry` is the key of the one to look up, or empty."""
    row = db.execute(_HEAD, (after.batches if after else 0, run.key, entry)).fetchone()
    expected, created, last, crc, crc_then, stops, open_request, snapshot_at, checksum, body = row
    end = Position(_length(run, expected, last), created, crc)
    if body is not None:
        try:
            body = _unpacked(db, run, entry.hex(), body, checksum, {})
        except ValueError as error:
            raise run.damaged(f"entry {entry.hex()}: {error}") from error
    return Head(
        end,
        stops if isinstance(stops, int) else 0,
        open_request,
        after is not None and (after.created, after.crc) == (created, crc_then),
        snapshot_at if isinstance(snapshot_at, int) and 0 < snapshot_at <= end.batches else 0,
        body,
    )


def catch_up(db: Connection, run: Run, head: Head, known: int) -> tuple[bool, bytes | None, list[bytes]]:
    """The shortest way to the run's end: whether it starts after batch `known`, else any snapshot, and the records."""
    known, end, media = known if head.continues else 0, head.end.batches, dict[str, bytes]()
    if head.snapshot_at > known and not (head.continues and _fewer_bytes(db, run, known, head.snapshot_at)):
        body, checksum = db.execute(
            "SELECT body, checksum FROM toolnexus_snapshots WHERE run = ?", (run.key,)
        ).fetchone()
        with contextlib.suppress(ValueError):  # a snapshot only saves time: the batches have it all
            snapshot = _unpacked(db, run, f"snapshot {head.snapshot_at}", body, checksum, media)
            return False, snapshot, between(db, run, head.snapshot_at, end, media)
    return head.continues, None, between(db, run, known, end, media)


def _fewer_bytes(db: Connection, run: Run, known: int, snapshot_at: int) -> bool:
    """Whether the batches up to the snapshot are less to read than the snapshot is."""
    sql = """SELECT sum(length(body)) <= (SELECT length(body) FROM toolnexus_snapshots WHERE run = ?)
        FROM toolnexus_batches WHERE run = ? AND number > ? AND number <= ?"""
    if snapshot_at - known > MAX_BATCHES_BEHIND:
        return False
    return bool(db.execute(sql, (run.key, run.key, known, snapshot_at)).fetchone()[0])


def records(db: Connection, run: Run, version: int = VERSION) -> list[bytes]:
    """The run's records, oldest first, once none is found changed or missing."""
    expected, last = db.execute(
        "SELECT (SELECT batches FROM toolnexus_runs WHERE run = ?),"
        " (SELECT max(number) FROM toolnexus_batches WHERE run = ?)",
        (run.key, run.key),
    ).fetchone()
    return between(db, run, 0, _length(run, expected, last), {}, "checksum" if version == 1 else "crc")


def page(run: Run, known: int, end: int, db: Connection) -> tuple[list[bytes], int]:
    """The records of about `PAGE_BYTES` after batch `known`, and the last batch among them."""
    if end - known <= FEW_BATCHES:
        return between(db, run, known, end, {}), end
    sql = "SELECT length(body) FROM toolnexus_batches WHERE run = ? AND number > ? ORDER BY number LIMIT ?"
    sizes = itertools.accumulate(size or 0 for (size,) in db.execute(sql, (run.key, known, PAGE_BATCHES)).fetchall())
    last = min(known + max(1, sum(size <= PAGE_BYTES for size in sizes)), end)
    return between(db, run, known, last, {}), last


def _length(run: Run, expected: object, last: object) -> int:
    """How many batches the run has: none, if it is new."""
    if expected != last or not isinstance(last, int | None):
        raise run.damaged(f"it should end at batch {expected or 0}, and ends at {last or 0}")
    return last or 0


def between(db: Connection, run: Run, known: int, end: int, media: dict[str, bytes], crc: str = "crc") -> list[bytes]:
    """The records of the batches after `known`."""
    found: list[bytes] = []
    if known == end:
        return found
    sql = f"SELECT body, {crc} FROM toolnexus_batches WHERE run = ? AND number > ? AND number <= ? ORDER BY number"
    rows = db.execute(sql, (run.key, known, end)).fetchall()
    if known + len(rows) != end:
        raise run.damaged(f"it should have {end} batches of records, and has {known + len(rows)}")
    for number, (stored, checksum) in enumerate(rows, known + 1):
        try:
            lines = map(bytes, _split(_unpacked(db, run, number, stored, checksum, media)))
        except (ValueError, RecursionError) as error:
            where = f"batch {number}" if known else f"batch {number}, from record {len(found) + 1}"
            raise run.damaged(f"{where}: {error}") from error
        found += map(readable_record, lines) if has_long_number(stored) else lines
    return found


def _unpacked(db: Connection, run: Run, place: object, body: Any, checksum: Any, media: dict[str, bytes]) -> bytes:
    if not isinstance(body, bytes) or checksum != run.checksum(place, body):
        raise ValueError("it does not match its checksum")
    return _media.unpack(db, body, media)


def delete(db: Connection, key: bytes) -> bool:
    """Return whether there was anything of the run with that key. It need not be sound."""
    _media.drop(db, key)
    return sum(db.execute(f"DELETE FROM {table} WHERE run = ?", (key,)).rowcount for table in TABLES_OF_A_RUN) > 0


def ask_to_stop(db: Connection, run: Run) -> None:
    sql = "INSERT INTO toolnexus_stops VALUES (?, 1) ON CONFLICT (run) DO UPDATE SET asked = toolnexus_stops.asked + 1"
    db.execute(sql, (run.key,))


def stops(db: Connection, keys: Sequence[bytes]) -> dict[bytes, int]:
    """How often each run was asked to stop, for those that ever were."""
    found: dict[bytes, int] = {}
    for start in range(0, len(keys), 30_000):  # either database limits a statement's parameters
        some = keys[start : start + 30_000]
        sql = f"SELECT run, asked FROM toolnexus_stops WHERE run IN ({', '.join('?' * len(some))})"
        found.update(db.execute(sql, some).fetchall())
    return found
