"""The four tools of an agent with `background=True`, as its model sees them. `_runtime/_background.py` runs them."""

from collections.abc import Awaitable
from typing import Any

from .._definitions._definition import AgentDef
from .._values._results import ToolResult
from .._values._tool_context import ToolContext
from ..tools import Tool
from ._tools import Strings, describe_team, team_arguments

BACKGROUND_TOOLS = "start_task", "wait_tasks", "message_task", "stop_task"

_START = (
    "Start another agent on a task in the background, and get its id at once. Keep working meanwhile, or start more. "
    "Each result comes to you exactly once: from wait_tasks, or else as mail. Your answer is not final while a task "
    "runs: you will be given its result, and asked again. Agents:"
)
_WAIT = (
    "Wait for tasks that you started. Gives the results that are ready, and the state of the others. "
    "Waiting costs nothing, so do not poll. A task that is still running after a timeout has not failed."
)
_MESSAGE = (
    "Send a message to a task that you started. A running one reads it at its next step. "
    "A finished one carries on with all that it knew, and gives a new result."
)
_STOP = "Stop a task that you started, with all that it has started itself. Gives its text so far."
_ID = {"type": "string", "description": "The id that start_task gave, such as reader.1."}
_WAIT_ARGUMENTS = {
    "ids": {"type": "array", "items": {"type": "string"}, "description": "Which tasks. Leave it out for all."},
    "until": {"type": "string", "enum": ["all", "any"], "description": "Wait for all (the default), or for the first."},
    "timeout_ms": {"type": "number", "minimum": 0, "description": "Leave it out to wait as long as it takes."},
}


class _BackgroundTool(Tool):
    _in_scripts = False

    def __init__(self, name: str, about: str, properties: dict[str, Any]) -> None:
        schema: dict[str, Any] = {"type": "object", "properties": properties, "required": list(properties)}
        if name == "wait_tasks":  # models send null for what they mean to leave out
            optional = {key: value | {"type": [value["type"], "null"]} for key, value in properties.items()}
            optional["until"]["enum"] = ["all", "any", None]
            schema = {"type": "object", "properties": optional, "additionalProperties": False}
        super().__init__(name, about, schema, "agent", self._start)
        if name != "wait_tasks":
            self._arguments = Strings(properties)
        self._delegates = name != "message_task"  # the others can be entered again with no harm

    def _start(self, prepared: dict[str, Any], ctx: ToolContext) -> Awaitable[ToolResult]:
        return ctx._delegator.background(self.name, prepared) if ctx._delegator else self._refuse()

    async def _refuse(self) -> ToolResult:
        return ToolResult(f"{self.name} runs only inside its agent's turn", True)


def background_tools(team: dict[str, AgentDef]) -> dict[str, Tool]:
    message = {"id": _ID, "text": {"type": "string", "description": "What to tell it."}}
    tools = [
        _BackgroundTool("start_task", _START + describe_team(team), team_arguments(team)),
        _BackgroundTool("wait_tasks", _WAIT, _WAIT_ARGUMENTS),
        _BackgroundTool("message_task", _MESSAGE, message),
        _BackgroundTool("stop_task", _STOP, {"id": _ID}),
    ]
    return {tool.name: tool for tool in tools}
