"""The one interface through which the runtime uses any store.

`SqliteStore` and `PostgresStore` implement it. A user's own `Store` has only the four public methods, and `CustomStore`
adapts it. Its methods are private because those two classes are public.
"""

import abc
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from ._mail import Wake
    from ._mail_table import MailTable
    from ._views import OpenRequest


class Appendable(Protocol):
    """The part of a journal that a running tree uses.

    Neither a cancel nor a Ctrl-C cuts `append` or `aclose` short, unless another process's lock holds the append up.
    """

    @property
    def keeps_entries(self) -> bool:
        """Whether it keeps snapshots and entries. If not, `append` ignores them."""

    async def read_page(self, after: int) -> tuple[Sequence[bytes], int]:
        """Return some records from a position, and the next position. Start at 0; the last page is empty."""

    async def append(
        self,
        records: Sequence[bytes],
        *,
        status: str,
        requests: Mapping[str, bytes | None],
        entries: Mapping[str, bytes] | None = None,
    ) -> None:
        """Like `Journal.append`. In the same transaction, each of `entries` replaces the earlier one of its key."""

    async def aclose(self) -> None: ...


class OwnedJournal(Appendable, Protocol):
    """A run's journal, with its lock. It can be picked up where it was left, with no need to read all of it."""

    @property
    def position(self) -> object:
        """Where it ends, as of its last append, also once it is closed. Only `_take` can interpret it."""

    async def read(self) -> Sequence[bytes]: ...

    async def append(
        self,
        records: Sequence[bytes],
        *,
        status: str,
        requests: Mapping[str, bytes | None],
        entries: Mapping[str, bytes] | None = None,
        snapshot: bytes | None = None,
        wake: "Wake | None" = None,
    ) -> None:
        """`snapshot` is the state after these records, and replaces the earlier one. So does `wake`."""

    async def delete(self) -> None:
        """Remove the run, if there is anything of it. The journal keeps the lock, and is that of a new run."""


class News(NamedTuple):
    """The least that brings a reader up to date, and the entry that it asked for.

    `records` follow the reader's position if the run `continues` from there, else `snapshot`, else they are all.
    """

    continues: bool
    snapshot: bytes | None
    records: Sequence[bytes]
    entry: bytes | None


class Backend(abc.ABC):
    # A user's own store can be read only by a run's owner, so the reads that promise no lock may raise `RunLocked`.
    _reads_need_lock = False

    def _require(self, ability: str) -> None:  # noqa: B027
        """Raise `ConfigError` for a user's own store, which cannot do this: "delete", say."""

    @abc.abstractmethod
    async def open(self, run_id: str) -> OwnedJournal:
        """Like `Store.open`. If it raises, for a cancel or a Ctrl-C too, the lock is not taken."""

    @abc.abstractmethod
    async def _take(self, run_id: str, after: object = None, entry: str | None = None) -> tuple[OwnedJournal, News]:
        """Like `open`, but raise `RunLocked` at once, and read what is new.

        `after` is the `position` of an earlier journal of this run. `entry` is the key of an entry to look up.
        """

    @abc.abstractmethod
    async def _peek(self, run_id: str, entry: str | None = None) -> News:
        """The newest snapshot, the records after it and one entry, as of one moment and with no lock.

        Like the next two, it finds nothing if there is no such run, or no store yet.
        """

    @abc.abstractmethod
    async def _entry(self, run_id: str, key: str) -> bytes | None:
        """One entry, with no lock. It reads nothing else of the run."""

    @abc.abstractmethod
    async def _records(self, run_id: str) -> Sequence[bytes]:
        """Every record, with no lock."""

    @abc.abstractmethod
    async def _first_records(self, run_id: str) -> Sequence[bytes]:
        """At least those of the first append, with no lock. Raises `StoreError` if there has been none."""

    @abc.abstractmethod
    async def _requests(self, key: str | None, prefix: str) -> "list[OpenRequest] | None":
        """The open requests of that run, or of those whose id starts so. `None` if the store cannot list them."""

    @abc.abstractmethod
    async def delete(self, run_id: str) -> None:
        """Delete a run that has no owner, even if it is damaged."""

    @abc.abstractmethod
    async def _ask_to_stop(self, run_id: str) -> None:
        """Ask the run's current owner, if any, to stop. The owner may be in any process."""

    @abc.abstractmethod
    async def _asked_to_stop(self, journals: Iterable[OwnedJournal]) -> list[OwnedJournal]:
        """Those that are open, and have lost their lock or were asked to stop since this last returned them."""

    @abc.abstractmethod
    def _mail_table(self) -> "MailTable":
        """The rows of the mailbox."""

    @abc.abstractmethod
    def _kept_open(self) -> AbstractAsyncContextManager[None]:
        """Create the store if need be, and stay connected between runs. Blocks may nest, and be in any threads."""
