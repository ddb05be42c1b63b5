"""Threads and locks over a database, and what SQLite and PostgreSQL each supply for them."""

import abc
import contextlib
import functools
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import trio

from .._values._errors import RunLocked, StoreError
from . import _batches, _media
from ._session import Session, write_each
from ._tables import Connection, NoStore, Run
from ._threads import Outcome, in_batch
from ._waiting import once_unlocked

T = TypeVar("T")
S = TypeVar("S", bound=Session)
Sleep = Callable[[float], Awaitable[None]]

# A slow disk must not use up the host's threads, nor must the host's hold up a commit.
MAX_THREADS = 32
_threads: trio.lowlevel.RunVar[trio.CapacityLimiter | None] = trio.lowlevel.RunVar("toolnexus store threads")
_keeping_mutex = threading.Lock()

BUSY_SECONDS = 30  # how long a call waits while another process has rows or tables locked
RECHECK_SECONDS = 0.05


class Database(abc.ABC, Generic[S]):
    """Each call runs in a thread. A cancel waits for that thread, so a call has happened in full or not at all.

    A call that meets another process's lock is tried again, and can be cancelled between the tries.

    A lock is a number below 2**62. It is held by a session, and goes when the session's process dies.
    """

    _where: str  # names the store in errors, and holds no secret
    _failures: tuple[type[Exception], ...]  # what the driver raises
    _busy: tuple[type[Exception], ...] = ()  # those that say that a lock was in the way, and nothing was done
    _full: tuple[type[Exception], ...] = ()  # those of them that say that the server has no locks left
    _patience = 0.0  # seconds to try for a run's lock, for a caller that does not try again itself
    _last_busy: tuple[float, type[Exception]] | None = None  # when a run last could not be opened for one, and which
    _keeping = 0  # how many `async with` blocks keep the session between runs

    async def _retrying(self, verb: str, call: Callable[[], Awaitable[T]], sleep: Sleep = trio.sleep) -> T:
        """What the driver raises becomes a `StoreError`."""
        try:
            return await (once_unlocked(call, BUSY_SECONDS, locked=self._busy, sleep=sleep) if self._busy else call())
        except UnicodeDecodeError as error:  # SQLite's own message can quote a damaged schema
            raise StoreError(f"{self._where} is damaged ({error}): restore it from a backup") from error
        except self._failures as error:
            raise self._cannot(verb, error) from error

    def _cannot(self, verb: str, error: Exception) -> StoreError:
        return StoreError(f"cannot {verb} {self._where}: {self._explain(error)}")

    async def _in_thread(self, verb: str, work: Callable[[], T]) -> T:
        limiter = _threads.get(None)
        if limiter is None:
            _threads.set(limiter := trio.CapacityLimiter(MAX_THREADS))
        return await self._retrying(verb, functools.partial(trio.to_thread.run_sync, work, limiter=limiter))

    async def _in_lock_thread(self, verb: str, work: Callable[[], T], sleep: Sleep = trio.sleep) -> T:
        """For taking a lock or giving one up. These happen one at a time anyway, so many share one trip to a thread."""

        async def call() -> T:
            result, error = await in_batch(self._call_each, work)
            if error is not None:
                raise error
            return cast(T, result)

        return await self._retrying(verb, call, sleep)

    def _call_each(self, works: list[Callable[[], Any]]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for work in works:
            try:
                outcomes.append((work(), None))
            except Exception as error:
                outcomes.append((None, error))
        return outcomes

    async def _write(
        self, session: S, write: Callable[[Connection], T], guards: Collection[int] = (), sleep: Sleep = trio.sleep
    ) -> T:
        return await self._retrying("write to", lambda: session.write(write_each, write, guards), sleep)

    async def _read(self, work: Callable[[Connection, int], T]) -> T:
        """Call `work` with a connection and the format's version, on one snapshot of the store and with no lock."""
        return await self._in_thread("read", lambda: self._query(work))

    async def _read_or(self, nothing: T, work: Callable[[Connection, int], T], *, since: int = 1) -> T:
        """Like `_read`, but give `nothing` if there is no store yet, or its format is from before `since`."""
        try:
            return await self._read(lambda db, version: work(db, version) if version >= since else nothing)
        except NoStore:
            return nothing

    async def _commit(self, write: Callable[[Connection], T], guards: Collection[int] = ()) -> T:
        """Write rows that no run's lock covers, in one transaction. Name a guard for each that others write too."""
        session, lock = await self._in_lock_thread("open", lambda: self._new_lock(create=False))
        try:
            return await self._write(session, write, guards)
        finally:
            await self._unlock(session, lock)

    async def _own(self, run: Run, then: Callable[[S], T], *, create: bool = True, patient: bool = True) -> T:
        """Take the run's lock, and call `then` in the same thread. If that raises, the lock is given up again."""

        def take() -> T:
            if not (session := self._acquire(run.lock, create=create)):
                raise RunLocked(
                    f"run {run.id!r} in {self._where} has another owner: try again once that one has left it"
                )
            try:
                self._check_new_owner(session)
                return then(session)
            except BaseException:
                self._release(session, run.lock)
                raise

        def take_unless_refused() -> T:
            if self._last_busy and time.monotonic() < self._last_busy[0] + RECHECK_SECONDS:
                raise self._last_busy[1]()  # or each of a thousand would wait in turn for the same locked table
            try:
                return take()
            except self._full as error:  # a new run is refused at once, where one under way waits
                raise self._cannot("open", error) from error
            except self._busy as error:
                self._last_busy = time.monotonic(), type(error)
                raise

        await trio.lowlevel.checkpoint_if_cancelled()
        return await once_unlocked(
            lambda: self._in_lock_thread("open", take_unless_refused), self._patience if patient else 0
        )

    async def _delete_rows(self, session: S, run: Run) -> bool:
        """Delete a run whose lock the session holds. Return whether there was anything of it."""
        guards = await self._in_lock_thread("read", lambda: session.read(lambda db: _media.guards_of(db, [run.key])))
        return await self._write(session, lambda db: _batches.delete(db, run.key), guards)

    def _new_lock(self, *, create: bool) -> tuple[S, int]:
        """Blocks. Take a lock that is no run's."""
        while True:
            if session := self._acquire(lock := secrets.randbits(62), create=create):
                return session, lock

    @contextlib.contextmanager
    def _any_session(self) -> Iterator[S]:
        """Blocks. It is for a write that needs no run's lock, to a store that exists."""
        session, lock = self._new_lock(create=False)
        try:
            yield session
        finally:
            self._release(session, lock)

    async def _unlock(self, session: S, lock: int) -> None:
        """Release a run's lock, even if cancelled."""
        if not self._release_at_once(session, lock):
            await self._in_lock_thread("close", lambda: self._release(session, lock))

    def _keep(self, change: int) -> None:
        with _keeping_mutex:
            self._keeping += change

    def _own_at_once(self, lock: int, look: Callable[[S], T | None]) -> T | None:
        """Like `_own`, but only if that needs no waiting, which saves a thread. `look` must be quick, and only read.

        Give `None`, with the lock not taken, if anything is in the way or `look` gives `None`. Try `_own` then.
        """
        return None

    def _release_at_once(self, session: S, lock: int) -> bool:
        """Release the lock like `_release`, but only if that cannot block, which saves a thread.

        Return whether it did.
        """
        return False

    # What a database supplies. All but the last block, and are called from any thread.

    @abc.abstractmethod
    def _acquire(self, lock: int, *, create: bool) -> S | None:
        """Take the lock and return the session that holds it, or `None` if it is taken. Migrate an older store."""

    @abc.abstractmethod
    def _check_new_owner(self, session: S) -> None:
        """The session has just taken a run's lock. Raise if it must not keep it."""

    @abc.abstractmethod
    def _release(self, session: S, lock: int) -> None:
        """The session ends with its last lock, unless it is kept."""

    @abc.abstractmethod
    def _end_unless_kept(self) -> None:
        """End a session that holds no lock, unless a block still keeps it."""

    @abc.abstractmethod
    def _query(self, work: Callable[[Connection, int], T]) -> T:
        """Call `work` on one snapshot of the store, with its format's version, without holding up any writer."""

    @abc.abstractmethod
    def _owned(self, db: Connection, locks: Sequence[int]) -> set[int]:
        """At least those of the locks that somebody holds, and no free one. Asking takes none of them."""

    @abc.abstractmethod
    def _vacuum(self, session: S) -> None:
        """Give back the space of deleted rows."""

    @abc.abstractmethod
    def _close(self) -> None: ...

    @abc.abstractmethod
    def _explain(self, error: Exception) -> str: ...
