"""Which batch a request joins. All calls of a trio program to one model, with one key, share their batches."""

import weakref
from collections.abc import Hashable

import attrs
import trio
from trio_util import AsyncValue

from .._exchange import Exchange, Post
from .._http import ClientExchange
from .._ticket import Receipt
from ._apis import batch_api
from ._batch import Account, Batch


class Queue:
    """It lives as long as some call holds it, or it is the latest one used."""

    def __init__(self, exchange: Exchange, post: Post) -> None:
        self._api, self._account = batch_api(exchange, attrs.evolve(post, body=b"")), Account(collecting())
        self._gathering: Batch | None = None
        self._sent = weakref.WeakValueDictionary[str, Batch]()  # by name
        self._found: dict[str, Batch] = {}  # those from before a restart, whose calls may come back one by one

    def batch_for(self, body: bytes) -> Batch:
        if not (self._gathering and self._gathering.has_room(body)):
            self._gathering = Batch(self._api, self._account)
            self._sent[self._gathering.name] = self._gathering
        return self._gathering

    def batch_of(self, receipt: Receipt) -> Batch:
        batch = self._sent.get(receipt.name) or self._found.get(receipt.name)
        if batch is None:
            batch = self._found[receipt.name] = Batch(self._api, self._account, receipt)
        return batch


@attrs.define
class _Shared:
    queues: weakref.WeakValueDictionary[Hashable, Queue] = attrs.Factory(weakref.WeakValueDictionary)
    collecting: AsyncValue[int] = attrs.Factory(lambda: AsyncValue(0))
    latest: Queue | None = None  # kept, so that calls which come back a few at a time read their batch only once


_of_the_run: trio.lowlevel.RunVar[_Shared | None] = trio.lowlevel.RunVar("toolnexus batches")


def _shared() -> _Shared:
    if (shared := _of_the_run.get(None)) is None:
        _of_the_run.set(shared := _Shared())
    return shared


def collecting() -> AsyncValue[int]:
    """How many calls have come back for a batch from before a restart, and do not have their result yet."""
    return _shared().collecting


def queue_for(exchange: Exchange, post: Post, model: str) -> Queue:
    endpoint, queues = post.endpoint, _shared().queues
    client = exchange if isinstance(exchange, ClientExchange) else None  # it may have a login of its own
    key = endpoint.url, model, endpoint.llm.api_key, client, *endpoint.headers.items()
    if (queue := queues.get(key)) is None:
        queue = queues[key] = Queue(exchange, post)
    _shared().latest = queue
    return queue
