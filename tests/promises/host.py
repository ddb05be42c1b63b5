"""The host's verbs, each with what must hold on the next line. The machine uses them, and so do tools and hooks."""

import contextlib
import contextvars
import copy
import random
import traceback
from collections import Counter

import trio
from promises.accounts import lineage, name_of, under
from promises.cast import MORE, Cast
from promises.flaky_store import FlakyStore
from promises.oracle import Oracle, Wake, current_wake, user_text, was_left
from promises.stepper import CtrlC

from toolnexus.agents import Budget, HandleStateError, InboxFull, InboxItem, SpawnError
from toolnexus.stores import StoreError

JOBS = {"plain": None, "capped": Budget(max_tokens=4000, max_tool_calls=6)}
VERBS = ["wake", "interrupt", "answer", "close"]
MEDDLING = [
    "post",
    "wake",
    "interrupt",
    "interrupt",
    "answer",
    "answer",
    "close",
    "cancel",
    "cut a job",
    "extend",
    "map",
]


def choose(things, pick):
    return things[pick % len(things)] if things else None


class Host:
    """`pick` chooses among whatever there is at the moment; with nothing to choose, a verb does nothing."""

    def __init__(self, setting, nursery):
        self.setting = setting
        self.dice = random.Random(setting.seed)
        self.oracle = Oracle(setting)
        self.cast = Cast(setting, self.oracle, self.dice, self.meddle)
        self.cast.has_own_deps = setting.deps
        self.ctrl_c = CtrlC(self.oracle.require)
        self.cast.on_request, self.cast.on_ending = self._not_a_finished_item, self._catch_it_ending
        self.store = (
            FlakyStore(lambda: self.dice.choice([0, 1, 1, 3, 8]), self.cast.allowances) if setting.stored else None
        )
        self.note, self.require = self.oracle.note, self.oracle.require
        self.rt = None
        self.is_open = False
        self.outside = self.inside = nursery  # tasks that outlive the runtime's block, and tasks within it
        self.tasks = {}  # the host's own under way, by their cancel scopes
        self.calls = {}  # the trio tasks of those
        self.lacks_deps = False  # since a restart
        self.wakes, self.unchecked = [], []
        self.closing = set()  # subtrees that refuse new work
        self.asked_to_close, self.saved_closes = set(), set()  # by the verb, and of those the ones that were flushed
        self.leaving = trio.Event()
        self.begun_jobs, self.job_names, self.running_jobs = set(), set(), set()
        self.edition = 0  # to close a job's map ends the job, so later ones get new names
        self.finished_items = {}  # of named jobs, by prompt

    def start(self, what, function, *args, outside=True):
        """Run one of the host's calls in a task of its own."""
        scope = trio.CancelScope()
        self.tasks[scope] = what

        async def run():
            self.calls[scope] = trio.lowlevel.current_task()
            try:
                with scope, self.guard(what), self.catching_ctrl_c(what):
                    await function(*args)
            finally:
                del self.tasks[scope], self.calls[scope]

        contextvars.Context().run((self.outside if outside else self.inside).start_soon, run)

    def some_call(self, pick):
        kinds = "run", "map", "close", "resume", "flush"
        return choose([task for scope, task in self.calls.items() if self.tasks[scope] in kinds], pick)

    @contextlib.contextmanager
    def catching_ctrl_c(self, what):
        """As a shell would. A KeyboardInterrupt in a group, or any other error in its place, gets past this."""
        try:
            yield
        except KeyboardInterrupt:
            self.note("ctrl-c", what)
            self.ctrl_c.raised -= 1
        except BaseExceptionGroup as group:
            in_relay = "relay" in (shown := "".join(traceback.format_exception(group))) or "errand" in shown
            if not group.subgroup(KeyboardInterrupt):
                raise
            self.require(in_relay, "a KeyboardInterrupt came out in a group", shown)  # these tools open a nursery
            self.ctrl_c.raised -= 1
        finally:
            self.ctrl_c.task_ends()

    def supply_deps(self):
        if self.lacks_deps and self.is_open:
            self.note("set_deps")
            self.lacks_deps = False
            for handle in reversed(self.handles()):
                hosted = handle.id in self.cast.spawned or handle.id.count("/") == 1
                if hosted and name_of(handle.id) != "map" and (deps := self.cast.own_deps(name_of(handle.id))):
                    self.rt.set_deps(handle, deps)

    @contextlib.contextmanager
    def guard(self, what):
        try:
            yield
        except Exception as error:
            errors = [error]
            while isinstance(errors[0], ExceptionGroup):
                errors[:1] = errors[0].exceptions
            refused = isinstance(errors[0], HandleStateError | SpawnError) and "root" in self.closing
            refused |= self.lacks_deps and "set_deps" in str(errors[0])
            unsaved = isinstance(errors[0], StoreError) and self.store.failed
            self.require(refused or unsaved, f"{what} raised {type(errors[0]).__name__}", traceback.format_exc())

    def handles(self, spawned=False):
        """Those that are open, newest first."""
        views = [view for view in reversed(self.rt.list()) if view.state != "closed"]
        return [self.rt.get(view.id) for view in views if not spawned or view.id in self.cast.spawned]

    def is_closing(self, handle):
        return not self.closing.isdisjoint(lineage(handle.id))

    def spawn(self, pick, name, budget):
        parent = choose([self.rt.root, self.rt.root, *self.handles(spawned=True)], pick)
        try:
            handle = self.rt.spawn(parent, name, budget=self.setting.priced(budget), deps=self.cast.own_deps(name))
        except HandleStateError as error:
            return self.require(self.lacks_deps and "set_deps" in str(error), "a spawn was refused", parent)
        except SpawnError as error:
            return self.require(error.limit or self.is_closing(parent), "a spawn was refused for no reason", parent)
        self.note("spawn", handle.id, budget or "")
        self.require(not self.is_closing(parent) or self.leaving.is_set(), "a closing handle took a child", handle)
        self.oracle.accounts.given[handle.id] = budget
        self.cast.spawned.add(handle.id)
        return handle

    def post(self, pick, timer, steer):
        if not (handle := choose(self.handles(spawned=True), pick)):
            return
        text = "tick" if timer else f"mail{next(self.oracle.numbers)}"
        try:
            self.rt.post(handle, InboxItem(text=text, channel="timer" if timer else "inbox"), steer=steer)
        except (InboxFull, HandleStateError):
            return self.require(len(handle.inbox) >= 4 or self.is_closing(handle), "a post was refused", handle)
        self.note("post", handle.id, text, steer)
        if steer and not timer:
            self.oracle.steering.setdefault(handle.id, []).append(text)
        self.oracle.mail.setdefault(handle.id, Counter())[text] += 1

    def barrage(self, pick, verbs):
        """Several verbs on one handle. A close is for its parent, unless that is the root."""
        if handle := choose(self.handles(), pick):
            self._barrage(handle, verbs)

    def _catch_it_ending(self, id):
        self.note("ending", id)
        with self.guard("a verb at a turn's end"):
            self._barrage(self.rt.get(id), self.dice.choices(VERBS, [1, 1, 4, 1], k=self.dice.choice([1, 1, 2, 3])))

    def _barrage(self, handle, verbs):
        for verb in verbs:
            if verb == "wake" and handle.id in self.cast.spawned:
                self._wake(handle, True)
            elif verb == "interrupt":
                self._interrupt(handle)
            elif verb == "answer":
                for request in [request for request in self.rt.pending() if under("/".join(request.path), handle.id)][
                    :1
                ]:
                    self.rt.answer(self._decide(request, True))
            elif verb == "close":
                target = handle.parent if handle.parent.parent else handle
                self.start("close", self._close, target, self.dice.random() < 0.5, None)

    def wake(self, pick, prompted=True):
        if handle := choose(self.handles(spawned=True), pick) or self.spawn(0, "boss", None):
            self._wake(handle, prompted)

    def _wake(self, handle, prompted):
        wake, context = Wake(f"wake{next(self.oracle.numbers)}" if prompted else None, handle.id), contextvars.Context()
        context.run(current_wake.set, wake)
        try:
            ticket = context.run(self.rt.wake, handle, wake.prompt)
        except InboxFull:
            return
        except HandleStateError as error:
            excused = self.is_closing(handle) or (self.lacks_deps and "set_deps" in str(error))
            return self.require(handle.state in ("suspended", "closed") or excused, "a wake was refused", handle)
        self.note("wake", handle.id, wake.prompt)
        self.require(handle.state in ("running", "queued"), "a wake had no effect at once", handle)
        self.wakes.append(wake)
        self.unchecked.append(wake)
        self.start("wait", self._wait, wake, handle, ticket)

    async def _wait(self, wake, handle, ticket):
        result = wake.result = await self.rt.wait(ticket)
        self.note("result", handle.id, wake.prompt, result.status, result.limit, result.text)
        self.oracle.result(handle.id, result)
        if wake.prompt and not was_left(result) and not (self.store and self.store.failed):
            if wake.prompt not in {*user_text(handle.messages).split(), *self.oracle.refused.get(handle.id, ())}:
                self.require(result.status in ("interrupted", "closed"), "a prompt was lost", handle, wake.prompt)
                self.oracle.dropped.add(wake.prompt)
            self.oracle.accounts.saved |= {handle.id: result.own_tokens}
        self.require(await self.rt.wait(ticket) is result, "a wake had two results", handle)

    def interrupt(self, pick):
        if handle := choose(self.handles(), pick):
            self._interrupt(handle)

    def _interrupt(self, handle):
        if name_of(handle.id) == "map":
            return
        self.note("interrupt", handle.id, handle.state)
        self.rt.interrupt(handle)
        for wake in self.wakes:
            wake.void |= wake.id == handle.id
        if handle.id not in self.cast.spawned and not self.setting.background:  # else its parent may wake it again
            self.oracle.void.add(handle.id)
        asking = [request for request in self.rt.pending() if "/".join(request.path) == handle.id]
        self.require(not asking, "an interrupt left a request open", handle)

    async def close(self, pick, force, within=None):
        """`within` is the handle whose code calls this, if any."""
        if handle := self.rt.root if pick == 13 and not within else choose(self.handles(), pick):
            await self._close(handle, force, within)

    async def _close(self, handle, force, within):
        self.note("close", handle.id, force)
        self.closing.add(handle.id)
        self.asked_to_close |= {handle.id} if self.rt._tree.thread else set()
        self.edition += name_of(handle.id) in ("root", "map")
        subtree = [other for other in self.handles() if under(other.id, handle.id)]
        await self.rt.close(handle, force=force)
        if within is None:
            self.note("closed", handle.id)
            self.require(all(other.state == "closed" for other in subtree), "close left a handle open", subtree)
            self.oracle.nothing_runs(handle.id, "close")
            self.oracle.gone.add(handle.id)

    def answer(self, pick, ok):
        if request := choose(self.rt.pending(), pick):
            top = self.rt.answer(self._decide(request, ok))
            self.require(request.id not in [other.id for other in self.rt.pending()], "an answer was not filed")
            if self.dice.random() < 0.2:
                self._interrupt(top)  # before its turn is under way again

    async def resume(self, pick, ok):
        if request := choose(self.rt.pending(), pick):
            self.oracle.result("/".join(request.path), await self.rt.resume(self._decide(request, ok)))

    def _decide(self, request, ok):
        self.supply_deps()
        self.note("answer", "/".join(request.path), request.args, ok)
        return self.cast.decide(request, ok)

    def extend(self, pick):
        handle = choose([*self.handles(), self.rt.root], pick)
        self.note("extend", handle.id)
        self.rt.extend(handle, self.setting.priced(MORE))
        self.oracle.accounts.extend(handle.id, MORE)

    async def flush(self):
        billed, mail = self.oracle.accounts.billed.copy(), copy.deepcopy(self.oracle.mail)
        closing = set(self.asked_to_close)
        await self.rt.flush()
        self.saved_closes |= closing
        self.oracle.accounts.saved |= billed
        self.oracle.saved_mail |= mail

    async def run(self, name, budget):
        wake = Wake(f"run{next(self.oracle.numbers)}", budget=budget)
        current_wake.set(wake)
        given = {"budget": self.setting.priced(budget), "deps": self.cast.own_deps(name)}
        self.note("run", name, wake.prompt, budget or "")
        try:
            if self.dice.random() < 0.8:
                result = await self.rt.run(name, wake.prompt, **given)
            else:
                async with self.rt.stream(name, wake.prompt, **given) as stream:
                    *_, last = [event async for event in stream]
                result = stream.result
                self.require(last.result is result, "a stream did not end with its result", last)
        except SpawnError as error:
            return self.require(error.limit or "root" in self.closing, "a run was refused for no reason")
        self.note("ran", wake.prompt, result.status, result.limit)
        self.oracle.result(wake.prompt, result)
        return result

    async def map(self, name, size, budget, retries, job):
        if job and self.store and f"{job}{self.edition}x" not in self.running_jobs:
            self.begun_jobs.add(job)
            name, budget, size, job = "worker", JOBS[job], 4, f"{job}{self.edition}x"
            self.job_names.add(job)
        else:
            job = None
        current_wake.set(Wake(None, budget=budget, tries=100 if job else retries + 1))
        prompts, yielded = [f"{job or 'item'}{index}" for index in range(size)], []
        self.note("map", name, size, budget or "", retries, job)
        concurrency = min(2 if job else 6, self.setting.slots)
        self.running_jobs.add(job)
        try:
            async with self.rt.map(
                name, prompts, concurrency=concurrency, budget=self.setting.priced(budget), retries=retries, job=job
            ) as m:
                async for item in m:
                    self.note("item", item.prompt, item.result.status, item.result.limit)
                    self.oracle.result(item.prompt, item.result)
                    yielded.append(item.prompt)
                    if item.prompt in self.finished_items:
                        self.require(item.result.text == self.finished_items[item.prompt], "an item changed", item)
                    elif job and item.result.status == "done":
                        self.finished_items[item.prompt] = item.result.text
        except SpawnError as error:
            return self.require(error.limit or self.closing, "a map was refused for no reason")
        finally:
            self.running_jobs.discard(job)
        self.require(sorted(yielded) == prompts[: len(yielded)], "a map skipped or repeated an item", yielded)
        closed = any(name_of(id) in ("root", "map") for id in self.closing)
        self.require(len(yielded) == size or m.limit or closed, "a map ended early, and named no limit", yielded)

    def _not_a_finished_item(self, id, messages):
        self.require(messages[0]["content"] not in self.finished_items, "a job's finished item ran again", id)

    def cancel(self, pick, *kinds):
        kinds = kinds or ("run", "map", "close", "resume", "flush")
        if scope := choose([scope for scope, what in self.tasks.items() if what in kinds], pick):
            self.note("cancel", self.tasks[scope])
            scope.cancel()

    async def meddle(self, id, what):
        """A verb from inside a tool, a hook or another callback."""
        self.note("meddling", id, what)
        pick, flag = self.dice.randrange(6), self.dice.random() < 0.5
        with self.guard("a verb from inside"):
            match self.dice.choice(MEDDLING):
                case "post":
                    self.post(pick, False, flag)
                case "wake":
                    self.wake(pick)
                case "interrupt":
                    self.interrupt(pick)
                case "answer":
                    self.answer(pick, flag)
                case "close":
                    await self.close(pick, flag, within=id)
                case "cancel":
                    self.cancel(pick)
                case "cut a job":  # and meet it again while its items unwind
                    self.cancel(pick, "map")
                    for _ in range(pick):
                        await trio.lowlevel.checkpoint()
                    self.interrupt(pick % 2)
                case "extend":
                    self.extend(pick)
                case "map" if self.is_open:
                    self.start("map", self.map, "leaf", 5, None, 0, choose([*JOBS], pick))
