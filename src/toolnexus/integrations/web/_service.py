"""`Service`, which lives as long as the app, and `Access`, the part of it that one caller may reach."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import anyio.abc
import attrs
from starlette.requests import Request

from ... import Answer, ConfigError, Tool
from ...agents import Agent, Budget, Conversations, HandleStateError, Stream, open_conversations
from ._callers import Caller
from ._context import with_page_context
from ._limits import RequestLimits
from ._turn import Turn

MAX_ID_CHARS = 200
MAX_SUMMARIES = 10_000
Watcher = Callable[[Turn], None]


@attrs.define
class Summary:
    """A conversation's first words, and how its latest turn ended."""

    title: str
    status: str | None = None


class Service:
    """The open conversations, and the task group in which their turns run."""

    chats: Conversations[Any]
    tasks: anyio.abc.TaskGroup

    def __init__(
        self, agent: Agent[Any], message_budget: Budget | None, max_requests: int, options: dict[str, Any]
    ) -> None:
        self.agent, self.message_budget, self.options = agent, message_budget, options
        self.limits = RequestLimits(max_requests)
        self.store: Any = options.get("store")
        self.turns: dict[str, list[Turn]] = {}  # by the caller's name: those that are not over, oldest first
        self.watchers: dict[str, list[Watcher]] = {}
        self.can_read = hasattr(self.store, "read") and hasattr(self.store, "runs")  # a host's own may not
        self.summaries: dict[str, Summary] = {}  # by key, the latest last. Only if no store can be read
        self.opened, self.draining, self.closed = anyio.Event(), anyio.Event(), anyio.Event()

    async def run(self, task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Serve until `draining` is set. The running turns then get the option `shutdown_ms` to finish."""
        try:
            async with anyio.create_task_group() as self.tasks:
                served = with_page_context(self.agent, self.options.get("hooks"))
                async with open_conversations(served, **self.options) as self.chats:
                    self.opened.set()
                    task_status.started()
                    await self.draining.wait()
                for turn in [turn for turns in self.turns.values() for turn in turns]:
                    await turn.wait()  # for its last events
                self.tasks.cancel_scope.cancel()
        finally:
            for event in self.opened, self.draining, self.closed:
                event.set()


class Access:
    """The service as one caller has it. Routes name a conversation by the caller's own id for it, and never by key."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self.service, self.caller = service, caller
        self.agent, self.chats, self.store = service.agent, service.chats, service.store
        # With no slash left in the name, one caller's prefix is never the start of another's.
        self.prefix = caller.name.replace("%", "%25").replace("/", "%2F") + "/"

    @staticmethod
    def of(request: Request) -> "Access":
        """Raises `KeyError` on a public path, which has no caller."""
        access: Access = request.scope["toolnexus.access"]
        return access

    def key(self, conversation: str) -> str:
        """The key for `chats`, and the run's id in the store. Raises `ConfigError`."""
        if not (isinstance(conversation, str) and 0 < len(conversation) <= MAX_ID_CHARS and conversation.isprintable()):
            raise ConfigError(f"the id of a conversation must be 1 to {MAX_ID_CHARS} printable characters")
        return self.prefix + conversation

    def send(
        self,
        conversation: str,
        prompt: Any,
        *,
        message_id: str | None = None,
        tools: Sequence[Tool] = (),
        context: str = "",
        **policies: Any,
    ) -> Turn:
        """Start a message's turn. It goes on if the request ends. `policies` are `if_busy` and `if_pending`."""
        options = {"message_id": message_id, **policies}
        opening = self.chats.stream(self.key(conversation), prompt, **options, **self._for_turn(tools))
        return self._start(Turn(conversation, prompt=prompt, message_id=message_id), opening, context)

    def resume(
        self,
        conversation: str,
        *answers: Answer,
        message_id: str | None = None,
        tools: Sequence[Tool] = (),
        context: str = "",
    ) -> Turn:
        """Start the turn that these answers resume. `message_id` only labels the turn."""
        opening = self.chats.stream_resume(self.key(conversation), *answers, **self._for_turn(tools))
        return self._start(Turn(conversation, message_id=message_id, answers=answers), opening, context)

    async def has_cut_turn(self, conversation: str) -> bool:
        """Whether the store has a turn of the conversation that is unfinished, and that no process is running."""
        key = self.key(conversation)
        runs = await self.store.runs(prefix=key) if self.service.can_read else []
        return any(run.run_id == key and run.status == "running" and not run.owned for run in runs)

    async def stored_answers(self, conversation: str) -> list[Answer]:
        """Every answer that the conversation has had, on any replica. Needs a store that can be read."""
        run = await self.store.read(self.key(conversation))
        return [answer for handle in run.handles for call in handle.calls.values() for answer in call.answers]

    async def delete(self, conversation: str) -> None:
        await self.chats.delete(self.key(conversation))
        self.service.summaries.pop(self.key(conversation), None)

    def turns(self) -> list[Turn]:
        """The caller's turns in this process that run or wait to, oldest first."""
        return [turn for turn in self.service.turns.get(self.caller.name, ()) if not turn.is_over]

    def watch(self, watcher: Watcher) -> contextlib.AbstractContextManager[None]:
        """In this block, `watcher` is called with each turn that the caller starts, by any protocol."""
        return _listed(self.service.watchers, self.caller.name, watcher)

    def _for_turn(self, tools: Sequence[Tool]) -> dict[str, Any]:
        caller, budget = self.caller, self.service.message_budget
        return {"deps": caller.deps, "allowances": caller.allowances, "tools": tools, "budget": budget}

    def _start(self, turn: Turn, opening: AbstractAsyncContextManager[Stream[Any]], context: str) -> Turn:
        if self.service.draining.is_set():
            raise HandleStateError("the server is shutting down")
        if not turn.answers:  # answers finish work, so there is always room for them
            self.service.limits.check_room_for_turn(len(self.service.turns.get(self.caller.name, ())))
        turn.context, listing = context, contextlib.ExitStack()
        listing.enter_context(_listed(self.service.turns, self.caller.name, turn))
        if not self.service.can_read:
            listing.enter_context(_summarized(self.service.summaries, self.key(turn.conversation), turn))

        async def run() -> None:
            with listing:
                await turn.run(opening, self.service.draining)

        self.service.tasks.start_soon(run, name="turn")
        for watcher in list(self.service.watchers.get(self.caller.name, ())):
            watcher(turn)
        return turn


@contextlib.contextmanager
def _summarized(summaries: dict[str, Summary], key: str, turn: Turn) -> Iterator[None]:
    parts = turn.prompt if isinstance(turn.prompt, list) else [turn.prompt]
    title = next((part[:1000] for part in reversed(parts) if isinstance(part, str)), "")
    summary = summaries[key] = summaries.pop(key, Summary(title))
    if len(summaries) > MAX_SUMMARIES:
        del summaries[next(iter(summaries))]
    yield
    if turn.has_begun and not turn.failure:
        summary.status = turn.result.status if turn.result else "interrupted"


@contextlib.contextmanager
def _listed(lists: dict[str, list[Any]], name: str, entry: object) -> Iterator[None]:
    lists.setdefault(name, []).append(entry)
    try:
        yield
    finally:
        lists[name].remove(entry)
        if not lists[name]:
            del lists[name]
