"""One conversation: two replicas get messages, repeats, answers, edits, handoffs, cancels and kills at random."""

import contextlib
import logging
import random
import re
from unittest import mock

import attrs
import trio
from promises.cast import Cast
from promises.flaky_store import FlakyConversation
from promises.oracle import Broken, Oracle, Wake, current_wake, stands_for_refused, user_text, was_left
from promises.setting import some_budget, some_setting
from promises.world import AGES, UnplannedErrors
from support.shop import assert_valid

from toolnexus import Answer, ConfigError, UnknownRequest
from toolnexus._conversations import _directory, _rewinding, _storage
from toolnexus._journal._records._edits import Rewound
from toolnexus.agents import ConversationBusy, HandleStateError, InboxFull, open_conversations
from toolnexus.stores import RunLocked, StoreError, _waiting

STEPS_PER_RUN = 50
TOP = "root/boss.1"


def with_deferred_calls(messages):
    """The prompts whose turn left a call waiting."""
    prompt = None
    for message in messages:
        prompt = [prompt, *re.findall(r"wake\d+m", user_text([message]))][-1]
        if message["role"] == "tool" and message["content"].startswith("not finished"):
            yield prompt


def own_words(message):
    """The first line of what a person or the model has said."""
    return "" if message["role"] == "tool" else message["content"].partition("\n")[0]


