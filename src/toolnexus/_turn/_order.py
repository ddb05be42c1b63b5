"""The order of the built-in calls of one reply.

A model that writes a file and then runs it means them in that order. So `bash`, `write` and `edit` start only when
every earlier built-in call has its result, and the other built-ins wait only for those three. All other tools run at
once.

A call first waits for the earlier ones that are running, so that its approver sees the files as it will find them. If
one of those parks, the call may still ask for its own approval, but is then *held*: it parks too, with no request, and
is entered again whenever another call of its reply is.
"""

from collections.abc import Iterator, Mapping, Sequence

import trio

from .._journal._state import Call
from ..tools import Tool


def is_built_in(tools: Mapping[str, Tool], call: Call) -> bool:
    return call.name in tools and tools[call.name].source == "builtin"


def order_of(tools: Mapping[str, Tool], calls: Sequence[Call]) -> "Order | None":
    """The order of a reply's unfinished calls, or `None` if any will do."""
    built_in = [
        (call, not tools[call.name].idempotent) for call in calls if call.result is None and is_built_in(tools, call)
    ]
    return Order(built_in) if len(built_in) > 1 and any(changes for _, changes in built_in) else None


class Order:
    """For one round of calls. `built_in` has each call with whether it changes things."""

    def __init__(self, built_in: list[tuple[Call, bool]]) -> None:
        self._built_in = built_in
        self._changes = {call.index: changes for call, changes in built_in}
        self._running: dict[int, trio.Event] = {}

    def indexes(self) -> list[int]:
        return list(self._changes)

    def without_request(self) -> list[Call]:
        """The calls that are to be entered in this round, whether they are ready or held."""
        return [call for call, _ in self._built_in if call.request is None]

    def is_held(self, call: Call) -> bool:
        return any(earlier.result is None for earlier in self._before(call))

    async def enter(self, call: Call) -> None:
        """Wait until the earlier calls have ended or parked. Calls enter in their order, and `leave` must follow."""
        self._running[call.index] = trio.Event()
        for earlier in self._before(call):
            if (left := self._running.get(earlier.index)) is not None and not left.is_set():
                await left.wait()

    def leave(self, call: Call) -> None:
        self._running[call.index].set()

    def _before(self, call: Call) -> Iterator[Call]:
        if (changes := self._changes.get(call.index)) is None:
            return
        for earlier, earlier_changes in self._built_in:
            if earlier is call:
                return
            if changes or earlier_changes:
                yield earlier
