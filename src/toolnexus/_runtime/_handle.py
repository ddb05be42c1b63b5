"""Read-only views of the tree, for the host: `Handle`, `Ticket` and `HandleView`."""

from decimal import Decimal
from typing import Any

import attrs
import msgspec

from .._actor._messages import Wake
from .._budgets._ledger import own_caps
from .._definitions._result import TaskResult
from .._journal._state import AgentState, State
from .._util._tasks import ki_protected
from .._values._budget import Budget
from .._values._inbox import InboxItem
from ._tree import Cell


@ki_protected
class Handle:
    """One running instance of an agent. Control it through the methods of `AgentRuntime`.

    The properties always show the current state. They stay readable after the runtime has dropped a closed handle.
    """

    __slots__ = ("__weakref__", "_cell")

    def __init__(self, cell: Cell) -> None:
        self._cell, cell.tree.is_shared = cell, True

    def __repr__(self) -> str:
        return f"<Handle {self.id} {self.state}>"

    @property
    def id(self) -> str:
        """The handle's path in the tree, such as `root/lead.1/reader.3`."""
        return self._cell.agent.id

    @property
    def state(self) -> State:
        """One of `idle`, `queued`, `running`, `suspended` and `closed`."""
        return self._cell.actor.state

    @property
    def parent(self) -> "Handle | None":
        """The parent handle, or `None` for the root."""
        return handle_of(self._cell.parent) if self._cell.parent else None

    @property
    def children(self) -> list["Handle"]:
        """The handle's children, including the closed ones that the runtime still keeps."""
        return [handle_of(self._cell.tree.cells[id]) for id in self._cell.agent.children]

    @property
    def inbox(self) -> list[InboxItem]:
        """The inbox items that the agent has not read yet."""
        return [item for item, _ in self._cell.agent.inbox]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the transcript, in OpenAI's chat shape."""
        return list(msgspec.to_builtins(self._cell.agent.transcript.messages))

    @property
    def last_result(self) -> TaskResult[Any] | None:
        """The handle's latest result, or `None` if it has had none."""
        return self._cell.last_result()


def handle_of(cell: Cell) -> Handle:
    handle: Handle = cell.handle or Handle(cell)
    cell.handle = handle
    return handle


class Ticket:
    """Identifies one wake. `AgentRuntime.wake` returns a ticket; pass it to `AgentRuntime.wait` to get the result."""

    __slots__ = ("_cell", "_wake")

    def __init__(self, cell: Cell, wake: Wake) -> None:
        self._cell, self._wake = cell, wake

    def __repr__(self) -> str:
        return f"<Ticket for {self._cell.agent.id}>"


@attrs.frozen(kw_only=True)
class HandleView:
    """A snapshot of a handle, from `AgentRuntime.inspect` or `AgentRuntime.list`.

    `agent` is the agent that has the handle now, which a handoff changes.
    `tokens`, `cost_usd` and `tool_calls` count the handle's subtree. `status` is the status of its last result.
    `budget` has the caps that are set on this handle itself, including extensions. `due` is when its parked turn
    can next go on by itself, as a sleep or a timeout ends, in seconds since the epoch.
    """

    id: str
    agent: str
    parent_id: str | None
    state: State
    status: str | None
    turns: int
    tokens: int
    own_tokens: int
    estimated_tokens: int
    tool_calls: int
    inbox: int
    budget: Budget
    cost_usd: Decimal | None = None
    due: float | None = None


def view_of(cell: Cell) -> HandleView:
    return view_of_state(cell.agent, cell.actor.state)


def view_of_state(agent: AgentState, state: State) -> HandleView:
    times = [each.request.expires_at for each in agent.turn.requests] if agent.turn and agent.parked else []
    return HandleView(
        id=agent.id,
        agent=agent.next_speaker_name,
        parent_id=agent.parent.id if agent.parent else None,
        state=state,
        status=agent.outcome.status if agent.outcome else None,
        turns=agent.spend.turns,
        tokens=agent.spend.total_tokens,
        own_tokens=agent.spend.own_tokens,
        estimated_tokens=agent.spend.estimated_tokens,
        tool_calls=agent.spend.tool_calls,
        inbox=len(agent.inbox),
        budget=own_caps(agent),
        cost_usd=agent.spend.cost_usd,
        due=min(filter(None, times), default=None),
    )
