"""The one connection through which an owner writes, however many runs it holds."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ._tables import Connection, transaction

T = TypeVar("T")


class _Write:
    done = False
    value: Any = None
    error: Exception | None = None

    def __init__(self, work: Callable[[Connection], Any]) -> None:
        self.work = work


class Session:
    """Any thread may use it. `held` has the lock numbers of its runs: neither database tells one holder's apart."""

    def __init__(self, db: Connection, begin_write: str) -> None:
        self.db = db
        self.mutex = threading.Lock()
        self.held: set[int] = set()
        self._begin_write = begin_write
        self._waiting: deque[_Write] = deque()

    def read(self, work: Callable[[Connection], T]) -> T:
        """For the rows of a run that it holds, which nobody else changes."""
        with self.mutex:
            return work(self.db)

    def write(self, work: Callable[[Connection], T]) -> T:
        """Commit `work`. Whatever piled up during the last commit shares the next one, and its fate."""
        mine = _Write(work)
        self._waiting.append(mine)
        with self.mutex:
            if not mine.done:
                self._commit([self._waiting.popleft() for _ in range(len(self._waiting))])
        if mine.error:
            raise mine.error
        value: T = mine.value
        return value

    def _commit(self, writes: list[_Write]) -> None:
        failure = None
        try:
            with transaction(self.db, self._begin_write):
                for write in writes:
                    write.value = write.work(self.db)
        except Exception as error:
            failure = error
        for write in writes:
            write.done, write.error = True, failure
