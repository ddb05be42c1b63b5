"""Guardrails, requests and their answers: what decides whether a call may run."""

import os
from time import time as wall_clock
from typing import Any

import attrs
import msgspec
import trio

from .._definitions._definition import Callback
from .._journal._records import Answered, Asked
from .._journal._state import Call, Turn
from .._util._callbacks import invoke, logger
from .._util._tasks import ki_protected, plain_nursery
from .._values._errors import ConfigError, InvalidArguments, describe
from .._values._results import Answer, Pending, Request, ToolResult, for_host
from ..tools import Tool
from ..tools._secrets import mask
from ._context import TurnContext
from ._hooks import tool_event

EXPIRED = "the request expired before it was answered"
NO_LONGER_FITS = "The tool has changed, and the call has not run."  # how the prompt of such a request starts


async def consult_guardrails(context: TurnContext, turn: Turn, call: Call, args: dict[str, Any]) -> ToolResult | None:
    """The first denial, else the first request, else `None`."""
    question = None
    for guardrail in context.setup.guardrails:
        try:
            ruling = await context.call_back(guardrail, tool_event(context, turn, call, args))
        except Exception as error:
            logger.exception("a guardrail of %s raised", context.agent.id)
            ruling = f"a guardrail failed ({mask(describe(error))})"
        if isinstance(ruling, Pending):
            question = question or ruling
        elif isinstance(ruling, str):
            if ruling != "allow":
                return ToolResult(f"denied: {ruling}", True)
        elif ruling is not None:
            return ToolResult(f"denied: a guardrail returned {type(ruling).__name__}, not None or 'allow'", True)
    return question


def open_request(
    context: TurnContext,
    call: Call,
    draft: Request,
    args: dict[str, Any],
    rewritten: dict[str, Any] | None,
    *,
    itself: bool,
) -> None:
    """`args` are those that will run. Whoever answers gets a copy."""
    path = context.agent.id.split("/")
    id, call_id = os.urandom(12).hex(), context.call_id(call)
    agent = context.setup.definition.name if context.agent.spawn.is_proxy else call.agent or context.agent.name
    request = attrs.evolve(draft, id=id, path=path, agent=agent, tool=call.name, args=args, call_id=call_id)
    context.record(Asked(call.index, request, itself, rewritten, in_full=True))


def is_expired(request: Request, at: float | None = None) -> bool:
    return request.expires_at is not None and (wall_clock() if at is None else at) > request.expires_at


def seconds_until(expires_at: float) -> float:
    """How long to sleep before looking again. Expiry is by the wall clock, which trio's does not follow."""
    return min(max(expires_at - wall_clock(), 0) + 0.001, 60)


def answered(request: Request, answer: Answer, given_at: float | None = None) -> Answered:
    """`given_at` is for an answer that has waited in the mailbox. It counts if it was stored in time."""
    if is_expired(request, given_at):
        answer = Answer(request.id, False, reason=EXPIRED)
    elif answer.args is not None:
        try:  # a private copy, and the same one as a journal would give
            answer = attrs.evolve(answer, args=msgspec.json.decode(msgspec.json.encode(answer.args)))
        except (TypeError, ValueError, RecursionError) as error:
            raise ConfigError(f"Answer.args must be JSON: {error}") from None
    return Answered(answer)


async def seek_answer(context: TurnContext, call: Call) -> bool:
    """Settle the call's request here and now, if anybody can. If not, the call parks."""
    request, wait_for = call.request, context.setup.wait_for
    assert request is not None
    if wait_for is None:
        if context.setup.can_park:
            context.leave_open(request)
            return False
        context.record(Answered(Answer(request.id, False, reason=f"nobody is here to answer {request.prompt!r}")))
        return True

    await trio.lowlevel.checkpoint_if_cancelled()  # nobody is asked on behalf of a turn that was stopped
    call.inline = True
    context.asking(+1)
    try:
        if context.durable:
            await context.flush()
        try:
            answer = await _ask(wait_for, request)
            if not isinstance(answer, Answer) or answer.id != request.id:
                raise TypeError("wait_for must return an Answer with the request's id")
            record = answered(request, answer)
        except Exception as error:
            logger.exception("wait_for of %s failed", context.agent.id)
            record = Answered(Answer(request.id, False, reason=mask(describe(error))))
    finally:
        call.inline = False
        context.asking(-1)
    if call.request is None:  # withdrawn, as the turn is being stopped
        return False
    context.record(record)
    return True


async def _ask(wait_for: Callback, request: Request) -> object:
    """A `wait_for` is cancelled when its request expires."""
    if request.expires_at is None:
        return await invoke(wait_for, for_host(request), blocking="person")

    @ki_protected
    async def cancel_at_expiry(expires_at: float) -> None:
        while not is_expired(request):  # noqa: ASYNC110
            await trio.sleep(seconds_until(expires_at))
        nursery.cancel_scope.cancel()

    answer: object = Answer(request.id, False)
    async with plain_nursery() as nursery:
        nursery.start_soon(cancel_at_expiry, request.expires_at)
        answer = await invoke(wait_for, for_host(request), blocking="person")
        nursery.cancel_scope.cancel()
    return answer


def prepare(call: Call, tool: Tool, args: dict[str, Any]) -> dict[str, Any]:
    """Check and convert the arguments: after a yes, to just what was approved. Raises `InvalidArguments`."""
    if call.approval.shown is None:
        return tool._arguments.prepare(args, "" if call.approval.edited else call.arguments)
    return tool._arguments.prepare_pinned(
        args, call.approval.shown if call.approval.shown_in_full else tool._arguments.pinned(args) | call.approval.shown
    )


def ask_again(context: TurnContext, call: Call, tool: Tool, args: dict[str, Any]) -> dict[str, Any] | None:
    """For an approved call that cannot run as approved: open its request again, and return the arguments in it.

    A deploy has changed the tool's parameters, or the approver's edit does not fit. `None` if asking cannot help.
    """
    is_bad_edit = call.approval.shown is None
    if call.approval.asked is None or (
        is_bad_edit and context.setup.wait_for
    ):  # which would only give the same edit again
        return None
    problem = ""
    for candidate in (call.approval.asked.args,) if is_bad_edit else (call.approval.asked.args, args):
        try:
            shown = tool._arguments.pinned(candidate)
            tool._arguments.prepare_pinned(candidate, shown)
        except InvalidArguments as error:
            problem = problem or str(error)
            continue
        open_request(context, call, call.approval.asked, shown, candidate, itself=call.approval.asks_itself)
        return candidate
    draft = call.approval.asked
    if not draft.prompt.startswith(NO_LONGER_FITS):
        prompt = f"{NO_LONGER_FITS} Approve it with arguments that fit, or decline it: {problem}"
        draft = attrs.evolve(draft, prompt=prompt)
    elif context.setup.wait_for:  # it has given the same yes again
        return None
    open_request(context, call, draft, draft.args, draft.args, itself=call.approval.asks_itself)
    return draft.args


def with_edit_noted(call: Call, result: ToolResult) -> ToolResult:
    note = f"[The approver changed the arguments to {msgspec.json.encode(call.args).decode()}]"
    return attrs.evolve(result, output=f"{note}\n{result.output}")


def refusal(call: Call) -> ToolResult | None:
    """The result for a call whose request was declined."""
    for answer in call.approval.gate_answer, call.approval.own_answer:
        if answer and not answer.ok:
            return ToolResult(f"declined: {answer.reason or 'the request was not approved'}", True)
    return None
