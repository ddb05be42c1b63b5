"""The tool `handoff`, as a model sees it. It only confirms: `_turn/_handoffs.py` acts on a call that has run."""

from collections.abc import Mapping
from typing import Any

from .._util._callbacks import on_trio
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ._tool import Tool

_ABOUT = "Hand this conversation over to another agent, who sees all of it and answers from then on. Agents:"


class HandoffTool(Tool):
    _takes_context = _in_scripts = False

    def __init__(self, does: Mapping[str, str]) -> None:
        """`does` says what each agent is for, by its name."""
        properties = {
            "agent": {"type": "string", "enum": sorted(does)},
            "reason": {"type": "string", "description": "Why, in one sentence."},
        }
        about = _ABOUT + "".join(f"\n- {name}: {does[name]}" for name in sorted(does))
        schema = {"type": "object", "properties": properties, "required": ["agent"]}
        super().__init__("handoff", about, schema, "agent", _confirm, idempotent=True)


@on_trio
async def _confirm(args: dict[str, Any], ctx: ToolContext) -> ToolResult:
    return ToolResult(f"The conversation is handed over to {args['agent']}, who answers from here on.")
