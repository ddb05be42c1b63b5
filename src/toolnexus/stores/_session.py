"""The one connection through which an owner writes, however many runs it holds."""

import abc
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from ._tables import Connection
from ._threads import Outcome, in_batch

Item = TypeVar("Item")
T = TypeVar("T")

Write = Callable[[Connection], Any]
_Brought = tuple[Callable[..., list[Any]], Any, Collection[int]]  # the arguments of `Session.write`


class Session(abc.ABC):
    """A connection that any thread may use.

    `held` has the numbers of its locks, because neither database tells apart the locks of one holder.

    A write to rows that no run's lock covers names a guard: a 32-bit number, which one transaction has at a time.
    Any write may be rolled back and called again, so it must change nothing but the database.
    """

    busy_errors: tuple[type[Exception], ...] = ()  # see `Database._busy`

    def __init__(self, db: Connection) -> None:
        self.db = db
        self.mutex = threading.Lock()
        self.held: set[int] = set()

    def read(self, work: Callable[[Connection], T]) -> T:
        """Blocks. It is for the rows of a run that the session holds, which nobody else changes."""
        with self.mutex:
            self._check(after_commit=False)
            with self._reading():
                return work(self.db)

    def commit(self, writes: Sequence[Write], guards: Collection[int] = (), *, waits: bool = True) -> list[Any]:
        """Run the writes in one transaction. This call blocks. Unless it `waits`, any lock in its way fails it."""
        with self.mutex:
            self._check(after_commit=False)
            with self._writing(sorted(guards), waits):  # all first and in order, so that no two commits deadlock
                written = [write(self.db) for write in writes]
            self._check(after_commit=True)
            return written

    async def write(
        self, work: Callable[[list[Item], Connection], list[T]], item: Item, guards: Collection[int] = ()
    ) -> T:
        """Write in one commit with all that other tasks submit during the previous commit. This cannot be cancelled.

        `work` is called once, with the items of all who brought it, and gives a result for each.
        """
        result: T
        result, error = await in_batch(self._commit_all, (work, item, guards))
        if error is not None:
            raise error
        return result

    def _commit_all(self, brought: list[_Brought], waits: bool = True) -> list[Outcome]:
        """If another process's lock is in the way, find by halves the writes that it concerns, and commit the rest."""
        try:
            return [(result, None) for result in self._commit_together(brought, waits)]
        except Exception as error:
            if len(brought) == 1 or not isinstance(error, self.busy_errors):
                return [(None, error)] * len(brought)
        half = len(brought) // 2
        return self._commit_all(brought[:half], False) + self._commit_all(brought[half:], False)

    def _commit_together(self, brought: list[_Brought], waits: bool) -> list[Any]:
        if len(brought) == 1:
            [(work, item, guards)] = brought
            return list(self.commit([functools.partial(work, [item])], guards, waits=waits)[0])
        items = collections.defaultdict(list)
        for work, item, _ in brought:
            items[work].append(item)
        writes = [functools.partial(work, some) for work, some in items.items()]
        written = self.commit(writes, {guard for _, _, guards in brought for guard in guards}, waits=waits)
        results = dict(zip(items, map(iter, written), strict=True))
        return [next(results[work]) for work, _, _ in brought]

    # What a database supplies.

    @abc.abstractmethod
    def living(self, locks: Collection[int]) -> set[int]:
        """Those of the locks that anybody holds. Call it from a write."""

    @abc.abstractmethod
    def is_lost(self) -> bool:
        """Whether it is known that it can never write again, so that its runs may have new owners."""

    @abc.abstractmethod
    def _writing(self, guards: Sequence[int], waits: bool) -> AbstractContextManager[None]:
        """A transaction that has the guards."""

    def _reading(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    @abc.abstractmethod
    def _check(self, *, after_commit: bool) -> None:
        """Raise `StoreError` if the store has been lost in a way that the database itself does not report."""


def write_each(writes: list[Callable[[Connection], T]], db: Connection) -> list[T]:
    return [write(db) for write in writes]
