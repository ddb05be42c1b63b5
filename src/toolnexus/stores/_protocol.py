"""The public protocols: what a user's own store must have."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Journal(Protocol):
    """The records of one run, opened by the run's owner. The runtime never makes two calls on a journal at once."""

    async def read(self) -> Sequence[bytes]:
        """Return all records so far, oldest first."""

    async def append(self, records: Sequence[bytes], *, status: str, requests: Mapping[str, bytes | None]) -> None:
        """Save the records atomically. Raise `StoreError` if they were not saved, or if the outcome is unknown.

        `status` is the run's new status. `requests` maps the id of each newly opened request to that request, and the
        id of each settled request to `None`.
        """

    async def aclose(self) -> None:
        """Release the run, so that another runtime can open it."""


class Store(Protocol):
    """The protocol of a store: append-only journals of JSON records, by run id."""

    async def open(self, run_id: str) -> Journal:
        """Lock a new or existing run and return its journal. Raise `RunLocked` if another live runtime owns the run."""
