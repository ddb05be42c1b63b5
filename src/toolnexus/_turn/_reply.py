"""One model call: make it, charge it, and put the reply in the transcript."""

import functools
import os
from collections.abc import Callable
from typing import Any

import trio

from .._journal._records import Replied
from .._journal._state import AgentState, Turn
from .._values._model import Message, Reply, Usage
from ._calls import take_output
from ._context import NO_SPAN, TurnContext, as_float, ms_since, no_price, report, span, usage_details
from ._model_call import MeteredCall
from ._request import ModelRequest


class _SilentCall(MeteredCall):
    """Its reply has yet to be checked. A provider may stream although nobody has asked, and that text goes nowhere."""

    def on_text(self, delta: str) -> None:
        pass


async def call_model(context: TurnContext, turn: Turn, request: ModelRequest) -> Reply:
    setup, offered = context.setup, request.offered
    if context.durable:
        await context.flush()
    call = (_SilentCall if context.on_output else MeteredCall)(
        context,
        request.messages,
        request.tools,
        request.model,
        context.listening and not context.on_output,
        context.needs_price,
        request.prompt_tokens,
    )
    try:
        if context.on_output:
            reply = await _ask_and_check(context, turn, call, offered)
        elif setup.on_metric:
            reply = await _ask_and_report(context, call, functools.partial(_keep, context, turn, call, offered))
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


async def _ask_and_check(context: TurnContext, turn: Turn, call: MeteredCall, offered: list[str] | None) -> Reply:
    """The reply is kept only as its checks leave it. If the turn is cut meanwhile, the reply is paid for and lost."""
    from .._journal._records._checks import Withheld
    from ._checks import check_reply

    def hold_back(reply: Reply) -> None:
        if context.needs_price and call.lacks_price(reply):
            context.note_no_price()

    reply = await (_ask_and_report(context, call, hold_back) if context.setup.on_metric else call.complete(hold_back))
    context.enforce()
    if isinstance(checked := await check_reply(context, reply), Reply):
        _keep(context, turn, call, offered, checked)
        return checked
    context.record(Withheld(checked.text, reply.usage is None))
    return Reply(context.agent.transcript.messages[-1], reply.model, reply.usage)


async def _ask_and_report(context: TurnContext, call: MeteredCall, keep: Callable[[Reply], None]) -> Reply:
    started, name = trio.current_time(), call.model or context.model.name
    start = context.setup.span and {"event": "llm", "model": name, "provider": context.model.provider}
    with span(context, start) if start else NO_SPAN:
        try:
            reply = await call.complete(keep)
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
    if (output := context.setup.definition.output) and not turn.answer.cut:
        take_output(context, turn, output)


def _give_unique_ids(agent: AgentState, calls: list[Message]) -> None:
    """Providers send empty and repeated ids, and then refuse them. Nine letters and digits suit all of them."""
    used = agent.transcript.call_ids
    if used is None:
        used = agent.transcript.call_ids = {
            call["id"] for old in agent.transcript.messages for call in old.get("tool_calls") or ()
        }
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
