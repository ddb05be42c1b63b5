"""One run of a workflow's function, from its top until it returns, raises, parks or is cancelled."""

# Theory of operation
# ===================
#
# The function runs in a task of its own, and asks for steps. Each time, `Execution.take` looks the step up in the plan
# by what it is, and the caller becomes a WAITER. A step with no result yet is taken to its result, in the caller's
# task or in one of its own.
#
# The turn's own task is the DISPATCHER. It does three things.
#
# It hands results over one at a time, in the order in which they were recorded, and lets the function's tasks settle
# after each. A first run and a replay go through the same line, so a race has the same winner in both.
#
# It HOLDS live work while the function is behind its record, since a recorded result may yet cancel that work, or show
# that it was done before under another input.
#
# And when nothing can be handed over, it looks at the function's tasks (`_tasks.py`). If all of them are blocked, it
# takes the first of these that applies:
#
#     1. Hand over the earliest result that is awaited. The function no longer asks for the ones before it, or not yet.
#     2. Let the items of a map that only wait make room for more.
#     3. Start the held work, except new steps of an agent or tool that has a recorded step left over.
#     4. If there are such steps, and no other step could lead to the recorded one, fail with `WorkflowChanged`.
#     5. If every step waits for a request, for mail or for a stored timer, park.
#
# Parking cancels the function. Nothing is kept of it but the plan, and the next run starts from the top.

from collections import deque
from collections.abc import Callable, Iterable

import trio

from ..._journal._records._plans import GivenUp
from ..._journal._state import Outcome, PlannedCall
from ..._journal._state_parts import Mutable
from ..._runtime._scheduling import next_change
from ..._util._tasks import ki_protected, uninterrupted
from ..._values._errors import HandleStateError
from ._replay import Replay, changed
from ._steps import Step, Work
from ._tasks import NOTHING, TrioTasks, Waits

STEPS_PER_PASS = 64  # of a replay, so that it does not keep other tasks waiting
FEW = 64  # waiters. With more, results follow each other a pass apart, and the tasks do not settle in between

# How many seconds to wait for a task that sleeps or does I/O of its own, and may then ask for a recorded step. Such a
# task may never end, as a heartbeat does not. To give up on it costs only the order of results, or else the whole run.
PATIENCE_FOR_ORDER = 1.0
PATIENCE_FOR_CHANGE = 60.0


class Left(BaseException):
    """Raised by a step in a function that is being unwound, where a shield keeps the cancellation itself away."""


class Waiter(Mutable):
    step: Step
    record: PlannedCall | None  # `None` for a new step that has not started
    since: float
    handed: trio.Event
    scope: trio.CancelScope | None = None  # while the step has a task
    ended: trio.Event | None = None  # set when that task has ended, if anybody waits for that
    is_live: bool = False  # it could start at once
    is_ready: bool = False  # its result is durable


