"""Telling the person when a compactor takes something out of what the model sees."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from .._terminal import note

Hook = Callable[[dict[str, Any]], Awaitable[Any]]


def telling_of_cuts(before_llm: Hook, agent: str) -> Hook:
    """Wrap the hook, to print a line on stderr whenever it shortens the messages. `/compact` prints its own line."""

    @functools.wraps(before_llm)
    async def tell(event: dict[str, Any]) -> Any:
        old = list(event["messages"])
        changes = await before_llm(event)
        new = changes.get("messages") if isinstance(changes, dict) else None
        if isinstance(new, list) and not event.get("force") and len(str(new)) < len(str(old)):
            note(f"To make room, older messages or long results of {agent} were summarised or cut.")
        return changes

    return tell
