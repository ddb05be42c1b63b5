"""`toolnexus chat`: a shell in which Ctrl-C stops the whole team, and keeps the conversation."""

import os
import shlex
import sys
from collections import defaultdict
from typing import Any

import click
import trio
from rich.text import Text

from .. import Answer, ConfigError, Request, builtin_tools
from ..agents import Agent, AgentRuntime, Budget, DoneEvent, Handle, PendingEvent, TaskResult
from ..stores import open_store
from . import _slash
from ._exit import run_to_exit
from ._flags import Flags, shared_flags
from ._keyboard import Key, Keyboard, open_keyboard
from ._report import why_not_done
from ._screen import Screen
from ._team import Team, load_team
from ._terminal import describe_request, note, open_console
from ._text import clean, count, tokens


@click.command()
@click.argument("team", required=False)
@shared_flags
def chat(team: str | None, flags: Flags) -> None:
    """Talk with TEAM or, with none, with one assistant that has the built-in tools in the current folder.

    Ctrl-C stops the turn and all that it has started. With --store, the same --run-id continues the conversation.
    """
    loaded = load_team(team) if team else Team.of(_assistant())
    shell = Shell()
    run_to_exit(lambda: shell.run(loaded, flags), on_ctrl_c=shell.on_ctrl_c)


def _assistant() -> Agent[Any]:
    tools = builtin_tools(os.getcwd(), approval=["bash", "write", "edit", "webfetch"])
    soul = "You help a person in their terminal. Your tools work in their current folder. Be brief, in plain text."
    return Agent("assistant", does="helps in a terminal", soul=soul, uses={"tools": tools})


class Shell:
    """One conversation. It is one handle, woken once for each prompt, so an interrupt loses nothing."""

    _runtime: AgentRuntime
    _handle: Handle
    _screen: Screen
    _keyboard: Keyboard | None = None

    def __init__(self) -> None:
        self._console = open_console()
        self._asking = trio.StrictFIFOLock()
        self._shown: defaultdict[str, trio.Event] = defaultdict(trio.Event)  # by request id

    def on_ctrl_c(self) -> bool:
        """Stop the turn, if there is one. With nobody at the keyboard, the signal ends the program instead."""
        if self._keyboard is None or not sys.stdin.isatty():
            return False
        self._runtime.interrupt(self._handle)
        return True

    async def run(self, team: Team, flags: Flags) -> int:
        async with flags.open(team) as (agent, options):
            options["wait_for"] = self._ask
            async with AgentRuntime(registry=agent.registry(), **options) as self._runtime:
                note(f"{agent.name}: Ctrl-C stops a turn, Ctrl-D leaves, /help tells more.")
                self._handle = await self._conversation(agent, flags)
                history = [str(each["content"]) for each in self._handle.messages if each["role"] == "user"]
                try:
                    with open_keyboard(history) as self._keyboard:
                        await self._converse(self._keyboard)
                finally:
                    self._keyboard = None
        if flags.store:
            note(f"To continue, add: {flags.store_flag()} --run-id {shlex.quote(self._runtime.run_id)}")
        return 0

    async def _conversation(self, agent: Agent[Any], flags: Flags) -> Handle:
        """A new handle, or the one that the store has."""
        runtime = self._runtime
        if not runtime.root.children:
            if flags.store:
                note(f"A new conversation, kept as the run {runtime.run_id}.")
            return runtime.spawn(runtime.root, agent, budget=flags.budget)
        handle = runtime.root.children[0]
        assert flags.store
        async with open_store(flags.store) as store:
            tops = (await store.read(runtime.run_id)).root.children
        if handle.state == "closed" or [(top.kind, top.agent) for top in tops] != [("spawned", agent.name)]:
            raise ConfigError(f"run {runtime.run_id!r} is no open conversation with {agent.name}: use another --run-id")
        note(f"Continuing the run {runtime.run_id}, after {count(len(handle.messages), 'message')}.")
        if flags.budget != Budget():
            note("It keeps the caps that it began with; /budget raises them.")
        before = handle.last_result
        runtime.interrupt(handle)
        if handle.last_result is not before:
            note("Its last turn was cut off, and is not carried on.")
        return handle

    async def _converse(self, keyboard: Keyboard) -> None:
        while (line := await keyboard.read_prompt()) is not Key.CTRL_D:
            if isinstance(line, Key) or not line.strip():
                continue
            match _slash.parse(line):
                case None:
                    await self._turn(line)
                case ["/exit" | "/quit"]:
                    return
                case ["/continue"] if self._handle.messages:
                    await self._turn(None)
                case words:
                    self._console.print(_slash.obey(words, self._runtime, self._handle))

    async def _turn(self, prompt: str | None) -> None:
        runtime, handle = self._runtime, self._handle
        self._screen = screen = Screen(self._console, log=open_console(stderr=True), speaker=handle.id)
        self._shown.clear()
        async with runtime.events(handle) as events, screen.showing():
            ticket = runtime.wake(handle, prompt)
            async for event in events:
                screen.apply(event)
                if isinstance(event, PendingEvent):
                    self._shown[event.request.id].set()
                elif isinstance(event, DoneEvent) and event.handle_id == handle.id:
                    break
            result = await runtime.wait(ticket)
        self._close_turn(result)

    def _close_turn(self, result: TaskResult[Any]) -> None:
        screen, console = self._screen, self._console
        own = screen.board.rows[self._handle.id]
        if result.status == "done" and result.output is not None:  # it came as a call, and not as text
            console.print(clean(result.text))
        if console.is_terminal and own.used:
            screen.print_tree()
        elif console.is_terminal and result.status == "done":
            console.print(Text(tokens(own.billed, own.estimated), "dim"))
        if result.is_error:
            way_on = " /budget raises a cap, and /continue carries on." * (result.status == "incomplete")
            note(why_not_done(result) + way_on, "red" if result.status == "error" else "yellow")

    async def _ask(self, request: Request) -> Answer:
        """The runtime's `wait_for`. Other agents work on meanwhile, and their requests queue."""
        await self._shown[request.id].wait()  # so that the text which led up to it is on the screen
        async with self._asking:
            assert self._keyboard is not None
            with self._screen.paused():
                open_console(stderr=not self._console.is_terminal).print(describe_request(request))
                approval = request.kind == "approval"
                line = await self._keyboard.read_answer("Allow? [y/N, or a reason] " if approval else "Answer: ")
                if line is Key.CTRL_C:
                    self._runtime.interrupt(self._handle)
        text = "" if isinstance(line, Key) else line.strip()
        if not approval:
            return Answer(request.id, bool(text), data=text or None)
        plain = text.lower() in ("", "y", "yes", "n", "no")
        return Answer(request.id, text.lower() in ("y", "yes"), reason=None if plain else text)
