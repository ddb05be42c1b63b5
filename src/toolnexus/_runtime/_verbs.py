"""What the verbs check before they send their message. An actor checks the rest. Each error says what to do instead."""

import functools
import threading
from collections.abc import Iterable
from typing import Any, Protocol

from .._actor import _messages as m
from .._actor._machine import unknown_request
from .._definitions._definition import AgentDef
from .._definitions._result import OutputT
from .._journal._records import Detached
from .._journal._state import is_for_host
from .._turn._approval import NO_LONGER_FITS, answered
from .._turn._order import order_of
from .._util._tasks import ki_protected
from .._values._errors import ConfigError, HandleStateError, InvalidArguments, SpawnError, refuse_unknown
from .._values._results import Answer
from ._expiry import decline_expired
from ._handle import Handle, Ticket, handle_of
from ._restoring import missing_tool
from ._scheduling import HandleScope, start_task
from ._tree import Cell, Tree


class AgentLike(Protocol[OutputT]):
    """An `Agent`."""

    @property
    def name(self) -> str: ...

    @property
    def output(self) -> type[OutputT] | None: ...

    def registry(self) -> dict[str, AgentDef]: ...


def open_cell(tree: Tree, handle: Handle) -> Cell:
    """Return the handle's cell, after the checks with which every verb starts."""
    cell = cell_of(handle)
    if cell.tree is not tree:
        raise HandleStateError(f"{cell.agent.id} belongs to another runtime")
    if tree.thread is None:
        raise HandleStateError("the runtime is not open: use it inside `async with`, or answer with resume()")
    if tree.thread != threading.get_ident():
        raise HandleStateError("a verb was called from another thread: use trio.from_thread.run_sync(verb, ...)")
    if tree.journal and not tree.flush_asked and tree.root.task_group and tree.root.task_group.nursery:
        tree.flush_asked = True
        start_task(tree.root, functools.partial(_flush_verbs, tree), "flush")
    return cell


@ki_protected
async def _flush_verbs(tree: Tree) -> None:
    """Write down the verbs of this pass of the scheduler, whether or not anybody waits for that."""
    tree.flush_asked = False
    if tree.journal:
        await tree.journal.flush(report=False)


def cell_of(handle: Handle) -> Cell:
    if not isinstance(handle, Handle):
        raise ConfigError(f"expected a Handle, not {type(handle).__name__}; AgentRuntime.get gives the one for an id")
    return handle._cell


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


def ticket_for(tree: Tree, what: Ticket | Handle, *, current: bool = False) -> Ticket:
    """The wake to wait for: a handle's latest or, with `current`, its present turn's. Raises if it could never end."""
    cell = what._cell if isinstance(what, Ticket) else cell_of(what)
    if not isinstance(what, Ticket):
        has_wake = cell.actor.wake or (cell.actor.waiting and not current)
        wake = open_cell(tree, what).wake_to_await(current=current) if has_wake else None
        if not (wake or cell.last_result()):
            raise HandleStateError(f"{cell.agent.id} has never been woken, so there is nothing to wait for")
        what = Ticket(cell, wake or m.Wake(result=cell.last_result()))
    if what._wake.result is None:
        open_cell(tree, handle_of(cell))
        if not current and cell in HandleScope.cells():
            raise HandleStateError(f"waiting for {cell.agent.id} from inside its own turn would never end")
    return what


def file_answers(tree: Tree, answers: Iterable[Answer], given_at: float | None = None) -> list[Handle]:
    """Record all of the answers, or none if any is invalid. Return the top handle of each answer's delegation chain."""
    open_cell(tree, handle_of(tree.root))
    mail: dict[str, tuple[Cell, m.Message]] = {}
    tops = []
    for answer in answers:
        if not isinstance(answer, Answer):
            raise ConfigError(f"expected an Answer, not {type(answer).__name__}")
        asking = tree.root.agent.run.requests.get(answer.id)
        if asking is None and (top := tree.expiry.declined.get(answer.id)):  # it has been declined, as this would be
            tops.append(top)
            continue
        if asking is None or answer.id in mail or not is_for_host(asking.request):
            raise unknown_request(answer.id)
        cell = tree.cells[asking.agent.id]
        cell.actor.check_answer(answer.id)
        check_deps(cell)
        record = answered(asking.request, answer, given_at)
        definition = None if cell.agent.plan else cell.definition_of(asking.call.agent)  # only its code has the tools
        if record.answer.ok and definition and asking.call.name not in definition.tools:
            raise missing_tool(cell, asking.call)
        if record.answer.ok and definition and record.answer.args not in (None, asking.request.args):
            _check_edit(definition, asking.call.name, record.answer.args)
        elif record.answer.ok and definition and asking.request.prompt.startswith(NO_LONGER_FITS):
            _check_edit(definition, asking.call.name, asking.request.args)
        mail[answer.id] = cell, m.Answer(record)
        tops.append(cell.top())
    if not tops:
        raise ConfigError("resume needs at least one answer")
    tree.deliver(list(mail.values()))
    for top in tops:
        decline_expired(top)
        take_up_steps(top)
    return [handle_of(top) for top in tops]


def _check_edit(definition: AgentDef, tool: str, args: object) -> None:
    try:
        definition.tools[tool]._arguments.prepare(args)
    except InvalidArguments as error:
        raise ConfigError(f"Answer.args do not fit {tool}, so the request stays open: {error}") from None


def take_up_steps(cell: Cell) -> bool:
    """Start a turn for the detached steps that have been answered, unless the handle is busy."""
    actor = cell.actor
    if not cell.agent.detached or actor.activity or actor.next_wake or not cell.agent.steps_to_take_up():
        return False
    if cell.agent.parked:
        detach(cell)
    cell.send(m.Wake())
    return True


def detach(cell: Cell) -> None:
    """End a turn that waits, and keep the steps that it waits for."""
    turn, definition = cell.agent.turn, cell.definition_of(cell.agent.acting_name)
    order = order_of(definition.tools, turn.calls) if turn and definition else None
    cell.send(m.Detach(Detached(order.indexes() if order else [])))


def check_is_open_agent(cell: Cell) -> None:
    cell.actor.check_is_open()
    if not cell.agent.is_agent:
        raise HandleStateError(f"{cell.agent.id} is no agent: spawn one under the root")


def check_deps(cell: Cell) -> None:
    if cell.lacks_deps:
        owner = next(
            each.agent for each in cell.lineage() if each.agent.spawn.has_deps or each.agent.spawn.inherits_deps
        )
        remedy = "supply them with set_deps" if owner.spawn.has_deps else "pass deps= again, or use set_deps"
        raise HandleStateError(f"{owner.id} had deps, which no store holds: {remedy}")
