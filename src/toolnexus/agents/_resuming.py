"""The one way to answer a request of a stored run. The run says what kind it is, and so whose rules apply."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._definitions._result import TaskResult
from .._host._single_run import resume_once, set_budget
from .._journal._codec import replay_all
from .._journal._old_formats import kind_of
from .._journal._state import AgentState, RunState
from .._runtime._calling import Attach
from .._runtime._nesting import OuterCall, enclosing_call, nested_in
from .._runtime._restoring import IsConversation
from .._runtime._tree import Cell
from .._runtime._verbs import AgentLike
from .._util._either_loop import callable_from_asyncio
from .._util._tasks import ki_protected
from .._values._budget import Budget
from .._values._errors import ConfigError, RunLocked, StoreError
from .._values._results import Answer
from ..stores._backend import Backend


@attrs.frozen
class StoredRun:
    """A run in a store, with the code and the checked options to continue it. `budget` is for its top agent.

    It is also the `runtime` of a conversation's result, whose `resume` so opens the conversation again.
    """

    agent: AgentLike[Any]
    options: Mapping[str, Any] = attrs.field(repr=False)
    budget: Budget | None = None
    outer_call: OuterCall | None = attrs.field(default=None, repr=False)

    @property
    def run_id(self) -> str:
        return str(self.options["run_id"])

    @callable_from_asyncio
    async def resume(self, *answers: Answer) -> TaskResult[Any]:
        return await self.answer(answers, False, None)

    @ki_protected
    async def answer(self, answers: Sequence[Answer], detached: bool, attach: Attach) -> TaskResult[Any]:
        if not answers:
            raise ConfigError("resume needs at least one answer")
        if outer := enclosing_call():
            async with nested_in(outer, self.options, detached) as (options, outer_call):
                return await StoredRun(self.agent, options, self.budget, outer_call).answer(answers, detached, attach)
        try:
            return await resume_once(self.agent.registry(), answers, self.options, self.budget, self.outer_call, attach)
        except IsConversation:
            pass
        except RunLocked:
            if not await _began_as_conversation(self.options["store"], self.run_id):
                raise
        return await self._answer_in_conversation(answers, attach)

    async def _answer_in_conversation(self, answers: Sequence[Answer], attach: Attach) -> TaskResult[Any]:
        from .._conversations._answering import answer_once

        def prepare(cell: Cell) -> None:
            if self.budget:
                set_budget(cell, self.budget)
            if attach:
                attach(cell)

        result = await answer_once(self.agent, answers, self.options, self.outer_call, prepare)
        return attrs.evolve(result, runtime=attrs.evolve(self, budget=None, outer_call=None))


async def _began_as_conversation(store: Backend, run_id: str) -> bool:
    """For a run that has an owner. A conversation's will leave it after one turn, and so is worth waiting for."""
    root = AgentState(RunState(), None, "root", "root", "root")
    with contextlib.suppress(StoreError):  # it has no records yet, or only its owner can read them
        await replay_all(run_id, root, await store._first_records(run_id))
    return kind_of(root) == "conversation"
