"""The public API of conversations: `open_conversations` and `Conversations`."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack

import attrs
import msgspec

from .._actor import _messages as m
from .._definitions._definition import check_callback
from .._definitions._options import Options, RunOptions, check_count, check_options
from .._definitions._result import OutputT, TaskResult
from .._journal._records._edits import Accepted
from .._journal._records._handoffs import HandedOff, HandoffAsked
from .._journal._state import Outcome, digest_of
from .._journal._state_parts import Content
from .._runtime import _supervisor
from .._runtime._calling import Stream, open_stream
from .._runtime._handle import HandleView
from .._runtime._scheduling import HandleScope
from .._runtime._tree import ModelPool
from .._runtime._verbs import AgentLike
from .._util._either_loop import callable_from_asyncio, on_either_loop
from .._util._tasks import ki_protected, protected_context
from .._values._budget import NO_BUDGET, Budget, check_budget
from .._values._errors import ConfigError, ConversationBusy, RunLocked, StoreError, refuse_unknown
from .._values._inbox import InboxItem
from .._values._media import Prompt, to_content
from .._values._results import Answer
from ..models import LLM
from ..stores._views import OpenRequest
from . import _calls, _turns
from ._checking import check_message, has_checks, next_speaker
from ._conversation import Resumer, Shared
from ._directory import LOCK_WAIT_MS, Directory
from ._editing import Editing
from ._if_busy import hold_for_message
from ._interrupting import end_turn
from ._options import CALL_OPTIONS, MESSAGE_OPTIONS, CallOptions, MessageOptions
from ._reading import read_history, read_message, read_requests, read_view
from ._repeats import check_key, recorded, stored_id
from ._turns import Attach

Run = Callable[[Attach], Coroutine[Any, Any, TaskResult[OutputT]]]


@ki_protected
class Conversations(Editing[OutputT]):
    """Any number of conversations with one agent, from `open_conversations`.

    Each conversation is named by a key, which is any text of 1 to 1,024 characters. A new key needs no setup.
    """

    def __init__(self, agent: AgentLike[OutputT], options: Options, budget: Budget, limits: Any, mail: Any) -> None:
        registry, pool = agent.registry(), ModelPool(options.max_concurrent_turns)
        self._shared = Shared(self, registry[agent.name], registry, options, budget, pool, *mail)
        self._directory = Directory(self._shared, *limits)
        self._keeps_mail = options.store is not None and not options.store._reads_need_lock

    @callable_from_asyncio
    async def send(
        self, key: str, prompt: Prompt | InboxItem | None, **options: Unpack[MessageOptions]
    ) -> TaskResult[OutputT]:
        """Send a message, run its turn in this task, and return the result.

        An `InboxItem` reaches the model as mail, and not as the user's words. With `None`, the agent continues where it
        stopped. A cancellation ends the turn as `interrupted`, and the same `message_id` carries it on.

        Raises `ConversationBusy` if `if_busy` or `if_pending` rejects the message, and `RunLocked` if another replica
        holds the conversation for longer than `lock_wait_ms`. In both cases nothing of the message is stored.
        """
        return await self._message(key, prompt, **options)(None)

    def stream(
        self, key: str, prompt: Prompt | InboxItem | None, **options: Unpack[MessageOptions]
    ) -> AbstractAsyncContextManager[Stream[OutputT]]:
        """Like `send`, but as an `async with` block that yields a `Stream`.

        Leaving the block early cancels the turn.
        """
        return open_stream(self._message(key, prompt, **options))

    @callable_from_asyncio
    async def resume(self, key: str, *answers: Answer, **options: Unpack[CallOptions]) -> TaskResult[OutputT]:
        """Answer open requests, including deferred ones, and continue the conversation to its next result.

        Raises `UnknownRequest` for a request that is not open. With no answers, this continues whatever can go on by
        itself, such as a turn that was cut or whose request has expired, or else returns the last result. With
        `work=False`, that includes the next submitted message that is due.
        """
        return await self._answers(key, answers, **options)(None)

    def stream_resume(
        self, key: str, *answers: Answer, **options: Unpack[CallOptions]
    ) -> AbstractAsyncContextManager[Stream[OutputT]]:
        """Like `resume`, but as an `async with` block that yields a `Stream`."""
        return open_stream(self._answers(key, answers, **options))

    @callable_from_asyncio
    async def steer(self, key: str, text: str, *, message_id: str | None = None) -> bool:
        """Send the user's text to the running turn. The model reads the text before its next call or its answer.

        Returns true once the text is stored, and false if this replica is not running a turn of the conversation, or if
        a check refuses the text; use `send` then. Raises `InboxFull` if the inbox has no room. The same `message_id`
        again adds nothing, here or through `send` or `submit`.
        """
        id, cell = None if message_id is None else stored_id(message_id), self._directory.running(key)
        if not (cell and _turns.takes_steering(cell)):
            return False
        item, shared = InboxItem(from_="user", text=text, trusted=True), self._shared
        if has_checks(shared, item):
            checked = await check_message(shared, key, next_speaker(shared, cell.agent), item, {"deps": cell.deps})
            if isinstance(checked, Outcome):
                return False
            item = checked
        if message_id is not None and await _calls.was_accepted(self._directory, key, message_id):
            return True
        held = self._directory.get(key)
        if not (held and cell is held.running and _turns.takes_steering(cell)):
            return False
        if id is None or id not in (*held.steered, cell.agent.origin.message_id):
            cell.send(m.Post(item, steer=True))
            if id is not None:
                held.steered += (id,)
                cell.record(Accepted(id, digest_of(item.text)))
        if cell.tree.writer:
            await cell.tree.writer.flush()
        return True

    @callable_from_asyncio
    async def interrupt(self, key: str, *, handle_id: str | None = None) -> None:
        """End the conversation's turn, on whichever replica it runs, and the messages that are queued on this replica.

        Deferred requests stay open. With `handle_id`, end only that handle's turn, which must be running on this
        replica.
        """
        cell = self._directory.running(key)
        if handle_id is not None and not (cell and handle_id == cell.agent.id):
            if cell and (child := cell.tree.cells.get(handle_id)):
                child.send(m.Interrupt())
            return
        self._directory.interrupt(key)
        if not (cell and cell in HandleScope.cells()):
            await end_turn(self._directory, key)

    @callable_from_asyncio
    async def compact(self, key: str, **options: Unpack[CallOptions]) -> TaskResult[OutputT]:
        """Compact the transcript now, by running a turn that only calls `before_llm`, with `force` set in its event."""
        return await self._message(key, None, "compact", **options)(None)

    @callable_from_asyncio
    async def extend(self, key: str, budget: Budget) -> None:
        """Raise the caps on the conversation's whole life by the amounts in `budget`."""
        budget = check_budget(budget)
        if cell := self._directory.running(key):
            _supervisor.extend(cell, budget)
            return await cell.tree.writer.flush() if cell.tree.writer else None
        async with self._directory.holding(key) as conversation:
            _supervisor.extend(conversation.agent_or_new(), budget)

    @callable_from_asyncio
    async def handoff(self, key: str, name: str) -> None:
        """Give the conversation to the first agent, or to any that its handoffs lead to. No model is called.

        It waits for a running turn. Open requests stay with the agents that made them.
        """
        refuse_unknown("agent", [name], self._shared.definition.family())
        async with self._directory.holding(key) as conversation:
            agent = (cell := conversation.agent_or_new()).agent
            if name != agent.next_speaker_name:
                cell.record(HandoffAsked(name) if agent.turn else HandedOff(agent.speaker_name, name))

    @callable_from_asyncio
    async def reload(self, agent: AgentLike[OutputT], *, llm: LLM | dict[str, Any] | None = None) -> None:
        """Replace the agent's definition, and optionally the `llm`, from each conversation's next turn on."""
        shared, registry = self._shared, agent.registry()
        if agent.name != shared.definition.name:
            raise ConfigError(f"these conversations are with {shared.definition.name!r}, not with {agent.name!r}")
        shared.options = msgspec.structs.replace(shared.options, **check_options({"llm": llm}))
        shared.definition, shared.registry, shared.pool.prices = registry[agent.name], registry, {}

    @callable_from_asyncio
    async def delete(self, key: str) -> None:
        """Stop the conversation's turn, close its handles, and delete it with its requests.

        An unknown key is not an error.
        """
        directory, store = self._directory, self._directory.store
        if store is not None:
            store._require("delete")
        directory.refuse_own_turn(key)
        directory.interrupt(key)
        try:
            async with directory.holding(key, stop_owner=True) as conversation:
                await conversation.delete()
        except RunLocked:
            raise
        except StoreError:  # it cannot be loaded, which must not keep it for ever
            assert store is not None
            await store.delete(key)
        if directory.mailbox:
            self._mailbox.forget(key)

    @callable_from_asyncio
    async def history(self, key: str) -> list[dict[str, Any]]:
        """Return all messages so far, including those that a compactor removed. Does not wait for a running turn."""
        return list(msgspec.to_builtins(await read_history(self._directory, key)))

    @callable_from_asyncio
    async def result(self, key: str, message_id: str) -> TaskResult[OutputT] | None:
        """Return the latest result of a message, or `None` for an unknown id. Does not run or wait for a turn.

        Raises `ConversationBusy` if the message still waits or runs, or its process was killed.
        """
        agent, receipt = await read_message(self._directory, key, id := stored_id(message_id))
        if agent and agent.origin.message_id == id and agent.is_active and not agent.parked:
            raise ConversationBusy(f"the message {message_id!r} of {key!r} has no result yet")
        if not (agent and receipt):
            return await self._mailbox.result(key, message_id) if self._may_have_mail else None
        return recorded(Resumer(self, key), key, agent, self._shared.definition, receipt)

    @callable_from_asyncio
    async def pending(self, *, key: str | None = None, prefix: str = "") -> list[OpenRequest]:
        """Return the open requests of one `key`, or of the keys that start with `prefix`. Each `run_id` is a key.

        Those of other agents in the same store are left out: `store.pending` has them all.
        """
        return await read_requests(self._directory, key, prefix)

    @callable_from_asyncio
    async def inspect(self, key: str) -> HandleView | None:
        """Return the agent's state, spend and caps, or `None` before the first message. Does not wait for a turn."""
        return await read_view(self._directory, key)

    # These check their arguments at once, and give the run for `send` or `stream` to start.

    def _message(
        self, key: str, prompt: Prompt | InboxItem | None, body: str | None = None, /, **options: Any
    ) -> Run[OutputT]:
        given = self._shared.check_call(options, MESSAGE_OPTIONS)
        self._directory.check_open(key)
        refuse_unknown("if_busy", [given.get("if_busy", "queue")], ("queue", "reject", "interrupt"))
        refuse_unknown("if_pending", [given.get("if_pending", "defer")], ("defer", "decline", "reject"))
        id = stored_id(given["message_id"]) if "message_id" in given else None
        for name in given.keys() & {"replaces", "attempt_id"}:
            check_key(name, given[name])
        if "replaces" in given and prompt is None:
            raise ConfigError("a message that replaces another needs a prompt")
        content = prompt if isinstance(prompt, InboxItem | None) else to_content(prompt)
        return functools.partial(self._run_message, key, id, content, body, given)

    async def _run_message(
        self,
        key: str,
        id: str | None,
        content: Content | InboxItem | None,
        body: str | None,
        given: Mapping[str, Any],
        attach: Attach,
    ) -> TaskResult[OutputT]:
        if_busy = given.get("if_busy", "queue")
        filled = await _calls.with_setup(self._shared, key, given) if self._shared.setup else given
        async with contextlib.AsyncExitStack() as stack:
            held = await hold_for_message(self._directory, stack, key, id, if_busy)
            if self._keeps_mail and if_busy != "interrupt" and held.was_cut_in_other_than(id):
                await self._mailbox.carry_on(held)
            return self._resumable(key, await _calls.send_on(held, id, content, filled, attach, body), given)

    def _answers(self, key: str, answers: Sequence[Answer], /, **options: Any) -> Run[OutputT]:
        directory, given = self._directory, self._shared.check_call(options, CALL_OPTIONS)
        for answer in answers:
            if not isinstance(answer, Answer):
                raise ConfigError(f"expected an Answer, not {type(answer).__name__}")

        @ki_protected
        async def run(attach: Attach) -> TaskResult[OutputT]:
            if (cell := directory.running(key)) and _turns.can_join(cell, answers):
                return self._resumable(key, await _turns.join(cell, answers, attach), given)
            if not (answers or self._shared.work) and (self._keeps_mail or directory.mailbox):
                directory.check_open(key)
                if (result := await self._mailbox.run_due(key, given, attach)) is not None:
                    return self._resumable(key, result, given)
            filled = await _calls.with_setup(self._shared, key, given)
            async with directory.holding(key, runs_a_turn=True) as held:
                return self._resumable(key, await _calls.resume_on(held, answers, filled, attach), given)

        return run

    def _resumable(self, key: str, result: TaskResult[OutputT], given: Mapping[str, Any]) -> TaskResult[OutputT]:
        if result.requests and (lasting := {name: given[name] for name in given.keys() & CALL_OPTIONS - {"budget"}}):
            return attrs.evolve(result, runtime=Resumer(self, key, lasting))
        return result


