"""A turn as this process sees it, which any number of requests can follow."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
from starlette.exceptions import HTTPException

from ... import Answer, ConfigError, UnknownRequest
from ...agents import DoneEvent, Event, HandleStateError, SpawnedEvent, Stream, TaskResult
from ._context import page_context
from ._http import explain, logger

REFUSAL_SECONDS = 0.1


def is_top(handle_id: str) -> bool:
    """Whether this is the agent that the caller talks to. An id is a path, as in root/lead.1/reader.2."""
    return handle_id.count("/") == 1


class Turn:
    """Keeps a turn's events, so that readers can join late or be slow.

    With a `mail_id` the turn is the mailbox's, which runs it on any replica, and this only listens. With none, the turn
    runs in a task of the app. When it is over it has a `result`, or a `failure` if it could not run, or neither if it
    was cancelled or cut.
    """

    def __init__(
        self,
        conversation: str,
        *,
        prompt: Any = None,
        message_id: str | None = None,
        answers: Sequence[Answer] = (),
        mail_id: str | None = None,
    ) -> None:
        self.conversation, self.prompt, self.message_id, self.answers = conversation, prompt, message_id, answers
        self.mail_id = mail_id
        self.deps: Any = None  # of the request that brought it
        self.replaces: str | None = None  # the id of the message whose place it takes
        self.context = ""  # what the model is shown of the client's page
        self.events: list[Event] = []
        self.is_stored = False  # the mailbox has it
        self.has_begun = False  # until then it waits behind another turn of its conversation
        self.result: TaskResult[Any] | None = None
        self.failure: tuple[int, str] | None = None  # an HTTP status, and a message for the client
        self.is_cut = False  # by a shutdown, and a store keeps it
        self.at_end = contextlib.ExitStack()
        # Shielded, so that a cancel of the whole app leaves it to the conversations, which keep its work as they close.
        self._scope = anyio.CancelScope(shield=True)
        self._over = anyio.Event()
        self._changed: anyio.Event | None = None  # only while somebody waits

    @property
    def is_over(self) -> bool:
        return self._over.is_set()

    def cancel(self) -> None:
        """End a turn that runs in the app's task as `interrupted`, and no other turn of its conversation."""
        self._scope.cancel()

    async def wait(self) -> None:
        await self._over.wait()

    def note_stored(self) -> None:
        self.is_stored = True
        self._wake_readers()

    async def accepted(self) -> None:
        """Raise `HTTPException` if it is refused. A turn that is not the mailbox's gets only a moment to be."""
        while self.mail_id and not (self.is_stored or self.is_over):
            await self._change()
        if not self.is_stored:
            await self.begun(REFUSAL_SECONDS)

    async def begun(self, seconds: float) -> None:
        """Wait at most so long for it to begin. Raise `HTTPException` if it could not."""
        with anyio.move_on_after(seconds):
            while not (self.has_begun or self.is_over):
                await self._change()
        if self.failure and not self.has_begun:
            raise HTTPException(*self.failure)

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
                    await self._keep_events(stream)
                    self.result = stream.result
                    self.is_cut = draining.is_set() and self.result.status == "interrupted" and not self.is_stored
                if not self.has_begun and isinstance(self.result.error, ConfigError | UnknownRequest):
                    self.failure = explain(self.result.error)
        except Exception as error:
            if self.is_stored and isinstance(error, HandleStateError):  # a shutdown, or its conversation was deleted
                self.is_cut = draining.is_set()
            else:
                self.failure = explain(error)
        finally:
            self._over.set()
            self._wake_readers()
            self.at_end.close()

    async def _keep_events(self, stream: Stream[Any]) -> None:
        self.has_begun = not self.is_stored
        self._wake_readers()
        async for event in stream:
            self.events.append(event)
            self.has_begun |= not isinstance(event, SpawnedEvent | DoneEvent)  # mail that never runs has those too
            if isinstance(event, DoneEvent) and (result := event.result).status == "error":  # no client is told why
                logger.warning("a turn of %s in %r failed: %s", event.agent, result.run_id, result.text)
            self._wake_readers()

    def _wake_readers(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None
