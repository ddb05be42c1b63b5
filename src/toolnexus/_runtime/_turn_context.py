"""The runtime as one turn sees it. `_turn/_context.py` says what each method is for."""

from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import Any

import trio

from .._actor._messages import INTERRUPTED, AwaitingAnswer, Close
from .._budgets._ledger import turn_cap
from .._budgets._limits import NO_LIMITS
from .._journal._state import AgentState, Call, Outcome, Turn
from .._turn._context import as_float, ms_since
from .._util._tasks import uninterrupted
from .._values._budget import Estimate
from .._values._errors import ToolnexusError
from .._values._model import Model, ModelCall, Reply, Usage
from .._values._quote import Demand
from .._values._results import Pending, Request, ToolResult
from .._values._tool_context import ToolContext
from ..tools import Tool
from . import _nesting, _supervisor
from ._background import Background
from ._delegation import Delegation
from ._events import ReasoningEvent, RetryEvent, TextEvent
from ._expiry import set_timer
from ._scheduling import next_change, wait_closed
from ._spending import Spending
from ._tree import Cell

_NO_CONTEXT = ToolContext()


class CellContext:
    __slots__ = (
        *(
            "agent",
            "turn",
            "setup",
            "model",
            "durable",
            "deltas",
            "began",
            "record",
            "failure",
            "background",
            "needs_price",
            "on_output",
        ),
        *("failure", "reserves", "capped", "turn_cap", "_cell", "_started", "_spending", "_asking"),
    )
    model: Model

    def __init__(self, cell: Cell, turn: Turn) -> None:
        self.agent, self.turn = cell.agent, turn
        self.durable = cell.tree.journal is not None
        self.deltas: list[str] = []
        self.began = False  # a turn that was stopped before that sends no metric
        self._cell = cell
        self._asking = 0
        self.failure: Exception | None = None
        self.read_settings()
        self._started = trio.current_time() if self.setup.on_metric or self.setup.definition.handoffs else 0.0

    def read_settings(self) -> None:
        """At the start of the turn, and again after a handoff."""
        cell, turn, settings = self._cell, self.turn, self._cell.actor.settings
        assert settings.setup is not None
        self.setup, self.record = settings.setup, cell.record
        self.on_output = self.setup.definition.on_output
        if settings.options.on_output and cell.agent.call is None:  # a delegated child does not speak to the user
            self.on_output = settings.options.on_output + self.on_output
        self.capped = cell.limits is not NO_LIMITS
        self.turn_cap = turn_cap(cell.agent)
        self.background: Background | None = None
        self._spending: Spending | None = None
        self.reserves = self.needs_price = False
        if cell.limits.spend_caps or cell.tree.has_allowances or cell.tree.pool.outer_call:
            self._spending = spending = Spending(cell, turn)
            self.reserves, self.needs_price = spending.reserves, spending.needs_price
            if spending.outer_calls:
                self.capped, self.record = True, spending.record

    @property
    def deps(self) -> Any:
        return self._cell.deps

    @property
    def listening(self) -> bool:
        return bool(self._cell.tree.listeners) and any(cell.listeners for cell in self._cell.lineage())

    @property
    def reads_mail_before_answering(self) -> bool:
        return not self._cell.actor.owner.is_host or (
            self._cell.has_caller and any(steers for _, steers in self.agent.inbox)
        )

    async def flush(self) -> None:
        assert self._cell.tree.journal is not None
        await self._cell.tree.journal.flush()

    def emit_text(self, delta: str) -> None:
        self._cell.emit(TextEvent(self.agent.id, self.agent.speaker_name, delta))

    def emit_reasoning(self, delta: str) -> None:
        self._cell.emit(ReasoningEvent(self.agent.id, self.agent.speaker_name, delta))

    def emit_retry(self, error: Exception, delay: float) -> None:
        self._cell.emit(RetryEvent(self.agent.id, self.agent.speaker_name, error, delay * 1000))

    async def admit_model_call(self) -> None:
        if self._spending:
            await self._spending.check_outer_calls()
        await _supervisor.admit_model_call(self._cell, self.turn)

    async def admit_calls(self, wanted: int) -> None:
        await (self._spending.admit_calls(wanted) if self._spending else _supervisor.admit_calls(self._cell, wanted))

    async def acquire(self, demand: Demand | None, cut_text: str, batched: bool) -> int:
        cell = self._cell
        if demand and self._spending:
            return await self._spending.acquire(self.model.name, demand, "" if self.on_output else cut_text, batched)
        if batched:
            return 0
        while True:
            await cell.tree.pool.take_slot()
            if not (self.capped and _supervisor.run_out(cell)):
                return 0
            cell.tree.pool.release_slot()  # the time ran out while this call waited
            await _supervisor.admit_model_call(cell, self.turn)

    async def complete(self, call: ModelCall, keep: Callable[[Reply], None]) -> Reply:
        if self._spending:
            return await self._spending.complete(self.model, call, keep)
        keep(reply := await self.model.complete(call))
        return reply

    def note_no_price(self) -> None:
        assert self._spending is not None
        self._spending.note_no_price(self.model.name)

    def likely_usd(self) -> Decimal | None:
        return self._spending.likely_usd() if self._spending else None

    def release_slot(self) -> None:
        self._cell.tree.pool.release_slot()

    def release(self, charged: Estimate | None, usage: Usage | None) -> None:
        if self._spending:
            self._spending.release(charged, usage)

    def enforce(self) -> None:
        if self.capped:
            _supervisor.enforce_spend(self._cell)
            for clock in self._cell.limits.clocks:
                clock.bank()

    async def wait_for_tasks(self) -> bool:
        return self.background is not None and await self.background.wait_for_news()

    def next_change(self) -> Awaitable[None]:
        return next_change(self._cell)

    def notify(self) -> None:
        self._cell.notify()

    def context_for_hook(self) -> ToolContext:
        cell = self._cell
        return ToolContext(
            deps=cell.deps,
            agent=self.setup.definition.name,
            handle_id=self.agent.id,
            _delegator=Delegation(cell, None, None),
        )

    def parent_call_id(self) -> str | None:
        call, parent = self.agent.call, self._cell.parent
        return parent.call_id(call) if call and call.number and parent else None

    def busy(self, change: int) -> None:
        self._cell.busy(change)

    def asking(self, change: int) -> None:
        self._asking += change
        self.busy(-change)
        self._cell.send(AwaitingAnswer(bool(self._asking)))

    def leave_open(self, request: Request) -> None:
        set_timer(self._cell.tree, self.agent.run.requests[request.id])

    def run_tool(self, call: Call, tool: Tool, prepared: dict[str, Any]) -> Awaitable[ToolResult | None]:
        if tool._team:  # `task` has no code of the user's, in which a run could start
            return self._run_with_context(call, tool, prepared)
        if tool._takes_context:
            return _nesting.run_tool(self._cell, self._run_with_context, call, tool, prepared)
        return _nesting.run_tool(self._cell, tool._run, prepared, _NO_CONTEXT)

    def call_back(self, callback: Callable[[Any], Any], argument: object) -> Awaitable[Any]:
        return _nesting.call_back(self._cell, callback, argument)

    async def _run_with_context(self, call: Call, tool: Tool, prepared: dict[str, Any]) -> ToolResult | None:
        cell, agent = self._cell, self.agent
        entry = Delegation(cell, call, tool, self.background)
        ctx = ToolContext(
            answer=call.approval.own_answer,
            approval=call.approval.gate_answer,
            deps=cell.deps,
            agent=self.setup.definition.name,
            handle_id=agent.id,
            call_id=cell.call_id(call),
            _delegator=entry,
        )
        try:
            if not tool.idempotent:
                result = await tool._run(prepared, ctx)
                return None if entry.parked else result
            entry.scope, outcome = trio.CancelScope(), None
            with entry.scope:
                outcome = await tool._run(prepared, ctx)
            if not isinstance(outcome, Pending) and (problem := entry.left_behind(outcome is None)):
                if not (outcome and outcome.is_error):  # the model must not take it for a success, nor the host
                    self.failure = ToolnexusError(problem)
                return ToolResult(f"{outcome.output}\n[{problem}]" if outcome else problem, True)
            return outcome
        finally:
            entry.over = True

    async def close_children(self, children: Sequence[AgentState]) -> None:
        cells = [self._cell.tree.cells[child.id] for child in children if not child.closed]
        for cell in cells:
            cell.send(Close(0, INTERRUPTED, inherited=True))
        await uninterrupted(wait_closed, *cells)

    def label(self) -> dict[str, Any]:
        return {"agent": self.setup.definition.name, "handle_id": self.agent.id, "run_id": self._cell.tree.run_id}

    def call_id(self, call: Call) -> str:
        return self._cell.call_id(call)

    def run_metric(self, outcome: Outcome) -> dict[str, object]:
        agent = self.agent
        return {
            "event": "run",
            "model": self.model.name if hasattr(self, "model") else "",
            "turns": agent.spend.turns,
            "tool_calls": len(agent.latest.calls_made),
            "total_tokens": agent.spend.total_tokens,
            "estimated_tokens": agent.spend.estimated_tokens,
            "ms": ms_since(self._started),
            "error": outcome.text if outcome.status == "error" else None,
            "status": outcome.status,
            "limit": outcome.limit,
            "parent_call_id": self.parent_call_id(),
            "cost_usd": as_float(agent.spend.cost_usd),
        }
