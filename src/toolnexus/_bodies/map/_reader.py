"""The body of a map: it reads the prompts, and starts or recalls an item for each."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sized
from typing import TYPE_CHECKING, Any, Generic, Self

import msgspec
import trio

from ..._actor._machine import OPEN
from ..._actor._messages import INTERRUPTED, Close, Resume, Wake
from ..._budgets._ledger import cap, turn_cap_under
from ..._definitions._definition import AgentDef
from ..._definitions._options import check_count
from ..._definitions._recipe import recipe
from ..._definitions._result import OutputT
from ..._journal._records import Adopted, JobProgress
from ..._journal._state import AgentState, Outcome, Receipt
from ..._journal._state_parts import Content, Terms
from ..._runtime._calling import begin_call, finish_call, result_for_caller
from ..._runtime._inputs import input_checks
from ..._runtime._reopening import reopen
from ..._runtime._scheduling import run_as_caller, wait_closed, wait_until
from ..._runtime._spawning import spawn
from ..._runtime._supervisor import limit_reached
from ..._runtime._tree import Cell, Tree
from ..._util._callbacks import call_unprotected
from ..._util._tasks import ki_protected, plain_nursery, protected_context
from ..._values._errors import ConfigError, SpawnError
from ..._values._media import Prompt
from ..._values._model import Message
from ..._values._text import encodable
from ...models import LLM
from . import _items as items
from ._items import END, KeyFunction, MapItem, Prompts, Source

if TYPE_CHECKING:
    from ..._runtime._job_index import Earlier, Key, Try


class MapArguments(msgspec.Struct):
    """The arguments of `AgentRuntime.map` that say what to ask."""

    definition: AgentDef
    prompts: Prompts
    job: str | None
    key: KeyFunction | None
    keep_stale: bool
    again: Callable[[Any], object] | None = None
    retries: int = 0
    partial: bool = False

    def check(self, tree: Tree) -> None:
        check_count("retries", self.retries, 0)
        items.check_prompts(self.prompts, self.key)
        if self.job is not None and not (isinstance(self.job, str) and tree.journal):
            raise ConfigError("job must be a string, and needs a store to be kept in: give the runtime one")
        self.job = self.job and encodable(self.job)  # as a journal gives it back
        if self.again is not None and not callable(self.again):
            raise ConfigError(f"again must be a function that takes a prompt, not {type(self.again).__name__}")


@ki_protected
class MapResults(Generic[OutputT]):
    """An async iterator over a map's items, in the order that they finish. If a cap ended the map, `limit` names it."""

    limit: str | None = None

    def __init__(self, finished: trio.MemoryReceiveChannel[MapItem[OutputT]]) -> None:
        self._finished = finished
        self._error: Exception | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> MapItem[OutputT]:
        """An error in reading the prompts is raised here, after the items that had started."""
        with contextlib.suppress(trio.EndOfChannel):
            return await self._finished.receive()
        raise self._error or StopAsyncIteration


async def read_prompt(cell: Cell, asked: MapArguments, given: Prompt) -> tuple[Prompt, Content, Outcome | None]:
    """The prompt as its item shows it, and as the checks leave it. One that they refuse is stored as empty."""
    prompt = asked.definition.to_content(given)
    checks = input_checks(cell.options.on_input, asked.definition, cell.tree.run_id, cell.deps)
    shown, checked = (
        prompt if isinstance(prompt, str) and not asked.definition.body else given,
        await checks.run(prompt) if checks else prompt,
    )
    return (shown, "", checked) if isinstance(checked, Outcome) else (shown, checked, None)


async def saved(tree: Tree) -> None:
    """Raise `StoreError` after a failed write, since answers in memory may then be in no store."""
    if tree.journal and tree.journal.failed:
        await tree.journal.flush()


def earlier_tries(tree: Tree) -> "Earlier":
    from ..._runtime._job_index import Earlier

    return Earlier(tree.job_index())


def terms_of(cell: Cell, asked: MapArguments) -> Terms:
    definition, inherited = asked.definition, cell.options.llm
    llm = definition.model if isinstance(definition.model, LLM) else inherited
    max_turns = turn_cap_under(cell.agent, definition.budget)
    return Terms(recipe(definition, inherited), llm.max_output_tokens if llm else None, max_turns)


def own_recipes(job: Cell, definition: AgentDef, terms: Terms, may_record: bool) -> list[str]:
    """The recipes whose answers are this agent's.

    Items from a format that recorded no recipe go to the first recipe that has their soul.
    """
    from ..._runtime._job_index import soul_mark

    mark = soul_mark(definition.soul)
    if (heir := job.agent.run.adopted.get(f"{job.agent.id} {mark}")) is None and may_record:
        job.record(Adopted(mark, terms.recipe))
    return [terms.recipe, mark] if heir in (None, terms.recipe) else [terms.recipe]


