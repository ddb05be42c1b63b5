"""One turn's model calls under caps and allowances: reserve, call, charge, and ask again for a reply that was cut."""

import contextlib
import functools
from collections.abc import Callable
from decimal import Decimal

import trio

from .._budgets._ledger import Claim
from .._budgets._limits import Account
from .._journal._records import Admitted, InFlight, NestedWork, Record, Replied, Spent
from .._journal._state import Turn
from .._journal._state_parts import ZERO
from .._turn._context import no_price
from .._util._tasks import plain_nursery
from .._values._budget import Estimate
from .._values._model import EXACT, Model, ModelCall, Reply, Usage
from .._values._quote import CostHistory, Demand, Quote
from . import _supervisor
from ._allowances import drawers_for
from ._nesting import OuterCall
from ._tree import Cell, Tree, outer_call


class _Hold:
    """One attempt's reservation under the caps above a cell. Its methods run on that cell's loop."""

    def __init__(self, cell: Cell, quote: Quote) -> None:
        self._cell, self._quote = cell, quote
        self._claim: Claim | None = None
        self._in_flight: Estimate | None = None

    async def take(self, spare: Cell | None = None) -> str | None:
        """Wait for room. Return the limit that leaves none, if there is one."""
        cell = self._cell
        while not (limit := await _supervisor.limit_reached(cell, spare)):
            self._claim = claim = Claim(cell.limits.spend_caps, cell.agent, self._quote)
            if not claim.reserve():
                granted = trio.Event()
                claim.on_grant = granted.set
                await granted.wait()
            if not (claim.void or claim.too_small):
                break
            claim.release()
            if claim.too_small and not claim.void and not await _supervisor.ask_for_more(cell, claim.too_small):
                return claim.too_small.limit
        return limit

    async def save(self) -> None:
        """Store the call's estimate before it leaves, for `charge_lost_calls`."""
        if journal := self._cell.tree.journal:
            self._in_flight = self._quote.likely()
            self._cell.record(InFlight(self._in_flight.tokens, self._in_flight.usd or ZERO))
            await journal.flush()

    def release(self) -> None:
        if cost := self._in_flight:
            self._cell.record(InFlight(-cost.tokens, EXACT.minus(cost.usd or ZERO)))
        if self._claim:
            self._claim.release()


def charge_lost_calls(tree: Tree) -> None:
    """Charge a restored run for the calls that were in flight when its process died, as the provider may have."""
    for cell in tree.cells.values():
        if lost := cell.agent.spend.in_flight:
            cell.record(InFlight(-lost.tokens, EXACT.minus(lost.usd or ZERO)))
            cell.record(Spent(None, lost.tokens, lost.usd or ZERO))


