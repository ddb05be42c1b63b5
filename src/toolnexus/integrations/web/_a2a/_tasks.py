"""A2A's tasks, on top of conversations and their mailbox.

A task has no record of its own. Its id spells out its conversation and its `message_id`, and its state is that
message's. So any replica finds it, also after a restart, and only among the caller's own conversations.
"""

import os

import attrs

from .... import Answer, ConfigError
from ....agents import ConversationBusy
from .._access import Access
from .._input import fingerprint, prompt_of
from .._turn import Turn
from ._index import Seen, TaskIndex
from ._task import STATUSES, Task, TaskId
from ._types import NO_SUCH_TASK, NOT_CANCELABLE, UNSUPPORTED, ListParams, Message, RpcError

CHECKED_AT_ONCE = 20  # unfinished tasks that each `ListTasks` looks at, besides its page


class Tasks:
    """The tasks of one app."""

    def __init__(self) -> None:
        self._index = TaskIndex()

    async def send(self, access: Access, message: Message) -> Task:
        """Start a task, or answer one that waits for input. A message that comes again gets its task as that stands."""
        if message.task_id:
            return await self._answer(access, TaskId.parse(access, message.task_id), message)
        id = TaskId(message.context_id or os.urandom(16).hex(), fingerprint([message.message_id, message.parts]))
        prompt = prompt_of([part.part() for part in message.parts])
        task = await self._find(access, id) if _may_look_up(access, message, self._seen(access, id)) else None
        if (task and (task.result or task.state != "WORKING")) or _turns_of(
            access, id
        ):  # to send it again carries on one that was cut
            return await self.get(access, id)
        turn = access.submit(id.context, prompt, id.message_id, label=_label(access))
        await turn.accepted()
        return await _dated(access, self._follow(access, task or Task(id, "SUBMITTED"), turn))

    async def get(self, access: Access, id: TaskId) -> Task:
        if task := await self._find(access, id):
            return await _dated(access, task)
        raise RpcError(NO_SUCH_TASK, f"there is no task {str(id)!r:.80}")

    async def cancel(self, access: Access, id: TaskId) -> Task:
        """End a task, and leave the other tasks of its context as they are."""
        task, key = await self.get(access, id), access.key(id.context)
        if task.is_under_way:
            for turn in reversed(_turns_of(access, id)):
                await access.cancel(turn)
            if access.service.has_mailbox and not task.turn:  # it came by another replica, or before a restart
                for mail_id in *task.waiting_answers, id.message_id:
                    await access.chats.cancel(key, mail_id)
            if (task := await self.get(access, id)).state == "CANCELED":
                return task
        if task.is_final:
            raise RpcError(NOT_CANCELABLE, f"the task has ended as TASK_STATE_{task.state}")
        if task.state == "WORKING" or await _is_parked(access, task):
            await access.chats.interrupt(key)
            return await self.get(access, id)
        return await self._decline(access, task)

    async def _decline(self, access: Access, task: Task) -> Task:
        """Later messages have deferred the task's requests, and only declining withdraws those."""
        declined = (Answer(request.id, False, reason="the task was cancelled") for request in task.requests)
        is_next = not access.turns(task.id.context)
        turn = access.resume(task.id.context, *declined)
        seen = self._index.note(access.caller.name, task.id, "CANCELED")
        seen.is_withdrawn = True

        async def stop_at_once() -> None:
            """The result of the turn that declining starts is stored as the task's, so it must be `interrupted`."""
            await turn.events_after(0)
            await access.cancel(turn)
            seen.is_withdrawn = not turn.failure

        access.service.tasks.start_soon(stop_at_once)
        if is_next:
            await turn.wait()
        if turn.failure:
            raise RpcError(NOT_CANCELABLE, turn.failure[1])
        return Task(task.id, "CANCELED", changed_at=seen.changed_at)

    async def page(self, access: Access, params: ListParams) -> tuple[list[Task], str | None, int]:
        """A page of the caller's tasks; the token of the next page; and how many there are in all."""
        page = self._stored_page if access.service.can_read else self._remembered_page
        tasks, after, total = await page(access, params)
        return [task for task in tasks if params.state in (None, task.state)], after, total

    async def _stored_page(self, access: Access, params: ListParams) -> tuple[list[Task], str | None, int]:
        page = await access.chats.submitted(
            _label(access),
            key=access.prefix + params.context_id if params.context_id else None,
            status=params.state and STATUSES.get(params.state, []),
            since=params.status_timestamp_after.timestamp() if params.status_timestamp_after else None,
            limit=params.page_size,
            after=params.page_token or None,
        )
        tasks = []
        for each in page.messages:
            if task := await self._find(access, TaskId(each.key.removeprefix(access.prefix), each.message_id)):
                tasks.append(attrs.evolve(task, changed_at=each.changed))
        return tasks, page.after, page.total

    async def _remembered_page(self, access: Access, params: ListParams) -> tuple[list[Task], str | None, int]:
        index, caller = self._index, access.caller.name
        checked = {id: await self._find(access, id) for id in index.next_to_check(caller, CHECKED_AT_ONCE)}
        ids, after, total = index.page(caller, params)
        tasks = [checked[id] if id in checked else await self._find(access, id) for id in ids]
        return [task for task in tasks if task], str(after) if after else None, total

    def _seen(self, access: Access, id: TaskId) -> Seen | None:
        return self._index.get(access.caller.name, id)

    async def _find(self, access: Access, id: TaskId) -> Task | None:
        """The task as it stands. This keeps the index up to date."""
        seen = self._seen(access, id)
        number, task = seen and seen.number, await _look_up(access, id, seen)
        if seen is None:
            return task
        if number != seen.number:  # it changed meanwhile, so what was read may be out of date
            return await self._find(access, id)
        if task is None:  # its conversation has been deleted
            self._index.forget(access.caller.name, id)
            return None
        return attrs.evolve(task, changed_at=self._index.note(access.caller.name, id, task.state).changed_at)

    async def _answer(self, access: Access, id: TaskId, message: Message) -> Task:
        task = await self.get(access, id)
        if message.context_id not in (None, "", id.context):
            raise ConfigError("the contextId is not that of the task")
        mark = fingerprint([id.message_id, message.message_id, message.parts])
        if await self._is_repeat(access, task, message, mark):  # it must not answer what the task has asked since
            return await self.get(access, id)
        if not task.requests or _turns_of(access, id):
            raise RpcError(
                UNSUPPORTED, "the task is not waiting for input: leave out taskId to start another in its context"
            )
        answers = [attrs.evolve(answer, message_id=mark) for answer in message.answers(task.requests)]
        turn = await access.submit_answers(id.context, *answers, message_id=id.message_id)
        task = self._follow(access, Task(id, "WORKING"), turn)
        if not access.service.can_read and (seen := self._seen(access, id)):
            seen.answered_by.add(mark)
        return task

    async def _is_repeat(self, access: Access, task: Task, message: Message, mark: str) -> bool:
        """Whether this message has answered before, on any replica. The store keeps its mark with its answers."""
        seen, context = self._seen(access, task.id), task.id.context
        answers = [answer for turn in access.turns(context) for answer in turn.answers]
        answers += [entry.answer for entry in await access.scheduled(context) if entry.answer]
        if access.service.can_read:
            answers += await access.stored_answers(context)
        elif seen and mark in seen.answered_by:
            return True
        elif (access.store is not None or seen is None) and None in message.named_requests():
            raise ConfigError("this server cannot tell a repeated answer from a new one: name the requestId")
        answers += [answer for turn in access.turns(context) for answer in turn.answers]  # that came meanwhile
        return any(answer.message_id == mark for answer in answers)

    def _follow(self, access: Access, task: Task, turn: Turn) -> Task:
        """Put the task in the index, and keep it up to date there when the turn ends."""
        id, caller = task.id, access.caller.name
        seen = self._index.note(caller, id, task.state)
        seen.end, seen.is_withdrawn, changed_at = None, False, seen.changed_at

        def note_end() -> None:
            if (end := Task.of_turn(id, turn)) is None:
                return
            self._index.note(caller, id, end.state)
            may_have_no_record = not (turn.mail_id or turn.answers) and (not turn.has_begun or end.state == "CANCELED")
            if may_have_no_record or access.service.draining.is_set():
                seen.end = end

        if turn.is_over:
            note_end()
        else:
            turn.at_end.callback(note_end)
        return Task(id, task.state, turn=turn, changed_at=changed_at)


