"""A trio run that a sync caller, such as a Hypothesis state machine, moves on one step at a time."""

import contextlib
import os
import queue
import threading
from concurrent.futures import Future
from unittest import mock

import trio
import trio.testing
from hypothesis import HealthCheck, settings
from trio._core import _run  # trio keeps these two names for Hypothesis, and has no public way to seed its scheduler

from toolnexus._turn import _calls

PATIENCE = 60  # real seconds, after which a step is taken to be spinning
SCALE = float(os.environ.get("TOOLNEXUS_ABUSE", 1))


def scaled(examples, **more):
    """Settings for the same examples each time or, with `TOOLNEXUS_ABUSE=20`, for twenty times as many new ones."""
    fixed = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    return settings(max_examples=int(examples * SCALE), derandomize=SCALE == 1, **fixed, **more)


class Stepper:
    """Between two steps the whole run stands still, so they are like consecutive lines of one task."""

    def __init__(self, seed):
        self._steps = queue.SimpleQueue()
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(mock.patch.object(_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True))
        if not seed % 3:  # so that a reply of two or three calls starts as one of hundreds does
            self._patches.enter_context(mock.patch.object(_calls, "CALLS_PER_PASS", 1))
        _run._r.seed(seed)
        clock = trio.testing.MockClock(autojump_threshold=0)
        self._thread = threading.Thread(target=trio.run, args=[self._serve], kwargs={"clock": clock}, daemon=True)
        self._thread.start()

    async def _serve(self):
        async with trio.open_nursery() as self.nursery:
            for step, outcome in iter(self._steps.get, None):
                try:
                    outcome.set_result(await step())
                except Exception as error:
                    outcome.set_exception(error)
            self.nursery.cancel_scope.cancel()

    def run(self, step):
        self._steps.put((step, outcome := Future()))
        return outcome.result(PATIENCE)

    def close(self):
        self._steps.put(None)
        self._thread.join(2)  # after a failure, a shielded task may never end
        self._patches.close()
