"""One model call: admit it, make it, charge it, and put the reply in the transcript."""

import os
from collections.abc import Awaitable
from typing import Any

import trio

from .._base._messages import Message, Reply, ToolSpec, Usage
from .._base._records import Replied, Spent, Steered
from .._base._state import AgentState, Turn
from . import _hooks
from ._calls import take_output
from ._seat import Seat, ms_since, report

CHARS_PER_TOKEN = 4


async def take_step(seat: Seat, turn: Turn) -> None:
    agent, setup = seat.agent, seat.setup
    await seat.admit_step()
    if agent.inbox and any(steers for _, steers in agent.inbox):
        seat.record(Steered())
    tools, tool_chars = setup.definition.offer()
    offered = model = None
    if hook := setup.hooks.before_llm:
        chosen, model = await _hooks.before_llm(hook, seat, turn, tools)
        if chosen is not None:
            tools, offered = chosen, [spec["function"]["name"] for spec in chosen]
    if seat.durable:
        await seat.flush()

    call = _ModelCall(seat, tools, model, (agent.chars + tool_chars) // CHARS_PER_TOKEN + 1)
    started = trio.current_time() if setup.on_metric else 0
    try:
        reply = await seat.model.complete(call)
    except (Exception, trio.Cancelled) as error:
        seat.enforce()
        if setup.on_metric:
            cancelled = isinstance(error, trio.Cancelled)
            metric = _metric(model or seat.model.name, "cancelled" if cancelled else "error", started, call.billed)
            await report(seat, metric, ending=cancelled)
        raise
    _keep(seat, reply, offered)
    if setup.definition.output and not turn.cut:
        take_output(seat, turn, setup.definition.output)
    seat.enforce()

    if seat.durable:
        await seat.flush()
    if setup.on_metric:
        await report(seat, _metric(reply.model, "ok", started, call.billed))
    if hook := setup.hooks.after_llm:
        await _hooks.after_llm(hook, seat, turn, reply)


def _keep(seat: Seat, reply: Reply, offered: list[str] | None) -> None:
    message = reply.message
    if seat.deltas:
        seat.deltas = []
    elif message.get("content") and seat.listening:
        seat.emit_text(message["content"])
    if calls := message.get("tool_calls"):
        _give_unique_ids(seat.agent, calls)
    seat.record(Replied(message, reply.stop, offered))


def _give_unique_ids(agent: AgentState, calls: list[Message]) -> None:
    """Providers send empty and repeated ids, and then refuse them. Nine letters and digits suit all of them."""
    used = agent.call_ids
    if used is None:
        used = agent.call_ids = {call["id"] for old in agent.messages for call in old.get("tool_calls") or ()}
    for call in calls:
        while not call["id"] or call["id"] in used:
            call["id"] = os.urandom(5).hex()[:9]
        used.add(call["id"])


def _metric(model: str, status: str, started: float, billed: Usage | None) -> dict[str, Any]:
    billed = billed or Usage()
    return {
        "event": "llm",
        "model": model,
        "status": status,
        "ms": ms_since(started),
        "prompt_tokens": billed.prompt_tokens,
        "completion_tokens": billed.completion_tokens,
    }


class _ModelCall:
    """See `ModelCall`."""

    __slots__ = ("billed", "messages", "model", "prompt_tokens", "seat", "stream", "tools")

    def __init__(self, seat: Seat, tools: list[ToolSpec], model: str | None, prompt_tokens: int) -> None:
        self.seat = seat
        self.messages = seat.agent.messages
        self.tools = tools
        self.model = model
        self.stream = seat.listening
        self.prompt_tokens = prompt_tokens  # an estimate
        self.billed: Usage | None = None  # over all attempts

    def acquire(self, max_output_tokens: int | None) -> Awaitable[None]:
        return self.seat.acquire(self.prompt_tokens, max_output_tokens)

    def release(self, usage: Usage | None = None, received: int | None = None) -> None:
        cost = None
        if usage:
            cost, earlier = usage.total_tokens, self.billed
            self.seat.record(Spent(usage))
            self.billed = usage if earlier is None else earlier + usage
        elif received is not None:
            cost = self.prompt_tokens + received // CHARS_PER_TOKEN
            self.seat.record(Spent(estimated=cost))
        self.seat.release(cost)

    def on_text(self, delta: str) -> None:
        if delta:
            self.seat.deltas.append(delta)
            self.seat.emit_text(delta)

    def on_retry(self, error: Exception, delay: float) -> None:
        self.seat.deltas = []
        self.seat.emit_retry(error, delay)
        self.seat.enforce()