def _label(access: Access) -> str:
    """Under which the mailbox lists the caller's tasks."""
    return f"a2a/{access.prefix}"


async def _dated(access: Access, task: Task) -> Task:
    """With the time that the store has for its status, which is the same on every replica."""
    if not access.service.can_read or access.service.draining.is_set():
        return task
    page = await access.chats.submitted(_label(access), key=access.key(task.id.context), message_id=task.id.message_id)
    return attrs.evolve(task, changed_at=page.messages[0].changed) if page.messages else task


def _may_look_up(access: Access, message: Message, seen: Seen | None) -> bool:
    """A new context has no task yet. To read a store of the host's own would wait for the running turn."""
    return bool(message.context_id) and (access.service.has_mailbox or seen is not None)


def _turns_of(access: Access, id: TaskId) -> list[Turn]:
    return [turn for turn in access.turns(id.context) if turn.message_id == id.message_id]


async def _look_up(access: Access, id: TaskId, seen: Seen | None) -> Task | None:
    if seen and seen.is_withdrawn:
        return Task(id, "CANCELED")
    if turns := _turns_of(access, id):
        turn = turns[-1]
        is_working = turn.has_begun or turn.answers or (turn.is_stored and not await _is_queued(access, id))
        return Task(id, "WORKING" if is_working else "SUBMITTED", turn=turn)
    if seen and seen.end and access.service.draining.is_set():
        return seen.end
    try:
        result = await access.chats.result(access.key(id.context), id.message_id)
    except ConversationBusy:
        return Task(id, "SUBMITTED" if await _is_queued(access, id) else "WORKING")
    if result is None:
        return seen.end if seen else None
    if asked := {request.id for request in result.requests}:
        waiting = await access.scheduled(id.context)
        if answers := [entry.message_id for entry in waiting if entry.answer and entry.answer.id in asked]:
            return Task(id, "WORKING", waiting_answers=answers)
    if result.status == "pending" and not asked and await _has_later_message(access, id):
        return Task(id, "COMPLETED", "the workflow has gone on with a later message, whose task has the answer")
    return Task.of_result(id, result)


async def _has_later_message(access: Access, id: TaskId) -> bool:
    dialogue = await access.chats.dialogue(access.key(id.context))
    return next((line["message_id"] for line in reversed(dialogue) if line["message_id"]), None) != id.message_id


async def _is_queued(access: Access, id: TaskId) -> bool:
    return any(entry.message_id == id.message_id for entry in await access.scheduled(id.context))


async def _is_parked(access: Access, task: Task) -> bool:
    """Whether its turn waits for answers and is still its conversation's latest."""
    if not (task.result and task.requests) or access.turns(task.id.context):
        return False
    view = await access.chats.inspect(access.key(task.id.context))
    return view is not None and view.state == "suspended" and view.turns == task.result.turns
