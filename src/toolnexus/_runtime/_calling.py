"""Spawn, wake, wait and close, fused: a run that belongs to the host's call and lives in the caller's task."""

import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Generic

import trio

from .._base._errors import ConfigError, HandleStateError
from .._base._tasks import in_context, plain_nursery
from .._base._text import encodable
from ._events import DoneEvent, Event, SpawnedEvent
from ._listener import Events
from ._playing import attend
from ._result import OutputT, TaskResult
from ._scheduling import schedule
from ._tree import Node


def check_prompt(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise ConfigError(f"a prompt must be a string, not {type(prompt).__name__}")
    return encodable(prompt)


async def call(node: Node) -> TaskResult[Any]:
    """Run the wake that a called agent has waiting. What its tools do to contextvars stays with it."""
    context = contextvars.copy_context()
    job = await in_context(context, attend(node, schedule(node, context)))
    assert job.result is not None
    return job.result


def listen(node: Node, events: Events) -> None:
    node.listeners = [*node.listeners, events]
    node.run.listeners += 1
    if node.state == "closed":
        events._end()


def stop_listening(node: Node, events: Events) -> None:
    node.listeners = [other for other in node.listeners if other is not events]
    node.run.listeners -= 1
    events._end()


class Stream(Events, Generic[OutputT]):
    """The events of one run. The last is the agent's own `done`, and then `result` is set."""

    _handle_id: str | None = None
    _done: DoneEvent | None = None
    _result: TaskResult[OutputT] | None = None

    @property
    def result(self) -> TaskResult[OutputT]:
        if self._result is None:
            raise HandleStateError("the stream has no result: read it to its end first")
        return self._result

    def _put(self, event: Event) -> None:
        if event.handle_id == self._handle_id and self._done:
            return
        if isinstance(event, DoneEvent) and event.handle_id == self._handle_id:
            self._done = event  # held back until the run has cleaned up, so that leaving at it cuts nothing
        else:
            super()._put(event)

    def _end(self) -> None:
        if self._lagged or self._result:
            super()._end()


# A run that takes a function to call with its agent's node, before anything has happened to that.
Streamable = Callable[[Callable[[Node], None]], Coroutine[Any, Any, TaskResult[Any]]]


@contextlib.asynccontextmanager
async def open_stream(run: Streamable) -> AsyncIterator[Stream[Any]]:
    """Run in a task beside the body. Leaving the block early cancels the run, and waits for it."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("a stream needs trio: start the program with trio.run, or use run(), which asyncio can too")
    stream: Stream[Any] = Stream()

    async def produce(task_status: trio.TaskStatus[None]) -> None:
        nodes: list[Node] = []

        def attach(node: Node) -> None:
            nodes.append(node)
            stream._handle_id = node.id
            listen(node, stream)
            if node.parent and not (node.turns or node.closed):
                stream._put(SpawnedEvent(node.id, node.name, node.parent.id, None))
            task_status.started()

        try:
            result = await run(attach)
        finally:
            for node in nodes:
                stop_listening(node, stream)
        stream._result = result
        Events._put(stream, DoneEvent(nodes[0].id, nodes[0].name, result))
        stream._end()

    async with plain_nursery() as nursery:
        await nursery.start(produce)
        yield stream
        nursery.cancel_scope.cancel()
