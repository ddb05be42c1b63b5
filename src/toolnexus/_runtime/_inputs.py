"""Which checks a text passes on its way to an agent. `_turn/_checks.py` runs them."""

import functools
from typing import TYPE_CHECKING, Any, TypeVar

from .._definitions._definition import AgentDef, Callback
from .._journal._state import Outcome
from .._values._errors import ConfigError
from ._nesting import call_back
from ._tree import Cell

if TYPE_CHECKING:
    from .._turn._checks import Checks

T = TypeVar("T")


def input_checks(inherited: tuple[Callback, ...], definition: AgentDef, run_id: str, deps: Any) -> "Checks | None":
    """The runtime's, which are for a user's text and not for a delegated prompt, and then the agent's own."""
    if not (inherited or definition.on_input):
        return None
    from .._turn._checks import Checks

    return Checks(inherited + definition.on_input, definition.name, run_id, deps)


def checks_of(cell: Cell) -> "Checks | None":
    """For a text from the host to this handle."""
    definition = cell.definition_of(cell.agent.next_speaker_name)
    return input_checks(cell.options.on_input, definition, cell.tree.run_id, cell.deps) if definition else None


async def check_delegated(parent: Cell, definition: AgentDef, prompt: T, deps: Any) -> T | Outcome:
    """A prompt from another agent passes only the checks of the agent that gets it."""
    checks = input_checks((), definition, parent.tree.run_id, deps)
    return await checks.run(prompt, functools.partial(call_back, parent)) if checks else prompt


def or_raise(checked: T | Outcome) -> T:
    """For a verb that has no result in which to tell of a refusal."""
    if isinstance(checked, Outcome):
        raise ConfigError(f"an on_input check has refused the text: {checked.text}")
    return checked
