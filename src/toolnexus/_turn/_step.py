"""One model call: make it, charge it, and put the reply in the transcript."""

import functools
import os
from typing import Any

import trio

from .._base._messages import Message, Reply, Usage
from .._base._records import Replied
from .._base._state import AgentState, Turn
from ._calls import take_output
from ._context import NO_SPAN, TurnContext, as_float, ms_since, no_price, report, span, usage_details
from ._model_call import MeteredCall
from ._request import ModelRequest


async def call_model(context: TurnContext, turn: Turn, request: ModelRequest) -> Reply:
    setup, offered = context.setup, request.offered
    if context.durable:
        await context.flush()
    call = MeteredCall(
        context,
        request.messages,
        request.tools,
        request.model,
        context.listening,
        context.needs_price,
        request.prompt_tokens,
    )
    try:
        if setup.on_metric:
            reply = await _ask_and_report(context, turn, call, offered)
        elif context.reserves:
            reply = await call.complete(functools.partial(_keep, context, turn, call, offered))
        else:
            _keep(context, turn, call, offered, reply := await context.model.complete(call))
    finally:
        if context.capped:
            context.enforce()
    if context.needs_price and call.lacks_price(reply):
        raise no_price(reply.model)
    if context.durable and (setup.hooks.after_llm or not _is_flushed_next(context, turn)):
        await context.flush()
    return reply


def _is_flushed_next(context: TurnContext, turn: Turn) -> bool:
    """Whether a flush follows anyway: an answer is saved with the end of its turn, and tool calls with their start."""
    setup, tools = context.setup, context.setup.definition.tools
    if setup.definition.is_answered(turn):
        return True
    if setup.hooks.before_tool or setup.guardrails or not turn.calls:
        return False
    return all(call.name in tools and not tools[call.name]._delegates for call in turn.calls)


async def _ask_and_report(context: TurnContext, turn: Turn, call: MeteredCall, offered: list[str] | None) -> Reply:
    started, name = trio.current_time(), call.model or context.model.name
    start = context.setup.span and {"event": "llm", "model": name, "provider": context.model.provider}
    with span(context, start) if start else NO_SPAN:
        try:
            reply = await call.complete(functools.partial(_keep, context, turn, call, offered))
        except (Exception, trio.Cancelled) as error:
            context.enforce()
            cancelled = isinstance(error, trio.Cancelled)
            await report(context, _metric(name, "cancelled" if cancelled else "error", started, call), ending=cancelled)
            raise
        context.enforce()
        if context.durable:
            await context.flush()
        await report(context, _metric(reply.model, "ok", started, call))
    return reply


def _keep(context: TurnContext, turn: Turn, call: MeteredCall, offered: list[str] | None, reply: Reply) -> None:
    if context.needs_price and call.lacks_price(reply):
        context.note_no_price()
    message = reply.message
    if context.deltas:
        context.deltas = []
    elif message.get("content") and context.listening:
        context.emit_text(message["content"])
    if calls := message.get("tool_calls"):
        _give_unique_ids(context.agent, calls)
    context.record(Replied(message, reply.stop, offered, reply.usage is None))
    if (output := context.setup.definition.output) and not turn.cut:
        take_output(context, turn, output)


def _give_unique_ids(agent: AgentState, calls: list[Message]) -> None:
    """Providers send empty and repeated ids, and then refuse them. Nine letters and digits suit all of them."""
    used = agent.call_ids
    if used is None:
        used = agent.call_ids = {call["id"] for old in agent.messages for call in old.get("tool_calls") or ()}
    for call in calls:
        while not call["id"] or call["id"] in used:
            call["id"] = os.urandom(5).hex()[:9]
        used.add(call["id"])


def _metric(model: str, status: str, started: float, call: MeteredCall) -> dict[str, Any]:
    billed = call.billed or Usage()
    return {
        "event": "llm",
        "model": model,
        "status": status,
        "ms": ms_since(started),
        "prompt_tokens": billed.prompt_tokens,
        "completion_tokens": billed.completion_tokens,
        "estimated_tokens": call.estimated,
        **usage_details(billed),
        "cost_usd": as_float(billed.cost),
    }
