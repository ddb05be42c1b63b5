"""Reads conversations without taking their locks, and so without waiting for a turn."""

import contextlib

from .._base._errors import ConfigError, ConversationBusy
from .._base._results import for_host
from .._base._state import AgentState
from .._runtime._handle import HandleView, view_of, view_of_state
from .._runtime._restoring import replay_all
from .._turn._approval import is_expired
from ..stores._views import OpenRequest
from ._directory import Directory
from ._storage import new_root


async def read_agent(directory: Directory, key: str, *, or_what_is_loaded: bool = False) -> AgentState | None:
    """The conversation's agent, with its whole history and all its receipts. `None` before its first message.

    A custom store can be read only by the run's owner. With such a store, this waits for the turn or uses the loaded
    state.
    """
    directory.check_open(key)
    root, store = new_root(with_history=True), directory.store
    if store is None or (or_what_is_loaded and store._reads_need_lock):
        conversation = directory.get(key)
        root = conversation.tree.root.agent if conversation and conversation.tree else root
    elif not store._reads_need_lock:
        await replay_all(key, root, await store._records(key))
    else:
        async with directory.holding(key) as conversation:
            assert conversation.storage is not None
            await replay_all(key, root, await conversation.storage.read())
    return next(iter(root.children.values()), None)


async def read_view(directory: Directory, key: str) -> HandleView | None:
    if cell := directory.running(key):
        return view_of(cell)
    if key not in directory.busy:  # to load it is cheaper than to read all of its journal
        with contextlib.suppress(ConversationBusy):
            async with directory.holding(key, at_once=True) as conversation:
                return view_of(cell) if (cell := conversation.agent()) else None
    agent = await read_agent(directory, key)
    if agent is None:
        return None
    return view_of_state(agent, "suspended" if agent.parked else "running" if agent.turn else "idle")


async def read_requests(directory: Directory, prefix: str) -> list[OpenRequest]:
    if not isinstance(prefix, str):
        raise ConfigError(f"prefix must be a string, not {type(prefix).__name__}")
    found = await directory.store._requests(prefix) if directory.store else None
    if found is None:  # there is no store to ask, so these are the ones in memory
        trees = (each.tree for key, each in (directory.idle | directory.busy).items() if key.startswith(prefix))
        requests = ((tree.run_id, tree.root.agent.run.requests.values()) for tree in trees if tree)
        found = [OpenRequest(key, for_host(asking.request)) for key, all_asking in requests for asking in all_asking]
    return [each for each in found if not is_expired(each.request)]