class Spending:
    """Made only for a turn that has a cap on tokens or dollars or an allowance, or that runs inside a tool call."""

    def __init__(self, cell: Cell, turn: Turn) -> None:
        self._cell, self._turn = cell, turn
        self.outer_calls: list[OuterCall] = []  # the outermost first
        call = cell.tree.pool.outer_call
        if call and not (call.returned and cell.tree.thread):  # else the host resumes the run, after the tool
            while call:
                self.outer_calls.insert(0, call)
                call = call.cell.tree.pool.outer_call
        self._payers = [*(call.cell for call in self.outer_calls), cell]
        self._drawers = drawers_for(self._payers) if any(each.tree.has_allowances for each in self._payers) else []
        caps = [each for payer in self._payers for each in payer.limits.spend_caps]
        self.reserves = bool(caps or self._drawers)
        self.needs_price = any(each.in_dollars for each in caps) or any(
            allowance.max_cost_usd is not None for drawer in self._drawers for allowance in drawer.allowances
        )
        self._quote: Quote | None = None
        self._releases: list[Callable[[], None]] = []
        self._nursery: trio.Nursery | None = None  # around a model call, for `release`, which cannot wait

    async def complete(self, model: Model, call: ModelCall, keep: Callable[[Reply], None]) -> Reply:
        before = outer_call.set(None)  # a run that the model starts would wait for the room that this call holds
        try:
            if not self._drawers:
                keep(reply := await model.complete(call))
                return reply
            replies: list[Reply] = []
            with contextlib.suppress(trio.Cancelled):  # a final answer still counts. The next checkpoint raises again
                async with plain_nursery() as self._nursery:
                    replies.append(await model.complete(call))
                    keep(replies[0])
            if not replies:
                await trio.lowlevel.checkpoint()
            return replies[0]
        finally:
            outer_call.reset(before)

    async def acquire(self, model: str, demand: Demand, cut_text: str, batched: bool) -> int:
        """Reserve the attempt's cost, and take a model slot. See `ModelCall.acquire`."""
        cell = self._cell
        while True:
            quote, has_slot = Quote(demand, self._histories(model)), False
            self._quote = quote
            try:
                holds = await self._reserve(quote, cut_text)
                if self.needs_price and demand.rates is None and model in self._account().unpriced:
                    raise no_price(model)
                if batched:
                    return 0 if demand.own_limit else quote.limit
                await cell.tree.pool.take_slot()
                has_slot = True
                if not _supervisor.run_out(cell):
                    for call, hold in holds:
                        await (call.run(hold.save) if call else hold.save())
                    return 0 if demand.own_limit else quote.limit
            except BaseException:
                if has_slot:
                    cell.tree.pool.release_slot()
                self.release(None, None)
                raise
            cell.tree.pool.release_slot()  # a cap ran out while this call waited
            self.release(None, None)
            await _supervisor.admit_model_call(cell, self._turn)

    async def _reserve(self, quote: Quote, cut_text: str) -> list[tuple[OuterCall | None, _Hold]]:
        """From the outside in, so that no two calls wait for what the other holds."""
        holds = []
        for call, payer in zip([*self.outer_calls, None], self._payers, strict=True):
            if payer.limits.spend_caps:
                holds.append((call, hold := _Hold(payer, quote)))
                self._releases.append(functools.partial(call.soon, hold.release) if call else hold.release)
                if limit := await (call.run(hold.take) if call else hold.take(spare=payer)):
                    await _supervisor.halt(self._cell, limit, cut_text)
        for drawer in self._drawers:
            if spent := await drawer.reserve(quote):
                await _supervisor.stop_for_allowance(self._cell, spent, only_own_turn=bool(quote.demand.cut_at))
        return holds

    def _histories(self, model: str) -> list[CostHistory]:
        name, options = self._cell.agent.speaker_name, self._cell.options
        caller = name, model, getattr(options.in_process, "__qualname__", None), options.llm and options.llm.base_url
        found = [history for drawer in self._drawers for history in drawer.histories(caller)]
        for payer in self._payers:
            if payer.limits.spend_caps:
                found.append(payer.tree.pool.prices.setdefault(caller, CostHistory()))
        return found

    def release(self, charged: Estimate | None, usage: Usage | None) -> None:
        if charged and self._quote:
            for history in self._quote.histories:
                history.note(self._quote.demand, charged, usage)
        while self._releases:
            self._releases.pop()()
        for drawer in self._drawers:
            assert self._nursery is not None
            drawer.release(charged, self._nursery)

    def _account(self) -> Account:
        *_, top, _ = self._cell.lineage()
        return _supervisor.account_of(top)

    def note_no_price(self, model: str) -> None:
        self._account().unpriced |= {model}

    def likely_usd(self) -> Decimal | None:
        return self._quote.history.most_usd if self._quote else None

    # For a run inside a tool call.

    def record(self, record: Record) -> None:
        """Record a step of the turn, and charge the callers for it."""
        self._cell.record(record)
        match record:
            case Spent():
                work = NestedWork(record.usage, record.estimated, record.estimated_usd)
            case Replied(unbilled=True):
                work = NestedWork(unbilled=True)
            case _:
                return
        for call in self.outer_calls:
            call.soon(_charge, call, work)

    async def check_outer_calls(self) -> None:
        for call in self.outer_calls:
            if limit := await call.run(_supervisor.limit_reached, call.cell):
                await _supervisor.halt(self._cell, limit)

    async def admit_calls(self, wanted: int) -> None:
        await self.check_outer_calls()
        allowed = wanted
        for call in reversed(self.outer_calls):
            allowed -= await call.run(_count_calls, call.cell, allowed)
        await _supervisor.admit_calls(self._cell, allowed)
        if allowed < wanted:
            self._cell.record(Admitted(0, refused=True))


def _charge(call: OuterCall, work: NestedWork) -> None:
    call.cell.record(work)
    if not call.is_over:
        _supervisor.enforce_spend(call.cell)


async def _count_calls(cell: Cell, wanted: int) -> int:
    return await _supervisor.count_calls(cell, wanted, lambda count: cell.record(NestedWork(tool_calls=count)))
