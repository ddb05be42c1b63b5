"""Ends a conversation's turn, on whichever replica it runs."""

import trio

from .._util._tasks import ki_protected, plain_nursery
from .._values._errors import ToolnexusError
from . import _turns
from ._directory import Directory
from ._reading import read_message

FIRST_LOOK, BETWEEN_LOOKS, BETWEEN_ASKS = 0.01, 0.1, 1  # seconds


async def end_turn(directory: Directory, key: str) -> None:
    """Return once the turn has ended. That is when this replica gets the lock, or sees that the turn is over.

    The other replica may keep the lock for the messages that are queued there, and those are not to be stopped.
    """
    store = directory.store
    failures: list[ToolnexusError] = []

    @ki_protected
    async def stop_the_owner() -> None:
        try:
            await ask_until_ended()
        except ToolnexusError as error:  # the wait for the lock may fail likewise, and the caller is to get one error
            failures.append(error)
        nursery.cancel_scope.cancel()

    async def ask_until_ended() -> None:
        assert store is not None
        await trio.sleep(FIRST_LOOK)
        before = await _wakes_ended(directory, key)
        while True:
            await store._ask_to_stop(key)
            with trio.move_on_after(BETWEEN_ASKS):
                while await _wakes_ended(directory, key) == before:  # noqa: ASYNC110
                    await trio.sleep(BETWEEN_LOOKS)
                return

    async with plain_nursery() as nursery:
        if store and not store._reads_need_lock and not directory.running(key):
            nursery.start_soon(stop_the_owner, name=f"interrupt {key}")
        async with directory.holding(key) as conversation:
            if cell := conversation.agent():
                _turns.interrupt(cell)
            nursery.cancel_scope.cancel()
    if failures:
        raise failures[0]


async def _wakes_ended(directory: Directory, key: str) -> int:
    agent, _ = await read_message(directory, key, None)
    return agent.latest.wakes_ended if agent else 0
