"""Helpers for the tests of submitted messages."""

import trio

from toolnexus.agents import open_conversations

PATIENCE = 30  # seconds after which a test that hangs fails


def serve(shop, store=None, **options):
    return open_conversations(shop.clerk, in_process=shop.model, store=store, **options)


async def follow(chats, key, id, after=None):
    """A message's events, and its result."""
    with trio.fail_after(PATIENCE):
        async with chats.attach(key, id, after=after) as events:
            return [event async for event in events], events.result


async def outcome(chats, key, id):
    return (await follow(chats, key, id))[1]


class Delivered:
    """An `on_result` that keeps what it is given."""

    def __init__(self):
        self.all, self._changed = [], trio.Event()

    async def __call__(self, key, id, result):
        self.all.append((key, id, result))
        self._changed.set()

    async def first(self, count):
        """The ids and results of the first deliveries, once there are that many."""
        with trio.fail_after(PATIENCE):
            while len(self.all) < count:
                self._changed = trio.Event()
                await self._changed.wait()
        return [(id, result) for _, id, result in self.all[:count]]
