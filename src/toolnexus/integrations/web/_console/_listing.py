"""A caller's conversations, the most recently active first."""

from typing import Any

from ..._html._entries import split_content
from ..._html._words import gist
from .._access import Access

TITLE_CHARS = 80


async def conversations(access: Access, limit: int) -> list[dict[str, Any]]:
    running = {access.key(turn.conversation) for turn in access.turns()}
    rows: list[tuple[str, str, str, float | None]] = []
    if access.service.can_read:
        for run in await access.store.runs(prefix=access.prefix, limit=limit, newest_first=True, titles=True):
            status = "cut off" if run.status == "running" and not run.owned else run.status
            rows.append((run.run_id, gist(run.title, TITLE_CHARS), status, run.updated))
    else:
        waiting = {each.run_id for each in await access.chats.pending(prefix=access.prefix)}
        for key, summary in reversed(list(access.service.summaries.items())):
            if key.startswith(access.prefix) and (summary.status or key in running) and len(rows) < limit:
                ended = "interrupted" if summary.status == "pending" else summary.status or ""
                summary.title = summary.title or await _first_words(access, key)
                rows.append((key, summary.title, "pending" if key in waiting else ended, None))
    if access.service.has_mailbox and len(rows) < limit:  # a conversation that has only timers has had no turn
        known = {key for key, *_ in rows}
        for entry in await access.chats.scheduled(prefix=access.prefix, limit=limit - len(rows)):
            if entry.key not in known:
                known.add(entry.key)
                rows.append((entry.key, gist(entry.text, TITLE_CHARS), "scheduled", None))
    return [
        {
            "id": key.removeprefix(access.prefix),
            "title": title or key.removeprefix(access.prefix),
            "status": "running" if key in running else "waiting" if status == "pending" else status,
            "updated": updated,
        }
        for key, title, status, updated in rows
    ]


async def _first_words(access: Access, key: str) -> str:
    """From the dialogue, since a check may have changed what was typed."""
    if access.store is not None and access.turns(key.removeprefix(access.prefix)):  # reading would wait for the turn
        return ""
    dialogue = await access.chats.dialogue(key)
    return gist(split_content(dialogue[0]["content"])[0], TITLE_CHARS) if dialogue else ""
