"""Running `on_spawn`: once for each handle, before its first model call.

A spawned agent's actor runs it at once. For an agent that belongs to a call, the first turn does.
"""

import trio

from .._base._records import Greeted
from ._handle import call_with_handle
from ._stopping import keeps_work
from ._tree import Node


def needs_greeting(node: Node) -> bool:
    return bool(node.setup and node.setup.definition.on_spawn and not node.greeted)


def expect_greeting(node: Node) -> None:
    """Have its turns wait for `greet_in_actor`."""
    node.greeting, node.chore = trio.Event(), trio.CancelScope()


async def greet_in_actor(node: Node) -> None:
    assert node.greeting is not None and node.chore
    try:
        with node.chore:
            if not keeps_work(node):  # else that is for the process that carries on
                await _greet(node)
    except Exception as error:
        node.greeting_error = error
    finally:
        node.greeting.set()
        node.greeting = node.chore = None


async def greet_before_turn(node: Node) -> None:
    """Raises what `on_spawn` raised, here or in the actor. The turn after that tries it again."""
    if node.greeting is not None:
        await node.greeting.wait()
    if error := node.greeting_error:
        node.greeting_error = None
        raise error
    await _greet(node)


async def _greet(node: Node) -> None:
    if node.setup and needs_greeting(node):
        await call_with_handle(node, node.setup.definition.on_spawn)
        node.record(Greeted())
