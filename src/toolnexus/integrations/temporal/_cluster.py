"""The public API of the integration: `Cluster`, which both submits work and does it."""

import contextlib
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, Unpack

import attrs
import trio
from temporalio.client import Client

from ... import Answer, ConfigError, ToolnexusError
from ..._util._asyncio import open_asyncio_loop, run_on_asyncio
from ...agents import Agent, AgentRuntime, Budget, RunOptions, TaskResult
from ...models import Connections
from . import _map, _worker
from ._items import all_tries
from ._link import POLL_SECONDS, SLOWEST_POLL, Link, first_line, is_running, sdk_runtime
from ._map import JobResults
from ._new_runs import record_run
from ._payloads import Progress
from ._prompts import Prompt
from ._runs import ReadableStore, Registry, file_answer, result_of
from ._trees import Trees
from ._workflows import RunWorkflow

OutputT = TypeVar("OutputT")

MAX_NAME = 200  # a name is part of a workflow's id, which Temporal limits to 1,000 bytes
_UNCHECKED = "a cluster stores each prompt before a worker sees it, so on_input cannot apply: check the text first"


@contextlib.asynccontextmanager
async def open_cluster(
    address: str, *, store: ReadableStore, task_queue: str = "toolnexus", **connect: Any
) -> AsyncIterator["Cluster"]:
    """Connect to Temporal at `address`, which is "host:port", as an `async with` block that yields a `Cluster`.

    Callers and workers must use the same `task_queue` and the same `store`. `connect` is passed to the SDK's
    `Client.connect`: `namespace`, `tls`, `api_key` and so on. Raises `ToolnexusError` if Temporal does not answer.
    """
    if not isinstance(store, ReadableStore):
        raise ConfigError(f"store must be a PostgresStore or a SqliteStore, not {type(store).__name__}")
    _check_name("task_queue", task_queue)
    if not isinstance(address, str) or "@" in address or not address.rpartition(":")[2].isdecimal():
        raise ConfigError("Temporal's address must be HOST:PORT, such as 127.0.0.1:7233")
    async with open_asyncio_loop("toolnexus-temporal") as loop:
        try:
            connecting = Client.connect(address, **{"runtime": sdk_runtime(), **connect})
            client = await run_on_asyncio(loop, connecting, abandon_on_cancel=True)
        except (RuntimeError, ValueError) as error:
            raise ToolnexusError(f"cannot reach Temporal at {address}: {first_line(error)}") from error
        yield Cluster(Link(loop, client, task_queue), store)


