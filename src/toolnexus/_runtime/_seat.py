"""The runtime as one turn sees it. `_turn/_seat.py` says what each method is for."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio

from .._base._context import ToolContext
from .._base._messages import Model
from .._base._records import Admitted
from .._base._results import ToolResult
from .._base._state import Call, Turn
from ..tools import Tool
from . import _supervisor
from ._delegation import Delegation
from ._events import RetryEvent, TextEvent
from ._farewell import farewell
from ._ledger import Claim, Price, turn_cap
from ._states import move
from ._stopping import INTERRUPTED, dismiss
from ._tree import Node


class LiveSeat:
    model: Model
    _claim: Claim | None = None
    _asking = 0

    def __init__(self, node: Node, turn: Turn, attend: Callable[[Node], Awaitable[object]]) -> None:
        assert node.setup is not None
        self.agent = node
        self.setup = node.setup
        self.record = node.record
        self.durable = node.run.journal is not None
        self.deltas: list[str] = []
        self.started = trio.current_time() if node.setup.on_metric else 0.0
        self._turn = turn
        self._attend = attend
        self._capped = bool(node.token_caps or node.clocks or node.call_caps)
        self._turn_cap = turn_cap(node)

    @property
    def listening(self) -> bool:
        return bool(self.agent.run.listeners) and any(node.listeners for node in self.agent.lineage())

    async def flush(self) -> None:
        assert self.agent.run.journal is not None
        await self.agent.run.journal.flush()

    def emit_text(self, delta: str) -> None:
        self.agent.emit(TextEvent(self.agent.id, self.agent.name, delta))

    def emit_retry(self, error: Exception, delay: float) -> None:
        self.agent.emit(RetryEvent(self.agent.id, self.agent.name, error, delay * 1000))

    async def admit_step(self) -> None:
        if self._capped or self._turn.steps >= self._turn_cap:
            await _supervisor.admit_step(self.agent, self._turn)

    async def admit_calls(self, wanted: int) -> None:
        if self._capped:
            await _supervisor.admit_calls(self.agent, wanted)
        elif wanted:
            self.record(Admitted(wanted))

    async def acquire(self, prompt_tokens: int, max_output_tokens: int | None) -> None:
        node, tree = self.agent, self.agent.run
        while True:
            has_slot = False
            try:
                if node.token_caps:
                    await self._reserve(prompt_tokens, max_output_tokens)
                if tree.free_slots:
                    tree.free_slots -= 1
                else:
                    await tree.slot_queue.park()
                has_slot = True
                await trio.lowlevel.checkpoint_if_cancelled()
            except BaseException:
                self.release(None, has_slot)
                raise
            if not (self._capped and ((self._claim and self._claim.void) or _supervisor.run_out(node))):
                return
            self.release(None)  # it ran out while this call waited
            await _supervisor.admit_step(node, self._turn)

    async def _reserve(self, prompt_tokens: int, max_output_tokens: int | None) -> None:
        prices, name = self.agent.run.prices, self.agent.name
        price = prices.get(name) or prices.setdefault(name, Price())
        self._claim = claim = Claim(self.agent.token_caps, price, prompt_tokens, max_output_tokens)
        if not claim.reserve():
            granted = trio.Event()
            claim.on_grant = granted.set
            await granted.wait()

    def release(self, cost: int | None, has_slot: bool = True) -> None:
        tree = self.agent.run
        if has_slot and not (tree.slot_queue and tree.slot_queue.unpark()):
            tree.free_slots += 1
        if claim := self._claim:
            self._claim = None
            claim.release(cost)

    def enforce(self) -> None:
        if self._capped:
            _supervisor.enforce_tokens(self.agent)
            for clock in self.agent.clocks:
                clock.bank()

    def busy(self, change: int) -> None:
        self.agent.busy(change)

    def asking(self, change: int) -> None:
        self._asking += change
        self.busy(-change)
        if self._turn.stop is None:
            move(self.agent, "suspended" if self._asking else "running")

    async def run_tool(self, call: Call, tool: Tool, prepared: dict[str, Any]) -> ToolResult | None:
        node = self.agent
        entry = Delegation(node, call, tool, self._attend)
        ctx = ToolContext(
            answer=call.own_answer,
            deps=node.deps,
            agent=node.name,
            handle_id=node.id,
            call_id=node.call_id(call),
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

    async def dismiss(self, children: Sequence[Any]) -> None:
        closed: list[Node] = []
        dismiss(children, INTERRUPTED, closed)
        await farewell(closed)

    def label(self) -> dict[str, Any]:
        return {"agent": self.agent.name, "handle_id": self.agent.id, "run_id": self.agent.run.run_id}

    def call_id(self, call: Call) -> str:
        return self.agent.call_id(call)
