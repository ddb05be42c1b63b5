"""The SQL that adds batches of records to runs. All the appends of one commit share a few statements."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from . import _mail, _media
from ._batches import Position
from ._tables import Connection, Run

MAX_ROWS = 64  # in one statement

# A few look-ups, enough to notice a table that was emptied or put back from a backup: the run has its first batch and
# the last that its owner knows of, and the request, if one is given, is still listed.
_HAS_ITS_ROWS = """EXISTS (SELECT 1 FROM toolnexus_batches WHERE run = {run} AND number = 1)
    AND EXISTS (SELECT 1 FROM toolnexus_batches WHERE run = {run} AND number = {known})
    AND ({request} = '' OR EXISTS (SELECT 1 FROM toolnexus_requests WHERE run = {run} AND id = {request}))"""
_AS_LEFT = f"""WITH wanted (run, known, request) AS (VALUES {{}}) SELECT run FROM wanted
    WHERE coalesce((SELECT batches FROM toolnexus_runs WHERE run = wanted.run), 0) = known
    AND (known = 0 OR {_HAS_ITS_ROWS.format(run="wanted.run", known="known", request="request")})"""
_ADVANCE_IF_AS_LEFT = f"""UPDATE toolnexus_runs SET status = ?, batches = batches + 1, updated = ?
    WHERE run = ? AND batches = ? AND {_HAS_ITS_ROWS.format(run="toolnexus_runs.run", known="batches", request="?")}"""
_ADD_RUNS = """INSERT INTO toolnexus_runs VALUES {} ON CONFLICT (run) DO UPDATE SET
    status = excluded.status, batches = excluded.batches, updated = excluded.updated"""
_ADD_RUN_IF_NEW = "INSERT INTO toolnexus_runs VALUES (?, ?, ?, 1, ?, ?) ON CONFLICT (run) DO NOTHING"
_ADD_BATCHES = "INSERT INTO toolnexus_batches VALUES {}"
_ADD_BATCH = _ADD_BATCHES.format("(?, ?, ?, ?)")


class Append(msgspec.Struct):
    """One batch of records, and whatever is written with it."""

    run: Run
    end: Position  # as its owner knows it
    open_request: str  # any one that its owner knows to be open, or empty
    body: bytes
    status: str
    requests: Mapping[str, bytes | None]
    snapshot: bytes | None
    entries: Mapping[bytes, bytes]
    wake: _mail.Wake | None
    media: dict[bytes, bytes] = {}

    def needs_packing(self) -> bool:
        if not (self.snapshot or self.entries):
            return _media.needs_packing(self.body)
        return any(map(_media.needs_packing, (self.body, self.snapshot or b"", *self.entries.values())))

    def pack(self) -> None:
        """Move the media out of the bodies. Call it at most once, before `append_all`."""
        self.body = _media.pack(self.body, self.media)
        self.snapshot = self.snapshot and _media.pack(self.snapshot, self.media)
        self.entries = {key: _media.pack(body, self.media) for key, body in self.entries.items()}


def append_all(appends: Sequence[Append], db: Connection) -> list[Position | None]:
    """Return each run's new end, or `None` for one that is not as its owner left it, and so gets nothing."""
    if len(appends) == 1:
        return [_append_one(appends[0], db)]
    wanted = [(each.run.key, each.end.batches, each.open_request) for each in appends]
    sound = {key for cursor in _in_chunks(db, _AS_LEFT, wanted) for (key,) in cursor.fetchall()}
    runs, batches = [], []
    ends: list[Position | None] = []
    for append in appends:
        if (key := append.run.key) not in sound:
            ends.append(None)
            continue
        sound.remove(key)
        now = time.time()  # for each, since lists are in this order
        ends.append(end := _add_the_rest(db, append, now))
        runs.append((key, append.run.encoded, append.status, end.batches, now, now))
        batches.append((key, end.batches, append.body, end.crc))
    list(_in_chunks(db, _ADD_RUNS, runs))
    list(_in_chunks(db, _ADD_BATCHES, batches))
    return ends


def _append_one(append: Append, db: Connection) -> Position | None:
    """A lone append takes two statements."""
    run, known, request, now = append.run, append.end.batches, append.open_request, time.time()
    if known:
        cursor = db.execute(_ADVANCE_IF_AS_LEFT, (append.status, now, run.key, known, request, request))
    else:
        cursor = db.execute(_ADD_RUN_IF_NEW, (run.key, run.encoded, append.status, now, now))
    if not cursor.rowcount:
        return None
    end = _add_the_rest(db, append, now)
    db.execute(_ADD_BATCH, (run.key, end.batches, append.body, end.crc))
    return end


def _in_chunks(db: Connection, sql: str, rows: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    """Run `sql` over the rows, and yield its cursors. Powers of two keep the number of prepared statements small."""
    start = 0
    while start < len(rows):
        count = min(1 << (len(rows) - start).bit_length() - 1, MAX_ROWS)
        values = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * count)
        yield db.execute(sql.format(values), list(itertools.chain.from_iterable(rows[start : start + count])))
        start += count


def _add_the_rest(db: Connection, append: Append, now: float) -> Position:
    """Write all but the run's row and the batch's, and return the run's new end."""
    run, number = append.run, append.end.batches + 1
    key, created = run.key, append.end.created if number > 1 else now
    end = Position(number, created, run.checksum(number, append.body))
    if not (append.requests or append.entries or append.media or append.wake or append.snapshot is not None):
        return end
    for place, (id, request) in enumerate(append.requests.items()):
        db.execute("DELETE FROM toolnexus_requests WHERE run = ? AND id = ?", (key, id))
        if request is not None:
            row = key, id, now, place, request, run.checksum(id, request)
            db.execute("INSERT INTO toolnexus_requests VALUES (?, ?, ?, ?, ?, ?)", row)
    if append.snapshot is not None:
        db.execute(
            """INSERT INTO toolnexus_snapshots VALUES (?, ?, ?, ?, ?) ON CONFLICT (run) DO UPDATE SET
            created = excluded.created, number = excluded.number, checksum = excluded.checksum, body = excluded.body""",
            (key, created, number, run.checksum(f"snapshot {number}", append.snapshot), append.snapshot),
        )
    for entry, body in append.entries.items():
        db.execute(
            """INSERT INTO toolnexus_entries VALUES (?, ?, ?, ?, ?) ON CONFLICT (run, entry) DO UPDATE SET
            created = excluded.created, checksum = excluded.checksum, body = excluded.body""",
            (key, entry, created, run.checksum(entry.hex(), body), body),
        )
    if append.wake:
        _mail.set_wake(run.id, append.wake, db)
    _media.keep(db, run, append.media)
    return end
