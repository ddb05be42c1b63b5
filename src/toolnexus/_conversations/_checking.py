"""Runs `on_input` on a conversation's messages, before the journal or the mailbox gets them."""

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from .._journal._state import AgentState, Outcome
from .._journal._state_parts import Content
from .._runtime._inputs import input_checks
from .._values._inbox import InboxItem
from ._conversation import Shared

Said = TypeVar("Said", bound=Content | InboxItem)


def has_checks(shared: Shared, message: object) -> bool:
    """Whether any agent may check this message. Mail is the user's text only if it is from "user"."""
    if not (isinstance(message, str | list) or (isinstance(message, InboxItem) and message.from_ == "user")):
        return False
    first = shared.definition
    if first.handoffs and any(each.on_input for each in first.family().values()):
        return True
    return bool(shared.options.on_input or first.on_input)


def next_speaker(shared: Shared, agent: AgentState | None) -> str:
    """The agent that will read the next message."""
    first = shared.definition
    return agent.next_speaker_name if agent and agent.next_speaker_name in first.family() else first.name


async def check_message(
    shared: Shared, key: str, speaker: str, message: Said, given: Mapping[str, Any], checked_for: str | None = None
) -> Said | Outcome:
    """A message that has been `checked_for` another agent lacks only this one's own checks."""
    first, deps = shared.definition, given.get("deps", shared.options.deps)
    if checked_for is None:
        checks = input_checks(shared.options.on_input, first.as_agent(speaker), key, deps)
    else:
        checks = None if speaker in (checked_for, first.name) else input_checks((), first.family()[speaker], key, deps)
    if checks is None:
        return message
    if not isinstance(message, InboxItem):
        return await checks.run(message)
    text = await checks.run(message.text)
    return text if isinstance(text, Outcome) else attrs.evolve(message, text=text)
