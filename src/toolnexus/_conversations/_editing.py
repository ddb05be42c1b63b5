"""The calls of `Conversations` that show a conversation to its user, or change it with no model call."""

from collections.abc import Iterable
from typing import Any

import msgspec

from .._definitions._result import OutputT
from .._journal._dialogue import Role
from .._journal._records._edits import Appended
from .._journal._state import digest_of
from .._journal._state_parts import Origin
from .._runtime._inputs import or_raise
from .._util._either_loop import callable_from_asyncio
from .._util._tasks import ki_protected, uninterrupted
from .._values._errors import ConfigError, refuse_unknown
from .._values._media import Prompt, to_content
from .._values._text import encodable
from ._calls import check_ahead
from ._checking import has_checks
from ._reading import read_log
from ._repeats import check_is_same, check_key, given_id, is_forgotten, stored_id
from ._rewinding import end_unfinished_turn, fork, rewind
from ._submitting import Submitting


@ki_protected
class Editing(Submitting[OutputT]):
    @callable_from_asyncio
    async def dialogue(self, key: str) -> list[dict[str, Any]]:
        """Return what the user may see, as dicts of `role`, `content`, `message_id`, `author` and `time`.

        That leaves out the system prompt, mail, tool calls, their results, and answers that were sent back. A reply has
        the id of the message that it answers, and its agent's name as `author`. Steered text has no id. Does not wait
        for a running turn.
        """
        _, log = await read_log(self._directory, key)
        return [
            {
                "role": line.role,
                "content": msgspec.to_builtins(line.content),
                "message_id": line.message_id and given_id(line.message_id),
                "author": line.author,
                "time": line.time,
            }
            for line in log.lines
        ]

    @callable_from_asyncio
    async def append(
        self, key: str, text: Prompt, *, role: Role, author: str | None = None, message_id: str | None = None
    ) -> None:
        """Add what a person has said, as the "user" or the "assistant", and return once it is stored.

        No model answers it. It waits for a running turn, and defers open requests. The same `message_id` again adds
        nothing. Raises `ConversationBusy` if a crash has cut an approved call, which `resume` must finish first, and
        `ConfigError` if `on_input` refuses a user's text.
        """
        refuse_unknown("role", [role], ("user", "assistant"))
        content, id = to_content(text), None if message_id is None else stored_id(message_id)
        if not content or (isinstance(content, str) and content.isspace()):
            raise ConfigError("append needs some text")
        if role == "assistant" and not isinstance(content, str):
            raise ConfigError("a message of the assistant must be plain text: providers take no media in one")
        author = None if author is None else encodable(check_key("author", author))
        if role == "user" and has_checks(self._directory.shared, content):
            _, checked = await check_ahead(self._directory, key, content)
            content = or_raise(checked)
        digest = "" if id is None else digest_of([role, content])
        async with self._directory.holding(key, id) as conversation:
            cell = conversation.agent_or_new()
            stored = conversation.storage.receipt if conversation.storage else None
            if receipt := id is not None and (cell.agent.run.receipts or {}).get(id, stored):
                check_is_same(Origin(id, digest), receipt.digest)
                if not is_forgotten(receipt):
                    return
            if self._keeps_mail and conversation.was_cut_in_other_than(None):
                await self._mailbox.carry_on(conversation)
            if not cell.agent.plan:  # a workflow has no transcript to keep valid
                await uninterrupted(end_unfinished_turn, cell)
            cell.record(Appended(role, content, author, id, digest))

    @callable_from_asyncio
    async def rewind(self, key: str, *, before: str) -> None:
        """Take the conversation back to just before the message with this id. It waits for a running turn.

        That message and the later ones leave the history, their requests are withdrawn, and their ids can be sent
        again. What their tools did is not undone, and what they spent still counts.

        Raises `ConfigError` for an unknown id, and `ConversationBusy` if an approved call has yet to run.
        """
        id = stored_id(check_key("before", before))
        async with self._directory.holding(key) as conversation:
            await rewind(conversation, id, self._forget_mail)

    async def _forget_mail(self, key: str, ids: Iterable[str]) -> None:
        if self._may_have_mail:
            await self._mailbox.forget_messages(key, [given_id(id) for id in ids])

    @callable_from_asyncio
    async def fork(self, key: str, new_key: str, *, before: str | None = None) -> None:
        """Copy the conversation to a new key: all of it, or what came `before` the message with that id.

        The copy has no open request and no waiting mail. It starts with the original's spend and caps. Raises
        `ConfigError` for an unknown key or id, and if `new_key` is in use.
        """
        await fork(self._directory, key, new_key, None if before is None else stored_id(check_key("before", before)))
