"""The four promises under random abuse. `TOOLNEXUS_ABUSE=20` runs twenty times as long, on seeds of its own."""

import inspect
import logging
import runpy
from collections import Counter
from pathlib import Path
from random import Random

import trio
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from promises.host import JOBS, VERBS
from promises.setting import some_budget, some_setting
from promises.stepper import Stepper, scaled
from promises.world import UnplannedErrors, World

from toolnexus.agents import Budget


def one_of(*values):
    return st.sampled_from(values)


# Hypothesis favours small values, and would leave most runs with no store, no caps and no faults. So it draws seeds.
seeds = st.integers(0, 2**32)
budgets = st.none() | seeds.map(lambda seed: some_budget(Random(seed)))
picks = st.integers(0, 13)
flags = st.booleans()
names = one_of("boss", "worker", "leaf")
# What follows a verb: the next line at once, some passes of the scheduler, or all that can happen in no time.
gaps = one_of(0, 0, 0, 1, 2, 3, 5, 8, 13, 21, 34, "settle", "settle")
SIZE = scaled(120, stateful_step_count=40)
MUST_HAPPEN = ["done", "pending", "interrupted", "closed", "error", "maxTurns", "maxTokens", "maxToolCalls"]
MUST_HAPPEN += ["maxWallMs", "tool", "answer", "inline request", "more budget", "item", "meddling", "on_close"]


