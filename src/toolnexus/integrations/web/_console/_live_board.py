"""The board of one conversation, kept up to date while a page shows it or a turn that it follows runs."""

import contextlib
import time
import weakref
from collections.abc import Iterator

import anyio
import anyio.to_thread

from ....agents import DoneEvent, PendingEvent, StateEvent
from ....stores import RunInfo
from ..._agent_tree import UNDER_WAY
from ..._html._board import Board
from ..._html._entries import Entry, read_messages
from ..._html._words import status_word
from .._http import explain
from .._service import Access, Service
from .._turn import Turn
from ._input import Message, prompt_entries

POLL_SECONDS = 1.0  # how soon a page shows what another process has stored
MAX_STEERED = 10_000


class ConsoleState:
    """What the console keeps for one app. Everything is stored by conversation key, so it belongs to one caller."""

    def __init__(self) -> None:
        self.live: dict[str, LiveBoard] = {}
        self.boards: dict[str, Board] = {}  # only if no store can be read, as they are then the only record of trees
        self.steered: dict[tuple[str, str], None] = {}  # the keys and ids of the latest messages that joined a turn

    @staticmethod
    def of(access: Access) -> "ConsoleState":
        if access.service not in _states:
            _states[access.service] = ConsoleState()
        return _states[access.service]


_states: weakref.WeakKeyDictionary[Service, ConsoleState] = weakref.WeakKeyDictionary()


