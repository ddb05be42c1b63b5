"""The turn loop. All its state is in the `Turn`, so it can continue from wherever a park or a crash stopped it."""

import trio

from .._definitions._definition import FINAL_RESULT, Attempt, Verdict
from .._journal._records import AskedAgain, InvalidOutput, Redefined, Rejected
from .._journal._state import Outcome, Turn
from .._journal._state_parts import Speaker
from .._values._errors import ConfigError
from .._values._text import encodable
from ._arguments import summary
from ._calls import run_calls
from ._context import TurnContext
from ._recovery import compact, get_reply
from ._refused import leave_out_unanswered

# A model and tools that never block must not starve other tasks, but a checkpoint at every step would cost every
# run a pass of the scheduler that it seldom needs.
REPLIES_PER_CHECKPOINT = 4

ASK_AGAIN = "Your reply was empty. Give your answer now."
NOT_TEXT = f"Error: plain text is not accepted. Give your answer by calling {FINAL_RESULT}."
NOT_ACCEPTED = "Your answer was not accepted:"
FEEDBACK = (ASK_AGAIN, NOT_TEXT, NOT_ACCEPTED)  # how each message starts that the loop says in the user's role


async def run_turn(context: TurnContext, turn: Turn) -> Outcome | None:
    """Run until the turn has an outcome, or with `None` until it needs another agent's definition.

    Exceptions from a hook, the model or the store propagate.
    """
    agent, definition = context.agent, context.setup.definition
    if not (agent.speaker and _must_change(context, agent.speaker)) and not (definition.soul_for and turn.body):
        soul = await _soul_for_caller(context) if definition.soul_for else definition.soul or ""
        if agent.transcript.soul not in (soul, None):  # after a handoff, for other deps, or under new code
            context.record(Redefined(soul))
    if turn.body == "compact":
        await compact(context, turn)
        return Outcome("done")
    while True:
        if turn.answer.cut:
            return Outcome("incomplete", turn.answer.text, turn.answer.cut)
        if turn.calls and not await run_calls(context, turn):
            if agent.speaker and turn.ready:
                return None
            if turn.side_steps and await context.wait_for_tasks():
                continue
            return Outcome("pending", turn.answer.text)
        if turn.answer.invalid_outputs and (outcome := _out_of_tries(context, turn)):
            return outcome
        if turn.answer.final and (turn.active_side_steps or turn.unread):  # that answer was given too soon
            if not (await context.wait_for_tasks() or turn.unread):
                return Outcome("pending", turn.answer.text)
        elif turn.answer.final and not (context.agent.inbox and _has_mail_to_read(context)):
            if not turn.answer.text or turn.answer.text.isspace():
                outcome = _ask_again(context, turn)
            elif context.setup.definition.is_answered(turn):
                return Outcome("done", turn.answer.text)
            else:
                outcome = await _judge(context, turn) or _out_of_tries(context, turn)
            if outcome and not (outcome.status == "done" and _has_mail_to_read(context)):  # it came during the gate
                return outcome
        if turn.replies and not turn.replies % REPLIES_PER_CHECKPOINT:
            await trio.lowlevel.checkpoint()
        if not (agent.speaker and _must_change(context, agent.speaker)):
            await get_reply(context, turn)
        elif turn.active_side_steps and not await context.wait_for_tasks():
            return Outcome("pending", turn.answer.text)
        else:
            from ._handoffs import hand_over

            hand_over(context)
            return None


def _must_change(context: TurnContext, speaker: Speaker) -> bool:
    """Whether the next model call is for another agent than the one whose definition the turn runs now."""
    definition = context.setup.definition
    is_removed = speaker.name not in (definition.first or definition).family()
    return bool(speaker.successor) or speaker.name != definition.name or is_removed


async def _soul_for_caller(context: TurnContext) -> str:
    definition = context.setup.definition
    assert definition.soul_for is not None
    soul = await context.call_back(definition.soul_for, context.deps)
    if not isinstance(soul, str):
        raise ConfigError(f"the soul function of {definition.name!r} must return a string, not {type(soul).__name__}")
    return encodable(soul)


def _has_mail_to_read(context: TurnContext) -> bool:
    """Whether to read the inbox before answering. An agent that belongs to a call has no later wake to do so."""
    return bool(context.agent.inbox) and context.reads_mail_before_answering


def _ask_again(context: TurnContext, turn: Turn) -> Outcome | None:
    """Send an empty reply back and return `None`, or give up on the second in a row."""
    if turn.replies == turn.answer.asked_again_at:
        return Outcome("incomplete", "", "emptyReply")
    leave_out_unanswered(context, ASK_AGAIN)
    context.record(AskedAgain(ASK_AGAIN))
    return None


def _out_of_tries(context: TurnContext, turn: Turn) -> Outcome | None:
    """The turn's end, with what was wrong with its last answer, once it has had `max_invalid_outputs`."""
    most = context.setup.definition.max_invalid_outputs
    if not most or turn.answer.invalid_outputs < most or turn.answer.final:
        return None
    texts = (
        message["content"]
        for message in reversed(context.agent.transcript.messages)
        if isinstance(message["content"], str)
    )
    problems = (text for text in texts if text.startswith((f"invalid arguments for {FINAL_RESULT}", "Error: plain")))
    return Outcome("incomplete", next(problems, turn.answer.text), "output")


async def _judge(context: TurnContext, turn: Turn) -> Outcome | None:
    """Accept the answer, give up on it, or send it back and return `None`."""
    output, completion = context.setup.definition.output, context.setup.definition.completion
    if output and not turn.answer.delivered:
        if context.setup.definition.max_invalid_outputs:
            context.record(InvalidOutput())
        context.record(Rejected(NOT_TEXT))
        return None
    assert completion is not None
    attempt = Attempt(
        text=turn.answer.text,
        tool_calls=[summary(call) for call in context.agent.latest.calls_made],
        output=output.value(turn.answer.text) if output else None,
    )
    verdict = await context.call_back(completion.verify, attempt)
    if not isinstance(verdict, Verdict):
        raise ConfigError(f"Completion.verify must return a Verdict, not {type(verdict).__name__}")
    if verdict.ok:
        return Outcome("done", turn.answer.text)
    if turn.answer.rejections + 1 >= completion.max_attempts:
        return Outcome("incomplete", turn.answer.text, "completion")
    context.record(Rejected(encodable(f"{NOT_ACCEPTED} {verdict.reason}\nPut that right."), True))
    return None
