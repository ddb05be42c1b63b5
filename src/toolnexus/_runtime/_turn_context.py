"""The runtime as one turn sees it. `_turn/_context.py` says what each method is for."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import Any

import trio

from .._base._budget import Estimate
from .._base._context import ToolContext
from .._base._messages import Model, ModelCall, Reply
from .._base._results import Request, ToolResult
from .._base._state import AgentState, Call, Outcome, Turn
from .._base._tasks import plain_nursery, uninterrupted
from .._turn._context import as_float, ms_since, no_price
from ..tools import Tool
from . import _supervisor
from ._allowances import Drawer, allowances_of
from ._background import Background
from ._delegation import Delegation
from ._events import ReasoningEvent, RetryEvent, TextEvent
from ._expiry import set_timer
from ._hosting import wait_closed
from ._ledger import Claim, Price, turn_cap
from ._limits import NO_LIMITS, Account
from ._messages import INTERRUPTED, AwaitingAnswer, Close
from ._tree import Cell

_NO_CONTEXT = ToolContext()


class CellContext:
    __slots__ = (
        *("agent", "turn", "setup", "model", "durable", "deltas", "began", "record", "background", "needs_price"),
        *("reserves", "capped", "turn_cap", "_cell", "_started", "_claim", "_drawer", "_asking"),
    )
    model: Model

    def __init__(self, cell: Cell, turn: Turn) -> None:
        setup = cell.actor.settings.setup
        assert setup is not None
        self.agent, self.turn, self.setup = cell.agent, turn, setup
        self.record = cell.record
        self.durable = cell.tree.journal is not None
        self.deltas: list[str] = []
        self.began = False  # a turn that was stopped before that sends no metric
        self._cell = cell
        self._started = trio.current_time() if setup.on_metric else 0.0
        self.capped = cell.limits is not NO_LIMITS
        self.turn_cap = turn_cap(cell.agent)
        self._claim: Claim | None = None
        self._asking = 0
        self.background: Background | None = None
        allowances = allowances_of(cell) if cell.tree.has_allowances else ()
        self._drawer = Drawer(cell, allowances) if allowances else None
        self.reserves = bool(cell.limits.spend_caps or allowances)
        self.needs_price = self.reserves and (
            any(pool.in_dollars for pool in cell.limits.spend_caps)
            or any(allowance.max_cost_usd is not None for allowance in allowances)
        )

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
        self._cell.emit(TextEvent(self.agent.id, self.agent.name, delta))

    def emit_reasoning(self, delta: str) -> None:
        self._cell.emit(ReasoningEvent(self.agent.id, self.agent.name, delta))

    def emit_retry(self, error: Exception, delay: float) -> None:
        self._cell.emit(RetryEvent(self.agent.id, self.agent.name, error, delay * 1000))

    async def admit_step(self) -> None:
        await _supervisor.admit_step(self._cell, self.turn)

    async def admit_calls(self, wanted: int) -> None:
        await _supervisor.admit_calls(self._cell, wanted)

    async def acquire(self, estimate: Estimate | None) -> None:
        cell, pool = self._cell, self._cell.tree.pool
        while True:
            try:
                if estimate and cell.limits.spend_caps:
                    await self._reserve(estimate)
                if estimate and self._drawer and (spent := await self._drawer.reserve(self.model.name, estimate)):
                    await _supervisor.stop_for_allowance(cell, spent)
                if (
                    self.needs_price
                    and estimate
                    and estimate.usd is None
                    and self.model.name in self._account().unpriced
                ):
                    raise no_price(self.model.name)
                await trio.lowlevel.checkpoint_if_cancelled()
                if pool.free_slots:
                    pool.free_slots -= 1
                else:
                    await pool.wait_for_slot()
            except BaseException:
                self._release_claim(None)
                raise
            if not (self.capped and ((self._claim and self._claim.void) or _supervisor.run_out(cell))):
                return
            self.release(None)  # it ran out while this call waited
            await _supervisor.admit_step(cell, self.turn)

    async def complete(self, call: ModelCall, keep: Callable[[Reply], None]) -> Reply:
        if self._drawer is None:
            keep(reply := await self.model.complete(call))
            return reply
        replies: list[Reply] = []
        with contextlib.suppress(trio.Cancelled):  # a final answer still counts. The next checkpoint raises it again
            async with plain_nursery() as self._drawer.nursery:
                replies.append(await self.model.complete(call))
                keep(replies[0])
        if not replies:
            await trio.lowlevel.checkpoint()
        return replies[0]

    def _account(self) -> Account:
        *_, top, _ = self._cell.lineage()
        return _supervisor.account_of(top)

    def note_no_price(self) -> None:
        self._account().unpriced |= {self.model.name}

    def likely_usd(self) -> Decimal | None:
        prices = self._claim.price.usd if self._claim else None, self._drawer.likely_usd() if self._drawer else None
        return max((price for price in prices if price is not None), default=None)

    async def _reserve(self, estimate: Estimate) -> None:
        prices, name = self._cell.tree.pool.prices, self.agent.name
        price = prices.get(name) or prices.setdefault(name, Price())
        self._claim = claim = Claim(self._cell.limits.spend_caps, price, estimate)
        if not claim.reserve():
            granted = trio.Event()
            claim.on_grant = granted.set
            await granted.wait()

    def release(self, charged: Estimate | None) -> None:
        self._cell.tree.pool.release_slot()
        if self._claim or self._drawer:
            self._release_claim(charged)

    def _release_claim(self, charged: Estimate | None) -> None:
        if claim := self._claim:
            self._claim = None
            claim.release(charged)
        if self._drawer:
            self._drawer.release(charged)

    def enforce(self) -> None:
        if self.capped:
            _supervisor.enforce_spend(self._cell)
            for clock in self._cell.limits.clocks:
                clock.bank()

    async def wait_for_tasks(self) -> bool:
        return self.background is not None and await self.background.wait_for_news()

    def context_for_hook(self) -> ToolContext:
        cell = self._cell
        return ToolContext(
            deps=cell.deps, agent=self.agent.name, handle_id=self.agent.id, _delegator=Delegation(cell, None, None)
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
        return self._run_with_context(call, tool, prepared) if tool._takes_context else tool._run(prepared, _NO_CONTEXT)

    async def _run_with_context(self, call: Call, tool: Tool, prepared: dict[str, Any]) -> ToolResult | None:
        cell, agent = self._cell, self.agent
        entry = Delegation(cell, call, tool, self.background)
        ctx = ToolContext(
            answer=call.own_answer,
            approval=call.gate_answer,
            deps=cell.deps,
            agent=agent.name,
            handle_id=agent.id,
            call_id=cell.call_id(call),
            _delegator=entry,
        )
        try:
            if not tool.idempotent:
                result = await tool._run(prepared, ctx)
                return None if entry.parked else result
            entry.scope = trio.CancelScope()
            with entry.scope:
                return await tool._run(prepared, ctx)
            return None
        finally:
            entry.over = True

    async def close_children(self, children: Sequence[AgentState]) -> None:
        cells = [self._cell.tree.cells[child.id] for child in children if not child.closed]
        for cell in cells:
            cell.send(Close(0, INTERRUPTED, inherited=True))
        await uninterrupted(wait_closed, *cells)

    def label(self) -> dict[str, Any]:
        return {"agent": self.agent.name, "handle_id": self.agent.id, "run_id": self._cell.tree.run_id}

    def call_id(self, call: Call) -> str:
        return self._cell.call_id(call)

    def run_metric(self, outcome: Outcome) -> dict[str, object]:
        agent = self.agent
        return {
            "event": "run",
            "model": self.model.name if hasattr(self, "model") else "",
            "turns": agent.turns,
            "tool_calls": len(agent.calls_made),
            "total_tokens": agent.total_tokens,
            "estimated_tokens": agent.estimated_tokens,
            "ms": ms_since(self._started),
            "error": outcome.text if outcome.status == "error" else None,
            "status": outcome.status,
            "limit": outcome.limit,
            "parent_call_id": self.parent_call_id(),
            "cost_usd": as_float(agent.cost_usd),
        }