def open_conversations(
    agent: AgentLike[OutputT],
    *,
    max_loaded: int = 1000,
    lock_wait_ms: float = LOCK_WAIT_MS,
    setup: Callable[[str], Any] | None = None,
    on_result: Callable[[str, str, TaskResult[OutputT]], Any] | None = None,
    work: bool = True,
    **options: Unpack[RunOptions],
) -> AbstractAsyncContextManager[Conversations[OutputT]]:
    """Open `Conversations` with this agent, as an `async with` block on trio or asyncio.

    `options` are those of `RunOptions`, except for `run_id`. `budget` caps the whole life of each conversation. With a
    `store`, at most `max_loaded` idle conversations stay in memory. Leaving the block gives running turns `shutdown_ms`
    to finish, or no time after an exception or a cancellation.

    The block runs the agent's submitted messages, whichever replica they were submitted to, unless `work` is false.
    `setup(key)` returns the `CallOptions` for each turn whose call does not give them. `on_result(key, message_id,
    result)` is called at least once for each submitted turn.
    """
    if not hasattr(agent, "registry"):
        raise ConfigError(f"open_conversations takes an Agent, not {type(agent).__name__}")
    if "run_id" in (checked := check_options(options)):
        raise ConfigError("a conversation's run_id is its key, so open_conversations takes none")
    limits = check_count("max_loaded", max_loaded, 0), check_count("lock_wait_ms", lock_wait_ms, 0)
    if not isinstance(work, bool):
        raise ConfigError(f"work must be True or False, not {work!r}")
    mail = check_callback("setup", setup), check_callback("on_result", on_result), work
    checked["keep_closed"], budget = 0, checked.pop("budget", NO_BUDGET)
    return on_either_loop(functools.partial(_serving, agent, Options(**checked), budget, limits, mail))


@protected_context
async def _serving(agent: AgentLike[OutputT], *settings: Any) -> AsyncIterator[Conversations[OutputT]]:
    chats = Conversations(agent, *settings)
    async with chats._directory.opened():
        if chats._keeps_mail and chats._shared.work:
            _ = chats._mailbox  # the store may have mail already
        yield chats
