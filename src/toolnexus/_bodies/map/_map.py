"""Fan-out: one agent over many prompts, read lazily, under one budget.

A map is a handle whose body reads the prompts, and starts a child for each. To stop the map's turn only stops the
reading. The items run beside that turn, in tasks of the host's block, so that each still gives its result.
"""

import contextlib
import warnings
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import trio

from ..._actor._machine import IDLE, UNLOADING
from ..._actor._messages import Interrupt, Wake
from ..._definitions._options import check_count
from ..._journal._state import AgentState
from ..._runtime._scheduling import start_in_caller
from ..._runtime._spawning import check_model, spawn_map
from ..._runtime._supervisor import extend
from ..._runtime._tree import Cell, Tree
from ..._util._tasks import ki_protected, plain_nursery, protected_context
from ..._values._allowance import Allowance
from ..._values._budget import Budget, tighter
from ..._values._errors import HandleStateError, SpawnError
from ...models import LLM
from . import _items as items
from ._items import END, MapItem
from ._reader import MapArguments, MapResults, Reader, earlier_tries, own_recipes, read_prompt, reading, saved, terms_of

if TYPE_CHECKING:
    pass


@protected_context
async def open_map(
    tree: Tree, asked: MapArguments, concurrency: int, budget: Budget, allowances: tuple[Allowance, ...]
) -> AsyncIterator[MapResults[Any]]:
    check_count("concurrency", concurrency, 1)
    asked.check(tree)
    check_model(tree.root, asked.definition)
    llm = asked.definition.model if isinstance(asked.definition.model, LLM) else tree.options.llm
    if concurrency > (most := tree.options.max_concurrent_turns) and not (llm and llm.batch):
        warnings.warn(f"concurrency is {concurrency}, but max_concurrent_turns allows {most} model calls", stacklevel=3)

    cell = _find_or_spawn(tree, tighter(budget, Budget(max_concurrent=concurrency)), asked.job)
    cell.keep_drawing_on(allowances)
    send, receive = trio.open_memory_channel[MapItem[Any]](0)
    reader = Reader(cell, asked, send, MapResults(receive))
    async with plain_nursery() as nursery:
        start_in_caller(cell, Wake(body="map", run=reader.read))
        nursery.start_soon(reader.run, name=cell.agent.id)
        yield reader.results
        nursery.cancel_scope.cancel()


@protected_context
async def open_recall(tree: Tree, asked: MapArguments) -> AsyncIterator[MapResults[Any]]:
    """Give the answers that a job has already, and change nothing."""
    asked.check(tree)
    send, receive = trio.open_memory_channel[MapItem[Any]](0)
    results = MapResults(receive)

    @ki_protected
    async def recall(job: AgentState) -> None:
        await saved(tree)
        with contextlib.closing(earlier_tries(tree)) as earlier:
            await earlier.load(
                job, own_recipes(tree.cells[job.id], asked.definition, terms_of(tree.root, asked), False)
            )
            async with reading(tree, asked.prompts) as source:
                index = 0
                while (given := await items.next_prompt(source)) is not END:
                    key = items.name_of(given, index, asked.key, earlier) if asked.key else index
                    shown, prompt, _ = await read_prompt(tree.root, asked, given)
                    tries = earlier.take(prompt, key)
                    if answer := items.best_answer(tries, asked.definition, asked.keep_stale):
                        await send.send(
                            items.recorded_item(
                                index, shown, answer, tries, tree.runtime, tree.run_id, asked.definition
                            )
                        )
                    else:
                        await trio.lowlevel.checkpoint()
                    index += 1

    @ki_protected
    async def run() -> None:
        with send:
            try:
                if job := _find_job(tree, asked.job):
                    await recall(job)
            except Exception as error:
                results._error = error

    async with plain_nursery() as nursery:
        nursery.start_soon(run, name="recall")
        yield results
        nursery.cancel_scope.cancel()


def interrupt_map(cell: Cell) -> None:
    """Stop the reading, and every item."""
    if cell.actor.phase == UNLOADING:
        raise HandleStateError(f"the runtime is being left, and keeps the work of {cell.agent.id} as it is")
    open_items = [cell.tree.cells[id] for id, item in cell.agent.children.items() if not item.closed]
    cell.tree.deliver([(each, Interrupt()) for each in (cell, *open_items)])


def _find_job(tree: Tree, job: str | None) -> AgentState | None:
    children = () if job is None else tree.root.agent.children.values()
    return next((agent for agent in children if agent.spawn.key == job and not agent.closed), None)


def _find_or_spawn(tree: Tree, budget: Budget, job: str | None) -> Cell:
    if (agent := _find_job(tree, job)) is None:
        return spawn_map(tree.root, budget, job)
    cell = tree.cells[agent.id]
    if cell.has_caller:
        raise HandleStateError(f"the job {job!r} is running already")
    if cell.actor.leaving:
        raise SpawnError(f"{agent.id}, which has the job {job!r}, is closing")
    if all(item.actor.activity == IDLE for item in cell.subtree()):
        extend(cell, budget, replace=True)
    elif budget != agent.budget:  # an item that was answered holds on to the caps that it has
        raise HandleStateError(f"an item of the job {job!r} is running: wait for it before changing the budget")
    return cell
