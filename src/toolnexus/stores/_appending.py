"""The SQL that adds batches of records to runs. All the appends of one commit share a few statements."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import _mail, _media
from ._batches import Position, entry_key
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
_ADD_BATCHES = "INSERT INTO toolnexus_batches VALUES {}"
_ADD_BATCH = _ADD_BATCHES.format("(?, ?, ?, ?)")


class Batch:
    """One append, in the form in which it is stored."""

    def __init__(
        self,
        records: Sequence[bytes],
        status: str,
        requests: Mapping[str, bytes | None],
        snapshot: bytes | None,
        entries: Mapping[str, bytes],
        wake: _mail.Wake | None,
    ) -> None:
        self.body = b"[%b]" % b",".join(records)
        self.status, self.requests, self.snapshot, self.wake = status, requests, snapshot, wake
        self.entries = {entry_key(name): body for name, body in entries.items()} if entries else {}
        self.media: dict[bytes, bytes] = {}

    def needs_packing(self) -> bool:
        if not (self.snapshot or self.entries):
            return _media.needs_packing(self.body)
        return any(map(_media.needs_packing, (self.body, self.snapshot or b"", *self.entries.values())))

    def pack(self) -> None:
        """Move the media out of the bodies. Call it at most once, before `append`."""
        self.body = _media.pack(self.body, self.media)
        self.snapshot = self.snapshot and _media.pack(self.snapshot, self.media)
        self.entries = {key: _media.pack(body, self.media) for key, body in self.entries.items()}


class Append(NamedTuple):
    run: Run
    end: Position  # as its owner knows it
    batch: Batch
    open_request: str  # any one that its owner knows to be open, or empty


def append_all(appends: Sequence[Append], db: Connection) -> list[Position | None]:
    """Return each run's new end, or `None` for one that is not as its owner left it, and so gets nothing."""
    if len(appends) == 1 and appends[0].end.batches:
        return [_append_one(appends[0], db)]
    wanted = [(run.key, end.batches, request) for run, end, _, request in appends]
    sound = {key for cursor in _in_chunks(db, _AS_LEFT, wanted) for (key,) in cursor.fetchall()}
    runs, batches = [], []
    ends: list[Position | None] = []
    for run, end, batch, _ in appends:
        if run.key not in sound:
            ends.append(None)
            continue
        sound.remove(run.key)
        now = time.time()  # for each, since lists are in this order
        number, created = end.batches + 1, end.created if end.batches else now
        ends.append(position := Position(number, created, run.checksum(number, batch.body)))
        runs.append((run.key, run.encoded, batch.status, number, now, now))
        batches.append((run.key, number, batch.body, position.crc))
        _add_the_rest(db, run, position, batch, now)
    list(_in_chunks(db, _ADD_RUNS, runs))
    list(_in_chunks(db, _ADD_BATCHES, batches))
    return ends


def _append_one(append: Append, db: Connection) -> Position | None:
    """A lone append to a run that exists takes two statements."""
    (run, end, batch, request), now = append, time.time()
    if not db.execute(_ADVANCE_IF_AS_LEFT, (batch.status, now, run.key, end.batches, request, request)).rowcount:
        return None
    number = end.batches + 1
    end = Position(number, end.created, run.checksum(number, batch.body))
    db.execute(_ADD_BATCH, (run.key, number, batch.body, end.crc))
    _add_the_rest(db, run, end, batch, now)
    return end


def _in_chunks(db: Connection, sql: str, rows: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
    """Run `sql` over the rows, and yield its cursors. Powers of two keep the number of prepared statements small."""
    start = 0
    while start < len(rows):
        count = min(1 << (len(rows) - start).bit_length() - 1, MAX_ROWS)
        values = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * count)
        yield db.execute(sql.format(values), [value for row in rows[start : start + count] for value in row])
        start += count


def _add_the_rest(db: Connection, run: Run, end: Position, batch: Batch, now: float) -> None:
    if not (batch.requests or batch.entries or batch.media or batch.wake or batch.snapshot is not None):
        return
    key, number, created = run.key, end.batches, end.created
    for place, (id, request) in enumerate(batch.requests.items()):
        db.execute("DELETE FROM toolnexus_requests WHERE run = ? AND id = ?", (key, id))
        if request is not None:
            row = key, id, now, place, request, run.checksum(id, request)
            db.execute("INSERT INTO toolnexus_requests VALUES (?, ?, ?, ?, ?, ?)", row)
    if batch.snapshot is not None:
        db.execute(
            """INSERT INTO toolnexus_snapshots VALUES (?, ?, ?, ?, ?) ON CONFLICT (run) DO UPDATE SET
            created = excluded.created, number = excluded.number, checksum = excluded.checksum, body = excluded.body""",
            (key, created, number, run.checksum(f"snapshot {number}", batch.snapshot), batch.snapshot),
        )
    for entry, body in batch.entries.items():
        db.execute(
            """INSERT INTO toolnexus_entries VALUES (?, ?, ?, ?, ?) ON CONFLICT (run, entry) DO UPDATE SET
            created = excluded.created, checksum = excluded.checksum, body = excluded.body""",
            (key, entry, created, run.checksum(entry.hex(), body), body),
        )
    if batch.wake:
        _mail.set_wake(run.id, batch.wake, db)
    _media.keep(db, run, batch.media)
