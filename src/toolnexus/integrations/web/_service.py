"""`Service`, which lives as long as the app: the open conversations, and the turns that its requests have started."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import anyio.abc
import attrs

from ... import ConfigError
from ...agents import Agent, Budget, Conversations, HandleStateError, Stream, open_conversations
from ...stores import PostgresStore, SqliteStore
from ._callers import Caller, call_host
from ._context import with_page_context
from ._limits import RequestLimits
from ._turn import Turn

MAX_REMEMBERED = 10_000  # entries in each table that `remember` fills
Watcher = Callable[[Turn], None]


@attrs.define
class Summary:
    """A conversation's first words, and how its latest turn ended."""

    title: str = ""  # read once it is listed
    status: str | None = None


def prefix_of(caller: Caller) -> str:
    """The start of the caller's keys. With no slash left in the name, it is never the start of another's."""
    return caller.name.replace("%", "%25").replace("/", "%2F") + "/"


class Service:
    chats: Conversations[Any]
    tasks: anyio.abc.TaskGroup

    def __init__(
        self, agent: Agent[Any], message_budget: Budget | None, max_requests: int, options: dict[str, Any]
    ) -> None:
        self.agent, self.message_budget, self.options = agent, message_budget, options
        self.limits = RequestLimits(max_requests)
        self.store: Any = options.get("store")
        self.can_read = hasattr(self.store, "read") and hasattr(self.store, "runs")  # a host's own may not
        self.has_mailbox = isinstance(self.store, SqliteStore | PostgresStore | None)
        self.turns: dict[str, list[Turn]] = {}  # by the caller's prefix: those that are not over, oldest first
        self.watchers: dict[str, list[Watcher]] = {}  # by the caller's prefix
        self.summaries: dict[str, Summary] = {}  # by key, the latest last. Only if no store can be read
        self._deps: dict[str, Any] = {}  # by the caller's prefix: those of its latest request, the latest last
        self.opened, self.draining, self.closed = anyio.Event(), anyio.Event(), anyio.Event()

    async def run(self, task_status: anyio.abc.TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Serve until `draining` is set. The running turns then get the option `shutdown_ms` to finish."""
        try:
            async with anyio.create_task_group() as self.tasks:
                served = with_page_context(self.agent, self.options.get("hooks"))
                options: dict[str, Any] = self.options | {"setup": self._setup}
                async with open_conversations(served, **options) as self.chats:
                    self.opened.set()
                    task_status.started()
                    await self.draining.wait()
                for turn in [turn for turns in self.turns.values() for turn in turns]:
                    await turn.wait()  # for its last events
                self.tasks.cancel_scope.cancel()
        finally:
            for event in self.opened, self.draining, self.closed:
                event.set()

    def note_caller(self, caller: Caller) -> None:
        """Deps cannot be stored. So after a restart, work that needs them goes on with those of any later request."""
        had = self._deps.pop(prefix := prefix_of(caller), None)
        if caller.deps is not None:
            remember(self._deps, prefix, caller.deps)
            if had is None and not self.draining.is_set():
                self.tasks.start_soon(self._nudge, prefix)

    async def _nudge(self, prefix: str) -> None:
        with contextlib.suppress(HandleStateError):  # they have closed meanwhile
            await self.chats.nudge(prefix=prefix)

    def start(self, caller: Caller, turn: Turn, opening: AbstractAsyncContextManager[Stream[Any]]) -> Turn:
        """Run the turn, or listen to it, in a task that outlives the request."""
        if self.draining.is_set():
            raise HandleStateError("the server is shutting down")
        prefix, turn.deps = prefix_of(caller), caller.deps
        if not turn.answers:  # answers finish work, so there is always room for them
            self.limits.check_room_for_turn(len(self.turns.get(prefix, ())))
        turn.at_end.enter_context(listed(self.turns, prefix, turn))
        if not self.can_read:
            turn.at_end.enter_context(self._summarized(prefix + turn.conversation, turn))
        self.tasks.start_soon(turn.run, opening, self.draining, name="turn")
        for watcher in list(self.watchers.get(prefix, ())):
            watcher(turn)
        return turn

    async def _setup(self, key: str) -> dict[str, Any]:
        """The options of a turn that the mailbox runs. A caller's deps come before those of the host's `setup`."""
        own = await call_host(self.options["setup"], key) if self.options.get("setup") else None
        if not isinstance(own, Mapping | None):
            raise ConfigError(f"setup must return a dict of options, such as deps, not {type(own).__name__}")
        name, slash, conversation = key.partition("/")
        turns = self.turns.get(name + slash, ())
        waiting = (turn.deps for turn in turns if turn.conversation == conversation and not turn.has_begun)
        deps = next(waiting, self._deps.get(name + slash))
        return {"budget": self.message_budget, **(own or {}), **({} if deps is None else {"deps": deps})}

    @contextlib.contextmanager
    def _summarized(self, key: str, turn: Turn) -> Iterator[None]:
        remember(self.summaries, key, summary := self.summaries.pop(key, Summary()))
        yield
        if turn.has_begun and not turn.failure:
            summary.status = turn.result.status if turn.result else "interrupted"


def remember(latest_last: dict[str, Any], name: str, value: object) -> None:
    latest_last[name] = value
    if len(latest_last) > MAX_REMEMBERED:
        del latest_last[next(iter(latest_last))]


@contextlib.contextmanager
def listed(lists: dict[str, list[Any]], name: str, entry: object) -> Iterator[None]:
    lists.setdefault(name, []).append(entry)
    try:
        yield
    finally:
        lists[name].remove(entry)
        if not lists[name]:
            del lists[name]
