"""What the runtime needs of a store."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Journal(Protocol):
    """One run's records, open for its one owner. The runtime makes one call at a time."""

    async def read(self) -> Sequence[bytes]:
        """Every record so far, oldest first."""

    async def append(self, records: Sequence[bytes], *, status: str, requests: Mapping[str, bytes | None]) -> None:
        """Make all of this durable or none of it; raise `StoreError` if it is none, or if that is not known.

        `status` is the run's from here on. `requests` has, by id, those that opened, and `None` for those settled.
        """

    async def aclose(self) -> None:
        """Give up the run."""


class Store(Protocol):
    """Append-only journals of JSON records, by run id."""

    async def open(self, run_id: str) -> Journal:
        """Take the run, new or not. Raise `RunLocked` if it has a living owner."""
