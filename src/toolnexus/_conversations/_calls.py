"""What `send` and `resume` do once they hold their conversation. The mailbox runs its mail through these too."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._actor import _messages as m
from .._actor._machine import unknown_request
from .._definitions._result import TaskResult
from .._journal._records._edits import Accepted
from .._journal._state import AgentState, Outcome, digest_of
from .._journal._state_parts import Content
from .._util._callbacks import invoke
from .._values._budget import NO_BUDGET
from .._values._errors import ConfigError, HandleStateError
from .._values._inbox import InboxItem, render
from .._values._results import Answer
from . import _turns
from ._checking import Said, check_message, has_checks, next_speaker
from ._conversation import Conversation, Shared
from ._directory import Directory
from ._options import CALL_OPTIONS
from ._reading import read_message
from ._repeats import is_forgotten, stored_id
from ._rewinding import rewind
from ._turns import Attach, Caller

Given = Mapping[str, Any]  # a call's options, checked


async def with_setup(shared: Shared, key: str, given: Given) -> Given:
    """Add what `setup` gives for the options that the call has left out."""
    if shared.setup is None:
        return given
    supplied = await invoke(shared.setup, key)
    if not isinstance(supplied, Mapping | None):
        raise ConfigError(f"setup must return a dict of options, such as deps, not {type(supplied).__name__}")
    return {**shared.check_call(supplied or {}, CALL_OPTIONS), **given}


def caller_of(given: Given, attach: Attach) -> Caller:
    return Caller(given.get("budget", NO_BUDGET), "deps" in given, tuple(given.get("allowances", ())), attach)


async def send_on(
    held: Conversation,
    id: str | None,
    prompt: Content | InboxItem | Outcome | None,
    given: Given,
    attach: Attach,
    body: str | None = None,
    checked_for: str | None = None,
) -> TaskResult[Any]:
    """Submitted mail has been `checked_for` an agent already. If that refused it, the prompt is the outcome."""
    held.check_model(given)
    if "replaces" in given and prompt and not isinstance(prompt, Outcome) and not await _is_repeat(held, id, given):
        prompt = await _replacing(held, prompt, given, checked_for)
    elif isinstance(prompt, str | list | InboxItem) and has_checks(held.shared, prompt):
        prompt = await _checked(held, id, prompt, given, checked_for)
    if isinstance(prompt, Outcome):
        return _turns.at_once(cell := held.agent_or_new(), cell.make_result(prompt), attach)
    content = render([prompt]) if isinstance(prompt, InboxItem) else prompt
    caller, digest = caller_of(given, attach), "" if id is None or content is None else digest_of(content)
    cell = held.agent_or_new()
    receipt = held.storage.receipt if held.storage else None
    if "attempt_id" in given and not held.was_interrupted:
        cell.record(Accepted(stored_id(given["attempt_id"])))
    with held.turn(cell, given):
        wake = m.Wake(content, origin=caller.origin(cell, id, digest, isinstance(prompt, InboxItem)), body=body)
        if isinstance(prompt, InboxItem) and held.shared.definition.body:  # code needs no warning about mail
            wake.prompt, wake.mail = prompt.text, prompt
        if_pending = given.get("if_pending", "defer")
        return await _turns.run_message(cell, wake, receipt, caller, if_pending, held.was_interrupted)


async def _is_repeat(held: Conversation, id: str | None, given: Given) -> bool:
    """Whether a message that replaces another has done so before."""
    if "attempt_id" in given and await was_accepted(held.shared.face._directory, held.key, given["attempt_id"]):
        return True
    cell = held.agent()
    return bool(cell and id and id != stored_id(given["replaces"]) and _has_had(held, cell.agent, id))


async def was_accepted(directory: Directory, key: str, message_id: str) -> bool:
    _, receipt = await read_message(directory, key, stored_id(message_id), or_what_is_loaded=True)
    return receipt is not None and not is_forgotten(receipt)


async def _replacing(
    held: Conversation, prompt: Content | InboxItem, given: Given, checked_for: str | None
) -> Content | InboxItem | Outcome | None:
    """Check the message, and rewind only if it passes. That may give the conversation to an agent with other checks."""
    shared, cell = held.shared, held.agent()
    speaker, is_checked = next_speaker(shared, cell.agent if cell else None), has_checks(shared, prompt)
    checked = await _checked(held, None, prompt, given, checked_for) if is_checked else prompt
    if isinstance(checked, Outcome | None) or held.was_interrupted:
        return checked
    await rewind(held, stored_id(given["replaces"]), shared.face._forget_mail)
    if held.storage:
        held.storage.receipt = None
    return await _checked(held, None, checked, given, speaker) if is_checked else checked


async def _checked(
    held: Conversation, id: str | None, prompt: Content | InboxItem, given: Given, checked_for: str | None
) -> Content | InboxItem | Outcome | None:
    shared, cell, interrupts = held.shared, held.agent(), held.interrupts
    if cell and cell.agent.speaker and id is not None and _has_had(held, cell.agent, id):
        return None  # it stands for what it said then, which another agent may have checked
    directory, checked = shared.face._directory, None
    with directory.until_closing():
        speaker = next_speaker(shared, cell.agent if cell else None)
        checked = await check_message(shared, held.key, speaker, prompt, given, checked_for)
    directory.check_open(held.key)
    held.was_interrupted |= held.interrupts != interrupts
    return checked


async def check_ahead(directory: Directory, key: str, message: Said) -> tuple[str, Said | Outcome]:
    """Check a message without waiting for its conversation. Return also for which agent that was."""
    shared = directory.shared
    directory.check_open(key)
    agent = (await read_message(directory, key, None))[0] if shared.definition.handoffs else None
    speaker = next_speaker(shared, agent)
    return speaker, await check_message(shared, key, speaker, message, await with_setup(shared, key, {}))


def _has_had(held: Conversation, agent: AgentState, id: str) -> bool:
    if receipt := (agent.run.receipts or {}).get(id, held.storage.receipt if held.storage else None):
        return not is_forgotten(receipt)
    return agent.is_active and any(origin.message_id == id for origin in agent.latest.origins)


async def resume_on(
    held: Conversation, answers: Sequence[Answer], given: Given, attach: Attach, given_at: float | None = None
) -> TaskResult[Any]:
    if (cell := held.agent()) is None:
        empty = HandleStateError(f"{held.key!r} has had no message, so there is nothing to resume")
        raise unknown_request(answers[0].id) if answers else empty
    if held.was_interrupted:  # no answer is filed, so the requests stay open
        return _turns.at_once(cell, cell.make_result(m.INTERRUPTED), attach)
    with held.turn(cell, given):
        return await _turns.run_answers(cell, answers, caller_of(given, attach), given_at)