class Abuse(RuleBasedStateMachine):
    stepper = world = failure = None

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    @initialize(seed=seeds)
    def begin(self, seed):
        # Hypothesis gives many examples in a row one seed. The count stops at a failure, which can then be shrunk.
        self.seen["example"] += not self.seen["failed example"]
        seed += self.seen["example"]
        self.stepper, self.errors = Stepper(seed), UnplannedErrors()
        logging.getLogger("toolnexus").addHandler(self.errors)
        self.step(self._new_world, seed)

    async def _new_world(self, seed):
        if self.world:
            self.seen.update(self.world.oracle.seen)
        self.world = self.errors.world = World(some_setting(seed), self.stepper.nursery)
        await self.world.open()
        for name in ("worker", "boss"):
            self.world.spawn(0, name, None)
            self.world.wake(0)

    def step(self, action, *args, gap=0):
        async def run():
            if inspect.isawaitable(acting := self._guarded(action, *args)):
                await acting
            if gap == "settle":
                await self.world.settle()
            for _ in range(0 if gap == "settle" else gap):
                await trio.lowlevel.checkpoint()
            self.world.check()
            if not self.world.leaving.is_set() and len(self.world.tasks) < 2 and self.world.dice.random() < 0.5:
                self.world.wake(self.world.dice.randrange(4))  # abuse of an idle tree shows little
            return self.world.oracle.broken and self.world.oracle.story()

        if self.failure:
            return
        self.seen["step"] += 1
        try:
            story = self.stepper.run(run)
            assert not story, f"{self.world.oracle.broken[0]}\n{self.world.setting}\n{story}"
        except Exception as failure:
            # Raised at the end, since Hypothesis expects like beginnings to draw alike.
            self.failure = failure
            self.seen["failed example"] += 1

    def _guarded(self, action, *args):
        if self.world is None:
            return action(*args)
        with self.world.guard("a verb"):
            return action(*args)

    def call(self, what, *args, gap, outside=True):
        """A verb that blocks gets a task of its own."""
        self.step(lambda: self.world.start(what, getattr(self.world, what), *args, outside=outside), gap=gap)

    @rule(pick=picks, name=names, budget=budgets, gap=gaps)
    def spawn(self, pick, name, budget, gap):
        self.step(self.world.spawn, pick, name, budget, gap=gap)

    @rule(pick=picks, timer=flags, steer=flags, gap=gaps)
    def post(self, pick, timer, steer, gap):
        self.step(self.world.post, pick, timer, steer, gap=gap)

    @rule(pick=picks, prompted=one_of(True, True, False), gap=gaps)
    def wake(self, pick, prompted, gap):
        self.step(self.world.wake, pick, prompted, gap=gap)

    @rule(count=st.integers(2, 4), gap=gaps)
    def wake_several(self, count, gap):
        self.step(lambda: [self.world.wake(pick) for pick in range(count)], gap=gap)

    @rule(pick=picks, gap=gaps)
    def interrupt(self, pick, gap):
        self.step(self.world.interrupt, pick, gap=gap)

    @rule(pick=picks, verbs=st.lists(one_of(*VERBS), min_size=2, max_size=4), gap=gaps)
    def verbs_on_consecutive_lines(self, pick, verbs, gap):
        self.step(self.world.barrage, pick, verbs, gap=gap)

    @rule(pick=picks, force=flags, gap=gaps)
    def close(self, pick, force, gap):
        self.call("close", pick, force, gap=gap)

    @rule(pick=picks, ok=one_of(True, True, False), wait=flags, gap=gaps)
    def answer(self, pick, ok, wait, gap):
        if wait:
            self.call("resume", pick, ok, gap=gap)
        else:
            self.step(self.world.answer, pick, ok, gap=gap)

    @rule(late=one_of(*range(12)), verb=one_of("answer", "answer", "interrupt", "close", "leave"), pick=picks, gap=gaps)
    def pounce_on_a_request(self, late, verb, pick, gap):
        """The passes right after a request opens are those in which its chain parks."""

        async def pounce():
            known = len(self.world.rt.pending())
            if pick % 2:
                self.world.start("run", self.world.run, "leaf", None)
            else:
                self.world.wake(pick)
            for _ in range(60):
                if len(self.world.rt.pending()) > known:
                    break
                await trio.lowlevel.checkpoint()

        self.step(pounce, gap=late)
        match verb:
            case "answer":
                self.answer(-1, True, False, gap)
            case "interrupt":
                self.interrupt(pick, gap)
            case "close":
                self.close(pick, late % 2, gap)
            case "leave":
                self.restart(("return", "cancel", "crash")[late % 3], False, True, True, gap)

    @rule(pick=picks, gap=gaps)
    def extend(self, pick, gap):
        self.step(self.world.extend, pick, gap=gap)

    @rule(name=names, budget=budgets, outside=flags, gap=gaps)
    def run(self, name, budget, outside, gap):
        self.call("run", name, budget, gap=gap, outside=outside)

    @rule(name=names, size=one_of(3, 8, 1, 0), budget=budgets, retries=one_of(0, 1), job=one_of(None, *JOBS), gap=gaps)
    def map(self, name, size, budget, retries, job, gap):
        self.call("map", name, size, budget, retries, job, gap=gap, outside=size == 3)

    @rule(name=names, tokens=one_of(700, 1500, 3000), gap=gaps)
    def fan_out_under_a_cap(self, name, tokens, gap):
        self.map(name, 8, Budget(max_tokens=tokens), 0, None, gap)

    @rule(pick=picks, gap=gaps)
    def cancel_a_call(self, pick, gap):
        self.step(self.world.cancel, pick, gap=gap)

    @rule(seconds=one_of(0.05, 0.1, 0.25, 1, 200), gap=gaps)
    def let_time_pass(self, seconds, gap):
        self.step(trio.sleep, seconds, gap=gap)

    @rule(failing=one_of(None, None, None, None, "lost", "kept"), gap=gaps)
    def flush(self, failing, gap):
        if self.world.store:
            self.world.store.failing = self.world.store.failing or failing
        self.call("flush", gap=gap)

    @rule(gap=gaps)
    def drain(self, gap):
        self.step(self.world.drain)
        self.wake_several(2, gap)

    @rule(how=one_of("return", "raise", "cancel", "crash"), dormant=flags, fresh=flags, recover=flags, gap=gaps)
    def restart(self, how, dormant, fresh, recover, gap):
        world = self.world
        self.step(world.leave, how)
        if dormant:
            self.step(world.resume_dormant, 0, fresh)
        if world.rt.root.state == "closed":
            self.step(self._new_world, world.dice.getrandbits(32))
        else:
            self.step(world.open, fresh and world.store)
            self.step(world.recover if recover else list, gap=gap)

    def teardown(self):
        if not self.stepper:
            return
        if self.world.setting.seed % 4:
            self.step(self.world.drain)
        self.step(self.world.leave, "return")
        self.seen.update(self.world.oracle.seen)
        self.stepper.close()
        logging.getLogger("toolnexus").removeHandler(self.errors)
        if self.failure:
            raise self.failure


def test_the_promises_hold_under_random_abuse():
    seen = Counter()
    run_state_machine_as_test(lambda: Abuse(seen), settings=SIZE)
    print(dict(seen.most_common()))
    missing = [kind for kind in MUST_HAPPEN if not seen[kind]]
    assert not missing, "the abuse no longer reaches these"


def test_the_faults_to_plant_still_fit_the_source():
    script = runpy.run_path(Path(__file__).parents[2] / "benchmarks/planted_faults.py")
    for file, text, fault in script["FAULTS"].values():
        assert compile(script["planted"](file, text, fault), file, "exec")
