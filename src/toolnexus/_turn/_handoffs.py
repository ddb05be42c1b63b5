"""The moment at which a handle goes on as another agent.

The tool only notes who is next. The reply's other calls and the background tasks finish first, with the agent that made
them. Then, before the next model call, the loop records the handoff and returns, and the runner starts the same turn
again with the other agent's definition.
"""

from .._definitions._definition import HANDOFF
from .._journal._records import Posted
from .._journal._records._handoffs import HandedOff, HandoffAsked
from .._journal._state import Call
from .._values._inbox import InboxItem
from .._values._results import ToolResult
from ..tools import Tool
from ..tools._handoff import HandoffTool
from ._arguments import decode
from ._context import TurnContext


def accept(context: TurnContext, call: Call, tool: Tool | None, result: ToolResult) -> ToolResult:
    """Act on a handoff that has run. The call's result must be recorded next, so that one write holds both."""
    if not (isinstance(tool, HandoffTool) and call.started) or result.is_error:
        return result
    speaker = context.agent.speaker
    if speaker and speaker.successor:  # no error, since a model that has read one avoids later handoffs
        return ToolResult(f"The conversation goes to {speaker.successor[0]} first, who can hand it on.")
    args = decode(call.arguments) if call.args is None else call.args
    context.record(HandoffAsked(args["agent"], args.get("reason") or ""))
    return result


def hand_over(context: TurnContext) -> None:
    """Record the handoff that waits. If a deploy has removed the agent, return to the first one, and tell its model."""
    agent, definition = context.agent, context.setup.definition
    context.enforce()  # the time used so far is not the next agent's
    if agent.speaker and agent.speaker.successor:
        context.record(HandedOff(agent.speaker.name, *agent.speaker.successor))
    if (name := agent.speaker_name) not in (definition.first or definition).family():
        reason = f"The agent {name} no longer exists, so the conversation has returned to {agent.name}."
        context.record(HandedOff(name, agent.name, reason))
        context.record(Posted(InboxItem(reason, channel=HANDOFF, trusted=True), steer=True))
