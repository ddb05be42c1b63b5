"""One batch: it gathers requests, is sent, is polled until it ends, and hands out its results.

It has no task of its own. One of the calls that wait for it does the work, and if that call is cancelled, the next
takes over. Taking over is the same as carrying on after a kill: it goes by the `Receipt` alone.
"""

import copy
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Protocol, TypeVar

import msgspec
import trio
from trio_util import AsyncValue

from .._backoff import retry_delay
from .._failure import Failure, SendAgain
from .._llm import LLM
from .._ticket import Receipt
from ._apis import QUEUE_IS_FULL, BatchApi, Result, Status

T = TypeVar("T")

MAX_REQUESTS = 50_000  # OpenAI's limit; Anthropic's is twice that
MAX_BYTES = 100_000_000  # half of the lower limit, since a batch is held in memory while it is sent
QUIET_SECONDS = 1.0  # with no new request, after which the batch is sent
MAX_GATHER_SECONDS = 60.0
FIRST_POLL_SECONDS = 0.5
MAX_POLL_SECONDS = 60.0
CANCEL_SECONDS = 5.0
RESULTS_KEPT_SECONDS = 29 * 24 * 3600

progress = logging.getLogger("toolnexus.batches")


class Waiter(Protocol):
    """A model call that waits for a batch."""

    body: bytes  # of its request
    llm: LLM

    @property
    def can_resume(self) -> bool:
        """Whether, if it left now, it could come back for its result."""

    def record(self, request_id: str, batch: Receipt) -> None: ...

    async def save(self) -> None:
        """Return once what it has recorded would outlast a kill."""

    def explain(self, failure: Failure) -> str: ...


class Account:
    """What the batches for one model, in one account, know of the provider's limits."""

    def __init__(self, collecting: AsyncValue[int]) -> None:
        self.collecting = collecting  # the calls of this program that wait for a batch from before a restart
        self.most_requests = MAX_REQUESTS
        self.is_crowded = False  # it has met the limit on queued tokens, so its batches go one at a time
        self.running = AsyncValue(0)  # batches


