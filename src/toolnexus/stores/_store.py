"""What `SqliteStore` and `PostgresStore` have in common: all but connecting and locking."""

import contextlib
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Self, TypeVar

from .._util._either_loop import callable_from_asyncio
from .._values._errors import ConfigError, StoreError
from . import _batches, _listing, _media, _pruning, _titles
from ._allowances import AllowanceKeeping
from ._mail_table import MailKeeping
from ._owning import RunOwning
from ._session import Session, Write
from ._tables import Connection, Run, lock_of
from ._views import OpenRequest, RunInfo, RunView, view

T = TypeVar("T")
S = TypeVar("S", bound=Session)

MOST_TO_READ = 1000


class SqlStore(MailKeeping[S], RunOwning[S], AllowanceKeeping[S]):
    """The methods with which a host reads and maintains a store."""

    @callable_from_asyncio
    async def runs(
        self,
        *,
        prefix: str = "",
        limit: int | None = None,
        after: RunInfo | str | None = None,
        newest_first: bool = False,
        titles: bool = False,
    ) -> list[RunInfo]:
        """List the runs whose id starts with `prefix`, oldest first.

        With `newest_first`, the most recently updated run comes first. `after` is the last run of the previous page, or
        its id. With `titles`, the start of each run is read to fill in its `title`.

        Like all reads, this takes no lock, and raises `StoreError` if the store does not exist. A damaged run is left
        out, with a warning that names it. If every run is damaged, this raises `StoreError`.
        """
        matching, most = _listing.starting_with(prefix), _listing.checked_limit(limit)

        def page(db: Connection, _: int) -> list[RunInfo | StoreError]:
            where = matching if after is None else _listing.after_run(db, matching, after, newest_first)
            return self._infos(db, _listing.summaries(db, where, most, newest_first), titles)

        return _sound(await self._read(page))

    @callable_from_asyncio
    async def pending(
        self, *, prefix: str = "", limit: int | None = None, after: OpenRequest | str | None = None
    ) -> list[OpenRequest]:
        """List the open requests of the runs whose id starts with `prefix`, oldest first.

        `after` is the last request of the previous page, or its id. Damaged entries are treated as in `runs`.
        """
        matching, most = _listing.starting_with(prefix), _listing.checked_limit(limit)

        def page(db: Connection, _: int) -> list[OpenRequest | StoreError]:
            where = matching if after is None else _listing.after_request(db, matching, after)
            return _listing.requests(db, where, most)

        return _sound(await self._read(page))

    async def _requests(self, key: str | None, prefix: str) -> list[OpenRequest]:
        where, most = _listing.of_key_or_prefix(key, prefix), _listing.checked_limit(None)
        return _sound(await self._read(lambda db, _: _listing.requests(db, where, most)))

    @callable_from_asyncio
    async def read(self, run_id: str) -> RunView:
        """Return the run's tree as of its last commit. Raises `StoreError` if the run is unknown or damaged."""
        return (await self._read_many([run_id]))[0]

    @callable_from_asyncio
    async def read_many(self, run_ids: Sequence[str]) -> list[RunView]:
        """Read up to 1,000 runs in one transaction, which is much cheaper than calling `read` for each."""
        if isinstance(run_ids, str) or len(run_ids) > MOST_TO_READ:
            raise ConfigError(f"run_ids must be a list of at most {MOST_TO_READ:,} ids")
        return await self._read_many(run_ids) if run_ids else []

    async def _read_many(self, run_ids: Sequence[str]) -> list[RunView]:
        runs = [Run(run_id) for run_id in run_ids]
        where = _listing.Where(f"run IN ({', '.join('?' * len(runs))})", tuple(run.key for run in runs))

        def rows(db: Connection, version: int) -> tuple[list[RunInfo | StoreError], list[list[bytes]]]:
            summaries = _listing.summaries(db, where, len(runs))
            return self._infos(db, summaries), [_batches.records(db, run, version) for run in runs]

        def read() -> list[RunView]:
            infos, records = self._query(rows)
            found = {}
            for info in infos:
                if isinstance(info, StoreError):
                    raise info
                found[info.run_id] = info
            if missing := [run for run in runs if run.id not in found]:
                raise self._no_such(missing[0])
            return [view(found[run.id], lines) for run, lines in zip(runs, records, strict=True)]

        return await self._in_thread("read", read)

    @callable_from_asyncio
    async def delete(self, run_id: str) -> None:
        """Delete a run, even if it is damaged.

        Raises `RunLocked` if a runtime owns the run, and `StoreError` if the run is unknown.
        """
        run = Run(run_id)
        session = await self._own(run, lambda session: session, create=False)
        try:
            if not await self._delete_rows(session, run):
                raise self._no_such(run)
        finally:
            await self._unlock(session, run.lock)

    @callable_from_asyncio
    async def prune(self, *, older_than_ms: float | None = None, prefix: str = "", unfinished: bool = False) -> int:
        """Delete the runs whose id starts with `prefix` and whose last step is older than the given age.

        Returns the number of deleted runs. A run is kept if a runtime owns it, or if it has mail or a request that
        has not expired. A run that was cut short is kept too, unless `unfinished` is true: to start it again from
        nothing would repeat its tool calls. After a cancellation, each run is either intact or completely deleted.
        """
        where, deleted = _pruning.prunable(older_than_ms, prefix, unfinished), 0
        after: _pruning.Place | None = (-math.inf, b"")
        while after:
            count, after = await self._in_thread("write to", functools.partial(self._prune_some, where, after))
            deleted += count
        await self._commit(functools.partial(_pruning.delete_stray_mail, prefix))

        def vacuum() -> None:
            with self._any_session() as session:
                self._vacuum(session)

        await self._in_thread("write to", vacuum)
        return deleted

    def _prune_some(self, where: _listing.Where, after: _pruning.Place) -> tuple[int, _pruning.Place | None]:
        """Blocks. Return how many it deleted, and the last place that it looked at, if any."""
        with self._any_session() as session, contextlib.ExitStack() as locks:
            keys, last = session.read(lambda db: _pruning.candidates(db, where, after))
            writes: list[Write] = []
            for key in keys:
                if holder := self._acquire(lock_of(key), create=False):
                    locks.callback(self._release, holder, lock_of(key))
                    writes.append(functools.partial(_pruning.delete, where, key))
            guards = session.read(lambda db: _media.guards_of(db, keys))
            return sum(session.commit(writes, guards)), last

    @callable_from_asyncio
    async def aclose(self) -> None:
        """Close idle connections, even if cancelled. Open runs continue, and the store can be used again."""
        await self._in_lock_thread("close", self._end_unless_kept)
        await self._in_lock_thread("close", self._close)

    async def __aenter__(self) -> Self:
        """From its first run to the end of the block, the store keeps its connection for writing."""
        self._keep(+1)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._keep(-1)
        await self.aclose()

    def _infos(
        self, db: Connection, rows: Sequence[_listing.Summary | StoreError], titles: bool = False
    ) -> list[RunInfo | StoreError]:
        locks = {row[0]: Run(row[0]).lock for row in rows if isinstance(row, tuple)}
        owned = self._owned(db, list(locks.values()))
        named = _titles.of_runs(db, list(locks)) if titles else {}
        return [
            RunInfo(*row, locks[row[0]] in owned, title=named.get(row[0])) if isinstance(row, tuple) else row
            for row in rows
        ]

    def _no_such(self, run: Run) -> StoreError:
        return StoreError(f"there is no run {run.id!r} in {self._where}")


def _sound(entries: Sequence[T | StoreError]) -> list[T]:
    """Drop damaged entries, so that they do not hide the others. Raise if all are damaged, as `[]` would hide that."""
    sound = [entry for entry in entries if not isinstance(entry, StoreError)]
    for entry in entries:
        if isinstance(entry, StoreError):
            if not sound:
                raise entry
            warnings.warn(f"left out of the list: {entry}", stacklevel=4)
    return sound
