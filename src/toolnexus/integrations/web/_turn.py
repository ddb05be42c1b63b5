"""A turn that the server runs, which any number of requests can follow."""

import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio

from ... import Answer
from ...agents import DoneEvent, Event, Stream, TaskResult
from ._context import page_context
from ._http import explain, logger

REFUSAL_SECONDS = 0.1


def is_top(handle_id: str) -> bool:
    """Whether this is the agent that the caller talks to. An id is a path, as in root/lead.1/reader.2."""
    return handle_id.count("/") == 1


class Turn:
    """A turn that runs in a task of the app and keeps its events, so that readers can join late or be slow.

    When it is over it has a `result`, or a `failure` if it could not run, or neither if `cancel` ended it.
    """

    def __init__(
        self, conversation: str, *, prompt: Any = None, message_id: str | None = None, answers: Sequence[Answer] = ()
    ) -> None:
        self.conversation, self.prompt, self.message_id, self.answers = conversation, prompt, message_id, answers
        self.events: list[Event] = []
        self.changed_at = time.time()  # when it was made, began or ended
        self.context = ""  # what the model is shown of the client's page
        self.has_begun = False  # until then it waits behind another turn of its conversation
        self.result: TaskResult[Any] | None = None
        self.failure: tuple[int, str] | None = None  # an HTTP status, and a message for the client
        self.is_cut = False  # stopped by a shutdown. With a store, the same `message_id` continues it
        # Shielded, so that a cancel of the whole app leaves it to the conversations, which keep its work as they close.
        self._scope = anyio.CancelScope(shield=True)
        self._over = anyio.Event()
        self._changed: anyio.Event | None = None  # only while somebody waits

    @property
    def is_over(self) -> bool:
        return self._over.is_set()

    def cancel(self) -> None:
        """End it as `interrupted`, and no other turn of its conversation."""
        self._scope.cancel()

    async def wait(self) -> None:
        await self._over.wait()

    async def refusal(self) -> tuple[int, str] | None:
        """The `failure` of a turn that is refused at once. This waits only a moment for a turn that is queued."""
        with anyio.move_on_after(REFUSAL_SECONDS):
            while not (self.has_begun or self.is_over):
                await self._change()
        return None if self.has_begun else self.failure

    async def events_after(self, count: int) -> list[Event]:
        """Wait for events beyond the first `count`, and return them all. The list is empty once the turn is over."""
        while len(self.events) <= count and not self.is_over:
            await self._change()
        return self.events[count:]

    async def _change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    async def run(self, opening: AbstractAsyncContextManager[Stream[Any]], draining: anyio.Event) -> None:
        """Raises nothing but a cancel, because its task group is the whole app's."""
        page_context.set(self.context)
        try:
            with self._scope:
                async with opening as stream:
                    self.has_begun, self.changed_at = True, time.time()
                    self._wake_readers()
                    async for event in stream:
                        self.events.append(event)
                        self._log_failure(event)
                        self._wake_readers()
                    self.result = stream.result
                    self.is_cut = draining.is_set() and self.result.status == "interrupted"
        except Exception as error:
            self.failure = explain(error)
        finally:
            self.changed_at = time.time()
            self._over.set()
            self._wake_readers()

    def _log_failure(self, event: Event) -> None:
        """A client is not told the cause, so the log must have it."""
        if isinstance(event, DoneEvent) and (result := event.result).status == "error":
            logger.warning("a turn of %s in %r failed: %s", event.agent, result.run_id, result.text)

    def _wake_readers(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None
