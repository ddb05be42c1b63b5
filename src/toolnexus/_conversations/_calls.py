"""What `send` and `resume` do once they hold their conversation. The mailbox runs its mail through these too."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._base._budget import NO_BUDGET
from .._base._callbacks import invoke
from .._base._errors import ConfigError, HandleStateError
from .._base._inbox import InboxItem, render
from .._base._results import Answer
from .._base._state import Content, digest_of
from .._runtime import _messages as m
from .._runtime._actor import unknown_request
from .._runtime._result import TaskResult
from . import _turns
from ._conversation import Conversation, Shared
from ._options import CALL_OPTIONS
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
    prompt: Content | InboxItem | None,
    given: Given,
    attach: Attach,
    body: str | None = None,
) -> TaskResult[Any]:
    content = render([prompt]) if isinstance(prompt, InboxItem) else prompt
    caller, digest = caller_of(given, attach), "" if id is None or content is None else digest_of(content)
    cell = held.agent_or_new()
    receipt = held.storage.receipt if held.storage else None
    with held.turn(cell, given):
        wake = m.Wake(content, origin=caller.origin(cell, id, digest, isinstance(prompt, InboxItem)), body=body)
        if_pending = given.get("if_pending", "defer")
        return await _turns.run_message(cell, wake, receipt, caller, if_pending, held.was_interrupted)


async def resume_on(held: Conversation, answers: Sequence[Answer], given: Given, attach: Attach) -> TaskResult[Any]:
    if (cell := held.agent()) is None:
        empty = HandleStateError(f"{held.key!r} has had no message, so there is nothing to resume")
        raise unknown_request(answers[0].id) if answers else empty
    if held.was_interrupted:  # no answer is filed, so the requests stay open
        return _turns.at_once(cell, cell.make_result(m.INTERRUPTED), attach)
    with held.turn(cell, given):
        return await _turns.run_answers(cell, answers, caller_of(given, attach))
