"""Changes to an agent's state that several records make."""

from collections.abc import Sequence
from typing import Any

import attrs
import msgspec

from .._values._budget import Budget, fields_set, tighter
from .._values._inbox import InboxItem, render, result_item
from .._values._json import to_storable
from .._values._model import Message
from .._values._results import Answer, ToolResult, fit
from ._state import AgentState, Call, Outcome, PlannedCall, Turn, digest_of
from ._state_parts import Content, Letter


def turn_of(agent: AgentState) -> Turn:
    if agent.turn is None:
        raise LookupError(f"{agent.id} has no turn under way")
    return agent.turn


def set_budget(agent: AgentState, given: Budget, defined: Budget) -> None:
    agent.budgets.given, agent.budgets.defined = given, defined
    agent.budget = tighter(tighter(given, defined), agent.budgets.message)
    if (speaker := agent.speaker) and speaker.budget and speaker.start:
        spent = fields_set(speaker.start)
        caps = {name: cap + spent.get(name, 0) for name, cap in fields_set(speaker.budget).items()}
        agent.budget = tighter(agent.budget, Budget(**caps))


def spent_so_far(agent: AgentState) -> Budget:
    """What counts against each of the caps that last longer than a turn."""
    return Budget(
        max_tokens=agent.spend.total_tokens + agent.spend.estimated_tokens,
        max_cost_usd=agent.spend.priced_usd + agent.spend.estimated_usd,
        max_tool_calls=agent.spend.tool_calls,
        max_wall_ms=agent.spend.wall_ms,
        max_children=agent.started,
    )


def with_soul(messages: list[Message], old: str | None, new: str) -> list[Message]:
    """Put a new system prompt in the transcript, keeping what `before_llm` has added to the system message."""
    system = messages[0] if messages and messages[0]["role"] == "system" else None
    if old and system and isinstance(system["content"], str) and old in system["content"]:
        new, messages = system["content"].replace(old, new, 1), messages[1:]
    elif old:  # a hook has replaced the system prompt, and its version wins
        return messages
    return [{"role": "system", "content": new}, *messages] if new else messages


def count_working(agent: AgentState, change: int) -> None:
    if agent.kind in ("spawned", "called"):
        agent.run.working += change


def keep_prompt(agent: AgentState, turn: Turn) -> None:
    """From here on, an interrupt does not take the turn's prompt back."""
    turn.undo.before, turn.undo.mark, turn.undo.letters = agent.transcript.messages, len(agent.transcript.messages), ()
    turn.undo.history_mark, turn.undo.keeps_prompt = len(agent.transcript.history or ()), True


def answer_digest(answer: Answer) -> str:
    """The same for an answer as it was given and as a journal gives it back, and for no other."""
    return digest_of(to_storable([answer.id, answer.ok, answer.data, answer.reason, answer.args]))


def vetted(agent: AgentState, index: int, args: dict[str, Any] | None) -> Call:
    call = turn_of(agent).calls[index]
    call.vetted = True
    if args is not None:
        call.args = args
    return call


def finish(agent: AgentState, turn: Turn, call: Call, result: ToolResult) -> None:
    """Set a call's result. When the reply's last call finishes, all results enter the transcript in call order."""
    if call.request:
        agent.run.set_request(agent, call, None)
    if isinstance(call, PlannedCall) and agent.plan:
        call.result, call.place = result, len(agent.plan.results)
        return agent.plan.results.append(call)
    call.result, call.children = result, ()
    turn.unfinished -= 1
    if not turn.unfinished:
        say_results(agent, turn, turn.calls)
        turn.calls = turn.ready = ()


def say_results(agent: AgentState, turn: Turn, calls: Sequence[Call], otherwise: ToolResult | None = None) -> None:
    if turn.late:
        return _say_late_results(agent, turn, [(call, call.result) for call in calls if call.result])
    for call in calls:
        result = call.result or otherwise
        assert result is not None
        content = joined(result.output, result.media) if result.media else result.output
        message: Message = {"role": "tool", "tool_call_id": call.id, "content": content}
        if result.is_error:
            message["is_error"] = True
        agent.transcript.say(message)


def _say_late_results(agent: AgentState, turn: Turn, results: Sequence[tuple[Call, ToolResult]]) -> None:
    """Give the model the results of deferred calls, as inbox items.

    The transcript already has a "still waits" result for each call, and no provider accepts a second result.
    """
    turn.late = False
    if items := [late_result(call, result) for call, result in results]:
        media = [part for _, result in results for part in result.media or ()]
        turn.undo.late_results = {"role": "user", "content": joined(render(items), media) if media else render(items)}
        agent.transcript.say(turn.undo.late_results)


def late_result(call: Call, result: ToolResult) -> InboxItem:
    ending = "waits no longer, and has failed" if result.is_error else "waits no longer, and has run"
    return result_item(call.name, "result", f"The call {call.id} {ending}: {result.output}")


def joined(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}" if first else second
    return [*_parts(first), *_parts(second)]


def _parts(content: Content) -> list[dict[str, Any]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def say_unread(agent: AgentState, turn: Turn) -> None:
    """Give the model the results of its background tasks, as untrusted inbox items."""
    unread, turn.unread = turn.unread or {}, None
    items = (result_item(id, "task", outcome.for_caller()) for id, outcome in unread.values())
    agent.transcript.say({"role": "user", "content": render(items)})


def settle_wakes(agent: AgentState, outcome: Outcome, count: int = 1, left_out: bool = False) -> None:
    """Record the outcome of some of the agent's wakes. If its step is detached, the parent gets an unread result."""
    agent.outcome = outcome
    agent.latest.wakes_ended += count
    if agent.call and agent.call.held_by == "turn" and agent.parent:
        turn = turn_of(agent.parent)
        turn.active_side_steps -= count
        turn.results += 1
        turn.unread = turn.unread or {}
        text = fit(ToolResult(outcome.text), agent.call.max_result_chars or len(outcome.text)).output
        turn.unread[turn.results] = agent.call.id, msgspec.structs.replace(outcome, text=text)
    if agent.latest.origins and count:
        keep_receipts(agent, left_out)


def keep_receipts(agent: AgentState, left_out: bool = False) -> None:
    for origin in agent.latest.origins:
        if origin.message_id is not None:
            agent.run.receipts = agent.run.receipts or {}
            agent.run.receipts[origin.message_id] = agent.receipt(origin.digest, left_out)


def filed(inbox: Sequence[Letter], letter: Letter) -> list[Letter]:
    """The inbox with one more item. Equal items on the channel "timer" become one, with a count."""
    item, steer = letter
    if item.channel == "timer":
        for at, (old, steers) in enumerate(inbox):
            if old == item:
                merged = attrs.evolve(old, count=old.count + item.count), steer or steers
                return [*inbox[:at], merged, *inbox[at + 1 :]]
    return [*inbox, letter]
