"""What the host holds: read-only views of the tree."""

from typing import Any

import attrs
import msgspec

from .._base._budget import Budget
from .._base._callbacks import invoke
from .._base._inbox import InboxItem
from .._base._state import State
from ._ledger import own_caps
from ._result import TaskResult
from ._tree import Job, Node


class Handle:
    """One spawned agent. It always shows the present, and stays readable after the runtime has forgotten it."""

    __slots__ = ("__weakref__", "_node")

    def __init__(self, node: Node) -> None:
        self._node = node

    def __repr__(self) -> str:
        return f"<Handle {self.id} {self.state}>"

    @property
    def id(self) -> str:
        return self._node.id

    @property
    def state(self) -> State:
        return self._node.state

    @property
    def parent(self) -> "Handle | None":
        return handle_of(self._node.parent) if self._node.parent else None

    @property
    def children(self) -> list["Handle"]:
        return [handle_of(child) for child in self._node.children.values()]

    @property
    def inbox(self) -> list[InboxItem]:
        return [item for item, _ in self._node.inbox]

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the transcript, in OpenAI's chat shape."""
        return list(msgspec.to_builtins(self._node.messages))

    @property
    def last_result(self) -> TaskResult[Any] | None:
        return self._node.last_result()


def handle_of(node: Node) -> Handle:
    if node.handle is None:
        node.handle = Handle(node)
    return node.handle


async def call_with_handle(node: Node, callback: Any, *args: Any) -> None:
    """Call a handle's `on_spawn` or `on_close`, so that the verbs know that they are used from inside it."""
    job = Job(node)
    token = job.enter()
    try:
        await invoke(callback, handle_of(node), *args)
    finally:
        job.leave(token)


class Ticket:
    """One wake. Give it to `AgentRuntime.wait`."""

    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = job

    def __repr__(self) -> str:
        return f"<Ticket for {self._job.node.id}>"


@attrs.frozen(kw_only=True)
class HandleView:
    """A handle at one moment. `tokens` and `tool_calls` count its subtree; `status` is its last result's.

    `budget` has the caps that are set on this handle itself, extensions included.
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


def view_of(node: Node) -> HandleView:
    return HandleView(
        id=node.id,
        agent=node.name,
        parent_id=node.parent.id if node.parent else None,
        state=node.state,
        status=node.outcome.status if node.outcome else None,
        turns=node.turns,
        tokens=node.total_tokens,
        own_tokens=node.own_tokens,
        estimated_tokens=node.estimated_tokens,
        tool_calls=node.tool_calls,
        inbox=len(node.inbox),
        budget=own_caps(node),
    )
