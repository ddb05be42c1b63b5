"""Background tasks: the children that a model starts and does not block on.

Each is a delegation like any other. The only difference is where its caller is: not in a tool call that the reply waits
for, but in a task of the turn's nursery, which `Turn.tasks` stands for. So the turn's cancel reaches it, it parks with
the turn, and the turn cannot end before it has closed. The model's four tools send the host's own messages.
"""

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any

import trio

from .._actor._messages import Close, Interrupt, Post, Wake
from .._journal._changes import joined
from .._journal._state import AgentState, Call, Outcome, Turn
from .._util._tasks import ki_protected
from .._values._errors import InboxFull, SpawnError
from .._values._inbox import InboxItem
from .._values._json import to_json
from .._values._results import ToolResult, fit
from .._values._text import encodable
from ._delegation import resume_child
from ._inputs import check_delegated
from ._scheduling import run_as_caller, start_in_caller, wait_until
from ._spawning import spawn
from ._tree import Cell

MAX_IDS_LISTED = 50


@ki_protected
class Background:
    """The tasks of one running turn."""

    def __init__(self, cell: Cell, turn: Turn, nursery: trio.Nursery) -> None:
        self._cell, self._turn, self._nursery = cell, turn, nursery
        self._context = contextvars.copy_context()
        self._running: set[Cell] = set()  # children that have a task of ours: all but the finished and the parked
        self._claimed: set[int] = set()  # unread results that are in the output of a call that has yet to finish

    async def resume_when_answered(self) -> None:
        """Run for as long as the turn does, so that an answered child goes on whatever the others are doing."""
        while True:
            await wait_until(self._cell, lambda: self._turn.ready_side_steps)
            self._resume_ready()
            self._cell.notify()  # they may all have ended while parked, and then nothing works any more

    def _resume_ready(self) -> None:
        ready, self._turn.ready_side_steps = self._turn.ready_side_steps, ()
        for task in ready:
            task.ready, [child] = False, task.children
            if child.is_active and (cell := self._cell.tree.cells[child.id]) not in self._running:
                starter = self._cell.definition_of(task.agent)
                if definition := starter and starter.team.get(child.name):
                    resume_child(cell, definition, {}, self._can_park())
                    self._lend_a_task(cell)
                else:  # a deploy has taken it from the team
                    cell.send(Close())

    async def wait_for_news(self) -> bool:
        """For a turn that cannot go on by itself. Return once it can, or with False once it has to park."""
        turn = self._turn
        await self._wait(lambda: any(call.result is None for call in turn.ready) or not self._is_working())
        return bool(turn.ready) if turn.calls else not turn.active_side_steps

    # The tools.

    async def start_task(self, call: Call, agent: str, prompt: str) -> ToolResult:
        assert self._cell.definition is not None
        team = self._cell.definition.team
        if agent not in team:
            return ToolResult(f"{agent!r:.80} is not in your team: {', '.join(sorted(team))}", True)
        if call.detached_id is None:  # else the process died before this call had its result
            if isinstance(checked := await check_delegated(self._cell, team[agent], prompt, self._cell.deps), Outcome):
                return ToolResult(checked.for_caller(), True)
            try:
                cell = spawn(
                    self._cell, team[agent], "delegated", call=call, detached="task", can_park=self._can_park()
                )
            except SpawnError as error:
                return ToolResult(f"{agent} was not started: {error}", True)
            start_in_caller(cell, Wake(encodable(checked)))
            self._lend_a_task(cell)
        return ToolResult(f'{{"id":"{call.detached_id}"}}')

    async def wait_tasks(
        self, call: Call, ids: Sequence[str] | None = None, until: str = "all", timeout_ms: float | None = None
    ) -> ToolResult | None:
        """Run the tool `wait_tasks`. Return `None` to park, when all the awaited tasks are waiting for a person."""
        tasks = self._turn.side_steps or {}
        if unknown := [id for id in ids or () if id not in tasks]:
            return self._unknown(unknown[0])
        asked = {id: tasks[id].children[0] for id in ids or tasks}
        active = list(asked.values())

        def is_over() -> bool:
            while active and not active[-1].is_active:
                active.pop()
            return not active or (until == "any" and bool(self._unread_of(asked)))

        with trio.move_on_after(math.inf if timeout_ms is None else timeout_ms / 1000):
            await self._wait(lambda: is_over() or (timeout_ms != 0 and not self._is_working()))
            if not is_over():
                return None
        return self._report(call, asked)

    async def message_task(self, call: Call, id: str, text: str) -> ToolResult:
        definition = (cell := self._open_cell(id)) and cell.definition
        checked = await check_delegated(self._cell, definition, text, self._cell.deps) if definition else text
        if isinstance(checked, Outcome):
            return ToolResult(checked.for_caller(), True)
        if (cell := self._open_cell(id)) is None:
            return self._unknown(id)
        child, text = cell.agent, encodable(checked)
        try:
            if child.is_active and not (child.turn and child.turn.stop):
                cell.send(Post(InboxItem(from_=self._cell.agent.name, channel="task", text=text, trusted=True), True))
                return ToolResult(
                    to_json({"id": id, "status": _status(cell), "note": "it reads this at its next step"})
                )
            cell.deps = self._cell.deps
            has_read_its_prompt = any(message["role"] == "user" for message in child.transcript.messages)
            start_in_caller(
                cell, Wake(text if has_read_its_prompt else joined(child.transcript.first_prompt or "", text))
            )
            self._lend_a_task(cell)
        except InboxFull:
            return ToolResult(f"the inbox of {id} is full, so this was not sent: wait until it has read the rest", True)
        return ToolResult(to_json({"id": id, "status": "running", "note": "it had finished, and carries on"}))

    async def stop_task(self, call: Call, id: str) -> ToolResult:
        if id not in (tasks := self._turn.side_steps or {}):
            return self._unknown(id)
        [child] = tasks[id].children
        if cell := self._open_cell(id):
            stopped = child.turn
            cell.send(Interrupt())
            await self._wait(lambda: stopped is None or child.turn is not stopped)
        return self._report(call, {id: child})

    # Their parts.

    def _can_park(self) -> bool:
        return bool((setup := self._cell.actor.settings.setup) and setup.can_park)

    def _is_working(self) -> bool:
        return bool(self._running or self._turn.ready_side_steps)

    def _lend_a_task(self, cell: Cell) -> None:
        if cell not in self._running:
            self._running.add(cell)
            self._context.run(lambda: self._nursery.start_soon(self._run_child, cell, name=cell.agent.id))

    async def _run_child(self, cell: Cell) -> None:
        try:
            await run_as_caller(cell)
        finally:
            self._running.discard(cell)
            self._cell.notify()

    async def _wait(self, condition: Callable[[], object]) -> None:
        """Wait for the children. Meanwhile they count as active work, and the waiting call does not."""
        self._cell.busy(-1)
        try:
            await wait_until(self._cell, condition)
        finally:
            self._cell.busy(+1)

    def _open_cell(self, id: str) -> Cell | None:
        task = (self._turn.side_steps or {}).get(id)
        cell = self._cell.tree.cells.get(task.children[0].id) if task else None
        return cell if cell and not cell.actor.leaving and not cell.agent.closed else None

    def _unknown(self, id: str) -> ToolResult:
        ids = list(self._turn.side_steps or ())
        if id in ids:
            return ToolResult(f"{id} has been closed: start a new task", True)
        more = f" and {len(ids) - MAX_IDS_LISTED} more" if len(ids) > MAX_IDS_LISTED else ""
        yours = f"yours are: {', '.join(ids[:MAX_IDS_LISTED])}{more}" if ids else "you have started none in this turn"
        return ToolResult(f"{id!r:.80} is not a task of yours; {yours}", True)

    def _unread_of(self, asked: dict[str, AgentState]) -> list[int]:
        unread = self._turn.unread or {}
        return [number for number, (id, _) in unread.items() if id in asked and number not in self._claimed]

    def _report(self, call: Call, asked: dict[str, AgentState]) -> ToolResult:
        """Return the unread results that fit in one output, and the other tasks' states. The rest go to the inbox."""
        setup, unread = self._cell.actor.settings.setup, self._turn.unread or {}
        assert setup is not None
        entries: list[dict[str, Any]] = []
        room, collected, waiting = setup.max_tool_output_chars - 100 * min(len(asked), MAX_IDS_LISTED + 1), [], set()
        for number in self._unread_of(asked):
            id, outcome = unread[number]
            entry = {"id": id, "status": outcome.status, "text": outcome.text}
            entry |= {"limit": outcome.limit} if outcome.limit else {}
            if (room := room - len(to_json(entry)) - 1) < 0:
                waiting.add(id)
            else:
                entries.append(entry)
                collected.append(number)
        told = {entry["id"] for entry in entries}
        others = [(id, child) for id, child in asked.items() if child.is_active or id not in told]
        if len(others) > MAX_IDS_LISTED:  # or a model that collects a fan-out one by one would drown in lists
            active = sum(child.is_active for _, child in others)
            entries.append({"note": f"{active} more are running or queued, and {len(waiting)} results follow as mail"})
            others = []
        for id, child in others:
            if child.is_active:
                entries.append({"id": id, "status": _status(self._cell.tree.cells[child.id])})
            elif child.outcome:
                note = "its result follows as mail" if id in waiting else "you have had its result"
                entries.append({"id": id, "status": child.outcome.status, "note": note})
        self._claimed.update(collected)
        call.collects = collected
        return fit(ToolResult(to_json(entries)), setup.max_tool_output_chars)


def _status(cell: Cell) -> str:
    return {"suspended": "waiting for approval", "queued": "queued"}.get(cell.actor.state, "running")
