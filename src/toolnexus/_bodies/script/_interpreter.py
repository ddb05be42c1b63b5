"""One script in a Monty worker process. Monty's calls block, so each is made from a thread."""

import contextlib
import os
import re
import signal
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import datetime
from typing import Any

import pydantic_monty as monty
import trio

from ..._journal._state_parts import Mutable
from ..._util._tasks import ki_protected, protected_context
from ..._values._text import MAX_PROMPT_CHARS
from ._functions import Function, stubs
from ._output import Output, json_within, shown

MAX_MEMORY = 256 * 2**20
MAX_SECONDS = 30  # of its own computing
MAX_SLEEP_SECONDS = 600  # in all
MAX_SUSPENSIONS = 1_000_000  # each time that the worker turns to the host

# The checker refuses what is wrong for any member of a union, such as `re.search(...).group()`. That may well run.
_ONLY_A_DOUBT = re.compile(r"^(?!.*Expected `).* \| |found `.* \| ")


class ScriptFailed(Exception):
    """Its text is for the model."""


class Asked(Mutable):
    """A call that the script has made. With no `function` it is a sleep, and `arguments` has the seconds."""

    id: int
    function: Function | None
    arguments: str


@ki_protected
class Interpreter:
    """`start` and `resume` run the script until it has ended or can only wait, and return the calls that it made.

    Both raise `ScriptFailed`. Given the same results in the same portions, a script makes the same calls.
    """

    value: str | None = None  # of the last expression, once the script has ended

    def __init__(self, functions: Mapping[str, Function], now: datetime, output: Output) -> None:
        self._functions, self._now, self._output = functions, now, output
        self._opened = contextlib.ExitStack()
        self._threads = trio.CapacityLimiter(2)  # its own, so that scripts which spin hold up no sync tool
        self._in_use = threading.Lock()
        self._is_busy = self._is_closed = False
        self._pid: int | None = None
        self._waiting: Any = None
        self._sent = 0  # characters of arguments, which the host keeps
        self._slept = 0.0

    @protected_context
    async def opened(self) -> AsyncIterator[None]:
        """When the block is left, in whatever way, the worker is gone."""
        try:
            await trio.to_thread.run_sync(self._open, limiter=self._threads)
            yield
        finally:
            self._is_closed = True
            if self._is_busy and self._pid:  # Monty has no other way to stop a script that computes
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._close, limiter=self._threads)

    async def start(self, code: str, *, check: bool) -> list[Asked]:
        return await self._advance(lambda: self._feed(code, check))

    async def resume(self, results: dict[int, Any]) -> list[Asked]:
        return await self._advance(lambda: self._waiting.resume(results))

    async def _advance(self, first: Callable[[], Any]) -> list[Asked]:
        self._is_busy = True
        return await trio.to_thread.run_sync(self._run, first, abandon_on_cancel=True, limiter=self._threads)

    # The rest runs in a thread.

    def _open(self) -> None:
        pool = self._opened.enter_context(monty.Monty(min_processes=0, max_processes=1))
        session = pool.checkout(
            script_name="script",
            limits={
                "max_memory": MAX_MEMORY,
                "max_feed_duration_secs": MAX_SECONDS,
                "max_suspensions": MAX_SUSPENSIONS,
            },
            type_check=True,
            type_check_stubs=stubs(self._functions.values()),
            type_check_format="concise",
            os_policy={"datetime": self._now, "random_start": {"seed": self._now.isoformat()}, "sleep": "call_host"},
        )
        self._session = self._opened.enter_context(session)
        self._pid = session.worker_pid

    def _close(self) -> None:
        with self._in_use:
            self._opened.close()

    def _feed(self, code: str, check: bool) -> Any:
        self._session.feed_run("import asyncio", skip_type_check=True)
        try:
            return self._until_running(code, check)
        except monty.MontyTypingError as error:
            if faults := [line for line in error.display().splitlines() if not _ONLY_A_DOUBT.search(line)]:
                lines = (re.sub(r"^\S*?:(\d+):\d+: \w+\[.*?\]", r"line \1:", each) for each in faults)
                raise ScriptFailed("\n".join(["The script has not run:", *dict.fromkeys(lines)])) from None
            return self._until_running(code, False)

    def _until_running(self, code: str, check: bool) -> Any:
        state = self._session.feed_start(code, print_callback=self._output.write, skip_type_check=not check)
        while isinstance(state, monty.FunctionSnapshot) and state.function_name == "import_stubs":
            state = state.resume_not_handled()
        return state

    def _run(self, first: Callable[[], Any]) -> list[Asked]:
        asked: list[Asked] = []
        with self._in_use:
            try:
                state = None if self._is_closed else first()
                while isinstance(state, monty.FunctionSnapshot | monty.NameLookupSnapshot):
                    state = self._answer(state, asked)
                if isinstance(state, monty.MontyComplete):
                    self.value = shown(state.output)
                self._waiting = state
                return asked
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                raise ScriptFailed(re.sub(r'File "<python-input-\d+>", ', "", error.display())) from None
            except monty.MontyCrashedError as error:
                why = f"computed for more than {MAX_SECONDS} s" if error.timed_out else f"lost its process: {error}"
                raise ScriptFailed(f"The script has {why}") from None
            except monty.MontyError as error:
                raise ScriptFailed(f"The script has failed: {error}") from None
            finally:
                self._is_busy = False

    def _answer(self, state: monty.FunctionSnapshot | monty.NameLookupSnapshot, asked: list[Asked]) -> Any:
        if isinstance(state, monty.NameLookupSnapshot):  # a function that is passed around before it is called
            name = state.variable_name
            return state.resume(value=_named(name)) if name in self._functions else state.resume()
        name = state.function_name
        if state.is_os_function and name not in ("asyncio.sleep", "time.sleep"):
            return state.resume_not_handled()
        try:
            asked.append(self._read_call(state, name))
        except (TypeError, NameError) as error:
            return state.resume({"exception": error})
        return state.resume({"future": ...})

    def _read_call(self, state: monty.FunctionSnapshot, name: str) -> Asked:
        if name == "time.sleep":
            raise TypeError("a script has no time.sleep: use await asyncio.sleep")
        if name == "asyncio.sleep":
            self._slept += (seconds := max(0.0, state.args[0]))
            if self._slept > MAX_SLEEP_SECONDS:
                raise ScriptFailed(f"The script would sleep for more than {MAX_SLEEP_SECONDS} s in all")
            return Asked(state.call_id, None, str(seconds))
        if (function := self._functions.get(name)) is None:
            raise NameError(f"name {name!r} is not defined")
        arguments = json_within(function.arguments(state.args, state.kwargs), MAX_PROMPT_CHARS)
        if len(arguments) > MAX_PROMPT_CHARS:
            raise TypeError(f"the arguments of {name}() have more than {MAX_PROMPT_CHARS:,} characters")
        self._sent += len(arguments)
        if self._sent > MAX_MEMORY:
            raise ScriptFailed(f"The arguments of the script's calls have more than {MAX_MEMORY >> 20} MiB in all")
        return Asked(state.call_id, function, arguments)


def _named(name: str) -> Callable[[], None]:
    """Monty keeps only the name of a host's function, and reports a call of it under that name."""

    def function() -> None: ...

    function.__name__ = name
    return function
