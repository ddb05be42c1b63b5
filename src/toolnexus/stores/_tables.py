"""What all the SQL of the stores has in common. It blocks, and runs inside a caller's transaction."""

import contextlib
import hashlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from .._values._errors import ConfigError, StoreError


class Connection(Protocol):
    """A connection in autocommit mode, with `?` as its placeholder. `execute` returns a DB-API cursor."""

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Any: ...

    def rollback(self) -> None: ...


class NoStore(StoreError):
    """Nothing has created the store yet. To some calls that is the same as an empty one."""


def to_bytes(text: str, name: str) -> bytes:
    """Any text, even with a lone surrogate. `name` is what the caller knows it as."""
    if not isinstance(text, str):
        raise ConfigError(f"{name} must be a string, not {type(text).__name__}")
    return text.encode("utf-8", "surrogatepass")


def key_of(encoded: bytes) -> bytes:
    """What stands for a text in rows and locks, since no index takes any text of any length."""
    return hashlib.sha256(encoded).digest()[:16]


def lock_of(key: bytes) -> int:
    return int.from_bytes(key[:8]) >> 2  # fits a file offset and a BIGINT


class Run:
    """A run's id, with its key and the number of its lock."""

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self.encoded = to_bytes(run_id, "run_id")
        self.key = key_of(self.encoded)
        self.lock = lock_of(self.key)

    def checksum(self, place: object, body: bytes) -> int:
        """It covers where the body belongs, so a row that moved is damaged too."""
        return zlib.crc32(body, zlib.crc32(self.key + str(place).encode()))

    def damaged(self, what: str) -> StoreError:
        return StoreError(f"run {self.id!r} is damaged ({what}): restore the store from a backup, or delete the run")


@contextlib.contextmanager
def transaction(db: Connection, begin: str) -> Iterator[None]:
    try:
        db.execute(begin)
        yield
        db.execute("COMMIT")
    except BaseException:
        with contextlib.suppress(Exception):  # the first error is the one that explains
            db.rollback()
        raise
