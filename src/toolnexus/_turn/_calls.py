"""The tool calls of one reply.

Each goes through: is it offered? -> before_tool, once -> validate -> guardrails -> approval -> the tool -> after_tool.
A call may be entered many times, after an answer or a restart; its recorded state says where it goes on.
"""

import contextlib
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import Any

import trio

from .._definitions._definition import FINAL_RESULT, HANDOFF, Output
from .._journal._records import UNKNOWN, Admitted, Finished, InvalidOutput, Started
from .._journal._state import Call, Turn
from .._util._tasks import ki_protected, plain_nursery
from .._values._errors import InvalidArguments
from .._values._results import Pending, Request, ToolResult, fit
from ..tools import Tool
from ..tools._tool import invalid
from . import _approval, _hooks
from ._arguments import decode
from ._context import TurnContext, ms_since, report, span
from ._order import Order, is_built_in, order_of

# Started all in one pass of the scheduler, ten thousand calls would keep the host's other tasks, and a Ctrl-C,
# waiting for a second, and all hold their memory at once even if each is short.
CALLS_PER_PASS = 16

NOT_RUN = ToolResult("not run: the budget of tool calls is spent (maxToolCalls)", True)


async def run_calls(context: TurnContext, turn: Turn) -> bool:
    """Run the open calls as far as possible. Return false if any of them parks, or is another agent's."""
    new = [call for call in turn.ready if not call.admitted and call.result is None]
    if context.capped:
        await context.admit_calls(len(new))
        for call in new:
            if not call.admitted:
                context.record(Finished(call.index, NOT_RUN))
    elif new:
        context.record(Admitted(len(new)))

    if len(turn.calls) == 1 and turn.ready == turn.calls and turn.unfinished and not turn.late:  # the usual reply
        [call], turn.ready = turn.calls, ()
        call.ready = False
        await run_call(context, turn, call, _tool_for(context, turn, call))
    while turn.ready:
        calls, order = _take_ready(context, turn, ())
        if calls and turn.unfinished == 1:
            await _run_next(context, turn, iter(calls), order, None)
        elif calls:
            await _run_together(context, turn, calls, order)
        else:
            break
    if context.failure:
        raise context.failure
    return not turn.calls


def _take_ready(context: TurnContext, turn: Turn, running: Collection[Call]) -> tuple[list[Call], Order | None]:
    """The ready calls that can be entered now. Built-in ones keep an order, and so wait for those that are running."""
    tools = context.setup.definition.tools
    calls, turn.ready = [call for call in turn.ready if call.result is None], ()
    is_in_order = any(is_built_in(tools, call) for call in running)
    own = _own_calls(context, turn) if turn.late and context.agent.speaker else turn.calls
    later = [call for call in calls if call in running or (is_in_order and is_built_in(tools, call))]
    if own is not turn.calls:
        later += [call for call in calls if call not in own and call not in later]
    if later:
        calls, turn.ready = [call for call in calls if call not in later], later
    order = order_of(tools, own) if len(own) > 1 and not is_in_order else None
    if order and (calls or not running):
        calls = list({call.index: call for call in (*calls, *order.without_request())}.values())
    return calls, order


def _own_calls(context: TurnContext, turn: Turn) -> list[Call]:
    """Of the steps that a turn has taken up after a handoff, those of the agent whose definition it runs now."""
    return [call for call in turn.calls if (call.agent or context.agent.name) == context.setup.definition.name]


async def _run_together(context: TurnContext, turn: Turn, calls: list[Call], order: Order | None) -> None:
    """Run the calls, and any that an answer makes ready while they run."""
    running: set[Call] = set()
    name = f"{context.agent.id} call"
    context.busy(-1)
    try:
        async with plain_nursery() as nursery:
            while True:
                context.busy(len(calls))
                running.update(calls)
                # trio starts tasks in any order. Each takes the next call, so that calls start in theirs.
                line = iter(sorted(calls, key=attrgetter("index")))
                for started in range(len(calls)):
                    if started and not started % CALLS_PER_PASS:
                        await trio.lowlevel.checkpoint()
                    nursery.start_soon(_run_next, context, turn, line, order, running, name=name)
                calls = []
                while running and not calls:
                    if turn.ready:
                        calls, order = _take_ready(context, turn, running)
                    if not calls:
                        await context.next_change()
                if not calls:
                    return
    finally:
        context.busy(+1)


def take_output(context: TurnContext, turn: Turn, output: Output) -> None:
    """Handle a reply's `final_result` as soon as it arrives, so that no limit discards an answer that was paid for."""
    for call in turn.calls:
        if call.name != FINAL_RESULT or call.result is not None:
            continue
        final, result = None, ToolResult("ignored: a final result has been given already", True)
        if not turn.answer.delivered:
            try:
                final, result = output.accept(decode(call.arguments), call.arguments), ToolResult("received")
            except InvalidArguments as error:
                result = invalid(FINAL_RESULT, error)
                if context.setup.definition.max_invalid_outputs:
                    context.record(InvalidOutput())
        context.record(Finished(call.index, result, final))


@ki_protected
async def _run_next(
    context: TurnContext, turn: Turn, line: Iterator[Call], order: Order | None, running: set[Call] | None
) -> None:
    call = next(line)
    call.ready = False
    try:
        await run_call(context, turn, call, _tool_for(context, turn, call), order)
    finally:
        if order:
            order.leave(call)
        if running is not None:
            running.remove(call)
            context.busy(-1)
            if turn.ready or not running:
                context.notify()


