"""The states of a handle. Every change goes through `move`, and so through this table.

                 wake                slot                 asks
        idle ----------> (queued) ---------> running -------------> suspended
         ^                  |                  |  ^   inline answer    |  |
         |    interrupt     |     turn ends    |  +--------------------+  |
         +------------------+------------------+--------------------------+
                                                   resume, or interrupt

`queued` waits for the parent's `max_concurrent`, or for the handle's last turn to unwind. `suspended` awaits an
answer: inline, with its task blocked in a `wait_for`, or parked, with no task at all. `closed` is final.
"""

from typing import TYPE_CHECKING

from .._base._state import State
from ._events import StateEvent

if TYPE_CHECKING:
    from ._tree import Node

TRANSITIONS: dict[State, frozenset[State]] = {
    "idle": frozenset({"queued", "running", "closed"}),
    "queued": frozenset({"running", "idle", "closed"}),
    "running": frozenset({"idle", "suspended", "closed"}),
    "suspended": frozenset({"running", "idle", "closed"}),
    "closed": frozenset(),
}


def move(node: "Node", new: State) -> None:
    old = node.state
    if new == old:
        return
    if new not in TRANSITIONS[old]:
        raise AssertionError(f"{node.id} cannot go from {old} to {new}")
    node.state = new
    if node.run.listeners:
        node.emit(StateEvent(node.id, node.name, old, new))


def restore_state(node: "Node") -> None:
    """Give a handle read from a journal its first state. A turn that was cut lies idle until it is carried on."""
    node.state = "closed" if node.closed else "suspended" if node.parked else "idle"
