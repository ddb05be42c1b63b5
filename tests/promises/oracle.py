"""What must be true, judged from what the host, the model, the tools and a listener see.

The runtime turns exceptions in tools and hooks into results, so a broken promise is noted here and raised later.
"""

import contextlib
import itertools
import json
import re
from collections import Counter
from contextvars import ContextVar

import attrs
import trio
from promises.accounts import Accounts, lineage, under
from promises.stepper import wall_clock

from toolnexus.agents import DoneEvent, SpawnedEvent, StateEvent, UsageEvent
from toolnexus.stores import StoreError

STATE_TABLE = {
    "idle": {"queued", "running", "closed"},
    "queued": {"running", "idle", "closed"},
    "running": {"idle", "suspended", "closed"},
    "suspended": {"running", "idle", "closed"},
    "closed": set(),
}
NEEDS_A_YES = ("pay", "guarded", "ask")
IDEMPOTENT = ("again", "relay")


class Broken(AssertionError):
    """A promise did not hold. The message has the seed and the story of the run."""


class Planned(Exception):
    """A failure that the test causes."""

    def __init__(self):
        super().__init__("planned")


@attrs.define(eq=False)
class Wake:
    """A `wake`, `run` or `map` of the host's. Its turns find it in their contextvars."""

    prompt: str | None
    id: str | None = None
    budget: object = None
    tries: int = 1
    void: bool = False
    result: object = None


current_wake = ContextVar("current_wake", default=None)


def was_left(result):
    """The runtime was left, and keeps the work."""
    return result.status == "interrupted" and "work is kept" in result.text


def stands_for_refused(message):
    return "is left out" in str(message.get("content"))


def user_text(messages):
    return "\n".join(message["content"] for message in messages if message["role"] == "user")


