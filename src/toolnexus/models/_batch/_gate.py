"""One model call's side of a batch: its ticket, and what it is charged if it leaves early."""

from collections.abc import Hashable

import attrs
import trio

from ..._values._model import ModelCall, Usage
from .._endpoint import Endpoint
from .._exchange import Exchange, Post
from .._failure import Failure
from .._gate import Gate
from .._pace import Pace
from .._price import Bill
from .._tariff import Tariff
from .._ticket import Receipt, Ticket
from .._wire._reader import Reader
from ._batch import Abandoned
from ._queue import Queue, collecting, queue_for


class BatchGate(Gate):
    """A batch has limits of its own, so its calls wait for no rate limit, and hold no model slot."""

    is_batch = True
    body = b""

    def __init__(
        self, call: ModelCall, endpoint: Endpoint, place: Hashable, tariff: Tariff, ticket: Ticket | None
    ) -> None:
        """`ticket` is that of a request which was sent before a restart."""
        super().__init__(call, endpoint, place, tariff)
        self.pace = Pace(trio.current_time)
        self._endpoint, self._held, self._style = endpoint, ticket, endpoint.style
        self._is_collecting = self._keeps_ticket = False
        tariff.is_batch = True
        self._queue: Queue | None = None

    async def enter(self) -> None:
        if self._held:
            self._is_collecting = True
            collecting().value += 1
        elif self.llm.batch == "cancel":
            raise Failure("the request was not sent, since batches are being cancelled")
        elif collecting().value:  # what was sent before has the first claim on the budget
            await collecting().wait_value(0)
        try:
            await self.tariff.prepare(Bill())  # so that no checkpoint comes between a result and its record
            await self._acquire()
        except BaseException:
            self._stop_collecting()
            raise
        if self._held:
            self.limit.sent = self._held.limit

    def address(self, post: Post) -> Post:
        if self._held and self._held.style != post.endpoint.style:
            is_moved = self._held.style != self._endpoint.style
            return attrs.evolve(post, endpoint=self._endpoint.as_responses() if is_moved else self._endpoint)
        return post

    async def send(self, exchange: Exchange, post: Post, reader: Reader) -> None:
        self._queue = queue = queue_for(exchange, post, self.tariff.model)
        self.body, self._style, held = post.body, post.endpoint.style, self._held
        batch = queue.batch_of(held.batch) if held else queue.batch_for(post.body)
        batch.should_cancel |= self.llm.batch == "cancel"
        try:
            result = await batch.wait(self, held.request_id if held else "")
        except BaseException:
            self._keeps_ticket = self.can_resume
            reader.received = 0 if self._held and not self._keeps_ticket else None
            raise
        if isinstance(result, Abandoned):
            reader.received = 0
        if isinstance(result, Exception):
            raise result
        reader.received = 0
        reader.whole(result)

    def leave(self, usage: Usage | None = None, received: int | None = None) -> None:
        self._stop_collecting()
        if self._held and not self._keeps_ticket:
            self._held = None
            self._call.keep_ticket(None)
        super().leave(usage, received)

    def _stop_collecting(self) -> None:
        if self._is_collecting:
            self._is_collecting = False
            collecting().value -= 1

    # See `Waiter`.

    @property
    def can_resume(self) -> bool:
        return self._call.can_resume

    def record(self, request_id: str, batch: Receipt) -> None:
        place = self._endpoint.shown, self.tariff.model
        self._held = Ticket(place, self._style, self.limit.sent, request_id, batch)
        self._call.keep_ticket(self._held.written())

    async def save(self) -> None:
        await self._call.save()

    def explain(self, failure: Failure) -> str:
        return str(self._endpoint.explain(failure, self.tariff.model))
