"""Tracks which conversations this replica has in memory, and gives each call access to its conversation."""

import contextlib
import contextvars
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Protocol

import trio

from .._actor import _messages as m
from .._actor._machine import OPEN
from .._runtime._lifetime import let_ctrl_c_out
from .._runtime._scheduling import HandleScope
from .._runtime._tree import Cell
from .._util._callbacks import logger
from .._util._tasks import ki_protected, plain_nursery, protected_context, uninterrupted
from .._values._errors import ConversationBusy, HandleStateError, RunLocked, StoreError
from ..stores._backend import Backend
from ._conversation import Conversation, Shared
from ._repeats import check_key
from ._turns import interrupt

LOCK_WAIT_MS = 30_000  # by default
BYTES_FOR_EACH_LOADED = 64 * 1024  # on average: one with a photo takes the room of many
STOP_POLL_SECONDS = 0.2  # how soon a turn learns that another replica wants it stopped


class Closing(Protocol):
    """The mailbox, as far as it takes part in leaving the block."""

    async def finish(self, drain: Callable[[], Awaitable[None]]) -> None:
        """Call `drain`, and return once no work is left. It is cancelled after `shutdown_ms`."""

    def close(self) -> None:
        """No turn is running any more."""


@ki_protected
class Directory:
    nursery: trio.Nursery  # this and `context` are those of the block
    context: contextvars.Context
    mailbox: Closing | None = None  # once it is in use

    def __init__(self, shared: Shared, max_loaded: int, lock_wait_ms: float) -> None:
        self.shared = shared
        self.store = shared.options.store
        self.busy: dict[str, Conversation] = {}
        self.idle: OrderedDict[str, Conversation] = OrderedDict()  # the longest idle first
        self._max_loaded, self.lock_wait_ms = max_loaded, lock_wait_ms
        self._idle_bytes = 0
        self._scopes: set[trio.CancelScope] = set()  # of the calls that still wait for their key
        self._changed = trio.lowlevel.ParkingLot()  # the first call has come, or the last has gone
        self.is_open = True

    @protected_context
    async def opened(self) -> AsyncIterator[None]:
        async with self.store._kept_open() if self.store else contextlib.nullcontext(), plain_nursery() as nursery:
            self.nursery, self.context = nursery, contextvars.copy_context()
            if self.store:
                nursery.start_soon(self._obey_other_replicas, self.store, name="conversations")
            try:
                yield
                with trio.move_on_after(self.shared.options.shutdown_ms / 1000):
                    await (self.mailbox.finish(self._drain) if self.mailbox else self._drain())
            finally:
                await uninterrupted(self._close)
            nursery.cancel_scope.cancel()

    def check_open(self, key: str) -> None:
        check_key("a key", key)
        if not self.is_open:
            raise HandleStateError("these conversations are closed: use them inside `async with open_conversations`")

    def get(self, key: str) -> Conversation | None:
        return self.busy.get(key) or self.idle.get(key)

    def running(self, key: str) -> Cell | None:
        """Its agent, if this replica runs a turn of it."""
        self.check_open(key)
        return self.busy[key].running if key in self.busy else None

    def interrupt(self, key: str) -> None:
        """End the turn that runs here, and the messages that wait for it."""
        if conversation := self.busy.get(key):
            conversation.interrupts += 1
            if conversation.running and conversation.running.actor.phase <= OPEN:
                interrupt(conversation.running)

    def refuse_own_turn(self, key: str) -> None:
        if (cell := self.running(key)) and cell in HandleScope.cells():
            raise ConversationBusy(f"{key!r} is busy with the turn that calls this, and so would never be free")

    @protected_context
    async def holding(
        self,
        key: str,
        message_id: str | None = None,
        *,
        runs_a_turn: bool = False,
        at_once: bool = False,
        stop_owner: bool = False,
    ) -> AsyncIterator[Conversation]:
        """Wait behind this replica's other callers for the key, and then for the key's lock in the store."""
        self.refuse_own_turn(key)
        conversation = self.busy.get(key) or self._take_idle(key) or Conversation(self.shared, key)
        self.busy[key] = conversation
        conversation.callers += 1
        if runs_a_turn:
            conversation.calls.append(message_id)
        if self._changed:
            self._changed.unpark_all()
        has_line, arrival, interrupts = False, trio.current_time(), conversation.interrupts
        try:
            self._scopes.add(waiting := trio.CancelScope())
            try:
                with waiting:
                    try:
                        conversation.line.acquire_nowait()
                    except trio.WouldBlock:
                        await conversation.line.acquire()
                    has_line, waited = True, trio.current_time() - max(arrival, conversation.last_held)
                    wait_ms = 0 if at_once else self.lock_wait_ms - waited * 1000
                    await conversation.take(message_id, wait_ms, stop_owner)
            except RunLocked as error:
                raise ConversationBusy(f"{key!r} is busy on another replica") if at_once else error from None
            finally:
                self._scopes.discard(waiting)
            self.check_open(key)
            conversation.was_interrupted = conversation.interrupts != interrupts
            yield conversation
        except KeyboardInterrupt:
            let_ctrl_c_out(conversation.writer if has_line else None)
            raise
        finally:
            try:
                if has_line:
                    await conversation.release()
            finally:
                if has_line:
                    conversation.line.release()
                if runs_a_turn:
                    conversation.calls.remove(message_id)
                conversation.callers -= 1
                if not conversation.callers:
                    self._set_idle(conversation)

    def _take_idle(self, key: str) -> Conversation | None:
        conversation = self.idle.pop(key, None)
        if conversation and conversation.storage:
            self._idle_bytes -= conversation.storage.size
        return conversation

    def _holds_too_much(self) -> bool:
        """The latest one stays whatever its size, so that a long conversation is not loaded again for each message."""
        is_too_large = len(self.idle) > 1 and self._idle_bytes > self._max_loaded * BYTES_FOR_EACH_LOADED
        return is_too_large or len(self.idle) + len(self.busy) > self._max_loaded

    @contextlib.contextmanager
    def until_closing(self) -> Iterator[None]:
        """For work that holds a conversation before its turn: leaving the block cancels it, and does not wait."""
        self._scopes.add(scope := trio.CancelScope())
        try:
            with scope:
                yield
        finally:
            self._scopes.discard(scope)

    def _set_idle(self, conversation: Conversation) -> None:
        del self.busy[conversation.key]
        if conversation.tree and conversation.tree.root.agent.spawned:
            self.idle[conversation.key] = conversation
            self._idle_bytes += conversation.storage.size if conversation.storage else 0
        while self.store is not None and self.idle and self._holds_too_much():
            self._take_idle(next(iter(self.idle)))
        if self._changed and not self.busy:
            self._changed.unpark_all()

    async def _obey_other_replicas(self, store: Backend) -> None:
        """Stop the turns that other replicas have asked to. One query serves all, and none is made while idle."""
        while True:
            if not self.busy:
                await self._changed.park()
            await trio.sleep(STOP_POLL_SECONDS)
            running = [each.storage.journal for each in self.busy.values() if each.running and each.storage]
            try:
                asked = set(await store._asked_to_stop(running)) if running else ()
            except StoreError as error:  # the turns find out at their next write
                logger.warning("could not look for interrupts from other replicas: %s", error)
                continue
            for conversation in list(self.busy.values()) if asked else ():
                if conversation.running and conversation.storage and conversation.storage.journal in asked:
                    interrupt(conversation.running)

    async def _drain(self) -> None:
        """Refuse new calls, turn away those that wait, and return once the running ones have ended."""
        self.is_open = False
        for scope in self._scopes:
            scope.cancel()
        while self.busy:
            await self._changed.park()

    async def _close(self) -> None:
        for conversation in self.busy.values():
            if cell := conversation.running:  # a store keeps its work, and the same `message_id` continues it
                cell.send(m.Interrupt() if self.store is None else m.Unload(0, True, "closed"))
        try:
            await self._drain()
        finally:
            if self.mailbox:
                self.mailbox.close()
            self.idle.clear()
            await self.shared.pool.models.aclose()