class LiveBoard:
    """Reads the board from the store, and folds in the events of each turn that begins while it is held.

    The open requests never come from events, which do not tell when one is withdrawn. They are always asked for.
    """

    def __init__(self, access: Access, conversation: str) -> None:
        self.access, self.conversation, self.key = access, conversation, access.key(conversation)
        self.board = Board()
        self.problem = ""  # why the latest turn could not run
        self.changed = anyio.Event()
        self.typed: weakref.WeakKeyDictionary[Turn, Message] = weakref.WeakKeyDictionary()  # as the page sent them
        self._state = ConsoleState.of(access)
        self._followed: list[Turn] = []
        self._applying = anyio.Lock()  # one turn's events at a time, in the order in which the turns began
        self._loading = anyio.Lock()
        self._is_loaded = False
        self._has_asked = False  # a followed turn has opened a request
        self._stamp: object = None  # what the store said of the run when the board was read. `None` is out of date
        self._polled = self._heard = 0.0
        self._users = 0
        self._watching = contextlib.ExitStack()

    @staticmethod
    @contextlib.contextmanager
    def of(access: Access, conversation: str) -> Iterator["LiveBoard"]:
        live = ConsoleState.of(access).live.get(access.key(conversation)) or LiveBoard(access, conversation)
        live._hold()
        try:
            yield live
        finally:
            live._release()

    def turns(self) -> list[Turn]:
        """The conversation's turns that this process runs, whether or not they are followed."""
        return [turn for turn in self.access.turns() if turn.conversation == self.conversation]

    @property
    def status(self) -> str:
        if self._followed or self.turns():
            return "running"
        return status_word(self.board.top.status) if self.board.top else "new"

    def answered(self) -> set[str]:
        """The requests whose answers are on their way."""
        return {answer.id for turn in self.turns() for answer in turn.answers}

    def silence(self) -> float:
        """For how many seconds a followed turn has had no event."""
        return time.monotonic() - self._heard if self._followed else 0

    def announce(self) -> None:
        self.changed.set()
        self.changed = anyio.Event()

    async def refresh(self, *, at_once: bool = False) -> None:
        """Read the conversation again if it has changed. Raises `StoreError`."""
        async with self._loading:
            if self._followed:
                if self._has_asked or self.board.requests:
                    await self._read_requests(self.board)
            elif at_once or self._stamp is None or time.monotonic() - self._polled >= POLL_SECONDS:
                stamp, board = await (self._read_store() if self.access.service.can_read else self._read_history())
                self._polled = time.monotonic()
                if board and not self._followed:  # else the board may have steps that the turn's events would repeat
                    self.board, self._stamp, self._is_loaded, self._has_asked = board, stamp, True, False
                    self.announce()

    def has_taken(self, message_id: str | None) -> bool:
        """Whether this message runs or has steered a turn. The conversation itself knows those that have a result."""
        is_running = any(turn.message_id == message_id for turn in self.turns())
        return bool(message_id) and (is_running or (self.key, message_id) in self._state.steered)

    async def steer(self, text: str, message_id: str | None) -> bool:
        """Steer the running turn. Return false if no turn takes the text."""
        steered, mark, is_taken = self._state.steered, (self.key, message_id or ""), False
        steered[mark] = None  # before the wait, in which a repeat may come
        try:
            with anyio.CancelScope(shield=True):
                is_taken = await self.access.chats.steer(self.key, text)
        finally:
            if not is_taken:
                steered.pop(mark, None)
        if len(steered) > MAX_STEERED:
            del steered[next(iter(steered))]
        if is_taken and (top := self.board.top):
            (top.held if top.streamed else top.entries).append(Entry("user", [text], is_steering=True))
            self.announce()
        return is_taken

    def forget(self) -> None:
        """The conversation has been deleted."""
        self._state.boards.pop(self.key, None)
        self.board, self._stamp, self.problem = Board(), None, ""
        self.announce()

    async def _read_store(self) -> tuple[object, Board | None]:
        """Read the board from the store. Return no board if nothing has changed."""
        infos: list[RunInfo] = await self.access.store.runs(prefix=self.key)
        info = next((each for each in infos if each.run_id == self.key), None)
        if info is None:
            return (info,), None if self._stamp == (info,) else Board()
        if self._stamp == (info,):
            self.board.drop_expired_requests()
            return (info,), None
        return (info,), await anyio.to_thread.run_sync(Board.of, await self.access.store.read(self.key))

    async def _read_history(self) -> tuple[object, Board | None]:
        """With no store to read, the tree is what the console saw of it, and only the chat can be read again."""
        if self.access.store is not None and self.turns():  # `history` would wait for the turn's lock
            return None, None
        history, board = await self.access.chats.history(self.key), self._state.boards.get(self.key) or Board()
        view = await self.access.chats.inspect(self.key)
        stamp = len(history), bool(self.turns())
        if (history or board.top) and stamp != self._stamp and not self._followed:
            self._state.boards[self.key], top = board, board.top_named(self.access.agent.name)
            seen = {entry.id: entry for entry in top.entries if entry.id}  # events tell more of a call than its message
            steering = [entry for entry in top.entries + top.held if entry.is_steering]
            unread = steering[-view.inbox :] if view and view.inbox else []
            top.entries, top.held = [*(seen.get(entry.id, entry) for entry in read_messages(history)), *unread], []
            top.open_calls |= {entry.id: entry for entry in top.entries if entry.status == "waiting"}
            if top.status in UNDER_WAY:
                top.status = "pending" if top.open_calls or top.status == "pending" else "idle"
            top.html.clear()
        await self._read_requests(board)
        return stamp, board if stamp != self._stamp else None

    async def _read_requests(self, board: Board) -> None:
        was_at_rest = not (self._followed or self.turns())
        found = await self.access.chats.pending(prefix=self.key)
        board.set_requests(each.request for each in found if each.run_id == self.key)
        if was_at_rest and not (self._followed or self.turns()):
            board.end_waits()

    def _hold(self) -> None:
        self._users += 1
        if self._users == 1:
            self._state.live[self.key] = self
            self._watching.enter_context(self.access.watch(self._on_turn))

    def _release(self) -> None:
        self._users -= 1
        if not self._users:
            del self._state.live[self.key]
            self._watching.close()

    def _on_turn(self, turn: Turn) -> None:
        if turn.conversation != self.conversation:
            return
        self.problem = ""
        for answer in turn.answers:
            self.board.answer(answer)
        if self._is_loaded and all(each is turn or each in self._followed for each in self.turns()):
            self._hold()
            self._heard = self._heard if self._followed else time.monotonic()
            self._followed.append(turn)
            self.access.service.tasks.start_soon(self._follow, turn, name="console")
        self.announce()

    async def _follow(self, turn: Turn) -> None:
        try:
            async with self._applying:
                if not (turn.answers and await _has_joined(turn)):
                    await self._apply_events(turn)
        except Exception as error:  # the task group is the whole app's
            self.problem = explain(error)[1]
        finally:
            self.problem = turn.failure[1] if turn.failure else self.problem
            self._followed.remove(turn)
            self._stamp = None
            self.announce()
            self._release()

    async def _apply_events(self, turn: Turn) -> None:
        board, seen = self.board, 0
        while events := await turn.events_after(seen):
            if not seen:
                self._begin(board, turn)
            for event in events:
                board.apply(event)
                self._has_asked |= isinstance(event, PendingEvent)
            seen, self._heard = seen + len(events), time.monotonic()
            self.announce()
        board.stop_clock()
        if seen and not isinstance(turn.events[-1], DoneEvent):  # its client hung up
            board.end_turns("interrupted")

    def _begin(self, board: Board, turn: Turn) -> None:
        top = board.top_named(self.access.agent.name)
        board.start_clock()
        if turn.prompt is not None or top.status not in ("pending", "cut off"):
            board.begin_message()
        for entry in prompt_entries(turn.prompt) if turn.prompt is not None else ():
            board.say(top, entry)
        if not self.access.service.can_read:
            self._state.boards[self.key] = board


async def _has_joined(turn: Turn) -> bool:
    """Whether these answers went into a turn that was running. Their events then repeat that turn's."""
    seen = 0
    while events := await turn.events_after(seen):
        seen += len(events)
        for event in events:
            if isinstance(event, StateEvent) and event.handle_id.count("/") == 1:
                return event.old == "running"
    return True  # no turn ran, so there is nothing to apply