@protected_context
async def reading(tree: Tree, prompts: Prompts) -> AsyncIterator[Source]:
    source = items.source_of(prompts)
    try:
        yield source
    finally:
        if isinstance(source, AsyncGenerator):
            with trio.move_on_after(tree.options.shutdown_ms / 1000, shield=True):
                await source.aclose()


@ki_protected
class Reader:
    """Starts an item whenever the host has taken one, so that memory follows the concurrency."""

    _nursery: trio.Nursery  # of the items

    def __init__(
        self, cell: Cell, asked: MapArguments, send: trio.MemorySendChannel[MapItem[Any]], results: MapResults[Any]
    ) -> None:
        self.results = results
        self._cell, self._asked, self._send = cell, asked, send
        self._terms = None if asked.job is None else terms_of(cell, asked)
        self._concurrency = cap(cell.agent, "max_concurrent")
        self._room = trio.Semaphore(self._concurrency)
        self._earlier: Earlier | None = None  # only with keys, or for a job that has run before
        self._has_read_all = False
        self._lacks_answers = asked.partial
        self._stopped_by: str | None = None  # the limit that stopped the map's turn

    async def run(self) -> None:
        with self._send:
            async with plain_nursery() as self._nursery:
                await run_as_caller(self._cell)

    async def read(self) -> Outcome:
        """The map's body. It ends when the host has taken every item, or as soon as the map is told to close."""
        cell, turn, has_all = self._cell, self._cell.agent.turn, False
        assert turn is not None

        @ki_protected
        async def stop_at_close() -> None:
            await wait_until(cell, lambda: cell.actor.phase > OPEN)
            nursery.cancel_scope.cancel()

        try:
            async with plain_nursery() as nursery:
                nursery.start_soon(stop_at_close, name=f"{cell.agent.id} close")
                try:
                    await self._start_all()
                except Exception as error:
                    self.results._error = error
                self._has_read_all = True
                for _ in range(self._concurrency):
                    await self._room.acquire()
                has_all = True
                nursery.cancel_scope.cancel()
        finally:
            self._stopped_by = turn.stop.limit if turn.stop else None
            if not self._has_read_all:
                self.results.limit = self.results.limit or self._stopped_by
            has_ended = has_all and not (self._stopped_by or self.results.limit or self.results._error)
            self._note_progress(self._lacks_answers or not has_ended)
        return Outcome("done")

    def _note_progress(self, lacks_answers: bool) -> None:
        if self._asked.job is not None and lacks_answers != self._cell.agent.latest.lacks_answers:
            self._cell.record(JobProgress(lacks_answers))

    async def _start_all(self) -> None:
        cell, asked = self._cell, self._asked
        async with contextlib.AsyncExitStack() as stack:
            source = await stack.enter_async_context(reading(cell.tree, asked.prompts))
            if asked.key or cell.agent.spawned:
                self._earlier = stack.enter_context(contextlib.closing(earlier_tries(cell.tree)))
            if self._earlier and self._terms and cell.agent.spawned:
                await saved(cell.tree)
                await self._earlier.load(cell.agent, own_recipes(cell, asked.definition, self._terms, True))
            index, count = 0, len(asked.prompts) if isinstance(asked.prompts, Sized) else None
            while index != count:  # where the end is known, a budget that just sufficed is no limit
                await self._room.acquire()
                has_started = False
                try:
                    has_started = await self._start_next(source, index)
                finally:
                    if not has_started:
                        self._room.release()
                if not has_started:
                    break
                index += 1
            # Where prompts alone tell the items apart, only the end shows which of the earlier ones are gone.
            for key in self._earlier.open_keys() if self._earlier and not self.results.limit else ():
                if isinstance(key, int) and key < index:
                    await self._close_changed(key, [])

    async def _start_next(self, source: Source, index: int) -> bool:
        await trio.lowlevel.checkpoint_if_cancelled()
        asked, earlier = self._asked, self._earlier
        may_be_known = earlier and earlier.left  # an earlier result is given also when the budget is spent
        if not may_be_known and await self._is_at_limit():
            return False
        if self._cell.actor.phase > OPEN or (given := await items.next_prompt(source)) is END:
            return False
        shown, prompt, refusal = await read_prompt(self._cell, asked, given)
        key = items.name_of(given, index, asked.key, earlier) if asked.key and earlier else index
        again = bool(refusal) or bool(asked.again and call_unprotected(asked.again, given))
        tries = earlier.take(prompt, key) if earlier and may_be_known else []
        if may_be_known:
            await self._close_changed(key, tries)
        last = next((each for each in reversed(tries) if not each.is_stale), None)

        if last and last.receipt is None and (cell := self._cell.tree.cells.get(last.id)):
            if is_ours := cell.actor.paused and not cell.has_caller:  # or it has been answered, and has another task
                begin_call(cell, Resume(asked.retries))
        elif kept := None if again else self._kept(tries, last):
            tree = self._cell.tree
            item = items.recorded_item(index, shown, kept, tries, tree.runtime, tree.run_id, asked.definition)
            self._nursery.start_soon(self._hand_over, item, name=kept.id)
            return True
        elif last and not again and (cell := self._cell.tree.cells.get(last.id)) and cell.agent.is_failed_item:
            cell, is_ours = reopen(self._cell, cell.agent, asked.definition), True
            begin_call(cell, Resume(asked.retries, reopen=True))
        elif may_be_known and not last and await self._is_at_limit():
            return False
        else:
            if key is None:  # any number that no other item has
                key = tries[-1].key if tries else self._cell.agent.spawned
            history = list(last.messages) if last and last.receipt and items.can_be_continued(last) else None
            try:
                cell, is_ours = self._spawn(key, prompt, history, refusal), True
            except SpawnError as error:
                self.results.limit = error.limit
                return False
        self._note_progress(lacks_answers=True)
        invalid = items.invalid_tries(tries, None) if tries else []
        self._nursery.start_soon(self._run_item, index, shown, cell, is_ours, invalid, name=cell.agent.id)
        return True

    def _kept(self, tries: "list[Try]", last: "Try | None") -> "Try | None":
        """The closed try whose result stands, if there is one."""
        if not tries:
            return None
        definition = self._asked.definition
        if answer := items.best_answer(tries, definition, self._asked.keep_stale):
            return answer
        assert self._terms is not None
        return last if last and last.receipt and not items.is_worth_another_try(last, definition, self._terms) else None

    async def _close_changed(self, key: "Key | None", tries: "list[Try]") -> None:
        """End the unfinished work on a prompt that has changed, and withdraw the requests of another recipe."""
        assert self._earlier is not None
        cells = self._cell.tree.cells
        changed = [] if key is None else self._earlier.take_open(key)
        stale = (cells[each.id].agent for each in tries if each.is_stale and each.receipt is None)
        for item in [*changed, *(item for item in stale if item.turn and item.turn.requests)]:
            if not item.closed:
                (cell := cells[item.id]).send(Close(0, INTERRUPTED))
                await wait_closed(cell)

    async def _is_at_limit(self) -> bool:
        if limit := await self._limit():
            self.results.limit = limit
        return bool(limit)

    async def _limit(self) -> str | None:
        agent = self._cell.agent
        if any(owner.spend.out_of_calls for owner in self._cell.limits.call_caps):
            return "maxToolCalls"
        if agent.budget.max_children is not None and agent.spawned >= cap(agent, "max_children"):
            return "maxChildren"
        return await limit_reached(self._cell)

    def _spawn(
        self, key: "Key | None", prompt: Content, history: list[Message] | None = None, refusal: Outcome | None = None
    ) -> Cell:
        first_prompt = prompt if history or refusal else None
        cell = spawn(
            self._cell,
            self._asked.definition,
            "called",
            key=key,
            history=history,
            prompt=first_prompt,
            terms=self._terms,
        )
        begin_call(cell, refusal or Wake(None if history else prompt, self._asked.retries))
        return cell

    async def _run_item(self, index: int, prompt: Prompt, item: Cell, is_ours: bool, invalid: list[Receipt]) -> None:
        """Run one item. `invalid` are its earlier tries without a valid answer, whose cost counts in its result."""
        if is_ours:
            result, retries = await finish_call(item), self._asked.retries
            while result.limit == "output" and retries and (again := await self._start_afresh(item.agent)):
                invalid.append(item.agent.receipt())
                item, result, retries = again, await finish_call(again), retries - 1
        else:
            await wait_until(item, lambda: not item.actor.needs_caller)
            result = result_for_caller(item)
        turn = self._cell.agent.turn
        if result.limit and result.limit == (turn.stop.limit if turn and turn.stop else self._stopped_by):
            self.results.limit = result.limit
        recipe = self._terms.recipe if self._terms else None
        result = items.plus_spend(result, invalid)
        await self._hand_over(MapItem(index, prompt, result, handle_id=item.agent.id, recipe=recipe))

    async def _hand_over(self, item: MapItem[Any]) -> None:
        self._lacks_answers |= item.result.status != "done"
        await self._send.send(item)
        self._room.release()

    async def _start_afresh(self, item: AgentState) -> Cell | None:
        assert item.transcript.first_prompt is not None
        if not await self._is_at_limit():
            with contextlib.suppress(SpawnError):  # the map is closing
                return self._spawn(item.spawn.key, item.transcript.first_prompt)
        return None
