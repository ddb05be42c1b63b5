"""The one connection through which an owner writes, however many runs it holds."""

import abc
import collections
import functools
import threading
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, TypeVar

from ._tables import Connection, transaction
from ._threads import in_batch

Item = TypeVar("Item")
T = TypeVar("T")

Write = Callable[[Connection], Any]

# A write to rows that no run's lock covers names a guard: a 32-bit number, which one transaction has at a time.
SHARED_ROWS = 0  # the guard of the media and the stops


class Session(abc.ABC):
    """A connection that any thread may use.

    `held` has the numbers of its locks, because neither database tells apart the locks of one holder.
    """

    def __init__(self, db: Connection, begin_write: str) -> None:
        self.db = db
        self.mutex = threading.Lock()
        self.held: set[int] = set()
        self._begin_write = begin_write

    def read(self, work: Callable[[Connection], T]) -> T:
        """Blocks. It is for the rows of a run that the session holds, which nobody else changes."""
        with self.mutex:
            self._check(after_commit=False)
            return work(self.db)

    def commit(self, writes: Sequence[Write], guards: Collection[int] = ()) -> list[Any]:
        """Run the writes in one transaction. This call blocks."""
        with self.mutex:
            self._check(after_commit=False)
            with transaction(self.db, self._begin_write):
                self._wait_for(sorted(guards))  # all first and in order, so that no two commits deadlock
                written = [write(self.db) for write in writes]
            self._check(after_commit=True)
            return written

    @abc.abstractmethod
    def living(self, locks: Collection[int]) -> set[int]:
        """Those of the locks that anybody holds. Call it from a write."""

    @abc.abstractmethod
    def _wait_for(self, guards: Sequence[int]) -> None:
        """Have the guards until the transaction ends."""

    @abc.abstractmethod
    def _check(self, *, after_commit: bool) -> None:
        """Raise `StoreError` if the store has been lost in a way that the database itself does not report."""

    def write(
        self, work: Callable[[list[Item], Connection], list[T]], item: Item, guards: Collection[int] = ()
    ) -> Awaitable[T]:
        """Write in one commit with all that other tasks submit during the previous commit. This cannot be cancelled.

        `work` is called once, with the items of all who brought it, and gives a result for each.
        """
        return in_batch(self._commit_all, (work, item, guards))

    def _commit_all(self, brought: list[tuple[Callable[..., list[Any]], Any, Collection[int]]]) -> list[Any]:
        if len(brought) == 1:
            [(work, item, guards)] = brought
            return list(self.commit([functools.partial(work, [item])], guards)[0])
        items = collections.defaultdict(list)
        for work, item, _ in brought:
            items[work].append(item)
        writes = [functools.partial(work, some) for work, some in items.items()]
        written = self.commit(writes, {guard for _, _, guards in brought for guard in guards})
        results = dict(zip(items, map(iter, written), strict=True))
        return [next(results[work]) for work, _, _ in brought]


def write_each(writes: list[Callable[[Connection], T]], db: Connection) -> list[T]:
    return [write(db) for write in writes]
