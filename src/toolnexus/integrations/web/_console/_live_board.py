"""The board of one conversation, kept up to date while a page shows it or a turn that it follows runs."""

import contextlib
import time
import weakref
from collections.abc import Iterator

import anyio
import anyio.to_thread
from starlette.exceptions import HTTPException

from ....agents import DoneEvent, PendingEvent, SpawnedEvent, StateEvent
from ....stores import Scheduled
from ..._failures import not_sent_words
from ..._html._board import Board, take_history
from ..._html._entries import Entry, name_authors
from ..._html._words import status_word
from .._access import Access
from .._http import explain
from .._service import Service
from .._turn import Turn, is_top
from ._input import Redo, prompt_entries

POLL_SECONDS = 1.0  # how soon a page shows what another process has stored


class ConsoleState:
    """What the console keeps for one app. Everything is stored by conversation key, so it belongs to one caller."""

    def __init__(self) -> None:
        self.live: dict[str, LiveBoard] = {}
        self.boards: dict[str, Board] = {}  # only if no store can be read, as they are then the only record of trees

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
        self.edits: dict[str | None, Redo] = {}  # by the id of a message: the one whose place it takes
        self.changed = anyio.Event()
        self.sending = anyio.Lock()  # so that a repeat sees the message that it repeats
        self._state = ConsoleState.of(access)
        self._followed: list[Turn] = []
        self._applying = anyio.Lock()  # one turn's events at a time, in the order in which the turns began
        self._loading = anyio.Lock()
        self._is_loaded = False
        self._steered: set[str] = set()  # the ids of the steering text that the board shows
        self._has_asked = False  # a followed turn has opened a request
        self._stamp: object = None  # what the store said of the run when the board was read. `None` is out of date
        self._polled = self._heard = 0.0
        self._stored_at: float | None = None  # when the store last heard of a turn that is running
        self._scheduled: list[Scheduled] = []
        self._scheduled_read = -POLL_SECONDS
        self._first_cursor: str | None = None  # of the latest mail whose events were applied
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
        """The conversation's turns that were started here, whether or not they are followed."""
        return self.access.turns(self.conversation)

    @property
    def status(self) -> str:
        if self._followed or self.turns():
            return "running"
        return status_word(self.board.top.status) if self.board.top else "new"

    def answered(self) -> set[str]:
        """The requests whose answers are on their way."""
        stored = {entry.answer.id for entry in self._scheduled if entry.answer and entry.due <= time.time()}
        return stored | {answer.id for turn in self.turns() for answer in turn.answers}

    def scheduled(self) -> list[Scheduled]:
        """What waits in the mailbox. A message that is about to start is left out, so that it does not flash by."""
        turns = self.turns()
        starting = {turn.mail_id for turn in turns if turn.has_begun or (turn is turns[0] and turn in self._followed)}
        return [entry for entry in self._scheduled if entry.message_id not in starting]

    def has_queue(self) -> bool:
        """Whether a message waits for its turn, which later text must not overtake."""
        return any(not entry.answer and entry.due <= time.time() for entry in self.scheduled())

    def note_mail(self) -> None:
        """The mailbox has changed."""
        self._scheduled_read = -POLL_SECONDS
        self.announce()

    @property
    def is_followed(self) -> bool:
        return bool(self._followed)

    def silence(self) -> float:
        """For how many seconds the running turn has had no event, or if it is not followed, no stored step."""
        if self._followed:
            return time.monotonic() - self._heard
        return time.time() - self._stored_at if self._stored_at and self.status == "running" else 0

    def announce(self) -> None:
        self.changed.set()
        self.changed = anyio.Event()

    async def refresh(self, *, at_once: bool = False) -> None:
        """Read the conversation again if it has changed. Raises `StoreError`."""
        async with self._loading:
            if at_once or time.monotonic() - self._scheduled_read >= POLL_SECONDS:
                self._scheduled_read = time.monotonic()
                self._scheduled = await self.access.scheduled(self.conversation)
            if self._followed:
                if self._has_asked or self.board.requests:
                    await self._read_requests(self.board)
            elif at_once or self._stamp is None or time.monotonic() - self._polled >= POLL_SECONDS:
                stamp, board = await (self._read_store() if self.access.service.can_read else self._read_history())
                self._polled = time.monotonic()
                if board and not self._followed:  # else the board may have steps that the turn's events would repeat
                    self.board, self._stamp, self._is_loaded, self._has_asked = board, stamp, True, False
                    self.announce()

    async def has_taken(self, message_id: str) -> bool:
        """Whether this message has been accepted before, or has steered a turn."""
        is_known = self.access.service.has_mailbox and await self.access.has_message(self.conversation, message_id)
        is_running = any(turn.message_id == message_id for turn in self.turns())
        return is_known or is_running

    async def steer(self, text: str, message_id: str) -> bool:
        """Steer the running turn. Return false if no turn takes the text."""
        with anyio.CancelScope(shield=True):
            is_taken = await self.access.chats.steer(self.key, text, message_id=message_id)
        if is_taken and message_id not in self._steered and (top := self.board.top):
            self._steered.add(message_id)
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
        if (info := await self.access.run_info(self.conversation)) is None:
            return (info,), None if self._stamp == (info,) else Board()
        self._stored_at = info.updated if info.status == "running" else None
        if self._stamp == (info,):
            self.board.drop_expired_requests()
            return (info,), None
        board = await anyio.to_thread.run_sync(Board.of, await self.access.store.read(self.key))
        if board.top:
            name_authors(board.top.entries, await self.access.chats.dialogue(self.key), self.access.agent.name)
        return (info,), board

    async def _read_history(self) -> tuple[object, Board | None]:
        """With no store to read, the tree is what the console saw of it, and only the chat can be read again."""
        if self.access.store is not None and self.turns():  # `history` would wait for the turn's lock
            return None, None
        history, board = await self.access.chats.history(self.key), self._state.boards.get(self.key) or Board()
        view = await self.access.chats.inspect(self.key)
        dialogue = await self.access.chats.dialogue(self.key)
        stamp = len(history), bool(self.turns())
        if (history or board.top) and stamp != self._stamp and not self._followed:
            self._state.boards[self.key], top = board, board.top_named(self.access.agent.name)
            take_history(top, history, unread=view.inbox if view else 0)
            top.speaker = view.agent if view else top.speaker
            name_authors(top.entries, dialogue, self.access.agent.name)
        await self._read_requests(board)
        return stamp, board if stamp != self._stamp else None

    async def _read_requests(self, board: Board) -> None:
        was_at_rest = not (self._followed or self.turns())
        board.set_requests(await self.access.requests(self.conversation))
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
        turn.at_end.callback(self._on_end, turn)
        is_run_elsewhere = not self._followed and self.board.top and self.board.top.status in ("running", "cut off")
        is_placed = turn.replaces is None or turn.message_id in self.edits  # or else only the store tells what is left
        is_next = is_placed and all(each is turn or each in self._followed for each in self.turns())
        if self._is_loaded and is_next and not (turn.mail_id and is_run_elsewhere):
            self._hold()
            self._heard = self._heard if self._followed else time.monotonic()
            self._followed.append(turn)
            self.access.service.tasks.start_soon(self._follow, turn, name="console")
        self.announce()

    def _on_end(self, turn: Turn) -> None:
        if turn.failure:
            self.problem = turn.failure[1]
        elif turn.result and turn.result.limit == "blocked" and not turn.has_begun:
            self.problem = not_sent_words(turn.result)
        self.note_mail()

    async def _follow(self, turn: Turn) -> None:
        try:
            async with self._applying:
                if await (self._starts_here(turn) if turn.mail_id else _is_a_turn_of_its_own(turn)):
                    await self._apply_events(turn)
        except Exception as error:  # the task group is the whole app's
            self.problem = explain(error)[1]
        finally:
            self._followed.remove(turn)
            self._stamp = None
            self.announce()
            self._release()

    async def _starts_here(self, turn: Turn) -> bool:
        """Whether mail starts now, in this process, as a turn of its own. Otherwise the store tells of it.

        Events from another replica's records have no states. Those of an answer that joined a turn repeat that turn's.
        """
        with contextlib.suppress(HTTPException):
            await turn.accepted()
            await turn.begun(POLL_SECONDS)
            while self.access.store is None and await self._is_starting(turn):  # only its events tell of its agents
                await turn.begun(POLL_SECONDS)
        first = turn.events[0] if turn.has_begun else None
        if not isinstance(first, SpawnedEvent | StateEvent) or first.cursor == self._first_cursor:
            return False
        self._first_cursor = first.cursor
        self.note_mail()
        return True

    async def _is_starting(self, turn: Turn) -> bool:
        """Whether its mail has left the queue, but has had no event yet."""
        queued = {entry.message_id for entry in await self.access.scheduled(self.conversation)}
        return not (turn.has_begun or turn.is_over or turn.mail_id in queued)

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
        if redo := self.edits.pop(turn.message_id, None):
            board.go_back(top, redo.mark, redo.later)
        if turn.prompt is not None or top.status not in ("pending", "cut off"):
            board.begin_message()
        for entry in prompt_entries(turn.prompt) if turn.prompt is not None else ():
            board.say(top, entry)
        if not self.access.service.can_read:
            self._state.boards[self.key] = board


async def _is_a_turn_of_its_own(turn: Turn) -> bool:
    """Answers can go into a turn that is running. Their events then repeat that turn's."""
    seen = 0
    while turn.answers and (events := await turn.events_after(seen)):
        seen += len(events)
        for event in events:
            if isinstance(event, StateEvent) and is_top(event.handle_id):
                return event.old != "running"
    return not turn.answers  # if no turn ran, there is nothing to apply
