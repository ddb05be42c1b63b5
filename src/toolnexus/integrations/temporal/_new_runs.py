"""Stores the runs that workers are to start."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from ... import ConfigError
from ...agents import Agent, AgentDef, AgentRuntime, Budget
from ...stores import RunView, StoreError
from ...stores._waiting import once_unlocked
from ._prompts import Prompt, as_stored
from ._runs import LOCK_PATIENCE, ReadableStore, Registry


async def record_run(
    store: ReadableStore, agent: Agent[Any], run_id: str, prompt: Prompt, budget: Budget | None
) -> None:
    """Leaving a runtime keeps its work as it is, so the store gets a turn that a worker can carry on."""

    async def write(rt: AgentRuntime) -> None:
        rt.wake(rt.spawn(rt.root, agent.name, budget=budget), prompt)

    await _record(store, agent.registry(), agent.name, run_id, prompt, write, expect_new=False)


async def record_item(
    store: ReadableStore, agent: AgentDef, run_id: str, prompt: Prompt, *, expect_new: bool
) -> RunView | None:
    """Store the prompt in a handle that closes before it has done anything. It stands in for the agent."""

    async def write(rt: AgentRuntime) -> None:
        rt.wake(holder := rt.spawn(rt.root, agent.name), prompt)
        rt.interrupt(holder)
        await rt.close(holder)

    registry = Agent(agent.name, does="holds a prompt").registry()
    registry[agent.name].body = agent.body  # which checks a workflow's input
    return await _record(store, registry, agent.name, run_id, prompt, write, expect_new=expect_new)


async def _record(
    store: ReadableStore,
    registry: Registry,
    name: str,
    run_id: str,
    prompt: Prompt,
    write: Callable[[AgentRuntime], Awaitable[None]],
    *,
    expect_new: bool,
) -> RunView | None:
    """Store a new run. If the store already has the run, check that it is the same, and return it."""
    content = await as_stored(prompt, registry[name])

    async def write_or_read() -> RunView | None:
        nonlocal expect_new
        if not expect_new:
            with contextlib.suppress(StoreError):  # most likely there is no such run; else it is raised below
                return await store.read(run_id)
        expect_new = False
        async with AgentRuntime(registry=registry, store=store, run_id=run_id) as rt:
            if not rt.root.children:
                await write(rt)
                return None
        return await store.read(run_id)

    if view := await once_unlocked(write_or_read, LOCK_PATIENCE):
        tops = view.root.children
        if not tops or (tops[0].kind, tops[0].agent, tops[0].content) != ("spawned", name, content):
            raise ConfigError(f"the store has a run {run_id!r} with another agent or prompt: use another job or run id")
    return view
