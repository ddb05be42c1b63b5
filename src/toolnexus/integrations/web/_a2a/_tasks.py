"""A2A's tasks, on top of conversations.

A task has no record of its own. Its id spells out its conversation and its `message_id`, and its state is that
message's result. So any replica finds it, also after a restart, and only among the caller's own conversations.
"""

import itertools
import os
import time
from collections import OrderedDict

import attrs

from .... import Answer, ConfigError
from ....agents import ConversationBusy
from .._input import fingerprint, prompt_of
from .._service import Access
from .._turn import Turn
from ._task import Task, TaskId
from ._types import INTERNAL_ERROR, NO_SUCH_TASK, NOT_CANCELABLE, UNSUPPORTED, ListParams, Message, RpcError

MAX_REMEMBERED = 10_000


@attrs.define
class _Seen:
    number: int  # tasks that changed later have higher ones
    state: str = ""
    changed_at: float = 0  # when it came to be in that state
    end: Task | None = None  # for when its conversation has no record of it, or is closed
    is_withdrawn: bool = False  # the store learns that only after the turns that are ahead of it
    answered_by: set[str] = attrs.Factory(set)  # the messages that brought answers, if no store can be read


class Tasks:
    """The tasks of one app. The latest are remembered, for `ListTasks`."""

    def __init__(self) -> None:
        self._seen: OrderedDict[tuple[str, TaskId], _Seen] = OrderedDict()
        self._numbers = itertools.count(1)

    async def send(self, access: Access, message: Message) -> Task:
        """Start a task, or answer one that waits for input."""
        if message.task_id:
            return await self._answer(access, TaskId.parse(access, message.task_id), message)
        id = TaskId(message.context_id or os.urandom(16).hex(), fingerprint([message.message_id, message.parts]))
        prompt = prompt_of([part.part() for part in message.parts])
        seen = self._seen.get((access.caller.name, id))
        is_settled = seen is not None and seen.state in ("COMPLETED", "INPUT_REQUIRED")
        if task := await self._find(access, id, False) if is_settled else _running(access, id):
            return task
        turn = access.send(id.context, prompt, message_id=id.message_id)
        task = self._follow(access, id, turn)
        if (refusal := await turn.refusal()) and refusal[0] == 429:
            raise RpcError(INTERNAL_ERROR, refusal[1], 429)
        return task

    async def get(self, access: Access, id: TaskId, *, carry_on: bool = True) -> Task:
        """Look up a task. With `carry_on`, a task whose process has died is continued here."""
        if task := await self._find(access, id, carry_on):
            return task
        raise RpcError(NO_SUCH_TASK, f"there is no task {str(id)!r:.80}")

    async def cancel(self, access: Access, id: TaskId) -> Task:
        task = await self.get(access, id, carry_on=False)
        if task.turn:
            task.turn.cancel()
            await task.turn.wait()
            if not task.turn.result and access.service.draining.is_set():
                return await task.settled()
            if not task.turn.result:
                return await self._withdraw(access, await self._find(access, id, False) or Task(id, "CANCELED"))
            task = await task.settled()
        if task.is_final:
            raise RpcError(NOT_CANCELABLE, f"the task has ended as TASK_STATE_{task.state}")
        return await self._withdraw(access, task)

    async def _withdraw(self, access: Access, task: Task) -> Task:
        """End a task that has no turn in this process, and leave the other tasks of its context as they are."""
        if task.state == "WORKING" or await _is_parked(access, task):
            await access.chats.interrupt(access.key(task.id.context))
            return await self.get(access, task.id, carry_on=False)
        if task.requests:  # later messages have deferred them, and only declining withdraws those
            declined = (Answer(request.id, False, reason="the task was cancelled") for request in task.requests)
            is_next = not any(turn.conversation == task.id.context for turn in access.turns())
            turn = access.resume(task.id.context, *declined)
            seen = self._remember(access, task := Task(task.id, "CANCELED", changed_at=time.time()))
            seen.is_withdrawn = True

            async def stop_at_once() -> None:
                """Interrupt the turn that declining starts.

                Its result is stored as the task's, so it must be `interrupted`.
                """
                await turn.events_after(0)
                turn.cancel()
                await turn.wait()
                seen.is_withdrawn = not turn.failure

            access.service.tasks.start_soon(stop_at_once)
            if is_next:
                await turn.wait()
            if turn.failure:
                raise RpcError(NOT_CANCELABLE, turn.failure[1])
        return task

    async def page(self, access: Access, params: ListParams) -> tuple[list[Task], int | None, int]:
        """The caller's tasks, the latest to change first; the token of the next page; and how many there are in all."""
        own = [
            (seen.number, id)
            for (name, id), seen in reversed(self._seen.items())
            if name == access.caller.name and params.context_id in (None, "", id.context)
        ]
        if params.status not in (None, "TASK_STATE_UNSPECIFIED") or params.status_timestamp_after:
            found = [(number, await self._find(access, id, False)) for number, id in own]
            own = [(number, task.id) for number, task in found if task and _fits(task, params)]
        rest = [(number, id) for number, id in own if not params.page_token or number < int(params.page_token)]
        size = params.page_size
        tasks = [await self._find(access, id, False) for _, id in rest[:size]]
        return list(filter(None, tasks)), rest[size - 1][0] if len(rest) > size else None, len(own)

    async def _find(self, access: Access, id: TaskId, carry_on: bool) -> Task | None:
        task, seen = await self._look_up(access, id, carry_on), self._seen.get((access.caller.name, id))
        if not (task and seen) or task.changed_at:
            return task
        if seen.state != task.state:  # by another protocol or replica, so this is when we learn of it
            seen = self._remember(access, attrs.evolve(task, changed_at=time.time()))
        return attrs.evolve(task, changed_at=seen.changed_at)

    async def _look_up(self, access: Access, id: TaskId, carry_on: bool) -> Task | None:
        key, seen = access.key(id.context), self._seen.get((access.caller.name, id))
        if task := Task(id, "CANCELED") if seen and seen.is_withdrawn else _running(access, id):
            return task
        if seen and seen.end and access.service.draining.is_set():
            return seen.end
        try:
            result = await access.chats.result(key, id.message_id)
        except ConversationBusy:
            if carry_on and await access.has_cut_turn(id.context) and not _running(access, id):
                # The same `message_id` continues the turn, and the prompt is not read.
                return self._follow(access, id, access.send(id.context, None, message_id=id.message_id))
            return _running(access, id) or Task(id, "WORKING")
        return Task.of_result(id, result) if result else seen.end if seen else None

    async def _answer(self, access: Access, id: TaskId, message: Message) -> Task:
        task = await self.get(access, id)
        if message.context_id not in (None, "", id.context):
            raise ConfigError("the contextId is not that of the task")
        mark = fingerprint([id.message_id, message.message_id, message.parts])
        if await self._is_repeat(access, task, message, mark):  # it must not answer what the task has asked since
            return await self.get(access, id)
        if not task.requests or _running(access, id):
            raise RpcError(
                UNSUPPORTED, "the task is not waiting for input: leave out taskId to start another in its context"
            )
        answers = [attrs.evolve(answer, message_id=mark) for answer in message.answers(task.requests)]
        return self._follow(access, id, access.resume(id.context, *answers, message_id=id.message_id))

    async def _is_repeat(self, access: Access, task: Task, message: Message, mark: str) -> bool:
        """Whether this message has answered before, on any replica. The store keeps its mark with its answers."""
        seen = self._seen.get((access.caller.name, task.id))
        if access.service.can_read:
            if (task.result or task.state == "WORKING") and any(
                each.message_id == mark for each in await access.stored_answers(task.id.context)
            ):
                return True
        elif seen and mark in seen.answered_by:
            return True
        elif (access.store is not None or seen is None) and None in message.named_requests():
            raise ConfigError("this server cannot tell a repeated answer from a new one: name the requestId")
        return any(answer.message_id == mark for turn in access.turns() for answer in turn.answers)

    def _follow(self, access: Access, id: TaskId, turn: Turn) -> Task:
        seen = self._remember(access, task := Task(id, "SUBMITTED", turn=turn, changed_at=turn.changed_at))
        seen.end, seen.is_withdrawn = None, False
        marks = set() if access.service.can_read else {answer.message_id or "" for answer in turn.answers}
        seen.answered_by |= marks

        async def note_end() -> None:
            end = await task.settled()
            self._remember(access, end)
            if not turn.has_begun:
                seen.answered_by -= marks
            may_have_no_record = not turn.answers and (not turn.has_begun or end.state == "CANCELED")
            if may_have_no_record or (access.service.draining.is_set() and turn.has_begun and not turn.is_cut):
                seen.end = end

        access.service.tasks.start_soon(note_end)
        return task

    def _remember(self, access: Access, task: Task) -> _Seen:
        seen = self._seen.pop((access.caller.name, task.id), None) or _Seen(0)
        seen.number, seen.state, seen.changed_at = next(self._numbers), task.state, task.changed_at or time.time()
        self._seen[access.caller.name, task.id] = seen
        if len(self._seen) > MAX_REMEMBERED:
            self._seen.popitem(last=False)
        return seen


def _fits(task: Task, params: ListParams) -> bool:
    is_recent = params.status_timestamp_after is None or task.timestamp >= params.status_timestamp_after
    return is_recent and params.status in (None, "TASK_STATE_UNSPECIFIED", f"TASK_STATE_{task.state}")


async def _is_parked(access: Access, task: Task) -> bool:
    """Whether its turn waits for answers and is still its conversation's latest."""
    if not (task.result and task.requests) or any(turn.conversation == task.id.context for turn in access.turns()):
        return False
    view = await access.chats.inspect(access.key(task.id.context))
    return view is not None and view.state == "suspended" and view.turns == task.result.turns


def _running(access: Access, id: TaskId) -> Task | None:
    for turn in access.turns():
        if (turn.conversation, turn.message_id) == (id.context, id.message_id):
            return Task(id, "WORKING" if turn.has_begun else "SUBMITTED", turn=turn, changed_at=turn.changed_at)
    return None