class Cluster:
    """The workers of one task queue, from `open_cluster`. Its methods raise `ToolnexusError` if Temporal fails."""

    def __init__(self, link: Link, store: ReadableStore) -> None:
        self._link, self._store = link, store

    async def serve(
        self,
        *agents: Agent[Any],
        concurrency: int = 100,
        grace_ms: float = 10_000,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
        **options: Unpack[RunOptions],
    ) -> None:
        """Act as a worker for these agents until cancelled, with up to `concurrency` runs at once.

        Each run has its own runtime with these `options`, and all share their connections to the model. After a
        cancellation, running work gets `grace_ms` to finish. The rest is then stopped, and another worker continues it.
        """
        _check_number("concurrency", concurrency, 1)
        _check_number("grace_ms", grace_ms, 0)
        for name in "store", "run_id", "budget", "keep_closed":
            if options.get(name) is not None:
                raise ConfigError(f"the option {name} does not apply to a worker: set it on the cluster or on each run")
        if options.get("on_input"):
            raise ConfigError(_UNCHECKED)
        if not agents:
            raise ConfigError("a worker needs at least one agent")
        registry: Registry = {}
        for agent in agents:
            for name, definition in agent.registry().items():
                if registry.setdefault(name, definition).source is not definition.source:
                    raise ConfigError(f"two different agents are named {name!r}")
        AgentRuntime(registry=registry, **options)  # refuses a bad option now, not at the first run
        async with Connections() as connections:
            if options.get("transport") is None:
                options["transport"] = connections
            sources = {name: each.source for name, each in registry.items() if isinstance(each.source, Agent)}
            recipes = {name: source.recipe(options.get("llm")) for name, source in sources.items()}
            trees = Trees(self._store, registry, recipes, options)
            await _worker.serve(self._link, trees, concurrency, grace_ms, task_status.started)

    async def start(
        self, agent: Agent[Any], prompt: Prompt | Any, *, run_id: str | None = None, budget: Budget | None = None
    ) -> str:
        """Submit a run to the workers, and return its id. The run continues even if this process exits.

        Repeating a `run_id` never starts a second run. If that run was cancelled or ended in an error, it is continued
        under its original budget.
        """
        run_id = os.urandom(8).hex() if run_id is None else _check_name("run_id", run_id)
        _refuse_input_checks(agent)
        await record_run(self._store, agent, run_id, prompt, budget)
        await self._start_run(run_id)
        return run_id

    async def result(self, agent: Agent[OutputT], run_id: str) -> TaskResult[OutputT]:
        """Wait until a run, or the latest try of a job's item, has ended or parked.

        Cancelling the wait leaves the run going.
        """
        workflow_id, index = await self._find(run_id)
        pause = POLL_SECONDS
        while True:
            running = is_running(await self._link.describe(workflow_id))
            view = await self._store.read(run_id)
            tries = list(view.root.children) if index is None else all_tries(view)
            at_rest = bool(tries) and tries[-1].state in ("closed", "suspended")
            if at_rest and index is not None and tries[-1].status != "done":
                at_rest = not view.owned  # its worker may be about to try again
            if at_rest or not running:
                break
            await trio.sleep(pause := min(pause * 1.1, SLOWEST_POLL))
        job_limit = None
        if not at_rest:  # these raise if the workflow failed or was cancelled
            if index is None:
                await self._link.result(workflow_id, str)
            else:
                job_limit = (await self._link.result(workflow_id, Progress)).limit
        if not tries:
            return attrs.evolve(
                result_of(self._store, agent.registry(), run_id, view.root.children[:1], None),
                status="incomplete",
                limit=job_limit,
            )
        tries = [each for each in tries if each.recipe == tries[-1].recipe]
        return result_of(self._store, agent.registry(), run_id, tries, job_limit)

    async def run(
        self, agent: Agent[OutputT], prompt: Prompt | Any, *, run_id: str | None = None, budget: Budget | None = None
    ) -> TaskResult[OutputT]:
        """Call `start`, and then `result`.

        Cancelling the caller cancels the run, and waits until the run has stopped.
        """
        run_id = os.urandom(8).hex() if run_id is None else run_id
        try:
            return await self.result(agent, await self.start(agent, prompt, run_id=run_id, budget=budget))
        except (trio.Cancelled, KeyboardInterrupt):
            await self._link.cancel_on_the_way_out(self._link.workflow_id("run", run_id))
            raise

    async def answer(self, agent: Agent[Any], answer: Answer, *, run_id: str) -> None:
        """Record the answer, and have a worker continue the run. An item of a job continues under the job's budget.

        Raises `UnknownRequest` if the request is not open, and `RunLocked` if other parts of the tree are still running
        after ten seconds.
        """
        workflow_id, index = await self._find(run_id)
        if index is not None and not is_running(await self._link.describe(workflow_id)):
            await self._link.result(workflow_id, Progress)  # a job that was cancelled is refused before any change
        await file_answer(self._store, agent.registry(), run_id, answer)
        if index is None:
            return await self._start_run(run_id, signal="wake")
        try:
            await self._link.call(self._link.client.get_workflow_handle(workflow_id).signal("wake", index))
        except ToolnexusError:
            if is_running(await self._link.describe(workflow_id)):
                raise
            await _map.start(self._link, await self._link.result(workflow_id, Progress), wake=index)

    def map(
        self,
        agent: Agent[OutputT],
        prompts: _map.Prompts,
        *,
        job: str,
        concurrency: int = 32,
        budget: Budget | None = None,
        retries: int = 0,
        keep_stale: bool = False,
    ) -> AbstractAsyncContextManager[JobResults[OutputT]]:
        """Like `AgentRuntime.map`, but on the workers. The `async with` block yields a `JobResults`.

        Entering the block stores every prompt, and item n becomes the run `f"{job}/{n}"`. Leaving the block early
        cancels the job. Repeating a `job` joins it if it is still running, and otherwise runs the items that have no
        answer under the recipe that the agent has on the workers.
        """
        _check_number("concurrency", concurrency, 1, _map.MAX_CONCURRENCY)
        _check_number("retries", retries, 0)
        _refuse_input_checks(agent)
        plan = _map.plan_for(_check_name("job", job), concurrency, retries, budget, keep_stale)
        return _map.open_map(self._link, self._store, agent, prompts, plan)

    async def cancel(self, name: str) -> bool:
        """Cancel the run or job with this name, and wait until it has stopped. Return false if it was not running."""
        return any([await self._link.cancel(self._link.workflow_id(kind, name)) for kind in ("run", "map")])

    async def _start_run(self, run_id: str, signal: str | None = None) -> None:
        await self._link.start(RunWorkflow.run, run_id, self._link.workflow_id("run", run_id), start_signal=signal)

    async def _find(self, run_id: str) -> tuple[str, int | None]:
        """Return the id of the run's workflow and, for an item of a job, the item's index."""
        if await self._link.describe(workflow_id := self._link.workflow_id("run", run_id)):
            return workflow_id, None
        job, _, index = run_id.rpartition("/")
        if index.isdecimal() and await self._link.describe(workflow_id := self._link.workflow_id("map", job)):
            return workflow_id, int(index)
        raise ConfigError(
            f"Temporal has no workflow for the run {run_id!r} on the task queue {self._link.task_queue!r}: "
            "it was not started there, or has been forgotten and needs starting again"
        )


def _refuse_input_checks(agent: Agent[Any]) -> None:
    if agent.on_input:
        raise ConfigError(_UNCHECKED)


def _check_name(what: str, name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise ConfigError(f"{what} must be printable text of 1 to {MAX_NAME} characters, not {name!r:.80}")
    return name


def _check_number(what: str, value: object, least: int, most: float = float("inf")) -> None:
    kinds = (int, float) if what.endswith("_ms") else int
    if isinstance(value, bool) or not isinstance(value, kinds) or not least <= value <= most:
        span = "up" if most == float("inf") else f"to {most}"
        raise ConfigError(f"{what} must be a whole number from {least} {span}, not {value!r}")
