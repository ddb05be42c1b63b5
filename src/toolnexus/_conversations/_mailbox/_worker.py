"""Finds the conversations that have due mail, and gives each a task that runs it.

A look is one query on an index of what is due, so it costs the same however many timers wait. In a backlog it reads two
pages: the newest rows, so that fresh mail does not wait for the backlog, and the next page of a sweep from the oldest,
so that all of it gets its turn. It starts only as many conversations as the model has room for.
"""

import functools
import math
import time

import msgspec
import trio

from ..._util._callbacks import logger
from ..._util._tasks import ki_protected
from ..._values._errors import ConversationBusy, StoreError, describe
from ...stores import _mail
from ...stores._mail import Due, Worker
from ...stores._mail_table import MailTable
from ...stores._tables import Connection
from ...stores._waiting import LONGEST_PAUSE as LOCK_RETRY
from .._directory import Directory
from ._delivery import Deliveries
from ._running import NotNow, Runner
from ._tasks import Tasks

# All times are in seconds.
LOOK_EVERY = 0.4
PAGE = 128  # rows
MOST_AT_ONCE = 1000  # conversations. PostgreSQL has room for about 12,000 locks in all
LONGEST_HOLD = 1.0  # after this, a conversation's lock is left free for long enough that a waiting caller gets it
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0  # before a conversation that has failed here is tried again
GIVE_UP_AFTER = 3600.0

_START = -math.inf, b""


class Trouble(msgspec.Struct):
    since: float
    is_of_a_wake: bool  # which holds up no other mail
    pause: float = FIRST_PAUSE / 2
    until: float = 0.0


