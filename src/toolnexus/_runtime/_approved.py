"""Calls that have been approved and have yet to run. A yes that was accepted is carried out, or withdrawn aloud."""

from collections.abc import Iterable, Iterator

from .._journal._state import Call
from ._tree import Cell


def approved_calls(cell: Cell, calls: Iterable[Call] | None = None) -> Iterator[Call]:
    """Among `calls`, by default those of the turn, and at any depth under them: the ones that can still run safely."""
    if calls is None:
        turn = cell.agent.turn
        calls = (*turn.calls, *(turn.side_steps or {}).values()) if turn and not turn.stop else ()
    for call in calls:
        if call.result is not None:
            continue
        answers = [answer for answer in (call.approval.gate_answer, call.approval.own_answer) if answer]
        if answers and all(answer.ok for answer in answers) and not call.request:
            tool = (definition := cell.definition_of(call.agent)) and definition.tools.get(call.name)
            if not call.started or (tool and (tool.idempotent or tool._delegates)):
                yield call
        for child in call.children:
            if child.is_active:
                yield from approved_calls(cell.tree.cells[child.id])


def outlasts_caller(cell: Cell) -> bool:
    """Whether a cancelled caller leaves the turn for later. A handle of the host's will still be there by then."""
    return cell.has_caller and cell.actor.owner.is_host and bool(cell.agent.plan or any(approved_calls(cell)))