class ConversationMachine:
    def __init__(self, seed, seen):
        self.seed, self.seen, self.dice = seed, seen, random.Random(seed)
        setting = some_setting(seed)
        self.kills = bool(seed % 3 and seed % 4)  # a kill may lose spend, which the books here cannot follow
        budgets = dict.fromkeys(setting.budgets) if self.kills else setting.budgets | {"root": None}
        stored = bool(seed % 4)
        self.setting = attrs.evolve(
            setting, budgets=budgets, stored=stored, meddling=setting.meddling / 2, lifecycle=False, deps=False
        )
        self.oracle = oracle = Oracle(self.setting)
        self.note, self.require, oracle.answers_arrive = oracle.note, oracle.require, False
        self.cast = Cast(self.setting, oracle, self.dice, self.meddle)
        self.cast.restored, self.cast.on_request = {"root"}, self.check_request
        self.has_handoffs, self.host_hands_over = seed % 7 < 4, seed % 7 == 0
        if self.has_handoffs:
            self.cast.add_a_deputy()
        lag = lambda: self.dice.choice([0, 1, 1, 3, 8])  # noqa: E731
        self.store = FlakyConversation(self.note, oracle.replies.clear, lag, self.cast.allowances) if stored else None
        self.replicas = [None] * (2 if stored else 1)
        self.calls = set()  # the cancel scopes of those under way
        self.sent, self.repeated, self.acknowledged = [], set(), {}
        self.requests, self.decisions = {}, {}
        self.rewound = set()  # the prompts that a rewind has taken back, unless a kill has lost that rewind
        self.asked_in = {}  # the ids of the requests that each prompt's turn ended with
        self.gone = set()  # those of them whose rewind has returned

    async def run(self, fail):
        errors = UnplannedErrors()
        errors.world = self
        logging.getLogger("toolnexus").addHandler(errors)
        try:
            with (
                mock.patch.object(_storage, "MIN_BYTES_BETWEEN_SNAPSHOTS", 0),
                mock.patch.object(_waiting, "random", self.dice),
                mock.patch.object(_waiting, "LONGEST_PAUSE", 20),
                mock.patch.object(_directory, "STOP_POLL_SECONDS", 20),
                mock.patch.object(_rewinding, "Rewound", self.make_rewound),
            ):
                async with trio.open_nursery() as self.nursery:
                    await self.abuse()
                    if self.oracle.broken:
                        fail(
                            Broken(f"{self.oracle.broken[0]}\nseed {self.seed}: {self.setting}\n{self.oracle.story()}")
                        )
                    self.nursery.cancel_scope.cancel()
        finally:
            logging.getLogger("toolnexus").removeHandler(errors)
        self.seen.update(self.oracle.seen)

    async def abuse(self):
        for at in range(len(self.replicas)):
            await self.nursery.start(self.live, at)
        rules = [self.send] * 4 + [self.repeat, self.answer, self.answer, self.answer, self.interrupt]
        rules += [self.rewind, self.rewind, self.fork, self.append] if self.seed % 2 else []
        rules += [self.handoff] * self.host_hands_over
        for _ in range(STEPS_PER_RUN):
            self.seen["step"] += 1
            match self.dice.choice(["call"] * 8 + ["cancel", "time", "time", "time", "restart"]):
                case "call":
                    self.start(self.dice.choice(rules))
                case "cancel" if self.calls:
                    self.note("cancel")
                    self.dice.choice(sorted(self.calls, key=lambda scope: scope.deadline)).cancel()
                case "time":
                    await trio.sleep(self.dice.choice([0.05, 0.25, 1, 200]))
                case "restart" if self.store:
                    await self.restart()
            for _ in range(self.dice.choice([0, 0, 1, 3, 8, 21, 55, 144])):
                await trio.lowlevel.checkpoint()
            if self.oracle.broken:
                return
        await self.drain()

    async def live(self, at, task_status):
        options = self.cast.options() | {"store": self.store, "max_loaded": self.dice.choice([0, 5])}
        left = trio.Event()
        with trio.CancelScope() as scope, contextlib.suppress(StoreError):
            async with open_conversations(self.cast.boss, lock_wait_ms=500_000, work=False, **options) as chats:
                self.replicas[at] = chats, scope, left
                task_status.started()
                await trio.sleep_forever()
        left.set()

    async def restart(self):
        _, scope, left = self.replicas[at := self.dice.randrange(len(self.replicas))]
        if self.kills and self.store.owned and self.dice.random() < 0.6:
            self.store.failing = self.store.failing or self.dice.choice(["lost", "kept"])
        self.note("restart", at, self.store.failing)
        scope.cancel()
        with trio.move_on_after(AGES):
            await left.wait()
        self.require(left.is_set(), "leaving the conversations never ended")
        await self.nursery.start(self.live, at)

    def start(self, call):
        scope = trio.CancelScope(deadline=1e12 + next(self.oracle.numbers))  # the deadline only puts them in order
        chats = self.dice.choice(self.replicas)[0]

        async def run():
            try:
                with scope:
                    await call(chats)
            except (ConversationBusy, InboxFull, RunLocked, UnknownRequest) as error:
                self.note("refused", error)
            except ConfigError as error:
                self.require(re.search("has no message with|no conversation", str(error)), "a call raised", error)
            except (HandleStateError, StoreError) as error:
                expected = (
                    self.kills
                    if isinstance(error, StoreError)
                    else re.search("are closed|has had no message", str(error))
                )
                self.require(expected, "a call raised", repr(error))
            finally:
                self.calls.discard(scope)

        self.calls.add(scope)
        self.nursery.start_soon(run)

    async def meddle(self, id, what):
        self.start(self.dice.choice([self.send, self.answer, self.interrupt]))

    # The calls.

    async def send(self, chats, prompt=None):
        pick, is_new = self.dice.choice, prompt is None
        if is_new:
            self.sent.append(prompt := f"wake{next(self.oracle.numbers)}m")
        else:
            self.repeated.add(prompt)
        how = {
            "if_busy": pick(["queue"] * 5 + ["reject", "interrupt"]),
            "if_pending": pick(["defer"] * 5 + ["decline", "reject"]),
            "budget": self.setting.priced(some_budget(self.dice)) if self.dice.random() < 0.2 else None,
        }
        self.note("send" if is_new else "repeat", prompt, how)
        current_wake.set(Wake(prompt))
        if self.dice.random() < 0.8:
            result = await chats.send("k", prompt, message_id=prompt, **how)
        else:
            async with chats.stream("k", prompt, message_id=prompt, **how) as stream:
                *_, last = [event async for event in stream]
            self.require((result := last.result) is stream.result, "a stream did not end with its result")
        self.take(prompt, result)
        if result.status in ("done", "pending", "incomplete") and prompt not in self.rewound:
            self.note("acknowledged", prompt)
            first = self.acknowledged.setdefault(prompt, is_new and result.status == "done" and result)
            self.require(not first or first.text == result.text, "a repeat had a new result", prompt)

    async def repeat(self, chats):
        if self.sent:
            await self.send(chats, self.dice.choice(self.sent[-4:]))

    async def answer(self, chats, ids=None):
        ids = ids or self.dice.sample(list(self.requests), min(len(self.requests), self.dice.choice([1, 1, 2])))
        answers = [self.decide(self.requests[id]) for id in ids]
        self.note("answer", *((self.requests[each.id].args, each.ok) for each in answers))
        current_wake.set(Wake(None))
        try:
            self.take("answer", await chats.resume("k", *answers))
        finally:
            for id in ids:
                self.requests.pop(id, None)

    def decide(self, request):
        """An approver who is asked twice says the same."""
        if request.id not in self.decisions:
            ok = self.decisions[request.id] = self.dice.random() < 0.75
            self.oracle.approved[request.args["n"]] = ok and {"stamp": 0} | request.args
        return Answer(request.id, self.decisions[request.id])

    async def interrupt(self, chats):
        self.note("interrupt")
        await chats.interrupt("k")

    async def append(self, chats):
        self.note("append", text := f"said{next(self.oracle.numbers)}")
        await chats.append("k", text, role=self.dice.choice(["user", "assistant"]), message_id=text)

    async def handoff(self, chats):
        self.note("host's handoff", name := self.dice.choice(["boss", "deputy"]))
        await chats.handoff("k", name)

    async def rewind(self, chats):
        if self.sent:
            self.note("rewind", before := self.dice.choice(self.sent[-4:]))
            await chats.rewind("k", before=before)
            self.gone.add(before)
            still_open = {each.request.id for each in await chats.pending(key="k")} & self.asked_in.get(before, set())
            self.require(before in self.repeated or not still_open, "a request has outlived its rewound turn", before)

    def make_rewound(self, **fields):
        """The oracle has to know at once, since the next turn may start before the rewind's caller goes on."""
        self.note("rewound", fields["forgotten"])
        self.rewound.update(fields["forgotten"])
        self.acknowledged = {prompt: first for prompt, first in self.acknowledged.items() if prompt not in self.rewound}
        self.oracle.replies.pop(TOP, None)
        return Rewound(**fields)

    async def fork(self, chats):
        key, due = f"fork{next(self.oracle.numbers)}", set(self.acknowledged)
        self.note("fork", key, before := self.dice.choice([None, *self.sent[-2:]]))
        await chats.fork("k", key, before=before)
        history, last = await chats.history(key), await chats.resume(key)
        self.note("forked")
        prompts = self.check_history(history, last, await chats.dialogue(key))
        is_whole = before not in prompts if before else due - self.rewound <= set(prompts)
        self.require(is_whole, "a fork has the wrong messages", prompts, before)
        self.check_speaker((await chats.inspect(key)).agent, history)
        self.require(not (last.requests or await chats.pending(key=key)), "a fork has an open request")

    # The checks.

    def check_history(self, history, last, dialogue):
        """Return the prompts that are in it."""
        assert_valid(history)
        skipped = history[: len(history) - len(last.messages)]  # a hook refused these before the model saw anything
        pairs = zip(history[len(skipped) :], last.messages, strict=True)
        is_same = all(said == seen or seen.get("refused") or stands_for_refused(seen) for said, seen in pairs)
        is_same &= all(message["role"] == "user" for message in skipped)
        self.require(is_same, "a snapshot and the journal disagree", history, last.messages)
        prompts = re.findall(r"wake\d+m", user_text(history))
        said = re.findall(r"^(?:wake\d+m|said\d+|reply\d+)", "\n".join(map(own_words, history)), re.MULTILINE)
        shown = [line["content"] for line in dialogue]
        due = [text for text in said if text in shown or not (text.startswith("reply") and self.setting.tool_hooks)]
        self.require(shown == due, "the dialogue is not that of the history", shown, said)  # a hook may refuse a reply
        return prompts

    def check_speaker(self, name, messages):
        """The conversation is with the agent that its latest handoff names, whatever was cut, rewound or deferred."""
        if self.host_hands_over or any(map(stands_for_refused, messages)):  # neither is in the transcript
            return
        told = re.findall(r"handed over to (\w+)", "\n".join(str(message["content"]) for message in messages))
        self.seen["handoff"] += bool(told)
        self.require(name == ["boss", *told][-1], "the wrong agent has the conversation", name, told)

    def take(self, what, result):
        self.note("result", what, result.status, result.limit, result.text)
        if not was_left(result):
            self.oracle.result(TOP, result)
        self.asked_in[what] = {request.id for request in result.requests}
        self.requests |= {request.id: request for request in result.requests}

    def check_request(self, id, messages):
        if id != TOP:
            return
        self.require(not any(other == TOP for other, _ in self.oracle.accounts.in_flight), "two turns ran at once")
        self.check_speaker(self.cast.speaking[TOP], messages)
        self.seen["deferred"] += any(message["content"].startswith("not finished") for message in messages[-3:])
        prompts, own = re.findall(r"wake\d+m", user_text(messages)), current_wake.get().prompt
        self.require(len(prompts) == len(set(prompts)), "a message had two turns", prompts)
        # The turn that takes up a message's deferred calls is that message's too, and a repeat carries it on.
        is_own = own in (None, *prompts[-1:]) or (own in self.repeated and own in with_deferred_calls(messages))
        has_had_a_yes = any(self.decisions.values()) or any(self.oracle.approved.values())  # also from a `wait_for`
        is_own |= own not in prompts and has_had_a_yes  # a new message first finishes an approved call
        self.require(is_own, "a turn ran for another message than its caller's", own, prompts)
        missing = self.acknowledged.keys() - set(prompts) - self.oracle.refused.get(id, set())
        self.require(not missing, "an acknowledged message was lost", prompts)

    async def drain(self):
        """With no more abuse, every call ends, every request can be answered, and the next message runs."""
        self.note("drain")
        self.cast.calm, self.cast.eagerness, chats = True, 0, self.replicas[0][0]
        await trio.sleep(AGES)
        self.require(not self.calls, "a call never ended")
        self.oracle.nothing_runs("root", "all calls have ended")
        if self.store:
            self.require(not self.store.owned and not self.store.misused, "the store's protocol was broken")
        with trio.fail_after(AGES):
            current_wake.set(Wake("wake0m"))
            await chats.send("k", "wake0m")
            current_wake.set(Wake(None))
            while waiting := await chats.pending(key="k"):
                request, history = waiting[0].request, str(await chats.history("k"))
                is_known = len(request.path) > 2 or f'"n": {request.args["n"]}}}' in history
                self.require(is_known, "a request has outlived the rewind of its message", request)
                self.take("answer", await chats.resume("k", self.decide(request)))
            current_wake.set(Wake("wake00m"))
            last = await chats.send("k", "wake00m")
        history = await chats.history("k")
        self.require(last.status == "done" or last.limit, "a message failed in a conversation at rest", last)
        prompts = self.check_history(history, last, await chats.dialogue("k"))
        self.oracle.transcript(TOP, history)
        self.check_speaker((await chats.inspect("k")).agent, history)
        self.require(all(prompts.count(each) == 1 for each in self.acknowledged), "a message is not there once")
        self.require((self.gone - self.repeated).isdisjoint(prompts), "a rewind was lost", prompts)
        self.oracle.accounts.compare_allowances(self.cast.allowances)
