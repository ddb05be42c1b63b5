"""The commands that an actor takes. The verb has taken effect already; its message has the actor do the work.

`wait` has no message: it reads the wake's own result, which outlives the actor.
"""

from contextvars import Context
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from ._tree import Job, Node


class Spawn(msgspec.Struct):
    """Start this child's actor in your nursery."""

    child: "Node"
    context: Context


class Wake(msgspec.Struct):
    """Run this wake's turn."""

    job: "Job"


class Resume(msgspec.Struct):
    """Carry on a parked or cut turn: your own, or, for the root, one whose caller has gone."""

    job: "Job"


class Interrupt(msgspec.Struct):
    """A parked turn was ended: run `on_close` for the agents that it had delegated to."""


class Dismiss(msgspec.Struct):
    """Finish closing a handle that has no actor of its own, since whoever closed it does not wait."""

    node: "Node"


class Flush(msgspec.Struct):
    """For the root: write down the verbs so far."""


class Close(msgspec.Struct):
    """Take no more commands, let your tasks end, and close."""


Command = Spawn | Wake | Resume | Interrupt | Dismiss | Flush | Close
