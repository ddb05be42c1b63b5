"""The shell's loop: read a line, and run what it asks for while listening for more.

One task reads the keyboard at any time. Between turns that is the loop itself. During a turn it is `_listen`, which
steers the turn, stops it, or keeps the line for afterwards. So everything typed is handled once, and in order.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import attrs
import trio
from rich.console import Console
from rich.text import Text

from ... import Answer, Request, ToolnexusError, agents
from ...stores import Scheduled
from .._report import RESTING, why_not_done
from .._screen import FRAME_SECONDS
from .._terminal import note, open_console
from .._text import clean, count, to_json, tokens
from . import _slash
from ._approvals import KEYS
from ._bang import run_command
from ._conversation import Conversation
from ._keyboard import Key, Keyboard
from ._mentions import context, with_files
from ._prompt import LivePrompt
from ._reminders import Reminders
from ._view import LiveView, PlainView, View


class Shell:
    _conversation: Conversation
    _keyboard: Keyboard | None = None
    _console: Console
    _aside: Console  # for what must stay out of a pipe on stdout
    _view: View
    _nursery: trio.Nursery
    _has_steered = False

    def __init__(self) -> None:
        self._waiting: deque[str | Key] = deque()  # typed during a turn, for after it
        self._asking = trio.StrictFIFOLock()
        self._shown: defaultdict[str, trio.Event] = defaultdict(trio.Event)  # by request id

    @property
    def keyboard(self) -> Keyboard:
        assert self._keyboard is not None
        return self._keyboard

    def on_ctrl_c(self) -> bool:
        """For SIGINT. With nobody at the keyboard, the signal ends the program instead."""
        if is_key := self._keyboard is not None and self._keyboard.is_person:
            self.keyboard.put(Key.STOP)
        return is_key

    async def run(self, conversation: Conversation, keyboard: Keyboard, first_prompt: str) -> None:
        self._conversation, self._keyboard = conversation, keyboard
        self._console = keyboard.console if isinstance(keyboard, LivePrompt) else open_console()
        self._aside = keyboard.console if isinstance(keyboard, LivePrompt) else open_console(stderr=True)
        if first_prompt.strip():
            self._aside.print(Text(clean(f"> {first_prompt}"), "bold"))
            self._waiting.append(first_prompt)
        reminders = Reminders(conversation)
        async with trio.open_nursery() as self._nursery:
            while not _leaves(line := self._waiting.popleft() if self._waiting else await self._read(reminders)):
                if isinstance(line, Scheduled) or (isinstance(line, str) and line.strip()):
                    keyboard.set_busy()
                    with self._reporting_errors():
                        await self._handle(line)
                    conversation.save_state()
                    if isinstance(keyboard, LivePrompt):
                        self._console.line()
        await reminders.say_what_is_left()

    async def _read(self, reminders: Reminders) -> str | Key | Scheduled:
        """Wait for a line, or for a reminder that comes due first."""
        if not (reminders.are_possible and self.keyboard.is_person):
            return await self.keyboard.read_prompt()
        got: list[str | Key | Scheduled] = []

        async def wait(read: Callable[[], Awaitable[str | Key | Scheduled]]) -> None:
            got.append(await read())
            race.cancel_scope.cancel()

        async with trio.open_nursery() as race:
            race.start_soon(wait, self.keyboard.read_prompt)
            race.start_soon(wait, reminders.until_due)
        self._waiting += [each for each in got[1:] if not isinstance(each, Scheduled)]
        return got[0]

    async def _handle(self, line: str | Scheduled) -> None:
        conversation = self._conversation
        if isinstance(line, Scheduled):
            if line.message_id:
                self._aside.print(Text(clean(f"Reminder: {line.text}"), "bold"))
            return await self._turn(None, is_mail=True)
        match _slash.parse(line):
            case None if line.strip() == "!":
                note("Put a command after the !, as in !git status")
            case None if _is_command(line):
                await self._run_command(line.strip()[1:].strip())
            case None:
                text, media = with_files(line)
                text, media = text + "".join(conversation.news), [*conversation.attachments, *media]
                await self._turn([text, *media] if media else text)
            case ["/continue"] if conversation.has_begun:
                await self._turn(None)
            case ["/compact"] if conversation.has_begun:
                await self._compact()
            case words:
                self._console.print(await _slash.obey(words, conversation))

    async def _turn(self, prompt: Any, *, is_mail: bool = False) -> None:
        conversation, chats, key = self._conversation, self._conversation.chats, self._conversation.key
        self._shown.clear()
        async with chats.stream_resume(key) if is_mail else chats.stream(key, prompt) as events:
            if prompt is not None:
                conversation.news, conversation.attachments = [], []
            conversation.begin_turn()
            async with self._working(self._interrupt) as view:
                async for event in events:
                    view.apply(event)
                    conversation.board.apply(event)
                    if isinstance(event, agents.PendingEvent):
                        self._shown[event.request.id].set()
                    elif isinstance(event, agents.ToolResultEvent):
                        conversation.last_result = event.result
                    elif isinstance(event, agents.UsageEvent) and event.handle_id == view.speaker:
                        size = event.total_tokens or event.estimated_tokens
                        conversation.context_tokens = size or conversation.context_tokens
        is_shown = isinstance(conversation.team.first, agents.Workflow)  # its output has come as text
        view.print_summary(
            attrs.evolve(events.result, output=None) if is_shown else events.result, conversation.context_use()
        )
        if events.result.status == "pending" and not events.result.requests:
            note(RESTING)
        self._say_why_not_done(events.result)
        if self._has_steered and (agent := await chats.inspect(key)) and agent.inbox:
            if events.result.status == "done":  # it came just as the turn ended
                return await self._turn(None)
            note("What you typed goes to the model with your next prompt, or with /continue.")

    async def _compact(self) -> None:
        chats, key = self._conversation.chats, self._conversation.key
        note("Compacting…")
        async with self._working(self._interrupt):
            result = await chats.compact(key)
        if result.is_error:
            self._say_why_not_done(result)
        else:
            self._conversation.context_tokens = len(to_json(result.messages)) // 4  # until a model call tells
            spent = tokens(result.total_tokens, result.estimated_tokens, result.cost_usd)
            self._console.print(f"The model now sees {count(len(result.messages), 'message')}. Spent so far: {spent}.")

    async def _run_command(self, command: str) -> None:
        scope = trio.CancelScope()
        async with self._working(scope.cancel):
            result = self._conversation.last_result = await run_command(command, self._aside, scope)
        self._conversation.news.append(context("the person ran a command", f"$ {command}\n{result.output}"))

    def _interrupt(self) -> None:
        """Interrupt in a separate task, so that the prompt need not wait while `interrupt` goes to the store."""

        async def interrupt(conversation: Conversation, key: str) -> None:
            with self._reporting_errors():
                await conversation.chats.interrupt(key)

        self._nursery.start_soon(interrupt, self._conversation, self._conversation.key)

    @contextlib.asynccontextmanager
    async def _working(self, stop: Callable[[], None]) -> AsyncIterator[View]:
        """Draw a view and listen to the keyboard, until the block ends or the person stops it."""
        keyboard, self._has_steered = self.keyboard, False
        self._view = view = LiveView(keyboard) if isinstance(keyboard, LivePrompt) else PlainView(self._console)

        async def animate() -> None:
            while True:
                await trio.sleep(FRAME_SECONDS)
                if not view.is_paused:
                    view.draw()

        async def draw_and_listen() -> None:
            async with trio.open_nursery() as frames:
                frames.start_soon(animate)
                await self._listen()
                stop()
                frames.cancel_scope.cancel()  # drawing would only hold up the stop

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(draw_and_listen)
                yield view
                nursery.cancel_scope.cancel()
        finally:
            view.finish()

    async def _listen(self) -> None:
        """Return when the person wants the work stopped."""
        while (line := await self.keyboard.typed.receive()) is not Key.STOP:
            if isinstance(line, Key):  # Ctrl-D lets the turn finish
                self._waiting.append(line)
            elif _leaves(line):
                return self._waiting.append(line)
            elif line.strip():
                with trio.CancelScope(shield=True), self._reporting_errors():  # the turn's end must not drop the line
                    await self._handle_meanwhile(line)

    async def _handle_meanwhile(self, line: str) -> None:
        if (words := _slash.parse(line)) and words in _slash.ONLY_SHOW:
            self._console.print(await _slash.obey(words, self._conversation))
        elif _is_command(line) or not await self._steer(line):
            self._waiting.append(line)
            note("That will run when the current work ends.")

    async def _steer(self, line: str) -> bool:
        """Steer the running turn. Return false if the line has to be a separate prompt."""
        if self._waiting:  # it may depend on what was typed before it, such as /clear
            return False
        text, media = with_files(line)
        with contextlib.suppress(agents.InboxFull):
            if not media and await self._conversation.chats.steer(self._conversation.key, text):
                self._has_steered = True
                return True
        return False

    async def ask(self, request: Request) -> Answer:
        """The runtime's `wait_for`. Other agents work on meanwhile, and their requests queue."""
        approvals = self._conversation.approvals
        await self._shown[request.id].wait()  # so that the text which led up to it is on the screen
        if await approvals.is_allowed(request):
            if diff := await approvals.diff(request):
                self._view.draw()
                self._aside.print(
                    Text(clean(f"{request.tool} {request.args['path']}"), "bold"), diff, sep="\n", soft_wrap=True
                )
            return Answer(request.id, True)
        async with self._asking:
            if await approvals.is_allowed(request):  # while it waited
                return await self.ask(request)
            description = await approvals.describe(request)
            self._view.draw()
            self._view.is_paused = True
            try:
                return approvals.answer(request, await self._read_answer(request, description))
            finally:
                self._view.is_paused = False
                self._conversation.save_state()

    async def _read_answer(self, request: Request, description: Text) -> str:
        """A command must not reach the model as an answer."""
        question = self._conversation.approvals.question(request)
        keys = KEYS if request.kind == "approval" else ()
        while isinstance(line := await self.keyboard.read_answer(description, question, keys), str):
            if _is_answer(line, request):
                return line
            if not self.keyboard.is_person:  # the next line of a script is no answer either
                self._waiting.append(line)
                return ""
            self.keyboard.put(line)
            description = Text()  # it is on the screen already
        return ""

    def _say_why_not_done(self, result: agents.TaskResult[Any]) -> None:
        if result.is_error:
            hint = " /budget raises a cap, and /continue resumes the work." * (
                result.status == "incomplete" and result.limit != "blocked"
            )
            note(why_not_done(result) + hint, "red" if result.status == "error" else "yellow")

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Report errors such as a busy store in one line, and keep the shell open.

        For piped input, the error ends it.
        """
        try:
            yield
        except* ToolnexusError as errors:
            if not self.keyboard.is_person:
                raise
            error: BaseException = errors
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            note(f"Error: {error}", "red")


def _is_command(line: str) -> bool:
    return line.lstrip().startswith("!") or _slash.parse(line) is not None


def _is_answer(line: str, request: Request) -> bool:
    """Whether a line is an answer, not a command. A question's answer may be a path, so only known commands count."""
    if request.kind != "approval" and (words := _slash.parse(line)):
        return words[0] not in _slash.COMMANDS
    return not _is_command(line)


def _leaves(line: str | Key | Scheduled) -> bool:
    return line is Key.END or (isinstance(line, str) and _slash.parse(line) == ["/exit"])
