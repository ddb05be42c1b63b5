"""The one path by which a tool call runs a child agent: `task`, `as_tool`, and any tool that passes its `ctx` on."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from .._base._errors import SpawnError
from .._base._results import ToolResult
from .._base._state import Call
from .._base._text import encodable
from .._turn._calls import ready_calls
from .._turn._definition import AgentDef
from ..tools import Tool
from ._result import for_caller
from ._scheduling import add_wake, unpark
from ._spawning import bind, spawn
from ._tree import Node

_PARKED = ToolResult("[pending]")  # no model sees this


class Delegation:
    """One entry into a tool call. On a later entry it finds the children of the earlier ones again."""

    scope: trio.CancelScope | None = None  # around an idempotent tool
    parked = False
    over = False
    _away = 0  # delegations under way
    _parking = 0  # of those, the ones whose child has parked

    def __init__(self, node: Node, call: Call, tool: Tool, attend: Callable[[Node], Awaitable[object]]) -> None:
        self._node = node
        self._call = call
        self._tool = tool
        self._attend = attend
        self._unclaimed: list[Any] = list(call.children)

    async def delegate(self, definition: AgentDef, prompt: str, options: Mapping[str, Any]) -> ToolResult:
        """Spawn, wake, wait and close, all in the calling task, so that a cancel needs no forwarding."""
        node, tool = self._node, self._tool
        if self.over:
            return ToolResult("this ToolContext's call has ended; delegate before the tool returns", True)
        assert node.setup is not None
        prompt = encodable(prompt)
        can_park = node.setup.can_park and (tool._delegates or tool.idempotent)
        if self._unclaimed and (child := self._claim(definition.name, prompt)):
            bind(child, definition, options, can_park)
            if child.turn and child.parked and ready_calls(child.turn):
                unpark(child)
        else:
            try:
                child = spawn(node, definition, "delegated", options, call=self._call, can_park=can_park)
            except SpawnError as error:
                return ToolResult(f"{definition.name} was not started: {error}", True)
            add_wake(child, prompt)

        self._count_away(+1)
        try:
            if child.next_up:
                await self._attend(child)
            if not child.closed:
                if not tool._delegates:
                    await self._park_the_tool()
                self.parked = True
                return _PARKED
        finally:
            self._count_away(-1)
        assert child.outcome is not None
        return for_caller(child.name, child.outcome, child)

    def _claim(self, name: str, prompt: str) -> Node | None:
        """The earliest child of that name, one with the same prompt first, as concurrent ones come in any order."""
        same = (child for child in self._unclaimed if child.name == name and child.prompt == prompt)
        named = (child for child in self._unclaimed if child.name == name)
        child: Node | None = next(same, None) or next(named, None)
        if child:
            self._unclaimed.remove(child)
        return child

    def _count_away(self, change: int) -> None:
        """While a call waits for children, they are the work under way and it is not."""
        was, self._away = self._away, self._away + change
        if not (was and self._away):
            self._node.busy(-change)
        if change < 0 and self._away and self._away == self._parking:
            self._leave_the_tool()

    async def _park_the_tool(self) -> None:
        """The tool must not go on with an answer that it has not got, so this never returns."""
        self._parking += 1
        try:
            await trio.lowlevel.checkpoint()  # delegations started beside this one get under way
            if self._away == self._parking:
                self._leave_the_tool()
            await trio.sleep_forever()
        finally:
            self._parking -= 1

    def _leave_the_tool(self) -> None:
        if self.scope:
            self.scope.cancel()
