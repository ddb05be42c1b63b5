"""A run's agents as a tree, with what each is doing and has spent: the one fold of events, for terminals and pages."""

from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Generic, Self, TypeVar

import attrs

from .. import ProviderError, Request, agents
from ..stores import RunInfo, StoredHandle

UNDER_WAY = ("running", "queued", "pending")


def is_workflows_question(request: Request) -> bool:
    """Whether it comes from `flow.ask`, and so from no tool."""
    return request.tool == "ask" and not request.args


def is_wait(name: str, id: str) -> bool:
    """Whether a call is a workflow's step that only waits, and so counts as no tool call."""
    return name in ("ask", "sleep", "receive") and id.removeprefix("step").isdigit()


def code_of(name: str, args: object) -> str | None:
    """The script, if a call runs one."""
    code = args.get("code") if name == "run_script" and isinstance(args, dict) and len(args) == 1 else None
    return code if isinstance(code, str) else None


def is_script(handle: StoredHandle) -> bool:
    """An agent may have that name too, and has no steps."""
    return handle.agent == "script" and bool(handle.steps) and handle.steps[0].kind == "now"


@attrs.define
class Spend:
    """The spend of an agent's subtree. `cost_usd` is `None` once a call had no price."""

    tokens: int = 0
    estimated_tokens: int = 0
    cost_usd: Decimal | None = Decimal(0)
    estimated_usd: Decimal = Decimal(0)
    tool_calls: int = 0

    def add(self, usage: agents.UsageEvent) -> None:
        self.tokens += usage.total_tokens
        self.estimated_tokens += usage.estimated_tokens
        self.estimated_usd += usage.estimated_usd
        if (usage.total_tokens or usage.cost_usd) and self.cost_usd is not None:
            self.cost_usd = None if usage.cost_usd is None else self.cost_usd + usage.cost_usd


@attrs.define(eq=False)
class Node:
    """One agent. `status` is one of `UNDER_WAY`, "cut off", "idle", or that of its last result."""

    id: str
    agent: str
    parent: Self | None = attrs.field(repr=False)
    children: list[Self] = attrs.Factory(list)
    status: str = "queued"
    speaker: str = ""  # the agent that has it now, which after a handoff is not `agent`
    prompt: str = ""
    limit: str | None = None  # that its last turn met
    error: str = ""  # the text of the error that ended its last turn
    refusal: str = ""  # the reason of a check that blocked its last turn
    is_model_error: bool = False
    is_script: bool = False  # then its prompt is its code
    progress: str = ""  # the latest of a workflow or a script, while that is under way
    spend: Spend = attrs.Factory(Spend)
    calls: dict[str, agents.ToolCallEvent] = attrs.Factory(dict)  # those under way, by `call_id`
    tools_used: Counter[str] = attrs.Factory(Counter)

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]

    @property
    def successor(self) -> str:
        """The agent that has taken over from its first one, if any."""
        return "" if self.speaker == self.agent else self.speaker

    def lineage(self) -> Iterator[Self]:
        node: Self | None = self
        while node:
            yield node
            node = node.parent

    def subtree(self) -> Iterator[Self]:
        """Each parent before its children."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children)


N = TypeVar("N", bound=Node)


class AgentTree(Generic[N]):
    """`restore` sets a node from a store, and `apply` moves it on. A subclass keeps more in a `kind` of its own."""

    def __init__(self, kind: type[N]) -> None:
        self._kind: Callable[..., N] = kind
        self.root = kind("root", "root", None)
        self.nodes = {"root": self.root}

    def node(self, handle_id: str) -> N:
        """A restored handle was spawned before anyone listened, so any event may be its first."""
        if handle_id not in self.nodes:
            above, _, name = handle_id.rpartition("/")
            parent = self.node(above)
            self.nodes[handle_id] = self._kind(handle_id, name.rpartition(".")[0], parent)
            parent.children.append(self.nodes[handle_id])
        return self.nodes[handle_id]

    def restore(self, run: RunInfo, handle: StoredHandle) -> N:
        node = self.node(handle.id)
        node.agent, node.speaker, node.prompt = handle.agent, handle.speaker, handle.prompt or ""
        node.is_script = is_script(handle)
        if handle.state in ("running", "queued"):
            node.status = handle.state if run.owned else "cut off"
        elif handle.state == "suspended":
            node.status = "pending"
        else:
            node.status = "idle" if handle.status == "pending" else handle.status or handle.state
            node.limit, node.error = handle.limit, handle.text if handle.status == "error" else ""
            node.refusal = handle.text if handle.limit == "blocked" else ""
            node.is_model_error = handle.error == ProviderError.__name__
        node.spend = Spend(
            handle.total_tokens, handle.estimated_tokens, handle.cost_usd, handle.estimated_usd, handle.tool_calls
        )
        return node

    def apply(self, event: agents.Event) -> None:
        node = self.node(event.handle_id)
        node.speaker = event.to if isinstance(event, agents.HandoffEvent) else event.agent
        match event:
            case agents.SpawnedEvent(call_id=str(call_id)) if call := self.node(event.parent_id).calls.get(call_id):
                code = code_of(call.name, call.args)
                node.is_script, node.prompt = code is not None, code or str(call.args.get("prompt", ""))
            case agents.ProgressEvent(call_id=""):
                node.progress = event.delta
            case agents.StateEvent(new="running" | "queued"):
                node.status, node.limit, node.error = event.new, None, ""
            case agents.StateEvent(new="suspended"):
                node.status = "pending"
            case agents.ToolCallEvent():
                node.calls[event.call_id] = event
                node.tools_used[event.name] += 1
                self._count_calls(node, 0 if is_wait(event.name, event.id) else +1)
            case agents.ToolResultEvent(result=result):
                node.calls.pop(event.call_id, None)
                if result.is_error and result.output.startswith("not run: the budget"):  # as the cap counts
                    self._count_calls(node, -1)
            case agents.UsageEvent():
                for payer in node.lineage():
                    payer.spend.add(event)
            case agents.DoneEvent(result=result):
                node.status, node.limit = result.status, result.limit
                node.progress = node.progress if result.status == "pending" else ""
                node.error = result.text if result.status == "error" else ""
                node.refusal = result.text if result.limit == "blocked" else ""
                node.is_model_error = isinstance(result.error, ProviderError)

    def _count_calls(self, node: N, change: int) -> None:
        for payer in node.lineage():
            payer.spend.tool_calls += change
