"""Asking the person."""

from typing import Annotated, Any

from ..._base._callbacks import on_trio
from ..._base._context import ToolContext
from ..._base._results import ToolResult, pending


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
