"""A cluster's runs in the store. Each is an ordinary run with one spawned agent, whose first wake has the prompt."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from ... import Answer, Request, ToolnexusError
from ...agents import AgentDef, AgentRuntime, TaskResult, TokenUsage
from ...stores import PostgresStore, RunView, Spend, SqliteStore, StoredHandle
from ...stores._waiting import once_unlocked

Registry = dict[str, AgentDef]
ReadableStore = PostgresStore | SqliteStore

LOCK_PATIENCE = 10  # seconds


async def file_answer(store: ReadableStore, registry: Registry, run_id: str, answer: Answer) -> None:
    """Record the answer and run nothing. A worker may have the run for a moment longer."""

    async def file() -> None:
        # The worker has the real deps. These only tell the runtime that it need not ask for any.
        async with AgentRuntime(registry=registry, store=store, run_id=run_id, deps=object()) as rt:
            rt.answer(answer)

    await once_unlocked(file, LOCK_PATIENCE)


def spent(view: RunView) -> Spend:
    """The spend as a cap counts it, which includes the estimates for interrupted calls."""
    root = view.root
    return Spend(root.total_tokens + root.estimated_tokens, (root.cost_usd or Decimal(0)) + root.estimated_usd)


def fits(handle: StoredHandle, definition: AgentDef) -> bool:
    """False for an answer that the agent's output type does not take."""
    try:
        _output(handle, definition)
    except Exception:  # whatever the type's own validators raise
        return False
    return True


def _output(handle: StoredHandle, definition: AgentDef) -> Any:
    if handle.status != "done":
        return None
    if definition.body:
        return definition.body.output(handle.text, handle.is_text)
    output = definition.as_agent(handle.speaker).output
    return output.value(handle.text) if output else None


def result_of(
    store: ReadableStore, registry: Registry, run_id: str, tries: Sequence[StoredHandle], job_limit: str | None
) -> TaskResult[Any]:
    """The result of the last of `tries`, with the spend of all. `job_limit` is the cap that has stopped the job."""
    top, costs = tries[-1], [each.cost_usd for each in tries if each.cost_usd is not None]
    status, text, limit = top.status, top.text, top.limit
    if top.state == "suspended":
        status, text, limit = "pending", "", None
    elif status is None or top.state in ("running", "queued"):
        status, text, limit = "incomplete", "", job_limit
    elif limit == "allowance":
        limit = job_limit or limit
    definition = registry[top.agent]
    return TaskResult(
        text=text,
        status=status,
        limit=limit,
        error=ToolnexusError(text) if status == "error" else None,
        output=_output(top, definition) if status == "done" and fits(top, definition) else None,
        requests=list(_requests_under(top)) if status == "pending" else [],
        turns=sum(each.turns for each in tries),
        total_tokens=sum(each.total_tokens for each in tries),
        own_tokens=sum(each.own_tokens for each in tries),
        estimated_tokens=sum(each.estimated_tokens for each in tries),
        cost_usd=sum(costs, Decimal(0)) if len(costs) == len(tries) else None,
        usage=TokenUsage(**{name: sum(each.usage[name] for each in tries) for name in top.usage}),
        runtime=AgentRuntime(registry=registry, store=store, run_id=run_id),
        run_id=run_id,
        agent=top.speaker,
        _messages=top.messages,
    )


def _requests_under(handle: StoredHandle) -> Iterator[Request]:
    yield from handle.requests
    for child in handle.children:
        yield from _requests_under(child)
