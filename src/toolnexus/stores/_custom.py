"""Adapts a user's own `Store` to the interface that the runtime uses."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, NoReturn

import trio

from .._util._tasks import ki_protected
from .._values._errors import ConfigError
from ._backend import Backend, News, OwnedJournal
from ._protocol import Journal, Store
from ._waiting import to_the_end

if TYPE_CHECKING:
    from ._views import OpenRequest


def as_backend(store: Any) -> Backend:
    """Check the option `store`, and adapt it if it is a user's own."""
    if isinstance(store, Backend):
        return store
    if not callable(getattr(store, "open", None)) or hasattr(store, "__fspath__"):
        raise ConfigError(f"store must be a store, such as SqliteStore(path), not {type(store).__name__}")
    return CustomStore(store)


@ki_protected
class CustomJournal:
    """It has no snapshots or entries, and is read whole."""

    keeps_entries = False
    position: object = None

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def read(self) -> Sequence[bytes]:
        return await self._journal.read()

    async def read_page(self, after: int) -> tuple[Sequence[bytes], int]:
        return () if after else await self.read(), 1

    async def append(
        self,
        records: Sequence[bytes],
        *,
        status: str,
        requests: Mapping[str, bytes | None],
        entries: Mapping[str, bytes] | None = None,
        snapshot: bytes | None = None,
        wake: object = None,
    ) -> None:
        await to_the_end(functools.partial(self._journal.append, records, status=status, requests=requests))

    async def delete(self) -> None:
        raise NotImplementedError  # callers use `_require` first

    async def aclose(self) -> None:
        await to_the_end(self._journal.aclose)


@ki_protected
class CustomStore(Backend):
    """It holds runs and conversations. It keeps no allowances or mail, deletes nothing, and passes on no interrupt."""

    _reads_need_lock = True

    def __init__(self, store: Store) -> None:
        self._store = store

    def _require(self, ability: str) -> NoReturn:
        raise ConfigError(f"a {type(self._store).__name__} cannot {ability}: use SqliteStore or PostgresStore")

    async def open(self, run_id: str) -> OwnedJournal:
        await trio.lowlevel.checkpoint_if_cancelled()
        return CustomJournal(await to_the_end(functools.partial(self._store.open, run_id)))

    async def _take(self, run_id: str, after: object = None, entry: str | None = None) -> tuple[OwnedJournal, News]:
        journal = await self.open(run_id)
        try:
            return journal, News(False, None, await journal.read(), None)
        except BaseException:
            await journal.aclose()
            raise

    async def _peek(self, run_id: str, entry: str | None = None) -> News:
        return News(False, None, await self._records(run_id), None)

    async def _entry(self, run_id: str, key: str) -> None:
        return None

    async def _records(self, run_id: str) -> Sequence[bytes]:
        async with contextlib.aclosing(await self.open(run_id)) as journal:
            return await journal.read()

    async def _first_records(self, run_id: str) -> Sequence[bytes]:
        return await self._records(run_id)

    async def _requests(self, key: str | None, prefix: str) -> "list[OpenRequest] | None":
        if (pending := getattr(self._store, "pending", None)) is None:
            return None
        return [each for each in await pending() if each.run_id.startswith(prefix) and key in (None, each.run_id)]

    async def delete(self, run_id: str) -> None:
        self._require("delete")

    async def _ask_to_stop(self, run_id: str) -> None:
        pass

    async def _asked_to_stop(self, journals: Iterable[OwnedJournal]) -> list[OwnedJournal]:
        return []

    def _mail_table(self) -> NoReturn:
        self._require("keep submitted messages")

    def _kept_open(self) -> AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()
