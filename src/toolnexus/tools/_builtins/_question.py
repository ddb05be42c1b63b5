"""Asking the person."""

from typing import Annotated, Any

from ..._util._callbacks import on_trio
from ..._values._results import ToolResult, pending
from ..._values._tool_context import ToolContext


@on_trio
async def question(
    ctx: ToolContext, question: str, options: Annotated[list[str] | None, "Answers to choose from."] = None
) -> Any:
    """Ask the person a question, and wait for the answer."""
    if ctx.answer is None:
        return pending(kind="question", prompt=question, data={"options": options} if options else None)
    if not ctx.answer.ok:
        return ToolResult(f"not answered: {ctx.answer.reason or 'declined'}", True)
    return "The person agreed, and said no more." if ctx.answer.data is None else ctx.answer.data
