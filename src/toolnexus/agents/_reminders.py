"""The three tools of an agent with `reminders=True`, as its model sees them. The mailbox keeps the reminders."""

import functools
from typing import Any

from .._util._callbacks import on_trio
from .._values._errors import ToolnexusError
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ..tools import Tool, define_tool


@on_trio
async def set_reminder(
    ctx: ToolContext,
    text: str,
    in_minutes: float | None = None,
    at: str | None = None,
    cron: str | None = None,
    timezone: str | None = None,
) -> ToolResult:
    """Have a note come back to you later, as mail that starts a new turn in this conversation.

    Give exactly one of in_minutes, at and cron. You can have 20 reminders, none sooner than in a minute, and none more
    often than every 15 minutes. list_reminders tells you the present time.

    Args:
        text: What you will need to know then.
        in_minutes: How long from now.
        at: A time with its offset, such as 2030-01-31T09:00:00+01:00.
        cron: For a reminder that repeats: the minute, hour, day, month and weekday, such as "0 8 * * 1-5".
        timezone: That of cron, such as Europe/Oslo. By default it is UTC.
    """
    result: ToolResult = await _reminders().set(ctx.call_id, text, in_minutes, at, cron, timezone)
    return result


@on_trio
async def list_reminders() -> ToolResult:
    """List your reminders in this conversation, with their ids and the present time."""
    result: ToolResult = await _reminders().list()
    return result


@on_trio
async def cancel_reminder(id: str) -> ToolResult:
    """Cancel one of your reminders.

    Args:
        id: As set_reminder or list_reminders gave it.
    """
    result: ToolResult = await _reminders().cancel(id)
    return result


def _reminders() -> Any:
    from .._conversations._mailbox._reminders import of_the_running_turn

    if (reminders := of_the_running_turn()) is None:
        raise ToolnexusError("reminders work only in a conversation, and this is a single run")
    return reminders


@functools.cache
def reminder_tools() -> dict[str, Tool]:
    return {fn.__name__: define_tool(fn, idempotent=True) for fn in (set_reminder, list_reminders, cancel_reminder)}
