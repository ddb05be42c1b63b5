"""One run, through all the times that its runtime is opened and left, and the checks of the tree as a whole."""

import contextlib
import json
import logging
import traceback

import trio
from promises.accounts import lineage, name_of, under
from promises.host import Host
from promises.oracle import Planned, was_left
from trio.testing import wait_all_tasks_blocked

from toolnexus._util._tasks import plain_nursery
from toolnexus.agents import AgentRuntime
from toolnexus.stores import StoreError

AGES = 100_000  # seconds, in which anything that can end does


class World(Host):
    def __init__(self, setting, nursery):
        super().__init__(setting, nursery)
        self.as_left = {}  # by handle, what it held when the runtime was last left

    def new_runtime(self):
        stored = {"store": self.store, "run_id": "run"} if self.store else {}
        budget = self.setting.priced(self.setting.budgets["root"])
        return AgentRuntime(registry=self.cast.boss.registry(), budget=budget, **self.cast.options(), **stored)

    async def open(self, fresh=True):
        self.rt = self.new_runtime() if fresh else self.rt
        self.lacks_deps |= bool((fresh or self.oracle.lossy) and self.store and self.setting.deps)
        self.leaving, self.left, self.scope = trio.Event(), trio.Event(), trio.CancelScope()
        self.raising, self.unrecovered = False, True
        await self.outside.start(self._live)

    async def _live(self, task_status):
        self.block = trio.lowlevel.current_task()
        with self.guard("the runtime's block"), self.scope, contextlib.suppress(Planned), self.catching_ctrl_c("block"):
            async with contextlib.AsyncExitStack() as outer, self.rt:
                self._restored()
                self.start("listener", self._listen, await outer.enter_async_context(self.rt.events()))
                async with plain_nursery() as self.inside:
                    self.is_open = True
                    task_status.started()
                    await self.leaving.wait()
                    self.inside.cancel_scope.cancel()
                if self.raising:
                    raise Planned
        self.oracle.nothing_runs("root", "the runtime's block")
        self.left.set()
        if not self.is_open:
            task_status.started()
        self.is_open = False

    async def _listen(self, events):
        with trio.CancelScope(shield=True):
            async for event in events:
                self.oracle.event(event)

    def views(self):
        return [self.rt.inspect(self.rt.root), *self.rt.list()]

    def _contents(self, id):
        return self.rt.get(id).messages, self.rt.get(id).inbox

    def _restored(self):
        oracle, views = self.oracle, self.views()
        handles = {view.id: self.rt.get(view.id) for view in views}
        self.note("opened", *handles.values())
        if oracle.lossy:
            oracle.after_crash(views, handles)
            self.cast.spawned &= handles.keys()
        elif self.store:
            changed = [id for id, before in self.as_left.items() if id in handles and before != self._contents(id)]
            self.require(not changed, "a restart changed a transcript or an inbox", changed)
        if self.store:
            self.wakes.clear()
            self.cast.restored = handles.keys() - {"root"}
            requests = {request.id for request in self.rt.pending()}
            self.require(requests <= self.store.requests, "the store lacks a request of the run", requests)
            for request in self.rt.pending():
                oracle.approved.pop(request.args["n"], None)
        oracle.lossy = False
        oracle.states = {view.id: view.state for view in views}
        self.closing = {view.id for view in views if view.state == "closed"}
        self.asked_to_close = set()
        if self.store:
            self.closing |= {json.loads(line)[1] for line in self.store.records if b'"type":"closing"' in line}
            lost = [id for id in self.saved_closes & handles.keys() if not self.is_closing(handles[id])]
            self.require(not lost, "a restart undid a close that was flushed", lost)
        oracle.gone &= self.closing

    def recover(self):
        """Once for each restart, or it would hide work that the runtime has dropped."""
        self.unrecovered = False
        self.supply_deps()
        self.rt.recover()

    async def leave(self, how):
        """`how` is "return", "raise", "cancel", "crash", "ctrl-c", or "busy ctrl-c" for one in a tool or a callback."""
        self.note("leave", how)
        self.closing.add("root")
        if how == "crash" and self.store:
            self.store.failing = "lost"
        self.raising = how == "raise"
        if how == "ctrl-c":
            self.ctrl_c.press_soon(self.dice.choice([1, 10, 100, 400]), self.block)
        elif how == "busy ctrl-c" and not self.ctrl_c.victim:  # two in one task would come out as one
            self.cast.on_busy = self._count_ctrl_c
        for _ in range(self.dice.choice([0, 3, 10]) if "ctrl-c" in how else 0):
            await trio.lowlevel.checkpoint()
        self.leaving.set()
        if how in ("cancel", "crash"):
            self.scope.cancel()
        with trio.move_on_after(AGES):
            await self.left.wait()
        self.require(self.left.is_set(), "leaving the runtime never ended", self._stacks())
        await self.settle()
        self.require(not self.tasks, "a call of the host's outlived the runtime", *self.tasks.values(), self._stacks())
        self._after_leaving()

    def _count_ctrl_c(self):
        self.ctrl_c.raised += 1

    def _after_leaving(self):
        self.cast.on_busy = None
        self.require(self.ctrl_c.raised <= 0, "a KeyboardInterrupt never came out")
        self.require(not self.outside.child_tasks, "a task outlived the runtime")
        self.oracle.nothing_runs("root", "the runtime was left")
        self._check_results()
        if self.store:
            self.require(not self.store.owned, "the run was not given up")
            self.require(not self.store.misused, "the journal's protocol was broken")
            self.as_left = {view.id: self._contents(view.id) for view in self.rt.list()}
            self.oracle.lossy |= self.store.failed
            return
        asking = {id for view in self.views() if view.state == "suspended" for id in lineage(view.id)}
        self.require(self.setting.expiry or bool(asking) == bool(self.rt.pending()), "it waits, and asks nothing")
        for view in self.views():
            self.require(view.state == "closed" or view.id in asking, "a handle stayed open with no request", view)
        self._check_at_rest()

    async def resume_dormant(self, pick, ok):
        """Answer while the runtime is not open."""
        if self.rt.pending() and not self.oracle.lossy and not self.lacks_deps:
            self.note("dormant resume")
            self.cast.restored |= {view.id for view in self.rt.list()} if self.store else set()
            self.oracle.states, self.oracle.accounts.complete = {}, False
            self.start("resume", self.resume, pick, ok)
            await trio.sleep(AGES)
            self.require(not self.tasks, "a dormant resume never ended", self._stacks())
            self._after_leaving()

    async def settle(self):
        await wait_all_tasks_blocked()
        for view in self.views():
            known = self.oracle.states.get(view.id, view.state)
            self.require(known == view.state, "a state changed with no event", view, known)

    async def drain(self):
        """With no more abuse and every request answered, all work ends, and the runtime takes more."""
        self.note("drain")
        self.cast.calm = True
        if self.unrecovered and "root" not in self.closing:
            self.recover()
        for eagerness in [0.5, 0.3, *[0] * 20]:
            self.cast.eagerness = eagerness
            await trio.sleep(AGES)
            if not self.rt.pending():
                break
            while self.rt.pending() and not self.oracle.broken:
                self.answer(0, True)
        await self.settle()
        busy = [what for what in self.tasks.values() if what != "listener"]
        self.require(not busy, "a call of the host's never ended", busy, self._stacks())
        self.oracle.nothing_runs("root", "all work has ended")
        if not (self.store and self.store.failed):
            kept = [view.id for view in self.rt.list() if self.store and name_of(view.id) == "map"]
            open_maps = [id for id in kept if self.rt.get(id).state != "closed"]
            self.require(len(open_maps) <= len(self.job_names), "a map with no name was never closed", open_maps)
            for view in self.rt.list():
                rests = view.state == "closed" or (view.state == "idle" and view.id in self.cast.spawned)
                self.require(rests or any(under(view.id, job) for job in kept), "a handle never came to rest", view)
                self.require(view.state == "closed" or not self.is_closing(view), "a close never finished", view)
            self._check_results()
            self._check_at_rest()
            self.cast.restored -= self.cast.spawned
            self.oracle.accounts.compare_allowances(self.cast.allowances)
            await self._probe()
        self.cast.calm, self.cast.eagerness = False, 0.65

    async def _probe(self):
        """A leaked slot or reservation would hang this; a stop with no cause would name a limit."""
        if "root" in self.closing:
            return
        self.cast.eagerness = 0
        free = not (self.setting.budgets["root"] or self.setting.budgets["leaf"] or self.setting.allowance)
        self.cast.lingering, self.oracle.accounts.peak = free, 0
        for _ in range(self.setting.slots if free else 1):
            self.start("probe", self._expect_done)
        for job in sorted(self.begun_jobs):
            self.start("probe", self.map, None, None, None, 0, job)
        await trio.sleep(AGES)
        self.require("probe" not in self.tasks.values(), "new work hung in a runtime at rest", self._stacks())
        self.cast.lingering = False
        if free and not (self.store and self.store.failed):
            self.require(self.oracle.accounts.peak == self.setting.slots, "a model slot has leaked")

    async def _expect_done(self):
        result = await self.run("leaf", None)
        if (
            result
            and result.status != "done"
            and result.limit != "allowance"
            and not (self.store and self.store.failed)
        ):
            field = {"maxTokens": "tokens", "maxCost": "tokens"}
            field |= {"maxWallMs": "wall_ms", "maxToolCalls": "tool_calls", "maxTurns": "turns"}
            cap = min(
                self.oracle.accounts.cap(id, f"max_{field.get(result.limit, 'turns')}") for id in ("root", "leaf")
            )
            self.require(result.limit and cap < float("inf"), "new work was stopped for no reason", result)

    def _check_results(self):
        listened = self.oracle.states and not (self.store and self.store.failed)
        while self.unchecked:
            wake = self.unchecked.pop()
            self.require(wake.result, "a wake had no result", wake)
            if wake.result and not was_left(wake.result) and listened:
                self.require(self.oracle.done[id(wake.result)], "a result was never announced", wake)

    def _check_at_rest(self):
        for view in self.rt.list():
            if view.state == "closed" or (
                view.state == "idle" and view.id in self.cast.spawned and not self.rt.pending()
            ):
                self.oracle.transcript(view.id, self.rt.get(view.id).messages)
        for id, state in self.oracle.states.items():
            if self.setting.lifecycle and name_of(id) not in ("root", "map") and id not in self.cast.restored:
                once = self.oracle.farewells[id] == (state == "closed")
                self.require(
                    once or (self.store and state == "closed" and id in self.closing), "on_close did not run once", id
                )

    def check(self):
        """What holds after every step."""
        self.oracle.accounts.count_time()
        for view in self.views():
            self.oracle.accounts.compare(view)
            if view.id in self.oracle.mail:
                self.oracle.check_mail(self.rt.get(view.id))

    def _stacks(self):
        return _Stacks(self.outside)


class _Stacks:
    """Where each task under a nursery waits. It is worked out only if it is shown."""

    def __init__(self, nursery):
        self._nursery = nursery

    def __str__(self):
        lines, tasks = [], list(self._nursery.child_tasks)
        for task in tasks:
            tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
            frames = [frame.f_code.co_name for frame, _ in task.iter_await_frames()]
            lines.append(f"\n    {task.name}: {' > '.join(frames)}")
        return "".join(lines)


class UnplannedErrors(logging.Handler):
    """The runtime logs what tools and callbacks raise. Any of that which is not planned is its own fault."""

    world = None

    def emit(self, record):
        if record.exc_info and not isinstance(error := record.exc_info[1], Planned | StoreError):
            self.world.require(False, f"{type(error).__name__} was logged", "".join(traceback.format_exception(error)))