def _tool_for(context: TurnContext, turn: Turn, call: Call) -> Tool | None:
    return context.setup.definition.tools.get(call.name) if turn.offered is None or call.name in turn.offered else None


async def run_call(context: TurnContext, turn: Turn, call: Call, tool: Tool | None, order: Order | None = None) -> None:
    """Take one call as far as it can go: to its result, or until it parks."""
    setup = context.setup
    started = trio.current_time() if setup.on_metric else 0
    spans = setup.span and contextlib.ExitStack()
    if spans:
        spans.enter_context(span(context, _subject(context, call, tool)))
    try:
        try:
            if order:
                await _wait_for_earlier(context, call, order)
            result = await _enter(context, turn, call, tool, order) if tool else _unknown(context, turn, call)
        except (Exception, trio.Cancelled):
            if setup.on_metric:
                await report(context, _metric(context, call, tool, UNKNOWN, started), ending=True)
            raise
        if result is not None:
            children = call.children
            if call.name == HANDOFF:
                from ._handoffs import accept

                result = accept(context, call, tool, result)
            result = _approval.with_edit_noted(call, result) if call.approval.edited else result
            context.record(Finished(call.index, fit(result, setup.max_tool_output_chars), None, call.collects))
            if children and not all(child.closed for child in children):
                await context.close_children(children)
        if context.durable:
            await context.flush()
        if setup.on_metric:
            await report(context, _metric(context, call, tool, result, started))
    finally:
        if spans:
            spans.close()


async def _wait_for_earlier(context: TurnContext, call: Call, order: Order) -> None:
    context.busy(-1)  # the earlier call may be waiting for a person, whose time is not the agent's
    try:
        await order.enter(call)
    finally:
        context.busy(+1)


async def _enter(context: TurnContext, turn: Turn, call: Call, tool: Tool, order: Order | None) -> ToolResult | None:
    """The call's result, or `None` if it parks."""
    if call.started and not (tool.idempotent or tool._delegates):
        return UNKNOWN
    hooks = context.setup.hooks
    rewritten = question = None
    try:
        args = decode(call.arguments) if call.args is None else call.args
    except InvalidArguments as error:
        return invalid(tool.name, error)
    if order and not tool.approval and not call.vetted and order.is_held(call):
        return None  # before `before_tool`, which is to run only once
    if hooks.before_tool and not call.vetted:
        rewritten, question = await _hooks.before_tool(hooks.before_tool, context, turn, call, args)
        if question and not isinstance(question, Pending):
            return question
        args = args if rewritten is None else rewritten

    while True:
        if call.request and not await _approval.seek_answer(context, call):
            return None
        if (call.approval.gate_answer or call.approval.own_answer) and (refusal := _approval.refusal(call)):
            return refusal
        if call.approval.edited and call.args is not None:
            args, rewritten = call.args, None
        try:
            prepared = _approval.prepare(call, tool, args)
        except InvalidArguments as error:
            if (asked_for := _approval.ask_again(context, call, tool, args)) is not None:
                args, rewritten = asked_for, None
                continue
            return invalid(tool.name, error)

        if not call.started:
            if context.setup.guardrails:
                ruling = await _approval.consult_guardrails(context, turn, call, tool._arguments.pinned(args, prepared))
                if ruling and not isinstance(ruling, Pending):
                    return ruling
                question = question or ruling
            if (question or tool.approval) and not call.approval.gate_answer:
                draft = question.request if isinstance(question, Pending) else Request(prompt=f"Run {tool.name}?")
                shown = tool._arguments.pinned(args, prepared)
                _approval.open_request(context, call, draft, shown, rewritten, itself=False)
                continue
            if order and order.is_held(call):
                return None
            await trio.lowlevel.checkpoint_if_cancelled()
            context.record(Started(call.index, rewritten))
            if context.durable and not tool._delegates:
                await context.flush()
        else:
            await trio.lowlevel.checkpoint_if_cancelled()

        result = await context.run_tool(call, tool, prepared)
        if isinstance(result, Pending):
            if not call.approval.own_answer:
                shown = tool._arguments.pinned(args, _approval.prepare(call, tool, args))  # the tool may edit its copy
                _approval.open_request(context, call, result.request, shown, None, itself=True)
                continue
            result = ToolResult(f"{tool.name} asked again after its answer; a call may ask only once", True)
        if result is not None and hooks.after_tool:
            return await _hooks.after_tool(hooks.after_tool, context, turn, call, args, result)
        return result


def _unknown(context: TurnContext, turn: Turn, call: Call) -> ToolResult | None:
    if (refusal := _approval.refusal(call)) or call.request:  # a deploy took the tool away under a request
        return refusal
    if call.started:
        return UNKNOWN
    names = [spec["function"]["name"] for spec in context.setup.definition.offer()[0]]
    names = [name for name in names if turn.offered is None or name in turn.offered]
    choice = f"use one of: {', '.join(names)}" if names else "you have no tools"
    return ToolResult(f"unknown tool {call.name!r:.80}: {choice}", True)


def _subject(context: TurnContext, call: Call, tool: Tool | None) -> dict[str, Any]:
    source = tool.source if tool else "unknown"
    return {"event": "tool", "tool": call.name, "source": source, "call_id": context.call_id(call)}


def _metric(
    context: TurnContext, call: Call, tool: Tool | None, result: ToolResult | None, started: float
) -> dict[str, Any]:
    return {
        **_subject(context, call, tool),
        "is_error": bool(result and result.is_error),
        "pending": result is None,
        "ms": ms_since(started),
    }