class Batch:
    def __init__(self, api: BatchApi, account: Account, receipt: Receipt | None = None) -> None:
        self._api, self._account, self._receipt = api, account, receipt
        self.name = receipt.name if receipt else os.urandom(12).hex()
        self.is_gathering = receipt is None
        self.should_cancel = False
        self._waiters: dict[str, Waiter] = {}  # by the ids of their requests
        self._joined = self._bytes = 0
        self._is_wanted_later = False
        self._was_alone = True  # no other batch of ours was running when it was sent
        self._working = trio.Lock()
        self._results: dict[str, Result] | None = None
        self._otherwise: Exception = SendAgain()  # for a request that has no result

    def has_room(self, body: bytes) -> bool:
        return self.is_gathering and self._joined < self._account.most_requests and self._bytes + len(body) <= MAX_BYTES

    async def wait(self, waiter: Waiter, request_id: str = "") -> Result | Exception:
        """The waiter's result. With no `request_id` its request is new, and joins the batch.

        A result that has come is returned even if the caller has been cancelled meanwhile: it has been paid for.
        """
        if not request_id:
            request_id = f"{self.name}-{self._joined}"
            self._joined, self._bytes = self._joined + 1, self._bytes + len(waiter.body)
        self._waiters[request_id] = waiter
        try:
            async with self._working:
                if self._results is None:
                    await self._work()
        except trio.Cancelled:
            if self._results is None:
                await self._leave(request_id)
                raise
        finally:
            self._waiters.pop(request_id, None)
        assert self._results is not None
        return self._results.pop(request_id) if request_id in self._results else copy.copy(self._otherwise)

    async def _leave(self, request_id: str) -> None:
        """The last to leave cancels the batch, unless somebody will come back for it."""
        self._is_wanted_later |= self._waiters.pop(request_id).can_resume
        if self._waiters or self._is_wanted_later or not (receipt := self._receipt):
            return
        with trio.move_on_after(CANCEL_SECONDS, shield=True), suppress(Failure):
            for batch_id in [receipt.id] if receipt.id else await self._find(receipt, only_if_sure=True):
                return await self._api.cancel(batch_id)
        progress.warning("The batch %s could not be cancelled, and may still be billed", receipt.id or "being sent")

    async def _work(self) -> None:
        if self._receipt is None:
            await self._gather()
            while self._account.is_crowded and self._account.running.value:
                await self._account.running.wait_value(0)
            # A call that is collecting may not have its reservation yet, as these requests hold the room under its cap.
            if self._account.collecting.value or len(self._waiters) > self._account.most_requests:
                return self._end({}, SendAgain())
        self._was_alone = not self._account.running.value
        self._account.running.value += 1
        try:
            doubt = None if self._receipt else await self._send_with_retries()
            self._end(*await self._collect(doubt))
        except Exception as error:
            self._end({}, error)
        finally:
            self._account.running.value -= 1

    async def _gather(self) -> None:
        with trio.move_on_after(MAX_GATHER_SECONDS):
            before = None
            while before != self._joined:
                before = self._joined
                await trio.sleep(QUIET_SECONDS)
        self.is_gathering = False

    async def _send_with_retries(self) -> Failure | None:
        """The batch tries again for all its calls. Under a cap, each would first wait behind all the others."""
        llm, failures = next(iter(self._waiters.values())).llm, 0
        while True:
            try:
                return await self._send()
            except Failure as failure:
                failure.retry &= failures < llm.retries
                delay = retry_delay(failure, failures, llm)
                progress.warning("Trying again to send a batch: %s", self._explain(failure))
            failures += 1
            await trio.sleep(delay)

    async def _send(self) -> Failure | None:
        """Raises the failure if the batch was not made, and returns it if that is not known."""
        size = None
        while size != len(self._waiters):  # a call that left during the upload would be billed, and not charged
            size = len(self._waiters)
            prepared = await self._api.prepare(self.name, {key: waiter.body for key, waiter in self._waiters.items()})
        await self._record(receipt := Receipt(self.name, size, int(time.time())))
        try:
            batch_id = await self._api.create(prepared)
        except Failure as failure:
            if 300 <= (failure.status or 0) < 500 or failure.reason in ("unreachable", "api_key"):
                raise
            await trio.sleep(QUIET_SECONDS)  # for the batch to appear in the provider's list
            return failure
        await self._record(msgspec.structs.replace(receipt, id=batch_id))
        return None

    async def _record(self, receipt: Receipt) -> None:
        self._receipt, waiters = receipt, list(self._waiters.items())
        for request_id, waiter in waiters:
            waiter.record(request_id, receipt)
        for _, waiter in waiters:
            await waiter.save()

    async def _collect(self, doubt: Failure | None) -> tuple[dict[str, Result], Exception]:
        """The results, and what a request with none gets. `doubt` is why the batch may not have been made."""
        receipt = self._receipt
        assert receipt
        if receipt.id:
            return await self._poll(receipt.id, receipt.size)
        for batch_id in await self._patiently(lambda: self._find(receipt)):
            if self._api.keeps_names:
                await self._record(msgspec.structs.replace(receipt, id=batch_id))
            results, otherwise = await self._poll(batch_id, receipt.size)
            if self._api.keeps_names or any(request_id.startswith(self.name) for request_id in results):
                return results, otherwise
        return {}, doubt or SendAgain()

    async def _find(self, receipt: Receipt, *, only_if_sure: bool = False) -> list[str]:
        if only_if_sure and not self._api.keeps_names:
            return []
        return await self._api.find(receipt.name, receipt.size, receipt.sent_at)

    async def _poll(self, batch_id: str, size: int) -> tuple[dict[str, Result], Exception]:
        told = None
        for pause in _pauses():
            status = await self._patiently(lambda: self._api.status(batch_id))
            if told != (told := (status.word, status.finished)):
                word = status.word.replace("_", " ")
                progress.info("Batch %s: %s, %s of %s finished", batch_id, word, f"{status.finished:,}", f"{size:,}")
            if status.has_ended:
                break
            await self._cancel_if_asked(batch_id, status)
            await trio.sleep(pause)
        return await self._patiently(lambda: self._api.results(status)), status.otherwise

    async def _cancel_if_asked(self, batch_id: str, status: Status) -> None:
        is_ours = self._receipt and self._receipt.id == batch_id
        if self.should_cancel and is_ours and not status.is_cancelling:
            try:
                await self._api.cancel(batch_id)
            except Failure as failure:  # it may have ended just now, which the next poll shows
                progress.warning("The batch %s could not be cancelled: %s", batch_id, self._explain(failure))

    async def _patiently(self, ask: Callable[[], Awaitable[T]]) -> T:
        """Outlast an outage. With a store, also a wrong key: to give up would be to pay for the batch again."""
        assert self._receipt
        pauses, told = _pauses(), None
        while True:
            try:
                return await ask()
            except Failure as failure:
                is_kept = not self.should_cancel and all(waiter.can_resume for waiter in self._waiters.values())
                if not (failure.retry or is_kept) or time.time() > self._receipt.sent_at + RESULTS_KEPT_SECONDS:
                    problem = f"the batch {self._receipt.id} cannot be read: {self._explain(failure)}"
                    raise Abandoned(problem, reason=failure.diagnosis) from None
                if told != (told := self._explain(failure)):
                    progress.warning("Still trying to read the batch %s: %s", self._receipt.id, told)
            await trio.sleep(next(pauses))

    def _explain(self, failure: Failure) -> str:
        return next(iter(self._waiters.values())).explain(failure)

    def _end(self, results: dict[str, Result], otherwise: Exception) -> None:
        account, size = self._account, len(self._waiters)
        if isinstance(otherwise, Failure) and (QUEUE_IS_FULL in otherwise.code or otherwise.status == 413):
            account.is_crowded |= otherwise.status != 413
            if not self._was_alone and otherwise.status != 413:
                otherwise = SendAgain()
            elif size > 1:
                account.most_requests, otherwise = min(account.most_requests, size // 2), SendAgain()
            elif otherwise.status != 413:  # others fill the account's queue
                otherwise.reason = "quota"
        elif results:  # there may be more room by now
            account.most_requests = min(account.most_requests + account.most_requests // 4 + 1, MAX_REQUESTS)
        self._results, self._otherwise = results, otherwise


class Abandoned(Failure):
    """A batch was sent, and will be billed, but its results cannot be had."""


def _pauses() -> Iterator[float]:
    pause = FIRST_POLL_SECONDS
    while True:
        yield pause
        pause = min(pause * 1.5, MAX_POLL_SECONDS)
