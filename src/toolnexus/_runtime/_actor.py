"""The actor of the root and of each agent that the host spawns: one task, its nursery, and its mailbox."""

import contextlib
import contextvars
import math

import trio

from .._base._callbacks import rehomed
from .._base._tasks import plain_nursery
from ._farewell import farewell, see_off
from ._greeting import expect_greeting, greet_in_actor, needs_greeting
from ._mailbox import Close, Command, Dismiss, Flush, Interrupt, Resume, Spawn, Wake
from ._playing import attend, play
from ._scheduling import stir
from ._stopping import CLOSED, begin_close, keeps_work, retire, set_aside, stop
from ._tree import Node


def open_mailbox(node: Node) -> None:
    """Let a handle take commands, and have its parent start its actor. The verbs bound what the mailbox holds."""
    node.mailbox, node.commands = trio.open_memory_channel[Command](math.inf)
    node.attended = True
    if needs_greeting(node):
        expect_greeting(node)
    if node.parent:
        node.parent.send(Spawn(node, contextvars.copy_context()))


async def serve(node: Node) -> None:
    """Obey commands until the handle is closed. A cancel means that the whole runtime is being left."""
    reason = "interrupted"
    try:
        async with plain_nursery() as nursery:
            if node.greeting is not None:
                nursery.start_soon(greet_in_actor, node, name=f"{node.id} on_spawn")
            try:
                while not isinstance(command := await node.commands.receive(), Close):
                    _obey(node, command, nursery)
            finally:
                if not node.closing:
                    begin_close(node, "leave", 0)
                # Even under a cancel each command gets its task, which is what gives its wake a result.
                node.mailbox = None
                with contextlib.suppress(trio.WouldBlock):
                    while True:
                        _obey(node, node.commands.receive_nowait(), nursery)
        for other in [other for other in node.subtree() if other.attended and other is not node]:
            await other.wait_released()  # those that run in their callers' tasks
        reason = "closed"
    finally:
        try:
            with trio.CancelScope(shield=True):
                if reason == "interrupted" and node.kind == "root":
                    begin_close(node, "leave", 0)
                await wind_up(node, "closed" if node.closing == "close" else reason)
        finally:
            node.release()


def _obey(node: Node, command: Command, nursery: trio.Nursery) -> None:
    match command:
        case Spawn(child, context):
            context.run(lambda: nursery.start_soon(serve, child, name=child.id))
        case Wake(job) | Resume(job):
            context, name = rehomed(job.context or contextvars.Context()), f"{job.node.id} turn"
            if job.node is node:
                context.run(lambda: nursery.start_soon(play, job, name=name))
            else:
                context.run(lambda: nursery.start_soon(attend, job.node, job, name=name))
        case Interrupt():
            closed, node.owed = node.owed, ()
            nursery.start_soon(farewell, closed, name=f"{node.id} on_close")
        case Dismiss(other):
            nursery.start_soon(finish_close, other, name=f"{other.id} close")
        case Flush():
            nursery.start_soon(_flush, node, name="flush")


async def _flush(root: Node) -> None:
    root.run.flush_asked = False
    if root.run.journal:
        await root.run.journal.flush(report=False)


async def finish_close(node: Node) -> None:
    await node.wait_released()
    await wind_up(node, "closed")
    await see_off(node)


async def finish_closes(root: Node) -> None:
    """Return at a moment when no close is under way. Until the runtime is shut, any task can begin one."""
    seen: set[str] = set()
    while late := [node for node in root.subtree() if _is_closing(node) and node.id not in seen]:
        for node in reversed(late):
            seen.add(node.id)
            await finish_close(node)


def _is_closing(node: Node) -> bool:
    return node.parted is not None if node.state == "closed" else node.closing == "close"


async def wind_up(node: Node, reason: str) -> None:
    """Close a handle whose tasks have ended, leaves first, unless it is to lie dormant."""
    for child in list(node.children.values()):
        if child.kind != "delegated":  # those go with the turn
            await child.wait_released()
            if child.state != "closed" and (child.kind != "spawned" or node.closing == "close"):
                await wind_up(child, reason)
    closed, node.owed = list(node.owed), ()
    if keeps_work(node):
        set_aside(node)
    elif node.state != "closed":
        stop(node, CLOSED, closed)
        if not node.open_children:
            retire(node, closed, reason)
        if node.kind == "delegated":
            stir(node)  # a parked caller carries on
    await farewell(closed, by=node)