class Oracle:
    def __init__(self, setting):
        self.accounts = Accounts(setting, self.require)
        self.trace = []
        self.broken = []
        self.seen = Counter()  # kinds of things that happened
        self.refused = {}  # by handle, the user's text that `before_llm` has refused, which may be left out
        self.numbers = itertools.count(1)
        self.lossy = False  # a write has failed, so the journal may lack the newest records

        self.states = {}
        self.done = Counter()  # by the identity of the result
        self._results = []  # kept alive, so that their identities stay theirs
        self.inside = Counter()  # the host's code under way, by handle
        self.gone = set()  # subtrees in which nothing may run any more
        self.void = set()  # interrupted subtrees that cannot be woken again
        self.greeted = set()
        self.farewells = Counter()
        self.replies = {}  # by handle
        self.approved = {}  # by call number, the arguments that got a yes
        self.expires = {}  # by call number, the earliest that its request can
        self.ran = Counter()
        self.call_ids = {}
        self.children = {}
        self.in_background = set()  # the numbers of `start_task` calls
        self.tasks = {}  # by the id of a background child, its answers that are due to its parent
        self.answers_arrive = True  # an answer that was decided on has been filed
        self.reported = set()  # calls whose results a model has seen
        self.dropped = set()  # prompts of wakes that ended and left no trace
        self.mail = {}  # by handle, how often each text was posted
        self.saved_mail = {}
        self.steering = {}  # by handle, the texts that its next request must have

    def note(self, kind, *details):
        self.seen[kind] += 1
        self.trace.append((trio.current_time(), kind, details))

    def require(self, holds, promise, *details):
        if not holds:
            self.broken.append(promise)
            self.note("BROKEN", promise, *details)

    def story(self):
        return "\n".join(f"{at:12.3f} {kind} {' '.join(map(str, details))}" for at, kind, details in self.trace)

    @contextlib.contextmanager
    def running(self, id, what):
        self.require(self.gone.isdisjoint(lineage(id)), "code ran for a handle after its close", id, what)
        self.inside[id] += 1
        try:
            yield
        finally:
            self.inside[id] -= 1

    def nothing_runs(self, owner, when):
        alive = [id for id in +self.inside if under(id, owner)]
        self.require(not alive, f"something is alive after {when}", owner, alive)

    def may_start(self, id, wake, what):
        stopped = (wake and wake.void) or not self.void.isdisjoint(lineage(id))
        self.require(not stopped, f"{what} began after an interrupt", id)

    def event(self, event):
        id = event.handle_id
        match event:
            case SpawnedEvent():
                self.states[id] = "idle"
                self.accounts.spawned(id)
            case StateEvent(old=old, new=new):
                self.note("  state", id, new)
                self.require(old == self.states[id] and new in STATE_TABLE[old], "the state table was broken", event)
                self.states[id] = new
                self.accounts.turn_runs(id, new)
                if new == "closed":
                    left = [other for other, state in self.states.items() if under(other, id) and state != "closed"]
                    self.require(not left, "a handle closed before its children", id, left)
            case DoneEvent(result=result):
                self.note("  done", id, result.status, result.limit)
                self.count_done(result)
                self.result(id, result)
                self.accounts.stopped(id, result.limit)
                self._settle_tasks(id, result)
            case UsageEvent():
                self.accounts.estimated.update(dict.fromkeys(lineage(id), event.estimated_tokens))

    def _settle_tasks(self, id, result):
        if id in self.tasks and result.status == "done" and result.text.startswith("reply"):
            self.tasks[id].append(result.text)
        if result.status in ("pending", "interrupted", "closed") or isinstance(result.error, StoreError):
            return  # the last two may be of a wake that only waited. What was due stays so until the next result
        heard = " ".join(message["content"] for message in result.messages if message["role"] != "assistant")
        for child in [child for child in self.tasks if lineage(child)[-2] == id]:
            self.require(self.states.get(child, "closed") == "closed", "a background task outlived its turn", child)
            for text in self.tasks.pop(child):
                self.seen["background result"] += 1
                self.require(len(re.findall(rf"{text}\b", heard)) == 1, "a result did not arrive once", child, text)

    def count_done(self, result):
        self._results.append(result)
        self.done[id(result)] += 1
        self.require(self.done[id(result)] == 1, "one result was announced twice", result)

    def result(self, id, result):
        self.seen[result.limit or result.status] += 1
        self.require((result.status == "incomplete") == bool(result.limit), "a limit stop names no limit", id, result)
        self.require((result.status == "pending") == bool(result.requests), "pending, but with no request", id, result)
        if result.status == "done" and result.text.startswith("{"):
            self.seen["typed output"] += 1
            self.require(result.output == json.loads(result.text), "an output differs from its text", id, result)
        if result.status == "error":
            expected = isinstance(result.error, StoreError) or re.search("planned|could not be saved", result.text)
            self.require(expected, "a turn ended with an error that nobody planned", id, result.text)

    def transcript(self, id, messages):
        """It is valid to send, and tells the truth about each call."""
        waiting, used = [], set()
        for message in messages:
            if message["role"] == "tool":
                call = waiting.pop(0) if waiting else {"id": None}
                self.require(call["id"] == message["tool_call_id"], "a result is out of place", id, messages)
                if call["id"]:
                    self._truthful(id, call["function"], message["content"])
                continue
            self.require(not waiting, "a call has no result", id, messages)
            waiting = list(message.get("tool_calls") or ())
            for call in waiting:
                self.require(call["id"] and call["id"] not in used, "a call's id is empty or repeated", id, messages)
                used.add(call["id"])
        self.require(not waiting, "a call has no result", id, messages)
        prompts = re.findall(r"\bwake\d+\b", user_text(messages))
        self.require(len(prompts) == len(set(prompts)), "a wake had two turns", id, prompts)
        self.require(prompts == sorted(prompts, key=lambda p: int(p[4:])), "wakes ran out of order", id, prompts)
        self.require(self.dropped.isdisjoint(prompts), "a wake ran after its result", id, prompts)

    def _truthful(self, id, function, output):
        if number := function["arguments"].endswith("}") and json.loads(function["arguments"]).get("n"):
            if output.startswith(("not run", "denied", "declined")) and function["name"] not in IDEMPOTENT:
                self.require(not self.ran[number], "the model was told that a call did not run, and it did", id, number)
            if output.startswith("ran"):
                self.require(output == f"ran {number}" and self.ran[number], "a result is not the call's", id, number)
            if "expired" in output:
                self.seen["expired"] += 1
                self.require(self.expires.get(number, 0) < wall_clock(), "a request expired early", id, number)
            elif output.startswith("declined") and self.answers_arrive:
                self.require(not self.approved.get(number), "an approved call was declined", id, number)
            if not output.startswith("not finished"):
                self.reported.add(number)

    def request(self, id, messages):
        self.transcript(id, messages)
        self.require(messages[-1]["role"] in ("user", "tool"), "a request leaves nothing to answer", id, messages)
        said = {message["content"] for message in messages if message["role"] == "assistant"}
        notes = sum(message["role"] == "assistant" and stands_for_refused(message) for message in messages)
        self.require(
            len(self.replies.get(id, set()) - said) <= notes, "the model was asked again for a step it took", id
        )

    def tool_runs(self, ctx, name, args):
        id, number = ctx.handle_id, args["n"]
        self.require(self.call_ids.setdefault(ctx.call_id, number) == number, "two calls had one call_id", id, number)
        self.note("tool", id, name, number)
        self.ran[number] += 1
        self.require(self.ran[number] == 1 or name in IDEMPOTENT, "a call ran twice", id, number)
        self.require(number not in self.reported, "a finished call ran again", id, number)
        self.require(name != "barred", "a denied call ran", id, number)
        self.require(name not in NEEDS_A_YES or self.approved.get(number) == args, "an unapproved call ran", id, number)
        self.accounts.tool_called(id, number)

    def delegated(self, child, number):
        self.require(self.children.setdefault(number, child) == child, "one delegation had two children", child)
        self.accounts.tool_called(lineage(child)[-2], number)
        if number in self.in_background:
            self.tasks.setdefault(child, [])

    def mail_found(self, handle):
        found = Counter()
        for count, text in re.findall(
            r'<item [^>]*?(?<!"task")(?:count="(\d+)")? note[^>]*>(\w+)<', user_text(handle.messages)
        ):
            found[text] += int(count or 1)
        for item in handle.inbox:
            found[item.text] += item.count
        return found

    def hook_refused(self, id, messages):
        new = itertools.takewhile(lambda message: message["role"] != "assistant", reversed(messages))
        self.refused.setdefault(id, set()).update(re.findall(r"\w+", user_text(new)))

    def steered(self, id, messages):
        for text in self.steering.pop(id, ()):
            self.require(f">{text}<" in user_text(messages), "an item that steers missed its model call", id, text)

    def check_mail(self, handle):
        found, posted = self.mail_found(handle), self.mail[handle.id]
        is_whole = found <= posted and (posted - found).keys() <= self.refused.get(handle.id, set())
        self.require(is_whole, "mail was lost or doubled", handle.id, found, posted)

    def after_crash(self, views, handles):
        """Forget what the journal was free to lose."""
        self.accounts.after_crash(views)
        self.replies.clear()
        self.void.clear()
        self.tasks.clear()
        self.steering.clear()
        self.gone &= {view.id for view in views if view.state == "closed"}
        self.greeted &= handles.keys()
        posted, self.mail = self.mail, {}
        for id in posted.keys() & handles.keys():
            found = self.mail[id] = self.mail_found(handles[id])
            lost = self.saved_mail.get(id, Counter()) - found  # what a hook has refused is left out on purpose
            kept = found <= posted[id] and lost.keys() <= self.refused.get(id, set())
            self.require(kept, "a restart lost mail that was durable, or made some up", id, found)
