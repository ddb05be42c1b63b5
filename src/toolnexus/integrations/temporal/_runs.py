"""A cluster's runs in the store. Each is an ordinary run with one spawned agent, whose first wake has the prompt."""

from typing import Any

import trio

from ... import Answer, ConfigError, ToolnexusError
from ...agents import AgentDef, AgentRuntime, Budget, TaskResult
from ...stores import PostgresStore, RunLocked, RunView, SqliteStore, StoreError

Registry = dict[str, AgentDef]
ReadableStore = PostgresStore | SqliteStore

LOCK_PATIENCE = 10  # seconds


async def record(
    store: ReadableStore, registry: Registry, name: str, prompt: str, run_id: str, budget: Budget | None = None
) -> RunView | None:
    """Write the run down for a worker to start. If the store has it, check that it is the same and return it."""
    if not isinstance(prompt, str):
        raise ConfigError(f"a prompt must be a string, not {type(prompt).__name__}")
    try:
        view = await store.read(run_id)
    except StoreError:  # most likely there is no such run; any other cause is raised again below
        async with AgentRuntime(registry=registry, store=store, run_id=run_id) as rt:
            if not rt.root.children:
                # With no checkpoint before the block is left, the turn is cut before it has done anything.
                rt.wake(rt.spawn(rt.root, name, budget=budget), prompt)
                return None
        view = await store.read(run_id)
    as_stored = prompt.encode(errors="backslashreplace").decode()  # a journal holds no lone surrogate
    if [(top.kind, top.agent, top.prompt) for top in view.root.children] != [("spawned", name, as_stored)]:
        raise ConfigError(f"the store has a run {run_id!r} with another agent or prompt: use another job or run id")
    return view


async def file_answer(store: ReadableStore, registry: Registry, run_id: str, answer: Answer) -> None:
    """Record the answer and run nothing. A worker may have the run for a moment longer."""
    deadline = trio.current_time() + LOCK_PATIENCE
    while True:
        try:
            async with AgentRuntime(registry=registry, store=store, run_id=run_id) as rt:
                rt.answer(answer)
                return
        except RunLocked:
            if trio.current_time() > deadline:
                raise
        await trio.sleep(0.2)


def spent(view: RunView) -> int:
    return view.root.total_tokens + view.root.estimated_tokens


def needs_a_worker(view: RunView) -> bool:
    return view.root.children[0].state not in ("closed", "suspended")


def result_of(store: ReadableStore, registry: Registry, view: RunView) -> TaskResult[Any]:
    """The result of a run that no worker is carrying on. One with a turn under way has paused for lack of tokens."""
    top = view.root.children[0]
    status, text, limit = top.status, top.text, top.limit
    if top.state == "suspended":
        status, text, limit = "pending", "", None
    elif status is None or top.state in ("running", "queued"):
        status, text, limit = "incomplete", "", "maxTokens"
    output_type = registry[top.agent].output
    return TaskResult(
        text=text,
        status=status,
        limit=limit,
        error=ToolnexusError(text) if status == "error" else None,
        output=output_type.value(text) if output_type and status == "done" else None,
        requests=[request for handle in view.handles for request in handle.requests] if status == "pending" else [],
        turns=top.turns,
        total_tokens=top.total_tokens,
        own_tokens=top.own_tokens,
        estimated_tokens=top.estimated_tokens,
        runtime=AgentRuntime(registry=registry, store=store, run_id=view.run_id),
        run_id=view.run_id,
    )
