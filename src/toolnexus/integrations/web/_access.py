"""`Access`: the service as one caller has it.

A2A and the console `submit`, so that what they accept is done whatever becomes of the client or of this process.
AG-UI and MCP `send`, because their clients cancel by hanging up, and bring tools and context that are not stored.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.requests import Request as HttpRequest

from ... import Answer, ConfigError, Request, Tool
from ...agents import ConversationBusy, Stream
from ...stores import RunInfo, Scheduled
from ._callers import Caller
from ._service import Service, Watcher, listed, prefix_of
from ._turn import Turn

MAX_ID_CHARS = 200
ANSWER_SECONDS = 1.0  # for which an answer's request waits to hear that it does not fit


class Access:
    """Routes name a conversation by the caller's own id for it, and never by key."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self.service, self.caller, self.prefix = service, caller, prefix_of(caller)
        self.agent, self.chats, self.store = service.agent, service.chats, service.store
        service.note_caller(caller)

    @staticmethod
    def of(request: HttpRequest) -> "Access":
        """Raises `KeyError` on a public path, which has no caller."""
        access: Access = request.scope["toolnexus.access"]
        return access

    def key(self, conversation: str) -> str:
        """The key for `chats`, and the run's id in the store. Raises `ConfigError`."""
        if not (isinstance(conversation, str) and 0 < len(conversation) <= MAX_ID_CHARS and conversation.isprintable()):
            raise ConfigError(f"the id of a conversation must be 1 to {MAX_ID_CHARS} printable characters")
        return self.prefix + conversation

    def submit(
        self, conversation: str, prompt: Any, message_id: str, *, replaces: str | None = None, label: str | None = None
    ) -> Turn:
        """Hand a message to the mailbox. `accepted` on the turn waits until it is stored."""
        if not self.service.has_mailbox:
            return self.send(conversation, prompt, message_id=message_id, replaces=replaces)
        turn = Turn(conversation, prompt=prompt, message_id=message_id, mail_id=message_id)
        turn.replaces = replaces
        return self._submit(turn, prompt, replaces=replaces, label=label if self.service.can_read else None)

    async def submit_answers(self, conversation: str, *answers: Answer, message_id: str | None = None) -> Turn:
        """Store the answers, and return the last one's turn. `message_id` only labels the turns.

        Raises `HTTPException` for an answer that is refused.
        """
        others = self.turns(conversation)
        if not self.service.has_mailbox or any(not turn.mail_id for turn in others):  # mail cannot join such a turn
            turn = self.resume(conversation, *answers, message_id=message_id)
            await turn.accepted()
            return turn
        turns = []
        for answer in answers:  # each gets a new id, since one that does not fit leaves its request open for another
            turn = Turn(conversation, message_id=message_id, answers=[answer], mail_id=os.urandom(8).hex())
            turns.append(self._submit(turn, answer))
            await turn.accepted()
        if not others:
            await turns[0].begun(ANSWER_SECONDS)
        return turns[-1]

    def send(
        self,
        conversation: str,
        prompt: Any,
        *,
        message_id: str | None = None,
        tools: Sequence[Tool] = (),
        context: str = "",
        **policies: Any,
    ) -> Turn:
        """Run a message's turn in a task of the app. `policies` are other `MessageOptions`."""
        turn, options = Turn(conversation, prompt=prompt, message_id=message_id), self._for_turn(tools) | policies
        turn.context, turn.replaces = context, policies.get("replaces")
        opening = self.chats.stream(self.key(conversation), prompt, message_id=message_id, **options)
        return self.service.start(self.caller, turn, opening)

    def resume(
        self,
        conversation: str,
        *answers: Answer,
        message_id: str | None = None,
        tools: Sequence[Tool] = (),
        context: str = "",
    ) -> Turn:
        """Run the turn that these answers resume, in a task of the app. `message_id` only labels the turn."""
        turn = Turn(conversation, message_id=message_id, answers=answers)
        turn.context = context
        opening = self.chats.stream_resume(self.key(conversation), *answers, **self._for_turn(tools))
        return self.service.start(self.caller, turn, opening)

    async def cancel(self, turn: Turn) -> None:
        """End this turn and no other, and wait for that."""
        if turn.mail_id is None:
            turn.cancel()
        else:
            await turn.accepted()
            await self.chats.cancel(self.key(turn.conversation), turn.mail_id)
        await turn.wait()

    async def requests(self, conversation: str) -> list[Request]:
        return [each.request for each in await self.chats.pending(key=self.key(conversation))]

    async def scheduled(self, conversation: str) -> list[Scheduled]:
        """The conversation's messages, answers and timers that have not started, soonest first."""
        return await self.chats.scheduled(key=self.key(conversation)) if self.service.has_mailbox else []

    async def has_message(self, conversation: str, message_id: str) -> bool:
        try:
            return await self.chats.result(self.key(conversation), message_id) is not None
        except ConversationBusy:
            return True

    async def run_info(self, conversation: str) -> RunInfo | None:
        """`None` before the conversation's first turn, and if no store can be read."""
        key = self.key(conversation)
        runs: list[RunInfo] = await self.store.runs(prefix=key) if self.service.can_read else []
        return next((run for run in runs if run.run_id == key), None)

    async def has_cut_turn(self, conversation: str) -> bool:
        """Whether the store has a turn of the conversation that is unfinished, and that no process is running."""
        run = await self.run_info(conversation)
        return run is not None and run.status == "running" and not run.owned

    async def stored_answers(self, conversation: str) -> list[Answer]:
        """Every answer that the conversation has had, on any replica. Empty if no store can be read."""
        if await self.run_info(conversation) is None:
            return []
        run = await self.store.read(self.key(conversation))
        return [answer for handle in run.handles for call in handle.calls.values() for answer in call.answers]

    async def delete(self, conversation: str) -> None:
        await self.chats.delete(self.key(conversation))
        self.service.summaries.pop(self.key(conversation), None)

    def turns(self, conversation: str | None = None) -> list[Turn]:
        """The caller's turns in this process that run or wait to, oldest first."""
        return [turn for turn in self.service.turns.get(self.prefix, ()) if conversation in (None, turn.conversation)]

    def watch(self, watcher: Watcher) -> contextlib.AbstractContextManager[None]:
        """In this block, `watcher` is called with each turn that the caller starts, by any protocol."""
        return listed(self.service.watchers, self.prefix, watcher)

    def _for_turn(self, tools: Sequence[Tool]) -> dict[str, Any]:
        """What the caller does not bring is left to `setup`."""
        brought = {"allowances": self.caller.allowances, "tools": tools}
        return {"deps": self.caller.deps} | {name: value for name, value in brought.items() if value}

    def _submit(self, turn: Turn, message: Any, **options: Any) -> Turn:
        key, caller = self.key(turn.conversation), self.caller

        @contextlib.asynccontextmanager
        async def submitted() -> AsyncIterator[Stream[Any]]:
            needs_deps = caller.deps is not None
            id = await self.chats.submit(
                key, message, message_id=turn.mail_id, allowances=caller.allowances, needs_deps=needs_deps, **options
            )
            turn.note_stored()
            async with self.chats.attach(key, id) as events:
                yield events

        return self.service.start(caller, turn, submitted())
