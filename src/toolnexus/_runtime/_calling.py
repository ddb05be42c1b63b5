"""Runs an agent for a call from the host: spawn, wake, wait and close in one step, in the caller's task."""

import contextlib
import contextvars
import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic

import trio

from .._actor._messages import INTERRUPTED, KEPT, Close, Resume, Wake
from .._definitions._result import OutputT, TaskResult
from .._journal._state import Outcome
from .._util._either_loop import callable_from_asyncio, on_either_loop
from .._util._tasks import in_context, ki_protected, plain_nursery, protected_context, start_and_wait
from .._values._errors import HandleStateError
from ._events import DoneEvent, Event, SpawnedEvent, StateEvent
from ._expiry import decline_expired
from ._listener import Events
from ._scheduling import run_as_caller, start_in_caller
from ._tree import Cell


def begin_call(cell: Cell, start: Wake | Resume | Outcome) -> None:
    """Start or continue a called agent's turn. `finish_call` must follow, in the task that is to run the turn.

    An outcome is that of a check that has refused the prompt. The agent then closes without a turn.
    """
    cell.context = contextvars.copy_context()
    if isinstance(start, Outcome):
        from .._journal._records._checks import Blocked

        cell.record(Blocked(start))
        if cell.tree.listeners:
            cell.emit(DoneEvent(cell.agent.id, cell.agent.name, cell.make_result(start)))
        return start_in_caller(cell, Close(inherited=True))
    if isinstance(start, Wake):
        start.arrival = next(cell.tree.arrivals)
    else:
        start_in_caller(cell, functools.partial(decline_expired, cell))
    start_in_caller(cell, start)


async def finish_call(cell: Cell) -> TaskResult[Any]:
    await run_as_caller(cell)
    if cell.tree.writer:  # a verb may have ended the wake, with no task to wait for that write
        await cell.tree.writer.flush(report=False)
    return result_for_caller(cell)


def result_for_caller(cell: Cell) -> TaskResult[Any]:
    return cell.make_result(KEPT) if cell.actor.next_wake else cell.last_result() or cell.make_result(INTERRUPTED)


def call(cell: Cell, start: Wake | Resume | Outcome) -> Awaitable[TaskResult[Any]]:
    """Run a called agent in this task. What its tools do to contextvars stays with it."""
    begin_call(cell, start)
    return in_context(cell.context, finish_call(cell)) if cell.context is not None else finish_call(cell)


def listen(cell: Cell, events: Events) -> None:
    cell.listeners += (events,)
    cell.tree.listeners += 1
    if cell.actor.state == "closed":
        events._end()


def stop_listening(cell: Cell, events: Events) -> None:
    cell.listeners = tuple(other for other in cell.listeners if other is not events)
    cell.tree.listeners -= 1
    events._end()


@ki_protected
class Stream(Events, Generic[OutputT]):
    """An async iterator over the events of one run. The last event is the agent's own `DoneEvent`."""

    _handle_id: str | None = None
    _done: DoneEvent | None = None
    _result: TaskResult[OutputT] | None = None

    def __init__(self) -> None:
        super().__init__()
        self._fetched: deque[Event] = deque()

    @property
    def result(self) -> TaskResult[OutputT]:
        """The run's result. Raises `HandleStateError` until the stream has been read to its end."""
        if self._result is None:
            raise HandleStateError("the stream has no result: read it to its end first")
        return self._result

    def __anext__(self) -> Coroutine[Any, Any, Event]:
        return Events.__anext__(self) if trio.lowlevel.in_trio_task() else self._next_on_asyncio()

    async def _next_on_asyncio(self) -> Event:
        if not self._fetched:  # it takes all that are waiting in one hop
            await callable_from_asyncio(self._fetch)()
        if not self._fetched:
            raise StopAsyncIteration
        return self._fetched.popleft()

    async def _fetch(self) -> None:
        """Fetch all waiting events.

        They are stored and not returned, so that cancelling the asyncio task loses none.
        """
        with contextlib.suppress(StopAsyncIteration):
            self._fetched.append(await super().__anext__())
        while self._waiting:
            self._fetched.append(self._take())

    def _put(self, event: Event) -> None:
        if self._done and event.handle_id == self._handle_id:
            if not (isinstance(event, StateEvent) and event.new == "running"):
                return
            self._done = None  # one call of a conversation may take two turns
        if isinstance(event, DoneEvent) and event.handle_id == self._handle_id:
            self._done = event  # held back until the run has cleaned up, so that leaving at it cuts nothing
        else:
            Events._put(self, event)

    def _end(self) -> None:
        if self._lagged or self._result:
            super()._end()


# A function to call with the cell of a run's agent, before anything has happened to that.
Attach = Callable[[Cell], None] | None
Streamable = Callable[[Callable[[Cell], None]], Coroutine[Any, Any, TaskResult[Any]]]


def open_stream(run: Streamable) -> AbstractAsyncContextManager[Stream[Any]]:
    """Run in a task beside the body, on trio or asyncio. Leaving the block early cancels the run, and waits for it."""
    return on_either_loop(lambda: _streaming(run))


@protected_context
async def _streaming(run: Streamable) -> AsyncIterator[Stream[Any]]:
    stream: Stream[Any] = Stream()

    @ki_protected
    async def produce(task_status: trio.TaskStatus[None]) -> None:
        cells: list[Cell] = []

        def attach(cell: Cell) -> None:
            cells.append(cell)
            agent = cell.agent
            stream._handle_id = agent.id
            listen(cell, stream)
            if agent.parent and not (agent.spend.turns or agent.turn or agent.closed):  # a workflow counts no turns
                stream._put(SpawnedEvent(agent.id, agent.name, agent.parent.id, None))
            task_status.started()

        try:
            result = await run(attach)
        finally:
            for cell in cells:
                stop_listening(cell, stream)
        stream._result = result
        Events._put(stream, DoneEvent(cells[0].agent.id, cells[0].agent.speaker_name, result))
        stream._end()

    async with plain_nursery() as nursery:
        await start_and_wait(nursery, produce)
        yield stream
        nursery.cancel_scope.cancel()
