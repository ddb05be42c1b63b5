"""What a message does when its conversation is busy: wait, give up, or interrupt the other messages."""

import contextlib

from .._values._errors import ConversationBusy, InboxFull
from ._conversation import Conversation
from ._directory import Directory
from ._reading import read_message


async def hold_for_message(
    directory: Directory, stack: contextlib.AsyncExitStack, key: str, id: str | None, if_busy: str
) -> Conversation:
    """A repeat of a message wants that message's result. So it only ever waits, whatever `if_busy` says."""

    async def hold(**how: bool) -> Conversation:
        return await stack.enter_async_context(directory.holding(key, id, runs_a_turn=True, **how))

    if if_busy == "queue":
        if (busy := directory.busy.get(key)) and len(busy.calls) > (most := directory.shared.options.inbox_cap):
            raise InboxFull(f"{key!r} has {most} messages waiting: wait for one, or raise inbox_cap")
        return await hold()
    directory.refuse_own_turn(key)
    refusal = ConversationBusy(f"{key!r} is busy with another message")
    if not (key in directory.busy and directory.busy[key].calls):
        try:
            return await hold(at_once=True)
        except ConversationBusy as error:
            refusal = error
    if id is not None and await _has_come_before(directory, key, id):
        return await hold()
    if if_busy == "reject":
        raise refusal
    directory.interrupt(key)
    return await hold(stop_owner=True)


async def _has_come_before(directory: Directory, key: str, id: str) -> bool:
    if key in directory.busy and id in directory.busy[key].calls:
        return True
    agent, receipt = await read_message(directory, key, id, or_what_is_loaded=True)
    return agent is not None and (id == agent.origin.message_id or receipt is not None)
