"""The reminders of the shell's own conversation, and the timers of its workflows.

The shell runs no other mail, though its store may be a service's.
"""

import contextlib
import time

import trio

from ...stores import Scheduled, StoreError
from .._stored import when
from .._terminal import note
from ._conversation import Conversation

LOOK_EVERY, TRY_AGAIN_AFTER = 0.5, 60  # seconds


class Reminders:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._tried: Scheduled | None = None
        self._tried_at = 0.0
        definitions = conversation.team.first.registry().values()
        self.are_possible = any("set_reminder" in each.tools or each.body for each in definitions)

    async def until_due(self) -> Scheduled:
        """One that is still there after a try needs what the shell lacks, such as deps, and so is seldom tried."""
        while True:
            with contextlib.suppress(StoreError):  # the next prompt reports it
                entry, now = await self._soonest(), time.time()
                if entry and entry.due <= now and (entry != self._tried or now > self._tried_at + TRY_AGAIN_AFTER):
                    self._tried, self._tried_at = entry, now
                    return entry
            await trio.sleep(LOOK_EVERY)

    async def say_what_is_left(self) -> None:
        if self.are_possible and (entry := await self._soonest()):
            fate = "waits until you reopen this conversation" if self._conversation.is_saved else "is not saved"
            note(f"The {'reminder' if entry.message_id else 'timer'} for {when(entry.due)} {fate}.", "yellow")

    async def _soonest(self) -> Scheduled | None:
        """A timer is an entry with no id."""
        chats, key = self._conversation.chats, self._conversation.key
        entries, agent = await chats.scheduled(key=key, limit=1), await chats.inspect(key)
        timers = [Scheduled(key, "", agent.due, None)] if agent and agent.due else []
        return min([*entries, *timers], key=lambda entry: entry.due, default=None)