@ki_protected
class Dispatcher:
    def __init__(
        self,
        directory: Directory,
        table: MailTable,
        tasks: Tasks,
        worker: Worker,
        runner: Runner,
        deliveries: Deliveries,
    ) -> None:
        self._directory, self._table, self._tasks = directory, table, tasks
        self._worker, self._runner, self._deliveries = worker, runner, deliveries
        self.working: dict[str, str | None] = {}  # by key: the id of mail that has come since its task last asked
        self._fresh: set[str] = set()  # those started lately, which may not have reached the model yet
        self._troubles: dict[str, Trouble] = {}
        self._joining: set[tuple[str, str]] = set()
        self._width = max(directory.shared.options.max_concurrent_turns, 8)
        self._swept = _START
        self._has_backlog = False
        self._nudged, self._next_look = trio.Event(), math.inf

    def notice(self, key: str, id: str, kind: _mail.Kind) -> None:
        """Mail that is due now has been submitted here, so it need not wait for a look."""
        if key in self.working:
            self.working[key] = id
            if kind == "answer":
                self._join(key, id)
        elif self._room() > 0:
            self._start(key, id)
        else:
            self._has_backlog = True

    def expect(self, due: float) -> None:
        """Mail has been added here. Look again if the next look would be too late for it."""
        if self._next_look == math.inf or 0 < due - time.time() < self._next_look - trio.current_time():
            self._nudged.set()

    def retry(self, prefix: str) -> None:
        for key, trouble in self._troubles.items():
            if key.startswith(prefix):
                trouble.until, trouble.pause = trio.current_time(), FIRST_PAUSE / 2
                self._nudged.set()

    async def run(self) -> None:
        is_failing, next_round = False, -math.inf
        while True:
            self._nudged, self._next_look, soonest = trio.Event(), math.inf, math.inf
            if trio.current_time() >= next_round:
                next_round = trio.current_time() + LOOK_EVERY
                self._begin_round()
            try:
                soonest, is_failing = await self.look(), False
            except StoreError as error:
                if not is_failing:
                    logger.warning("could not look for due messages: %s", error)
                is_failing = True
            is_empty = self._directory.store is None and not await self._table.read(_mail.has_any)
            self._next_look = math.inf if is_empty else min(next_round, trio.current_time() + soonest)
            with trio.move_on_at(self._next_look):
                await self._nudged.wait()

    def _begin_round(self) -> None:
        self._fresh.clear()
        self._deliveries.renew_leases()
        long_ago = trio.current_time() - 10 * LONGEST_PAUSE  # so another replica has run their mail
        self._troubles = {key: trouble for key, trouble in self._troubles.items() if trouble.until > long_ago}

    async def look(self) -> float:
        """Start what is due. Return in how many seconds more is, if that is before the next look."""
        newest, oldest, locked = await self._table.read(functools.partial(self._read, self._swept))
        now, soonest = time.time(), math.inf
        room, self._has_backlog = self._room(), False

        def consider(row: Due, spare: int) -> bool:
            """Return whether the row is dealt with."""
            nonlocal room, soonest
            if row.due > now:
                soonest = min(soonest, row.due - now)
                return False
            if (
                not self._pass_on(row)
                and self._may_start(row)
                and (row.run not in locked or row.key in self._directory.busy)
            ):
                if room <= spare:
                    self._has_backlog = True
                    return False
                self._start(row.key, row.id)
                room -= 1
            return True

        for_the_oldest = (room + 1) // 2
        for row in newest:
            consider(row, for_the_oldest)
        left = [row for row in oldest if not consider(row, 0)]
        if len(oldest) < PAGE and not (left and left[0].due <= now):
            self._swept = _START
        elif done := oldest[: oldest.index(left[0])] if left else oldest:
            self._swept = done[-1][:2]
        return soonest

    def _read(self, swept: tuple[float, bytes], db: Connection) -> tuple[list[Due], list[Due], set[bytes]]:
        now = time.time()
        oldest = _mail.due(self._worker, now + LOOK_EVERY, swept, PAGE, db)
        is_all = swept == _START and len(oldest) < PAGE
        newest = [] if is_all else _mail.due(self._worker, now, None, PAGE, db)
        runs = {row.run for row in (*newest, *oldest)}
        return newest, oldest, self._table.locked(db, list(runs)) if runs else set()

    def _pass_on(self, row: Due) -> bool:
        """Return whether the row needs no new task for its conversation."""
        if row.state == _mail.ENDED:
            if self._directory.is_open:
                self._deliveries.start((row.key, row.id, row.number))
            return True
        if row.state == _mail.STOPPING:
            self._runner.cancel(row.key, row.id)
        elif row.kind == "answer" and row.state == _mail.WAITING:
            self._join(row.key, row.id)
        return row.key in self.working

    def _may_start(self, row: Due) -> bool:
        trouble = self._troubles.get(row.key)
        if trouble is None or row.state == _mail.STOPPING or (trouble.is_of_a_wake and row.kind != "wake"):
            return True
        return trouble.until <= trio.current_time()

    def _room(self) -> int:
        queue = self._directory.shared.pool.waiting
        room = self._width - max(len(self._fresh), len(queue) if queue else 0)
        return min(room, MOST_AT_ONCE - len(self.working)) if self._directory.is_open else 0

    def _start(self, key: str, id: str) -> None:
        self.working[key] = None
        self._fresh.add(key)
        self._tasks.start(self._work, key, id)

    async def _work(self, key: str, first: str) -> None:
        """Run the conversation's mail until none is due."""
        id: str | None = first
        held_since = trio.current_time()
        try:
            while id is not None and self._directory.is_open:
                self.working[key] = None
                id, was_interrupted = await self._runner.run_next(key, id)
                self._troubles.pop(key, None)
                id = self.working[key] if id is None else id
                others_may_wait = was_interrupted or trio.current_time() - held_since > LONGEST_HOLD
                if id is not None and others_may_wait and self._directory.store:
                    await trio.sleep(1.5 * LOCK_RETRY)
                    held_since = trio.current_time()
        except ConversationBusy:  # on another replica
            pass
        except Exception as error:
            if self._directory.is_open:
                await self._note_trouble(key, id, error)
        finally:
            del self.working[key]
            self._fresh.discard(key)
            self._runner.feeds.notify(key)
            if self._has_backlog and self._room() >= self._width // 2:
                self._has_backlog = False
                self._nudged.set()

    async def _note_trouble(self, key: str, id: str | None, error: Exception) -> None:
        now, cause = trio.current_time(), error.__cause__ if isinstance(error, NotNow) else error
        assert isinstance(cause, Exception)
        trouble = self._troubles.setdefault(key, Trouble(now, False))
        trouble.is_of_a_wake = id == ""
        trouble.pause = min(trouble.pause * 2, LONGEST_PAUSE)
        trouble.until = now + trouble.pause
        logger.warning("the mail of %r waits, since it cannot run here now: %s", key, describe(cause))
        if now - trouble.since > GIVE_UP_AFTER and (not isinstance(error, NotNow) or error.may_give_up):
            try:
                await self._runner.give_up(key, cause)
            except StoreError:  # the store is down, which is no reason to end a message
                trouble.since = now

    def _join(self, key: str, id: str) -> None:
        async def join() -> None:
            try:
                await self._runner.join(key, id)
            except Exception as error:  # the answer is still in the store, and runs after the turn
                logger.warning("could not pass an answer to the running turn of %r: %s", key, describe(error))
            finally:
                self._joining.remove((key, id))

        if self._runner.is_asking(key) and (key, id) not in self._joining:
            self._joining.add((key, id))
            self._tasks.start(join)
