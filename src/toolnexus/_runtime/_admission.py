"""What the verbs check before they take effect. Each error says what to do instead."""

import threading
from collections.abc import Iterable
from typing import Any, Protocol

from .._base._errors import ConfigError, HandleStateError, SpawnError, UnknownRequest, refuse_unknown
from .._base._results import Answer
from .._base._state import Call
from .._turn._approval import answered
from .._turn._definition import AgentDef
from ._handle import Handle, Ticket, handle_of
from ._mailbox import Flush
from ._result import OutputT
from ._scheduling import stir
from ._stopping import why_stopped
from ._tree import Job, Node, Tree, jobs_around_here


class AgentLike(Protocol[OutputT]):
    """An `Agent`."""

    @property
    def name(self) -> str: ...

    @property
    def output(self) -> type[OutputT] | None: ...

    def registry(self) -> dict[str, AgentDef]: ...


def open_node(tree: Tree, handle: Handle) -> Node:
    """Every verb starts here."""
    node = node_of(handle)
    if node.run is not tree:
        raise HandleStateError(f"{node.id} belongs to another runtime")
    if tree.thread is None:
        raise HandleStateError("the runtime is not open: use it inside `async with`, or answer with resume()")
    if tree.thread != threading.get_ident():
        raise HandleStateError("a verb was called from another thread: use trio.from_thread.run_sync(verb, ...)")
    if tree.journal and not tree.flush_asked:
        tree.flush_asked = True
        tree.root.send(Flush())
    return node


def open_agent(tree: Tree, handle: Handle) -> Node:
    node = open_node(tree, handle)
    if node.closed or node.closing:
        raise HandleStateError(f"{node.id} is closed")
    if node.kind in ("root", "map"):
        raise HandleStateError(f"{node.id} is no agent: spawn one under the root")
    return node


def definition_of(tree: Tree, agent: str | AgentLike[Any]) -> AgentDef:
    registry = tree.registry
    if isinstance(agent, str):
        try:
            refuse_unknown("agent", [agent], registry)
        except ConfigError as error:
            why = str(error) if registry else f"unknown agent {agent!r}: the registry is empty"
            raise SpawnError(why) from None
        return registry[agent]
    if not hasattr(agent, "registry"):
        raise ConfigError(f"expected an Agent or its name, not {type(agent).__name__}")
    known = registry.get(agent.name)
    return known if known and known.source is agent else agent.registry()[agent.name]


def job_to_await(tree: Tree, what: Ticket | Handle) -> Job:
    """The job to wait for. Raises if that wait could never end."""
    if isinstance(what, Ticket):
        job = what._job
    elif (node := node_of(what)).waiting:
        job = node.waiting[-1]
    elif node.held or node.job or node.last_result():
        job = node.current_or_last()
    else:
        raise HandleStateError(f"{node.id} has never been woken, so there is nothing to wait for")
    if job.result is None:
        open_node(tree, handle_of(job.node))
        if any(around.node is job.node for around in jobs_around_here()):
            raise HandleStateError(f"waiting for {job.node.id} from inside its own turn would never end")
    return job


def can_be_answered(node: Node, call: Call) -> bool:
    """Whether the call's request is the host's. A turn that was stopped can still open one before it unwinds."""
    return not (call.inline or node.closing == "close" or why_stopped(node))


def file_answers(tree: Tree, answers: Iterable[Answer]) -> list[Node]:
    """File all of the answers or none. Return their topmost handles."""
    open_node(tree, handle_of(tree.root))
    requests, found = tree.requests, {}
    for answer in answers:
        if not isinstance(answer, Answer):
            raise ConfigError(f"expected an Answer, not {type(answer).__name__}")
        node, asker = requests.get(answer.id, (None, None))
        if node is None or asker is None or not can_be_answered(node, asker) or answer.id in found:
            raise UnknownRequest(f"request {answer.id!r} is not open: it is unknown, withdrawn or answered")
        if node.closing:
            raise HandleStateError("the runtime is being left: answer with resume() once it has been")
        check_deps(node)
        found[answer.id] = node, asker, answer
    if not found:
        raise ConfigError("resume needs at least one answer")
    tops = []
    for node, asker, answer in found.values():
        assert asker.request is not None
        node.record(answered(asker.request, answer))
        asker.ready = True
        tops.append(stir(node))
    return tops


def node_of(handle: Handle) -> Node:
    if not isinstance(handle, Handle):
        raise ConfigError(f"expected a Handle, not {type(handle).__name__}; AgentRuntime.get gives the one for an id")
    return handle._node


def in_on_spawn(node: Node) -> bool:
    return not node.greeted and node.greeting is not None and any(job.node is node for job in jobs_around_here())


def check_deps(node: Node) -> None:
    if node.lacks_deps:
        owner = next(above for above in node.lineage() if above.has_deps)
        raise HandleStateError(f"{owner.id} had deps, which no store holds: supply them with set_deps")
