"""Reads conversations without taking their locks, and so without waiting for a turn."""

import contextlib
from collections.abc import Sequence

import msgspec

from .._journal import _snapshot
from .._journal._codec import replay_all
from .._journal._state import AgentState, Receipt, is_for_host
from .._runtime._handle import HandleView, view_of, view_of_state
from .._turn._approval import is_expired
from .._values._errors import ConfigError, ConversationBusy
from .._values._model import Message
from .._values._results import for_host, top_agent_of
from ..stores._views import OpenRequest
from ._conversation import Conversation
from ._directory import Directory
from ._log import Log
from ._storage import new_root


async def read_history(directory: Directory, key: str) -> list[Message]:
    agent, _ = await read_log(directory, key, with_log=False)
    return (agent and agent.transcript.history) or []


async def read_log(directory: Directory, key: str, *, with_log: bool = True) -> tuple[AgentState | None, Log]:
    """Replay the whole conversation. A custom store can be read only by the run's owner, so that waits for the turn."""
    directory.check_open(key)
    if (store := directory.store) is None:
        conversation = directory.get(key)
        return await log_of(conversation) if conversation else (None, Log())
    if not store._reads_need_lock:
        return await _replayed(key, await store._records(key), with_log)
    async with directory.holding(key) as conversation:
        return await log_of(conversation, with_log)


async def log_of(conversation: Conversation, with_log: bool = True) -> tuple[AgentState | None, Log]:
    """The agent with its history, and its log. With a store, the caller must hold the conversation."""
    if conversation.storage:
        return await _replayed(conversation.key, await conversation.storage.read(), with_log)
    tree = conversation.tree
    return (_agent_under(tree.root.agent), tree.root.agent.run.log) if tree else (None, Log())


async def _replayed(key: str, records: Sequence[bytes], with_log: bool) -> tuple[AgentState | None, Log]:
    root, log = new_root(with_history=True), Log()
    await replay_all(key, root, records, log.note if with_log else None)
    return _agent_under(root), log


async def read_message(
    directory: Directory, key: str, id: str | None, *, or_what_is_loaded: bool = False
) -> tuple[AgentState | None, Receipt | None]:
    """The agent as it stands, from the newest snapshot on, and the receipt of the message with this id.

    With a custom store this waits for the turn, or uses the loaded state.
    """
    directory.check_open(key)
    store, entry = directory.store, None
    if store is None or (or_what_is_loaded and store._reads_need_lock):
        root = _loaded(directory, key)
    elif store._reads_need_lock:
        async with directory.holding(key) as conversation:
            root = conversation.tree.root.agent if conversation.tree else None
    else:
        news = await store._peek(key, id)
        root, entry = _snapshot.load(news.snapshot) if news.snapshot else None, news.entry
        records = await store._records(key) if news.snapshot and not root else news.records
        await replay_all(key, root := root or new_root(), records)
    receipt = (root.run.receipts or {}).get(id) if root and id is not None else None
    return _agent_under(root), receipt or (msgspec.json.decode(entry, type=Receipt) if entry else None)


def _loaded(directory: Directory, key: str) -> AgentState | None:
    conversation = directory.get(key)
    return conversation.tree.root.agent if conversation and conversation.tree else None


def _agent_under(root: AgentState | None) -> AgentState | None:
    return next(iter(root.children.values()), None) if root else None


async def read_view(directory: Directory, key: str) -> HandleView | None:
    if cell := directory.running(key):
        return view_of(cell)
    if key not in directory.busy:  # to load it is cheaper than to read all of its journal
        with contextlib.suppress(ConversationBusy):
            async with directory.holding(key, at_once=True) as conversation:
                return view_of(cell) if (cell := conversation.agent()) else None
    agent, _ = await read_message(directory, key, None)
    if agent is None:
        return None
    return view_of_state(agent, "suspended" if agent.parked else "running" if agent.turn else "idle")


async def read_requests(directory: Directory, key: str | None, prefix: str) -> list[OpenRequest]:
    if not isinstance(prefix, str):
        raise ConfigError(f"prefix must be a string, not {type(prefix).__name__}")
    if key is not None:
        directory.check_open(key)
    found = await directory.store._requests(key, prefix) if directory.store else None
    if found is None:  # there is no store to ask, so these are the ones in memory
        loaded = (directory.idle | directory.busy).values() if key is None else [directory.get(key)]
        trees = (each.tree for each in loaded if each and each.key.startswith(prefix))
        requests = ((tree.run_id, tree.root.agent.run.requests.values()) for tree in trees if tree)
        found = [
            OpenRequest(id, for_host(asking.request))
            for id, all_asking in requests
            for asking in all_asking
            if is_for_host(asking.request)
        ]
    name = directory.shared.definition.name
    return [each for each in found if top_agent_of(each.request) == name and not is_expired(each.request)]
