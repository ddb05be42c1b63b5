"""The supervisor: it holds turns to their budgets, and stops a subtree that has run out by sending `LimitReached`."""

from collections.abc import Callable

import trio

from .._actor import _messages as m
from .._budgets._clock import WallClock
from .._budgets._ledger import Cap, Field, Slots, cap, turn_cap
from .._budgets._limits import NO_LIMITS, Account
from .._journal._records import Admitted, Budgeted, Extended, OutOfCalls
from .._journal._state import AgentState, Turn
from .._util._callbacks import invoke, logger
from .._util._tasks import ki_protected
from .._values._budget import Budget
from ._tree import Cell, outer_call

_FIELDS: dict[str, Field] = {
    "maxTurns": "max_turns",
    "maxTokens": "max_tokens",
    "maxCost": "max_cost_usd",
    "maxToolCalls": "max_tool_calls",
    "maxWallMs": "max_wall_ms",
}


def request_slot(cell: Cell, effect: m.RequestSlot) -> None:
    """Turns start in arrival order, within the parent's `max_concurrent`."""
    parent, wake = _slot_holder(cell), effect.wake
    if cell.agent.is_agent and (cell.lacks_deps or cell.tree.loading):
        return cell.send(m.SlotRefused())
    if parent is None:
        return cell.send(m.SlotGranted(wake))
    slots = parent.slots = parent.slots or Slots(parent.agent)
    if slots.take():
        return cell.send(m.SlotGranted(wake))
    slots.enqueue(wake.arrival or next(cell.tree.arrivals), (cell, wake))
    cell.send(m.SlotPending())


def release_slot(cell: Cell, effect: m.ReleaseSlot) -> None:
    if (parent := _slot_holder(cell)) is None:
        return
    slots = parent.slots
    assert slots is not None
    slots.taken -= 1
    if slots.queue:
        _grant_slots(slots)


def _slot_holder(cell: Cell) -> Cell | None:
    """The handle whose `max_concurrent` counts this one. Only agents are counted."""
    if cell.parent is None or cell.agent.spawn.is_proxy or not cell.agent.is_agent:
        return None
    return cell.parent.principal


def _grant_slots(slots: Slots[tuple[Cell, m.Wake]]) -> None:
    for waiter, wake in slots.admit_waiting():
        waiter.send(m.SlotGranted(wake))


def account_of(cell: Cell) -> Account:
    cell.account = cell.account or Account()
    return cell.account


def attach_limits(top: Cell) -> None:
    """Put each handle of the subtree under its ancestors' caps and its own. No turn there may be under way."""
    for cell in top.subtree():
        cell.limits = (cell.parent.limits if cell.parent else NO_LIMITS).under(cell.agent, cell.record)


def extend(cell: Cell, budget: Budget, *, replace: bool = False) -> None:
    """Add to the caps, or replace them for work that is continued under another budget."""
    change_budget(cell, Extended(budget, replace), replace)


def change_budget(cell: Cell, record: Extended | Budgeted, replace: bool) -> None:
    cell.record(record)
    if cell.account:
        cell.account.declined, cell.account.stopped_by = frozenset(), None
    if replace:
        attach_limits(cell)
    for pool in cell.limits.spend_caps:
        pool.admit_waiting()
    if cell.slots:
        _grant_slots(cell.slots)


def run_out(cell: Cell) -> tuple[AgentState, str, float] | None:
    """The highest handle at or above this one whose tokens, money or time are gone, the limit, and what it spent."""
    for pool in cell.limits.spend_caps:
        if pool.is_spent():
            return pool.owner, pool.limit, pool.spent()
    for clock in cell.limits.clocks:
        if not clock.left_ms():
            return clock.owner, "maxWallMs", clock.used_ms()
    return None


async def limit_reached(cell: Cell, spare: Cell | None = None) -> str | None:
    """The limit on tokens, money or time that stops this handle, once `on_budget` has had its say."""
    while found := run_out(cell):
        agent, limit, spent = found
        owner = cell.tree.cells[agent.id]
        if not await _negotiate(owner, limit, spent, cap(agent, _FIELDS[limit]), cell):
            _stop_subtree(owner, limit, spare)
            return limit
    return None


async def ask_for_more(cell: Cell, pool: Cap) -> bool:
    """Ask `on_budget` about a cap that is not used up, but has no room for a reply. Return whether to try again."""
    owner = cell.tree.cells[pool.owner.id]
    return await _negotiate(owner, pool.limit, pool.spent(), cap(pool.owner, _FIELDS[pool.limit]), cell)


async def halt(cell: Cell, limit: str, text: str = "") -> None:
    """End the turn that calls this."""
    cell.send(m.LimitReached(limit, True, text))
    await trio.lowlevel.checkpoint()


async def admit_model_call(cell: Cell, turn: Turn) -> None:
    if limit := await limit_reached(cell):
        await halt(cell, limit)
    out_of_calls = any(owner.spend.out_of_calls for owner in cell.limits.call_caps)
    if turn.refused or (out_of_calls and not cell.actor.is_due_a_reply(turn)):
        await halt(cell, "maxToolCalls")
    while turn.replies >= (most := turn_cap(cell.agent)):
        if not await _negotiate(cell, "maxTurns", turn.replies, most, cell):
            account_of(cell).declined -= {"maxTurns"}  # this one is per wake, so the next asks again
            await halt(cell, "maxTurns")


