"""A trio run that its seed decides entirely: the order of tasks, the clock, and the moment of a Ctrl-C."""

import contextlib
import sys
import threading
from concurrent.futures import Future
from unittest import mock

import trio
import trio.testing
from trio._core import _run  # trio has no public way to seed its scheduler, or to say which task gets a Ctrl-C

from toolnexus._turn import _approval, _calls

PATIENCE = 300  # real seconds, after which a run is taken to be spinning
EPOCH = 2e9  # the wall clock when a run starts


def wall_clock():
    return EPOCH + trio.current_time()


CORE = [f"toolnexus/{name}/" for name in ("_actor", "_budgets", "_turn", "_runtime", "_bodies", "_host")]


def run_seeded(seed, main):
    """The result of `main(fail)`. It runs in a thread, since after `fail(error)` a shielded task may never end."""
    outcome = Future()

    async def report():
        try:
            outcome.set_result(await main(outcome.set_exception))
        except BaseException as error:
            if not outcome.done():
                outcome.set_exception(error)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True))
        patches.enter_context(mock.patch.object(_approval, "wall_clock", wall_clock))
        if not seed % 3:  # so that a reply of two or three calls starts as one of hundreds does
            patches.enter_context(mock.patch.object(_calls, "CALLS_PER_PASS", 1))
        _run._r.seed(seed)
        clock = trio.testing.MockClock(autojump_threshold=0)
        thread = threading.Thread(target=trio.run, args=[report], kwargs={"clock": clock}, daemon=True)
        thread.start()
        try:
            return outcome.result(PATIENCE)
        except TimeoutError:
            raise AssertionError(f"the run of seed {seed} never ended") from None
        finally:
            thread.join(2)


class CtrlC:
    """Does what trio's SIGINT handler does, as if a chosen task were the program's main task."""

    def __init__(self, require):
        self.require = require
        self.raised = 0  # in a main task or in busy code, and not yet seen to come out
        self._main = self.victim = None

    def press_soon(self, calls, victim):
        """Press at that many function calls into toolnexus from now."""

        def count(frame, event, arg):
            nonlocal calls
            file = frame.f_code.co_filename
            if event != "call" or not any(folder in file for folder in CORE):
                return
            safe = trio.lowlevel.currently_ki_protected()  # or trio would raise KeyboardInterrupt on the spot
            self.require(safe, "Ctrl-C could land in the middle of the runtime", file, frame.f_code.co_name)
            if (calls := calls - 1) <= 0:
                sys.setprofile(None)
                trio.lowlevel.current_trio_token().run_sync_soon(self._deliver, victim)

        if victim and not self.victim:
            self.victim = victim
            # Python 3.11 crashes if a garbage collection frees the profile function just before a call to it.
            self._count = count
            sys.setprofile(count)

    def _deliver(self, victim):
        runner = _run.GLOBAL_RUN_CONTEXT.runner
        if victim is self.victim and not self._main:
            self._main, runner.main_task, runner.ki_pending = runner.main_task, victim, True
            victim._attempt_delivery_of_pending_ki()

    def task_ends(self):
        """Call this as a task that may be the victim ends. If it was interrupted, that must have come out."""
        runner = _run.GLOBAL_RUN_CONTEXT.runner
        if trio.lowlevel.current_task() is self.victim:
            sys.setprofile(None)
            if self._main:
                self.raised += not runner.ki_pending
                runner.main_task, runner.ki_pending = self._main, False
            self._main = self.victim = None
