"""The one path by which a tool call runs a child agent: `task`, `as_tool`, and any tool that passes its `ctx` on."""

import contextlib
from collections.abc import Mapping
from typing import Any

import trio

from .._actor._messages import INTERRUPTED, Resume, Wake
from .._definitions._definition import NO_HOOKS, AgentDef
from .._definitions._result import for_caller
from .._journal._state import AgentState, Call, Outcome
from .._util._tasks import ki_protected
from .._values._budget import NO_BUDGET
from .._values._errors import SpawnError
from .._values._results import ToolResult
from .._values._text import check_length, encodable
from ..tools import Tool
from ._approved import approved_calls
from ._events import ProgressEvent
from ._inputs import check_delegated
from ._scheduling import run_as_caller, start_in_caller
from ._spawning import spawn, update_budget
from ._supervisor import attach_limits
from ._tree import Cell

_PARKED = ToolResult("[pending]")  # no model sees this


def resume_child(
    cell: Cell, definition: AgentDef, options: Mapping[str, Any], can_park: bool, *, reopen: bool = False
) -> None:
    """Continue a delegated child, with the current code. `run_as_caller` must follow."""
    assert cell.parent is not None
    settings = cell.parent.actor.settings.for_child(definition, options, can_park)
    if update_budget(cell, definition, options):
        attach_limits(cell)
    cell.deps, cell.lacks_deps = options.get("deps", cell.parent.deps), False
    cell.draw_on(options.get("allowances", ()))
    start_in_caller(cell, Resume(settings=settings.as_acting(cell.agent), reopen=reopen))


class Delegation:
    """One entry into a tool call. On a later entry it finds the children of the earlier ones again."""

    scope: trio.CancelScope | None = None  # around an idempotent tool
    parked = False
    over = False
    _has_spawned = False
    _away = 0  # delegations under way
    _parking = 0  # of those, the ones whose child has parked

    def __init__(self, cell: Cell, call: Call | None, tool: Tool | None, background: Any = None) -> None:
        """`call` is `None` for a hook's delegations. A hook is never entered again."""
        self._cell = cell
        self._call = call
        self._tool = tool
        self._background = background
        self._token = trio.lowlevel.current_trio_token() if cell.tree.listeners else None
        self._unclaimed = list(call.children) if call and call.children else None

    @ki_protected
    async def delegate(self, definition: AgentDef, prompt: str, options: Mapping[str, Any]) -> ToolResult:
        """Spawn, wake, wait and close, all in the calling task, so that a cancel needs no forwarding."""
        if self.over:
            return ToolResult("this ToolContext's call has ended; delegate before the tool returns", True)
        check_length("the prompt", len(prompt))
        prompt = encodable(prompt)
        if definition.on_input and not (self._unclaimed and self._tool and self._tool._delegates):
            checked = await check_delegated(self._cell, definition, prompt, options.get("deps", self._cell.deps))
            if isinstance(checked, Outcome):
                return ToolResult(checked.for_caller(), True)
            prompt = checked
        child = self._claim(definition.name, prompt) if self._unclaimed else None
        if child is None or child.is_active:
            try:
                cell = self._start(child, definition, prompt, options)
            except SpawnError as error:
                return ToolResult(f"{definition.name} was not started: {error}", True)
            child = cell.agent
            self._count_away(+1)
            try:
                await run_as_caller(cell)
                if child.is_active:
                    if self._tool and not self._tool._delegates:
                        await self._park_the_tool()
                    self.parked = True
                    return _PARKED
            finally:
                self._count_away(-1)
        return for_caller(child.name, child.outcome or INTERRUPTED, child.spend)

    @ki_protected
    async def background(self, verb: str, args: Mapping[str, Any]) -> ToolResult:
        """Run one of the four tools for background tasks."""
        given = {name: value for name, value in args.items() if value is not None}
        result: ToolResult | None = await getattr(self._background, verb)(self._call, **given)
        self.parked = result is None
        return result or _PARKED

    @ki_protected
    async def ask(self, name: str, system: str, prompt: str) -> ToolResult:
        """Delegate to an agent with no tools, on the model of this one."""
        assert self._cell.definition is not None
        return await self.delegate(
            AgentDef(name, "", system, self._cell.definition.model, NO_BUDGET, {}, {}, NO_HOOKS), prompt, {}
        )

    @ki_protected
    def progress(self, text: str) -> None:
        if self._token and trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token:
            self._emit_progress(text)
        elif self._token:  # from a sync tool's thread, or from an asyncio program's loop
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._emit_progress, text)

    def _emit_progress(self, text: str) -> None:
        cell, call = self._cell, self._call
        if call and call.result is None:
            cell.emit(
                ProgressEvent(
                    cell.agent.id, call.agent or cell.agent.name, call.name, text, call.id, cell.call_id(call)
                )
            )

    def _start(self, child: AgentState | None, definition: AgentDef, prompt: str, options: Mapping[str, Any]) -> Cell:
        """Wake a new child, or continue a child from an earlier entry."""
        parent, setup, tool = self._cell, self._cell.actor.settings.setup, self._tool
        can_park = bool(setup and setup.can_park and tool and (tool._delegates or tool.idempotent))
        if child is None:
            cell = spawn(parent, definition, "delegated", options, call=self._call, can_park=can_park)
            self._has_spawned = True
            start_in_caller(cell, Wake(prompt))
        else:
            cell = parent.tree.cells[child.id]
            resume_child(cell, definition, options, can_park)
        return cell

    def _claim(self, name: str, prompt: str) -> AgentState | None:
        """Find the earliest child that had this very task. A tool that does nothing but delegate has only one."""
        assert self._unclaimed is not None
        is_only = self._tool is not None and self._tool._delegates
        child = next(
            (
                each
                for each in self._unclaimed
                if each.name == name and (is_only or each.transcript.first_prompt == prompt)
            ),
            None,
        )
        if child:
            self._unclaimed.remove(child)
        return child

    def left_behind(self, has_parked: bool) -> str | None:
        """Say which unfinished children of an earlier entry this one has not come back for.

        A tool that has parked may yet do so, unless it has started another child while an approved one waits.
        """
        cells = self._cell.tree.cells
        left = [child for child in self._unclaimed or () if child.is_active]
        if has_parked:
            left = [child for child in left if self._has_spawned and any(approved_calls(cells[child.id]))]
        if not left:
            return None
        assert self._call is not None
        tasks = "; ".join(f"{child.name} on {child.transcript.first_prompt!r:.200}" for child in left[:5])
        return (
            f"{self._call.name} was run again, and did not come back to its unfinished work ({tasks}). That work is "
            "stopped, and a call that was approved in it has not run. An idempotent tool must delegate the same prompts"
        )

    def _count_away(self, change: int) -> None:
        """Count delegations in or out. While a call waits for children, they count as active work and it does not."""
        was, self._away = self._away, self._away + change
        if not (was and self._away):
            self._cell.busy(-change)
        if change < 0 and self._away and self._away == self._parking:
            self._leave_the_tool()

    async def _park_the_tool(self) -> None:
        """Park a tool whose child has parked. This never returns, because the tool has no answer to continue with."""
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