async def admit_calls(cell: Cell, wanted: int) -> None:
    if not wanted and any(link.turn and link.turn.late for link in cell.agent.delegation_chain()):
        return  # a deferred call was admitted long ago. What was spent since must not use up its approval
    if limit := await limit_reached(cell):
        await halt(cell, limit)
    if await count_calls(cell, wanted, lambda count: cell.record(Admitted(count))):
        cell.record(Admitted(0, refused=True))


async def count_calls(cell: Cell, wanted: int, admit: Callable[[int], None]) -> int:
    """`admit` as many tool calls as the caps above the cell allow, which must count them. Return how many are left."""
    while wanted:
        room, tightest = wanted, None
        for agent in cell.limits.call_caps:
            if (left := cap(agent, "max_tool_calls") - agent.spend.tool_calls) < room:
                room, tightest = max(left, 0), agent
        if room:
            admit(room)
            wanted -= room
        if tightest:
            owner = cell.tree.cells[tightest.id]
            if not await _negotiate(
                owner, "maxToolCalls", tightest.spend.tool_calls, cap(tightest, "max_tool_calls"), cell
            ):
                if not tightest.spend.out_of_calls:
                    owner.record(OutOfCalls())
                    _stop_subtree(owner, "maxToolCalls")
                break
    return wanted


async def stop_for_allowance(cell: Cell, name: str, only_own_turn: bool) -> None:
    """Stop the handles that use the allowance in this turn's run or map. Other runs stop at their next model call."""
    *lineage, root = cell.lineage()
    holders = [each for each in (*lineage, root) if any(allowance.name == name for allowance in each.allowances)]
    top = lineage[-1] if not holders or holders[-1] is root else holders[-1]
    stop = m.LimitReached("allowance", text=f"the allowance {name!r} is spent")
    if not only_own_turn:
        _send_to_subtree(top, stop)
    await halt(cell, stop.limit, stop.text)


def enforce_spend(cell: Cell) -> None:
    """After a charge uses up a cap, stop the other turns at once.

    With `on_budget`, the next call asks for more instead.
    """
    for pool in cell.limits.spend_caps:
        if pool.is_spent():
            owner = cell.tree.cells[pool.owner.id]
            if owner.options.on_budget is None or pool.limit in account_of(owner).declined:
                return _stop_subtree(owner, pool.limit, spare=cell)


@ki_protected
async def watch(clock: WallClock, cell: Cell) -> None:
    """Stop the subtree when its time is up. The clock cannot outrun a sleep, so this is never late."""
    owner = cell.tree.cells[clock.owner.id]
    while True:
        await clock.running.wait_value(True)
        if left := clock.left_ms():
            await trio.sleep(left / 1000)
        elif not await _negotiate(owner, "maxWallMs", clock.used_ms(), cap(clock.owner, "max_wall_ms"), None):
            _stop_subtree(owner, "maxWallMs")
            return cell.send(m.LimitReached("maxWallMs", own=True))  # it may have begun after that stop


def _stop_subtree(owner: Cell, limit: str, spare: Cell | None = None) -> None:
    account = account_of(owner)
    if account.stopped_by != limit:
        account.stopped_by = limit
        _send_to_subtree(owner, m.LimitReached(limit), spare)


def _send_to_subtree(owner: Cell, stop: m.LimitReached, spare: Cell | None = None) -> None:
    cells = [cell for cell in owner.subtree() if not cell.agent.closed and cell is not spare]
    owner.tree.deliver([(cell, stop) for cell in cells])


async def _negotiate(owner: Cell, limit: str, spent: float, most: float, waiter: Cell | None) -> bool:
    """Ask `on_budget`, once for the whole subtree. Return whether the limit should be checked again."""
    account = account_of(owner)
    if owner.options.on_budget is None or limit in account.declined:
        return False
    if waiter:
        waiter.busy(-1)
    try:
        if account.negotiation is not None:
            await account.negotiation.wait()
        else:
            agent = owner.agent
            await _ask(owner, limit, {"handle_id": agent.id, "agent": agent.speaker_name, "spent": spent, "cap": most})
    finally:
        if waiter:
            waiter.busy(+1)
    return True


async def _ask(owner: Cell, limit: str, event: dict[str, object]) -> None:
    assert owner.options.on_budget
    account = account_of(owner)
    own_clocks = [clock for clock in owner.limits.clocks if clock.owner is owner.agent]
    account.negotiation = done = trio.Event()
    for clock in own_clocks:
        clock.hold(True)
    before = outer_call.set(None)  # a run that it starts must not wait under the very cap that it decides on
    try:
        if owner.tree.writer:  # it may wait for a person, and the reply that led here must outlast a kill meanwhile
            await owner.tree.writer.flush(report=False)
        more = await invoke(owner.options.on_budget, {"limit": limit, **event})
        if not isinstance(more, Budget | None):
            raise TypeError(f"on_budget must return a Budget or None, not {type(more).__name__}")
    except Exception:
        logger.exception("on_budget failed for %s, which therefore stops", owner.agent.id)
        more = None
    finally:
        outer_call.reset(before)
        account.negotiation = None
        done.set()
        for clock in own_clocks:
            clock.hold(False)
    if more:
        extend(owner, more)
    if not (more and getattr(more, _FIELDS[limit])):
        account.declined |= {limit}
