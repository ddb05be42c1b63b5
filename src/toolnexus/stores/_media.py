"""Images and documents, kept once however many records and runs repeat them.

They arrive as data URLs inside a body: a batch of records, a snapshot or an entry. `pack` cuts their base64 out, and
lists the cuts in a header before what is left:

    NUL  [[offset, SHA-256 in hex], ...]  NUL  the rest of the body

Nothing in the body itself marks a cut, so no text can be mistaken for one. A body with no media is stored as it is,
unless it starts with NUL, which JSON never does: then it gets an empty header.
"""

import binascii
import hashlib
import re
from collections.abc import Iterable, Mapping

import msgspec

from ._tables import Connection, Run

MIN_CHARS = 1024  # a smaller one is not worth two rows

_NUL = b"\0"
_MARK = b";base64,"
_DATA = re.compile(_MARK + rb"([A-Za-z0-9+/]{%d,})" % MIN_CHARS)


def needs_packing(body: bytes) -> bool:
    """If not, the body is stored as it is."""
    return (len(body) > MIN_CHARS and _MARK in body) or body.startswith(_NUL)


def pack(body: bytes, media: dict[bytes, bytes]) -> bytes:
    """The body as it is stored. What was cut out of it is added to `media`, by digest."""
    cuts: list[tuple[int, str]] = []
    kept: list[bytes] = []
    end = offset = 0
    for match in _DATA.finditer(body):
        start, stop = match.span(1)
        kept.append(body[end:start])
        offset += start - end
        end = stop - (stop - start) % 4  # whole groups of four always encode back to the same text
        data = binascii.a2b_base64(body[start:end])
        digest = hashlib.sha256(data).digest()
        media[digest] = data
        cuts.append((offset, digest.hex()))
    if not (cuts or body.startswith(_NUL)):
        return body
    return b"".join([_NUL, msgspec.json.encode(cuts), _NUL, *kept, body[end:]])


def unpack(db: Connection, stored: bytes, seen: dict[str, bytes]) -> bytes:
    """The body that `pack` was given, or `ValueError`. `seen` saves reading the same media twice."""
    if not stored.startswith(_NUL):
        return stored
    _, header, rest = stored.split(_NUL, 2)
    parts: list[bytes] = []
    end = 0
    for offset, digest in msgspec.json.decode(header, type=list[tuple[int, str]]):
        if digest not in seen:
            seen[digest] = binascii.b2a_base64(_read(db, bytes.fromhex(digest)), newline=False)
        parts += rest[end:offset], seen[digest]
        end = offset
    return b"".join([*parts, rest[end:]])


def without_media(stored: bytes) -> bytes:
    """The body with its media left out. It is still valid JSON."""
    return stored.split(_NUL, 2)[-1] if stored.startswith(_NUL) else stored


def _read(db: Connection, digest: bytes) -> bytes:
    row = db.execute("SELECT body FROM toolnexus_media WHERE digest = ?", (digest,)).fetchone()
    if not (row and isinstance(row[0], bytes) and hashlib.sha256(row[0]).digest() == digest):
        raise ValueError(f"its image or document {digest.hex()} is missing or changed")
    return row[0]


def guards(digests: Iterable[bytes]) -> set[int]:
    """The guards for adding or dropping this media. There are only 256, since each takes one of the server's locks."""
    return {digest[0] for digest in digests}


def guards_of(db: Connection, keys: Iterable[bytes]) -> set[int]:
    """The guards for deleting the runs with these keys."""
    sql = "SELECT digest FROM toolnexus_media_uses WHERE run = ?"
    digests = (digest for key in keys for (digest,) in db.execute(sql, (key,)))
    return guards(digest for digest in digests if digest and isinstance(digest, bytes))  # a run may be damaged


def keep(db: Connection, run: Run, media: Mapping[bytes, bytes]) -> None:
    """Add what the store does not have yet, and note that the run uses all of it."""
    for digest, data in media.items():
        if not db.execute("SELECT 1 FROM toolnexus_media WHERE digest = ?", (digest,)).fetchone():
            db.execute("INSERT INTO toolnexus_media VALUES (?, ?)", (digest, data))
        db.execute("INSERT INTO toolnexus_media_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (run.key, digest))


def drop(db: Connection, key: bytes) -> None:
    """Delete the media that only the run with this key uses."""
    db.execute(
        """DELETE FROM toolnexus_media WHERE digest IN (
            SELECT digest FROM toolnexus_media_uses AS ours WHERE run = ? AND NOT EXISTS (
                SELECT 1 FROM toolnexus_media_uses WHERE digest = ours.digest AND run <> ours.run))""",
        (key,),
    )
