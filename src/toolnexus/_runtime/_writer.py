"""The buffer in front of a store's journal. It commits the records of many agents together."""

import functools
import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from .._journal._records import Record
from .._journal._state import AgentState, RunState
from .._util._tasks import ki_protected
from .._values._errors import StoreError, describe

if TYPE_CHECKING:
    from ..stores._backend import Appendable


@functools.cache
def _load_codec() -> Any:
    from .._journal import _codec  # a run with no store does not load it

    return _codec


@ki_protected
class Writer:
    """Buffers records and commits them. A task that needs a flush, and finds none in progress, writes for all tasks.

    After one failed write nothing more is written. The journal then ends at a point that the run really passed
    through, and can be opened again from there.
    """

    def __init__(self, run: RunState, journal: "Appendable") -> None:
        self._codec = _load_codec()
        self._run = run
        self._journal = journal
        self._is_contended = False  # two tasks have wanted a flush at once
        self._buffer: list[bytes] = []
        self.added = self.written = 0  # records
        self._is_busy = False  # with a write or a read
        self._waiting = trio.lowlevel.ParkingLot()  # for that to end
        self._unsent = trio.lowlevel.ParkingLot()  # for the next write. Only one of them is woken, to make it
        self._failure: Exception | None = None
        self._root: AgentState | None = None  # of a run that may have jobs or a workflow
        self._is_marked: bool | None = False  # as unfinished, in the store. `None` if that is not known
        self._is_deleted = False
        self.reported = False  # somebody has been told of the failure

    @property
    def failed(self) -> bool:
        return self._failure is not None

    @property
    def closes_at_once(self) -> bool:
        """Whether `aclose` has nothing to wait for, so that a cancellation cannot interrupt it."""
        return self.written == self.added and not self._is_busy

    def mark_while_unfinished(self, root: AgentState) -> None:
        """Tell `prune` whether running the run again would go on with it. `root` is as the journal has it."""
        if self._journal.keeps_entries:
            self._root, self._is_marked = root, None if _would_go_on(root) else False

    def add(self, agent_id: str, record: Record) -> None:
        self.added += 1
        if self._failure is None:
            try:
                self._buffer.append(self._codec.encode(agent_id, record))
            except Exception as error:
                self._failure = error

    async def flush(self, *, report: bool = True) -> None:
        """Return once every record so far is durable. A write that has begun is not cancelled."""
        wanted = self.added
        try:
            while self.written < wanted:
                if self._is_busy:
                    self._is_contended = True
                    await (self._unsent if wanted > self.added - len(self._buffer) else self._waiting).park()
                elif self._failure is None:
                    await self._write()
                elif report:
                    self.reported = True
                    raise StoreError(f"the run could not be saved: {describe(self._failure)}") from self._failure
                else:
                    return
                await trio.lowlevel.checkpoint_if_cancelled()
        finally:
            if self.written < wanted and not self._is_busy:  # it may be the one that was to make the next write
                self._make_way()

    async def pages(self) -> AsyncGenerator[Sequence[bytes], None]:
        """Every record so far, a part at a time."""
        await self.flush()
        read_page = self._journal.read_page
        records, after = await self._exclusively(read_page, 0)
        while records:
            yield records
            records, after = await self._exclusively(read_page, after)

    async def delete(self, delete: Callable[[], Awaitable[None]]) -> None:
        """Call `delete` between two writes. If it succeeds, nothing more is written."""
        await self._exclusively(delete)
        self._is_deleted = True

    async def _exclusively(self, read: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        while self._is_busy:
            await self._waiting.park()
        self._is_busy = True
        try:
            return await read(*args)
        finally:
            self._make_way()

    def _make_way(self) -> None:
        self._is_busy = False
        if self._is_contended or self._waiting:
            self._waiting.unpark_all()
            self._unsent.unpark(count=math.inf if self.failed else 1)

    async def aclose(self) -> None:
        """Write the remaining records and release the run. Raises a write failure that has not been reported yet."""
        if self.closes_at_once:
            return await self._journal.aclose()
        with trio.CancelScope(shield=True):
            try:
                await self.flush(report=not self.reported)
            finally:
                while self._is_busy:  # a map may be reading
                    await self._waiting.park()
                await self._journal.aclose()

    async def _write(self) -> None:
        self._is_busy = True
        try:
            # The other tasks of this pass of the scheduler get their records in first, as they do before a new task.
            if self._is_contended:
                await trio.lowlevel.cancel_shielded_checkpoint()
            if self._failure is None:
                await self._append()
        except BaseException as error:
            self._failure = error if isinstance(error, Exception) else StoreError("a write was cut off")
            if self._failure is not error:
                raise
        finally:
            self._make_way()

    async def _append(self) -> None:
        records, self._buffer = self._buffer, []
        if self._is_contended:
            self._unsent.repark_all(self._waiting)
        changed, self._run.changed = self._run.changed or {}, {}
        requests = {id: self._codec.encode_request(request) if request else None for id, request in changed.items()}
        entries = None
        if self._run.receipts and self._journal.keeps_entries:
            receipts, self._run.receipts = self._run.receipts, None
            entries = {id: msgspec.json.encode(receipt) if receipt else b"" for id, receipt in receipts.items()}
        if self._root and not self._run.working and (marked := _would_go_on(self._root)) != self._is_marked:
            self._is_marked = marked
            entries = (entries or {}) | {self._codec.UNFINISHED: b"true" if marked else b""}
        if not self._is_deleted:
            await self._journal.append(records, status=self._run.status, requests=requests, entries=entries)
        self.written += len(records)


def _would_go_on(root: AgentState) -> bool:
    """Whether it has a job that lacks answers, or a workflow that failed or was stopped."""
    return any(
        (agent.latest.lacks_answers and not agent.closed)
        or (agent.kind == "called" and agent.plan and root.spawned == 1)
        for agent in root.children.values()
    )
