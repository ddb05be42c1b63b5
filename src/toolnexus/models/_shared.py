"""State that all runs of the process share, whatever their runtime, thread or call of `trio.run`.

Each trio run has a clock of its own with a random offset, so shared state keeps time by `time.perf_counter`, which
those clocks follow. A run on any other clock, such as a test's `MockClock`, shares only within itself.
"""

import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import cachetools
import trio

T = TypeVar("T")
Clock = Callable[[], float]

_DAY = 86_400.0
_IDLE_SECONDS = 600.0


def on_real_time() -> bool:
    """Whether a day on trio's clock takes a day."""
    clock = trio.lowlevel.current_clock()
    return abs(clock.deadline_to_sleep_time(clock.current_time() + _DAY) - _DAY) < 600


class Registry:
    """Objects by their class and a key. Those that nobody has asked for in ten minutes may be forgotten."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._entries = cachetools.TTLCache[Hashable, Any](math.inf, _IDLE_SECONDS, clock)

    def get(self, kind: Callable[[Clock], T], key: Hashable) -> T:
        """Make the object if there is none."""
        with self._lock:
            found: T = self._entries.get((kind, key)) or kind(self._clock)
            self._entries[kind, key] = found
            return found

    def find(self, kind: Callable[[Clock], T], key: Hashable) -> T | None:
        with self._lock:
            return self._entries.get((kind, key))


_of_the_process = Registry(time.perf_counter)
_of_the_run: trio.lowlevel.RunVar[Registry | None] = trio.lowlevel.RunVar("toolnexus endpoints")


def run_registry() -> Registry:
    """For objects that hold trio's own events and locks, which work in one run only."""
    if (registry := _of_the_run.get(None)) is None:
        _of_the_run.set(registry := Registry(trio.current_time))
    return registry


def run_lock(name: str) -> trio.Lock:
    return run_registry().get(_new_lock, name)


def _new_lock(_: Clock) -> trio.Lock:
    return trio.Lock()


def process_registry() -> Registry:
    return _of_the_process if on_real_time() else run_registry()


class Line:
    """A queue of waiting tasks. Within a trio run they go in order, and only the first of each run sleeps."""

    def __init__(self, clock: Clock) -> None:
        self.lock = threading.RLock()  # also guards the state of whoever gives the turns
        self._clock = clock
        self._queues: dict[trio.lowlevel.TrioToken, trio.StrictFIFOLock] = {}
        self._waiting: dict[trio.lowlevel.TrioToken, int] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    async def wait(self, due: Callable[[], float], take: Callable[[float], T]) -> T:
        """Wait until the time `due()` has come, and `take` the turn. No checkpoint if there is no need to wait.

        Both are called under the lock. `take` gets the time from which the turn counts.
        """
        with self.lock:
            if not self._waiting and due() <= (now := self._clock()):
                return take(now)
            run = trio.lowlevel.current_trio_token()
            queue = self._queues.setdefault(run, trio.StrictFIFOLock())
            self._waiting[run] = self._waiting.get(run, 0) + 1
        try:
            async with queue:
                while True:
                    with self.lock:
                        at, now = due(), self._clock()
                        if at <= now:
                            # Timers fire late. Counting from when the turn was due keeps that from lowering the rate.
                            return take(max(at, now - 0.01))
                    await trio.sleep(at - now)
        finally:
            with self.lock:
                self._waiting[run] -= 1
                if not self._waiting[run]:
                    del self._waiting[run], self._queues[run]