@ki_protected
class Execution:
    has_left = False  # the function is being unwound
    has_returned = False
    _failure: Exception | None = None
    moves = 0  # counts whatever shows that the function is not blocked

    def __init__(self, work: Work, tasks: TrioTasks, nursery: trio.Nursery) -> None:
        self.work, self._tasks, self._nursery = work, tasks, nursery
        self.replay = Replay(work.plan)
        self.given_up: list[tuple[int, PlannedCall]] = []  # with the number of results handed over before each
        self.handed: dict[PlannedCall, int] = {}  # that number, for each failure
        self.handed_count = 0
        self._waiters: dict[Waiter, None] = {}
        self._by_record: dict[PlannedCall, Waiter] = {}
        self._held: dict[Waiter, None] = {}
        self._overdue: deque[Waiter] = deque()  # their results were passed over before the function asked for them
        self._ready = 0
        self._unwinding = 0
        self._has_cancelled = False
        self._has_skipped_line = False  # a result was replayed at once, and the tasks have not settled since
        self._last_task: object = None  # the one that got the latest result
        self._patience = {PATIENCE_FOR_ORDER: PATIENCE_FOR_ORDER, PATIENCE_FOR_CHANGE: PATIENCE_FOR_CHANGE}

    # The function's side.

    async def take(self, step: Step, task: object, is_in_order: Callable[[], bool] | None = None) -> PlannedCall:
        """Return the step's record once it has its result, and it is this step's turn to be handed over.

        `is_in_order` says whether any of the function's code will see when a new result has come.
        """
        if self.has_returned or self.has_left:
            await self.check_is_running()
        self.moves += 1
        step.key = self.replay.key_for(step.digest)
        record = self.replay.claim(step.key)
        is_alone = not self._waiters and self._last_task in (task, None)
        if record and record.has_result and is_alone and record is self.replay.next_result():
            self._note_handed(record)
            self._last_task, self._has_skipped_line = task, True
            if self.handed_count % STEPS_PER_PASS:
                await trio.lowlevel.checkpoint_if_cancelled()
            else:
                await trio.lowlevel.checkpoint()
            return record
        waiter = self._add_waiter(step, record)
        try:
            if waiter.is_live and self._is_in_no_race(step, task):
                await self._run_in_caller(waiter)
                if is_in_order and not is_in_order():
                    self._hand_over(waiter)
            elif waiter.is_live:
                self._start(waiter)
            if waiter.is_ready and self._next() is waiter and len(self._waiters) == 1 and waiter.is_live:
                self._hand_over(waiter)
            if not waiter.handed.is_set():
                self.work.cell.notify()
                await waiter.handed.wait()
            await trio.lowlevel.checkpoint_if_cancelled()  # the result before this one may have decided a race
        except BaseException:
            await self._give_up(waiter)
            raise
        finally:
            self._remove_waiter(waiter)
        assert waiter.record is not None
        self._last_task = task
        return waiter.record

    async def checkpoint(self, task: object) -> None:
        """Let other tasks run, without being taken for blocked."""
        self.moves += 1
        await trio.lowlevel.checkpoint()

    async def check_is_running(self) -> None:
        if self.has_returned:
            raise HandleStateError(f"the workflow {self.work.name!r} has ended, so its flow takes no more steps")
        if self.has_left:
            await trio.lowlevel.checkpoint_if_cancelled()
            raise Left

    def _is_in_no_race(self, step: Step, task: object) -> bool:
        """Whether the caller is the function or an item of a map, and has started no other task."""
        is_trunk = task is self._tasks.top or (step.place is not None and task is step.place.task)
        return is_trunk and isinstance(task, trio.lowlevel.Task) and not task.child_nurseries

    def _add_waiter(self, step: Step, record: PlannedCall | None) -> Waiter:
        waiter = Waiter(step, record, trio.current_time(), trio.Event())
        if not self._waiters:
            self.work.context.busy(-1)  # from here on its steps count as its active work
        self._waiters[waiter] = None
        if record:
            self._by_record[record] = waiter
        if record and record.has_result:
            self._mark_ready(waiter)
        elif self.replay.is_behind or self.work.may_reuse or (record and record.result):
            self._held[waiter] = None
        else:
            waiter.is_live = True
        return waiter

    def _remove_waiter(self, waiter: Waiter) -> None:
        self.moves += 1
        del self._waiters[waiter]
        self._held.pop(waiter, None)
        if waiter.record:
            del self._by_record[waiter.record]
        if waiter.is_ready:
            waiter.is_ready, self._ready = False, self._ready - 1
        if not self._waiters:
            self.work.context.busy(+1)
        elif self._ready or self._held or self.work.waiting or self.work.limit:
            self.work.cell.notify()

    async def _give_up(self, waiter: Waiter) -> None:
        """The function has cancelled a step. Nothing of the step is left when this returns."""
        if self.has_left:  # the step is cancelled with the turn, and stays in the plan
            return
        self._has_cancelled = True
        self._held.pop(waiter, None)
        if waiter.scope or (waiter.record and waiter.record.result is None):
            self._unwinding += 1
            try:
                await uninterrupted(self._end_step, waiter)
            finally:
                self._unwinding -= 1
                self.work.cell.notify()
        if waiter.record and waiter.record.given_up_after is not None:
            self.given_up.append((self.handed_count, waiter.record))

    async def _end_step(self, waiter: Waiter) -> None:
        waited, context = trio.current_time() - waiter.since, self.work.context
        if waiter.scope:
            waiter.ended = trio.Event()
            waiter.scope.cancel()
            await waiter.ended.wait()
        if (record := waiter.record) and record.result is None and not (self.has_left or context.turn.stop):
            context.record(GivenUp(record.index, round(waited, 3)))
            await context.close_children(record.children)

    # A step's own task.

    def _start(self, waiter: Waiter) -> None:
        self._held.pop(waiter, None)
        self.work.under_way += 1
        waiter.scope = trio.CancelScope()
        waiter.step.context.run(lambda: self._nursery.start_soon(self._run_in_task, waiter, name=self.work.name))

    async def _run_in_task(self, waiter: Waiter) -> None:
        """Its caller then sees a cancel at once, so that the line can wait for the step to unwind."""
        await self._run_step(waiter)
        if waiter.is_ready and len(self._waiters) == 1 and not self._has_cancelled and self._next() is waiter:
            self._hand_over(waiter)
        else:
            self.work.cell.notify()

    async def _run_in_caller(self, waiter: Waiter) -> None:
        """That saves a task. What goes wrong here is the turn's failure, and nothing for the function to catch."""
        self.work.under_way += 1
        waiter.scope = trio.CancelScope()
        try:
            await self._run_step(waiter)
        except Exception as error:
            self._failure = self._failure or error
        if not waiter.is_ready:
            self.work.cell.notify()
            await self.check_is_running()
            await trio.sleep_forever()

    def leave(self) -> None:
        """The turn is leaving the function. No step starts from here on."""
        self.has_left = True
        for waiter in self._waiters:
            if waiter.scope:
                waiter.scope.cancel()

    async def _run_step(self, waiter: Waiter) -> None:
        assert waiter.scope is not None
        try:
            with waiter.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                if waiter.record is None:
                    waiter.record = self.work.plan_step(waiter.step)
                    self._by_record[waiter.record] = waiter
                await self.work.finish(waiter.step, waiter.record)
        finally:
            self.work.under_way -= 1
            self.moves += 1
            waiter.scope = None
            if waiter.ended is not None:
                waiter.ended.set()
        if waiter.ended is None and not self.has_left and waiter.record and waiter.record.has_result:
            self._mark_ready(waiter)

    def _mark_ready(self, waiter: Waiter) -> None:
        assert waiter.record and waiter.record.place is not None
        waiter.is_ready, self._ready = True, self._ready + 1
        if waiter.record.place < self.replay.next:
            self._overdue.append(waiter)

    # The dispatcher.

    async def dispatch(self) -> Outcome | None:
        """Return `None` once the function has ended, or else the outcome with which the turn leaves it."""
        work, pause = self.work, 0.001
        while not self.has_returned:
            if self._failure:
                raise self._failure
            work.wake_answered_steps()
            if self._unwinding:
                await next_change(work.cell)
            elif self._has_cancelled:  # what follows from a race comes before the next result
                self._has_cancelled = False
                await self._tasks.settle(8)
            elif self._has_skipped_line and self._ready:
                self._has_skipped_line = False
                await self._tasks.settle(3)
            elif waiter := self._next():
                self._hand_over(waiter)
                if len(self._waiters) <= FEW:
                    await self._tasks.settle(3)
                else:
                    await trio.lowlevel.checkpoint()
            elif work.limit and work.under_way == work.waiting + work.sleeping:
                return Outcome("incomplete", work.limit.text, work.limit.limit)
            elif not self._may_be_stuck():
                await next_change(work.cell)
            elif (waits := await self._look()) is None or self._move_on(waits):
                pause = 0.001
            elif self._can_park(waits):
                await self._withdraw(() if Waits.LOCK in waits else self.replay.unclaimed())
                return Outcome("pending")
            else:  # a task that waits for the outside may end without a word, so look again, less and less often
                began = trio.current_time()
                with trio.move_on_after(pause):
                    await next_change(work.cell)
                pause = min(pause * 2, 1 if self._held or self._ready else 60)
                for limit in self._patience if Waits.OUTSIDE in waits and (self._held or self._ready) else ():
                    self._patience[limit] -= trio.current_time() - began
        return None

    def _next(self) -> Waiter | None:
        while self._overdue:
            if self._overdue[0].is_ready:
                return self._overdue[0]
            self._overdue.popleft()
        while record := self.replay.next_result():
            if waiter := self._by_record.get(record):
                return waiter if waiter.is_ready else None
            if not self.replay.is_claimed(record):
                break
            self.replay.next += 1  # its waiter was cancelled
        return None

    def _hand_over(self, waiter: Waiter) -> None:
        assert waiter.record is not None
        waiter.is_ready, self._ready = False, self._ready - 1
        self._note_handed(waiter.record)
        waiter.handed.set()

    def _note_handed(self, record: PlannedCall) -> None:
        assert record.result and record.place is not None
        self.replay.next += record.place == self.replay.next
        self.moves += 1
        self.handed_count += 1
        if record.result.is_error:
            self.handed[record] = self.handed_count

    def _may_be_stuck(self) -> bool:
        if self._ready:  # behind a result that nobody has asked for, or one that is still being written
            record = self.replay.next_result()
            return record is not None and record not in self._by_record
        return bool(self._held or (self.work.waiting and self.work.waiting == self.work.under_way))

    async def _look(self) -> Waits | None:
        """What the function's tasks wait for, or `None` if they have moved on meanwhile."""
        moves = self.moves, self.work.moves
        await self._tasks.settle(2)
        if moves != (self.moves, self.work.moves):
            return None
        waits, places = await self._tasks.survey()
        await self._tasks.settle(2)
        if (await self._tasks.survey())[1] != places:
            waits |= Waits.OUTSIDE
        is_still = moves == (self.moves, self.work.moves) and not (self.has_returned or self.work.context.turn.ready)
        return waits if is_still and not (self._unwinding or self._has_cancelled) else None

    def _move_on(self, waits: Waits) -> bool:
        """Do what the function needs in order to go on. Return false if there is nothing to do yet."""
        is_unsure = Waits.OUTSIDE in waits and (self.replay.is_behind or bool(self._ready))
        if is_unsure and self._patience[PATIENCE_FOR_ORDER] > 0:
            return False
        if self._ready:
            return self._skip_to_awaited()
        held = [waiter for waiter in self._held if not self._awaits_its_cancel(waiter)]
        if reusable := self.work.first_reusable([(each, each.step) for each in held if each.record is None], FEW):
            for waiter in reusable:
                self._start(waiter)
            return True
        if any(each.scope and self.work.is_reused(each.step) for each in self._waiters):  # it may win a race
            return False
        rivals = {waiter: old for waiter in held if (old := self._rival(waiter))}
        if len(rivals) < len(held):
            for waiter in held:
                if waiter not in rivals:
                    self._start(waiter)
            return True
        if self._make_room():
            return True
        if not rivals or self._has_new_work() or (is_unsure and self._patience[PATIENCE_FOR_CHANGE] > 0):
            return False
        waiter, old = next(iter(rivals.items()))
        if old.kind == "sleep":  # its deadline stands, also if the function would now compute another
            waiter.record = self.replay.claim(old.key)
            self._by_record[old] = waiter
            if old.has_result:
                del self._held[waiter]
                self._mark_ready(waiter)
        elif Waits.LOCK in waits:  # the lock has let other tasks in first this time
            self._start(waiter)
        else:
            raise changed(self.work.name, waiter.step.arguments, old)
        return True

    def _skip_to_awaited(self) -> bool:
        ready = sorted((waiter for waiter in self._waiters if waiter.is_ready), key=_place)
        skipped = ready if len(ready) > FEW else ready[:1]
        self._overdue += skipped
        self.replay.next = max(self.replay.next, _place(skipped[-1]))
        return True

    def _rival(self, waiter: Waiter) -> PlannedCall | None:
        """The recorded step that this new one may be a changed form of."""
        step = waiter.step
        return None if waiter.record or step.kind in ("now", "receive") else self.replay.left_over(step.kind, step.name)

    def _awaits_its_cancel(self, waiter: Waiter) -> bool:
        """A step that a timeout cancelled will be cancelled again. It runs only if that timeout has gone."""
        record = waiter.record
        if record is None or record.given_up_after is None or record.is_to_be_retried:
            return False
        return trio.current_time() < waiter.since + record.given_up_after * 1.1 + 0.25

    def _make_room(self) -> bool:
        idle = (each.step for each in self._waiters if each in self._held or each.step.kind != "sleep")
        return sum(step.place.give_way() for step in idle if step.place) > 0

    def _has_new_work(self) -> bool:
        """Whether a step that the code has gained is under way. What follows it may be recorded."""
        return any(each.scope and each.record and each.record.index >= self.work.recorded for each in self._waiters)

    def _can_park(self, waits: Waits) -> bool:
        work = self.work
        is_waiting = work.waiting == work.under_way and bool(work.context.turn.requests) and work.context.setup.can_park
        if self._ready or any(map(self._awaits_its_cancel, self._held)):
            return False
        return is_waiting and waits & Waits.OUTSIDE == NOTHING

    async def _withdraw(self, records: Iterable[PlannedCall]) -> None:
        """End the unfinished steps that the code no longer has, so that nobody is asked for them."""
        for record in () if self._held else records:
            if record.result is None:
                self.work.context.record(GivenUp(record.index, 0))
                await self.work.context.close_children(record.children)


def _place(waiter: Waiter) -> int:
    assert waiter.record and waiter.record.place is not None
    return waiter.record.place
