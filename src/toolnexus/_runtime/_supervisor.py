"""The supervisor: it holds turns to their budgets, by cancelling the turn scopes of the subtree that has run out."""

import trio

from .._base._budget import Budget
from .._base._callbacks import invoke, logger
from .._base._records import Admitted, Extended, OutOfCalls
from .._base._state import Outcome, Turn
from ._clock import WallClock
from ._ledger import Field, cap, tokens_left, turn_cap
from ._scheduling import fill_slots
from ._stopping import cancel_turn
from ._tree import Node

_FIELDS: dict[str, Field] = {
    "maxTurns": "max_turns",
    "maxTokens": "max_tokens",
    "maxToolCalls": "max_tool_calls",
    "maxWallMs": "max_wall_ms",
}


def run_out(node: Node) -> tuple[Node, str, float] | None:
    """The highest handle at or above this one whose tokens or time are gone, the limit, and what it spent."""
    for pool in node.token_caps:
        if tokens_left(pool.owner) <= 0:
            owner = node.run.agents[pool.owner.id]
            return owner, "maxTokens", owner.total_tokens + owner.estimated_tokens
    for clock in node.clocks:
        if not clock.left_ms():
            return clock.owner, "maxWallMs", clock.used_ms()
    return None


async def limit_reached(node: Node, *, busy: bool = True) -> str | None:
    """The limit on tokens or time that stops this node, once `on_budget` has had its say."""
    while spent := run_out(node):
        owner, limit, _ = spent
        if not await _negotiate(*spent, cap(owner, _FIELDS[limit]), node if busy else None):
            stop_subtree(owner, limit)
            return limit
    return None


async def halt(node: Node, limit: str) -> None:
    """End the turn that calls this."""
    cancel_turn(node, Outcome("incomplete", limit=limit))
    await trio.lowlevel.checkpoint()


async def admit_step(node: Node, turn: Turn) -> None:
    if limit := await limit_reached(node):
        await halt(node, limit)
    if turn.refused or (any(owner.out_of_calls for owner in node.call_caps) and not _owed_a_reply(node, turn)):
        await halt(node, "maxToolCalls")
    while turn.steps >= (most := turn_cap(node)):
        if not await _negotiate(node, "maxTurns", turn.steps, most, node):
            node.declined -= {"maxTurns"}  # this one is per wake, so the next asks again
            await halt(node, "maxTurns")


def _owed_a_reply(node: Node, turn: Turn) -> bool:
    """A delegation is a tool call. Once admitted it is not void because a later call was refused."""
    return node.kind == "delegated" and not turn.steps and not node.out_of_calls


async def admit_calls(node: Node, wanted: int) -> None:
    if limit := await limit_reached(node):
        await halt(node, limit)
    while wanted:
        room, tightest = wanted, None
        for owner in node.call_caps:
            if (left := cap(owner, "max_tool_calls") - owner.tool_calls) < room:
                room, tightest = max(left, 0), owner
        if room:
            node.record(Admitted(room))
            wanted -= room
        if tightest:
            most = cap(tightest, "max_tool_calls")
            if not await _negotiate(tightest, "maxToolCalls", tightest.tool_calls, most, node):
                node.record(Admitted(0, refused=True))
                if not tightest.out_of_calls:
                    tightest.record(OutOfCalls())
                    stop_subtree(tightest, "maxToolCalls")
                return


def enforce_tokens(node: Node) -> None:
    """After a charge, stop the others at once. With `on_budget`, the next to need tokens asks for more."""
    for pool in node.token_caps:
        if tokens_left(pool.owner) <= 0:
            owner = node.run.agents[pool.owner.id]
            if owner.options.on_budget is None or "maxTokens" in owner.declined:
                return stop_subtree(owner, "maxTokens", spare=node)


async def watch(clock: WallClock, node: Node) -> None:
    """Stop the subtree when its time is up. The clock cannot outrun a sleep, so this is never late."""
    while True:
        await clock.running.wait_value(True)
        if left := clock.left_ms():
            await trio.sleep(left / 1000)
        elif not await _negotiate(clock.owner, "maxWallMs", clock.used_ms(), cap(clock.owner, "max_wall_ms"), None):
            stop_subtree(clock.owner, "maxWallMs")
            return cancel_turn(node, Outcome("incomplete", limit="maxWallMs"))  # it may have begun after that stop


def stop_subtree(owner: Node, limit: str, spare: Node | None = None) -> None:
    """Cancel the running turns. Queued wakes then get their slots, and stop before their first model call."""
    if owner.stopped_by == limit:
        return
    owner.stopped_by = limit
    for node in owner.subtree():
        if node.kind == "map" and node.chore:
            node.cut_by = limit
            node.chore.cancel()
        turn = node.turn
        if turn is None or node is spare or (turn.final and limit != "maxWallMs"):
            continue
        if limit != "maxToolCalls" or not (turn.calls or _owed_a_reply(node, turn)):
            cancel_turn(node, Outcome("incomplete", limit=limit))


def extend(node: Node, budget: Budget) -> None:
    node.record(Extended(budget))
    node.declined, node.stopped_by = frozenset(), None
    for pool in node.token_caps:
        pool.admit_waiting()
    fill_slots(node)


async def _negotiate(owner: Node, limit: str, spent: float, most: float, waiter: Node | None) -> bool:
    """Ask `on_budget`, once for the whole subtree. True if the limit is worth another look."""
    on_budget = owner.options.on_budget
    if on_budget is None or limit in owner.declined:
        return False
    if waiter:
        waiter.busy(-1)
    try:
        if owner.negotiation is not None:
            await owner.negotiation.wait()
        else:
            event = {"limit": limit, "handle_id": owner.id, "agent": owner.name, "spent": spent, "cap": most}
            await _ask(owner, limit, event)
    finally:
        if waiter:
            waiter.busy(+1)
    return True


async def _ask(owner: Node, limit: str, event: dict[str, object]) -> None:
    assert owner.options.on_budget
    own_clocks = [clock for clock in owner.clocks if clock.owner is owner]
    owner.negotiation = done = trio.Event()
    for clock in own_clocks:
        clock.hold(True)
    try:
        more = await invoke(owner.options.on_budget, event)
        if not isinstance(more, Budget | None):
            raise TypeError(f"on_budget must return a Budget or None, not {type(more).__name__}")
    except Exception:
        logger.exception("on_budget failed for %s, which therefore stops", owner.id)
        more = None
    finally:
        owner.negotiation = None
        done.set()
        for clock in own_clocks:
            clock.hold(False)
    if more:
        extend(owner, more)
    if not (more and getattr(more, _FIELDS[limit])):
        owner.declined |= {limit}
